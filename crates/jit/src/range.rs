//! The index of a range join: finds the rows of a key that pass one or two inequalities, without trying the others.
//!
//! Each value is turned into an integer, its *code*, such that a row passes a bound if its code is at most the probe's
//! *limit*. A key's rows are sorted by their first code, so those that pass the first bound are a prefix. A tree of the
//! minima of their second codes then leads past the rows that fail the second bound. A search thus costs a logarithm
//! for each row that it finds, however the intervals overlap or differ in width.
//!
//! A search may also find rows that do not pass, such as those whose value could not be computed.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type};
use tailrace_common::{Result, types};
use tailrace_expr::Op;
use tailrace_expr::functions::order::float_ordinal;

/// Each node of the tree has `1 << FANOUT_BITS` children, which fill a cache line.
const FANOUT_BITS: usize = 3;
const FANOUT: usize = 1 << FANOUT_BITS;
/// If more than one in this many of a key's rows pass, trying them all is cheaper than sorting those that pass.
const DENSE_SHARE: usize = 32;
/// The most digits of a decimal that fits in 64 bits.
pub(crate) const WORD_DIGITS: u8 = 18;

/// The limit that every row passes. It stands for a probe's value that could not be computed.
pub const UNBOUNDED: i64 = i64::MAX;
/// The limit for a probe's NULL. Only the rows whose own value could not be computed need to pass it.
pub const NULL_LIMIT: i64 = i64::MIN;

/// The build side's values in one inequality, `probe op value`.
pub struct BoundValues {
    /// One of `<`, `<=`, `>` and `>=`.
    pub op: Op,
    /// The value of each row: numbers, times, text or bytes.
    pub values: ArrayRef,
    /// The rows whose value could not be computed. Every search of their key finds them.
    pub failed: Vec<usize>,
}

/// Turns the values of one inequality into codes and limits.
pub struct BoundEncoder {
    op: Op,
    /// The distinct values in order, if they do not fit in an integer. A value then stands for its position among them.
    dictionary: Option<BinaryArray>,
}

/// Returns a wide decimal as bytes that compare as it does.
pub(crate) fn decimal_bytes(value: i128) -> [u8; 16] {
    (value ^ i128::MIN).to_be_bytes()
}

impl BoundEncoder {
    /// Returns the encoder of a bound, and the code of each row.
    fn new(BoundValues { op, values, failed }: &BoundValues) -> Result<(BoundEncoder, Vec<i64>)> {
        let mut dictionary = None;
        let mut by_position = |values: &BinaryArray| {
            let (distinct, ordinals) = sorted_dictionary(values);
            dictionary = Some(distinct);
            ordinals
        };
        let decimals = || values.as_primitive::<Decimal128Type>().values().iter();
        let mut codes: Vec<i64> = match values.data_type() {
            DataType::Utf8 | DataType::Binary => by_position(types::recast(values, &DataType::Binary)?.as_binary()),
            DataType::Decimal128(..=WORD_DIGITS, _) => decimals().map(|value| *value as i64).collect(),
            DataType::Decimal128(..) => {
                by_position(&BinaryArray::from_iter_values(decimals().map(|value| decimal_bytes(*value))))
            }
            ty if ty.is_floating() => {
                let doubles = types::recast(values, &DataType::Float64)?;
                doubles.as_primitive::<Float64Type>().values().iter().map(|value| float_ordinal(*value)).collect()
            }
            _ => types::recast(values, &DataType::Int64)?.as_primitive::<Int64Type>().values().to_vec(),
        };
        let encoder = BoundEncoder { op: *op, dictionary };
        for (row, code) in codes.iter_mut().enumerate() {
            *code = if values.is_null(row) { i64::MAX } else { encoder.oriented(*code) };
        }
        failed.iter().for_each(|row| codes[*row] = i64::MIN);
        Ok((encoder, codes))
    }

    /// Reverses the order of values if it is the greater ones that pass.
    fn oriented(&self, ordinal: i64) -> i64 {
        if matches!(self.op, Op::Less | Op::LessOrEqual) { !ordinal } else { ordinal }
    }

    /// Returns the limit for a probe whose value is an integer, a time, a narrow decimal or a float's ordinal.
    pub(crate) fn limit_of_integer(&self, ordinal: i64) -> i64 {
        self.oriented(ordinal).saturating_sub(matches!(self.op, Op::Less | Op::Greater).into())
    }

    /// Returns the limit for a probe whose value is text, bytes or a wide decimal.
    pub fn limit_of_bytes(&self, value: &[u8]) -> i64 {
        let Some(dictionary) = &self.dictionary else { return UNBOUNDED };
        let (mut low, mut high) = (0, dictionary.len());
        while low < high {
            let middle = low.midpoint(high);
            if dictionary.value(middle) < value { low = middle + 1 } else { high = middle }
        }
        let is_known = low < dictionary.len() && dictionary.value(low) == value;
        self.limit_of_integer(2 * low as i64 + i64::from(is_known))
    }
}

/// Returns the distinct values in order, and an ordinal for each row. Those are odd, which leaves the even numbers for
/// the values in between.
fn sorted_dictionary(values: &BinaryArray) -> (BinaryArray, Vec<i64>) {
    let mut sorted = Vec::from_iter((0..values.len()).map(|row| (values.value(row), row)));
    sorted.sort_unstable_by_key(|(value, _)| *value);
    let mut ordinals = vec![0; values.len()];
    let mut distinct = vec![];
    for equal in sorted.chunk_by(|a, b| a.0 == b.0) {
        equal.iter().for_each(|(_, row)| ordinals[*row] = 2 * distinct.len() as i64 + 1);
        distinct.push(equal[0].0);
    }
    (BinaryArray::from_iter_values(distinct), ordinals)
}

/// The rows of a build side, sorted within each key by the first of one or two bounds.
pub struct RangeIndex {
    /// One encoder for each bound.
    pub encoders: Vec<BoundEncoder>,
    /// The row at each position. A key's rows take the same range of positions as of rows.
    rows: Vec<u32>,
    /// The first code at each position.
    first_codes: Vec<i64>,
    /// The levels of the tree, from the second code at each position up. There are none if there is one bound.
    minima: Vec<Vec<i64>>,
    /// The least second code of a key's rows up to each position.
    running_minima: Vec<i64>,
}

impl RangeIndex {
    /// Indexes rows by one or two bounds. The rows of key `n` are `starts[n]..starts[n + 1]`.
    pub fn new(bounds: &[BoundValues], starts: &[u32]) -> Result<RangeIndex> {
        let (encoders, codes): (Vec<_>, Vec<_>) = bounds.iter().map(BoundEncoder::new).collect::<Result<_>>()?;
        let mut sorted: Vec<(i64, u32)> = codes[0].iter().copied().zip(0..).collect();
        for ends in starts.windows(2) {
            sorted[ends[0] as usize..ends[1] as usize].sort_unstable();
        }
        let (first_codes, rows): (Vec<i64>, Vec<u32>) = sorted.into_iter().unzip();
        let leaves = codes.get(1).map(|codes| Vec::from_iter(rows.iter().map(|row| codes[*row as usize])));
        let mut running_minima = leaves.clone().unwrap_or_default();
        for ends in starts.windows(2).filter(|_| leaves.is_some()) {
            for position in ends[0] as usize + 1..ends[1] as usize {
                running_minima[position] = running_minima[position].min(running_minima[position - 1]);
            }
        }
        let parents = |level: &Vec<i64>| {
            let least = |children: &[i64]| children.iter().copied().fold(i64::MAX, i64::min);
            (level.len() > 1).then(|| level.chunks(FANOUT).map(least).collect())
        };
        let minima = std::iter::successors(leaves, parents).collect();
        Ok(RangeIndex { encoders, rows, first_codes, minima, running_minima })
    }

    /// Returns the memory that the index holds.
    pub fn size_bytes(&self) -> usize {
        let dictionaries = self.encoders.iter().flat_map(|encoder| &encoder.dictionary);
        let tree: usize = self.minima.iter().chain([&self.running_minima]).map(Vec::len).sum();
        12 * self.rows.len() + 8 * tree + dictionaries.map(Array::get_buffer_memory_size).sum::<usize>()
    }

    /// Narrows the first positions of a key to their last few, if no earlier one has a second code within `limit`. That
    /// is so where intervals seldom overlap, and spares a walk through the tree.
    fn last_few(&self, positions: Range<usize>, limit: i64) -> Range<usize> {
        let mut latest = positions.clone().rev().take(FANOUT);
        let failing = latest.find(|position| self.running_minima.get(*position).is_some_and(|least| *least > limit));
        failing.map_or(positions.start, |position| position + 1)..positions.end
    }

    /// Removes from `positions` all up to the first whose second code is within `limit`, and returns that one's row.
    fn next_passing(&self, positions: &mut Range<usize>, limit: i64) -> Option<u32> {
        let mut level = 0;
        let mut node = positions.start;
        let mut is_descending = false;
        while !self.minima.is_empty() {
            // A first child is covered by its parent, which can rule out its siblings too.
            while !is_descending && node.is_multiple_of(FANOUT) && level + 1 < self.minima.len() {
                (level, node) = (level + 1, node >> FANOUT_BITS);
            }
            positions.start = node << (FANOUT_BITS * level);
            if positions.start >= positions.end {
                return None;
            }
            is_descending = self.minima[level][node] <= limit;
            match (is_descending, level) {
                (true, 0) => break,
                (true, _) => (level, node) = (level - 1, node << FANOUT_BITS),
                (false, _) => node += 1,
            }
        }
        positions.next().map(|position| self.rows[position])
    }
}

/// One search of a [`RangeIndex`]. It can be used again for the next.
#[derive(Clone, Default)]
pub struct RangeCursor {
    /// Consecutive rows to return first.
    run: Range<usize>,
    /// The rows to return next, with the first one last.
    found: Vec<u32>,
    /// The positions that have not been searched, and the limit of their second codes.
    positions: Range<usize>,
    limit: i64,
}

impl RangeCursor {
    /// Starts to search `rows`, which are those of one key, with a limit for each bound. If `in_row_order`, rows are
    /// found in the order of their numbers. If not, each is found only when it is asked for.
    pub fn start(&mut self, index: &RangeIndex, rows: Range<usize>, limits: [i64; 2], in_row_order: bool) {
        let passing = index.first_codes[rows.clone()].partition_point(|code| *code <= limits[0]);
        self.run = 0..0;
        self.found.clear();
        self.positions = index.last_few(rows.start..rows.start + passing, limits[1]);
        self.limit = limits[1];
        if !in_row_order {
            return;
        }
        while let Some(row) = index.next_passing(&mut self.positions, self.limit) {
            self.found.push(row);
            if self.found.len() > DENSE_SHARE.max(rows.len() / DENSE_SHARE) {
                self.found.clear();
                self.run = rows;
                break;
            }
        }
        self.positions = 0..0;
        self.found.sort_unstable_by(|a, b| b.cmp(a));
    }

    /// Returns the next consecutive rows that the search finds.
    pub fn next_run(&mut self, index: &RangeIndex) -> Option<Range<usize>> {
        if !self.run.is_empty() {
            return Some(std::mem::take(&mut self.run));
        }
        if let Some(row) = self.found.pop() {
            return Some(row as usize..row as usize + 1);
        }
        if self.positions.is_empty() {
            return None;
        }
        index.next_passing(&mut self.positions, self.limit).map(|row| row as usize..row as usize + 1)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::Int64Array;

    use super::*;

    #[test]
    fn a_search_finds_just_the_rows_that_a_scan_does() {
        let starts = [0, 1, 1, 700, 2500];
        let low = |row: usize| (row * row % 1999) as i64;
        let high = |row: usize| low(row) + if row % 601 == 3 { 5000 } else { row as i64 % 7 };
        let column = |op, value: &dyn Fn(usize) -> i64| BoundValues {
            op,
            values: Arc::new(Int64Array::from_iter_values((0..2500).map(value))),
            failed: vec![9],
        };
        let index = RangeIndex::new(&[column(Op::GreaterOrEqual, &low), column(Op::Less, &high)], &starts).unwrap();
        let mut cursor = RangeCursor::default();
        for (probe, ends) in (-3..2020).flat_map(|probe| starts.windows(2).map(move |ends| (probe, ends))) {
            let rows = ends[0] as usize..ends[1] as usize;
            let limits = [0, 1].map(|bound| index.encoders[bound].limit_of_integer(probe));
            let passes = |row: &usize| *row == 9 || (low(*row)..high(*row)).contains(&probe);
            for in_row_order in [false, true] {
                cursor.start(&index, rows.clone(), limits, in_row_order);
                let mut found: Vec<usize> = std::iter::from_fn(|| cursor.next_run(&index)).flatten().collect();
                if !in_row_order {
                    found.sort_unstable();
                }
                assert_eq!(found, Vec::from_iter(rows.clone().filter(passes)), "{probe} in {rows:?}");
            }
        }
    }
}
