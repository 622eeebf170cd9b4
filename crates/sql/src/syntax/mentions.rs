//! Finds what a query's syntax refers to, before any of it is looked up.

use std::collections::HashSet;
use std::ops::ControlFlow::{self, Continue};

use sqlparser::ast::*;
use sqlparser::tokenizer::Span;

use super::TableName;

/// The tables that a query names, each with its place, and the names of its `WITH` queries.
#[derive(Default)]
pub struct Mentions {
    pub tables: Vec<(TableName, Span)>,
    pub defined: HashSet<String>,
    pub words: HashSet<String>,
    /// The tables whose rows it counts with `count(t.*)`, in lower case.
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

/// The name of each table that some syntax reads, but for those that a `WITH` inside it defines at that place.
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

    /// The queries of a `WITH` are the first to be visited, and each is in scope once it has been.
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
