//! The values of a Bind message, as the engine takes them.

use arrow::datatypes::DataType;
use tailrace::door::Parameter;
use tailrace_common::error::quoted;
use tailrace_common::text::postgres::{self, Value, array, without_offset};
use tailrace_common::text::write_json_string;
use tailrace_common::types::{self, MAX_DIGITS};
use tailrace_common::zone::Zone;

use super::read::{self, utf8};
use super::{element_of, oid, oid_of, type_of};
use crate::error::{ClientError, Result, code};

/// The type that a Parse message gives, unless it leaves the choice to the server.
pub fn declared(oid: u32) -> Option<u32> {
    (oid != 0 && oid != oid::UNKNOWN).then_some(oid)
}

/// Our type for a parameter's. Clients choose `int2` for any small number, so it is taken as an INT.
pub fn type_for(oid: u32) -> Option<DataType> {
    match element_of(oid) {
        Some(element) => type_for(element).map(types::array_of),
        None => type_of(if oid == oid::INT2 { oid::INT4 } else { oid }),
    }
}

/// Whether text with no type must be respelt for some types: it may be an array, bytes, or a time with an offset.
pub fn depends_on_type(text: &[u8]) -> bool {
    text.starts_with(b"{")
        || text.starts_with(b"\\x")
        || str::from_utf8(text).is_ok_and(|text| without_offset(text).is_some())
}

/// Text that takes whatever type it needs.
pub fn untyped(text: Option<&[u8]>) -> Result<Parameter> {
    Ok(Parameter { text: text.map(utf8).transpose()?.map(String::from), ty: None })
}

/// A value for which the client gave no type, and for which the engine may have found one.
pub fn inferred(ty: Option<&DataType>, bytes: &[u8], is_binary: bool) -> Result<Parameter> {
    let value = decode(ty.map_or(oid::TEXT, oid_of), bytes, is_binary)?;
    // A number stays a literal, so that it is not rounded to the column that it is compared with.
    let ty = ty.filter(|ty| matches!(value, Value::List(_)) || **ty == DataType::Binary).cloned();
    Ok(Parameter { text: spell(value), ty })
}

/// A value of the type that the client gave. A TIMESTAMPTZ is shown in `zone`.
pub fn typed(oid: u32, bytes: Option<&[u8]>, is_binary: bool, zone: &str) -> Result<Parameter> {
    let value = bytes.map_or(Ok(Value::Null), |bytes| decode(oid, bytes, is_binary))?;
    let ty = match element_of(oid).unwrap_or(oid) {
        oid::NUMERIC => Some(match digits(&value) {
            Some((whole, places)) if whole + places <= MAX_DIGITS.into() => {
                DataType::Decimal128((whole + places).max(1) as u8, places as i8)
            }
            _ => DataType::Float64,
        }),
        oid::TIMESTAMPTZ => Some(types::timestamptz(Zone::parse_postgres_setting(zone)?)),
        scalar => type_for(scalar),
    };
    let dimensions = if element_of(oid).is_some() { dimensions(&value).max(1) } else { 0 };
    let ty = ty.map(|ty| (0..dimensions).fold(ty, |ty, _| types::array_of(ty)));
    Ok(Parameter { text: spell(value), ty })
}

fn decode(oid: u32, bytes: &[u8], is_binary: bool) -> Result<Value> {
    if is_binary {
        return read::from_binary(oid, bytes);
    }
    let text = utf8(bytes)?;
    let value = match oid {
        _ if element_of(oid).is_some() => array::parse(text),
        oid::BYTEA => postgres::bytea(bytes).map(|bytes| Value::Text(read::hex(&bytes))),
        oid::DATE | oid::TIMESTAMP => Some(Value::Text(without_offset(text).unwrap_or(text).into())),
        _ => Some(Value::Text(text.into())),
    };
    let message = || format!("cannot read {} as {}", quoted(bytes), super::sql_name(oid));
    value.ok_or_else(|| ClientError::new(code::BAD_TEXT, message()))
}

fn dimensions(value: &Value) -> usize {
    match value {
        Value::List(elements) => 1 + elements.iter().map(dimensions).max().unwrap_or(0),
        _ => 0,
    }
}

/// The most digits before and after the point, if all the value's numbers are decimals.
fn digits(value: &Value) -> Option<(usize, usize)> {
    match value {
        Value::Null => Some((0, 0)),
        Value::List(elements) => elements.iter().try_fold((0, 0), |(whole, places), element| {
            digits(element).map(|own| (own.0.max(whole), own.1.max(places)))
        }),
        Value::Text(text) => {
            let text = text.trim().trim_start_matches(['-', '+']);
            let (number, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
            let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
            whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit()).then_some(())?;
            let shift = isize::from(exponent.parse::<i16>().ok()?);
            Some((
                whole.trim_start_matches('0').len().saturating_add_signed(shift),
                fraction.len().saturating_add_signed(-shift),
            ))
        }
    }
}

/// The engine takes an array as JSON.
fn spell(value: Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::Text(text) => Some(text),
        Value::List(_) => Some(json(&value)),
    }
}

fn json(value: &Value) -> String {
    match value {
        Value::Null => "null".into(),
        Value::List(elements) => format!("[{}]", elements.iter().map(json).collect::<Vec<_>>().join(",")),
        Value::Text(text) => {
            let mut out = vec![];
            write_json_string(text.as_bytes(), &mut out);
            String::from_utf8_lossy(&out).into_owned()
        }
    }
}
