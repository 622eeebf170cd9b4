//! Fuses a pipeline's steps into loops, and finds the slots that each stage must keep.

use std::collections::BTreeSet;

use arrow::datatypes::DataType;
use tailrace_common::types;
use tailrace_expr::{Expr, Kind, Op};

use super::{Loop, Slot, Stage, StageKind, Step};

/// One thing that a pipeline does, before fusing.
#[derive(Clone, PartialEq)]
pub(super) enum Action {
    Compiled(Step),
    Vector(StageKind),
}

/// Takes the compiled steps off the end of `actions`, as one loop.
pub(super) fn last_loop(actions: &mut Vec<Action>) -> Loop {
    let mut steps = vec![];
    while let Some(Action::Compiled(step)) = actions.pop_if(|action| matches!(action, Action::Compiled(_))) {
        steps.push(step);
    }
    let mut body = Loop::default();
    let mut leading = true;
    for step in steps.into_iter().rev() {
        leading &= matches!(step, Step::Filter(_));
        match &step {
            Step::Filter(condition) if leading && let Some(test) = as_test(condition) => body.tests.push(test),
            _ => body.steps.push(step),
        }
    }
    body
}

/// Returns a condition as a comparison of a slot with a constant, if a SIMD kernel can apply it.
fn as_test(condition: &Expr) -> Option<Expr> {
    let (Kind::Op(op), [a, b]) = (&condition.kind, &condition.args[..]) else { return None };
    let (op, column, constant) = if a.as_column().is_some() { (*op, a, b) } else { (op.mirrored(), b, a) };
    let fits = match column.ty {
        DataType::Utf8 => matches!(op, Op::Equal | Op::NotEqual),
        DataType::Int8 | DataType::Int16 => false,
        ref ty => op.compares() && (ty.is_floating() || types::integer_range(ty).is_some()),
    };
    let usable = constant.as_literal().is_some_and(|value| !value.is_null() && value.to_string() != "NaN");
    (fits && usable && column.as_column().is_some())
        .then(|| Expr::op(op, [column.clone(), constant.clone()], DataType::Boolean))
}

/// Turns `live` from the slots that are used after a loop into those that are used from its start.
pub(super) fn before_loop(body: &Loop, live: &mut BTreeSet<Slot>, payloads: &[Vec<Slot>]) {
    for step in body.steps.iter().rev() {
        live.extend(step.exprs().flat_map(Expr::columns));
        match step {
            Step::Compute(slot, _) => _ = live.remove(slot),
            Step::Probe { build_side, .. } => payloads[*build_side].iter().for_each(|slot| _ = live.remove(slot)),
            Step::Filter(_) => {}
        }
    }
    live.extend(body.tests.iter().flat_map(Expr::columns));
}

/// Fuses `actions`. Turns `live` from the slots that are used after them into those that they need.
pub(super) fn fuse(mut actions: Vec<Action>, live: &mut BTreeSet<Slot>, payloads: &[Vec<Slot>]) -> Vec<Stage> {
    let mut stages = vec![];
    while !actions.is_empty() {
        let kind = match actions.pop_if(|action| matches!(action, Action::Vector(_))) {
            Some(Action::Vector(kind)) => kind,
            _ => StageKind::Loop(last_loop(&mut actions)),
        };
        let after = live.iter().copied().collect();
        match &kind {
            StageKind::Loop(body) => before_loop(body, live, payloads),
            StageKind::Call(slot, call) => {
                live.remove(slot);
                live.extend(call.args.iter().flat_map(Expr::columns).chain(call.guard));
            }
            StageKind::Unnest { list, element, .. } => {
                live.remove(element);
                live.insert(*list);
            }
            StageKind::RejectUnwindowed(assigner, _) => _ = live.insert(assigner.time),
            StageKind::RejectLate { time, raised, .. } => {
                live.retain(|slot| Some(*slot) != *raised);
                live.insert(*time);
            }
            StageKind::SequenceNumber(slot, _) => _ = live.remove(slot),
            StageKind::Expand(assigner, bounds) => {
                live.retain(|slot| !bounds.contains(slot));
                live.insert(assigner.time);
            }
        }
        stages.push(Stage { kind, live: after, metrics: Default::default() });
    }
    stages.reverse();
    stages
}
