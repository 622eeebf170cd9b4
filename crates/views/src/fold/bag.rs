//! Values with their counts, in order, in which a change and a rank both cost little.

use crate::Diff;
use crate::row::Row;

const MOST_IN_CHUNK: usize = 256;

/// A count may be negative while a commit is half applied, but is not asked about then.
#[derive(Default)]
pub struct Bag(Vec<Chunk>);

/// Never empty.
struct Chunk {
    entries: Vec<(Row, Diff)>,
    total: Diff,
}

impl Bag {
    /// Returns the value's count before.
    pub fn add(&mut self, value: Row, diff: Diff) -> Diff {
        let at = self.0.partition_point(|chunk| chunk.entries[0].0 <= value).saturating_sub(1);
        let Some(Chunk { entries, total }) = self.0.get_mut(at) else {
            self.0 = vec![Chunk { entries: vec![(value, diff)], total: diff }];
            return 0;
        };
        *total += diff;
        let before = match entries.binary_search_by(|(own, _)| own.cmp(&value)) {
            Ok(found) if entries[found].1 == -diff => entries.remove(found).1,
            Ok(found) => {
                entries[found].1 += diff;
                entries[found].1 - diff
            }
            Err(place) => entries.insert_mut(place, (value, diff)).1 - diff,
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

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &(Row, Diff)> {
        self.0.iter().flat_map(|chunk| &chunk.entries)
    }

    /// The number of different values.
    pub fn different(&self) -> usize {
        self.0.iter().map(|chunk| chunk.entries.len()).sum()
    }

    /// The number of values.
    pub fn total(&self) -> Diff {
        self.0.iter().map(|chunk| chunk.total).sum()
    }

    /// The value that has so many before it.
    pub fn nth(&self, mut rank: Diff) -> Option<&Row> {
        let mut holds = |count: Diff| {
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
    fn a_bag_agrees_with_a_map() {
        let (mut bag, mut model) = (Bag::default(), BTreeMap::<i128, Diff>::new());
        for step in 0..20_000i128 {
            let value = step * step % 1999;
            let count = model.entry(value).or_default();
            let diff = if *count > 0 && step % 3 != 0 { -*count } else { 2 };
            assert_eq!(bag.add(Row::integer(value), diff), *count);
            *count += diff;
        }
        let all: Vec<Row> =
            model.iter().flat_map(|(value, count)| vec![Row::integer(*value); *count as usize]).collect();
        assert_eq!(bag.different(), model.values().filter(|count| **count > 0).count());
        assert!((0..bag.total()).filter_map(|rank| bag.nth(rank)).eq(&all));
    }
}
