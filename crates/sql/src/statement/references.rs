//! What a statement refers to and what a definition says, as far as their text tells.

use sqlparser::ast::Visit;

use super::{ColumnDefinition, Creation, Pairs, Query, Statement};
use crate::syntax::TableName;
use crate::syntax::mentions::Mentions;

/// A hash of some texts that may be stored, since it stays the same from version to version.
pub fn hash(texts: impl IntoIterator<Item = impl AsRef<str>>) -> u64 {
    let bytes = Vec::from_iter(texts.into_iter().flat_map(|text| [text.as_ref().as_bytes(), b"\0"].concat()));
    twox_hash::XxHash64::oneshot(0, &bytes)
}

impl Query {
    fn tables(&self) -> Vec<TableName> {
        let mut mentions = Mentions::default();
        let _ = self.body.visit(&mut mentions);
        // A `WITH` query may hide a table of its name, or read it.
        mentions.tables.into_iter().map(|(name, _)| name).collect()
    }
}

impl Statement {
    /// The tables, views and paths that it reads or writes to.
    pub fn tables(&self) -> Vec<TableName> {
        let named = |name: &String| vec![TableName::Named(name.to_lowercase())];
        match self {
            Statement::Select(query)
            | Statement::Subscribe(query)
            | Statement::CopyTo(query, _)
            | Statement::Update { query, .. }
            | Statement::Delete { query, .. } => query.tables(),
            Statement::Insert(inserts) => {
                inserts.iter().flat_map(|insert| [named(&insert.table), insert.query.tables()].concat()).collect()
            }
            Statement::CopyFrom { table, .. } => named(table),
            Statement::Explain { statement, .. } => statement.tables(),
            Statement::Create { what, .. } => match &**what {
                Creation::View(_, query) | Creation::MaterializedView(_, query, _) | Creation::Snapshot(_, query) => {
                    query.tables()
                }
                _ => vec![],
            },
            _ => vec![],
        }
    }

    /// Returns true if it changes the rows of a table, whose name is given in lower case.
    pub fn writes(&self, name: &str) -> bool {
        match self {
            Statement::Insert(inserts) => inserts.iter().any(|insert| insert.table.to_lowercase() == name),
            Statement::Update { table, .. } | Statement::Delete { table, .. } | Statement::CopyFrom { table, .. } => {
                table.to_lowercase() == name
            }
            _ => false,
        }
    }

    /// The options of the file or the table outside the engine that it copies or defines.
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
    /// How it computes rows from what it reads, whatever its spacing and comments.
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
