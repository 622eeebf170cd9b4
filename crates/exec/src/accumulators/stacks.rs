//! Keeps one accumulator's states in numbered vectors, which an operator uses as the two stacks of a sliding window.

use arrow::array::{Array, ArrayRef, new_empty_array};
use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_expr::aggregate::Accumulator;
use tailrace_kernels::Simd;

use super::bag::{Bag, Element};
use super::sorted_panes::SortedPanes;
use super::text_set::TextSet;
use super::{Arguments, Build, Monoid};
use crate::columns::lists;

/// The number of a vector of states.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct VectorId(pub usize);

/// For each key, the merge of the older panes.
pub const FRONT: VectorId = VectorId(0);
/// For each key, the merge of the newer panes.
pub const BACK: VectorId = VectorId(1);
/// For each key, the rows that count in the current window only.
pub const ONCE: VectorId = VectorId(2);
/// The states from which the next batch of results is made.
pub const OUT: VectorId = VectorId(3);
/// What [`FRONT`] and [`BACK`] will be when a flip that is under way has ended.
pub const NEXT_FRONT: VectorId = VectorId(4);
/// See [`NEXT_FRONT`].
pub const NEXT_BACK: VectorId = VectorId(5);
/// The number of vectors that have a fixed role. Those after them hold panes.
pub const FIXED_VECTORS: usize = 6;

/// Operations on whole vectors of states, so that the accumulator's kind is dispatched once for each.
pub trait Stacks {
    /// Returns the memory that some vectors hold.
    fn size_bytes(&self, vectors: &[VectorId]) -> usize;
    /// Grows a vector with empty states, or frees it if `len` is zero.
    fn resize(&mut self, vector: VectorId, len: usize);
    /// Merges the rows of a portable array from `start` into `into[targets[i]]`.
    fn take_in(&mut self, into: VectorId, array: &dyn Array, start: usize, targets: &[u32]);
    /// Reserves room in each state for the number of rows that it is about to get.
    fn expect(&mut self, vector: VectorId, rows: &[u32]);
    /// Adds row `i` to `into[targets[i]]`.
    fn add_rows(&mut self, into: VectorId, args: &Arguments, targets: &[u32]);
    /// For each pair, merges the second state into the first and empties it.
    fn join(&mut self, vector: VectorId, pairs: &[(u32, u32)]);
    /// Moves some states to [`OUT`], and leaves them empty.
    fn move_out(&mut self, vector: VectorId, ids: &[u32]);
    /// Merges `pane[i]` into `into[ids[i]]`.
    fn fold(&mut self, into: VectorId, pane: VectorId, ids: &[u32]);
    /// Merges a pane into [`NEXT_FRONT`], and leaves in the pane what that held before.
    fn push_front(&mut self, pane: VectorId, ids: &[u32]);
    /// Exchanges two vectors.
    fn swap(&mut self, a: VectorId, b: VectorId);
    /// Undoes the latest `push_front` of the vector that is now [`FRONT`].
    fn pop_front(&mut self, pane: VectorId, ids: &[u32]);
    /// Empties some states.
    fn clear(&mut self, vector: VectorId, ids: &[u32]);
    /// Appends to [`OUT`], for each id, the merge of its states in some vectors.
    fn emit(&mut self, vectors: &[VectorId], ids: &[u32]);
    /// Prepares some states that have changed for [`Stacks::peek`].
    fn tidy(&mut self, vector: VectorId, ids: &[u32]);
    /// Returns the results of some states, which stay as they are.
    fn peek(&mut self, vector: VectorId, ids: &[u32]) -> Result<ArrayRef>;
    /// Keeps only some states, in the given order.
    fn gather(&mut self, vector: VectorId, ids: &[u32]);
    /// Empties [`OUT`], and returns its states in their portable form or as results.
    fn take_out(&mut self, portable: bool) -> Result<ArrayRef>;
}

/// Returns empty vectors for the states of an accumulator.
pub fn of(accumulator: &Accumulator, simd: Simd) -> Box<dyn Stacks> {
    super::build(accumulator, simd, Builder { accumulator, shares_panes: false })
}

/// Does what [`of`] does, for panes that are each merged into many windows after a [`Stacks::tidy`].
pub fn of_shared_panes(accumulator: &Accumulator, simd: Simd) -> Box<dyn Stacks> {
    super::build(accumulator, simd, Builder { accumulator, shares_panes: true })
}

/// Returns vectors that keep nothing, and give empty sets. They stand in for a set that is kept in another way.
pub fn of_empty_sets(accumulator: &Accumulator) -> Box<dyn Stacks> {
    Builder { accumulator, shares_panes: false }.build(EmptySet(accumulator.args[0].ty.clone()))
}

struct Builder<'a> {
    accumulator: &'a Accumulator,
    shares_panes: bool,
}

impl Build for Builder<'_> {
    type Built = Box<dyn Stacks>;

    fn build(self, monoid: impl Monoid) -> Box<dyn Stacks> {
        Box::new(States { monoid, ty: self.accumulator.result_type(), vectors: vec![vec![]; FIXED_VECTORS] })
    }

    fn build_bag(self, bag: Bag<impl Element>) -> Box<dyn Stacks> {
        match self.accumulator.args[0].ty.clone() {
            ty if bag.is_set && ty != DataType::Int64 => self.build(TextSet::new(ty)),
            _ if self.shares_panes && bag.asks_ranks() => self.build(SortedPanes(bag)),
            _ => self.build(bag),
        }
    }
}

/// A set of values of some type that stays empty.
struct EmptySet(DataType);

impl Monoid for EmptySet {
    type State = ();

    fn empty(&self) {}

    fn merge(&self, _: &mut (), _: &()) {}

    fn adder(&self, _: &[ArrayRef]) -> impl Fn(&mut (), usize) {
        |_, _| {}
    }

    fn read<'a>(&self, _: &'a dyn Array, _: usize) -> impl Iterator<Item = ()> + 'a {
        std::iter::repeat(())
    }

    fn portable(&self, states: Vec<()>, _: &DataType) -> Result<ArrayRef> {
        lists(new_empty_array(&self.0), vec![0; states.len()])
    }
}

struct States<M: Monoid> {
    monoid: M,
    ty: DataType,
    vectors: Vec<Vec<M::State>>,
}

impl<M: Monoid> States<M> {
    /// Visits each state of a pane together with its key's state in another vector.
    fn each(&mut self, keyed: VectorId, pane: VectorId, ids: &[u32], visit: impl Fn(&M, &mut M::State, &mut M::State)) {
        let [keyed, pane] = self.vectors.get_disjoint_mut([keyed.0, pane.0]).expect("a pane has a vector of its own");
        ids.iter().zip(pane).for_each(|(id, state)| visit(&self.monoid, &mut keyed[*id as usize], state));
    }
}

impl<M: Monoid> Stacks for States<M> {
    fn size_bytes(&self, vectors: &[VectorId]) -> usize {
        let states = vectors.iter().filter_map(|vector| self.vectors.get(vector.0));
        states.map(|states| size_of_val(&states[..]) + self.monoid.heap_bytes(states.iter())).sum()
    }

    fn resize(&mut self, vector: VectorId, len: usize) {
        self.vectors.resize_with(self.vectors.len().max(vector.0 + 1), Vec::new);
        match len {
            0 => self.vectors[vector.0] = vec![],
            _ => self.vectors[vector.0].resize(len, self.monoid.empty()),
        }
    }

    fn take_in(&mut self, into: VectorId, array: &dyn Array, start: usize, targets: &[u32]) {
        self.monoid.take_in(&mut self.vectors[into.0], array, start, targets);
    }

    fn expect(&mut self, vector: VectorId, rows: &[u32]) {
        self.vectors[vector.0]
            .iter_mut()
            .zip(rows)
            .for_each(|(state, rows)| self.monoid.reserve(state, *rows as usize));
    }

    fn add_rows(&mut self, into: VectorId, args: &Arguments, targets: &[u32]) {
        let states = &mut self.vectors[into.0][..];
        let add = self.monoid.adder(&args.arrays);
        let add_row = |row: usize| add(&mut states[targets[row] as usize], row);
        match &args.valid {
            Some(valid) => valid.valid_indices().for_each(add_row),
            None => (0..targets.len()).for_each(add_row),
        }
    }

    fn join(&mut self, vector: VectorId, pairs: &[(u32, u32)]) {
        let states = &mut self.vectors[vector.0];
        for (into, from) in pairs {
            let other = std::mem::replace(&mut states[*from as usize], self.monoid.empty());
            self.monoid.absorb(&mut states[*into as usize], other);
        }
    }

    fn move_out(&mut self, vector: VectorId, ids: &[u32]) {
        let [states, out] =
            self.vectors.get_disjoint_mut([vector.0, OUT.0]).expect("the results have a vector of their own");
        out.extend(ids.iter().map(|id| std::mem::replace(&mut states[*id as usize], self.monoid.empty())));
    }

    fn fold(&mut self, into: VectorId, pane: VectorId, ids: &[u32]) {
        self.each(into, pane, ids, |monoid, total, state| monoid.merge(total, state));
    }

    fn push_front(&mut self, pane: VectorId, ids: &[u32]) {
        self.each(NEXT_FRONT, pane, ids, |monoid, front, state| {
            monoid.merge(state, front);
            std::mem::swap(state, front);
        });
    }

    fn swap(&mut self, a: VectorId, b: VectorId) {
        self.vectors.swap(a.0, b.0);
    }

    fn pop_front(&mut self, pane: VectorId, ids: &[u32]) {
        self.each(FRONT, pane, ids, |_, front, state| std::mem::swap(state, front));
    }

    fn clear(&mut self, vector: VectorId, ids: &[u32]) {
        let states = &mut self.vectors[vector.0];
        ids.iter().for_each(|id| states[*id as usize] = self.monoid.empty());
    }

    fn emit(&mut self, vectors: &[VectorId], ids: &[u32]) {
        let mut out = std::mem::take(&mut self.vectors[OUT.0]);
        let start = out.len();
        let first = &self.vectors[vectors[0].0];
        out.extend(ids.iter().map(|id| first[*id as usize].clone()));
        for states in vectors[1..].iter().map(|vector| &self.vectors[vector.0]) {
            out[start..].iter_mut().zip(ids).for_each(|(result, id)| self.monoid.merge(result, &states[*id as usize]));
        }
        self.vectors[OUT.0] = out;
    }

    fn tidy(&mut self, vector: VectorId, ids: &[u32]) {
        let states = &mut self.vectors[vector.0];
        ids.iter().for_each(|id| self.monoid.tidy(&mut states[*id as usize]));
    }

    fn peek(&mut self, vector: VectorId, ids: &[u32]) -> Result<ArrayRef> {
        self.monoid.peek(&mut self.vectors[vector.0], ids, &self.ty)
    }

    fn gather(&mut self, vector: VectorId, ids: &[u32]) {
        let states = &mut self.vectors[vector.0];
        *states = ids.iter().map(|id| std::mem::replace(&mut states[*id as usize], self.monoid.empty())).collect();
    }

    fn take_out(&mut self, portable: bool) -> Result<ArrayRef> {
        let states = std::mem::take(&mut self.vectors[OUT.0]);
        if portable { self.monoid.portable(states, &self.ty) } else { self.monoid.results(states, &self.ty) }
    }
}
