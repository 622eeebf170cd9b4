//! One accumulator's states in vectors. Their owner, such as a [`Slide`](crate::groups::slide::Slide), decides what is done with them.

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_expr::aggregate::Accumulator;
use tailrace_kernels::Simd;

use super::{Args, Build, Monoid};

/// A vector of states.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place(pub usize);

/// By key: the merge of the older panes.
pub const FRONT: Place = Place(0);
/// By key: the merge of the newer panes.
pub const BACK: Place = Place(1);
/// By key: what counts in the current window alone.
pub const ONCE: Place = Place(2);
/// The rows of the next batch of results.
pub const OUT: Place = Place(3);
/// The places after these hold panes.
pub const FIXED_PLACES: usize = 4;

/// Operations on whole vectors of states, so that the accumulator's kind is dispatched once for each.
pub trait Stacks {
    /// The memory of the vectors at some places.
    fn size_bytes(&self, places: &[Place]) -> usize;
    /// Grows a vector with empty states, or frees it if `len` is zero.
    fn resize(&mut self, place: Place, len: usize);
    /// Merges the rows of a portable array from `start` into `into[targets[i]]`.
    fn take_in(&mut self, into: Place, array: &dyn Array, start: usize, targets: &[u32]);
    /// Says how many rows each state is about to get.
    fn expect(&mut self, place: Place, rows: &[u32]);
    /// Adds row `i` to `into[targets[i]]`.
    fn add_rows(&mut self, into: Place, args: &Args, targets: &[u32]);
    /// For each pair, merges the second state into the first and empties it.
    fn join(&mut self, place: Place, pairs: &[(u32, u32)]);
    /// Moves some states to the results, and leaves them empty.
    fn move_out(&mut self, place: Place, ids: &[u32]);
    /// Merges `pane[i]` into `into[ids[i]]`.
    fn fold(&mut self, into: Place, pane: Place, ids: &[u32]);
    /// Folds a pane into the front, and leaves in the pane what the front held before.
    fn push_front(&mut self, pane: Place, ids: &[u32]);
    /// Undoes the latest `push_front`.
    fn pop_front(&mut self, pane: Place, ids: &[u32]);
    /// Empties some states.
    fn clear(&mut self, place: Place, ids: &[u32]);
    /// Appends to the results, for each id, the merge of its states in `places`.
    fn emit(&mut self, places: &[Place], ids: &[u32]);
    /// Makes some states that have changed fit for [`Stacks::peek`].
    fn tidy(&mut self, place: Place, ids: &[u32]);
    /// The results of some states, which stay as they are.
    fn peek(&mut self, place: Place, ids: &[u32]) -> Result<ArrayRef>;
    /// Keeps only some states, in the given order.
    fn gather(&mut self, place: Place, ids: &[u32]);
    /// Takes the results, as finishing expressions see them or in their portable form.
    fn take_out(&mut self, portable: bool) -> Result<ArrayRef>;
}

/// The states of an accumulator.
pub fn of(accumulator: &Accumulator, simd: Simd) -> Box<dyn Stacks> {
    struct Builder(DataType);
    impl Build for Builder {
        type Built = Box<dyn Stacks>;

        fn build(self, monoid: impl Monoid) -> Box<dyn Stacks> {
            Box::new(States { monoid, ty: self.0, places: vec![vec![]; FIXED_PLACES] })
        }
    }
    super::build(accumulator, simd, Builder(accumulator.result_type()))
}

struct States<M: Monoid> {
    monoid: M,
    ty: DataType,
    places: Vec<Vec<M::State>>,
}

impl<M: Monoid> States<M> {
    /// Visits each state of a pane with its key's state in another place.
    fn each(&mut self, keyed: Place, pane: Place, ids: &[u32], visit: impl Fn(&M, &mut M::State, &mut M::State)) {
        let [keyed, pane] = self.places.get_disjoint_mut([keyed.0, pane.0]).expect("a pane has a place of its own");
        ids.iter().zip(pane).for_each(|(id, state)| visit(&self.monoid, &mut keyed[*id as usize], state));
    }
}

impl<M: Monoid> Stacks for States<M> {
    fn size_bytes(&self, places: &[Place]) -> usize {
        let states = places.iter().filter_map(|place| self.places.get(place.0));
        states.map(|states| size_of_val(&states[..]) + self.monoid.heap_bytes(states.iter())).sum()
    }

    fn resize(&mut self, place: Place, len: usize) {
        self.places.resize_with(self.places.len().max(place.0 + 1), Vec::new);
        match len {
            0 => self.places[place.0] = vec![],
            _ => self.places[place.0].resize(len, self.monoid.empty()),
        }
    }

    fn take_in(&mut self, into: Place, array: &dyn Array, start: usize, targets: &[u32]) {
        self.monoid.take_in(&mut self.places[into.0], array, start, targets);
    }

    fn expect(&mut self, place: Place, rows: &[u32]) {
        self.places[place.0].iter_mut().zip(rows).for_each(|(state, rows)| self.monoid.reserve(state, *rows as usize));
    }

    fn add_rows(&mut self, into: Place, args: &Args, targets: &[u32]) {
        let (states, add) = (&mut self.places[into.0][..], self.monoid.adder(&args.arrays));
        let add_row = |row: usize| add(&mut states[targets[row] as usize], row);
        match &args.valid {
            Some(valid) => valid.valid_indices().for_each(add_row),
            None => (0..targets.len()).for_each(add_row),
        }
    }

    fn join(&mut self, place: Place, pairs: &[(u32, u32)]) {
        let states = &mut self.places[place.0];
        for (into, from) in pairs {
            let other = std::mem::replace(&mut states[*from as usize], self.monoid.empty());
            self.monoid.absorb(&mut states[*into as usize], other);
        }
    }

    fn move_out(&mut self, place: Place, ids: &[u32]) {
        let [states, out] =
            self.places.get_disjoint_mut([place.0, OUT.0]).expect("the results have a place of their own");
        out.extend(ids.iter().map(|id| std::mem::replace(&mut states[*id as usize], self.monoid.empty())));
    }

    fn fold(&mut self, into: Place, pane: Place, ids: &[u32]) {
        self.each(into, pane, ids, |monoid, total, state| monoid.merge(total, state));
    }

    fn push_front(&mut self, pane: Place, ids: &[u32]) {
        self.each(FRONT, pane, ids, |monoid, front, state| {
            monoid.merge(state, front);
            std::mem::swap(state, front);
        });
    }

    fn pop_front(&mut self, pane: Place, ids: &[u32]) {
        self.each(FRONT, pane, ids, |_, front, state| std::mem::swap(state, front));
    }

    fn clear(&mut self, place: Place, ids: &[u32]) {
        let states = &mut self.places[place.0];
        ids.iter().for_each(|id| states[*id as usize] = self.monoid.empty());
    }

    fn emit(&mut self, places: &[Place], ids: &[u32]) {
        let mut out = std::mem::take(&mut self.places[OUT.0]);
        let (start, first) = (out.len(), &self.places[places[0].0]);
        out.extend(ids.iter().map(|id| first[*id as usize].clone()));
        for states in places[1..].iter().map(|place| &self.places[place.0]) {
            out[start..].iter_mut().zip(ids).for_each(|(result, id)| self.monoid.merge(result, &states[*id as usize]));
        }
        self.places[OUT.0] = out;
    }

    fn tidy(&mut self, place: Place, ids: &[u32]) {
        let states = &mut self.places[place.0];
        ids.iter().for_each(|id| self.monoid.tidy(&mut states[*id as usize]));
    }

    fn peek(&mut self, place: Place, ids: &[u32]) -> Result<ArrayRef> {
        self.monoid.peek(&mut self.places[place.0], ids, &self.ty)
    }

    fn gather(&mut self, place: Place, ids: &[u32]) {
        let states = &mut self.places[place.0];
        *states = ids.iter().map(|id| std::mem::replace(&mut states[*id as usize], self.monoid.empty())).collect();
    }

    fn take_out(&mut self, portable: bool) -> Result<ArrayRef> {
        let states = std::mem::take(&mut self.places[OUT.0]);
        if portable { self.monoid.portable(states, &self.ty) } else { self.monoid.results(states, &self.ty) }
    }
}
