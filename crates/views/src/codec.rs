//! Converts between Arrow columns and rows. A float is stored as its ordinal, so -0.0 equals 0.0 and all NaNs are
//! equal.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{BooleanBuffer, NullBuffer, OffsetBuffer};
use arrow::datatypes::*;
use tailrace_common::{Error, Result, types};
use tailrace_expr::Expr;
use tailrace_expr::functions::order::{float_of_ordinal, float_ordinal};

use crate::row::{self, END, NULL, OPEN, Row, put_integer, put_text};

type Write<'a> = Box<dyn Fn(usize, &mut Vec<u8>) + 'a>;

/// Refuses a type that a row cannot hold.
pub fn check(ty: &DataType) -> Result<()> {
    match ty {
        DataType::List(item) => check(item.data_type()),
        DataType::Struct(fields) => fields.iter().try_for_each(|field| check(field.data_type())),
        _ if types::is_scalar(ty) || ty.is_null() => Ok(()),
        _ => Err(Error::unsupported(format!("keeping a value of {}", types::name(ty)))),
    }
}

/// Calls `take` with each of the first `rows` rows of `columns`. Text must not be dictionary-encoded.
pub fn encode(columns: &[ArrayRef], rows: usize, mut take: impl FnMut(&[u8])) -> Result<()> {
    let (writers, mut bytes) = (columns.iter().map(|column| writer(column)).collect::<Result<Vec<_>>>()?, vec![]);
    for row in 0..rows {
        bytes.clear();
        writers.iter().for_each(|write| write(row, &mut bytes));
        take(&bytes);
    }
    Ok(())
}

/// Encodes literal expressions as a row.
pub fn constants<'a>(literals: impl IntoIterator<Item = &'a Expr>) -> Result<Row> {
    let mut bytes = vec![];
    for literal in literals {
        let value = literal.as_literal().ok_or_else(|| Error::internal("a constant is none"))?;
        writer(&value.to_array().map_err(Error::internal)?)?(0, &mut bytes);
    }
    Ok(Row::new(&bytes))
}

fn writer(array: &dyn Array) -> Result<Write<'_>> {
    macro_rules! each {
        ($type:ty, $number:expr) => {{
            let values = array.as_primitive::<$type>().values();
            Box::new(move |row, out| put_integer($number(values[row]).into(), out))
        }};
    }
    let write: Write = match array.data_type() {
        DataType::Null => Box::new(|_, out| out.push(NULL)),
        DataType::Boolean => Box::new(move |row, out| put_integer(array.as_boolean().value(row).into(), out)),
        DataType::Int8 => each!(Int8Type, i8::from),
        DataType::Int16 => each!(Int16Type, i16::from),
        DataType::Int32 => each!(Int32Type, i32::from),
        DataType::Int64 => each!(Int64Type, i64::from),
        DataType::Date32 => each!(Date32Type, i32::from),
        DataType::Decimal128(..) => each!(Decimal128Type, i128::from),
        DataType::Timestamp(TimeUnit::Microsecond, _) => each!(TimestampMicrosecondType, i64::from),
        DataType::Timestamp(TimeUnit::Nanosecond, _) => each!(TimestampNanosecondType, i64::from),
        DataType::Float32 => each!(Float32Type, |value: f32| float_ordinal(value.into())),
        DataType::Float64 => each!(Float64Type, float_ordinal),
        DataType::Interval(IntervalUnit::MonthDayNano) => Box::new(move |row, out| {
            let value = array.as_primitive::<IntervalMonthDayNanoType>().value(row);
            out.push(OPEN);
            [value.months.into(), value.days.into(), value.nanoseconds.into()]
                .into_iter()
                .for_each(|part| put_integer(part, out));
            out.push(END);
        }),
        DataType::Utf8 => {
            let texts = array.as_string::<i32>();
            Box::new(move |row, out| put_text(texts.value(row).as_bytes(), out))
        }
        DataType::Binary => {
            let values = array.as_binary::<i32>();
            Box::new(move |row, out| put_text(values.value(row), out))
        }
        DataType::List(_) => {
            let lists = array.as_list::<i32>();
            let element = writer(lists.values())?;
            Box::new(move |row, out| {
                out.push(OPEN);
                (lists.offsets()[row]..lists.offsets()[row + 1]).for_each(|at| element(at as usize, out));
                out.push(END);
            })
        }
        DataType::Struct(_) => {
            let fields = array.as_struct().columns().iter().map(|field| writer(field)).collect::<Result<Vec<_>>>()?;
            Box::new(move |row, out| {
                out.push(OPEN);
                fields.iter().for_each(|field| field(row, out));
                out.push(END);
            })
        }
        other => return Err(Error::unsupported(format!("keeping a value of {}", types::name(other)))),
    };
    Ok(match array.nulls().filter(|nulls| nulls.null_count() > 0) {
        Some(nulls) => Box::new(move |row, out| if nulls.is_null(row) { out.push(NULL) } else { write(row, out) }),
        None => write,
    })
}

/// Decodes the `wanted` columns of `rows`, each of which is given by its position and its type.
pub fn decode<'a>(rows: impl Iterator<Item = &'a [u8]>, wanted: &[(usize, DataType)]) -> Result<Vec<ArrayRef>> {
    let Some(last) = wanted.iter().map(|(position, _)| *position).max() else { return Ok(vec![]) };
    let is_wanted = |position: usize| wanted.iter().any(|(column, _)| *column == position);
    let room = |position| is_wanted(position).then(|| Vec::with_capacity(rows.size_hint().0));
    let mut values: Vec<Option<Vec<&[u8]>>> = (0..=last).map(room).collect();
    for row in rows {
        for (column, value) in values.iter_mut().zip(row::values(row)) {
            if let Some(column) = column {
                column.push(value);
            }
        }
    }
    wanted.iter().map(|(position, ty)| column(values[*position].as_deref().unwrap_or_default(), ty)).collect()
}

fn column(values: &[&[u8]], ty: &DataType) -> Result<ArrayRef> {
    const MOST_BYTES: usize = i32::MAX as usize;
    let nulls = || {
        Some(NullBuffer::new(BooleanBuffer::collect_bool(values.len(), |at| !row::is_null(values[at]))))
            .filter(|nulls| nulls.null_count() > 0)
    };
    macro_rules! each {
        ($type:ty, $native:expr) => {{
            let numbers: Vec<_> = values.iter().map(|value| row::integer(value).unwrap_or(0)).map($native).collect();
            Arc::new(PrimitiveArray::<$type>::new(numbers.into(), nulls()).with_data_type(ty.clone()))
        }};
    }
    Ok(match ty {
        DataType::Boolean => {
            Arc::new(values.iter().map(|value| Some(row::integer(value)? != 0)).collect::<BooleanArray>())
        }
        DataType::Int8 => each!(Int8Type, |number| number as i8),
        DataType::Int16 => each!(Int16Type, |number| number as i16),
        DataType::Int32 => each!(Int32Type, |number| number as i32),
        DataType::Int64 => each!(Int64Type, |number| number as i64),
        DataType::Date32 => each!(Date32Type, |number| number as i32),
        DataType::Decimal128(..) => each!(Decimal128Type, |number| number),
        DataType::Timestamp(TimeUnit::Microsecond, _) => each!(TimestampMicrosecondType, |number| number as i64),
        DataType::Timestamp(..) => each!(TimestampNanosecondType, |number| number as i64),
        DataType::Float32 => each!(Float32Type, |number| float_of_ordinal(number as i64) as f32),
        DataType::Float64 => each!(Float64Type, |number| float_of_ordinal(number as i64)),
        DataType::Interval(_) => {
            let interval = |value: &&[u8]| {
                let mut parts = row::elements(value).filter_map(row::integer);
                Some(IntervalMonthDayNano::new(parts.next()? as i32, parts.next()? as i32, parts.next()? as i64))
            };
            Arc::new(values.iter().map(interval).collect::<IntervalMonthDayNanoArray>())
        }
        DataType::Utf8 | DataType::Binary => {
            let size_bytes = values.iter().map(|value| value.len()).sum();
            if size_bytes > MOST_BYTES {
                return Err(Error::data("one batch of a column has more than 2 GB of text"));
            }
            // Few texts have an escape, so one search through all of them usually proves that there is none.
            let mut bytes = Vec::with_capacity(size_bytes);
            values.iter().for_each(|value| bytes.extend_from_slice(row::escaped(value)));
            let bytes: BinaryArray = if row::has_escape(&bytes) {
                values.iter().map(|value| row::text(value)).collect()
            } else {
                let offsets = OffsetBuffer::from_lengths(values.iter().map(|value| row::escaped(value).len()));
                BinaryArray::try_new(offsets, bytes.into(), nulls())?
            };
            if *ty == DataType::Utf8 { Arc::new(StringArray::try_from_binary(bytes)?) } else { Arc::new(bytes) }
        }
        DataType::List(item) => {
            let offsets = OffsetBuffer::from_lengths(values.iter().map(|value| row::elements(value).count()));
            let elements: Vec<&[u8]> = values.iter().flat_map(|value| row::elements(value)).collect();
            Arc::new(ListArray::try_new(item.clone(), offsets, column(&elements, item.data_type())?, nulls())?)
        }
        DataType::Struct(fields) => {
            let field = |(index, field): (usize, &FieldRef)| {
                let field_values: Vec<&[u8]> =
                    values.iter().map(|value| row::elements(value).nth(index).unwrap_or(&[NULL])).collect();
                column(&field_values, field.data_type())
            };
            let columns = fields.iter().enumerate().map(field).collect::<Result<_>>()?;
            Arc::new(StructArray::try_new_with_length(fields.clone(), columns, nulls(), values.len())?)
        }
        _ => new_null_array(ty, values.len()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns columns whose values are in ascending order.
    fn ascending() -> Vec<ArrayRef> {
        let wide = [i128::MIN / 2, -65_537, -65_536, -257, -256, -2, -1, 0, 1, 255, 256, i128::MAX / 2];
        let floats = [f64::NEG_INFINITY, -1e300, -5e-324, 0.0, 5e-324, 1.5, f64::INFINITY, f64::NAN];
        let lists = [Some(vec![]), Some(vec![Some(0)]), Some(vec![Some(0), None]), Some(vec![None]), None];
        vec![
            Arc::new(wide.map(Some).into_iter().chain([None]).collect::<Decimal128Array>()),
            Arc::new(Float64Array::from(floats.to_vec())),
            Arc::new(StringArray::from(vec![
                "",
                "\0",
                "\0\0",
                "\u{1}",
                "\u{2}",
                "a",
                "a\0",
                "a text too long to be inline",
            ])),
            Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(lists)),
        ]
    }

    #[test]
    fn rows_keep_their_values_and_their_order() {
        for column in ascending() {
            let mut rows = vec![];
            encode(&[column.clone(), column.clone()], column.len(), |row| rows.push(Row::new(row))).unwrap();
            assert!(rows.windows(2).all(|pair| pair[0] < pair[1] && row::compare(&pair[0], &pair[1]).is_lt()));
            let decoded = decode(rows.iter().map(|row| &**row), &[(1, column.data_type().clone())]).unwrap();
            assert_eq!(decoded[0].to_data(), column.to_data());
        }
    }
}
