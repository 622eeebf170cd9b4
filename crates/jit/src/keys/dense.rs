//! Numbers the values of a single integer key through an array that covers their range, without hashing.

use tailrace_kernels::HashTable;

const UNSEEN: u32 = u32::MAX;
/// The array may have this many elements for each distinct key, beyond `FREE_ELEMENTS`.
const ELEMENTS_PER_KEY: u64 = 8;
const FREE_ELEMENTS: u64 = 1024;

/// The id of each key in a range. It holds every key of its table, whose hash index is not updated meanwhile.
#[derive(Default)]
pub(crate) struct DenseIds {
    least: i64,
    numbers: Vec<u32>,
}

fn bounds(values: impl Iterator<Item = i64>) -> Option<(i64, i64)> {
    values.map(|value| (value, value)).reduce(|(least, greatest), (value, _)| (least.min(value), greatest.max(value)))
}

impl DenseIds {
    /// Builds the array for the keys of `table`, unless one is NULL or they are too far apart.
    pub fn of(table: &HashTable) -> Option<DenseIds> {
        let entries = table.entries().as_chunks::<2>().0;
        let mut dense = DenseIds::default();
        let keys = entries.iter().map(|[_, key]| *key as i64);
        if entries.iter().any(|[nulls, _]| *nulls != 0) || !dense.cover(bounds(keys.clone()), table.len()) {
            return None;
        }
        for (key, number) in keys.zip(0..) {
            dense.numbers[key.abs_diff(dense.least) as usize] = number;
        }
        Some(dense)
    }

    pub fn size_bytes(&self) -> usize {
        4 * self.numbers.capacity()
    }

    /// Grows the array to cover `range`. Returns false if that would make it too long for `keys` distinct keys.
    fn cover(&mut self, range: Option<(i64, i64)>, keys: usize) -> bool {
        let Some((mut least, mut greatest)) = range else { return true };
        if !self.numbers.is_empty() {
            (least, greatest) = (least.min(self.least), greatest.max(self.least + (self.numbers.len() as i64 - 1)));
        }
        let length = greatest.abs_diff(least);
        if length >= (ELEMENTS_PER_KEY * keys as u64 + FREE_ELEMENTS).max(self.numbers.len() as u64) {
            return false;
        }
        if self.numbers.is_empty() {
            self.least = least;
        } else if least < self.least {
            // Spare room is added in front, so that keys which keep falling do not move the array every time.
            let least = least.saturating_sub_unsigned(length / 16);
            self.numbers.splice(0..0, std::iter::repeat_n(UNSEEN, self.least.abs_diff(least) as usize));
            self.least = least;
        }
        self.numbers.resize(greatest.abs_diff(self.least) as usize + 1, UNSEEN);
        true
    }

    /// Returns the id of each value, and adds new keys to `table`. Returns `None` if the values are too far apart, even
    /// when `more` keys that are still to come are counted.
    pub fn identify<T: Copy + Into<i64>>(
        &mut self,
        values: &[T],
        more: usize,
        table: &mut HashTable,
    ) -> Option<Vec<u32>> {
        let number = |value: &T| self.numbers.get((*value).into().wrapping_sub(self.least) as usize).copied();
        let mut ids: Vec<u32> = values.iter().map(|value| number(value).unwrap_or(UNSEEN)).collect();
        if !ids.contains(&UNSEEN) {
            return Some(ids);
        }
        if !self.cover(bounds(values.iter().map(|value| (*value).into())), table.len() + values.len() + more) {
            return None;
        }
        for (id, value) in ids.iter_mut().zip(values).filter(|(id, _)| **id == UNSEEN) {
            let number = &mut self.numbers[(*value).into().abs_diff(self.least) as usize];
            if *number == UNSEEN {
                *number = table.append(&[0, (*value).into() as u64]) as u32;
            }
            *id = *number;
        }
        Some(ids)
    }
}
