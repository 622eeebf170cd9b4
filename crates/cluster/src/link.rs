//! One encrypted connection. A frame is a length and Noise's ciphertext, and a frame with no plaintext is a heartbeat.

use std::io::{self, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use snow::StatelessTransportState;
use timely::communication::allocator::zero_copy::stream::Stream;

use crate::monitor::LinkMonitor;

const HEARTBEAT: Duration = Duration::from_millis(500);

const TAG_BYTES: usize = 16;
const FRAME_BYTES: usize = u16::MAX as usize;

/// A connection whose handshake is done. One thread may read while others write.
pub struct EncryptedStream {
    keys: StatelessTransportState,
    reading: Mutex<Reading>,
    writing: Mutex<Writing>,
}

struct Reading {
    socket: BufReader<TcpStream>,
    nonce: u64,
    cipher: Vec<u8>,
    plain: Vec<u8>,
    /// The part of `plain` that has not been read yet.
    left: std::ops::Range<usize>,
}

struct Writing {
    socket: TcpStream,
    nonce: u64,
    frame: Vec<u8>,
}

/// Reads one frame into `room`, without decrypting it.
pub fn read_frame<'a>(socket: &mut impl Read, room: &'a mut [u8]) -> io::Result<&'a [u8]> {
    let mut length = [0; 2];
    socket.read_exact(&mut length)?;
    let frame = room.get_mut(..u16::from_be_bytes(length).into()).ok_or(io::ErrorKind::InvalidData)?;
    socket.read_exact(frame).map(|()| &*frame)
}

impl EncryptedStream {
    pub fn new(socket: TcpStream, keys: StatelessTransportState) -> io::Result<EncryptedStream> {
        let [cipher, plain] = [(); 2].map(|()| vec![0; FRAME_BYTES]);
        let reader = BufReader::new(socket.try_clone()?);
        Ok(EncryptedStream {
            keys,
            reading: Reading { socket: reader, nonce: 0, cipher, plain, left: 0..0 }.into(),
            writing: Writing { socket, nonce: 0, frame: vec![0; 2 + FRAME_BYTES] }.into(),
        })
    }

    /// Sends `bytes`, or a heartbeat if there are none. Calls `count` with the size of each frame.
    fn write(&self, bytes: &[u8], count: impl Fn(usize)) -> io::Result<()> {
        let Writing { socket, nonce, frame } = &mut *self.writing.lock();
        for part in bytes.chunks(FRAME_BYTES - TAG_BYTES).chain(bytes.is_empty().then_some(bytes)) {
            let length = self.keys.write_message(*nonce, part, &mut frame[2..]).map_err(io::Error::other)?;
            frame[..2].copy_from_slice(&(length as u16).to_be_bytes());
            socket.write_all(&frame[..2 + length])?;
            *nonce += 1;
            count(2 + length);
        }
        Ok(())
    }

    /// Blocks until some bytes arrive. Calls `count` with the size of each frame.
    fn read(&self, into: &mut [u8], count: impl Fn(usize)) -> io::Result<usize> {
        let Reading { socket, nonce, cipher, plain, left } = &mut *self.reading.lock();
        while left.start == left.end {
            let frame = read_frame(socket, cipher)?;
            let forged = |_| io::Error::other("what came from it has been tampered with");
            *left = 0..self.keys.read_message(*nonce, frame, plain).map_err(forged)?;
            *nonce += 1;
            count(2 + frame.len());
        }
        let length = into.len().min(left.len());
        into[..length].copy_from_slice(&plain[left.start..][..length]);
        left.start += length;
        Ok(length)
    }

    /// Sends a message, and returns the peer's. Each must fit in one frame.
    pub fn exchange(&self, message: &[u8]) -> io::Result<Vec<u8>> {
        let mut theirs = vec![0; FRAME_BYTES];
        self.write(message, drop)?;
        self.read(&mut theirs, drop).map(|length| theirs[..length].to_vec())
    }
}

/// A connection whose operations never return an error: any failure ends the process.
#[derive(Clone)]
pub struct Link {
    sealed: Arc<EncryptedStream>,
    peer: usize,
    monitor: Arc<LinkMonitor>,
}

impl Link {
    pub(crate) fn new(sealed: EncryptedStream, peer: usize, monitor: &Arc<LinkMonitor>) -> io::Result<Link> {
        let link = Link { sealed: sealed.into(), peer, monitor: monitor.clone() };
        let beating = link.clone();
        let beat = move || {
            while Arc::strong_count(&beating.sealed) > 1 {
                beating.put(&[]);
                std::thread::sleep(HEARTBEAT);
            }
        };
        std::thread::Builder::new().name("tailrace-heartbeat".into()).spawn(beat).map(|_| link)
    }

    fn put(&self, bytes: &[u8]) {
        let count = |bytes| _ = self.monitor.sent_bytes.fetch_add(bytes as u64, Relaxed);
        self.sealed.write(bytes, count).unwrap_or_else(|error| self.monitor.lose(self.peer, error))
    }

    fn get(&self, into: &mut [u8]) -> usize {
        let count = |bytes| _ = self.monitor.received_bytes.fetch_add(bytes as u64, Relaxed);
        self.sealed.read(into, count).unwrap_or_else(|error| self.monitor.lose(self.peer, error))
    }

    /// Sends several messages in one write. Blocks while the peer does not read.
    pub fn send<M: AsRef<[u8]>>(&self, messages: impl IntoIterator<Item = M>) {
        let mut bytes = vec![];
        for message in messages {
            bytes.extend((message.as_ref().len() as u64).to_le_bytes());
            bytes.extend_from_slice(message.as_ref());
        }
        self.put(&bytes)
    }

    /// Discards incoming bytes until the peer closes the connection.
    pub fn wait_for_end(&self) {
        while self.sealed.read(&mut [0; 1024], drop).is_ok() {}
    }

    /// Blocks until the next message arrives, and returns it.
    pub fn receive(&self) -> Vec<u8> {
        let fill = |mut rest: &mut [u8]| {
            while !rest.is_empty() {
                rest = {
                    let length = self.get(rest);
                    &mut rest[length..]
                };
            }
        };
        let mut length = [0; 8];
        fill(&mut length);
        let mut message = vec![0; u64::from_le_bytes(length) as usize];
        fill(&mut message);
        message
    }
}

impl Read for Link {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        Ok(self.get(into))
    }
}

impl Write for Link {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.put(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Lets timely use a link. A link always blocks, and lasts as long as the process.
impl Stream for Link {
    fn try_clone(&self) -> io::Result<Link> {
        Ok(self.clone())
    }

    fn set_nonblocking(&self, _: bool) -> io::Result<()> {
        Ok(())
    }

    fn shutdown(&self, _: Shutdown) -> io::Result<()> {
        Ok(())
    }
}
