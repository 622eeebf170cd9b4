//! Converts a stored column to a table's type. The fields of a ROW match by name, at any depth.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::*;
use arrow::compute::kernels::cmp::distinct;
use arrow::datatypes::{DataType, Field, FieldRef, Fields, IntervalMonthDayNano, TimeUnit};
use tailrace_common::names::{match_names, names_of};
use tailrace_common::text::{self, Spelling};
use tailrace_common::{Error, Result, types};
use tailrace_expr::functions::cast;

use crate::formats::infer::Hints;

/// The key in a field's metadata that names its extension type.
const EXTENSION: &str = "ARROW:extension:name";
/// The key in a field's metadata for the type that Arrow would usually read a Parquet leaf as, where we read it as
/// another.
const USUAL_TYPE: &str = "tailrace:usual_type";

/// A type that is read as bytes of a fixed length, since Arrow's own reading of it would lose something.
#[derive(Clone, Copy, PartialEq)]
pub enum Packed {
    Uuid,
    /// Parquet's nanoseconds of the day and Julian day.
    Int96,
    /// Parquet's months, days and milliseconds.
    Interval,
}

impl Packed {
    const ALL: [(Packed, &str, i32); 3] = [
        (Packed::Uuid, "arrow.uuid", 16),
        (Packed::Int96, "parquet.int96", 12),
        (Packed::Interval, "parquet.interval", 12),
    ];

    pub fn of(field: &Field) -> Option<Packed> {
        let name = field.metadata().get(EXTENSION)?;
        let is_it = |(_, known, length): &(_, &str, i32)| {
            known == name && *field.data_type() == DataType::FixedSizeBinary(*length)
        };
        Packed::ALL.into_iter().find(is_it).map(|(packed, ..)| packed)
    }
}

/// Returns a leaf that says what its bytes are, and what type Arrow would usually give it.
pub fn marked(leaf: Field, packed: Option<Packed>, usual: &DataType) -> Field {
    let extension = packed.map(|packed| (EXTENSION.to_owned(), Packed::ALL[packed as usize].1.to_owned()));
    let is_changed = packed.is_some() || matches!(usual, DataType::Binary) && leaf.data_type() != usual;
    let usual = (USUAL_TYPE.to_owned(), usual.to_string());
    if is_changed { leaf.with_metadata(extension.into_iter().chain([usual]).collect::<HashMap<_, _>>()) } else { leaf }
}

fn element_of(ty: &DataType) -> Option<&FieldRef> {
    use DataType::*;
    match ty {
        List(element) | LargeList(element) | FixedSizeList(element, _) | ListView(element) | LargeListView(element) => {
            Some(element)
        }
        _ => None,
    }
}

/// Returns the SQL type of a stored field.
pub fn sql_type(field: &Field, hints: &Hints) -> DataType {
    let converted = |field: &FieldRef| Field::new(field.name(), sql_type(field, hints), field.is_nullable());
    let usual: Option<DataType> = field.metadata().get(USUAL_TYPE).and_then(|ty| ty.parse().ok());
    match (Packed::of(field), field.data_type()) {
        (packed, ty) if hints.is_legacy && (packed.is_some() || usual.is_some()) => {
            types::canonical(usual.as_ref().unwrap_or(ty), hints.zone)
        }
        (Some(Packed::Uuid), _) => DataType::Utf8,
        // Only Arrow's schema, if the writer has left one, says that an INT96 has a zone.
        (Some(Packed::Int96), _) if matches!(usual, Some(DataType::Timestamp(_, Some(_)))) => {
            types::timestamptz(hints.zone)
        }
        (Some(Packed::Int96), _) => types::TIMESTAMP,
        (Some(Packed::Interval), _) => types::INTERVAL,
        (_, DataType::Struct(fields)) => {
            DataType::Struct(fields.iter().map(|field| converted(field).with_nullable(true)).collect())
        }
        (_, DataType::Map(entries, is_sorted)) if let DataType::Struct(pair) = entries.data_type() => {
            let pair = DataType::Struct(pair.iter().map(converted).collect());
            DataType::Map(Field::new(entries.name(), pair, false).into(), *is_sorted)
        }
        (_, ty) if let Some(element) = element_of(ty) => types::array_of(sql_type(element, hints)),
        (_, ty) => types::canonical(ty, hints.zone),
    }
}

pub fn is_time(ty: &DataType) -> bool {
    matches!(ty, DataType::Timestamp(..) | DataType::Date32)
}

/// A value that does not fit its type, and has become NULL.
pub struct Misfit {
    pub row: usize,
    pub value: Vec<u8>,
    pub ty: DataType,
}

/// The conversion of one column.
pub struct Conversion<'a> {
    spelling: &'a Spelling,
    hints: &'a Hints,
    /// True if the table's types were inferred, so that nobody has asked for a value to be rounded.
    is_inferred: bool,
    pub misfits: Vec<Misfit>,
    /// The fields of ROWs that are not stored, and so are NULL.
    pub missing: Vec<String>,
}

impl<'a> Conversion<'a> {
    pub fn new(spelling: &'a Spelling, hints: &'a Hints, is_inferred: bool) -> Self {
        Conversion { spelling, hints, is_inferred, misfits: vec![], missing: vec![] }
    }

    /// Converts the values of `field`. Types that can never convert are an error, even with no values.
    pub fn convert(&mut self, stored: &ArrayRef, field: &Field, to: &DataType) -> Result<ArrayRef> {
        match (field.data_type(), to) {
            (DataType::Null, _) => Ok(new_null_array(to, stored.len())),
            (DataType::Struct(from), DataType::Struct(to)) => self.row(stored.as_struct(), from, to),
            (from, DataType::List(to)) if let Some(element) = element_of(from) => {
                let lists = types::recast(stored, &DataType::List(element.clone()))?;
                let (_, offsets, elements, nulls) = lists.as_list::<i32>().clone().into_parts();
                let elements =
                    self.within(&lists, &offsets, |this| this.convert(&elements, element, to.data_type()))?;
                Ok(Arc::new(ListArray::try_new(to.clone(), offsets, elements, nulls)?))
            }
            (DataType::Map(from, _), DataType::Map(to, is_sorted)) => {
                let (_, offsets, entries, nulls, _) = stored.as_map().clone().into_parts();
                let entries: ArrayRef = Arc::new(entries);
                let entries = self.within(stored, &offsets, |this| this.convert(&entries, from, to.data_type()))?;
                Ok(Arc::new(MapArray::try_new(to.clone(), offsets, entries.as_struct().clone(), nulls, *is_sorted)?))
            }
            (DataType::Dictionary(_, values), _) if values.is_nested() => {
                self.convert(&types::recast(stored, values)?, &Field::new("", (**values).clone(), true), to)
            }
            (DataType::Struct(_) | DataType::Map(..), DataType::Utf8) => self.json(stored, field),
            (from, DataType::Utf8) if element_of(from).is_some() => self.json(stored, field),
            _ => self.scalars(stored, field, to),
        }
    }

    fn json(&mut self, stored: &ArrayRef, field: &Field) -> Result<ArrayRef> {
        cast::convert(&self.convert(stored, field, &sql_type(field, self.hints))?, &DataType::Utf8, false)
    }

    fn row(&mut self, stored: &StructArray, from: &Fields, to: &Fields) -> Result<ArrayRef> {
        let sources = match_names(&names_of(to), &names_of(from)).into_iter().collect::<Result<Vec<_>>>()?;
        if !self.is_inferred && sources.iter().all(Option::is_none) {
            let error = Error::data(format!("its ROW has none of the fields {}", names_of(to).join(", ")));
            return Err(error.hint(format!("fields match by name, and it has {}", names_of(from).join(", "))));
        }
        let earlier = std::mem::take(&mut self.misfits);
        let mut columns = vec![];
        for (field, source) in to.iter().zip(sources) {
            self.missing.extend(source.is_none().then(|| field.name().clone()));
            columns.push(match source {
                Some(source) => self.convert(stored.column(source), &from[source], field.data_type())?,
                None => new_null_array(field.data_type(), stored.len()),
            });
        }
        self.misfits.retain(|misfit| stored.is_valid(misfit.row));
        self.misfits.extend(earlier);
        Ok(Arc::new(StructArray::try_new_with_length(to.clone(), columns, stored.nulls().cloned(), stored.len())?))
    }

    /// Converts the elements of lists or maps, and gives their misfits to the rows that hold them.
    fn within(
        &mut self,
        lists: &ArrayRef,
        offsets: &[i32],
        convert: impl FnOnce(&mut Self) -> Result<ArrayRef>,
    ) -> Result<ArrayRef> {
        let earlier = std::mem::take(&mut self.misfits);
        let elements = convert(self)?;
        self.misfits.retain_mut(|misfit| {
            misfit.row = offsets.partition_point(|start| *start as usize <= misfit.row).wrapping_sub(1);
            misfit.row < lists.len() && lists.is_valid(misfit.row)
        });
        self.misfits.extend(earlier);
        Ok(elements)
    }

    fn scalars(&mut self, stored: &ArrayRef, field: &Field, to: &DataType) -> Result<ArrayRef> {
        let from = sql_type(field, self.hints);
        let is_counted_time = from.is_numeric() && is_time(to) && self.spelling.unit.is_some();
        if !(cast::can_convert(&from, to) || is_counted_time) {
            return Err(Error::data(format!(
                "it is {}, which cannot be read as {}",
                types::name(&from),
                types::name(to)
            )));
        }
        let values = match (Packed::of(field), field.data_type()) {
            (Some(Packed::Uuid), _) if *to != DataType::Binary => uuids(stored.as_fixed_size_binary()),
            (Some(Packed::Uuid), _) => types::recast(stored, to)?,
            (Some(Packed::Interval), _) => intervals(stored.as_fixed_size_binary()),
            (Some(_), _) => self.int96(stored.as_fixed_size_binary(), &from, to)?,
            // A number with more digits than any of ours goes by its text, and so is rounded at most once.
            (_, DataType::Decimal256(..)) if to.is_numeric() || *to == DataType::Utf8 => {
                types::recast(stored, &DataType::Utf8)?
            }
            _ => types::recast(stored, &from)?,
        };
        if values.data_type() == to {
            return Ok(values);
        }
        // Where a direct cast would cut a fraction off or know no unit, values go by the same rules as in CSV.
        let by_text = is_counted_time || (to.is_integer() && from.is_numeric() && !from.is_integer());
        let is_text = *values.data_type() == DataType::Utf8;
        let mut converted = match by_text || (is_text && types::is_scalar(to)) {
            true => cast::parse(&cast::convert(&values, &DataType::Utf8, true)?, to, self.spelling.clone(), true)?,
            false => cast::convert(&values, to, true)?,
        };
        if self.is_inferred && !is_text && !by_text && types::common(&from, to).is_some_and(|common| common != *to) {
            let is_rounded = distinct(&cast::convert(&converted, values.data_type(), true)?, &values)?;
            converted = arrow::compute::nullif(&converted, &is_rounded)?;
        }
        if converted.logical_null_count() > values.logical_null_count() {
            let show = text::show(&values);
            let nulls = converted.logical_nulls();
            for row in (0..values.len())
                .filter(|row| values.is_valid(*row) && nulls.as_ref().is_some_and(|nulls| nulls.is_null(*row)))
            {
                let mut value = vec![];
                show(row, &mut value);
                self.misfits.extend((!text::is_null_word(&value)).then(|| Misfit { row, value, ty: to.clone() }));
            }
        }
        Ok(converted)
    }

    /// Reads microseconds, which reach every year. Nanoseconds end in 2262, and are read only if they are asked for.
    fn int96(&mut self, stored: &FixedSizeBinaryArray, from: &DataType, to: &DataType) -> Result<ArrayRef> {
        const JULIAN_DAY_OF_1970: i64 = 2_440_588;
        let parts = |bytes: &[u8]| {
            let nanos = i64::from_le_bytes(std::array::from_fn(|at| bytes[at]));
            (i64::from(word(bytes, 2) as i32) - JULIAN_DAY_OF_1970, nanos)
        };
        // Spark lets its sum wrap round for the furthest years, and so the same wrap undoes that.
        let micros = Int64Array::from_unary(stored, |bytes| {
            let (days, nanos) = parts(bytes);
            days.wrapping_mul(types::DAY_NANOS / 1000).wrapping_add(nanos.div_euclid(1000))
        });
        let zone = if let DataType::Timestamp(_, zone) = from { zone.clone() } else { None };
        let times =
            types::recast(&(Arc::new(micros) as ArrayRef), &DataType::Timestamp(TimeUnit::Microsecond, zone.clone()))?;
        if !matches!(to, DataType::Timestamp(TimeUnit::Nanosecond, _)) {
            return Ok(times);
        }
        let show = text::show(&times);
        let exact = |(row, bytes): (usize, Option<&[u8]>)| {
            let (days, nanos) = parts(bytes?);
            let nanos = i64::try_from(i128::from(days) * i128::from(types::DAY_NANOS) + i128::from(nanos)).ok();
            if nanos.is_none() {
                show(row, &mut self.misfits.push_mut(Misfit { row, value: vec![], ty: to.clone() }).value);
            }
            nanos
        };
        Ok(Arc::new(TimestampNanosecondArray::from_iter(stored.iter().enumerate().map(exact)).with_timezone_opt(zone)))
    }
}

fn word(bytes: &[u8], index: usize) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|at| bytes[4 * index + at]))
}

fn intervals(stored: &FixedSizeBinaryArray) -> ArrayRef {
    Arc::new(IntervalMonthDayNanoArray::from_unary(stored, |bytes| {
        IntervalMonthDayNano::new(word(bytes, 0) as i32, word(bytes, 1) as i32, i64::from(word(bytes, 2)) * 1_000_000)
    }))
}

/// Spells UUIDs as PostgreSQL does, in lower case and with dashes.
fn uuids(stored: &FixedSizeBinaryArray) -> ArrayRef {
    let mut texts = StringBuilder::with_capacity(stored.len(), 36 * stored.len());
    let mut text = String::new();
    for bytes in stored {
        text.clear();
        for (at, byte) in bytes.unwrap_or_default().iter().enumerate() {
            text.extend(matches!(at, 4 | 6 | 8 | 10).then_some('-'));
            text.extend([byte >> 4, byte & 15].map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)])));
        }
        texts.append_option(bytes.map(|_| &text));
    }
    Arc::new(texts.finish())
}
