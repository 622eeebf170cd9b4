//! The accumulator that counts distinct texts: a hash set over an arena.

use std::hash::BuildHasher;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, Int64Array};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::DataType;
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use tailrace_common::{Result, types};

use super::Monoid;
use crate::columns::{bytes, lists, too_many};
use crate::memory::vector_bytes;

/// A set of at most this many texts has no index, and is searched from end to end.
const FEW_TEXTS: usize = 4;
/// The number of texts at which a set first drops its repeats.
const FIRST_CHECK: usize = 64;

/// Keeps each distinct text or byte string.
#[derive(Clone)]
pub struct TextSet {
    element_type: DataType,
    hasher: RandomState,
}

/// Texts, end to end. They are only appended as they come, and indexed many at a time.
#[derive(Clone, Default)]
pub struct Texts {
    bytes: Vec<u8>,
    ends: Vec<usize>,
    /// The hash and the number of each of the first texts, which are distinct.
    index: HashTable<(u32, u32)>,
    /// The number of texts, beyond `FIRST_CHECK`, at which repeats are next dropped.
    next_check: usize,
}

#[inline]
fn text<'a>(bytes: &'a [u8], ends: &[usize], number: usize) -> &'a [u8] {
    &bytes[number.checked_sub(1).map_or(0, |before| ends[before])..ends[number]]
}

/// Spreads a stored hash over a word, of which the table reads both ends.
#[inline]
fn widened(&(hash, _): &(u32, u32)) -> u64 {
    u64::from(hash).wrapping_mul(0x9e37_79b9_0000_0001)
}

impl TextSet {
    pub fn new(element_type: DataType) -> TextSet {
        TextSet { element_type, hasher: RandomState::default() }
    }

    /// Appends texts that lie end to end, each with where it ends in `bytes`.
    #[inline]
    fn append(&self, set: &mut Texts, bytes: &[u8], ends: impl Iterator<Item = usize>) {
        let start = set.bytes.len();
        set.bytes.extend_from_slice(bytes);
        set.ends.extend(ends.map(|end| start + end));
        if set.ends.len() >= FIRST_CHECK + set.next_check {
            let before = set.ends.len();
            self.drop_repeats(set);
            // While few texts repeat, looking for them gains nothing until the set is asked for its size.
            set.next_check = set.ends.len() * if 2 * set.ends.len() > before { 8 } else { 2 };
        }
    }

    /// Drops the texts that repeat earlier ones, and indexes the others.
    fn drop_repeats(&self, set: &mut Texts) {
        let Texts { bytes, ends, index, .. } = set;
        let is_few = ends.len() <= FEW_TEXTS && index.is_empty();
        let mut kept = index.len();
        let mut start = kept.checked_sub(1).map_or(0, |last| ends[last]);
        let mut end = start;
        index.reserve(if is_few { 0 } else { ends.len() - kept }, widened);
        for number in index.len()..ends.len() {
            let range = std::mem::replace(&mut start, ends[number])..start;
            let value = &bytes[range.clone()];
            if is_few {
                if (0..kept).any(|known| text(bytes, ends, known) == value) {
                    continue;
                }
            } else {
                let entry = (self.hasher.hash_one(value) as u32, kept as u32);
                let is_same = |known: &(u32, u32)| known.0 == entry.0 && text(bytes, ends, known.1 as usize) == value;
                let Entry::Vacant(place) = index.entry(widened(&entry), is_same, widened) else { continue };
                place.insert(entry);
            }
            if end < range.start {
                bytes.copy_within(range.clone(), end);
            }
            end += range.len();
            ends[kept] = end;
            kept += 1;
        }
        bytes.truncate(end);
        ends.truncate(kept);
    }
}

fn sizes<'a>(sets: impl Iterator<Item = &'a Texts>) -> Result<ArrayRef> {
    Ok(Arc::new(Int64Array::from_iter_values(sets.map(|set| set.ends.len() as i64))))
}

impl Monoid for TextSet {
    type State = Texts;

    fn empty(&self) -> Texts {
        Texts::default()
    }

    fn merge(&self, state: &mut Texts, other: &Texts) {
        self.append(state, &other.bytes, other.ends.iter().copied());
    }

    fn heap_bytes<'a>(&self, states: impl Iterator<Item = &'a Texts>) -> usize {
        states.map(|set| vector_bytes(&set.bytes) + vector_bytes(&set.ends) + set.index.allocation_size()).sum()
    }

    fn absorb(&self, state: &mut Texts, mut other: Texts) {
        if state.ends.len() < other.ends.len() {
            std::mem::swap(state, &mut other);
        }
        self.merge(state, &other);
    }

    fn adder(&self, args: &[ArrayRef]) -> impl Fn(&mut Texts, usize) {
        let values = bytes(&args[0]);
        move |state, row| self.append(state, values.value(row), [values.value(row).len()].into_iter())
    }

    fn read<'a>(&self, array: &'a dyn Array, start: usize) -> impl Iterator<Item = Texts> + 'a {
        let monoid = self.clone();
        (start..array.len()).map(move |row| {
            let mut set = Texts::default();
            monoid.take_in(std::slice::from_mut(&mut set), array, row, &[0]);
            set
        })
    }

    fn take_in(&self, states: &mut [Texts], array: &dyn Array, start: usize, targets: &[u32]) {
        let lists = array.as_list::<i32>();
        let values = bytes(lists.values());
        for (target, ends) in targets.iter().zip(lists.offsets()[start..].windows(2)) {
            let offsets = &values.value_offsets()[ends[0] as usize..=ends[1] as usize];
            let bytes = &values.value_data()[offsets[0] as usize..offsets[offsets.len() - 1] as usize];
            self.append(
                &mut states[*target as usize],
                bytes,
                offsets[1..].iter().map(|end| (end - offsets[0]) as usize),
            );
        }
    }

    fn portable(&self, states: Vec<Texts>, _: &DataType) -> Result<ArrayRef> {
        let total_bytes = states.iter().map(|set| set.bytes.len()).sum();
        i32::try_from(total_bytes).map_err(|_| too_many())?;
        let lengths = Vec::from_iter(states.iter().map(|set| set.ends.len()));
        let mut all = Vec::with_capacity(total_bytes);
        let mut offsets = Vec::with_capacity(1 + lengths.iter().sum::<usize>());
        offsets.push(0);
        for set in states {
            offsets.extend(set.ends.iter().map(|end| (all.len() + end) as i32));
            all.extend_from_slice(&set.bytes);
        }
        let values: ArrayRef = Arc::new(BinaryArray::try_new(OffsetBuffer::new(offsets.into()), all.into(), None)?);
        lists(types::recast(&values, &self.element_type)?, lengths)
    }

    fn results(&self, mut states: Vec<Texts>, _: &DataType) -> Result<ArrayRef> {
        states.iter_mut().for_each(|set| self.drop_repeats(set));
        sizes(states.iter())
    }

    fn tidy(&self, set: &mut Texts) {
        self.drop_repeats(set);
    }

    fn peek(&self, states: &mut [Texts], ids: &[u32], _: &DataType) -> Result<ArrayRef> {
        sizes(ids.iter().map(|id| &states[*id as usize]))
    }
}
