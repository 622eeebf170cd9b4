//! The parts of a step's state as a file. Columns are known by their place in their side, and never by a slot.

use serde::{Deserialize, Serialize};
use tailrace_common::{Error, Result, types};
use tailrace_exec::batch::Batch;
use tailrace_plan::job::Side;
use tailrace_plan::window::Pane;
use tailrace_storage::{SegmentReader, Segments};

use super::journal::Handed;
use crate::operators::Reached;
use crate::state::disk::Run;
use crate::state::portable::{KEPT, Role, Saved};

/// Smaller parts are joined.
const FEW_ROWS: usize = 1 << 12;

/// What a manifest says of a segment, or of those that several processes have written for one checkpoint.
#[derive(Clone, Serialize, Deserialize)]
pub struct Segment {
    pub number: u64,
    #[serde(default)]
    pub others: Vec<u64>,
    pub bytes: u64,
    /// Whether it is all of the state, or the input since the segment before.
    pub is_whole: bool,
    /// How far time had come at its end.
    pub reached: Reached,
    pub last_window: i64,
}

impl Segment {
    pub fn numbers(&self) -> impl Iterator<Item = u64> {
        [self.number].into_iter().chain(self.others.iter().copied())
    }

    /// With that of another process.
    pub fn and(mut self, other: Segment) -> Segment {
        self.others.extend(other.numbers());
        Segment { bytes: self.bytes + other.bytes, last_window: self.last_window.max(other.last_window), ..self }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Head {
    /// Each pane's first and last window, and its rows.
    Groups(Vec<(i64, i64, usize)>),
    /// The side, and each column's place in it. The columns past these are the operator's own.
    Waiting(usize, Vec<usize>),
    Kept(usize, Vec<usize>),
}

/// The last window that a part counts in.
pub fn last_window(role: &Role) -> i64 {
    let Role::Groups(panes) = role else { return i64::MAX };
    panes.iter().map(|(pane, _)| pane.last).max().unwrap_or(i64::MIN)
}

/// Writes what has been handed in, if that has any rows.
pub fn write(
    Handed { is_whole, mut parts, reached }: Handed,
    sides: &[Side],
    (segments, number): (&Segments, u64),
) -> Result<Option<Segment>> {
    parts.retain(|part| part.rows.rows() > 0);
    let Some(last_window) = parts.iter().map(|part| last_window(&part.role)).max() else { return Ok(None) };
    let rank = |part: &Saved| match part.role {
        Role::Kept(side) => (0, side),
        Role::Waiting(side) => (1, side),
        Role::Groups(_) => (2, 0),
    };
    parts.sort_by_key(rank);
    let (mut file, mut parts) = (segments.write(number)?, parts.into_iter().peekable());
    while let Some(first) = parts.next() {
        let (own, mut rows, mut role, mut runs) = (rank(&first), first.rows.rows(), first.role, vec![first.rows]);
        while let Some(next) = parts.next_if(|next| rank(next) == own && rows + next.rows.rows() < FEW_ROWS) {
            if let (Role::Groups(panes), Role::Groups(more)) = (&mut role, next.role) {
                panes.extend(more);
            }
            rows += runs.push_mut(next.rows).rows();
        }
        let frame = Batch::concat(runs.into_iter().map(Run::load).collect::<Result<_>>()?)?;
        let places = |side: usize| {
            let place = |slot| sides.get(side).map_or(Some(slot), |own| own.slots.iter().position(|own| *own == slot));
            let places = frame.columns.range(..KEPT).map(|(slot, _)| place(*slot)).collect::<Option<Vec<_>>>();
            places.ok_or_else(|| Error::internal("state has a column that its side lacks"))
        };
        let head = match role {
            Role::Groups(panes) => {
                Head::Groups(panes.iter().map(|(pane, rows)| (pane.first, pane.last, *rows)).collect())
            }
            Role::Waiting(side) => Head::Waiting(side, places(side)?),
            Role::Kept(side) => Head::Kept(side, places(side)?),
        };
        file.push(&head, &types::batch(frame.columns.into_values().collect(), rows)?)?;
    }
    file.finish().map(|(number, bytes)| Some(Segment { number, others: vec![], bytes, is_whole, reached, last_window }))
}

/// The next part. Those that are [`Role::Kept`] come first.
pub fn read(file: &mut SegmentReader, sides: &[Side]) -> Result<Option<(Role, Batch)>> {
    let Some((head, batch)) = file.read::<Head>()? else { return Ok(None) };
    let slots = |side: usize, places: Vec<usize>| {
        if (0..places.len()).any(|at| places[..at].contains(&places[at])) {
            return Err(file.flaw("two columns have one place"));
        }
        let slot = |place| if sides.is_empty() { Some(place) } else { sides.get(side)?.slots.get(place).copied() };
        places.into_iter().map(slot).collect::<Option<Vec<_>>>().ok_or_else(|| file.flaw("a column has no place"))
    };
    let (role, slots) = match head {
        Head::Groups(panes) => {
            if panes.iter().try_fold(batch.num_rows(), |left, (.., rows)| left.checked_sub(*rows)) != Some(0) {
                return Err(file.flaw("its panes do not add up to its rows"));
            }
            let panes = panes.into_iter().map(|(first, last, rows)| (Pane { first, last }, rows)).collect();
            (Role::Groups(panes), Vec::from_iter(0..batch.num_columns()))
        }
        Head::Waiting(side, places) => (Role::Waiting(side), slots(side, places)?),
        Head::Kept(side, places) => (Role::Kept(side), slots(side, places)?),
    };
    let columns = slots.into_iter().chain(KEPT..).zip(batch.columns().iter().cloned());
    Ok(Some((role, Batch::new(columns, batch.num_rows()))))
}
