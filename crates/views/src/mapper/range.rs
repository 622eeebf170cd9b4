//! Range joins over encoded rows: narrows the pairs of one key to those that may pass a join's inequalities.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::BinaryArray;
use arrow::datatypes::DataType;
use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tailrace_common::{Result, wire};
use tailrace_expr::{Expr, Op};
use tailrace_jit::{BoundValues, NULL_LIMIT, RangeCursor, RangeIndex, UNBOUNDED};
use tailrace_plan::join::RangeBound;
use tailrace_plan::settings::Settings;

use super::Mapper;
use crate::row::{self, Row};
use crate::trace::{Batch, BatchAccess, Bytes};

/// A row's values in the bounds of a join, or `None` if they could not be computed.
pub type BoundRow = Option<Row>;

/// The inequalities `left op right` of a join, and what computes each side's values in them.
#[derive(Clone, Serialize, Deserialize)]
pub struct RangeFilter {
    ops: Vec<Op>,
    #[serde(with = "wire::shared")]
    left: Arc<Mapper>,
    #[serde(with = "wire::shared")]
    right: Arc<Mapper>,
}

fn bound_rows(mapper: &Mapper, rows: &Bytes) -> Result<Vec<BoundRow>> {
    let mut results = vec![None; rows.iter().len()];
    mapper.run(results.len(), |at| rows.at(at), |at, values| results[at] = Some(Row::new(values)))?;
    Ok(results)
}

impl RangeFilter {
    /// Creates the filter of one or two `bounds`, for a left and a right side whose rows have these types.
    pub fn new(bounds: &[RangeBound], [left, right]: [&[DataType]; 2], settings: &Settings) -> Result<RangeFilter> {
        let mapper = |types, values: Vec<Expr>| Mapper::new(types, None, &[], &values, settings).map(Arc::new);
        Ok(RangeFilter {
            ops: bounds.iter().map(|bound| bound.op).collect(),
            left: mapper(left, bounds.iter().map(|bound| bound.left.clone()).collect())?,
            right: mapper(right, bounds.iter().map(|bound| bound.right.clone()).collect())?,
        })
    }

    /// Returns the same filter with its sides swapped.
    pub(crate) fn swapped(&self) -> RangeFilter {
        let ops = self.ops.iter().map(|op| op.mirrored()).collect();
        RangeFilter { ops, left: self.right.clone(), right: self.left.clone() }
    }

    /// Returns the values with which each of some rows of the left side searches.
    pub(crate) fn probes(&self, rows: &Bytes) -> Result<Vec<BoundRow>> {
        bound_rows(&self.left, rows)
    }

    /// Indexes some rows of the right side.
    pub(crate) fn index(&self, rows: &Bytes) -> Result<SortedRows> {
        let values = bound_rows(&self.right, rows)?;
        let failed = Vec::from_iter((0..values.len()).filter(|at| values[*at].is_none()));
        let bound = |(which, op): (usize, &Op)| {
            let column =
                values.iter().map(|row| row::values(row.as_ref()?).nth(which).filter(|value| !row::is_null(value)));
            BoundValues { op: *op, values: Arc::new(column.collect::<BinaryArray>()), failed: failed.clone() }
        };
        let bounds = Vec::from_iter(self.ops.iter().enumerate().map(bound));
        Ok(SortedRows { index: RangeIndex::new(&bounds, &[0, values.len() as u32])?, rows: values.len() })
    }
}

/// An index of some rows of a join's right side.
pub(crate) struct SortedRows {
    index: RangeIndex,
    rows: usize,
}

impl SortedRows {
    /// Starts a search for the rows that may pass with `probe`. They come in no particular order.
    pub fn search(&self, probe: &BoundRow, cursor: &mut RangeCursor) {
        let mut limits = [UNBOUNDED; 2];
        for (which, value) in probe.iter().flat_map(|values| row::values(values)).enumerate() {
            limits[which] =
                if row::is_null(value) { NULL_LIMIT } else { self.index.encoders[which].limit_of_bytes(value) };
        }
        cursor.start(&self.index, 0..self.rows, limits, false);
    }

    /// Returns the numbers of the next rows that a search finds.
    pub fn next_run(&self, cursor: &mut RangeCursor) -> Option<Range<usize>> {
        cursor.next_run(&self.index)
    }
}

/// Searches an arrangement by a range for rows that come from outside, such as a stream's.
///
/// A batch never changes, so each key of each batch is indexed once, when it is first searched.
pub struct RangeLookup {
    filter: RangeFilter,
    /// The batches that have been searched, each with the indexes of its keys by their positions.
    indexes: Mutex<Vec<(Batch, KeyIndexes)>>,
}

type KeyIndexes = HashMap<usize, Arc<SortedRows>>;

impl RangeLookup {
    /// Creates a lookup in the arrangement that is the filter's right side.
    pub fn new(filter: RangeFilter) -> RangeLookup {
        RangeLookup { filter, indexes: Mutex::default() }
    }

    /// Frees the indexes of all but the `current` batches, and returns the values with which each of `rows` searches.
    pub(crate) fn prepare(&self, current: &[&Batch], rows: &Bytes) -> Result<Vec<BoundRow>> {
        self.indexes.lock().retain(|(batch, _)| current.iter().any(|other| other.is_same(batch)));
        self.filter.probes(rows)
    }

    /// Calls `take` with the position of each value of a batch's key number `key` that may pass with `probe`.
    pub(crate) fn search(&self, batch: &Batch, key: usize, probe: &BoundRow, take: impl FnMut(usize)) -> Result<()> {
        let sorted = self.index(batch, key)?;
        let first = batch.values_of(key).start;
        let mut cursor = RangeCursor::default();
        sorted.search(probe, &mut cursor);
        std::iter::from_fn(|| sorted.next_run(&mut cursor)).flatten().map(|row| first + row).for_each(take);
        Ok(())
    }

    fn index(&self, batch: &Batch, key: usize) -> Result<Arc<SortedRows>> {
        let mut indexes = self.indexes.lock();
        let known = indexes.iter().position(|(known, _)| known.is_same(batch)).unwrap_or_else(|| {
            indexes.push((batch.clone(), KeyIndexes::default()));
            indexes.len() - 1
        });
        Ok(match indexes[known].1.entry(key) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => {
                let mut rows = Bytes::default();
                batch.values_of(key).for_each(|value| rows.push(&[batch.keys().at(key), batch.values().at(value)]));
                entry.insert(self.filter.index(&rows)?.into()).clone()
            }
        })
    }
}
