//! Event times, and the watermark just before each row of a morsel.
//!
//! One SIMD pass finds each chunk's least and greatest time. For nearly every chunk those prove that no row is late and
//! that the rows lie in one or two panes. Only the other chunks are examined row by row.

use std::time::{SystemTime, UNIX_EPOCH};

use arrow::array::{Array, Int64Array};
use tailrace_kernels::{CHUNK_ROWS, Simd};
use tailrace_plan::window::NO_WATERMARK;

use crate::batch::chunks;
use crate::columns::values;

/// A column of times, with the bounds of each chunk.
pub struct Times {
    /// The times, in the ticks of their type.
    pub values: Int64Array,
    /// The least and greatest time of each chunk. If a chunk has only NULLs, the first is greater than the second.
    pub bounds: Vec<(i64, i64)>,
    simd: Simd,
}

impl Times {
    /// Finds the bounds of each chunk of a column.
    pub fn new(column: &dyn Array, simd: Simd) -> Times {
        let values = Int64Array::new(values(column), column.nulls().filter(|nulls| nulls.null_count() > 0).cloned());
        let bounds = chunks(values.len()).map(|rows| match values.nulls() {
            None => simd.bounds(&values.values()[rows]),
            Some(_) => simd.bounds(&values.slice(rows.start, rows.len()).iter().flatten().collect::<Vec<_>>()),
        });
        Times { bounds: bounds.collect(), values, simd }
    }

    /// Returns a row's time, or `None` if it is NULL.
    #[inline]
    pub fn get(&self, row: usize) -> Option<i64> {
        self.values.is_valid(row).then(|| self.values.value(row))
    }

    /// Returns the greatest time, or `NO_WATERMARK` if there is none.
    pub fn greatest(&self) -> i64 {
        self.bounds.iter().map(|(_, greatest)| *greatest).max().unwrap_or(NO_WATERMARK)
    }

    /// Returns the first row that has a given time.
    pub fn find(&self, time: i64) -> Option<usize> {
        let candidates =
            chunks(self.values.len()).zip(&self.bounds).filter(|(_, (low, high))| (*low..=*high).contains(&time));
        candidates.flat_map(|(rows, _)| rows).find(|row| self.get(*row) == Some(time))
    }
}

/// Returns the processing time, in microseconds since 1970.
pub fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as i64)
}

/// Returns the watermark of a partition whose greatest time so far is `greatest`.
#[inline]
pub fn watermark(greatest: i64, delay: i64) -> i64 {
    greatest.saturating_sub(delay).min(i64::MAX - 1)
}

/// The watermarks within one morsel. Rows are numbered as they were decoded.
pub struct Watermarks<'a> {
    /// The times that move the watermark.
    pub times: &'a Times,
    /// How far the watermark stays behind the greatest time.
    pub delay: i64,
    /// The partition's greatest time before each chunk, and after the last.
    before: Vec<i64>,
    /// The chunk that was last examined row by row, and the greatest time before each of its rows.
    exact: (usize, Vec<i64>),
    /// Whether `times` are the rows' watermarks themselves.
    given: bool,
}

impl<'a> Watermarks<'a> {
    /// Returns the watermarks of a morsel whose partition had reached the time `greatest` before it.
    pub fn new(times: &'a Times, delay: i64, greatest: i64) -> Self {
        let mut before = vec![greatest];
        times.bounds.iter().for_each(|(_, high)| before.push(before[before.len() - 1].max(*high)));
        Watermarks { times, delay, before, exact: (usize::MAX, vec![]), given: false }
    }

    /// Wraps watermarks that come with the rows. They must never decrease.
    pub fn given(watermarks: &'a Times) -> Self {
        Watermarks { given: true, ..Watermarks::new(watermarks, 0, NO_WATERMARK) }
    }

    /// Returns an upper bound on the watermark of a row and of every earlier one.
    #[inline]
    pub fn at_most(&self, row: usize) -> i64 {
        watermark(self.before[row / CHUNK_ROWS + 1], self.delay)
    }

    /// Returns true if no row is behind its watermark, from the start of the chunk of `first` through `last`.
    pub fn none_behind(&self, first: usize, last: usize) -> bool {
        let start = first / CHUNK_ROWS * CHUNK_ROWS;
        let times = &self.times.values.values()[start..=last];
        let before = self.before[first / CHUNK_ROWS];
        let (ascends, _) = self.times.simd.ascends(times);
        let in_time =
            |greatest: i64, time: &i64| (*time >= watermark(greatest, self.delay)).then(|| greatest.max(*time));
        !self.given
            && self.times.values.nulls().is_none()
            && times[..if ascends { 1 } else { times.len() }].iter().try_fold(before, in_time).is_some()
    }

    /// Returns the greatest time among the partition's rows before a given one.
    #[inline]
    pub fn greatest_before(&mut self, row: usize) -> i64 {
        if self.given {
            return self.times.values.value(row);
        }
        let chunk = row / CHUNK_ROWS;
        if self.exact.0 != chunk {
            let mut greatest = self.before[chunk];
            let rows = chunk * CHUNK_ROWS..self.times.values.len().min((chunk + 1) * CHUNK_ROWS);
            let step = |row| {
                let after = greatest.max(self.times.get(row).unwrap_or(NO_WATERMARK));
                std::mem::replace(&mut greatest, after)
            };
            self.exact = (chunk, rows.map(step).collect());
        }
        self.exact.1[row % CHUNK_ROWS]
    }
}
