//! Keeps a partition of `OVER` up to date, at the cost of the rows whose frames have changed.
//!
//! The results of a slice around some changes are computed before those changes and after them. A row near the slice's
//! edge may lack a part of its frame, but if that frame has no change, both its results are the same and cancel. So the
//! slice is widened until every row whose frame has a change has all of that frame.
//!
//! Ranks and running aggregates make every later row change, so with those the slice goes to the partition's end. What
//! comes before the slice is then the partition's total less the slice.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

use tailrace_exec::accumulators::retractable::Multiset;
use tailrace_exec::ranks::PeerGroup;
use tailrace_plan::over::{Over, ValueFunction};

use super::accumulators::AccumulatorStates;
use super::over::{self, Slice};
use crate::Diff;
use crate::row::Row;

/// The number of distinct rows on each side of some changes with which a slice is first tried.
const FIRST_MARGIN: usize = 3;
/// The number of changes past a partition's last row that are applied at a time.
const TURN_ROWS: usize = 4096;

pub struct Partition {
    /// Each row as its [`over::entry`].
    rows: Multiset<Row>,
    /// The changes that `rows` and the results do not have yet.
    changes: BTreeMap<Row, Diff>,
    /// The number of rows, and of groups of peers.
    totals: PeerGroup,
    /// For each frame that starts with the partition, the accumulators of all rows. Those of other frames are empty.
    states: Vec<AccumulatorStates>,
    /// The margin that was last enough.
    margin: usize,
}

/// A slice's entries before and after some changes.
#[derive(Default)]
struct Versions<'a> {
    entries: [Vec<&'a Row>; 2],
    /// The positions from the first changed entry to the last, in each version.
    changed: [Range<usize>; 2],
    /// The number of changes.
    changes: usize,
    /// Whether the partition has rows before the slice, and after it.
    has_earlier: bool,
    has_later: bool,
}

impl<'a> Versions<'a> {
    fn push(&mut self, entry: &'a Row, counts: [Diff; 2]) {
        for (entries, count) in self.entries.iter_mut().zip(counts) {
            entries.extend(std::iter::repeat_n(entry, count.max(0) as usize));
        }
    }

    /// Returns true if each row of a version whose frames touch a change has all of those frames.
    fn is_enough(&self, slice: &Slice, Range { start, end }: Range<usize>) -> bool {
        let reaches = (0..slice.len()).map(|at| slice.reach(at));
        let is_cut = |reach: Range<usize>| {
            (self.has_earlier && reach.start == 0) || (self.has_later && reach.end == slice.len())
        };
        !reaches.filter(|reach| reach.start <= end && reach.end >= start).any(is_cut)
    }
}

impl Partition {
    pub fn new(over: &Over) -> Partition {
        let states = over.frames.iter().map(|(_, accumulators)| AccumulatorStates::new(accumulators)).collect();
        let (rows, changes, totals) = Default::default();
        Partition { rows, changes, totals, states, margin: FIRST_MARGIN }
    }

    pub fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    /// Notes a change, and returns by how many bytes the partition has grown.
    pub fn add(&mut self, entry: Row, diff: Diff) -> isize {
        let bytes = over::entry_bytes(&entry);
        match self.changes.entry(entry) {
            Entry::Occupied(known) if *known.get() == -diff => {
                known.remove();
                -bytes
            }
            Entry::Occupied(mut known) => {
                *known.get_mut() += diff;
                0
            }
            Entry::Vacant(new) => {
                new.insert(diff);
                bytes
            }
        }
    }

    /// Applies the first changes that lie close together, and calls `take` with the changes to the results, some of
    /// which cancel. Returns by how many bytes the partition has grown.
    pub fn apply_next(&mut self, over: &Over, bytes: &mut Vec<u8>, mut take: impl FnMut(&[u8], Diff)) -> isize {
        let mut grown = 0;
        let is_whole = over.frames.iter().any(|(frame, _)| frame.end.is_none());
        let is_running = !over.ranks.is_empty() || over.frames.iter().any(|(frame, _)| frame.start.is_none());
        let mut margin = if is_whole { usize::MAX } else { (self.margin / 2).max(FIRST_MARGIN) };
        let changes = loop {
            let later_margin = if is_running { usize::MAX } else { margin };
            let versions = versions(&self.rows, &self.changes, margin, later_margin);
            let earlier_values = earlier_values(over, &self.rows, &versions);
            let [old, new] = [0, 1].map(|at| Slice::new(over, versions.entries[at].iter().copied(), &earlier_values));
            let [old_changed, new_changed] = versions.changed.clone();
            if !(versions.is_enough(&old, old_changed) && versions.is_enough(&new, new_changed)) {
                margin = margin.saturating_mul(4);
                continue;
            }
            let before = PeerGroup {
                rows_before: self.totals.rows_before - old.len() as u64,
                groups_before: self.totals.groups_before - old.groups(),
            };
            // Where the slice is always the whole partition, nothing comes before it.
            let mut update = |states: &mut [AccumulatorStates], slice: &Slice, diff: Diff| {
                for frame in (0..states.len()).filter(|frame| !is_whole && over.frames[*frame].0.start.is_none()) {
                    grown += slice.update(frame, &mut states[frame], diff);
                }
            };
            update(&mut self.states, &old, -1);
            old.results(before, &mut self.states, bytes, |result| take(result, -1));
            new.results(before, &mut self.states, bytes, |result| take(result, 1));
            update(&mut self.states, &new, 1);
            let rows_before = before.rows_before + new.len() as u64;
            self.totals = PeerGroup { rows_before, groups_before: before.groups_before + new.groups() };
            break versions.changes;
        };
        self.margin = margin;
        for (entry, diff) in std::iter::from_fn(|| self.changes.pop_first()).take(changes) {
            grown += over::add(&mut self.rows, entry.clone(), diff) - over::entry_bytes(&entry);
        }
        if self.changes.is_empty() {
            self.changes = BTreeMap::new();
        }
        grown
    }
}

/// Returns a slice that starts `margin` distinct rows before the first change, and ends once `later_margin` rows have
/// passed with no change. Changes past the partition's last row are taken a turn at a time, if a margin is enough.
fn versions<'a>(
    rows: &'a Multiset<Row>,
    changes: &'a BTreeMap<Row, Diff>,
    margin: usize,
    later_margin: usize,
) -> Versions<'a> {
    let mut versions = Versions::default();
    let Some((first, _)) = changes.first_key_value() else { return versions };
    let (mut earlier, later) = rows.around(first);
    for (entry, count) in Vec::from_iter(earlier.by_ref().take(margin)).into_iter().rev() {
        versions.push(entry, [*count; 2]);
    }
    versions.has_earlier = earlier.next().is_some();
    let start = versions.entries[0].len();
    let (mut later, mut changes, mut unchanged) = (later.peekable(), changes.iter().peekable(), 0);
    while unchanged < later_margin {
        if later.peek().is_none() && versions.changes >= TURN_ROWS.max(margin) {
            break;
        }
        if let Some((entry, diff)) = changes.next_if(|(changed, _)| later.peek().is_none_or(|(row, _)| *changed <= row))
        {
            let count = later.next_if(|(row, _)| row == entry).map_or(0, |(_, count)| *count);
            versions.push(entry, [count, count + diff]);
            versions.changed = [0, 1].map(|at| start..versions.entries[at].len());
            (versions.changes, unchanged) = (versions.changes + 1, 0);
        } else if let Some((entry, count)) = later.next() {
            versions.push(entry, [*count; 2]);
            unchanged += 1;
        } else {
            break;
        }
    }
    versions.has_later = later.peek().is_some();
    versions
}

/// Returns, for each value function that counts from the partition's start, the value that it finds before a slice.
fn earlier_values<'a>(over: &Over, rows: &'a Multiset<Row>, versions: &Versions) -> Vec<Option<&'a [u8]>> {
    let value = |function: &ValueFunction| {
        let counts_from_start = function.frame.start.is_none() && !function.from_end;
        let first = versions.entries[0].first().filter(|_| versions.has_earlier && counts_from_start)?;
        let earlier = rows.copies().take_while(|entry| entry < first);
        earlier.filter_map(|entry| over::candidate(function, entry)).nth(function.skipped)
    };
    over.value_functions.iter().map(value).collect()
}
