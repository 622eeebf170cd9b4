//! Converts decoded Avro values to the type that their column is declared with.
//!
//! Values of the column's own kind are converted as whole arrays, and mostly need no copy. Any others, such as a map in
//! a TEXT column, are converted by the rules of JSON. So is a batch with a value that does not fit, which finds its
//! row.

use std::sync::Arc;

use arrow::array::*;
use arrow::compute::{is_null, nullif, take};
use arrow::datatypes::{DataType, FieldRef, Int32Type, Int64Type};
use tailrace_common::text::{ColumnReader, Spelling};
use tailrace_common::{Result, types};
use tailrace_expr::functions::cast;
use tailrace_plan::source::ScanRequest;

use super::schema::{Kind, Logical};
use super::values::Values;
use crate::formats::checked::{CheckedColumn, JsonColumn};
use crate::formats::infer::Hints;
use crate::formats::infinity::FINITE_DAYS;
use crate::formats::message::connect::{Converter, Encoding};

/// Reads one column of a table from Avro values.
pub struct AvroColumn {
    pub field: FieldRef,
    pub json: JsonColumn,
    /// Present if Kafka Connect's encodings apply, as they do in Debezium's events.
    connect: Option<Converter>,
    /// Whether the table has a `timestamp_format`, which comes before any other reading of a number or a string.
    has_pattern: bool,
}

impl AvroColumn {
    pub fn new(field: &FieldRef, is_debezium: bool, hints: &Hints, request: &ScanRequest) -> AvroColumn {
        AvroColumn {
            field: field.clone(),
            json: JsonColumn::new(field, hints, request),
            connect: is_debezium.then(|| Converter::new(request.notify.clone())),
            has_pattern: hints.pattern.is_some(),
        }
    }

    /// Converts the field that [`Values::match_fields`] has found for the column in `rows` records.
    pub fn read(&self, matched: &Result<Option<Values>>, rows: usize) -> Result<CheckedColumn> {
        let nulls = || CheckedColumn::nulls(self.field.data_type(), rows);
        match matched {
            Ok(Some(values)) => self.convert(values),
            Ok(None) => Ok(nulls()),
            Err(error) => Ok(CheckedColumn { errors: (0..rows).map(|row| (row, error.clone())).collect(), ..nulls() }),
        }
    }

    pub fn convert(&self, values: &Values) -> Result<CheckedColumn> {
        if let Some(array) = self.convert_array(values, self.field.data_type()) {
            return Ok(array.into());
        }
        let Some(converter) = &self.connect else {
            return self.json.read(values.rows(), |row, out| values.write_json(row, out));
        };
        let encoding = values.ty.encoding();
        let mut encoded = vec![];
        self.json.read(values.rows(), |row, out| {
            encoded.clear();
            values.write_json(row, &mut encoded)?;
            converter.convert(&String::from_utf8_lossy(&encoded), &encoding, &self.field, out)
        })
    }

    /// Returns what the values stand for: their logical type, or else their encoding by Kafka Connect. Plain numbers in
    /// a column of timestamps have the unit that its first values were found to have.
    fn meaning(&self, values: &Values) -> Option<Logical> {
        let timestamp = |unit_nanos| Logical::Timestamp { unit_nanos, is_utc: true };
        values.ty.logical.or_else(|| match values.ty.connect.as_ref().filter(|_| self.connect.is_some()) {
            Some(Encoding::Days) => Some(Logical::Date),
            Some(Encoding::Timestamp(unit_nanos)) => Some(timestamp(*unit_nanos)),
            Some(_) => None,
            None => self
                .json
                .epoch_unit()
                .filter(|_| !self.has_pattern)
                .map(|unit| timestamp(10i64.pow(unit.nanos_power.into()))),
        })
    }

    /// Converts a whole array. Returns `None` unless every value is of the kind of `to`, and fits it.
    fn convert_array(&self, values: &Values, to: &DataType) -> Option<ArrayRef> {
        use DataType::*;
        let array = &values.array;
        match (&values.ty.kind, to) {
            _ if array.null_count() == array.len() => Some(new_null_array(to, array.len())),
            (Kind::Boolean, Boolean) | (Kind::Float, Float32) | (Kind::Double, Float64) | (Kind::String, Utf8) => {
                Some(array.clone())
            }
            (Kind::Int | Kind::Long, _) if to.is_numeric() && values.ty.logical.is_none() => {
                types::recast(array, to).ok()
            }
            // In Debezium's events, a date or a time that is declared as a number stays that number.
            (Kind::Int, Int32) | (Kind::Int | Kind::Long, Int64) if self.connect.is_some() => {
                types::recast(array, to).ok()
            }
            (Kind::Int | Kind::Long, Date32 | Timestamp(..)) => convert_counts(array, self.meaning(values)?, to),
            (Kind::String, Date32 | Timestamp(..)) if !self.has_pattern => parse_iso_times(array.as_string(), to),
            (Kind::Enum(symbols), Utf8) => take(symbols, array.as_dictionary::<Int32Type>().keys(), None).ok(),
            (Kind::Bytes | Kind::Fixed(1..), _) => match (values.ty.logical, to) {
                (None, Binary) => types::recast(array, to).ok(),
                (Some(Logical::Decimal { scale }), Decimal128(precision, to_scale)) => {
                    convert_decimals(types::recast(array, &Binary).ok()?.as_binary(), scale, *precision, *to_scale)
                }
                _ => None,
            },
            (Kind::Array(item_type), List(item)) => {
                let (_, offsets, items, nulls) = array.as_list::<i32>().clone().into_parts();
                let items = self.convert_array(&Values::new(items, item_type), item.data_type())?;
                Some(Arc::new(ListArray::try_new(item.clone(), offsets, items, nulls).ok()?))
            }
            (Kind::Record(_), Struct(fields)) => {
                let is_null = is_null(array).ok()?;
                let column = |(matched, field): (Result<Option<Values>>, &FieldRef)| match matched.ok()? {
                    // The library gives the fields of a NULL record zeros. A union cannot take NULLs, but is refused
                    // anyway.
                    Some(Values { ty, .. }) if matches!(ty.kind, Kind::Union(_)) => None,
                    Some(Values { array, ty }) => {
                        self.convert_array(&Values::new(nullif(&array, &is_null).ok()?, ty), field.data_type())
                    }
                    None => Some(new_null_array(field.data_type(), array.len())),
                };
                let columns = values.match_fields(fields).into_iter().zip(fields).map(column).collect::<Option<_>>()?;
                let rows =
                    StructArray::try_new_with_length(fields.clone(), columns, array.nulls().cloned(), array.len());
                Some(Arc::new(rows.ok()?))
            }
            _ => None,
        }
    }
}

/// Converts counts of days to dates, or counts of a finer unit to timestamps, if all are in the years 1 to 9999.
fn convert_counts(array: &ArrayRef, meaning: Logical, to: &DataType) -> Option<ArrayRef> {
    let wide = types::recast(array, &DataType::Int64).ok()?;
    let counts = wide.as_primitive::<Int64Type>();
    let all_finite = |per_day: i64| {
        let extremes = [arrow::compute::min(counts), arrow::compute::max(counts)];
        extremes.into_iter().flatten().all(|count| FINITE_DAYS.contains(&count.div_euclid(per_day)))
    };
    match (meaning, to) {
        (Logical::Date, DataType::Date32) if all_finite(1) => types::recast(&wide, to).ok(),
        (Logical::Timestamp { unit_nanos, is_utc }, DataType::Timestamp(unit, _))
            if all_finite(types::DAY_NANOS / unit_nanos) =>
        {
            let tick_nanos = types::tick_nanos(to);
            let ticks: Int64Array = match unit_nanos / tick_nanos {
                0 => counts.unary(|count| count.div_euclid(tick_nanos / unit_nanos)),
                factor => counts.try_unary(|count| count.checked_mul(factor).ok_or(())).ok()?,
            };
            // A local time is on the clock of the column's zone.
            let clock = if is_utc { to.clone() } else { DataType::Timestamp(*unit, None) };
            cast::convert(&types::recast(&(Arc::new(ticks) as ArrayRef), &clock).ok()?, to, false).ok()
        }
        _ => None,
    }
}

/// Reads strings that all start like `2026-03-01`, and so mean the same however else their column spells its times.
fn parse_iso_times(strings: &StringArray, to: &DataType) -> Option<ArrayRef> {
    let mut column = ColumnReader::new(to, Spelling::default(), strings.len());
    for string in strings {
        match string.map(str::as_bytes) {
            None => column.push_null(),
            Some(text @ [b'0'..=b'9', _, _, _, b'-', _, _, b'-', ..]) => column.push(text)?,
            Some(_) => return None,
        }
    }
    column.finish().ok()
}

/// Converts unscaled numbers, each a big-endian two's complement, if none needs rounding or has too many digits.
fn convert_decimals(unscaled: &BinaryArray, scale: i64, precision: u8, to_scale: i8) -> Option<ArrayRef> {
    let factor = 10i128.checked_pow(u32::try_from(i64::from(to_scale) - scale).ok()?)?;
    let limit = 10u128.pow(precision.into());
    let convert = |bytes: &[u8]| {
        let mut wide = [if bytes.first().is_some_and(|first| *first >= 0x80) { 0xff } else { 0 }; 16];
        wide[16usize.checked_sub(bytes.len())?..].copy_from_slice(bytes);
        i128::from_be_bytes(wide).checked_mul(factor).filter(|value| value.unsigned_abs() < limit)
    };
    let values = unscaled.iter().map(|bytes| bytes.map_or(Some(0), convert)).collect::<Option<Vec<_>>>()?;
    let decimals = Decimal128Array::new(values.into(), unscaled.nulls().cloned());
    Some(Arc::new(decimals.with_data_type(DataType::Decimal128(precision, to_scale))))
}
