//! A state folder on an object store, where nothing can be appended to or locked.
//!
//! Each sync writes a log of its own, and only if no object has that name. A process *claims* the folder by writing the next,
//! empty. So one from an earlier run finds its next name taken, and can commit no more. Compaction frees names, in ascending
//! order, and never the last; a log therefore counts only if the one before it is still there afterwards.

use std::fs::File;
use std::io::{self, ErrorKind};

use tailrace_common::Result;

use crate::folder::{Folder, Kind, name, unwritable};
use crate::frame::{preamble, unreadable};
use crate::log::Span;

/// The objects under a prefix. Each appears whole or not at all.
pub trait Objects: Send + Sync {
    /// Their names.
    fn list(&self) -> io::Result<Vec<String>>;
    /// The length of one, if it is there.
    fn length(&self, name: &str) -> io::Result<Option<u64>>;
    /// Writes one to a file.
    fn download(&self, name: &str, file: &File) -> io::Result<()>;
    /// Whether one is there, with just these bytes.
    fn has_bytes(&self, name: &str, bytes: &[u8]) -> io::Result<bool>;
    /// Makes one of the rest of a file.
    fn upload(&self, name: &str, file: &File) -> io::Result<()>;
    /// Makes one, or fails with [`ErrorKind::AlreadyExists`]. It may also fail so if it has made it on an earlier try.
    fn create(&self, name: &str, bytes: Vec<u8>) -> io::Result<()>;
    /// Removes one.
    fn remove(&self, name: &str) -> io::Result<()>;
}

/// Writes the log of a number. Says whether it counts.
fn try_log(folder: &Folder, objects: &dyn Objects, number: u64, commits: &[u8]) -> Result<bool> {
    let (path, log, bytes) = (folder.file(Kind::Log, number), name(Kind::Log, number), [&preamble(), commits].concat());
    let unreadable = |error| unreadable(&path, error);
    let is_made = match objects.create(&log, bytes.clone()) {
        // Another process can only take this name with an empty log, so one with these commits is from an earlier try.
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            !commits.is_empty() && objects.has_bytes(&log, &bytes).map_err(unreadable)?
        }
        created => created.map(|()| true).map_err(|error| unwritable(&path, error))?,
    };
    match number {
        _ if !is_made => Ok(false),
        1 => Ok(folder.numbers(Kind::Base)?.is_empty()),
        _ => Ok(objects.length(&name(Kind::Log, number - 1)).map_err(unreadable)?.is_some()),
    }
}

/// Writes some commits as the log of a number.
pub fn append(folder: &Folder, objects: &dyn Objects, number: u64, commits: &[u8]) -> Result<()> {
    let taken = || folder.refusal("a later process has taken it over");
    try_log(folder, objects, number, commits)?.then_some(()).ok_or_else(taken)
}

/// Takes a folder over, and gives the number of the log that has done so.
pub fn claim(folder: &Folder, objects: &dyn Objects) -> Result<u64> {
    const MOST_TRIES: usize = 100;
    let mut last = Span::find(folder)?.map_or(0, |span| span.last);
    for _ in 0..MOST_TRIES {
        if !try_log(folder, objects, last + 1, &[])? {
            last = Span::find(folder)?.map_or(0, |span| span.last);
        } else if try_log(folder, objects, last + 1, &[])? {
            return Err(folder
                .refusal("the server writes over an object when asked not to")
                .hint("use one that honours If-None-Match, which keeps two runs apart"));
        } else {
            return Ok(last + 1);
        }
    }
    Err(folder.in_use())
}
