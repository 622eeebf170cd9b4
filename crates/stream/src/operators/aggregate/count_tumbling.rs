//! Aggregates over tumbling count windows, whose keys continue from batch to batch.
//!
//! A key has one open window, so rows are added as they come and need not be arranged by key. Each open window has an
//! id among the accumulators' states. When the window fills, its key takes another id, and the old one is free after
//! the batch.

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

use crate::operators::aggregate::count_output::CountWindowOutput;
use crate::operators::context::OperatorContext;
use crate::operators::operator::Operator;
use crate::operators::over::partitioner::{KeyPartitioner, NumberedBatch};
use crate::operators::sort::time_buffer::BATCH_ROWS;
use crate::progress::Progress;
use crate::state::portable::{Partials, StatePart};

pub struct TumblingCountWindows {
    size: u64,
    partitioner: KeyPartitioner,
    accumulators: Vec<(Accumulator, Box<dyn Stacks>)>,
    output: CountWindowOutput,
    /// For each key, the state id of its open window, and the key's row count at which that window is full.
    open: Vec<(u32, u64)>,
    state_ids: StateIds,
}

/// Allocates state ids, and reuses those that have been freed.
#[derive(Default)]
struct StateIds {
    free: Vec<u32>,
    count: u32,
}

impl StateIds {
    #[inline]
    fn take(&mut self) -> u32 {
        self.free.pop().unwrap_or_else(|| {
            self.count += 1;
            self.count - 1
        })
    }
}

impl TumblingCountWindows {
    /// Returns true if this operator can compute the windows.
    pub fn suits(over: &Over, windows: &Windows) -> bool {
        matches!(over.trigger, Trigger::Time | Trigger::Input)
            && windows.start(0) == 0
            && windows.start(1) == windows.end(0)
    }

    pub fn new(context: &OperatorContext, over: &Over, windows: &Windows, simd: Simd) -> TumblingCountWindows {
        TumblingCountWindows {
            size: windows.end(0) as u64,
            partitioner: KeyPartitioner::new(context, over, None, simd),
            accumulators: over.frames[0]
                .1
                .iter()
                .map(|accumulator| (accumulator.clone(), stacks::of(accumulator, simd)))
                .collect(),
            output: CountWindowOutput::new(context),
            open: vec![],
            state_ids: StateIds::default(),
        }
    }

    /// Adds a batch, and returns the windows that it fills.
    fn add(&mut self, NumberedBatch { batch, keys, positions }: NumberedBatch) -> Result<Batch> {
        self.open.resize_with(self.partitioner.counts.len(), || (self.state_ids.take(), self.size));
        let mut last_rows = Vec::<u32>::new();
        let mut full = vec![];
        let state_id = |((key, position), row): ((&u32, &u64), u32)| {
            let (state_id, end) = self.open[*key as usize];
            if position + 1 == end {
                last_rows.push(row);
                full.push((state_id, end));
                self.open[*key as usize] = (self.state_ids.take(), end + self.size);
            }
            state_id
        };
        let state_ids = Vec::from_iter(keys.iter().zip(&positions).zip(0..keys.len() as u32).map(state_id));
        for (accumulator, states) in &mut self.accumulators {
            states.resize(BACK, self.state_ids.count as usize);
            states.add_rows(BACK, &Arguments::new(accumulator, &batch)?, &state_ids);
        }
        let times = self.partitioner.waiting.times(&batch);
        let times = last_rows.iter().map(|row| times[*row as usize]).collect();
        let keys = self.output.keys(&batch, last_rows)?;
        self.emit(keys, &full, times)
    }

    /// At the end of the input, returns some of the windows that are not full, from the last key down.
    fn emit_partial_windows(&mut self) -> Result<Batch> {
        let first = self.open.len().saturating_sub(BATCH_ROWS);
        let has_rows = |(key, (_, end)): &(u32, (u32, u64))| self.partitioner.counts[*key as usize] + self.size > *end;
        let (keys, windows): (Vec<u32>, Vec<_>) =
            (first as u32..).zip(self.open.drain(first..)).filter(has_rows).unzip();
        self.emit(self.partitioner.keys.table.keys(&keys)?, &windows, vec![i64::MAX; keys.len()])
    }

    /// Returns the results of some windows, and frees their states. `columns` holds their keys.
    fn emit(&mut self, mut columns: Vec<ArrayRef>, windows: &[(u32, u64)], times: Vec<i64>) -> Result<Batch> {
        let state_ids = Vec::from_iter(windows.iter().map(|(state_id, _)| *state_id));
        for (_, states) in &mut self.accumulators {
            states.move_out(BACK, &state_ids);
            columns.push(states.take_out(false)?);
        }
        self.state_ids.free.extend(state_ids);
        let bound = |less: u64| Vec::from_iter(windows.iter().map(|(_, end)| (end - less) as i64));
        self.output.batch(columns, bound(self.size), bound(0), times)
    }
}

impl Spillable for TumblingCountWindows {
    fn size(&self) -> Size {
        let accumulators: usize = self.accumulators.iter().map(|(_, states)| states.size_bytes(&[BACK])).sum();
        self.partitioner.size()
            + Size::pinned(accumulators + vector_bytes(&self.open) + vector_bytes(&self.state_ids.free))
    }

    fn spill(&mut self) -> Result<()> {
        self.partitioner.spill()
    }
}

impl Operator for TumblingCountWindows {
    fn accept(&mut self, _: usize, rows: Partials) -> Result<()> {
        self.partitioner.waiting.accept(rows);
        Ok(())
    }

    fn next(&mut self, progress: Progress, _: &mut StageContext) -> Result<Option<Batch>> {
        match self.partitioner.numbered(progress.watermark)? {
            Some(numbered) => self.add(numbered).map(Some),
            None => (progress.watermark == FINAL_WATERMARK && !self.open.is_empty())
                .then(|| self.emit_partial_windows())
                .transpose(),
        }
    }

    fn export(&mut self) -> Result<Vec<StatePart>> {
        let state_ids = Vec::from_iter(self.open.iter().map(|(state_id, _)| *state_id));
        let accumulator = |(_, states): &mut (Accumulator, Box<dyn Stacks>)| {
            states.emit(&[BACK], &state_ids);
            states.take_out(true)
        };
        let columns = self.accumulators.iter_mut().map(accumulator).collect::<Result<_>>()?;
        self.partitioner.export(columns)
    }

    fn restore(&mut self, _: usize, kept: Batch) -> Result<()> {
        let columns = self.partitioner.restore(kept)?;
        let open = |count: &u64| (self.state_ids.take(), (count + 1).next_multiple_of(self.size));
        self.open = self.partitioner.counts.iter().map(open).collect();
        let state_ids = Vec::from_iter(0..self.state_ids.count);
        for ((_, states), column) in self.accumulators.iter_mut().zip(&columns) {
            states.resize(BACK, state_ids.len());
            states.take_in(BACK, column, 0, &state_ids);
        }
        Ok(())
    }
}
