//! Where the rows of an `INSERT` or a `COPY` go.

use std::sync::Arc;
use tailrace_connectors::{Options, WriteMode};
use tailrace_plan::node::Plan;
use tailrace_views::Mapper;

use crate::catalog::Entry;
use crate::recovery::results_of;

/// Where a query's rows go.
pub struct Target {
    /// Queries with the same share a sink.
    pub name: String,
    /// What must stay the same of its rows for a job to be resumed.
    pub results: String,
    pub kind: TargetKind,
}

impl Target {
    pub fn new(name: &str, rows: &Plan, kind: TargetKind) -> Target {
        Target { name: name.into(), results: results_of(name, rows), kind }
    }
}

pub enum TargetKind {
    Sink(Options, WriteMode),
    /// A table or a stream.
    Stored(Arc<Entry>, Option<OnConflict>),
}

/// What becomes of a row whose key is taken.
pub enum OnConflict {
    Nothing,
    /// Makes the new row, if there is to be one, of the stored row that is there and then the one that came.
    Update(Box<Mapper>),
}
