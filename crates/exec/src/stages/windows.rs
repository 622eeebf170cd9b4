//! Assigns rows to windows, and rejects late rows.
//!
//! A row counts in the windows that contain its time and end after its watermark. For an operator that takes rows in
//! order of time, a row counts unless it is behind its watermark.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Int64Array};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::DataType;
use tailrace_common::{Error, Result, types};
use tailrace_plan::job::{Slot, WatermarkSource, WindowAssigner};
use tailrace_plan::window::{NO_WATERMARK, Pane, START, TIME, Windows};

use crate::batch::{Batch, chunks};
use crate::event_time::{Times, watermark};
use crate::stages::{Rejection, StageContext};

/// Finds the panes of a batch's rows.
pub struct PaneFinder {
    assigner: WindowAssigner,
    /// The rows' event times.
    pub times: Arc<Times>,
    /// The pane that was last found, and the range of times in it.
    recent: (Pane, Range<i64>),
}

impl PaneFinder {
    /// Prepares to find the panes of a batch, by the time column that `assigner` names.
    pub fn new(assigner: WindowAssigner, batch: &Batch, context: &mut StageContext) -> Result<PaneFinder> {
        let times = context.times(batch.column(assigner.time)?);
        Ok(PaneFinder { assigner, times, recent: (Pane::default(), 0..0) })
    }

    /// Returns the pane of a time, ignoring the watermark, and the range of times in that pane.
    #[inline]
    pub fn pane(&mut self, time: i64) -> &(Pane, Range<i64>) {
        if !self.recent.1.contains(&time) {
            let windows = &self.assigner.windows;
            let pane = self.assigner.windows.pane(time);
            self.recent = match self.assigner.assigned {
                true => (Pane { first: pane.first, last: pane.first }, time..time + 1),
                false => (pane, windows.span(pane)),
            };
        }
        &self.recent
    }

    #[inline]
    fn can_be_late(&self) -> bool {
        self.assigner.watermark_source == WatermarkSource::Clock && !self.assigner.assigned
    }

    /// Returns true if no row of a chunk can have missed a window.
    pub fn is_in_time(&mut self, chunk: usize, rows: &Range<usize>, batch: &Batch, context: &StageContext) -> bool {
        let Some(watermarks) = context.watermarks.as_ref().filter(|_| self.can_be_late()) else { return true };
        let (first, last) = (batch.origin(rows.start), batch.origin(rows.end - 1));
        let earliest = self.pane(self.times.bounds[chunk].0).0.first;
        self.assigner.windows.end(earliest) > watermarks.at_most(last) || watermarks.none_behind(first, last)
    }

    /// Returns the windows that a row counts in. The row's time must not be NULL.
    #[inline]
    pub fn row_pane(&mut self, row: usize, batch: &Batch, context: &mut StageContext) -> Pane {
        let time = self.times.values.value(row);
        let mut pane = self.pane(time).0;
        if let Some(watermarks) = context.watermarks.as_mut().filter(|_| self.can_be_late()) {
            let watermark = watermark(watermarks.greatest_before(batch.origin(row)), watermarks.delay);
            if time < watermark {
                pane.first = pane.first.max(self.assigner.windows.first_open(watermark));
            }
        }
        pane
    }
}

fn too_far() -> Rejection {
    Rejection::Failed(Error::data("overflow: a time is too far off to have a window"))
}

/// Drops the rows that have no time or have missed all their windows, and records those and the partly late ones.
/// `members` are the windows that share these panes.
pub fn reject_unwindowed(
    assigner: WindowAssigner,
    members: &[Windows],
    batch: Batch,
    context: &mut StageContext,
) -> Result<Batch> {
    let mut pane_finder = PaneFinder::new(assigner, &batch, context)?;
    let times = pane_finder.times.clone();
    let allowed = assigner.windows.times();
    let mut dropped = vec![];
    for (chunk, rows) in chunks(batch.rows).enumerate() {
        let (least, greatest) = times.bounds[chunk];
        let usual = times.values.nulls().is_none() && allowed.contains(&least) && allowed.contains(&greatest);
        if usual && pane_finder.is_in_time(chunk, &rows, &batch, context) {
            continue;
        }
        for row in rows {
            let Some(time) = times.get(row).filter(|time| allowed.contains(time)) else {
                dropped.push(row);
                context.rejected.push((batch.origin(row), times.get(row).map_or(Rejection::NoTime, |_| too_far())));
                continue;
            };
            let whole = pane_finder.pane(time).0;
            let left = pane_finder.row_pane(row, &batch, context);
            if whole == left || whole.is_void() {
                continue;
            }
            dropped.extend(left.is_void().then_some(row));
            let greatest = context.watermarks.as_mut().map_or(NO_WATERMARK, |w| w.greatest_before(batch.origin(row)));
            for windows in members {
                let whole = windows.pane(time);
                let left = windows.pane_from(&assigner.windows, left);
                if whole != left && !whole.is_void() {
                    context
                        .rejected
                        .push((batch.origin(row), Rejection::Late { time, greatest, wholly: left.is_void() }));
                }
            }
        }
    }
    batch.without(dropped)
}

/// Drops and records the rows that have no time or are behind their watermark. If `raised` is a slot, every row is kept
/// instead, and the slot gets each row's time, raised to its watermark.
pub fn reject_late(
    time: Slot,
    can_be_late: bool,
    raised: Option<Slot>,
    mut batch: Batch,
    context: &mut StageContext,
) -> Result<Batch> {
    // These limits leave room to add any gap or interval.
    const ALLOWED: Range<i64> = i64::MIN / 4 * 3..i64::MAX / 4 * 3;
    let column = batch.column(time)?.clone();
    let times = context.times(&column);
    let mut dropped = vec![];
    let mut later = None::<Vec<i64>>;
    let mut watermarks = context.watermarks.as_mut().filter(|_| can_be_late);
    for (rows, (least, greatest)) in chunks(batch.rows).zip(&times.bounds) {
        let (first, last) = (batch.origin(rows.start), batch.origin(rows.end - 1));
        let usual = times.values.nulls().is_none() && ALLOWED.contains(least) && ALLOWED.contains(greatest);
        if usual && watermarks.as_ref().is_none_or(|all| *least >= all.at_most(last) || all.none_behind(first, last)) {
            continue;
        }
        for row in rows {
            let (greatest, delay) = watermarks
                .as_mut()
                .map_or((NO_WATERMARK, 0), |all| (all.greatest_before(batch.origin(row)), all.delay));
            let reason = match times.get(row) {
                None => Rejection::NoTime,
                Some(time) if time < watermark(greatest, delay) => Rejection::Late { time, greatest, wholly: true },
                Some(time) if !ALLOWED.contains(&time) && raised.is_none() => too_far(),
                Some(_) => continue,
            };
            if raised.is_some() {
                later.get_or_insert_with(|| times.values.values().to_vec())[row] =
                    watermark(greatest, delay).max(ALLOWED.start);
            } else {
                dropped.push(row);
                context.rejected.push((batch.origin(row), reason));
            }
        }
    }
    if let Some(slot) = raised {
        let later =
            later.map(|later| types::recast(&(Arc::new(Int64Array::from(later)) as ArrayRef), column.data_type()));
        batch.columns.insert(slot, later.transpose()?.unwrap_or(column));
    }
    batch.without(dropped)
}

/// Repeats each admitted row for each of its windows, with the window's bounds.
pub fn expand(
    assigner: WindowAssigner,
    bounds: [Slot; 3],
    mut batch: Batch,
    live: &[Slot],
    context: &mut StageContext,
) -> Result<Batch> {
    let mut pane_finder = PaneFinder::new(assigner, &batch, context)?;
    let ty = batch.column(assigner.time)?.data_type().clone();
    // `runs` counts consecutive results that have the same window. `sources` has the input row of each result, and is
    // built only once some row has other than one window.
    let mut runs = Vec::<(i64, usize)>::new();
    let mut sources = None::<Vec<u32>>;
    let mut add = |window: i64, count: usize| match runs.last_mut() {
        Some((last, rows)) if *last == window => *rows += count,
        _ => runs.push((window, count)),
    };
    for (chunk, rows) in chunks(batch.rows).enumerate() {
        let (least, greatest) = pane_finder.times.bounds[chunk];
        let (pane, times) = pane_finder.pane(least).clone();
        if pane.first == pane.last && times.contains(&greatest) && pane_finder.is_in_time(chunk, &rows, &batch, context)
        {
            add(pane.first, rows.len());
            if let Some(sources) = &mut sources {
                sources.extend(rows.start as u32..rows.end as u32);
            }
            continue;
        }
        for row in rows {
            let pane = pane_finder.row_pane(row, &batch, context);
            (pane.first..=pane.last).for_each(|window| add(window, 1));
            if pane.first != pane.last || sources.is_some() {
                sources
                    .get_or_insert_with(|| (0..row as u32).collect())
                    .extend((pane.first..=pane.last).map(|_| row as u32));
            }
        }
    }
    batch.keep(live);
    if let Some(sources) = sources {
        batch = batch.take(sources.into())?;
    }
    batch.columns.extend(bound_columns(&assigner.windows, &runs, &ty, bounds, live)?);
    Ok(batch)
}

/// Builds those of the three window `bounds` that are `live`, for runs of rows that each have one window.
pub fn bound_columns(
    windows: &Windows,
    runs: &[(i64, usize)],
    ty: &DataType,
    bounds: [Slot; 3],
    live: &[Slot],
) -> Result<Vec<(Slot, ArrayRef)>> {
    let rows = runs.iter().map(|(_, rows)| rows).sum();
    let column = |(which, slot): (usize, Slot)| {
        let bound = |window| {
            if which == START { windows.start(window) } else { windows.end(window) - i64::from(which == TIME) }
        };
        let times = match runs {
            [(window, rows)] => repeated(bound(*window), *rows),
            _ => {
                let mut times = Vec::with_capacity(rows);
                runs.iter().for_each(|(window, rows)| times.resize(times.len() + rows, bound(*window)));
                times.into()
            }
        };
        Ok((slot, types::recast(&(Arc::new(Int64Array::new(times, None)) as ArrayRef), ty)?))
    };
    bounds.into_iter().enumerate().filter(|(_, slot)| live.contains(slot)).map(column).collect()
}

/// Returns a buffer that repeats one value. Recent buffers are cached, so the batches of a large window share them.
pub fn repeated(value: i64, rows: usize) -> ScalarBuffer<i64> {
    thread_local!(static RECENT: RefCell<[ScalarBuffer<i64>; 4]> = RefCell::default());
    RECENT.with_borrow_mut(|recent| {
        let found = recent.iter().position(|known| known.len() >= rows && known.first() == Some(&value));
        let found = found.unwrap_or_else(|| {
            recent.rotate_right(1);
            recent[0] = vec![value; rows].into();
            0
        });
        recent[found].slice(0, rows)
    })
}
