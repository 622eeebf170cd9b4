//! What commits do, and what they come to.

use std::collections::{BTreeMap, HashMap};

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tailrace_common::{Error, Result};

/// The head of a frame in a log or a base.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Head {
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
    /// The frames since the last such count, together.
    Commit,
    /// So much of the file was on the disk when this was written.
    Synced(u64),
}

/// A part of a commit.
#[derive(Clone)]
pub struct Edit(pub(crate) Head, pub(crate) Option<RecordBatch>);

impl Edit {
    /// The collection that it changes, if it is not of a value.
    pub(crate) fn collection(&self) -> Option<&str> {
        match &self.0 {
            Head::Change { collection }
            | Head::Append { collection, .. }
            | Head::Trim { collection, .. }
            | Head::Clear { collection } => Some(collection),
            _ => None,
        }
    }

    /// Sets a value. The segments that it names last as long as some value does.
    pub fn put(key: &str, value: &impl Serialize, segments: Vec<u64>) -> Result<Edit> {
        let value = serde_json::to_value(value).map_err(Error::internal)?;
        Ok(Edit(Head::Put { key: key.into(), value, segments }, None))
    }

    /// Gives a value a batch to keep with it.
    pub fn with(self, batch: Option<RecordBatch>) -> Edit {
        Edit(self.0, batch)
    }

    /// Takes a value away.
    pub fn remove(key: &str) -> Edit {
        Edit(Head::Remove { key: key.into() }, None)
    }

    /// Changes a collection that is a multiset. The last column says how many times each row comes, or goes.
    pub fn change(collection: &str, rows: RecordBatch) -> Edit {
        Edit(Head::Change { collection: collection.into() }, Some(rows))
    }

    /// Adds to a collection that is a sequence, in which the first of these rows has that number.
    pub fn append(collection: &str, first: u64, rows: RecordBatch) -> Edit {
        Edit(Head::Append { collection: collection.into(), first }, Some(rows))
    }

    /// Says that a sequence's rows before a number are of no more use.
    pub fn trim(collection: &str, before: u64) -> Edit {
        Edit(Head::Trim { collection: collection.into(), before }, None)
    }

    /// Takes a collection away.
    pub fn clear(collection: &str) -> Edit {
        Edit(Head::Clear { collection: collection.into() }, None)
    }
}

/// A collection.
#[derive(Clone, Default)]
pub struct Rows {
    /// Its batches, in order.
    pub batches: std::collections::VecDeque<RecordBatch>,
    /// For a sequence, the number of the first batch's first row.
    pub first: u64,
}

/// The latest [`Head::Put`] of each key.
#[derive(Default)]
pub struct Values(pub BTreeMap<String, Edit>);

impl Values {
    /// Whether an edit would leave them as they are.
    pub fn has(&self, edit: &Edit) -> bool {
        match (&edit.0, &edit.1) {
            (Head::Put { key, value, .. }, None) => self.get(key) == Some(value),
            (Head::Remove { key }, _) => !self.0.contains_key(key),
            _ => false,
        }
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        if let Head::Put { value, .. } = &self.0.get(key)?.0 { Some(value) } else { None }
    }

    /// Applies an edit if it is of a value. Gives the segments that the value no longer names.
    pub fn apply(&mut self, edit: &Edit) -> Vec<u64> {
        let earlier = match &edit.0 {
            Head::Put { key, .. } => self.0.insert(key.clone(), edit.clone()),
            Head::Remove { key } => self.0.remove(key),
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
    if let Head::Put { segments, .. } = &edit.0 { segments } else { &[] }
}

/// Applies an edit if it is of a collection.
pub fn apply(collections: &mut HashMap<String, Rows>, edit: Edit) {
    match edit {
        Edit(Head::Change { collection }, rows) => collections.entry(collection).or_default().batches.extend(rows),
        Edit(Head::Append { collection, first }, rows) => {
            let own = collections.entry(collection).or_default();
            own.first = if own.batches.is_empty() { first } else { own.first };
            own.batches.extend(rows);
        }
        Edit(Head::Trim { collection, before }, _) => {
            let Rows { batches, first } = collections.entry(collection).or_default();
            while let Some(batch) = batches.pop_front_if(|rows| first.saturating_add(rows.num_rows() as u64) <= before)
            {
                *first += batch.num_rows() as u64;
            }
            *first = if batches.is_empty() { before.max(*first) } else { *first };
        }
        Edit(Head::Clear { collection }, _) => _ = collections.remove(&collection),
        _ => {}
    }
}
