//! The log of a state folder on an object store, where nothing can be appended to or locked.
//!
//! Each sync writes a new log, on condition that no object has that name. A process *claims* the folder by writing the
//! next log, empty. A process from an earlier run then finds its next name taken, and can commit no more. Compaction
//! frees names in ascending order, and never the last, so a log counts only if the one before it still exists
//! afterwards.

use std::io::ErrorKind;

use tailrace_common::Result;

use crate::folder::{FileKind, Folder, name, unwritable};
use crate::frame::{preamble, unreadable};
use crate::log::LogRange;
use crate::objects::Objects;

/// Tries to write log `number`. Returns true if the log counts, which means that this process still owns the folder.
fn try_log(folder: &Folder, objects: &dyn Objects, number: u64, commits: &[u8]) -> Result<bool> {
    let (path, log, bytes) =
        (folder.file(FileKind::Log, number), name(FileKind::Log, number), [&preamble(), commits].concat());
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
        1 => Ok(folder.numbers(FileKind::Base)?.is_empty()),
        _ => Ok(objects.length(&name(FileKind::Log, number - 1)).map_err(unreadable)?.is_some()),
    }
}

/// Writes `commits` as log `number`. Fails if another process has taken the folder over.
pub fn append(folder: &Folder, objects: &dyn Objects, number: u64, commits: &[u8]) -> Result<()> {
    let taken = || folder.refusal("a later process has taken it over");
    try_log(folder, objects, number, commits)?.then_some(()).ok_or_else(taken)
}

/// Takes a folder over, and returns the number of the empty log that claims it.
pub fn claim(folder: &Folder, objects: &dyn Objects) -> Result<u64> {
    const MOST_TRIES: usize = 100;
    let mut last = LogRange::find(folder)?.map_or(0, |span| span.last);
    for _ in 0..MOST_TRIES {
        if !try_log(folder, objects, last + 1, &[])? {
            last = LogRange::find(folder)?.map_or(0, |span| span.last);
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
