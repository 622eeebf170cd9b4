//! Packs intervals into Parquet's twelve bytes, since Arrow's writer takes no INTERVAL.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeBinaryBuilder, RecordBatch, UInt32Array, make_array};
use arrow::datatypes::{DataType, Field, IntervalMonthDayNano, IntervalMonthDayNanoType, Schema};
use tailrace_common::text::interval;
use tailrace_common::{Error, Result, types};

pub const PACKED: DataType = DataType::FixedSizeBinary(12);

/// Returns a batch in a schema that has bytes in the place of its intervals.
pub fn pack_intervals(batch: &RecordBatch, schema: &Schema) -> Result<RecordBatch> {
    // A copy holds only the values of its own rows, where a slice of lists holds those of other rows too.
    let all = UInt32Array::from_iter_values(0..batch.num_rows() as u32);
    let column = |(column, field): (&ArrayRef, &Arc<Field>)| {
        packed(&arrow::compute::take(column, &all, None)?, field.data_type())
    };
    let columns = batch.columns().iter().zip(schema.fields()).map(column).collect::<Result<_>>()?;
    types::named_batch(schema.fields().clone(), columns, batch.num_rows())
}

/// Returns an array as the type `to`, which has bytes in the place of its intervals.
fn packed(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let fields = match to {
        _ if array.data_type() == to => return Ok(array.clone()),
        DataType::Struct(fields) => &fields[..],
        DataType::List(field) | DataType::Map(field, _) => std::slice::from_ref(field),
        _ => {
            let mut bytes = FixedSizeBinaryBuilder::with_capacity(array.len(), 12);
            for value in array.as_primitive::<IntervalMonthDayNanoType>() {
                match value {
                    Some(value) => bytes
                        .append_value(words(value).ok_or_else(|| unfit(value))?.map(u32::to_le_bytes).as_flattened())?,
                    None => bytes.append_null(),
                }
            }
            return Ok(Arc::new(bytes.finish()));
        }
    };
    let data = array.to_data();
    let children = data.child_data().iter().zip(fields);
    let children = children.map(|(child, field)| Ok(packed(&make_array(child.clone()), field.data_type())?.to_data()));
    let children = children.collect::<Result<_>>()?;
    Ok(make_array(data.into_builder().data_type(to.clone()).child_data(children).build()?))
}

/// Returns the months, days and milliseconds of an interval. Whole days leave the milliseconds only if they must.
fn words(interval: IntervalMonthDayNano) -> Option<[u32; 3]> {
    const DAY_MILLIS: i64 = types::DAY_NANOS / 1_000_000;
    let mut days = i64::from(interval.days);
    let mut millis = interval.nanoseconds / 1_000_000;
    if days < 0 || i32::try_from(millis).is_err() || millis < 0 {
        days += millis.div_euclid(DAY_MILLIS);
        millis = millis.rem_euclid(DAY_MILLIS);
    }
    let words = [interval.months.try_into().ok()?, days.try_into().ok()?, millis.try_into().ok()?];
    (interval.nanoseconds % 1_000_000 == 0).then_some(words)
}

fn unfit(value: IntervalMonthDayNano) -> Error {
    Error::data(format!(
        "Parquet has no INTERVAL that is negative or finer than a millisecond, as '{}' is",
        interval::show(value)
    ))
    .hint("cast it to TEXT, or write extract(epoch FROM ...)")
}
