//! Text functions that DataFusion lacks or defines otherwise.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, Datum, Scalar, StringArray, StringBuilder};
use arrow::compute::kernels::comparison;
use arrow::compute::kernels::concat_elements::concat_elements_dyn;
use arrow::compute::kernels::length::length;
use arrow::datatypes::DataType::{Binary, Boolean, Int32, Int64, List, Utf8};
use regex::Regex;

use super::{Bind, Context, array, datafusion, exactly, misuse, text};
use crate::expr::{ColumnarValue, Expr, Op, Purity};
use crate::wire::{Portable, Wire};
use crate::{Error, Result, kernel};

pub(super) const FUNCTIONS: &[(&str, Bind)] = &[
    ("regexp_extract", regexp_extract),
    ("regexp_matches", |args, context| datafusion::bind("regexp_like", args, context)),
    ("split", |args, context| datafusion::bind("string_to_array", args, context)),
    ("split_part", split_part),
    ("split_index", |args, context| {
        let [value, separator, index] = exactly(args, "split_index(text, separator, index from 0)")?;
        let parts = datafusion::bind("string_to_array", vec![value, separator], context)?;
        let position = Expr::binary(Op::Add, index.clone().cast(&Int64)?, Expr::literal(1))?;
        let part = datafusion::bind("array_element", vec![parts, position], context)?;
        Ok(part.only_if(Expr::binary(Op::GreaterOrEqual, index, Expr::literal(0))?))
    }),
    ("length", |args, context| {
        let Some(Binary) = args.first().map(|arg| &arg.ty) else { return datafusion::bind("length", args, context) };
        Ok(Expr::call(
            "length",
            Purity::Total,
            exactly::<1>(args, "length(bytes)")?,
            Int32,
            kernel!(|args, rows| { Ok(length(&array(&args[0], rows)?)?) }),
        ))
    }),
    ("concat", |args, context| datafusion::bind("concat", all_text(args)?, context)),
    ("concat_ws", |args, context| datafusion::bind("concat_ws", all_text(args)?, context)),
];

fn all_text(args: Vec<Expr>) -> Result<Vec<Expr>> {
    args.into_iter().map(|arg| arg.cast(&Utf8)).collect()
}

/// A constant separator of one byte is sought a word at a time. DataFusion starts a search anew for each part.
fn split_part(args: Vec<Expr>, context: &Context) -> Result<Expr> {
    let general = datafusion::bind("split_part", args.clone(), context)?;
    let [value, separator, index] = &args[..] else { return Ok(general) };
    let (Utf8, Some(&[separator]), Some(index @ 1..)) =
        (&value.ty, separator.as_text().map(str::as_bytes), index.as_integer())
    else {
        return Ok(general);
    };
    Ok(Expr::call(
        "split_part",
        Purity::Total,
        args,
        Utf8,
        kernel!((separator, index as usize), |&(separator, index): &(u8, usize), args, rows| {
            let values = array(&args[0], rows)?;
            let mut parts = StringBuilder::with_capacity(rows, 8 * rows);
            for value in values.as_string::<i32>() {
                parts.append_option(value.map(|value| {
                    let rest = value.get(past_nth(value.as_bytes(), separator, index - 1)..).unwrap_or_default();
                    &rest[..past_nth(rest.as_bytes(), separator, 1) - 1]
                }));
            }
            Ok(Arc::new(parts.finish()))
        }),
    ))
}

/// The position after the first so many of a byte. With fewer, it is as if one more followed the text.
#[inline]
fn past_nth(text: &[u8], byte: u8, count: usize) -> usize {
    const LOW: u64 = u64::from_ne_bytes([0x7f; 8]);
    let Some(mut count) = count.checked_sub(1) else { return 0 };
    let (words, rest) = text.as_chunks();
    for (word, start) in words.iter().zip((0..).step_by(8)) {
        let differs = u64::from_le_bytes(*word) ^ u64::from_ne_bytes([byte; 8]);
        let mut found = !(((differs & LOW) + LOW) | differs | LOW);
        // The sum of its bytes' top bits.
        let own = ((found >> 7).wrapping_mul(u64::from_ne_bytes([1; 8])) >> 56) as usize;
        if count < own {
            (0..count).for_each(|_| found &= found - 1);
            return start + found.trailing_zeros() as usize / 8 + 1;
        }
        count -= own;
    }
    (8 * words.len()..).zip(rest).filter(|(_, own)| **own == byte).nth(count).map_or(text.len(), |(at, _)| at) + 1
}

/// `left || right`.
pub fn concatenate(left: Expr, right: Expr, context: &Context) -> Result<Expr> {
    let args = match (&left.ty, &right.ty) {
        (List(_), List(_)) => return datafusion::bind("array_concat", vec![left, right], context),
        (Binary, Binary) => vec![left, right],
        _ => all_text(vec![left, right])?,
    };
    let ty = args[0].ty.clone();
    Ok(Expr::call(
        "concatenate",
        Purity::Total,
        args,
        ty,
        kernel!(|args, rows| { Ok(concat_elements_dyn(&array(&args[0], rows)?, &array(&args[1], rows)?)?) }),
    ))
}

/// `value LIKE pattern`, or `ILIKE`.
pub fn like(value: Expr, pattern: Expr, escape: Option<char>, any_case: bool) -> Result<Expr> {
    const USAGE: &str = "LIKE(text, pattern)";
    let pattern = match (escape, pattern.as_text()) {
        (None | Some('\\'), _) => text(pattern, USAGE)?,
        (Some(escape), Some(pattern)) => {
            let (mut respelt, mut chars) = (String::new(), pattern.chars());
            while let Some(c) = chars.next() {
                if c == escape || c == '\\' {
                    respelt.push('\\');
                }
                respelt.push(if c == escape { chars.next().unwrap_or(c) } else { c });
            }
            Expr::literal(respelt)
        }
        (Some(_), None) => return Err(Error::unsupported("ESCAPE with a pattern that is not a constant")),
    };
    let name = if any_case { "ilike" } else { "like" };
    Ok(Expr::call(
        name,
        Purity::Total,
        [text(value, USAGE)?, pattern],
        Boolean,
        kernel!(any_case, |&any_case: &bool, args, rows| {
            let pattern: Box<dyn Datum> = match &args[1] {
                ColumnarValue::Scalar(_) => Box::new(Scalar::new(array(&args[1], 1)?)),
                ColumnarValue::Array(patterns) => Box::new(patterns.clone()),
            };
            let kernel = if any_case { comparison::ilike } else { comparison::like };
            Ok(Arc::new(kernel(&array(&args[0], rows)?, pattern.as_ref())? as BooleanArray))
        }),
    ))
}

fn compile(pattern: &str) -> Result<Regex> {
    Regex::new(pattern).map_err(|error| {
        let cause = error.to_string();
        let cause = cause.lines().last().unwrap_or_default().trim_start_matches("error: ");
        Error::query(format!("bad regular expression: {cause}")).near(pattern)
    })
}

impl Portable for Regex {
    type Form = String;

    fn to_form(&self) -> Result<String> {
        Ok(self.as_str().into())
    }

    fn from_form(pattern: String) -> Result<Regex> {
        compile(&pattern)
    }
}

/// The text of a group of the first match: NULL if there is no match.
fn regexp_extract(mut args: Vec<Expr>, _: &Context) -> Result<Expr> {
    const USAGE: &str = "regexp_extract(text, 'pattern' [, group]), with a constant pattern and group";
    if args.len() == 2 {
        args.push(Expr::literal(0));
    }
    let [value, pattern, group] = exactly(args, USAGE)?;
    let regex = compile(pattern.as_text().ok_or_else(|| misuse(USAGE))?)?;
    let index = group.as_integer().and_then(|index| usize::try_from(index).ok()).ok_or_else(|| misuse(USAGE))?;
    if index >= regex.captures_len() {
        return Err(Error::query(format!("the pattern has no group {index}")).near(regex.as_str()));
    }
    Ok(Expr::call(
        "regexp_extract",
        Purity::Total,
        [text(value, USAGE)?, pattern, group],
        Utf8,
        kernel!((Wire(regex), index), |(regex, index): &(Wire<Regex>, usize), args, rows| {
            let values = array(&args[0], rows)?;
            let mut groups = regex.capture_locations();
            let extracted = values.as_string::<i32>().iter().map(|value| {
                let value = value?;
                regex.captures_read(&mut groups, value)?;
                groups.get(*index).map(|(start, end)| &value[start..end])
            });
            Ok(Arc::new(extracted.collect::<StringArray>()))
        }),
    ))
}
