//! The rows of a morsel that were not used in full: counted, explained, and written out if their table keeps rejects.

use std::sync::atomic::Ordering::Relaxed;

use tailrace_common::text::{self, write_json_string};
use tailrace_common::{Result, types};
use tailrace_exec::stages::Rejection;
use tailrace_expr::ScalarValue;
use tailrace_plan::source::Extent;

use super::{Prepared, Ticket};
use crate::execution::{Clock, Execution, Reader};
use crate::report::Kind;

struct Rejected<'a> {
    /// Its line within the morsel, from 1.
    line: u64,
    /// Its number among the decoded rows, if it is one of them.
    row: Option<usize>,
    extent: Option<Extent>,
    column: Option<&'a str>,
    fatal: bool,
    reason: Rejection,
}

fn show_time(time: i64, clock: &Clock) -> String {
    ScalarValue::from(time).cast_to(&clock.ty).map(|time| text::of_scalar(&time)).unwrap_or_default()
}

impl Prepared {
    /// What its partition numbers its rows by.
    fn unit(&self, ticket: &Ticket) -> &'static str {
        match self.decoded.text {
            _ if ticket.has_offsets => "offset",
            Some(_) => "line",
            None => "row",
        }
    }

    /// Names the first stray time of an input that never ends, since no result may show its row for a long while.
    pub(super) fn warn_of_stray(&self, ticket: &Ticket, execution: &Execution) {
        let reader = &execution.readers[ticket.input];
        let Some((stray, clock)) = self.stray.zip(reader.clock.as_ref()) else { return };
        if !reader.table.source.is_unbounded() || clock.has_warned.swap(true, Relaxed) {
            return;
        }
        let (unit, line) = (self.unit(ticket), stray.line.saturating_sub(ticket.has_offsets.into()));
        let outcome = match self.holds_last {
            true => "more than max_time_jump ahead. The row waits for the next, which may confirm it",
            false => "far ahead of the next row's. The row is kept, but it does not move the watermark",
        };
        let time = show_time(stray.time, clock);
        (execution.options.notify)(format!("at {}, {unit} {line}, the time {time} is {outcome}", ticket.partition));
    }

    /// Counts and keeps the rejected rows in order, up to the first that ends the query.
    pub(super) fn account(
        &self,
        mut rejected: Vec<(usize, Rejection)>,
        ticket: &Ticket,
        execution: &Execution,
    ) -> Result<()> {
        let reader = &execution.readers[ticket.input];
        rejected.sort_by_key(|(row, reason)| (*row, Kind::of(reason)));
        rejected.dedup_by_key(|(row, reason)| (*row, Kind::of(reason)));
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
        let unit = self.unit(ticket);
        let mut kept = vec![];
        for rejected in &all {
            let line = ticket.carry.lines + rejected.line - u64::from(ticket.has_offsets);
            let place = || {
                let column = rejected.column.map(|name| format!(", column \"{name}\"")).unwrap_or_default();
                format!("{}, {unit} {line}{column}", ticket.partition)
            };
            let behind_nanos = match (&rejected.reason, &reader.clock) {
                (Rejection::Failed(error), _) if rejected.fatal => return Err(error.clone().at(place())),
                (Rejection::Failed(error), _) if !reader.skips_errors => {
                    return Err(error
                        .clone()
                        .at(place())
                        .hint("to count such rows and carry on: SET on_error = 'skip'"));
                }
                (Rejection::Late { time, greatest, .. }, Some(clock)) => {
                    (i128::from(*greatest) - i128::from(*time)) * i128::from(types::tick_nanos(&clock.ty))
                }
                _ => 0,
            };
            let why = || self.explain(&rejected.reason, ticket, reader, unit);
            let position = (ticket.epoch, (ticket.sequence, rejected.line as usize));
            execution
                .count(Kind::of(&rejected.reason), position, behind_nanos, || format!("at {}: {}", place(), why()));
            if reader.table.policy.rejects.is_some() && Kind::of(&rejected.reason) != Kind::PartlyLate {
                self.write_reject(rejected, &why(), (&ticket.partition, unit, line), reader, &mut kept);
            }
        }
        execution.outbox.reject(execution.crew.process, (ticket.epoch, ticket.input), kept);
        Ok(())
    }

    fn good_row(&self, row: usize, reason: Rejection) -> Rejected<'_> {
        let extent = self.decoded.text.as_ref().map(|text| text.rows[row].clone());
        Rejected { line: self.line(row), row: Some(row), extent, column: None, fatal: false, reason }
    }

    fn explain(&self, reason: &Rejection, ticket: &Ticket, reader: &Reader, unit: &str) -> String {
        match (reason, &reader.clock, &self.times) {
            (Rejection::Late { time, greatest, .. }, Some(clock), Some((times, _))) => {
                let show = |time: i64| show_time(time, clock);
                let unpinned_consumer = match ticket.carry.jump {
                    _ if *greatest <= ticket.carry.greatest => ticket.carry.greatest_line,
                    Some(jump) if jump.time == *greatest => jump.line,
                    _ => times.find(*greatest).map_or(0, |row| ticket.carry.lines + self.line(row)),
                };
                let unpinned_consumer = match unpinned_consumer {
                    0 if reader.idle_timeout.is_some() => "idle_timeout".into(),
                    0 => "what came before this partition".into(),
                    _ => format!("{unit} {}", unpinned_consumer - u64::from(ticket.has_offsets)),
                };
                format!(
                    "its time is {}, and {unpinned_consumer}, at {}, had moved the watermark",
                    show(*time),
                    show(*greatest)
                )
            }
            (Rejection::Failed(error), ..) => error.message().into(),
            _ => "its time is NULL".into(),
        }
    }

    /// One JSON line: the reason, the place, and the row as it was written or as its columns.
    fn write_reject(
        &self,
        rejected: &Rejected,
        why: &str,
        (source, unit, line): (&str, &str, u64),
        reader: &Reader,
        out: &mut Vec<u8>,
    ) {
        let reason = match Kind::of(&rejected.reason) {
            Kind::Late | Kind::PartlyLate => "late",
            Kind::NoTime => "no_time",
            Kind::Skipped => "error",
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
            for (values, (column, _)) in self.decoded.columns.iter().zip(&reader.columns) {
                write_json_string(reader.table.fields[*column].name().as_bytes(), out);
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
