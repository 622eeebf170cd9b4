//! The numbers of a single key of close integers, in an array that covers their range.

use tailrace_kernels::HashTable;

const UNSEEN: u32 = u32::MAX;
/// The places that a key may cost, and those that cost nothing.
const PLACES_PER_KEY: u64 = 8;
const FREE_PLACES: u64 = 1024;

/// It has every key of its table, whose index is then out of date.
#[derive(Default)]
pub(crate) struct Places {
    least: i64,
    numbers: Vec<u32>,
}

fn bounds(values: impl Iterator<Item = i64>) -> Option<(i64, i64)> {
    values.map(|value| (value, value)).reduce(|(least, greatest), (value, _)| (least.min(value), greatest.max(value)))
}

impl Places {
    /// For the keys of a table, if none is NULL and they are close.
    pub fn of(table: &HashTable) -> Option<Places> {
        let (entries, mut places) = (table.entries().as_chunks::<2>().0, Places::default());
        let keys = entries.iter().map(|[_, key]| *key as i64);
        if entries.iter().any(|[nulls, _]| *nulls != 0) || !places.cover(bounds(keys.clone()), table.len()) {
            return None;
        }
        keys.zip(0..).for_each(|(key, number)| places.numbers[key.abs_diff(places.least) as usize] = number);
        Some(places)
    }

    pub fn size_bytes(&self) -> usize {
        4 * self.numbers.capacity()
    }

    /// Grows to cover a range, unless that is too long for so many keys. Says whether it does.
    fn cover(&mut self, range: Option<(i64, i64)>, keys: usize) -> bool {
        let Some((mut least, mut greatest)) = range else { return true };
        if !self.numbers.is_empty() {
            (least, greatest) = (least.min(self.least), greatest.max(self.least + (self.numbers.len() as i64 - 1)));
        }
        let length = greatest.abs_diff(least);
        if length >= (PLACES_PER_KEY * keys as u64 + FREE_PLACES).max(self.numbers.len() as u64) {
            return false;
        }
        if self.numbers.is_empty() {
            self.least = least;
        } else if least < self.least {
            // With room to spare, so that keys which keep falling do not move it every time.
            let least = least.saturating_sub_unsigned(length / 16);
            self.numbers.splice(0..0, std::iter::repeat_n(UNSEEN, self.least.abs_diff(least) as usize));
            self.least = least;
        }
        self.numbers.resize(greatest.abs_diff(self.least) as usize + 1, UNSEEN);
        true
    }

    /// The number of each value, unless they are too far apart, even with so many more to come.
    /// New keys are added to the table.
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
