//! `ASOF` and temporal joins. The rows of both sides are processed in one order of time.
//!
//! Looking back, each key keeps its latest right row, and a left row is matched as it comes. Looking forward, each key
//! keeps its left rows until a right row comes. Of several right rows with one time, the last in the input counts.

use std::sync::Arc;

use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_exec::memory::{Size, Spillable, vector_bytes};
use tailrace_exec::row_store::NOWHERE;
use tailrace_exec::stages::StageContext;
use tailrace_jit::Scope;
use tailrace_kernels::Simd;
use tailrace_plan::join::JoinKind;
use tailrace_plan::window::FINAL_WATERMARK;

use crate::operators::context::OperatorContext;
use crate::operators::join::pairs::{JoinSides, NO_KEY, Pairs, SideBatch, next_side};
use crate::operators::operator::Operator;
use crate::operators::sort::time_buffer::{complete_through, next_batch};
use crate::progress::Progress;
use crate::state::disk::Run;
use crate::state::portable::{Partials, StatePart};

pub struct AsofJoin {
    keeps_unmatched: bool,
    forward: bool,
    strict: bool,
    ttl: Option<i64>,
    sides: JoinSides,
    /// For each key, the pointers of the rows that it keeps.
    kept: Vec<Vec<u64>>,
}

impl AsofJoin {
    pub fn new(
        context: &Arc<OperatorContext>,
        kind: JoinKind,
        (forward, strict, ttl): (bool, bool, Option<i64>),
        scope: &Arc<Scope>,
        simd: Simd,
    ) -> AsofJoin {
        AsofJoin {
            keeps_unmatched: kind == JoinKind::Left,
            forward,
            strict,
            ttl,
            sides: JoinSides::new(context, scope, simd),
            kept: vec![],
        }
    }

    /// Adds a pair for every left row whose match is now known. The right pointer is `NOWHERE` if it has none.
    fn match_rows(&mut self, mut batch: [SideBatch; 2], pairs: &mut Pairs) {
        self.kept.resize_with(self.sides.keys.until.len(), Vec::new);
        let kept_side = usize::from(!self.forward);
        let mut tied = 0..0;
        while let Some(side) = next_side(&batch, if self.strict { 1 - kept_side } else { kept_side }) {
            let arrivals = &mut batch[side];
            let time = arrivals.times[arrivals.done];
            let mut row = arrivals.done;
            arrivals.done += 1;
            if self.forward && side == 1 {
                // Rows with the same time are taken in reverse, so that the last of them matches.
                if !tied.contains(&row) {
                    tied = row..row + arrivals.times[row..].iter().take_while(|other| **other == time).count();
                }
                row = tied.end - 1 - (row - tied.start);
            }
            let key = arrivals.keys[row];
            let pointer = arrivals.first + row as u64;
            if key == NO_KEY {
                if side == 0 {
                    pairs.push(0, pointer, NOWHERE, time);
                }
                continue;
            }
            let kept = &mut self.kept[key as usize];
            let until = &mut self.sides.keys.until[key as usize];
            if *until < time {
                kept.drain(..).filter(|_| self.forward).for_each(|left| pairs.push(0, left, NOWHERE, time));
            }
            match (side, self.forward) {
                (0, false) => pairs.push(0, pointer, kept.last().copied().unwrap_or(NOWHERE), time),
                (0, true) => kept.push(pointer),
                (_, false) => {
                    kept.clear();
                    kept.push(pointer);
                }
                (_, true) => kept.drain(..).for_each(|left| pairs.push(0, left, pointer, time)),
            }
            if !kept.is_empty() {
                *until = self.ttl.map_or(i64::MAX, |ttl| time.saturating_add(ttl));
            }
        }
    }

    /// Applies the rest of the condition. A pair that fails it is dropped or, in a left join, loses its right row.
    fn filter_pairs(&self, pairs: &mut Pairs, stage_context: &mut StageContext) -> Result<()> {
        let found: Vec<usize> = (0..pairs.times.len()).filter(|at| pairs.rows[1][*at] != NOWHERE).collect();
        let mut candidates = Pairs::default();
        found.iter().for_each(|at| candidates.push(0, pairs.rows[0][*at], pairs.rows[1][*at], pairs.times[*at]));
        let passed = self
            .sides
            .test(&candidates, stage_context)?
            .map_or(found.clone(), |passed| passed.into_iter().map(|at| found[at]).collect());
        if self.keeps_unmatched {
            let rights = std::mem::replace(&mut pairs.rows[1], vec![NOWHERE; pairs.times.len()]);
            passed.into_iter().for_each(|at| pairs.rows[1][at] = rights[at]);
        } else {
            pairs.keep(passed.iter().copied());
        }
        Ok(())
    }
}

impl Spillable for AsofJoin {
    fn size(&self) -> Size {
        self.sides.size() + Size::pinned(vector_bytes(&self.kept) + self.kept.iter().map(vector_bytes).sum::<usize>())
    }

    fn spill(&mut self) -> Result<()> {
        self.sides.spill()
    }
}

impl Operator for AsofJoin {
    fn accept(&mut self, side: usize, rows: Partials) -> Result<()> {
        self.sides.waiting[side].accept(rows);
        Ok(())
    }

    fn next(&mut self, progress: Progress, stage_context: &mut StageContext) -> Result<Option<Batch>> {
        let mut pairs = Pairs::default();
        let (now, is_end) = match next_batch(&self.sides.waiting.each_ref(), complete_through(progress.watermark)) {
            Some(last) => {
                let [left, right] = self.sides.waiting.each_mut().map(|side| side.take(last));
                let batch = [self.sides.admit(0, left?)?, self.sides.admit(1, right?)?];
                self.match_rows(batch, &mut pairs);
                (last, false)
            }
            None if progress.watermark == FINAL_WATERMARK && !self.kept.is_empty() => (i64::MAX, true),
            None => return Ok(None),
        };
        let staying = if is_end { Some(vec![]) } else { self.sides.keys.sweep(now)? };
        if let Some(ids) = staying {
            let mut leaving = std::mem::take(&mut self.kept);
            self.kept = ids.iter().map(|id| std::mem::take(&mut leaving[*id as usize])).collect();
            leaving.into_iter().flatten().filter(|_| self.forward).for_each(|left| pairs.push(0, left, NOWHERE, now));
        }
        self.filter_pairs(&mut pairs, stage_context)?;
        let results = self.sides.results(pairs)?;
        let keys = self.kept.len();
        let kept_side = usize::from(!self.forward);
        self.sides.stores[1 - kept_side].free_before(NOWHERE);
        if self.sides.stores[kept_side].is_due() {
            self.sides.stores[kept_side].compact(self.kept.iter_mut().flatten().collect(), keys)?;
        }
        Ok(Some(results))
    }

    /// Exports the kept rows as input to be replayed, since they have produced no result yet.
    fn export(&mut self) -> Result<Vec<StatePart>> {
        let kept_side = usize::from(!self.forward);
        let kept = Run::InMemory(self.sides.stores[kept_side].rows(&self.kept.concat())?);
        Ok(self.sides.export().chain([StatePart::waiting(kept_side, kept)]).collect())
    }
}
