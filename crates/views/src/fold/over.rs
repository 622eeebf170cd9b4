//! Ranks, picks and frames over the rows of one key. With a limit, only the first rows are looked at.

use std::cmp::Ordering;
use std::ops::Range;

use tailrace_expr::Expr;
use tailrace_expr::functions::order::float_of_ordinal;
use tailrace_plan::over::{Frame, Over, Rank, ValueFunction};

use super::accumulators::Retractable;
use super::bag::Bag;
use crate::row::{self, NULL, Row, put_integer};

/// A row as it is kept: bytes that compare in its order, the row, and the length of the former.
pub fn entry(over: &Over, value: &[u8], columns: &[&[u8]]) -> Row {
    let mut bytes = Vec::with_capacity(value.len() + 64);
    for key in &over.order {
        let own = read(&key.value, columns);
        bytes.push(u8::from(row::is_null(own) != key.nulls_first));
        bytes.extend(own.iter().map(|byte| if key.descending { !byte } else { *byte }));
    }
    let length = (bytes.len() as u32).to_le_bytes();
    [value, &length].iter().for_each(|part| bytes.extend_from_slice(part));
    Row::new(&bytes)
}

fn read<'a>(column: &Expr, columns: &[&'a [u8]]) -> &'a [u8] {
    column.as_column().map_or(&[NULL], |column| columns[column])
}

/// An entry's order and its row.
fn parts(entry: &[u8]) -> (&[u8], &[u8]) {
    entry.split_last_chunk().map_or((&[], &[]), |(both, length)| both.split_at(u32::from_le_bytes(*length) as usize))
}

/// The rows in order, up to the limit, each with its ranks by the positions of [`Rank`].
fn ranked<'a>(over: &Over, rows: &'a Bag) -> impl Iterator<Item = (&'a Row, [u64; 3])> {
    let (mut ranks, mut last) = ([0; 3], None);
    let rank = move |entry: &'a Row| {
        ranks[Rank::Row as usize] += 1;
        if last.replace(parts(entry).0) != Some(parts(entry).0) {
            ranks[Rank::Sparse as usize] = ranks[Rank::Row as usize];
            ranks[Rank::Dense as usize] += 1;
        }
        (entry, ranks)
    };
    let each = rows.iter().flat_map(|(entry, count)| std::iter::repeat_n(entry, (*count).max(0) as usize));
    each.map(rank).take_while(move |(_, ranks)| over.limit.is_none_or(|limit| ranks[over.ranks[0] as usize] <= limit))
}

/// Forgets the rows past the limit, once they are many.
pub fn trim(over: &Over, rows: &mut Bag) {
    // Ties may put any number of rows within the limit, so sizes at which to look double.
    let count = rows.different() as u64;
    if over.limit.is_some_and(|limit| count > limit && count.is_power_of_two()) {
        let mut kept = Bag::default();
        ranked(over, rows).for_each(|(entry, _)| _ = kept.add(entry.clone(), 1));
        *rows = kept;
    }
}

/// Gives each row with what is computed for it.
pub fn results(over: &Over, rows: &Bag, bytes: &mut Vec<u8>, mut take: impl FnMut(&[u8])) {
    let ranked: Vec<_> = ranked(over, rows).collect();
    let framed = if over.all_frames().next().is_some() { &ranked[..] } else { &[] };
    let partition = Partition::new(over, framed);
    let present = |pick: &ValueFunction| {
        let counts = |at: &usize| !(pick.skips_nulls && row::is_null(read(&pick.value, &partition.rows[*at])));
        (0..framed.len()).filter(counts).collect()
    };
    let present: Vec<Vec<usize>> = over.value_functions.iter().map(present).collect();
    let fresh = |(_, accumulators): &(_, Vec<_>)| (0..0, accumulators.iter().map(Retractable::new).collect());
    let mut frames: Vec<(Range<usize>, Vec<Retractable>)> = over.frames.iter().map(fresh).collect();
    for (at, (entry, ranks)) in ranked.iter().enumerate() {
        bytes.clear();
        bytes.extend_from_slice(parts(entry).1);
        over.ranks.iter().for_each(|rank| put_integer(ranks[*rank as usize].into(), bytes));
        for (pick, present) in over.value_functions.iter().zip(&present) {
            let span = partition.span(pick.frame, at);
            let [start, end] = [span.start, span.end].map(|bound| present.partition_point(|row| *row < bound));
            let mut within = present[start..end].iter();
            let found = if pick.from_end { within.nth_back(pick.skipped) } else { within.nth(pick.skipped) };
            bytes.extend(found.map_or(&[NULL][..], |found| read(&pick.value, &partition.rows[*found])));
        }
        for ((frame, accumulators), (held, own)) in over.frames.iter().zip(&mut frames) {
            // Neither end of a frame ever moves back.
            let span = partition.span(*frame, at);
            let (entering, leaving) = (held.end.max(span.start)..span.end, held.start..span.start.min(held.end));
            for (row, diff) in entering.map(|row| (row, 1)).chain(leaving.map(|row| (row, -1))) {
                own.iter_mut()
                    .zip(accumulators)
                    .for_each(|(own, accumulator)| own.add(accumulator, &partition.rows[row], diff));
            }
            *held = span;
            own.iter().zip(accumulators).for_each(|(own, accumulator)| own.put(accumulator, bytes));
        }
        take(bytes);
    }
}

struct Partition<'a> {
    over: &'a Over,
    rows: Vec<Vec<&'a [u8]>>,
    /// Each row's dense rank, which its peers have too.
    peers: Vec<u64>,
}

impl<'a> Partition<'a> {
    fn new(over: &'a Over, ranked: &[(&'a Row, [u64; 3])]) -> Self {
        let row =
            |(entry, ranks): &(&'a Row, [u64; 3])| (row::values(parts(entry).1).collect(), ranks[Rank::Dense as usize]);
        let (rows, peers) = ranked.iter().map(row).unzip();
        Partition { over, rows, peers }
    }

    fn span(&self, frame: Frame, at: usize) -> Range<usize> {
        let bound = |offset: i64, is_end: bool| {
            let passes = |order: Ordering| if is_end { order.is_le() } else { order.is_lt() };
            match self.measure(&self.rows[at]) {
                _ if !frame.by_range => {
                    (at as i64 + offset + i64::from(is_end)).clamp(0, self.rows.len() as i64) as usize
                }
                Some(own) if offset != 0 => self.rows.partition_point(|row| passes(self.beside(row, own, offset))),
                _ => self.peers.partition_point(|rank| passes(rank.cmp(&self.peers[at]))),
            }
        };
        let start = frame.start.map_or(0, |offset| bound(offset, false));
        start..frame.end.map_or(self.rows.len(), |offset| bound(offset, true)).max(start)
    }

    fn measure(&self, row: &[&[u8]]) -> Option<i128> {
        row::integer(read(self.over.measure.as_ref()?, row))
    }

    /// Where a row stands to the place that is `offset` from a measure.
    fn beside(&self, row: &[&[u8]], from: i128, offset: i64) -> Ordering {
        let key = &self.over.order[0];
        let Some(own) = self.measure(row) else {
            return if key.nulls_first { Ordering::Less } else { Ordering::Greater };
        };
        let sign: i8 = if key.descending { -1 } else { 1 };
        let order = match self.over.measure.as_ref().is_some_and(|measure| measure.ty.is_floating()) {
            true => {
                let place = float_of_ordinal(from as i64) + f64::from(sign) * f64::from_bits(offset as u64);
                own.cmp(&tailrace_expr::functions::order::float_ordinal(place).into())
            }
            false => own.cmp(&(from + i128::from(sign) * i128::from(offset))),
        };
        if key.descending { order.reverse() } else { order }
    }
}
