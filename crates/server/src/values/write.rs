//! Writes values for a client, as PostgreSQL's text or in its binary format.

use arrow::array::{Array, AsArray};
use arrow::buffer::NullBuffer;
use arrow::datatypes::*;
use tailrace_common::text::postgres::array;
use tailrace_common::text::postgres::binary::{EPOCH_DAYS, EPOCH_MICROS, write_numeric};
use tailrace_common::text::{Show, show};

use super::oid_of;

/// Writes the values of one column.
pub struct Writer<'a> {
    value: Show<'a>,
    nulls: Option<NullBuffer>,
}

impl<'a> Writer<'a> {
    pub fn new(array: &'a dyn Array, is_binary: bool) -> Writer<'a> {
        Writer { value: if is_binary { binary(array) } else { text(array) }, nulls: array.logical_nulls() }
    }

    /// Appends a row's value. Returns false, and appends nothing, if it is NULL.
    pub fn write(&self, row: usize, out: &mut Vec<u8>) -> bool {
        let is_valid = self.nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
        if is_valid {
            (self.value)(row, out);
        }
        is_valid
    }

    /// Appends a row's value after its length, which is -1 for NULL.
    pub fn write_with_length(&self, row: usize, out: &mut Vec<u8>) {
        out.extend((-1i32).to_be_bytes());
        let start = out.len();
        if self.write(row, out) {
            let length = (out.len() - start) as i32;
            out[start - 4..start].copy_from_slice(&length.to_be_bytes());
        }
    }
}

/// Returns a writer that appends Tailrace's text for a value, and then calls `change` with the position of its start.
fn respelt(array: &dyn Array, change: fn(&mut Vec<u8>, usize)) -> Show<'_> {
    let plain = show(array);
    Box::new(move |row, out| {
        let start = out.len();
        plain(row, out);
        change(out, start);
    })
}

fn text(array: &dyn Array) -> Show<'_> {
    match array.data_type() {
        DataType::Boolean => respelt(array, |out, start| out.truncate(start + 1)),
        DataType::Float32 | DataType::Float64 => respelt(array, float),
        DataType::Timestamp(_, Some(_)) => respelt(array, |out, _| cut(out, b":00")),
        DataType::List(item) if !item.data_type().is_nested() => {
            let lists = array.as_list::<i32>();
            let elements = Writer::new(lists.values(), false);
            Box::new(move |row, out| {
                out.push(b'{');
                for index in lists.offsets()[row]..lists.offsets()[row + 1] {
                    let start = out.len();
                    if elements.write(index as usize, out) {
                        array::quote(out, start)
                    } else {
                        out.extend(b"NULL")
                    }
                    out.push(b',');
                }
                cut(out, b",");
                out.push(b'}');
            })
        }
        _ => show(array),
    }
}

/// Removes `suffix` from the end of the output, if it is there.
fn cut(out: &mut Vec<u8>, suffix: &[u8]) {
    out.truncate(out.strip_suffix(suffix).map_or(out.len(), <[u8]>::len));
}

/// Respells the float at `start` as PostgreSQL would: `1.0` becomes `1`, and `1e-7` and `1e20` become `1e-07` and
/// `1e+20`.
fn float(out: &mut Vec<u8>, start: usize) {
    let Some(exponent) = out[start..].iter().position(|byte| *byte == b'e').map(|at| start + at + 1) else {
        return cut(out, b".0");
    };
    if out[exponent] != b'-' {
        out.insert(exponent, b'+');
    }
    if out.len() == exponent + 2 {
        out.insert(exponent + 1, b'0');
    }
}

fn binary(array: &dyn Array) -> Show<'_> {
    macro_rules! each {
        ($type:ty, |$value:ident| $($number:expr),+) => {{
            let values = array.as_primitive::<$type>().values();
            Box::new(move |row, out: &mut Vec<u8>| {
                let $value = values[row];
                $(out.extend($number.to_be_bytes());)+
            })
        }};
    }
    match array.data_type() {
        DataType::Boolean => Box::new(move |row, out| out.push(array.as_boolean().value(row).into())),
        DataType::Int8 => each!(Int8Type, |v| i16::from(v)),
        DataType::Int16 => each!(Int16Type, |v| v),
        DataType::Int32 => each!(Int32Type, |v| v),
        DataType::Int64 => each!(Int64Type, |v| v),
        DataType::Float32 => each!(Float32Type, |v| v),
        DataType::Float64 => each!(Float64Type, |v| v),
        DataType::Date32 => each!(Date32Type, |v| v.saturating_sub(EPOCH_DAYS)),
        DataType::Timestamp(TimeUnit::Microsecond, _) => {
            each!(TimestampMicrosecondType, |v| v.saturating_sub(EPOCH_MICROS))
        }
        DataType::Timestamp(TimeUnit::Nanosecond, _) => {
            each!(TimestampNanosecondType, |v| v.div_euclid(1000) - EPOCH_MICROS)
        }
        DataType::Interval(IntervalUnit::MonthDayNano) => {
            each!(IntervalMonthDayNanoType, |v| v.nanoseconds / 1000, v.days, v.months)
        }
        DataType::Decimal128(..) => respelt(array, |out, start| write_numeric(&out.split_off(start), out)),
        DataType::Binary => Box::new(move |row, out| out.extend(array.as_binary::<i32>().value(row))),
        DataType::List(item) if !item.data_type().is_nested() => {
            let lists = array.as_list::<i32>();
            let oid = oid_of(item.data_type()) as i32;
            let elements = Writer::new(lists.values(), true);
            Box::new(move |row, out| {
                let (start, end) = (lists.offsets()[row], lists.offsets()[row + 1]);
                // The header has the number of dimensions, whether there may be NULLs, the elements' type, and each
                // dimension's length and first index.
                let header: &[i32] = if start == end { &[0, 0, oid] } else { &[1, 1, oid, end - start, 1] };
                out.extend(header.iter().flat_map(|word| word.to_be_bytes()));
                (start..end).for_each(|index| elements.write_with_length(index as usize, out));
            })
        }
        _ => show(array),
    }
}
