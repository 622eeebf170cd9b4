//! Sends rows to the workers that own their keys.

use arrow::array::ArrayRef;
use tailrace_kernels::{Simd, Sorter};
use tailrace_plan::job::{Side, Slot, Task};
use tailrace_plan::over::Pace;
use tailrace_plan::window::Pane;
use tailrace_plan::{Result, types};

use super::arrange::Ranker;
use super::order::{by, sorted, split};
use crate::frame::Frame;
use crate::operator::Station;
use crate::portable::Partials;

pub struct Shipper {
    side: Side,
    /// The slots that choose a row's worker.
    route: Vec<Slot>,
    sorter: Sorter,
    /// For a Top-N, what drops the rows that others in their frame beat, and the frames for which it rests.
    early: Option<(Ranker, usize)>,
    /// What is to be sent at the end of the epoch, and to whom.
    pub parcels: Vec<(usize, Partials)>,
}

impl Shipper {
    pub fn new(station: &Station, side: usize, simd: Simd) -> Shipper {
        let side = station.sides[side].clone();
        let (by_window, early) = match &station.task {
            Task::Over(over) if matches!(over.pace, Pace::Window | Pace::End) => {
                (true, over.limit.map(|_| (Ranker::new(station, over, simd), 0)))
            }
            Task::Join(join, _) => (join.reach == tailrace_plan::join::Reach::Window, None),
            _ => (false, None),
        };
        // With no key, whole windows are spread over the workers.
        let route = if side.keys.is_empty() {
            side.time.into_iter().filter(|_| by_window).collect()
        } else {
            side.keys.clone()
        };
        Shipper { side, route, sorter: Sorter::new(simd), early, parcels: vec![] }
    }

    /// Takes the first `rows` rows of a frame, in which `columns` are the side's slots.
    pub fn push(&mut self, frame: &Frame, rows: usize, columns: &[Slot], workers: usize) -> Result<()> {
        const RESTING_FRAMES: usize = 32;
        let column = |slot: &Slot| types::decoded(&frame.column(*slot)?.slice(0, rows));
        let columns = columns.iter().map(column).collect::<Result<Vec<ArrayRef>>>()?;
        let mut run = Frame::new(self.side.slots.iter().copied().zip(columns), rows);
        if let Some(time) = self.side.time {
            run = sorted(run, &[by(time)], None, &mut self.sorter)?;
        }
        match &mut self.early {
            Some((ranker, resting @ 0)) => {
                run = ranker.best(run)?;
                *resting = if run.rows > rows / 4 { RESTING_FRAMES } else { 0 };
            }
            Some((_, resting)) => *resting -= 1,
            None => {}
        }
        let parts = match self.side.broadcast {
            true => vec![run; workers],
            false if workers == 1 || self.route.is_empty() => vec![run],
            false => split(&run, &self.route, workers, 0)?,
        };
        for (worker, part) in parts.into_iter().enumerate().filter(|(_, part)| part.rows > 0) {
            let columns = self.side.slots.iter().map(|slot| part.column(*slot).cloned()).collect::<Result<_>>()?;
            self.parcels.push((worker, Partials { columns, panes: vec![(Pane::default(), part.rows)] }));
        }
        Ok(())
    }
}
