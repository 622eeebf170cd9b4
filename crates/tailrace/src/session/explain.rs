//! `EXPLAIN` and `EXPLAIN ANALYZE`.

use tailrace_common::error::counted;
use tailrace_common::text::size::show_bytes;
use tailrace_common::{Error, Result};
use tailrace_plan::node::Plan;
use tailrace_sql::{Creation, Statement};
use tailrace_stream::Topology;

use super::state::SessionState;
use crate::dml::insert::plan_outputs;
use crate::dml::write::write;
use crate::query::launcher::Launcher;
use crate::query::resolver::Resolver;

/// Returns the lines of a statement's plan, and runs nothing.
pub fn explain(session: &SessionState, statement: &Statement, tables: &mut Resolver) -> Result<Vec<String>> {
    let context = tables.context;
    let transaction = session.transaction();
    let launcher = Launcher::within(context, session.within(&transaction)).explaining();
    match statement {
        Statement::Select(query) => launcher.explain(vec![tables.plan_result(query)?]),
        Statement::Subscribe(query) => {
            launcher.explain_view("the result", &context.planner().view(query, tables)?, false)
        }
        Statement::Create { name, what, .. } if let Creation::MaterializedView(_, query, options) = &**what => {
            launcher.explain_view(name, &context.planner().view(query, tables)?, !options.is_empty())
        }
        _ => launcher.explain(plan_outputs(statement, tables)?.0),
    }
}

/// Runs a statement, and returns its steps with their metrics. A query's rows are thrown away.
pub fn analyse(session: &SessionState, statement: &Statement, tables: &mut Resolver) -> Result<Vec<String>> {
    let context = tables.context;
    let (plans, targets) = match statement {
        Statement::Select(query) => (vec![tables.plan_result(query)?], vec![]),
        Statement::Insert(_) | Statement::CopyTo(..) => plan_outputs(statement, tables)?,
        _ => return Err(Error::query("EXPLAIN ANALYZE takes a SELECT, an INSERT or a COPY TO")),
    };
    if plans.iter().any(Plan::is_unbounded) {
        return Err(Error::query("EXPLAIN ANALYZE needs a query that ends")
            .hint("add a LIMIT; or start the query, and read its plan in system.queries"));
    }
    let transaction = session.transaction();
    let mut launcher = Launcher::within(context, session.within(&transaction));
    if targets.is_empty() {
        let bound = launcher.bind(plans)?;
        launcher.start(&bound, None)?.drain(|_, _| Ok(()))?;
    } else {
        session.admit(matches!(statement, Statement::Insert(_)))?;
        write(plans, targets, launcher, &transaction)?;
    }
    let query = &context.guard.query;
    let threads = counted(context.runtime.workers.count() as u64, "thread");
    let millis = query.began.elapsed().as_secs_f64() * 1000.0;
    let limit = show_bytes(context.budget.limit_bytes() as u64);
    let total = format!("total: {millis:.1} ms on {threads} and {}; memory_limit {limit}", Topology::get());
    Ok([query.analysed(), vec![total]].concat())
}
