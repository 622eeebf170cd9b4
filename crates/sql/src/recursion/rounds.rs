//! Gives a recursion that PostgreSQL accepts the rows that it has there.
//!
//! PostgreSQL's step sees only the rows of the round before, and ours sees all rows so far. That makes no difference if
//! the step treats each row on its own, as filters and joins do. Any other step, such as one with `LIMIT` or `OVER`, is
//! rewritten: each row gets the number of its round, and the step runs on each round's rows apart.

use std::collections::BTreeSet;
use std::ops::ControlFlow::{self, Continue};

use sqlparser::ast::*;
use sqlparser::dialect::GenericDialect;
use sqlparser::parser::Parser;
use tailrace_common::{Error, Result};
use tailrace_expr::aggregate;
use tailrace_expr::user::Functions;

use super::name;
use crate::syntax::mentions::free_tables;
use crate::syntax::{INTERNAL_PREFIX, TableName, select_all_from};

/// A recursive query of the form `base UNION [ALL] step`, whose step must see one round at a time.
pub struct RoundByRound<'a> {
    cte: &'a Cte,
    with: Option<With>,
    base: &'a SetExpr,
    step: &'a SetExpr,
    keeps_duplicates: bool,
}

impl<'a> RoundByRound<'a> {
    /// Takes a recursive query apart, if PostgreSQL accepts it and either its step does not treat each row on its own
    /// or its rows are wanted `in_order` of their rounds.
    pub fn of(cte: &'a Cte, in_order: bool, functions: &Functions) -> Option<RoundByRound<'a>> {
        let mut query = &*cte.query;
        while let (SetExpr::Query(inner), None, false) = (&*query.body, &query.with, is_limited(query)) {
            query = inner;
        }
        let SetExpr::SetOperation { left: base, op: SetOperator::Union, set_quantifier, right: step } = &*query.body
        else {
            return None;
        };
        let keeps_duplicates = *set_quantifier == SetQuantifier::All;
        let itself = BTreeSet::from([name(cte)]);
        if is_limited(query) || query.order_by.is_some() || uses(query, &itself) != 1 || uses(step, &itself) != 1 {
            return None;
        }
        let mut analysis = StepAnalysis {
            readers: itself.clone(),
            itself,
            functions,
            keeps_duplicates,
            is_accepted: true,
            mixes_rows: false,
        };
        analysis.set_operations(step);
        let _ = step.visit(&mut analysis);
        (analysis.is_accepted && (analysis.mixes_rows || in_order)).then(|| RoundByRound {
            cte,
            with: query.with.clone(),
            base,
            step,
            keeps_duplicates,
        })
    }

    /// Returns the query that gives the rows of the first round.
    pub fn base(&self) -> Query {
        Query { with: self.with.clone(), ..query_of(self.base) }
    }

    /// Returns the recursion with the number of the round as an extra last column. `names` are the names of its other
    /// columns.
    pub fn numbered(&self, names: &[String]) -> Result<Cte> {
        let [rounds, round, base, step] =
            ["rounds", "round", "base", "step"].map(|word| format!("\"{INTERNAL_PREFIX}{word}\""));
        let columns = Vec::from_iter((0..names.len()).map(|at| format!("c{at}")));
        let renamed =
            columns.iter().zip(names).map(|(column, name)| format!("{column} AS {}", Ident::with_quote('"', name)));
        let renamed = Vec::from_iter(renamed).join(", ");
        let columns = columns.join(", ");
        let itself = &self.cte.alias.name;
        // The step runs once even if there are no first rows.
        let mut sql = format!(
            "SELECT {columns}, 0 AS round FROM (SELECT * FROM {base}) AS b ({columns})
             UNION ALL
             SELECT {columns}, {round} + 1
             FROM (SELECT round FROM {rounds} UNION SELECT 0 WHERE NOT EXISTS (SELECT * FROM {base})) AS {round} ({round}),
             LATERAL (WITH {itself} AS (SELECT {renamed} FROM {rounds} WHERE round = {round}.{round})
                      SELECT * FROM (SELECT * FROM {step}) AS s) AS s ({columns})"
        );
        if !self.keeps_duplicates {
            sql = format!("SELECT {columns}, min(round) AS round FROM ({sql}) AS u GROUP BY {columns}");
        }
        let parsed = Parser::new(&GenericDialect).try_with_sql(&sql).and_then(|mut parser| parser.parse_query());
        let mut query = parsed.map_err(Error::internal)?;
        let _ = VisitMut::visit(&mut query, &mut PlaceholderFiller([("base", self.base), ("step", self.step)]));
        query.with = self.with.clone();
        let alias = TableAlias {
            name: Ident::with_quote('"', format!("{INTERNAL_PREFIX}rounds")),
            columns: vec![],
            ..self.cte.alias.clone()
        };
        Ok(Cte { alias, query, ..self.cte.clone() })
    }
}

fn query_of(body: &SetExpr) -> Query {
    Query { body: body.clone().into(), ..*select_all_from(vec![]) }
}

/// Replaces each `SELECT * FROM placeholder` with the query that the placeholder stands for.
struct PlaceholderFiller<'a>([(&'a str, &'a SetExpr); 2]);

impl VisitorMut for PlaceholderFiller<'_> {
    type Break = ();

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<()> {
        if let SetExpr::Select(select) = &*query.body
            && let [TableWithJoins { relation: TableFactor::Table { name, .. }, .. }] = &select.from[..]
            && let Some((_, body)) = self
                .0
                .iter()
                .find(|(word, _)| TableName::of(name) == TableName::Named(format!("{INTERNAL_PREFIX}{word}")))
        {
            *query = query_of(body);
        }
        Continue(())
    }
}

fn is_limited(query: &Query) -> bool {
    query.limit_clause.is_some() || query.fetch.is_some()
}

/// Returns true if a query takes the first rows of one table as they come, which in PostgreSQL is round by round.
pub fn takes_first_rows(query: &Query) -> bool {
    let SetExpr::Select(select) = &*query.body else { return false };
    let is_plain = select.selection.is_none() && matches!(&select.from[..], [table] if table.joins.is_empty());
    is_plain && is_limited(query) && query.order_by.is_none()
}

/// Counts how many times `syntax` reads any of the tables in `names`.
fn uses(syntax: &impl Visit, names: &BTreeSet<String>) -> usize {
    free_tables(syntax).iter().filter(|name| names.contains(*name)).count()
}

/// Finds out how the step of a recursion uses the recursion's rows.
struct StepAnalysis<'a> {
    /// The name of the recursion.
    itself: BTreeSet<String>,
    /// The name of the recursion, and the names of the step's `WITH` queries that read it.
    readers: BTreeSet<String>,
    functions: &'a Functions,
    keeps_duplicates: bool,
    /// Whether PostgreSQL accepts the step.
    is_accepted: bool,
    /// Whether the step's result for a set of rows may differ from the union of its results for each row.
    mixes_rows: bool,
}

impl StepAnalysis<'_> {
    fn reads(&self, syntax: &impl Visit) -> bool {
        uses(syntax, &self.readers) > 0
    }

    /// Checks syntax in which PostgreSQL does not let a recursion be named. A `WITH` query that reads the recursion may
    /// stand there.
    fn forbid(&mut self, syntax: &impl Visit) {
        self.is_accepted &= uses(syntax, &self.itself) == 0;
        self.mixes_rows |= self.reads(syntax);
    }

    fn set_operations(&mut self, body: &SetExpr) {
        let SetExpr::SetOperation { left, op, set_quantifier, right } = body else { return };
        let is_all = *set_quantifier == SetQuantifier::All;
        let sides = [self.reads(left), self.reads(right)];
        match op {
            _ if sides == [false; 2] => return,
            // A branch that does not read the recursion gives its rows again in each round.
            SetOperator::Union => self.mixes_rows |= self.keeps_duplicates && !(is_all && sides == [true; 2]),
            _ if is_all => self.forbid(body),
            SetOperator::Intersect => self.mixes_rows |= self.keeps_duplicates || sides == [true; 2],
            SetOperator::Except | SetOperator::Minus => {
                self.forbid(right);
                self.mixes_rows |= self.keeps_duplicates;
            }
        }
        self.set_operations(left);
        self.set_operations(right);
    }

    fn joins(&mut self, from: &TableWithJoins) {
        use JoinOperator::{FullOuter, Left, LeftOuter, Right, RightOuter};
        let mut left = vec![&from.relation];
        for Join { relation, join_operator, .. } in &from.joins {
            if matches!(join_operator, Left(_) | LeftOuter(_) | FullOuter(_)) {
                self.forbid(relation);
            }
            if matches!(join_operator, Right(_) | RightOuter(_) | FullOuter(_)) {
                left.iter().for_each(|table| self.forbid(*table));
            }
            left.push(relation);
        }
        self.mixes_rows |= left.into_iter().filter(|table| self.reads(*table)).count() > 1;
    }

    /// Returns true if the recursion is itself one of the tables of a `FROM`, and not in a subquery there.
    fn is_among(&self, from: &TableWithJoins) -> bool {
        let mut tables = [&from.relation].into_iter().chain(from.joins.iter().map(|join| &join.relation));
        tables.any(|table| match table {
            TableFactor::Table { .. } => uses(table, &self.itself) > 0,
            TableFactor::NestedJoin { table_with_joins, .. } => self.is_among(table_with_joins),
            _ => false,
        })
    }
}

impl Visitor for StepAnalysis<'_> {
    type Break = ();

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        for cte in query.with.iter().flat_map(|with| &with.cte_tables) {
            if self.reads(&cte.query) {
                self.readers.insert(name(cte));
            }
            // Once the name stands for two things, its uses tell nothing, and numbering the rounds is always right.
            self.mixes_rows |= self.itself.remove(&name(cte));
        }
        self.mixes_rows |= is_limited(query) && self.reads(&query.body);
        self.set_operations(&query.body);
        Continue(())
    }

    fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<()> {
        if !self.reads(&select.from) {
            return Continue(());
        }
        select.from.iter().for_each(|from| self.joins(from));
        let mut calls = Calls { functions: self.functions, depth: 0, has_aggregate: false, has_over: false };
        let _ = select.visit(&mut calls);
        self.is_accepted &= !(calls.has_aggregate && select.from.iter().any(|from| self.is_among(from)));
        // QUALIFY is not PostgreSQL's.
        self.is_accepted &= select.qualify.is_none();
        let is_grouped = !matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty());
        self.mixes_rows |= calls.has_aggregate
            || calls.has_over
            || select.having.is_some()
            || matches!(select.distinct, Some(Distinct::On(_)))
            || (self.keeps_duplicates && (is_grouped || select.distinct == Some(Distinct::Distinct)))
            || select.from.iter().filter(|from| self.reads(*from)).count() > 1;
        Continue(())
    }

    fn pre_visit_table_factor(&mut self, table: &TableFactor) -> ControlFlow<()> {
        if let TableFactor::NestedJoin { table_with_joins, .. } = table {
            self.joins(table_with_joins);
        }
        Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        if let Expr::Subquery(subquery) | Expr::Exists { subquery, .. } | Expr::InSubquery { subquery, .. } = expr {
            self.forbid(subquery);
        }
        Continue(())
    }
}

/// Finds the aggregates and the calls with `OVER` of one `SELECT`, leaving out those of its subqueries.
struct Calls<'a> {
    functions: &'a Functions,
    depth: usize,
    has_aggregate: bool,
    has_over: bool,
}

impl Visitor for Calls<'_> {
    type Break = ();

    fn pre_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
        self.depth += 1;
        Continue(())
    }

    fn post_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
        self.depth -= 1;
        Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        if let (Expr::Function(call), 0) = (expr, self.depth) {
            let name = call.name.to_string().to_lowercase();
            let is_aggregate =
                aggregate::names().any(|known| known == name) || self.functions.aggregate(&name).is_some();
            self.has_aggregate |= is_aggregate && call.over.is_none();
            self.has_over |= call.over.is_some();
        }
        Continue(())
    }
}
