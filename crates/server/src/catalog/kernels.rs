//! The kernels of the catalog's functions. They work on text, a row at a time, since the catalog has few rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use arrow::datatypes::DataType;
use tailrace::{Error, Result};
use tailrace_common::text::write_json_string;
use tailrace_expr::functions::array;
use tailrace_expr::kernel::Body;
use tailrace_expr::{ColumnarValue, Expr, Purity, kernel};

use super::snapshot::quote_ident;
use crate::values;

/// The most text that a kernel gives for one batch. Calls that are nested could otherwise double it without end.
const MAX_BYTES: usize = 16 << 20;

/// Returns a call of a kernel that takes all its arguments as text, and gives text.
pub fn text_call(name: &str, purity: Purity, args: &[Expr], body: Body) -> Result<Expr> {
    let args = args.iter().map(|arg| arg.clone().cast(&DataType::Utf8)).collect::<Result<Vec<_>>>()?;
    Ok(Expr::call(name, purity, args, DataType::Utf8, body))
}

/// Runs the body of a [`text_call`] on each row's arguments.
pub fn each_row(
    args: &[ColumnarValue],
    rows: usize,
    compute: impl Fn(&[Option<&str>]) -> Result<Option<String>>,
) -> Result<ArrayRef> {
    let columns = args.iter().map(|arg| array(arg, rows)).collect::<Result<Vec<_>>>()?;
    let mut size_bytes = 0;
    let value = |row| {
        let texts = columns.iter().map(|column| column.is_valid(row).then(|| column.as_string::<i32>().value(row)));
        let value = compute(&Vec::from_iter(texts))?;
        size_bytes += value.as_ref().map_or(0, String::len);
        if size_bytes > MAX_BYTES {
            return Err(Error::data(format!("a catalog function gives more than the limit of {} MB", MAX_BYTES >> 20)));
        }
        Ok(value)
    };
    Ok(Arc::new((0..rows).map(value).collect::<Result<StringArray>>()?))
}

/// Returns a call that gives the text that is paired with its arguments, or else NULL. The key of a pair has the values
/// of several arguments between spaces.
pub fn look_up(name: &str, args: &[Expr], pairs: impl IntoIterator<Item = (impl ToString, String)>) -> Result<Expr> {
    let pairs = BTreeMap::from_iter(pairs.into_iter().map(|(key, text)| (key.to_string(), text)));
    let body = kernel!(pairs, |pairs: &BTreeMap<String, String>, args, rows| each_row(args, rows, |key| {
        Ok(key.iter().copied().collect::<Option<Vec<_>>>().and_then(|key| pairs.get(&key.join(" ")).cloned()))
    }));
    text_call(name, Purity::Total, args, body)
}

/// Binds `quote_ident(name)`.
pub fn bind_quote_ident(args: &[Expr]) -> Result<Expr> {
    let body = kernel!(|args, rows| each_row(args, rows, |name| Ok(name[0].map(quote_ident))));
    text_call("quote_ident", Purity::Fallible, args, body)
}

/// Binds `format_type(oid, modifier)`, which spells a type with the digits of a `numeric`.
pub fn bind_format_type(args: &[Expr]) -> Result<Expr> {
    fn spell(oid: Option<&str>, modifier: Option<&str>) -> Option<String> {
        let name = values::sql_name(oid?.parse().ok()?);
        Some(match modifier.and_then(|modifier| modifier.parse::<u32>().ok()?.checked_sub(4)) {
            Some(digits) => name.replace("numeric", &format!("numeric({},{})", digits >> 16, digits & 0xffff)),
            None => name,
        })
    }
    let body = kernel!(|args, rows| each_row(args, rows, |args| Ok(spell(args[0], args[1]))));
    text_call("format_type", Purity::Total, args, body)
}

/// Binds `format(pattern, values...)`, with the conversions `%s`, `%I` and `%%`.
pub fn bind_format(args: &[Expr]) -> Result<Expr> {
    fn fill(pattern: &str, values: &[Option<&str>]) -> Result<String> {
        let mut values = values.iter();
        let mut next = || values.next().copied().ok_or_else(|| Error::data("format has too few arguments"));
        let mut filled = String::new();
        let mut characters = pattern.chars();
        while let Some(character) = characters.next() {
            match (character, characters.clone().next()) {
                ('%', Some('%')) => filled.push('%'),
                ('%', Some('s')) => filled += next()?.unwrap_or_default(),
                ('%', Some('I')) => filled += &quote_ident(next()?.ok_or_else(|| Error::data("%I cannot be NULL"))?),
                ('%', _) => return Err(Error::data("format takes only %s, %I and %%")),
                _ => filled.push(character),
            }
            if character == '%' {
                characters.next();
            }
        }
        Ok(filled)
    }
    let body =
        kernel!(|args, rows| each_row(args, rows, |args| args[0].map(|pattern| fill(pattern, &args[1..])).transpose()));
    text_call("format", Purity::Fallible, args, body)
}

/// Binds `json_build_object(key, value, ...)`.
pub fn bind_json_build_object(args: &[Expr]) -> Result<Expr> {
    fn object(is_bare: &[bool], args: &[Option<&str>]) -> Result<String> {
        let mut json = vec![b'{'];
        for (index, pair) in args.chunks(2).enumerate() {
            json.extend(if index > 0 { &b", "[..] } else { b"" });
            write_json_string(pair[0].ok_or_else(|| Error::data("a JSON key cannot be NULL"))?.as_bytes(), &mut json);
            json.extend(b" : ");
            match pair[1] {
                Some(text) if !is_bare[2 * index + 1] => write_json_string(text.as_bytes(), &mut json),
                value => json.extend(value.unwrap_or("null").bytes()),
            }
        }
        Ok(String::from_utf8_lossy(&json).into_owned() + "}")
    }
    if !args.len().is_multiple_of(2) || args.iter().any(|arg| arg.ty.is_nested() || arg.ty.is_floating()) {
        return Err(Error::query("json_build_object takes keys and values in turn, and no ARRAY, ROW or DOUBLE"));
    }
    let is_bare = Vec::from_iter(args.iter().map(|arg| arg.ty.is_numeric() || arg.ty == DataType::Boolean));
    let body = kernel!(is_bare, |is_bare: &Vec<bool>, args, rows| each_row(args, rows, |args| {
        object(is_bare, args).map(Some)
    }));
    text_call("json_build_object", Purity::Fallible, args, body)
}
