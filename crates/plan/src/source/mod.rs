//! The interface between the engine and its inputs.
//!
//! A [`Table`] reads a [`Source`]. Opening a source with a [`ScanRequest`] gives its [`Partition`]s, and each partition
//! is cut into [`Morsel`]s that any worker can decode.

mod filter;
pub mod memory;
mod partition;
mod shared;
mod statistics;
mod table;
mod used_fields;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Fields};
use serde::{Deserialize, Serialize};
use tailrace_common::Result;
use tailrace_common::text::time::EpochUnit;

pub use self::filter::{Predicate, ScanFilter};
pub use self::partition::{
    Acknowledge, BadRow, Bookmark, Decoded, Extent, Morsel, Next, Partition, PartitionKind, RowText, Wake,
};
pub use self::shared::SharedResult;
pub use self::statistics::{ColumnStatistics, Statistics};
pub use self::table::{InputPolicy, NotNull, RemoteSource, Table, Watermark};
pub use self::used_fields::UsedFields;

/// The rows of a table. Some sources can be read only once.
pub trait Source: std::any::Any + Send + Sync {
    /// Starts a read. A read that cannot work should fail here, before any row is read.
    fn open(&self, request: &ScanRequest) -> Result<Vec<Box<dyn Partition>>>;

    /// Returns true if the source never ends.
    fn is_unbounded(&self) -> bool {
        false
    }

    /// Returns true if the source is a pipe, which ends when its writer does. That may be never.
    fn is_pipe(&self) -> bool {
        false
    }

    /// Returns true if the rows are made or kept outside the engine.
    fn is_outside(&self) -> bool {
        false
    }

    /// Returns the id of a stored table or a materialized view. Those are read through a snapshot.
    fn stored(&self) -> Option<u64> {
        None
    }

    /// Returns the types in which a stored table keeps its columns. A plan may read its instants in another zone.
    fn stored_types(&self) -> &[DataType] {
        &[]
    }

    /// Returns true if a stored table has an index on exactly these columns.
    fn is_indexed(&self, _columns: &[usize]) -> bool {
        false
    }

    /// Returns the id of a stream whose rows arrive only by being pushed. A push wakes the readers, so they need not
    /// poll.
    fn pushed(&self) -> Option<u64> {
        None
    }

    /// Returns some columns of all the rows, and the row count, if the rows are in memory and so few that no job is
    /// needed.
    fn small_contents(&self, _columns: &[usize]) -> Option<(Vec<ArrayRef>, usize)> {
        None
    }

    /// Returns true if a second read would give the rows again.
    fn is_repeatable(&self) -> bool {
        true
    }

    /// Returns true if morsels have a [`RowText`], from which a rejected row can be kept whole.
    fn is_text(&self) -> bool {
        false
    }

    /// Returns what a connector needs to open this source in another process, if it can be opened there.
    fn description(&self) -> Option<Result<Vec<u8>>> {
        None
    }

    /// Returns the size of the source, if it is known. [`Decoded::progress_bytes`] adds up to this.
    fn size_bytes(&self) -> Option<u64>;

    /// Returns estimates for the optimiser, if the source has any. The first call may read a bounded sample, and later
    /// calls reuse the result.
    fn statistics(&self) -> Option<Arc<Statistics>> {
        None
    }

    /// Returns true if the columns were inferred from a sample, so that the source may have others.
    fn is_sampled(&self) -> bool {
        false
    }

    /// Returns true if the source has partition columns, by which a filter can leave out whole files.
    fn is_partitioned(&self) -> bool {
        false
    }

    /// Searches a bounded source for columns and fields that its sample missed. If there are any, returns a source that
    /// has them too.
    fn with_all_columns(&self, _: &ColumnSearch) -> Result<Option<Readable>> {
        Ok(None)
    }

    /// Returns what was seen of a column in the sample that its type was inferred from.
    fn sampled(&self, _column: usize) -> Sampled {
        Sampled::default()
    }
}

/// A table's columns, and the source of its rows.
pub type Readable = (Fields, Arc<dyn Source>);

/// Receives warnings for the user.
pub type Notify = Arc<dyn Fn(String) + Send + Sync>;

/// What a query asks of a source.
#[derive(Clone)]
pub struct ScanRequest {
    /// The columns to decode, ascending.
    pub columns: Vec<usize>,
    /// How much of each row the query wants besides those columns. This matters only if the columns were inferred.
    pub coverage: Coverage,
    /// The rows that the query can use. A source may leave out any other row, and need not.
    pub filter: ScanFilter,
    /// The ROW columns of which the query reads only some fields, by name. A source may give NULL for the other fields.
    pub used_fields: UsedFields,
    /// The number of rows that a morsel should not exceed.
    pub morsel_rows: usize,
    /// The source calls this when a partition that was [`Next::Pending`] has more rows.
    pub wake: Arc<dyn Fn() + Send + Sync>,
    /// If true, a source may fail a slow reader instead of waiting for it.
    pub may_be_cut_off: bool,
    /// Where the source's warnings go.
    pub notify: Notify,
    /// True if the positions of the partitions will be stored in checkpoints.
    pub is_durable: bool,
    /// The partitions of the checkpoint that the job resumes from, if it resumes.
    pub known: Option<Arc<KnownPartitions>>,
}

impl ScanRequest {
    /// Returns a request for some columns of all rows, which is neither woken nor warned.
    pub fn new(columns: Vec<usize>, morsel_rows: usize) -> ScanRequest {
        ScanRequest {
            columns,
            coverage: Coverage::default(),
            filter: ScanFilter::default(),
            used_fields: UsedFields::default(),
            morsel_rows,
            wake: Arc::new(|| {}),
            may_be_cut_off: false,
            notify: Arc::new(drop),
            is_durable: false,
            known: None,
        }
    }
}

/// The partitions that a read resumes. Each is also given its bookmark through [`Partition::seek`].
#[derive(Default)]
pub struct KnownPartitions {
    /// The position of each partition that has not ended, by its name.
    pub bookmarks: HashMap<String, Bookmark>,
    /// True if no other partitions are wanted, because another process of the cluster discovers them.
    pub is_share: bool,
}

/// How much of each row a query wants. A row that has more than the table has inferred, where that is wanted, is a bad
/// row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Coverage {
    /// The query wants only the columns and fields that it names.
    #[default]
    Named,
    /// The query also wants every field of the ROWs that it reads.
    Rows,
    /// The query has a `*`, which wants every column unless an outer query uses only some.
    Star,
    /// The query has a `*` that leaves some columns out, and wants all others.
    StarExcept,
}

/// The limits of a search for the columns that a source's sample missed.
pub struct ColumnSearch<'a> {
    /// How many threads may search.
    pub threads: usize,
    /// The number of rows that the query reads, if it reads only the first.
    pub first_rows: Option<usize>,
    /// The rows that the query can use. The parts of the source that have none of them need not be searched.
    pub filter: &'a ScanFilter,
    /// Setting this ends the search.
    pub interrupt: &'a AtomicBool,
}

/// What a sample showed of a column.
#[derive(Clone, Debug, Default)]
pub struct Sampled {
    /// The unit in which the column's numbers count time, if they are used as times.
    pub unit: Option<EpochUnit>,
    /// True if the user gave that unit.
    pub unit_declared: bool,
    /// Why the column is text, if many of its values look like another type.
    pub remark: Option<String>,
    /// What the sample showed of each field, by lower-case name. An array has the fields of its elements.
    pub fields: Vec<(String, Sampled)>,
}

/// A column of a plan.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Column {
    /// The name, as it was declared.
    pub name: String,
    /// The type of the values.
    #[serde(with = "tailrace_common::wire")]
    pub ty: DataType,
}
