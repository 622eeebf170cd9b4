//! Reads the commits of logs and bases, and tells a torn tail from damage.
//!
//! After each sync the log gets a frame that says how much of it was on the disk. So what cannot be
//! read is a torn tail if no such frame after it vouches for it, and only in the last log.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};

use tailrace_common::Result;

use crate::contents::{Edit, Head};
use crate::folder::{Folder, Kind};
use crate::frame::{Frame, Frames, HEADER_BYTES, PREAMBLE_BYTES, damaged, unreadable};

/// How a file ended.
pub struct Ending {
    /// Where its last commit does, and how much stands after that.
    pub length: u64,
    pub torn_bytes: u64,
}

/// The files that hold a folder's commits.
#[derive(Clone, Copy)]
pub struct Span {
    /// The base, if it is past 1, and the first log.
    pub first: u64,
    pub last: u64,
}

impl Span {
    /// `None` for a folder that has had no commit.
    pub fn find(folder: &Folder) -> Result<Option<Span>> {
        let (base, last) = (folder.numbers(Kind::Base)?.pop(), folder.numbers(Kind::Log)?.pop());
        let first = base.unwrap_or(1);
        match last {
            None if base.is_none() && folder.numbers(Kind::Segment)?.is_empty() => Ok(None),
            Some(last) if last >= first => Ok(Some(Span { first, last })),
            _ => Err(damaged(&folder.file(Kind::Log, first), "is missing")),
        }
    }

    /// Gives `take` the edits of every commit, in order. Only with `may_be_torn` may the last log be.
    pub fn read(self, folder: &Folder, may_be_torn: bool, take: &mut dyn FnMut(Edit) -> Result<()>) -> Result<Ending> {
        if self.first > 1 {
            read_base(folder.read(Kind::Base, self.first)?, take)?;
        }
        (self.first..self.last).try_for_each(|log| read_log(folder.read(Kind::Log, log)?, false, take).map(drop))?;
        read_log(folder.read(Kind::Log, self.last)?, may_be_torn && folder.objects.is_none(), take)
    }
}

/// A base is one commit, which may be too large to hold.
fn read_base(mut frames: Frames, take: &mut dyn FnMut(Edit) -> Result<()>) -> Result<()> {
    loop {
        match frames.next()?.ok_or_else(|| frames.broken())? {
            (Head::Commit, _) => return Ok(()),
            (head, batch) => take(Edit(head, batch))?,
        }
    }
}

fn read_log(mut frames: Frames, may_be_torn: bool, take: &mut dyn FnMut(Edit) -> Result<()>) -> Result<Ending> {
    let (mut edits, mut length) = (vec![], PREAMBLE_BYTES);
    while let Some((head, batch)) = frames.next()? {
        match head {
            Head::Commit => edits.drain(..).try_for_each(&mut *take)?,
            Head::Synced(_) => {}
            head => edits.push(Edit(head, batch)),
        }
        length = if edits.is_empty() { frames.position } else { length };
    }
    if length < frames.length
        && (!may_be_torn || is_vouched_for(&frames).map_err(|error| unreadable(&frames.path, error))?)
    {
        return Err(frames.broken());
    }
    Ok(Ending { length, torn_bytes: frames.length - length })
}

/// Whether a later frame says that the place where reading stopped was on the disk.
fn is_vouched_for(frames: &Frames) -> std::io::Result<bool> {
    let (mut file, mut rest) = (File::open(&frames.path)?, vec![]);
    file.seek(SeekFrom::Start(frames.position))?;
    file.read_to_end(&mut rest)?;
    let vouches = |mut bytes: &[u8]| {
        let left = bytes.len() as u64;
        let head = Frame::read(&mut bytes, left).ok().flatten().and_then(|frame| frame.head().ok());
        matches!(head, Some(Head::Synced(length)) if length > frames.position)
    };
    Ok((HEADER_BYTES..rest.len())
        .any(|at| rest[at..].starts_with(b"{\"synced\"") && vouches(&rest[at - HEADER_BYTES..])))
}
