//! What a connector gives the engine: partitions, cut into morsels that any worker can decode.

pub mod memory;

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Fields};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tailrace_common::text::time::EpochUnit;
use tailrace_common::wire::{Portable, Wire};
use tailrace_common::{Error, Result};
use tailrace_expr::{Expr, Op};

/// A table to read from.
#[derive(Clone)]
pub struct Table {
    /// Its name in messages.
    pub name: String,
    /// The columns that its source gives.
    pub fields: Fields,
    /// Where its rows come from.
    pub source: Arc<dyn Source>,
    /// The watermark that it declares.
    pub watermark: Option<Watermark>,
    /// The columns of its source that it declares as its primary key.
    pub key: Vec<usize>,
    /// What becomes of rows that cannot be used.
    pub policy: InputPolicy,
    /// What its rows must have.
    pub not_null: NotNull,
}

/// The `NOT NULL` constraints of an input. A row that breaks one is a bad row.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct NotNull {
    /// The columns that must have a value.
    pub columns: Vec<usize>,
    /// In a table of changes, the column that says whether a row removes its key. Such a row needs no other value.
    pub unless: Option<usize>,
}

impl Table {
    /// With no watermark and no key.
    pub fn new(name: &str, fields: Fields, source: Arc<dyn Source>) -> Table {
        Table {
            name: name.into(),
            fields,
            source,
            watermark: None,
            key: vec![],
            policy: InputPolicy::default(),
            not_null: NotNull::default(),
        }
    }
}

impl PartialEq for Table {
    fn eq(&self, other: &Table) -> bool {
        Arc::ptr_eq(&self.source, &other.source)
    }
}

/// A table in another process has no rows, until it is given a source of its own.
impl Portable for Table {
    type Form = (String, Wire<Fields>, InputPolicy, NotNull, RemoteSource);

    fn to_form(&self) -> Result<Self::Form> {
        let (description, is_unbounded) = (self.source.description().transpose()?, self.source.is_unbounded());
        Ok((
            self.name.clone(),
            Wire(self.fields.clone()),
            self.policy.clone(),
            self.not_null.clone(),
            RemoteSource { description, is_unbounded },
        ))
    }

    fn from_form((name, Wire(fields), policy, not_null, source): Self::Form) -> Result<Self> {
        Ok(Table { policy, not_null, ..Table::new(&name, fields, Arc::new(source)) })
    }
}

/// What stands for another process's source.
#[derive(Serialize, Deserialize)]
pub struct RemoteSource {
    description: Option<Vec<u8>>,
    is_unbounded: bool,
}

impl Source for RemoteSource {
    fn open(&self, _: &ScanRequest) -> Result<Vec<Box<dyn Partition>>> {
        Err(Error::internal("a table is not in this process"))
    }

    fn is_unbounded(&self) -> bool {
        self.is_unbounded
    }

    fn description(&self) -> Option<Result<Vec<u8>>> {
        self.description.clone().map(Ok)
    }

    fn size_bytes(&self) -> Option<u64> {
        None
    }
}

/// An event time, and how far behind the greatest one the watermark stays.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Watermark {
    /// The event time, over the columns of the table's source.
    pub time: Expr,
    /// The delay, in ticks of the time.
    pub delay: i64,
}

/// The table options about rows that cannot be used.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct InputPolicy {
    /// `on_error`, if the table overrides the setting.
    pub skip_errors: Option<bool>,
    /// The file that gets each rejected row.
    pub rejects: Option<PathBuf>,
    /// How far ahead of its partition a row may be.
    pub max_time_jump_nanos: Option<i128>,
    /// How long a partition may have nothing to read before it stops holding the others back.
    pub idle_timeout_nanos: Option<i128>,
    /// How far a partition is read ahead of one that is [`Next::Fetching`], if not the default.
    pub max_drift_nanos: Option<i128>,
    /// How much of each row the queries that read it want.
    pub coverage: Coverage,
}

/// How much of a table's rows a query wants. Where that is more than a table has inferred, the row is a bad one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Coverage {
    /// It wants only the columns and fields that it names.
    #[default]
    Named,
    /// It also wants every field of the ROWs that it reads.
    Rows,
    /// It has a `*`, which wants every column unless an outer query uses only some.
    Star,
    /// It has a `*` that leaves some columns out, and wants all others.
    StarExcept,
}

/// How a source is searched for the columns that its sample has missed.
pub struct ColumnSearch<'a> {
    /// How many threads may search.
    pub threads: usize,
    /// If only the first rows matter, how many.
    pub first_rows: Option<usize>,
    /// Ends the search.
    pub interrupt: &'a AtomicBool,
}

/// A table's columns, and its rows.
pub type Readable = (Fields, Arc<dyn Source>);

/// Something that can be read, perhaps only once.
pub trait Source: Send + Sync {
    /// Starts a read. What cannot work should fail here, before any row is read.
    fn open(&self, request: &ScanRequest) -> Result<Vec<Box<dyn Partition>>>;

    /// Whether it never ends.
    fn is_unbounded(&self) -> bool {
        false
    }

    /// Whether it is a pipe, which ends when its writer does. That may be never.
    fn is_pipe(&self) -> bool {
        false
    }

    /// Whether its rows are made or kept outside the engine.
    fn is_outside(&self) -> bool {
        false
    }

    /// Its number, if it is a stored table or a materialized view. Those are read through a snapshot.
    fn stored(&self) -> Option<u64> {
        None
    }

    /// The types in which a stored table keeps its columns. A plan may read its instants in another zone.
    fn stored_types(&self) -> &[DataType] {
        &[]
    }

    /// Whether a stored table has an index on just these columns.
    fn is_indexed(&self, _columns: &[usize]) -> bool {
        false
    }

    /// Whether its rows come only by being pushed, which wakes its readers.
    fn is_pushed(&self) -> bool {
        false
    }

    /// Some columns of all its rows, and their number, if they are so few and so near that no job is needed.
    fn small_contents(&self, _columns: &[usize]) -> Option<(Vec<ArrayRef>, usize)> {
        None
    }

    /// Whether a second read would give the rows again.
    fn is_repeatable(&self) -> bool {
        true
    }

    /// Whether its morsels have a [`RowText`], from which a rejected row can be kept whole.
    fn is_text(&self) -> bool {
        false
    }

    /// If another process can read it too, what its connector needs for that.
    fn description(&self) -> Option<Result<Vec<u8>>> {
        None
    }

    /// Its size, if known. [`Decoded::progress_bytes`] adds up to this.
    fn size_bytes(&self) -> Option<u64>;

    /// Whether its columns were inferred from a sample, so that it may have others.
    fn is_sampled(&self) -> bool {
        false
    }

    /// If it has columns or fields that its sample has missed, returns a source of all of them. It must be one that ends.
    fn with_all_columns(&self, _: &ColumnSearch) -> Result<Option<Readable>> {
        Ok(None)
    }

    /// What was seen of a column in the sample that its type was inferred from.
    fn sampled(&self, _column: usize) -> Sampled {
        Sampled::default()
    }
}

/// What a sample showed of a column.
#[derive(Clone, Debug, Default)]
pub struct Sampled {
    /// The unit in which its numbers are times.
    pub unit: Option<EpochUnit>,
    /// Whether the user gave that unit.
    pub unit_declared: bool,
    /// Why it is text, if much of it looks like something else.
    pub remark: Option<String>,
    /// The same of its fields, by lower-case name. An array's are those of its elements.
    pub fields: Vec<(String, Sampled)>,
}

/// What a query wants of a source.
#[derive(Clone)]
pub struct ScanRequest {
    /// The columns to decode, ascending.
    pub columns: Vec<usize>,
    /// How much it wants besides, if the columns were inferred.
    pub coverage: Coverage,
    /// What every row that is used passes. A source may leave out others.
    pub tests: Vec<ColumnPredicate>,
    /// The rows that a morsel should not exceed.
    pub morsel_rows: usize,
    /// To be called when a [`Next::Pending`] partition has more.
    pub wake: Arc<dyn Fn() + Send + Sync>,
    /// Whether a source may fail a reader that is slow, and not wait for it.
    pub may_be_cut_off: bool,
    /// Tells the user something.
    pub notify: Notify,
    /// Whether the job's positions will be stored.
    pub is_durable: bool,
    /// If the job carries on from a checkpoint, the partitions that it had.
    pub known: Option<Arc<KnownPartitions>>,
}

/// The partitions that a read carries on with. Each is also given its bookmark through [`Partition::seek`].
#[derive(Default)]
pub struct KnownPartitions {
    /// Where each that has not ended had come to, by its name.
    pub bookmarks: HashMap<String, Bookmark>,
    /// Whether no others are wanted, since another process of the cluster looks for those.
    pub is_share: bool,
}

/// A comparison of a column, by name, with a constant.
#[derive(Clone)]
pub struct ColumnPredicate {
    /// The column.
    pub column: String,
    /// How it compares.
    pub op: Op,
    /// The constant.
    pub value: Expr,
}

/// Where warnings go.
pub type Notify = Arc<dyn Fn(String) + Send + Sync>;

/// A sequence of rows with a watermark of its own, such as one file.
pub trait Partition: Send {
    /// Its name in messages.
    fn name(&self) -> String;

    /// The next morsel. This may read a regular file, but never waits for input to arrive.
    fn next(&mut self) -> Result<Next>;

    /// What kind it is.
    fn kind(&self) -> PartitionKind {
        PartitionKind::Rows
    }

    /// Where a first read starts. It is asked only if that will be stored.
    fn start(&self) -> Result<Bookmark> {
        Ok(Bookmark::default())
    }

    /// Before the first morsel, moves to where an earlier read had come. An error of the kind
    /// `Data` says that this is no longer what was read then, and leaves it at its start.
    fn seek(&mut self, bookmark: &Bookmark) -> Result<()>;

    /// What is to be told its position in each checkpoint, once that is committed.
    fn acknowledger(&self) -> Option<Acknowledge> {
        None
    }
}

/// Takes the names and positions of all the partitions that gave it as their [`Partition::acknowledger`].
pub type Acknowledge = Arc<dyn Fn(&[(Arc<str>, u64)]) + Send + Sync>;

/// What a [`Partition`] is.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum PartitionKind {
    /// Rows, numbered by their lines or in turn.
    Rows,
    /// Rows that are numbered by offsets, from 0.
    Messages,
    /// Rows of an instant, which a later run would not find again. No checkpoint is taken in their midst.
    Instant,
    /// Rows that never come again once it has ended, as those of a connection or a deleted log. It may then be
    /// forgotten, and a later partition may have its name.
    Transient,
    /// No rows: it gives [`Next::Found`], and keeps its input's watermark for those. It comes last.
    Discovery,
}

/// How far a partition has been read.
#[derive(Clone, Debug, Default)]
pub struct Bookmark {
    /// Where the last [`Decoded::span`] ended.
    pub position: u64,
    /// What else the partition needs to find that place again, or to know that it is gone.
    pub detail: Value,
}

/// What a partition has.
pub enum Next {
    /// More rows.
    Morsel(Box<dyn Morsel>),
    /// Nothing yet. Ask again on [`ScanRequest::wake`], or in a little while.
    Pending,
    /// The same, but rows are on their way. So it is not idle, and the others should not run far ahead.
    Fetching,
    /// Nothing until it is woken. It is given the means to say so, and is not asked meanwhile.
    Asleep(Box<dyn FnOnce(Wake) + Send>),
    /// Partitions that have appeared.
    Found(Vec<Box<dyn Partition>>),
    /// Nothing more, ever.
    End,
}

/// Has a partition that is [`Next::Asleep`] asked again. It may be called at once, and from any thread.
pub type Wake = Box<dyn FnOnce() + Send>;

/// Rows that are not decoded yet.
pub trait Morsel: Send {
    /// Decodes the rows from `start`, which is where the previous morsel's span ended. Without
    /// that it may guess, and is called again if its span does not start there.
    fn decode(&mut self, start: Option<u64>) -> Result<Decoded>;

    /// One of its columns, if its rows are in memory already. A worker near that should take it.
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
    /// The part of the partition that it covers, in bytes or rows.
    pub span: Range<u64>,
    /// Whether the start of the span was a guess.
    pub guessed: bool,
    /// Its share of [`Source::size_bytes`].
    pub progress_bytes: u64,
    /// Where the rows stood, if they came from text.
    pub text: Option<RowText>,
    /// The rows that could not be read, in order.
    pub bad: Vec<BadRow>,
    /// The lines before it, if those of the earlier morsels do not add up to that.
    pub lines_before: Option<u64>,
    /// The [`Bookmark::detail`] from now on, if it has changed.
    pub detail: Option<Value>,
}

/// The text that a morsel's rows came from.
#[derive(Default)]
pub struct RowText {
    /// The text.
    pub bytes: Vec<u8>,
    /// Where each good row stands.
    pub rows: Vec<Extent>,
    /// The number of line ends in the morsel.
    pub lines: u64,
}

/// Where a row stands in a [`RowText`].
#[derive(Clone, Debug, Default)]
pub struct Extent {
    /// Its bytes.
    pub bytes: Range<u32>,
    /// The number of line ends before it.
    pub line: u32,
}

/// A row that could not be read.
pub struct BadRow {
    /// The number of good rows before it.
    pub position: usize,
    /// Where it stands.
    pub extent: Extent,
    /// The column at fault.
    pub column: Option<String>,
    /// What is wrong, and the cure.
    pub error: Error,
    /// Whether reading cannot go on past it.
    pub fatal: bool,
}

/// A column of a plan.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Column {
    /// Its name as declared.
    pub name: String,
    /// Its type.
    #[serde(with = "tailrace_common::wire")]
    pub ty: DataType,
}
