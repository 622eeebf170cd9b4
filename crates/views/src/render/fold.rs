//! Keeps the [`Group`] of each key, and outputs the changes to its results.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use differential_dataflow::consolidation::consolidate;
use differential_dataflow::operators::arrange::{Arranged, TraceAgent};
use foldhash::HashMap;
use tailrace_plan::view::Folding;
use timely::dataflow::operators::{Capability, Operator};

use super::{DataflowContext, UpdateStream, Updates, by_key};
use crate::fold::Group;
use crate::row::{self, Row};
use crate::trace::Bytes;
use crate::trace::{BatchBuilder, LocalTrace, Round};
use crate::{Changes, Diff};

/// Renders a fold outside a recursion. Epochs are totally ordered there, so each group is kept and updated in place.
pub fn in_order<'scope>(
    rows: UpdateStream<'scope, u64>,
    keys: usize,
    folding: &Arc<Folding>,
    context: &Rc<DataflowContext>,
) -> UpdateStream<'scope, u64> {
    let context = context.clone();
    let mut groups = GroupTable { keys, folding: folding.clone(), groups: HashMap::default(), touched: vec![] };
    rows.unary_frontier(by_key::<u64>(keys), "fold", move |_, _| {
        let mut epochs: BTreeMap<u64, (Capability<u64>, Changes)> = BTreeMap::new();
        move |(input, frontier), output| {
            input.for_each(|time, updates: &mut Updates<u64>| {
                for (row, epoch, diff) in updates.drain(..).filter(|_| !context.is_dropped()) {
                    epochs.entry(epoch).or_insert_with(|| (time.delayed(&epoch, 0), vec![])).1.push((row, diff));
                }
            });
            // The earliest epoch's rows are applied as they arrive, once no earlier epoch can still come.
            let has_begun = |epoch: u64| !frontier.less_than(&epoch.max(context.began)) || epoch == context.began;
            while let Some(mut first) = epochs.first_entry().filter(|first| has_begun(*first.key())) {
                groups.apply(&std::mem::take(&mut first.get_mut().1));
                if frontier.less_equal(first.key()) {
                    break;
                }
                let (epoch, (capability, _)) = first.remove_entry();
                let mut session = output.session(&capability);
                groups.finish(|row, diff| session.give((row, epoch, diff)));
            }
        }
    })
}

struct GroupTable {
    keys: usize,
    folding: Arc<Folding>,
    /// Each key's group, and whether the current epoch has changed it.
    groups: HashMap<Row, (Group, bool)>,
    /// The keys that the current epoch has changed, each with its earlier results negated.
    touched: Vec<(Row, Changes)>,
}

impl GroupTable {
    fn apply(&mut self, changes: &Changes) {
        let (mut columns, mut bytes) = (vec![], vec![]);
        for (row, diff) in changes {
            let (key, value) = row::split(row, self.keys);
            let (group, is_touched) =
                self.groups.entry(Row::new(key)).or_insert_with(|| (Group::new(&self.folding), false));
            if !std::mem::replace(is_touched, true) {
                group.results(
                    &self.folding,
                    key,
                    -1,
                    &mut self.touched.push_mut((Row::new(key), vec![])).1,
                    &mut bytes,
                );
            }
            group.add(&self.folding, value, *diff, &mut columns);
        }
    }

    fn finish(&mut self, mut give: impl FnMut(Row, Diff)) {
        let (mut changes, mut bytes) = (vec![], vec![]);
        for (key, before) in std::mem::take(&mut self.touched) {
            let Some((group, is_touched)) = self.groups.get_mut(&key) else { continue };
            *is_touched = false;
            changes.extend(before);
            group.results(&self.folding, &key, 1, &mut changes, &mut bytes);
            consolidate(&mut changes);
            changes.drain(..).for_each(|(row, diff)| give(row, diff));
            if group.is_empty() {
                self.groups.remove(&key);
            }
        }
        if self.groups.len() < self.groups.capacity() / 8 {
            self.groups.shrink_to_fit();
        }
    }
}

/// Renders a fold inside a recursion. Rounds are only partially ordered, so differential decides when each group is
/// computed again.
pub fn by_rounds<'scope>(
    rows: Arranged<'scope, TraceAgent<LocalTrace>>,
    folding: &Arc<Folding>,
) -> Arranged<'scope, TraceAgent<LocalTrace>> {
    let (folding, mut bytes) = (folding.clone(), vec![]);
    rows.reduce_abelian::<_, BatchBuilder<Round>, LocalTrace, Bytes, _>(
        "fold",
        move |_, values, results| {
            let (mut group, mut columns) = (Group::new(&folding), vec![]);
            values.iter().for_each(|(value, count)| group.add(&folding, value.0, *count, &mut columns));
            group.results(&folding, &[], 1, results, &mut bytes);
        },
        |(key_bytes, updates), key, given| {
            key.0.clone_into(key_bytes);
            updates.append(given);
        },
    )
}
