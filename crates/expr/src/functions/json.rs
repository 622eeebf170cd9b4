//! Functions that take JSON text apart. A path is `$`, followed by any of `.name`, `["name"]` and `[index]`.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryBuilder, StringArray};
use arrow::datatypes::DataType::Utf8;
use serde::{Deserialize, Serialize};
use tailrace_common::text::json::{Scanned, Scanner};
use tailrace_common::{Error, Result};

use super::{Bind, array, exactly, misuse, text};
use crate::expr::Expr;
use crate::kernel::{Body, ColumnarValue};
use crate::{Purity, kernel};

pub(super) const FUNCTIONS: &[(&str, Bind)] = &[
    ("json_value", |args, _| extract("json_value", args)),
    ("json_query", |args, _| extract("json_query", args)),
    ("json_exists", |args, _| Ok(extract("json_exists", args)?.is_null().negated())),
];

#[derive(PartialEq, Serialize, Deserialize)]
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
    fn by(function: &str) -> Option<Wanted> {
        match function {
            "json_value" => Some(Wanted::Scalar),
            "json_query" => Some(Wanted::Nested),
            "json_exists" => Some(Wanted::Nothing),
            _ => None,
        }
    }

    fn of<'a>(&self, json: &'a [u8], scratch: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        match (self, json[0]) {
            (Wanted::Nothing, _) => Some(b""),
            (Wanted::Nested, first) => matches!(first, b'{' | b'[').then_some(json),
            (Wanted::Scalar, b'"') => Some(Scanner { bytes: json, at: 0 }.string().ok()?.text(scratch)),
            (Wanted::Scalar, b'{' | b'[' | b'n') => None,
            (Wanted::Scalar, _) => Some(json),
        }
    }
}

pub(super) fn is_extraction(function: &str) -> bool {
    Wanted::by(function).is_some()
}

/// Binds a function that returns the value at a path. It gives NULL if there is no such value of the kind that it
/// wants, or if the text is not JSON.
fn extract(name: &str, args: Vec<Expr>) -> Result<Expr> {
    let usage = format!("{name}(text, '$.a.b[0]'), with a constant path");
    let [json, path] = exactly(args, &usage)?;
    path.as_text().ok_or_else(|| misuse(&usage))?;
    let paths = Paths::new([(name, &path)])?;
    let body = kernel!(paths, |paths: &Paths, args, rows| Ok(paths.extract(&args[0], rows)?.swap_remove(0)));
    Ok(Expr::call(name, Purity::Total, [text(json, &usage)?, path], Utf8, body))
}

/// Returns the kernel that gives a ROW with the result of each of some functions, given with their paths.
pub(super) fn extract_all<'a>(calls: impl IntoIterator<Item = (&'a str, &'a Expr)>) -> Result<Body> {
    let paths = Paths::new(calls)?;
    Ok(kernel!(paths, |paths: &Paths, args, rows| super::rows::row_of_texts(paths.extract(&args[0], rows)?)))
}

/// The paths that one scan follows, and what is wanted at the end of each.
#[derive(Serialize, Deserialize)]
struct Paths {
    root: Node,
    wanted: Vec<Wanted>,
}

/// A place that some paths lead to or through.
#[derive(Default, Serialize, Deserialize)]
struct Node {
    /// The numbers of the paths that end here, and of those that go on.
    ending: Vec<usize>,
    passing: Vec<usize>,
    children: Vec<(Step, Node)>,
}

impl Paths {
    fn new<'a>(calls: impl IntoIterator<Item = (&'a str, &'a Expr)>) -> Result<Paths> {
        let mut paths = Paths { root: Node::default(), wanted: vec![] };
        for (number, (function, path)) in calls.into_iter().enumerate() {
            let written = path.as_text().unwrap_or_default();
            let steps = parse_path(written).ok_or_else(|| {
                Error::query(format!("'{written}' is not a JSON path")).hint("write it like '$.a.b[0]'").near(written)
            })?;
            let mut node = &mut paths.root;
            // No document is read that is deep enough for a longer path.
            for step in steps.into_iter().take(tailrace_common::text::json::MAX_DEPTH + 1) {
                node.passing.push(number);
                let known = node.children.iter().position(|(known, _)| *known == step);
                node = match known {
                    Some(known) => &mut node.children[known].1,
                    None => &mut node.children.push_mut((step, Node::default())).1,
                };
            }
            node.ending.push(number);
            paths.wanted.extend(Wanted::by(function));
        }
        Ok(paths)
    }

    /// Returns a column for each path.
    fn extract(&self, documents: &ColumnarValue, rows: usize) -> Result<Vec<ArrayRef>> {
        let documents = array(documents, rows)?;
        let mut columns = Vec::from_iter(self.wanted.iter().map(|_| BinaryBuilder::with_capacity(rows, 0)));
        let mut found = vec![None; columns.len()];
        let mut scratch = vec![];
        for document in documents.as_string::<i32>() {
            let mut scanner = Scanner { bytes: document.unwrap_or_default().as_bytes(), at: 0 };
            let is_json = self.root.scan(&mut scanner, 0, &mut found, &mut scratch).is_ok() && scanner.peek().is_none();
            for ((column, wanted), json) in columns.iter_mut().zip(&self.wanted).zip(&mut found) {
                column.append_option(json.take().filter(|_| is_json).and_then(|json| wanted.of(json, &mut scratch)));
            }
        }
        let finish =
            |mut column: BinaryBuilder| Ok(Arc::new(StringArray::try_from_binary(column.finish())?) as ArrayRef);
        columns.into_iter().map(finish).collect()
    }
}

impl Node {
    /// Passes over the value at the cursor, and notes the text of each path's value within it. Of two members with one
    /// name, the later counts.
    fn scan<'a>(
        &self,
        scanner: &mut Scanner<'a>,
        depth: usize,
        found: &mut [Option<&'a [u8]>],
        scratch: &mut Vec<u8>,
    ) -> Scanned<()> {
        self.passing.iter().for_each(|path| found[*path] = None);
        let open = scanner.peek().filter(|open| matches!(open, b'{' | b'[') && !self.children.is_empty());
        let start = scanner.at;
        let mut index = 0;
        while let Some(open) = open
            && scanner.next_item(if open == b'{' { b'}' } else { b']' }, index == 0, depth)?
        {
            let name = if open == b'{' { Some(scanner.key()?.text(scratch)) } else { None };
            let leads_here = |(step, _): &&(Step, Node)| match step {
                Step::Field(field) => name == Some(field.as_bytes()),
                Step::Index(wanted) => name.is_none() && *wanted == index,
            };
            match self.children.iter().find(leads_here) {
                Some((_, child)) => child.scan(scanner, depth + 1, found, scratch)?,
                None => _ = scanner.skip(depth + 1)?,
            }
            index += 1;
        }
        if open.is_none() {
            scanner.skip(depth)?;
        }
        self.ending.iter().for_each(|path| found[*path] = Some(&scanner.bytes[start..scanner.at]));
        Ok(())
    }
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
