//! A source together with what its `CREATE TABLE` declares.

use std::path::PathBuf;
use std::sync::Arc;

use arrow::datatypes::Fields;
use serde::{Deserialize, Serialize};
use tailrace_common::wire::{Portable, Wire};
use tailrace_common::{Error, Result};
use tailrace_expr::Expr;

use super::{Coverage, Partition, ScanRequest, Source};

/// A table to read from.
#[derive(Clone)]
pub struct Table {
    /// The name that messages use.
    pub name: String,
    /// The columns that the source gives.
    pub fields: Fields,
    /// Where the rows come from.
    pub source: Arc<dyn Source>,
    /// The declared watermark.
    pub watermark: Option<Watermark>,
    /// The columns of the declared primary key, as positions in `fields`.
    pub key: Vec<usize>,
    /// What becomes of rows that cannot be used.
    pub policy: InputPolicy,
    /// The declared `NOT NULL` constraints.
    pub not_null: NotNull,
}

impl Table {
    /// Returns a table with no watermark, key or constraint.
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

/// The `NOT NULL` constraints of an input. A row that breaks one is a bad row.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct NotNull {
    /// The columns that must have a value.
    pub columns: Vec<usize>,
    /// In a table of changes, the column that says whether a row removes its key. Such a row needs no other value.
    pub unless: Option<usize>,
}

/// An event time, and how far the watermark stays behind the greatest one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Watermark {
    /// The event time, over the columns of the table's source.
    pub time: Expr,
    /// The delay, in ticks of the time.
    pub delay: i64,
}

/// The table options about rows that cannot be used, and about partitions that lag.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct InputPolicy {
    /// The option `on_error`, if the table overrides the setting.
    pub skip_errors: Option<bool>,
    /// The file that gets each rejected row.
    pub rejects: Option<PathBuf>,
    /// How far a row's time may be ahead of the earlier rows of its partition.
    pub max_time_jump_nanos: Option<i128>,
    /// How long a partition may have nothing to read before it stops holding the watermark back.
    pub idle_timeout_nanos: Option<i128>,
    /// How far a partition is read ahead of one that is [`Fetching`](super::Next::Fetching), if not the default.
    pub max_drift_nanos: Option<i128>,
    /// How much of each row the queries that read the table want.
    pub coverage: Coverage,
}

/// A table arrives in another process with a [`RemoteSource`], which that process replaces before it reads.
impl Portable for Table {
    type Form = (String, Wire<Fields>, InputPolicy, NotNull, RemoteSource);

    fn to_form(&self) -> Result<Self::Form> {
        let description = self.source.description().transpose()?;
        Ok((
            self.name.clone(),
            Wire(self.fields.clone()),
            self.policy.clone(),
            self.not_null.clone(),
            RemoteSource { description, is_unbounded: self.source.is_unbounded() },
        ))
    }

    fn from_form((name, Wire(fields), policy, not_null, source): Self::Form) -> Result<Self> {
        Ok(Table { policy, not_null, ..Table::new(&name, fields, Arc::new(source)) })
    }
}

/// A placeholder for a source in another process. It describes that source, and cannot be read.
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
