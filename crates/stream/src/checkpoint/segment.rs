//! Writes a step's state to a segment file, and reads it back. Columns are identified by their position in their side,
//! never by slot, since slots change when a query is edited.

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};
use tailrace_common::{Error, Result, types};
use tailrace_exec::batch::Batch;
use tailrace_plan::job::{Side, Slot};
use tailrace_plan::window::Pane;
use tailrace_storage::{SegmentReader, Segments};

use crate::progress::Progress;
use crate::state::disk::Run;
use crate::state::journal::StepSnapshot;
use crate::state::portable::{KEPT, StatePart, StateRole};

/// Consecutive parts are concatenated up to this many rows.
const FEW_ROWS: usize = 1 << 12;

/// A manifest's entry for a segment, or for those that several processes have written for one checkpoint.
#[derive(Clone, Serialize, Deserialize)]
pub struct Segment {
    pub number: u64,
    #[serde(default)]
    pub others: Vec<u64>,
    pub bytes: u64,
    /// Whether the segment is a full snapshot. If not, it is the input since the segment before.
    #[serde(rename = "is_whole")]
    pub is_full: bool,
    /// How far event time had come at the segment's end.
    #[serde(rename = "reached")]
    pub progress: Progress,
    pub last_window: i64,
}

impl Segment {
    pub fn numbers(&self) -> impl Iterator<Item = u64> {
        [self.number].into_iter().chain(self.others.iter().copied())
    }

    /// Adds the segment that another process has written for the same checkpoint.
    pub fn and(mut self, other: Segment) -> Segment {
        self.others.extend(other.numbers());
        Segment { bytes: self.bytes + other.bytes, last_window: self.last_window.max(other.last_window), ..self }
    }
}

/// The header of one part in the file.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Head {
    /// Each pane's first and last window, and its number of rows.
    Groups(Vec<(i64, i64, usize)>),
    /// The side, and the position of each column in it. Any further columns belong to the operator.
    Waiting(usize, Vec<usize>),
    Kept(usize, Vec<usize>),
}

/// Writes what has been handed in for a step, or returns `None` if that has no rows.
pub fn write(
    StepSnapshot { is_full, mut parts, progress }: StepSnapshot,
    sides: &[Side],
    (segments, number): (&Segments, u64),
) -> Result<Option<Segment>> {
    parts.retain(|part| part.rows.rows() > 0);
    let Some(last_window) = parts.iter().map(|part| part.role.last_window()).max() else { return Ok(None) };
    let rank = |part: &StatePart| match part.role {
        StateRole::Kept(side) => (0, side),
        StateRole::Waiting(side) => (1, side),
        StateRole::Groups(_) => (2, 0),
    };
    parts.sort_by_key(rank);
    let mut file = segments.write(number)?;
    let mut parts = parts.into_iter().peekable();
    let position_of =
        |side: &Side| side.slots.iter().enumerate().rev().map(|(position, slot)| (*slot, position)).collect();
    let side_positions: Vec<HashMap<Slot, usize>> = sides.iter().map(position_of).collect();
    while let Some(first) = parts.next() {
        let first_rank = rank(&first);
        let mut rows = first.rows.rows();
        let mut role = first.role;
        let mut runs = vec![first.rows];
        while let Some(next) = parts.next_if(|next| rank(next) == first_rank && rows + next.rows.rows() < FEW_ROWS) {
            if let (StateRole::Groups(panes), StateRole::Groups(more)) = (&mut role, next.role) {
                panes.extend(more);
            }
            rows += runs.push_mut(next.rows).rows();
        }
        let batch = Batch::concat(runs.into_iter().map(Run::load).collect::<Result<_>>()?)?;
        let positions = |side: usize| {
            let position = |slot| side_positions.get(side).map_or(Some(slot), |known| known.get(&slot).copied());
            let positions = batch.columns.range(..KEPT).map(|(slot, _)| position(*slot)).collect::<Option<Vec<_>>>();
            positions.ok_or_else(|| Error::internal("state has a column that its side lacks"))
        };
        let head = match role {
            StateRole::Groups(panes) => {
                Head::Groups(panes.iter().map(|(pane, rows)| (pane.first, pane.last, *rows)).collect())
            }
            StateRole::Waiting(side) => Head::Waiting(side, positions(side)?),
            StateRole::Kept(side) => Head::Kept(side, positions(side)?),
        };
        file.push(&head, &types::batch(batch.columns.into_values().collect(), rows)?)?;
    }
    file.finish().map(|(number, bytes)| Some(Segment { number, others: vec![], bytes, is_full, progress, last_window }))
}

/// Reads the next part. Those that are [`StateRole::Kept`] come first.
pub fn read(file: &mut SegmentReader, sides: &[Side]) -> Result<Option<(StateRole, Batch)>> {
    let Some((head, batch)) = file.read::<Head>()? else { return Ok(None) };
    let slots = |side: usize, positions: Vec<usize>| {
        if positions.iter().collect::<HashSet<_>>().len() < positions.len() {
            return Err(file.corrupt("two columns have one place"));
        }
        let slot =
            |position| if sides.is_empty() { Some(position) } else { sides.get(side)?.slots.get(position).copied() };
        positions.into_iter().map(slot).collect::<Option<Vec<_>>>().ok_or_else(|| file.corrupt("a column has no place"))
    };
    let (role, slots) = match head {
        Head::Groups(panes) => {
            if panes.iter().try_fold(batch.num_rows(), |left, (.., rows)| left.checked_sub(*rows)) != Some(0) {
                return Err(file.corrupt("its panes do not add up to its rows"));
            }
            let panes = panes.into_iter().map(|(first, last, rows)| (Pane { first, last }, rows)).collect();
            (StateRole::Groups(panes), Vec::from_iter(0..batch.num_columns()))
        }
        Head::Waiting(side, positions) => (StateRole::Waiting(side), slots(side, positions)?),
        Head::Kept(side, positions) => (StateRole::Kept(side), slots(side, positions)?),
    };
    let columns = slots.into_iter().chain(KEPT..).zip(batch.columns().iter().cloned());
    Ok(Some((role, Batch::new(columns, batch.num_rows()))))
}
