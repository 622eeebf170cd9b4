//! Where the rows of an `INSERT` or a `COPY` go.

use std::sync::Arc;
use tailrace_connectors::{Options, WriteMode};
use tailrace_plan::node::Plan;
use tailrace_views::Mapper;

use crate::catalog::Entry;
use crate::recovery::results_of;

/// The table, stream or sink that a query's rows go to.
pub struct Target {
    /// The target's name. Queries whose targets have the same name share a sink.
    pub name: String,
    /// A description of the rows, which must stay the same for a job to be resumed.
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
    /// A stored table or a stream.
    Stored(Arc<Entry>, Option<OnConflict>),
}

/// What to do with a new row whose key the table already has.
pub enum OnConflict {
    Nothing,
    /// The mapper takes the stored row, the new one and the values of the clause's subqueries. It gives the updated
    /// row unless its condition is false.
    Update(Box<Mapper>),
}
