//! Computes expressions that read no column.

use arrow::array::ArrayRef;
use tailrace_common::{Result, types};
use tailrace_exec::Evaluator;
use tailrace_expr::Expr;
use tailrace_plan::node::Plan;

use crate::runtime::context::StatementContext;

/// Computes each expression `rows` times.
pub fn evaluate(exprs: Vec<Expr>, rows: usize, context: &StatementContext) -> Result<Vec<ArrayRef>> {
    let row =
        Plan::constant(types::batch(vec![], 1)?).project(exprs.into_iter().map(|expr| (String::new(), expr)).collect());
    let mut results = Evaluator::new(&row, &context.settings)?.run(vec![], rows)?;
    results.failures.pop().map_or(Ok(results.columns), |(_, error)| Err(error))
}
