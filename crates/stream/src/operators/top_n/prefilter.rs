//! The Top-N prefilter: before the exchange, a worker drops each row for which it has seen enough better ones.
//!
//! It compares only the word of the first sort key, and drops a row only if that is strictly worse, so the rows that
//! pass always include the top.

use std::collections::BTreeMap;

use arrow::datatypes::ToByteSlice;
use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::values;
use tailrace_expr::SortKey;
use tailrace_jit::{KeyCode, KeyTable};
use tailrace_kernels::prefetch;
use tailrace_plan::job::Side;

use crate::operators::sort::order::Order;

/// A window with fewer rows in a batch is not worth filtering.
const MIN_ROWS: usize = 1 << 12;
const MAX_WINDOWS: usize = 4;
/// A window with more keys than this starts again, since most of its keys cannot be repeating.
const MAX_KEYS: usize = 1 << 20;
/// A window whose heaps would take more words than this is not filtered.
const MAX_WORDS: usize = 1 << 23;
/// The filter is judged after this many rows. If it has dropped under a quarter of them, it rests, each time for longer.
const TRIAL_ROWS: usize = 1 << 18;

pub struct TopNPrefilter {
    code: KeyCode,
    order: Vec<SortKey>,
    limit: usize,
    windows: BTreeMap<i64, Best>,
    /// The rows that have been tried since the filter was last judged, and how many of them have passed.
    tried_rows: usize,
    passed_rows: usize,
    /// The rows that are still to pass untried, and how many the next rest will have.
    resting_rows: usize,
    next_rest_rows: usize,
}

/// The best words that each key of one window has had.
struct Best {
    keys: KeyTable,
    /// For each key in turn, a heap of its best words with the worst on top. It starts full of `i64::MAX`.
    words: Vec<i64>,
    /// The top of each heap, which a row must equal or beat to pass.
    thresholds: Vec<i64>,
}

impl TopNPrefilter {
    /// Returns a prefilter for a rank by which a row is out once `limit` others come before it.
    pub fn new(code: &KeyCode, order: &[SortKey], limit: usize) -> TopNPrefilter {
        TopNPrefilter {
            code: code.clone(),
            order: order.iter().take(1).cloned().collect(),
            limit,
            windows: BTreeMap::new(),
            tried_rows: 0,
            passed_rows: 0,
            resting_rows: 0,
            next_rest_rows: 4 * TRIAL_ROWS,
        }
    }

    pub fn size_bytes(&self) -> usize {
        self.windows.values().map(|best| best.keys.size_bytes() + 8 * (best.words.len() + best.thresholds.len())).sum()
    }

    /// Forgets all rows so far, which only lets more rows through.
    pub fn forget(&mut self) {
        self.windows.clear();
    }

    /// Drops the rows that cannot be in the top. The batch must be sorted by window, and so is the result.
    pub fn filter(&mut self, batch: Batch, side: &Side) -> Result<Batch> {
        if self.resting_rows > 0 {
            self.resting_rows = self.resting_rows.saturating_sub(batch.rows);
            return Ok(batch);
        }
        self.tried_rows += batch.rows;
        let passed = self.drop_worse(batch, side)?;
        self.passed_rows += passed.rows;
        if self.tried_rows >= TRIAL_ROWS {
            if 4 * self.passed_rows > 3 * self.tried_rows {
                self.resting_rows = self.next_rest_rows;
                self.next_rest_rows = self.next_rest_rows.saturating_mul(4);
            }
            (self.tried_rows, self.passed_rows) = (0, 0);
        }
        Ok(passed)
    }

    fn drop_worse(&mut self, batch: Batch, side: &Side) -> Result<Batch> {
        let times = side.time.map(|time| Result::<_>::Ok(values::<i64>(batch.column(time)?))).transpose()?;
        let order = Order::new(&batch, &self.order, side.sequence_number)?;
        let mut kept = vec![];
        let mut start = 0;
        while start < batch.rows {
            let time = times.as_ref().map_or(0, |times| times[start]);
            let end = times
                .as_ref()
                .map_or(batch.rows, |times| start + times[start..].partition_point(|other| *other == time));
            let rows = std::mem::replace(&mut start, end)..end;
            if rows.len() < MIN_ROWS {
                kept.extend(rows.start as u32..end as u32);
                continue;
            }
            self.windows.retain(|_, best| best.thresholds.len() < MAX_KEYS);
            if self.windows.len() == MAX_WINDOWS && !self.windows.contains_key(&time) {
                self.windows.pop_first();
            }
            let best = self.windows.entry(time).or_insert_with(|| Best {
                keys: KeyTable::new(&self.code),
                words: vec![],
                thresholds: vec![],
            });
            let keys = side
                .keys
                .iter()
                .map(|key| Ok(batch.column(*key)?.slice(rows.start, rows.len())))
                .collect::<Result<Vec<_>>>()?;
            let ids = best.keys.identify(&keys, rows.len())?;
            let Some(length) =
                best.keys.bound().checked_mul(self.limit).filter(|length| (1..=MAX_WORDS).contains(length))
            else {
                self.windows.remove(&time);
                kept.extend(rows.start as u32..end as u32);
                continue;
            };
            best.words.resize(length, i64::MAX);
            best.thresholds.resize(best.keys.bound(), i64::MAX);

            // The first pass has no branch, so that the memory loads of many rows overlap.
            let first = kept.len();
            let words = &order.words[rows.clone()];
            kept.resize(first + rows.len(), 0);
            let count = ids.iter().zip(words).zip(0..).fold(first, |count, ((id, word), row)| {
                kept[count] = row;
                count + usize::from(*word <= best.thresholds[*id as usize])
            });
            let mut next = first;
            for at in first..count {
                if let Some(ahead) = kept[at..count].get(8) {
                    prefetch(best.words[ids[*ahead as usize] as usize * self.limit].to_byte_slice());
                }
                let row = kept[at] as usize;
                let id = ids[kept[at] as usize] as usize;
                if words[row] <= best.thresholds[id] {
                    best.take(id, words[row], self.limit);
                    (kept[next], next) = ((rows.start + row) as u32, next + 1);
                }
            }
            kept.truncate(next);
        }
        if kept.len() == batch.rows { Ok(batch) } else { batch.reordered(kept) }
    }
}

impl Best {
    /// Replaces the worst word in a key's heap.
    fn take(&mut self, id: usize, word: i64, limit: usize) {
        let heap = &mut self.words[id * limit..][..limit];
        let mut at = 0;
        while let Some(left) = heap.get(2 * at + 1) {
            let child = 2 * at + 1 + usize::from(heap.get(2 * at + 2).is_some_and(|right| right > left));
            if heap[child] <= word {
                break;
            }
            (heap[at], at) = (heap[child], child);
        }
        heap[at] = word;
        self.thresholds[id] = heap[0];
    }
}
