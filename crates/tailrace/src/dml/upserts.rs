//! Upserts into a sink whose key is not that of its query.
//!
//! Such a result may have several rows with one key at a time, and the sink holds one. It must not lose the key when
//! one of them goes. So the live rows of each key are kept here, and the sink is given the latest, until none is left.
//! Flink calls this upsert materialization.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::{DataType, SchemaRef};
use tailrace_common::Result;
use tailrace_plan::node::Plan;
use tailrace_storage::Edit;
use tailrace_views::row::{self, Row};
use tailrace_views::{Changes, codec};

use crate::query::changelog::with_op;
use crate::recovery::CheckpointStore;
use crate::recovery::diffs;

/// The live rows of a result, each with a sequence number that tells which came last.
pub struct Materializer {
    /// The columns of the changes, with `op` first.
    schema: SchemaRef,
    key: Vec<usize>,
    by_key: BTreeMap<(Row, i64), Row>,
    by_row: BTreeSet<(Row, i64)>,
    next_number: i64,
    /// Whether the materializer has seen every row of the result. It has not if it began in the middle of a job.
    is_complete: bool,
    /// The collection that stores the rows, if any, and the changes to it since the last commit.
    unsaved: Option<(String, Changes)>,
}

impl Materializer {
    /// Opens a materializer for the rows of `plan`, whose sink is called `name` and is keyed by the columns `key`. It
    /// restores the rows that an earlier run has stored.
    pub fn open(
        name: &str,
        plan: &Plan,
        key: Vec<usize>,
        checkpoints: Option<&mut CheckpointStore>,
    ) -> Result<Materializer> {
        let schema = with_op(plan);
        let (by_key, by_row) = Default::default();
        let mut materializer =
            Materializer { schema, key, by_key, by_row, next_number: 0, is_complete: true, unsaved: None };
        let Some(checkpoints) = checkpoints else { return Ok(materializer) };
        let collection = checkpoints.owner.collection(&format!("upserts/{name}"));
        let stored = checkpoints.owner.take(&collection)?.batches;
        if !checkpoints.resumes {
            checkpoints.edits.push(Edit::put(&collection, &true, vec![])?);
        } else if checkpoints.has_other_results {
            checkpoints.edits.extend([Edit::clear(&collection), Edit::remove(&collection)]);
            materializer.is_complete = false;
        } else {
            materializer.is_complete = checkpoints.owner.state.store.get::<bool>(&collection)?.is_some();
            materializer.restore(stored.into())?;
        }
        Ok(Materializer { unsaved: Some((collection, vec![])), ..materializer })
    }

    fn restore(&mut self, stored: Vec<RecordBatch>) -> Result<()> {
        let width = self.schema.fields().len() - 1;
        let mut counts = HashMap::<Row, i64>::new();
        for (numbered, count) in diffs::changes(stored, &Vec::from_iter(0..=width))? {
            *counts.entry(numbered).or_default() += count;
        }
        for (numbered, _) in counts.into_iter().filter(|(_, count)| *count > 0) {
            let (row, number) = row::split(&numbered, width);
            self.insert(Row::new(row), row::integer(number).unwrap_or_default() as i64);
        }
        Ok(())
    }

    fn key_of(&self, row: &Row) -> Row {
        let values = row::values(row).enumerate().filter(|(column, _)| self.key.contains(column));
        Row::new(&Vec::from_iter(values.flat_map(|(_, value)| value).copied()))
    }

    /// Returns the rows of a key with their sequence numbers, oldest first.
    fn rows_of(&self, key: &Row) -> impl DoubleEndedIterator<Item = (i64, &Row)> {
        self.by_key.range((key.clone(), 0)..=(key.clone(), i64::MAX)).map(|((_, number), row)| (*number, row))
    }

    fn record(&mut self, row: &Row, number: i64, count: i64) {
        if let Some((_, changes)) = &mut self.unsaved {
            changes.push((Row::joined(row, &Row::integer(number.into())), count));
        }
    }

    fn insert(&mut self, row: Row, number: i64) {
        self.record(&row, number, 1);
        self.by_key.insert((self.key_of(&row), number), row.clone());
        self.by_row.insert((row, number));
        self.next_number = self.next_number.max(number + 1);
    }

    /// Removes a row, and returns the change that the sink needs, if any.
    fn remove(&mut self, row: Row) -> Option<(&'static str, Row)> {
        let key = self.key_of(&row);
        let same = self.by_row.range((row.clone(), 0)..=(row.clone(), i64::MAX)).next().map(|(_, number)| *number);
        // A row may be retracted with other values than it was added with, if it has `now()` or a lookup that has
        // changed.
        let oldest = || self.rows_of(&key).next().filter(|_| self.is_complete).map(|(number, _)| number);
        let number = same.or_else(oldest);
        if let Some((number, gone)) = number.and_then(|at| Some((at, self.by_key.remove(&(key.clone(), at))?))) {
            self.record(&gone, number, -1);
            self.by_row.remove(&(gone, number));
        }
        match self.rows_of(&key).next_back() {
            None => Some(("-", row)),
            Some((latest, left)) => number.is_some_and(|number| number > latest).then(|| ("+", left.clone())),
        }
    }

    fn columns(&self) -> Vec<(usize, DataType)> {
        self.schema.fields()[1..].iter().map(|field| field.data_type().clone()).enumerate().collect()
    }

    /// Applies a batch of results, and returns the changes for the sink. Each replaces or removes the row of its key.
    pub fn apply(&mut self, batch: &RecordBatch) -> Result<RecordBatch> {
        let mut changes = vec![];
        for (row, count) in diffs::batch_changes(batch, batch.num_columns() == self.schema.fields().len())? {
            if count > 0 {
                self.insert(row.clone(), self.next_number);
                changes.push(("+", row));
            } else {
                changes.extend(self.remove(row));
            }
        }
        let ops: ArrayRef = Arc::new(StringArray::from_iter_values(changes.iter().map(|(op, _)| op)));
        let values = codec::decode(changes.iter().map(|(_, row)| &**row), &self.columns())?;
        Ok(RecordBatch::try_new(self.schema.clone(), [vec![ops], values].concat())?)
    }

    /// Returns the edits that store what has changed since the last call.
    pub fn edits(&mut self) -> Result<Vec<Edit>> {
        let mut columns = self.columns();
        columns.push((columns.len(), DataType::Int64));
        let Some((collection, changes)) = &mut self.unsaved else { return Ok(vec![]) };
        let batches = diffs::batches(&std::mem::take(changes), &columns)?;
        Ok(batches.into_iter().map(|rows| Edit::change(collection, rows)).collect())
    }
}
