//! Counts distinct values in windows that overlap, at a cost that does not depend on how many panes a window has.
//!
//! Each pair of a key and a value is kept once, with the last window that it counts in so far. A key's count rises when
//! such a pair is new, and falls when its last window has passed.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int32Array, Int64Array};
use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_exec::columns::lists;
use tailrace_exec::memory::vector_bytes;
use tailrace_jit::{KeyCode, KeyTable};

use super::{ALWAYS_KEPT, NEVER};

/// The most values in one exported batch.
const BATCH_VALUES: usize = 1 << 16;

/// One `count(DISTINCT ...)` for all of a worker's keys, which the slide has numbered.
pub struct SlidingDistinct {
    /// The accumulator's position among the operator's.
    pub position: usize,
    code: KeyCode,
    pairs: KeyTable,
    /// For each pair, its key and its last window, which is `NEVER` once that has passed.
    keys: Vec<u32>,
    lasts: Vec<i64>,
    /// The pairs by their last window. A pair that has moved on to a later one is still listed under the earlier.
    expiring: BTreeMap<i64, Vec<u32>>,
    /// The number of pairs in the current window, for each key and in all.
    counts: Vec<i64>,
    total: usize,
    /// The counts that are in the next batch of results.
    results: Vec<i64>,
}

impl SlidingDistinct {
    pub fn new(position: usize, value_type: DataType) -> SlidingDistinct {
        SlidingDistinct::empty(position, KeyCode::new(vec![DataType::Int32, value_type]))
    }

    fn empty(position: usize, code: KeyCode) -> SlidingDistinct {
        SlidingDistinct {
            position,
            pairs: KeyTable::new(&code),
            code,
            keys: vec![],
            lasts: vec![],
            expiring: BTreeMap::new(),
            counts: vec![],
            total: 0,
            results: vec![],
        }
    }

    pub fn size_bytes(&self) -> usize {
        let expiring: usize = self.expiring.values().map(vector_bytes).sum();
        let vectors = vector_bytes(&self.keys) + vector_bytes(&self.lasts) + vector_bytes(&self.counts);
        self.pairs.size_bytes() + expiring + vectors
    }

    /// Adds the values of groups that count from the current window to `last`. `sets` has their portable form from row
    /// `start` on, and `keys` the key of each.
    pub fn enter(&mut self, last: i64, sets: &dyn Array, start: usize, keys: &[u32]) -> Result<()> {
        let sets = sets.as_list::<i32>();
        let offsets = &sets.offsets()[start..=start + keys.len()];
        let mut value_keys = Vec::with_capacity((offsets[keys.len()] - offsets[0]) as usize);
        for (key, end) in keys.iter().zip(&offsets[1..]) {
            value_keys.resize((end - offsets[0]) as usize, *key as i32);
        }
        let values = sets.values().slice(offsets[0] as usize, value_keys.len());
        self.add(last, Int32Array::from(value_keys), values)
    }

    fn add(&mut self, last: i64, keys: Int32Array, values: ArrayRef) -> Result<()> {
        let pairs = self.pairs.identify(&[Arc::new(keys.clone()), values], keys.len())?;
        self.keys.resize(self.pairs.bound(), 0);
        self.lasts.resize(self.pairs.bound(), NEVER);
        self.counts.resize(self.counts.len().max(arrow::compute::max(&keys).map_or(0, |key| key as usize + 1)), 0);
        let expiring = self.expiring.entry(last).or_default();
        for (pair, key) in pairs.into_iter().zip(keys.values()) {
            let known = &mut self.lasts[pair as usize];
            if *known == NEVER {
                self.keys[pair as usize] = *key as u32;
                self.counts[*key as usize] += 1;
                self.total += 1;
            }
            if *known < last {
                *known = last;
                expiring.push(pair);
            }
        }
        Ok(())
    }

    /// Removes the pairs that do not count in `window`.
    pub fn evict(&mut self, window: i64) -> Result<()> {
        for (last, pairs) in self.expiring.extract_if(..window, |_, _| true) {
            for pair in pairs.into_iter().map(|pair| pair as usize) {
                if self.lasts[pair] == last {
                    self.lasts[pair] = NEVER;
                    self.counts[self.keys[pair] as usize] -= 1;
                    self.total -= 1;
                }
            }
        }
        if self.lasts.len() > 3 * self.total + ALWAYS_KEPT { self.rebuild(|key| key) } else { Ok(()) }
    }

    /// Forgets the pairs that have been evicted, and gives the keys of the others new numbers.
    pub fn rebuild(&mut self, renumber: impl Fn(u32) -> u32) -> Result<()> {
        let old = self.take();
        self.pairs.clear(old.total);
        for (last, pairs) in old.current() {
            let keys = pairs.iter().map(|pair| renumber(old.keys[*pair as usize]) as i32);
            self.add(last, Int32Array::from_iter_values(keys), old.pairs.keys(&pairs)?.swap_remove(1))?;
        }
        Ok(())
    }

    /// Removes and returns all the pairs. The results that wait stay.
    pub fn take(&mut self) -> SlidingDistinct {
        let results = std::mem::take(&mut self.results);
        std::mem::replace(self, SlidingDistinct { results, ..SlidingDistinct::empty(self.position, self.code.clone()) })
    }

    /// Iterates over the pairs of the current window, in batches that each have one last window.
    fn current(&self) -> impl Iterator<Item = (i64, Vec<u32>)> {
        let batches =
            self.expiring.iter().flat_map(|(last, pairs)| pairs.chunks(BATCH_VALUES).map(|pairs| (*last, pairs)));
        let kept = |(last, pairs): (i64, &[u32])| {
            (last, Vec::from_iter(pairs.iter().copied().filter(|pair| self.lasts[*pair as usize] == last)))
        };
        batches.map(kept).filter(|(_, pairs)| !pairs.is_empty())
    }

    /// Iterates over the values in their portable form: a last window, some keys, and a set for each of those.
    pub fn export(&self) -> impl Iterator<Item = Result<(i64, Vec<u32>, ArrayRef)>> {
        self.current().map(|(last, mut pairs)| {
            let key = |pair: &u32| self.keys[*pair as usize];
            pairs.sort_by_key(key);
            let (keys, lengths) = pairs.chunk_by(|a, b| key(a) == key(b)).map(|set| (key(&set[0]), set.len())).unzip();
            Ok((last, keys, lists(self.pairs.keys(&pairs)?.swap_remove(1), lengths)?))
        })
    }

    /// Adds the counts of some keys in the current window to the results.
    pub fn emit(&mut self, keys: &[u32]) {
        self.results.extend(keys.iter().map(|key| self.counts.get(*key as usize).copied().unwrap_or(0)));
    }

    /// Removes and returns the results.
    pub fn take_results(&mut self) -> ArrayRef {
        Arc::new(Int64Array::from(std::mem::take(&mut self.results)))
    }
}
