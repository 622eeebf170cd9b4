//! Functions that take JSON text apart. A path is `$`, followed by any of `.name`, `["name"]` and `[index]`.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{AsArray, StringArray};
use arrow::datatypes::DataType::Utf8;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tailrace_common::{Error, Result};

use super::{Bind, array, exactly, misuse, text};
use crate::expr::Expr;
use crate::{Purity, kernel};

pub(super) const FUNCTIONS: &[(&str, Bind)] = &[
    ("json_value", |args, _| extract("json_value", args, Wanted::Scalar)),
    ("json_query", |args, _| extract("json_query", args, Wanted::Nested)),
    ("json_exists", |args, _| Ok(extract("json_exists", args, Wanted::Nothing)?.is_null().negated())),
];

#[derive(Serialize, Deserialize)]
enum Step {
    Field(String),
    Index(usize),
}

/// The kind of JSON value that a function returns.
#[derive(Serialize, Deserialize)]
enum Wanted {
    /// A string's text, or a number or truth value as it is written.
    Scalar,
    /// An object or an array.
    Nested,
    /// Any value, of which only the presence matters.
    Nothing,
}

impl Wanted {
    fn of<'a>(&self, json: &'a str) -> Option<Cow<'a, str>> {
        match (self, json.as_bytes()[0]) {
            (Wanted::Nothing, _) => Some("".into()),
            (Wanted::Nested, first) => matches!(first, b'{' | b'[').then_some(json.into()),
            (Wanted::Scalar, b'"') => serde_json::from_str::<String>(json).ok().map(Cow::Owned),
            (Wanted::Scalar, b'{' | b'[' | b'n') => None,
            (Wanted::Scalar, _) => Some(json.into()),
        }
    }
}

/// Binds a function that returns the value at a path. It gives NULL if there is no such value of the `wanted` kind, or
/// if the text is not JSON.
fn extract(name: &str, args: Vec<Expr>, wanted: Wanted) -> Result<Expr> {
    let usage = format!("{name}(text, '$.a.b[0]'), with a constant path");
    let [json, path] = exactly(args, &usage)?;
    let written = path.as_text().ok_or_else(|| misuse(&usage))?;
    let steps = parse_path(written).ok_or_else(|| {
        Error::query(format!("'{written}' is not a JSON path")).hint("write it like '$.a.b[0]'").near(written)
    })?;
    Ok(Expr::call(
        name,
        Purity::Total,
        [text(json, &usage)?, path],
        Utf8,
        kernel!((steps, wanted), |(steps, wanted): &(Vec<Step>, Wanted), args, rows| {
            let documents = array(&args[0], rows)?;
            let values = documents.as_string::<i32>().iter().map(|json| wanted.of(follow(json?, steps)?));
            Ok(Arc::new(values.collect::<StringArray>()))
        }),
    ))
}

/// Returns the JSON text of the value that a path leads to.
fn follow<'a>(json: &'a str, steps: &[Step]) -> Option<&'a str> {
    if steps.is_empty() {
        return serde_json::from_str::<&RawValue>(json).ok().map(RawValue::get);
    }
    steps.iter().try_fold(json, |json, step| {
        Some(match step {
            Step::Field(name) => {
                serde_json::from_str::<HashMap<Cow<str>, &RawValue>>(json).ok()?.remove(&**name)?.get()
            }
            Step::Index(index) => serde_json::from_str::<Vec<&RawValue>>(json).ok()?.get(*index)?.get(),
        })
    })
}

fn parse_path(path: &str) -> Option<Vec<Step>> {
    let mut rest = path.trim().trim_start_matches("lax ").strip_prefix('$')?;
    let mut steps = vec![];
    while !rest.is_empty() {
        let (opening, closing) = [(".\"", "\""), ("[\"", "\"]"), ("['", "']"), ("[", "]"), (".", "")]
            .into_iter()
            .find(|(o, _)| rest.starts_with(o))?;
        rest = &rest[opening.len()..];
        let end = if closing.is_empty() { rest.find(['.', '[']).unwrap_or(rest.len()) } else { rest.find(closing)? };
        steps.push(match &rest[..end] {
            index if opening == "[" => Step::Index(index.trim().parse().ok()?),
            "" | "*" if opening == "." => return None,
            name => Step::Field(name.into()),
        });
        rest = &rest[end + closing.len()..];
    }
    Some(steps)
}
