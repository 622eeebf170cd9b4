//! A morsel between decoding and processing, and the carry that passes from one to the next.

mod held;
mod jumps;
mod not_null;
mod rejects;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arrow::array::{ArrayRef, Int64Array};
use serde::{Deserialize, Serialize};
use tailrace_common::text::interval::show_nanos;
use tailrace_common::{Error, Result, types};
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::column_bytes;
use tailrace_exec::event_time::{Times, Watermarks};
use tailrace_exec::stages::{Rejection, StageContext};
use tailrace_kernels::{Selection, Simd, touched};
use tailrace_plan::instants::relabel;
use tailrace_plan::source::Decoded;
use tailrace_plan::window::NO_WATERMARK;

use self::held::HeldRow;
pub use self::jumps::{DAY_NANOS, Following, JumpRule};
use self::jumps::{Jump, Scan};
use crate::execution::{Execution, Reader};

/// What a morsel must know of the rows before it in its partition.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Carry {
    /// Where the previous morsel's span ended.
    pub position: u64,
    /// Where the first morsel's span began. The first release did not store this.
    #[serde(default)]
    pub first_position: Option<u64>,
    /// The lines so far, or the rows if the input is not text.
    pub lines: u64,
    /// The good rows so far.
    pub rows: i64,
    /// The greatest event time, and the line that first had it; 0 if none did, as when the partition was idle.
    pub greatest: i64,
    pub greatest_line: u64,
    /// A time far ahead of the greatest, which waits for the next to confirm it.
    #[serde(default)]
    pub jump: Option<Jump>,
    /// The last of the rows so far, if it waits for the next under `max_time_jump`.
    #[serde(default)]
    pub held: Option<HeldRow>,
}

impl Default for Carry {
    fn default() -> Self {
        Carry {
            position: 0,
            first_position: None,
            lines: 0,
            rows: 0,
            greatest: NO_WATERMARK,
            greatest_line: 0,
            jump: None,
            held: None,
        }
    }
}

/// A decoded morsel with its event times: all that can be done without its carry.
pub struct Prepared {
    pub decoded: Decoded,
    frame: Batch,
    /// The time of each decoded row, and the first row that has the greatest.
    times: Option<(Arc<Times>, Option<usize>)>,
    /// The chunks of those times that have no jump within them.
    steady: Vec<bool>,
    /// The times as they move the watermark, if a jump makes them differ from the rows' own.
    trusted: Option<Times>,
    /// The partition's greatest time before the first row.
    before: i64,
    /// A jump that the next row has not confirmed, or whose row is held.
    stray: Option<Jump>,
    /// Whether its last row has gone into the carry.
    holds_last: bool,
    rejected: Vec<(usize, Rejection)>,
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
            Batch::new(reader.columns.iter().map(|(_, slot)| *slot).zip(decoded.columns.clone()), decoded.rows);
        let mut pass = StageContext::new(simd, selection, reader.skips_errors);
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
        let steady =
            reader.clock.as_ref().zip(times.as_ref()).map(|(clock, (times, _))| clock.jumps.steady_chunks(times));
        Ok(Prepared {
            decoded,
            frame,
            times,
            steady: steady.unwrap_or_default(),
            trusted: None,
            before: NO_WATERMARK,
            stray: None,
            holds_last: false,
            rejected: pass.rejected,
        })
    }

    /// What it is to the morsel before it.
    pub fn as_following(&self) -> Following {
        match self.decoded.rows {
            0 => Following::Unknown,
            _ => Following::Time(self.times.as_ref().and_then(|(times, _)| times.get(0))),
        }
    }

    /// Makes a morsel of the row that a carry holds, once the row after it is known. Also gives the carry before it.
    pub fn release(
        carry: &mut Carry,
        following: Following,
        reader: &Reader,
        simd: Simd,
    ) -> Result<Option<(Carry, Prepared)>> {
        let Some(held) = carry.held.take_if(|_| !matches!(following, Following::Unknown)) else { return Ok(None) };
        let before = Carry { lines: held.line.saturating_sub(1), rows: carry.rows - 1, ..carry.clone() };
        let mut prepared = Prepared::new(held.into_morsel(reader)?, reader, simd, &mut Selection::default())?;
        let mut after = before.clone();
        prepared.take_times(&mut after, following, reader, simd)?;
        *carry = Carry { lines: carry.lines, rows: carry.rows, ..after };
        Ok(Some((before, prepared)))
    }

    /// Moves a partition's carry past this morsel.
    pub fn advance(&mut self, carry: &mut Carry, read_at: i64, reader: &Reader, simd: Simd) -> Result<()> {
        if let Some(clock) = reader.clock.as_ref().filter(|clock| clock.processing && self.frame.rows > 0) {
            self.before = carry.greatest;
            carry.greatest = read_at.max(carry.greatest);
            let times: ArrayRef = Arc::new(Int64Array::from_value(carry.greatest, self.decoded.rows));
            self.times = Some(summarise(&times, simd));
            self.frame.columns.insert(clock.time, types::recast(&times.slice(0, self.frame.rows), &clock.ty)?);
        } else {
            self.take_times(carry, Following::Unknown, reader, simd)?;
        }
        if carry.rows == 0 {
            carry.first_position.get_or_insert(carry.position);
        }
        (carry.position, carry.rows) = (self.decoded.span.end, carry.rows + self.decoded.rows as i64);
        carry.lines +=
            self.decoded.text.as_ref().map_or((self.decoded.rows + self.decoded.bad.len()) as u64, |text| text.lines);
        Ok(())
    }

    /// Moves a carry's greatest time past this morsel's event times, as far as their jumps are confirmed.
    fn take_times(&mut self, carry: &mut Carry, following: Following, reader: &Reader, simd: Simd) -> Result<()> {
        let Some((clock, (times, greatest_row))) = reader.clock.as_ref().zip(self.times.clone()) else { return Ok(()) };
        let Scan { before, greatest, jump, stray, overrides, refused, holds_last } =
            clock.jumps.scan(&times, &self.steady, carry, following);
        let (lines, earlier_line) = (carry.lines, carry.jump.map_or(0, |jump| jump.line));
        let line = |row: Option<usize>| row.map_or(earlier_line, |row| lines + self.line(row));
        let placed = |(time, row)| Jump { time, line: line(row) };
        if greatest > carry.greatest {
            let row = if greatest == times.greatest() { greatest_row } else { times.find(greatest) };
            (carry.greatest, carry.greatest_line) = (greatest, line(row));
        }
        carry.jump = jump.map(placed);
        let held = holds_last.then(|| self.decoded.rows - 1);
        if held.is_some() {
            carry.held = Some(HeldRow::last_of(&self.decoded, line(held), reader)?);
        }
        self.stray = stray.or(held.map(|row| (times.values.value(row), held))).map(placed);
        (self.before, self.holds_last) = (before, holds_last);
        if !overrides.is_empty() {
            let mut trusted = Vec::from_iter(&times.values);
            overrides.into_iter().for_each(|(row, time)| trusted[row] = time);
            self.trusted = Some(Times::new(&Int64Array::from(trusted), simd));
        }
        let dropped = Vec::from_iter(refused.iter().chain(&held).map(|origin| self.frame.rows_before(*origin)));
        self.frame = std::mem::take(&mut self.frame).without(dropped)?;
        let too_far = || {
            let limit = show_nanos(reader.table.policy.max_time_jump_nanos.unwrap_or_default());
            Error::data(format!(
                "the row's time is more than {limit} ahead of those before it, and no next row confirms it"
            ))
            .hint("raise the table's max_time_jump if the time is right")
        };
        self.rejected.extend(refused.into_iter().map(|origin| (origin, Rejection::Failed(too_far()))));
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
        process: impl FnOnce(&Batch, &mut StageContext) -> Result<()>,
    ) -> Result<()> {
        let reader = &execution.readers[ticket.input];
        let times = self.times.as_ref().map(|(times, _)| times.clone());
        let trusted = self.trusted.take();
        let clock = reader.clock.as_ref().zip(trusted.as_ref().or(times.as_deref()));
        let watermarks = clock.map(|(clock, times)| Watermarks::new(times, clock.delay, self.before));
        self.warn_of_stray(ticket, execution);
        let (rejected, skips_errors) = (std::mem::take(&mut self.rejected), reader.skips_errors);
        let mut pass = StageContext {
            simd: execution.simd,
            selection,
            watermarks,
            recent_times: times.clone(),
            first_sequence_number: (execution.places, ticket.place),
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
        let rows = self.decoded.rows - usize::from(self.holds_last);
        reader.metrics.count(rows + self.decoded.bad.len(), rows, Duration::ZERO);
        touched(self.decoded.columns.iter().map(|column| column_bytes(column)).sum());
        execution.report.bytes_read.fetch_add(self.decoded.progress_bytes, Relaxed);
        execution
            .report
            .rows_read
            .fetch_add(if reader.counts_rows { (rows + self.decoded.bad.len()) as u64 } else { 0 }, Relaxed);
        if pass.rejected.is_empty() && self.decoded.bad.is_empty() {
            return Ok(());
        }
        self.account(pass.rejected, ticket, execution)
    }
}
