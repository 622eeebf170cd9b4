//! Between BYTES and TEXT.
//!
//! A cast spells bytes as PostgreSQL does, `\x61`. To take them as UTF-8, there are `convert_from` and `convert_to`, and
//! casts to Flink's `STRING` and `BYTES`.

use std::fmt::Write;

use arrow::datatypes::DataType::{Binary, Utf8};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tailrace_common::error::quoted;
use tailrace_common::text::postgres;
use tailrace_common::{Error, Result};

use super::scalar::{Bytes, Text, scalar};
use super::{Bind, Context, array, cast, datafusion, exactly, misuse};
use crate::expr::Expr;
use crate::{Purity, kernel};

pub(super) const FUNCTIONS: &[(&str, Bind)] = &[
    ("encode", |args, _| encode(args)),
    ("decode", |args, _| decode(args)),
    ("convert_from", |args, _| {
        let [bytes, encoding] = exactly(args, "convert_from(bytes, 'UTF8')")?;
        check_utf8(&encoding).and_then(|()| as_utf8(bytes.cast(&Binary)?, false))
    }),
    ("convert_to", |args, _| {
        let [text, encoding] = exactly(args, "convert_to(text, 'UTF8')")?;
        check_utf8(&encoding).and_then(|()| as_utf8(super::text(text, "convert_to(text, 'UTF8')")?, false))
    }),
    ("sha224", |args, context| hash("sha224", args, context)),
    ("sha256", |args, context| hash("sha256", args, context)),
    ("sha384", |args, context| hash("sha384", args, context)),
    ("sha512", |args, context| hash("sha512", args, context)),
];

fn check_utf8(encoding: &Expr) -> Result<()> {
    match encoding.as_text() {
        Some(name) if name.replace('-', "").eq_ignore_ascii_case("utf8") => Ok(()),
        _ => Err(Error::unsupported("an encoding other than 'UTF8'")),
    }
}

/// The text that bytes are in UTF-8, or the other way round. Bytes that are no UTF-8 are an error, or NULL if `lenient`.
pub fn as_utf8(value: Expr, lenient: bool) -> Result<Expr> {
    let to = if value.ty == Binary { Utf8 } else { Binary };
    let body = kernel!(lenient, |lenient: &bool, args, rows| {
        let values = array(&args[0], rows)?;
        cast::convert(&values, if *values.data_type() == Binary { &Utf8 } else { &Binary }, *lenient)
    });
    let (name, purity) = if lenient { ("try_cast", Purity::Total) } else { ("cast", Purity::Fallible) };
    Ok(Expr::call(name, purity, [value], to, body))
}

/// `CAST(bytes AS TEXT)`.
pub(super) fn to_text(bytes: Expr) -> Result<Expr> {
    scalar!("bytea_out", Total, vec![bytes], |bytes: Bytes| -> Text { Some(format!("\\x{}", hex(bytes))) })
}

/// `CAST(text AS BYTEA)`.
pub(super) fn from_text(text: Expr, lenient: bool) -> Result<Expr> {
    if lenient {
        return scalar!("try_bytea_in", Total, vec![text], |text: Text| -> Bytes { postgres::bytea(text.as_bytes()) });
    }
    let call = scalar!("bytea_in", Fallible, vec![text.clone()], |text: Text| -> Bytes {
        Some(postgres::bytea(text.as_bytes()).ok_or_else(|| unreadable(text, "BYTEA"))?)
    })?;
    match text.as_text().filter(|_| call.as_literal().is_none()) {
        Some(text) => Err(Error::query(unreadable(text, "BYTEA").message()).near(text)),
        None => Ok(call),
    }
}

fn unreadable(text: &str, format: &str) -> Error {
    Error::data(format!("cannot read {} as {format}", quoted(text.as_bytes())))
}

fn unknown_format(format: &str) -> Error {
    Error::data(format!("{} is no format of bytes", quoted(format.as_bytes())))
        .hint("choose from: base64, hex, escape; for UTF-8, use convert_from or convert_to")
}

fn hex(bytes: &[u8]) -> String {
    bytes
        .iter()
        .flat_map(|byte| [byte >> 4, byte & 15])
        .filter_map(|digit| char::from_digit(digit.into(), 16))
        .collect()
}

fn encode(mut args: Vec<Expr>) -> Result<Expr> {
    /// The bytes that make a line of 76 characters, after which PostgreSQL breaks base64.
    const LINE_BYTES: usize = 57;
    let first = args.first_mut().ok_or_else(|| misuse("encode(bytes, 'base64')"))?;
    if first.ty == Utf8 && first.as_text().is_none() {
        *first = as_utf8(first.clone(), false)?;
    }
    scalar!("encode", Fallible, args, |bytes: Bytes, format: Text| -> Text {
        let mut text = String::new();
        if format.eq_ignore_ascii_case("hex") {
            text = hex(bytes);
        } else if format.eq_ignore_ascii_case("base64") {
            for line in bytes.chunks(LINE_BYTES) {
                BASE64_STANDARD.encode_string(line, &mut text);
                text.extend((line.len() == LINE_BYTES).then_some('\n'));
            }
        } else if format.eq_ignore_ascii_case("escape") {
            for byte in bytes {
                match byte {
                    b'\\' => text.push_str("\\\\"),
                    0 | 128.. => write!(text, "\\{byte:03o}").map_err(Error::internal)?,
                    _ => text.push((*byte).into()),
                }
            }
        } else {
            return Err(unknown_format(format));
        }
        Some(text)
    })
}

fn decode(args: Vec<Expr>) -> Result<Expr> {
    scalar!("decode", Fallible, args, |text: Text, format: Text| -> Bytes {
        let bytes = match &*format.to_lowercase() {
            "hex" => postgres::from_hex(text.as_bytes()),
            "base64" => BASE64_STANDARD.decode(text.split_ascii_whitespace().collect::<String>()).ok(),
            "escape" => postgres::unescape(text.as_bytes()),
            _ => return Err(unknown_format(format)),
        };
        Some(bytes.ok_or_else(|| unreadable(text, format))?)
    })
}

/// A constant in quotes is bytes here, as in PostgreSQL. Other text is hashed as UTF-8.
fn hash(name: &str, args: Vec<Expr>, context: &Context) -> Result<Expr> {
    let [value] = exactly(args, &format!("{name}(bytes)"))?;
    datafusion::bind(name, vec![if value.as_text().is_some() { value.cast(&Binary)? } else { value }], context)
}
