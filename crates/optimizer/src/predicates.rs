//! What follows from a condition, and simpler ways to say it.

use std::collections::BTreeSet;

use arrow::datatypes::DataType;
use tailrace_common::types::{self, DAY_NANOS};
use tailrace_expr::{Expr, Kind, Op, ScalarValue};

/// Returns true if a condition may be tested earlier than it is written, on rows that would never have reached it.
pub fn is_movable(condition: &Expr) -> bool {
    condition.is_safe() && !condition.reads_clock()
}

/// Returns the terms of a condition in their simplest form, and in the order in which they are tested.
pub fn terms(condition: Expr) -> Vec<Expr> {
    let terms = compare_as_dates(condition).conjuncts().into_iter().flat_map(without_common_terms);
    terms.filter(|term| !is_always_true(term)).collect()
}

fn is_always_true(term: &Expr) -> bool {
    match (&term.kind, &term.args[..]) {
        (Kind::Op(Op::Not), [Expr { kind: Kind::Op(Op::IsNull), args, .. }]) => {
            args[0].as_literal().is_some_and(|value| !value.is_null())
        }
        _ => *term == Expr::literal(true),
    }
}

/// Compares a date with a constant date, where the condition converts it to compare with a constant time. That is what
/// `day < DATE '2024-01-01' + INTERVAL '1' MONTH` does, and a plain column can be tested by SIMD and by a file's statistics.
fn compare_as_dates(mut condition: Expr) -> Expr {
    let Kind::Op(op) = condition.kind else { return condition };
    if matches!(op, Op::And | Op::Or | Op::Not) {
        condition.args = condition.args.into_iter().map(compare_as_dates).collect();
        return condition;
    }
    let as_dates = |op: Op, converted: &Expr, time: &Expr| {
        let is_converted = converted.kind == Kind::Op(Op::Cast) && converted.args[0].ty == DataType::Date32;
        if !is_converted || !matches!(time.ty, DataType::Timestamp(_, None)) {
            return None;
        }
        let nanos = i128::from(time.as_integer()?) * i128::from(types::tick_nanos(&time.ty));
        let day = i32::try_from(nanos.div_euclid(DAY_NANOS.into())).ok()?;
        let op = match op {
            _ if nanos.rem_euclid(DAY_NANOS.into()) == 0 => op,
            Op::Less | Op::LessOrEqual => Op::LessOrEqual,
            Op::Greater | Op::GreaterOrEqual => Op::Greater,
            _ => return None,
        };
        Some(Expr::op(
            op,
            [converted.args[0].clone(), Expr::literal(ScalarValue::Date32(Some(day)))],
            DataType::Boolean,
        ))
    };
    match &condition.args[..] {
        [a, b] if op.compares() => as_dates(op, a, b).or_else(|| as_dates(op.mirrored(), b, a)).unwrap_or(condition),
        _ => condition,
    }
}

fn branches(condition: &Expr) -> Vec<Vec<Expr>> {
    let branches = condition.args.iter().filter(|_| condition.kind == Kind::Op(Op::Or));
    branches.map(|branch| branch.clone().conjuncts()).collect()
}

/// Returns the terms that every branch of an `OR` has.
pub fn common_terms(condition: &Expr) -> Vec<Expr> {
    let branches = branches(condition);
    let is_common = |term: &&Expr| branches.iter().all(|branch| branch.contains(term));
    branches.iter().take(1).flatten().filter(is_common).cloned().collect()
}

/// Takes the terms that cannot fail, and that every branch of an `OR` has, out of it. They come first in the result.
fn without_common_terms(condition: Expr) -> Vec<Expr> {
    let mut terms = Vec::from_iter(common_terms(&condition).into_iter().filter(Expr::is_safe));
    if terms.is_empty() {
        return vec![condition];
    }
    let rest = |branch: Vec<Expr>| Expr::connect(Op::And, branch.into_iter().filter(|term| !terms.contains(term)));
    let rest = Expr::connect(Op::Or, branches(&condition).into_iter().map(rest));
    terms.push(rest);
    terms
}

/// Returns what an `OR` requires of the columns that `is_wanted` chooses, if each of its branches requires something.
pub fn implied(condition: &Expr, is_wanted: impl Fn(usize) -> bool) -> Option<Expr> {
    let is_about_those = |term: &Expr| is_movable(term) && term.columns().into_iter().all(&is_wanted);
    let required = |branch: Vec<Expr>| {
        let terms = Vec::from_iter(branch.into_iter().filter(is_about_those));
        (!terms.is_empty()).then(|| Expr::connect(Op::And, terms))
    };
    let branches = branches(condition).into_iter().map(required).collect::<Option<Vec<_>>>()?;
    (!branches.is_empty()).then(|| Expr::connect(Op::Or, branches))
}

/// Returns the columns that cannot be NULL in a row that meets a condition.
pub fn rejected_nulls(condition: &Expr) -> BTreeSet<usize> {
    match (&condition.kind, &condition.args[..]) {
        (Kind::Op(Op::And | Op::IsTrue), terms) => terms.iter().flat_map(rejected_nulls).collect(),
        (Kind::Op(Op::Or), terms) => terms.iter().map(rejected_nulls).reduce(|a, b| &a & &b).unwrap_or_default(),
        (Kind::Op(Op::Not), [Expr { kind: Kind::Op(Op::IsNull), args, .. }]) => propagated_nulls(&args[0]),
        _ => propagated_nulls(condition),
    }
}

/// Returns the columns whose being NULL makes an expression NULL.
pub fn propagated_nulls(expr: &Expr) -> BTreeSet<usize> {
    match expr.kind {
        Kind::Column(column) => [column].into(),
        Kind::Op(Op::And | Op::Or | Op::IsNull | Op::IsTrue | Op::Case | Op::Coalesce) => BTreeSet::new(),
        Kind::Op(_) => expr.args.iter().flat_map(propagated_nulls).collect(),
        Kind::Literal(_) | Kind::Call(_) => BTreeSet::new(),
    }
}
