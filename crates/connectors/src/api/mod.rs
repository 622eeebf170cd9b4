//! What a connector implements, and what the engine tells it about a table.

mod connector;
mod description;
mod names;
mod options;
mod sink;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use arrow::datatypes::Fields;
use tailrace_common::zone::Zone;
use tailrace_common::{Error, Result};
use tailrace_plan::source::Notify;

pub use self::connector::{Connector, Destination, Readable};
pub use self::description::Description;
pub use self::names::{find_field, find_name, same_name};
pub use self::options::{Metadata, Options, Roles, is_s3_url};
pub use self::sink::{Moment, Offer, Prepared, Resumable, Saved, Sink, WriteMode, Writing, random_number};

/// What a connector is told about a table.
#[derive(Clone)]
pub struct Declaration {
    /// The table's stored columns, unless they are to be inferred.
    pub fields: Option<Fields>,
    /// The table's `WITH` clause.
    pub options: Options,
    /// The zone of TIMESTAMPTZ columns.
    pub zone: Zone,
    /// Setting this ends a wait for the first rows of a live input.
    pub interrupt: Arc<AtomicBool>,
    /// Tells the user what that wait is for.
    pub notify: Notify,
    /// Decides whether a file that the table's path leads to may be read.
    pub allows: Allows,
}

impl Declaration {
    /// Returns the declared columns, for a connector that cannot infer them.
    pub(crate) fn declared(&self) -> Result<Fields> {
        let name = self.options.get("connector").unwrap_or_default();
        let lack = || Error::query(format!("a table of the connector '{name}' needs its columns declared")).near(name);
        self.fields.clone().ok_or_else(lack)
    }
}

/// Returns true if the file at a path may be read.
pub type Allows = Arc<dyn Fn(&Path) -> bool + Send + Sync>;
