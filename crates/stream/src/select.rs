//! Comparisons of a column with a constant, applied to a chunk by SIMD kernels.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, StringArray};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::datatypes::{ArrowNativeType, DataType, Int32Type};
use tailrace_kernels::{Lane, Mask, Simd};
use tailrace_plan::expr::{Expr, Kind, Op, ScalarValue};
use tailrace_plan::{Error, Result};

use crate::frame::Frame;

type Narrow = Box<dyn Fn(Range<usize>, &mut Mask)>;

/// A loop's tests, bound to a frame.
pub struct Tests(Vec<Narrow>);

impl Tests {
    pub fn bind(tests: &[Expr], frame: &Frame, simd: Simd) -> Result<Tests> {
        let mut bound = vec![];
        for test in tests {
            let (Kind::Op(op), Some(slot), Some(constant)) =
                (&test.kind, test.args[0].as_column(), test.args[1].as_literal())
            else {
                return Err(Error::internal("a test must compare a slot with a constant"));
            };
            let column = frame.column(slot)?;
            let integer = test.args[1].as_integer().unwrap_or_default();
            bound.push(match (constant, column.data_type()) {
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
            });
            bound.extend(column.nulls().filter(|nulls| nulls.null_count() > 0).cloned().map(valid));
        }
        Ok(Tests(bound))
    }

    /// Which of a chunk's rows pass; `None` if there are no tests.
    pub fn mask(&self, rows: Range<usize>) -> Option<Mask> {
        let mut mask = (!self.0.is_empty()).then(|| Mask::all(rows.len()))?;
        self.0.iter().for_each(|narrow| narrow(rows.clone(), &mut mask));
        Some(mask)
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

fn valid(nulls: NullBuffer) -> Narrow {
    Box::new(move |rows, mask| mask.keep_bits(nulls.inner().slice(rows.start, rows.len()).bit_chunks().iter_padded()))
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
) -> Narrow {
    let values = values::<T>(column);
    let (range, inside) = match op {
        Op::Equal | Op::NotEqual => (Some((constant, constant)), op == Op::Equal),
        Op::LessOrEqual | Op::Greater => (Some((least, constant)), op == Op::LessOrEqual),
        _ => (below.map(|below| (least, below)), op == Op::Less),
    };
    Box::new(move |rows, mask| match range {
        Some((low, high)) => simd.keep_range(&values[rows], low, high, inside, mask),
        None => mask.keep_if(|_| !inside),
    })
}

fn text_test(simd: Simd, column: &ArrayRef, text: String, equal: bool) -> Narrow {
    let Some(coded) = column.as_dictionary_opt::<Int32Type>() else {
        let texts: StringArray = column.as_string().clone();
        return Box::new(move |rows, mask| mask.keep_if(|row| (texts.value(rows.start + row) == text) == equal));
    };
    let codes = coded.keys().values().clone();
    let matches: Vec<bool> = coded.values().as_string::<i32>().iter().map(|value| value == Some(&text)).collect();
    let mut matching = (0..).zip(&matches).filter(|(_, matches)| **matches).map(|(code, _)| code);
    match (matching.next().unwrap_or(-1), matching.next()) {
        (code, None) => Box::new(move |rows, mask| simd.keep_range(&codes[rows], code, code, equal, mask)),
        // A dictionary may hold a value twice.
        _ => Box::new(move |rows, mask| {
            mask.keep_if(|row| matches.get(codes[rows.start + row] as usize) == Some(&equal))
        }),
    }
}
