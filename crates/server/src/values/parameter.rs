//! Converts the values of a Bind message to the engine's parameters.

use arrow::datatypes::DataType;
use tailrace::frontend::Parameter;
use tailrace_common::error::quoted;
use tailrace_common::text::postgres::{Value, array};
use tailrace_common::text::write_json_string;
use tailrace_common::types;

use super::read::{self, utf8};
use super::{element_of, oid, type_of};
use crate::error::{ClientError, Result, code};

/// Returns the type that a Parse message declares, or `None` if the message leaves the choice to the server.
pub fn declared(oid: u32) -> Option<u32> {
    (oid != 0 && oid != oid::UNKNOWN).then_some(oid)
}

/// Returns our type for a parameter's declared type. Clients declare any small number as `int2`, so that becomes INT.
pub fn type_for(oid: u32) -> Option<DataType> {
    match element_of(oid) {
        Some(element) => type_for(element).map(types::array_of),
        None => type_of(if oid == oid::INT2 { oid::INT4 } else { oid }),
    }
}

/// Reads a value for which the client declared no type. `inferred` gives the type that the statement has for it, which
/// is needed only to decode a binary value.
pub fn undeclared(bytes: Option<&[u8]>, is_binary: bool, inferred: impl FnOnce() -> Result<u32>) -> Result<Parameter> {
    let text = match bytes {
        Some(bytes) if is_binary => match read::from_binary(inferred()?, bytes)? {
            Value::Text(text) => Some(text),
            array => Some(array_text(&array)),
        },
        _ => bytes.map(utf8).transpose()?.map(String::from),
    };
    Ok(Parameter { text, ty: None })
}

/// Reads a value of the type that the client declared.
pub fn typed(oid: u32, bytes: Option<&[u8]>, is_binary: bool) -> Result<Parameter> {
    let value = bytes.map_or(Ok(Value::Null), |bytes| decode(oid, bytes, is_binary))?;
    let ty = match element_of(oid).unwrap_or(oid) {
        oid::NUMERIC => Some(tailrace_sql::decimal_type(&value)),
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
    let value = if element_of(oid).is_some() { array::parse(text) } else { Some(Value::Text(text.into())) };
    let message = || format!("cannot read {} as {}", quoted(bytes), super::sql_name(oid));
    value.ok_or_else(|| ClientError::new(code::BAD_TEXT, message()))
}

fn dimensions(value: &Value) -> usize {
    match value {
        Value::List(elements) => 1 + elements.iter().map(dimensions).max().unwrap_or(0),
        _ => 0,
    }
}

/// Returns an array, or an element of one, in PostgreSQL's text form.
fn array_text(value: &Value) -> String {
    match value {
        Value::Null => "NULL".into(),
        Value::List(elements) => format!("{{{}}}", Vec::from_iter(elements.iter().map(array_text)).join(",")),
        Value::Text(text) => {
            let mut element = text.clone().into_bytes();
            array::quote(&mut element, 0);
            String::from_utf8_lossy(&element).into_owned()
        }
    }
}

/// Returns the text of a value whose type is declared. The engine takes such an array as JSON.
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
