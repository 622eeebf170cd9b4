//! Finds the conditions under which an expression needs the value of a subquery.
//!
//! A subquery is computed ahead of the expression that it stands in. If it can fail, it must be computed only for the
//! rows that reach it, as in `CASE WHEN n <> 0 THEN (SELECT max(x / n) FROM t) END`.

use tailrace_expr::{Expr, Op};
use tailrace_plan::logical::{ColumnId, Definitions, Operator, Relation, Test};

/// Returns the condition under which some expressions evaluate a subquery, unless they always may.
pub fn guard_of(subquery: ColumnId, exprs: &[&Expr]) -> Option<Expr> {
    let mut uses = vec![];
    for expr in exprs {
        list_uses(subquery, expr, &mut vec![], &mut uses);
    }
    // A volatile condition would have another value the second time that it is computed.
    let is_usable = |conditions: &Vec<Expr>| !conditions.is_empty() && !conditions.iter().any(Expr::is_volatile);
    match &uses[..] {
        [first, others @ ..] if is_usable(first) && others.iter().all(|other| other.starts_with(first)) => {
            Some(Expr::connect(Op::And, first.clone()))
        }
        _ => None,
    }
}

/// For each use of a subquery in an expression, lists the conditions that lead to it. `path` has those that lead here.
fn list_uses(subquery: ColumnId, expr: &Expr, path: &mut Vec<Expr>, uses: &mut Vec<Vec<Expr>>) {
    if expr.as_column() == Some(subquery) {
        return uses.push(path.clone());
    }
    let Some(last) = expr.args.iter().rposition(|arg| arg.columns().contains(&subquery)) else { return };
    let depth = path.len();
    for (index, arg) in expr.args[..=last].iter().enumerate() {
        list_uses(subquery, arg, path, uses);
        expr.guard_after(index, arg, path);
    }
    path.truncate(depth);
}

/// Returns true if one of a relation's expressions fails for some rows.
pub fn can_fail(relation: &Relation, definitions: &Definitions) -> bool {
    relation.operator.exprs().into_iter().any(|expr| !is_safe(expr, definitions))
        || relation.operator.inputs().into_iter().any(|input| can_fail(input, definitions))
}

/// Returns true if a relation has a window or reads a stream.
pub fn has_event_time(relation: &Relation) -> bool {
    match &relation.operator {
        Operator::Window(..) => true,
        Operator::Table(rows) => rows.is_unbounded(),
        operator => operator.inputs().into_iter().any(has_event_time),
    }
}

/// Returns true if neither an expression nor one of its subqueries can fail.
pub fn is_safe(expr: &Expr, definitions: &Definitions) -> bool {
    let mut subqueries = expr.columns().into_iter().filter_map(|id| definitions.subqueries.get(&id));
    expr.is_safe()
        && subqueries.all(|subquery| !matches!(subquery.test, Test::Scalar) && !can_fail(&subquery.rows, definitions))
}
