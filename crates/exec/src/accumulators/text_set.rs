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

/// Keeps each distinct text or byte string.
#[derive(Clone)]
pub struct TextSet {
    element_type: DataType,
    hasher: RandomState,
}

/// Distinct texts, end to end.
#[derive(Clone, Default)]
pub struct Texts {
    bytes: Vec<u8>,
    ends: Vec<usize>,
    /// The hash and the number of each text.
    index: HashTable<(u32, u32)>,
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

impl Texts {
    fn iter(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.ends.len()).map(|number| text(&self.bytes, &self.ends, number))
    }
}

impl TextSet {
    pub fn new(element_type: DataType) -> TextSet {
        TextSet { element_type, hasher: RandomState::default() }
    }

    #[inline]
    fn insert(&self, set: &mut Texts, value: &[u8]) {
        if set.ends.len() <= FEW_TEXTS {
            return self.insert_in_few(set, value);
        }
        let entry = (self.hasher.hash_one(value) as u32, set.ends.len() as u32);
        let is_same = |known: &(u32, u32)| known.0 == entry.0 && text(&set.bytes, &set.ends, known.1 as usize) == value;
        if let Entry::Vacant(place) = set.index.entry(widened(&entry), is_same, widened) {
            place.insert(entry);
            set.bytes.extend_from_slice(value);
            set.ends.push(set.bytes.len());
        }
    }

    fn insert_in_few(&self, set: &mut Texts, value: &[u8]) {
        if set.iter().any(|known| known == value) {
            return;
        }
        set.bytes.extend_from_slice(value);
        set.ends.push(set.bytes.len());
        for number in (0..set.ends.len()).filter(|_| set.ends.len() > FEW_TEXTS) {
            let entry = (self.hasher.hash_one(text(&set.bytes, &set.ends, number)) as u32, number as u32);
            set.index.insert_unique(widened(&entry), entry, widened);
        }
    }

    /// Adds one list of a portable array.
    fn insert_list(&self, set: &mut Texts, values: &BinaryArray, ends: &[i32]) {
        let rows = ends[0] as usize..ends[1] as usize;
        if set.ends.is_empty() {
            set.bytes.reserve((values.value_offsets()[rows.end] - values.value_offsets()[rows.start]) as usize);
            set.ends.reserve(rows.len());
            set.index.reserve(if rows.len() > FEW_TEXTS { rows.len() } else { 0 }, widened);
        }
        rows.for_each(|row| self.insert(set, values.value(row)));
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
        other.iter().for_each(|value| self.insert(state, value));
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
        move |state, row| self.insert(state, values.value(row))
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
            self.insert_list(&mut states[*target as usize], &values, ends);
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

    fn results(&self, states: Vec<Texts>, _: &DataType) -> Result<ArrayRef> {
        sizes(states.iter())
    }

    fn peek(&self, states: &mut [Texts], ids: &[u32], _: &DataType) -> Result<ArrayRef> {
        sizes(ids.iter().map(|id| &states[*id as usize]))
    }
}
