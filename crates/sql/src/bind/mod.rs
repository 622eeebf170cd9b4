//! Binds a query's syntax: resolves its names as PostgreSQL does, decides its types, and makes the logical plan.
//!
//! Every node of the parser's tree is taken apart with no `..`, so the compiler proves that each clause is used or refused.

mod call;
mod expr;
mod from;
mod group;
mod literal;
mod name;
mod operator;
mod query;
mod results;
mod scope;
mod select;
mod window;

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use arrow::datatypes::DataType;
use sqlparser::ast;
use tailrace_common::{Error, Result, types};
use tailrace_expr::Expr;
use tailrace_expr::functions::Context;
use tailrace_plan::logical::{ColumnId, Definitions, Operator, Relation};
use tailrace_plan::node::Plan;

pub use self::scope::{Entry, Scope, UNDEFINED_COLUMN};
use crate::syntax::{TableName, has_subquery};

/// Binds one statement.
pub struct Binder<'a> {
    context: &'a Context,
    /// The tables and views that it names.
    tables: &'a HashMap<TableName, Plan>,
    /// The tables whose rows it counts with `count(t.*)`, by their names in lower case.
    counted: &'a HashSet<String>,
    /// The `WITH` queries in sight, of which a later one hides an earlier.
    ctes: Vec<Cte>,
    pub definitions: Definitions,
    /// The type that each parameter with no value should have, by its position.
    pub parameters: Vec<(usize, DataType)>,
}

struct Cte {
    name: String,
    relation: Rc<Relation>,
    entries: Vec<Entry>,
}

/// A relation, and the names of its columns in their order.
pub struct Bound {
    pub relation: Relation,
    entries: Vec<Entry>,
}

impl<'a> Binder<'a> {
    pub fn new(context: &'a Context, tables: &'a HashMap<TableName, Plan>, counted: &'a HashSet<String>) -> Binder<'a> {
        Binder { context, tables, counted, ctes: vec![], definitions: Definitions::default(), parameters: vec![] }
    }

    /// Binds an expression that stands on its own, such as a computed column. It may have no aggregate and no subquery.
    pub fn lone_expr(&mut self, expr: &ast::Expr, scope: &Scope) -> Result<Expr> {
        if has_subquery(expr) {
            return Err(Error::unsupported("a subquery in this place").hint("put it in FROM, and join with it"));
        }
        self.clause(scope, "here").expr(expr)
    }

    /// Defines a column of the table of this name.
    pub fn entry(&mut self, table: Option<&str>, name: &str, ty: DataType) -> Entry {
        Entry::new(table, name, self.definitions.add(name, ty))
    }

    fn bound(&self, operator: Operator, entries: Vec<Entry>) -> Bound {
        Bound { relation: self.definitions.relation(operator, entries.iter().map(|entry| entry.id).collect()), entries }
    }

    /// A relation with its input's columns, and then some more.
    fn extend(
        &self,
        input: Relation,
        added: &[ColumnId],
        operator: impl FnOnce(Box<Relation>) -> Operator,
    ) -> Relation {
        let columns = [&input.columns, added].concat();
        self.definitions.relation(operator(input.into()), columns)
    }

    fn filter(&self, input: Relation, condition: Expr) -> Relation {
        self.extend(input, &[], |input| Operator::Filter(input, condition.conjuncts()))
    }

    /// Computes new columns.
    fn project(&mut self, input: Relation, outputs: Vec<(String, Expr)>) -> Bound {
        let entries = outputs.iter().map(|(name, value)| self.entry(None, name, value.ty.clone())).collect();
        self.bound(Operator::Project(input.into(), outputs), entries)
    }

    /// Some of a relation's columns, with their identities, under the names that they have now.
    fn keep(&self, input: Relation, entries: Vec<Entry>) -> Bound {
        let outputs = entries.iter().map(|entry| (entry.name.clone(), self.definitions.column(entry.id))).collect();
        self.bound(Operator::Project(input.into(), outputs), entries)
    }

    fn table(&mut self, plan: Plan) -> Bound {
        let mut entries: Vec<Entry> = vec![];
        // Of a view's columns with one name, the first is the one meant.
        let mut names = HashSet::new();
        for column in &plan.columns {
            let entry = self.entry(None, &column.name, column.ty.clone());
            entries.push(if names.insert(&column.name) { entry } else { entry.nameless() });
        }
        self.bound(Operator::Table(plan.into()), entries)
    }

    /// One row with no column, which a `SELECT` without `FROM` reads.
    fn single_row(&mut self) -> Result<Bound> {
        Ok(self.table(Plan::constant(types::batch(vec![], 1)?)))
    }
}

/// Refuses the first of some clauses that is present. Each comes with the word that marks its place.
fn refuse<const N: usize>(clauses: [(bool, &str); N]) -> Result<()> {
    match clauses.into_iter().find(|(is_present, _)| *is_present) {
        Some((_, clause)) => Err(Error::unsupported(clause).near(clause.split(' ').next().unwrap_or(clause))),
        None => Ok(()),
    }
}

/// Puts the column that `computed` gives for a part of an expression in the place of that part, the largest parts first.
fn replace_parts(expr: &Expr, computed: &impl Fn(&Expr) -> Option<Expr>) -> Expr {
    // A constant stays one, since some functions need theirs to be.
    computed(expr).filter(|_| expr.as_literal().is_none()).unwrap_or_else(|| Expr {
        kind: expr.kind.clone(),
        args: expr.args.iter().map(|arg| replace_parts(arg, computed)).collect(),
        ty: expr.ty.clone(),
    })
}
