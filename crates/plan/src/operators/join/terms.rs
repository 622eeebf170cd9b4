//! A join's condition, taken apart into keys, a window or a distance in time, and the rest.

use arrow::datatypes::DataType;
use tailrace_common::types;
use tailrace_expr::functions::interval;
use tailrace_expr::{Expr, Kind, Op};

use super::TimeBound;
use super::keys::{can_fail_past_widening, into_key};
use crate::operators::node::Plan;
use crate::window::START;

pub(super) struct Terms {
    pub keys: Vec<(Expr, Expr)>,
    pub rest: Vec<Expr>,
}

impl Terms {
    pub fn new(conjuncts: Vec<Expr>, width: usize) -> Terms {
        let mut terms = Terms { keys: vec![], rest: vec![] };
        for conjunct in conjuncts.into_iter().filter(|conjunct| *conjunct != Expr::literal(true)) {
            // What can fail may move only if no guard stays behind.
            let movable = terms.rest.is_empty() || !conjunct.args.iter().any(can_fail_past_widening);
            match into_key(&conjunct, width) {
                Some(key) if movable => terms.keys.push(key),
                _ => terms.rest.push(conjunct),
            }
        }
        terms
    }

    /// Takes out the keys that say that two rows are in one window. Returns true if there were any.
    pub fn take_window(&mut self, inputs: &[Plan; 2]) -> bool {
        let same = |(left, right): &(Expr, Expr)| {
            let (windows, which) = inputs[0].bound(left.as_column()?)?;
            let (other, _) = inputs[1].bound(right.as_column()?).filter(|(_, other)| *other == which)?;
            (which != START || windows == other).then(|| inputs[0].fixed_by(left).is_some())
        };
        let found = self.keys.iter().any(|key| same(key) == Some(true));
        self.keys.retain(|key| !found || same(key).is_none());
        found
    }

    /// Takes out the comparisons that bound, in both directions, the distance between a time of each side. Returns
    /// those times and the bound.
    pub fn take_interval(&mut self, width: usize) -> Option<([Expr; 2], TimeBound)> {
        let distances: Vec<_> = self.rest.iter().map(|conjunct| distance(conjunct, width)).collect();
        let equal = |(left, right): &(Expr, Expr)| {
            let ((left, a), (right, b)) = (shifted(left)?, shifted(right)?);
            Some(([left, right], a.checked_sub(b)?, a - b))
        };
        let equalities: Vec<_> = self.keys.iter().map(equal).collect();
        let all = || distances.iter().chain(&equalities).flatten();
        let (times, low, high) = all().find_map(|(times, ..)| {
            let same = all().filter(|(other, ..)| other == times);
            let (low, high) = same.fold((i64::MIN, i64::MAX), |(low, high), (_, l, h)| (low.max(*l), high.min(*h)));
            (low > i64::MIN && high < i64::MAX).then(|| (times.clone(), low, high))
        })?;
        let stays = |found: &Option<([Expr; 2], i64, i64)>| found.as_ref().is_none_or(|(other, ..)| *other != times);
        self.rest =
            self.rest.iter().zip(&distances).filter(|(_, found)| stays(found)).map(|(rest, _)| rest.clone()).collect();
        self.keys =
            self.keys.iter().zip(&equalities).filter(|(_, found)| stays(found)).map(|(key, _)| key.clone()).collect();
        Some((times, TimeBound::Within(low, high)))
    }

    /// Turns the conditions on one side alone into keys, so that the rows that fail them meet no others.
    pub fn key_one_sided(&mut self, width: usize) {
        let one_sided = |conjunct: &mut Expr| {
            let columns = conjunct.columns();
            !conjunct.can_fail() && (columns.iter().all(|c| *c < width) || columns.iter().all(|c| *c >= width))
        };
        for conjunct in self.rest.extract_if(.., one_sided) {
            let (is_left, always) = (conjunct.columns().iter().all(|column| *column < width), Expr::literal(true));
            let key = always.clone().only_if(conjunct.renumber(|column| if is_left { column } else { column - width }));
            self.keys.push(if is_left { (key, always) } else { (always, key) });
        }
    }
}

/// Splits a time into another time and a constant number of ticks after that.
fn shifted(time: &Expr) -> Option<(Expr, i64)> {
    matches!(time.ty, DataType::Timestamp(..)).then_some(())?;
    let (op, inner, ticks) = match (&time.kind, &time.args[..]) {
        (Kind::Op(Op::Retype), [Expr { kind: Kind::Op(op @ (Op::Add | Op::Subtract)), args, .. }])
            if args[0].kind == Kind::Op(Op::Retype) && args[0].args[0].ty == time.ty =>
        {
            (*op, args[0].args[0].clone(), args[1].as_integer()?)
        }
        (Kind::Op(Op::Cast), [inner]) if let Some((inner, ticks)) = shifted(inner) => {
            let scale = types::tick_nanos(&inner.ty) / types::tick_nanos(&time.ty);
            return (scale > 0).then_some((inner.cast(&time.ty).ok()?, ticks.checked_mul(scale)?));
        }
        _ => return Some((time.clone(), 0)),
    };
    let (base, before) = shifted(&inner)?;
    Some((base, before.checked_add(if op == Op::Add { ticks } else { ticks.checked_neg()? })?))
        .filter(|(_, ticks)| ticks.abs() < 1 << 60)
}

/// If a term compares a value of the left side with one of the right, returns the operator and the two values, each
/// over its own side's columns.
pub(super) fn across(conjunct: &Expr, width: usize) -> Option<(Op, Expr, Expr)> {
    match (&conjunct.kind, &conjunct.args[..]) {
        _ if let Some(near) = conjunct.at_finer_precision() => {
            let strict = |arg: &Expr| {
                if arg.kind == Kind::Op(Op::TryCast) {
                    Expr { kind: Kind::Op(Op::Cast), ..arg.clone() }
                } else {
                    arg.clone()
                }
            };
            across(&Expr { args: near.args.iter().map(strict).collect(), ..near.clone() }, width)
        }
        (Kind::Op(op), [first, _]) if op.compares() => {
            let (left, right) = into_key(&Expr { kind: Kind::Op(Op::Equal), ..conjunct.clone() }, width)?;
            Some((if left == *first { *op } else { op.mirrored() }, left, right))
        }
        _ => None,
    }
}

/// If a term compares a time of each side, returns the two times, and the least and the greatest value of right less
/// left that pass it.
pub(super) fn distance(conjunct: &Expr, width: usize) -> Option<([Expr; 2], i64, i64)> {
    let (op, left, right) = across(&interval::compared_as_times(conjunct).unwrap_or_else(|| conjunct.clone()), width)?;
    let ((left, a), (right, b)) = (shifted(&left)?, shifted(&right)?);
    let (low, high) = match op {
        Op::Less => (a - b + 1, i64::MAX),
        Op::LessOrEqual => (a - b, i64::MAX),
        Op::Greater => (i64::MIN, a - b - 1),
        Op::GreaterOrEqual => (i64::MIN, a - b),
        _ => return None,
    };
    Some(([left, right], low, high))
}
