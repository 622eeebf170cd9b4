//! Window functions over consecutive rows of one key.

use std::ops::Range;

use tailrace_exec::accumulators::retractable::Multiset;
use tailrace_exec::frame_bounds::{FrameBounds, RangeColumn};
use tailrace_exec::ranks::PeerGroup;
use tailrace_expr::Expr;
use tailrace_plan::over::{Frame, Over, Rank, ValueFunction};

use super::accumulators::AccumulatorStates;
use crate::row::{self, NULL, Row, put_integer};
use crate::{Diff, codec};

/// Returns a row as a partition keeps it: a sort key that compares as bytes, the row, and the sort key's length.
/// `columns` is scratch space.
pub fn entry<'a>(over: &Over, value: &'a [u8], columns: &mut Vec<&'a [u8]>) -> Row {
    let last = over.order.iter().filter_map(|key| key.value.as_column()).max();
    columns.extend(row::values(value).take(last.map_or(0, |last| last + 1)));
    let mut bytes = Vec::with_capacity(value.len() + 64);
    for key in &over.order {
        let term = read(&key.value, columns);
        bytes.push(u8::from(row::is_null(term) != key.nulls_first));
        bytes.extend(term.iter().map(|byte| if key.descending { !byte } else { *byte }));
    }
    let length = (bytes.len() as u32).to_le_bytes();
    bytes.extend_from_slice(value);
    bytes.extend_from_slice(&length);
    Row::new(&bytes)
}

/// Returns the memory that an entry takes in a partition.
pub fn entry_bytes(entry: &[u8]) -> isize {
    (Row::size_bytes(entry) + 2 * size_of::<Diff>()) as isize
}

/// Adds `diff` copies of an entry to some rows, and returns by how many bytes those have grown.
pub fn add(rows: &mut Multiset<Row>, entry: Row, diff: Diff) -> isize {
    entry_bytes(&entry) * rows.add_counting(entry, diff)
}

fn read<'a>(column: &Expr, columns: &[&'a [u8]]) -> &'a [u8] {
    column.as_column().map_or(&[NULL], |column| columns[column])
}

/// Splits an entry into its sort key and its row.
fn parts(entry: &[u8]) -> (&[u8], &[u8]) {
    entry.split_last_chunk().map_or((&[], &[]), |(both, length)| both.split_at(u32::from_le_bytes(*length) as usize))
}

fn columns_of(entry: &[u8]) -> Vec<&[u8]> {
    row::values(parts(entry).1).collect()
}

/// Returns the value that a function would give for an entry, unless the function passes over that entry.
pub fn candidate<'a>(function: &ValueFunction, entry: &'a [u8]) -> Option<&'a [u8]> {
    Some(read(&function.value, &columns_of(entry))).filter(|value| !(function.skips_nulls && row::is_null(value)))
}

/// One row of a partition, with its group of peers and its offset in that group.
struct RankedRow<'a> {
    entry: &'a Row,
    peers: PeerGroup,
    offset: usize,
}

/// Ranks entries that are in order, as if the first were the first of its partition, up to the limit.
fn ranked<'a>(over: &Over, entries: impl Iterator<Item = &'a Row>) -> impl Iterator<Item = RankedRow<'a>> {
    let mut peers = PeerGroup::default();
    let mut peer_rows = 0;
    let mut last_key = None;
    let rank = move |entry: &'a Row| {
        let key = parts(entry).0;
        if last_key.replace(key).is_some_and(|last| last != key) {
            peers.advance(std::mem::take(&mut peer_rows));
        }
        peer_rows += 1;
        RankedRow { entry, peers, offset: peer_rows - 1 }
    };
    let is_within =
        move |row: &RankedRow| over.limit.is_none_or(|limit| row.peers.rank(over.ranks[0], row.offset) <= limit);
    entries.map(rank).take_while(is_within)
}

/// Discards the rows past the limit, from time to time. Returns by how many bytes the rows have grown.
pub fn trim(over: &Over, rows: &mut Multiset<Row>) -> isize {
    // Ties may put any number of rows within the limit, so the sizes at which it looks double.
    let count = rows.distinct() as u64;
    if !(over.limit.is_some_and(|limit| count > limit) && count.is_power_of_two()) {
        return 0;
    }
    let mut kept = Multiset::default();
    let kept_bytes: isize = ranked(over, rows.copies()).map(|row| add(&mut kept, row.entry.clone(), 1)).sum();
    kept_bytes - std::mem::replace(rows, kept).iter().map(|(entry, _)| entry_bytes(entry)).sum::<isize>()
}

/// Calls `take` with each row of a Top-N, followed by its ranks, value functions and accumulators.
pub fn top_results(over: &Over, rows: &Multiset<Row>, bytes: &mut Vec<u8>, take: impl FnMut(&[u8])) {
    let mut states = Vec::from_iter(over.frames.iter().map(|(_, accumulators)| AccumulatorStates::new(accumulators)));
    Slice::new(over, rows.copies(), &[]).results(PeerGroup::default(), &mut states, bytes, take);
}

/// Consecutive rows of a partition, with the frames of each among them.
pub struct Slice<'a> {
    over: &'a Over,
    rows: Vec<RankedRow<'a>>,
    /// The columns of each row, if any function has a frame.
    columns: Vec<Vec<&'a [u8]>>,
    /// For each value function, each row's frame, and the position of the row that it chooses there.
    choices: Vec<Vec<(Range<usize>, Option<usize>)>>,
    /// For each value function, the value that it chooses before the slice for every row, if it does.
    earlier_values: &'a [Option<&'a [u8]>],
    /// For each frame of aggregates, each row's span.
    spans: Vec<Vec<Range<usize>>>,
}

impl<'a> Slice<'a> {
    pub fn new(over: &'a Over, entries: impl Iterator<Item = &'a Row>, earlier_values: &'a [Option<&'a [u8]>]) -> Self {
        let rows = Vec::from_iter(ranked(over, entries));
        let framed = if over.all_frames().next().is_some() { &rows[..] } else { &[] };
        let columns = Vec::from_iter(framed.iter().map(|row| columns_of(row.entry)));
        let measure = over.measure.as_ref().map(|measure| {
            let values = columns.iter().map(|row| read(measure, row));
            let column = codec::decode(values, &[(0, measure.ty.clone())]).expect("a measure is a number");
            RangeColumn::new(&column[0], &over.order[0])
        });
        let spans_of = |frame: Frame| -> Vec<Range<usize>> {
            let are_peers = |a: u32, b: u32| rows[a as usize].peers.rows_before == rows[b as usize].peers.rows_before;
            let spans = FrameBounds::of_partition(frame, rows.len(), are_peers, measure.as_ref());
            spans.into_iter().map(|span| span.start as usize..span.end as usize).collect()
        };
        let choices = |function: &ValueFunction| {
            let counts = |at: &usize| !(function.skips_nulls && row::is_null(read(&function.value, &columns[*at])));
            let candidates = Vec::from_iter((0..columns.len()).filter(counts));
            let choose = |span: Range<usize>| {
                let [start, end] = [span.start, span.end].map(|bound| candidates.partition_point(|row| *row < bound));
                let mut within = candidates[start..end].iter().copied();
                (span, if function.from_end { within.nth_back(function.skipped) } else { within.nth(function.skipped) })
            };
            spans_of(function.frame).into_iter().map(choose).collect()
        };
        let choices = over.value_functions.iter().map(choices).collect();
        let spans = over.frames.iter().map(|(frame, _)| spans_of(*frame)).collect();
        Slice { over, rows, columns, choices, earlier_values, spans }
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// Returns the number of groups of peers.
    pub fn groups(&self) -> u64 {
        self.rows.last().map_or(0, |row| row.peers.groups_before + 1)
    }

    fn earlier_value(&self, function: usize) -> Option<&'a [u8]> {
        self.earlier_values.get(function).copied().flatten()
    }

    /// Returns the positions that a row's results depend on, apart from those that ranks and running aggregates sum
    /// up. Neither end of that range ever moves back from one row to the next.
    pub fn reach(&self, at: usize) -> Range<usize> {
        let mut reach = at..at + 1;
        let mut include = |span: Range<usize>| reach = reach.start.min(span.start)..reach.end.max(span.end);
        if self.over.ranks.iter().any(|rank| *rank != Rank::Row) {
            include(self.rows[at].peers.rows_before as usize..at);
        }
        for (index, (function, choices)) in self.over.value_functions.iter().zip(&self.choices).enumerate() {
            include(match &choices[at] {
                (span, _) if self.earlier_value(index).is_some() => {
                    function.frame.end.map_or(at..at, |_| span.end..span.end)
                }
                (span, Some(chosen)) if function.from_end => *chosen..span.end,
                (span, Some(chosen)) => span.start..chosen + 1,
                (span, None) => span.clone(),
            });
        }
        for ((frame, _), spans) in self.over.frames.iter().zip(&self.spans) {
            include(frame.start.map_or(spans[at].end, |_| spans[at].start)..spans[at].end);
        }
        reach
    }

    /// Adds the slice's rows to the states of its frame number `frame`, or retracts them if `diff` is negative. Returns
    /// by how many bytes the states have grown.
    pub fn update(&self, frame: usize, states: &mut AccumulatorStates, diff: Diff) -> isize {
        self.columns.iter().map(|columns| states.update(&self.over.frames[frame].1, columns, diff)).sum()
    }

    /// Calls `take` with each row, followed by its ranks, value functions and accumulators. `before` counts the rows
    /// and the groups before the slice. `states` has the accumulators of those rows for each frame that starts with the
    /// partition, and is empty for the others. It is left as it was.
    pub fn results(
        &self,
        before: PeerGroup,
        states: &mut [AccumulatorStates],
        bytes: &mut Vec<u8>,
        mut take: impl FnMut(&[u8]),
    ) {
        let over = self.over;
        let mut held = vec![0..0; over.frames.len()];
        for (at, row) in self.rows.iter().enumerate() {
            bytes.clear();
            bytes.extend_from_slice(parts(row.entry).1);
            let rows_before = before.rows_before + row.peers.rows_before;
            let peers = PeerGroup { rows_before, groups_before: before.groups_before + row.peers.groups_before };
            over.ranks.iter().for_each(|rank| put_integer(peers.rank(*rank, row.offset).into(), bytes));
            for (index, (function, choices)) in over.value_functions.iter().zip(&self.choices).enumerate() {
                let chosen = choices[at].1.map(|chosen| read(&function.value, &self.columns[chosen]));
                bytes.extend(self.earlier_value(index).or(chosen).unwrap_or(&[NULL]));
            }
            for (frame, (states, held)) in states.iter_mut().zip(&mut held).enumerate() {
                // Neither end of a frame ever moves back.
                let (accumulators, span) = (&over.frames[frame].1, self.spans[frame][at].clone());
                for (rows, diff) in
                    [(held.end.max(span.start)..span.end, 1), (held.start..span.start.min(held.end), -1)]
                {
                    rows.for_each(|row| _ = states.update(accumulators, &self.columns[row], diff));
                }
                *held = span;
                states.encode(accumulators, bytes);
            }
            take(bytes);
        }
        for ((states, held), (_, accumulators)) in states.iter_mut().zip(held).zip(&over.frames) {
            held.for_each(|row| _ = states.update(accumulators, &self.columns[row], -1));
        }
    }
}
