//! The end of the log, where commits are written.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::thread::JoinHandle;

use tailrace_common::{Error, Result};

use crate::contents::Values;
use crate::folder::{FileKind, Folder, unwritable};
use crate::log::LogRange;

/// Once a process has made `FEW_COMMITS`, one of less than `SMALL_COMMIT_BYTES` makes room for more like it.
const FEW_COMMITS: u64 = 64;
const SMALL_COMMIT_BYTES: usize = 16 << 10;
const ZEROED_BYTES: usize = 256 << 10;

pub struct Tail {
    pub span: Option<LogRange>,
    /// The last log, once it has been opened for writing, and where its last commit ends.
    pub file: Option<Arc<File>>,
    pub length: u64,
    /// Where the zeros end that have been written ahead of the commits. A sync within them need not wait for the file
    /// system to record a new length, which takes about as long again.
    pub zeroed: u64,
    /// On an object store, the commits that wait for the next log. There, `length` is that of all the logs since the
    /// base.
    pub unsent: Vec<u8>,
    pub base_bytes: u64,
    pub commits: u64,
    pub values: Values,
    /// The segments that no value refers to, each after the number of the commit that dropped its last reference.
    pub unreferenced: Vec<(u64, u64)>,
    pub compaction: Option<JoinHandle<Option<(u64, u64)>>>,
    /// How many logs there were when a compaction was last tried, until one succeeds.
    pub tried_logs: u64,
    /// The error that stopped all writing. After a failed sync the system may have dropped what it could not write, so
    /// no later sync can be trusted.
    pub failure: Option<Error>,
}

impl Tail {
    /// Opens the last log for writing, and removes what a crash has left behind.
    pub fn open(&mut self, folder: &Folder) -> Result<Arc<File>> {
        self.check()?;
        if let Some(file) = &self.file {
            return Ok(file.clone());
        }
        folder.numbers(FileKind::Draft)?.into_iter().for_each(|number| _ = folder.remove(FileKind::Draft, number));
        let file = match self.span {
            None => folder.create_whole(FileKind::Log, 1, |_| Ok(()))?,
            Some(span) => {
                remove_before(folder, span.first)?;
                let path = folder.file(FileKind::Log, span.last);
                let file = File::options().write(true).open(&path);
                let file = file.and_then(|file| file.set_len(self.length).map(|()| file));
                file.map_err(|error| unwritable(&path, error))?
            }
        };
        self.span.get_or_insert(LogRange { first: 1, last: 1 });
        Ok(self.file.insert(file.into()).clone())
    }

    fn path(&self, folder: &Folder) -> std::path::PathBuf {
        folder.file(FileKind::Log, self.span.map_or(1, |span| span.last))
    }

    pub fn write(&mut self, folder: &Folder, bytes: &[u8]) -> Result<()> {
        if folder.objects.is_some() {
            self.check()?;
            self.unsent.extend_from_slice(bytes);
        } else {
            let (file, end) = (self.open(folder)?, self.length + bytes.len() as u64);
            file.write_all_at(bytes, self.length).map_err(|error| unwritable(&self.path(folder), error))?;
            if end > self.zeroed && bytes.len() < SMALL_COMMIT_BYTES && self.commits >= FEW_COMMITS {
                // The zeros only save time, so a disk that has no room for them is no failure.
                let _ = file.write_all_at(&vec![0; ZEROED_BYTES], end);
                self.zeroed = end + ZEROED_BYTES as u64;
            }
        }
        self.length += bytes.len() as u64;
        Ok(())
    }

    /// Truncates the log to `length`, which removes what a failed write may have left.
    pub fn cut(&mut self, length: u64, error: &Error) {
        self.unsent.truncate(self.unsent.len().saturating_sub((self.length - length) as usize));
        (self.length, self.zeroed) = (length, 0);
        if self.file.as_ref().is_some_and(|file| file.set_len(length).is_err()) {
            self.failure = Some(error.clone());
        }
    }

    /// Removes the zeros after the last commit.
    pub fn trim(&mut self) -> std::io::Result<()> {
        let has_zeros = std::mem::take(&mut self.zeroed) > self.length;
        self.file.as_ref().filter(|_| has_zeros).map_or(Ok(()), |file| file.set_len(self.length))
    }

    /// Waits for the running compaction, if there is one, and adopts its base.
    pub fn end_compaction(&mut self) {
        let made = self.compaction.take().and_then(|thread| thread.join().ok()?);
        if let Some(((first, bytes), span)) = made.zip(self.span.as_mut()) {
            (span.first, self.base_bytes, self.tried_logs) = (first, bytes, 0);
        }
    }

    /// Fails if no more can be written.
    pub fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    pub fn fail(&mut self, error: Error) -> Error {
        self.failure.insert(error.hint("no more can be written until Tailrace starts again")).clone()
    }
}

/// Removes the logs and bases that base number `base` replaces.
pub fn remove_before(folder: &Folder, base: u64) -> Result<()> {
    for kind in [FileKind::Log, FileKind::Base] {
        // A file is removed only after all earlier ones, which the protocol for object stores relies on.
        let _ =
            folder.numbers(kind)?.into_iter().filter(|number| *number < base).all(|number| folder.remove(kind, number));
    }
    Ok(())
}
