//! How an arrangement is stored: as differential's sorted batches, over flat containers of bytes.

mod change_set;
mod flat;
mod merge;
mod scan;
mod sort;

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

pub use self::change_set::{ChangeSet, KeySet};
pub use self::flat::Bytes;
use self::flat::Offsets;
pub(crate) use self::merge::MergeCursor;
pub use self::scan::Scan;
pub(crate) use self::sort::Merge;
pub use self::sort::Sorter;
use crate::Diff;
use crate::row::{self, Row};

/// An epoch, or a [`Round`].
pub trait Time: Timestamp + Lattice + Copy {
    fn epoch(self) -> u64;
}
impl Time for u64 {
    fn epoch(self) -> u64 {
        self
    }
}

impl Time for Round {
    fn epoch(self) -> u64 {
        self.outer
    }
}

/// An epoch, and a round of a recursion within it.
pub type Round = Product<u64, u32>;
type Containers<T> = (Bytes, Bytes, Vec<T>, Vec<Diff>, Offsets);
pub type SortedBatch<T> = OrdValBatch<Containers<T>>;
/// An arrangement that any dataflow may read.
pub type SharedTrace = TraceAgent<Spine<Batch>>;
/// An arrangement inside a recursion, which only that recursion reads.
pub type LocalTrace = Spine<Rc<SortedBatch<Round>>>;

/// A batch that any thread may read, and the sum of its counts.
#[derive(Clone)]
pub struct Batch(Arc<SortedBatch<u64>>, Diff);

impl From<SortedBatch<u64>> for Batch {
    fn from(mut sorted: SortedBatch<u64>) -> Batch {
        let OrdValStorage { keys, vals, upds } = &mut sorted.storage;
        [&mut *keys, &mut vals.vals].into_iter().for_each(Bytes::shrink);
        [&mut vals.offs, &mut upds.offs].into_iter().for_each(Offsets::shrink);
        keys.build_fences();
        upds.times.shrink_to_fit();
        upds.diffs.shrink_to_fit();
        // A value whose one update repeats the one before has no update of its own.
        let count = |value: usize| {
            let (start, end) = upds.bounds(value);
            upds.diffs[start..end].iter().fold(0, |count: Diff, diff| count.wrapping_add(*diff))
        };
        let total = match upds.diffs[..] {
            [diff] => diff.wrapping_mul(vals.vals.len() as Diff),
            _ => (0..vals.vals.len()).fold(0, |total: Diff, value| total.wrapping_add(count(value))),
        };
        Batch(Arc::new(sorted), total)
    }
}

impl Batch {
    /// Returns true if both are handles of one batch.
    pub fn is_same(&self, other: &Batch) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
    pub fn size_bytes(&self) -> usize {
        size_bytes(&self.0)
    }

    /// Returns the sum of the counts of all rows.
    pub fn total(&self) -> Diff {
        self.1
    }

    /// Returns a value's count, summed over all times.
    #[inline]
    pub fn count(&self, value: usize) -> Diff {
        let mut count = 0;
        self.updates(value, |_, diff| count += diff);
        count
    }
}

/// Returns the memory that a batch takes.
pub fn size_bytes<T: Time>(batch: &SortedBatch<T>) -> usize {
    let OrdValStorage { keys, vals, upds } = &batch.storage;
    let offsets = vals.offs.held_bytes() + upds.offs.held_bytes();
    let updates = size_of_val(&upds.times[..]) + size_of_val(&upds.diffs[..]);
    size_of_val(batch) + keys.held_bytes() + vals.vals.held_bytes() + offsets + updates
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

/// Reads a batch by position. It has sorted keys, each key has sorted values, and each value has updates.
pub trait BatchAccess<T>: Clone + 'static {
    /// The type in which the batch stores its times.
    type StoredTime: Time;

    fn sorted(&self) -> &SortedBatch<Self::StoredTime>;

    fn time(time: Self::StoredTime) -> T;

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

impl BatchAccess<u64> for Batch {
    type StoredTime = u64;

    fn sorted(&self) -> &SortedBatch<u64> {
        &self.0
    }

    fn time(time: u64) -> u64 {
        time
    }
}

impl BatchAccess<Round> for Rc<SortedBatch<Round>> {
    type StoredTime = Round;

    fn sorted(&self) -> &SortedBatch<Round> {
        self
    }

    fn time(time: Round) -> Round {
        time
    }
}

impl BatchAccess<Round> for BatchEnter<Batch, Round> {
    type StoredTime = u64;

    fn sorted(&self) -> &SortedBatch<u64> {
        &self.inner().0
    }

    fn time(time: u64) -> Round {
        Product::new(time, 0)
    }
}

/// Builds a batch from updates that arrive in order and do not cancel out.
pub struct BatchBuilder<T: Time> {
    storage: OrdValStorage<Containers<T>>,
    updates: UpdsBuilder<Vec<T>, Vec<Diff>>,
}

impl<T: Time> Default for BatchBuilder<T> {
    fn default() -> Self {
        let storage = OrdValStorage { keys: Bytes::default(), vals: Vals::default(), upds: Upds::default() };
        BatchBuilder { storage, updates: UpdsBuilder::default() }
    }
}

impl<T: Time> BatchBuilder<T> {
    #[inline]
    pub fn add(&mut self, key: &[u8], value: &[u8], time: T, diff: Diff) {
        let OrdValStorage { keys, vals, upds } = &mut self.storage;
        let is_last = |all: &Bytes, bytes: &[u8]| all.last().is_some_and(|last| row::compare(last.0, bytes).is_eq());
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

impl<T: Time> Builder for BatchBuilder<T> {
    /// A key, and updates of its values.
    type Input = (Vec<u8>, Vec<(Row, T, Diff)>);
    type Time = T;
    type Output = SortedBatch<T>;

    fn push(&mut self, (key, updates): &mut Self::Input) {
        updates.drain(..).for_each(|(value, time, diff)| self.add(key, &value, time, diff));
    }

    fn done(mut self) -> Option<SortedBatch<T>> {
        self.updates.seal(&mut self.storage.upds);
        self.storage.vals.offs.push_ref(self.storage.vals.vals.len());
        let updates = self.updates.total();
        (updates > 0).then_some(OrdValBatch { updates, storage: self.storage })
    }
}

/// Sorts a recursion's updates into batches. Whole rows sort by key and then by value, so they are split only when a batch is built.
pub struct RowBatcher<T> {
    keys: usize,
    held: Vec<(Row, T, Diff)>,
    /// The number of updates that remained after the last consolidation.
    consolidated: usize,
    frontier: Antichain<T>,
}

impl<T> RowBatcher<T> {
    pub fn new(keys: usize) -> Self {
        RowBatcher { keys, held: vec![], consolidated: 0, frontier: Antichain::new() }
    }
}

impl<T: Time> Batcher<Vec<(Row, T, Diff)>> for RowBatcher<T> {
    fn insert(&mut self, updates: &mut Vec<(Row, T, Diff)>) {
        const ALWAYS_HELD: usize = 1 << 22;
        self.held.append(updates);
        if self.held.len() > ALWAYS_HELD.max(3 * self.consolidated) {
            consolidate_updates(&mut self.held);
            self.consolidated = self.held.len();
        }
    }
}

impl<T: Time> Extract for RowBatcher<T> {
    type Time = T;
    type Output = SortedBatch<T>;

    fn extract<'a>(&'a mut self, upper: AntichainRef<'_, T>) -> (Option<SortedBatch<T>>, AntichainRef<'a, T>) {
        let mut ready = std::mem::take(&mut self.held);
        self.held = ready.extract_if(.., |(_, time, _)| upper.less_equal(time)).collect();
        (self.frontier, self.consolidated) = (self.held.iter().map(|(_, time, _)| *time).collect(), 0);
        consolidate_updates(&mut ready);
        let mut builder = BatchBuilder::default();
        for (row, time, diff) in ready {
            let (key, value) = row::split(&row, self.keys);
            builder.add(key, value, time, diff);
        }
        (builder.done(), self.frontier.borrow())
    }
}
