//! Streams of bytes that never wait. A stream that has nothing for now returns `WouldBlock`.

use std::io::{self, Cursor, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};

use parking_lot::Mutex;

use crate::io::listing::File;

pub type Stream = Box<dyn Read + Send>;

/// A file that is open only during a read, so that ten thousand can be under way at once.
pub struct Reopening {
    file: File,
    /// The position in the file at which the bytes of `in_hand` end.
    position: u64,
    in_hand: Cursor<Vec<u8>>,
    /// The least number of bytes that one request fetches of an object.
    least_bytes: u64,
    /// True if a read has reached the end of a local file, so that it need not be opened again to find that out.
    is_at_end: bool,
}

impl Reopening {
    pub fn new(file: &File) -> Reopening {
        Reopening::at(file, 0, 1 << 20)
    }

    pub fn at(file: &File, position: u64, least_bytes: u64) -> Reopening {
        Reopening { file: file.clone(), position, in_hand: Cursor::default(), least_bytes, is_at_end: false }
    }
}

impl Read for Reopening {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.is_at_end {
            return Ok(0);
        }
        if !self.file.is_remote() {
            let count = std::fs::File::open(&self.file.path)?.read_at(buffer, self.position)?;
            self.position += count as u64;
            // Files such as those in /proc have no size, and come in short reads.
            self.is_at_end = count < buffer.len() && self.position == self.file.size_bytes;
            return Ok(count);
        }
        if self.in_hand.position() == self.in_hand.get_ref().len() as u64 {
            let mut bytes = vec![];
            self.position +=
                self.file.read_range(self.position, self.least_bytes.max(buffer.len() as u64), &mut bytes)? as u64;
            self.in_hand = Cursor::new(bytes);
        }
        self.in_hand.read(buffer)
    }
}

impl Seek for Reopening {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let unread = self.in_hand.get_ref().len() as u64 - self.in_hand.position();
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.file.size_bytes.checked_add_signed(offset),
            SeekFrom::Current(offset) => (self.position - unread).checked_add_signed(offset),
        };
        self.position = position.ok_or(ErrorKind::InvalidInput)?;
        self.in_hand = Cursor::default();
        self.is_at_end = false;
        Ok(self.position)
    }
}

/// The callback for when a pipe has more bytes. It is set once a query reads the pipe.
pub type Waker = Arc<Mutex<Option<Arc<dyn Fn() + Send + Sync>>>>;

/// A pipe, read by a thread of its own so that no worker waits on it.
pub struct Pipe {
    blocks: Receiver<io::Result<Vec<u8>>>,
    current: Cursor<Vec<u8>>,
}

impl Pipe {
    pub fn spawn(mut source: Stream, waker: Waker) -> io::Result<Pipe> {
        const BLOCK_BYTES: usize = 256 << 10;
        const MOST_BLOCKS: usize = 32;
        let (sender, blocks) = sync_channel(MOST_BLOCKS);
        let wake = move || {
            if let Some(wake) = waker.lock().clone() {
                wake();
            }
        };
        std::thread::Builder::new().name("tailrace-pipe".into()).spawn(move || {
            let mut buffer = vec![0; BLOCK_BYTES];
            let read = catch_unwind(AssertUnwindSafe(|| {
                loop {
                    let block = match source.read(&mut buffer) {
                        Ok(0) => break,
                        Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                        result => result.map(|count| buffer[..count].to_vec()),
                    };
                    if (block.is_err(), sender.send(block).is_err()) != (false, false) {
                        break;
                    }
                    wake();
                }
            }));
            if read.is_err() {
                let _ = sender.send(Err(io::Error::other("the thread that reads it has panicked")));
            }
            drop(sender);
            wake();
        })?;
        Ok(Pipe { blocks, current: Cursor::default() })
    }
}

impl Read for Pipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.position() == self.current.get_ref().len() as u64 {
            self.current = Cursor::new(match self.blocks.try_recv() {
                Ok(block) => block?,
                Err(TryRecvError::Empty) => return Err(ErrorKind::WouldBlock.into()),
                Err(TryRecvError::Disconnected) => return Ok(0),
            });
        }
        self.current.read(buffer)
    }
}
