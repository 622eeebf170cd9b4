//! The sender fills registered buffers and offers each. The receiver fetches it with one read, and sends a receipt.
//! An offer of no bytes is the end.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::buffer::Buffer;
use parking_lot::Mutex;
use tailrace_common::{Error, Result};
use tailrace_kernels::verbs::{self, Link, Offer, Region};

use super::{BUFFER_BYTES, CancellableStream, Inbound, Outbound};
use crate::formats::columnar::too_large;

const GREETING: &[u8; 16] = b"tailrace rdma 1\n";
const SENDERS_BUFFERS: usize = 3;
const RECEIVERS_BUFFERS: usize = 8;

fn failure(cause: std::io::Error) -> Error {
    Error::io("use RDMA", cause)
}

pub fn check() -> Result<()> {
    let cure = "it takes libibverbs and a device that ibv_devinfo lists; without them, use the connector socket";
    verbs::check().map_err(|error| failure(error).hint(cure).near("rdma"))
}

/// Exchanges RDMA addresses over TCP. Returns `None` if the peer disconnects before it sends a byte.
fn open_link(stream: &mut CancellableStream) -> Result<Option<Link>> {
    stream.with_handshake_deadline(|stream| {
        if !stream.write(GREETING).and_then(|()| stream.has_more()).unwrap_or(false) {
            return Ok(None);
        } else if stream.array()? != *GREETING {
            return Err(Error::data("the other end is no table of the connector rdma"));
        }
        let mut link = stream.stream().local_addr().and_then(|local| Link::open(local.ip())).map_err(failure)?;
        stream.write(&link.address())?;
        link.connect(stream.array()?).map_err(failure)?;
        // No read starts before both ends are ready for it.
        stream.write(&[0]).and_then(|()| stream.array::<1>()).map(|_| Some(link))
    })
}

fn regions(link: &Link, count: usize, are_offered: bool) -> Result<Vec<Region>> {
    let cure =
        format!("allow {} MB of locked memory for each connection, as with ulimit -l", (count * BUFFER_BYTES) >> 20);
    (0..count).map(|_| link.region(BUFFER_BYTES, are_offered).map_err(|error| failure(error).hint(&cure))).collect()
}

pub fn inbound(mut stream: CancellableStream) -> Result<Option<Box<dyn Inbound>>> {
    let Some(link) = open_link(&mut stream)? else { return Ok(None) };
    let pool = Arc::new(regions(&link, RECEIVERS_BUFFERS, false)?.into());
    Ok(Some(Box::new(RdmaInbound { stream, link, pool })))
}

pub fn outbound(mut stream: CancellableStream) -> Result<Box<dyn Outbound>> {
    let link = open_link(&mut stream)?.ok_or_else(|| Error::data("the other end has left"))?;
    let regions = regions(&link, SENDERS_BUFFERS, true)?.into();
    Ok(Box::new(RdmaOutbound { stream, _link: link, regions, filled: 0, offered: 0 }))
}

type Pool = Arc<Mutex<Vec<Region>>>;

/// Received bytes in a buffer of the pool. The buffer returns to the pool when the last column in it is dropped.
struct PooledBuffer {
    region: Option<Region>,
    length: usize,
    pool: Pool,
}

impl AsRef<[u8]> for PooledBuffer {
    fn as_ref(&self) -> &[u8] {
        self.region.as_ref().map_or(&[], |region| &region.bytes()[..self.length])
    }
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        self.pool.lock().extend(self.region.take());
    }
}

struct RdmaInbound {
    stream: CancellableStream,
    link: Link,
    pool: Pool,
}

impl Inbound for RdmaInbound {
    fn receive(&mut self) -> Result<Option<Buffer>> {
        let offer = Offer::from(self.stream.array()?);
        match offer.length() {
            0 => return Ok(None),
            length if length > BUFFER_BYTES => return Err(too_large(length as u64)),
            _ => {}
        }
        let region = self.pool.lock().pop().ok_or_else(|| Error::internal("no buffer is free"))?;
        let region = self.link.read(offer, region, || self.stream.cancellation.check()).map_err(failure)?;
        self.stream.write(&[0])?;
        let buffer = PooledBuffer { region: Some(region), length: offer.length(), pool: self.pool.clone() };
        // A join may keep columns for long, so the last buffer is never lent.
        let is_last = self.pool.lock().is_empty();
        Ok(Some(if is_last { Buffer::from(buffer.as_ref()) } else { bytes::Bytes::from_owner(buffer).into() }))
    }
}

struct RdmaOutbound {
    stream: CancellableStream,
    _link: Link,
    /// The registered buffers. The first is being filled, and the last `offered` of them await receipts.
    regions: VecDeque<Region>,
    filled: usize,
    offered: usize,
}

impl RdmaOutbound {
    fn await_receipts(&mut self, max_offered: usize) -> Result<()> {
        while self.offered > max_offered {
            if self.stream.read(&mut [0])? == 0 {
                return Err(Error::io("use the connection", "it was closed"));
            }
            self.offered -= 1;
        }
        Ok(())
    }
}

impl Outbound for RdmaOutbound {
    fn send(&mut self, message: &[u8]) -> Result<()> {
        if self.filled + message.len() > BUFFER_BYTES {
            self.flush()?;
        }
        self.regions[0].bytes_mut()[self.filled..][..message.len()].copy_from_slice(message);
        self.filled += message.len();
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        if self.filled > 0 {
            self.stream.write(&self.regions[0].offer(std::mem::take(&mut self.filled)))?;
            self.regions.rotate_left(1);
            self.offered += 1;
        }
        self.await_receipts(SENDERS_BUFFERS - 1)
    }

    fn close(&mut self) -> Result<()> {
        self.await_receipts(0)?;
        self.stream.write(&self.regions[0].offer(0)).and_then(|()| self.stream.close())
    }
}
