//! The containers of a batch: rows laid end to end, and their offsets.

use std::cmp::Ordering;

use differential_dataflow::trace::implementations::BatchContainer;

use crate::row::{self, Row};

/// One row in this many has a fence pointer.
const FENCE_ROWS: usize = 32;

/// A list of non-decreasing offsets. A prefix that rises in equal steps and then stays constant takes no memory.
#[derive(Clone)]
pub struct Offsets {
    step: usize,
    rising: usize,
    staying: usize,
    /// The remaining offsets: first those that fit in 32 bits, and then those that do not.
    narrow: Vec<u32>,
    wide: Vec<usize>,
}

impl Offsets {
    /// Gives up spare room.
    pub fn shrink(&mut self) {
        self.narrow.shrink_to_fit();
    }

    pub fn held_bytes(&self) -> usize {
        size_of_val(&self.narrow[..]) + size_of_val(&self.wide[..])
    }
}

impl BatchContainer for Offsets {
    type Owned = usize;
    type ReadItem<'a> = usize;

    fn into_owned<'a>(item: Self::ReadItem<'a>) -> usize {
        item
    }

    fn reborrow<'b, 'a: 'b>(item: Self::ReadItem<'a>) -> Self::ReadItem<'b> {
        item
    }

    #[inline]
    fn push_ref(&mut self, offset: usize) {
        let is_regular = self.narrow.is_empty() && self.wide.is_empty();
        if is_regular && self.rising == 1 && self.staying == 0 {
            self.step = offset;
        }
        if is_regular && self.staying == 0 && offset == self.step * self.rising {
            self.rising += 1;
        } else if is_regular && self.rising > 0 && offset == self.step * (self.rising - 1) {
            self.staying += 1;
        } else if let Ok(offset) = offset.try_into() {
            self.narrow.push(offset);
        } else {
            self.wide.push(offset);
        }
    }

    fn push_own(&mut self, offset: &usize) {
        self.push_ref(*offset);
    }

    fn clear(&mut self) {
        *self = Self::with_capacity(0);
    }

    fn with_capacity(_: usize) -> Self {
        Offsets { step: 0, rising: 0, staying: 0, narrow: vec![], wide: vec![] }
    }

    fn merge_capacity(_: &Self, _: &Self) -> Self {
        Self::with_capacity(0)
    }

    #[inline]
    fn index(&self, index: usize) -> usize {
        match index.checked_sub(self.rising + self.staying) {
            Some(past) => {
                self.narrow.get(past).map_or_else(|| self.wide[past - self.narrow.len()], |offset| *offset as usize)
            }
            None => self.step * index.min(self.rising - 1),
        }
    }

    #[inline]
    fn len(&self) -> usize {
        self.rising + self.staying + self.narrow.len() + self.wide.len()
    }
}

/// A list of rows, or of parts of rows, stored end to end.
#[derive(Clone)]
pub struct Bytes {
    offsets: Offsets,
    bytes: Vec<u8>,
    /// The first eight bytes of every `FENCE_ROWS`th row, if they have been built. They stay in the cache when the
    /// rows do not.
    fences: Vec<u64>,
}

/// Returns a row's first eight bytes. Of two rows, the one with the lesser head is the lesser.
fn head(row: &[u8]) -> u64 {
    (0..8).fold(0, |head, at| head << 8 | u64::from(row.get(at).copied().unwrap_or(0)))
}

/// One row of [`Bytes`], as differential reads it. Short rows compare faster inline than by a call to `memcmp`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Item<'a>(pub &'a [u8]);

impl Ord for Item<'_> {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        row::compare(self.0, other.0)
    }
}

impl PartialOrd for Item<'_> {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Default for Bytes {
    fn default() -> Self {
        Bytes::with_capacity(0)
    }
}

impl Bytes {
    /// Appends the row that is the concatenation of `parts`.
    #[inline]
    pub fn push(&mut self, parts: &[&[u8]]) {
        parts.iter().for_each(|part| self.bytes.extend_from_slice(part));
        self.offsets.push_ref(self.bytes.len());
    }

    /// Iterates over the rows.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        (0..self.len()).map(|index| self.at(index))
    }

    /// Returns the total length of the rows.
    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Returns the total length of some consecutive rows.
    pub(crate) fn bytes_of(&self, rows: std::ops::Range<usize>) -> usize {
        self.offsets.index(rows.end) - self.offsets.index(rows.start)
    }

    #[inline]
    pub(crate) fn at(&self, index: usize) -> &[u8] {
        &self.bytes[self.offsets.index(index)..self.offsets.index(index + 1)]
    }

    /// Returns the [`head`] of a row.
    #[inline]
    pub(crate) fn head_at(&self, index: usize) -> u64 {
        let (start, end) = (self.offsets.index(index), self.offsets.index(index + 1));
        match self.bytes[start..].first_chunk() {
            Some(word) => u64::from_be_bytes(*word) & !u64::MAX.unbounded_shr(8 * (end - start).min(8) as u32),
            None => head(&self.bytes[start..end]),
        }
    }

    #[inline]
    pub(crate) fn try_at(&self, index: usize) -> Option<&[u8]> {
        (index < self.len()).then(|| self.at(index))
    }

    /// Gives up spare room.
    pub(crate) fn shrink(&mut self) {
        self.bytes.shrink_to_fit();
        self.offsets.shrink();
    }

    /// Builds the fence pointers that speed up [`Bytes::seek`]. All rows must have been added, in ascending order.
    pub(crate) fn build_fences(&mut self) {
        self.fences = (0..self.len() / FENCE_ROWS).map(|fence| head(self.at(fence * FENCE_ROWS))).collect();
    }

    pub(crate) fn held_bytes(&self) -> usize {
        self.bytes.len() + self.offsets.held_bytes() + size_of_val(&self.fences[..])
    }

    /// Returns the index of the first row from `start` on that is not less than `key`. Those rows must be sorted.
    #[inline]
    pub(crate) fn seek(&self, start: usize, key: &[u8]) -> usize {
        let is_before = |index: usize| row::compare(self.at(index), key).is_lt();
        let (mut low, mut high, mut step) = (start, if start == 0 { self.len() } else { start }, 1);
        let next = start / FENCE_ROWS + 1;
        if let Some(fences @ [first, ..]) = self.fences[..].get(next..)
            && let (key_head, true) = (head(key), *first < head(key))
        {
            low = (next + fences.partition_point(|fence| *fence < key_head) - 1) * FENCE_ROWS;
            (high, step) = (low + FENCE_ROWS - 1, FENCE_ROWS);
        }
        // A later key is often near `start`, so the search gallops before it bisects. A first key can be anywhere.
        while high < self.len() && is_before(high) {
            (low, high, step) = (high + 1, (high + step).min(self.len()), 4 * step);
        }
        while low < high {
            let middle = low.midpoint(high);
            if is_before(middle) { low = middle + 1 } else { high = middle }
        }
        low
    }
}

impl BatchContainer for Bytes {
    type Owned = Row;
    type ReadItem<'a> = Item<'a>;

    fn into_owned<'a>(item: Self::ReadItem<'a>) -> Row {
        Row::new(item.0)
    }

    fn reborrow<'b, 'a: 'b>(item: Self::ReadItem<'a>) -> Self::ReadItem<'b> {
        item
    }

    #[inline]
    fn push_ref(&mut self, item: Item) {
        self.push(&[item.0]);
    }

    fn push_own(&mut self, item: &Row) {
        self.push(&[item]);
    }

    fn clear(&mut self) {
        *self = Self::default();
    }

    fn with_capacity(_: usize) -> Self {
        Bytes { offsets: Offsets { rising: 1, ..Offsets::with_capacity(0) }, bytes: vec![], fences: vec![] }
    }

    fn merge_capacity(first: &Self, second: &Self) -> Self {
        Bytes { bytes: Vec::with_capacity(first.bytes.len() + second.bytes.len()), ..Self::default() }
    }

    #[inline]
    fn index(&self, index: usize) -> Item<'_> {
        Item(self.at(index))
    }

    #[inline]
    fn len(&self) -> usize {
        self.offsets.len() - 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seeking_matches_a_plain_search() {
        // Long runs of these keys have the same first eight bytes.
        let key = |number: u32| [&(number / 150).to_be_bytes()[..], &[0; 4][..], &number.to_be_bytes()].concat();
        let (mut rows, keys) = (Bytes::default(), Vec::from_iter((0..700).map(|number| key(3 * number))));
        keys.iter().for_each(|key| rows.push(&[key]));
        for has_fences in [false, true] {
            for (start, sought) in
                (0..=700).step_by(7).flat_map(|start| (0..2200).step_by(13).map(move |sought| (start, sought)))
            {
                let wanted = keys.partition_point(|known| *known < key(sought)).max(start);
                assert_eq!(rows.seek(start, &key(sought)), wanted, "from {start}, marked: {has_fences}");
            }
            rows.build_fences();
        }
    }

    #[test]
    fn offsets_of_any_size_come_back() {
        let (mut offsets, all) = (Offsets::with_capacity(0), [0, 4, 8, 8, 9, 1 << 32, 1 << 40]);
        all.into_iter().for_each(|offset| offsets.push_ref(offset));
        assert_eq!(Vec::from_iter((0..offsets.len()).map(|at| offsets.index(at))), all);
    }
}
