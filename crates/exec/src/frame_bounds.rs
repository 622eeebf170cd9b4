//! Finds the window frame of each row of an `OVER`, as a span of positions among the rows of its key.

use std::collections::VecDeque;
use std::ops::Range;

use arrow::array::{Array, ArrayRef};
use tailrace_expr::functions::order::float_ordinal;
use tailrace_plan::over as plan;

use crate::accumulators::queues::{Span, entry, gather};
use crate::columns::{integer_lists, read_integer_lists, values};
use crate::memory::vector_bytes;

/// The consecutive rows that one key has in a batch that is arranged by key.
pub struct Segment {
    /// The key's number. If a batch holds all the rows of its keys, each of them has the number 0.
    pub key: u32,
    /// How many rows the key had in earlier batches.
    pub before: u64,
    /// Where the key's rows are among the arranged rows.
    pub rows: Range<usize>,
}

/// The `ORDER BY` column of a `RANGE` frame, to which the frame's offsets are added.
pub struct RangeColumn {
    nulls: Option<arrow::buffer::NullBuffer>,
    is_float: bool,
    bits: arrow::buffer::ScalarBuffer<i64>,
    sign: i128,
    null: i128,
}

impl RangeColumn {
    /// Wraps a column of 64-bit values that is sorted by `key`.
    pub fn new(column: &ArrayRef, key: &tailrace_expr::SortKey) -> RangeColumn {
        let sign = if key.descending { -1 } else { 1 };
        let null = if key.nulls_first { i128::MIN } else { i128::MAX };
        RangeColumn {
            nulls: column.nulls().cloned(),
            is_float: column.data_type().is_floating(),
            bits: values(column),
            sign,
            null,
        }
    }

    /// Returns a row's value plus an offset, as a number that rises along the sort order.
    #[inline]
    fn at(&self, row: u32, offset: i64) -> i128 {
        let bits = self.bits[row as usize];
        if self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row as usize)) {
            self.null
        } else if self.is_float {
            let [value, offset] = [bits, offset].map(|bits| f64::from_bits(bits as u64));
            self.sign * i128::from(float_ordinal(value + self.sign as f64 * offset))
        } else {
            self.sign * i128::from(bits) + i128::from(offset)
        }
    }
}

/// Finds the spans of one window frame, batch after batch.
pub struct FrameBounds {
    /// The frame whose spans are found.
    pub frame: plan::Frame,
    /// For each key, the `ORDER BY` values of its latest rows, from the first that a bound has not yet passed.
    measures: Vec<VecDeque<i128>>,
}

impl FrameBounds {
    /// Returns the frame of each of a key's `rows` rows, which are all that it has and are in order.
    pub fn of_partition(
        frame: plan::Frame,
        rows: usize,
        are_peers: impl Fn(u32, u32) -> bool,
        measure: Option<&RangeColumn>,
    ) -> Vec<Span> {
        let segments = Vec::from_iter((rows > 0).then_some(Segment { key: 0, before: 0, rows: 0..rows }));
        FrameBounds::new(frame).spans(&Vec::from_iter(0..rows as u32), &segments, are_peers, measure)
    }

    /// Starts with no keys.
    pub fn new(frame: plan::Frame) -> FrameBounds {
        FrameBounds { frame, measures: vec![] }
    }

    /// Returns the memory that the state holds.
    pub fn size_bytes(&self) -> usize {
        vector_bytes(&self.measures) + self.measures.iter().map(|kept| 16 * kept.capacity()).sum::<usize>()
    }

    /// Keeps only the given keys, and renumbers them in the given order.
    pub fn gather(&mut self, ids: &[u32]) {
        gather(&mut self.measures, ids);
    }

    /// Returns the state of keys `0..keys` in its portable form, in which each value is two 64-bit halves.
    pub fn export(&mut self, keys: usize) -> ArrayRef {
        self.measures.resize_with(keys, VecDeque::new);
        integer_lists(
            self.measures.iter().map(|known| known.iter().flat_map(|value| [(value >> 64) as i64, *value as i64])),
        )
    }

    /// Replaces the state of all keys with what [`FrameBounds::export`] returned.
    pub fn import(&mut self, column: &ArrayRef) {
        let whole = |[upper, lower]: &[i64; 2]| i128::from(*upper) << 64 | i128::from(*lower as u64);
        self.measures =
            read_integer_lists(column).map(|halves| halves.as_chunks().0.iter().map(whole).collect()).collect();
    }

    /// Returns the frame of each of the `arranged` rows. `are_peers` says whether two rows tie in the sort order.
    pub fn spans(
        &mut self,
        arranged: &[u32],
        segments: &[Segment],
        are_peers: impl Fn(u32, u32) -> bool,
        measure: Option<&RangeColumn>,
    ) -> Vec<Span> {
        let plan::Frame { by_range, start, end } = self.frame;
        let mut spans = Vec::with_capacity(arranged.len());
        let measure = measure.filter(|_| by_range && [start, end].iter().flatten().any(|offset| *offset != 0));
        let mut push = |span: Range<u64>| spans.push(span.start..span.end.max(span.start));
        for segment in segments {
            let rows = &arranged[segment.rows.clone()];
            let total = segment.before + segment.rows.len() as u64;
            if let Some(measure) = measure {
                let known = entry(&mut self.measures, segment.key, segment.before == 0);
                known.extend(rows.iter().map(|row| measure.at(*row, 0)));
                let base = total - known.len() as u64;
                let mut from = 0;
                let mut to = 0;
                to += end
                    .map_or(known.len(), |offset| known.partition_point(|value| *value <= measure.at(rows[0], offset)));
                for row in rows {
                    let low = start.map_or(i128::MIN, |offset| measure.at(*row, offset));
                    let high = end.map_or(i128::MAX, |offset| measure.at(*row, offset));
                    while known.get(from).is_some_and(|value| *value < low) {
                        from += 1;
                    }
                    while known.get(to).is_some_and(|value| *value <= high) {
                        to += 1;
                    }
                    push(start.map_or(0, |_| base + from as u64)..base + to as u64);
                }
                known.drain(..start.map_or(to, |_| from));
            } else if by_range {
                let mut first = segment.before;
                for peers in rows.chunk_by(|a, b| are_peers(*a, *b)) {
                    let after = first + peers.len() as u64;
                    peers.iter().for_each(|_| push(start.map_or(0, |_| first)..end.map_or(total, |_| after)));
                    first = after;
                }
            } else {
                let moved = |position: u64, offset: i64| position.saturating_add_signed(offset).min(total);
                (segment.before..total).for_each(|at| {
                    push(start.map_or(0, |by| moved(at, by))..end.map_or(total, |by| moved(at + 1, by)))
                });
            }
        }
        spans
    }
}
