//! Runs a function's kernel on a batch, and finds the rows on which it fails.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{AnyDictionaryArray, Array, ArrayRef, AsArray, ListArray, StructArray, UInt32Array, new_null_array};
use arrow::compute::{concat, take};
use arrow::datatypes::DataType;
use tailrace_common::{Error, Result, types};
use tailrace_expr::functions::sizes;
use tailrace_expr::{ColumnarValue, Expr, Purity, ScalarValue};
use tailrace_plan::job::Call;

use crate::batch::Batch;

/// Returns the result of a call for each row of a batch, and the rows on which it fails. The result is NULL where the
/// call's guard is false or the call fails. Unless `find_all` is set, the search ends at the first failure.
pub fn call_on_batch(call: &Call, batch: &Batch, find_all: bool) -> Result<(ArrayRef, Vec<(usize, Error)>)> {
    if let [argument] = call.args.iter().filter_map(Expr::as_column).collect::<Vec<_>>()[..]
        && let Some(coded) = batch.column(argument)?.as_any_dictionary_opt()
        && let Some(values) = call_on_dictionary(call, coded)?
    {
        return Ok((values, vec![]));
    }
    let (args, chosen) = arguments(call, batch)?;
    let mut bisection = Bisection { call, args, find_all, pieces: vec![], failures: vec![] };
    let rows = chosen.as_ref().map_or(batch.rows, |rows| rows.len());
    match (rows > 0).then(|| call.kernel.run(&bisection.args, rows)) {
        Some(Ok(values)) => bisection.pieces.push(values),
        _ => bisection.run(0..rows)?,
    }
    let mut values = match &bisection.pieces[..] {
        [whole] => whole.clone(),
        pieces => concat(&pieces.iter().map(AsRef::as_ref).collect::<Vec<_>>())?,
    };
    if let Some(chosen) = &chosen {
        let mut positions = vec![None; batch.rows];
        chosen.values().iter().zip(0..).for_each(|(row, position)| positions[*row as usize] = Some(position));
        values = take(&values, &UInt32Array::from(positions), None)?;
        bisection.failures.iter_mut().for_each(|(row, _)| *row = chosen.value(*row) as usize);
    }
    Ok((values, bisection.failures))
}

/// Returns a call's arguments for the rows that its guard lets through, and those rows if it has a guard.
fn arguments(call: &Call, batch: &Batch) -> Result<(Vec<ColumnarValue>, Option<UInt32Array>)> {
    let guard = call.guard.map(|guard| batch.column(guard)).transpose()?;
    let chosen = guard.map(|guard| UInt32Array::from_iter_values(guard.as_boolean().values().set_indices_u32()));
    let argument = |arg: &Expr| {
        let Some(slot) = arg.as_column() else { return Ok(constant(arg)) };
        let column = batch.column(slot)?;
        let column = chosen.as_ref().map_or(Ok(column.clone()), |rows| take(column, rows, None))?;
        Ok(ColumnarValue::Array(types::decoded(&column)?))
    };
    Ok((call.args.iter().map(argument).collect::<Result<_>>()?, chosen))
}

/// Returns about the bytes of a call's result, or zero if only running it can tell.
pub fn foreseen_bytes(call: &Call, batch: &Batch) -> Result<usize> {
    if !sizes::is_foreseen(&call.kernel.name) {
        return Ok(0);
    }
    let (args, chosen) = arguments(call, batch)?;
    sizes::result_bytes(&call.kernel.name, &args, chosen.map_or(batch.rows, |rows| rows.len()))
}

fn constant(arg: &Expr) -> ColumnarValue {
    ColumnarValue::Scalar(arg.as_literal().cloned().unwrap_or(ScalarValue::Null))
}

/// Computes a function of one dictionary-encoded column once for each value in the dictionary. Returns `None` if that
/// would not save work, or if the function fails on a value.
pub fn call_on_dictionary(call: &Call, coded: &dyn AnyDictionaryArray) -> Result<Option<ArrayRef>> {
    let dictionary = coded.values();
    if coded.null_count() > 0 || dictionary.len() * 2 > coded.len() || call.kernel.purity == Purity::Volatile {
        return Ok(None);
    }
    Ok(match call_on_values(call, dictionary) {
        Ok(values) if values.data_type() == dictionary.data_type() && values.null_count() == 0 => {
            Some(coded.with_values(values))
        }
        Ok(values) => Some(take(&values, coded.keys(), None)?),
        Err(_) => None,
    })
}

/// Computes a function of one column on the given values.
pub fn call_on_values(call: &Call, values: &ArrayRef) -> Result<ArrayRef> {
    let argument =
        |arg: &Expr| if arg.as_column().is_some() { ColumnarValue::Array(values.clone()) } else { constant(arg) };
    call.kernel.run(&call.args.iter().map(argument).collect::<Vec<_>>(), values.len())
}

/// Finds the rows on which a kernel fails by bisection, since a kernel only reports that some row failed. The kernel
/// gets copies of the rows: it may look at all the values that an array holds, and a slice still holds the others'.
struct Bisection<'a> {
    call: &'a Call,
    args: Vec<ColumnarValue>,
    find_all: bool,
    pieces: Vec<ArrayRef>,
    failures: Vec<(usize, Error)>,
}

impl Bisection<'_> {
    fn run(&mut self, rows: Range<usize>) -> Result<()> {
        let nulls = || new_null_array(&self.call.ty, rows.len());
        if rows.is_empty() || !(self.find_all || self.failures.is_empty()) {
            self.pieces.push(nulls());
            return Ok(());
        }
        let slice = |arg: &ColumnarValue| match arg {
            ColumnarValue::Array(values) => compacted(&values.slice(rows.start, rows.len())).map(ColumnarValue::Array),
            constant => Ok(constant.clone()),
        };
        match self.call.kernel.run(&self.args.iter().map(slice).collect::<Result<Vec<_>>>()?, rows.len()) {
            Ok(values) => self.pieces.push(values),
            Err(error) if rows.len() == 1 => {
                self.pieces.push(nulls());
                self.failures.push((rows.start, error));
            }
            Err(_) => {
                self.run(rows.start..rows.start.midpoint(rows.end))?;
                self.run(rows.start.midpoint(rows.end)..rows.end)?;
            }
        }
        Ok(())
    }
}

/// Copies an array so that its buffers hold no values of other rows, and none under a NULL.
fn compacted(values: &ArrayRef) -> Result<ArrayRef> {
    if values.data_type().is_primitive() || values.data_type().is_null() {
        return Ok(values.clone());
    }
    let rows = UInt32Array::new((0..values.len() as u32).collect(), values.nulls().cloned());
    let copy = take(values, &rows, None)?;
    Ok(match copy.data_type() {
        DataType::List(_) => {
            let (item, offsets, elements, nulls) = copy.as_list::<i32>().clone().into_parts();
            Arc::new(ListArray::try_new(item, offsets, compacted(&elements)?, nulls)?)
        }
        DataType::Struct(_) => {
            let (fields, columns, nulls) = copy.as_struct().clone().into_parts();
            let columns = columns.iter().map(compacted).collect::<Result<_>>()?;
            Arc::new(StructArray::try_new_with_length(fields, columns, nulls, copy.len())?)
        }
        _ => copy,
    })
}
