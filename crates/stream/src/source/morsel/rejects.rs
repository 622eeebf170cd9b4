//! Counts and explains the rows of a morsel that were not used in full, and formats them for the table's `rejects`
//! file.

use std::sync::atomic::Ordering::Relaxed;

use tailrace_common::text::{self, write_json_string};
use tailrace_common::{Result, types};
use tailrace_exec::stages::Rejection;
use tailrace_expr::ScalarValue;
use tailrace_plan::source::Extent;

use super::{MorselHeader, PreparedMorsel};
use crate::report::RejectionKind;
use crate::sink::counters::{Counters, RowPosition};
use crate::source::scan::{Clock, ScanContext};

struct Rejected<'a> {
    /// The row's line within the morsel, counted from 1.
    line: u64,
    /// The row's index among the decoded rows, if it could be decoded.
    row: Option<usize>,
    extent: Option<Extent>,
    column: Option<&'a str>,
    fatal: bool,
    reason: Rejection,
}

fn show_time(time: i64, clock: &Clock) -> String {
    ScalarValue::from(time).cast_to(&clock.ty).map(|time| text::of_scalar(&time)).unwrap_or_default()
}

impl PreparedMorsel {
    /// Returns the word for what the partition numbers its rows by.
    fn unit(&self, header: &MorselHeader) -> &'static str {
        match self.decoded.text {
            _ if header.has_offsets => "offset",
            Some(_) => "line",
            None => "row",
        }
    }

    /// Warns of the first stray time of an unbounded input, since no result may show its row for a long while.
    pub(super) fn warn_of_stray(&self, header: &MorselHeader, scan: &ScanContext) {
        let Some((stray, clock)) = self.stray.zip(scan.clock.as_ref()) else { return };
        if !scan.table.source.is_unbounded() || clock.has_warned.swap(true, Relaxed) {
            return;
        }
        let unit = self.unit(header);
        let line = stray.line.saturating_sub(header.has_offsets.into());
        let outcome = match self.holds_last {
            true => "more than max_time_jump ahead. The row waits for the next, which may confirm it",
            false => "far ahead of the next row's. The row is kept, but it does not move the watermark",
        };
        let time = show_time(stray.time, clock);
        (scan.request.notify)(format!("at {}, {unit} {line}, the time {time} is {outcome}", header.partition));
    }

    /// Counts the rejected rows in order, and fails at the first that ends the query. Returns their lines for the
    /// `rejects` file, if the table has one.
    pub(super) fn account(
        &self,
        mut rejected: Vec<(usize, Rejection)>,
        header: &MorselHeader,
        scan: &ScanContext,
        counters: &Counters,
    ) -> Result<Vec<u8>> {
        rejected.sort_by_key(|(row, reason)| (*row, RejectionKind::of(reason)));
        rejected.dedup_by_key(|(row, reason)| (*row, RejectionKind::of(reason)));
        let mut all: Vec<Rejected> = rejected.into_iter().map(|(row, reason)| self.good_row(row, reason)).collect();
        all.extend(self.decoded.bad.iter().map(|bad| Rejected {
            line: u64::from(bad.extent.line) + 1,
            row: None,
            extent: self.decoded.text.as_ref().map(|_| bad.extent.clone()),
            column: bad.column.as_deref(),
            fatal: bad.fatal,
            reason: Rejection::Failed(bad.error.clone()),
        }));
        all.sort_by_key(|rejected| rejected.line);
        let unit = self.unit(header);
        let mut kept = vec![];
        for rejected in &all {
            let line = header.carry.lines + rejected.line - u64::from(header.has_offsets);
            let location = || {
                let column = rejected.column.map(|name| format!(", column \"{name}\"")).unwrap_or_default();
                format!("{}, {unit} {line}{column}", header.partition)
            };
            let behind_nanos = match (&rejected.reason, &scan.clock) {
                (Rejection::Failed(error), _) if rejected.fatal => return Err(error.clone().at(location())),
                (Rejection::Failed(error), _) if !scan.skips_errors => {
                    return Err(error
                        .clone()
                        .at(location())
                        .hint("to count such rows and carry on: SET on_error = 'skip'"));
                }
                (Rejection::Late { time, greatest, .. }, Some(clock)) => {
                    (i128::from(*greatest) - i128::from(*time)) * i128::from(types::tick_nanos(&clock.ty))
                }
                _ => 0,
            };
            let why = || self.explain(&rejected.reason, header, scan, unit);
            let position = RowPosition { epoch: header.epoch, morsel: header.sequence, line: rejected.line as usize };
            counters.count(RejectionKind::of(&rejected.reason), position, behind_nanos, || {
                format!("at {}: {}", location(), why())
            });
            if scan.table.policy.rejects.is_some() && RejectionKind::of(&rejected.reason) != RejectionKind::PartlyLate {
                self.write_reject(rejected, &why(), (&header.partition, unit, line), scan, &mut kept);
            }
        }
        Ok(kept)
    }

    fn good_row(&self, row: usize, reason: Rejection) -> Rejected<'_> {
        let extent = self.decoded.text.as_ref().map(|text| text.rows[row].clone());
        Rejected { line: self.line(row), row: Some(row), extent, column: None, fatal: false, reason }
    }

    fn explain(&self, reason: &Rejection, header: &MorselHeader, scan: &ScanContext, unit: &str) -> String {
        match (reason, &scan.clock, &self.times) {
            (Rejection::Late { time, greatest, .. }, Some(clock), Some((times, _))) => {
                let show = |time: i64| show_time(time, clock);
                let cause = match header.carry.jump {
                    _ if *greatest <= header.carry.greatest => header.carry.greatest_line,
                    Some(jump) if jump.time == *greatest => jump.line,
                    _ => times.find(*greatest).map_or(0, |row| header.carry.lines + self.line(row)),
                };
                let cause = match cause {
                    0 if scan.idle_timeout.is_some() => "idle_timeout".into(),
                    0 => "what came before this partition".into(),
                    _ => format!("{unit} {}", cause - u64::from(header.has_offsets)),
                };
                format!("its time is {}, and {cause}, at {}, had moved the watermark", show(*time), show(*greatest))
            }
            (Rejection::Failed(error), ..) => error.message().into(),
            _ => "its time is NULL".into(),
        }
    }

    /// Appends one JSON line: the reason, the location, and the row as it was written or as its columns.
    fn write_reject(
        &self,
        rejected: &Rejected,
        why: &str,
        (source, unit, line): (&str, &str, u64),
        scan: &ScanContext,
        out: &mut Vec<u8>,
    ) {
        let reason = match RejectionKind::of(&rejected.reason) {
            RejectionKind::Late | RejectionKind::PartlyLate => "late",
            RejectionKind::NoTime => "no_time",
            RejectionKind::Skipped => "error",
        };
        out.extend(format!("{{\"reason\":\"{reason}\",\"message\":").bytes());
        write_json_string(why.as_bytes(), out);
        out.extend(b",\"source\":");
        write_json_string(source.as_bytes(), out);
        out.extend(format!(",\"{unit}\":{line}").bytes());
        if let Some((text, extent)) = self.decoded.text.as_ref().zip(rejected.extent.as_ref()) {
            out.extend(b",\"text\":");
            write_json_string(&text.bytes[extent.bytes.start as usize..extent.bytes.end as usize], out);
        } else if let Some(row) = rejected.row {
            out.extend(b",\"values\":{");
            for (values, (column, _)) in self.decoded.columns.iter().zip(&scan.columns) {
                write_json_string(scan.table.fields[*column].name().as_bytes(), out);
                out.push(b':');
                text::show_json(values)(row, out);
                out.push(b',');
            }
            out.pop_if(|last| *last == b',');
            out.push(b'}');
        }
        out.extend(b"}\n");
    }
}
