//! The accumulators in Rust, and the three structures that hold their states.
//!
//! Compiled code adds rows to the accumulators of a pane where it can. Everything else goes through [`Monoid`]:
//! [`stacks`] merges panes, [`queues`] slides the frames of many keys, and [`ranges`] slides the frames of a single
//! key. Views must be able to retract any row, and use the forms in [`retractable`].

mod bag;
mod blocks;
mod order_statistics;
mod plain;
pub mod queues;
pub mod ranges;
pub mod retractable;
mod sketch;
mod sorted_panes;
pub mod stacks;
mod text_set;
mod user;

use std::cmp::Ordering;
use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use tailrace_common::{Result, types};
use tailrace_expr::aggregate::{Accumulator, Fold};
use tailrace_kernels::Simd;
use tailrace_kernels::scan::*;

use self::bag::{Bag, Element, Text};
use self::plain::{Comoment, Count, Extreme, Wide, Word};
use crate::batch::Batch;

/// A function that updates one state with another.
pub type Change<State> = fn(&mut State, &State);

/// The operations of one kind of accumulator. Its states can be merged in any order.
pub trait Monoid: Sized + 'static {
    /// The partial result for some rows.
    type State: Clone;
    /// Undoes a merge, if that can be done exactly.
    const INVERSE: Option<Change<Self::State>> = None;

    /// Returns the state of no rows.
    fn empty(&self) -> Self::State;

    /// Adds the rows of `other` to `state`.
    fn merge(&self, state: &mut Self::State, other: &Self::State);

    /// Returns the heap memory that some states own.
    fn heap_bytes<'a>(&self, _states: impl Iterator<Item = &'a Self::State>) -> usize {
        0
    }

    /// Makes room in a state for more rows.
    fn reserve(&self, _state: &mut Self::State, _rows: usize) {}

    /// Merges `other` into `state`, reusing its memory if that helps.
    fn absorb(&self, state: &mut Self::State, other: Self::State) {
        self.merge(state, &other);
    }

    /// Returns a function that adds a row of `args` to a state. No argument may be NULL in that row.
    fn adder(&self, args: &[ArrayRef]) -> impl Fn(&mut Self::State, usize);

    /// Appends one state for each of some rows, which holds that row alone.
    fn lift(&self, args: &Arguments, rows: Range<usize>, states: &mut Vec<Self::State>) {
        states.extend(rows.map(args.lifter(self)));
    }

    /// Computes a running merge in place, starting from `seed`: of prefixes, or of suffixes if `backward` is set.
    fn scan(&self, _: Simd, states: &mut [Self::State], seed: &Self::State, backward: bool) {
        let mut carry = seed.clone();
        let step = |state: &mut Self::State| {
            self.merge(&mut carry, state);
            state.clone_from(&carry);
        };
        if backward { states.iter_mut().rev().for_each(step) } else { states.iter_mut().for_each(step) }
    }

    /// Returns the state of some rows that have no NULL, if it depends only on how many they are.
    fn of_count(&self, _rows: u64) -> Option<Self::State> {
        None
    }

    /// Reads states from their portable form, beginning at row `start`.
    fn read<'a>(&self, array: &'a dyn Array, start: usize) -> impl Iterator<Item = Self::State> + 'a;

    /// Merges the rows of a portable array, from `start`, into `states[targets[i]]`.
    fn take_in(&self, states: &mut [Self::State], array: &dyn Array, start: usize, targets: &[u32]) {
        let pairs = targets.iter().zip(self.read(array, start));
        pairs.for_each(|(target, state)| self.absorb(&mut states[*target as usize], state));
    }

    /// Returns states in their portable form, which is exchanged and stored. `ty` is the accumulator's result type.
    fn portable(&self, states: Vec<Self::State>, ty: &DataType) -> Result<ArrayRef>;

    /// Returns the value of each state as the aggregate's finishing expression reads it.
    fn results(&self, states: Vec<Self::State>, ty: &DataType) -> Result<ArrayRef> {
        self.portable(states, ty)
    }

    /// Puts a state in the form that [`Monoid::peek`] needs. An empty state already has that form.
    fn tidy(&self, _state: &mut Self::State) {}

    /// Returns the results of some states without consuming them. Each must have been through [`Monoid::tidy`].
    fn peek(&self, states: &mut [Self::State], ids: &[u32], ty: &DataType) -> Result<ArrayRef> {
        self.results(ids.iter().map(|id| states[*id as usize].clone()).collect(), ty)
    }
}

/// The values of an accumulator's arguments for the rows of a batch.
pub struct Arguments {
    arrays: Vec<ArrayRef>,
    /// The rows to accumulate: those that have no NULL argument and, for a count, whose condition holds.
    valid: Option<NullBuffer>,
}

impl Arguments {
    /// Takes an accumulator's arguments from the slots of a batch.
    pub fn new(accumulator: &Accumulator, batch: &Batch) -> Result<Arguments> {
        let slots = accumulator.args.iter().filter_map(|arg| arg.as_column());
        let arrays = slots.map(|slot| types::decoded(batch.column(slot)?)).collect::<Result<Vec<_>>>()?;
        let mut valid =
            arrays.iter().fold(None, |valid, array| NullBuffer::union(valid.as_ref(), array.logical_nulls().as_ref()));
        if let Some(condition) = arrays.first().filter(|_| accumulator.fold == Fold::Count) {
            valid = NullBuffer::union(valid.as_ref(), Some(&condition.as_boolean().values().clone().into()));
        }
        Ok(Arguments { arrays, valid: valid.filter(|valid| valid.null_count() > 0) })
    }

    #[inline]
    fn is_valid(&self, row: usize) -> bool {
        self.valid.as_ref().is_none_or(|valid| valid.is_valid(row))
    }

    /// Returns a function that gives the state of one row alone.
    fn lifter<M: Monoid>(&self, monoid: &M) -> impl Fn(usize) -> M::State {
        let add = monoid.adder(&self.arrays);
        move |row| {
            let mut state = monoid.empty();
            if self.is_valid(row) {
                add(&mut state, row);
            }
            state
        }
    }
}

/// Builds a structure that is generic over the monoid, once [`build`] has chosen the monoid.
trait Build: Sized {
    type Built;

    fn build(self, monoid: impl Monoid) -> Self::Built;

    fn build_bag(self, bag: Bag<impl Element>) -> Self::Built {
        self.build(bag)
    }
}

/// Chooses the monoid of an accumulator, and passes it to a builder.
fn build<B: Build>(accumulator: &Accumulator, simd: Simd, builder: B) -> B::Built {
    let ty = &accumulator.args[0].ty;
    match (accumulator.fold, ty) {
        (Fold::Count | Fold::Present, _) => builder.build(Count),
        (Fold::SumExact, _) => builder.build(Wide::<0>),
        (Fold::SumFloat, _) => builder.build(Word::<Float64Type, AddFloat>::new()),
        (Fold::BitAnd, _) => builder.build(Word::<Int64Type, AndInt>::new()),
        (Fold::BitOr, _) => builder.build(Word::<Int64Type, OrInt>::new()),
        (Fold::BitXor, _) => builder.build(Word::<Int64Type, XorInt>::new()),
        (Fold::Comoment, _) => builder.build(Comoment),
        (Fold::Min, DataType::Int64) => builder.build(Word::<Int64Type, MinInt>::new()),
        (Fold::Max, DataType::Int64) => builder.build(Word::<Int64Type, MaxInt>::new()),
        (Fold::Min, DataType::Float64) => builder.build(Word::<Float64Type, MinFloat>::new()),
        (Fold::Max, DataType::Float64) => builder.build(Word::<Float64Type, MaxFloat>::new()),
        (Fold::Min, DataType::Decimal128(..)) => builder.build(Wide::<-1>),
        (Fold::Max, DataType::Decimal128(..)) => builder.build(Wide::<1>),
        (Fold::Min, _) => builder.build(Extreme(Ordering::Less)),
        (Fold::Max, _) => builder.build(Extreme(Ordering::Greater)),
        (Fold::Bag | Fold::Set, DataType::Int64) => builder.build_bag(Bag::<i64>::new(accumulator, simd)),
        (Fold::Bag | Fold::Set, _) => builder.build_bag(Bag::<Text>::new(accumulator, simd)),
        (Fold::FirstRow, _) => unreachable!("only compiled loops keep rows unpacked"),
        (Fold::SetSketch, _) => builder.build(sketch::Distinct),
        (Fold::BagSketch, _) => builder.build(sketch::Quantiles(accumulator.asks.clone())),
        (Fold::User, _) => match accumulator.user.clone().expect("a user's accumulator has its function") {
            function if function.has_inverse() => builder.build(user::User::<true>(function)),
            function => builder.build(user::User::<false>(function)),
        },
    }
}
