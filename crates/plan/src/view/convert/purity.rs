//! Finds volatile functions, which may return another value each time, and refuses them over rows that change.

use tailrace_common::{Error, Result};
use tailrace_expr::{Expr, Kind, Purity};

use crate::view::{Expansion, Op, Relation};

/// Returns the name of a volatile function that `expr` calls, if there is one.
pub(super) fn volatile(expr: &Expr) -> Option<&str> {
    match &expr.kind {
        Kind::Call(kernel) if kernel.purity == Purity::Volatile => Some(&kernel.name),
        _ => expr.args.iter().find_map(volatile),
    }
}

/// Fails if the relation calls a volatile function. A row is retracted by computing it again, so that must give the
/// same result.
pub(super) fn refuse_volatile(relation: &Relation) -> Result<()> {
    match relation.post_order().into_iter().flat_map(exprs).find_map(volatile) {
        Some(name) => Err(Error::unsupported(format!("{name}() over rows that change"))
            .hint("its value would differ when a row is taken back; now() may stand in a comparison")
            .near(name)),
        None => Ok(()),
    }
}

/// Returns the expressions that a relation's own operator evaluates.
fn exprs(relation: &Relation) -> Vec<&Expr> {
    match &relation.op {
        Op::Select { conditions, outputs } => conditions.iter().chain(outputs).collect(),
        Op::Outer(_, conditions) => conditions.iter().collect(),
        Op::Expand(Expansion::Unnest(by, _) | Expansion::Windows(by, _)) => vec![by],
        _ => vec![],
    }
}
