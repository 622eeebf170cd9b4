//! ZeroMQ's PULL and PUSH sockets, in ZMTP 3.0 with no security.
//!
//! The protocol is implemented here because the libraries merge all peers into one queue. That hides which connection a
//! message came on and when a connection has ended, and a partition's watermark needs both.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};

use arrow::buffer::Buffer;
use parking_lot::Mutex;
use tailrace_common::{Error, Result};

use super::{CancellableStream, Inbound, Outbound, Protocol};
use crate::formats::columnar::{MAX_MESSAGE_BYTES, too_large};
use crate::runtime::cancellation::{CancelOnDrop, Cancellation};

/// The flag of a frame whose length takes eight bytes.
const LONG: u8 = 2;
/// The flag of a frame that is a command, and not a message.
const COMMAND: u8 = 4;
const MAX_COMMAND_BYTES: usize = 64 << 10;
/// Small frames are buffered until they add up to this size.
const GATHERED_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
pub struct ZeroMq;

impl Protocol for ZeroMq {
    const NAME: &str = "zeromq";
    const MESSAGE_BYTES: Option<usize> = Some(16 << 20);

    fn inbound(mut stream: CancellableStream, is_arrow: bool) -> Result<Option<Box<dyn Inbound>>> {
        let has_spoken = stream.with_handshake_deadline(|stream| handshake(stream, "PULL", "PUSH"))?;
        Ok(has_spoken.then(|| Box::new(Pull { stream, is_arrow }) as _))
    }

    fn outbound(mut stream: CancellableStream) -> Result<Box<dyn Outbound>> {
        match stream.with_handshake_deadline(|stream| handshake(stream, "PUSH", "PULL"))? {
            true => Ok(Box::new(Push::new(stream)?)),
            false => Err(not_zeromq()),
        }
    }
}

fn not_zeromq() -> Error {
    Error::data("the other end does not speak ZeroMQ 3 with no security")
        .hint("for plain TCP, use the connector socket")
}

fn write_frame_header(flags: u8, length: usize, out: &mut Vec<u8>) {
    match u8::try_from(length) {
        Ok(length) => out.extend([flags, length]),
        Err(_) => out.extend([flags | LONG].into_iter().chain((length as u64).to_be_bytes())),
    }
}

fn command(stream: &mut CancellableStream, body: &[&[u8]]) -> Result<()> {
    let body = body.concat();
    let mut frame = vec![];
    write_frame_header(COMMAND, body.len(), &mut frame);
    stream.write(&[frame, body].concat())
}

/// Reads a frame and appends its body. Returns true if it is a command.
fn read_frame(stream: &mut CancellableStream, out: &mut Vec<u8>) -> Result<bool> {
    let [flags] = stream.array()?;
    let length = if flags & LONG == 0 { stream.array::<1>()?[0].into() } else { u64::from_be_bytes(stream.array()?) };
    if length > if flags & COMMAND == 0 { MAX_MESSAGE_BYTES } else { MAX_COMMAND_BYTES } as u64 {
        return Err(too_large(length));
    }
    stream.append(length as usize, out).map(|()| flags & COMMAND != 0)
}

/// Answers a command if it is a heartbeat. A peer that sends those hangs up when they get no answer.
fn answer_ping(received: &[u8], stream: &mut CancellableStream) -> Result<()> {
    match received {
        [4, b'P', b'I', b'N', b'G', _, _, context @ ..] => command(stream, &[b"\x04PONG", context]),
        _ => Ok(()),
    }
}

/// Exchanges greetings and socket types. Returns false if the peer disconnects before it sends a byte.
fn handshake(stream: &mut CancellableStream, local_type: &str, peer_type: &str) -> Result<bool> {
    let mut greeting = [0; 64];
    greeting[..16].copy_from_slice(b"\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL");
    if !stream.write(&greeting).and_then(|()| stream.has_more()).unwrap_or(false) {
        return Ok(false);
    }
    if stream.buffered()[0] != 0xff || !matches!(stream.array::<11>()?, [.., mark, 3..=255] if mark & 1 == 1) {
        return Err(not_zeromq());
    }
    if !stream.array::<53>()?[1..].starts_with(b"NULL\0") {
        return Err(not_zeromq());
    }
    command(stream, &[b"\x05READY\x0bSocket-Type\0\0\0\x04", local_type.as_bytes()])?;
    let mut ready = vec![];
    let is_command = read_frame(stream, &mut ready)?;
    match ready.strip_prefix(b"\x05READY").filter(|_| is_command).and_then(socket_type).ok_or_else(not_zeromq)? {
        kind if kind == peer_type.as_bytes() => Ok(true),
        kind => Err(Error::data(format!("the other end is a {} socket", kind.escape_ascii()))
            .hint(format!("make it a {peer_type} socket"))),
    }
}

/// Finds the property `Socket-Type` in the body of a READY command.
fn socket_type(mut properties: &[u8]) -> Option<&[u8]> {
    loop {
        let (length, rest) = properties.split_first()?;
        let (name, rest) = rest.split_at_checked((*length).into())?;
        let (length, rest) = rest.split_first_chunk()?;
        let (value, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
        if name.eq_ignore_ascii_case(b"Socket-Type") {
            return Some(value);
        }
        properties = rest;
    }
}

struct Pull {
    stream: CancellableStream,
    is_arrow: bool,
}

impl Pull {
    fn has_whole_frame(&self) -> bool {
        match self.stream.buffered() {
            [flags, length, body @ ..] if flags & LONG == 0 => body.len() >= (*length).into(),
            [_, rest @ ..] => {
                rest.split_first_chunk().is_some_and(|(length, body)| body.len() as u64 >= u64::from_be_bytes(*length))
            }
            [] => false,
        }
    }
}

impl Inbound for Pull {
    /// Each frame holds whole rows, or whole Arrow messages.
    fn receive(&mut self) -> Result<Option<Buffer>> {
        let mut bytes = vec![];
        while bytes.is_empty() || (!self.is_arrow && bytes.len() < GATHERED_BYTES && self.has_whole_frame()) {
            if !self.stream.has_more()? {
                return Ok(None);
            }
            let start = bytes.len();
            if read_frame(&mut self.stream, &mut bytes)? {
                // The answer may fail if the sender has closed, but rows that it sent may still be waiting to be read.
                let _ = answer_ping(&bytes.split_off(start), &mut self.stream);
            } else if !self.is_arrow && bytes.last().is_some_and(|last| *last != b'\n') {
                bytes.push(b'\n');
            }
        }
        Ok(Some(bytes.into()))
    }
}

struct Push {
    /// The connection, which is locked while whole frames are written so that no answer to a heartbeat lands inside
    /// one.
    stream: Arc<Mutex<CancellableStream>>,
    buffered_frames: Vec<u8>,
    /// The guard that stops the thread that answers heartbeats, and the channel on which that thread reports an error.
    heartbeats: Option<(CancelOnDrop, Receiver<Error>)>,
}

impl Push {
    fn new(stream: CancellableStream) -> Result<Push> {
        let cancellation = Cancellation::default();
        let writer = Arc::new(Mutex::new(stream.share(&stream.cancellation)?));
        let mut reader = stream;
        reader.cancellation = cancellation.clone();
        let answerer = writer.clone();
        let (failed, failure) = sync_channel(1);
        crate::runtime::background::spawn("zeromq", move || {
            let mut answer_all = || {
                while !reader.cancellation.is_due() && reader.has_more()? {
                    let mut frame = vec![];
                    if read_frame(&mut reader, &mut frame)? {
                        answer_ping(&frame, &mut answerer.lock())?;
                    }
                }
                Ok(())
            };
            if let Some(error) = answer_all().err().filter(|_| !reader.cancellation.is_due()) {
                let _ = failed.send(error);
            }
        })?;
        Ok(Push { stream: writer, buffered_frames: vec![], heartbeats: Some((cancellation.cancel_on_drop(), failure)) })
    }

    /// Writes the buffered frames, and then `rest`, which is the body of the last one.
    fn write(&mut self, rest: &[u8]) -> Result<()> {
        let mut stream = self.stream.lock();
        stream.write(&self.buffered_frames).and_then(|()| stream.write(rest)).map(|()| self.buffered_frames.clear())
    }
}

impl Outbound for Push {
    fn send(&mut self, message: &[u8]) -> Result<()> {
        write_frame_header(0, message.len(), &mut self.buffered_frames);
        if self.buffered_frames.len() + message.len() > GATHERED_BYTES {
            return self.write(message);
        }
        self.buffered_frames.extend(message);
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.write(&[])
    }

    fn close(&mut self) -> Result<()> {
        // A reset is reported only to the first read after it, which may have been the thread's.
        if let Some((cancel_on_drop, failure)) = self.heartbeats.take() {
            drop(cancel_on_drop);
            failure.recv().map_or(Ok(()), Err)?;
        }
        self.stream.lock().close()
    }
}
