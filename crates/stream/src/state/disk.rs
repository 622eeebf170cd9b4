//! Spills runs of rows to temporary files, as Arrow IPC.
//!
//! The files have no names, so the system frees each when its last run is dropped, or however the process ends.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use tailrace_common::{Error, Result, types, wire};
use tailrace_exec::batch::Batch;
use tailrace_exec::memory::Consumer;
use tailrace_plan::job::Slot;

/// A new file is begun once the current one has this size. The size doubles for every few files that are in use.
const FILE_BYTES: u64 = 64 << 20;
const FILES_OF_A_SIZE: usize = 8;

/// Some rows, in memory or on disk.
#[derive(Clone)]
pub enum Run {
    InMemory(Batch),
    Spilled(Spilled),
}

/// The location of a run on disk.
#[derive(Clone)]
pub struct Spilled {
    file: Arc<File>,
    offset: u64,
    bytes: usize,
    rows: usize,
    slots: Arc<[Slot]>,
}

impl Run {
    pub fn rows(&self) -> usize {
        match self {
            Run::InMemory(batch) => batch.rows,
            Run::Spilled(spilled) => spilled.rows,
        }
    }

    /// Returns the memory that the run takes once it is loaded.
    pub fn bytes(&self) -> usize {
        match self {
            Run::InMemory(batch) => batch.size_bytes(),
            Run::Spilled(spilled) => spilled.bytes,
        }
    }

    pub fn is_spilled(&self) -> bool {
        matches!(self, Run::Spilled(_))
    }

    /// Returns the memory that spilling the run would free.
    pub fn resident_bytes(&self) -> usize {
        if self.is_spilled() { 0 } else { self.bytes() }
    }

    pub fn load(self) -> Result<Batch> {
        let spilled = match self {
            Run::InMemory(batch) => return Ok(batch),
            Run::Spilled(spilled) => spilled,
        };
        let mut bytes = vec![0; spilled.bytes];
        spilled
            .file
            .read_exact_at(&mut bytes, spilled.offset)
            .map_err(|error| Error::io("read spilled state", error))?;
        Ok(Batch::new(
            spilled.slots.iter().copied().zip(wire::read_ipc(bytes)?.columns().iter().cloned()),
            spilled.rows,
        ))
    }
}

/// The temporary files of one worker's share of a step.
pub struct Disk {
    pub consumer: Arc<Consumer>,
    /// The files that may still be in use. Only the last is written to, and `length` is its size.
    files: Vec<Weak<File>>,
    length: u64,
}

/// Returns the folders to try, in order. `/var/tmp` comes first because `/tmp` is often in memory.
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

    /// Returns the query's [`unit_bytes`](tailrace_exec::memory::Budget::unit_bytes).
    pub fn unit_bytes(&self) -> usize {
        self.consumer.budget.unit_bytes
    }

    fn file(&mut self) -> Result<Arc<File>> {
        let max_bytes = FILE_BYTES << (self.files.len() / FILES_OF_A_SIZE).min(20);
        if let Some(file) = self.files.last().and_then(Weak::upgrade).filter(|_| self.length < max_bytes) {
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

    /// Writes batches that have the same slots, with few system calls, and returns a run for each.
    pub fn write(&mut self, batches: impl IntoIterator<Item = Batch>) -> Result<Vec<Run>> {
        const CALL_BYTES: usize = 256 << 10;
        let mut batches = batches.into_iter().peekable();
        let mut runs = vec![];
        let mut bytes = vec![];
        let Some(first) = batches.peek() else { return Ok(runs) };
        let (slots, file): (Arc<[Slot]>, _) = (first.columns.keys().copied().collect(), self.file()?);
        while let Some(Batch { columns, rows, .. }) = batches.next() {
            let start = bytes.len();
            wire::write_ipc(&types::batch(columns.into_values().collect(), rows)?, &mut bytes)?;
            let file_of_run = file.clone();
            let offset = self.length + start as u64;
            let slots = slots.clone();
            runs.push(Run::Spilled(Spilled { file: file_of_run, offset, bytes: bytes.len() - start, rows, slots }));
            if bytes.len() >= CALL_BYTES || batches.peek().is_none() {
                file.write_all_at(&bytes, self.length).map_err(|error| failure(&folders()[0], error))?;
                self.consumer.metrics.spill(bytes.len());
                self.length += bytes.len() as u64;
                bytes.clear();
            }
        }
        Ok(runs)
    }

    pub fn write_one(&mut self, batch: Batch) -> Result<Run> {
        Ok(self.write([batch])?.remove(0))
    }

    /// Loads runs that are all needed at once, or fails if they do not fit the memory limit.
    pub fn load(&self, runs: Vec<Run>) -> Result<Vec<Batch>> {
        self.consumer.allow(runs.iter().filter(|run| run.is_spilled()).map(Run::bytes).sum())?;
        runs.into_iter().map(Run::load).collect()
    }
}
