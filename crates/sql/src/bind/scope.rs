//! The columns that an expression may name, and how a name finds one.
//!
//! Names match in any letter case. Case matters only between two columns of one table that differ in nothing else.

use std::collections::HashMap;

use sqlparser::ast::Ident;
use tailrace_common::error::Anchor;
use tailrace_common::{Error, Result};
use tailrace_plan::logical::ColumnId;

use super::Revision;

/// The SQLSTATE of the error for a column that does not exist.
pub const UNDEFINED_COLUMN: &str = "42703";

/// A column in scope, with the names by which a query can refer to it.
#[derive(Clone)]
pub struct ScopeColumn {
    /// The name or alias of the column's table, in lower case.
    pub table: Option<String>,
    pub name: String,
    /// The name that PostgreSQL gives an output with no alias, such as `count`. It serves if no other column has that
    /// name.
    pub implicit_name: Option<String>,
    pub id: ColumnId,
    /// The column that this one is a copy of, or else its own id. A name that matches two copies of one column is not
    /// ambiguous.
    pub origin: ColumnId,
    pub visibility: Visibility,
    /// The column's position in `table.*`, if it is among those columns. A `USING` join changes only the order of `*`.
    pub rank: Option<usize>,
}

/// The ways in which a query can refer to a column.
#[derive(Clone, Copy, PartialEq)]
pub enum Visibility {
    /// By its name and by `*`, with or without its table's name.
    Any,
    /// Only with its table's name, as for a column that a `USING` join has merged with another.
    Qualified,
    /// Only by `*`, as for the bound of a window that a later window hides.
    Star,
    /// Only by `count(t.*)`. The column is true in each of the table's rows, and NULL where an outer join has none.
    RowMarker,
}

impl ScopeColumn {
    pub fn new(table: Option<&str>, name: &str, id: ColumnId) -> ScopeColumn {
        let table = table.map(str::to_lowercase);
        ScopeColumn {
            table,
            name: name.into(),
            implicit_name: None,
            id,
            origin: id,
            visibility: Visibility::Any,
            rank: Some(id),
        }
    }

    /// Returns this column such that only `*` refers to it.
    pub fn nameless(self) -> ScopeColumn {
        ScopeColumn { visibility: Visibility::Star, ..self }
    }

    /// Returns this column such that it can be named only with its table.
    pub fn qualified(self) -> ScopeColumn {
        ScopeColumn { visibility: Visibility::Qualified, ..self }
    }
}

/// The columns of one `FROM`, and the scope of the query around it.
pub struct Scope<'a> {
    pub entries: Vec<ScopeColumn>,
    /// For each name in lower case, the entries that have it.
    by_name: HashMap<String, Vec<usize>>,
    pub outer: Option<&'a Scope<'a>>,
    /// The revision of the rules by which names are found.
    revision: Revision,
}

impl<'a> Scope<'a> {
    pub fn new(entries: Vec<ScopeColumn>, outer: Option<&'a Scope<'a>>, revision: Revision) -> Scope<'a> {
        let mut by_name = HashMap::<String, Vec<usize>>::new();
        for (index, entry) in entries.iter().enumerate() {
            by_name.entry(entry.name.to_lowercase()).or_default().push(index);
        }
        Scope { entries, by_name, outer, revision }
    }

    /// Iterates over this scope, and then the scopes around it.
    fn levels(&self) -> impl Iterator<Item = &Scope<'a>> {
        std::iter::successors(Some(self), |scope| scope.outer)
    }

    fn has_table(&self, table: &str) -> bool {
        self.entries.iter().any(|entry| entry.table.as_deref() == Some(table))
    }

    /// Returns the innermost scope that has a table with this lower-case name.
    pub fn with_table(&self, table: &str) -> Option<&Scope<'a>> {
        self.levels().find(|scope| scope.has_table(table))
    }

    /// Returns the columns of the innermost table with this name.
    pub fn columns_of(&self, table: &Ident) -> Result<Vec<&ScopeColumn>> {
        let name = table.value.to_lowercase();
        let scope = self.with_table(&name).ok_or_else(|| undefined_table(table))?;
        Ok(scope.entries.iter().filter(|entry| entry.table.as_ref() == Some(&name)).collect())
    }

    /// Returns true if an unqualified name matches one or more columns of this scope, ignoring the outer scopes.
    pub fn has_column(&self, name: &str) -> bool {
        !matches!(self.local(None, &Ident::new(name)), Ok(None))
    }

    /// Finds a column in this scope, ignoring the outer scopes. If `table` is given, in lower case, the column must be
    /// in it.
    pub fn local(&self, table: Option<&str>, name: &Ident) -> Result<Option<&ScopeColumn>> {
        let is_visible = |entry: &&ScopeColumn| match (table, entry.visibility) {
            (Some(table), Visibility::Any | Visibility::Qualified) => entry.table.as_deref() == Some(table),
            (None, Visibility::Any) => true,
            _ => false,
        };
        let lower = name.value.to_lowercase();
        let named = self.by_name.get(&lower).into_iter().flatten().map(|index| &self.entries[*index]);
        let mut found = Vec::from_iter(named.filter(is_visible));
        let is_one_table = found.iter().all(|entry| entry.table == found[0].table);
        if is_one_table && found.iter().any(|entry| entry.name == name.value) {
            found.retain(|entry| entry.name == name.value);
        }
        let is_same = |entry: &&ScopeColumn| {
            (entry.origin == found[0].origin
                || (self.revision.allows_duplicate_columns() && entry.name == found[0].name))
                && is_one_table
        };
        if !found.iter().all(is_same) {
            return Err(ambiguous(name));
        }
        Ok(found.first().copied())
    }

    /// Is like [`Scope::local`], but finds a column by its implicit name.
    pub fn implicit(&self, table: Option<&str>, name: &Ident) -> Result<Option<&ScopeColumn>> {
        let lower = Some(name.value.to_lowercase());
        let mut found = self.entries.iter().filter(|entry| {
            entry.implicit_name == lower
                && entry.visibility == Visibility::Any
                && table.is_none_or(|table| entry.table.as_deref() == Some(table))
        });
        match (found.next(), found.next()) {
            (_, Some(_)) => Err(ambiguous(name)),
            (first, None) => Ok(first),
        }
    }

    /// Finds the column that a dotted name starts with. Also returns the names of the fields that follow it.
    pub fn find<'n>(&self, parts: &'n [Ident]) -> Result<Option<(&ScopeColumn, &'n [Ident])>> {
        const SCHEMAS: [&str; 3] = ["public", "pg_catalog", "information_schema"];
        let first = parts[0].value.to_lowercase();
        if parts.len() > 2 && SCHEMAS.contains(&&*first) && self.with_table(&first).is_none() {
            return self.find(&parts[1..]);
        }
        for scope in self.levels() {
            let lookup = |table, name| {
                scope.local(table, name)?.map_or_else(|| scope.implicit(table, name), |entry| Ok(Some(entry)))
            };
            if let [_, name, fields @ ..] = parts
                && let Some(entry) = lookup(Some(&first), name)?
            {
                return Ok(Some((entry, fields)));
            }
            if let Some(entry) = lookup(None, &parts[0])? {
                return Ok(Some((entry, &parts[1..])));
            }
            // A table hides the tables with the same name in the queries around it.
            if parts.len() > 1 && scope.has_table(&first) && self.revision.hides_outer_tables() {
                break;
            }
        }
        Ok(None)
    }

    /// Returns the error for a dotted name that [`Scope::find`] does not find. It may suggest one of `aliases`.
    pub fn undefined(&self, parts: &[Ident], aliases: &[&str]) -> Error {
        let written = Vec::from_iter(parts.iter().map(|part| &*part.value)).join(".");
        let name = &parts[parts.len().min(2) - 1].value;
        let entries =
            || self.levels().flat_map(|scope| &scope.entries).filter(|entry| entry.visibility == Visibility::Any);
        let error = Error::query(format!("column \"{written}\" does not exist")).coded(UNDEFINED_COLUMN);
        let error = match entries().find(|entry| entry.name.eq_ignore_ascii_case(name)) {
            Some(ScopeColumn { table: Some(table), name, .. }) => {
                error.hint(format!("did you mean \"{table}.{name}\"?"))
            }
            _ => {
                let mut seen = std::collections::HashSet::new();
                let names = entries().map(|entry| &*entry.name).chain(aliases.iter().copied());
                error.suggest(name, names.filter(|name| seen.insert(*name)))
            }
        };
        let error =
            if name.contains(' ') { error.hint("double quotes make a name; text takes single quotes") } else { error };
        error.anchored(anchor(&parts[0]))
    }
}

pub fn undefined_table(table: &Ident) -> Error {
    Error::query(format!("there is no table \"{}\" in FROM", table.value)).coded("42P01").anchored(anchor(table))
}

fn ambiguous(name: &Ident) -> Error {
    Error::query(format!("column \"{}\" is ambiguous", name.value))
        .coded("42702")
        .hint("write its table before it, or give one of them another name")
        .anchored(anchor(name))
}

/// Returns the anchor for an error about a name.
pub fn anchor(name: &Ident) -> Anchor {
    match name.span.start {
        start if start.line > 0 => Anchor::At(start.line, start.column),
        _ => Anchor::Word(name.value.clone()),
    }
}
