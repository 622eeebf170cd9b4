//! Binds `GROUP BY`, and checks that the clauses after it use only its keys and aggregates.

use std::collections::{HashMap, HashSet};

use arrow::datatypes::DataType;
use sqlparser::ast::{self, GroupByExpr, GroupByWithModifier};
use tailrace_common::{Error, Result, find_or_push};
use tailrace_expr::{Expr, Kind, Op};
use tailrace_plan::logical::{Aggregate, ColumnId, Operator, Relation};
use tailrace_plan::window::BOUND_NAMES;

use super::expr::Aliases;
use super::select::{OutputSource, PostGrouping, SelectState, position, unbracketed};
use super::{Binder, Scope, replace_parts};

impl Binder<'_> {
    /// Binds the keys. Returns true for `GROUP BY ALL`, whose keys are known only once the select list is bound.
    pub(super) fn group_keys(
        &mut self,
        group_by: &GroupByExpr,
        scope: &Scope,
        select: &mut SelectState,
    ) -> Result<bool> {
        let (keys, modifiers) = match group_by {
            GroupByExpr::All(modifiers) => (None, modifiers),
            GroupByExpr::Expressions(keys, modifiers) => (Some(keys), modifiers),
        };
        match modifiers.first() {
            Some(GroupByWithModifier::Totals) => return Err(Error::unsupported("WITH TOTALS").near("totals")),
            Some(_) => return Err(Error::unsupported("ROLLUP, CUBE or GROUPING SETS").near("group")),
            None => {}
        }
        select.is_binding_keys = true;
        let written = keys
            .into_iter()
            .flatten()
            .flat_map(|key| if let ast::Expr::Tuple(keys) = key { &keys[..] } else { std::slice::from_ref(key) });
        for key in written {
            let source = position(unbracketed(key), select.items.len(), "GROUP BY")?
                .map_or(OutputSource::Written(key), |index| select.items[index].source);
            let mut clause = self.clause(scope, "in GROUP BY").within(select).with_aliases(Aliases::Fallback, &[]);
            clause.takes_unnest = true;
            let value = clause.source(source)?;
            if let (OutputSource::Written(written), true) = (source, value.is_volatile()) {
                select.known.push((written.clone(), value.clone()));
            }
            find_or_push(&mut select.keys, value, PartialEq::eq);
        }
        select.is_binding_keys = false;
        // `GROUP BY ()` makes one group, as an aggregate with no key does.
        if keys.is_some_and(|keys| !keys.is_empty()) && select.keys.is_empty() {
            let count = tailrace_expr::aggregate::Call {
                name: "count".into(),
                args: vec![Expr::literal(1)],
                ..Default::default()
            };
            select.aggregates.include(count, |_| Ok(self.definitions.add("count", DataType::Int64)))?;
        }
        Ok(keys.is_none())
    }

    /// Makes a key of each output that has no aggregate and no call with `OVER`.
    pub(super) fn group_by_all(&self, values: &[Expr], select: &mut SelectState) {
        let calls =
            select.aggregates.calls.iter().map(|(id, _)| *id).chain(select.overs.calls.iter().map(|(id, _)| *id));
        let mut calls = HashSet::<ColumnId>::from_iter(calls);
        let of_calls = select.unnest.iter().filter(|(_, list)| list.columns().iter().any(|id| calls.contains(id)));
        calls.extend(Vec::from_iter(of_calls.map(|(element, _)| *element)));
        let is_key = |value: &&Expr| self.definitions.named_by([*value]).iter().all(|id| !calls.contains(id));
        select.keys.extend(values.iter().filter(is_key).cloned());
    }

    /// Groups the rows, and rewrites the later clauses to read the columns of the groups.
    pub(super) fn group(
        &mut self,
        mut input: Relation,
        scope: &Scope,
        select: &mut SelectState,
        outputs: &mut PostGrouping,
    ) -> Result<Relation> {
        self.revision.type_null_keys(&mut outputs.values, &select.keys);
        if let Some(mut group_window) = select.group_window.take() {
            let is_bound = |key: &&Expr| key.as_column().is_some_and(|id| group_window.bounds.contains(&id));
            group_window.window.keys = select.keys.iter().filter(|key| !is_bound(key)).cloned().collect();
            input = self.extend(input, &group_window.bounds, |input| Operator::Window(input, group_window.window));
        }
        // A key that is a column keeps its identity, so that a subquery in the select list can name it.
        let mut keys = std::mem::take(&mut select.keys);
        let given = HashSet::<ColumnId>::from_iter(input.columns.iter().copied());
        let mut names: Option<Vec<String>> = None;
        let identity = |key: &Expr| {
            key.as_column().filter(|id| given.contains(id)).unwrap_or_else(|| {
                let all = || self.definitions.columns.iter().map(|column| column.name.clone()).collect();
                let name = key.show(names.get_or_insert_with(all));
                self.definitions.add(&name, key.ty.clone())
            })
        };
        let mut columns = Vec::from_iter(keys.iter().map(identity));
        let computed = keys.iter().zip(&columns).filter(|(key, id)| key.as_column() != Some(**id));
        let computed = HashMap::<&Expr, Expr>::from_iter(computed.map(|(key, id)| (key, self.definitions.column(*id))));

        let overs = select.overs.calls.iter_mut().flat_map(|(_, over)| {
            let order = over.order.iter_mut().map(|key| &mut key.value);
            over.call.exprs_mut().chain(&mut over.keys).chain(order)
        });
        let mut named = vec![];
        for expr in outputs.exprs_mut().chain(overs).chain(select.unnest.iter_mut().map(|(_, list)| list)) {
            if !computed.is_empty() {
                keys.iter()
                    .filter(|key| matches!(key.kind, Kind::Op(Op::And | Op::Or)))
                    .for_each(|key| bracket(expr, key));
                *expr = replace_parts(expr, &|part| computed.get(part).cloned());
            }
            named.extend(
                expr.columns().into_iter().flat_map(|id| self.definitions.named_by([&self.definitions.column(id)])),
            );
        }
        let mut grouped = HashSet::<ColumnId>::from_iter(columns.iter().copied());
        for id in named.into_iter().filter(|id| given.contains(id)) {
            if grouped.contains(&id) {
                continue;
            }
            if !self.is_fixed_by(id, &grouped, &input, scope) {
                let name = &self.definitions.columns[id].name;
                let error = Error::query(format!("column \"{name}\" must be in GROUP BY, or inside an aggregate"));
                return Err(error.coded("42803").near(name));
            }
            grouped.insert(id);
            columns.push(id);
            keys.push(self.definitions.column(id));
        }
        let (results, calls): (Vec<_>, _) = std::mem::take(&mut select.aggregates.calls).into_iter().unzip();
        Ok(self
            .definitions
            .relation(Operator::Aggregate(Aggregate { input, keys, calls }.into()), [columns, results].concat()))
    }

    /// Returns true if `keys` determine the column `id`. One bound of a window determines the others, and a stored
    /// table's primary key determines its row.
    fn is_fixed_by(&self, id: ColumnId, keys: &HashSet<ColumnId>, input: &Relation, scope: &Scope) -> bool {
        let is_bound = |id: &ColumnId| {
            let name = scope
                .entries
                .iter()
                .find(|entry| entry.id == *id)
                .map_or(&self.definitions.columns[*id].name, |entry| &entry.name);
            BOUND_NAMES.contains(&&*name.to_lowercase())
        };
        fn has_key(relation: &Relation, id: ColumnId, keys: &HashSet<ColumnId>) -> bool {
            let Operator::Table(plan) = &relation.operator else {
                return relation
                    .operator
                    .inputs()
                    .into_iter()
                    .any(|input| input.columns.contains(&id) && has_key(input, id, keys));
            };
            let grouped =
                (0..).zip(&relation.columns).filter(|(_, id)| keys.contains(id)).map(|(index, _)| plan.column(index));
            plan.changes() && plan.is_keyed_by(&Vec::from_iter(grouped))
        }
        (is_bound(&id) && keys.iter().any(is_bound)) || has_key(input, id, keys)
    }
}

/// Brackets the terms of a key that is an `AND` or an `OR` wherever they occur in a longer chain, so that the key can
/// be found there.
fn bracket(expr: &mut Expr, key: &Expr) {
    if expr.kind == key.kind
        && expr.args.len() > key.args.len()
        && let Some(first) = expr.args.windows(key.args.len()).position(|terms| terms == key.args)
    {
        expr.args.splice(first..first + key.args.len(), [key.clone()]);
    }
    expr.args.iter_mut().for_each(|arg| bracket(arg, key));
}
