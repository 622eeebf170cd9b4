//! The columns that an expression may name, and how a name finds one.
//!
//! Names match in any letter case. Case matters only between two columns of one table that differ in nothing else.

use std::collections::HashMap;

use sqlparser::ast::Ident;
use tailrace_common::error::Anchor;
use tailrace_common::{Error, Result};
use tailrace_plan::logical::ColumnId;

/// The SQLSTATE of a name that no column has.
pub const UNDEFINED_COLUMN: &str = "42703";

/// A column as a query's text can name it.
#[derive(Clone)]
pub struct Entry {
    /// The name of its table, in lower case.
    pub table: Option<String>,
    pub name: String,
    /// The name that PostgreSQL gives a result with no alias, such as `count`. It serves if no column has that name.
    pub implicit_name: Option<String>,
    pub id: ColumnId,
    /// The column that it is a copy of, or else itself. Two copies of one column are not ambiguous.
    pub origin: ColumnId,
    pub reach: Reach,
    /// What orders it in `table.*`, if it is among those columns. A `USING` join changes only the order of `*`.
    pub rank: Option<usize>,
}

/// Which ways lead to a column.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// Its name and `*`, with or without its table's name.
    Any,
    /// Only those with its table's name, as for the column that a `USING` join has merged with another.
    Qualified,
    /// Only `*`, as for the bound of a window that a later window hides.
    Star,
    /// Only `count(t.*)`. The column is true in each of the table's rows, and NULL where an outer join has none.
    RowMarker,
}

impl Entry {
    pub fn new(table: Option<&str>, name: &str, id: ColumnId) -> Entry {
        let table = table.map(str::to_lowercase);
        Entry { table, name: name.into(), implicit_name: None, id, origin: id, reach: Reach::Any, rank: Some(id) }
    }

    pub fn nameless(self) -> Entry {
        Entry { reach: Reach::Star, ..self }
    }

    /// The same column, which can be named only with its table.
    pub fn qualified(self) -> Entry {
        Entry { reach: Reach::Qualified, ..self }
    }
}

/// The columns of one `FROM`, and the scope of the query around it.
pub struct Scope<'a> {
    pub entries: Vec<Entry>,
    /// For each name in lower case, the entries that have it.
    by_name: HashMap<String, Vec<usize>>,
    pub outer: Option<&'a Scope<'a>>,
    /// Whether names are found as in revision 0: one that two columns of a table have means the first, and a table hides
    /// none of the queries around it.
    is_legacy: bool,
}

impl<'a> Scope<'a> {
    pub fn new(entries: Vec<Entry>, outer: Option<&'a Scope<'a>>, is_legacy: bool) -> Scope<'a> {
        let mut by_name = HashMap::<String, Vec<usize>>::new();
        for (index, entry) in entries.iter().enumerate() {
            by_name.entry(entry.name.to_lowercase()).or_default().push(index);
        }
        Scope { entries, by_name, outer, is_legacy }
    }

    /// Itself, and then the scopes around it.
    fn levels(&self) -> impl Iterator<Item = &Scope<'a>> {
        std::iter::successors(Some(self), |scope| scope.outer)
    }

    fn has_table(&self, table: &str) -> bool {
        self.entries.iter().any(|entry| entry.table.as_deref() == Some(table))
    }

    /// The innermost scope that has a table of this lower-case name.
    pub fn with_table(&self, table: &str) -> Option<&Scope<'a>> {
        self.levels().find(|scope| scope.has_table(table))
    }

    /// The columns of the innermost table of a name.
    pub fn columns_of(&self, table: &Ident) -> Result<Vec<&Entry>> {
        let name = table.value.to_lowercase();
        let scope = self.with_table(&name).ok_or_else(|| undefined_table(table))?;
        Ok(scope.entries.iter().filter(|entry| entry.table.as_ref() == Some(&name)).collect())
    }

    /// Whether a name alone leads to any column of its own, or to several.
    pub fn has_column(&self, name: &str) -> bool {
        !matches!(self.own(None, &Ident::new(name)), Ok(None))
    }

    /// Its own column of a name, in the table of a lower-case name if one is given.
    pub fn own(&self, table: Option<&str>, name: &Ident) -> Result<Option<&Entry>> {
        let is_reached = |entry: &&Entry| match (table, entry.reach) {
            (Some(table), Reach::Any | Reach::Qualified) => entry.table.as_deref() == Some(table),
            (None, Reach::Any) => true,
            _ => false,
        };
        let lower = name.value.to_lowercase();
        let named = self.by_name.get(&lower).into_iter().flatten().map(|index| &self.entries[*index]);
        let mut found = Vec::from_iter(named.filter(is_reached));
        let is_one_table = found.iter().all(|entry| entry.table == found[0].table);
        if is_one_table && found.iter().any(|entry| entry.name == name.value) {
            found.retain(|entry| entry.name == name.value);
        }
        let is_same = |entry: &&Entry| {
            (entry.origin == found[0].origin || (self.is_legacy && entry.name == found[0].name)) && is_one_table
        };
        if !found.iter().all(is_same) {
            return Err(ambiguous(name));
        }
        Ok(found.first().copied())
    }

    /// Its own column that has a name only implicitly.
    pub fn implicit(&self, table: Option<&str>, name: &Ident) -> Result<Option<&Entry>> {
        let lower = Some(name.value.to_lowercase());
        let mut found = self.entries.iter().filter(|entry| {
            entry.implicit_name == lower
                && entry.reach == Reach::Any
                && table.is_none_or(|table| entry.table.as_deref() == Some(table))
        });
        match (found.next(), found.next()) {
            (_, Some(_)) => Err(ambiguous(name)),
            (first, None) => Ok(first),
        }
    }

    /// The column that a dotted name starts with, and the names of the fields that follow it.
    pub fn find<'n>(&self, parts: &'n [Ident]) -> Result<Option<(&Entry, &'n [Ident])>> {
        const SCHEMAS: [&str; 3] = ["public", "pg_catalog", "information_schema"];
        let first = parts[0].value.to_lowercase();
        if parts.len() > 2 && SCHEMAS.contains(&&*first) && self.with_table(&first).is_none() {
            return self.find(&parts[1..]);
        }
        for scope in self.levels() {
            let lookup =
                |table, name| scope.own(table, name)?.map_or_else(|| scope.implicit(table, name), |own| Ok(Some(own)));
            if let [_, name, fields @ ..] = parts
                && let Some(entry) = lookup(Some(&first), name)?
            {
                return Ok(Some((entry, fields)));
            }
            if let Some(entry) = lookup(None, &parts[0])? {
                return Ok(Some((entry, &parts[1..])));
            }
            // A table hides those of its name in the queries around it.
            if parts.len() > 1 && scope.has_table(&first) && !self.is_legacy {
                break;
            }
        }
        Ok(None)
    }

    /// The error for a dotted name that [`Scope::find`] does not find. `aliases` would have served too.
    pub fn undefined(&self, parts: &[Ident], aliases: &[&str]) -> Error {
        let written = Vec::from_iter(parts.iter().map(|part| &*part.value)).join(".");
        let name = &parts[parts.len().min(2) - 1].value;
        let entries = || self.levels().flat_map(|scope| &scope.entries).filter(|entry| entry.reach == Reach::Any);
        let error = Error::query(format!("column \"{written}\" does not exist")).coded(UNDEFINED_COLUMN);
        let error = match entries().find(|entry| entry.name.eq_ignore_ascii_case(name)) {
            Some(Entry { table: Some(table), name, .. }) => error.hint(format!("did you mean \"{table}.{name}\"?")),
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

/// Where a name is written.
pub fn anchor(name: &Ident) -> Anchor {
    match name.span.start {
        start if start.line > 0 => Anchor::At(start.line, start.column),
        _ => Anchor::Word(name.value.clone()),
    }
}
