//! Early aggregation for Top-N: a worker drops the rows that it has seen enough better ones for.
//!
//! It compares only the word of the first term of the order, and drops a row only if that is worse,
//! so what it lets through always has the top.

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

/// The rows of one window in a frame that are worth sifting.
const LEAST_ROWS: usize = 1 << 12;
const MOST_WINDOWS: usize = 4;
/// With more keys than this, it starts anew: most of them cannot be coming again.
const MOST_KEYS: usize = 1 << 20;
/// A window whose keys would take more words than this is not sifted.
const MOST_WORDS: usize = 1 << 23;

pub struct Sieve {
    code: KeyCode,
    order: Vec<SortKey>,
    limit: usize,
    windows: BTreeMap<i64, Best>,
}

struct Best {
    keys: KeyTable,
    /// For each key in turn, a heap of its best words with the worst on top. The greatest word fills it at first.
    words: Vec<i64>,
    /// The top of each heap.
    bars: Vec<i64>,
}

impl Sieve {
    /// For a rank by which a row is out once `limit` others are before it.
    pub fn new(code: &KeyCode, order: &[SortKey], limit: usize) -> Sieve {
        Sieve { code: code.clone(), order: order.iter().take(1).cloned().collect(), limit, windows: BTreeMap::new() }
    }

    pub fn size_bytes(&self) -> usize {
        self.windows.values().map(|best| best.keys.size_bytes() + 8 * (best.words.len() + best.bars.len())).sum()
    }

    /// Starts anew, which only lets more rows through.
    pub fn forget(&mut self) {
        self.windows.clear();
    }

    /// `frame` is sorted by window, and so is the result.
    pub fn sift(&mut self, frame: Batch, side: &Side) -> Result<Batch> {
        let times = side.time.map(|time| Result::<_>::Ok(values::<i64>(frame.column(time)?))).transpose()?;
        let (order, mut kept, mut start) = (Order::new(&frame, &self.order, side.place)?, vec![], 0);
        while start < frame.rows {
            let time = times.as_ref().map_or(0, |times| times[start]);
            let end =
                times.as_ref().map_or(frame.rows, |times| start + times[start..].partition_point(|own| *own == time));
            let rows = std::mem::replace(&mut start, end)..end;
            if rows.len() < LEAST_ROWS {
                kept.extend(rows.start as u32..end as u32);
                continue;
            }
            self.windows.retain(|_, best| best.bars.len() < MOST_KEYS);
            if self.windows.len() == MOST_WINDOWS && !self.windows.contains_key(&time) {
                self.windows.pop_first();
            }
            let best = self.windows.entry(time).or_insert_with(|| Best {
                keys: KeyTable::new(&self.code),
                words: vec![],
                bars: vec![],
            });
            let keys = side
                .keys
                .iter()
                .map(|key| Ok(frame.column(*key)?.slice(rows.start, rows.len())))
                .collect::<Result<Vec<_>>>()?;
            let ids = best.keys.identify(&keys, rows.len())?;
            let Some(length) = best.keys.bound().checked_mul(self.limit).filter(|own| (1..=MOST_WORDS).contains(own))
            else {
                self.windows.remove(&time);
                kept.extend(rows.start as u32..end as u32);
                continue;
            };
            best.words.resize(length, i64::MAX);
            best.bars.resize(best.keys.bound(), i64::MAX);

            // First without a branch, so that the loads of many rows overlap.
            let (first, words) = (kept.len(), &order.words[rows.clone()]);
            kept.resize(first + rows.len(), 0);
            let count = ids.iter().zip(words).zip(0..).fold(first, |count, ((id, word), row)| {
                kept[count] = row;
                count + usize::from(*word <= best.bars[*id as usize])
            });
            let mut next = first;
            for at in first..count {
                if let Some(ahead) = kept[at..count].get(8) {
                    prefetch(best.words[ids[*ahead as usize] as usize * self.limit].to_byte_slice());
                }
                let (row, id) = (kept[at] as usize, ids[kept[at] as usize] as usize);
                if words[row] <= best.bars[id] {
                    best.take(id, words[row], self.limit);
                    (kept[next], next) = ((rows.start + row) as u32, next + 1);
                }
            }
            kept.truncate(next);
        }
        if kept.len() == frame.rows { Ok(frame) } else { frame.reordered(kept) }
    }
}

impl Best {
    fn take(&mut self, id: usize, word: i64, limit: usize) {
        let (heap, mut at) = (&mut self.words[id * limit..][..limit], 0);
        while let Some(left) = heap.get(2 * at + 1) {
            let child = 2 * at + 1 + usize::from(heap.get(2 * at + 2).is_some_and(|right| right > left));
            if heap[child] <= word {
                break;
            }
            (heap[at], at) = (heap[child], child);
        }
        heap[at] = word;
        self.bars[id] = heap[0];
    }
}
