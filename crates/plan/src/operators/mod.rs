//! A query as a tree of operators, whose expressions name columns by position.
//!
//! [`node::Plan`] is the tree. The other modules build one kind of operator each, and refuse what could not run.

mod group;
pub mod instants;
pub mod join;
pub mod keyed;
pub mod layer;
pub mod node;
pub mod over;
pub(crate) mod watermark;

use tailrace_expr::Expr;

/// Returns `exprs` with `values` in the place of their columns.
pub fn substitute(exprs: &[Expr], values: &[Expr]) -> Vec<Expr> {
    exprs.iter().map(|expr| expr.substitute(&|column, _| values[column].clone())).collect()
}
