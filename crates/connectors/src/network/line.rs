//! A TCP connection whose waits can be ended.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use socket2::{SockRef, TcpKeepalive};
use tailrace_common::{Error, Result};

use crate::runtime::cancellation::{Cancellation, POLL_INTERVAL};

const BUFFER_BYTES: usize = 64 << 10;
/// What is set aside for a message before its bytes have come.
const MOST_RESERVED_BYTES: usize = 16 << 20;

pub struct Line {
    reader: BufReader<TcpStream>,
    pub peer: SocketAddr,
    pub cancellation: Cancellation,
    /// When a read gives up, while the other end has yet to greet.
    deadline: Option<Instant>,
}

impl Line {
    pub fn new(stream: TcpStream, cancellation: &Cancellation) -> io::Result<Line> {
        let peer = stream.peer_addr()?;
        // A call to a free port of this machine may be answered by the caller itself.
        if peer == stream.local_addr()? {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(POLL_INTERVAL))?;
        stream.set_write_timeout(Some(POLL_INTERVAL))?;
        let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(15)).with_interval(Duration::from_secs(5));
        SockRef::from(&stream).set_tcp_keepalive(&keepalive)?;
        Ok(Line {
            reader: BufReader::with_capacity(BUFFER_BYTES, stream),
            peer,
            cancellation: cancellation.clone(),
            deadline: None,
        })
    }

    /// Another handle on the connection, for a thread that reads while this one writes. `cancellation` ends its waits.
    pub fn share(&self, cancellation: &Cancellation) -> Result<Line> {
        let shared = self.stream().try_clone().and_then(|stream| Line::new(stream, cancellation));
        shared.map_err(|error| Error::io("use the connection", error))
    }

    pub fn stream(&self) -> &TcpStream {
        self.reader.get_ref()
    }

    fn patiently<T>(&mut self, mut step: impl FnMut(&mut BufReader<TcpStream>) -> io::Result<T>) -> Result<T> {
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

    /// Runs a handshake, which may take only so long.
    pub fn greet<T>(&mut self, handshake: impl FnOnce(&mut Line) -> Result<T>) -> Result<T> {
        self.deadline = Some(Instant::now() + Duration::from_secs(10));
        let outcome = handshake(self);
        self.deadline = None;
        outcome
    }

    /// Waits for a byte, and says whether one has come before the end.
    pub fn has_more(&mut self) -> Result<bool> {
        self.patiently(|reader| reader.fill_buf().map(|bytes| !bytes.is_empty()))
    }

    /// What can be read with no wait.
    pub fn small_contents(&self) -> &[u8] {
        self.reader.buffer()
    }

    /// Reads just so many bytes.
    pub fn append(&mut self, count: usize, out: &mut Vec<u8>) -> Result<()> {
        let end = out.len() + count;
        out.reserve(count.min(MOST_RESERVED_BYTES));
        self.patiently(|reader| reader.take((end - out.len()) as u64).read_to_end(out))?;
        if out.len() < end { Err(Error::data("it ended in the middle of a message")) } else { Ok(()) }
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (mut bytes, mut filled) = ([0; N], 0);
        while filled < N {
            match self.patiently(|reader| reader.read(&mut bytes[filled..]))? {
                0 => return Err(Error::data("it ended in the middle of a message")),
                count => filled += count,
            }
        }
        Ok(bytes)
    }

    /// Reads what has come, or else waits for a byte. Zero is the end.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        self.patiently(|reader| reader.read(buffer))
    }

    pub fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[self.patiently(|reader| reader.get_mut().write(bytes))?..];
        }
        Ok(())
    }

    /// Fails if the other end has refused something.
    fn check_open(&mut self) -> Result<()> {
        match self.stream().take_error() {
            Ok(None) => Ok(()),
            Ok(Some(error)) | Err(error) => Err(Error::io("use the connection", error)),
        }
    }

    /// Says that nothing follows, and gives the other end a moment to close, or to refuse what it was sent.
    pub fn close(&mut self) -> Result<()> {
        self.check_open()?;
        self.stream().shutdown(Shutdown::Write).map_err(|error| Error::io("use the connection", error))?;
        let (began, mut ignored) = (Instant::now(), [0; 4096]);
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
