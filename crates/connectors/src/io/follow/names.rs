//! What the names of files suggest about their rotation. A name is never proof: it only says which files to compare.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use crate::io::listing::File;

pub const SEPARATORS: [char; 3] = ['.', '-', '_'];
/// A number of this many digits is a date or a time, and not a count.
const DATE_DIGITS: usize = 6;

/// How surely a name is that of a rotated file of another, such as `app.log`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kinship {
    /// The name only starts in the same way, as `app-old.log` does.
    Related,
    /// The name has a number, as `app-2.log` does. It may also be the log of a second process.
    Numbered,
    /// The name is like `app.log.1`, `app.1.log`, `app-2026-03-01.log` or `app-2.log.gz`.
    Rotated,
}

pub fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// Returns a name without the extension of any compression.
fn uncompressed(name: &str) -> &str {
    [".gz", ".zst", ".zstd", ".bz2", ".xz", ".zip"].iter().find_map(|end| name.strip_suffix(end)).unwrap_or(name)
}

/// Returns true if a name says that its file is compressed in a way that cannot be read.
pub fn is_unreadable(path: &Path) -> bool {
    uncompressed(file_name(path)) != file_name(path) && !super::identity::is_archive(path)
}

/// Splits a name before its last dot.
pub fn split_extension(name: &str) -> (&str, &str) {
    name.split_at(name.rfind('.').filter(|at| *at > 0).unwrap_or(name.len()))
}

fn digits(text: &str) -> impl Iterator<Item = char> {
    text.chars().filter(char::is_ascii_digit)
}

pub fn kinship(name: &str, original: &str) -> Option<Kinship> {
    let is_number = |rest: &&str| matches!(rest.as_bytes(), [b'.' | b'-' | b'_', b'0'..=b'9', ..]);
    let plain = uncompressed(name);
    let (stem, extension) = split_extension(original);
    let rest = name.strip_prefix(stem).filter(|rest| name != original && rest.starts_with(SEPARATORS))?;
    if plain == original || rest.strip_prefix(extension).filter(is_number).is_some() {
        return Some(Kinship::Rotated);
    }
    Some(match uncompressed(rest).strip_suffix(extension).filter(is_number) {
        Some(number) if plain != name || number.starts_with('.') || digits(number).count() >= DATE_DIGITS => {
            Kinship::Rotated
        }
        Some(_) => Kinship::Numbered,
        None => Kinship::Related,
    })
}

/// Returns the paths of which a file may be a rotated version or a copy, the shortest first.
pub fn originals(path: &Path) -> impl Iterator<Item = (PathBuf, Kinship)> {
    let name = file_name(path);
    let extension = split_extension(uncompressed(name)).1;
    let stems = name.match_indices(SEPARATORS).map(|(at, _)| &name[..at]);
    let names = stems.flat_map(move |stem| [stem.to_owned(), format!("{stem}{extension}")]);
    names.filter_map(move |original| Some((path.with_file_name(&original), kinship(name, &original)?)))
}

/// Returns the files whose names do not make them rotated versions of other files in the list.
pub fn without_rotated(files: &[File]) -> Vec<File> {
    let paths: HashSet<&Path> = files.iter().map(|file| &*file.path).collect();
    let is_rotated = |file: &File| {
        originals(&file.path).any(|(original, kinship)| kinship == Kinship::Rotated && paths.contains(&*original))
    };
    files.iter().filter(|file| !is_rotated(file)).cloned().collect()
}

/// Returns a key that orders rotated files which were written within one tick of the clock. Dates ascend with time, and
/// counts descend.
pub fn rank(path: &Path) -> i128 {
    let number: String = digits(file_name(path)).take(36).collect();
    number.parse().unwrap_or(0) * if number.len() >= DATE_DIGITS { 1 } else { -1 }
}

/// The way in which a log's rotated files are named, as one of them shows it. Only its numbers may differ.
pub struct Scheme {
    /// The start that the rotated name shares with the log's name. `suffix` is the end that they share.
    pub prefix: String,
    suffix: String,
    middle: String,
}

impl Scheme {
    pub fn new(rotated: &str, original: &str) -> Scheme {
        let bytes = |(character, _): (char, char)| character.len_utf8();
        let rotated = uncompressed(rotated);
        let shared = rotated.chars().zip(original.chars()).take_while(|(a, b)| a == b).map(bytes).sum();
        let (prefix, rest) = rotated.split_at(shared);
        let original = &original[shared..];
        let shared: usize = rest.chars().rev().zip(original.chars().rev()).take_while(|(a, b)| a == b).map(bytes).sum();
        let (middle, suffix) = rest.split_at(rest.len() - shared);
        Scheme { prefix: prefix.into(), suffix: suffix.into(), middle: without_numbers(middle) }
    }

    pub fn matches(&self, name: &str) -> bool {
        let middle = uncompressed(name).strip_prefix(&self.prefix).and_then(|rest| rest.strip_suffix(&self.suffix));
        middle.is_some_and(|middle| without_numbers(middle) == self.middle)
    }
}

/// Puts `#` in the place of each number, date or hexadecimal time, but not of the digit in a word such as `web1`.
fn without_numbers(text: &str) -> String {
    static NUMBER: std::sync::LazyLock<regex::Regex> = std::sync::LazyLock::new(|| {
        regex::Regex::new("(^|[^A-Za-z0-9])([0-9a-f]{16,}|[0-9]([-0-9._:T]*[0-9])?)").expect("the pattern is valid")
    });
    NUMBER.replace_all(text, "${1}#").into_owned()
}
