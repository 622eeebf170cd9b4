//! The ways in which compiled code can find a row's group.

use arrow::datatypes::DataType;
use tailrace_common::types;
use tailrace_expr::Expr;
use tailrace_expr::aggregate::Fold;
use tailrace_plan::job::Grouping;

use crate::runtime::{Axis, MAX_AXES};

/// Where compiled code looks for a group. All finders but `Hashed` combine the keys' offsets on their axes into one
/// number, the *slot*. A key that is NULL or outside its axis fails that guard, and is hashed whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finder {
    /// In the worker's dense array, whose axes are learnt from the data. This is the generic code.
    Dense,
    /// In the worker's hash table, by the whole key.
    Hashed,
    /// In the worker's hash table of slots. A key that finds the table full fails the guard.
    Narrow,
    /// In an array that the workers of a node share.
    SharedDense,
    /// In a hash table of slots that the workers of a node share.
    SharedHashed,
}

impl Finder {
    /// Returns true if workers share the accumulators, and so change them with atomic instructions.
    pub fn is_shared(self) -> bool {
        matches!(self, Finder::SharedDense | Finder::SharedHashed)
    }

    pub(crate) fn hashes_slots(self) -> bool {
        matches!(self, Finder::Narrow | Finder::SharedHashed)
    }

    /// Returns true if the loop would take one cache miss after another, and so gains from prefetching.
    pub(crate) fn waits_for_memory(self) -> bool {
        self.hashes_slots() || self.is_shared()
    }

    /// Returns true if this finder supports the keys and accumulators of `grouping`.
    pub fn suits(self, grouping: &Grouping) -> bool {
        let has_axes = |takes_text: bool| {
            let may_have_axis = |key: &Expr| is_axis(&key.ty) || (takes_text && key.ty == DataType::Utf8);
            (1..=MAX_AXES).contains(&grouping.keys.len()) && grouping.keys.iter().all(may_have_axis)
        };
        let mut accumulators =
            grouping.accumulators.iter().map(|accumulator| (accumulator.fold, accumulator.result_type()));
        let are_words = accumulators.all(|accumulator| {
            matches!(accumulator, (Fold::SumExact, _) | (_, DataType::Int64 | DataType::Float64))
                && accumulator.0 != Fold::Comoment
        });
        match self {
            Finder::Dense => true,
            Finder::Hashed => !grouping.keys.is_empty(),
            Finder::Narrow => has_axes(true),
            Finder::SharedDense | Finder::SharedHashed => has_axes(false) && are_words,
        }
    }
}

/// Returns true if a key of this type can index an axis directly.
pub fn is_axis(ty: &DataType) -> bool {
    *ty == DataType::Boolean || types::integer_range(ty).is_some()
}

/// Returns the number of slots that `axes` span, saturating at `usize::MAX`.
pub fn slots(axes: &[Axis]) -> usize {
    axes.iter().fold(1, |slots, axis| slots.saturating_mul(axis.extent as usize))
}

/// Returns true if an offset on each of `axes` can be packed into one word.
pub fn are_narrow(axes: &[Axis]) -> bool {
    axes.iter().try_fold(1u64, |slots, axis| slots.checked_mul(axis.extent)).is_some()
}
