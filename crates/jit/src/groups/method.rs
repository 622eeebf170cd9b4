//! A finder with its table sizes, and the tables that workers share.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tailrace_plan::window::Pane;

use crate::finder::{Finder, are_narrow, slots};
use crate::runtime::Axis;

pub(super) type SharedTable = Vec<AtomicU64>;

/// A [`Finder`], and the sizes that it works with. Groups stay with the method that opened them.
pub struct Method {
    pub(super) finder: Finder,
    pub(super) axes: Vec<Axis>,
    /// The number of entries in a table of slots, which is a power of two.
    pub(super) capacity: usize,
    /// True if rows are passed on as groups of one, except those of the first few keys.
    pub(super) passes: bool,
    /// The shared tables of each node's open panes.
    tables: Mutex<HashMap<(usize, Pane), Weak<SharedTable>>>,
}

impl Method {
    /// Creates a method for panes of about `keys` keys. For `Dense`, the axes are only a first guess, and may be empty.
    pub fn new(finder: Finder, axes: Vec<Axis>, keys: usize) -> Method {
        assert!(are_narrow(&axes));
        Method { finder, axes, capacity: (2 * keys).next_power_of_two(), passes: false, tables: Mutex::default() }
    }

    /// Returns the method that leaves grouping to the workers that own the keys.
    pub fn passing() -> Method {
        Method { passes: true, ..Method::new(Finder::Hashed, vec![], 0) }
    }

    /// Returns true if groups should be exported as soon as they are made.
    pub fn passes(&self) -> bool {
        self.passes
    }

    /// Returns the number of entries in the method's first array or table.
    pub(super) fn entries(&self) -> usize {
        if self.finder.hashes_slots() { self.capacity } else { slots(&self.axes) }
    }

    /// Returns the shared table of a pane, and creates it if there is none and `credit` allows. With no `node`, the
    /// table is the caller's alone.
    pub(super) fn join(
        &self,
        node: Option<usize>,
        pane: Pane,
        entry: &[u64],
        credit: &mut usize,
    ) -> Option<Arc<SharedTable>> {
        let mut new = || {
            *credit = credit.checked_sub(self.entries())?;
            Some(Arc::new(entry.repeat(self.entries()).into_iter().map(AtomicU64::new).collect::<SharedTable>()))
        };
        let Some(node) = node else { return new() };
        let mut tables = self.tables.lock();
        let table = tables.get(&(node, pane)).and_then(Weak::upgrade).or_else(new)?;
        tables.insert((node, pane), Arc::downgrade(&table));
        Some(table)
    }

    /// Releases a pane's shared table. Returns its words to the last worker that does so.
    pub(super) fn leave(&self, node: usize, pane: Pane, table: Arc<SharedTable>) -> Option<Vec<u64>> {
        let words = Arc::into_inner(table)?;
        let mut tables = self.tables.lock();
        if tables.get(&(node, pane)).is_some_and(|known| known.strong_count() == 0) {
            tables.remove(&(node, pane));
        }
        Some(words.into_iter().map(AtomicU64::into_inner).collect())
    }
}
