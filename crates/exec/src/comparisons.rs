//! Filters chunks of rows by comparing columns with constants, using SIMD kernels.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::datatypes::{ArrowNativeType, DataType, Int32Type};
use tailrace_common::{Error, Result};
use tailrace_expr::{Expr, Kind, Op, ScalarValue};
use tailrace_kernels::{Lane, Mask, Selection, Simd, prefetch};

use crate::batch::{Batch, chunks};
use crate::columns::values;

/// One comparison. It narrows either a mask of a chunk's rows, or a short list of a batch's rows.
trait Comparison {
    fn narrow(&self, rows: Range<usize>, mask: &mut Mask);
    fn filter_rows(&self, rows: &mut Vec<u32>);

    /// Prefetches the values of some rows.
    fn prefetch(&self, _rows: &[u32]) {}
}

/// A loop's comparisons, bound to a batch, in the order that they are applied.
pub struct Comparisons {
    tests: Vec<(Box<dyn Comparison>, Option<NullBuffer>)>,
    /// The rows of the whole batch that pass, if some comparisons work on a selection vector.
    passed: Option<Vec<u32>>,
    simd: Simd,
}

/// Keeps the rows that pass a test. All are tested before any is moved, so that their memory loads overlap.
#[inline]
fn keep(rows: &mut Vec<u32>, test: impl Fn(usize) -> bool) {
    let passes = Vec::from_iter(rows.iter().map(|row| test(*row as usize)));
    let mut kept = 0;
    for (at, passes) in passes.into_iter().enumerate() {
        rows[kept] = rows[at];
        kept += usize::from(passes);
    }
    rows.truncate(kept);
}

impl Comparisons {
    /// Binds comparisons to a batch in the given order. The first `masked` narrow a mask of each chunk when it is asked
    /// for. If there are others, all are applied to the whole batch now.
    pub fn bind(tests: &[Expr], order: &[usize], masked: usize, batch: &Batch, simd: Simd) -> Result<Comparisons> {
        let mut bound = vec![];
        for test in order.iter().map(|at| &tests[*at]) {
            let (Kind::Op(op), Some(slot), Some(constant)) =
                (&test.kind, test.args[0].as_column(), test.args[1].as_literal())
            else {
                return Err(Error::internal("a test must compare a slot with a constant"));
            };
            let column = batch.column(slot)?;
            let integer = test.args[1].as_integer().unwrap_or_default();
            let test = match (constant, column.data_type()) {
                (ScalarValue::Utf8(Some(text)), _) => text_test(simd, column, text.clone(), *op == Op::Equal),
                (&ScalarValue::Float32(Some(value)), _) => {
                    compare(simd, column, *op, f32::NEG_INFINITY, Some(value.next_down()).filter(|v| *v < value), value)
                }
                (&ScalarValue::Float64(Some(value)), _) => {
                    compare(simd, column, *op, f64::NEG_INFINITY, Some(value.next_down()).filter(|v| *v < value), value)
                }
                (_, DataType::Int32 | DataType::Date32) => {
                    compare(simd, column, *op, i32::MIN, (integer as i32).checked_sub(1), integer as i32)
                }
                _ => compare(simd, column, *op, i64::MIN, integer.checked_sub(1), integer),
            };
            bound.push((test, column.nulls().filter(|nulls| nulls.null_count() > 0).cloned()));
        }
        let unmasked = bound.split_off(masked);
        let mut tests = Comparisons { tests: bound, passed: None, simd };
        if !unmasked.is_empty() {
            let mut passed = vec![];
            let mut selection = Selection::default();
            for rows in chunks(batch.rows) {
                tests.select(rows.clone(), &mut selection);
                let first = passed.len();
                passed.extend(selection.rows().iter().map(|row| rows.start as u32 + row));
                // The values for the later comparisons are fetched while the masked ones scan the next chunk.
                unmasked.iter().take(2).for_each(|(test, _)| test.prefetch(&passed[first..]));
            }
            for (test, nulls) in unmasked {
                test.filter_rows(&mut passed);
                if let Some(nulls) = nulls {
                    keep(&mut passed, |row| nulls.is_valid(row));
                }
            }
            tests.passed = Some(passed);
        }
        Ok(tests)
    }

    /// Returns an empty list of comparisons, which every row passes.
    pub fn none(simd: Simd) -> Comparisons {
        Comparisons { tests: vec![], passed: None, simd }
    }

    fn narrow(&self, at: usize, rows: &Range<usize>, mask: &mut Mask) {
        let (test, nulls) = &self.tests[at];
        test.narrow(rows.clone(), mask);
        if let Some(nulls) = nulls {
            mask.keep_bits(nulls.inner().slice(rows.start, rows.len()).bit_chunks().iter_padded());
        }
    }

    /// Returns the rows of a chunk that pass one comparison.
    pub fn alone(&self, at: usize, rows: Range<usize>) -> Mask {
        let mut mask = Mask::all(rows.len());
        self.narrow(at, &rows, &mut mask);
        mask
    }

    /// Sets `selection` to the rows of a chunk that pass all the comparisons.
    pub fn select(&self, rows: Range<usize>, selection: &mut Selection) {
        match &self.passed {
            Some(passed) => {
                let remaining = passed[passed.partition_point(|row| (*row as usize) < rows.start)..].iter();
                selection
                    .set(remaining.take_while(|row| (**row as usize) < rows.end).map(|row| row - rows.start as u32));
            }
            None if self.tests.is_empty() => selection.set_all(rows.len()),
            None => self.simd.select(&self.mask(rows, selection), selection),
        }
    }

    /// Returns the rows of a chunk that pass, as a mask. `selection` is scratch space.
    pub fn mask(&self, rows: Range<usize>, selection: &mut Selection) -> Mask {
        if self.passed.is_some() {
            self.select(rows.clone(), selection);
            return Mask::of(selection, rows.len());
        }
        let mut mask = Mask::all(rows.len());
        (0..self.tests.len()).for_each(|at| self.narrow(at, &rows, &mut mask));
        mask
    }
}

/// Tests whether values are inside a range, or outside it.
struct InRange<T: ArrowNativeType> {
    values: ScalarBuffer<T>,
    low: T,
    high: T,
    inside: bool,
    simd: Simd,
}

impl<T: Lane + ArrowNativeType> Comparison for InRange<T> {
    fn narrow(&self, rows: Range<usize>, mask: &mut Mask) {
        self.simd.keep_range(&self.values[rows], self.low, self.high, self.inside, mask);
    }

    fn filter_rows(&self, rows: &mut Vec<u32>) {
        let values = &self.values[..];
        keep(rows, |row| ((self.low <= values[row]) & (values[row] <= self.high)) == self.inside);
    }

    fn prefetch(&self, rows: &[u32]) {
        let bytes = self.values.inner().as_slice();
        rows.iter().for_each(|row| prefetch(&bytes[*row as usize * size_of::<T>()..][..1]));
    }
}

/// A comparison that has no SIMD kernel is a function of the row.
impl<F: Fn(usize) -> bool> Comparison for F {
    fn narrow(&self, rows: Range<usize>, mask: &mut Mask) {
        mask.keep_if(|row| self(rows.start + row));
    }

    fn filter_rows(&self, rows: &mut Vec<u32>) {
        keep(rows, self);
    }
}

/// Turns a comparison into a test of a range, or of its complement. NaN is in no range, so it passes `>` and `>=`, as
/// the greatest float should. `below` is the value just before the constant.
fn compare<T: Lane + ArrowNativeType>(
    simd: Simd,
    column: &ArrayRef,
    op: Op,
    least: T,
    below: Option<T>,
    constant: T,
) -> Box<dyn Comparison> {
    let values = values::<T>(column);
    let (range, inside) = match op {
        Op::Equal | Op::NotEqual => (Some((constant, constant)), op == Op::Equal),
        Op::LessOrEqual | Op::Greater => (Some((least, constant)), op == Op::LessOrEqual),
        _ => (below.map(|below| (least, below)), op == Op::Less),
    };
    match range {
        Some((low, high)) => Box::new(InRange { values, low, high, inside, simd }),
        None => Box::new(move |_| !inside),
    }
}

fn text_test(simd: Simd, column: &ArrayRef, text: String, equal: bool) -> Box<dyn Comparison> {
    let Some(coded) = column.as_dictionary_opt::<Int32Type>() else {
        let texts: StringArray = column.as_string().clone();
        return Box::new(move |row| (texts.value(row) == text) == equal);
    };
    let codes = coded.keys().values().clone();
    let matches: Vec<bool> = coded.values().as_string::<i32>().iter().map(|value| value == Some(&text)).collect();
    let mut matching = (0..).zip(&matches).filter(|(_, matches)| **matches).map(|(code, _)| code);
    match (matching.next().unwrap_or(-1), matching.next()) {
        (code, None) => Box::new(InRange { values: codes, low: code, high: code, inside: equal, simd }),
        // A dictionary may hold a value twice.
        _ => Box::new(move |row: usize| matches.get(codes[row] as usize) == Some(&equal)),
    }
}
