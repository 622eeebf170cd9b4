//! Merges the columns that several files, or several parts of one, are found to have.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use arrow::datatypes::{DataType, Field, Fields};
use tailrace_common::names::{match_names, names_of};
use tailrace_common::{Error, Result, types};
use tailrace_plan::source::{ColumnSearch, Coverage, ScanRequest};

/// How two lists of columns are merged. The fields of ROWs are merged in the same way, at any depth.
#[derive(Clone, Copy)]
pub struct Merge {
    /// True if names that differ only in case are one column.
    pub folds_case: bool,
    /// True if a column of the first list keeps its type. Otherwise it gets the type that holds the values of both.
    pub keeps_types: bool,
}

impl Merge {
    /// Returns the columns of `first`, and then those that only `second` has.
    pub fn fields(self, first: &Fields, second: &Fields) -> Fields {
        let mut merged = first.to_vec();
        for (field, known) in second.iter().zip(match_names(&names_of(second), &names_of(first))) {
            match known.ok().flatten().filter(|at| self.folds_case || first[*at].name() == field.name()) {
                Some(at) => {
                    let ty = self.data_type(merged[at].data_type(), field.data_type());
                    merged[at] = Arc::new(Field::new(first[at].name(), ty, true));
                }
                None => merged.push(field.clone()),
            }
        }
        merged.into()
    }

    fn data_type(self, first: &DataType, second: &DataType) -> DataType {
        match (first, second) {
            (DataType::Struct(first), DataType::Struct(second)) => DataType::Struct(self.fields(first, second)),
            (_, DataType::Struct(fields)) if fields.is_empty() && first.is_nested() => first.clone(),
            (DataType::List(first), DataType::List(second)) => {
                types::array_of(self.data_type(first.data_type(), second.data_type()))
            }
            _ if self.keeps_types && !first.is_nested() => first.clone(),
            _ => types::common(first, second).unwrap_or(DataType::Utf8),
        }
    }
}

/// Leaves out the columns whose values come from the names of folders.
pub fn without_folders(fields: &Fields, folders: &Fields) -> Fields {
    let hidden = Vec::from_iter(match_names(&names_of(folders), &names_of(fields)).into_iter().flatten().flatten());
    fields.iter().enumerate().filter(|(at, _)| !hidden.contains(at)).map(|(_, field)| field.clone()).collect()
}

/// Says where a name that the table lacks makes a bad row, because the result would otherwise lose its value.
#[derive(Clone, Copy, Default)]
pub struct RefusesUnknown {
    pub columns: bool,
    /// True if that applies to the fields of a ROW, as `columns` says for the table's columns.
    pub fields: bool,
}

impl RefusesUnknown {
    /// Decides for a table of `width` columns. A table that declares its columns has chosen them, and refuses nothing.
    pub fn new(request: &ScanRequest, width: usize, is_inferred: bool) -> RefusesUnknown {
        let coverage = if is_inferred { request.coverage } else { Coverage::Named };
        // The star of a view or a subquery does not reach the result if the query uses only some of its columns.
        let columns =
            coverage == Coverage::StarExcept || (coverage == Coverage::Star && request.columns.len() == width);
        RefusesUnknown { columns, fields: coverage >= Coverage::Rows }
    }
}

/// Returns the error for a row that has the columns `all`, where the table has only those `known`.
pub fn unknown_column(known: &Fields, all: &Fields) -> Error {
    const MOST_LISTED: usize = 40;
    let is_new = |(at, field): &(usize, &Arc<Field>)| known.get(*at).is_none_or(|known| known != *field);
    let new = Vec::from_iter(all.iter().enumerate().filter(is_new));
    let message = match new.first() {
        Some((at, field)) if *at < known.len() => {
            format!("\"{}\" has a field that its inferred type lacks", field.name())
        }
        Some((_, field)) => format!("the row has \"{}\", which is not among the inferred columns", field.name()),
        None => "the row has a field that is not among the inferred columns".into(),
    };
    let declaration = match all.len() <= MOST_LISTED {
        true => format!("({})", declared(all.iter())),
        false => format!("(..., {})", declared(new.iter().map(|(_, field)| *field).take(MOST_LISTED))),
    };
    Error::data(message)
        .hint(format!("to take it, declare the table's columns: {declaration}"))
        .hint("to leave it out, name the columns and fields that the query needs")
}

/// Spells columns as `CREATE TABLE` takes them.
fn declared<'a>(fields: impl Iterator<Item = &'a Arc<Field>>) -> String {
    fn type_name(ty: &DataType) -> String {
        match ty {
            DataType::Struct(fields) => format!("ROW<{}>", declared(fields.iter())),
            DataType::List(element) => format!("ARRAY<{}>", type_name(element.data_type())),
            DataType::Null | DataType::Map(..) => "TEXT".into(),
            _ => types::name(ty),
        }
    }
    let column = |field: &Arc<Field>| {
        let name = field.name();
        let ty = type_name(field.data_type());
        let is_word = name.starts_with(char::is_alphabetic)
            && name.chars().all(|c| c.is_lowercase() || c.is_ascii_digit() || c == '_');
        if is_word { format!("{name} {ty}") } else { format!("\"{}\" {ty}", name.replace('"', "\"\"")) }
    };
    Vec::from_iter(fields.map(column)).join(", ")
}

/// Finds the columns of each of some parts, on as many threads as the search allows, and merges them in the order of
/// the parts.
pub fn merge_parts<T: Sync>(
    parts: &[T],
    merge: Merge,
    search: &ColumnSearch,
    columns_of: impl Fn(&T) -> Result<Fields> + Sync,
) -> Result<Fields> {
    let next = AtomicUsize::new(0);
    let work = || {
        let mut found: Vec<(usize, Result<Fields>)> = vec![];
        while let (at, false) = (next.fetch_add(1, Relaxed), search.interrupt.load(Relaxed))
            && let Some(part) = parts.get(at)
        {
            let fields = columns_of(part).inspect_err(|_| next.store(parts.len(), Relaxed));
            // Most parts have the columns of the one before, and need no memory.
            if !matches!((found.last(), &fields), (Some((_, Ok(last))), Ok(fields)) if last == fields) {
                found.push((at, fields));
            }
        }
        found
    };
    let mut found = std::thread::scope(|scope| {
        let spawn = |_| std::thread::Builder::new().name("tailrace-search".into()).spawn_scoped(scope, work).ok();
        let others = Vec::from_iter((1..search.threads.min(parts.len())).filter_map(spawn));
        let mut found = work();
        for other in others {
            found.extend(other.join().map_err(|_| Error::internal("the search for columns has panicked"))?);
        }
        Ok::<_, Error>(found)
    })?;
    if search.interrupt.load(Relaxed) {
        return Err(Error::interrupted());
    }
    found.sort_by_key(|(at, _)| *at);
    found.into_iter().try_fold(Fields::empty(), |all, (_, fields)| {
        Ok(if all.len() > types::MAX_COLUMNS { all } else { merge.fields(&all, &fields?) })
    })
}
