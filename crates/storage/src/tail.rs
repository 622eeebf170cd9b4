//! The end of the log, where commits are written.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::thread::JoinHandle;

use tailrace_common::{Error, Result};

use crate::contents::Values;
use crate::folder::{Folder, Kind, unwritable};
use crate::log::Span;

pub struct Tail {
    pub span: Option<Span>,
    /// The last log, once it has been opened for writing, and where its last commit ends.
    pub file: Option<Arc<File>>,
    pub length: u64,
    /// On an object store, the commits for the next log. The length is then that of all logs since the base.
    pub unsent: Vec<u8>,
    pub base_bytes: u64,
    pub commits: u64,
    pub values: Values,
    /// Segments that no value has named since some commit.
    pub unnamed: Vec<(u64, u64)>,
    pub compaction: Option<JoinHandle<Option<(u64, u64)>>>,
    /// How many logs there were when a compaction was last tried, until one succeeds.
    pub tried_logs: u64,
    /// After a failed sync the system may have dropped what it could not write, so no later one can be trusted.
    pub failure: Option<Error>,
}

impl Tail {
    /// Makes the last log ready for writing, and clears what a crash has left.
    pub fn open(&mut self, folder: &Folder) -> Result<Arc<File>> {
        self.check()?;
        if let Some(file) = &self.file {
            return Ok(file.clone());
        }
        folder.numbers(Kind::Draft)?.into_iter().for_each(|number| _ = folder.remove(Kind::Draft, number));
        let file = match self.span {
            None => folder.create_whole(Kind::Log, 1, |_| Ok(()))?,
            Some(span) => {
                remove_before(folder, span.first)?;
                let path = folder.file(Kind::Log, span.last);
                let file = File::options().write(true).open(&path);
                let file = file.and_then(|file| file.set_len(self.length).map(|()| file));
                file.map_err(|error| unwritable(&path, error))?
            }
        };
        self.span.get_or_insert(Span { first: 1, last: 1 });
        Ok(self.file.insert(file.into()).clone())
    }

    fn path(&self, folder: &Folder) -> std::path::PathBuf {
        folder.file(Kind::Log, self.span.map_or(1, |span| span.last))
    }

    pub fn write(&mut self, folder: &Folder, bytes: &[u8]) -> Result<()> {
        if folder.objects.is_some() {
            self.check()?;
            self.unsent.extend_from_slice(bytes);
        } else {
            self.open(folder)?
                .write_all_at(bytes, self.length)
                .map_err(|error| unwritable(&self.path(folder), error))?;
        }
        self.length += bytes.len() as u64;
        Ok(())
    }

    /// Takes back what a write that failed may have left.
    pub fn cut(&mut self, length: u64, error: &Error) {
        self.unsent.truncate(self.unsent.len().saturating_sub((self.length - length) as usize));
        self.length = length;
        if self.file.as_ref().is_some_and(|file| file.set_len(length).is_err()) {
            self.failure = Some(error.clone());
        }
    }

    /// Waits for the compaction under way, if any, and takes its base.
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

/// Removes the logs and bases that a base has made needless.
pub fn remove_before(folder: &Folder, base: u64) -> Result<()> {
    for kind in [Kind::Log, Kind::Base] {
        // None goes while an earlier one stays.
        let _ = folder.numbers(kind)?.into_iter().filter(|own| *own < base).all(|own| folder.remove(kind, own));
    }
    Ok(())
}
