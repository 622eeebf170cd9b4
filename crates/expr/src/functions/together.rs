//! Calls that take one text apart, and can do so in one pass: the groups of a regular expression, or paths in JSON.

use arrow::array::AsArray;
use arrow::datatypes::DataType;
use tailrace_common::Result;

use super::rows::text_fields;
use super::{array, json, regex};
use crate::expr::Expr;
use crate::{Kernel, Purity, kernel};

/// A kernel and its arguments.
pub type CallOf<'a> = (&'a Kernel, &'a [Expr]);

/// Returns what a call has in common with those that it can share a pass with, if there can be any.
pub fn shared_arguments<'a>((kernel, args): CallOf<'a>) -> Option<&'a [Expr]> {
    match &*kernel.name {
        _ if kernel.body.is_local() || kernel.purity != Purity::Total => None,
        "regexp_extract" if args.len() == 3 => Some(&args[..2]),
        name if json::is_extraction(name) && args.len() == 2 => Some(&args[..1]),
        _ => None,
    }
}

/// Returns one call for several that have the same [`shared_arguments`]. It gives a ROW of their results.
pub fn together(calls: &[CallOf]) -> Result<Expr> {
    let (first, args) = calls[0];
    let lasts = calls.iter().filter_map(|(_, args)| args.last());
    let (name, body) = match json::is_extraction(&first.name) {
        true => ("json_values", json::extract_all(calls.iter().map(|(kernel, args)| (&*kernel.name, &args[1])))?),
        false => ("regexp_groups", regex::extract_all(&args[1], lasts.clone())?),
    };
    let args = Vec::from_iter(args[..args.len() - 1].iter().chain(lasts).cloned());
    Ok(Expr::call(name, Purity::Total, args, DataType::Struct(text_fields(calls.len())), body))
}

/// Returns the call that takes one result out of the ROW that [`together`] gives.
pub fn result_of(row: Expr, index: usize) -> Expr {
    let body =
        kernel!(index, |index: &usize, args, rows| Ok(array(&args[0], rows)?.as_struct().column(*index).clone()));
    Expr::call("result", Purity::Total, [row, Expr::literal(index as i32 + 1)], DataType::Utf8, body)
}
