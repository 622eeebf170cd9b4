//! The format of every file: a preamble, and then frames, each with a JSON head and optionally an Arrow batch.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use arrow::array::RecordBatch;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tailrace_common::wire::{read_ipc, write_ipc};
use tailrace_common::{Error, Result};

const MAGIC: &[u8; 8] = b"TAILRACE";
/// The version that is written, and the latest that is read.
pub const VERSION: u32 = 1;
pub const PREAMBLE_BYTES: u64 = 12;
pub const HEADER_BYTES: usize = 20;

pub fn preamble() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes()].concat()
}

/// Appends a frame.
pub fn put(head: &impl Serialize, batch: Option<&RecordBatch>, bytes: &mut Vec<u8>) -> Result<()> {
    let start = bytes.len();
    bytes.resize(start + HEADER_BYTES, 0);
    serde_json::to_writer(&mut *bytes, head).map_err(Error::internal)?;
    let head_bytes = bytes.len() - start - HEADER_BYTES;
    batch.map_or(Ok(()), |batch| write_ipc(batch, bytes))?;
    let (header, rest) = bytes[start..].split_at_mut(HEADER_BYTES);
    header[..4].copy_from_slice(&u32::try_from(head_bytes).map_err(Error::internal)?.to_le_bytes());
    header[4..12].copy_from_slice(&((rest.len() - head_bytes) as u64).to_le_bytes());
    header[12..16].copy_from_slice(&crc32fast::hash(rest).to_le_bytes());
    let header_sum = crc32fast::hash(&header[..16]);
    header[16..].copy_from_slice(&header_sum.to_le_bytes());
    Ok(())
}

/// A frame whose checksums hold.
pub struct CheckedFrame {
    head: Vec<u8>,
    body: Vec<u8>,
}

impl CheckedFrame {
    /// Reads a frame from an input that has `left` bytes left. Returns `None` if the bytes are cut short or are not a
    /// frame.
    pub fn read(input: &mut impl Read, left: u64) -> io::Result<Option<CheckedFrame>> {
        let Some(left) = left.checked_sub(HEADER_BYTES as u64) else { return Ok(None) };
        let mut header = [0; HEADER_BYTES];
        input.read_exact(&mut header)?;
        let number =
            |bytes: std::ops::Range<usize>| header[bytes].iter().rfold(0, |all, byte| all << 8 | u64::from(*byte));
        let (head_bytes, body_bytes) = (number(0..4), number(4..12));
        if u64::from(crc32fast::hash(&header[..16])) != number(16..20) || head_bytes.saturating_add(body_bytes) > left {
            return Ok(None);
        }
        let (mut head, mut body) = (vec![0; head_bytes as usize], vec![0; body_bytes as usize]);
        let mut sum = crc32fast::Hasher::new();
        for part in [&mut head, &mut body] {
            input.read_exact(part)?;
            sum.update(part);
        }
        Ok((u64::from(sum.finalize()) == number(12..16)).then_some(CheckedFrame { head, body }))
    }

    pub fn head<H: DeserializeOwned>(&self) -> serde_json::Result<H> {
        serde_json::from_slice(&self.head)
    }
}

/// Reads a file's frames in order.
pub struct FrameReader {
    pub path: PathBuf,
    file: BufReader<File>,
    /// Where the next frame starts, and where the file ends.
    pub position: u64,
    pub length: u64,
}

pub fn unreadable(path: &Path, cause: io::Error) -> Error {
    Error::io(format!("read {}", path.display()), cause)
}

pub fn damaged(path: &Path, what: impl std::fmt::Display) -> Error {
    Error::data(format!("the state is damaged: {} {what}", path.display()))
        .hint("restore the folder from a copy, or remove it to start afresh")
        .coded("XX001")
}

impl FrameReader {
    /// Starts to read `file`, the result of opening what messages call `path`, and checks its preamble.
    pub fn new(file: io::Result<File>, path: &Path) -> Result<FrameReader> {
        let file = file.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => damaged(path, "is missing"),
            _ => unreadable(path, error),
        })?;
        let length = file.metadata().map_err(|error| unreadable(path, error))?.len();
        let (mut file, mut start) = (BufReader::with_capacity(64 << 10, file), [0; PREAMBLE_BYTES as usize]);
        if file.read_exact(&mut start).is_err() || !start.starts_with(MAGIC) {
            return Err(damaged(path, "does not start as a file of Tailrace's does"));
        }
        match u32::from_le_bytes([start[8], start[9], start[10], start[11]]) {
            0 => Err(damaged(path, "has no version")),
            1..=VERSION => Ok(FrameReader { path: path.into(), file, position: PREAMBLE_BYTES, length }),
            version => Err(Error::data(format!(
                "{} is of format version {version}, which is newer than this Tailrace's {VERSION}",
                path.display()
            ))
            .hint("use the later Tailrace that wrote it")),
        }
    }

    /// Returns the next frame's head and batch, or `None` at the end of the file or where there is no whole frame.
    pub fn next<H: DeserializeOwned>(&mut self) -> Result<Option<(H, Option<RecordBatch>)>> {
        let frame = CheckedFrame::read(&mut self.file, self.length - self.position);
        let Some(frame) = frame.map_err(|error| unreadable(&self.path, error))? else { return Ok(None) };
        let bytes = HEADER_BYTES + frame.head.len() + frame.body.len();
        let head = frame.head().map_err(|error| self.corrupt(&error.to_string()))?;
        let batch = (!frame.body.is_empty()).then(|| read_ipc(frame.body)).transpose();
        let batch = batch.map_err(|error| self.corrupt(error.message()))?;
        self.position += bytes as u64;
        Ok(Some((head, batch)))
    }

    /// Returns the error for the frame at `position`.
    pub fn corrupt(&self, why: &str) -> Error {
        damaged(&self.path, format_args!("cannot be read at byte {}: {why}", self.position))
    }

    /// Returns the error for a frame that was expected where [`FrameReader::next`] found none.
    pub fn broken(&self) -> Error {
        self.corrupt("it is cut short, or its checksum is wrong")
    }
}
