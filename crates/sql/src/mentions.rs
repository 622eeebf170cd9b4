//! Finds what a query's syntax refers to, before any of it is looked up.

use std::collections::HashSet;
use std::ops::ControlFlow::{self, Continue};

use datafusion_sql::sqlparser::ast::*;
use datafusion_sql::sqlparser::tokenizer::Span;

use crate::TableName;
use crate::names::table_name;

/// The tables that a query names, each with its place, and the names of its `WITH` queries.
#[derive(Default)]
pub struct Mentions {
    pub tables: Vec<(TableName, Span)>,
    pub defined: HashSet<String>,
    pub words: HashSet<String>,
    pub has_parameters: bool,
}

impl Visitor for Mentions {
    type Break = ();

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        self.defined
            .extend(query.with.iter().flat_map(|with| &with.cte_tables).map(|cte| cte.alias.name.value.to_lowercase()));
        Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<()> {
        if let TableFactor::Table { name, args: None, .. } = factor {
            self.tables.push((table_name(name), name.span()));
        }
        Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        self.has_parameters |= matches!(expr, Expr::Value(ValueWithSpan { value: Value::Placeholder(_), .. }));
        Continue(())
    }

    fn pre_visit_ident(&mut self, ident: &Ident) -> ControlFlow<()> {
        self.words.insert(ident.value.to_lowercase());
        Continue(())
    }
}
