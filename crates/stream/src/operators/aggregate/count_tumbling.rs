//! Count windows that follow one another, over keys that go on from batch to batch.
//!
//! A key has one open window, so rows are added as they come, with no need to arrange them by key. Each open window
//! has a *seat* among the accumulators' states. When it fills, its key takes another, and the seat is free after the batch.

use arrow::array::ArrayRef;
use tailrace_common::Result;
use tailrace_exec::accumulators::Arguments;
use tailrace_exec::accumulators::stacks::{self, BACK, Stacks};
use tailrace_exec::batch::Batch;
use tailrace_exec::memory::{Size, Spillable, vector_bytes};
use tailrace_exec::stages::StageContext;
use tailrace_expr::aggregate::Accumulator;
use tailrace_kernels::Simd;
use tailrace_plan::over::{Over, Trigger};
use tailrace_plan::window::{FINAL_WATERMARK, Windows};

use crate::operators::aggregate::count_output::Outlet;
use crate::operators::over::partitioner::{Arranger, Numbered};
use crate::operators::sort::time_buffer::BATCH_ROWS;
use crate::operators::{Operator, Reached, Station};
use crate::state::portable::{Partials, Saved};

pub struct Tumbles {
    size: u64,
    arranger: Arranger,
    accumulators: Vec<(Accumulator, Box<dyn Stacks>)>,
    outlet: Outlet,
    /// For each key, its window's seat, and the key's count of rows when that is full.
    open: Vec<(u32, u64)>,
    seats: Seats,
}

#[derive(Default)]
struct Seats {
    free: Vec<u32>,
    count: u32,
}

impl Seats {
    #[inline]
    fn take(&mut self) -> u32 {
        self.free.pop().unwrap_or_else(|| {
            self.count += 1;
            self.count - 1
        })
    }
}

impl Tumbles {
    pub fn suits(over: &Over, windows: &Windows) -> bool {
        matches!(over.trigger, Trigger::Time | Trigger::Input)
            && windows.start(0) == 0
            && windows.start(1) == windows.end(0)
    }

    pub fn new(station: &Station, over: &Over, windows: &Windows, simd: Simd) -> Tumbles {
        Tumbles {
            size: windows.end(0) as u64,
            arranger: Arranger::new(station, over, None, simd),
            accumulators: over.frames[0]
                .1
                .iter()
                .map(|accumulator| (accumulator.clone(), stacks::of(accumulator, simd)))
                .collect(),
            outlet: Outlet::new(station),
            open: vec![],
            seats: Seats::default(),
        }
    }

    /// Adds a batch, and gives the windows that it fills.
    fn add(&mut self, Numbered { frame, keys, positions }: Numbered) -> Result<Batch> {
        self.open.resize_with(self.arranger.counts.len(), || (self.seats.take(), self.size));
        let (mut last_rows, mut full) = (Vec::<u32>::new(), vec![]);
        let seat = |((key, position), row): ((&u32, &u64), u32)| {
            let (seat, end) = self.open[*key as usize];
            if position + 1 == end {
                last_rows.push(row);
                full.push((seat, end));
                self.open[*key as usize] = (self.seats.take(), end + self.size);
            }
            seat
        };
        let seats = Vec::from_iter(keys.iter().zip(&positions).zip(0..keys.len() as u32).map(seat));
        for (accumulator, states) in &mut self.accumulators {
            states.resize(BACK, self.seats.count as usize);
            states.add_rows(BACK, &Arguments::new(accumulator, &frame)?, &seats);
        }
        let times = self.arranger.waiting.times(&frame);
        let times = last_rows.iter().map(|row| times[*row as usize]).collect();
        let keys = self.outlet.keys(&frame, last_rows)?;
        self.give(keys, &full, times)
    }

    /// At the end of the input, gives some of the windows that are not full, from the last key down.
    fn give_rest(&mut self) -> Result<Batch> {
        let first = self.open.len().saturating_sub(BATCH_ROWS);
        let has_rows = |(key, (_, end)): &(u32, (u32, u64))| self.arranger.counts[*key as usize] + self.size > *end;
        let (keys, windows): (Vec<u32>, Vec<_>) =
            (first as u32..).zip(self.open.drain(first..)).filter(has_rows).unzip();
        self.give(self.arranger.keys.table.keys(&keys)?, &windows, vec![i64::MAX; keys.len()])
    }

    fn give(&mut self, mut columns: Vec<ArrayRef>, windows: &[(u32, u64)], times: Vec<i64>) -> Result<Batch> {
        let seats = Vec::from_iter(windows.iter().map(|(seat, _)| *seat));
        for (_, states) in &mut self.accumulators {
            states.move_out(BACK, &seats);
            columns.push(states.take_out(false)?);
        }
        self.seats.free.extend(seats);
        let bound = |less: u64| Vec::from_iter(windows.iter().map(|(_, end)| (end - less) as i64));
        self.outlet.frame(columns, bound(self.size), bound(0), times)
    }
}

impl Spillable for Tumbles {
    fn size(&self) -> Size {
        let accumulators: usize = self.accumulators.iter().map(|(_, states)| states.size_bytes(&[BACK])).sum();
        self.arranger.size() + Size::pinned(accumulators + vector_bytes(&self.open) + vector_bytes(&self.seats.free))
    }

    fn spill(&mut self) -> Result<()> {
        self.arranger.spill()
    }
}

impl Operator for Tumbles {
    fn accept(&mut self, _: usize, rows: Partials) -> Result<()> {
        self.arranger.waiting.accept(rows);
        Ok(())
    }

    fn next(&mut self, reached: Reached, _: &mut StageContext) -> Result<Option<Batch>> {
        match self.arranger.numbered(reached.watermark)? {
            Some(batch) => self.add(batch).map(Some),
            None => {
                (reached.watermark == FINAL_WATERMARK && !self.open.is_empty()).then(|| self.give_rest()).transpose()
            }
        }
    }

    fn export(&mut self) -> Result<Vec<Saved>> {
        let seats = Vec::from_iter(self.open.iter().map(|(seat, _)| *seat));
        let accumulator = |(_, states): &mut (Accumulator, Box<dyn Stacks>)| {
            states.emit(&[BACK], &seats);
            states.take_out(true)
        };
        let columns = self.accumulators.iter_mut().map(accumulator).collect::<Result<_>>()?;
        self.arranger.export(columns)
    }

    fn restore(&mut self, _: usize, kept: Batch) -> Result<()> {
        let columns = self.arranger.restore(kept)?;
        let open = |count: &u64| (self.seats.take(), (count + 1).next_multiple_of(self.size));
        self.open = self.arranger.counts.iter().map(open).collect();
        let seats = Vec::from_iter(0..self.seats.count);
        for ((_, states), column) in self.accumulators.iter_mut().zip(&columns) {
            states.resize(BACK, seats.len());
            states.take_in(BACK, column, 0, &seats);
        }
        Ok(())
    }
}
