//! Keeps the [`Group`] of each key, and outputs the changes to its results.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use differential_dataflow::consolidation::consolidate;
use differential_dataflow::operators::arrange::{Arranged, TraceAgent};
use foldhash::HashMap;
use tailrace_plan::view::Folding;
use timely::dataflow::operators::{Capability, Operator};

use super::{DataflowContext, TURN_ROWS, UpdateStream, Updates, by_key};
use crate::fold::Group;
use crate::row::{self, Row};
use crate::trace::{BatchBuilder, Bytes, LocalTrace, Round};
use crate::{Changes, Diff};

/// Renders a fold outside a recursion. Epochs are totally ordered there, so each group is kept and updated in place.
pub fn in_order<'scope>(
    rows: UpdateStream<'scope, u64>,
    keys: usize,
    folding: &Arc<Folding>,
    context: &Rc<DataflowContext>,
) -> UpdateStream<'scope, u64> {
    let (scope, context) = (rows.scope(), context.clone());
    let mut groups = GroupTable::new(keys, folding.clone());
    rows.unary_frontier(by_key::<u64>(keys), "fold", move |_, info| {
        let activator = scope.activator_for(info.address);
        let mut epochs: BTreeMap<u64, (Capability<u64>, Changes)> = BTreeMap::new();
        let (mut meter, mut waiting_bytes) = (context.meter(), 0);
        move |(input, frontier), output| {
            // The operator keeps pace with its input, so that rows do not pile up before it.
            let mut effort = TURN_ROWS;
            input.for_each(|time, updates: &mut Updates<u64>| {
                effort += updates.len();
                for (row, epoch, diff) in updates.drain(..) {
                    waiting_bytes += Row::size_bytes(&row);
                    epochs.entry(epoch).or_insert_with(|| (time.delayed(&epoch, 0), vec![])).1.push((row, diff));
                }
            });
            // The earliest epoch's rows are applied as they arrive, once no earlier epoch can still come.
            let has_begun = |epoch: u64| !frontier.less_than(&epoch.max(context.began)) || epoch == context.began;
            let turn = context.attempt(|| {
                while let Some(mut first) = epochs.first_entry().filter(|first| effort > 0 && has_begun(*first.key())) {
                    let epoch = *first.key();
                    let (capability, waiting) = first.get_mut();
                    let rows = waiting.split_off(waiting.len().saturating_sub(effort));
                    waiting_bytes -= rows.iter().map(|(row, _)| Row::size_bytes(row)).sum::<usize>();
                    effort -= rows.len();
                    groups.apply(&rows);
                    if frontier.less_equal(&epoch) || effort == 0 {
                        break;
                    }
                    let mut session = output.session(&*capability);
                    let is_finished = groups.finish(&mut effort, |row, diff| session.give((row, epoch, diff)));
                    drop(session);
                    if is_finished {
                        first.remove();
                    }
                }
                meter.set(groups.size_bytes() + waiting_bytes)
            });
            if turn.is_none() {
                (epochs, waiting_bytes, groups) = (BTreeMap::new(), 0, GroupTable::new(keys, groups.folding.clone()));
                let _ = meter.set(0);
            } else if effort == 0 {
                activator.activate();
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
    /// The memory that the keys and the groups own.
    owned_bytes: isize,
    /// The memory that an empty group owns.
    group_bytes: usize,
}

impl GroupTable {
    fn new(keys: usize, folding: Arc<Folding>) -> GroupTable {
        let group_bytes = Group::fixed_bytes(&folding);
        GroupTable { keys, folding, groups: HashMap::default(), touched: vec![], owned_bytes: 0, group_bytes }
    }

    fn size_bytes(&self) -> usize {
        let table = self.groups.capacity() * size_of::<(Row, (Group, bool))>();
        table + self.touched.capacity() * size_of::<(Row, Changes)>() + self.owned_bytes.max(0) as usize
    }

    /// Returns the memory that a key and its group own while the group is empty.
    fn fixed_bytes(group_bytes: usize, key: &[u8]) -> isize {
        (Row::size_bytes(key) - size_of::<Row>() + group_bytes) as isize
    }

    fn apply(&mut self, changes: &Changes) {
        let (folding, mut columns, mut bytes) = (&*self.folding, vec![], vec![]);
        for (row, diff) in changes {
            let (key, value) = row::split(row, self.keys);
            let (group, is_touched) = self.groups.entry(Row::new(key)).or_insert_with(|| {
                self.owned_bytes += GroupTable::fixed_bytes(self.group_bytes, key);
                (Group::new(folding), false)
            });
            if !std::mem::replace(is_touched, true) {
                group.begin(folding, key, &mut self.touched.push_mut((Row::new(key), vec![])).1, &mut bytes);
            }
            self.owned_bytes += group.add(folding, value, *diff, &mut columns);
        }
    }

    /// Gives the changes to the results of the touched groups, for as long as `effort` lasts. Returns true once it has
    /// given them all.
    fn finish(&mut self, effort: &mut usize, mut give: impl FnMut(Row, Diff)) -> bool {
        let (folding, mut bytes) = (&*self.folding, vec![]);
        while *effort > 0
            && let Some((key, mut changes)) = self.touched.pop()
        {
            let Some((group, is_touched)) = self.groups.get_mut(&key) else { continue };
            self.owned_bytes += group.finish(folding, &key, &mut changes, &mut bytes);
            *effort = effort.saturating_sub(changes.len().max(1));
            consolidate(&mut changes);
            changes.drain(..).for_each(|(row, diff)| give(row, diff));
            *is_touched = !group.is_finished();
            if *is_touched {
                self.touched.push((key, changes));
            } else if group.is_empty() {
                self.groups.remove(&key);
                self.owned_bytes -= GroupTable::fixed_bytes(self.group_bytes, &key);
            }
        }
        if self.touched.is_empty() {
            self.touched = vec![];
            if self.groups.len() < self.groups.capacity() / 8 {
                self.groups.shrink_to_fit();
            }
        }
        self.touched.is_empty()
    }
}

/// Renders a fold inside a recursion. Rounds are only partially ordered, so differential decides when each group is
/// computed again.
pub fn by_rounds<'scope>(
    rows: Arranged<'scope, TraceAgent<LocalTrace>>,
    folding: &Arc<Folding>,
    context: &Rc<DataflowContext>,
) -> Arranged<'scope, TraceAgent<LocalTrace>> {
    let (folding, context, mut bytes) = (folding.clone(), context.clone(), vec![]);
    rows.reduce_abelian::<_, BatchBuilder<Round>, LocalTrace, Bytes, _>(
        "fold",
        move |_, values, results| {
            context.attempt(|| {
                let (mut group, mut columns) = (Group::new(&folding), vec![]);
                values.iter().for_each(|(value, count)| _ = group.add(&folding, value.0, *count, &mut columns));
                loop {
                    group.finish(&folding, &[], results, &mut bytes);
                    if group.is_finished() {
                        return Ok(());
                    }
                }
            });
        },
        |(key_bytes, updates), key, given| {
            key.0.clone_into(key_bytes);
            updates.append(given);
        },
    )
}
