//! Turns a left join into an inner join where a later condition drops the rows that had no match.
//!
//! `EXISTS`, `IN` and comparisons with a subquery are lowered to such joins, so this lets them take part in the join
//! order.

use std::collections::BTreeSet;

use tailrace_expr::Expr;
use tailrace_plan::node::{Node, Plan};

use super::filter;
use crate::predicates::{propagated_nulls, rejected_nulls, terms};

/// `not_null` has the columns of `plan` in which a NULL makes whatever reads it drop the row.
pub fn make_inner(mut plan: Plan, mut not_null: BTreeSet<usize>) -> Plan {
    let mut condition = None;
    let below = match &mut plan.node {
        Node::Filter(condition) => vec![&not_null | &rejected_nulls(condition)],
        Node::Project(exprs) => vec![not_null.iter().flat_map(|column| propagated_nulls(&exprs[*column])).collect()],
        Node::HashJoin { keys, outer, .. } => {
            let width = plan.inputs[0].columns.len();
            let mut of_build: BTreeSet<usize> =
                not_null.split_off(&width).iter().map(|column| column - width).collect();
            if !of_build.is_empty() {
                condition = outer.take();
            }
            for (probe, build) in keys.iter().filter(|_| outer.is_none()) {
                not_null.extend(propagated_nulls(probe));
                of_build.extend(propagated_nulls(build));
            }
            vec![not_null, of_build]
        }
        _ => vec![BTreeSet::new(); plan.inputs.len()],
    };
    plan.inputs = plan.inputs.into_iter().zip(below).map(|(input, not_null)| make_inner(input, not_null)).collect();
    filter(plan, condition.map_or(Vec::<Expr>::new(), terms))
}
