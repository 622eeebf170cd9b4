//! Joins the calls of a pipeline that take one text apart, so that the text is scanned once.

use std::collections::HashMap;

use tailrace_common::{Error, Result};
use tailrace_expr::functions::together::{result_of, shared_arguments, together};
use tailrace_expr::{Expr, Kind};

use super::slots::Slots;
use super::stages::Action;
use super::{Call, Slot, StageKind};

fn as_call(action: &Action) -> Option<(Slot, &Call)> {
    if let Action::Vector(StageKind::Call(slot, call)) = action { Some((*slot, call)) } else { None }
}

fn call_action(slot: Slot, expr: Expr) -> Result<Action> {
    let Kind::Call(kernel) = expr.kind else { return Err(Error::internal("a shared pass is no call")) };
    Ok(Action::Vector(StageKind::Call(slot, Call { kernel, args: expr.args, guard: None, ty: expr.ty })))
}

/// Replaces each family of calls that can share a pass by one call, at the place of the first. None of them can fail,
/// so it does no harm that the later ones run earlier.
pub(super) fn share_passes(actions: &[Action], slots: &mut Slots) -> Result<Vec<Action>> {
    fn family(action: &Action) -> Option<&[Expr]> {
        as_call(action).and_then(|(_, call)| shared_arguments((&call.kernel, &call.args)))
    }
    let mut families: HashMap<&[Expr], Vec<(Slot, &Call)>> = HashMap::new();
    for action in actions {
        if let Some(arguments) = family(action) {
            families.entry(arguments).or_default().extend(as_call(action));
        }
    }
    let mut shared = vec![];
    for action in actions {
        match family(action).and_then(|arguments| families.get_mut(arguments)) {
            Some(members) if members.len() != 1 => {
                if members.is_empty() {
                    continue;
                }
                let pass = together(&Vec::from_iter(members.iter().map(|(_, call)| (&call.kernel, &call.args[..]))))?;
                let row = slots.given(&pass.show(&slots.names), &pass.ty);
                shared.push(call_action(row, pass)?);
                for (index, (slot, _)) in members.drain(..).enumerate() {
                    shared.push(call_action(slot, result_of(slots.expr(row), index))?);
                }
            }
            _ => shared.push(action.clone()),
        }
    }
    Ok(shared)
}
