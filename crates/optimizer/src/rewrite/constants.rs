//! Computes the constant parts of conditions ahead of the job, as in `ts > now() - INTERVAL '1' DAY`. Only a comparison
//! with a literal can be tested against a file's statistics, or sent to a database.

use tailrace_expr::{Expr, Kind, ScalarValue};
use tailrace_plan::node::{Node, Plan};

/// Returns the value of each of some expressions that read no column, unless one of them fails.
pub type Evaluate<'a> = &'a dyn Fn(&[Expr]) -> Option<Vec<ScalarValue>>;

/// Folds the constants in a plan's filters. One that fails is left to fail on the first row that reaches it, if any
/// does.
pub fn fold(plan: &mut Plan, evaluate: Evaluate) {
    let mut constants = vec![];
    of_plan(plan, &mut constants);
    if constants.is_empty() {
        return;
    }
    let values = evaluate(&Vec::from_iter(constants.iter().map(|constant| Expr::clone(constant))));
    for (constant, value) in constants.into_iter().zip(values.unwrap_or_default()) {
        *constant = Expr { kind: Kind::Literal(value), args: vec![], ty: constant.ty.clone() };
    }
}

fn of_plan<'a>(plan: &'a mut Plan, found: &mut Vec<&'a mut Expr>) {
    if let Node::Filter(condition) = &mut plan.node {
        of_expr(condition, found);
    }
    for input in &mut plan.inputs {
        of_plan(input, found);
    }
}

/// Lists the largest parts of an expression that are operators over literals alone.
fn of_expr<'a>(expr: &'a mut Expr, found: &mut Vec<&'a mut Expr>) {
    let is_variable = expr.any(&mut |part| !matches!(part.kind, Kind::Op(_) | Kind::Literal(_)));
    if is_variable {
        for arg in &mut expr.args {
            of_expr(arg, found);
        }
    } else if expr.as_literal().is_none() {
        found.push(expr);
    }
}
