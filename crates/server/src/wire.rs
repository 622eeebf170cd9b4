//! Sends and receives the protocol's messages over a blocking socket, with or without TLS.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use bytes::BytesMut;
use openssl::ssl::{Ssl, SslContext, SslStream};
use pgwire::messages::{DecodeContext, Message, PgWireFrontendMessage};

use crate::error::{ClientError, Result, code};

/// The size limit of a message from a client that has not logged in.
const MAX_LOGIN_BYTES: usize = 10_000;
/// The size limit of a message from a client that has logged in.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// The most bytes that are read at once, and the most output that is buffered.
const BUFFER_BYTES: usize = 64 << 10;

/// A socket that other threads can shut down, as a stream that OpenSSL can own.
struct SharedSocket(Arc<TcpStream>);

impl Read for SharedSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&*self.0).read(buffer)
    }
}

impl Write for SharedSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self.0).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Wire {
    socket: Arc<TcpStream>,
    tls: Option<SslStream<SharedSocket>>,
    /// Tells the decoder which messages may come next.
    pub context: DecodeContext,
    max_bytes: usize,
    chunk: Vec<u8>,
    input: BytesMut,
    output: Vec<u8>,
}

impl Wire {
    pub fn new(socket: Arc<TcpStream>) -> Wire {
        Wire {
            socket,
            tls: None,
            context: DecodeContext::default(),
            max_bytes: MAX_LOGIN_BYTES,
            chunk: vec![0; BUFFER_BYTES],
            input: BytesMut::new(),
            output: vec![],
        }
    }

    /// Flushes the output, and encrypts all that follows.
    pub fn encrypt(&mut self, context: &SslContext) -> Result<()> {
        // Whoever sent these bytes, they must not pass for a part of the encrypted session.
        if !self.input.is_empty() {
            return Err(ClientError::fatal(code::PROTOCOL_VIOLATION, "plain text came after the request for TLS"));
        }
        self.flush()?;
        let stream = Ssl::new(context).and_then(|ssl| SslStream::new(ssl, SharedSocket(self.socket.clone())));
        Ok(self.tls.insert(stream.map_err(io::Error::other)?).accept().map_err(io::Error::other)?)
    }

    pub fn is_encrypted(&self) -> bool {
        self.tls.is_some()
    }

    /// Raises the size limit of messages, for a client that has logged in.
    pub fn trust(&mut self) {
        self.max_bytes = MAX_MESSAGE_BYTES;
    }

    /// Returns the type of the next message, if that has begun to arrive.
    pub fn next_type(&self) -> Option<u8> {
        self.input.first().copied()
    }

    /// Returns the next message. All output is flushed before this waits for one.
    pub fn receive(&mut self) -> Result<PgWireFrontendMessage> {
        loop {
            self.check_next()?;
            if let Some(message) = PgWireFrontendMessage::decode(&mut self.input, &self.context)? {
                return Ok(message);
            }
            self.flush()?;
            let read = match &mut self.tls {
                Some(tls) => tls.read(&mut self.chunk),
                None => (&*self.socket).read(&mut self.chunk),
            };
            match read {
                Ok(0) => return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
                Ok(count) => self.input.extend_from_slice(&self.chunk[..count]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Refuses a message that is too long before it is read, and SQL that is not UTF-8, which the decoder would alter.
    fn check_next(&self) -> Result<()> {
        let start = usize::from(!self.context.awaiting_frontend_startup);
        let Some(length) = self.input.get(start..).and_then(<[u8]>::first_chunk) else { return Ok(()) };
        let length = u32::from_be_bytes(*length) as usize;
        if length > self.max_bytes {
            let message = format!("a message is longer than the limit of {} bytes", self.max_bytes);
            return Err(ClientError::fatal(code::PROTOCOL_VIOLATION, message));
        }
        if let ([b'Q' | b'P'], Some(body)) = (&self.input[..start], self.input.get(5..=length))
            && body.split(|byte| *byte == 0).take(2).any(|text| str::from_utf8(text).is_err())
        {
            return Err(ClientError::fatal(code::BAD_ENCODING, "the SQL is not UTF-8"));
        }
        Ok(())
    }

    /// Adds a message to the output.
    pub fn send(&mut self, message: impl Message) -> Result<()> {
        let mut encoded = BytesMut::new();
        message.encode(&mut encoded)?;
        self.output.extend_from_slice(&encoded);
        self.flush_if_full()
    }

    /// Adds a message of this type, whose body is written in place.
    pub fn send_with(&mut self, message_type: u8, body: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
        let start = self.output.len();
        self.output.extend([message_type, 0, 0, 0, 0]);
        body(&mut self.output);
        let Ok(length) = i32::try_from(self.output.len() - start - 1) else {
            self.output.truncate(start);
            return Err(ClientError::new(code::LIMIT, "a row is longer than the limit of 2 GB"));
        };
        self.output[start + 1..start + 5].copy_from_slice(&length.to_be_bytes());
        self.flush_if_full()
    }

    /// Flushes the output and sends TLS's closing alert, without which a client takes the end for a failure.
    pub fn close(mut self) -> Result<()> {
        self.flush()?;
        if let Some(tls) = &mut self.tls {
            tls.shutdown().map_err(io::Error::other)?;
        }
        Ok(())
    }

    fn flush_if_full(&mut self) -> Result<()> {
        if self.output.len() >= BUFFER_BYTES { self.flush() } else { Ok(()) }
    }

    pub fn flush(&mut self) -> Result<()> {
        if self.output.is_empty() {
            return Ok(());
        }
        let written = match &mut self.tls {
            Some(tls) => tls.write_all(&self.output),
            None => (&*self.socket).write_all(&self.output),
        };
        self.output.clear();
        self.output.shrink_to(2 * BUFFER_BYTES);
        Ok(written?)
    }
}
