//! The names of what a query reads from.

use sqlparser::ast;

/// What a query reads from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TableName {
    /// A table or a view, in lower case.
    Named(String),
    /// A path in single quotes.
    Path(String),
}

impl TableName {
    pub(crate) fn of(name: &ast::ObjectName) -> TableName {
        let parts = Vec::from_iter(name.0.iter().filter_map(ast::ObjectNamePart::as_ident));
        if let [ast::Ident { value, quote_style: Some('\''), span: _ }] = parts[..] {
            return TableName::Path(value.clone());
        }
        let parts = Vec::from_iter(parts.iter().map(|part| part.value.to_lowercase()));
        TableName::Named(parts[usize::from(parts.len() == 2 && parts[0] == "public")..].join("."))
    }
}
