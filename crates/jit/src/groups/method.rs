//! The ways to find a row's group, and the tables that workers share.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};

use arrow::datatypes::DataType;
use parking_lot::Mutex;
use tailrace_common::types;
use tailrace_expr::aggregate::Fold;
use tailrace_plan::job::Grouping;
use tailrace_plan::window::Pane;

use crate::runtime::{Axis, MAX_AXES};

/// Where compiled code looks for a group. All but `Hashed` make one number, its *slot*, of the
/// keys' places on their axes. A key that is NULL or off its axis fails that guard, and is hashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finder {
    /// In an array of its worker's, which learns the axes as it goes. This is the generic code.
    Dense,
    /// In its worker's hash table, by the whole key.
    Hashed,
    /// In a hash table of slots, which is its worker's. A key that finds it full fails the guard.
    Narrow,
    /// In an array that the workers of a node share.
    SharedDense,
    /// In a hash table of slots that they share.
    SharedHashed,
}

impl Finder {
    /// Whether accumulators are changed by atomic instructions.
    pub fn is_shared(self) -> bool {
        matches!(self, Finder::SharedDense | Finder::SharedHashed)
    }

    pub(crate) fn hashes_slots(self) -> bool {
        matches!(self, Finder::Narrow | Finder::SharedHashed)
    }

    /// Whether its loop takes one cache miss after the other.
    pub(crate) fn waits_for_memory(self) -> bool {
        self.hashes_slots() || self.is_shared()
    }

    /// Whether it can find the groups of a grouping.
    pub fn suits(self, grouping: &Grouping) -> bool {
        let has_axes =
            (1..=MAX_AXES).contains(&grouping.keys.len()) && grouping.keys.iter().all(|key| is_axis(&key.ty));
        let mut accumulators =
            grouping.accumulators.iter().map(|accumulator| (accumulator.fold, accumulator.result_type()));
        let are_words = accumulators.all(|accumulator| {
            matches!(accumulator, (Fold::SumExact, _) | (_, DataType::Int64 | DataType::Float64))
                && accumulator.0 != Fold::Comoment
        });
        match self {
            Finder::Dense => true,
            Finder::Hashed => !grouping.keys.is_empty(),
            Finder::Narrow => has_axes,
            Finder::SharedDense | Finder::SharedHashed => has_axes && are_words,
        }
    }
}

/// Whether a key of this type is its own place on an axis.
pub fn is_axis(ty: &DataType) -> bool {
    *ty == DataType::Boolean || types::integer_range(ty).is_some()
}

/// The slots that some axes make, or `usize::MAX` if they make more.
pub fn slots(axes: &[Axis]) -> usize {
    axes.iter().fold(1, |slots, axis| slots.saturating_mul(axis.extent as usize))
}

/// Whether one word holds a place on each.
pub fn are_narrow(axes: &[Axis]) -> bool {
    axes.iter().try_fold(1u64, |slots, axis| slots.checked_mul(axis.extent)).is_some()
}

pub(super) type Shared = Vec<AtomicU64>;

/// A [`Finder`], and the sizes that it works with. Groups stay with the method that opened them.
pub struct Method {
    pub(super) finder: Finder,
    pub(super) axes: Vec<Axis>,
    /// The entries of a table of slots, which is a power of two.
    pub(super) capacity: usize,
    /// Whether rows are passed on as groups of one, but for those of the first few keys.
    pub(super) passes: bool,
    /// The shared tables of each node's open panes.
    tables: Mutex<HashMap<(usize, Pane), Weak<Shared>>>,
}

impl Method {
    /// A pane should have about `keys` keys. For `Dense`, the axes are only where to start, and may be left out.
    pub fn new(finder: Finder, axes: Vec<Axis>, keys: usize) -> Method {
        assert!(are_narrow(&axes));
        Method { finder, axes, capacity: (2 * keys).next_power_of_two(), passes: false, tables: Mutex::default() }
    }

    /// The one that leaves grouping to the keys' owners.
    pub fn passing() -> Method {
        Method { passes: true, ..Method::new(Finder::Hashed, vec![], 0) }
    }

    /// Whether its groups should leave as soon as they are made.
    pub fn passes(&self) -> bool {
        self.passes
    }

    /// The entries that its first array or table has.
    pub(super) fn entries(&self) -> usize {
        if self.finder.hashes_slots() { self.capacity } else { slots(&self.axes) }
    }

    /// The shared table of a pane. If it has none, one is made if there is the `credit`. With no node it is the caller's alone.
    pub(super) fn join(
        &self,
        node: Option<usize>,
        pane: Pane,
        entry: &[u64],
        credit: &mut usize,
    ) -> Option<Arc<Shared>> {
        let mut new = || {
            *credit = credit.checked_sub(self.entries())?;
            Some(Arc::new(entry.repeat(self.entries()).into_iter().map(AtomicU64::new).collect::<Shared>()))
        };
        let Some(node) = node else { return new() };
        let mut tables = self.tables.lock();
        let table = tables.get(&(node, pane)).and_then(Weak::upgrade).or_else(new)?;
        tables.insert((node, pane), Arc::downgrade(&table));
        Some(table)
    }

    /// Lets go of a pane's table. The last worker to do so gets its words.
    pub(super) fn leave(&self, node: usize, pane: Pane, table: Arc<Shared>) -> Option<Vec<u64>> {
        let words = Arc::into_inner(table)?;
        let mut tables = self.tables.lock();
        if tables.get(&(node, pane)).is_some_and(|known| known.strong_count() == 0) {
            tables.remove(&(node, pane));
        }
        Some(words.into_iter().map(AtomicU64::into_inner).collect())
    }
}
