//! What a pipeline sends to an operator, and the bound on how much of it is under way.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde::{Deserialize, Serialize};

use crate::memory::{Holder, Meter, Size};
use crate::operator::Reached;
use crate::portable::Partials;
use crate::wake::Sleepers;

#[derive(Clone, Serialize, Deserialize)]
pub enum Parcel {
    /// Groups, or the rows of a side, for the keys of one worker.
    Partials(usize, Partials, #[serde(skip)] Option<Arc<Stamp>>),
    /// How far the pipeline has come at the end of the epoch. Each worker tells itself.
    Reached(Reached),
}

/// Parcels, each with the worker that it is for.
pub type Parcels = Vec<(usize, Parcel)>;

/// One worker's sending from one pipeline.
pub struct Post {
    holder: Arc<Holder>,
    sleepers: Arc<Sleepers>,
    bytes: Arc<AtomicUsize>,
}

/// Counts parcels until the last of them has been taken.
pub struct Stamp {
    meter: Meter,
    sleepers: Arc<Sleepers>,
    bytes: Arc<AtomicUsize>,
}

impl Post {
    pub fn new(holder: &Arc<Holder>, sleepers: &Arc<Sleepers>) -> Post {
        Post { holder: holder.clone(), sleepers: sleepers.clone(), bytes: Arc::default() }
    }

    /// Whether an operator may give more. The earliest epoch's parcels are taken as they come, so waiting for this is safe.
    pub fn has_room(&self) -> bool {
        self.bytes.load(SeqCst) < 2 * self.holder.budget.unit_bytes
    }

    pub fn stamp(&self, bytes: usize) -> Arc<Stamp> {
        let mut meter = Meter::new(&self.holder);
        meter.record(Size::movable(bytes));
        self.bytes.fetch_add(bytes, SeqCst);
        Arc::new(Stamp { meter, sleepers: self.sleepers.clone(), bytes: self.bytes.clone() })
    }
}

impl Drop for Stamp {
    fn drop(&mut self) {
        self.bytes.fetch_sub(self.meter.size().movable, SeqCst);
        self.sleepers.wake();
    }
}
