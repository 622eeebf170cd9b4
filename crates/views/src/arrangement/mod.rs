//! The handle of an arrangement. The arrangement is maintained for as long as someone holds its handle.

mod layout;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tailrace_common::Result;
use tailrace_exec::memory::{Budget, Meter};
use tailrace_plan::view::{Op, Relation};

pub use self::layout::Layout;
use crate::dataflow::DataflowStatus;

/// Uninstalls an arrangement whose last handle has been dropped.
pub(crate) type OnDrop = Box<dyn Fn(&Arrangement) + Send + Sync>;

/// A relation's rows, sorted by a key.
pub struct Arrangement {
    /// The arrangement's id. That of a table's or a view's primary arrangement is the table's or view's id too.
    pub id: u64,
    /// The relation whose rows it holds.
    pub relation: Relation,
    /// The order of the columns in its stored rows.
    pub layout: Arc<Layout>,
    /// True if no two rows have the same key.
    pub is_unique: bool,
    /// A short description for messages and `EXPLAIN`.
    pub name: String,
    /// The names of the relation's columns.
    pub names: Vec<String>,
    /// The arrangements that it reads.
    pub(crate) needs: Vec<Arc<Arrangement>>,
    /// The ids of the arrangements that it depends on, itself included, and of the inputs that they read. Both are
    /// sorted.
    pub(crate) lineage: Arc<[u64]>,
    pub(crate) inputs: Arc<[u64]>,
    pub(crate) status: Arc<DataflowStatus>,
    pub(crate) on_drop: OnDrop,
    pub(crate) meter: Arc<Mutex<Option<Meter>>>,
}

impl Arrangement {
    /// Returns the names of the key's columns, separated by commas.
    pub fn key_names(&self) -> String {
        self.layout.key().iter().map(|column| self.names[*column].as_str()).collect::<Vec<_>>().join(", ")
    }

    /// Returns true if this is the primary arrangement of a table.
    pub fn is_table(&self) -> bool {
        self.relation.op == Op::Stored(self.id)
    }

    /// Counts the arrangement's rows against `budget`.
    pub(crate) fn charge(&self, budget: &Budget) {
        let cure = if self.is_table() { "delete rows" } else { "give the view a retention, or drop it" };
        *self.meter.lock() = Some(Meter::alone(budget, format!("the rows of {}", self.name), cure));
    }

    /// Fails if this arrangement has made the memory in use exceed the limit.
    pub fn check_memory(&self) -> Result<()> {
        self.meter.lock().as_mut().map_or(Ok(()), |meter| meter.set(meter.size()))
    }

    /// Fails if the arrangement's dataflow has ended for good in this process.
    pub fn check_running(&self) -> Result<()> {
        self.status.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Returns this arrangement and all that it depends on, in the order of their ids.
    pub fn parts(self: &Arc<Self>) -> impl Iterator<Item = Arc<Arrangement>> + use<> {
        let mut found = BTreeMap::new();
        let mut unvisited = vec![self];
        while let Some(part) = unvisited.pop() {
            if found.insert(part.id, part.clone()).is_none() {
                unvisited.extend(&part.needs);
            }
        }
        found.into_values()
    }

    /// Returns the ids of the tables and feeds that the rows depend on.
    pub fn inputs(&self) -> &[u64] {
        &self.inputs
    }

    /// Returns true if the rows depend on `input`, a table or a feed.
    pub fn reads(&self, input: u64) -> bool {
        self.inputs.binary_search(&input).is_ok()
    }
}

impl Drop for Arrangement {
    fn drop(&mut self) {
        self.status.is_dropped.store(true, Relaxed);
        (self.on_drop)(self);
        // The arrangements that it reads may be dropped only after its own dataflow.
        self.needs.clear();
    }
}
