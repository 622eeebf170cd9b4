//! Finds what a query's syntax refers to, before any of it is looked up.

use std::collections::HashSet;
use std::ops::ControlFlow::{self, Continue};

use sqlparser::ast::*;
use sqlparser::tokenizer::Span;

use super::TableName;

/// The names that occur in a query.
#[derive(Default)]
pub struct Mentions {
    /// Each table that the query reads, and where it is written.
    pub tables: Vec<(TableName, Span)>,
    /// The names of the query's `WITH` queries, in lower case.
    pub defined: HashSet<String>,
    /// Every identifier in the query, in lower case.
    pub words: HashSet<String>,
    /// The tables whose rows the query counts with `count(t.*)`, in lower case.
    pub counted: HashSet<String>,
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
            self.tables.push((TableName::of(name), name.span()));
        }
        Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        if let Expr::Function(Function { args: FunctionArguments::List(list), .. }) = expr
            && let [FunctionArg::Unnamed(FunctionArgExpr::QualifiedWildcard(table))] = &list.args[..]
        {
            self.counted
                .extend(table.0.last().and_then(ObjectNamePart::as_ident).map(|name| name.value.to_lowercase()));
        }
        Continue(())
    }

    fn pre_visit_ident(&mut self, ident: &Ident) -> ControlFlow<()> {
        self.words.insert(ident.value.to_lowercase());
        Continue(())
    }
}

/// Returns the name of each table that `syntax` reads, except those that refer to a `WITH` query inside it.
pub fn free_tables(syntax: &impl Visit) -> Vec<String> {
    let mut finder = FreeTables::default();
    let _ = syntax.visit(&mut finder);
    finder.found
}

#[derive(Default)]
struct FreeTables {
    found: Vec<String>,
    /// For each query that is being visited, the names that its `WITH` defines, and how many of them are in scope yet.
    scopes: Vec<(Vec<String>, usize)>,
}

impl Visitor for FreeTables {
    type Break = ();

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        let ctes = query.with.iter().flat_map(|with| &with.cte_tables);
        let names = Vec::from_iter(ctes.map(|cte| cte.alias.name.value.to_lowercase()));
        let in_scope = if query.with.as_ref().is_some_and(|with| with.recursive) { names.len() } else { 0 };
        self.scopes.push((names, in_scope));
        Continue(())
    }

    /// The visitor reaches the queries of a `WITH` first, so each query that ends brings the next name into scope.
    fn post_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
        self.scopes.pop();
        if let Some((_, in_scope)) = self.scopes.last_mut() {
            *in_scope += 1;
        }
        Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<()> {
        if let TableFactor::Table { name, args: None, .. } = factor
            && let TableName::Named(name) = TableName::of(name)
            && !self
                .scopes
                .iter()
                .flat_map(|(names, in_scope)| names.iter().take(*in_scope))
                .any(|known| *known == name)
        {
            self.found.push(name);
        }
        Continue(())
    }
}
