//! Finds the keys of a join among the terms of its condition.

use arrow::datatypes::DataType;
use tailrace_common::types;
use tailrace_expr::{Expr, Kind, Op, ScalarValue};

/// If a term equates an expression over the first `width` columns with one over the rest, returns the two. The second
/// is renumbered from `width`.
pub fn into_key(term: &Expr, width: usize) -> Option<(Expr, Expr)> {
    let (a, b) = term.as_equality()?;
    let reads_only = |expr: &Expr, left: bool| {
        let columns = expr.columns();
        !columns.is_empty() && columns.iter().all(|column| (*column < width) == left)
    };
    let fits = |(left, right): &(&Expr, &Expr)| reads_only(left, true) && reads_only(right, false);
    let (left, right) = [(a, b), (b, a)].into_iter().find(fits)?;
    Some((left.clone(), right.renumber(|column| column - width)))
}

/// Returns true if a side of a comparison can fail, not counting its conversion to the type of both sides.
pub(crate) fn can_fail_past_widening(side: &Expr) -> bool {
    if side.kind == Kind::Op(Op::Cast) { side.args[0].can_fail() } else { side.can_fail() }
}

/// Returns terms that keep the same rows as `term`, and that are plain equalities if it only hides one. Those can be
/// keys.
///
/// `a IS NOT DISTINCT FROM b` becomes two: both are NULL or neither is, and they are equal with a constant for NULL.
pub fn as_equalities(term: Expr) -> Vec<Expr> {
    let equal = |a: Expr, b: Expr| Expr::op(Op::Equal, [a, b], DataType::Boolean);
    // Two equal times would make an interval join, which needs watermarks.
    let untimed = |side: Expr| if let DataType::Timestamp(..) = side.ty { side.retype(DataType::Int64) } else { side };
    let is_variable = |side: &Expr| !side.columns().is_empty() && !side.is_volatile();
    let (equality, both_null) = match (&term.kind, &term.args[..]) {
        (Kind::Op(Op::Not), [Expr { kind: Kind::Op(Op::Not), args, .. }]) => return as_equalities(args[0].clone()),
        // Types with no common one are compared in one that may not hold a value. Such a value equals none of the
        // others.
        (Kind::Op(Op::Coalesce), [near, far]) if is_lossy_equality(near, far) => {
            return vec![equal(untimed(near.args[0].clone()), untimed(near.args[1].clone()))];
        }
        (Kind::Op(Op::Coalesce | Op::Or), [first, second]) if first.as_equality().is_some() => (first, second),
        (Kind::Op(Op::Or), [first, second]) => (second, first),
        _ => return vec![term],
    };
    let Some((a, b)) = equality.as_equality().filter(|(a, b)| is_variable(a) && is_variable(b)) else {
        return vec![term];
    };
    let tests = |test: &Expr, side: &Expr| {
        let is_converted = side.kind == Kind::Op(Op::Cast) && test.args.first() == side.args.first();
        test.kind == Kind::Op(Op::IsNull) && (test.args[0] == *side || is_converted)
    };
    let is_null_safe = match (&both_null.kind, &both_null.args[..]) {
        (Kind::Op(Op::And), [x, y]) => (tests(x, a) && tests(y, b)) || (tests(x, b) && tests(y, a)),
        _ => false,
    };
    let constant = ScalarValue::new_default(&a.ty).ok().filter(|value| !value.is_null() && types::is_scalar(&a.ty));
    let Some(constant) = constant.filter(|_| is_null_safe && a.ty == b.ty) else { return vec![term] };
    let filled = |side: &Expr| Expr::op(Op::Coalesce, [side.clone(), Expr::literal(constant.clone())], side.ty.clone());
    vec![equal(untimed(filled(a)), untimed(filled(b))), equal(a.clone().is_null(), b.clone().is_null())]
}

/// Returns true if `near` and `far` are the two comparisons that [`Expr::binary`] makes of one equality.
fn is_lossy_equality(near: &Expr, far: &Expr) -> bool {
    fn uncast(side: &Expr) -> &Expr {
        if matches!(side.kind, Kind::Op(Op::Cast | Op::TryCast)) { &side.args[0] } else { side }
    }
    near.as_equality().zip(far.as_equality()).is_some_and(|((a, b), (c, d))| {
        let fits_one = [a, b].iter().filter(|side| side.kind == Kind::Op(Op::TryCast)).count() == 1;
        fits_one && uncast(a) == uncast(c) && uncast(b) == uncast(d)
    })
}
