//! Comparisons of a column with a constant, applied to a chunk by SIMD kernels.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, StringArray};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::datatypes::{ArrowNativeType, DataType, Int32Type};
use tailrace_common::{Error, Result};
use tailrace_expr::{Expr, Kind, Op, ScalarValue};
use tailrace_kernels::{Lane, Mask, Selection, Simd, prefetch};

use crate::adapt::Sifting;
use crate::clock::chunks;
use crate::frame::Frame;

/// One test, for a mask of a chunk's rows or for a list of a few of a frame's.
trait Test {
    fn narrow(&self, rows: Range<usize>, mask: &mut Mask);
    fn sift(&self, rows: &mut Vec<u32>);

    /// Starts to fetch what it will read of some rows.
    fn prefetch(&self, _rows: &[u32]) {}
}

/// A loop's tests, bound to a frame, in the order that they are applied.
pub struct Tests {
    tests: Vec<(Box<dyn Test>, Option<NullBuffer>)>,
    /// If some take a selection vector, the rows of the whole frame that pass.
    passed: Option<Vec<u32>>,
    simd: Simd,
}

/// Keeps the rows that pass a test. All are tested before any is moved, so that their loads overlap.
#[inline]
fn keep(rows: &mut Vec<u32>, test: impl Fn(usize) -> bool) {
    let (passes, mut kept) = (Vec::from_iter(rows.iter().map(|row| test(*row as usize))), 0);
    for (at, passes) in passes.into_iter().enumerate() {
        rows[kept] = rows[at];
        kept += usize::from(passes);
    }
    rows.truncate(kept);
}

impl Tests {
    pub fn bind(tests: &[Expr], sifting: &Sifting, frame: &Frame, simd: Simd) -> Result<Tests> {
        let mut bound = vec![];
        for test in sifting.tests.iter().map(|at| &tests[*at]) {
            let (Kind::Op(op), Some(slot), Some(constant)) =
                (&test.kind, test.args[0].as_column(), test.args[1].as_literal())
            else {
                return Err(Error::internal("a test must compare a slot with a constant"));
            };
            let column = frame.column(slot)?;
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
        let (sifted, mut tests) = (bound.split_off(sifting.masked), Tests { tests: bound, passed: None, simd });
        if !sifted.is_empty() {
            let (mut passed, mut selection) = (vec![], Selection::default());
            for rows in chunks(frame.rows) {
                tests.select(rows.clone(), &mut selection);
                let first = passed.len();
                passed.extend(selection.rows().iter().map(|row| rows.start as u32 + row));
                // The values for the next tests arrive while these read on.
                sifted.iter().take(2).for_each(|(test, _)| test.prefetch(&passed[first..]));
            }
            for (test, nulls) in sifted {
                test.sift(&mut passed);
                nulls.iter().for_each(|nulls| keep(&mut passed, |row| nulls.is_valid(row)));
            }
            tests.passed = Some(passed);
        }
        Ok(tests)
    }

    /// Those that every row passes.
    pub fn none(simd: Simd) -> Tests {
        Tests { tests: vec![], passed: None, simd }
    }

    fn narrow(&self, at: usize, rows: &Range<usize>, mask: &mut Mask) {
        let (test, nulls) = &self.tests[at];
        test.narrow(rows.clone(), mask);
        if let Some(nulls) = nulls {
            mask.keep_bits(nulls.inner().slice(rows.start, rows.len()).bit_chunks().iter_padded());
        }
    }

    /// Which of a chunk's rows pass one test.
    pub fn alone(&self, at: usize, rows: Range<usize>) -> Mask {
        let mut mask = Mask::all(rows.len());
        self.narrow(at, &rows, &mut mask);
        mask
    }

    /// Lists the rows of a chunk that pass.
    pub fn select(&self, rows: Range<usize>, selection: &mut Selection) {
        match &self.passed {
            Some(passed) => {
                let own = passed[passed.partition_point(|row| (*row as usize) < rows.start)..].iter();
                selection.set(own.take_while(|row| (**row as usize) < rows.end).map(|row| row - rows.start as u32));
            }
            None if self.tests.is_empty() => selection.set_all(rows.len()),
            None => self.simd.select(&self.mask(rows, selection), selection),
        }
    }

    /// The same rows as a mask. It may use `selection` to find them.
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

/// The values of a fixed-width column, whatever they stand for.
pub fn values<T: ArrowNativeType>(column: &dyn Array) -> ScalarBuffer<T> {
    let data = column.to_data();
    ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
}

/// The values of a column of text or bytes.
pub fn bytes(column: &dyn Array) -> BinaryArray {
    column.as_binary_opt().cloned().unwrap_or_else(|| BinaryArray::from(column.as_string::<i32>().clone()))
}

/// Whether values are in a range, or outside it.
struct InRange<T: ArrowNativeType> {
    values: ScalarBuffer<T>,
    low: T,
    high: T,
    inside: bool,
    simd: Simd,
}

impl<T: Lane + ArrowNativeType> Test for InRange<T> {
    fn narrow(&self, rows: Range<usize>, mask: &mut Mask) {
        self.simd.keep_range(&self.values[rows], self.low, self.high, self.inside, mask);
    }

    fn sift(&self, rows: &mut Vec<u32>) {
        let values = &self.values[..];
        keep(rows, |row| ((self.low <= values[row]) & (values[row] <= self.high)) == self.inside);
    }

    fn prefetch(&self, rows: &[u32]) {
        let bytes = self.values.inner().as_slice();
        rows.iter().for_each(|row| prefetch(&bytes[*row as usize * size_of::<T>()..][..1]));
    }
}

/// A test that has no kernel is a function of the row.
impl<F: Fn(usize) -> bool> Test for F {
    fn narrow(&self, rows: Range<usize>, mask: &mut Mask) {
        mask.keep_if(|row| self(rows.start + row));
    }

    fn sift(&self, rows: &mut Vec<u32>) {
        keep(rows, self);
    }
}

/// Every comparison is a range from the least value, or its complement. NaN is in no range, so it
/// passes `>` and `>=`, as the greatest float should. `below` is the value before the constant.
fn compare<T: Lane + ArrowNativeType>(
    simd: Simd,
    column: &ArrayRef,
    op: Op,
    least: T,
    below: Option<T>,
    constant: T,
) -> Box<dyn Test> {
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

fn text_test(simd: Simd, column: &ArrayRef, text: String, equal: bool) -> Box<dyn Test> {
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
