//! Values from a client. Binary ones become text, so that the engine has one reader of each type.

use arrow::datatypes::IntervalMonthDayNano;
use tailrace_common::text::postgres::Value;
use tailrace_common::text::postgres::array::MAX_DIMENSIONS;
use tailrace_common::text::{interval, of_scalar};
use tailrace_expr::ScalarValue;

use super::{EPOCH_DAYS, EPOCH_MICROS, element_of, find, numeric, oid, sql_name};
use crate::error::{ClientError, Result, code};

pub fn utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|_| ClientError::new(code::BAD_ENCODING, "the text is not UTF-8"))
}

pub fn from_binary(oid: u32, bytes: &[u8]) -> Result<Value> {
    let value = match element_of(oid) {
        Some(_) => array(bytes),
        None if find(oid).is_some() => scalar(oid, bytes).map(Value::Text),
        None => {
            return Err(ClientError::unsupported(&format!("a binary value of the type {oid}")).hint("send it as text"));
        }
    };
    value.ok_or_else(|| ClientError::new(code::BAD_BINARY, format!("cannot read the bytes as {}", sql_name(oid))))
}

fn scalar(oid: u32, mut bytes: &[u8]) -> Option<String> {
    macro_rules! whole {
        ($number:ty) => {
            <$number>::from_be_bytes(bytes.try_into().ok()?)
        };
    }
    Some(match oid {
        oid::BOOL => (whole!(u8) != 0).to_string(),
        oid::INT2 => whole!(i16).to_string(),
        oid::INT4 => whole!(i32).to_string(),
        oid::INT8 => whole!(i64).to_string(),
        oid::OID => whole!(u32).to_string(),
        oid::FLOAT4 => of_scalar(&whole!(f32).into()),
        oid::FLOAT8 => of_scalar(&whole!(f64).into()),
        oid::NUMERIC => numeric::read(bytes)?,
        oid::BYTEA => hex(bytes),
        oid::DATE => of_scalar(&ScalarValue::Date32(Some(whole!(i32).checked_add(EPOCH_DAYS)?))),
        oid::TIMESTAMP | oid::TIMESTAMPTZ => {
            let zone = (oid == oid::TIMESTAMPTZ).then(|| "UTC".into());
            of_scalar(&ScalarValue::TimestampMicrosecond(Some(whole!(i64).checked_add(EPOCH_MICROS)?), zone))
        }
        oid::INTERVAL => {
            let micros = i64::from_be_bytes(bytes.split_off(..8)?.try_into().ok()?);
            let days = word(&mut bytes)?;
            interval::show(IntervalMonthDayNano::new(whole!(i32), days, micros.checked_mul(1000)?))
        }
        oid::UUID => {
            let digits = format!("{:032x}", whole!(u128));
            [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join("-")
        }
        // After the number of its format's version.
        oid::JSONB => utf8(bytes.strip_prefix(&[1])?).ok()?.into(),
        _ => utf8(bytes).ok()?.into(),
    })
}

fn word(bytes: &mut &[u8]) -> Option<i32> {
    Some(i32::from_be_bytes(bytes.split_off(..4)?.try_into().ok()?))
}

fn array(mut bytes: &[u8]) -> Option<Value> {
    let bytes = &mut bytes;
    let (dimensions, _has_nulls, oid) = (word(bytes)? as usize, word(bytes)?, word(bytes)? as u32);
    find(oid).filter(|_| dimensions <= MAX_DIMENSIONS)?;
    let length = |_| word(bytes).zip(word(bytes)).map(|(length, _first_index)| length);
    let lengths: Vec<i32> = (0..dimensions).map(length).collect::<Option<_>>()?;
    let is_empty = lengths.is_empty() || lengths.iter().any(|length| *length <= 0);
    if is_empty { Some(Value::List(vec![])) } else { elements(oid, &lengths, bytes) }.filter(|_| bytes.is_empty())
}

fn elements(oid: u32, lengths: &[i32], bytes: &mut &[u8]) -> Option<Value> {
    match lengths.split_first() {
        Some((length, inner)) => {
            (0..*length).map(|_| elements(oid, inner, bytes)).collect::<Option<_>>().map(Value::List)
        }
        None => match usize::try_from(word(bytes)?) {
            Ok(length) => scalar(oid, bytes.split_off(..length)?).map(Value::Text),
            Err(_) => Some(Value::Null),
        },
    }
}

pub fn hex(bytes: &[u8]) -> String {
    of_scalar(&ScalarValue::Binary(Some(bytes.into())))
}
