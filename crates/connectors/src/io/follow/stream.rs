//! The bytes of a generation, as a stream that returns `WouldBlock` while it has no more.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::generation::{Form, Generation};
use super::identity::{Positioned, decompressed};
use super::log::Log;
use crate::io::bytes::Stream;

/// One generation of a log, from whichever file has it at each read.
pub struct GenerationStream {
    log: Arc<Log>,
    id: u64,
    /// The number of bytes that the stream has given.
    offset: u64,
    /// The rest of a copy or an archive, once the generation is read from one.
    rest: Option<Stream>,
}

impl GenerationStream {
    pub fn new(log: Arc<Log>, id: u64) -> GenerationStream {
        GenerationStream { log, id, offset: 0, rest: None }
    }

    /// Reads from the file that has the generation's own bytes. Returns `None` if that file no longer has them.
    fn read_growing(
        &self,
        generation: &mut Generation,
        file: &Arc<File>,
        buffer: &mut [u8],
    ) -> io::Result<Option<usize>> {
        if self.offset >= generation.identity.bytes && !generation.refresh(file)? {
            return Ok(None);
        }
        let wanted = generation.identity.bytes.saturating_sub(self.offset).min(buffer.len() as u64) as usize;
        if wanted == 0 {
            return Ok(Some(0));
        }
        if generation.open.strong_count() == 0 {
            generation.open = self.log.shared.open_files.keep(file);
        }
        let count = file.read_at(&mut buffer[..wanted], generation.identity.padding + self.offset)?;
        // Only now is it known that the file was not truncated before those bytes were read.
        Ok(generation.identity.holds(file)?.then_some(count))
    }

    /// Opens a copy or an archive at the position that the stream has reached.
    fn open_rest(&self, generation: &Generation) -> io::Result<Option<Stream>> {
        let Some(entry) = generation.entry().filter(|_| generation.form != Form::Growing) else { return Ok(None) };
        let file = match entry.open() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        let start = generation.identity.padding + self.offset;
        if generation.form == Form::Copy {
            return Ok(Some(Box::new(Positioned(file, start))));
        }
        let mut text = decompressed(file, &entry.path)?;
        io::copy(&mut text.by_ref().take(start), &mut io::sink())?;
        Ok(Some(text))
    }
}

impl Read for GenerationStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let log = self.log.clone();
        let mut state = log.state.lock();
        let index = state.index_of(self.id).ok_or(ErrorKind::WouldBlock)?;
        let is_succeeded = state.is_succeeded(index);
        let generation = &mut state.generations[index];
        let file = if self.rest.is_none() { generation.growing_file()? } else { None };
        if file.is_none() && self.rest.is_none() {
            self.rest = self.open_rest(generation)?;
        }
        let count = match (&file, &mut self.rest) {
            (Some(file), _) => self.read_growing(generation, file, buffer)?,
            (None, Some(rest)) => Some(rest.read(buffer)?),
            // A lost generation ends cleanly only if none of it is missing, so that no half of a row is taken for one.
            (None, None) if generation.is_lost() && self.offset >= generation.identity.bytes => return Ok(0),
            (None, None) => None,
        };
        self.offset += count.unwrap_or(0) as u64;
        generation.taken = self.offset;
        match count {
            Some(0) if self.rest.is_some() || (is_succeeded && generation.finished.is_none()) => Ok(0),
            Some(0) => Err(ErrorKind::WouldBlock.into()),
            Some(count) => Ok(count),
            None => {
                log.shared.open_files.close(&mut generation.open);
                // The tracker must compare its bytes, even if its size and its time have not changed.
                generation.stamp.size_bytes = u64::MAX;
                log.shared.wants_scan.store(true, Relaxed);
                Err(ErrorKind::WouldBlock.into())
            }
        }
    }
}
