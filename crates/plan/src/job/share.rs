//! Lets windows of any sizes share one set of panes, if they have the same rows and keys. The panes then have the
//! accumulators of all.

use tailrace_expr::Expr;

use super::build::{Builder, Flow};
use super::stages::Action;
use super::{Grouping, StageKind, Target, WindowAssigner};
use crate::window::Windows;

/// Returns a flow's actions, with `None` for those that depend on its windows.
fn without_windows(flow: &Flow) -> impl Iterator<Item = Option<&Action>> {
    flow.actions
        .iter()
        .map(|action| Some(action).filter(|_| !matches!(action, Action::Vector(StageKind::RejectUnwindowed(..)))))
}

/// Returns the windows of a flow's panes, and those of the operators that share the panes.
fn admission(flow: &mut Flow) -> Option<(&mut WindowAssigner, &mut Vec<Windows>)> {
    flow.actions.iter_mut().rev().find_map(|action| match action {
        Action::Vector(StageKind::RejectUnwindowed(assigner, members)) => Some((assigner, members)),
        _ => None,
    })
}

/// Returns where a grouping has the accumulator that `other` has at `index`.
fn position(grouping: &Grouping, other: &Grouping, index: usize) -> Option<usize> {
    let wanted = (&other.accumulators[index], &other.portable[index]);
    grouping.accumulators.iter().zip(&grouping.portable).position(|accumulator| accumulator == wanted)
}

/// Returns true if a grouping stays as fast, and loses no row to an error, when it also has the accumulators of `other`.
fn may_add(grouping: &Grouping, other: &Grouping) -> bool {
    let mut missing = (0..other.accumulators.len()).filter(|index| position(grouping, other, *index).is_none());
    grouping.is_compiled() == other.is_compiled()
        && missing.all(|index| !other.accumulators[index].args.iter().any(Expr::can_fail))
}

impl Builder {
    /// Makes an earlier flow's panes feed this grouping's operator too, if they can. Returns true if they do.
    pub(super) fn share(&mut self, flow: &Flow, grouping: &Grouping) -> bool {
        let Some(wanted) = grouping.assigner.filter(|assigner| self.settings.share_state && !assigner.assigned) else {
            return false;
        };
        self.closed.iter_mut().any(|(earlier, target)| {
            let Target::Panes(shared) = target else { return false };
            let same = earlier.head == flow.head
                && shared
                    .assigner
                    .is_some_and(|assigner| WindowAssigner { windows: wanted.windows, ..assigner } == wanted)
                && (&shared.body, &shared.keys) == (&grouping.body, &grouping.keys)
                && may_add(shared, grouping)
                && may_add(grouping, shared)
                && without_windows(earlier).eq(without_windows(flow));
            let Some((assigner, members)) = admission(earlier).filter(|_| same) else { return false };
            let slide = wanted.windows.slide();
            let slides =
                members.iter().fold((slide, slide), |(low, high), w| (low.min(w.slide()), high.max(w.slide())));
            let Some(windows) = assigner.windows.shared_with(&wanted.windows, slides) else { return false };
            assigner.windows = windows;
            members.push(wanted.windows);
            shared.assigner = Some(*assigner);
            shared.feeds.extend(&grouping.feeds);
            let positions = (0..grouping.accumulators.len()).map(|index| {
                position(shared, grouping, index).unwrap_or_else(|| {
                    shared.accumulators.push(grouping.accumulators[index].clone());
                    shared.portable.push(grouping.portable[index].clone());
                    shared.portable.len() - 1
                })
            });
            let positions = positions.collect();
            shared.positions.push(positions);
            true
        })
    }
}
