//! One accumulator over the last `n` rows of a single key, for any range of rows by itself.
//!
//! The range is cut into blocks of at most `n` rows. A row's frame is then a suffix of the rows that
//! start the block's frames, the whole rows between those and the block, and a prefix of the block.
//! That is two SIMD scans and one more step for each row, whatever `n` is. The rows between are
//! merged from totals of fixed stretches, each of which is made once.

use std::collections::VecDeque;
use std::ops::Range;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_expr::aggregate::Accumulator;
use tailrace_kernels::Simd;

use super::{Args, Build, Monoid};
use crate::rows::Store;

/// The rows in a stretch, and the most in a block. A few blocks' states fit the first cache.
const STRETCH_ROWS: u64 = 1024;

pub trait Ranges {
    /// The accumulator's result for each of some rows. `store` has them, and the rows of their frames.
    fn run(&mut self, store: &Store, rows: Range<u64>) -> Result<ArrayRef>;
}

/// For frames of so many rows.
pub fn of(accumulator: &Accumulator, frame_rows: u64, simd: Simd) -> Box<dyn Ranges> {
    struct Builder(Accumulator, u64, Simd);
    impl Build for Builder {
        type Built = Box<dyn Ranges>;

        fn build(self, monoid: impl Monoid) -> Box<dyn Ranges> {
            let Builder(accumulator, frame_rows, simd) = self;
            let (ty, between) = (
                accumulator.result_type(),
                Between { totals: VecDeque::new(), first: 0, flipped: 0, back: monoid.empty() },
            );
            Box::new(Sliding { monoid, accumulator, ty, frame_rows, simd, between, scratch: vec![] })
        }
    }
    super::build(accumulator, simd, Builder(accumulator.clone(), frame_rows, simd))
}

/// The totals of consecutive stretches from number `first`, as two stacks.
struct Between<S> {
    totals: VecDeque<S>,
    first: u64,
    /// How many of them hold suffixes. `back` has the others.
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
    fn lift(&self, store: &Store, rows: Range<u64>, states: &mut Vec<M::State>) -> Result<()> {
        for (frame, rows) in store.parts(rows) {
            self.monoid.lift(&Args::new(&self.accumulator, frame)?, rows, states);
        }
        Ok(())
    }

    /// The total of some stretches, of which neither end is before that of the last call.
    fn total(&mut self, store: &Store, stretches: Range<u64>) -> Result<M::State> {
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
        let (between, left) = (&mut self.between, stretches.start as usize);
        let left = left - between.first as usize;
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
    fn long(&mut self, store: &Store, rows: Range<u64>, results: &mut Vec<M::State>) -> Result<()> {
        // Prefixes start at the start of the stretch, and suffixes end at the end of one.
        let (start, reach) = (rows.start / STRETCH_ROWS * STRETCH_ROWS, self.frame_rows - 1);
        let (from, to) =
            (rows.start.saturating_sub(reach), rows.end.saturating_sub(reach).next_multiple_of(STRETCH_ROWS));
        let between = self.total(store, to / STRETCH_ROWS..start / STRETCH_ROWS)?;
        let (mut states, first) = (std::mem::take(&mut self.scratch), results.len());
        self.lift(store, start..rows.end, results)?;
        self.monoid.scan(self.simd, &mut results[first..], &between, false);
        results.drain(first..first + (rows.start - start) as usize);
        states.clear();
        states.resize((reach.min(rows.end).saturating_sub(rows.start)) as usize, self.monoid.empty());
        self.lift(store, from..to, &mut states)?;
        self.monoid.scan(self.simd, &mut states, &self.monoid.empty(), true);
        merge_each(&self.monoid, self.simd, &mut results[first..], &states);
        self.scratch = states;
        Ok(())
    }

    /// Appends the results of rows whose frames are at most a stretch and a row long.
    fn short(&mut self, store: &Store, rows: Range<u64>, results: &mut Vec<M::State>) -> Result<()> {
        const MOST_DOUBLED_ROWS: usize = 16;
        let (monoid, reach, count) = (&self.monoid, self.frame_rows as usize - 1, (rows.end - rows.start) as usize);
        let (mut states, first, empty) = (std::mem::take(&mut self.scratch), results.len(), monoid.empty());
        states.clear();
        states.resize(reach.saturating_sub(rows.start as usize), empty.clone());
        self.lift(store, rows.start.saturating_sub(reach as u64)..rows.end, &mut states)?;
        results.extend_from_slice(&states[reach..]);
        if reach < MOST_DOUBLED_ROWS {
            // Scans this short would not fill a vector. Instead each pass doubles the rows that a state covers.
            let (mut width, mut next) = (1, Vec::with_capacity(states.len()));
            while width <= reach {
                if reach & width != 0 {
                    merge_each(monoid, self.simd, &mut results[first..], &states[reach & (width - 1)..]);
                }
                if 2 * width <= reach {
                    next.clear();
                    next.extend_from_slice(&states[width..]);
                    merge_each(monoid, self.simd, &mut next, &states);
                    std::mem::swap(&mut states, &mut next);
                }
                width *= 2;
            }
        } else {
            for (prefixes, suffixes) in
                results[first..].chunks_mut(reach).zip(states[..count.next_multiple_of(reach)].chunks_mut(reach))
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
    fn run(&mut self, store: &Store, rows: Range<u64>) -> Result<ArrayRef> {
        let mut results = Vec::with_capacity((rows.end - rows.start) as usize);
        let covered = rows.start.saturating_sub(self.frame_rows - 1)..rows.end;
        let has_no_null = |(frame, _)| Args::new(&self.accumulator, frame).is_ok_and(|args| args.valid.is_none());
        if let Some(full) = self.monoid.of_count(self.frame_rows).filter(|_| store.parts(covered).all(has_no_null)) {
            results.extend(
                (rows.start + 1..self.frame_rows.min(rows.end + 1)).filter_map(|count| self.monoid.of_count(count)),
            );
            results.resize((rows.end - rows.start) as usize, full);
            return self.monoid.results(results, &self.ty);
        }
        let (reach, mut start) = (self.frame_rows - 1, rows.start);
        while start < rows.end {
            let end = match reach {
                ..=STRETCH_ROWS => start + (2 * STRETCH_ROWS / reach.max(1)) * reach.max(1),
                _ => (start + 1).next_multiple_of(STRETCH_ROWS),
            };
            let block = start..end.min(rows.end);
            if reach > STRETCH_ROWS {
                self.long(store, block, &mut results)
            } else {
                self.short(store, block, &mut results)
            }?;
            start = end;
        }
        self.monoid.results(results, &self.ty)
    }
}
