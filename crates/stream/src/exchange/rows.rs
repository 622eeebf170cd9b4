//! Routes the rows of an operator's input to the workers that own their keys, in runs that are sorted by time.

use std::sync::Arc;

use arrow::array::ArrayRef;
use tailrace_common::{Result, types};
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::values;
use tailrace_exec::memory::{Size, Spillable};
use tailrace_kernels::{Simd, Sorter, Urgency};
use tailrace_plan::job::{OperatorKind, Side, Slot};
use tailrace_plan::join::TimeBound;
use tailrace_plan::over::{Rank, Trigger};
use tailrace_plan::window::{NO_WATERMARK, Pane};

use crate::operators::context::OperatorContext;
use crate::operators::sort::order::{by, sorted};
use crate::operators::sort::time_buffer::BATCH_ROWS;
use crate::operators::top_n::prefilter::TopNPrefilter;
use crate::state::hash::{hashes, part_of, split};
use crate::state::partitions::MAX_BUCKETS;
use crate::state::portable::Partials;

/// Splits a side's rows among the workers, in order from worker 0. The list may end early if later workers get none.
pub fn route(context: &OperatorContext, side: usize, rows: Batch) -> Result<Vec<Batch>> {
    let workers = context.workers;
    let side = &context.sides[side];
    let (by_window, waits) = match &context.kind {
        OperatorKind::Over(over) => (over.trigger == Trigger::Window, over.trigger == Trigger::End),
        OperatorKind::Join(join, _) => {
            (join.time_bound == TimeBound::Window, join.time_bound == TimeBound::Unbounded(None))
        }
        _ => (false, false),
    };
    // Many rows of one window are put in the order of their buckets now, while they are still in the cache.
    let times = side.time.and_then(|time| rows.columns.get(&time)).map(|times| values::<i64>(times));
    let is_one_window = by_window && times.is_some_and(|times| times.first() == times.last());
    let is_large = rows.rows >= BATCH_ROWS && (waits || is_one_window);
    match side {
        Side { broadcast: true, .. } => Ok(vec![rows; workers]),
        Side { keys, .. } if !keys.is_empty() && (workers > 1 || is_large) => {
            split(&rows, hashes(&rows, keys)?, workers, if is_large { MAX_BUCKETS } else { 1 })
        }
        // With no key, whole windows are spread over the workers.
        Side { time: Some(time), .. } if is_large && is_one_window => {
            let owner = part_of(hashes(&rows.slice(0..1), &[*time])?[0], workers);
            Ok((0..owner).map(|_| rows.slice(0..0)).chain([rows.clone()]).collect())
        }
        Side { time: Some(time), .. } if workers > 1 && by_window => split(&rows, hashes(&rows, &[*time])?, workers, 1),
        _ => Ok(vec![rows]),
    }
}

/// Returns a side's rows in the form that crosses between workers.
pub fn to_partials(side: &Side, rows: &Batch) -> Result<Partials> {
    let columns = side.slots.iter().map(|slot| types::decoded(rows.column(*slot)?)).collect::<Result<_>>()?;
    Ok(Partials { columns, panes: vec![(Pane::default(), rows.rows)] })
}

/// One worker's routing of one pipeline's rows.
pub struct RowRouter {
    context: Arc<OperatorContext>,
    side: usize,
    sorter: Sorter,
    prefilter: Option<TopNPrefilter>,
    /// The rows to send, each with the worker that they are for.
    pub outgoing: Vec<(usize, Partials)>,
    /// The latest watermark, and how far it last moved.
    watermark: (i64, i64),
}

impl RowRouter {
    pub fn new(context: &Arc<OperatorContext>, side: usize, simd: Simd) -> RowRouter {
        let prefilter = match &context.kind {
            OperatorKind::Over(over)
                if matches!(over.trigger, Trigger::Window | Trigger::End)
                    && over.ranks.first() != Some(&Rank::Dense) =>
            {
                over.limit.map(|limit| TopNPrefilter::new(&context.code, &over.order, limit as usize))
            }
            _ => None,
        };
        RowRouter {
            context: context.clone(),
            side,
            sorter: Sorter::new(simd),
            prefilter,
            outgoing: vec![],
            watermark: (NO_WATERMARK, 1),
        }
    }

    /// Records the watermark. How far rows are ahead of it decides which memory tier their sort gets.
    pub fn advance(&mut self, watermark: i64) {
        if watermark > self.watermark.0 {
            self.watermark = (
                watermark,
                if self.watermark.0 == NO_WATERMARK { 1 } else { watermark.saturating_sub(self.watermark.0) },
            );
        }
    }

    /// Sorts, prefilters and routes the first `rows` rows of a batch, in which `columns` are the side's slots.
    pub fn push(&mut self, batch: &Batch, rows: usize, columns: &[Slot]) -> Result<()> {
        // Text stays dictionary-encoded until it has been routed, unless the prefilter has to compare it.
        let column = |slot: &Slot| {
            let column = batch.column(*slot)?.slice(0, rows);
            if self.prefilter.is_some() { types::decoded(&column) } else { Ok(column) }
        };
        let columns = columns.iter().map(column).collect::<Result<Vec<ArrayRef>>>()?;
        let side = &self.context.sides[self.side];
        let mut run = Batch::new(side.slots.iter().copied().zip(columns), rows);
        if let Some(time) = side.time {
            let (watermark, step) = self.watermark;
            self.sorter.urgency =
                Urgency::of(values::<i64>(run.column(time)?)[0].saturating_sub(watermark).saturating_add(step) / step);
            run = sorted(run, &[by(time)], None, &mut self.sorter)?;
        }
        if let Some(prefilter) = &mut self.prefilter {
            run = prefilter.filter(run, side)?;
        }
        for (worker, part) in route(&self.context, self.side, run)?.iter().enumerate().filter(|(_, part)| part.rows > 0)
        {
            self.outgoing.push((worker, to_partials(side, part)?));
        }
        Ok(())
    }
}

impl Spillable for RowRouter {
    fn size(&self) -> Size {
        let outgoing: usize = self.outgoing.iter().map(|(_, rows)| rows.size_bytes()).sum();
        Size::movable(outgoing + self.prefilter.as_ref().map_or(0, TopNPrefilter::size_bytes))
    }

    /// Frees only the prefilter, since the routed rows are sent soon in any case.
    fn spill(&mut self) -> Result<()> {
        let max_bytes = 4 * self.context.consumer.budget.unit_bytes;
        if let Some(prefilter) = self.prefilter.as_mut().filter(|prefilter| prefilter.size_bytes() > max_bytes) {
            prefilter.forget();
        }
        Ok(())
    }
}
