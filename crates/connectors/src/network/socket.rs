//! Plain TCP: lines of text, or an Arrow stream.

use arrow::buffer::Buffer;
use tailrace_common::Result;

use super::{Inlet, Line, Outlet, Protocol};
use crate::formats::columnar::{MAX_MESSAGE_BYTES, body_bytes, too_large};

const TEXT_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct Socket;

impl Protocol for Socket {
    const NAME: &str = "socket";
    const MESSAGE_BYTES: Option<usize> = None;

    fn inlet(mut line: Line, is_arrow: bool) -> Result<Option<Box<dyn Inlet>>> {
        Ok(match line.has_more().unwrap_or(false) {
            false => None,
            true if is_arrow => Some(Box::new(Batches(line))),
            true => Some(Box::new(Text(line, vec![0; TEXT_BYTES]))),
        })
    }

    fn outlet(line: Line) -> Result<Box<dyn Outlet>> {
        Ok(Box::new(line))
    }
}

struct Text(Line, Vec<u8>);

impl Inlet for Text {
    fn receive(&mut self) -> Result<Option<Buffer>> {
        let count = self.0.read(&mut self.1)?;
        Ok((count > 0).then(|| Buffer::from(&self.1[..count])))
    }
}

struct Batches(Line);

impl Inlet for Batches {
    fn receive(&mut self) -> Result<Option<Buffer>> {
        if !self.0.has_more()? {
            return Ok(None);
        }
        let prefix: [u8; 8] = self.0.array()?;
        let (mut message, [marker, length]) =
            (prefix.to_vec(), [0, 4].map(|at| [0, 1, 2, 3].map(|own| prefix[at + own])));
        match u32::from_le_bytes(length) as usize {
            // With no marker, it is refused when it is decoded.
            length if length == 0 || marker != [0xff; 4] => {}
            length if length > MAX_MESSAGE_BYTES => return Err(too_large(length as u64)),
            length => {
                self.0.append(length, &mut message)?;
                self.0.append(body_bytes(&message[8..])?, &mut message)?;
            }
        }
        Ok(Some(message.into()))
    }
}

impl Outlet for Line {
    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.write(bytes)
    }

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        Line::close(self)
    }
}
