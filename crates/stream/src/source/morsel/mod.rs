//! A morsel between its decoding and its processing.

mod not_null;
mod rejects;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arrow::array::{ArrayRef, Int64Array};
use tailrace_common::text::interval::show_nanos;
use tailrace_common::{Error, Result, types};
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::column_bytes;
use tailrace_exec::event_time::{Times, Watermarks};
use tailrace_exec::stages::{Rejection, SequenceLayout, StageContext};
use tailrace_kernels::{Selection, Simd, touched};
use tailrace_plan::instants::relabel;
use tailrace_plan::source::Decoded;
use tailrace_plan::window::NO_WATERMARK;

use crate::sink::counters::Counters;
use crate::sink::queue::ResultQueue;
use crate::source::carry::{Carry, Jump};
use crate::source::held::HeldRow;
use crate::source::jumps::{Following, JumpScan};
use crate::source::scan::ScanContext;

/// A decoded morsel with its event times, which is all that can be computed before its carry is known.
pub struct PreparedMorsel {
    pub decoded: Decoded,
    batch: Batch,
    /// The time of each decoded row, and the first row that has the greatest time.
    times: Option<(Arc<Times>, Option<usize>)>,
    /// For each chunk of those times, whether it is known to have no jump within it.
    steady: Vec<bool>,
    /// The times as they move the watermark, if a jump makes them differ from the rows' own.
    trusted: Option<Times>,
    /// The partition's greatest time before the first row.
    before: i64,
    /// A jump that the next row has not confirmed, or whose row is held.
    stray: Option<Jump>,
    /// Whether the last row has been moved into the carry.
    holds_last: bool,
    rejected: Vec<(usize, Rejection)>,
}

/// Where a morsel stands in its job.
#[derive(Clone)]
pub struct MorselHeader {
    pub input: usize,
    pub partition: Arc<str>,
    /// Whether the partition's lines are message offsets.
    pub has_offsets: bool,
    /// The morsel's number among all those of the job.
    pub sequence: u64,
    pub epoch: u64,
    pub carry: Carry,
    /// The layout of sequence numbers, and the number of the morsel's first row within a branch.
    pub first_sequence_number: (SequenceLayout, i64),
    /// The morsel's `PROCTIME()`. It is read as morsels are put in order, so it never decreases from row to row.
    pub read_at: i64,
}

fn summarise(times: &dyn arrow::array::Array, simd: Simd) -> (Arc<Times>, Option<usize>) {
    let times = Times::new(times, simd);
    let greatest_row = times.find(times.greatest());
    (Arc::new(times), greatest_row)
}

impl PreparedMorsel {
    /// Checks `NOT NULL` constraints, and computes the event times.
    pub fn new(mut decoded: Decoded, scan: &ScanContext, selection: &mut Selection) -> Result<PreparedMorsel> {
        let simd = scan.simd;
        for (values, (column, _)) in decoded.columns.iter_mut().zip(&scan.columns) {
            *values = relabel(values.clone(), scan.table.fields[*column].data_type())?;
        }
        let mut batch =
            Batch::new(scan.columns.iter().map(|(_, slot)| *slot).zip(decoded.columns.clone()), decoded.rows);
        let mut stage_context = StageContext::new(simd, selection, scan.skips_errors);
        batch = not_null::enforce(batch, scan, &mut stage_context)?;
        let mut times = None;
        if let Some(clock) = &scan.clock {
            batch = clock.stages.run(batch, &mut stage_context)?;
            if batch.rows == decoded.rows && batch.rows > 0 {
                times = Some(summarise(batch.column(clock.time)?, simd));
            } else if batch.rows > 0 {
                let known = Times::new(batch.column(clock.time)?, simd);
                let mut all = vec![None; decoded.rows];
                (0..batch.rows).for_each(|row| all[batch.origin(row)] = known.get(row));
                times = Some(summarise(&Int64Array::from(all), simd));
            }
        }
        let steady =
            scan.clock.as_ref().zip(times.as_ref()).map(|(clock, (times, _))| clock.jumps.steady_chunks(times));
        Ok(PreparedMorsel {
            decoded,
            batch,
            times,
            steady: steady.unwrap_or_default(),
            trusted: None,
            before: NO_WATERMARK,
            stray: None,
            holds_last: false,
            rejected: stage_context.rejected,
        })
    }

    /// Returns what the morsel before this one needs to know of its first row.
    pub fn as_following(&self) -> Following {
        match self.decoded.rows {
            0 => Following::Unknown,
            _ => Following::Time(self.times.as_ref().and_then(|(times, _)| times.get(0))),
        }
    }

    /// Makes a morsel of the row that a carry holds, once the row after it is known. Also returns the carry before that
    /// row.
    pub fn release(
        carry: &mut Carry,
        following: Following,
        scan: &ScanContext,
    ) -> Result<Option<(Carry, PreparedMorsel)>> {
        let Some(held) = carry.held.take_if(|_| !matches!(following, Following::Unknown)) else { return Ok(None) };
        let before = Carry { lines: held.line.saturating_sub(1), rows: carry.rows - 1, ..carry.clone() };
        let mut prepared = PreparedMorsel::new(held.into_morsel(&scan.fields())?, scan, &mut Selection::default())?;
        let mut after = before.clone();
        prepared.take_times(&mut after, following, scan)?;
        *carry = Carry { lines: carry.lines, rows: carry.rows, ..after };
        Ok(Some((before, prepared)))
    }

    /// Moves a partition's carry past this morsel.
    pub fn advance(&mut self, carry: &mut Carry, read_at: i64, scan: &ScanContext) -> Result<()> {
        if let Some(clock) = scan.clock.as_ref().filter(|clock| clock.processing && self.batch.rows > 0) {
            self.before = carry.greatest;
            carry.greatest = read_at.max(carry.greatest);
            let times: ArrayRef = Arc::new(Int64Array::from_value(carry.greatest, self.decoded.rows));
            self.times = Some(summarise(&times, scan.simd));
            self.batch.columns.insert(clock.time, types::recast(&times.slice(0, self.batch.rows), &clock.ty)?);
        } else {
            self.take_times(carry, Following::Unknown, scan)?;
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
    fn take_times(&mut self, carry: &mut Carry, following: Following, scan: &ScanContext) -> Result<()> {
        let Some((clock, (times, greatest_row))) = scan.clock.as_ref().zip(self.times.clone()) else { return Ok(()) };
        let JumpScan { before, greatest, jump, stray, overrides, refused, holds_last } =
            clock.jumps.scan(&times, &self.steady, carry, following);
        let lines = carry.lines;
        let earlier_line = carry.jump.map_or(0, |jump| jump.line);
        let line = |row: Option<usize>| row.map_or(earlier_line, |row| lines + self.line(row));
        let placed = |(time, row)| Jump { time, line: line(row) };
        if greatest > carry.greatest {
            let row = if greatest == times.greatest() { greatest_row } else { times.find(greatest) };
            (carry.greatest, carry.greatest_line) = (greatest, line(row));
        }
        carry.jump = jump.map(placed);
        let held = holds_last.then(|| self.decoded.rows - 1);
        if held.is_some() {
            carry.held = Some(HeldRow::last_of(&self.decoded, line(held), &scan.fields())?);
        }
        self.stray = stray.or(held.map(|row| (times.values.value(row), held))).map(placed);
        (self.before, self.holds_last) = (before, holds_last);
        if !overrides.is_empty() {
            let mut trusted = Vec::from_iter(&times.values);
            overrides.into_iter().for_each(|(row, time)| trusted[row] = time);
            self.trusted = Some(Times::new(&Int64Array::from(trusted), scan.simd));
        }
        let dropped = Vec::from_iter(refused.iter().chain(&held).map(|origin| self.batch.rows_before(*origin)));
        self.batch = std::mem::take(&mut self.batch).without(dropped)?;
        let too_far = || {
            let limit = show_nanos(scan.table.policy.max_time_jump_nanos.unwrap_or_default());
            Error::data(format!(
                "the row's time is more than {limit} ahead of those before it, and no next row confirms it"
            ))
            .hint("raise the table's max_time_jump if the time is right")
        };
        self.rejected.extend(refused.into_iter().map(|origin| (origin, Rejection::Failed(too_far()))));
        Ok(())
    }

    /// Returns the line of a good row within the morsel, counted from 1.
    fn line(&self, row: usize) -> u64 {
        match &self.decoded.text {
            Some(text) => u64::from(text.rows[row].line) + 1,
            None => (row + self.decoded.bad.partition_point(|bad| bad.position <= row)) as u64 + 1,
        }
    }

    /// Passes the rows to `process`, and then accounts for those that were not used.
    pub fn process(
        mut self,
        header: &MorselHeader,
        scan: &ScanContext,
        counters: &Counters,
        results: &ResultQueue,
        selection: &mut Selection,
        process: impl FnOnce(&Batch, &mut StageContext) -> Result<()>,
    ) -> Result<()> {
        let times = self.times.as_ref().map(|(times, _)| times.clone());
        let trusted = self.trusted.take();
        let clock = scan.clock.as_ref().zip(trusted.as_ref().or(times.as_deref()));
        let watermarks = clock.map(|(clock, times)| Watermarks::new(times, clock.delay, self.before));
        self.warn_of_stray(header, scan);
        let rejected = std::mem::take(&mut self.rejected);
        let skips_errors = scan.skips_errors;
        let mut stage_context = StageContext {
            simd: scan.simd,
            selection,
            watermarks,
            recent_times: times.clone(),
            first_sequence_number: header.first_sequence_number,
            read_at: Some(header.read_at),
            skips_errors,
            rejected,
        };
        let fatal = self.decoded.bad.iter().position(|bad| bad.fatal || !skips_errors);
        let mut batch = std::mem::take(&mut self.batch);
        if let Some(bad) = fatal {
            let good = batch.rows_before(self.decoded.bad[bad].position);
            batch = batch.take((0..good as u32).collect())?;
        }
        process(&batch, &mut stage_context)?;
        let rows = self.decoded.rows - usize::from(self.holds_last);
        scan.metrics.count(rows + self.decoded.bad.len(), rows, Duration::ZERO);
        touched(self.decoded.columns.iter().map(|column| column_bytes(column)).sum());
        counters.report.bytes_read.fetch_add(self.decoded.progress_bytes, Relaxed);
        if scan.counts_rows {
            counters.report.rows_read.fetch_add((rows + self.decoded.bad.len()) as u64, Relaxed);
        }
        if stage_context.rejected.is_empty() && self.decoded.bad.is_empty() {
            return Ok(());
        }
        let lines = self.account(stage_context.rejected, header, scan, counters)?;
        results.push_rejects(header.epoch, header.input, lines);
        Ok(())
    }
}
