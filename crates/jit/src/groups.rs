//! Loops that end by adding rows to groups, and the groups of one pane on one worker.
//!
//! A pane has a hash table and perhaps a dense array. The loop tries the array when every key is an
//! integer or a dictionary code; a key outside its bounds, or NULL, fails that guard and is hashed.
//! A key may thus stand in both, which is harmless: partials are merged by key later anyway.
//!
//! The bounds are learnt from the keys that were hashed. Each row earns a little credit, and each
//! array costs its length, so arrays take time and memory in proportion to the rows.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::DataType;
use tailrace_kernels::{Selection, Simd};
use tailrace_plan::job::Grouping;
use tailrace_plan::{Result, types};

use crate::column::Columns;
use crate::keys::owner;
use crate::program::{Bound, Ending, Program, Scope};
use crate::runtime::{Axis, Context, MAX_AXES, Store};
use crate::totals::{self, Total};
use crate::words::{Shape, is_text};

const CREDIT_PER_ROW: usize = 4;
const MOST_DENSE_WORDS: usize = 1 << 24;
/// The hashed rows after which a pane first considers a dense array.
const FIRST_REVIEW_ROWS: usize = 256;
/// The most distinct values of a coded key that get a place on its axis.
const MOST_CODED_VALUES: usize = 1 << 20;
/// The rows in one exported batch, but for the last.
const BATCH_ROWS: usize = 1 << 13;

/// The loop of a [`Grouping`], which all workers share.
pub struct Accumulator(Arc<Program>);

impl Accumulator {
    /// The loop for a grouping, whose SIMD tests the caller applies.
    pub fn new(scope: &Arc<Scope>, grouping: &Grouping) -> Accumulator {
        let shape = Shape::new(grouping.keys.iter().map(|key| key.ty.clone()), &grouping.cells);
        Accumulator(Program::new(
            scope.clone(),
            grouping.body.steps.clone(),
            grouping.keys.clone(),
            shape,
            Ending::Accumulate,
        ))
    }
}

/// One worker's use of an [`Accumulator`]: what it has learnt about the keys.
pub struct Grouper {
    program: Arc<Program>,
    /// Bounds that have held the keys, if they can be dense.
    axes: Option<Vec<Axis>>,
    coded: Vec<CodedKey>,
    credit: usize,
    /// How many keys the latest pane hashed.
    hashed_keys: usize,
    /// If the loop only counts and sums columns, what each cell gets.
    totals: Option<Vec<Total>>,
}

/// The groups of one pane.
pub struct Groups {
    program: Arc<Program>,
    store: Store,
    /// Dense arrays. Only the last takes rows.
    arrays: Vec<(Vec<Axis>, Vec<u64>)>,
    hashed_rows: usize,
    review_rows: usize,
}

/// Groups in their portable form.
pub struct Partials<P> {
    /// The keys, then the cells.
    pub columns: Vec<ArrayRef>,
    /// Each pane, and how many of the rows in turn are its own.
    pub panes: Vec<(P, usize)>,
}

/// Gives the values of a coded key places that do not change from one dictionary to the next.
#[derive(Default)]
struct CodedKey {
    places: HashMap<Arc<str>, u32>,
    values: Vec<Arc<str>>,
    /// The current dictionary, if the key is coded in this batch.
    dictionary: Option<ArrayRef>,
    /// The place of each of its codes, or one that is outside any array.
    positions: Vec<u32>,
    /// The rows seen with it while it was not yet worth translating.
    waited_rows: Option<usize>,
}

impl CodedKey {
    fn meet(&mut self, dictionary: Option<&ArrayRef>, rows: usize) {
        let same = self.dictionary.as_ref().zip(dictionary).is_some_and(|(a, b)| a.to_data().ptr_eq(&b.to_data()));
        if !same {
            self.positions = vec![u32::MAX; dictionary.map_or(0, |values| values.len())];
            (self.dictionary, self.waited_rows) = (dictionary.cloned(), Some(0));
        }
        let (Some(dictionary), Some(waited)) = (dictionary, &mut self.waited_rows) else { return };
        *waited += rows;
        if *waited >= 4 * dictionary.len() {
            self.waited_rows = None;
            for (position, value) in self.positions.iter_mut().zip(dictionary.as_string::<i32>()) {
                let value = value.unwrap_or_default();
                if !self.places.contains_key(value) && self.values.len() < MOST_CODED_VALUES {
                    self.places.insert(self.values.push_mut(value.into()).clone(), self.values.len() as u32 - 1);
                }
                *position = self.places.get(value).copied().unwrap_or(u32::MAX);
            }
        }
    }
}

fn slots(axes: &[Axis]) -> usize {
    axes.iter().fold(1, |slots, axis| slots.saturating_mul(axis.extent as usize))
}

impl Grouper {
    /// Knows nothing of the keys yet.
    pub fn new(accumulator: &Accumulator) -> Grouper {
        let program = accumulator.0.clone();
        let coded = program.values.iter().take(MAX_AXES).map(|_| CodedKey::default()).collect();
        let (axes, totals) = (program.values.is_empty().then(Vec::new), totals::of(&program));
        Grouper { axes, program, coded, credit: 4096, hashed_keys: 0, totals }
    }

    /// Makes the loop ready for a batch. Only the latest [`Bound`] may be used.
    pub fn bind(&mut self, columns: &Columns, rows: usize) -> Result<Bound> {
        let bound = self.program.bind(columns, rows)?;
        for (key, coded) in self.coded.iter_mut().enumerate() {
            coded.meet(bound.dictionary(key), rows);
        }
        Ok(bound)
    }

    /// A pane with no groups.
    pub fn open(&mut self) -> Groups {
        let store = Store::with_capacity(std::mem::take(&mut self.hashed_keys), self.program.shape.width());
        let mut groups = Groups {
            program: self.program.clone(),
            store,
            arrays: vec![],
            hashed_rows: 0,
            review_rows: FIRST_REVIEW_ROWS,
        };
        if let Some(axes) = self.axes.clone() {
            self.add_array(&mut groups, axes);
        }
        groups
    }

    /// Gives a pane a dense array, if there is credit for it.
    fn add_array(&mut self, groups: &mut Groups, axes: Vec<Axis>) {
        let (shape, slots) = (&self.program.shape, slots(&axes));
        if axes.is_empty() || (slots <= self.credit && slots * shape.cell_words() <= MOST_DENSE_WORDS) {
            self.credit = self.credit.saturating_sub(slots);
            groups.arrays.push((axes.clone(), shape.blank[shape.key_words..].repeat(slots)));
            self.axes = Some(axes);
        }
    }

    /// Runs the loop on the rows `base + selection`, which all belong to this pane.
    pub fn add(&mut self, bound: &mut Bound, selection: &Selection, base: usize, groups: &mut Groups, simd: Simd) {
        assert!(Arc::ptr_eq(&bound.program, &self.program) && Arc::ptr_eq(&groups.program, &self.program));
        if let (Some(totals), Some(run), Some((_, cells))) =
            (&self.totals, selection.as_run(), groups.arrays.last_mut())
            && totals::add(totals, bound, base + run.start..base + run.end, simd, cells)
        {
            return;
        }
        let mut context = Context::new();
        context.point_at_store(&mut groups.store);
        context.blank = &self.program.shape.blank[..];
        if let Some((axes, array)) = groups.arrays.last_mut() {
            context.axes[..axes.len()].copy_from_slice(axes);
            context.dense = array.as_mut_ptr();
        }
        for (key, coded) in self.coded.iter().enumerate().filter(|(key, _)| is_text(&self.program.values[*key].ty)) {
            assert_eq!(coded.positions.len(), bound.dictionary(key).map_or(0, |values| values.len()));
            context.positions[key] = coded.positions.as_ptr();
        }
        // SAFETY: the program accumulates, into a store and an array of its shape. Without an array
        // the extents are zero, unless there are no keys, and then there always is one.
        unsafe { bound.run(&mut context, selection, base) };
        self.credit = (self.credit + CREDIT_PER_ROW * selection.rows().len()).min(MOST_DENSE_WORDS);
        groups.hashed_rows += context.hashed_rows;
        if groups.hashed_rows >= groups.review_rows {
            groups.review_rows = 2 * groups.hashed_rows;
            self.review(groups);
        }
    }

    /// Widens the bounds to the keys that were hashed, or moves them there if those are far away.
    fn review(&mut self, groups: &mut Groups) {
        const SAMPLE_KEYS: usize = 1 << 12;
        let shape = &self.program.shape;
        let latest =
            groups.store.table.entries().rchunks_exact(shape.width()).take(SAMPLE_KEYS).filter(|entry| entry[0] == 0);
        let axis = |(key, (ty, at)): (usize, &(DataType, usize))| {
            let coded = self.coded.get(key)?;
            if is_text(ty) {
                return coded.dictionary.as_ref().map(|_| Axis { base: 0, extent: coded.values.len() as u64 });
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
        let axes = if slots(&both) / 4 <= slots(&hashed).saturating_add(slots(known)) { both } else { hashed };
        if slots(&axes) > 0 && groups.arrays.last().is_none_or(|(current, _)| *current != axes) {
            self.add_array(groups, axes);
        }
    }

    /// Turns panes into their portable form, split by the worker that owns each key.
    pub fn export<P: Copy>(&mut self, panes: &[(P, Groups)], workers: usize) -> Result<Vec<(usize, Partials<P>)>> {
        let (shape, mut batches) = (&self.program.shape, vec![]);
        let mut parcels: Vec<Parcel<P>> =
            (0..workers).map(|_| Parcel { words: vec![], panes: vec![], counted_words: 0 }).collect();
        for (pane, groups) in panes {
            assert!(Arc::ptr_eq(&groups.program, &self.program));
            self.hashed_keys = groups.store.table.len();
            let mut dense = vec![];
            groups.arrays.iter().for_each(|(axes, array)| self.dense_entries(axes, array, &mut dense));
            for entries in [groups.store.table.entries(), &dense]
                .into_iter()
                .flat_map(|all| all.chunks(BATCH_ROWS * shape.width()))
            {
                parcels.iter_mut().for_each(|parcel| parcel.words.reserve(entries.len() / workers * 9 / 8));
                for entry in entries.chunks_exact(shape.width()) {
                    // SAFETY: an entry's text is in its pane, or among the values of a coded key.
                    let worker = owner(unsafe { shape.route(entry) }, workers);
                    parcels[worker].words.extend_from_slice(entry);
                }
                for (worker, parcel) in parcels.iter_mut().enumerate() {
                    parcel.count(*pane, shape);
                    if parcel.words.len() >= BATCH_ROWS * shape.width() {
                        // SAFETY: as above, and `panes` is still borrowed.
                        batches.push((worker, unsafe { parcel.take(shape) }?));
                    }
                }
            }
        }
        for (worker, parcel) in parcels.iter_mut().enumerate().filter(|(_, parcel)| !parcel.words.is_empty()) {
            // SAFETY: as above.
            batches.push((worker, unsafe { parcel.take(shape) }?));
        }
        Ok(batches)
    }

    /// Appends the used slots of a dense array, each as the entry that it would be in a hash table.
    fn dense_entries(&self, axes: &[Axis], array: &[u64], entries: &mut Vec<u64>) {
        let shape = &self.program.shape;
        // The first cell counts rows.
        let used: Vec<u32> = (0..)
            .zip(array.iter().step_by(shape.cell_words()))
            .filter(|(_, rows)| **rows != 0)
            .map(|(slot, _)| slot)
            .collect();
        let start = entries.len();
        entries.resize(start + used.len() * shape.width(), 0);
        let mut columns = WordColumns { entries: &mut entries[start..], width: shape.width(), slots: &used };
        for word in 0..shape.cell_words() {
            columns.fill(shape.key_words + word, |slot| array[slot as usize * shape.cell_words() + word]);
        }
        for (key, ((ty, at), axis)) in shape.values.iter().zip(axes).enumerate() {
            let (stride, extent) = (slots(&axes[key + 1..]) as u32, axis.extent as u32);
            let value = |slot: u32| {
                (axis.base as u64).wrapping_add(if axes.len() == 1 { slot } else { slot / stride % extent }.into())
            };
            if is_text(ty) {
                columns.fill(*at, |slot| self.coded[key].values[value(slot) as usize].len() as u64);
                columns.fill(at + 1, |slot| self.coded[key].values[value(slot) as usize].as_ptr() as u64);
            } else {
                columns.fill(*at, value);
            }
        }
    }
}

/// An entry for each of some slots, filled one word of all entries at a time.
struct WordColumns<'a> {
    entries: &'a mut [u64],
    width: usize,
    slots: &'a [u32],
}

impl WordColumns<'_> {
    fn fill(&mut self, at: usize, word: impl Fn(u32) -> u64) {
        self.entries.chunks_exact_mut(self.width).zip(self.slots).for_each(|(entry, slot)| entry[at] = word(*slot));
    }
}

/// Entries on their way to one worker.
struct Parcel<P> {
    words: Vec<u64>,
    panes: Vec<(P, usize)>,
    /// The words that `panes` accounts for.
    counted_words: usize,
}

impl<P> Parcel<P> {
    /// Notes that the latest entries are of this pane.
    fn count(&mut self, pane: P, shape: &Shape) {
        let rows = (self.words.len() - std::mem::replace(&mut self.counted_words, self.words.len())) / shape.width();
        self.panes.extend((rows > 0).then_some((pane, rows)));
    }

    /// # Safety
    /// The entries have this shape, and what they point to is live.
    unsafe fn take(&mut self, shape: &Shape) -> Result<Partials<P>> {
        let rows = self.words.chunks_exact(shape.width());
        // SAFETY: by the conditions above.
        let columns = unsafe { [shape.values(rows.clone())?, shape.cells(rows)?] }.concat();
        self.words.clear();
        self.counted_words = 0;
        Ok(Partials { columns, panes: std::mem::take(&mut self.panes) })
    }
}

/// Whether a key of this type is its own place on an axis.
pub(crate) fn is_axis(ty: &DataType) -> bool {
    *ty == DataType::Boolean || types::integer_range(ty).is_some()
}

impl Bound {
    /// The dictionary of a key that is a coded column.
    fn dictionary(&self, key: usize) -> Option<&ArrayRef> {
        let slot = self.program.values[key].as_column()?;
        let input = self.program.inputs.binary_search(&slot).ok().map(|at| &self.pinned[at]);
        let payloads = self.program.scope.lookups.iter().flat_map(|table| table.slots.iter().zip(&table.columns));
        let column =
            input.or_else(|| payloads.into_iter().find(|(known, _)| **known == slot).map(|(_, column)| column))?;
        column.array.as_any_dictionary_opt().map(|coded| coded.values())
    }
}
