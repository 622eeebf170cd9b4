//! What a statement refers to and what a definition says, as far as their text tells.

use sqlparser::ast::Visit;

use super::{ColumnDefinition, Creation, Insert, Pairs, Statement};
use crate::syntax::TableName;
use crate::syntax::mentions::Mentions;

/// Hashes some texts. The result is stored, so it must stay the same from version to version.
pub fn hash(texts: impl IntoIterator<Item = impl AsRef<str>>) -> u64 {
    let bytes = Vec::from_iter(texts.into_iter().flat_map(|text| [text.as_ref().as_bytes(), b"\0"].concat()));
    twox_hash::XxHash64::oneshot(0, &bytes)
}

/// Returns the tables that `syntax` names. The names of `WITH` queries stay in the list, since such a query may read
/// the table that it hides.
fn tables_in(syntax: &impl Visit) -> Vec<TableName> {
    let mut mentions = Mentions::default();
    let _ = syntax.visit(&mut mentions);
    mentions.tables.into_iter().map(|(name, _)| name).collect()
}

impl Insert {
    /// Returns the table that is written to, and those that the query and `ON CONFLICT` read.
    fn tables(&self) -> Vec<TableName> {
        let mut tables = [vec![TableName::Named(self.table.to_lowercase())], tables_in(&self.query.body)].concat();
        if let Some(upsert) = &self.on_conflict {
            tables.extend(upsert.values.iter().map(|(_, value)| value).chain(&upsert.condition).flat_map(tables_in));
        }
        tables
    }
}

impl Statement {
    /// Returns the tables, views and paths that the statement reads or writes.
    pub fn tables(&self) -> Vec<TableName> {
        let named = |name: &String| vec![TableName::Named(name.to_lowercase())];
        match self {
            Statement::Select(query)
            | Statement::Subscribe(query)
            | Statement::CopyTo(query, _)
            | Statement::Update { query, .. }
            | Statement::Delete { query, .. } => tables_in(&query.body),
            Statement::Insert(inserts) => inserts.iter().flat_map(Insert::tables).collect(),
            Statement::CopyFrom { table, .. } => named(table),
            Statement::Explain { statement, .. } => statement.tables(),
            Statement::Create { what, .. } => match &**what {
                Creation::View(_, query) | Creation::MaterializedView(_, query, _) | Creation::Snapshot(_, query) => {
                    tables_in(&query.body)
                }
                _ => vec![],
            },
            _ => vec![],
        }
    }

    /// Returns true if running the statement changes a table or the catalog, or locks rows, so that a READ ONLY
    /// transaction refuses it.
    pub fn is_change(&self) -> bool {
        use Statement::*;
        match self {
            Insert(_) | Update { .. } | Delete { .. } | CopyFrom { .. } => true,
            Create { .. } | Drop { .. } | AddColumn { .. } => true,
            Explain { statement, analyze } => *analyze && statement.is_change(),
            Select(query) | CopyTo(query, _) => query.has_locks,
            _ => false,
        }
    }

    /// Returns true if the statement changes the rows of the table with this lower-case name.
    pub fn writes(&self, name: &str) -> bool {
        match self {
            Statement::Insert(inserts) => inserts.iter().any(|insert| insert.table.to_lowercase() == name),
            Statement::Update { table, .. } | Statement::Delete { table, .. } | Statement::CopyFrom { table, .. } => {
                table.to_lowercase() == name
            }
            _ => false,
        }
    }

    /// Returns the options of a `COPY`, or of a `CREATE TABLE` for an external table.
    pub fn options(&self) -> Option<&Pairs> {
        match self {
            Statement::CopyTo(_, options) | Statement::CopyFrom { options, .. } => Some(options),
            Statement::Create { what, .. } if let Creation::External(table) = &**what => Some(&table.options),
            Statement::Explain { statement, .. } => statement.options(),
            _ => None,
        }
    }
}

impl Creation {
    /// Returns a text that describes how the object computes its rows. Spacing and comments do not affect it.
    pub fn computation(&self) -> String {
        match self {
            Creation::View(names, query) => format!("{} {}", names.join(","), query.body),
            Creation::MaterializedView(_, query, options) => {
                let options = String::from_iter(options.iter().map(|(name, value)| format!(" {name}={value}")));
                format!("{}{options}", query.body)
            }
            Creation::External(table) => {
                let computed = table.columns.iter().filter_map(|(name, column)| match column {
                    ColumnDefinition::Computed(value) => Some(format!("{name} AS {value},")),
                    ColumnDefinition::Stored(_) => None,
                });
                computed.collect()
            }
            _ => String::new(),
        }
    }
}
