//! A sorted multiset with signed counts, in which both a change and a search by rank are cheap.

const MOST_IN_CHUNK: usize = 256;

/// Distinct values in order, each with its count. A count may be negative while a commit is half applied, but the
/// multiset is not read then.
pub struct Multiset<V>(Vec<Chunk<V>>);

impl<V> Default for Multiset<V> {
    fn default() -> Self {
        Multiset(vec![])
    }
}

/// Consecutive entries and the sum of their counts. A chunk is never empty.
struct Chunk<V> {
    entries: Vec<(V, i64)>,
    total: i64,
}

impl<V: Ord> Multiset<V> {
    /// Adds `diff` to a value's count, and returns the count as it was before.
    pub fn add(&mut self, value: V, diff: i64) -> i64 {
        let at = self.0.partition_point(|chunk| chunk.entries[0].0 <= value).saturating_sub(1);
        let Some(Chunk { entries, total }) = self.0.get_mut(at) else {
            self.0 = vec![Chunk { entries: vec![(value, diff)], total: diff }];
            return 0;
        };
        *total += diff;
        let before = match entries.binary_search_by(|(known, _)| known.cmp(&value)) {
            Ok(found) if entries[found].1 == -diff => entries.remove(found).1,
            Ok(found) => {
                entries[found].1 += diff;
                entries[found].1 - diff
            }
            Err(position) => entries.insert_mut(position, (value, diff)).1 - diff,
        };
        if entries.is_empty() {
            self.0.remove(at);
        } else if entries.len() > MOST_IN_CHUNK {
            let upper = entries.split_off(MOST_IN_CHUNK / 2);
            entries.shrink_to_fit();
            let moved = upper.iter().map(|(_, count)| count).sum();
            *total -= moved;
            self.0.insert(at + 1, Chunk { entries: upper, total: moved });
        }
        before
    }

    /// Iterates over the distinct values in order, each with its count.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &(V, i64)> {
        self.0.iter().flat_map(|chunk| &chunk.entries)
    }

    /// Iterates over the distinct values that are less than `value`, from the greatest down, and over the others in
    /// order.
    pub fn around<'a>(
        &'a self,
        value: &V,
    ) -> (impl Iterator<Item = &'a (V, i64)> + use<'a, V>, impl Iterator<Item = &'a (V, i64)> + use<'a, V>) {
        let (earlier, rest) = self.0.split_at(self.0.partition_point(|chunk| chunk.entries[0].0 <= *value).max(1) - 1);
        let entries = rest.first().map_or(&[][..], |chunk| &chunk.entries);
        let (less, others) = entries.split_at(entries.partition_point(|(known, _)| known < value));
        let earlier = earlier.iter().flat_map(|chunk| &chunk.entries);
        let later = rest.iter().skip(1).flat_map(|chunk| &chunk.entries);
        (earlier.chain(less).rev(), others.iter().chain(later))
    }

    /// Returns true if there is no value.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds `diff` to a value's count, and returns by how much that changes the number of distinct values.
    pub fn add_counting(&mut self, value: V, diff: i64) -> isize {
        let before = self.add(value, diff);
        isize::from(before + diff != 0) - isize::from(before != 0)
    }

    /// Iterates over the values in order, repeating each as often as its count says.
    pub fn copies(&self) -> impl Iterator<Item = &V> {
        self.iter().flat_map(|(value, count)| std::iter::repeat_n(value, (*count).max(0) as usize))
    }

    /// Returns the number of distinct values.
    pub fn distinct(&self) -> usize {
        self.0.iter().map(|chunk| chunk.entries.len()).sum()
    }

    /// Returns the sum of the counts.
    pub fn total(&self) -> i64 {
        self.0.iter().map(|chunk| chunk.total).sum()
    }

    /// Returns the value that has `rank` values before it, counting duplicates.
    pub fn nth(&self, mut rank: i64) -> Option<&V> {
        let mut holds = |count: i64| {
            let holds = rank < count;
            rank -= if holds { 0 } else { count };
            holds
        };
        let chunk = self.0.iter().find(|chunk| holds(chunk.total))?;
        chunk.entries.iter().find(|(_, count)| holds(*count)).map(|(value, _)| value)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn a_multiset_agrees_with_a_map() {
        let (mut bag, mut model) = (Multiset::default(), BTreeMap::<i128, i64>::new());
        for step in 0..20_000i128 {
            let value = step * step % 1999;
            let count = model.entry(value).or_default();
            let diff = if *count > 0 && step % 3 != 0 { -*count } else { 2 };
            assert_eq!(bag.add(value, diff), *count);
            *count += diff;
        }
        let all: Vec<i128> = model.iter().flat_map(|(value, count)| vec![*value; *count as usize]).collect();
        assert_eq!(bag.distinct(), model.values().filter(|count| **count > 0).count());
        assert!((0..bag.total()).filter_map(|rank| bag.nth(rank)).eq(&all));
    }
}
