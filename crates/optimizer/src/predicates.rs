//! What follows from a condition, and simpler ways to say it.

use std::collections::BTreeSet;

use arrow::datatypes::{DataType, TimeUnit};
use tailrace_common::types::{self, DAY_NANOS};
use tailrace_expr::{Expr, Kind, Op, ScalarValue};

/// Returns true if a condition may be tested earlier than it is written, on rows that would never have reached it.
pub fn is_movable(condition: &Expr) -> bool {
    // `is_safe` passes a constant, which fails for every row if it does for one, and a conversion of a date. But no row
    // may reach the constant, and nanoseconds end in 2262, where a date such as 9999-12-31 often stands for "never".
    let may_fail = |part: &Expr| match (&part.kind, &part.ty) {
        (Kind::Op(Op::Divide | Op::Remainder), ty) => !ty.is_floating(),
        (Kind::Op(Op::Cast), DataType::Timestamp(TimeUnit::Nanosecond, _)) => part.args[0].ty == DataType::Date32,
        _ => false,
    };
    condition.is_safe() && !condition.reads_clock() && !condition.any(&mut |part| may_fail(part))
}

/// Returns the terms of a condition in their simplest form, and in the order in which they are tested.
pub fn terms(condition: Expr) -> Vec<Expr> {
    let terms = unwrap_casts(condition).conjuncts().into_iter().flat_map(without_common_terms);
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

/// Where a condition converts a value in order to compare it with a constant, converts the constant instead. A plain
/// column can be tested by SIMD, and against a file's statistics.
fn unwrap_casts(mut condition: Expr) -> Expr {
    let Kind::Op(op) = condition.kind else { return condition };
    if matches!(op, Op::And | Op::Or | Op::Not) {
        condition.args = condition.args.into_iter().map(unwrap_casts).collect();
        return condition;
    }
    match &condition.args[..] {
        [a, b] if op.compares() => {
            unwrap_cast(op, a, b).or_else(|| unwrap_cast(op.mirrored(), b, a)).unwrap_or(condition)
        }
        _ => condition,
    }
}

/// Returns the comparison `converted op constant` with no conversion, if that gives the same answers.
fn unwrap_cast(op: Op, converted: &Expr, constant: &Expr) -> Option<Expr> {
    let value = converted.args.first().filter(|_| converted.kind == Kind::Op(Op::Cast))?;
    constant.as_literal()?;
    let (op, constant) = match (&value.ty, &constant.ty) {
        // This is what `day < DATE '2024-01-01' + INTERVAL '1' MONTH` compares.
        (DataType::Date32, DataType::Timestamp(_, None)) => {
            let nanos = i128::from(constant.as_integer()?) * i128::from(types::tick_nanos(&constant.ty));
            let day = i32::try_from(nanos.div_euclid(DAY_NANOS.into())).ok()?;
            let op = match op {
                _ if nanos.rem_euclid(DAY_NANOS.into()) == 0 => op,
                Op::Less | Op::LessOrEqual => Op::LessOrEqual,
                Op::Greater | Op::GreaterOrEqual => Op::Greater,
                _ => return None,
            };
            (op, Expr::literal(ScalarValue::Date32(Some(day))))
        }
        (narrow, _) if narrow.is_numeric() && converted.unwidened() != converted => {
            (op, constant.clone().cast(narrow).ok().filter(|narrowed| narrowed.as_literal().is_some())?)
        }
        _ => return None,
    };
    Some(Expr::op(op, [value.clone(), constant], DataType::Boolean))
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
