//! `GROUP BY`: which keys are a window's bounds, and which operator then does the grouping.

use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_expr::aggregate::{Accumulators, Call};
use tailrace_expr::{Expr, Op, SortKey};

use crate::operators::node::{Aggregate, Node, Plan, bounds};
use crate::operators::over::Over;
use crate::operators::watermark;
use crate::settings::Settings;
use crate::source::Column;
use crate::window::{BOUND_NAMES, Windows};

/// What closes a group, other than the end of the input.
enum GroupEnd {
    Nothing,
    Windows(Windows, DataType),
    Sessions(Expr, i64),
    Counts(Box<Over>, Windows),
}

/// A key: a value of each row, or one of the window's bounds.
enum Key {
    Value(Expr),
    Bound(usize),
}

struct Grouping {
    input: Plan,
    by: GroupEnd,
    keys: Vec<Key>,
    calls: Vec<Call>,
    /// A condition that a row must meet to be aggregated. It is no filter, since the other rows still shape the
    /// windows.
    condition: Option<Expr>,
}

impl Plan {
    /// Groups by `keys`. The result's columns are the keys, and then the result of each call.
    pub fn aggregate(self, keys: Vec<(String, Expr)>, calls: Vec<Call>, settings: &Settings) -> Result<Plan> {
        let (mut names, keys): (Vec<String>, Vec<Expr>) = keys.into_iter().unzip();
        names.extend(calls.iter().map(|call| call.name.clone()));
        let keys = keys.into_iter().map(Expr::into_key).collect::<Result<Vec<_>>>()?;
        let grouping = by_keyed_windows(&self, &keys, &calls).unwrap_or_else(|| {
            let windows = keys.iter().find_map(|key| Some((self.fixed_by(key)?, key.ty.clone())));
            let windows = windows.filter(|_| !self.updates());
            let key = |key: Expr| match key.as_column().and_then(|column| self.bound(column)) {
                Some((_, which)) if windows.is_some() => Key::Bound(which),
                _ => Key::Value(key),
            };
            let keys = keys.into_iter().map(key).collect();
            let by = windows.map_or(GroupEnd::Nothing, |(windows, ty)| GroupEnd::Windows(windows, ty));
            Grouping { input: self, by, keys, calls, condition: None }
        });
        grouping.plan(names, settings)
    }
}

/// Returns a grouping that needs no row to be kept, if a query groups sessions or count windows by just their own keys
/// and the window. A row's window is then settled before the window's bounds are known.
fn by_keyed_windows(mut plan: &Plan, keys: &[Expr], calls: &[Call]) -> Option<Grouping> {
    const MOST_NODES: usize = 10_000;
    let (mut keys, mut calls, mut conditions) = (keys.to_vec(), calls.to_vec(), vec![]);
    let (by, window_keys, input) = loop {
        match &plan.node {
            Node::Filter(condition) => conditions.insert(0, condition.clone()),
            Node::Project(exprs) => {
                for expr in keys.iter_mut().chain(calls.iter_mut().flat_map(Call::exprs_mut)).chain(&mut conditions) {
                    *expr =
                        Some(expr.substitute(&|column, _| exprs[column].clone())).filter(|e| e.size() < MOST_NODES)?;
                }
            }
            Node::Sessions(sessions) => {
                break (GroupEnd::Sessions(sessions.time.clone(), sessions.gap), &sessions.keys, &plan.inputs[0]);
            }
            Node::Window(_, windows) if windows.are_counts() => {
                let numbered = &plan.inputs[0];
                let Node::Over(over) = &numbered.node else { return None };
                break (GroupEnd::Counts(over.clone(), *windows), &over.keys, &numbered.inputs[0]);
            }
            _ => return None,
        }
        plan = &plan.inputs[0];
    };
    let first_bound = plan.columns.len() - BOUND_NAMES.len();
    let is_window_key = |key: &Expr| window_keys.contains(key);
    let bound = |key: &Expr| key.as_column()?.checked_sub(first_bound);
    let reads_bound = |expr: &mut Expr| expr.columns().iter().any(|column| *column >= first_bound);
    let fits = keys.iter().any(|key| bound(key).is_some())
        && keys.iter().all(|key| bound(key).is_some() || is_window_key(key))
        && window_keys.iter().all(|key| keys.contains(key))
        && !calls.iter_mut().flat_map(Call::exprs_mut).chain(&mut conditions).any(reads_bound);
    let keys = keys.into_iter().map(|key| bound(&key).map_or(Key::Value(key), Key::Bound)).collect();
    let condition = (!conditions.is_empty()).then(|| Expr::connect(Op::And, conditions));
    fits.then(|| Grouping { input: input.clone(), by, keys, calls, condition })
}

impl Grouping {
    fn plan(self, names: Vec<String>, settings: &Settings) -> Result<Plan> {
        let Grouping { mut input, by, keys, mut calls, condition } = self;
        let (mut order, mut sequence_number, mut ttl) = (vec![], None, None);
        if calls.iter().any(Call::needs_order) {
            let time;
            (input, time) = if let GroupEnd::Sessions(time, _) = &by {
                (input, Some(time.clone()))
            } else {
                input.with_event_time()
            };
            order.extend(time.map(SortKey::ascending));
            let (numbered, column) = input.with_sequence_number();
            (input, sequence_number) = (numbered, Some(column));
        }
        if matches!(by, GroupEnd::Nothing) && input.is_unbounded() && settings.state_ttl_nanos.is_some() {
            let time;
            (input, time) = input.with_event_time();
            if let Some((time, timed)) =
                time.as_ref().and_then(|time| Some((time, watermark::attached(&input, time, settings)?)))
            {
                (input, ttl) = (timed, watermark::ttl(time, settings));
            }
        }
        if let Some(condition) = &condition {
            for call in &mut calls {
                call.filter = Some(Expr::connect(Op::And, [condition.clone()].into_iter().chain(call.filter.take())));
            }
            calls.push(Call { name: "count_if".into(), args: vec![condition.clone()], ..Call::default() });
        }
        let mut accumulators = Accumulators::new(order, sequence_number, matches!(by, GroupEnd::Counts(..)));
        let results = calls.iter().map(|call| accumulators.call(call)).collect::<Result<Vec<_>>>()?;
        let accumulators = accumulators.accumulators;

        let (mut values, mut columns) = (vec![], vec![]);
        for (key, name) in keys.iter().zip(&names) {
            if let Key::Value(value) = key {
                columns.push(Column { name: name.clone(), ty: value.ty.clone() });
                values.push(value.clone());
            }
        }
        let (first_accumulator, first_bound, input_names) =
            (values.len(), values.len() + accumulators.len(), input.names());
        columns.extend(
            accumulators
                .iter()
                .map(|accumulator| Column { name: accumulator.show(&input_names), ty: accumulator.result_type() }),
        );
        let plain = Aggregate { keys: values, accumulators, windows: None, sessions: None, ttl, open: false };
        let (node, bound_type) = match by {
            GroupEnd::Nothing => (Node::Aggregate(plain), None),
            GroupEnd::Windows(windows, ty) => {
                (Node::Aggregate(Aggregate { windows: Some(windows), ..plain }), Some(ty))
            }
            GroupEnd::Sessions(time, gap) => {
                let (windows, ty) = (Some(Windows::instants(&time.ty)), time.ty.clone());
                (Node::Aggregate(Aggregate { windows, sessions: Some((time, gap)), ..plain }), Some(ty))
            }
            GroupEnd::Counts(over, windows) => {
                let over = Over {
                    keys: plain.keys,
                    ranks: vec![],
                    frames: vec![(Default::default(), plain.accumulators)],
                    ..*over
                };
                (Node::Counts(over.into(), windows), Some(DataType::Int64))
            }
        };
        columns.extend(bound_type.iter().flat_map(bounds));
        let mut grouped = Plan::new(node, vec![input], columns);

        let mut next_value = 0..;
        let key = |key: &Key| match key {
            Key::Value(_) => grouped.column(next_value.next().unwrap_or_default()),
            Key::Bound(which) => grouped.column(first_bound + which),
        };
        let mut outputs: Vec<Expr> = keys.iter().map(key).collect();
        outputs.extend(results.iter().map(|result| result.renumber(|accumulator| first_accumulator + accumulator)));
        if let Some(counted) = outputs.pop_if(|_| condition.is_some()) {
            grouped = grouped.filter(Expr::binary(Op::Greater, counted, Expr::literal(0))?)?;
        }
        Ok(grouped.project(names.into_iter().zip(outputs).collect()))
    }
}
