//! Event time in a plan: which column has it, and its watermark, found by tracing it down to each table.

use arrow::datatypes::DataType;
use tailrace_common::{Error, Result, types};
use tailrace_expr::functions::PROCTIME;
use tailrace_expr::{Expr, Kind, Op};

use crate::operators::node::{Node, Plan};
use crate::operators::over::Trigger;
use crate::settings::Settings;
use crate::source::Watermark;
use crate::window::{START, TIME};

/// Marks each scan and operator below `plan` whose watermark is on `time`, and returns true if there is one. Fails if
/// an unbounded input has none, since its results would never come.
pub(crate) fn attach(plan: &mut Plan, time: &Expr, settings: &Settings) -> Result<bool> {
    let live =
        plan.any(&|plan| matches!(&plan.node, Node::Scan(t, _) if t.watermark.is_some() || t.source.is_unbounded()));
    let name = time.columns().first().map_or("time".into(), |column| plan.columns[*column].name.clone());
    Tracer { delay_nanos: settings.watermark_delay_nanos, live, name }.trace(plan, time)
}

/// Returns a copy of `plan` with the watermark of `time` attached, if it has one.
pub(crate) fn attached(plan: &Plan, time: &Expr, settings: &Settings) -> Option<Plan> {
    let mut plan = plan.clone();
    (matches!(time.ty, DataType::Timestamp(..)) && attach(&mut plan, time, settings).ok()?).then_some(plan)
}

/// Returns `state_ttl` in ticks of `time`.
pub(crate) fn ttl(time: &Expr, settings: &Settings) -> Option<i64> {
    Some((settings.state_ttl_nanos? / i128::from(types::tick_nanos(&time.ty))).min(1 << 60) as i64)
}

struct Tracer {
    delay_nanos: Option<i128>,
    /// Whether some input is a stream or declares a watermark. Files that declare none then get no default one.
    live: bool,
    name: String,
}

impl Tracer {
    fn trace(&self, plan: &mut Plan, time: &Expr) -> Result<bool> {
        const MOST_NODES: usize = 10_000;
        let unbounded = plan.is_unbounded();
        let from_first = |plan: &Plan| time.columns().iter().all(|column| *column < plan.inputs[0].columns.len());
        let passes =
            matches!(plan.node, Node::Filter(_) | Node::Unnest { .. } | Node::HashJoin { .. } | Node::SequenceNumber);
        if passes && from_first(plan) {
            return self.trace(&mut plan.inputs[0], time);
        }
        match &mut plan.node {
            Node::Project(exprs) if time.size() < MOST_NODES => {
                return self.trace(&mut plan.inputs[0], &time.substitute(&|column, _| exprs[column].clone()));
            }
            Node::Union => {
                return plan.inputs.iter_mut().try_fold(false, |found, input| Ok(self.trace(input, time)? | found));
            }
            // A stored table's rows have no order in which they could be late.
            Node::Scan(table, watermark) if table.source.stored().is_none() => {
                let time = time.unzoned();
                let delay_nanos = match &table.watermark {
                    _ if time.calls(PROCTIME) => Some(0),
                    Some(declared) if bare(&declared.time) == bare(time) => {
                        Some(i128::from(declared.delay) * i128::from(types::tick_nanos(&declared.time.ty)))
                    }
                    Some(_) => None,
                    None => self.delay_nanos.filter(|_| unbounded || !self.live),
                };
                if let Some(nanos) = delay_nanos {
                    let delay = (nanos / i128::from(types::tick_nanos(&time.ty))).try_into().unwrap_or(i64::MAX);
                    *watermark = Some(Watermark { time: time.clone(), delay });
                    return Ok(true);
                }
            }
            Node::Aggregate(_) | Node::Sessions(_) | Node::Over(_) | Node::Join(_) => {
                plan.lag =
                    lag(plan, bare(time)).filter(|_| types::tick_nanos(&bare(time).ty) == types::tick_nanos(&time.ty));
                if plan.lag.is_some() {
                    return Ok(true);
                }
                if unbounded {
                    let message =
                        format!("\"{}\" has no watermark after the join or aggregate that gives it", self.name);
                    return Err(Error::query(message)
                        .hint("use a bound of its windows, or a time that it joins on, from a side that cannot be NULL")
                        .near(&self.name));
                }
            }
            _ => {}
        }
        if !unbounded {
            return Ok(false);
        }
        let name = &self.name;
        Err(Error::query(format!("\"{name}\" has no watermark, and its input never ends, so no window would close"))
            .hint(format!("add this to the table's columns: WATERMARK FOR {name} AS {name} - INTERVAL '5' SECOND"))
            .hint("or, for tables that declare none: SET watermark_delay = '5 seconds'")
            .near(name))
    }
}

/// Returns how far a time in an operator's results may be behind its watermark, if there is a bound.
fn lag(plan: &Plan, time: &Expr) -> Option<i64> {
    if let Some((windows, which)) = time.as_column().and_then(|column| plan.bound(column)) {
        return Some(if which == START { windows.longest() } else { 0 });
    }
    match &plan.node {
        Node::Over(over) if over.trigger == Trigger::Time && over.limit.is_none() => {
            (bare(&over.order[0].value) == time).then_some(0)
        }
        Node::Over(over) if over.trigger == Trigger::Time => {
            (bare(&over.order[0].value) == time).then_some(LATE_ROWS_PASS)
        }
        Node::Join(join) => join.lag(plan.inputs[0].columns.len(), time),
        _ => None,
    }
}

/// The lag of a deduplication. That passes late rows on, so the next operator must reject them.
pub const LATE_ROWS_PASS: i64 = -1;

/// Returns a time without the casts that only change how it is stored.
pub(crate) fn bare(time: &Expr) -> &Expr {
    match (&time.kind, &time.args[..]) {
        (Kind::Op(Op::Cast), [inner]) if matches!(inner.ty, DataType::Timestamp(..) | DataType::Date32) => bare(inner),
        _ => time,
    }
}

impl Plan {
    /// Returns the plan's event time, if its columns still hold that.
    pub(crate) fn event_time(&self) -> Option<Expr> {
        match &self.node {
            Node::Scan(table, _) => table.watermark.as_ref().map(|watermark| watermark.time.clone()),
            Node::Project(exprs) => through(&self.inputs[0].event_time()?, exprs),
            Node::Over(over) if over.timed => Some(over.order[0].value.clone()),
            Node::Filter(_) | Node::Unnest { .. } | Node::HashJoin { .. } | Node::SequenceNumber | Node::Over(_) => {
                self.inputs[0].event_time()
            }
            Node::Window(_, windows) if windows.are_counts() => self.inputs[0].event_time(),
            Node::Window(time, _) => Some(time.clone()),
            Node::Sessions(sessions) => Some(sessions.time.clone()),
            Node::Aggregate(aggregate) => aggregate.windows.map(|_| self.column(self.columns.len() - 3 + TIME)),
            Node::Join(join) => join.times.as_ref().filter(|_| !join.kind.keeps(1)).map(|[left, _]| left.clone()),
            Node::Union => self.inputs.iter().find_map(Plan::event_time),
            Node::Sort(_) | Node::Counts(..) | Node::Recursive(_) | Node::Variable(_) => None,
        }
        .filter(|time| matches!(time.ty, DataType::Timestamp(..)))
    }

    /// Returns the plan and its event time. If a projection has left that out, it is added as a last column.
    pub(crate) fn with_event_time(self) -> (Plan, Option<Expr>) {
        if let Some(time) = self.event_time() {
            return (self, Some(time));
        }
        match &self.node {
            Node::Project(_) | Node::Filter(_) => {}
            _ => return (self, None),
        }
        let mut plan = self;
        let (input, time) = plan.inputs.remove(0).with_event_time();
        match (&mut plan.node, &time) {
            (Node::Project(exprs), Some(time)) => {
                exprs.push(time.clone());
                plan.columns.push(crate::source::Column { name: "event time".into(), ty: time.ty.clone() });
            }
            _ => plan.columns.extend(input.columns.iter().skip(plan.columns.len()).filter(|_| time.is_some()).cloned()),
        }
        plan.inputs.push(input);
        let time = plan.event_time();
        (plan, time)
    }
}

/// Rewrites an expression over a projection's input as one over its outputs, if they hold all that it reads.
pub(crate) fn through(expr: &Expr, outputs: &[Expr]) -> Option<Expr> {
    if let Some(column) = outputs.iter().position(|output| output.unzoned() == expr.unzoned()) {
        return Some(Expr::column(column, outputs[column].ty.clone()));
    }
    let args = expr.args.iter().map(|arg| through(arg, outputs)).collect::<Option<_>>()?;
    expr.as_column().is_none().then(|| Expr { args, ..expr.clone() })
}
