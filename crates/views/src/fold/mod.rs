//! What is computed from the rows of one key: a group's accumulators, or each row's window functions.
//!
//! Rows are added to a [`Group`] and retracted from it in any order. Outside a recursion a group lives from commit to
//! commit, so a change costs no more than its effect. Inside one it is built again for each change.

mod accumulators;
mod over;
mod partition;

use tailrace_exec::accumulators::retractable::Multiset;
use tailrace_plan::view::Folding;

use self::accumulators::AccumulatorStates;
use self::partition::Partition;
use crate::row::{self, Row};
use crate::{Changes, Diff};

const SAME_FOLDING: &str = "a group is used with the folding that it was made for";

/// The state of one key. The changes of an epoch go between [`Group::begin`] and [`Group::finish`], which together give
/// the changes to its results.
pub struct Group {
    rows: Diff,
    state: GroupState,
}

enum GroupState {
    Aggregate(AccumulatorStates),
    /// The rows of a Top-N, each as its [`over::entry`]. Only the first are ever looked at.
    Top(Multiset<Row>),
    Partition(Box<Partition>),
}

impl Group {
    pub fn new(folding: &Folding) -> Group {
        let state = match folding {
            Folding::Groups(accumulators) => GroupState::Aggregate(AccumulatorStates::new(accumulators)),
            Folding::Over { over, .. } if over.limit.is_some() => GroupState::Top(Multiset::default()),
            Folding::Over { over, .. } => GroupState::Partition(Partition::new(over).into()),
        };
        Group { rows: 0, state }
    }

    /// Returns about how much memory a group owns before it holds any value.
    pub fn fixed_bytes(folding: &Folding) -> usize {
        match folding {
            Folding::Groups(accumulators) => AccumulatorStates::fixed_bytes(accumulators),
            Folding::Over { .. } => size_of::<Partition>(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.rows <= 0
    }

    /// Appends to `out` the retraction of those results that [`Group::finish`] gives again in full. Each result starts
    /// with `key`, and `bytes` is scratch space.
    pub fn begin(&self, folding: &Folding, key: &[u8], out: &mut Changes, bytes: &mut Vec<u8>) {
        self.whole_results(folding, key, -1, out, bytes)
    }

    /// Adds `diff` copies of a row, given as the columns after its key. `columns` is scratch space. Returns by how many
    /// bytes the group has grown.
    pub fn add<'a>(&mut self, folding: &Folding, value: &'a [u8], diff: Diff, columns: &mut Vec<&'a [u8]>) -> isize {
        self.rows += diff;
        columns.clear();
        match (folding, &mut self.state) {
            (Folding::Groups(accumulators), GroupState::Aggregate(states)) => {
                columns.extend(row::values(value));
                states.update(accumulators, columns, diff)
            }
            (Folding::Over { over, appends }, GroupState::Top(rows)) => {
                let grown = over::add(rows, over::entry(over, value, columns), diff);
                grown + if *appends { over::trim(over, rows) } else { 0 }
            }
            (Folding::Over { over, .. }, GroupState::Partition(partition)) => {
                partition.add(over::entry(over, value, columns), diff)
            }
            _ => unreachable!("{SAME_FOLDING}"),
        }
    }

    /// Appends to `out` the changes to the results since [`Group::begin`], or a part of them if there are very many.
    /// Returns by how many bytes the group has grown.
    pub fn finish(&mut self, folding: &Folding, key: &[u8], out: &mut Changes, bytes: &mut Vec<u8>) -> isize {
        if let (Folding::Over { over, .. }, GroupState::Partition(partition)) = (folding, &mut self.state) {
            return partition.apply_next(over, bytes, |result, diff| out.push((Row::joined(key, result), diff)));
        }
        self.whole_results(folding, key, 1, out, bytes);
        0
    }

    /// Returns false if [`Group::finish`] has more to give.
    pub fn is_finished(&self) -> bool {
        !matches!(&self.state, GroupState::Partition(partition) if partition.has_changes())
    }

    fn whole_results(&self, folding: &Folding, key: &[u8], sign: Diff, out: &mut Changes, bytes: &mut Vec<u8>) {
        match (folding, &self.state) {
            (_, GroupState::Partition(_)) => {}
            _ if self.is_empty() => {}
            (Folding::Groups(accumulators), GroupState::Aggregate(states)) => {
                bytes.clear();
                states.encode(accumulators, bytes);
                out.push((Row::joined(key, bytes), sign));
            }
            (Folding::Over { over, .. }, GroupState::Top(rows)) => {
                over::top_results(over, rows, bytes, |result| out.push((Row::joined(key, result), sign)))
            }
            _ => unreachable!("{SAME_FOLDING}"),
        }
    }
}
