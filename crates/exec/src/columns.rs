//! Reads and builds the Arrow arrays that operators and accumulators share.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, ListArray};
use arrow::buffer::{OffsetBuffer, ScalarBuffer};
use arrow::datatypes::{ArrowNativeType, DataType, Field, Float64Type, Int64Type};
use tailrace_common::{Error, Result, types};
use tailrace_expr::functions::order::float_ordinal;

/// Returns the raw values of a fixed-width column, whatever its logical type.
pub fn values<T: ArrowNativeType>(column: &dyn Array) -> ScalarBuffer<T> {
    let data = column.to_data();
    ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
}

/// Returns a column of text or bytes as bytes.
pub fn bytes(column: &dyn Array) -> BinaryArray {
    column.as_binary_opt().cloned().unwrap_or_else(|| BinaryArray::from(column.as_string::<i32>().clone()))
}

/// Returns a word for each row that compares as its value does, and whether unequal values always have unequal words.
/// The word of a NULL is arbitrary.
pub fn words(column: &ArrayRef) -> Result<(ScalarBuffer<i64>, bool)> {
    let prefix = |text: Option<&[u8]>| {
        let mut word = [0; 8];
        let text = text.unwrap_or_default();
        word[..text.len().min(8)].copy_from_slice(&text[..text.len().min(8)]);
        i64::from_be_bytes(word) ^ i64::MIN
    };
    Ok(match column.data_type() {
        DataType::Int64 | DataType::Timestamp(..) => (values(column), true),
        DataType::Int32 | DataType::Date32 => {
            (values::<i32>(column).iter().map(|value| i64::from(*value)).collect(), true)
        }
        DataType::Int8 | DataType::Int16 | DataType::Boolean => {
            (values(&types::recast(column, &DataType::Int64)?), true)
        }
        DataType::Float32 | DataType::Float64 => {
            let doubles = types::recast(column, &DataType::Float64)?;
            (doubles.as_primitive::<Float64Type>().unary::<_, Int64Type>(float_ordinal).into_parts().1, true)
        }
        DataType::Decimal128(digits, _) => {
            let clamp = |value: &i128| (*value).clamp(i64::MIN.into(), i64::MAX.into()) as i64;
            (values::<i128>(column).iter().map(clamp).collect(), *digits <= 18)
        }
        DataType::Utf8 | DataType::Binary => (bytes(column).iter().map(prefix).collect(), false),
        _ => (vec![0; column.len()].into(), false),
    })
}

/// Returns the memory that a column's rows take, including the array's own overhead.
pub fn column_bytes(column: &dyn Array) -> usize {
    const ARRAY_BYTES: usize = 128;
    ARRAY_BYTES + types::rows_bytes(column)
}

/// Builds a column of lists of integers.
pub fn integer_lists<I: IntoIterator<Item = i64>>(each: impl Iterator<Item = I>) -> ArrayRef {
    Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(each.map(|list| Some(list.into_iter().map(Some)))))
}

/// Reads the lists that [`integer_lists`] built.
pub fn read_integer_lists(lists: &ArrayRef) -> impl Iterator<Item = &[i64]> {
    let lists = lists.as_list::<i32>();
    let values = lists.values().as_primitive::<Int64Type>().values();
    lists.offsets().windows(2).map(|ends| &values[ends[0] as usize..ends[1] as usize])
}

/// Builds a column of lists from all their values and the length of each.
pub fn lists(values: ArrayRef, lengths: Vec<usize>) -> Result<ArrayRef> {
    let field = Arc::new(Field::new_list_field(values.data_type().clone(), true));
    Ok(Arc::new(ListArray::try_new(
        field,
        OffsetBuffer::try_from_lengths(lengths).map_err(|_| too_many())?,
        values,
        None,
    )?))
}

/// Returns the error for lists that are too long for an Arrow array.
pub fn too_many() -> Error {
    Error::data("an aggregate keeps more than two billion values or bytes")
        .hint("use a shorter window, or an APPROX_ aggregate")
}
