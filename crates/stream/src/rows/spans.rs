//! Finds the frame of each row of an `OVER`, as a span of positions among the rows of its key.

use std::collections::VecDeque;
use std::ops::Range;

use arrow::array::{Array, ArrayRef};
use tailrace_expr::functions::order::float_ordinal;
use tailrace_plan::over as plan;

use super::arrange::Arranged;
use crate::accumulators::queues::{Span, entry, gather};
use crate::memory::vector_bytes;
use crate::portable::{integer_lists, read_integer_lists};
use crate::select::values;

/// The value that a `RANGE` frame's offsets are in.
pub struct Measure {
    column: ArrayRef,
    bits: arrow::buffer::ScalarBuffer<i64>,
    sign: i128,
    null: i128,
}

impl Measure {
    pub fn new(column: &ArrayRef, key: &tailrace_expr::SortKey) -> Measure {
        let (sign, null) = (if key.descending { -1 } else { 1 }, if key.nulls_first { i128::MIN } else { i128::MAX });
        Measure { column: column.clone(), bits: values(column), sign, null }
    }

    /// A number that rises along the order: that of a row's value, moved on by an offset.
    #[inline]
    fn at(&self, row: u32, offset: i64) -> i128 {
        let bits = self.bits[row as usize];
        if self.column.is_null(row as usize) {
            self.null
        } else if self.column.data_type().is_floating() {
            let [value, offset] = [bits, offset].map(|bits| f64::from_bits(bits as u64));
            self.sign * i128::from(float_ordinal(value + self.sign as f64 * offset))
        } else {
            self.sign * i128::from(bits) + i128::from(offset)
        }
    }
}

/// Finds one frame's spans.
pub struct Framer {
    pub frame: plan::Frame,
    /// For each key, the measures of its latest rows, from the first that a bound has not passed.
    measures: Vec<VecDeque<i128>>,
}

impl Framer {
    pub fn new(frame: plan::Frame) -> Framer {
        Framer { frame, measures: vec![] }
    }

    pub fn size_bytes(&self) -> usize {
        vector_bytes(&self.measures) + self.measures.iter().map(|kept| 16 * kept.capacity()).sum::<usize>()
    }

    pub fn gather(&mut self, ids: &[u32]) {
        gather(&mut self.measures, ids);
    }

    /// The measures of the first so many keys, each as two halves.
    pub fn export(&mut self, keys: usize) -> ArrayRef {
        self.measures.resize_with(keys, VecDeque::new);
        integer_lists(
            self.measures.iter().map(|known| known.iter().flat_map(|value| [(value >> 64) as i64, *value as i64])),
        )
    }

    pub fn import(&mut self, column: &ArrayRef) {
        let whole = |[upper, lower]: &[i64; 2]| i128::from(*upper) << 64 | i128::from(*lower as u64);
        self.measures =
            read_integer_lists(column).map(|halves| halves.as_chunks().0.iter().map(whole).collect()).collect();
    }

    /// The span of each row, as they are arranged.
    pub fn spans(&mut self, batch: &Arranged, measure: Option<&Measure>) -> Vec<Span> {
        let (plan::Frame { by_range, start, end }, mut spans) = (self.frame, Vec::with_capacity(batch.rows.len()));
        let measure = measure.filter(|_| by_range && [start, end].iter().flatten().any(|offset| *offset != 0));
        let mut push = |span: Range<u64>| spans.push(span.start..span.end.max(span.start));
        for segment in &batch.segments {
            let (rows, total) = (&batch.rows[segment.rows.clone()], segment.before + segment.rows.len() as u64);
            if let Some(measure) = measure {
                let known = entry(&mut self.measures, segment.key, segment.before == 0);
                known.extend(rows.iter().map(|row| measure.at(*row, 0)));
                let (base, mut from, mut to) = (total - known.len() as u64, 0, 0);
                to += end
                    .map_or(known.len(), |offset| known.partition_point(|value| *value <= measure.at(rows[0], offset)));
                for row in rows {
                    let (low, high) =
                        (start.map(|offset| measure.at(*row, offset)), end.map(|offset| measure.at(*row, offset)));
                    from += known.range(from..).take_while(|value| Some(**value) < low).count();
                    to += known.range(to..).take_while(|value| Some(**value) <= high).count();
                    push(start.map_or(0, |_| base + from as u64)..base + to as u64);
                }
                known.drain(..start.map_or(to, |_| from));
            } else if by_range {
                let mut first = segment.before;
                for peers in rows.chunk_by(|a, b| batch.order.are_peers(*a, *b)) {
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
