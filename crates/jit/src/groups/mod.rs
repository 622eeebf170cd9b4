//! Loops that end by adding rows to groups, and the groups of one pane on one worker.
//!
//! A pane has a hash table of whole keys, and the array or table of slots that its [`Method`] tries first. A key may
//! thus stand in several of them, which is harmless: partial results are merged by key later anyway.
//!
//! The generic method learns the bounds of dense arrays from the keys that were hashed. Each row earns a little credit,
//! and each array or table of slots costs its size, so those take time and memory in proportion to the rows. Credit
//! fades from pane to pane, so that the rows of many small panes do not buy one of them a huge array. Until a pane has an
//! array, its keys are hashed whole.

mod coded;
mod export;
mod method;
mod totals;

use std::sync::Arc;

use arrow::array::Array;
use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_kernels::{HashTable, Selection, Simd};
use tailrace_plan::job::{Grouping, Step};
use tailrace_plan::window::Pane;

use self::coded::CodedKey;
pub use self::coded::MAX_CODED_VALUES;
pub use self::method::Method;
use self::method::SharedTable;
use self::totals::Total;
use crate::column::Columns;
use crate::compiled::{BoundLoop, CompiledLoop};
use crate::finder::{Finder, is_axis, slots};
use crate::program::{LoopOutput, Program, Scope};
use crate::runtime::{Axis, CACHED_BYTES, EntryStore, LoopContext, MAX_AXES};
use crate::words::{RowLayout, is_text};

const CREDIT_PER_ROW: usize = 4;
const FIRST_CREDIT: usize = 1 << 12;
const MOST_CREDIT: usize = 1 << 24;
/// A slot of a dense array costs one credit for every so many words.
const WORDS_PER_CREDIT: usize = 4;
/// The number of hashed rows after which a pane first considers a dense array.
const FIRST_REVIEW_ROWS: usize = 256;

/// The compiled loop of a [`Grouping`], which all workers share.
#[derive(Clone)]
pub struct GroupingLoop(Arc<CompiledLoop>);

impl GroupingLoop {
    /// Creates the loop for a finder that suits the grouping. `steps` replace the grouping's own steps, and the caller
    /// applies the grouping's SIMD filters.
    pub fn new(scope: &Arc<Scope>, grouping: &Grouping, steps: Vec<Step>, finder: Finder) -> GroupingLoop {
        assert!(finder.suits(grouping));
        let shape = RowLayout::new(grouping.keys.iter().map(|key| key.ty.clone()), &grouping.accumulators);
        let program = Program::new(scope.clone(), steps, grouping.keys.clone(), shape, LoopOutput::Accumulate(finder));
        GroupingLoop(CompiledLoop::new(program))
    }

    /// Compiles the loop for batches like this one and, if `with_nulls`, for any that differ only in their NULLs.
    pub fn prepare(&self, columns: &Columns, rows: usize, with_nulls: bool) -> Result<()> {
        self.0.prepare(columns, rows, with_nulls)
    }

    /// Returns the number of words in a group's key, and in its accumulators.
    pub fn words(&self) -> (usize, usize) {
        (self.0.program.shape.key_words, self.0.program.shape.accumulator_words())
    }
}

/// Runs a grouping loop on one worker with one [`Method`], and keeps what it has learnt about the keys.
pub struct Grouper {
    compiled: Arc<CompiledLoop>,
    method: Arc<Method>,
    node: usize,
    /// The number of entries that the next table of slots will have.
    capacity: usize,
    /// The axes that have covered the keys so far, if the keys can be dense.
    axes: Option<Vec<Axis>>,
    coded: Vec<CodedKey>,
    credit: usize,
    most_dense_bytes: usize,
    /// The number of keys that the latest pane hashed whole.
    hashed_keys: usize,
    /// What each accumulator gains from a run of rows, if the loop only counts and sums columns.
    totals: Option<Vec<Total>>,
    /// The number of rows so far whose keys have failed the method's guard.
    pub missed_rows: usize,
}

/// The groups of one pane.
pub struct Groups {
    method: Arc<Method>,
    store: EntryStore,
    /// Dense arrays, or tables of slots. Only the last takes rows.
    arrays: Vec<(Vec<Axis>, Vec<u64>)>,
    shared: Option<Arc<SharedTable>>,
    /// The pane, and the NUMA node whose shared table it may use.
    pane: (Pane, Option<usize>),
    missed_rows: usize,
    review_rows: usize,
}

impl Groups {
    /// Returns the memory that the groups hold, including this worker's part of a shared table.
    pub fn size_bytes(&self) -> usize {
        let shared = self.shared.as_ref().map_or(0, |table| table.len() / Arc::strong_count(table));
        let dense: usize = self.arrays.iter().map(|(_, array)| array.len()).sum();
        size_of::<Groups>() + self.store.size_bytes() + 8 * (dense + shared)
    }

    /// Returns true if the latest dense array is large and nearly empty. That happens when keys only rise, as in a
    /// table that is sorted by them: each array then covers the keys that have gone by, and a wider one would be wasted
    /// too.
    fn has_idle_array(&self, slot_words: usize) -> bool {
        const LEAST_SLOTS: usize = 1 << 16;
        const SAMPLED_SLOTS: usize = 1 << 10;
        let Some((_, words)) = self.arrays.last().filter(|(_, words)| words.len() >= LEAST_SLOTS * slot_words) else {
            return false;
        };
        // The first accumulator counts rows. An odd step does not fall in with the gaps that keys often have.
        let counts = words.iter().step_by(((words.len() / slot_words / SAMPLED_SLOTS) | 1) * slot_words);
        counts.filter(|rows| **rows != 0).count() < SAMPLED_SLOTS / 128
    }
}

fn array_cost(slots: usize, shape: &RowLayout) -> usize {
    slots.saturating_mul(shape.accumulator_words().div_ceil(WORDS_PER_CREDIT))
}

impl Grouper {
    /// Creates a grouper for a worker on NUMA node `node`, whose dense arrays may each take `most_dense_bytes`. The
    /// loop must have been made for the method's finder.
    pub fn new(grouping_loop: &GroupingLoop, method: &Arc<Method>, node: usize, most_dense_bytes: usize) -> Grouper {
        let program = &grouping_loop.0.program;
        let is_dense = method.finder == Finder::Dense;
        assert!(matches!(program.output, LoopOutput::Accumulate(finder) if finder == method.finder));
        let has_axes = method.axes.len() == program.values.len();
        assert!(has_axes || (method.axes.is_empty() && (is_dense || method.finder == Finder::Hashed)));
        Grouper {
            axes: (is_dense && has_axes).then(|| method.axes.clone()),
            coded: program.values.iter().take(MAX_AXES).map(|_| CodedKey::default()).collect(),
            credit: array_cost(method.entries(), &program.shape).max(FIRST_CREDIT),
            capacity: method.capacity,
            totals: totals::of(program),
            method: method.clone(),
            compiled: grouping_loop.0.clone(),
            node,
            most_dense_bytes,
            hashed_keys: 0,
            missed_rows: 0,
        }
    }

    /// Switches to another loop for the same grouping. Returns false, and changes nothing, if `method` is not the one
    /// that this grouper uses.
    pub fn adopt(&mut self, grouping_loop: &GroupingLoop, method: &Arc<Method>) -> bool {
        let program = &grouping_loop.0.program;
        let is_same_method = Arc::ptr_eq(method, &self.method);
        if is_same_method && !Arc::ptr_eq(&grouping_loop.0, &self.compiled) {
            assert!(matches!(program.output, LoopOutput::Accumulate(finder) if finder == method.finder));
            assert!(
                program.values == self.compiled.program.values
                    && program.shape.accumulators == self.compiled.program.shape.accumulators
            );
            self.compiled = grouping_loop.0.clone();
        }
        is_same_method
    }

    /// Shares tables from now on with the workers that pass the same number as their node. No pane may be open.
    pub fn share_as(&mut self, node: usize) {
        self.node = node;
    }

    /// Binds the loop to a batch. Only the latest [`BoundLoop`] may be used.
    pub fn bind(&mut self, columns: &Columns, rows: usize) -> Result<BoundLoop> {
        let bound = self.compiled.bind(columns, rows)?;
        for (key, coded) in self.coded.iter_mut().enumerate().filter(|_| self.method.finder != Finder::Hashed) {
            coded.meet(bound.dictionary(key), rows)?;
        }
        Ok(bound)
    }

    /// Opens an empty pane. `may_share` is allowed only if all workers will close the pane in the same epoch.
    pub fn open(&mut self, pane: Pane, may_share: bool) -> Groups {
        let shape = &self.compiled.program.shape;
        let table = if self.method.passes { HashTable::forgetful } else { HashTable::with_capacity };
        let mut groups = Groups {
            method: self.method.clone(),
            store: EntryStore::new(table(std::mem::take(&mut self.hashed_keys), shape.width())),
            arrays: vec![],
            shared: None,
            pane: (pane, may_share.then_some(self.node)),
            missed_rows: 0,
            review_rows: FIRST_REVIEW_ROWS,
        };
        match self.axes.clone() {
            Some(axes) => self.add_array(&mut groups, axes),
            None => self.add_table(&mut groups),
        }
        self.credit -= self.credit.saturating_sub(FIRST_CREDIT) / 4;
        groups
    }

    /// Gives a pane the table of a specialised method, if there is credit for it. A private table that is half full is
    /// followed by a larger one.
    fn add_table(&mut self, groups: &mut Groups) {
        let shape = &self.compiled.program.shape;
        let finder = self.method.finder;
        let entry = || [&[0][..finder.hashes_slots().into()], &shape.blank[shape.key_words..]].concat();
        if finder.is_shared() && groups.shared.is_none() {
            groups.shared = self.method.join(groups.pane.1, groups.pane.0, &entry(), &mut self.credit);
        } else if finder == Finder::Narrow {
            if let Some((_, table)) = groups.arrays.last() {
                let keys = table.iter().step_by(1 + shape.accumulator_words());
                if 2 * keys.clone().take(1024).filter(|key| **key != 0).count() < keys.len().min(1024) {
                    return;
                }
                (self.capacity, self.credit) = (4 * keys.len(), self.credit.max(4 * keys.len()));
            }
            if let Some(left) = self.credit.checked_sub(self.capacity) {
                (self.credit, groups.missed_rows, groups.review_rows) = (left, 0, FIRST_REVIEW_ROWS);
                groups.arrays.push((self.method.axes.clone(), entry().repeat(self.capacity)));
            }
        }
    }

    /// Gives a pane a dense array, if there is credit for it.
    fn add_array(&mut self, groups: &mut Groups, axes: Vec<Axis>) {
        let shape = &self.compiled.program.shape;
        let slots = slots(&axes);
        let cost = array_cost(slots, shape);
        if axes.is_empty() || (cost <= self.credit && 8 * slots * shape.accumulator_words() <= self.most_dense_bytes) {
            self.credit = self.credit.saturating_sub(cost);
            groups.arrays.push((axes.clone(), shape.blank[shape.key_words..].repeat(slots)));
            self.axes = Some(axes);
        }
    }

    fn check(&self, groups: &Groups) {
        assert!(Arc::ptr_eq(&groups.method, &self.method));
    }

    /// Runs the loop on the rows `base + selection`, which all belong to this pane.
    pub fn add(&mut self, bound: &mut BoundLoop, selection: &Selection, base: usize, groups: &mut Groups, simd: Simd) {
        assert!(Arc::ptr_eq(&bound.compiled, &self.compiled));
        self.check(groups);
        if let (Some(totals), Some(run), Some((_, accumulators))) =
            (&self.totals, selection.as_run(), groups.arrays.last_mut())
            && totals::add(totals, bound, base + run.start..base + run.end, simd, accumulators)
        {
            return;
        }
        let mut context = LoopContext::new();
        context.point_at_store(&mut groups.store, &self.compiled.program.shape.blank);
        let slotted = match (&groups.shared, groups.arrays.last_mut()) {
            (Some(table), _) => Some((&self.method.axes, table.as_ptr().cast_mut().cast(), table.len())),
            (None, array) => array.map(|(axes, words)| (&*axes, words.as_mut_ptr(), words.len())),
        };
        if let Some((axes, address, words)) = slotted {
            context.axes[..axes.len()].copy_from_slice(axes);
            let entries = words / (1 + self.compiled.program.shape.accumulator_words());
            (context.dense, context.dense_mask, context.exceeds_cache) =
                (address, entries.wrapping_sub(1), (8 * words > CACHED_BYTES).into());
        }
        for (key, coded) in
            self.coded.iter().enumerate().filter(|(key, _)| is_text(&self.compiled.program.values[*key].ty))
        {
            let codes = bound.dictionary(key).map_or(0, |values| values.len());
            assert!(coded.positions.len() == codes || self.method.finder == Finder::Hashed);
            context.positions[key] = coded.positions.as_ptr();
        }
        // SAFETY: the program accumulates with the method's finder, into tables and an array of its
        // shape; a shared table it changes only atomically. Without an array the extents
        // are zero, unless there are no keys, and then there always is one.
        unsafe { bound.run(&mut context, selection, base) };
        self.credit = (self.credit + CREDIT_PER_ROW * selection.rows().len())
            .min(MOST_CREDIT.max(array_cost(self.method.entries(), &self.compiled.program.shape)).max(self.capacity));
        self.missed_rows += context.missed_rows;
        groups.missed_rows += context.missed_rows;
        if groups.missed_rows >= groups.review_rows {
            groups.review_rows = 2 * groups.missed_rows;
            if self.method.finder == Finder::Dense { self.review(groups) } else { self.add_table(groups) }
        }
    }

    /// Widens the axes to cover the keys that were hashed, or moves the axes there if those keys are far away.
    fn review(&mut self, groups: &mut Groups) {
        const SAMPLE_KEYS: usize = 1 << 12;
        let shape = &self.compiled.program.shape;
        let latest =
            groups.store.table.entries().rchunks_exact(shape.width()).take(SAMPLE_KEYS).filter(|entry| entry[0] == 0);
        let axis = |(key, (ty, at)): (usize, &(DataType, usize))| {
            let coded = self.coded.get(key)?;
            if is_text(ty) {
                return coded.dictionary.as_ref().map(|_| Axis { base: 0, extent: coded.len() as u64 });
            }
            let values = is_axis(ty).then(|| latest.clone().map(|entry| entry[*at] as i64))?;
            let (base, high) = (values.clone().min()?, values.max()?);
            Some(Axis { base, extent: high.abs_diff(base).saturating_add(1) })
        };
        let Some(hashed) = shape.values.iter().enumerate().map(axis).collect::<Option<Vec<_>>>() else { return };
        let known = self.axes.as_deref().unwrap_or(&hashed);
        let join = |(a, b): (&Axis, &Axis)| {
            let base = a.base.min(b.base);
            let end = |axis: &Axis| axis.base.abs_diff(base).saturating_add(axis.extent);
            Axis { base, extent: end(a).max(end(b)) }
        };
        let both: Vec<Axis> = hashed.iter().zip(known).map(join).collect();
        let is_near = slots(&both) / 4 <= slots(&hashed).saturating_add(slots(known));
        let axes = if is_near && !groups.has_idle_array(shape.accumulator_words()) { both } else { hashed };
        if slots(&axes) > 0 && groups.arrays.last().is_none_or(|(current, _)| *current != axes) {
            self.add_array(groups, axes);
        }
    }
}
