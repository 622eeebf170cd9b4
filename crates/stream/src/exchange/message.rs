//! What a pipeline sends to an operator, and the bound on how much of it is under way.
//!
//! Within a process a parcel counts until it is dropped. For another it counts until a *receipt* has come back.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tailrace_common::wire::Portable;
use tailrace_common::{Error, Result};
use tailrace_exec::memory::{Consumer, Meter, Size};

use crate::exchange::peers::Word;
use crate::execution::Execution;
use crate::operators::Reached;
use crate::sink::queue::Key;
use crate::state::portable::Partials;
use crate::wake::Sleepers;

/// A worker in another process sends a receipt for about so much.
const RECEIPT_BYTES: usize = 1 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub enum Parcel {
    /// Groups, or the rows of a side, for the keys of a worker in another process.
    Packed(usize, <Partials as Portable>::Form, Option<Receipt>),
    /// How far the pipeline has come at the end of the epoch.
    Reached(Reached),
    /// The pipeline has ended early. Others must know that before they find that it has nothing more.
    Failed(Key, Error),
    /// Those for a worker in this one. Timely moves them as they are.
    #[serde(skip)]
    Partials(usize, Partials, Option<Arc<Stamp>>),
}

/// Parcels, each with the worker that it is for.
pub type Parcels = Vec<(usize, Parcel)>;

impl Parcel {
    pub fn has_rows(&self) -> bool {
        matches!(self, Parcel::Packed(..) | Parcel::Partials(..))
    }

    /// Its side and its rows, which are then no longer under way.
    pub fn open(self, execution: &Execution) -> Result<(usize, Partials)> {
        match self {
            Parcel::Partials(side, partials, stamp) => {
                drop(stamp);
                Ok((side, partials))
            }
            Parcel::Packed(side, form, receipt) => {
                receipt.into_iter().for_each(|own| execution.crew.say(own.process, &Word::Taken(own)));
                Ok((side, Partials::from_form(form)?))
            }
            _ => Err(Error::internal("a parcel has no rows")),
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Receipt {
    process: usize,
    post: usize,
    bytes: usize,
}

/// What each [`Post`] of a process has under way.
#[derive(Default)]
pub struct Debts(Mutex<Vec<Arc<AtomicUsize>>>);

impl Debts {
    pub fn settle(&self, Receipt { post, bytes, .. }: Receipt) {
        self.0.lock()[post].fetch_sub(bytes, SeqCst);
    }
}

/// One worker's sending from one pipeline.
pub struct Post {
    consumer: Arc<Consumer>,
    number: usize,
    bytes: Arc<AtomicUsize>,
    /// For each worker of another process, what it has been sent since it was last asked for a receipt.
    unreceipted: HashMap<usize, usize>,
}

/// Counts parcels until the last of them has been taken.
pub struct Stamp {
    meter: Meter,
    sleepers: Arc<Sleepers>,
    bytes: Arc<AtomicUsize>,
}

impl Post {
    pub fn new(consumer: &Arc<Consumer>, execution: &Execution) -> Post {
        let mut debts = execution.debts.0.lock();
        let (number, bytes) = (debts.len(), debts.push_mut(Arc::default()).clone());
        Post { consumer: consumer.clone(), number, bytes, unreceipted: HashMap::new() }
    }

    /// Whether an operator may give more. The earliest epoch's parcels are taken as they come, so waiting for this is safe.
    pub fn has_room(&self) -> bool {
        self.bytes.load(SeqCst) < 2 * self.consumer.budget.unit_bytes
    }

    pub fn stamp(&self, bytes: usize, execution: &Execution) -> Arc<Stamp> {
        let mut meter = Meter::new(&self.consumer);
        meter.record(Size::movable(bytes));
        self.bytes.fetch_add(bytes, SeqCst);
        Arc::new(Stamp { meter, sleepers: execution.sleepers.clone(), bytes: self.bytes.clone() })
    }

    /// A parcel for a worker of another process.
    pub fn pack(&mut self, worker: usize, side: usize, partials: &Partials, execution: &Execution) -> Result<Parcel> {
        let (form, owed) = (partials.to_form()?, self.unreceipted.entry(worker).or_default());
        *owed += form.1.len();
        let receipt = (*owed >= RECEIPT_BYTES).then(|| {
            self.bytes.fetch_add(*owed, SeqCst);
            Receipt { process: execution.crew.process, post: self.number, bytes: std::mem::take(owed) }
        });
        Ok(Parcel::Packed(side, form, receipt))
    }
}

impl Drop for Stamp {
    fn drop(&mut self) {
        self.bytes.fetch_sub(self.meter.size().movable, SeqCst);
        self.sleepers.wake();
    }
}
