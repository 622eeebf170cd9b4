//! The edits that a commit consists of, and the values and collections that they add up to.

use std::collections::{BTreeMap, HashMap};

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tailrace_common::{Error, Result};

/// The head of a frame in a log or a base.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FrameHead {
    Put {
        key: String,
        value: Value,
        segments: Vec<u64>,
    },
    Remove {
        key: String,
    },
    Change {
        collection: String,
    },
    Append {
        collection: String,
        first: u64,
    },
    Trim {
        collection: String,
        before: u64,
    },
    Clear {
        collection: String,
    },
    /// Commits all the frames since the previous `Commit`, atomically.
    Commit,
    /// Records that this many bytes of the file were on the disk when the frame was written.
    Synced(u64),
}

/// One change to a value or a collection. A commit applies several atomically.
#[derive(Clone)]
pub struct Edit(pub(crate) FrameHead, pub(crate) Option<RecordBatch>);

impl Edit {
    /// Returns the collection that the edit changes, or `None` if it changes a value.
    pub(crate) fn collection(&self) -> Option<&str> {
        match &self.0 {
            FrameHead::Change { collection }
            | FrameHead::Append { collection, .. }
            | FrameHead::Trim { collection, .. }
            | FrameHead::Clear { collection } => Some(collection),
            _ => None,
        }
    }

    /// Sets a value. The `segments` that it refers to are kept for as long as any value refers to them.
    pub fn put(key: &str, value: &impl Serialize, segments: Vec<u64>) -> Result<Edit> {
        let value = serde_json::to_value(value).map_err(Error::internal)?;
        Ok(Edit(FrameHead::Put { key: key.into(), value, segments }, None))
    }

    /// Attaches a batch to the value that this edit sets.
    pub fn with(self, batch: Option<RecordBatch>) -> Edit {
        Edit(self.0, batch)
    }

    /// Removes a value.
    pub fn remove(key: &str) -> Edit {
        Edit(FrameHead::Remove { key: key.into() }, None)
    }

    /// Changes a collection that is a multiset. The last column of `rows` is each row's count, which is negative for a
    /// deletion.
    pub fn change(collection: &str, rows: RecordBatch) -> Edit {
        Edit(FrameHead::Change { collection: collection.into() }, Some(rows))
    }

    /// Appends to a collection that is a sequence. `first` is the sequence number of the first of `rows`.
    pub fn append(collection: &str, first: u64, rows: RecordBatch) -> Edit {
        Edit(FrameHead::Append { collection: collection.into(), first }, Some(rows))
    }

    /// Allows the rows of a sequence that are numbered below `before` to be discarded.
    pub fn trim(collection: &str, before: u64) -> Edit {
        Edit(FrameHead::Trim { collection: collection.into(), before }, None)
    }

    /// Removes a collection.
    pub fn clear(collection: &str) -> Edit {
        Edit(FrameHead::Clear { collection: collection.into() }, None)
    }
}

/// The contents of a collection.
#[derive(Clone, Default)]
pub struct Collection {
    /// The batches, in the order in which they were committed.
    pub batches: std::collections::VecDeque<RecordBatch>,
    /// For a sequence, the number of the first batch's first row.
    pub first: u64,
}

/// The latest [`FrameHead::Put`] of each key.
#[derive(Default)]
pub struct Values(pub BTreeMap<String, Edit>);

impl Values {
    /// Returns true if `edit` would leave the values as they are.
    pub fn has(&self, edit: &Edit) -> bool {
        match (&edit.0, &edit.1) {
            (FrameHead::Put { key, value, .. }, None) => self.get(key) == Some(value),
            (FrameHead::Remove { key }, _) => !self.0.contains_key(key),
            _ => false,
        }
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        if let FrameHead::Put { value, .. } = &self.0.get(key)?.0 { Some(value) } else { None }
    }

    /// Applies `edit` if it changes a value. Returns the segments that the value no longer refers to.
    pub fn apply(&mut self, edit: &Edit) -> Vec<u64> {
        let earlier = match &edit.0 {
            FrameHead::Put { key, .. } => self.0.insert(key.clone(), edit.clone()),
            FrameHead::Remove { key } => self.0.remove(key),
            _ => None,
        };
        let kept = std::collections::HashSet::<&u64>::from_iter(segments(edit));
        earlier.iter().flat_map(segments).filter(|number| !kept.contains(number)).copied().collect()
    }

    pub fn segments(&self) -> impl Iterator<Item = u64> {
        self.0.values().flat_map(segments).copied()
    }
}

fn segments(edit: &Edit) -> &[u64] {
    if let FrameHead::Put { segments, .. } = &edit.0 { segments } else { &[] }
}

/// Applies `edit` if it changes a collection.
pub fn apply(collections: &mut HashMap<String, Collection>, edit: Edit) {
    match edit {
        Edit(FrameHead::Change { collection }, rows) => collections.entry(collection).or_default().batches.extend(rows),
        Edit(FrameHead::Append { collection, first }, rows) => {
            let sequence = collections.entry(collection).or_default();
            sequence.first = if sequence.batches.is_empty() { first } else { sequence.first };
            sequence.batches.extend(rows);
        }
        Edit(FrameHead::Trim { collection, before }, _) => {
            let Collection { batches, first } = collections.entry(collection).or_default();
            while let Some(batch) = batches.pop_front_if(|rows| first.saturating_add(rows.num_rows() as u64) <= before)
            {
                *first += batch.num_rows() as u64;
            }
            *first = if batches.is_empty() { before.max(*first) } else { *first };
        }
        Edit(FrameHead::Clear { collection }, _) => _ = collections.remove(&collection),
        _ => {}
    }
}
