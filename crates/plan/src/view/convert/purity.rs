//! Finds the functions that may give another value each time, and refuses them over rows that change.

use tailrace_common::{Error, Result};
use tailrace_expr::{Expr, Kind, Purity};

use crate::view::{Expansion, Op, Relation};

/// The name of a function in an expression that may give another value each time.
pub(super) fn volatile(expr: &Expr) -> Option<&str> {
    match &expr.kind {
        Kind::Call(kernel) if kernel.purity == Purity::Volatile => Some(&kernel.name),
        _ => expr.args.iter().find_map(volatile),
    }
}

/// A row is taken back by computing it again, so that must give the same.
pub(super) fn refuse_volatile(relation: &Relation) -> Result<()> {
    let exprs: Vec<&Expr> = match &relation.op {
        Op::Select { conditions, outputs } => conditions.iter().chain(outputs).collect(),
        Op::Outer(_, conditions) => conditions.iter().collect(),
        Op::Expand(Expansion::Unnest(by, _) | Expansion::Windows(by, _)) => vec![by],
        _ => vec![],
    };
    match exprs.into_iter().find_map(volatile) {
        Some(name) => Err(Error::unsupported(format!("{name}() over rows that change"))
            .hint("its value would differ when a row is taken back; now() may stand in a comparison in WHERE")
            .near(name)),
        None => relation.inputs.iter().try_for_each(refuse_volatile),
    }
}
