//! A morsel between decoding and processing, and the carry that passes from one to the next.

mod not_null;
mod rejects;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arrow::array::{ArrayRef, Int64Array};
use serde::{Deserialize, Serialize};
use tailrace_kernels::{Selection, Simd, touched};
use tailrace_plan::instants::relabel;
use tailrace_plan::source::Decoded;
use tailrace_plan::text::interval::show_nanos;
use tailrace_plan::window::NO_WATERMARK;
use tailrace_plan::{Error, Result, types};

use crate::clock::{Times, Watermarks};
use crate::execution::{Execution, Reader};
use crate::frame::{Frame, column_bytes};
use crate::report::Reason;
use crate::stage::Pass;

/// What a morsel must know of the rows before it in its partition.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Carry {
    /// Where the previous morsel's span ended.
    pub position: u64,
    /// The lines so far, or the rows if the input is not text.
    pub lines: u64,
    /// The good rows so far.
    pub rows: i64,
    /// The greatest event time, and the line that first had it; 0 if none did, as when the partition was idle.
    pub greatest: i64,
    pub greatest_line: u64,
}

impl Default for Carry {
    fn default() -> Self {
        Carry { position: 0, lines: 0, rows: 0, greatest: NO_WATERMARK, greatest_line: 0 }
    }
}

/// How a row's place is made: its branch, then its partition, then its number there, in one word.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Places {
    branch_shift: u32,
    partition_shift: u32,
}

impl Places {
    /// For so many branches, and so many partitions in an input.
    pub fn new(branches: usize, partitions: usize) -> Places {
        let bits = |count: usize| count.next_power_of_two().ilog2();
        Places { branch_shift: 62 - bits(branches), partition_shift: 62 - bits(branches) - bits(partitions) }
    }

    /// Where a branch starts.
    pub fn of(self, branch: usize) -> i64 {
        (branch as i64) << self.branch_shift
    }

    /// Where a partition starts within a branch. If more appear than there is room for, their numbers go round.
    pub fn of_partition(self, partition: usize) -> i64 {
        ((partition as i64) << self.partition_shift) & ((1 << self.branch_shift) - 1)
    }

    /// Those of an earlier run of the job, if they serve as well.
    pub fn or_earlier(self, earlier: Option<Places>) -> Places {
        let serves =
            |own: &Places| own.branch_shift == self.branch_shift && own.partition_shift <= self.partition_shift;
        earlier.filter(serves).unwrap_or(self)
    }
}

/// A decoded morsel with its event times: all that can be done without its carry.
pub struct Prepared {
    pub decoded: Decoded,
    frame: Frame,
    /// The time of each decoded row, and the first row that has the greatest.
    times: Option<(Arc<Times>, Option<usize>)>,
    rejected: Vec<(usize, Reason)>,
}

/// Where a morsel stands in its job.
#[derive(Clone)]
pub struct Ticket {
    pub input: usize,
    pub partition: Arc<str>,
    /// Whether its lines are offsets.
    pub has_offsets: bool,
    /// Its number among all the job's morsels.
    pub sequence: u64,
    pub epoch: u64,
    pub carry: Carry,
    /// The place of its first row within a branch.
    pub place: i64,
    /// Its `PROCTIME()`. That is read where morsels are in order, so no row has an earlier one than a row before it.
    pub read_at: i64,
}

fn summarise(times: &dyn arrow::array::Array, simd: Simd) -> (Arc<Times>, Option<usize>) {
    let times = Times::new(times, simd);
    let greatest_row = times.find(times.greatest());
    (Arc::new(times), greatest_row)
}

impl Prepared {
    pub fn new(mut decoded: Decoded, reader: &Reader, simd: Simd, selection: &mut Selection) -> Result<Prepared> {
        for (values, (column, _)) in decoded.columns.iter_mut().zip(&reader.columns) {
            *values = relabel(values.clone(), reader.table.fields[*column].data_type())?;
        }
        let mut frame =
            Frame::new(reader.columns.iter().map(|(_, slot)| *slot).zip(decoded.columns.clone()), decoded.rows);
        let mut pass = Pass::new(simd, selection, reader.skips_errors);
        frame = not_null::enforce(frame, reader, &mut pass)?;
        let mut times = None;
        if let Some(clock) = &reader.clock {
            frame = clock.stages.run(frame, &mut pass)?;
            if frame.rows == decoded.rows && frame.rows > 0 {
                times = Some(summarise(frame.column(clock.time)?, simd));
            } else if frame.rows > 0 {
                let (known, mut all) = (Times::new(frame.column(clock.time)?, simd), vec![None; decoded.rows]);
                (0..frame.rows).for_each(|row| all[frame.origin(row)] = known.get(row));
                times = Some(summarise(&Int64Array::from(all), simd));
            }
        }
        Ok(Prepared { decoded, frame, times, rejected: pass.rejected })
    }

    /// Moves a partition's carry past this morsel.
    pub fn advance(&mut self, carry: &mut Carry, read_at: i64, reader: &Reader, simd: Simd) -> Result<()> {
        if let Some(clock) = reader.clock.as_ref().filter(|clock| clock.processing && self.frame.rows > 0) {
            let times: ArrayRef = Arc::new(Int64Array::from_value(read_at.max(carry.greatest), self.decoded.rows));
            self.times = Some(summarise(&times, simd));
            self.frame.columns.insert(clock.time, types::recast(&times.slice(0, self.frame.rows), &clock.ty)?);
        } else if let Some(clock) = &reader.clock
            && let Some(jump_nanos) = reader.table.policy.max_time_jump_nanos
        {
            self.refuse_jumps(carry.greatest, jump_nanos, types::tick_nanos(&clock.ty), simd)?;
        }
        if let Some((times, Some(row))) = &self.times
            && times.greatest() > carry.greatest
        {
            (carry.greatest, carry.greatest_line) = (times.greatest(), carry.lines + self.line(*row));
        }
        (carry.position, carry.rows) = (self.decoded.span.end, carry.rows + self.decoded.rows as i64);
        carry.lines +=
            self.decoded.text.as_ref().map_or((self.decoded.rows + self.decoded.bad.len()) as u64, |text| text.lines);
        Ok(())
    }

    /// Makes bad rows of those too far ahead of the partition. They do not move its watermark.
    fn refuse_jumps(&mut self, mut greatest: i64, jump_nanos: i128, tick_nanos: i64, simd: Simd) -> Result<()> {
        let too_far =
            |time: i64, greatest: i64| (i128::from(time) - i128::from(greatest)) * i128::from(tick_nanos) > jump_nanos;
        let Some((times, _)) = self.times.as_ref().filter(|(times, _)| too_far(times.greatest(), greatest)) else {
            return Ok(());
        };
        let mut kept: Vec<Option<i64>> = times.values.iter().collect();
        let mut dropped = vec![];
        for row in 0..self.frame.rows {
            let origin = self.frame.origin(row);
            match kept[origin] {
                Some(time) if greatest != NO_WATERMARK && too_far(time, greatest) => {
                    let error = Error::data(format!(
                        "the row's time is more than {} ahead of those before it",
                        show_nanos(jump_nanos)
                    ));
                    self.rejected.push((
                        origin,
                        Reason::Failed(error.hint("raise the table's max_time_jump if the time is right")),
                    ));
                    kept[origin] = None;
                    dropped.push(row);
                }
                time => greatest = greatest.max(time.unwrap_or(NO_WATERMARK)),
            }
        }
        self.frame = std::mem::take(&mut self.frame).without(dropped)?;
        self.times = Some(summarise(&Int64Array::from(kept), simd));
        Ok(())
    }

    /// A good row's line within the morsel, from 1.
    fn line(&self, row: usize) -> u64 {
        match &self.decoded.text {
            Some(text) => u64::from(text.rows[row].line) + 1,
            None => (row + self.decoded.bad.partition_point(|bad| bad.position <= row)) as u64 + 1,
        }
    }

    /// Gives the rows to `process`, then accounts for those that were not used.
    pub fn process(
        mut self,
        ticket: &Ticket,
        execution: &Execution,
        selection: &mut Selection,
        process: impl FnOnce(&Frame, &mut Pass) -> Result<()>,
    ) -> Result<()> {
        let reader = &execution.readers[ticket.input];
        let times = self.times.as_ref().map(|(times, _)| times.clone());
        let clock = reader.clock.as_ref().zip(times.as_deref());
        let watermarks = clock.map(|(clock, times)| Watermarks::new(times, clock.delay, ticket.carry.greatest));
        let (rejected, skips_errors) = (std::mem::take(&mut self.rejected), reader.skips_errors);
        let mut pass = Pass {
            simd: execution.simd,
            selection,
            watermarks,
            recent_times: times.clone(),
            first_place: (execution.places, ticket.place),
            read_at: Some(ticket.read_at),
            skips_errors,
            rejected,
        };
        let fatal = self.decoded.bad.iter().position(|bad| bad.fatal || !skips_errors);
        let mut frame = std::mem::take(&mut self.frame);
        if let Some(bad) = fatal {
            let good = frame.rows_before(self.decoded.bad[bad].position);
            frame = frame.take((0..good as u32).collect())?;
        }
        process(&frame, &mut pass)?;
        reader.gauge.count(self.decoded.rows + self.decoded.bad.len(), self.decoded.rows, Duration::ZERO);
        touched(self.decoded.columns.iter().map(|column| column_bytes(column)).sum());
        execution.report.bytes_read.fetch_add(self.decoded.progress_bytes, Relaxed);
        execution.report.rows_read.fetch_add(
            if reader.counts_rows { (self.decoded.rows + self.decoded.bad.len()) as u64 } else { 0 },
            Relaxed,
        );
        if pass.rejected.is_empty() && self.decoded.bad.is_empty() {
            return Ok(());
        }
        self.account(pass.rejected, ticket, execution)
    }
}
