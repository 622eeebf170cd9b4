//! A segment: batches that are written once, and last while a value names the file.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tailrace_common::Result;

use crate::folder::{Folder, Kind, Location, unwritable};
use crate::frame::{self, Frames, PREAMBLE_BYTES};

/// The segments of a state folder. Any process may read them, and write one whose number it has been given.
#[derive(Clone)]
pub struct Segments(pub(crate) Arc<Folder>);

impl Segments {
    /// Those of a folder that another process has open.
    pub fn at(location: Location) -> Segments {
        Segments(Folder::new(location).into())
    }

    /// Where they are.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Starts one, with a number from [`Store::number_segments`](crate::Store::number_segments).
    pub fn write(&self, number: u64) -> Result<SegmentWriter<'_>> {
        let file = self.0.create(Kind::Segment, number);
        let file = file.map_err(|error| unwritable(&self.0.file(Kind::Segment, number), error))?;
        Ok(SegmentWriter { folder: &self.0, number, file: Some(file), waiting: vec![], length: PREAMBLE_BYTES })
    }

    /// Opens one that a value names.
    pub fn read(&self, number: u64) -> Result<SegmentReader> {
        self.0.read(Kind::Segment, number).map(SegmentReader)
    }

    /// The length of one, if it is there.
    pub fn length(&self, number: u64) -> Option<u64> {
        self.0.length(Kind::Segment, number)
    }
}

/// A segment under way. It is removed if it is dropped before it is finished.
pub struct SegmentWriter<'a> {
    folder: &'a Folder,
    number: u64,
    file: Option<File>,
    waiting: Vec<u8>,
    length: u64,
}

impl SegmentWriter<'_> {
    /// Adds a batch, with a head that says what it is and is not null.
    pub fn push(&mut self, head: &impl Serialize, batch: &RecordBatch) -> Result<()> {
        const CALL_BYTES: usize = 256 << 10;
        frame::put(head, Some(batch), &mut self.waiting)?;
        if self.waiting.len() >= CALL_BYTES { self.write() } else { Ok(()) }
    }

    fn write(&mut self) -> Result<()> {
        let written = self.file.as_mut().map_or(Ok(()), |file| file.write_all(&self.waiting));
        self.length += self.waiting.len() as u64;
        self.waiting.clear();
        written.map_err(|error| unwritable(&self.folder.file(Kind::Segment, self.number), error))
    }

    /// Puts it on the disk. Gives its number and its length.
    pub fn finish(mut self) -> Result<(u64, u64)> {
        frame::put(&(), None, &mut self.waiting)?;
        self.write()?;
        self.file.iter().try_for_each(|file| self.folder.keep(file, [Kind::Segment; 2], self.number))?;
        self.file = None;
        Ok((self.number, self.length))
    }
}

impl Drop for SegmentWriter<'_> {
    fn drop(&mut self) {
        self.file.iter().for_each(|_| _ = self.folder.remove(Kind::Segment, self.number));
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
    pub fn flaw(&self, why: &str) -> tailrace_common::Error {
        self.0.flaw(why)
    }
}
