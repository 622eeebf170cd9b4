//! How an arrangement is stored: differential's sorted batches, with their bytes laid flat.

use std::rc::Rc;
use std::sync::Arc;

use differential_dataflow::batcher::{Batcher, Extract};
use differential_dataflow::consolidation::consolidate_updates;
use differential_dataflow::lattice::Lattice;
use differential_dataflow::operators::arrange::TraceAgent;
use differential_dataflow::trace::Builder;
use differential_dataflow::trace::implementations::BatchContainer;
use differential_dataflow::trace::implementations::ord_neu::layers::UpdsBuilder;
use differential_dataflow::trace::implementations::ord_neu::val_batch::{OrdValMerger, OrdValStorage};
use differential_dataflow::trace::implementations::ord_neu::{OrdValBatch, Upds, Vals};
use differential_dataflow::trace::implementations::spine_fueled::{Merger, Spine, SpineBatch};
use differential_dataflow::trace::wrappers::enter::BatchEnter;
use timely::order::Product;
use timely::progress::frontier::AntichainRef;
use timely::progress::{Antichain, Timestamp};

use crate::Diff;
use crate::flat::{Bytes, Offsets};
use crate::row::{self, Row};

/// An epoch, or a [`Round`].
pub trait Time: Timestamp + Lattice + Copy {}
impl<T: Timestamp + Lattice + Copy> Time for T {}

/// An epoch, and a round of a recursion within it.
pub type Round = Product<u64, u32>;
type Containers<T> = (Bytes, Bytes, Vec<T>, Vec<Diff>, Offsets);
pub type Sorted<T> = OrdValBatch<Containers<T>>;
/// An arrangement that any dataflow may read.
pub type Shared = TraceAgent<Spine<Batch>>;
/// One inside a recursion.
pub type Local = Spine<Rc<Sorted<Round>>>;

/// A batch that any thread may read.
#[derive(Clone)]
pub struct Batch(Arc<Sorted<u64>>);

impl From<Sorted<u64>> for Batch {
    fn from(mut sorted: Sorted<u64>) -> Batch {
        let OrdValStorage { keys, vals, upds } = &mut sorted.storage;
        [&mut *keys, &mut vals.vals].into_iter().for_each(Bytes::shrink);
        [&mut vals.offs, &mut upds.offs].into_iter().for_each(Offsets::shrink);
        keys.mark();
        upds.times.shrink_to_fit();
        upds.diffs.shrink_to_fit();
        Batch(Arc::new(sorted))
    }
}

impl Batch {
    pub fn size_bytes(&self) -> usize {
        let OrdValStorage { keys, vals, upds } = &self.0.storage;
        let offsets = vals.offs.held_bytes() + upds.offs.held_bytes();
        let updates = size_of_val(&upds.times[..]) + size_of_val(&upds.diffs[..]);
        size_of::<Sorted<u64>>() + keys.held_bytes() + vals.vals.held_bytes() + offsets + updates
    }

    /// The sum of its counts.
    pub fn total(&self) -> Diff {
        (0..self.values().len()).fold(0, |total, value| total.wrapping_add(self.count(value)))
    }

    /// A value's count over all times.
    #[inline]
    pub fn count(&self, value: usize) -> Diff {
        let mut count = 0;
        self.updates(value, |_, diff| count += diff);
        count
    }
}

impl SpineBatch for Batch {
    type Time = u64;
    type Merger = Merging;

    fn len(&self) -> usize {
        self.0.updates
    }
}

pub struct Merging(OrdValMerger<Containers<u64>>);

impl Merger<Batch> for Merging {
    fn new(first: &Batch, second: &Batch, since: AntichainRef<u64>) -> Self {
        Merging(Merger::new(&*first.0, &*second.0, since))
    }

    fn work(&mut self, first: &Batch, second: &Batch, fuel: &mut isize) {
        self.0.work(&first.0, &second.0, fuel);
    }

    fn done(self) -> Option<Batch> {
        self.0.done().map(Batch::from)
    }
}

/// A batch, read by position: keys in order, each with values in order, each with updates.
pub trait Stored<T>: Clone + 'static {
    /// Its times as they are stored.
    type Own: Time;

    fn sorted(&self) -> &Sorted<Self::Own>;

    fn time(own: Self::Own) -> T;

    #[inline]
    fn keys(&self) -> &Bytes {
        &self.sorted().storage.keys
    }

    #[inline]
    fn values(&self) -> &Bytes {
        &self.sorted().storage.vals.vals
    }

    #[inline]
    fn values_of(&self, key: usize) -> std::ops::Range<usize> {
        let (start, end) = self.sorted().storage.vals.bounds(key);
        start..end
    }

    #[inline]
    fn updates(&self, value: usize, mut take: impl FnMut(T, Diff)) {
        let updates = &self.sorted().storage.upds;
        let (start, end) = updates.bounds(value);
        (start..end).for_each(|at| take(Self::time(updates.times[at]), updates.diffs[at]));
    }
}

impl Stored<u64> for Batch {
    type Own = u64;

    fn sorted(&self) -> &Sorted<u64> {
        &self.0
    }

    fn time(own: u64) -> u64 {
        own
    }
}

impl Stored<Round> for Rc<Sorted<Round>> {
    type Own = Round;

    fn sorted(&self) -> &Sorted<Round> {
        self
    }

    fn time(own: Round) -> Round {
        own
    }
}

impl Stored<Round> for BatchEnter<Batch, Round> {
    type Own = u64;

    fn sorted(&self) -> &Sorted<u64> {
        &self.inner().0
    }

    fn time(own: u64) -> Round {
        Product::new(own, 0)
    }
}

/// Makes a batch of updates that come in order, and of which none cancel out.
pub struct Packer<T: Time> {
    storage: OrdValStorage<Containers<T>>,
    updates: UpdsBuilder<Vec<T>, Vec<Diff>>,
}

impl<T: Time> Default for Packer<T> {
    fn default() -> Self {
        let storage = OrdValStorage { keys: Bytes::default(), vals: Vals::default(), upds: Upds::default() };
        Packer { storage, updates: UpdsBuilder::default() }
    }
}

impl<T: Time> Packer<T> {
    #[inline]
    pub fn add(&mut self, key: &[u8], value: &[u8], time: T, diff: Diff) {
        let OrdValStorage { keys, vals, upds } = &mut self.storage;
        let is_last = |all: &Bytes, own: &[u8]| all.last().is_some_and(|last| row::compare(last.0, own).is_eq());
        let is_new_key = !is_last(keys, key);
        if is_new_key || !is_last(&vals.vals, value) {
            if self.updates.seal(upds) && is_new_key {
                vals.offs.push_ref(vals.vals.len());
            }
            vals.vals.push(&[value]);
        }
        if is_new_key {
            keys.push(&[key]);
        }
        self.updates.push(time, diff);
    }
}

impl<T: Time> Builder for Packer<T> {
    /// A key, and updates of its values.
    type Input = (Vec<u8>, Vec<(Row, T, Diff)>);
    type Time = T;
    type Output = Sorted<T>;

    fn push(&mut self, (key, updates): &mut Self::Input) {
        updates.drain(..).for_each(|(value, time, diff)| self.add(key, &value, time, diff));
    }

    fn done(mut self) -> Option<Sorted<T>> {
        self.updates.seal(&mut self.storage.upds);
        self.storage.vals.offs.push_ref(self.storage.vals.vals.len());
        let updates = self.updates.total();
        (updates > 0).then_some(OrdValBatch { updates, storage: self.storage })
    }
}

/// Sorts whole rows, which is by their key and then the rest, and cuts them only to pack them.
pub struct Sorter<T> {
    keys: usize,
    held: Vec<(Row, T, Diff)>,
    /// How many were left when equal ones were last added up.
    consolidated: usize,
    frontier: Antichain<T>,
}

impl<T> Sorter<T> {
    pub fn new(keys: usize) -> Self {
        Sorter { keys, held: vec![], consolidated: 0, frontier: Antichain::new() }
    }
}

impl<T: Time> Batcher<Vec<(Row, T, Diff)>> for Sorter<T> {
    fn insert(&mut self, updates: &mut Vec<(Row, T, Diff)>) {
        const ALWAYS_HELD: usize = 1 << 22;
        self.held.append(updates);
        if self.held.len() > ALWAYS_HELD.max(3 * self.consolidated) {
            consolidate_updates(&mut self.held);
            self.consolidated = self.held.len();
        }
    }
}

impl<T: Time> Extract for Sorter<T> {
    type Time = T;
    type Output = Sorted<T>;

    fn extract<'a>(&'a mut self, upper: AntichainRef<'_, T>) -> (Option<Sorted<T>>, AntichainRef<'a, T>) {
        let mut ready = std::mem::take(&mut self.held);
        self.held = ready.extract_if(.., |(_, time, _)| upper.less_equal(time)).collect();
        (self.frontier, self.consolidated) = (self.held.iter().map(|(_, time, _)| *time).collect(), 0);
        consolidate_updates(&mut ready);
        let mut packer = Packer::default();
        for (row, time, diff) in ready {
            let (key, value) = row::split(&row, self.keys);
            packer.add(key, value, time, diff);
        }
        (packer.done(), self.frontier.borrow())
    }
}
