//! Finds the fields of JSON records that a table lacks. Records that have none are only scanned.

use std::collections::HashMap;

use arrow::datatypes::{DataType, Fields};
use tailrace_common::text::json::{Expected, Scanned, Scanner};
use tailrace_common::types;

use super::{AfterRecord, Json, observe_members};
use crate::formats::infer::Hints;
use crate::formats::schema::Merge;
use crate::formats::text::sample::{self, settled};

/// After so many records with unknown fields, those fields have their types and count as known.
const SAMPLE_ROWS: usize = 1000;

/// The names that are known at one place within the records.
enum Known {
    /// Any value is taken whole.
    Scalar,
    Array(Box<Known>),
    Object {
        positions: HashMap<Vec<u8>, usize>,
        members: Vec<Known>,
        /// The latest object's keys in turn, up to their colons, and their positions.
        recent: Vec<(Expected, usize)>,
    },
}

impl Known {
    fn new(ty: &DataType) -> Known {
        match ty {
            DataType::List(element) if element.data_type().is_nested() => {
                Known::Array(Known::new(element.data_type()).into())
            }
            DataType::Struct(fields) => Known::Object {
                positions: fields
                    .iter()
                    .enumerate()
                    .map(|(at, field)| (field.name().clone().into_bytes(), at))
                    .collect(),
                members: fields.iter().map(|field| Known::new(field.data_type())).collect(),
                recent: vec![],
            },
            _ => Known::Scalar,
        }
    }

    /// Passes over a value, and returns true if all its fields are known. Otherwise it stops at the first that is not.
    fn covers(&mut self, scanner: &mut Scanner, depth: usize) -> Scanned<bool> {
        let mut count = 0;
        match (self, scanner.peek()) {
            (Known::Array(elements), Some(b'[')) => {
                while scanner.next_item(b']', count == 0, depth)? {
                    if !elements.covers(scanner, depth + 1)? {
                        return Ok(false);
                    }
                    count += 1;
                }
            }
            (Known::Object { positions, members, recent }, Some(b'{')) => {
                while scanner.next_item(b'}', count == 0, depth)? {
                    if !recent.get(count).is_some_and(|(written, _)| scanner.eat_text(written)) {
                        let start = scanner.at;
                        let Some(position) = positions.get(scanner.key()?.text(&mut vec![])) else { return Ok(false) };
                        let key = (Expected::new(&scanner.bytes[start..scanner.at]), *position);
                        if count < recent.len() { recent[count] = key } else { recent.push(key) }
                    }
                    let member = &mut members[recent[count].1];
                    if let Known::Scalar = member {
                        scanner.skip(depth + 1)?;
                    } else if !member.covers(scanner, depth + 1)? {
                        return Ok(false);
                    }
                    count += 1;
                }
            }
            _ => _ = scanner.skip(depth)?,
        }
        Ok(true)
    }
}

/// The search through one part of a table.
pub struct UnknownFields<'a> {
    table: &'a Fields,
    hints: &'a Hints,
    known: Known,
    /// What has been seen of the records that had unknown fields. `sampled_rows` counts those.
    sample: sample::Members,
    sampled_rows: usize,
}

impl<'a> UnknownFields<'a> {
    pub fn new(table: &'a Fields, hints: &'a Hints) -> Self {
        let known = Known::new(&DataType::Struct(table.clone()));
        UnknownFields { table, hints, known, sample: sample::Members::default(), sampled_rows: 0 }
    }

    /// Looks through whole records, and returns how many are good.
    pub fn add(&mut self, json: &Json, bytes: &[u8]) -> usize {
        let mut rows = 0;
        json.each_object(bytes, 0, |range, _, _| {
            let scanner = || Scanner { bytes: &bytes[range.clone()], at: 0 };
            let is_good = super::object(&mut scanner(), |scanner| self.check(scanner)).is_ok();
            rows += usize::from(is_good);
            if is_good { AfterRecord::Next } else { AfterRecord::Split }
        });
        rows
    }

    /// Passes over an object, and learns from it if it is whole and has an unknown field.
    fn check(&mut self, scanner: &mut Scanner) -> Scanned<()> {
        let start = scanner.at;
        if self.known.covers(scanner, 0)? {
            return Ok(());
        }
        scanner.at = start;
        let bytes = scanner.skip(0)?;
        // A table with more columns than the limit is refused, so the rest need not be known.
        if scanner.peek().is_none() && self.sample.len() <= types::MAX_COLUMNS {
            observe_members(&mut Scanner { bytes, at: 0 }, &mut self.sample, 0, None, self.hints)?;
            self.sampled_rows += 1;
            if self.sampled_rows.is_multiple_of(SAMPLE_ROWS) {
                let merge = Merge { folds_case: false, keeps_types: true };
                self.known =
                    Known::new(&DataType::Struct(merge.fields(self.table, &self.sample.open_fields(self.hints))));
            }
        }
        Ok(())
    }

    /// Returns the fields of the records that had unknown ones.
    pub fn finish(self) -> Fields {
        self.sample.open_fields(self.hints)
    }
}

/// Returns a table's columns, with all that one record has besides.
pub fn with_fields_of(record: &[u8], table: &Fields, hints: &Hints) -> Fields {
    let mut unknown = UnknownFields::new(table, hints);
    let _ = unknown.check(&mut Scanner { bytes: record.trim_ascii(), at: 0 });
    settled(table, &unknown.finish(), false)
}
