//! Computes one accumulator over the last `n` rows of a single key. Any range of rows can be computed independently.
//!
//! The range is cut into blocks of at most `n` rows. A row's frame is then a suffix of the rows that start the block's
//! frames, all the rows between those and the block, and a prefix of the block. That takes two SIMD scans and one merge
//! for each row, whatever `n` is. For long frames the blocks are fixed *stretches* of rows, so that frames of any sizes
//! share their prefixes and suffixes, as in LightSaber. The rows between are merged from the stretches' totals.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_expr::aggregate::Accumulator;
use tailrace_kernels::Simd;

use super::{Arguments, Build, Monoid};
use crate::row_store::RowStore;

/// The rows in a stretch, which is also the most in a block. The states of a few blocks fit the L1 cache.
const STRETCH_ROWS: u64 = 1024;
/// The longest frame for which suffixes are kept until its start has passed them.
const MAX_KEPT_SUFFIXES: u64 = 1 << 20;

/// One accumulator over several frames, each of a fixed number of rows.
pub trait Ranges {
    /// Returns the results of some rows for each frame. `store` must hold those rows and the rows of their frames.
    fn run(&mut self, store: &RowStore, rows: Range<u64>) -> Result<Vec<ArrayRef>>;

    /// Returns the memory that the state holds.
    fn size_bytes(&self) -> usize;
}

/// Returns the state of an accumulator over frames that have the given numbers of rows.
pub fn of(accumulator: &Accumulator, frame_rows: Vec<u64>, simd: Simd) -> Box<dyn Ranges> {
    struct Builder(Accumulator, Vec<u64>, Simd);
    impl Build for Builder {
        type Built = Box<dyn Ranges>;

        fn build(self, monoid: impl Monoid) -> Box<dyn Ranges> {
            let Builder(accumulator, frame_rows, simd) = self;
            let ty = accumulator.result_type();
            let between = |_| Between { totals: VecDeque::new(), first: 0, flipped: 0, back: monoid.empty() };
            let betweens = frame_rows.iter().map(between).collect();
            Box::new(Sliding {
                monoid,
                accumulator,
                ty,
                frame_rows,
                simd,
                betweens,
                suffixes: BTreeMap::new(),
                totals: BTreeMap::new(),
                scratch: vec![],
            })
        }
    }
    super::build(accumulator, simd, Builder(accumulator.clone(), frame_rows, simd))
}

/// The totals of consecutive stretches from number `first`, as two stacks.
struct Between<S> {
    totals: VecDeque<S>,
    first: u64,
    /// How many of the totals have been replaced by suffixes. `back` is the merge of the others.
    flipped: usize,
    back: S,
}

struct Sliding<M: Monoid> {
    monoid: M,
    accumulator: Accumulator,
    ty: DataType,
    frame_rows: Vec<u64>,
    simd: Simd,
    /// For each frame, the stretches that lie wholly within it.
    betweens: Vec<Between<M::State>>,
    /// The suffixes and the totals of the stretches that some frame still starts in or before, by their numbers.
    suffixes: BTreeMap<u64, Vec<M::State>>,
    totals: BTreeMap<u64, M::State>,
    scratch: Vec<M::State>,
}

fn merge_each<M: Monoid>(monoid: &M, simd: Simd, states: &mut [M::State], others: &[M::State]) {
    simd.vectorised(
        #[inline(always)]
        || states.iter_mut().zip(others).for_each(|(state, other)| monoid.merge(state, other)),
    );
}

impl<M: Monoid> Sliding<M> {
    fn lift(&self, store: &RowStore, rows: Range<u64>, states: &mut Vec<M::State>) -> Result<()> {
        for (batch, rows) in store.parts(rows) {
            self.monoid.lift(&Arguments::new(&self.accumulator, batch)?, rows, states);
        }
        Ok(())
    }

    /// Returns the suffixes of a whole stretch.
    fn scan_suffixes(&self, store: &RowStore, stretch: u64) -> Result<Vec<M::State>> {
        let mut states = Vec::with_capacity(STRETCH_ROWS as usize);
        self.lift(store, stretch * STRETCH_ROWS..(stretch + 1) * STRETCH_ROWS, &mut states)?;
        self.monoid.scan(self.simd, &mut states, &self.monoid.empty(), true);
        Ok(states)
    }

    /// Returns the total of some stretches. Neither end of the range may be before that of the frame's previous call.
    fn total(&mut self, store: &RowStore, frame: usize, stretches: Range<u64>) -> Result<M::State> {
        let known = self.betweens[frame].first + self.betweens[frame].totals.len() as u64;
        if stretches.start >= known {
            self.betweens[frame] =
                Between { totals: VecDeque::new(), first: stretches.start, flipped: 0, back: self.monoid.empty() };
        }
        for stretch in known.max(stretches.start)..stretches.end {
            if !self.totals.contains_key(&stretch) {
                let suffixes = self.scan_suffixes(store, stretch)?;
                self.totals.insert(stretch, suffixes[0].clone());
                if self.keeps_suffixes() {
                    self.suffixes.insert(stretch, suffixes);
                }
            }
            let between = &mut self.betweens[frame];
            self.monoid.merge(&mut between.back, &self.totals[&stretch]);
            between.totals.push_back(self.totals[&stretch].clone());
        }
        let between = &mut self.betweens[frame];
        let left = (stretches.start - between.first) as usize;
        between.totals.drain(..left);
        between.first = stretches.start;
        between.flipped = between.flipped.checked_sub(left).unwrap_or_else(|| {
            between.back = self.monoid.empty();
            self.monoid.scan(self.simd, between.totals.make_contiguous(), &between.back, true);
            between.totals.len()
        });
        let mut total = between.back.clone();
        between.totals.iter().take(between.flipped.min(1)).for_each(|front| self.monoid.merge(&mut total, front));
        Ok(total)
    }

    /// Returns true if several frames will need a stretch's suffixes, and keeping them all takes little memory.
    fn keeps_suffixes(&self) -> bool {
        self.frame_rows.iter().filter(|rows| **rows > STRETCH_ROWS + 1).count() > 1
            && self.frame_rows.iter().all(|rows| *rows <= MAX_KEPT_SUFFIXES)
    }

    /// Appends the results of some rows of one stretch for a frame that is longer than a stretch, given the rows'
    /// prefixes.
    fn long(
        &mut self,
        store: &RowStore,
        frame: usize,
        first_row: u64,
        prefixes: &[M::State],
        results: &mut Vec<M::State>,
    ) -> Result<()> {
        let preceding = self.frame_rows[frame] - 1;
        let mut done = 0;
        while done < prefixes.len() {
            let row = first_row + done as u64;
            // The frames of the next rows start in one stretch, or before the first row.
            let start = row.checked_sub(preceding);
            let count = start.map_or(preceding.saturating_sub(row), |start| STRETCH_ROWS - start % STRETCH_ROWS);
            let part = &prefixes[done..prefixes.len().min(done + count as usize)];
            let first_whole = start.map_or(0, |start| start / STRETCH_ROWS + 1);
            let between = self.total(store, frame, first_whole..row / STRETCH_ROWS)?;
            let first = results.len();
            results.extend_from_slice(part);
            if let Some(start) = start {
                let stretch = start / STRETCH_ROWS;
                if !self.suffixes.contains_key(&stretch) {
                    self.suffixes.insert(stretch, self.scan_suffixes(store, stretch)?);
                }
                let suffixes = &self.suffixes[&stretch][(start % STRETCH_ROWS) as usize..];
                self.simd.vectorised(
                    #[inline(always)]
                    || {
                        for (state, suffix) in results[first..].iter_mut().zip(suffixes) {
                            self.monoid.merge(state, &between);
                            self.monoid.merge(state, suffix);
                        }
                    },
                );
            } else {
                results[first..].iter_mut().for_each(|state| self.monoid.merge(state, &between));
            }
            done += part.len();
        }
        Ok(())
    }

    /// Forgets what no frame of the rows from `row` on needs.
    fn forget_before(&mut self, row: u64) {
        let start = |rows: &u64| (row + 1).saturating_sub(*rows) / STRETCH_ROWS;
        let oldest = self.frame_rows.iter().map(start).min().unwrap_or(0);
        while self.totals.first_entry().filter(|first| *first.key() < oldest).map(|first| first.remove()).is_some() {}
        if self.keeps_suffixes() {
            while self
                .suffixes
                .first_entry()
                .filter(|first| *first.key() < oldest)
                .map(|first| first.remove())
                .is_some()
            {}
        } else {
            self.suffixes.retain(|stretch, _| self.frame_rows.iter().any(|rows| start(rows) == *stretch));
        }
    }

    /// Appends the results of rows whose frames are at most a stretch and a row long.
    fn short(
        &mut self,
        store: &RowStore,
        preceding: usize,
        rows: Range<u64>,
        results: &mut Vec<M::State>,
    ) -> Result<()> {
        const MOST_DOUBLED_ROWS: usize = 16;
        let monoid = &self.monoid;
        let count = (rows.end - rows.start) as usize;
        let mut states = std::mem::take(&mut self.scratch);
        let first = results.len();
        let empty = monoid.empty();
        states.clear();
        states.resize(preceding.saturating_sub(rows.start as usize), empty.clone());
        self.lift(store, rows.start.saturating_sub(preceding as u64)..rows.end, &mut states)?;
        results.extend_from_slice(&states[preceding..]);
        if preceding < MOST_DOUBLED_ROWS {
            // Scans this short would not fill a vector. Instead each pass doubles the rows that a state covers.
            let mut width = 1;
            let mut next = Vec::with_capacity(states.len());
            while width <= preceding {
                if preceding & width != 0 {
                    merge_each(monoid, self.simd, &mut results[first..], &states[preceding & (width - 1)..]);
                }
                if 2 * width <= preceding {
                    next.clear();
                    next.extend_from_slice(&states[width..]);
                    merge_each(monoid, self.simd, &mut next, &states);
                    std::mem::swap(&mut states, &mut next);
                }
                width *= 2;
            }
        } else {
            for (prefixes, suffixes) in results[first..]
                .chunks_mut(preceding)
                .zip(states[..count.next_multiple_of(preceding)].chunks_mut(preceding))
            {
                monoid.scan(self.simd, prefixes, &empty, false);
                monoid.scan(self.simd, suffixes, &empty, true);
                merge_each(monoid, self.simd, prefixes, suffixes);
            }
        }
        self.scratch = states;
        Ok(())
    }
}

impl<M: Monoid> Ranges for Sliding<M> {
    fn run(&mut self, store: &RowStore, rows: Range<u64>) -> Result<Vec<ArrayRef>> {
        let count = (rows.end - rows.start) as usize;
        let mut results = Vec::from_iter(self.frame_rows.iter().map(|_| Vec::with_capacity(count)));
        let mut long_frames = vec![];
        for (frame, frame_rows) in self.frame_rows.clone().into_iter().enumerate() {
            let results = &mut results[frame];
            let preceding = frame_rows - 1;
            let covered = rows.start.saturating_sub(preceding)..rows.end;
            let has_no_null =
                |(batch, _)| Arguments::new(&self.accumulator, batch).is_ok_and(|args| args.valid.is_none());
            if let Some(full) = self.monoid.of_count(frame_rows).filter(|_| store.parts(covered).all(has_no_null)) {
                results.extend(
                    (rows.start + 1..frame_rows.min(rows.end + 1)).filter_map(|count| self.monoid.of_count(count)),
                );
                results.resize(count, full);
            } else if preceding > STRETCH_ROWS {
                long_frames.push(frame);
            } else {
                let step = 2 * STRETCH_ROWS / preceding.max(1) * preceding.max(1);
                for start in rows.clone().step_by(step as usize) {
                    self.short(store, preceding as usize, start..rows.end.min(start + step), results)?;
                }
            }
        }
        let mut prefixes = vec![];
        let mut start = rows.start;
        while start < rows.end && !long_frames.is_empty() {
            let end = rows.end.min((start + 1).next_multiple_of(STRETCH_ROWS));
            prefixes.clear();
            self.lift(store, start / STRETCH_ROWS * STRETCH_ROWS..end, &mut prefixes)?;
            self.monoid.scan(self.simd, &mut prefixes, &self.monoid.empty(), false);
            for frame in &long_frames {
                self.long(store, *frame, start, &prefixes[(start % STRETCH_ROWS) as usize..], &mut results[*frame])?;
            }
            self.forget_before(end);
            start = end;
        }
        results.into_iter().map(|states| self.monoid.results(states, &self.ty)).collect()
    }

    fn size_bytes(&self) -> usize {
        (self.suffixes.len() * STRETCH_ROWS as usize + self.totals.len()) * size_of::<M::State>()
    }
}
