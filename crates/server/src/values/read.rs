//! Reads values from a client. Binary ones become text, so that the engine has one reader of each type.

use tailrace_common::text::postgres::Value;
use tailrace_common::text::postgres::binary::{BinaryArray, Scalar, take_value};

use super::{element_of, find, sql_name};
use crate::error::{ClientError, Result, code};

pub fn utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|_| ClientError::new(code::BAD_ENCODING, "the text is not UTF-8"))
}

/// Decodes a value of the type `oid` that a client has sent in binary.
pub fn from_binary(oid: u32, bytes: &[u8]) -> Result<Value> {
    let value = match element_of(oid) {
        Some(_) => array(bytes),
        None if find(oid).is_some() => scalar(oid, bytes),
        None => {
            return Err(ClientError::unsupported(&format!("a binary value of the type {oid}")).hint("send it as text"));
        }
    };
    value.ok_or_else(|| ClientError::new(code::BAD_BINARY, format!("cannot read the bytes as {}", sql_name(oid))))
}

fn scalar(oid: u32, bytes: &[u8]) -> Option<Value> {
    Scalar::decode(oid, bytes)?.to_text().map(Value::Text)
}

fn array(bytes: &[u8]) -> Option<Value> {
    let BinaryArray { oid, lengths, mut elements } = BinaryArray::decode(bytes)?;
    find(oid)?;
    let value = if lengths.is_empty() { Value::List(vec![]) } else { nested(oid, &lengths, &mut elements)? };
    elements.is_empty().then_some(value)
}

/// Takes the elements of an array with the dimensions `lengths`. With no dimensions, that is a single element.
fn nested(oid: u32, lengths: &[usize], elements: &mut &[u8]) -> Option<Value> {
    match lengths.split_first() {
        Some((length, inner)) => {
            (0..*length).map(|_| nested(oid, inner, elements)).collect::<Option<_>>().map(Value::List)
        }
        None => take_value(elements)?.map_or(Some(Value::Null), |bytes| scalar(oid, bytes)),
    }
}
