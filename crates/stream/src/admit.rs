//! Which windows a row counts in: those that hold its time and end after its watermark. For an
//! operator that takes rows in order of time, whether it counts at all: if it is not behind that.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Int64Array};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::DataType;
use tailrace_common::{Error, Result, types};
use tailrace_plan::job::{Slot, WatermarkSource, WindowAssigner};
use tailrace_plan::window::{NO_WATERMARK, Pane, START, TIME, Windows};

use crate::clock::{Times, chunks, watermark};
use crate::frame::Frame;
use crate::report::Reason;
use crate::stage::Pass;

/// Finds the panes of a frame's rows.
pub struct Placer {
    timing: WindowAssigner,
    pub times: Arc<Times>,
    /// The pane last found, and the times in it.
    recent: (Pane, Range<i64>),
}

impl Placer {
    pub fn new(timing: WindowAssigner, frame: &Frame, pass: &mut Pass) -> Result<Placer> {
        let times = pass.times(frame.column(timing.time)?);
        Ok(Placer { timing, times, recent: (Pane::default(), 0..0) })
    }

    /// The pane of a time, whatever the watermark, and the times in that pane.
    #[inline]
    pub fn pane(&mut self, time: i64) -> &(Pane, Range<i64>) {
        if !self.recent.1.contains(&time) {
            let (windows, pane) = (&self.timing.windows, self.timing.windows.pane(time));
            self.recent = match self.timing.assigned {
                true => (Pane { first: pane.first, last: pane.first }, time..time + 1),
                false => (pane, windows.span(pane)),
            };
        }
        &self.recent
    }

    fn can_be_late(&self) -> bool {
        self.timing.progress == WatermarkSource::Clock && !self.timing.assigned
    }

    /// Whether no row of a chunk can have missed a window.
    pub fn is_in_time(&mut self, chunk: usize, rows: &Range<usize>, frame: &Frame, pass: &Pass) -> bool {
        let Some(watermarks) = pass.watermarks.as_ref().filter(|_| self.can_be_late()) else { return true };
        let (first, last) = (frame.origin(rows.start), frame.origin(rows.end - 1));
        let earliest = self.pane(self.times.bounds[chunk].0).0.first;
        self.timing.windows.end(earliest) > watermarks.at_most(last) || watermarks.none_behind(first, last)
    }

    /// The windows that a row with a time counts in.
    #[inline]
    pub fn row_pane(&mut self, row: usize, frame: &Frame, pass: &mut Pass) -> Pane {
        let time = self.times.values.value(row);
        let mut pane = self.pane(time).0;
        if let Some(watermarks) = pass.watermarks.as_mut().filter(|_| self.can_be_late()) {
            let watermark = watermark(watermarks.greatest_before(frame.origin(row)), watermarks.delay);
            if time < watermark {
                pane.first = pane.first.max(self.timing.windows.first_open(watermark));
            }
        }
        pane
    }
}

fn too_far() -> Reason {
    Reason::Failed(Error::data("overflow: a time is too far off to have a window"))
}

/// Takes out the rows that are late or have no time, and notes them. `members` share the panes.
pub fn admit(timing: WindowAssigner, members: &[Windows], frame: Frame, pass: &mut Pass) -> Result<Frame> {
    let mut placer = Placer::new(timing, &frame, pass)?;
    let (times, allowed) = (placer.times.clone(), timing.windows.times());
    let mut dropped = vec![];
    for (chunk, rows) in chunks(frame.rows).enumerate() {
        let (least, greatest) = times.bounds[chunk];
        let usual = times.values.nulls().is_none() && allowed.contains(&least) && allowed.contains(&greatest);
        if usual && placer.is_in_time(chunk, &rows, &frame, pass) {
            continue;
        }
        for row in rows {
            let Some(time) = times.get(row).filter(|time| allowed.contains(time)) else {
                dropped.push(row);
                pass.rejected.push((frame.origin(row), times.get(row).map_or(Reason::NoTime, |_| too_far())));
                continue;
            };
            let (whole, left) = (placer.pane(time).0, placer.row_pane(row, &frame, pass));
            if whole == left || whole.is_void() {
                continue;
            }
            dropped.extend(left.is_void().then_some(row));
            let greatest = pass.watermarks.as_mut().map_or(NO_WATERMARK, |w| w.greatest_before(frame.origin(row)));
            for windows in members {
                let (whole, left) = (windows.pane(time), windows.pane_from(&timing.windows, left));
                if whole != left && !whole.is_void() {
                    pass.rejected.push((frame.origin(row), Reason::Late { time, greatest, wholly: left.is_void() }));
                }
            }
        }
    }
    frame.without(dropped)
}

/// Takes out the rows that are behind their watermark or have no time, and notes them. With a slot
/// for `raised` times it keeps them all, and gives those rows their watermark there.
pub fn judge(time: Slot, can_be_late: bool, raised: Option<Slot>, mut frame: Frame, pass: &mut Pass) -> Result<Frame> {
    // Room is left for any gap or interval.
    const ALLOWED: Range<i64> = i64::MIN / 4 * 3..i64::MAX / 4 * 3;
    let column = frame.column(time)?.clone();
    let (times, mut dropped, mut later) = (pass.times(&column), vec![], None::<Vec<i64>>);
    let mut watermarks = pass.watermarks.as_mut().filter(|_| can_be_late);
    for (rows, (least, greatest)) in chunks(frame.rows).zip(&times.bounds) {
        let (first, last) = (frame.origin(rows.start), frame.origin(rows.end - 1));
        let usual = times.values.nulls().is_none() && ALLOWED.contains(least) && ALLOWED.contains(greatest);
        if usual && watermarks.as_ref().is_none_or(|all| *least >= all.at_most(last) || all.none_behind(first, last)) {
            continue;
        }
        for row in rows {
            let (greatest, delay) = watermarks
                .as_mut()
                .map_or((NO_WATERMARK, 0), |all| (all.greatest_before(frame.origin(row)), all.delay));
            let reason = match times.get(row) {
                None => Reason::NoTime,
                Some(time) if time < watermark(greatest, delay) => Reason::Late { time, greatest, wholly: true },
                Some(time) if !ALLOWED.contains(&time) && raised.is_none() => too_far(),
                Some(_) => continue,
            };
            if raised.is_some() {
                later.get_or_insert_with(|| times.values.values().to_vec())[row] =
                    watermark(greatest, delay).max(ALLOWED.start);
            } else {
                dropped.push(row);
                pass.rejected.push((frame.origin(row), reason));
            }
        }
    }
    if let Some(slot) = raised {
        let later =
            later.map(|later| types::recast(&(Arc::new(Int64Array::from(later)) as ArrayRef), column.data_type()));
        frame.columns.insert(slot, later.transpose()?.unwrap_or(column));
    }
    frame.without(dropped)
}

/// Repeats each admitted row for each of its windows, with the window's bounds.
pub fn expand(
    timing: WindowAssigner,
    bounds: [Slot; 3],
    mut frame: Frame,
    live: &[Slot],
    pass: &mut Pass,
) -> Result<Frame> {
    let mut placer = Placer::new(timing, &frame, pass)?;
    let ty = frame.column(timing.time)?.data_type().clone();
    // Runs of results that have one window, and the row of each result once that is not just its own.
    let (mut runs, mut sources) = (Vec::<(i64, usize)>::new(), None::<Vec<u32>>);
    let mut add = |window: i64, count: usize| match runs.last_mut() {
        Some((last, rows)) if *last == window => *rows += count,
        _ => runs.push((window, count)),
    };
    for (chunk, rows) in chunks(frame.rows).enumerate() {
        let (least, greatest) = placer.times.bounds[chunk];
        let (pane, times) = placer.pane(least).clone();
        if pane.first == pane.last && times.contains(&greatest) && placer.is_in_time(chunk, &rows, &frame, pass) {
            add(pane.first, rows.len());
            sources.iter_mut().for_each(|sources| sources.extend(rows.start as u32..rows.end as u32));
            continue;
        }
        for row in rows {
            let pane = placer.row_pane(row, &frame, pass);
            (pane.first..=pane.last).for_each(|window| add(window, 1));
            if pane.first != pane.last || sources.is_some() {
                sources
                    .get_or_insert_with(|| (0..row as u32).collect())
                    .extend((pane.first..=pane.last).map(|_| row as u32));
            }
        }
    }
    frame.keep(live);
    if let Some(sources) = sources {
        frame = frame.take(sources.into())?;
    }
    frame.columns.extend(bound_columns(&timing.windows, &runs, &ty, bounds, live)?);
    Ok(frame)
}

/// Those of the `bounds` that are `live`, for runs of rows that each have one window.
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

/// One value so many times. A large window's frames all share the thread's one copy of each bound.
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
