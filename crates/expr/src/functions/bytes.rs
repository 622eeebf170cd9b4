//! Functions that convert between BYTES and TEXT.
//!
//! A cast spells bytes as PostgreSQL does, `\x61`. To take them as UTF-8, there are `convert_from` and `convert_to`,
//! and casts to Flink's `STRING` and `BYTES`.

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

/// Converts bytes to text as UTF-8, or text to bytes. Bytes that are not UTF-8 are an error, or NULL if `lenient`.
pub fn as_utf8(value: Expr, lenient: bool) -> Result<Expr> {
    let to = if value.ty == Binary { Utf8 } else { Binary };
    let body = kernel!(lenient, |lenient: &bool, args, rows| {
        let values = array(&args[0], rows)?;
        cast::convert(&values, if *values.data_type() == Binary { &Utf8 } else { &Binary }, *lenient)
    });
    let (name, purity) = if lenient { ("try_cast", Purity::Total) } else { ("cast", Purity::Fallible) };
    Ok(Expr::call(name, purity, [value], to, body))
}

fn unreadable(text: &str, format: &str) -> Error {
    Error::data(format!("cannot read {} as {format}", quoted(text.as_bytes())))
}

fn unknown_format(format: &str) -> Error {
    Error::data(format!("{} is no format of bytes", quoted(format.as_bytes())))
        .hint("choose from: base64, hex, escape; for UTF-8, use convert_from or convert_to")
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
            text = postgres::to_hex(bytes);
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

/// Binds a hash function. A constant in quotes is read as BYTEA, as in PostgreSQL. Other text is hashed as UTF-8.
fn hash(name: &str, args: Vec<Expr>, context: &Context) -> Result<Expr> {
    let [value] = exactly(args, &format!("{name}(bytes)"))?;
    datafusion::bind(name, vec![if value.as_text().is_some() { value.cast(&Binary)? } else { value }], context)
}
