//! Flink's older spelling of windows: `GROUP BY TUMBLE(time, size)`, with `TUMBLE_START(time, size)`
//! and the like for the bounds. DataFusion sees them all as keys; lowering makes the window.

use std::ops::ControlFlow;

use datafusion_sql::sqlparser::ast::{Expr, GroupByExpr, Visit, visit_expressions};
use tailrace_plan::window::{END, START, TIME};

/// The window function that a name belongs to, and the bound that it stands for.
pub fn part(name: &str) -> Option<(&str, usize)> {
    let (function, suffix) = name.split_once('_').unwrap_or((name, ""));
    let bound = match suffix {
        "" | "end" => END,
        "start" => START,
        "rowtime" | "proctime" => TIME,
        _ => return None,
    };
    ["tumble", "hop", "session"].contains(&function).then_some((function, bound))
}

/// If the keys have a window, adds the calls in `syntax` that name its bounds.
pub fn group_by_parts(group_by: &mut GroupByExpr, syntax: &impl Visit) {
    let is_part = |expr: &Expr| matches!(expr, Expr::Function(call) if part(&call.name.to_string()).is_some());
    let GroupByExpr::Expressions(keys, _) = group_by else { return };
    if keys.iter().any(is_part) {
        let _ = visit_expressions(syntax, |expr| {
            keys.extend((is_part(expr) && !keys.contains(expr)).then(|| expr.clone()));
            ControlFlow::<()>::Continue(())
        });
    }
}
