//! State in its one portable form: Arrow columns of keys and partial aggregates, or of rows.
//!
//! That form holds no dictionary code, dense slot or hash, so any worker of any run can merge it. The exchange between
//! workers carries it, and checkpoints store it.

use arrow::array::ArrayRef;
use tailrace_common::wire::{self, Blob, Portable};
use tailrace_common::{Result, types};
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::column_bytes;
use tailrace_plan::job::Slot;
use tailrace_plan::window::Pane;

use crate::state::disk::Run;
use crate::state::hash::{hashes, part_of, split};

/// Partially aggregated groups, by pane. For an operator on rows, it holds rows in one default pane.
#[derive(Clone, Debug, PartialEq)]
pub struct Partials {
    /// The keys, then the accumulators.
    pub columns: Vec<ArrayRef>,
    /// Each pane, and how many consecutive rows belong to it.
    pub panes: Vec<(Pane, usize)>,
}

impl Partials {
    pub fn rows(&self) -> usize {
        self.panes.iter().map(|(_, rows)| rows).sum()
    }

    /// Splits the groups among the workers that own their keys, which are the first `key_count` columns.
    pub fn split_by_owner(self, key_count: usize, workers: usize) -> Result<Vec<(usize, Partials)>> {
        if key_count == 0 || workers == 1 {
            return Ok(vec![(0, self)]);
        }
        let groups = Batch::new(self.columns.iter().cloned().enumerate(), self.rows());
        let hashes = hashes(&groups, &Vec::from_iter(0..key_count))?;
        let mut panes: Vec<Vec<(Pane, usize)>> = vec![vec![]; workers];
        if let [_, _, ..] = self.panes[..] {
            let mut rest = &hashes[..];
            let mut counts = vec![0; workers];
            for (pane, rows) in &self.panes {
                rest.split_off(..*rows)
                    .unwrap_or_default()
                    .iter()
                    .for_each(|hash| counts[part_of(*hash, workers) as usize] += 1);
                for (worker_panes, count) in panes.iter_mut().zip(&mut counts).filter(|(_, count)| **count > 0) {
                    worker_panes.push((*pane, std::mem::take(count)));
                }
            }
        }
        let parts = split(&groups, hashes, workers, 1)?.into_iter().zip(panes).enumerate();
        let for_worker = |(worker, (groups, panes)): (usize, (Batch, Vec<_>))| {
            let whole = Partials::of(self.panes[0].0, groups);
            (worker, if panes.is_empty() { whole } else { Partials { panes, ..whole } })
        };
        Ok(parts.filter(|(_, (groups, _))| groups.rows > 0).map(for_worker).collect())
    }

    /// Returns the groups of one pane, from a batch whose columns are numbered from 0.
    pub fn of(pane: Pane, groups: Batch) -> Partials {
        Partials { panes: vec![(pane, groups.rows)], columns: groups.columns.into_values().collect() }
    }

    /// Returns each pane's groups as a batch whose columns are numbered from 0.
    pub fn by_pane(self) -> impl Iterator<Item = (Pane, Batch)> {
        let all = Batch::new(self.columns.iter().cloned().enumerate(), self.rows());
        let mut start = 0;
        self.panes.into_iter().map(move |(pane, rows)| {
            start += rows;
            (pane, all.slice(start - rows..start))
        })
    }

    /// Copies the columns, so that they no longer keep larger buffers alive.
    pub fn compacted(self) -> Partials {
        let copy = |column: &ArrayRef| {
            let data = column.to_data();
            let mut copy = arrow::array::MutableArrayData::new(vec![&data], false, data.len());
            copy.try_extend(0, 0, data.len()).map_or(column.clone(), |()| arrow::array::make_array(copy.freeze()))
        };
        Partials { columns: self.columns.iter().map(copy).collect(), ..self }
    }

    pub fn size_bytes(&self) -> usize {
        self.columns.iter().map(|column| column_bytes(column)).sum()
    }
}

impl Portable for Partials {
    type Form = (Vec<(i64, i64, usize)>, Blob);

    fn to_form(&self) -> Result<Self::Form> {
        let panes = self.panes.iter().map(|(pane, rows)| (pane.first, pane.last, *rows)).collect();
        Ok((panes, types::batch(self.columns.clone(), self.rows())?.to_form()?))
    }

    fn from_form((panes, bytes): Self::Form) -> Result<Partials> {
        let panes = panes.into_iter().map(|(first, last, rows)| (Pane { first, last }, rows)).collect();
        Ok(Partials { columns: wire::read_ipc(bytes.into_vec())?.columns().to_vec(), panes })
    }
}

/// A part of an operator's state, as a checkpoint takes it. It may be on disk.
#[derive(Clone)]
pub struct StatePart {
    pub role: StateRole,
    pub rows: Run,
}

/// What the rows of a [`StatePart`] mean to their operator.
#[derive(Clone, PartialEq)]
pub enum StateRole {
    /// Groups, whose columns are numbered from 0, and how many consecutive rows each pane has.
    Groups(Vec<(Pane, usize)>),
    /// Input rows of a side, which the operator takes as if they had just arrived.
    Waiting(usize),
    /// The state that the operator has built from a side's other rows. Its keys are in that side's slots.
    Kept(usize),
}

impl StateRole {
    /// Returns the last window that a part counts in. Rows that are not groups count for ever.
    pub fn last_window(&self) -> i64 {
        let StateRole::Groups(panes) = self else { return i64::MAX };
        panes.iter().map(|(pane, _)| pane.last).max().unwrap_or(i64::MIN)
    }
}

impl StatePart {
    pub fn of_pane(pane: Pane, rows: Run) -> StatePart {
        StatePart { role: StateRole::Groups(vec![(pane, rows.rows())]), rows }
    }

    pub fn waiting(side: usize, rows: Run) -> StatePart {
        StatePart { role: StateRole::Waiting(side), rows }
    }

    pub fn kept(side: usize, rows: Batch) -> StatePart {
        StatePart { role: StateRole::Kept(side), rows: Run::InMemory(rows) }
    }
}

/// The first of the slots that only [`StateRole::Kept`] parts have.
pub const KEPT: Slot = Slot::MAX / 2;

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Int64Array, StringArray};

    use super::*;

    #[test]
    fn partials_survive_the_wire() {
        let columns: Vec<ArrayRef> =
            vec![Arc::new(StringArray::from(vec![Some("a"), None])), Arc::new(Int64Array::from(vec![3, 4]))];
        let partials = Partials { columns, panes: vec![(Pane { first: -1, last: 5 }, 2)] };
        assert_eq!(Partials::from_form(partials.to_form().unwrap()).unwrap(), partials);
    }
}
