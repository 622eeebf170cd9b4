//! What each kind of accumulator does in Rust, and the three structures that hold accumulators' states.
//!
//! Compiled code adds rows to the accumulators of a pane where it can. All else goes through [`Monoid`]:
//! [`stacks`] merges panes, [`queues`] slides each key's frames, and [`ranges`] slides one key's.

mod bag;
mod plain;
pub mod queues;
pub mod ranges;
mod sketch;
pub mod stacks;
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
use crate::frame::Frame;

/// Changes a state by another.
pub type Change<State> = fn(&mut State, &State);

/// States that merge in any order.
pub trait Monoid: Sized + 'static {
    type State: Clone;
    /// Undoes a merge, if that can be done exactly.
    const INVERSE: Option<Change<Self::State>> = None;

    fn empty(&self) -> Self::State;

    fn merge(&self, state: &mut Self::State, other: &Self::State);

    /// The memory that states hold elsewhere.
    fn heap_bytes<'a>(&self, _states: impl Iterator<Item = &'a Self::State>) -> usize {
        0
    }

    /// Makes room in a state for so many more rows.
    fn reserve(&self, _state: &mut Self::State, _rows: usize) {}

    /// Merges a state that has no other use.
    fn absorb(&self, state: &mut Self::State, other: Self::State) {
        self.merge(state, &other);
    }

    /// A function that adds a row of `args`, none of which is NULL there.
    fn adder(&self, args: &[ArrayRef]) -> impl Fn(&mut Self::State, usize);

    /// Appends the state of each of some rows alone.
    fn lift(&self, args: &Args, rows: Range<usize>, states: &mut Vec<Self::State>) {
        states.extend(rows.map(args.lifter(self)));
    }

    /// Merges `seed` and the states before it into each state, or those after it.
    fn scan(&self, _: Simd, states: &mut [Self::State], seed: &Self::State, backward: bool) {
        let mut carry = seed.clone();
        let step = |state: &mut Self::State| {
            self.merge(&mut carry, state);
            state.clone_from(&carry);
        };
        if backward { states.iter_mut().rev().for_each(step) } else { states.iter_mut().for_each(step) }
    }

    /// The state of so many rows with no NULL, if their number settles it.
    fn of_count(&self, _rows: u64) -> Option<Self::State> {
        None
    }

    /// The rows of a portable array, from `start`.
    fn read<'a>(&self, array: &'a dyn Array, start: usize) -> impl Iterator<Item = Self::State> + 'a;

    /// Merges the rows of a portable array, from `start`, into `states[targets[i]]`.
    fn take_in(&self, states: &mut [Self::State], array: &dyn Array, start: usize, targets: &[u32]) {
        let pairs = targets.iter().zip(self.read(array, start));
        pairs.for_each(|(target, state)| self.absorb(&mut states[*target as usize], state));
    }

    /// States in their portable form. `ty` is the type of the accumulator's results.
    fn portable(&self, states: Vec<Self::State>, ty: &DataType) -> Result<ArrayRef>;

    /// The values that the finishing expression sees.
    fn results(&self, states: Vec<Self::State>, ty: &DataType) -> Result<ArrayRef> {
        self.portable(states, ty)
    }

    /// Puts a state that stays in the form that [`Monoid::peek`] needs. An empty one has it.
    fn tidy(&self, _state: &mut Self::State) {}

    /// The results of some tidy states, which stay.
    fn peek(&self, states: &mut [Self::State], ids: &[u32], ty: &DataType) -> Result<ArrayRef> {
        self.results(ids.iter().map(|id| states[*id as usize].clone()).collect(), ty)
    }
}

/// An accumulator's arguments for some rows.
pub struct Args {
    arrays: Vec<ArrayRef>,
    /// The rows that count: those with no NULL, at which a count's condition holds.
    valid: Option<NullBuffer>,
}

impl Args {
    /// For an accumulator whose arguments are slots of `frame`.
    pub fn new(accumulator: &Accumulator, frame: &Frame) -> Result<Args> {
        let slots = accumulator.args.iter().filter_map(|arg| arg.as_column());
        let arrays = slots.map(|slot| types::decoded(frame.column(slot)?)).collect::<Result<Vec<_>>>()?;
        let mut valid =
            arrays.iter().fold(None, |valid, array| NullBuffer::union(valid.as_ref(), array.logical_nulls().as_ref()));
        if let Some(condition) = arrays.first().filter(|_| accumulator.fold == Fold::Count) {
            valid = NullBuffer::union(valid.as_ref(), Some(&condition.as_boolean().values().clone().into()));
        }
        Ok(Args { arrays, valid: valid.filter(|valid| valid.null_count() > 0) })
    }

    #[inline]
    fn is_valid(&self, row: usize) -> bool {
        self.valid.as_ref().is_none_or(|valid| valid.is_valid(row))
    }

    /// A function that gives the state of one row alone.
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

/// Makes a structure for whichever monoid an accumulator has.
trait Build: Sized {
    type Built;

    fn build(self, monoid: impl Monoid) -> Self::Built;

    fn build_bag(self, bag: Bag<impl Element>) -> Self::Built {
        self.build(bag)
    }
}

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
        (Fold::SetSketch, _) => builder.build(sketch::Distinct),
        (Fold::BagSketch, _) => builder.build(sketch::Quantiles(accumulator.asks.clone())),
        (Fold::User, _) => match accumulator.user.clone().expect("such a cell has its aggregate") {
            function if function.has_inverse() => builder.build(user::User::<true>(function)),
            function => builder.build(user::User::<false>(function)),
        },
    }
}
