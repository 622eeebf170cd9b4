//! Plans `WITH RECURSIVE`. Its queries may name each other, so each is planned separately, with the others as tables,
//! until their types settle. The outer query then reads the results as tables.

mod rounds;

use std::collections::{BTreeSet, HashMap};
use std::ops::ControlFlow::{self, Break, Continue};

use arrow::datatypes::DataType;
use sqlparser::ast::{self, Cte, SetExpr, SetOperator, Visit, VisitMut, VisitorMut};
use tailrace_common::{Error, Result, types};
use tailrace_expr::SortKey;
use tailrace_plan::node::{Node, Plan};
use tailrace_plan::settings::Settings;
use tailrace_plan::source::Column;

use self::rounds::{RoundByRound, takes_first_rows};
use crate::bind::Revision;
use crate::catalog::{Catalog, OverlayCatalog};
use crate::syntax::mentions::free_tables;
use crate::syntax::{INTERNAL_PREFIX, TableName, select_all_from};

/// How many times the types of a recursion's columns may widen.
const MAX_WIDENINGS: usize = 4;
/// The scale of a DECIMAL that gains places in each round, as `balance * 1.05` does.
const GROWING_PLACES: i8 = 16;

/// Plans a query over the tables of a catalog.
pub type PlanQuery<'a> = dyn Fn(&ast::Query, &mut dyn Catalog) -> Result<Plan> + 'a;

/// Plans each recursive query within `query`, adds it to `catalog` as a table, and makes `query` read that table.
pub fn plan_all(
    query: &mut ast::Query,
    catalog: &mut OverlayCatalog,
    settings: &Settings,
    plan_query: &PlanQuery,
) -> Result<()> {
    let mut finder = RecursionPlanner { settings, plan_query, catalog, in_scope: vec![], taken: vec![] };
    VisitMut::visit(query, &mut finder).break_value().map_or(Ok(()), Err)
}

/// Visits a query, and plans each `WITH RECURSIVE` in it.
struct RecursionPlanner<'a, 'b> {
    settings: &'a Settings,
    plan_query: &'a PlanQuery<'a>,
    catalog: &'a mut OverlayCatalog<'b>,
    /// The `WITH` queries around the one that is being visited.
    in_scope: Vec<Cte>,
    /// The `WITH` clause of each query that is being visited. It is taken out meanwhile, so that it is not visited
    /// twice.
    taken: Vec<Option<ast::With>>,
}

impl VisitorMut for RecursionPlanner<'_, '_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Error> {
        let mut with = query.with.take();
        if let Some(with) = &mut with {
            if std::mem::take(&mut with.recursive)
                && let Err(error) = self.plan(with, takes_first_rows(query))
            {
                return Break(error);
            }
            for cte in &mut with.cte_tables {
                VisitMut::visit(&mut cte.query, self)?;
                self.in_scope.push(cte.clone());
            }
        }
        self.taken.push(with);
        Continue(())
    }

    fn post_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Error> {
        query.with = self.taken.pop().flatten();
        self.in_scope.truncate(self.in_scope.len() - query.with.as_ref().map_or(0, |with| with.cte_tables.len()));
        Continue(())
    }
}

fn name(cte: &Cte) -> String {
    cte.alias.name.value.to_lowercase()
}

/// Returns the tables that `syntax` names and does not define.
fn named(syntax: &impl Visit) -> BTreeSet<String> {
    free_tables(syntax).into_iter().collect()
}

/// Returns true if a plan reads the rows of a recursion that is still being planned.
fn has_variable(plan: &Plan) -> bool {
    matches!(plan.node, Node::Variable(_))
        || (!matches!(plan.node, Node::Recursive(_)) && plan.inputs.iter().any(has_variable))
}

impl RecursionPlanner<'_, '_> {
    /// Plans the queries of one `WITH RECURSIVE`. With `in_order`, the rows must come round by round.
    fn plan(&mut self, with: &mut ast::With, in_order: bool) -> Result<()> {
        let mut left = Vec::from_iter(&with.cte_tables);
        let mut done = HashMap::<String, Plan>::new();
        while !left.is_empty() {
            // The smallest set of queries that names no query outside itself is either one plain query or one
            // recursion.
            let reachable = |start: &&Cte| {
                let mut names = BTreeSet::from([name(start)]);
                while let Some(more) = left
                    .iter()
                    .filter(|cte| names.contains(&name(cte)))
                    .map(|cte| named(&cte.query))
                    .find(|more| !more.is_subset(&names))
                {
                    names.extend(more);
                }
                left.iter().map(|cte| name(cte)).filter(|name| names.contains(name)).collect::<Vec<_>>()
            };
            let names = left.iter().map(reachable).min_by_key(Vec::len).unwrap_or_default();
            let group: Vec<&Cte> = left.extract_if(.., |cte| names.contains(&name(cte))).collect();
            let settings = self.settings;
            let plans = match group[..] {
                [one] if !named(&one.query).contains(&name(one)) => vec![self.member(one, &one.query, with, &done)?],
                [one]
                    if Revision::of(settings.is_legacy()).recurses_by_rounds()
                        && let Some(query) = RoundByRound::of(one, in_order, &settings.functions) =>
                {
                    vec![self.by_rounds(one, &query, in_order, with, &done)?]
                }
                _ => self.recursion(&group, with, &done)?,
            };
            done.extend(names.into_iter().zip(plans));
        }
        for cte in &mut with.cte_tables {
            let table = format!("{INTERNAL_PREFIX}recursion {}", self.catalog.tables.len());
            self.catalog.tables.insert(table.clone(), done[&name(cte)].clone());
            (cte.query, cte.alias.columns) = (select_all_from(vec![ast::Ident::with_quote('"', table)]), vec![]);
        }
        Ok(())
    }

    /// Plans `query` as the definition of `cte`, one of the queries of `like`. It can also read `tables`.
    fn member(
        &mut self,
        cte: &Cte,
        query: &ast::Query,
        like: &ast::With,
        tables: &HashMap<String, Plan>,
    ) -> Result<Plan> {
        let mut query = query.clone();
        let outer: Vec<Cte> = self
            .in_scope
            .iter()
            .filter(|outer| !like.cte_tables.iter().any(|inner| name(inner) == name(outer)))
            .cloned()
            .collect();
        if !outer.is_empty() {
            let empty = || ast::With { cte_tables: vec![], ..like.clone() };
            query.with.get_or_insert_with(empty).cte_tables.splice(0..0, outer);
        }
        let mut plan = (self.plan_query)(&query, &mut OverlayCatalog { below: self.catalog, tables: tables.clone() })?;
        if cte.alias.columns.len() > plan.columns.len() {
            let message = format!(
                "\"{}\" names {} columns, but its query has {}",
                name(cte),
                cte.alias.columns.len(),
                plan.columns.len()
            );
            return Err(Error::query(message).near(name(cte)));
        }
        for (column, alias) in plan.columns.iter_mut().zip(&cte.alias.columns) {
            column.name.clone_from(&alias.name.value);
        }
        Ok(plan)
    }

    /// Plans a recursion whose step must see one round at a time.
    fn by_rounds(
        &mut self,
        cte: &Cte,
        query: &RoundByRound,
        in_order: bool,
        with: &ast::With,
        done: &HashMap<String, Plan>,
    ) -> Result<Plan> {
        let base = self.member(cte, &query.base(), with, done)?;
        let names = Vec::from_iter(base.columns.iter().map(|column| column.name.clone()));
        // The query is first planned as it is written, so that its errors name nothing that the rewriting adds.
        let mut tables = done.clone();
        tables.insert(name(cte), base);
        self.member(cte, &cte.query, with, &tables)?;
        let numbered = self.recursion(&[&query.numbered(&names)?], with, done)?.remove(0);
        let round = SortKey::ascending(numbered.column(names.len()));
        let numbered = if in_order { numbered.sort(vec![round]) } else { numbered };
        let outputs = names.into_iter().enumerate().map(|(at, name)| (name, numbered.column(at))).collect();
        Ok(numbered.project(outputs))
    }

    /// Plans queries that name each other, and returns a plan for each. `done` has the queries that are planned
    /// already.
    fn recursion(&mut self, group: &[&Cte], with: &ast::With, done: &HashMap<String, Plan>) -> Result<Vec<Plan>> {
        let names: Vec<String> = group.iter().map(|cte| name(cte)).collect();
        for other in group.iter().flat_map(|cte| named(&cte.query)).filter(|other| !names.contains(other)) {
            if done
                .get(&other)
                .cloned()
                .or(self.catalog.table(&TableName::Named(other.clone())).ok())
                .is_some_and(|plan| has_variable(&plan))
            {
                let error = Error::unsupported("a recursion that names one around it");
                return Err(error.hint("put both in one WITH RECURSIVE").near(other));
            }
        }
        // A query's columns are those of its branches that name only queries whose columns are known already.
        let mut tables = done.clone();
        let mut unknown = BTreeSet::from_iter(names.clone());
        let variable = |index: usize, columns: Vec<Column>| Plan::new(Node::Variable(index), vec![], columns);
        while let Some(first) = unknown.first().cloned() {
            let start = |(index, cte): (usize, &&Cte)| {
                let mut query = cte.query.clone();
                let _ = VisitMut::visit(&mut query, &mut BranchPruner(&unknown));
                (unknown.contains(&names[index]) && named(&query).is_disjoint(&unknown)).then_some((index, query))
            };
            let (index, query) = group.iter().enumerate().find_map(start).ok_or_else(|| {
                Error::query(format!("the recursion of \"{first}\" has no start"))
                    .hint("write it as a query that does not name it, then UNION, then one that does")
                    .near(&first)
            })?;
            let columns = self.member(group[index], &query, with, &tables)?.columns;
            tables.insert(names[index].clone(), variable(index, columns));
            unknown.remove(&names[index]);
        }
        let places = |ty: &DataType| types::digits(ty).map(|(_, scale)| scale);
        let revision = Revision::of(self.settings.is_legacy());
        let mut definitions = vec![];
        for round in 0..=MAX_WIDENINGS {
            definitions = group.iter().map(|cte| self.member(cte, &cte.query, with, &tables)).collect::<Result<_>>()?;
            let mut has_widened = false;
            for (name, definition) in names.iter().zip(&definitions).filter(|_| round < MAX_WIDENINGS) {
                for (column, given) in
                    tables.get_mut(name).into_iter().flat_map(|table| &mut table.columns).zip(&definition.columns)
                {
                    let ty = match types::common(&column.ty, &given.ty).unwrap_or_else(|| given.ty.clone()) {
                        DataType::Decimal128(_, scale) if column.ty != given.ty => {
                            let keeps_growing = round > 0
                                && places(&given.ty) > places(&column.ty)
                                && revision.widens_growing_decimals();
                            let scale = if keeps_growing { scale.max(GROWING_PLACES) } else { scale };
                            DataType::Decimal128(types::MAX_DIGITS, scale)
                        }
                        ty => ty,
                    };
                    has_widened |= std::mem::replace(&mut column.ty, ty) != column.ty;
                }
            }
            if !has_widened {
                break;
            }
        }
        let fit = |(name, definition): (&String, Plan)| {
            let cast = |(index, column): (usize, &Column)| {
                Ok((column.name.clone(), definition.column(index).cast(&column.ty)?))
            };
            let outputs = tables[name].columns.iter().enumerate().map(cast).collect::<Result<_>>()?;
            Ok(definition.project(outputs))
        };
        let definitions = names.iter().zip(definitions).map(fit).collect::<Result<Vec<_>>>()?;
        let result = |(which, definition): (usize, &Plan)| {
            Plan::new(Node::Recursive(which), definitions.clone(), definition.columns.clone()).within_limits()
        };
        definitions.iter().enumerate().map(result).collect()
    }
}

/// Removes from each `UNION` the branches that name any of some tables.
struct BranchPruner<'a>(&'a BTreeSet<String>);

impl BranchPruner<'_> {
    fn prune(&self, body: &mut SetExpr) {
        let SetExpr::SetOperation { left, right, op, .. } = body else { return };
        self.prune(left);
        self.prune(right);
        if !named(right).is_disjoint(self.0) {
            *body = (**left).clone();
        } else if *op == SetOperator::Union && !named(left).is_disjoint(self.0) {
            *body = (**right).clone();
        }
    }
}

impl VisitorMut for BranchPruner<'_> {
    type Break = ();

    fn post_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<()> {
        self.prune(&mut query.body);
        Continue(())
    }
}
