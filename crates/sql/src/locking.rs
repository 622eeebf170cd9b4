//! Plans `SELECT ... FOR UPDATE` and `FOR SHARE`.
//!
//! Such a query is planned by itself, with the rows of the tables that it locks after its own columns. The statement
//! around it reads it as a table, whose rows the engine computes and locks before the rest runs.

use std::any::Any;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;

use sqlparser::ast::{self, Cte, Ident, JoinOperator, TableFactor, VisitMut, VisitorMut};
use tailrace_common::{Error, Result};
use tailrace_plan::node::{Node, Plan};
use tailrace_plan::source::{Partition, ScanRequest, Source, Table};

use crate::catalog::{Catalog, OverlayCatalog};
use crate::recursion::PlanQuery;
use crate::syntax::mentions::free_tables;
use crate::syntax::{INTERNAL_PREFIX, TableName, select_all_from};

/// What a query does about a row that another transaction has locked.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum LockWait {
    Wait,
    SkipLocked,
    NoWait,
}

/// A query that locks the rows that its result comes from.
pub struct LockingQuery {
    /// The query. Its first `width` columns are its result.
    pub plan: Plan,
    /// The number of the result's columns.
    pub width: usize,
    /// The tables whose rows it locks.
    pub tables: Vec<LockedTable>,
    /// What it does about a row that is locked already.
    pub wait: LockWait,
}

/// A table whose rows a query locks.
pub struct LockedTable {
    /// The table's name, in lower case.
    pub name: String,
    /// The first of the plan's columns that hold the table's row.
    pub first_column: usize,
    /// True for `FOR UPDATE`, and false for `FOR SHARE`.
    pub is_exclusive: bool,
}

impl LockingQuery {
    /// Returns the query that a plan scans, if it scans one.
    pub fn of(plan: &Plan) -> Option<&LockingQuery> {
        let Node::Scan(table, _) = &plan.node else { return None };
        (&*table.source as &dyn Any).downcast_ref()
    }
}

impl Source for LockingQuery {
    fn open(&self, _: &ScanRequest) -> Result<Vec<Box<dyn Partition>>> {
        Err(Error::internal("a query is read before it has locked its rows"))
    }

    fn size_bytes(&self) -> Option<u64> {
        Some(0)
    }
}

/// Plans each locking query within `query`, adds it to `catalog` as a table, and makes `query` read that table.
pub fn plan_all(query: &mut ast::Query, catalog: &mut OverlayCatalog, plan_query: &PlanQuery) -> Result<()> {
    let mut planner = LockPlanner { plan_query, catalog, in_scope: vec![], taken: vec![] };
    query.visit(&mut planner).break_value().map_or(Ok(()), Err)
}

struct LockPlanner<'a, 'b> {
    plan_query: &'a PlanQuery<'a>,
    catalog: &'a mut OverlayCatalog<'b>,
    /// The `WITH` queries around the one that is being visited.
    in_scope: Vec<Cte>,
    /// The `WITH` clause of each query that is being visited. It is taken out meanwhile, so that it is not visited
    /// twice.
    taken: Vec<Option<ast::With>>,
}

impl VisitorMut for LockPlanner<'_, '_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Error> {
        let mut with = query.with.take();
        for cte in with.iter_mut().flat_map(|with| &mut with.cte_tables) {
            cte.query.visit(self)?;
            self.in_scope.push(cte.clone());
        }
        self.taken.push(with);
        Continue(())
    }

    fn post_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Error> {
        let with = self.taken.pop().flatten();
        let outer = self.in_scope.len() - with.as_ref().map_or(0, |with| with.cte_tables.len());
        if query.locks.is_empty() {
            query.with = with;
        } else if let Err(error) = self.replace(query) {
            return Break(error);
        }
        self.in_scope.truncate(outer);
        Continue(())
    }
}

fn refusal(what: &str) -> Error {
    Error::unsupported(format!("FOR UPDATE or FOR SHARE {what}")).near("for")
}

/// Returns each table in `FROM`, with whether an outer join may give NULLs in its place.
fn factors(select: &ast::Select) -> Vec<(&TableFactor, bool)> {
    let mut all = vec![];
    for from in &select.from {
        let first = all.len();
        all.push((&from.relation, false));
        for join in &from.joins {
            use JoinOperator::*;
            if matches!(join.join_operator, Right(_) | RightOuter(_) | FullOuter(_)) {
                all[first..].iter_mut().for_each(|(_, is_nullable)| *is_nullable = true);
            }
            all.push((&join.relation, matches!(join.join_operator, Left(_) | LeftOuter(_) | FullOuter(_))));
        }
    }
    all
}

fn last_part(name: &ast::ObjectName) -> Option<&Ident> {
    name.0.last()?.as_ident()
}

/// Returns the name by which a query's expressions refer to a table in its `FROM`.
fn reference(factor: &TableFactor) -> Option<&Ident> {
    match factor {
        TableFactor::Table { alias: Some(alias), .. } | TableFactor::Derived { alias: Some(alias), .. } => {
            Some(&alias.name)
        }
        TableFactor::Table { name, .. } => last_part(name),
        _ => None,
    }
}

impl LockPlanner<'_, '_> {
    /// Replaces a locking query, whose `WITH` queries are among those in scope, with a scan of its result.
    fn replace(&mut self, query: &mut ast::Query) -> Result<()> {
        let locks = std::mem::take(&mut query.locks);
        if !self.in_scope.is_empty() {
            let with_token = ast::helpers::attached_token::AttachedToken::empty();
            query.with = Some(ast::With { with_token, recursive: false, cte_tables: self.in_scope.clone() });
        }
        let result = (self.plan_query)(query, self.catalog)?;
        let stored = free_tables(query);
        let ast::SetExpr::Select(select) = &mut *query.body else { return Err(refusal("after UNION or VALUES")) };
        if select.distinct.is_some() || select.group_by != ast::GroupByExpr::Expressions(vec![], vec![]) {
            return Err(refusal("with DISTINCT or GROUP BY"));
        }
        let names = |lock: &ast::LockClause, factor: &TableFactor| {
            let same = |of: &Ident| reference(factor).is_some_and(|name| name.value.eq_ignore_ascii_case(&of.value));
            lock.of.as_ref().is_none_or(|of| last_part(of).is_some_and(same))
        };
        let factors = factors(select);
        let is_unknown = |lock: &&ast::LockClause| !factors.iter().any(|(factor, _)| names(lock, factor));
        if let Some(name) = locks.iter().filter(is_unknown).find_map(|lock| lock.of.as_ref()) {
            return Err(Error::query(format!("FOR UPDATE OF names {name}, which is not in FROM")).coded("42P01"));
        }
        let (mut tables, mut hidden) = (vec![], vec![]);
        for (factor, is_nullable) in factors {
            let mut applied = locks.iter().filter(|lock| names(lock, factor)).peekable();
            if applied.peek().is_none() {
                continue;
            }
            let cure = "name the stored tables to lock, as in FOR UPDATE OF orders";
            let name = match factor {
                _ if is_nullable => return Err(refusal("on the side of an outer join that may be NULL").hint(cure)),
                TableFactor::Table { name, args: None, .. } => last_part(name).map(|name| name.value.to_lowercase()),
                _ => None,
            };
            let (name, table) = name
                .filter(|name| stored.contains(name))
                .zip(reference(factor))
                .ok_or_else(|| refusal("on a subquery, a function or a file").hint(cure))?;
            let first_column = result.columns.len() + hidden.len();
            for column in self.catalog.table(&TableName::Named(name.clone()))?.columns {
                let expr = ast::Expr::CompoundIdentifier(vec![table.clone(), Ident::with_quote('"', column.name)]);
                let alias = Ident::with_quote('"', format!("{INTERNAL_PREFIX}locked {}", hidden.len()));
                hidden.push(ast::SelectItem::ExprWithAlias { expr, alias });
            }
            let is_exclusive = applied.any(|lock| lock.lock_type == ast::LockType::Update);
            tables.push(LockedTable { name, first_column, is_exclusive });
        }
        select.projection.extend(hidden);
        let plan = (self.plan_query)(query, self.catalog).map_err(|_| refusal("with an aggregate"))?;
        if plan.is_unbounded() {
            return Err(refusal("in a query that never ends"));
        }
        let wait = locks.iter().map(|lock| match lock.nonblock {
            None => LockWait::Wait,
            Some(ast::NonBlock::SkipLocked) => LockWait::SkipLocked,
            Some(ast::NonBlock::Nowait) => LockWait::NoWait,
        });
        let wait = wait.max().unwrap_or(LockWait::Wait);
        let source = Arc::new(LockingQuery { plan, width: result.columns.len(), tables, wait });
        let name = format!("{INTERNAL_PREFIX}locking {}", self.catalog.tables.len());
        self.catalog.tables.insert(name.clone(), Plan::scan(Table::new("locked rows", result.fields(), source).into()));
        *query = *select_all_from(vec![Ident::with_quote('"', name)]);
        Ok(())
    }
}
