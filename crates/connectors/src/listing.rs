//! The files that a path names, and what their names say.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tailrace_plan::{Error, Result};

/// A file as it was when it was listed.
#[derive(Clone, Debug, PartialEq)]
pub struct File {
    pub path: PathBuf,
    pub size_bytes: u64,
    modified: Option<SystemTime>,
}

impl File {
    pub fn name(&self) -> String {
        self.path.display().to_string()
    }

    /// The columns that its folders give, such as `date=2026-03-01`.
    pub fn folder_values(&self) -> Vec<(String, Option<String>)> {
        let folders = self.path.parent().into_iter().flat_map(Path::iter);
        let pair = |folder: &std::ffi::OsStr| {
            let (name, value) = folder.to_str()?.split_once('=').filter(|(name, _)| !name.is_empty())?;
            Some((
                unescape(name),
                Some(unescape(value)).filter(|value| !matches!(&**value, "" | "__HIVE_DEFAULT_PARTITION__")),
            ))
        };
        folders.filter_map(pair).collect()
    }
}

/// Undoes `%20` and the like.
fn unescape(text: &str) -> String {
    let mut pieces = text.split('%');
    let mut bytes = pieces.next().unwrap_or_default().as_bytes().to_vec();
    for piece in pieces {
        match piece.get(..2).and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
            Some(byte) => bytes.extend([byte].iter().chain(&piece.as_bytes()[2..])),
            None => bytes.extend(b"%".iter().chain(piece.as_bytes())),
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The extension in lower case, before any for compression, and that one.
pub fn extensions(path: &Path) -> (String, Option<String>) {
    let last = |path: &Path| path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    match last(path) {
        outer if ["gz", "zst", "zstd"].contains(&&*outer) => (last(&path.with_extension("")), Some(outer)),
        only => (only, None),
    }
}

/// Whether a path is read as it arrives, and only once: standard input, or a pipe.
pub fn is_pipe(path: &str) -> bool {
    path == "-" || fs::metadata(path).is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

/// The files that a path names, in order: itself, all that are in a folder, or a glob's matches.
/// In folders, names that start with `.` or `_` are not data.
pub fn list(path: &str) -> Result<Vec<File>> {
    if path.contains("://") {
        return Err(Error::unsupported("reading from a URL")
            .hint("download the file, or pipe it in and read FROM stdin")
            .near(path));
    }
    let mut files = vec![];
    if Path::new(path).exists() || !path.contains(['*', '?', '[']) {
        add(path.into(), 0, &mut files).map_err(|error| error.near(path))?;
    } else {
        let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
        let found = glob::glob_with(path, options)
            .map_err(|error| Error::query(format!("bad glob: {}", error.msg)).near(path))?;
        for found in found {
            let found = found.map_err(|error| Error::io(format!("list {}", error.path().display()), error.error()))?;
            if !found.ends_with("_SUCCESS") {
                add(found, 0, &mut files)?;
            }
        }
        if files.is_empty() {
            return Err(Error::io(format!("read {path}"), "no file matches").near(path));
        }
    }
    files.sort_by(|a, b| a.path.cmp(&b.path));
    files.dedup();
    Ok(files)
}

fn add(path: PathBuf, depth: usize, files: &mut Vec<File>) -> Result<()> {
    const MOST_DEPTH: usize = 32;
    let failure = |error| Error::io(format!("read {}", path.display()), error);
    let metadata = fs::metadata(&path).map_err(failure)?;
    if metadata.is_file() {
        files.push(File { size_bytes: metadata.len(), modified: metadata.modified().ok(), path });
    } else if depth > MOST_DEPTH {
        return Err(Error::io(format!("read {}", path.display()), format!("folders nest more than {MOST_DEPTH} deep")));
    } else if metadata.is_dir() {
        for entry in fs::read_dir(&path).map_err(failure)? {
            let entry = entry.map_err(failure)?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if !name.starts_with('.') && (!name.starts_with('_') || name.contains('=')) {
                add(entry.path(), depth + 1, files)?;
            }
        }
    }
    Ok(())
}
