//! Sessions, empty windows and `ASOF` joins over rows that change. Each is made of value functions such as `lag`, so a
//! change costs the rows around it.

use arrow::datatypes::DataType::{self, Boolean, Int64};
use tailrace_common::Result;
use tailrace_expr::Op::{Add, Divide, Equal, LessOrEqual, Multiply, Subtract};
use tailrace_expr::aggregate::{Accumulator, Fold};
use tailrace_expr::{self as expr, Expr, SortKey};

use crate::operators::join::{Join, JoinKind};
use crate::operators::node::Sessions;
use crate::operators::over::{Frame, Over, Rank, Trigger, ValueFunction};
use crate::settings::Settings;
use crate::view::{Expansion, Folding, Op, Relation, columns};
use crate::window::Windows;

fn integer(op: expr::Op, left: Expr, right: Expr) -> Expr {
    Expr::op(op, [left, right], if op.compares() { Boolean } else { Int64 })
}

/// Adds the columns of an `OVER`, whose keys are the first `keys` columns and whose values are the others.
fn with_over(rows: Relation, keys: usize, mut over: Over) -> Relation {
    let values = over.value_functions.iter().map(|function| function.value.ty.clone());
    let types = rows.types.iter().cloned().chain(over.ranks.iter().map(|_| Int64)).chain(values).collect();
    over.exprs_mut().for_each(|expr| *expr = expr.renumber(|column| column - keys));
    Relation::new(Op::Fold(keys, Folding::Over { over: over.into(), appends: false }.into()), vec![rows], types)
}

fn with_values(rows: Relation, keys: usize, order: Vec<SortKey>, value_functions: Vec<ValueFunction>) -> Relation {
    with_over(rows, keys, Over { value_functions, ..Over::new(vec![], order, Trigger::End) })
}

/// Gives the value of the row that is `offset` rows on.
fn neighbour(value: &Expr, offset: i64) -> ValueFunction {
    let frame = Frame { by_range: false, start: Some(offset), end: Some(offset) };
    ValueFunction { value: value.clone(), frame, skipped: 0, from_end: false, skips_nulls: false }
}

/// Gives the nearest value that is not NULL, from the row and its peers on in one direction.
fn nearest(value: &Expr, looks_back: bool) -> ValueFunction {
    let frame = Frame { by_range: true, start: (!looks_back).then_some(0), end: looks_back.then_some(0) };
    ValueFunction { value: value.clone(), frame, skipped: 0, from_end: looks_back, skips_nulls: true }
}

/// Adds the bounds of each row's session. A session's first row marks its start, and its last row its end.
pub(super) fn with_sessions(rows: Relation, Sessions { keys, time, gap }: &Sessions) -> Relation {
    let (ty, width, key_count, gap) = (&time.ty, rows.types.len(), keys.len(), Expr::literal(*gap));
    let values = [keys, &[time.clone().retype(Int64)][..], &columns(&rows.types)].concat();
    let rows = Relation::select(vec![rows], vec![time.clone().is_null().negated()], values);
    let carried = columns(&rows.types);
    let (time, added) = (&carried[key_count], |at| Expr::column(carried.len() + at, Int64));
    let order = vec![SortKey::ascending(time.clone())];
    let rows = with_values(rows, key_count, order.clone(), vec![neighbour(time, -1), neighbour(time, 1)]);
    let is_apart = |earlier, later| integer(LessOrEqual, later, integer(Add, earlier, gap.clone())).is_true().negated();
    let start = time.clone().only_if(is_apart(added(0), time.clone()));
    let end = integer(Add, time.clone(), gap.clone()).only_if(is_apart(time.clone(), added(1)));
    let marked = rows.project([&carried[..], &[start, end]].concat());
    let rows = with_values(marked, key_count, order, vec![nearest(&added(0), true), nearest(&added(1), false)]);
    let bounds = [added(2), added(3), integer(Subtract, added(3), Expr::literal(1i64))].map(|b| b.retype(ty.clone()));
    rows.project([&carried[key_count + 1..][..width], &bounds].concat())
}

/// Returns the keys and bounds of the empty windows that `FILL` adds to `groups`. Those have `keys` columns and then
/// some bounds, the first of which is `from_start` ticks after the window's start. `times` has the input's times.
pub(super) fn empty_windows(
    groups: Relation,
    (keys, from_start): (usize, i64),
    windows: &Windows,
    times: Relation,
) -> Result<Relation> {
    let (given, slide) = (columns(&groups.types), Expr::literal(windows.slide()));
    let bound = &given[keys];
    let groups =
        with_values(groups.distinct(), keys, vec![SortKey::ascending(bound.clone())], vec![neighbour(bound, 1)]);
    let (bound, next) = (bound.clone().retype(Int64), Expr::column(given.len(), bound.ty.clone()).retype(Int64));
    let to_next = integer(Divide, integer(Subtract, next, bound.clone()), slide.clone());
    let call = |name, args| expr::functions::call(name, args, &Settings::default().context(None));
    let end = call("least", vec![to_next, Expr::literal(windows.fill + 1)])?;
    let steps = Expansion::Unnest(call("range", vec![Expr::literal(1i64), end])?, false);
    let types = [&groups.types[..], &[Int64]].concat();
    let shift = integer(Multiply, Expr::column(groups.types.len(), Int64), slide);
    let shifted = |bound: &Expr| integer(Add, bound.clone().retype(Int64), shift.clone()).retype(bound.ty.clone());
    let start = integer(Subtract, shifted(&bound), Expr::literal(from_start));
    let outputs = [start].into_iter().chain(given[..keys].iter().cloned()).chain(given[keys..].iter().map(shifted));
    let empty = Relation::new(Op::Expand(steps), vec![groups], types).project(outputs.collect());
    // They stop at the last window that has begun.
    let greatest = Accumulator::new(Fold::Max, [Expr::column(0, Int64)]);
    let latest = Relation::new(Op::Fold(0, Folding::Groups(vec![greatest]).into()), vec![times], vec![Int64]);
    let types = empty.types.clone();
    let outputs = columns(&types).split_off(1);
    Ok(Relation::new(Op::Bounded { op: LessOrEqual, rises: false }, vec![empty, latest], types).project(outputs))
}

/// Joins each left row with the right row of its key that is nearest in time. The times of both sides are put in one
/// order, in which each left row finds the right time before it, and that time is then a key of an ordinary join.
pub(super) fn asof_join(sides: [Relation; 2], join: &Join, times: &[Expr; 2], forward: bool, strict: bool) -> Relation {
    let keys = join.keys[0].len();
    // Each side has its keys, its time and then its columns.
    let [left, right] = [0, 1].map(|side| {
        let time = times[side].clone().retype(Int64);
        let conditions = Vec::from_iter((side == 1).then(|| time.clone().is_null().negated()));
        let values = [&join.keys[side][..], &[time], &columns(&sides[side].types)].concat();
        Relation::select(vec![sides[side].clone()], conditions, values)
    });
    let (left_columns, right_columns) = (columns(&left.types), columns(&right.types));
    let descending = |value: &Expr| SortKey { value: value.clone(), descending: true, nulls_first: true };
    let order = right_columns[keys + 1..].iter().map(descending).collect();
    let last = Over { ranks: vec![Rank::Row], limit: Some(1), ..Over::new(vec![], order, Trigger::End) };
    let versions = with_over(right, keys + 1, last).project(right_columns.clone());

    let (time, width) = (&left_columns[keys], left_columns.len());
    let nulls = Vec::from_iter(left.types[keys + 1..].iter().map(Expr::null));
    let merged = Relation::union(vec![
        left.project([&left_columns[..], &[Expr::null(&Int64)]].concat()),
        versions.clone().project([&right_columns[..=keys], &nulls, std::slice::from_ref(time)].concat()),
    ]);
    // Only a right row has this, so it also says which side comes first at one time.
    let version = Expr::column(width, Int64);
    let order = vec![
        SortKey { value: time.clone(), descending: forward, nulls_first: true },
        SortKey { value: version.clone(), descending: false, nulls_first: strict },
    ];
    let found = with_values(merged, keys, order, vec![nearest(&version, true)]);
    let outputs = [&left_columns[..keys], &[Expr::column(width + 1, Int64)], &left_columns[keys + 1..]].concat();
    let left = Relation::select(vec![found], vec![version.is_null()], outputs);

    let types: Vec<DataType> = [&left.types[..], &versions.types].concat();
    let both = columns(&types);
    let outputs = [&both[keys + 1..width], &both[width + keys + 1..]].concat();
    let equal = |at: usize| Expr::op(Equal, [both[at].clone(), both[width + at].clone()], Boolean);
    let rest = join.rest.iter().map(|rest| rest.substitute(&|column, _| outputs[column].clone()));
    let conditions = (0..=keys).map(equal).chain(rest).collect();
    match join.kind {
        JoinKind::Inner => Relation::select(vec![left, versions], conditions, outputs),
        kind => Relation::new(Op::Outer(kind, conditions), vec![left, versions], types).project(outputs),
    }
}
