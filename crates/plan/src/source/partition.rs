//! Partitions, the morsels that they are cut into, and the rows that those decode to.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::ArrayRef;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tailrace_common::{Error, Result};

/// A sequence of rows with a watermark of its own, such as one file.
pub trait Partition: Send {
    /// Returns the name by which messages and checkpoints know the partition.
    fn name(&self) -> String;

    /// Returns the next morsel. This may read a regular file, but never waits for input to arrive.
    fn next(&mut self) -> Result<Next>;

    /// Returns how the partition's rows are numbered, and whether they can be read again.
    fn kind(&self) -> PartitionKind {
        PartitionKind::Rows
    }

    /// Returns the position at which a first read starts. It is called only if positions will be stored.
    fn start(&self) -> Result<Bookmark> {
        Ok(Bookmark::default())
    }

    /// Moves to the position that an earlier read had reached. It is called before the first morsel. An error of the
    /// kind `Data` means that the partition no longer holds what was read then, and leaves it at its start.
    fn seek(&mut self, bookmark: &Bookmark) -> Result<()>;

    /// Returns a callback that is told the partition's position in each checkpoint, once that is committed.
    fn acknowledger(&self) -> Option<Acknowledge> {
        None
    }
}

/// Takes the names and positions of all the partitions that gave it as their [`Partition::acknowledger`].
pub type Acknowledge = Arc<dyn Fn(&[(Arc<str>, u64)]) + Send + Sync>;

/// How a [`Partition`]'s rows are numbered, and whether they can be read again.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum PartitionKind {
    /// The rows are numbered by their lines, or in turn.
    Rows,
    /// The rows are numbered by offsets, from 0.
    Messages,
    /// The rows are a snapshot, which a later run would not find again. No checkpoint is taken while they are read.
    Instant,
    /// The rows never come again once the partition has ended, as with a connection or a deleted log. The partition may
    /// then be forgotten, and a later one may have its name.
    Transient,
    /// The partition has no rows. It gives [`Next::Found`], and keeps the input's watermark for the partitions that it
    /// finds. It comes last among its source's partitions.
    Discovery,
}

/// How far a partition has been read.
#[derive(Clone, Debug, Default)]
pub struct Bookmark {
    /// Where the last [`Decoded::span`] ended.
    pub position: u64,
    /// Whatever else the partition needs to find that position again, or to know that it is gone.
    pub detail: Value,
}

/// The answer of [`Partition::next`].
pub enum Next {
    /// The partition has more rows.
    Morsel(Box<dyn Morsel>),
    /// The partition has nothing yet. It is asked again after [`wake`](super::ScanRequest::wake), or in a little while.
    Pending,
    /// The partition has nothing yet, but rows are on their way. It is not idle, and the others should not run far
    /// ahead.
    Fetching,
    /// The partition is not asked again until it calls the [`Wake`] that this callback is given.
    Asleep(Box<dyn FnOnce(Wake) + Send>),
    /// These partitions have appeared.
    Found(Vec<Box<dyn Partition>>),
    /// The partition has ended.
    End,
}

/// Wakes a partition that is [`Next::Asleep`]. It may be called at once, and from any thread.
pub type Wake = Box<dyn FnOnce() + Send>;

/// Rows that are not decoded yet.
pub trait Morsel: Send {
    /// Decodes the rows from `start`, which is where the previous morsel's span ended. If that is not known yet, the
    /// morsel may guess. It is decoded again if the guess was wrong.
    fn decode(&mut self, start: Option<u64>) -> Result<Decoded>;

    /// Returns one of the columns, if the rows are in memory already. A worker near that memory should take the morsel.
    fn resident(&self) -> Option<&ArrayRef> {
        None
    }
}

impl<F: FnMut(Option<u64>) -> Result<Decoded> + Send> Morsel for F {
    fn decode(&mut self, start: Option<u64>) -> Result<Decoded> {
        self(start)
    }
}

/// A decoded morsel.
#[derive(Default)]
pub struct Decoded {
    /// The requested columns. Text may be dictionary-encoded, with no NULL in the dictionary.
    pub columns: Vec<ArrayRef>,
    /// The number of good rows.
    pub rows: usize,
    /// The part of the partition that the morsel covers, in bytes or rows.
    pub span: Range<u64>,
    /// True if the start of the span was a guess.
    pub guessed: bool,
    /// The morsel's share of [`size_bytes`](super::Source::size_bytes).
    pub progress_bytes: u64,
    /// The text that the rows came from, if the source is text.
    pub text: Option<RowText>,
    /// The rows that could not be read, in order.
    pub bad: Vec<BadRow>,
    /// The number of lines before the morsel, if the lines of the earlier morsels do not add up to it.
    pub lines_before: Option<u64>,
    /// The new [`Bookmark::detail`], if that has changed.
    pub detail: Option<Value>,
}

/// The text that a morsel's rows came from.
#[derive(Clone, Default)]
pub struct RowText {
    /// The text.
    pub bytes: Vec<u8>,
    /// Where each good row is in the text.
    pub rows: Vec<Extent>,
    /// The number of line ends in the morsel.
    pub lines: u64,
}

/// Where a row is in a [`RowText`].
#[derive(Clone, Debug, Default)]
pub struct Extent {
    /// The range of the row's bytes.
    pub bytes: Range<u32>,
    /// The number of line ends before the row.
    pub line: u32,
}

/// A row that could not be read.
pub struct BadRow {
    /// The number of good rows before this one in its morsel.
    pub position: usize,
    /// Where the row is in the morsel's text.
    pub extent: Extent,
    /// The column at fault.
    pub column: Option<String>,
    /// What is wrong, and the cure.
    pub error: Error,
    /// True if reading cannot go on past this row.
    pub fatal: bool,
}
