//! State in its one portable form: Arrow columns of keys and partial aggregates, or of rows.
//!
//! It holds no dictionary code, dense slot or hash, so it can be merged by any worker of any run.
//! The exchange between workers carries it, and so does a checkpoint.

use arrow::array::ArrayRef;
use tailrace_common::wire::{self, Blob, Portable};
use tailrace_common::{Result, types};
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::column_bytes;
use tailrace_plan::job::Slot;
use tailrace_plan::window::Pane;

use crate::exchange::hash::{hashes, part_of, split};
use crate::state::disk::Run;

/// Groups that each count in the windows of a pane, or else rows.
#[derive(Clone, Debug, PartialEq)]
pub struct Partials {
    /// The keys, then the accumulators.
    pub columns: Vec<ArrayRef>,
    /// Each pane, and how many of the rows in turn are its own.
    pub panes: Vec<(Pane, usize)>,
}

impl Partials {
    pub fn rows(&self) -> usize {
        self.panes.iter().map(|(_, rows)| rows).sum()
    }

    /// Splits its groups among the workers that own their keys, which are its first so many columns.
    pub fn deal(self, key_count: usize, workers: usize) -> Result<Vec<(usize, Partials)>> {
        if key_count == 0 || workers == 1 {
            return Ok(vec![(0, self)]);
        }
        let groups = Batch::new(self.columns.iter().cloned().enumerate(), self.rows());
        let hashes = hashes(&groups, &Vec::from_iter(0..key_count))?;
        let mut panes: Vec<Vec<(Pane, usize)>> = vec![vec![]; workers];
        if let [_, _, ..] = self.panes[..] {
            let (mut rest, mut counts) = (&hashes[..], vec![0; workers]);
            for (pane, rows) in &self.panes {
                rest.split_off(..*rows)
                    .unwrap_or_default()
                    .iter()
                    .for_each(|hash| counts[part_of(*hash, workers) as usize] += 1);
                for (own, count) in panes.iter_mut().zip(&mut counts).filter(|(_, count)| **count > 0) {
                    own.push((*pane, std::mem::take(count)));
                }
            }
        }
        let parts = split(&groups, hashes, workers, 1)?.into_iter().zip(panes).enumerate();
        let own = |(worker, (groups, panes)): (usize, (Batch, Vec<_>))| {
            let whole = Partials::of(self.panes[0].0, groups);
            (worker, if panes.is_empty() { whole } else { Partials { panes, ..whole } })
        };
        Ok(parts.filter(|(_, (groups, _))| groups.rows > 0).map(own).collect())
    }

    /// The groups of one pane, from a frame whose columns are numbered from 0.
    pub fn of(pane: Pane, groups: Batch) -> Partials {
        Partials { panes: vec![(pane, groups.rows)], columns: groups.columns.into_values().collect() }
    }

    /// Each pane's groups, as such a frame.
    pub fn by_pane(self) -> impl Iterator<Item = (Pane, Batch)> {
        let (all, mut start) = (Batch::new(self.columns.iter().cloned().enumerate(), self.rows()), 0);
        self.panes.into_iter().map(move |(pane, rows)| {
            start += rows;
            (pane, all.slice(start - rows..start))
        })
    }

    /// The same in buffers of its own.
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

/// Appends columns of so many rows as an Arrow IPC stream.
pub fn write_ipc(columns: Vec<ArrayRef>, rows: usize, bytes: &mut Vec<u8>) -> Result<()> {
    wire::write_ipc(&types::batch(columns, rows)?, bytes)
}

/// The columns that [`write_ipc`] wrote. They keep the bytes where they are.
pub fn read_ipc(bytes: Vec<u8>) -> Result<Vec<ArrayRef>> {
    Ok(wire::read_ipc(bytes)?.columns().to_vec())
}

impl Portable for Partials {
    type Form = (Vec<(i64, i64, usize)>, Blob);

    fn to_form(&self) -> Result<Self::Form> {
        let panes = self.panes.iter().map(|(pane, rows)| (pane.first, pane.last, *rows)).collect();
        Ok((panes, types::batch(self.columns.clone(), self.rows())?.to_form()?))
    }

    fn from_form((panes, bytes): Self::Form) -> Result<Partials> {
        let panes = panes.into_iter().map(|(first, last, rows)| (Pane { first, last }, rows)).collect();
        Ok(Partials { columns: read_ipc(bytes.into_vec())?, panes })
    }
}

/// A part of an operator's state. It may be on disk.
#[derive(Clone)]
pub struct Saved {
    pub role: Role,
    pub rows: Run,
}

/// What the rows of a [`Saved`] are.
#[derive(Clone, PartialEq)]
pub enum Role {
    /// Groups, whose columns are numbered from 0, and how many in turn each pane has.
    Groups(Vec<(Pane, usize)>),
    /// Rows of a side, which the operator takes as if they had just come.
    Waiting(usize),
    /// What it has made of the other rows of a side. The keys are in that side's slots.
    Kept(usize),
}

impl Saved {
    pub fn of_pane(pane: Pane, rows: Run) -> Saved {
        Saved { role: Role::Groups(vec![(pane, rows.rows())]), rows }
    }

    pub fn waiting(side: usize, rows: Run) -> Saved {
        Saved { role: Role::Waiting(side), rows }
    }

    pub fn kept(side: usize, rows: Batch) -> Saved {
        Saved { role: Role::Kept(side), rows: Run::Hot(rows) }
    }
}

/// The first of the slots that only [`Role::Kept`] has.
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
