//! The values of one sliding frame, kept sorted as they enter and leave.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::bag::{Bag, Element};
use super::order_statistics::Sorted;
use crate::memory::vector_bytes;

const MAX_BLOCK_VALUES: usize = 512;
/// The most places that are remembered for ranks. A few percentiles each keep their own.
const MAX_CURSORS: usize = 8;

/// Sorted values, in blocks that are short enough to insert into cheaply.
pub struct Blocks<E> {
    blocks: Vec<Vec<E>>,
    len: usize,
    /// The number of distinct values, if the values are seen as a set.
    distinct: Option<usize>,
    /// The blocks in which ranks were last found, each with the rank of its first value.
    cursors: Vec<(usize, usize)>,
    /// How often each value occurs, if the mode is asked for.
    frequencies: Option<Box<Frequencies<E>>>,
}

struct Frequencies<E> {
    counts: BTreeMap<E, usize>,
    /// The values that repeat, with the most frequent first.
    repeated: BTreeSet<(Reverse<usize>, E)>,
}

impl<E: Element> Frequencies<E> {
    fn change(&mut self, value: &E, by: isize) {
        let count = self.counts.entry(value.clone()).or_default();
        if *count > 1 {
            self.repeated.remove(&(Reverse(*count), value.clone()));
        }
        *count = count.saturating_add_signed(by);
        match *count {
            0 => _ = self.counts.remove(value),
            1 => {}
            count => _ = self.repeated.insert((Reverse(count), value.clone())),
        }
    }
}

impl<E: Element> Blocks<E> {
    pub fn new(bag: &Bag<E>, values: &[E]) -> Blocks<E> {
        let frequencies = || Box::new(Frequencies { counts: BTreeMap::new(), repeated: BTreeSet::new() });
        let mut blocks = Blocks {
            blocks: vec![vec![]],
            len: 0,
            distinct: bag.is_set.then_some(0),
            cursors: vec![],
            frequencies: bag.asks_mode().then(frequencies),
        };
        values.iter().for_each(|value| blocks.insert(value, true));
        blocks
    }

    pub fn size_bytes(&self) -> usize {
        // A B-tree's nodes may be half empty.
        let counted = self.frequencies.as_ref().map_or(0, |all| 2 * (all.counts.len() + all.repeated.len()));
        let copies = self
            .frequencies
            .iter()
            .flat_map(|all| all.counts.keys().chain(all.repeated.iter().map(|(_, value)| value)));
        let blocks: usize = self.blocks.iter().map(vector_bytes).sum();
        vector_bytes(&self.blocks)
            + blocks
            + counted * size_of::<(usize, E)>()
            + E::heap_bytes(self.iter().chain(copies))
    }

    pub fn into_values(self) -> Vec<E> {
        self.blocks.concat()
    }

    /// Returns the block and position of the first value that is not less than `value`, and whether the two are equal.
    fn find(&self, value: &E) -> (usize, usize, bool) {
        let last = self.blocks.len() - 1;
        let block = self.blocks[..last].partition_point(|block| block.last() < Some(value));
        let position = self.blocks[block].partition_point(|known| known < value);
        (block, position, self.blocks[block].get(position) == Some(value))
    }

    /// Adds a value. Unless `repeats` is set, one that is there already is not added again.
    pub fn insert(&mut self, value: &E, repeats: bool) {
        let (block, position, is_known) = self.find(value);
        if is_known && !repeats {
            return;
        }
        self.blocks[block].insert(position, value.clone());
        self.count(block, value, 1);
        self.distinct = self.distinct.map(|count| count + usize::from(!is_known));
        if self.blocks[block].len() >= MAX_BLOCK_VALUES {
            let upper = self.blocks[block].split_off(MAX_BLOCK_VALUES / 2);
            self.blocks.insert(block + 1, upper);
            self.cursors.iter_mut().for_each(|(at, _)| *at += usize::from(*at > block));
        }
    }

    pub fn remove(&mut self, value: &E) {
        let (block, position, _) = self.find(value);
        self.blocks[block].remove(position);
        self.count(block, value, -1);
        if self.blocks[block].is_empty() && self.blocks.len() > 1 {
            self.blocks.remove(block);
            self.cursors.retain(|(at, _)| *at != block);
            self.cursors.iter_mut().for_each(|(at, _)| *at -= usize::from(*at > block));
        }
        self.distinct = self.distinct.map(|count| count - usize::from(!self.find(value).2));
    }

    /// Records that a block has gained or lost a value.
    fn count(&mut self, block: usize, value: &E, by: isize) {
        self.len = self.len.saturating_add_signed(by);
        for (_, first) in self.cursors.iter_mut().filter(|(at, _)| *at > block) {
            *first = first.saturating_add_signed(by);
        }
        if let Some(frequencies) = &mut self.frequencies {
            frequencies.change(value, by);
        }
    }
}

impl<E: Element> Sorted<E> for Blocks<E> {
    fn len(&self) -> usize {
        self.distinct.unwrap_or(self.len)
    }

    fn nth(&mut self, rank: usize) -> E {
        if rank < self.blocks[0].len() {
            return self.blocks[0][rank].clone();
        }
        let distance = |index: &usize| self.cursors[*index].1.abs_diff(rank);
        let is_useful = |index: &usize| self.cursors.len() == MAX_CURSORS || distance(index) < 2 * MAX_BLOCK_VALUES;
        let (block, first) = match (0..self.cursors.len()).min_by_key(distance).filter(is_useful) {
            Some(nearest) => &mut self.cursors[nearest],
            None => self.cursors.push_mut((0, 0)),
        };
        while rank < *first {
            *block -= 1;
            *first -= self.blocks[*block].len();
        }
        while rank >= *first + self.blocks[*block].len() {
            *first += self.blocks[*block].len();
            *block += 1;
        }
        self.blocks[*block][rank - *first].clone()
    }

    fn iter<'a>(&'a self) -> impl Iterator<Item = &'a E>
    where
        E: 'a,
    {
        self.blocks.iter().flatten()
    }

    fn mode(&self) -> Option<E> {
        let repeated = self.frequencies.as_ref()?.repeated.first();
        repeated.map(|(_, value)| value).or(self.blocks[0].first()).cloned()
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;
    use tailrace_expr::Expr;
    use tailrace_expr::aggregate::{Accumulator, Fold, OrderStatistic};
    use tailrace_kernels::Simd;

    use super::*;

    #[test]
    fn ranks_and_the_mode_are_those_of_the_sorted_values() {
        let mut random = StdRng::seed_from_u64(6);
        let mut accumulator = Accumulator::new(Fold::Bag, [Expr::literal(0i64)]);
        accumulator.asks = vec![OrderStatistic::Mode];
        for spread in [3, 1000, i64::MAX] {
            let mut blocks = Blocks::new(&Bag::new(&accumulator, Simd::choose(None)), &[]);
            let mut plain = Vec::<i64>::new();
            for step in 0..12_000 {
                if plain.len() < 2 || random.random_bool(if step < 6000 { 0.9 } else { 0.1 }) {
                    let value = random.random_range(0..spread);
                    plain.insert(plain.partition_point(|known| *known < value), value);
                    blocks.insert(&value, true);
                } else {
                    blocks.remove(&plain.remove(random.random_range(0..plain.len().div_ceil(2))));
                }
                for rank in [plain.len() / 2, plain.len() - 1, random.random_range(0..plain.len())] {
                    assert_eq!(blocks.nth(rank), plain[rank]);
                }
                if step % 16 == 0 {
                    let longest = plain.chunk_by(|a, b| a == b).min_by_key(|run| Reverse(run.len()));
                    assert_eq!(blocks.mode(), longest.map(|run| run[0]));
                }
            }
        }
    }
}
