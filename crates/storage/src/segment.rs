//! Segments: files of batches that are written once, and are kept for as long as a value refers to them.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tailrace_common::Result;

use crate::folder::{FileKind, Folder, Location, unwritable};
use crate::frame::{self, FrameReader, PREAMBLE_BYTES};

/// The segments of a state folder. Any process may read them, and write one whose number it has been given.
#[derive(Clone)]
pub struct Segments(pub(crate) Arc<Folder>);

impl Segments {
    /// Accesses the segments of a folder that another process has open.
    pub fn at(location: Location) -> Segments {
        Segments(Folder::new(location).into())
    }

    /// Returns the path or URL of the state folder.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Starts a segment, with a number from [`Store::number_segments`](crate::Store::number_segments).
    pub fn write(&self, number: u64) -> Result<SegmentWriter<'_>> {
        let file = self.0.create(FileKind::Segment, number);
        let file = file.map_err(|error| unwritable(&self.0.file(FileKind::Segment, number), error))?;
        Ok(SegmentWriter { folder: &self.0, number, file: Some(file), waiting: vec![], length: PREAMBLE_BYTES })
    }

    /// Opens a segment that a value refers to.
    pub fn read(&self, number: u64) -> Result<SegmentReader> {
        self.0.read(FileKind::Segment, number).map(SegmentReader)
    }

    /// Returns the length of a segment, or `None` if it does not exist.
    pub fn length(&self, number: u64) -> Option<u64> {
        self.0.length(FileKind::Segment, number)
    }
}

/// Writes one segment. Dropping the writer before [`SegmentWriter::finish`] removes the file.
pub struct SegmentWriter<'a> {
    folder: &'a Folder,
    number: u64,
    file: Option<File>,
    waiting: Vec<u8>,
    length: u64,
}

impl SegmentWriter<'_> {
    /// Appends a batch, with a head that describes it. The head must not serialise as JSON's null, which ends a
    /// segment.
    pub fn push(&mut self, head: &impl Serialize, batch: &RecordBatch) -> Result<()> {
        const CALL_BYTES: usize = 256 << 10;
        frame::put(head, Some(batch), &mut self.waiting)?;
        if self.waiting.len() >= CALL_BYTES { self.write() } else { Ok(()) }
    }

    fn write(&mut self) -> Result<()> {
        let written = self.file.as_mut().map_or(Ok(()), |file| file.write_all(&self.waiting));
        self.length += self.waiting.len() as u64;
        self.waiting.clear();
        written.map_err(|error| unwritable(&self.folder.file(FileKind::Segment, self.number), error))
    }

    /// Makes the segment durable, and returns its number and its length.
    pub fn finish(mut self) -> Result<(u64, u64)> {
        frame::put(&(), None, &mut self.waiting)?;
        self.write()?;
        if let Some(file) = &self.file {
            self.folder.keep(file, [FileKind::Segment; 2], self.number)?;
        }
        self.file = None;
        Ok((self.number, self.length))
    }
}

impl Drop for SegmentWriter<'_> {
    fn drop(&mut self) {
        if self.file.is_some() {
            self.folder.remove(FileKind::Segment, self.number);
        }
    }
}

/// Reads a segment's batches in order.
pub struct SegmentReader(pub(crate) FrameReader);

impl SegmentReader {
    /// Returns the next batch with its head, or `None` at the end of the segment.
    pub fn read<H: DeserializeOwned>(&mut self) -> Result<Option<(H, RecordBatch)>> {
        let (head, batch): (Option<H>, _) = self.0.next()?.ok_or_else(|| self.0.broken())?;
        Ok(head.zip(batch))
    }

    /// Returns the error for a batch whose contents are not what the caller expects.
    pub fn corrupt(&self, why: &str) -> tailrace_common::Error {
        self.0.corrupt(why)
    }
}
