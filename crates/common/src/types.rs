//! SQL's types, each of which is represented by one Arrow type. Text may also arrive dictionary-encoded.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions, UInt32Array};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, Fields, Int32Type, IntervalUnit, Schema, TimeUnit};
use arrow::error::ArrowError;

use crate::names::{match_names, names_of};
use crate::zone::Zone;
use crate::{Error, Result};

/// The most columns that a table or a result may have.
pub const MAX_COLUMNS: usize = 10_000;
/// The most digits of a DECIMAL.
pub const MAX_DIGITS: u8 = 38;
/// The type TIMESTAMP, which counts microseconds and has no zone.
pub const TIMESTAMP: DataType = DataType::Timestamp(TimeUnit::Microsecond, None);
/// The type INTERVAL.
pub const INTERVAL: DataType = DataType::Interval(IntervalUnit::MonthDayNano);
/// A 128-bit integer, which holds exact sums, and intervals as nanoseconds.
pub const WIDE: DataType = DataType::Decimal128(MAX_DIGITS, 0);
/// Nanoseconds in a day of 24 hours.
pub const DAY_NANOS: i64 = 86_400_000_000_000;

/// Returns the type TIMESTAMPTZ, shown in `zone`.
pub fn timestamptz(zone: Zone) -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, Some(zone.name().into()))
}

/// Returns the type ARRAY of `element`.
pub fn array_of(element: DataType) -> DataType {
    DataType::new_list(element, true)
}

/// Returns the Arrow type of dictionary-encoded text.
pub fn coded_text() -> DataType {
    DataType::Dictionary(Box::new(DataType::Int32), Box::new(DataType::Utf8))
}

/// Returns the zone of a TIMESTAMPTZ, and `None` for any other type.
pub fn zone_of(ty: &DataType) -> Option<Zone> {
    match ty {
        DataType::Timestamp(_, Some(zone)) => Some(Zone::parse(zone).unwrap_or(Zone::UTC)),
        _ => None,
    }
}

/// Returns the nanoseconds in one tick, which is the unit that a timestamp type counts.
pub fn tick_nanos(ty: &DataType) -> i64 {
    if matches!(ty, DataType::Timestamp(TimeUnit::Nanosecond, _)) { 1 } else { 1000 }
}

/// Returns true if compiled code can hold values of this type in registers.
pub fn is_scalar(ty: &DataType) -> bool {
    use DataType::*;
    ty.is_signed_integer()
        || matches!(ty, Boolean | Float32 | Float64 | Decimal128(..) | Utf8 | Binary | Date32 | Timestamp(..))
        || *ty == INTERVAL
}

/// Returns the least and the greatest value of a type that is stored as an integer of at most 64 bits.
pub fn integer_range(ty: &DataType) -> Option<(i64, i64)> {
    Some(match ty {
        DataType::Int8 => (i8::MIN.into(), i8::MAX.into()),
        DataType::Int16 => (i16::MIN.into(), i16::MAX.into()),
        DataType::Int32 | DataType::Date32 => (i32::MIN.into(), i32::MAX.into()),
        DataType::Int64 | DataType::Timestamp(..) => (i64::MIN, i64::MAX),
        _ => return None,
    })
}

/// Returns the precision and the scale of the narrowest DECIMAL that holds every value of an exact number type.
pub fn digits(ty: &DataType) -> Option<(u8, u8)> {
    Some(match ty {
        DataType::Int8 => (3, 0),
        DataType::Int16 => (5, 0),
        DataType::Int32 => (10, 0),
        DataType::Int64 => (19, 0),
        DataType::Decimal128(precision, scale) => (*precision, *scale as u8),
        _ => return None,
    })
}

/// Returns the SQL type that stands for any Arrow type.
pub fn canonical(ty: &DataType, zone: Zone) -> DataType {
    use DataType::*;
    match ty {
        UInt8 => Int16,
        UInt16 => Int32,
        UInt32 => Int64,
        UInt64 => Decimal128(20, 0),
        Float16 => Float32,
        Decimal32(p, s) | Decimal64(p, s) | Decimal128(p, s) | Decimal256(p, s) => match *s {
            // A decimal with too many digits stays exact only if it keeps as many whole digits as a BIGINT has.
            0..=38 if *p <= MAX_DIGITS || *s <= 20 => Decimal128((*p).min(MAX_DIGITS), *s),
            _ => Float64,
        },
        LargeUtf8 | Utf8View | Time32(_) | Time64(_) => Utf8,
        LargeBinary | BinaryView | FixedSizeBinary(_) => Binary,
        Date64 => Date32,
        Timestamp(unit, tz) => Timestamp((*unit).max(TimeUnit::Microsecond), tz.as_ref().map(|_| zone.name().into())),
        Duration(_) | Interval(_) => INTERVAL,
        Dictionary(_, values) => canonical(values, zone),
        RunEndEncoded(_, values) => canonical(values.data_type(), zone),
        List(item) | LargeList(item) | FixedSizeList(item, _) | ListView(item) | LargeListView(item) => {
            array_of(canonical(item.data_type(), zone))
        }
        Struct(fields) => {
            Struct(fields.iter().map(|f| Field::new(f.name(), canonical(f.data_type(), zone), true)).collect())
        }
        other => other.clone(),
    }
}

/// Changes how Arrow stores an array. A value that `ty` cannot hold is an error.
pub fn recast(array: &ArrayRef, ty: &DataType) -> Result<ArrayRef> {
    if array.data_type() == ty {
        return Ok(array.clone());
    }
    recast_with(array, ty, false)
}

/// Is like [`recast`], but if `lenient`, a value that `ty` cannot hold becomes NULL.
pub fn recast_with(array: &dyn Array, ty: &DataType, lenient: bool) -> Result<ArrayRef> {
    cast_with_options(array, ty, &CastOptions { safe: lenient, ..Default::default() }).map_err(|error| match error {
        ArrowError::OffsetOverflowError(_) => error.into(),
        _ if *array.data_type() == DataType::Binary && *ty == DataType::Utf8 => {
            Error::data("the bytes are not valid UTF-8")
        }
        _ => Error::data(format!("a value of type {} does not fit {}", name(array.data_type()), name(ty))),
    })
}

/// Is like [`recast`], but text stays dictionary-encoded if its dictionary has values and no NULL.
pub fn recast_coded(array: &ArrayRef, ty: &DataType) -> Result<ArrayRef> {
    let usable = |values: &ArrayRef| !values.is_empty() && values.null_count() == 0;
    match array.as_any_dictionary_opt() {
        Some(coded) if *ty == DataType::Utf8 && usable(coded.values()) => recast(array, &coded_text()),
        _ => recast(array, ty),
    }
}

/// Returns the values of an array with any dictionary decoded.
pub fn decoded(array: &ArrayRef) -> Result<ArrayRef> {
    match array.data_type() {
        _ if let Some(coded) = array.as_dictionary_opt::<Int32Type>()
            && coded.null_count() == 0 =>
        {
            let codes = coded.keys().values().inner().clone();
            Ok(tailrace_kernels::gather::take(coded.values(), &UInt32Array::new(codes.into(), None))?)
        }
        DataType::Dictionary(_, values) => recast(array, values),
        _ => Ok(array.clone()),
    }
}

/// Returns the memory that the rows of an array take, which may be a slice of larger buffers.
pub fn rows_bytes(column: &dyn Array) -> usize {
    match (column.data_type().primitive_width(), column.as_list_opt::<i32>()) {
        (Some(width), _) => width * column.len(),
        // Arrow would count the values of all lists that this is a slice of.
        (_, Some(lists)) => {
            let (start, end) = (lists.offsets()[0] as usize, lists.offsets()[lists.len()] as usize);
            4 * lists.len() + rows_bytes(&lists.values().slice(start, end - start))
        }
        _ => column.to_data().get_slice_memory_size().unwrap_or(0),
    }
}

/// Makes a batch whose columns have no names.
pub fn batch(columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    named_batch(columns.iter().map(|c| Field::new("", c.data_type().clone(), true)).collect(), columns, rows)
}

/// Makes a batch of so many rows, which may have no columns.
pub fn named_batch(fields: Fields, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows)).with_match_field_names(false);
    Ok(RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), columns, &options)?)
}

/// Returns a type's name as SQL spells it.
pub fn name(ty: &DataType) -> String {
    use DataType::*;
    match ty {
        Null => "NULL".into(),
        Boolean => "BOOLEAN".into(),
        Int8 => "TINYINT".into(),
        Int16 => "SMALLINT".into(),
        Int32 => "INT".into(),
        Int64 => "BIGINT".into(),
        Float32 => "FLOAT".into(),
        Float64 => "DOUBLE".into(),
        Decimal128(precision, scale) => format!("DECIMAL({precision}, {scale})"),
        Utf8 => "TEXT".into(),
        Binary => "BYTES".into(),
        Date32 => "DATE".into(),
        Timestamp(unit, zone) => {
            let zone = if zone.is_some() { "TZ" } else { "" };
            format!("TIMESTAMP{zone}{}", if *unit == TimeUnit::Nanosecond { "(9)" } else { "" })
        }
        Interval(_) => "INTERVAL".into(),
        List(item) => format!("ARRAY<{}>", name(item.data_type())),
        Struct(fields) => {
            let fields: Vec<_> = fields.iter().map(|f| format!("{} {}", f.name(), name(f.data_type()))).collect();
            format!("ROW<{}>", fields.join(", "))
        }
        Map(..) => "MAP".into(),
        other => match canonical(other, Zone::UTC) {
            ty if ty != *other => name(&ty),
            _ => other.to_string(),
        },
    }
}

/// Returns the fields of both ROWs, paired by name, unless they have no name in common or have the same names in order.
/// The inner result is absent if a pair has no common type.
fn common_by_name(x: &Fields, y: &Fields) -> Option<Option<Fields>> {
    let matches = Vec::from_iter(match_names(&names_of(y), &names_of(x)).into_iter().map(|at| at.ok().flatten()));
    if names_of(x) == names_of(y) || matches.iter().all(Option::is_none) {
        return None;
    }
    let mut fields = Vec::from_iter(x.iter().map(|field| (field.name(), Some(field.data_type().clone()))));
    for (field, at) in y.iter().zip(matches) {
        match at {
            Some(at) => fields[at].1 = common(x[at].data_type(), field.data_type()),
            None => fields.push((field.name(), Some(field.data_type().clone()))),
        }
    }
    Some(fields.into_iter().map(|(name, ty)| Some(Field::new(name, ty?, true))).collect())
}

/// For each field of the ROW `to`, returns the field of `from` that it is converted from, or nothing if it is NULL.
///
/// Fields are paired by name if `to` has all those of `from`. Otherwise they are paired by position, unless that would
/// give a value the name of another field.
pub fn field_sources(from: &Fields, to: &Fields) -> Option<Vec<Option<usize>>> {
    let by_position = Vec::from_iter((0..from.len()).map(Some));
    if names_of(from) == names_of(to) {
        return Some(by_position);
    }
    let by_name = Vec::from_iter(match_names(&names_of(to), &names_of(from)).into_iter().map(|at| at.ok().flatten()));
    if by_position.iter().all(|at| by_name.contains(at)) {
        return Some(by_name);
    }
    let keeps_names = by_name.iter().zip(&by_position).all(|(named, placed)| named.is_none() || named == placed);
    (from.len() == to.len() && keeps_names).then_some(by_position)
}

/// Returns the type that holds the values of both `a` and `b`, if there is one.
pub fn common(a: &DataType, b: &DataType) -> Option<DataType> {
    use DataType::*;
    Some(match (a, b) {
        _ if a == b => a.clone(),
        (Null, other) | (other, Null) => other.clone(),
        _ if a.is_signed_integer() && b.is_signed_integer() => a.max(b).clone(),
        _ if a.is_numeric() && b.is_numeric() => match (digits(a), digits(b)) {
            (Some((p1, s1)), Some((p2, s2))) => {
                let scale = s1.max(s2);
                Decimal128(((p1 - s1).max(p2 - s2) + scale).min(MAX_DIGITS), scale as i8)
            }
            _ => Float64,
        },
        (Date32, time @ Timestamp(..)) | (time @ Timestamp(..), Date32) => time.clone(),
        (Timestamp(u1, z1), Timestamp(u2, z2)) => Timestamp(*u1.max(u2), z1.clone().or(z2.clone())),
        (List(x), List(y)) => array_of(common(x.data_type(), y.data_type())?),
        (Struct(x), Struct(y)) if let Some(fields) = common_by_name(x, y) => Struct(fields?),
        (Struct(x), Struct(y)) if x.len() == y.len() => {
            let field = |(x, y): (&Arc<Field>, &Arc<Field>)| {
                Some(Field::new(x.name(), common(x.data_type(), y.data_type())?, true))
            };
            Struct(x.iter().zip(y).map(field).collect::<Option<_>>()?)
        }
        _ => return None,
    })
}
