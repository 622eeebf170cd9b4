//! Computes a result once, before the job, where two parts of a plan read it.
//!
//! That serves an aggregate that a query names twice. It also serves a *semi-join reduction*: when a few rows are
//! joined with the groups of a large table, as with a correlated subquery, only the rows that have one of their keys
//! are grouped.

use std::sync::Arc;

use arrow::datatypes::Field;
use tailrace_common::Result;
use tailrace_expr::{Expr, SortKey};
use tailrace_plan::node::{Node, Plan};
use tailrace_plan::source::{ColumnStatistics, SharedResult, Statistics, Table};

use super::{Demand, Optimizer, all_columns, is_batch, is_plain, through};
use crate::estimate::{ColumnEstimate, Estimate};

/// Work on fewer rows than this costs less than one more job would.
const LEAST_ROWS: f64 = 10_000.0;

/// The results that a statement's plans share.
pub struct Sharing {
    /// The aggregates that stand in the plans more than once, each with the plan that reads it once it is shared.
    repeated: Vec<(Plan, Option<Plan>)>,
    /// The results and their plans. Each reads only earlier ones.
    results: Vec<(Arc<SharedResult>, Plan)>,
}

impl Sharing {
    pub fn new(plans: &[Plan]) -> Sharing {
        /// Lists the aggregates in a plan, each with its count of operators, and returns the plan's own count.
        fn list<'a>(plan: &'a Plan, found: &mut Vec<(usize, &'a Plan)>) -> usize {
            let size = 1 + plan.inputs.iter().map(|input| list(input, found)).sum::<usize>();
            if matches!(&plan.node, Node::Aggregate(aggregate) if is_plain(aggregate)) {
                found.push((size, plan));
            }
            size
        }
        let mut aggregates = vec![];
        for plan in plans {
            list(plan, &mut aggregates);
        }
        aggregates.sort_by_key(|(size, _)| *size);
        let mut repeated = vec![];
        for alike in aggregates.chunk_by(|a, b| a.0 == b.0) {
            for (index, (_, plan)) in alike.iter().enumerate() {
                let is_second = alike[..index].iter().filter(|(_, earlier)| earlier == plan).take(2).count() == 1;
                if is_second && is_worth_sharing(plan) {
                    repeated.push((Plan::clone(plan), None));
                }
            }
        }
        Sharing { repeated, results: vec![] }
    }

    pub fn is_repeated(&self, plan: &Plan) -> bool {
        self.repeated.iter().any(|(aggregate, _)| aggregate == plan)
    }

    pub fn into_results(self) -> Vec<(Arc<SharedResult>, Plan)> {
        self.results
    }

    /// Has the columns `kept` of an optimised plan computed first. Returns a plan that reads them, with NULL for the
    /// others.
    fn add(&mut self, plan: Plan, kept: &[usize]) -> Plan {
        let estimate = Estimate::of(&plan);
        let column = |column: ColumnEstimate| ColumnStatistics {
            distinct_count: column.is_measured.then_some(column.domain as u64),
            value_bytes: column.text_bytes.map(|bytes| bytes as u64),
            ..ColumnStatistics::default()
        };
        let columns = kept.iter().map(|at| column(estimate.columns[*at])).collect();
        let statistics = Statistics { rows: estimate.rows as u64, is_exact: false, columns };
        let result = Arc::new(SharedResult::new(statistics));
        let fields = kept.iter().map(|at| Field::new(&plan.columns[*at].name, plan.columns[*at].ty.clone(), true));
        let name = format!("shared result {}", self.results.len() + 1);
        let scan = Plan::scan(Arc::new(Table::new(&name, fields.collect(), result.clone())));
        let outputs = plan.columns.iter().enumerate().map(|(at, column)| {
            (column.name.clone(), kept.binary_search(&at).map_or_else(|_| Expr::null(&column.ty), |at| scan.column(at)))
        });
        let outputs = outputs.collect();
        let kept = plan.named(kept.iter().copied());
        self.results.push((result, plan.project(kept)));
        scan.project(outputs)
    }
}

/// Returns true if an aggregate does much work for few groups, and gives the same ones each time that it is computed.
fn is_worth_sharing(aggregate: &Plan) -> bool {
    const MOST_GROUPS: f64 = 200_000.0;
    is_batch(aggregate)
        && !aggregate.is_volatile()
        && Estimate::of(&aggregate.inputs[0]).unfiltered_rows >= LEAST_ROWS
        && Estimate::of(aggregate).unfiltered_rows <= MOST_GROUPS
}

/// Returns true if a plan filters and projects the groups of an aggregate with no window.
pub fn is_grouped(plan: &Plan) -> bool {
    match &plan.node {
        Node::Project(_) | Node::Filter(_) => is_grouped(&plan.inputs[0]),
        Node::Aggregate(aggregate) => is_plain(aggregate),
        _ => false,
    }
}

/// Returns true if a plan's rows come in the same order in every run.
fn has_fixed_order(plan: &Plan) -> bool {
    match &plan.node {
        Node::Scan(..) | Node::Sort(_) => true,
        Node::Project(_) | Node::Filter(_) | Node::Unnest { .. } | Node::HashJoin { .. } => {
            has_fixed_order(&plan.inputs[0])
        }
        _ => false,
    }
}

/// Pairs of values that a join equates: one over the side with few rows, and one over the side with many.
type Keys = Vec<(Expr, Expr)>;

impl Optimizer<'_> {
    /// Returns a plan that reads the groups of a repeated aggregate.
    pub(super) fn share_aggregate(&mut self, plan: Plan) -> Result<Plan> {
        let Some(index) = self.sharing.repeated.iter().position(|(aggregate, _)| *aggregate == plan) else {
            return Ok(plan);
        };
        let (aggregate, reader) = self.sharing.repeated.swap_remove(index);
        let reader = match (reader, &plan.node) {
            (None, Node::Aggregate(grouping)) => {
                // Groups come in no fixed order, but the reader of a table expects one.
                let order = (0..grouping.keys.len()).map(|key| SortKey::ascending(plan.column(key)).comparable());
                let order = order.collect::<Result<Vec<_>>>()?;
                let demand = Demand {
                    columns: all_columns(&plan),
                    keeps_order: false,
                    numbers_rows: false,
                    keeps_inputs: false,
                };
                let kept = Vec::from_iter(0..plan.columns.len());
                let groups = self.rewrite(plan, vec![], demand)?;
                self.sharing.add(if order.is_empty() { groups } else { groups.sort(order) }, &kept)
            }
            (reader, _) => reader.unwrap_or(plan),
        };
        self.sharing.repeated.push((aggregate, Some(reader.clone())));
        Ok(reader)
    }

    /// If `many` has far more groups than `few` has rows, makes it group only the rows that `few` has a key for. `few`
    /// is optimised already, under `demand`, and `many` is not. The join must drop the rows of `many` that have no
    /// match.
    pub(super) fn reduce_groups(&mut self, few: &mut Plan, demand: &Demand, many: &mut Plan, keys: Keys) -> Result<()> {
        const LEAST_GROUPS_PER_ROW: f64 = 4.0;
        let below = |values: &[Expr]| {
            let moved =
                |(a, b): &(Expr, Expr)| Some((a.clone(), through(b, values).filter(|b| !b.columns().is_empty())?));
            Keys::from_iter(keys.iter().filter_map(moved))
        };
        match &many.node {
            Node::Filter(_) => self.reduce_groups(few, demand, &mut many.inputs[0], keys),
            Node::Project(exprs) => self.reduce_groups(few, demand, &mut many.inputs[0], below(exprs)),
            Node::Aggregate(aggregate) if is_plain(aggregate) && !self.sharing.is_repeated(many) => {
                let keys = below(&aggregate.keys);
                if is_grouped(&many.inputs[0]) {
                    return self.reduce_groups(few, demand, &mut many.inputs[0], keys);
                }
                let values = Vec::from_iter(keys.iter().map(|(_, value)| value.clone()));
                let most_rows = |rows: &Estimate| rows.grouped(&values).rows / LEAST_GROUPS_PER_ROW;
                self.reduce(few, demand, &mut many.inputs[0], keys, most_rows)
            }
            _ => Ok(()),
        }
    }

    /// Does the same for a join that would keep every row of `many` in memory.
    pub(super) fn reduce_rows(&mut self, few: &mut Plan, demand: &Demand, many: &mut Plan, keys: Keys) -> Result<()> {
        const LEAST_ROWS_PER_ROW: f64 = 16.0;
        self.reduce(few, demand, many, keys, |rows| rows.rows / LEAST_ROWS_PER_ROW)
    }

    /// Shares `few`, and keeps only the rows of `many` that have one of its keys, unless `few` is expected to have more
    /// rows than `most_rows` allows for those of `many`.
    fn reduce(
        &mut self,
        few: &mut Plan,
        demand: &Demand,
        many: &mut Plan,
        mut keys: Keys,
        most_rows: impl FnOnce(&Estimate) -> f64,
    ) -> Result<()> {
        keys.retain(|(a, b)| [a, b].into_iter().all(|key| key.is_safe() && !key.columns().is_empty()));
        let may_run_first =
            !demand.keeps_inputs && !demand.numbers_rows && (!demand.keeps_order || has_fixed_order(few));
        if keys.is_empty()
            || !may_run_first
            || !few.fallible_columns().is_disjoint(&demand.columns)
            || !is_batch(few)
            || !is_batch(many)
        {
            return Ok(());
        }
        let (of_few, of_many) = (Estimate::of(few), Estimate::of(many));
        let row_bytes =
            demand.columns.iter().map(|column| of_few.columns[*column].bytes(&few.columns[*column].ty)).sum();
        if of_many.rows < LEAST_ROWS
            || of_few.rows > most_rows(&of_many)
            || !self.fits(of_few.unfiltered_rows, row_bytes)
        {
            return Ok(());
        }

        *few = self.sharing.add(few.clone(), &Vec::from_iter(demand.columns.iter().copied()));
        let named = keys.iter().map(|(key, _)| (String::from("key"), key.clone())).collect();
        let distinct = few.clone().aggregate(named, vec![], self.settings)?;
        let keys = keys.into_iter().enumerate().map(|(index, (_, key))| (key, distinct.column(index))).collect();
        let outputs = many.named(0..many.columns.len());
        let columns = many.columns.iter().chain(&distinct.columns).cloned().collect();
        *many = Plan::new(Node::HashJoin { keys, outer: None }, vec![many.clone(), distinct], columns).project(outputs);
        Ok(())
    }
}
