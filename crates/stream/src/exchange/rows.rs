//! Sends rows to the workers that own their keys.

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

use crate::exchange::hash::{hashes, part_of, split};
use crate::operators::Station;
use crate::operators::sort::order::{by, sorted};
use crate::operators::sort::time_buffer::BATCH_ROWS;
use crate::operators::top_n::prefilter::Sieve;
use crate::state::partitions::MOST_BUCKETS;
use crate::state::portable::Partials;

/// Splits a side's rows among the workers, from the first; those at the end may have no part.
pub fn deal(station: &Station, side: usize, rows: Batch) -> Result<Vec<Batch>> {
    let workers = station.workers;
    let (side, (by_window, waits)) = (
        &station.sides[side],
        match &station.task {
            OperatorKind::Over(over) => (over.trigger == Trigger::Window, over.trigger == Trigger::End),
            OperatorKind::Join(join, _) => {
                (join.time_bound == TimeBound::Window, join.time_bound == TimeBound::Unbounded(None))
            }
            _ => (false, false),
        },
    );
    // Many rows of one window are put in the order of their buckets now, while they are in the cache.
    let times = side.time.and_then(|time| rows.columns.get(&time)).map(|times| values::<i64>(times));
    let is_one_window = by_window && times.is_some_and(|times| times.first() == times.last());
    let is_large = rows.rows >= BATCH_ROWS && (waits || is_one_window);
    match side {
        Side { broadcast: true, .. } => Ok(vec![rows; workers]),
        Side { keys, .. } if !keys.is_empty() && (workers > 1 || is_large) => {
            split(&rows, hashes(&rows, keys)?, workers, if is_large { MOST_BUCKETS } else { 1 })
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

/// A side's rows as they cross between workers.
pub fn parcel(side: &Side, rows: &Batch) -> Result<Partials> {
    let columns = side.slots.iter().map(|slot| rows.column(*slot).cloned()).collect::<Result<_>>()?;
    Ok(Partials { columns, panes: vec![(Pane::default(), rows.rows)] })
}

pub struct Shipper {
    station: Arc<Station>,
    side: usize,
    sorter: Sorter,
    sieve: Option<Sieve>,
    /// What is to be sent, and to whom.
    pub parcels: Vec<(usize, Partials)>,
    /// The watermark, and how far it last moved.
    watermark: (i64, i64),
}

impl Shipper {
    pub fn new(station: &Arc<Station>, side: usize, simd: Simd) -> Shipper {
        let sieve = match &station.task {
            OperatorKind::Over(over)
                if matches!(over.trigger, Trigger::Window | Trigger::End)
                    && over.ranks.first() != Some(&Rank::Dense) =>
            {
                over.limit.map(|limit| Sieve::new(&station.code, &over.order, limit as usize))
            }
            _ => None,
        };
        Shipper {
            station: station.clone(),
            side,
            sorter: Sorter::new(simd),
            sieve,
            parcels: vec![],
            watermark: (NO_WATERMARK, 1),
        }
    }

    /// Notes the watermark, whose distance says how urgent a sort is.
    pub fn advance(&mut self, watermark: i64) {
        if watermark > self.watermark.0 {
            self.watermark = (
                watermark,
                if self.watermark.0 == NO_WATERMARK { 1 } else { watermark.saturating_sub(self.watermark.0) },
            );
        }
    }

    /// Takes the first `rows` rows of a frame, in which `columns` are the side's slots.
    pub fn push(&mut self, frame: &Batch, rows: usize, columns: &[Slot]) -> Result<()> {
        let column = |slot: &Slot| types::decoded(&frame.column(*slot)?.slice(0, rows));
        let columns = columns.iter().map(column).collect::<Result<Vec<ArrayRef>>>()?;
        let side = &self.station.sides[self.side];
        let mut run = Batch::new(side.slots.iter().copied().zip(columns), rows);
        if let Some(time) = side.time {
            let (watermark, step) = self.watermark;
            self.sorter.urgency =
                Urgency::of(values::<i64>(run.column(time)?)[0].saturating_sub(watermark).saturating_add(step) / step);
            run = sorted(run, &[by(time)], None, &mut self.sorter)?;
        }
        if let Some(sieve) = &mut self.sieve {
            run = sieve.sift(run, side)?;
        }
        for (worker, part) in deal(&self.station, self.side, run)?.iter().enumerate().filter(|(_, part)| part.rows > 0)
        {
            self.parcels.push((worker, parcel(side, part)?));
        }
        Ok(())
    }
}

impl Spillable for Shipper {
    fn size(&self) -> Size {
        let parcels: usize = self.parcels.iter().map(|(_, rows)| rows.size_bytes()).sum();
        Size::movable(parcels + self.sieve.as_ref().map_or(0, Sieve::size_bytes))
    }

    /// Its parcels leave soon in any case.
    fn spill(&mut self) -> Result<()> {
        let most_bytes = 4 * self.station.consumer.budget.unit_bytes;
        self.sieve.iter_mut().filter(|sieve| sieve.size_bytes() > most_bytes).for_each(Sieve::forget);
        Ok(())
    }
}
