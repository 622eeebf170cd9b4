//! Matches the names of columns, or of a ROW's fields, with those that some data has.

use std::collections::{HashMap, HashSet};

use arrow::datatypes::Fields;

use crate::{Error, Result};

/// Returns a name without its letter case and its padding.
pub fn folded(name: &str) -> String {
    name.trim().to_lowercase()
}

/// Returns the names of some fields.
pub fn names_of(fields: &Fields) -> Vec<&str> {
    fields.iter().map(|field| field.name().as_str()).collect()
}

/// Finds each wanted name among those that are present.
///
/// Names with the same spelling are paired first. Of the rest, those that differ only in case or padding are paired
/// if that can be done in just one way, and are an error otherwise.
pub fn match_names(wanted: &[impl AsRef<str>], present: &[impl AsRef<str>]) -> Vec<Result<Option<usize>>> {
    let wanted = Vec::from_iter(wanted.iter().map(AsRef::as_ref));
    let present = Vec::from_iter(present.iter().map(AsRef::as_ref));
    let exact: HashMap<&str, usize> = present.iter().enumerate().rev().map(|(at, name)| (*name, at)).collect();
    let claimed: HashSet<&str> = wanted.iter().copied().collect();
    let mut unclaimed: HashMap<String, Vec<usize>> = HashMap::new();
    for (at, name) in present.iter().enumerate().filter(|(_, name)| !claimed.contains(*name)) {
        unclaimed.entry(folded(name)).or_default().push(at);
    }
    let mut rivals: HashMap<String, usize> = HashMap::new();
    for name in wanted.iter().filter(|name| !exact.contains_key(*name)) {
        *rivals.entry(folded(name)).or_default() += 1;
    }
    let find = |name: &&str| {
        if let Some(at) = exact.get(name) {
            return Ok(Some(*at));
        }
        match unclaimed.get(&folded(name)).map_or(&[][..], Vec::as_slice) {
            [] => Ok(None),
            [only] if rivals[&folded(name)] == 1 => Ok(Some(*only)),
            several => Err(ambiguous(name, several.iter().map(|at| present[*at]))),
        }
    };
    wanted.iter().map(find).collect()
}

/// Returns the error for a name that has no exact match, and several matches that differ from it only in case.
pub fn ambiguous<'a>(name: &str, spellings: impl IntoIterator<Item = &'a str>) -> Error {
    let spellings = Vec::from_iter(spellings.into_iter().map(|spelling| format!("\"{spelling}\"")));
    Error::data(format!("it is ambiguous whether \"{name}\" means {}", spellings.join(" or ")))
        .hint("declare it with the exact spelling, in double quotes")
}
