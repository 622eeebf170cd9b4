//! The last tier: runs of rows in files, as Arrow IPC.
//!
//! A file has no name from the start, so the system frees it when its last run is dropped, and
//! however the process ends.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use tailrace_common::{Error, Result};
use tailrace_exec::batch::Batch;
use tailrace_exec::memory::Consumer;
use tailrace_plan::job::Slot;

use crate::state::portable::{read_ipc, write_ipc};

/// A file takes no more once it is this long. That doubles with each few files that are in use.
const FILE_BYTES: u64 = 64 << 20;
const FILES_OF_A_SIZE: usize = 8;

/// Rows, in memory or not.
#[derive(Clone)]
pub enum Run {
    Hot(Batch),
    Cold(Cold),
}

#[derive(Clone)]
pub struct Cold {
    file: Arc<File>,
    offset: u64,
    bytes: usize,
    rows: usize,
    slots: Arc<[Slot]>,
}

impl Run {
    pub fn rows(&self) -> usize {
        match self {
            Run::Hot(frame) => frame.rows,
            Run::Cold(cold) => cold.rows,
        }
    }

    /// The memory that it takes once it is loaded.
    pub fn bytes(&self) -> usize {
        match self {
            Run::Hot(frame) => frame.size_bytes(),
            Run::Cold(cold) => cold.bytes,
        }
    }

    pub fn is_cold(&self) -> bool {
        matches!(self, Run::Cold(_))
    }

    /// The memory that it takes now, if that can be freed.
    pub fn hot_bytes(&self) -> usize {
        if self.is_cold() { 0 } else { self.bytes() }
    }

    pub fn load(self) -> Result<Batch> {
        let cold = match self {
            Run::Hot(frame) => return Ok(frame),
            Run::Cold(cold) => cold,
        };
        let mut bytes = vec![0; cold.bytes];
        cold.file.read_exact_at(&mut bytes, cold.offset).map_err(|error| Error::io("read spilled state", error))?;
        Ok(Batch::new(cold.slots.iter().copied().zip(read_ipc(bytes)?), cold.rows))
    }
}

/// Where one worker's share of a step spills.
pub struct Disk {
    pub consumer: Arc<Consumer>,
    /// The files that may be in use. Only the last is written to, and it is so long.
    files: Vec<Weak<File>>,
    length: u64,
}

/// `/tmp` is often memory itself.
fn folders() -> Vec<PathBuf> {
    match std::env::var_os("TMPDIR").filter(|folder| !folder.is_empty()) {
        Some(folder) => vec![folder.into()],
        None => vec!["/var/tmp".into(), "/tmp".into()],
    }
}

fn failure(folder: &Path, error: std::io::Error) -> Error {
    Error::io(format!("spill state to {}", folder.display()), error)
        .hint("set TMPDIR to a folder with room, or raise memory_limit")
}

impl Disk {
    pub fn new(consumer: &Arc<Consumer>) -> Disk {
        Disk { consumer: consumer.clone(), files: vec![], length: 0 }
    }

    /// See [`Budget::unit_bytes`](tailrace_exec::memory::Budget).
    pub fn unit_bytes(&self) -> usize {
        self.consumer.budget.unit_bytes
    }

    fn file(&mut self) -> Result<Arc<File>> {
        let most_bytes = FILE_BYTES << (self.files.len() / FILES_OF_A_SIZE).min(20);
        if let Some(file) = self.files.last().and_then(Weak::upgrade).filter(|_| self.length < most_bytes) {
            return Ok(file);
        }
        let folders = folders();
        let create = |folder: &PathBuf| tempfile::tempfile_in(folder).map_err(|error| failure(folder, error));
        let file = Arc::new(create(&folders[0]).or_else(|error| folders.get(1).map_or(Err(error), create))?);
        self.files.retain(|file| file.strong_count() > 0);
        self.files.push(Arc::downgrade(&file));
        self.length = 0;
        Ok(file)
    }

    /// Writes frames that have the same slots, with few calls.
    pub fn write(&mut self, frames: impl IntoIterator<Item = Batch>) -> Result<Vec<Run>> {
        const CALL_BYTES: usize = 256 << 10;
        let (mut frames, mut runs, mut bytes) = (frames.into_iter().peekable(), vec![], vec![]);
        let Some(first) = frames.peek() else { return Ok(runs) };
        let (slots, file): (Arc<[Slot]>, _) = (first.columns.keys().copied().collect(), self.file()?);
        while let Some(Batch { columns, rows, .. }) = frames.next() {
            let start = bytes.len();
            write_ipc(columns.into_values().collect(), rows, &mut bytes)?;
            let (file_of_run, offset, slots) = (file.clone(), self.length + start as u64, slots.clone());
            runs.push(Run::Cold(Cold { file: file_of_run, offset, bytes: bytes.len() - start, rows, slots }));
            if bytes.len() >= CALL_BYTES || frames.peek().is_none() {
                file.write_all_at(&bytes, self.length).map_err(|error| failure(&folders()[0], error))?;
                self.consumer.metrics.spill(bytes.len());
                self.length += bytes.len() as u64;
                bytes.clear();
            }
        }
        Ok(runs)
    }

    pub fn write_one(&mut self, frame: Batch) -> Result<Run> {
        Ok(self.write([frame])?.remove(0))
    }

    /// Loads runs that are needed all at once, unless they are too large for that.
    pub fn load(&self, runs: Vec<Run>) -> Result<Vec<Batch>> {
        self.consumer.allow(runs.iter().filter(|run| run.is_cold()).map(Run::bytes).sum())?;
        runs.into_iter().map(Run::load).collect()
    }
}
