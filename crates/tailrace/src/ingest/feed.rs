//! One input of a view that a job feeds: its rows, their retention, and their copy in the state folder.

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use tailrace_common::Result;
use tailrace_storage::Edit;
use tailrace_stream::Ranker;
use tailrace_views::row::{self, Row};
use tailrace_views::{Changes, Commit, Diff, consolidate};

use crate::recovery::Owner;
use crate::recovery::diffs;
use crate::runtime::coordinator::CheckpointCommit;

pub struct FeedInput {
    pub id: u64,
    pub has_op: bool,
    /// Under a retention, this has the nanoseconds in one tick of the rows' time, and the live rows, each prefixed with
    /// its time.
    pub retained: Option<(i128, BTreeMap<Row, Diff>)>,
    /// The memory of those rows.
    pub retained_bytes: usize,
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

/// Returns the memory that a retained row takes, in a tree whose nodes are about half full.
fn retained_bytes(row: &Row) -> usize {
    Row::size_bytes(row) + size_of::<Row>() + 2 * size_of::<Diff>()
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

    pub fn feed(&mut self, mut changes: Changes, commit: &mut Commit) {
        if let Some((_, retained)) = &mut self.retained {
            for (row, diff) in &mut changes {
                let bytes = retained_bytes(row);
                match retained.entry(std::mem::replace(row, Row::new(row::split(row, 1).1))) {
                    Entry::Occupied(held) if *held.get() == -*diff => {
                        held.remove();
                        self.retained_bytes -= bytes;
                    }
                    Entry::Occupied(held) => *held.into_mut() += *diff,
                    Entry::Vacant(new) => {
                        new.insert(*diff);
                        self.retained_bytes += bytes;
                    }
                }
            }
        }
        commit.change_feed(self.id, changes);
    }

    /// Retracts the rows whose time is before `horizon_nanos`.
    pub fn retire(&mut self, horizon_nanos: i128, commit: &mut Commit) {
        let Some((tick_nanos, retained)) = &mut self.retained else { return };
        let kept = retained.split_off(&Row::integer(horizon_nanos.div_euclid(*tick_nanos)));
        let retired = Vec::from_iter(std::mem::replace(retained, kept).into_iter().map(|(row, count)| (row, -count)));
        commit
            .change_feed(self.id, retired.iter().map(|(row, diff)| (Row::new(row::split(row, 1).1), *diff)).collect());
        self.retained_bytes -= retired.iter().map(|(row, _)| retained_bytes(row)).sum::<usize>();
        self.log.as_mut().into_iter().zip([retired]).for_each(|(log, retired)| log.note(retired));
    }
}

/// Returns the commit that stores the rows which have been fed since the last one.
pub fn unsaved(feed_inputs: &mut [FeedInput], owner: Option<Owner>) -> CheckpointCommit {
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
    CheckpointCommit { writes: Some(Box::new(writes)), ..CheckpointCommit::default() }
}
