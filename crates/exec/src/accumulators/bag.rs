//! The accumulators that keep their values. Values are only appended as they come, and sorted when they are asked
//! about.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, Int64Array};
use arrow::datatypes::DataType;
use tailrace_common::{Result, types};
use tailrace_expr::aggregate::{Accumulator, Fold, OrderStatistic};
use tailrace_kernels::Simd;

use super::Monoid;
use super::order_statistics::{Sorted, answer};
use crate::columns::{bytes, lists, too_many, values};
use crate::memory::vector_bytes;

/// A value in a bag.
pub trait Element: Ord + Clone + 'static {
    /// Returns a function that reads the value of a row.
    fn reader(array: &dyn Array) -> impl Fn(usize) -> Self + use<Self>;

    fn array(values: Vec<Self>, ty: &DataType) -> Result<ArrayRef>;

    /// Returns the heap memory that some values own.
    fn heap_bytes<'a>(_values: impl Iterator<Item = &'a Self>) -> usize {
        0
    }

    fn sort(_: Simd, values: &mut [Self]) {
        values.sort();
    }

    /// Removes duplicates. The remaining values may be in any order.
    fn drop_repeats(_: Simd, values: &mut Vec<Self>) {
        values.sort();
        values.dedup();
    }
}

impl Element for i64 {
    fn reader(array: &dyn Array) -> impl Fn(usize) -> i64 + use<> {
        let values = values::<i64>(array);
        move |row| values[row]
    }

    fn array(values: Vec<i64>, _: &DataType) -> Result<ArrayRef> {
        Ok(Arc::new(Int64Array::from(values)))
    }

    fn sort(simd: Simd, values: &mut [i64]) {
        simd.sort(values);
    }

    fn drop_repeats(simd: Simd, values: &mut Vec<i64>) {
        simd.drop_repeats(values);
    }
}

pub type Text = Box<[u8]>;

impl Element for Text {
    fn reader(array: &dyn Array) -> impl Fn(usize) -> Text + use<> {
        let bytes = bytes(array);
        move |row| bytes.value(row).into()
    }

    fn heap_bytes<'a>(values: impl Iterator<Item = &'a Text>) -> usize {
        values.map(|text| text.len().next_multiple_of(8)).sum()
    }

    fn array(values: Vec<Text>, ty: &DataType) -> Result<ArrayRef> {
        i32::try_from(values.iter().map(|value| value.len()).sum::<usize>()).map_err(|_| too_many())?;
        types::recast(&(Arc::new(BinaryArray::from_iter_values(values)) as ArrayRef), ty)
    }
}

/// An accumulator that keeps every value or, as a set, every distinct value.
pub struct Bag<E> {
    pub is_set: bool,
    asks: Vec<OrderStatistic>,
    element_type: DataType,
    pub simd: Simd,
    element: PhantomData<E>,
}

/// A vector that is either sorted, or so long that selecting each rank is cheaper than sorting.
struct Values<E> {
    values: Vec<E>,
    /// The ranks whose values are already at their sorted positions.
    placed: Range<usize>,
}

impl<E: Element> Sorted<E> for Values<E> {
    fn len(&self) -> usize {
        self.values.len()
    }

    fn nth(&mut self, rank: usize) -> E {
        if !self.placed.contains(&rank) {
            let from = if rank < self.placed.start { 0 } else { self.placed.end };
            self.values[from..].select_nth_unstable(rank - from);
            self.placed = rank..rank + 1;
        }
        self.values[rank].clone()
    }

    fn iter<'a>(&'a self) -> impl Iterator<Item = &'a E>
    where
        E: 'a,
    {
        self.values.iter()
    }
}

/// The order statistics of one bag after another, from which a column of results is built.
pub struct Answers<E> {
    values: Vec<E>,
    lengths: Vec<usize>,
}

impl<E: Element> Bag<E> {
    pub fn new(accumulator: &Accumulator, simd: Simd) -> Bag<E> {
        let asks = accumulator.asks.clone();
        let element_type = accumulator.args[0].ty.clone();
        Bag { is_set: accumulator.fold == Fold::Set, asks, element_type, simd, element: PhantomData }
    }

    pub fn answers(&self) -> Answers<E> {
        Answers { values: vec![], lengths: vec![] }
    }

    /// Appends the order statistics of one bag, or the size of a set. A set's values must be distinct.
    pub fn answer(&self, values: &mut impl Sorted<E>, answers: &mut Answers<E>) {
        if self.is_set {
            return answers.lengths.push(values.len());
        }
        let before = answers.values.len();
        answer(&self.asks, values, &mut answers.values);
        answers.lengths.push(answers.values.len() - before);
    }

    /// Does what [`Bag::answer`] does, for values in any order.
    pub fn answer_unsorted(&self, mut values: Vec<E>, answers: &mut Answers<E>) {
        let mut placed = 0..0;
        if self.is_set {
            E::drop_repeats(self.simd, &mut values);
        } else if !self.asks_ranks() || self.asks.len() > 4 || values.len() <= self.simd.most_worth_sorting() {
            E::sort(self.simd, &mut values);
            placed = 0..values.len();
        }
        self.answer(&mut Values { values, placed }, answers);
    }

    /// Returns true if all that is asked of the bag is the values at some ranks.
    pub fn asks_ranks(&self) -> bool {
        !self.asks.is_empty() && !self.asks_mode()
    }

    pub fn asks_mode(&self) -> bool {
        self.asks.contains(&OrderStatistic::Mode)
    }

    pub fn finish(&self, answers: Answers<E>) -> Result<ArrayRef> {
        match self.is_set {
            true => Ok(Arc::new(Int64Array::from_iter_values(answers.lengths.into_iter().map(|count| count as i64)))),
            false => lists(E::array(answers.values, &self.element_type)?, answers.lengths),
        }
    }
}

impl<E: Element> Monoid for Bag<E> {
    type State = Vec<E>;

    fn empty(&self) -> Vec<E> {
        vec![]
    }

    fn merge(&self, state: &mut Vec<E>, other: &Vec<E>) {
        self.reserve(state, other.len());
        state.extend_from_slice(other);
    }

    /// A set first removes its duplicates, and grows only if that frees too little room.
    #[inline]
    fn reserve(&self, values: &mut Vec<E>, more: usize) {
        const MIN_DEDUPLICATED: usize = 128;
        if values.capacity() - values.len() < more {
            if self.is_set && values.len() >= MIN_DEDUPLICATED {
                E::drop_repeats(self.simd, values);
            }
            values.reserve(more.max(values.len()).max(8));
        }
    }

    fn heap_bytes<'a>(&self, states: impl Iterator<Item = &'a Vec<E>>) -> usize {
        states.map(|values| vector_bytes(values) + E::heap_bytes(values.iter())).sum()
    }

    fn absorb(&self, state: &mut Vec<E>, mut other: Vec<E>) {
        if state.len() < other.len() {
            std::mem::swap(state, &mut other);
        }
        self.reserve(state, other.len());
        state.append(&mut other);
    }

    fn adder(&self, args: &[ArrayRef]) -> impl Fn(&mut Vec<E>, usize) {
        let value = E::reader(&args[0]);
        move |state, row| {
            self.reserve(state, 1);
            state.push(value(row));
        }
    }

    fn read<'a>(&self, array: &'a dyn Array, start: usize) -> impl Iterator<Item = Vec<E>> + 'a {
        let lists = array.as_list::<i32>();
        let value = E::reader(lists.values());
        lists.offsets()[start..].windows(2).map(move |ends| (ends[0] as usize..ends[1] as usize).map(&value).collect())
    }

    fn take_in(&self, states: &mut [Vec<E>], array: &dyn Array, start: usize, targets: &[u32]) {
        let lists = array.as_list::<i32>();
        let value = E::reader(lists.values());
        for (target, ends) in targets.iter().zip(lists.offsets()[start..].windows(2)) {
            let state = &mut states[*target as usize];
            let rows = ends[0] as usize..ends[1] as usize;
            self.reserve(state, rows.len());
            state.extend(rows.map(&value));
        }
    }

    fn portable(&self, states: Vec<Vec<E>>, _: &DataType) -> Result<ArrayRef> {
        let lengths: Vec<usize> = states.iter().map(Vec::len).collect();
        let mut all = Vec::with_capacity(lengths.iter().sum());
        states.into_iter().for_each(|mut values| all.append(&mut values));
        lists(E::array(all, &self.element_type)?, lengths)
    }

    fn results(&self, states: Vec<Vec<E>>, _: &DataType) -> Result<ArrayRef> {
        let mut answers = self.answers();
        states.into_iter().for_each(|values| self.answer_unsorted(values, &mut answers));
        self.finish(answers)
    }

    /// The standard sort is stable and finds sorted runs, so it only merges the new values into the old.
    fn tidy(&self, values: &mut Vec<E>) {
        const FEW_VALUES: usize = 32;
        if self.is_set && values.len() > FEW_VALUES {
            let mut new = values.split_off(values.chunk_by(|a, b| a < b).next().map_or(0, <[E]>::len));
            if new.is_empty() {
                return;
            }
            E::drop_repeats(self.simd, &mut new);
            values.append(&mut new);
        }
        values.sort();
        if self.is_set {
            values.dedup();
        }
    }

    fn peek(&self, states: &mut [Vec<E>], ids: &[u32], _: &DataType) -> Result<ArrayRef> {
        let mut answers = self.answers();
        for id in ids {
            let state = &mut states[*id as usize];
            let mut sorted = Values { placed: 0..state.len(), values: std::mem::take(state) };
            self.answer(&mut sorted, &mut answers);
            *state = sorted.values;
        }
        self.finish(answers)
    }
}
