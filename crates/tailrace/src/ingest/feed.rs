//! One input of a view that a job feeds: its rows, their retention, and their copy in the state folder.

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use tailrace_common::Result;
use tailrace_storage::Edit;
use tailrace_stream::Ranker;
use tailrace_views::row::{self, Row};
use tailrace_views::{Changes, Committer, Diff, consolidate};

use crate::recovery::Owner;
use crate::runtime::coordinator::Commit;
use crate::tables::diffs;

pub struct FeedInput {
    pub id: u64,
    pub has_op: bool,
    /// Under a retention, this has the nanoseconds in one tick of the rows' time, and the live rows, each prefixed with
    /// its time.
    pub retained: Option<(i128, BTreeMap<Row, Diff>)>,
    /// The rows that were restored, or that came outside a commit. They go into the next commit.
    pub unfed: Changes,
    pub log: Option<FeedLog>,
    /// Drops the rows that cannot be among the top of their key, if the view wants only those.
    pub ranker: Option<Ranker>,
}

/// The copy of a feed's rows in the state folder, and the changes that it lacks.
pub struct FeedLog {
    pub collection: String,
    pub columns: Vec<(usize, DataType)>,
    pub unsaved: Changes,
    pub unsaved_bytes: usize,
}

impl FeedLog {
    pub fn note(&mut self, changes: impl IntoIterator<Item = (Row, Diff)>) {
        self.unsaved.extend(changes.into_iter().inspect(|(row, _)| self.unsaved_bytes += row.len() + 8));
    }
}

impl FeedInput {
    pub fn take(&mut self, batch: &RecordBatch) -> Result<Changes> {
        // The state folder gets every row, since the query may be resumed with another limit.
        let top = self.ranker.as_mut().filter(|_| self.log.is_none()).map(|ranker| ranker.thin(batch)).transpose()?;
        let changes = diffs::batch_changes(top.as_ref().unwrap_or(batch), self.has_op)?;
        if let Some(log) = &mut self.log {
            log.note(changes.iter().cloned());
        }
        Ok(changes)
    }

    pub fn feed(&mut self, mut changes: Changes, committer: &mut Committer) {
        if let Some((_, retained)) = &mut self.retained {
            for (row, diff) in &mut changes {
                match retained.entry(std::mem::replace(row, Row::new(row::split(row, 1).1))) {
                    Entry::Occupied(held) if *held.get() == -*diff => _ = held.remove(),
                    entry => *entry.or_default() += *diff,
                }
            }
        }
        committer.change(self.id, changes, None);
    }

    /// Retracts the rows whose time is before `horizon_nanos`.
    pub fn retire(&mut self, horizon_nanos: i128, committer: &mut Committer) {
        let Some((tick_nanos, retained)) = &mut self.retained else { return };
        let kept = retained.split_off(&Row::integer(horizon_nanos.div_euclid(*tick_nanos)));
        let retired = Vec::from_iter(std::mem::replace(retained, kept).into_iter().map(|(row, count)| (row, -count)));
        committer.change(
            self.id,
            retired.iter().map(|(row, diff)| (Row::new(row::split(row, 1).1), *diff)).collect(),
            None,
        );
        self.log.as_mut().into_iter().zip([retired]).for_each(|(log, retired)| log.note(retired));
    }
}

/// Returns the commit that stores the rows which have been fed since the last one.
pub fn unsaved(feed_inputs: &mut [FeedInput], owner: Option<Owner>) -> Commit {
    let take = |log: &mut FeedLog| {
        log.unsaved_bytes = 0;
        (log.collection.clone(), log.columns.clone(), std::mem::take(&mut log.unsaved))
    };
    let all = Vec::from_iter(feed_inputs.iter_mut().flat_map(|input| &mut input.log).map(take));
    let writes = move |mut edits: Vec<Edit>| {
        for (collection, columns, mut changes) in all {
            consolidate(&mut changes);
            edits.extend(diffs::batches(&changes, &columns)?.into_iter().map(|rows| Edit::change(&collection, rows)));
        }
        owner.map_or(Ok(()), |owner| owner.commit(edits))
    };
    Commit { writes: Some(Box::new(writes)), ..Commit::default() }
}
