//! An arrangement as its readers hold it. It is kept up for as long as one of them does.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use arrow::datatypes::DataType;
use parking_lot::Mutex;
use tailrace_common::Result;
use tailrace_exec::memory::{Budget, Meter, Size};
use tailrace_expr::Expr;
use tailrace_plan::view::{Op, Relation};

use crate::registry::Views;

/// Where a relation's columns stand in the rows of an arrangement.
#[derive(Debug)]
pub struct Layout {
    /// The relation's columns.
    pub types: Vec<DataType>,
    /// The column at each position: those of the key, then the others.
    pub order: Vec<usize>,
    /// How many the key has.
    pub keys: usize,
}

impl Layout {
    pub(crate) fn new(types: &[DataType], key: &[usize]) -> Layout {
        let order = key.iter().copied().chain((0..types.len()).filter(|column| !key.contains(column))).collect();
        Layout { types: types.to_vec(), order, keys: key.len() }
    }

    /// The columns of the key.
    pub fn key(&self) -> &[usize] {
        &self.order[..self.keys]
    }

    /// The type at each position.
    pub fn stored_types(&self) -> Vec<DataType> {
        self.order.iter().map(|column| self.types[*column].clone()).collect()
    }

    /// The position and the type of each column.
    pub fn positions(&self) -> Vec<(usize, DataType)> {
        let mut positions: Vec<_> = self.types.iter().map(|ty| (0, ty.clone())).collect();
        self.order.iter().enumerate().for_each(|(position, column)| positions[*column].0 = position);
        positions
    }

    /// The columns, as expressions over a stored row.
    pub fn columns(&self) -> Vec<Expr> {
        self.positions().into_iter().map(|(position, ty)| Expr::column(position, ty)).collect()
    }
}

/// A relation's rows, sorted by a key.
pub struct Arrangement {
    /// Its number, which is also that of the table or view that it is.
    pub id: u64,
    /// Its rows.
    pub relation: Relation,
    /// Where their columns stand.
    pub layout: Arc<Layout>,
    /// Whether no two rows have the same key.
    pub is_unique: bool,
    /// What it holds, in a few words.
    pub name: String,
    /// The names of the relation's columns.
    pub names: Vec<String>,
    /// The arrangements that it reads.
    pub(crate) needs: Vec<Arc<Arrangement>>,
    /// All that its rows come through, itself too, and all that they come from. Both ascend.
    pub(crate) lineage: Arc<[u64]>,
    pub(crate) inputs: Arc<[u64]>,
    pub(crate) dropped: Arc<AtomicBool>,
    pub(crate) views: Arc<Views>,
    pub(crate) meter: Mutex<Option<Meter>>,
}

impl Arrangement {
    /// The names of its key's columns.
    pub fn key_names(&self) -> String {
        self.layout.key().iter().map(|column| self.names[*column].as_str()).collect::<Vec<_>>().join(", ")
    }

    /// The limit that its rows count against.
    pub fn limit_bytes(&self) -> usize {
        self.meter.lock().as_ref().map_or(0, Meter::limit_bytes)
    }

    /// Counts its rows against a budget's limit from now on.
    pub fn charge(&self, budget: &Budget) {
        let is_table = self.relation.op == Op::Stored(self.id);
        let cure = if is_table { "delete rows" } else { "give the view a retention, or drop it" };
        let mut meter = self.meter.lock();
        let size = meter.take().map(|earlier| earlier.size()).unwrap_or_default();
        meter.insert(Meter::alone(budget, format!("the rows of {}", self.name), cure)).record(size);
    }

    /// Fails if it is what has passed the limit.
    pub fn check_memory(&self) -> Result<()> {
        self.meter.lock().as_mut().map_or(Ok(()), |meter| meter.set(meter.size()))
    }

    /// Itself, and the arrangements that its rows come through.
    pub fn parts(&self) -> impl Iterator<Item = Arc<Arrangement>> {
        self.lineage.iter().filter_map(|id| self.views.arrangement(*id))
    }

    pub(crate) fn measure(&self, bytes: u64) {
        self.meter.lock().iter_mut().for_each(|meter| meter.record(Size::pinned(bytes as usize)));
    }

    /// Whether its rows come from a table or a feed.
    pub fn reads(&self, input: u64) -> bool {
        self.inputs.binary_search(&input).is_ok()
    }
}

impl Drop for Arrangement {
    fn drop(&mut self) {
        self.dropped.store(true, Relaxed);
        self.views.forget(self);
        // Only now may what it reads go.
        self.needs.clear();
    }
}
