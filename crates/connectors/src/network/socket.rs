//! Plain TCP: lines of text, or an Arrow stream.

use arrow::buffer::Buffer;
use tailrace_common::Result;

use super::{CancellableStream, Inbound, Outbound, Protocol};
use crate::formats::columnar::{MAX_MESSAGE_BYTES, body_bytes, too_large};

const TEXT_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct Socket;

impl Protocol for Socket {
    const NAME: &str = "socket";
    const MESSAGE_BYTES: Option<usize> = None;

    fn inbound(mut stream: CancellableStream, is_arrow: bool) -> Result<Option<Box<dyn Inbound>>> {
        Ok(match stream.has_more().unwrap_or(false) {
            false => None,
            true if is_arrow => Some(Box::new(ArrowInbound(stream))),
            true => Some(Box::new(TextInbound(stream, vec![0; TEXT_BYTES]))),
        })
    }

    fn outbound(stream: CancellableStream) -> Result<Box<dyn Outbound>> {
        Ok(Box::new(stream))
    }
}

struct TextInbound(CancellableStream, Vec<u8>);

impl Inbound for TextInbound {
    fn receive(&mut self) -> Result<Option<Buffer>> {
        let count = self.0.read(&mut self.1)?;
        Ok((count > 0).then(|| Buffer::from(&self.1[..count])))
    }
}

struct ArrowInbound(CancellableStream);

impl Inbound for ArrowInbound {
    fn receive(&mut self) -> Result<Option<Buffer>> {
        if !self.0.has_more()? {
            return Ok(None);
        }
        let prefix: [u8; 8] = self.0.array()?;
        let mut message = prefix.to_vec();
        let [marker, length] = [0, 4].map(|start| std::array::from_fn(|byte| prefix[start + byte]));
        match u32::from_le_bytes(length) as usize {
            // A prefix without the continuation marker is refused when it is decoded.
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

impl Outbound for CancellableStream {
    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.write(bytes)
    }

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        CancellableStream::close(self)
    }
}
