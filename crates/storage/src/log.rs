//! Reads the commits of logs and bases, and tells a torn tail from damage.
//!
//! After each sync, the log gets a frame that records how much of it was on the disk. Unreadable bytes are a torn tail
//! only in the last log, and only if no later such frame says that they were on the disk. Zeros at the end of the last
//! log are room for the commits to come.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};

use tailrace_common::Result;

use crate::contents::{Edit, FrameHead};
use crate::folder::{FileKind, Folder};
use crate::frame::{CheckedFrame, FrameReader, HEADER_BYTES, PREAMBLE_BYTES, damaged, unreadable};

/// How a log ended.
pub struct LogEnd {
    /// The offset at which its last commit ends, and the number of bytes after that, but for zeros at the end.
    pub length: u64,
    pub torn_bytes: u64,
}

/// The files that hold a folder's commits.
#[derive(Clone, Copy)]
pub struct LogRange {
    /// The number of the first log, and of the base if it is greater than 1.
    pub first: u64,
    pub last: u64,
}

impl LogRange {
    /// Finds the files of a folder's commits. Returns `None` if the folder has had no commit.
    pub fn find(folder: &Folder) -> Result<Option<LogRange>> {
        let (base, last) = (folder.numbers(FileKind::Base)?.pop(), folder.numbers(FileKind::Log)?.pop());
        let first = base.unwrap_or(1);
        match last {
            None if base.is_none() && folder.numbers(FileKind::Segment)?.is_empty() => Ok(None),
            Some(last) if last >= first => Ok(Some(LogRange { first, last })),
            _ => Err(damaged(&folder.file(FileKind::Log, first), "is missing")),
        }
    }

    /// Calls `take` with the edits of every commit, in order. The last log may have a torn tail only if `may_be_torn`.
    pub fn read(self, folder: &Folder, may_be_torn: bool, take: &mut dyn FnMut(Edit) -> Result<()>) -> Result<LogEnd> {
        if self.first > 1 {
            read_base(folder.read(FileKind::Base, self.first)?, take)?;
        }
        (self.first..self.last)
            .try_for_each(|log| read_log(folder.read(FileKind::Log, log)?, false, take).map(drop))?;
        read_log(folder.read(FileKind::Log, self.last)?, may_be_torn && folder.objects.is_none(), take)
    }
}

/// Reads a base. It is one commit, which may be too large for memory, so its edits are passed on as they are read.
fn read_base(mut frames: FrameReader, take: &mut dyn FnMut(Edit) -> Result<()>) -> Result<()> {
    loop {
        match frames.next()?.ok_or_else(|| frames.broken())? {
            (FrameHead::Commit, _) => return Ok(()),
            (head, batch) => take(Edit(head, batch))?,
        }
    }
}

fn read_log(mut frames: FrameReader, may_be_torn: bool, take: &mut dyn FnMut(Edit) -> Result<()>) -> Result<LogEnd> {
    let (mut edits, mut length) = (vec![], PREAMBLE_BYTES);
    while let Some((head, batch)) = frames.next()? {
        match head {
            FrameHead::Commit => edits.drain(..).try_for_each(&mut *take)?,
            FrameHead::Synced(_) => {}
            head => edits.push(Edit(head, batch)),
        }
        length = if edits.is_empty() { frames.position } else { length };
    }
    if length == frames.length {
        return Ok(LogEnd { length, torn_bytes: 0 });
    }
    let rest = may_be_torn.then(|| rest_of(&frames)).ok_or_else(|| frames.broken())?;
    let rest = rest.map_err(|error| unreadable(&frames.path, error))?;
    if was_synced(&rest, frames.position) {
        return Err(frames.broken());
    }
    let written = rest.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
    Ok(LogEnd { length, torn_bytes: frames.position + written as u64 - length })
}

/// Returns the bytes from where reading stopped.
fn rest_of(frames: &FrameReader) -> std::io::Result<Vec<u8>> {
    let (mut file, mut rest) = (File::open(&frames.path)?, vec![]);
    file.seek(SeekFrom::Start(frames.position))?;
    file.read_to_end(&mut rest).map(|_| rest)
}

/// Returns true if a frame among the `rest` of a log records that the `position` where those start was on the disk.
fn was_synced(rest: &[u8], position: u64) -> bool {
    let vouches = |mut bytes: &[u8]| {
        let left = bytes.len() as u64;
        let head = CheckedFrame::read(&mut bytes, left).ok().flatten().and_then(|frame| frame.head().ok());
        matches!(head, Some(FrameHead::Synced(length)) if length > position)
    };
    (HEADER_BYTES..rest.len()).any(|at| rest[at..].starts_with(b"{\"synced\"") && vouches(&rest[at - HEADER_BYTES..]))
}
