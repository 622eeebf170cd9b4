//! Builds a column of any scalar type from values that are written as text.

use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, BooleanArray, NullArray, NullBufferBuilder, PrimitiveArray, StringArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::*;

use super::number::{self, Point};
use super::pattern::Pattern;
use super::postgres::from_hex;
use super::time::{self, DayOrder, EpochUnit, MinuteCache, Moment};
use crate::zone::Zone;
use crate::{Result, types};

/// How a column spells its numbers and times.
#[derive(Clone, Debug, Default)]
pub struct Spelling {
    /// The decimal sign.
    pub point: Point,
    /// The order of day and month.
    pub order: DayOrder,
    /// A pattern for times, tried before the usual spellings.
    pub pattern: Option<Pattern>,
    /// The unit of times that are plain numbers.
    pub unit: Option<EpochUnit>,
    /// Whether BYTES may be `\x` and hex digits, as they are printed.
    pub has_hex: bool,
}

impl Spelling {
    /// Reads a date or a time.
    #[inline]
    pub fn moment(&self, text: &[u8]) -> Option<Moment> {
        if let Some(patterned) = self.pattern.as_ref().and_then(|pattern| pattern.parse(text)) {
            return Some(patterned);
        }
        let counted = self.unit.and_then(|unit| unit.parse(text.trim_ascii()));
        if counted.is_some() { counted } else { time::parse(text, self.order) }
    }
}

/// Returns true if `text` stands for NULL in a column whose type is not text.
pub fn is_null_word(text: &[u8]) -> bool {
    let text = text.trim_ascii();
    [&b""[..], b"NA", b"N/A", b"NULL", b"\\N"].iter().any(|word| text.eq_ignore_ascii_case(word))
}

/// Reads a truth value as PostgreSQL does.
pub fn parse_bool(text: &[u8]) -> Option<bool> {
    let among = |words: [&str; 6]| words.iter().any(|word| text.trim_ascii().eq_ignore_ascii_case(word.as_bytes()));
    let truth = among(["true", "t", "yes", "y", "on", "1"]);
    (truth || among(["false", "f", "no", "n", "off", "0"])).then_some(truth)
}

/// The values that a [`ColumnReader`] has read so far.
enum Values {
    /// A column whose type is unknown, and which takes only NULL.
    Nothing(Vec<bool>),
    Bool(Vec<bool>),
    Integer {
        values: Vec<i64>,
        low: i64,
        high: i64,
    },
    Float(Vec<f32>),
    Double(Vec<f64>),
    Decimal {
        values: Vec<i128>,
        scale: u8,
        limit: i128,
    },
    Date(Vec<i32>),
    Time {
        values: Vec<i64>,
        tick_nanos: i64,
        zone: Option<Zone>,
        minutes: MinuteCache,
    },
    Interval(Vec<IntervalMonthDayNano>),
    Bytes {
        ends: Vec<i32>,
        data: Vec<u8>,
    },
}

/// Evaluates `$body` with `$v` bound to the vector that has an element for each row.
macro_rules! each_row_vector {
    ($values:expr, $v:ident => $body:expr) => {
        match $values {
            Values::Nothing($v) | Values::Bool($v) => $body,
            Values::Integer { values: $v, .. } | Values::Time { values: $v, .. } => $body,
            Values::Float($v) => $body,
            Values::Double($v) => $body,
            Values::Decimal { values: $v, .. } => $body,
            Values::Date($v) | Values::Bytes { ends: $v, .. } => $body,
            Values::Interval($v) => $body,
        }
    };
}

/// Builds a column by parsing one value at a time.
pub struct ColumnReader {
    ty: DataType,
    spelling: Spelling,
    values: Values,
    null_rows: Vec<usize>,
    scratch: Vec<u8>,
}

impl ColumnReader {
    /// Makes an empty column of a scalar type, with room for `rows`.
    pub fn new(ty: &DataType, spelling: Spelling, rows: usize) -> ColumnReader {
        let mut values = match *ty {
            DataType::Null => Values::Nothing(vec![]),
            DataType::Boolean => Values::Bool(vec![]),
            DataType::Float32 => Values::Float(vec![]),
            DataType::Float64 => Values::Double(vec![]),
            DataType::Decimal128(precision, scale) => {
                Values::Decimal { values: vec![], scale: scale as u8, limit: 10i128.pow(precision.into()) }
            }
            DataType::Date32 => Values::Date(vec![]),
            DataType::Timestamp(..) => Values::Time {
                values: vec![],
                tick_nanos: types::tick_nanos(ty),
                zone: types::zone_of(ty),
                minutes: MinuteCache::default(),
            },
            DataType::Interval(_) => Values::Interval(vec![]),
            _ => match types::integer_range(ty) {
                Some((low, high)) => Values::Integer { values: vec![], low, high },
                None => Values::Bytes { ends: vec![], data: vec![] },
            },
        };
        each_row_vector!(&mut values, v => v.reserve(rows));
        ColumnReader { ty: ty.clone(), spelling, values, null_rows: vec![], scratch: vec![] }
    }

    /// Returns true if the column is TEXT or BYTES, and so keeps its values unparsed.
    #[inline]
    pub fn is_text(&self) -> bool {
        matches!(self.values, Values::Bytes { .. })
    }

    /// Returns the number of rows so far.
    #[inline]
    pub fn rows(&self) -> usize {
        each_row_vector!(&self.values, v => v.len())
    }

    /// Appends a value. Returns `None`, and appends nothing, if `text` is no value of the column's type. Text must be
    /// valid UTF-8, or [`ColumnReader::finish`] fails.
    #[inline]
    pub fn push(&mut self, text: &[u8]) -> Option<()> {
        let plain = self.spelling.point != Point::Comma;
        match &mut self.values {
            Values::Bytes { ends, data } => {
                match (self.spelling.has_hex && self.ty == DataType::Binary)
                    .then(|| from_hex(text.strip_prefix(b"\\x")?))
                    .flatten()
                {
                    Some(bytes) => data.extend(bytes),
                    None => data.extend_from_slice(text),
                }
                ends.push(data.len() as i32);
            }
            Values::Integer { values, low, high } => match number::integer(text) {
                Some(value) => values.push((*low..=*high).contains(&value).then_some(value)?),
                None => self.push_respelt(text)?,
            },
            Values::Double(values) if plain => match number::float(text) {
                Some(value) => values.push(value),
                None => self.push_respelt(text)?,
            },
            Values::Decimal { values, scale, limit }
                if plain && let Some(value) = number::short_scaled(text, *scale) =>
            {
                values.push(Some(i128::from(value)).filter(|value| value.abs() < *limit)?)
            }
            Values::Float(values) if plain && let Some(value) = number::float(text) => values.push(value),
            Values::Time { values, tick_nanos, zone, minutes } => {
                let usual = if self.spelling.pattern.is_none() { minutes.parse(text) } else { None };
                values.push(usual.or_else(|| self.spelling.moment(text))?.ticks(*tick_nanos, *zone)?)
            }
            Values::Date(values) => values.push(self.spelling.moment(text)?.days()),
            Values::Nothing(_) => return None,
            Values::Bool(values) => values.push(parse_bool(text)?),
            Values::Interval(values) => values.push(super::interval::parse(std::str::from_utf8(text).ok()?)?),
            Values::Double(_) | Values::Float(_) | Values::Decimal { .. } => self.push_respelt(text)?,
        }
        Some(())
    }

    /// Appends a number that is not in the plainest spelling, such as one with thousands separators.
    fn push_respelt(&mut self, text: &[u8]) -> Option<()> {
        number::respell(text, self.spelling.point, &mut self.scratch)?;
        let text = &self.scratch[..];
        match &mut self.values {
            Values::Integer { values, low, high } => {
                let (value, exact) = number::scaled(text, 0)?;
                values.push(i64::try_from(value).ok().filter(|value| exact && (*low..=*high).contains(value))?);
            }
            Values::Float(values) => values.push(number::float(text)?),
            Values::Double(values) => values.push(number::float(text)?),
            Values::Decimal { values, scale, limit } => {
                values.push(number::scaled(text, *scale).filter(|(value, _)| value.abs() < *limit)?.0);
            }
            _ => return None,
        }
        Some(())
    }

    /// Appends NULL.
    pub fn push_null(&mut self) {
        self.null_rows.push(self.rows());
        match &mut self.values {
            Values::Bytes { ends, data } => ends.push(data.len() as i32),
            values => each_row_vector!(values, v => v.push(Default::default())),
        }
    }

    /// Removes every row after the first `rows`.
    pub fn truncate(&mut self, rows: usize) {
        self.null_rows.truncate(self.null_rows.partition_point(|row| *row < rows));
        each_row_vector!(&mut self.values, v => v.truncate(rows));
        if let Values::Bytes { ends, data } = &mut self.values {
            data.truncate(ends.last().map_or(0, |end| *end as usize));
        }
    }

    /// Returns the finished column.
    pub fn finish(self) -> Result<ArrayRef> {
        let mut valid = NullBufferBuilder::new(self.rows());
        for row in &self.null_rows {
            valid.append_n_non_nulls(row - valid.len());
            valid.append_null();
        }
        valid.append_n_non_nulls(self.rows() - valid.len());
        let nulls = valid.finish();
        macro_rules! primitive {
            ($type:ty, $values:expr) => {
                Arc::new(PrimitiveArray::<$type>::new($values.into(), nulls).with_data_type(self.ty))
            };
        }
        Ok(match self.values {
            Values::Nothing(rows) => Arc::new(NullArray::new(rows.len())),
            Values::Bool(values) => Arc::new(BooleanArray::new(values.into(), nulls)),
            Values::Integer { values, .. } => {
                let wide: ArrayRef = Arc::new(PrimitiveArray::<Int64Type>::new(values.into(), nulls));
                types::recast(&wide, &self.ty)?
            }
            Values::Float(values) => primitive!(Float32Type, values),
            Values::Double(values) => primitive!(Float64Type, values),
            Values::Decimal { values, .. } => primitive!(Decimal128Type, values),
            Values::Date(values) => primitive!(Date32Type, values),
            Values::Time { values, tick_nanos: 1, .. } => primitive!(TimestampNanosecondType, values),
            Values::Time { values, .. } => primitive!(TimestampMicrosecondType, values),
            Values::Interval(values) => primitive!(IntervalMonthDayNanoType, values),
            Values::Bytes { data, .. } if i32::try_from(data.len()).is_err() => {
                return Err(crate::Error::data("one batch of a column has more than 2 GB of text"));
            }
            Values::Bytes { mut ends, data } => {
                ends.insert(0, 0);
                let offsets = OffsetBuffer::new(ends.into());
                match self.ty {
                    DataType::Binary => Arc::new(BinaryArray::try_new(offsets, data.into(), nulls)?),
                    _ => Arc::new(StringArray::try_new(offsets, data.into(), nulls)?),
                }
            }
        })
    }
}
