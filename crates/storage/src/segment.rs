//! A segment: batches that are written once, and last while a value names the file.

use std::fs::File;
use std::io::Write;

use arrow::array::RecordBatch;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tailrace_plan::Result;

use crate::folder::{Folder, Kind, unwritable};
use crate::frame::{self, Frames};

/// A segment under way. It is removed if it is dropped before it is finished.
pub struct SegmentWriter<'a> {
    folder: &'a Folder,
    number: u64,
    file: Option<File>,
    waiting: Vec<u8>,
    length: u64,
}

impl<'a> SegmentWriter<'a> {
    pub(crate) fn new(folder: &'a Folder, number: u64) -> Result<SegmentWriter<'a>> {
        let file = folder.create(Kind::Segment, number);
        let file = file.map_err(|error| unwritable(&folder.file(Kind::Segment, number), error))?;
        Ok(SegmentWriter { folder, number, file: Some(file), waiting: vec![], length: 0 })
    }

    /// Adds a batch, with a head that says what it is and is not null.
    pub fn push(&mut self, head: &impl Serialize, batch: &RecordBatch) -> Result<()> {
        const CALL_BYTES: usize = 256 << 10;
        frame::put(head, Some(batch), &mut self.waiting)?;
        if self.waiting.len() >= CALL_BYTES { self.write(|_| Ok(())) } else { Ok(()) }
    }

    fn write(&mut self, then: impl FnOnce(&File) -> std::io::Result<()>) -> Result<()> {
        let written = self.file.as_mut().map_or(Ok(()), |file| file.write_all(&self.waiting).and_then(|()| then(file)));
        self.length += self.waiting.len() as u64;
        self.waiting.clear();
        written.map_err(|error| unwritable(&self.folder.file(Kind::Segment, self.number), error))
    }

    /// Puts it on the disk. Gives its number and its length.
    pub fn finish(mut self) -> Result<(u64, u64)> {
        frame::put(&(), None, &mut self.waiting)?;
        self.write(File::sync_data)?;
        self.folder.sync()?;
        self.file = None;
        Ok((self.number, self.length))
    }
}

impl Drop for SegmentWriter<'_> {
    fn drop(&mut self) {
        self.file.iter().for_each(|_| self.folder.remove(Kind::Segment, self.number));
    }
}

/// A segment's batches, in turn.
pub struct SegmentReader(pub(crate) Frames);

impl SegmentReader {
    /// The next, with its head.
    pub fn read<H: DeserializeOwned>(&mut self) -> Result<Option<(H, RecordBatch)>> {
        let (head, batch): (Option<H>, _) = self.0.next()?.ok_or_else(|| self.0.broken())?;
        Ok(head.zip(batch))
    }

    /// The error for a batch that is not what it should be.
    pub fn flaw(&self, why: &str) -> tailrace_plan::Error {
        self.0.flaw(why)
    }
}
