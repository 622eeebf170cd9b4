//! Looks through all of a table's text for the columns and fields that its sample missed.
//!
//! A CSV file names its columns in its header. JSON must be read whole, so a large file is shared out in parts.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use arrow::datatypes::Fields;
use tailrace_common::Result;
use tailrace_plan::source::ColumnSearch;

use super::json::{Json, UnknownFields};
use super::partition::TextInput;
use super::sample::{Sample, settled};
use super::{Layout, MAX_RECORD_BYTES, TextTable, cut_lines};
use crate::formats::FileFormat;
use crate::formats::schema::{Merge, merge_parts};
use crate::io::bytes::Reopening;
use crate::io::listing::File;

const PART_BYTES: u64 = 16 << 20;
const BLOCK_BYTES: usize = 1 << 20;
/// The number of rows that the types of one CSV file's other columns are inferred from.
const SAMPLE_ROWS: usize = 2000;

/// Returns the table's columns, with all that its files have besides.
pub fn all_columns(table: &TextTable, files: &[File], search: &ColumnSearch) -> Result<Fields> {
    let is_json = table.format.get() == Some(&FileFormat::Json);
    let mut parts = vec![];
    for file in files {
        let starts = (0..if is_json { file.size_bytes } else { 1 }).step_by(PART_BYTES as usize);
        parts.extend(starts.map(|start| (file, start..start + PART_BYTES)));
    }
    // The first rows are those of the first parts, so those are read in turn.
    let rows_left = AtomicUsize::new(search.first_rows.unwrap_or(usize::MAX));
    let search =
        ColumnSearch { threads: if is_json && search.first_rows.is_some() { 1 } else { search.threads }, ..*search };
    let columns_of = |(file, range): &(&File, Range<u64>)| {
        let mut input = TextInput::file(file, table, false);
        if rows_left.load(Relaxed) == 0 {
            return Ok(Fields::empty());
        }
        input.fill_head()?;
        let layout = table.layout(input.unread(), input.ended)?;
        if let Some(json) = layout.as_json() {
            return unknown_in_json(table, json, input, range.clone(), &rows_left, &search);
        }
        let mut sample = Sample::new(table);
        if layout.names_other_columns(&table.fields) {
            sample.add_file(&mut input, table, SAMPLE_ROWS)?;
        }
        Ok(sample.columns.open_fields(&sample.hints))
    };
    let merge = Merge { folds_case: !is_json, keeps_types: false };
    let found = merge_parts(&parts, merge, &search, |part| columns_of(part).map_err(|error| error.at(part.0.name())))?;
    Ok(settled(&table.fields, &found, !is_json))
}

/// Returns the fields of the records that start in a range of a file and have some field that the table lacks.
/// A file that can only be read in order is all in its first range.
fn unknown_in_json(
    table: &TextTable,
    json: Json,
    mut input: TextInput,
    range: Range<u64>,
    rows_left: &AtomicUsize,
    search: &ColumnSearch,
) -> Result<Fields> {
    let mut position = 0;
    let mut end = range.end;
    let mut start = json.start();
    match input.plain_file().filter(|_| json.is_splittable()) {
        None if range.start > 0 => return Ok(Fields::empty()),
        None => end = u64::MAX,
        Some(_) if range.start <= start as u64 => {}
        Some(file) => {
            position = range.start - 1;
            input =
                TextInput::new(file.name(), None, Box::new(Reopening::at(&file, position, BLOCK_BYTES as u64)), table);
            start = whole(&mut input, |bytes| cut_lines(bytes, 1, json.newline()))?;
        }
    }
    let mut unknown = UnknownFields::new(&table.fields, &table.settings.hints);
    loop {
        input.consume(start);
        position += start as u64;
        if position >= end || rows_left.load(Relaxed) == 0 || search.interrupt.load(Relaxed) {
            return Ok(unknown.finish());
        }
        let target = (end - position).min(BLOCK_BYTES as u64) as usize;
        start = whole(&mut input, |bytes| json.cut(bytes, target))?;
        if start == 0 {
            return Ok(unknown.finish());
        }
        let rows = unknown.add(&json, &input.unread()[..start]);
        rows_left.update(Relaxed, Relaxed, |left| left.saturating_sub(rows));
    }
}

/// Reads until `cut` finds the end of a record, and returns that. It is zero at the end of the input, and for a record
/// past the limit, on which the query will fail.
fn whole(input: &mut TextInput, cut: impl Fn(&[u8]) -> usize) -> Result<usize> {
    let mut wanted = BLOCK_BYTES;
    loop {
        input.fill(wanted)?;
        match cut(input.unread()) {
            0 if input.ended => return Ok(input.unread().len()),
            0 if wanted <= MAX_RECORD_BYTES => wanted *= 2,
            end => return Ok(end),
        }
    }
}
