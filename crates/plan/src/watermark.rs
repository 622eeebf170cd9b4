//! Finds the watermark of a window's time, by tracing the time down to each table.

use arrow::datatypes::DataType;

use crate::expr::{Expr, Kind, Op};
use crate::node::{Node, Plan};
use crate::settings::Settings;
use crate::source::Watermark;
use crate::window::{BOUND_NAMES, START};
use crate::{Error, Result, types};

/// Marks each scan and aggregate below `plan` whose watermark is on `time`.
/// Fails if an input that never ends has none, since its windows would never close.
pub(crate) fn attach(plan: &mut Plan, time: &Expr, settings: &Settings) -> Result<()> {
    let live =
        plan.any(&|plan| matches!(&plan.node, Node::Scan(t, _) if t.watermark.is_some() || t.source.is_endless()));
    let name = time.columns().first().map_or("time".into(), |column| plan.columns[*column].name.clone());
    Tracer { delay_nanos: settings.watermark_delay_nanos, live, name }.trace(plan, time)
}

struct Tracer {
    delay_nanos: Option<i128>,
    /// Whether some input is live, so that files with no watermark are history.
    live: bool,
    name: String,
}

impl Tracer {
    fn trace(&self, plan: &mut Plan, time: &Expr) -> Result<()> {
        const MOST_NODES: usize = 10_000;
        let endless = plan.is_endless();
        let from_first = |plan: &Plan| time.columns().iter().all(|column| *column < plan.inputs[0].columns.len());
        let passes =
            matches!(plan.node, Node::Filter(_) | Node::Unnest { .. } | Node::Lookup { .. }) && from_first(plan);
        let bound =
            bare(time).as_column().and_then(|column| (column + BOUND_NAMES.len()).checked_sub(plan.columns.len()));
        match &mut plan.node {
            _ if passes => return self.trace(&mut plan.inputs[0], time),
            Node::Project(exprs) if time.size() < MOST_NODES => {
                return self.trace(&mut plan.inputs[0], &time.substitute(&|column, _| exprs[column].clone()));
            }
            Node::Union => return plan.inputs.iter_mut().try_for_each(|input| self.trace(input, time)),
            Node::Aggregate(aggregate) => {
                let same_ticks = types::tick_nanos(&bare(time).ty) == types::tick_nanos(&time.ty);
                if let (Some(windows), Some(bound), true) = (aggregate.windows, bound, same_ticks) {
                    aggregate.lag = Some(if bound == START { windows.longest() } else { 0 });
                    return Ok(());
                }
            }
            Node::Scan(table, watermark) => {
                let delay_nanos = match &table.watermark {
                    Some(declared) if bare(&declared.time) == bare(time) => {
                        Some(i128::from(declared.delay) * i128::from(types::tick_nanos(&declared.time.ty)))
                    }
                    Some(_) => None,
                    None => self.delay_nanos.filter(|_| endless || !self.live),
                };
                if let Some(nanos) = delay_nanos {
                    let delay = (nanos / i128::from(types::tick_nanos(&time.ty))).try_into().unwrap_or(i64::MAX);
                    *watermark = Some(Watermark { time: time.clone(), delay });
                    return Ok(());
                }
            }
            _ => {}
        }
        if !endless {
            return Ok(());
        }
        let name = &self.name;
        Err(Error::query(format!("\"{name}\" has no watermark, and its input never ends, so no window would close"))
            .hint(format!("add this to the table's columns: WATERMARK FOR {name} AS {name} - INTERVAL '5' SECOND"))
            .hint("or, for tables that declare none: SET watermark_delay = '5 seconds'")
            .near(name))
    }
}

/// A time without the casts that only change how it is stored.
fn bare(time: &Expr) -> &Expr {
    match (&time.kind, &time.args[..]) {
        (Kind::Op(Op::Cast), [inner]) if matches!(inner.ty, DataType::Timestamp(..) | DataType::Date32) => bare(inner),
        _ => time,
    }
}
