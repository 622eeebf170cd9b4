//! A TCP connection whose blocking reads and writes can be cancelled.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use socket2::{SockRef, TcpKeepalive};
use tailrace_common::{Error, Result};

use crate::runtime::cancellation::{Cancellation, POLL_INTERVAL};

const BUFFER_BYTES: usize = 64 << 10;
/// The most memory that is reserved for a message before its bytes have arrived.
const MAX_RESERVED_BYTES: usize = 16 << 20;

pub struct CancellableStream {
    reader: BufReader<TcpStream>,
    pub peer: SocketAddr,
    pub cancellation: Cancellation,
    /// The time at which reads fail, during a handshake.
    deadline: Option<Instant>,
}

impl CancellableStream {
    pub fn new(stream: TcpStream, cancellation: &Cancellation) -> io::Result<CancellableStream> {
        let peer = stream.peer_addr()?;
        // TCP lets a socket that dials a free port of its own machine connect to itself.
        if peer == stream.local_addr()? {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(POLL_INTERVAL))?;
        stream.set_write_timeout(Some(POLL_INTERVAL))?;
        let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(15)).with_interval(Duration::from_secs(5));
        SockRef::from(&stream).set_tcp_keepalive(&keepalive)?;
        Ok(CancellableStream {
            reader: BufReader::with_capacity(BUFFER_BYTES, stream),
            peer,
            cancellation: cancellation.clone(),
            deadline: None,
        })
    }

    /// Returns another handle on the connection, so that one thread can read while another writes. `cancellation` ends
    /// the waits of the new handle.
    pub fn share(&self, cancellation: &Cancellation) -> Result<CancellableStream> {
        let shared = self.stream().try_clone().and_then(|stream| CancellableStream::new(stream, cancellation));
        shared.map_err(|error| Error::io("use the connection", error))
    }

    pub fn stream(&self) -> &TcpStream {
        self.reader.get_ref()
    }

    /// Repeats a read or a write whenever the socket's short timeout passes, until it is cancelled.
    fn retry_on_timeout<T>(&mut self, mut step: impl FnMut(&mut BufReader<TcpStream>) -> io::Result<T>) -> Result<T> {
        let failure = |error| Error::io("use the connection", error);
        loop {
            match step(&mut self.reader) {
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    self.cancellation.check().map_err(failure)?;
                    if self.deadline.is_some_and(|deadline| Instant::now() > deadline) {
                        return Err(failure(ErrorKind::TimedOut.into()));
                    }
                }
                outcome => return outcome.map_err(failure),
            }
        }
    }

    /// Runs a handshake, which fails if it takes more than ten seconds.
    pub fn with_handshake_deadline<T>(
        &mut self,
        handshake: impl FnOnce(&mut CancellableStream) -> Result<T>,
    ) -> Result<T> {
        self.deadline = Some(Instant::now() + Duration::from_secs(10));
        let outcome = handshake(self);
        self.deadline = None;
        outcome
    }

    /// Waits for a byte. Returns false if the peer closes the connection first.
    pub fn has_more(&mut self) -> Result<bool> {
        self.retry_on_timeout(|reader| reader.fill_buf().map(|bytes| !bytes.is_empty()))
    }

    /// Returns the bytes that can be read without waiting.
    pub fn buffered(&self) -> &[u8] {
        self.reader.buffer()
    }

    /// Reads exactly `count` bytes, and appends them to `out`.
    pub fn append(&mut self, count: usize, out: &mut Vec<u8>) -> Result<()> {
        let end = out.len() + count;
        out.reserve(count.min(MAX_RESERVED_BYTES));
        self.retry_on_timeout(|reader| reader.take((end - out.len()) as u64).read_to_end(out))?;
        if out.len() < end { Err(Error::data("it ended in the middle of a message")) } else { Ok(()) }
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        let mut filled = 0;
        while filled < N {
            match self.retry_on_timeout(|reader| reader.read(&mut bytes[filled..]))? {
                0 => return Err(Error::data("it ended in the middle of a message")),
                count => filled += count,
            }
        }
        Ok(bytes)
    }

    /// Reads the bytes that have arrived, waiting for at least one. Returns 0 at the end of the stream.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        self.retry_on_timeout(|reader| reader.read(buffer))
    }

    pub fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[self.retry_on_timeout(|reader| reader.get_mut().write(bytes))?..];
        }
        Ok(())
    }

    /// Fails if the socket has a pending error, such as a reset by the peer.
    fn check_open(&mut self) -> Result<()> {
        match self.stream().take_error() {
            Ok(None) => Ok(()),
            Ok(Some(error)) | Err(error) => Err(Error::io("use the connection", error)),
        }
    }

    /// Shuts down writing, and waits a second for the peer to close, or to reset the connection over unread data.
    pub fn close(&mut self) -> Result<()> {
        self.check_open()?;
        self.stream().shutdown(Shutdown::Write).map_err(|error| Error::io("use the connection", error))?;
        let began = Instant::now();
        let mut ignored = [0; 4096];
        while began.elapsed() < Duration::from_secs(1) {
            match self.reader.read(&mut ignored) {
                Ok(0) => break,
                Err(error) if error.kind() == ErrorKind::ConnectionReset => {
                    return Err(Error::io("use the connection", error));
                }
                _ => {}
            }
        }
        self.check_open()
    }
}
