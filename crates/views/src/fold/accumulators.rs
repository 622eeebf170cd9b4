//! Connects the retractable accumulators of `tailrace-exec` to the encoding of rows.

use arrow::array::ArrayRef;
use tailrace_common::Result;
use tailrace_exec::accumulators::retractable::{Output, Retractable, Value};
use tailrace_expr::aggregate::Accumulator;
use tailrace_expr::functions::order::{float_of_ordinal, float_ordinal};

use crate::row::{self, END, NULL, OPEN, Row, put_integer, put_text};
use crate::{Diff, codec};

impl Value for Row {
    type Borrowed = [u8];

    #[inline]
    fn owned(value: &[u8]) -> Row {
        Row::new(value)
    }

    #[inline]
    fn size_bytes(value: &[u8]) -> usize {
        Row::size_bytes(value)
    }

    #[inline]
    fn integer(value: &[u8]) -> i128 {
        row::integer(value).unwrap_or(0)
    }

    #[inline]
    fn float(value: &[u8]) -> f64 {
        float_of_ordinal(row::integer(value).unwrap_or(0) as i64)
    }

    fn pack(args: &[&[u8]]) -> Row {
        Row::new(&args.concat())
    }

    fn unpack(packed: &[&Row], accumulator: &Accumulator) -> Result<Vec<ArrayRef>> {
        let types = Vec::from_iter(accumulator.args.iter().map(|arg| arg.ty.clone()).enumerate());
        codec::decode(packed.iter().map(|row| &row[..]), &types)
    }
}

/// The states of a list of accumulators, for one group or one frame.
pub struct AccumulatorStates(Box<[Retractable<Row>]>);

impl AccumulatorStates {
    pub fn new(accumulators: &[Accumulator]) -> AccumulatorStates {
        AccumulatorStates(accumulators.iter().map(Retractable::new).collect())
    }

    /// Adds `diff` copies of the row that has these `columns`, or retracts them if that is negative. Returns by how
    /// many bytes the states have grown.
    pub fn update(&mut self, accumulators: &[Accumulator], columns: &[&[u8]], diff: Diff) -> isize {
        let column = |index: usize| Some(columns[index]).filter(|value| !row::is_null(value));
        self.0.iter_mut().zip(accumulators).map(|(state, accumulator)| state.update(accumulator, column, diff)).sum()
    }

    /// Returns about how much memory the states take before they hold any value.
    pub fn fixed_bytes(accumulators: &[Accumulator]) -> usize {
        accumulators.iter().map(Retractable::<Row>::fixed_bytes).sum()
    }

    /// Appends the result of each accumulator to a row.
    pub fn encode(&self, accumulators: &[Accumulator], out: &mut Vec<u8>) {
        for (state, accumulator) in self.0.iter().zip(accumulators) {
            match state.output(accumulator) {
                Output::Integer(number) => put_integer(number, out),
                Output::Float(number) => put_integer(float_ordinal(number).into(), out),
                Output::Value(Some(value)) => out.extend_from_slice(value),
                Output::Bytes(Some(bytes)) => put_text(&bytes, out),
                Output::Value(None) | Output::Bytes(None) => out.push(NULL),
                Output::Array(values) => {
                    out.push(OPEN);
                    values.iter().for_each(|value| out.extend_from_slice(value));
                    out.push(END);
                }
            }
        }
    }
}
