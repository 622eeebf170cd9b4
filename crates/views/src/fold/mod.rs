//! What is computed from the rows of one key: a group's accumulators, or each row's window functions.
//!
//! Rows are added to a [`Group`] and retracted from it in any order. Outside a recursion a group lives from commit to
//! commit, so a change costs no more than its effect. Inside one it is built again for each change.

mod accumulators;
mod over;

use tailrace_exec::accumulators::retractable::Multiset;
use tailrace_plan::view::Folding;

use self::accumulators::AccumulatorStates;
use crate::row::{self, Row};
use crate::{Changes, Diff};

/// The state of one key.
pub struct Group {
    rows: Diff,
    state: GroupState,
}

enum GroupState {
    Aggregate(AccumulatorStates),
    /// The rows of a partition of `OVER`, each as its [`over::entry`].
    Partition(Multiset<Row>),
}

impl Group {
    pub fn new(folding: &Folding) -> Group {
        let state = match folding {
            Folding::Groups(accumulators) => GroupState::Aggregate(AccumulatorStates::new(accumulators)),
            Folding::Over { .. } => GroupState::Partition(Multiset::default()),
        };
        Group { rows: 0, state }
    }

    pub fn is_empty(&self) -> bool {
        self.rows <= 0
    }

    /// Adds `diff` copies of a row, given as the columns after its key. `columns` is scratch space.
    pub fn add<'a>(&mut self, folding: &Folding, value: &'a [u8], diff: Diff, columns: &mut Vec<&'a [u8]>) {
        self.rows += diff;
        columns.clear();
        match (folding, &mut self.state) {
            (Folding::Groups(accumulators), GroupState::Aggregate(states)) => {
                columns.extend(row::values(value));
                states.update(accumulators, columns, diff);
            }
            (Folding::Over { over, appends }, GroupState::Partition(rows)) => {
                let last = over.order.iter().filter_map(|key| key.value.as_column()).max();
                columns.extend(row::values(value).take(last.map_or(0, |last| last + 1)));
                rows.add(over::entry(over, value, columns), diff);
                if *appends {
                    over::trim(over, rows);
                }
            }
            _ => unreachable!("a group is used with the folding that it was made for"),
        }
    }

    /// Appends the group's result rows to `out`, each prefixed with `key` and with the count `sign`.
    pub fn results(&self, folding: &Folding, key: &[u8], sign: Diff, out: &mut Changes, bytes: &mut Vec<u8>) {
        match (folding, &self.state) {
            _ if self.is_empty() => {}
            (Folding::Groups(accumulators), GroupState::Aggregate(states)) => {
                bytes.clear();
                states.encode(accumulators, bytes);
                out.push((Row::joined(key, bytes), sign));
            }
            (Folding::Over { over, .. }, GroupState::Partition(rows)) => {
                over::results(over, rows, bytes, |result| out.push((Row::joined(key, result), sign)))
            }
            _ => unreachable!("a group is used with the folding that it was made for"),
        }
    }
}
