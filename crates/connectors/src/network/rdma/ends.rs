//! The sender fills registered buffers and offers each. The receiver fetches it with one read, and sends a receipt.
//! An offer of no bytes is the end.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::buffer::Buffer;
use parking_lot::Mutex;
use tailrace_common::{Error, Result};
use tailrace_kernels::verbs::{self, Link, Offer, Region};

use super::{BUFFER_BYTES, Inlet, Line, Outlet};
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

/// Gives nothing if the other end leaves without a word.
fn meet(line: &mut Line) -> Result<Option<Link>> {
    line.greet(|line| {
        if !line.write(GREETING).and_then(|()| line.has_more()).unwrap_or(false) {
            return Ok(None);
        } else if line.array()? != *GREETING {
            return Err(Error::data("the other end is no table of the connector rdma"));
        }
        let mut link = line.stream().local_addr().and_then(|own| Link::open(own.ip())).map_err(failure)?;
        line.write(&link.address())?;
        link.connect(line.array()?).map_err(failure)?;
        // No read starts before both ends are ready for it.
        line.write(&[0]).and_then(|()| line.array::<1>()).map(|_| Some(link))
    })
}

fn regions(link: &Link, count: usize, are_offered: bool) -> Result<Vec<Region>> {
    let cure =
        format!("allow {} MB of locked memory for each connection, as with ulimit -l", (count * BUFFER_BYTES) >> 20);
    (0..count).map(|_| link.region(BUFFER_BYTES, are_offered).map_err(|error| failure(error).hint(&cure))).collect()
}

pub fn inlet(mut line: Line) -> Result<Option<Box<dyn Inlet>>> {
    let Some(link) = meet(&mut line)? else { return Ok(None) };
    let pool = Arc::new(regions(&link, RECEIVERS_BUFFERS, false)?.into());
    Ok(Some(Box::new(Receiver { line, link, pool })))
}

pub fn outlet(mut line: Line) -> Result<Box<dyn Outlet>> {
    let link = meet(&mut line)?.ok_or_else(|| Error::data("the other end has left"))?;
    let regions = regions(&link, SENDERS_BUFFERS, true)?.into();
    Ok(Box::new(Sender { line, _link: link, regions, filled: 0, offered: 0 }))
}

type Pool = Arc<Mutex<Vec<Region>>>;

/// Bytes in a buffer of the pool, which gets it back when the last column in it is dropped.
struct Lent {
    region: Option<Region>,
    length: usize,
    pool: Pool,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        self.region.as_ref().map_or(&[], |region| &region.bytes()[..self.length])
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.pool.lock().extend(self.region.take());
    }
}

struct Receiver {
    line: Line,
    link: Link,
    pool: Pool,
}

impl Inlet for Receiver {
    fn receive(&mut self) -> Result<Option<Buffer>> {
        let offer = Offer::from(self.line.array()?);
        match offer.length() {
            0 => return Ok(None),
            length if length > BUFFER_BYTES => return Err(too_large(length as u64)),
            _ => {}
        }
        let region = self.pool.lock().pop().ok_or_else(|| Error::internal("no buffer is free"))?;
        let region = self.link.read(offer, region, || self.line.cancellation.check()).map_err(failure)?;
        self.line.write(&[0])?;
        let lent = Lent { region: Some(region), length: offer.length(), pool: self.pool.clone() };
        // A join may keep columns for long, so the last buffer is never lent.
        let is_last = self.pool.lock().is_empty();
        Ok(Some(if is_last { Buffer::from(lent.as_ref()) } else { bytes::Bytes::from_owner(lent).into() }))
    }
}

struct Sender {
    line: Line,
    _link: Link,
    /// The first is being filled, and the last so many are on offer.
    regions: VecDeque<Region>,
    filled: usize,
    offered: usize,
}

impl Sender {
    fn await_receipts(&mut self, most_offered: usize) -> Result<()> {
        while self.offered > most_offered {
            if self.line.read(&mut [0])? == 0 {
                return Err(Error::io("use the connection", "it was closed"));
            }
            self.offered -= 1;
        }
        Ok(())
    }
}

impl Outlet for Sender {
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
            self.line.write(&self.regions[0].offer(std::mem::take(&mut self.filled)))?;
            self.regions.rotate_left(1);
            self.offered += 1;
        }
        self.await_receipts(SENDERS_BUFFERS - 1)
    }

    fn close(&mut self) -> Result<()> {
        self.await_receipts(0)?;
        self.line.write(&self.regions[0].offer(0)).and_then(|()| self.line.close())
    }
}
