//! Which files a path names, by the same rules on this machine and on S3.
//!
//! A path names what it matches, and all the data in the folders that it matches. Writers keep their unfinished files
//! and their bookkeeping under names that start with `.` or `_`, such as `_temporary/` and `_SUCCESS`. Those are no
//! data.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use tailrace_common::{Error, Result};

use super::{File, Listed, Stamp, folder_of};

const MOST_DEPTH: usize = 32;

pub fn is_glob(path: &str) -> bool {
    path.contains(['*', '?', '['])
}

pub fn is_data(name: &str) -> bool {
    !name.starts_with('.') && (!name.starts_with('_') || name.contains('='))
}

/// What stands between two slashes of a path.
enum Segment {
    Name(String),
    Wildcard(glob::Pattern),
    /// `**`, for any number of folders.
    Folders,
}

/// Returns true if a wildcard matches a name. A name that is no data matches only a wildcard that is more specific than
/// `*`.
fn matches(wildcard: &glob::Pattern, name: &str, is_folder: bool) -> bool {
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let is_specific = wildcard.as_str().starts_with(['.', '_']) || (!is_folder && wildcard.as_str() != "*");
    wildcard.matches_with(name, options) && (is_data(name) || (is_specific && name != "_SUCCESS"))
}

pub struct Pattern {
    steps: Vec<Segment>,
    /// True if the path ends in a slash, and so matches only folders.
    is_folder: bool,
}

impl Pattern {
    pub fn new(path: &str) -> Result<Pattern> {
        let step = |name: &str| match name {
            "**" => Ok(Segment::Folders),
            _ if is_glob(name) => glob::Pattern::new(name).map(Segment::Wildcard),
            _ => Ok(Segment::Name(name.into())),
        };
        let steps = path.split('/').filter(|name| !name.is_empty()).map(step).collect::<Result<Vec<_>, _>>();
        let mut steps = steps.map_err(|error| Error::query(format!("bad glob: {}", error.msg)))?;
        steps.dedup_by(|a, b| matches!((a, b), (Segment::Folders, Segment::Folders)));
        // At the end, `**` adds nothing to the folder before it.
        let is_folder = steps.pop_if(|last| matches!(last, Segment::Folders)).is_some() || path.ends_with('/');
        Ok(Pattern { steps, is_folder })
    }

    /// Returns true if the pattern names the object with a key.
    pub fn names(&self, key: &str) -> bool {
        self.names_from(&self.steps, &Vec::from_iter(key.split('/').filter(|name| !name.is_empty())))
    }

    fn names_from(&self, steps: &[Segment], names: &[&str]) -> bool {
        match (steps, names) {
            ([], []) => !self.is_folder,
            ([], _) => names.iter().all(|name| is_data(name)),
            (_, []) => false,
            ([Segment::Name(wanted), steps @ ..], [name, rest @ ..]) => wanted == name && self.names_from(steps, rest),
            ([Segment::Wildcard(wildcard), steps @ ..], [name, rest @ ..]) => {
                matches(wildcard, name, !rest.is_empty()) && self.names_from(steps, rest)
            }
            ([Segment::Folders, after @ ..], [name, rest @ ..]) => {
                self.names_from(after, names) || (is_data(name) && self.names_from(steps, rest))
            }
        }
    }

    /// Adds the local files that the pattern names, starting from the root or from the working folder.
    pub fn walk(&self, is_absolute: bool, listed: &mut Listed) -> Result<()> {
        self.walk_from(&self.steps, if is_absolute { "/" } else { "" }.into(), 0, listed)
    }

    fn walk_from(&self, steps: &[Segment], path: PathBuf, depth: usize, listed: &mut Listed) -> Result<()> {
        match steps {
            [] if self.is_folder && !path.join(".").is_dir() => Ok(()),
            [] => add(path, depth, listed),
            [Segment::Name(name), steps @ ..] => {
                let inner = path.join(name);
                if !inner.exists() || steps.is_empty() {
                    listed.folders.push(path);
                }
                self.walk_from(steps, inner, depth, listed)
            }
            [Segment::Wildcard(wildcard), steps @ ..] => {
                for (name, inner, is_folder) in entries(&path, depth, listed)? {
                    if matches(wildcard, &name, is_folder) && (is_folder || steps.is_empty()) {
                        self.walk_from(steps, inner, depth + 1, listed)?;
                    }
                }
                Ok(())
            }
            [Segment::Folders, after @ ..] => {
                for (name, inner, is_folder) in entries(&path, depth, listed)? {
                    if is_folder && is_data(&name) {
                        self.walk_from(steps, inner, depth + 1, listed)?;
                    }
                }
                self.walk_from(after, path, depth, listed)
            }
        }
    }
}

/// Returns the names in a folder, each with its path and whether it leads to a folder. A path that is no folder has
/// none.
fn entries(folder: &Path, depth: usize, listed: &mut Listed) -> Result<Vec<(String, PathBuf, bool)>> {
    let action = || format!("read {}", folder.display());
    if depth > MOST_DEPTH {
        return Err(Error::io(action(), format!("folders nest more than {MOST_DEPTH} deep")));
    }
    listed.folders.push(folder.into());
    let describe = |entry: fs::DirEntry| {
        let path = folder.join(entry.file_name());
        let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir() || (kind.is_symlink() && path.is_dir()));
        (entry.file_name().to_string_lossy().into_owned(), path, is_folder)
    };
    let entries = fs::read_dir(folder_of(&folder.join("name")));
    match entries.and_then(|entries| entries.map(|entry| entry.map(describe)).collect()) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(vec![]),
        entries => entries.map_err(|error| Error::io(action(), error)),
    }
}

/// Adds a file, or all the data in a folder. One that has gone since it was named adds nothing.
pub fn add(path: PathBuf, depth: usize, listed: &mut Listed) -> Result<()> {
    match fs::metadata(if path.as_os_str().is_empty() { Path::new(".") } else { &path }) {
        Ok(metadata) if metadata.is_file() => listed.files.push(File::local(path, Stamp::of(&metadata))),
        Ok(_) => add_folder(&path, depth, listed)?,
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            listed.broken_link = listed.broken_link.take().or(path.is_symlink().then_some(path));
        }
        Err(error) => return Err(Error::io(format!("read {}", path.display()), error)),
    }
    Ok(())
}

/// Adds all the data in a folder, and in the folders below it.
fn add_folder(folder: &Path, depth: usize, listed: &mut Listed) -> Result<()> {
    for (_, path, is_folder) in entries(folder, depth, listed)?.into_iter().filter(|(name, ..)| is_data(name)) {
        if is_folder { add_folder(&path, depth + 1, listed)? } else { add(path, depth + 1, listed)? }
    }
    Ok(())
}
