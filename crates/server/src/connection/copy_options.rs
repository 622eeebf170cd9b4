//! Checks the options of `COPY ... FROM STDIN` and `COPY ... TO STDOUT`, and fills in their defaults.

use tailrace_plan::settings::{choice, flag};
use tailrace_sql::Pairs;

use crate::copy::{Format, Options};
use crate::error::{ClientError, Result, code};

/// Returns the options that the parser's names and values stand for. One that the format has no use for is refused.
pub fn read(pairs: &Pairs) -> Result<Options> {
    let get = |name: &str| {
        let mut values = pairs.iter().filter(|(known, _)| known == name).map(|(_, value)| value.as_str());
        match (values.next(), values.next()) {
            (_, Some(_)) => Err(ClientError::new(code::SYNTAX, format!("{} is given twice", name.to_uppercase()))),
            (value, None) => Ok(value),
        }
    };
    let character = |name: &str| match get(name)?.map(str::as_bytes) {
        None => Ok(None),
        Some([byte]) if !matches!(byte, b'\n' | b'\r') => Ok(Some(*byte)),
        Some(_) => Err(ClientError::new(
            code::BAD_SETTING,
            format!("{} must be one byte, and no line end", name.to_uppercase()),
        )),
    };
    let format_name = choice("FORMAT", get("format")?.unwrap_or("text"), &["text", "csv", "binary"])?;
    let (format, unused): (_, &[&str]) = match format_name {
        "text" => (Format::Text, &["quote", "escape"]),
        "csv" => (Format::Csv, &[]),
        _ => (Format::Binary, &["quote", "escape", "delimiter", "null"]),
    };
    let has_header = flag("HEADER", get("header")?.unwrap_or("false"))?;
    let unused = pairs.iter().map(|(name, _)| name.as_str()).find(|name| unused.contains(name));
    if let Some(name) = unused.or((has_header && format == Format::Binary).then_some("header")) {
        return Err(ClientError::unsupported(&format!("{} with FORMAT {format_name}", name.to_uppercase())));
    }
    choice("ENCODING", get("encoding")?.unwrap_or("utf8"), &["utf8", "utf-8"])?;
    // FREEZE spares PostgreSQL a later vacuum. Rows here never need one, so either value is honoured.
    flag("FREEZE", get("freeze")?.unwrap_or("false"))?;
    let is_csv = format == Format::Csv;
    let quote = character("quote")?.unwrap_or(b'"');
    let delimiter = character("delimiter")?.unwrap_or(if is_csv { b',' } else { b'\t' });
    let clashes = if is_csv { delimiter == quote } else { delimiter == b'\\' || delimiter.is_ascii_alphanumeric() };
    if clashes {
        return Err(ClientError::new(code::BAD_SETTING, format!("the delimiter cannot be {}", char::from(delimiter))));
    }
    let null = get("null")?.unwrap_or(if is_csv { "" } else { "\\N" }).into();
    Ok(Options { format, has_header, delimiter, null, quote, escape: character("escape")?.unwrap_or(quote) })
}
