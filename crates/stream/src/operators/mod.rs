//! The stateful operators, and the choice among them.

pub mod aggregate;
pub mod context;
mod join;
mod operator;
mod over;
mod session_rows;
pub mod sort;
pub mod top_n;

use std::sync::Arc;

use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_plan::job::{EmitMode, OperatorKind};
use tailrace_plan::join::TimeBound;

use self::aggregate::count_sliding::SlidingCountWindows;
use self::aggregate::count_tumbling::TumblingCountWindows;
use self::aggregate::sessions::Sessions;
use self::aggregate::windows::GroupAggregate;
use self::context::OperatorContext;
use self::join::asof::AsofJoin;
use self::join::symmetric::SymmetricHashJoin;
pub use self::operator::Operator;
use self::over::general::OverOperator;
use self::over::lag::LagOperator;
use self::over::single_key::SingleKeyOver;
use self::session_rows::SessionRows;

/// Returns one worker's share of an operator, with no state. `has_ended` says that an earlier run of the job has
/// already emitted all the operator's results.
pub fn create_operator(context: &Arc<OperatorContext>, worker: usize, has_ended: bool) -> Result<Box<dyn Operator>> {
    let scope = &context.scope;
    let simd = context.simd;
    Ok(match &context.kind {
        OperatorKind::Groups(aggregation) => {
            let time_type = context.at.map_or(DataType::Null, |at| scope.slots[at].ty.clone());
            match aggregation.emit_mode {
                EmitMode::Sessions(gap) => Box::new(Sessions::new(context, aggregation, gap, time_type, simd)),
                _ => Box::new(GroupAggregate::new(context, aggregation, time_type, worker == 0 && !has_ended, simd)?),
            }
        }
        OperatorKind::Sessions(gap) => Box::new(SessionRows::new(context, *gap, scope, simd)),
        OperatorKind::Over(over) if context.sides[0].broadcast => {
            Box::new(SingleKeyOver::new(context, over, worker, simd))
        }
        OperatorKind::Over(over) if LagOperator::suits(over) => Box::new(LagOperator::new(context, over, simd)),
        OperatorKind::Over(over) => Box::new(OverOperator::new(context, over, simd)),
        OperatorKind::Counts(over, windows) if TumblingCountWindows::suits(over, windows) => {
            Box::new(TumblingCountWindows::new(context, over, windows, simd))
        }
        OperatorKind::Counts(over, windows) => Box::new(SlidingCountWindows::new(context, over, *windows, scope, simd)),
        OperatorKind::Join(join, _) => match join.time_bound {
            TimeBound::Nearest { forward, strict, ttl } => {
                Box::new(AsofJoin::new(context, join.kind, (forward, strict, ttl), scope, simd))
            }
            _ => Box::new(SymmetricHashJoin::new(context, join, scope, simd)),
        },
    })
}
