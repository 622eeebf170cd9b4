//! `ASOF` and temporal joins. The rows of both sides are processed in one order of time.
//!
//! Looking back, each key keeps its latest right row, and a left row is matched as it comes. Looking forward, each key
//! keeps its left rows until a right row comes. Of several right rows with one time, the last in the input counts.

use std::hint::select_unpredictable;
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
    /// For each key, the pointers of the left rows that it keeps, looking forward, or of its right row, looking back.
    kept: Vec<Vec<u64>>,
    latest: Vec<u64>,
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
            latest: vec![],
        }
    }

    /// Looking back, returns a pair for every left row. The right pointer is `NOWHERE` if it has no match.
    fn match_back(&mut self, [left, right]: [SideBatch; 2]) -> Pairs {
        // Rows with no key share a last entry, which counts for nothing.
        let spare = self.sides.keys.until.len();
        let until = &mut self.sides.keys.until;
        self.latest.resize(spare + 1, NOWHERE);
        until.push(i64::MIN);
        let mut matches = vec![NOWHERE; left.keys.len()];
        let expiry = |time: i64| self.ttl.map_or(i64::MAX, |ttl| time.saturating_add(ttl));
        let (mut next_left, mut next_right) = (0, 0);
        // Which side is next cannot be predicted, so each step does the work of both, and keeps that of one.
        while next_left < matches.len() || next_right < right.keys.len() {
            let time = left.times.get(next_left).copied().unwrap_or(i64::MAX);
            let other = right.times.get(next_right).copied();
            let is_before = other.is_some_and(|other| if self.strict { other < time } else { other <= time });
            let takes_right = is_before | (next_left == matches.len());
            let key = |side: &SideBatch, row: usize| side.keys.get(row).map_or(spare, |key| spare.min(*key as usize));
            let written = select_unpredictable(takes_right, key(&right, next_right), spare);
            self.latest[written] = right.first + next_right as u64;
            until[written] = expiry(other.unwrap_or(0));
            if let Some(found) = matches.get_mut(next_left) {
                let key = key(&left, next_left);
                *found = select_unpredictable((key < spare) & (until[key] >= time), self.latest[key], NOWHERE);
                // A match keeps its right row alive.
                if self.ttl.is_some() && !takes_right && *found != NOWHERE {
                    until[key] = expiry(time);
                }
            }
            next_right += usize::from(takes_right);
            next_left += usize::from(!takes_right);
        }
        until.pop();
        self.latest.pop();
        Pairs {
            rows: [Vec::from_iter(left.first..left.first + matches.len() as u64), matches],
            times: left.times.to_vec(),
        }
    }

    /// Looking forward, returns a pair for every left row whose match is now known, or is known to be `NOWHERE`.
    fn match_forward(&mut self, mut batch: [SideBatch; 2]) -> Pairs {
        self.kept.resize_with(self.sides.keys.until.len(), Vec::new);
        let mut pairs = Pairs::default();
        let mut tied = 0..0;
        while let Some(side) = next_side(&batch, usize::from(self.strict)) {
            let arrivals = &mut batch[side];
            let time = arrivals.times[arrivals.done];
            let mut row = arrivals.done;
            arrivals.done += 1;
            if side == 1 {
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
                kept.drain(..).for_each(|left| pairs.push(0, left, NOWHERE, time));
            }
            if side == 0 {
                kept.push(pointer);
                *until = self.ttl.map_or(i64::MAX, |ttl| time.saturating_add(ttl));
            } else {
                kept.drain(..).for_each(|left| pairs.push(0, left, pointer, time));
            }
        }
        pairs
    }

    /// Applies the rest of the condition. A pair that fails it is dropped or, in a left join, loses its right row.
    fn filter_pairs(&self, pairs: &mut Pairs, stage_context: &mut StageContext) -> Result<()> {
        if self.sides.context.rest.is_none() && (self.keeps_unmatched || !pairs.rows[1].contains(&NOWHERE)) {
            return Ok(());
        }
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
        self.sides.size()
            + Size::pinned(
                vector_bytes(&self.latest)
                    + vector_bytes(&self.kept)
                    + self.kept.iter().map(vector_bytes).sum::<usize>(),
            )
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
                pairs = if self.forward { self.match_forward(batch) } else { self.match_back(batch) };
                (last, false)
            }
            None if progress.watermark == FINAL_WATERMARK && !self.kept.is_empty() => (i64::MAX, true),
            None => return Ok(None),
        };
        let staying = if is_end { Some(vec![]) } else { self.sides.keys.sweep(now)? };
        if let Some(ids) = staying {
            let mut leaving = std::mem::take(&mut self.kept);
            self.kept = ids.iter().filter_map(|id| leaving.get_mut(*id as usize).map(std::mem::take)).collect();
            self.latest = ids.iter().filter_map(|id| self.latest.get(*id as usize).copied()).collect();
            leaving.into_iter().flatten().for_each(|left| pairs.push(0, left, NOWHERE, now));
        }
        self.filter_pairs(&mut pairs, stage_context)?;
        let results = self.sides.results(pairs)?;
        let keys = self.sides.keys.until.len();
        let kept_side = usize::from(!self.forward);
        self.sides.stores[1 - kept_side].free_before(NOWHERE);
        if self.sides.stores[kept_side].is_due() {
            self.sides.stores[kept_side]
                .compact(self.kept.iter_mut().flatten().chain(&mut self.latest).collect(), keys)?;
        }
        Ok(Some(results))
    }

    /// Exports the kept rows as input to be replayed, since they have produced no result yet.
    fn export(&mut self) -> Result<Vec<StatePart>> {
        let kept_side = usize::from(!self.forward);
        let pointers = self.kept.iter().flatten().chain(&self.latest).copied().filter(|pointer| *pointer != NOWHERE);
        let kept = Run::InMemory(self.sides.stores[kept_side].rows(&Vec::from_iter(pointers))?);
        Ok(self.sides.export().chain([StatePart::waiting(kept_side, kept)]).collect())
    }
}
