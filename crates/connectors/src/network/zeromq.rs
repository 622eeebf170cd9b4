//! ZeroMQ's PULL and PUSH sockets, in ZMTP 3.0 with no security.
//!
//! It is spoken here because the libraries merge all peers into one queue. That hides which connection a message came on
//! and when one has ended, and a partition's watermark needs both.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};

use arrow::buffer::Buffer;
use parking_lot::Mutex;
use tailrace_common::{Error, Result};

use super::{Inlet, Line, Outlet, Protocol};
use crate::formats::columnar::{MAX_MESSAGE_BYTES, too_large};
use crate::runtime::cancellation::{CancelOnDrop, Cancellation};

/// The flags of a frame: that its length has eight bytes, and that it is a command.
const LONG: u8 = 2;
const COMMAND: u8 = 4;
const MOST_COMMAND_BYTES: usize = 64 << 10;
/// Small frames are gathered up to this.
const GATHERED_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
pub struct ZeroMq;

impl Protocol for ZeroMq {
    const NAME: &str = "zeromq";
    const MESSAGE_BYTES: Option<usize> = Some(16 << 20);

    fn inlet(mut line: Line, is_arrow: bool) -> Result<Option<Box<dyn Inlet>>> {
        let has_spoken = line.greet(|line| handshake(line, "PULL", "PUSH"))?;
        Ok(has_spoken.then(|| Box::new(Pull { line, is_arrow }) as _))
    }

    fn outlet(mut line: Line) -> Result<Box<dyn Outlet>> {
        match line.greet(|line| handshake(line, "PUSH", "PULL"))? {
            true => Ok(Box::new(Push::new(line)?)),
            false => Err(stranger()),
        }
    }
}

fn stranger() -> Error {
    Error::data("the other end does not speak ZeroMQ 3 with no security")
        .hint("for plain TCP, use the connector socket")
}

fn put_head(flags: u8, length: usize, out: &mut Vec<u8>) {
    match u8::try_from(length) {
        Ok(length) => out.extend([flags, length]),
        Err(_) => out.extend([flags | LONG].into_iter().chain((length as u64).to_be_bytes())),
    }
}

fn command(line: &mut Line, body: &[&[u8]]) -> Result<()> {
    let (body, mut frame) = (body.concat(), vec![]);
    put_head(COMMAND, body.len(), &mut frame);
    line.write(&[frame, body].concat())
}

/// Appends a frame's body, and says whether it is a command.
fn read_frame(line: &mut Line, out: &mut Vec<u8>) -> Result<bool> {
    let [flags] = line.array()?;
    let length = if flags & LONG == 0 { line.array::<1>()?[0].into() } else { u64::from_be_bytes(line.array()?) };
    if length > if flags & COMMAND == 0 { MAX_MESSAGE_BYTES } else { MOST_COMMAND_BYTES } as u64 {
        return Err(too_large(length));
    }
    line.append(length as usize, out).map(|()| flags & COMMAND != 0)
}

/// Answers a command if it is a heartbeat. A peer that sends those hangs up when they get no answer.
fn answer_ping(received: &[u8], line: &mut Line) -> Result<()> {
    match received {
        [4, b'P', b'I', b'N', b'G', _, _, context @ ..] => command(line, &[b"\x04PONG", context]),
        _ => Ok(()),
    }
}

/// Says whether the other end has said anything at all.
fn handshake(line: &mut Line, own: &str, wanted: &str) -> Result<bool> {
    let mut greeting = [0; 64];
    greeting[..16].copy_from_slice(b"\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL");
    if !line.write(&greeting).and_then(|()| line.has_more()).unwrap_or(false) {
        return Ok(false);
    }
    if line.small_contents()[0] != 0xff || !matches!(line.array::<11>()?, [.., mark, 3..=255] if mark & 1 == 1) {
        return Err(stranger());
    }
    if !line.array::<53>()?[1..].starts_with(b"NULL\0") {
        return Err(stranger());
    }
    command(line, &[b"\x05READY\x0bSocket-Type\0\0\0\x04", own.as_bytes()])?;
    let mut ready = vec![];
    let is_command = read_frame(line, &mut ready)?;
    match ready.strip_prefix(b"\x05READY").filter(|_| is_command).and_then(socket_type).ok_or_else(stranger)? {
        kind if kind == wanted.as_bytes() => Ok(true),
        kind => Err(Error::data(format!("the other end is a {} socket", kind.escape_ascii()))
            .hint(format!("make it a {wanted} socket"))),
    }
}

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
    line: Line,
    is_arrow: bool,
}

impl Pull {
    fn has_whole_frame(&self) -> bool {
        match self.line.small_contents() {
            [flags, length, body @ ..] if flags & LONG == 0 => body.len() >= (*length).into(),
            [_, rest @ ..] => {
                rest.split_first_chunk().is_some_and(|(length, body)| body.len() as u64 >= u64::from_be_bytes(*length))
            }
            [] => false,
        }
    }
}

impl Inlet for Pull {
    /// Each frame holds whole rows, or whole Arrow messages.
    fn receive(&mut self) -> Result<Option<Buffer>> {
        let mut bytes = vec![];
        while bytes.is_empty() || (!self.is_arrow && bytes.len() < GATHERED_BYTES && self.has_whole_frame()) {
            if !self.line.has_more()? {
                return Ok(None);
            }
            let start = bytes.len();
            if read_frame(&mut self.line, &mut bytes)? {
                // A sender that has closed may have left more rows.
                let _ = answer_ping(&bytes.split_off(start), &mut self.line);
            } else if !self.is_arrow && bytes.last().is_some_and(|last| *last != b'\n') {
                bytes.push(b'\n');
            }
        }
        Ok(Some(bytes.into()))
    }
}

struct Push {
    /// It is locked while whole frames are written, so that no answer to a heartbeat lands inside one.
    line: Arc<Mutex<Line>>,
    held: Vec<u8>,
    /// What keeps the thread that answers heartbeats going, and where that reports a connection that has failed.
    heartbeats: Option<(CancelOnDrop, Receiver<Error>)>,
}

impl Push {
    fn new(line: Line) -> Result<Push> {
        let (cancellation, writer) = (Cancellation::default(), line.share(&line.cancellation)?);
        let (mut reader, writer) = (line, Arc::new(Mutex::new(writer)));
        reader.cancellation = cancellation.clone();
        let (answerer, (failed, failure)) = (writer.clone(), sync_channel(1));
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
        Ok(Push { line: writer, held: vec![], heartbeats: Some((cancellation.cancel_on_drop(), failure)) })
    }

    /// Writes the frames that are held, and then the rest of the last.
    fn write(&mut self, rest: &[u8]) -> Result<()> {
        let mut line = self.line.lock();
        line.write(&self.held).and_then(|()| line.write(rest)).map(|()| self.held.clear())
    }
}

impl Outlet for Push {
    fn send(&mut self, message: &[u8]) -> Result<()> {
        put_head(0, message.len(), &mut self.held);
        if self.held.len() + message.len() > GATHERED_BYTES {
            return self.write(message);
        }
        self.held.extend(message);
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
        self.line.lock().close()
    }
}
