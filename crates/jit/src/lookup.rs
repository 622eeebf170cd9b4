//! The build side of a join: a table that is built once, and then probed inline by every worker's loops.
//!
//! A key leads to a number, by subtraction or a bitmap if the keys are close integers, and by hashing if not.
//! Rows are stored in the order of those numbers, so that when each number has exactly one row, as
//! with most dimension tables, a probe is a bounds check and a load.

use arrow::array::{Array, ArrayRef};
use tailrace_common::types;
use tailrace_plan::job::Slot;

use crate::column::Pinned;
use crate::range::RangeIndex;
use crate::runtime::{Axis, EntryStore};
use crate::words::RowLayout;

/// The rows of a join's build side, ordered and indexed by key.
pub struct LookupTable {
    pub(crate) index: KeyIndex,
    /// The arrays that hold the text of the keys, unless the index has copies.
    pub(crate) key_texts: Vec<ArrayRef>,
    /// The rows of key number `n` are `starts[n]..starts[n + 1]`. If this is `None`, key `n` has row `n` alone.
    pub(crate) starts: Option<Vec<u32>>,
    pub(crate) slots: Vec<Slot>,
    pub(crate) columns: Vec<Pinned>,
    /// The last row, which is all NULL. A left join outputs it when nothing matches.
    pub(crate) null_row: u32,
    /// The index of a range join, unless every key has so few rows that trying them all is as fast.
    pub(crate) range: Option<RangeIndex>,
    /// True if a probe goes on with one match at most.
    pub(crate) stops_at_first_match: bool,
    pub(crate) most_matches: usize,
}

/// How a key is turned into its number.
pub(crate) enum KeyIndex {
    /// The key's number is its distance from the start of the axis.
    Dense(Axis),
    /// The key's number is the count of smaller keys. Each word stands for 32 values of the axis: its lower half has a
    /// bit for each one that is a key, and its upper half counts the keys before it.
    Sparse(Axis, Vec<u64>),
    /// The key's number is that of its entry in a hash table, whose entries have this layout.
    Hashed(EntryStore, RowLayout),
}

impl LookupTable {
    /// Returns the memory that the table holds.
    pub fn size_bytes(&self) -> usize {
        let keys = match &self.index {
            KeyIndex::Dense(_) => 0,
            KeyIndex::Sparse(_, words) => 8 * words.len(),
            KeyIndex::Hashed(keys, _) => keys.size_bytes(),
        };
        let columns = self.columns.iter().map(|column| column.array.get_buffer_memory_size());
        keys + self.range.as_ref().map_or(0, RangeIndex::size_bytes)
            + 4 * self.starts.as_ref().map_or(0, Vec::len)
            + columns.chain(self.key_texts.iter().map(|texts| types::rows_bytes(texts))).sum::<usize>()
    }

    /// Returns the most rows that one probe matches. For a search between two bounds this is a guess, but it is more
    /// than one whenever a probe can match several.
    pub fn most_matches(&self) -> usize {
        self.most_matches
    }
}
