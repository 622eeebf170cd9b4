//! The messages that a pipeline sends to an operator, and the bound on how many bytes of them are in flight.
//!
//! Within a process, a message is in flight until it is dropped. A message to another process is in flight until a
//! [`Receipt`] for it has come back.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tailrace_common::wire::Portable;
use tailrace_common::{Error, Result};
use tailrace_exec::memory::{Consumer, Meter, Size};

use super::peers::{JobMessage, Peers, Topic};
use crate::progress::{Position, Progress};
use crate::state::portable::Partials;
use crate::wake::Sleepers;

/// A worker in another process is asked for a receipt each time that it has been sent about this many bytes.
const RECEIPT_BYTES: usize = 1 << 20;

/// What a pipeline sends to one worker's share of an operator.
#[derive(Clone, Serialize, Deserialize)]
pub enum ExchangeMessage {
    /// A side's number and its groups or rows, for a worker in another process.
    Remote(usize, <Partials as Portable>::Form, Option<Receipt>),
    /// How far the pipeline has come at the end of the epoch.
    Progress(Progress),
    /// The pipeline has ended early. Other processes must know that before they see that it has sent its last.
    Failed(Position, Error),
    /// A side's number and its groups or rows, for a worker in this process. Timely moves them without serialising.
    #[serde(skip)]
    Local(usize, Partials, Option<Arc<InFlightGuard>>),
}

/// Messages, each with the worker that it is for.
pub type ExchangeMessages = Vec<(usize, ExchangeMessage)>;

impl ExchangeMessage {
    pub fn has_rows(&self) -> bool {
        matches!(self, ExchangeMessage::Remote(..) | ExchangeMessage::Local(..))
    }

    /// Returns the message's side and its rows, which are then no longer in flight.
    pub fn open(self, peers: &Peers) -> Result<(usize, Partials)> {
        match self {
            ExchangeMessage::Local(side, partials, guard) => {
                drop(guard);
                Ok((side, partials))
            }
            ExchangeMessage::Remote(side, form, receipt) => {
                if let Some(receipt) = receipt {
                    peers.send_to(receipt.process, &receipt);
                }
                Ok((side, Partials::from_form(form)?))
            }
            _ => Err(Error::internal("an exchange message has no rows")),
        }
    }
}

/// Tells a sender in another process that some of its bytes have been taken.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Receipt {
    process: usize,
    sender: usize,
    bytes: usize,
}

impl JobMessage for Receipt {
    const TOPIC: Topic = Topic::Exchange;
}

/// Counts the bytes that each sender of one process has in flight.
pub struct FlowControl {
    process: usize,
    sleepers: Arc<Sleepers>,
    in_flight: Mutex<Vec<Arc<AtomicUsize>>>,
}

impl FlowControl {
    pub fn new(process: usize, sleepers: Arc<Sleepers>) -> FlowControl {
        FlowControl { process, sleepers, in_flight: Mutex::default() }
    }

    /// Registers a sender, whose messages count as the memory of `consumer` while they are in flight.
    pub fn sender(&self, consumer: &Arc<Consumer>) -> ExchangeSender {
        let mut in_flight = self.in_flight.lock();
        ExchangeSender {
            process: self.process,
            number: in_flight.len(),
            consumer: consumer.clone(),
            sleepers: self.sleepers.clone(),
            bytes: in_flight.push_mut(Arc::default()).clone(),
            since_receipt: HashMap::new(),
        }
    }

    /// Handles a receipt from another process.
    pub fn receive(&self, Receipt { sender, bytes, .. }: Receipt) {
        self.in_flight.lock()[sender].fetch_sub(bytes, SeqCst);
    }
}

/// Accounts for what one pipeline sends from one worker.
pub struct ExchangeSender {
    process: usize,
    number: usize,
    consumer: Arc<Consumer>,
    sleepers: Arc<Sleepers>,
    bytes: Arc<AtomicUsize>,
    /// For each worker of another process, the bytes that it has been sent since it was last asked for a receipt.
    since_receipt: HashMap<usize, usize>,
}

impl ExchangeSender {
    /// Returns true if an operator may emit more. Waiting for that cannot deadlock, since the messages of the earliest
    /// epoch are taken as they come.
    pub fn has_room(&self) -> bool {
        self.bytes.load(SeqCst) < 2 * self.consumer.budget.unit_bytes
    }

    /// Counts some bytes of local messages as in flight, until the returned guard is dropped.
    pub fn reserve(&self, bytes: usize) -> Arc<InFlightGuard> {
        let mut meter = Meter::new(&self.consumer);
        meter.record(Size::movable(bytes));
        self.bytes.fetch_add(bytes, SeqCst);
        Arc::new(InFlightGuard { meter, sleepers: self.sleepers.clone(), bytes: self.bytes.clone() })
    }

    /// Returns a message for a worker of another process.
    pub fn pack(&mut self, worker: usize, side: usize, partials: &Partials) -> Result<ExchangeMessage> {
        let form = partials.to_form()?;
        let owed = self.since_receipt.entry(worker).or_default();
        *owed += form.1.len();
        let receipt = (*owed >= RECEIPT_BYTES).then(|| {
            self.bytes.fetch_add(*owed, SeqCst);
            Receipt { process: self.process, sender: self.number, bytes: std::mem::take(owed) }
        });
        Ok(ExchangeMessage::Remote(side, form, receipt))
    }
}

/// Counts some local messages as in flight, until the last of them has been taken.
pub struct InFlightGuard {
    meter: Meter,
    sleepers: Arc<Sleepers>,
    bytes: Arc<AtomicUsize>,
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        self.bytes.fetch_sub(self.meter.size().movable, SeqCst);
        self.sleepers.wake();
    }
}
