//! Columns that are decoded one at a time, in which some values may turn out to be unreadable.
//!
//! Each column keeps a place for every row, so that the columns line up. The bad rows are taken out at the end.

use std::collections::BTreeMap;

use arrow::array::{Array, ArrayRef, BooleanArray, UInt32Array, new_null_array};
use arrow::compute::{filter, interleave, take};
use arrow::datatypes::{DataType, FieldRef};
use tailrace_common::text::time::EpochUnit;
use tailrace_common::text::write_json_string;
use tailrace_common::{Error, ErrorKind, Result};
use tailrace_plan::source::{BadRow, Coverage, Decoded, Extent, ScanRequest};

use super::infer::Hints;
use super::text::Lines;

/// A column's values, and the error of each row whose value could not be read.
pub struct CheckedColumn {
    pub values: ArrayRef,
    pub errors: BTreeMap<usize, Error>,
}

impl From<ArrayRef> for CheckedColumn {
    fn from(values: ArrayRef) -> CheckedColumn {
        CheckedColumn { values, errors: BTreeMap::new() }
    }
}

impl CheckedColumn {
    pub fn nulls(ty: &DataType, rows: usize) -> CheckedColumn {
        new_null_array(ty, rows).into()
    }

    /// Returns a column with a row for each pick, which is the position of a source and a row in that source.
    pub fn interleave(sources: &[&CheckedColumn], picks: &[(usize, usize)]) -> Result<CheckedColumn> {
        let first = picks.first().map_or(0, |(source, _)| *source);
        let values = match picks.iter().enumerate().all(|(row, pick)| *pick == (first, row)) {
            true => sources[first].values.slice(0, picks.len()),
            false => interleave(&Vec::from_iter(sources.iter().map(|source| source.values.as_ref())), picks)?,
        };
        let error =
            |(row, (source, from)): (usize, &(usize, usize))| Some((row, sources[*source].errors.get(from)?.clone()));
        let has_errors = sources.iter().any(|source| !source.errors.is_empty());
        let errors = if has_errors { picks.iter().enumerate().filter_map(error).collect() } else { BTreeMap::new() };
        Ok(CheckedColumn { values, errors })
    }
}

/// Takes out the rows that have an error in some column. The `line` of a bad row is its number among all `rows`.
pub fn without_bad_rows<'a>(
    columns: impl IntoIterator<Item = (&'a FieldRef, CheckedColumn)>,
    rows: usize,
) -> Result<Decoded> {
    let mut errors = BTreeMap::new();
    let mut arrays = vec![];
    for (field, column) in columns {
        for (row, error) in column.errors {
            errors.entry(row).or_insert((field, error));
        }
        arrays.push(column.values);
    }
    if !errors.is_empty() {
        let is_good = BooleanArray::from_iter((0..rows).map(|row| Some(!errors.contains_key(&row))));
        arrays = arrays.iter().map(|array| filter(array, &is_good)).collect::<Result<_, _>>()?;
    }
    let bad_row = |(bad_before, (row, (field, error))): (usize, (usize, (&FieldRef, Error)))| BadRow {
        position: row - bad_before,
        extent: Extent { bytes: 0..0, line: row as u32 },
        column: Some(field.name().clone()),
        error,
        fatal: false,
    };
    let bad = Vec::from_iter(errors.into_iter().enumerate().map(bad_row));
    Ok(Decoded { columns: arrays, rows: rows - bad.len(), bad, ..Decoded::default() })
}

/// Reads a column by the rules of JSON.
///
/// Binary formats use this for values that are of another kind than their column, such as a string in a column of
/// numbers. Those then convert, or fail to, just as they do in every other input.
pub struct JsonColumn {
    lines: Lines,
    /// What stands before the value in each line: a brace, the column's name and a colon.
    prefix: Vec<u8>,
}

impl JsonColumn {
    pub fn new(field: &FieldRef, hints: &Hints, request: &ScanRequest) -> JsonColumn {
        let request = ScanRequest { columns: vec![0], coverage: Coverage::Named, ..request.clone() };
        let mut prefix = vec![b'{'];
        write_json_string(field.name().as_bytes(), &mut prefix);
        prefix.push(b':');
        JsonColumn { lines: Lines::new([field.clone()].into(), hints.clone(), request), prefix }
    }

    /// Returns the unit of the numbers in a column of timestamps, once its first values have settled that.
    pub fn epoch_unit(&self) -> Option<EpochUnit> {
        self.lines.epoch_unit(0)
    }

    /// Reads the values that `write` appends as JSON. If it fails with an error of the kind `Data`, the row gets that.
    pub fn read(&self, rows: usize, mut write: impl FnMut(usize, &mut Vec<u8>) -> Result<()>) -> Result<CheckedColumn> {
        let mut bytes = vec![];
        let mut errors = BTreeMap::new();
        for row in 0..rows {
            bytes.extend(&self.prefix);
            let start = bytes.len();
            match write(row, &mut bytes) {
                Err(error) if error.kind() == ErrorKind::Data => {
                    errors.insert(row, error);
                    bytes.splice(start.., *b"null");
                }
                written => written?,
            }
            bytes[start..].iter_mut().filter(|byte| **byte == b'\n').for_each(|byte| *byte = b' ');
            bytes.extend(b"}\n");
        }
        let Decoded { mut columns, text, bad, .. } = self.lines.decode(bytes)?;
        let mut values = columns.remove(0);
        if !bad.is_empty() {
            let mut positions = vec![None; rows];
            for (position, extent) in (0..).zip(text.unwrap_or_default().rows) {
                positions[extent.line as usize] = Some(position);
            }
            values = take(&values, &UInt32Array::from(positions), None)?;
            errors.extend(bad.into_iter().map(|bad| (bad.extent.line as usize, bad.error)));
        }
        Ok(CheckedColumn { values, errors })
    }
}
