//! Early aggregation for Top-N: a worker drops the rows that it has seen enough better ones for.
//!
//! It compares only the word of the first term of the order, and drops a row only if that is worse,
//! so what it lets through always has the top.

use std::collections::{BTreeMap, BinaryHeap};

use tailrace_jit::{KeyCode, KeyTable};
use tailrace_plan::Result;
use tailrace_plan::job::Side;
use tailrace_plan::node::SortKey;

use super::order::Order;
use crate::frame::Frame;
use crate::select::values;

/// The rows of one window in a frame that are worth sifting.
const LEAST_ROWS: usize = 1 << 12;
const MOST_WINDOWS: usize = 4;
/// With more keys than this, it starts anew: most of them cannot be coming again.
const MOST_KEYS: usize = 1 << 20;

pub struct Sieve {
    code: KeyCode,
    order: Vec<SortKey>,
    limit: usize,
    windows: BTreeMap<i64, Best>,
}

struct Best {
    keys: KeyTable,
    /// For each key, its best words, and the worst of those once there are enough.
    words: Vec<BinaryHeap<i64>>,
    bars: Vec<i64>,
}

impl Sieve {
    /// For a rank by which a row is out once `limit` others are before it.
    pub fn new(code: &KeyCode, order: &[SortKey], limit: usize) -> Sieve {
        Sieve { code: code.clone(), order: order.iter().take(1).cloned().collect(), limit, windows: BTreeMap::new() }
    }

    pub fn size_bytes(&self) -> usize {
        let of_words = |words: &BinaryHeap<i64>| 32 + 8 * words.capacity();
        self.windows.values().map(|best| best.keys.size_bytes() + best.words.iter().map(of_words).sum::<usize>()).sum()
    }

    /// Starts anew, which only lets more rows through.
    pub fn forget(&mut self) {
        self.windows.clear();
    }

    /// `frame` is sorted by window, and so is the result.
    pub fn sift(&mut self, frame: Frame, side: &Side) -> Result<Frame> {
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
            best.words.resize_with(best.keys.bound(), BinaryHeap::new);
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
        let words = &mut self.words[id];
        if words.len() < limit {
            words.push(word);
        } else if let Some(mut worst) = words.peek_mut() {
            *worst = word;
        }
        self.bars[id] = words.peek().copied().filter(|_| words.len() == limit).unwrap_or(i64::MAX);
    }
}
