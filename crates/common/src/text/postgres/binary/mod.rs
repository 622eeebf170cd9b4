//! PostgreSQL's binary format: single values, arrays, and the rows of a binary `COPY`.
//!
//! The server reads it from clients, and the PostgreSQL connector from databases. All numbers are big-endian.

mod numeric;
pub mod oid;

use arrow::datatypes::IntervalMonthDayNano;
use datafusion_common::ScalarValue;

pub use self::numeric::{Numeric, write_numeric};
use super::array::MAX_DIMENSIONS;
use crate::text::{interval, of_scalar};
use crate::{Error, Result};

/// The days from 1970 to 2000, from which PostgreSQL counts its dates.
pub const EPOCH_DAYS: i32 = 10_957;
/// The microseconds from 1970 to 2000, from which PostgreSQL counts its timestamps.
pub const EPOCH_MICROS: i64 = EPOCH_DAYS as i64 * 86_400_000_000;
/// The start of a binary `COPY`: a signature, no flags, and an extension of length 0.
pub const COPY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";

/// A value that is neither NULL nor an array.
#[derive(Clone, Copy)]
pub enum Scalar<'a> {
    /// A `boolean`.
    Boolean(bool),
    /// An integer of any width, or an `oid`.
    Integer(i64),
    /// A `real`.
    Float(f32),
    /// A `double precision`.
    Double(f64),
    /// A `numeric`.
    Numeric(Numeric<'a>),
    /// A `date`, as days since 1970.
    Date(i32),
    /// A `timestamp`, as microseconds since 1970, and whether it is a `timestamptz`.
    Timestamp(i64, bool),
    /// The date or timestamp `infinity` if true, and `-infinity` if false.
    Infinite(bool),
    /// An `interval`, as months, days and microseconds.
    Interval(i32, i32, i64),
    /// A `uuid`.
    Uuid([u8; 16]),
    /// A `bytea`.
    Bytes(&'a [u8]),
    /// A value of a type that is sent as its text, which may not be valid UTF-8.
    Text(&'a [u8]),
}

impl<'a> Scalar<'a> {
    /// Decodes a value of the type `oid`, unless it is malformed. A type that is not listed above is taken to be text.
    #[inline]
    pub fn decode(oid: u32, mut bytes: &'a [u8]) -> Option<Scalar<'a>> {
        macro_rules! whole {
            ($number:ty) => {
                <$number>::from_be_bytes(bytes.try_into().ok()?)
            };
        }
        Some(match oid {
            oid::BOOL => Scalar::Boolean(whole!(u8) != 0),
            oid::INT2 => Scalar::Integer(whole!(i16).into()),
            oid::INT4 => Scalar::Integer(whole!(i32).into()),
            oid::INT8 => Scalar::Integer(whole!(i64)),
            oid::OID => Scalar::Integer(whole!(u32).into()),
            oid::FLOAT4 => Scalar::Float(whole!(f32)),
            oid::FLOAT8 => Scalar::Double(whole!(f64)),
            oid::NUMERIC => Scalar::Numeric(Numeric::decode(bytes)?),
            oid::DATE => match whole!(i32) {
                days @ (i32::MIN | i32::MAX) => Scalar::Infinite(days > 0),
                days => Scalar::Date(days.checked_add(EPOCH_DAYS)?),
            },
            oid::TIMESTAMP | oid::TIMESTAMPTZ => match whole!(i64) {
                micros @ (i64::MIN | i64::MAX) => Scalar::Infinite(micros > 0),
                micros => Scalar::Timestamp(micros.checked_add(EPOCH_MICROS)?, oid == oid::TIMESTAMPTZ),
            },
            oid::INTERVAL => {
                let micros = i64::from_be_bytes(take(&mut bytes)?);
                let days = i32::from_be_bytes(take(&mut bytes)?);
                Scalar::Interval(whole!(i32), days, micros)
            }
            oid::UUID => Scalar::Uuid(bytes.try_into().ok()?),
            oid::BYTEA => Scalar::Bytes(bytes),
            // The first byte is the version of the format.
            oid::JSONB => Scalar::Text(bytes.strip_prefix(&[1])?),
            _ => Scalar::Text(bytes),
        })
    }

    /// Returns an interval as Tailrace holds it, if the value is one and fits.
    pub fn to_interval(self) -> Option<IntervalMonthDayNano> {
        let Scalar::Interval(months, days, micros) = self else { return None };
        Some(IntervalMonthDayNano::new(months, days, micros.checked_mul(1000)?))
    }

    /// Returns the value as Tailrace prints it, unless it is far out of range or is not UTF-8.
    pub fn to_text(self) -> Option<String> {
        Some(match self {
            Scalar::Boolean(value) => value.to_string(),
            Scalar::Integer(value) => value.to_string(),
            Scalar::Float(value) => of_scalar(&value.into()),
            Scalar::Double(value) => of_scalar(&value.into()),
            Scalar::Numeric(value) => value.to_text()?,
            Scalar::Date(days) => of_scalar(&ScalarValue::Date32(Some(days))),
            Scalar::Timestamp(micros, has_zone) => {
                of_scalar(&ScalarValue::TimestampMicrosecond(Some(micros), has_zone.then(|| "UTC".into())))
            }
            Scalar::Infinite(is_future) => if is_future { "infinity" } else { "-infinity" }.into(),
            Scalar::Interval(..) => interval::show(self.to_interval()?),
            Scalar::Uuid(bytes) => uuid_text(bytes),
            Scalar::Bytes(bytes) => of_scalar(&ScalarValue::Binary(Some(bytes.into()))),
            Scalar::Text(text) => str::from_utf8(text).ok()?.into(),
        })
    }
}

/// Returns a UUID as PostgreSQL prints it, in lower case and with dashes.
pub fn uuid_text(bytes: [u8; 16]) -> String {
    let digits = format!("{:032x}", u128::from_be_bytes(bytes));
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join("-")
}

#[inline]
fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
    rest.split_off(..N)?.try_into().ok()
}

/// Takes a length and that many bytes off the front of `rest`. The inner `None` is a NULL, whose length is negative.
#[inline]
pub fn take_value<'a>(rest: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match usize::try_from(i32::from_be_bytes(take(rest)?)) {
        Ok(length) => rest.split_off(..length).map(Some),
        Err(_) => Some(None),
    }
}

/// An array whose elements have yet to be decoded.
pub struct BinaryArray<'a> {
    /// The type of the elements.
    pub oid: u32,
    /// The length of each dimension, from the outermost. An empty array has none.
    pub lengths: Vec<usize>,
    /// The elements, for [`take_value`], with the last dimension varying fastest.
    pub elements: &'a [u8],
}

impl<'a> BinaryArray<'a> {
    /// Decodes the header of an array, unless it is malformed.
    pub fn decode(mut bytes: &'a [u8]) -> Option<BinaryArray<'a>> {
        let mut word = || take(&mut bytes).map(i32::from_be_bytes);
        let [dimensions, _has_nulls, oid] = [word()?, word()?, word()?];
        let dimensions = usize::try_from(dimensions).ok().filter(|count| *count <= MAX_DIMENSIONS)?;
        let length = |_| word().zip(word()).and_then(|(length, _first_index)| usize::try_from(length).ok());
        let lengths: Vec<usize> = (0..dimensions).map(length).collect::<Option<_>>()?;
        let lengths = if lengths.contains(&0) { vec![] } else { lengths };
        Some(BinaryArray { oid: oid as u32, lengths, elements: bytes })
    }
}

/// Takes the header of a binary `COPY` off the front of `rest`. Returns false, and takes nothing, if it is incomplete.
pub fn take_copy_header(rest: &mut &[u8]) -> Result<bool> {
    let Some((header @ [.., a, b, c, d], after)) = rest.split_at_checked(COPY_HEADER.len()) else { return Ok(false) };
    if !header.starts_with(&COPY_HEADER[..COPY_HEADER.len() - 8]) {
        return Err(Error::data("the data does not start as a binary COPY does"));
    }
    let extension_bytes = u32::from_be_bytes([*a, *b, *c, *d]) as usize;
    Ok(after.get(extension_bytes..).map(|rows| *rest = rows).is_some())
}

/// What a binary `COPY` has next.
#[derive(PartialEq)]
pub enum CopyItem {
    /// A row.
    Row,
    /// The mark after the last row.
    End,
    /// Too few bytes to tell.
    Incomplete,
}

/// Takes a row or the end of a binary `COPY` off the front of `rest`, if it is complete. `values` gets a row's values.
#[inline]
pub fn take_copy_row<'a>(rest: &mut &'a [u8], values: &mut Vec<Option<&'a [u8]>>) -> CopyItem {
    let mut after = *rest;
    let Some(count) = take(&mut after).map(i16::from_be_bytes) else { return CopyItem::Incomplete };
    values.clear();
    for _ in 0..count {
        let Some(value) = take_value(&mut after) else { return CopyItem::Incomplete };
        values.push(value);
    }
    *rest = after;
    if count == -1 { CopyItem::End } else { CopyItem::Row }
}
