//! The names of what a query reads from.

use sqlparser::ast;

/// The name of a table, a view or a file in `FROM`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TableName {
    /// The name of a table or a view, in lower case.
    Named(String),
    /// A path in single quotes.
    Path(String),
}

impl TableName {
    /// Converts a parsed name, and drops the schema `public` from it.
    pub(crate) fn of(name: &ast::ObjectName) -> TableName {
        let parts = Vec::from_iter(name.0.iter().filter_map(ast::ObjectNamePart::as_ident));
        if let [ast::Ident { value, quote_style: Some('\''), span: _ }] = parts[..] {
            return TableName::Path(value.clone());
        }
        let parts = Vec::from_iter(parts.iter().map(|part| part.value.to_lowercase()));
        TableName::Named(parts[usize::from(parts.len() == 2 && parts[0] == "public")..].join("."))
    }
}
