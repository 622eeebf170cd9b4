//! Computes one accumulator over the last `n` rows of a single key. Any range of rows can be computed independently.
//!
//! The range is cut into blocks of at most `n` rows. A row's frame is then a suffix of the rows that start the block's
//! frames, all the rows between those and the block, and a prefix of the block. That takes two SIMD scans and one merge
//! for each row, whatever `n` is. The rows between are merged from the totals of fixed *stretches* of rows, each of
//! which is computed once.

use std::collections::VecDeque;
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

/// One accumulator over frames of a fixed number of rows.
pub trait Ranges {
    /// Returns the accumulator's result for each of some rows. `store` must hold them and the rows of their frames.
    fn run(&mut self, store: &RowStore, rows: Range<u64>) -> Result<ArrayRef>;
}

/// Returns the state of an accumulator over frames of `frame_rows` rows.
pub fn of(accumulator: &Accumulator, frame_rows: u64, simd: Simd) -> Box<dyn Ranges> {
    struct Builder(Accumulator, u64, Simd);
    impl Build for Builder {
        type Built = Box<dyn Ranges>;

        fn build(self, monoid: impl Monoid) -> Box<dyn Ranges> {
            let Builder(accumulator, frame_rows, simd) = self;
            let ty = accumulator.result_type();
            let between = Between { totals: VecDeque::new(), first: 0, flipped: 0, back: monoid.empty() };
            Box::new(Sliding { monoid, accumulator, ty, frame_rows, simd, between, scratch: vec![] })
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
    frame_rows: u64,
    simd: Simd,
    between: Between<M::State>,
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

    /// Returns the total of some stretches. Neither end of the range may be before that of the previous call.
    fn total(&mut self, store: &RowStore, stretches: Range<u64>) -> Result<M::State> {
        let known = self.between.first + self.between.totals.len() as u64;
        if stretches.start >= known {
            self.between =
                Between { totals: VecDeque::new(), first: stretches.start, flipped: 0, back: self.monoid.empty() };
        }
        let mut states = std::mem::take(&mut self.scratch);
        for stretch in known.max(stretches.start)..stretches.end {
            states.clear();
            self.lift(store, stretch * STRETCH_ROWS..(stretch + 1) * STRETCH_ROWS, &mut states)?;
            self.monoid.scan(self.simd, &mut states, &self.monoid.empty(), true);
            self.monoid.merge(&mut self.between.back, &states[0]);
            self.between.totals.push_back(states.swap_remove(0));
        }
        self.scratch = states;
        let between = &mut self.between;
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

    /// Appends the results of rows whose frames are longer than a stretch, and which lie within one.
    fn long(&mut self, store: &RowStore, rows: Range<u64>, results: &mut Vec<M::State>) -> Result<()> {
        // Prefixes start at the start of the stretch, and suffixes end at the end of one.
        let start = rows.start / STRETCH_ROWS * STRETCH_ROWS;
        let preceding = self.frame_rows - 1;
        let (from, to) =
            (rows.start.saturating_sub(preceding), rows.end.saturating_sub(preceding).next_multiple_of(STRETCH_ROWS));
        let between = self.total(store, to / STRETCH_ROWS..start / STRETCH_ROWS)?;
        let mut states = std::mem::take(&mut self.scratch);
        let first = results.len();
        self.lift(store, start..rows.end, results)?;
        self.monoid.scan(self.simd, &mut results[first..], &between, false);
        results.drain(first..first + (rows.start - start) as usize);
        states.clear();
        states.resize((preceding.min(rows.end).saturating_sub(rows.start)) as usize, self.monoid.empty());
        self.lift(store, from..to, &mut states)?;
        self.monoid.scan(self.simd, &mut states, &self.monoid.empty(), true);
        merge_each(&self.monoid, self.simd, &mut results[first..], &states);
        self.scratch = states;
        Ok(())
    }

    /// Appends the results of rows whose frames are at most a stretch and a row long.
    fn short(&mut self, store: &RowStore, rows: Range<u64>, results: &mut Vec<M::State>) -> Result<()> {
        const MOST_DOUBLED_ROWS: usize = 16;
        let monoid = &self.monoid;
        let preceding = self.frame_rows as usize - 1;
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
    fn run(&mut self, store: &RowStore, rows: Range<u64>) -> Result<ArrayRef> {
        let mut results = Vec::with_capacity((rows.end - rows.start) as usize);
        let covered = rows.start.saturating_sub(self.frame_rows - 1)..rows.end;
        let has_no_null = |(batch, _)| Arguments::new(&self.accumulator, batch).is_ok_and(|args| args.valid.is_none());
        if let Some(full) = self.monoid.of_count(self.frame_rows).filter(|_| store.parts(covered).all(has_no_null)) {
            results.extend(
                (rows.start + 1..self.frame_rows.min(rows.end + 1)).filter_map(|count| self.monoid.of_count(count)),
            );
            results.resize((rows.end - rows.start) as usize, full);
            return self.monoid.results(results, &self.ty);
        }
        let preceding = self.frame_rows - 1;
        let mut start = rows.start;
        while start < rows.end {
            let end = match preceding {
                ..=STRETCH_ROWS => start + (2 * STRETCH_ROWS / preceding.max(1)) * preceding.max(1),
                _ => (start + 1).next_multiple_of(STRETCH_ROWS),
            };
            let block = start..end.min(rows.end);
            if preceding > STRETCH_ROWS {
                self.long(store, block, &mut results)
            } else {
                self.short(store, block, &mut results)
            }?;
            start = end;
        }
        self.monoid.results(results, &self.ty)
    }
}
