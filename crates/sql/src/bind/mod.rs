//! Binds a query's syntax: resolves its names as PostgreSQL does, decides its types, and makes the logical plan.
//!
//! Every node of the parser's tree is taken apart with no `..`, so the compiler proves that each clause is used or
//! refused.

mod array;
mod call;
mod expr;
mod from;
mod group;
mod join;
mod legacy;
mod literal;
mod name;
mod operator;
mod parameter;
mod query;
mod scope;
mod select;
mod select_list;
mod system;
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

pub use self::legacy::Revision;
use self::scope::Scope;
pub use self::scope::{ScopeColumn, UNDEFINED_COLUMN};
use crate::catalog::SystemCatalog;
use crate::parameters::Parameters;
use crate::syntax::{TableName, has_subquery};

/// Binds one statement.
pub struct Binder<'a> {
    context: &'a Context,
    revision: Revision,
    /// The tables and views that the statement names.
    tables: &'a HashMap<TableName, Plan>,
    /// The lower-case names of the tables whose rows the statement counts with `count(t.*)`.
    counted: &'a HashSet<String>,
    /// The `WITH` queries that are in scope. A later one hides an earlier one of the same name.
    ctes: Vec<Cte>,
    pub definitions: Definitions,
    parameters: &'a Parameters,
    /// The results that are parameters with no type yet, each with its parameter's index. A set operation may type
    /// them.
    untyped_results: HashMap<ColumnId, usize>,
    system: Option<&'a dyn SystemCatalog>,
    /// The columns that have a type of the system catalog.
    system_types: HashMap<ColumnId, &'static str>,
}

/// A bound `WITH` query.
struct Cte {
    name: String,
    relation: Rc<Relation>,
    entries: Vec<ScopeColumn>,
}

/// A bound relation, and the names of its columns in their order.
pub struct BoundRelation {
    pub relation: Relation,
    entries: Vec<ScopeColumn>,
}

impl<'a> Binder<'a> {
    pub fn new(
        context: &'a Context,
        tables: &'a HashMap<TableName, Plan>,
        counted: &'a HashSet<String>,
        parameters: &'a Parameters,
        system: Option<&'a dyn SystemCatalog>,
    ) -> Binder<'a> {
        let revision = Revision::of(context.is_legacy);
        Binder {
            context,
            revision,
            tables,
            counted,
            ctes: vec![],
            definitions: Definitions::default(),
            parameters,
            untyped_results: HashMap::new(),
            system,
            system_types: HashMap::new(),
        }
    }

    /// Binds an expression that stands on its own, such as a computed column. It may have no aggregate and no subquery.
    pub fn lone_expr(&mut self, expr: &ast::Expr, scope: &Scope) -> Result<Expr> {
        if has_subquery(expr) {
            return Err(Error::unsupported("a subquery in this place").hint("put it in FROM, and join with it"));
        }
        self.clause(scope, "here").expr(expr)
    }

    /// Defines a new column, which can be named with `table` before it.
    pub fn entry(&mut self, table: Option<&str>, name: &str, ty: DataType) -> ScopeColumn {
        ScopeColumn::new(table, name, self.definitions.add(name, ty))
    }

    /// Makes the relation that `operator` gives, whose columns are `entries`.
    fn bound(&self, operator: Operator, entries: Vec<ScopeColumn>) -> BoundRelation {
        BoundRelation {
            relation: self.definitions.relation(operator, entries.iter().map(|entry| entry.id).collect()),
            entries,
        }
    }

    /// Makes a relation that has the columns of `input`, followed by the `added` ones.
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

    /// Makes a projection, each of whose outputs is a new column.
    fn project(&mut self, input: Relation, outputs: Vec<(String, Expr)>) -> BoundRelation {
        let entries = outputs.iter().map(|(name, value)| self.entry(None, name, value.ty.clone())).collect();
        self.bound(Operator::Project(input.into(), outputs), entries)
    }

    /// Makes a projection that keeps some columns of `input`, with their identities, under the names in `entries`.
    fn keep(&self, input: Relation, entries: Vec<ScopeColumn>) -> BoundRelation {
        let outputs = entries.iter().map(|entry| (entry.name.clone(), self.definitions.column(entry.id))).collect();
        self.bound(Operator::Project(input.into(), outputs), entries)
    }

    fn table(&mut self, plan: Plan) -> BoundRelation {
        let mut entries: Vec<ScopeColumn> = vec![];
        // If several columns of a view have one name, that name means the first.
        let mut names = HashSet::new();
        for column in &plan.columns {
            let entry = self.entry(None, &column.name, column.ty.clone());
            entries.push(if names.insert(&column.name) { entry } else { entry.nameless() });
        }
        self.bound(Operator::Table(plan.into()), entries)
    }

    /// Makes the one row with no columns that a `SELECT` without `FROM` reads.
    fn single_row(&mut self) -> Result<BoundRelation> {
        Ok(self.table(Plan::constant(types::batch(vec![], 1)?)))
    }
}

/// Refuses the first clause that is present. The error points at the first word of the clause's name.
fn refuse<const N: usize>(clauses: [(bool, &str); N]) -> Result<()> {
    match clauses.into_iter().find(|(is_present, _)| *is_present) {
        Some((_, clause)) => Err(Error::unsupported(clause).near(clause.split(' ').next().unwrap_or(clause))),
        None => Ok(()),
    }
}

/// Replaces each part of an expression for which `computed` gives a column with that column, the largest parts first.
fn replace_parts(expr: &Expr, computed: &impl Fn(&Expr) -> Option<Expr>) -> Expr {
    // Constants are not replaced, since some functions need a constant argument.
    computed(expr).filter(|_| expr.as_literal().is_none()).unwrap_or_else(|| Expr {
        kind: expr.kind.clone(),
        args: expr.args.iter().map(|arg| replace_parts(arg, computed)).collect(),
        ty: expr.ty.clone(),
    })
}
