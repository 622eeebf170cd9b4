//! Window functions over the rows of one key. With a limit on the rank, only the first rows are looked at.

use std::ops::Range;

use tailrace_exec::accumulators::retractable::Multiset;
use tailrace_exec::frame_bounds::{FrameBounds, RangeColumn};
use tailrace_exec::ranks::PeerGroup;
use tailrace_expr::Expr;
use tailrace_plan::over::{Frame, Over, ValueFunction};

use super::accumulators::AccumulatorStates;
use crate::codec;
use crate::row::{self, NULL, Row, put_integer};

/// Returns a row as a partition keeps it: a sort key that compares as bytes, the row, and the sort key's length.
pub fn entry(over: &Over, value: &[u8], columns: &[&[u8]]) -> Row {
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

fn read<'a>(column: &Expr, columns: &[&'a [u8]]) -> &'a [u8] {
    column.as_column().map_or(&[NULL], |column| columns[column])
}

/// Splits an entry into its sort key and its row.
fn parts(entry: &[u8]) -> (&[u8], &[u8]) {
    entry.split_last_chunk().map_or((&[], &[]), |(both, length)| both.split_at(u32::from_le_bytes(*length) as usize))
}

/// One row of a partition, with its group of peers and its offset in that group.
struct RankedRow<'a> {
    entry: &'a Row,
    peers: PeerGroup,
    offset: usize,
}

/// Iterates over a partition's rows in order, up to the limit.
fn ranked<'a>(over: &Over, rows: &'a Multiset<Row>) -> impl Iterator<Item = RankedRow<'a>> {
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
    rows.copies().map(rank).take_while(is_within)
}

/// Discards the rows past the limit, from time to time.
pub fn trim(over: &Over, rows: &mut Multiset<Row>) {
    // Ties may put any number of rows within the limit, so the sizes at which it looks double.
    let count = rows.distinct() as u64;
    if over.limit.is_some_and(|limit| count > limit && count.is_power_of_two()) {
        let mut kept = Multiset::default();
        ranked(over, rows).for_each(|row| _ = kept.add(row.entry.clone(), 1));
        *rows = kept;
    }
}

/// Calls `take` with each row of a partition, followed by its ranks, value functions and accumulators.
pub fn results(over: &Over, rows: &Multiset<Row>, bytes: &mut Vec<u8>, mut take: impl FnMut(&[u8])) {
    let ranked: Vec<RankedRow> = ranked(over, rows).collect();
    let framed = if over.all_frames().next().is_some() { &ranked[..] } else { &[] };
    let columns: Vec<Vec<&[u8]>> = framed.iter().map(|row| row::values(parts(row.entry).1).collect()).collect();
    let measure = over.measure.as_ref().map(|measure| {
        let values = columns.iter().map(|row| read(measure, row));
        let column = codec::decode(values, &[(0, measure.ty.clone())]).expect("a measure is a number");
        RangeColumn::new(&column[0], &over.order[0])
    });
    let spans = |frame: Frame| -> Vec<Range<usize>> {
        let are_peers = |a: u32, b: u32| ranked[a as usize].peers.rows_before == ranked[b as usize].peers.rows_before;
        let spans = FrameBounds::of_partition(frame, ranked.len(), are_peers, measure.as_ref());
        spans.into_iter().map(|span| span.start as usize..span.end as usize).collect()
    };
    // Each value function has its spans, and the positions of the rows that it may choose.
    let candidates = |function: &ValueFunction| {
        let counts = |at: &usize| !(function.skips_nulls && row::is_null(read(&function.value, &columns[*at])));
        (spans(function.frame), Vec::from_iter((0..columns.len()).filter(counts)))
    };
    let candidates: Vec<_> = over.value_functions.iter().map(candidates).collect();
    // Each frame has its spans, its accumulators, and the span that those hold.
    let mut frames: Vec<_> = over
        .frames
        .iter()
        .map(|(frame, accumulators)| (spans(*frame), AccumulatorStates::new(accumulators), 0..0))
        .collect();
    for (at, row) in ranked.iter().enumerate() {
        bytes.clear();
        bytes.extend_from_slice(parts(row.entry).1);
        over.ranks.iter().for_each(|rank| put_integer(row.peers.rank(*rank, row.offset).into(), bytes));
        for (function, (spans, candidates)) in over.value_functions.iter().zip(&candidates) {
            let [start, end] =
                [spans[at].start, spans[at].end].map(|bound| candidates.partition_point(|row| *row < bound));
            let mut within = candidates[start..end].iter();
            let found =
                if function.from_end { within.nth_back(function.skipped) } else { within.nth(function.skipped) };
            bytes.extend(found.map_or(&[NULL][..], |found| read(&function.value, &columns[*found])));
        }
        for ((_, accumulators), (spans, states, held)) in over.frames.iter().zip(&mut frames) {
            // Neither end of a frame ever moves back.
            let span = spans[at].clone();
            (held.end.max(span.start)..span.end)
                .for_each(|entering| states.update(accumulators, &columns[entering], 1));
            (held.start..span.start.min(held.end))
                .for_each(|leaving| states.update(accumulators, &columns[leaving], -1));
            *held = span;
            states.encode(accumulators, bytes);
        }
        take(bytes);
    }
}
