//! Restores a step from its segments. Each worker reads them all, and keeps the keys that it now owns.

use std::sync::Arc;

use tailrace_common::{Result, types};
use tailrace_exec::batch::Batch;
use tailrace_exec::memory::Meter;
use tailrace_exec::stages::StageContext;
use tailrace_kernels::Sorter;
use tailrace_plan::job::{EmitMode, OperatorKind};
use tailrace_plan::window::{FINAL_WATERMARK, MAX_WINDOWS_PER_ROW, NO_WATERMARK, Pane};
use tailrace_storage::Segments;

use super::manifest::StepState;
use super::segment;
use crate::exchange::rows::{route, to_partials};
use crate::operators::context::OperatorContext;
use crate::operators::sort::order::{by, sorted};
use crate::operators::{Operator, create_operator};
use crate::progress::Progress;
use crate::sink::finisher::OutputFinisher;
use crate::state::portable::{Partials, StateRole};

/// Returns one worker's operator as it is before the first epoch, and the greatest time that it has seen.
pub fn restore(
    context: &Arc<OperatorContext>,
    step: &StepState,
    segments: Option<&Segments>,
    worker: usize,
    meter: &mut Meter,
    stage_context: &mut StageContext,
) -> Result<(Box<dyn Operator>, i64)> {
    let has_ended = step.progress.is_some_and(|progress| progress.watermark == FINAL_WATERMARK);
    let mut operator = create_operator(context, worker, has_ended)?;
    let (Some(segments), Some(progress)) = (segments, step.progress) else {
        return Ok((operator, NO_WATERMARK));
    };
    step.record_segments(&context.journals);
    let open = context.open_panes(progress.watermark);
    // Windows in a time zone are numbered with gaps, so a pane may span more numbers than windows.
    let is_too_long = |(pane, _): &(Pane, usize)| {
        open.is_some_and(|(first, _)| pane.last.saturating_sub(pane.first.max(first)) > 2 * MAX_WINDOWS_PER_ROW)
    };
    let mut restorer = Restorer { context, worker, operator: &mut *operator, meter, stage_context };
    let mut passed = None;
    for segment in &step.segments {
        let mut files = vec![];
        let mut kept = [vec![], vec![]];
        for number in segment.numbers() {
            let mut file = segments.read(number)?;
            let mut next = segment::read(&mut file, &context.sides)?;
            while let Some((StateRole::Kept(side), rows)) = next.take_if(|(role, _)| matches!(role, StateRole::Kept(_)))
            {
                kept[side].extend(route(context, side, rows)?.into_iter().nth(worker));
                next = segment::read(&mut file, &context.sides)?;
            }
            files.push((file, next));
        }
        restorer.keep(kept)?;
        for (mut file, mut next) in files {
            while let Some((role, rows)) = next {
                match role {
                    StateRole::Kept(_) => return Err(file.corrupt("its parts are out of order")),
                    StateRole::Waiting(side) => restorer.wait(side, rows)?,
                    StateRole::Groups(panes) if panes.iter().any(is_too_long) => {
                        return Err(file.corrupt("a pane counts in too many windows"));
                    }
                    StateRole::Groups(panes) => {
                        restorer.groups(Partials { columns: rows.columns.into_values().collect(), panes }, open)?
                    }
                }
                next = segment::read(&mut file, &context.sides)?;
            }
        }
        // Replayed input gives its results again. A full snapshot gives none, unless its groups update: those come
        // out as if they were new.
        if open.is_none() && (!segment.is_full || matches!(context.emit_mode(), Some(EmitMode::Updates(_)))) {
            restorer.discard_results(segment.progress)?;
        }
        passed = Some(segment.progress);
    }
    if open.is_none() && passed != Some(progress) {
        restorer.discard_results(progress)?;
    }
    Ok((operator, progress.latest))
}

/// Feeds one worker's share of stored state to its operator.
struct Restorer<'a, 'b> {
    context: &'a OperatorContext,
    worker: usize,
    operator: &'a mut dyn Operator,
    meter: &'a mut Meter,
    stage_context: &'a mut StageContext<'b>,
}

impl Restorer<'_, '_> {
    fn accept(&mut self, side: usize, input: Partials) -> Result<()> {
        self.meter.note_input(input.size_bytes());
        self.operator.accept(side, input)?;
        self.meter.enforce(self.operator, true)
    }

    fn keep(&mut self, kept: [Vec<Batch>; 2]) -> Result<()> {
        for (side, kept) in kept.into_iter().enumerate().filter(|(_, kept)| kept.iter().any(|rows| rows.rows > 0)) {
            self.operator.restore(side, Batch::concat(kept)?)?;
        }
        Ok(())
    }

    fn wait(&mut self, side: usize, rows: Batch) -> Result<()> {
        let layout = &self.context.sides[side];
        let rows = sorted(rows, &Vec::from_iter(layout.time.map(by)), None, &mut Sorter::new(self.stage_context.simd))?;
        let rows = route(self.context, side, rows)?.into_iter().nth(self.worker).filter(|rows| rows.rows > 0);
        rows.map_or(Ok(()), |rows| self.accept(side, to_partials(layout, &rows)?))
    }

    /// Restores groups. If they are by window, they count only in the windows that are still open.
    fn groups(&mut self, mut groups: Partials, open: Option<(i64, i64)>) -> Result<()> {
        if let Some((first, least)) = open {
            for (pane, _) in &mut groups.panes {
                *pane = if pane.last < least { Pane::NONE } else { Pane { first: pane.first.max(first), ..*pane } };
            }
        }
        let OperatorKind::Groups(aggregation) = &self.context.kind else { return Ok(()) };
        if groups.panes.iter().all(|(pane, _)| *pane == Pane::NONE) {
            return Ok(());
        }
        let share = groups
            .split_by_owner(aggregation.keys, self.context.workers)?
            .into_iter()
            .find(|(to, _)| *to == self.worker);
        // Without the copy, the other workers' groups would stay in memory with these.
        share.map_or(Ok(()), |(_, share)| self.accept(0, share.compacted()))
    }

    /// Drops the results that an earlier run has already emitted.
    fn discard_results(&mut self, progress: Progress) -> Result<()> {
        while self.operator.next(progress, self.stage_context)?.is_some() {
            self.stage_context.rejected.clear();
        }
        self.meter.enforce(self.operator, true)
    }
}

/// Restores the rows that an output held for sorting, and its count for `OFFSET` and `LIMIT`.
pub fn restore_output(step: &StepState, segments: &Segments, finisher: &mut OutputFinisher) -> Result<()> {
    finisher.count_rows(step.passed);
    step.record_segments(&finisher.journals);
    for segment in &step.segments {
        let mut file = segments.read(segment.number)?;
        while let Some((_, rows)) = segment::read(&mut file, &[])? {
            finisher.take(vec![types::batch(rows.columns.into_values().collect(), rows.rows)?], false)?;
        }
    }
    Ok(())
}
