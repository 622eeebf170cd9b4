//! Text functions that DataFusion lacks or defines otherwise.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, Datum, Scalar, StringBuilder};
use arrow::compute::kernels::comparison;
use arrow::compute::kernels::concat_elements::concat_elements_dyn;
use arrow::compute::kernels::length::length;
use arrow::datatypes::DataType::{Binary, Boolean, Int32, Int64, List, Null, Utf8};
use tailrace_common::{Error, Result};

use super::scalar::{BigInt, Int, Text, scalar};
use super::{Bind, Context, array, arrays, conditional, datafusion, exactly, regex, text};
use crate::expr::Expr;
use crate::kernel::ColumnarValue;
use crate::{Purity, kernel};

pub(super) const FUNCTIONS: &[(&str, Bind)] = &[
    ("||", concatenate),
    ("split", |args, context| {
        let [value, separator] = exactly(args, "split(text, separator)")?;
        // PostgreSQL splits into characters at a NULL separator, and Flink at an empty one.
        let spelt = conditional::null_if(text(separator.clone(), "split(text, separator)")?, Expr::literal(""))?;
        conditional::unless_null(&[separator], datafusion::bind("string_to_array", vec![value, spelt], context)?)
    }),
    ("split_part", split_part),
    ("split_index", split_index),
    ("substr", |args, context| substring("substr", args, context)),
    ("substring", |args, context| substring("substring", args, context)),
    ("lpad", |args, context| pad("lpad", args, context)),
    ("rpad", |args, context| pad("rpad", args, context)),
    ("chr", |args, _| chr(args)),
    ("to_hex", |args, _| match args.first().map(|arg| &arg.ty) {
        Some(Int64) => scalar!("to_hex", Total, args, |number: BigInt| -> Text { Some(format!("{number:x}")) }),
        _ => scalar!("to_hex", Total, args, |number: Int| -> Text { Some(format!("{number:x}")) }),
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
    ("concat", |args, context| datafusion::bind("concat", all_printed(args)?, context)),
    ("concat_ws", |args, context| datafusion::bind("concat_ws", all_printed(args)?, context)),
];

/// Converts values to text as PostgreSQL's `concat` does, which is like a cast except that booleans are `t` and `f`.
fn all_printed(args: Vec<Expr>) -> Result<Vec<Expr>> {
    let printed = |arg: Expr| match arg.ty {
        Boolean => Expr::case(
            vec![arg.clone(), arg.negated()],
            vec![Expr::literal("t"), Expr::literal("f"), Expr::null(&Utf8)],
        ),
        _ => arg.cast(&Utf8),
    };
    args.into_iter().map(printed).collect()
}

/// Binds `substring`, which takes a position or a regular expression.
fn substring(name: &str, args: Vec<Expr>, context: &Context) -> Result<Expr> {
    match &args[..] {
        [_, pattern] if pattern.ty == Utf8 => regex::substring(args),
        _ => datafusion::bind(name, args, context),
    }
}

/// Binds `lpad` or `rpad`. A negative length counts as 0, since DataFusion would panic on it.
fn pad(name: &str, mut args: Vec<Expr>, context: &Context) -> Result<Expr> {
    if let Some(length) = args.get_mut(1).filter(|length| length.as_integer().is_none_or(|length| length < 0)) {
        *length = conditional::at_least(length.clone().cast(&Int64)?, 0)?;
    }
    datafusion::bind(name, args, context)
}

fn chr(args: Vec<Expr>) -> Result<Expr> {
    scalar!("chr", Fallible, args, |code: BigInt| -> Text {
        let character = u32::try_from(code).ok().filter(|code| *code != 0).and_then(char::from_u32);
        Some(character.ok_or_else(|| Error::data(format!("no character has the code {code}")))?.to_string())
    })
}

/// Binds Flink's `split_index`, which counts from 0. Empty text has no parts, an empty separator means any blank, and a
/// number as the separator is a character's code.
fn split_index(mut args: Vec<Expr>, _: &Context) -> Result<Expr> {
    if let Some(separator) = args.get_mut(1).filter(|separator| separator.ty.is_integer()) {
        *separator = chr(vec![separator.clone()])?;
    }
    scalar!("split_index", Total, args, |value: Text, separator: Text, index: BigInt| -> Text {
        let index = usize::try_from(index).ok().filter(|_| !value.is_empty());
        index.and_then(|index| match separator {
            "" => value.split(char::is_whitespace).nth(index),
            _ => value.split(separator).nth(index),
        })
    })
}

/// Binds `split_part`. A constant separator of one byte is sought eight bytes at a time, where DataFusion would start a
/// new search for each part.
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

/// Returns the position after the `count`th occurrence of `byte`. If there are fewer, one more is taken to follow the
/// text.
#[inline]
fn past_nth(text: &[u8], byte: u8, count: usize) -> usize {
    const LOW: u64 = u64::from_ne_bytes([0x7f; 8]);
    let Some(mut count) = count.checked_sub(1) else { return 0 };
    let (words, rest) = text.as_chunks();
    for (word, start) in words.iter().zip((0..).step_by(8)) {
        let differs = u64::from_le_bytes(*word) ^ u64::from_ne_bytes([byte; 8]);
        let mut found = !(((differs & LOW) + LOW) | differs | LOW);
        // The multiplication adds up the top bits of the bytes, which counts the matches in this word.
        let matches = ((found >> 7).wrapping_mul(u64::from_ne_bytes([1; 8])) >> 56) as usize;
        if count < matches {
            (0..count).for_each(|_| found &= found - 1);
            return start + found.trailing_zeros() as usize / 8 + 1;
        }
        count -= matches;
    }
    (8 * words.len()..).zip(rest).filter(|(_, next)| **next == byte).nth(count).map_or(text.len(), |(at, _)| at) + 1
}

/// Binds `left || right`.
pub(super) fn concatenate(args: Vec<Expr>, context: &Context) -> Result<Expr> {
    let [left, right] = exactly(args, "a || b")?;
    let args = match (&left.ty, &right.ty) {
        (List(_), _) | (_, List(_)) => return arrays::concatenate(left, right, context),
        (Binary, Binary | Null) | (Null, Binary) => vec![left.cast(&Binary)?, right.cast(&Binary)?],
        (Binary, _) | (_, Binary) if left.as_text().or(right.as_text()).is_some() => {
            Expr::unify(vec![left, right], "")?
        }
        _ => vec![left.cast(&Utf8)?, right.cast(&Utf8)?],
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

/// Binds `value LIKE pattern`, or `ILIKE` if `any_case`.
pub fn like(value: Expr, pattern: Expr, escape: Option<char>, any_case: bool) -> Result<Expr> {
    const USAGE: &str = "LIKE(text, pattern)";
    let pattern = match (escape, pattern.as_text()) {
        (None | Some('\\'), _) => text(pattern, USAGE)?,
        (Some(escape), Some(pattern)) => {
            let mut respelt = String::new();
            let mut chars = pattern.chars();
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
