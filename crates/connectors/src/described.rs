//! A table as another process of a cluster is told of it, secrets and all.

use std::sync::Arc;

use arrow::datatypes::Fields;
use serde::{Deserialize, Serialize};
use tailrace_common::zone::Zone;
use tailrace_common::{Result, wire};
use tailrace_plan::source::Source;

use crate::{Declaration, Options};

#[derive(Serialize, Deserialize)]
struct Description {
    #[serde(with = "wire")]
    declared: Option<Fields>,
    #[serde(with = "wire")]
    inferred: Option<Fields>,
    options: Options,
    #[serde(with = "wire")]
    zone: Zone,
}

impl Declaration {
    /// A [`Source::description`].
    pub(crate) fn describe(&self, inferred: Option<Fields>) -> Result<Vec<u8>> {
        let (declared, options) = (self.fields.clone(), self.options.clone());
        wire::pack(&Description { declared, inferred, options, zone: self.zone })
    }
}

/// The source that has a description. Whoever gave that names the partitions to read, and has checked that they may be.
pub fn connect_again(description: &[u8]) -> Result<Arc<dyn Source>> {
    let Description { declared, inferred, options, zone } = wire::unpack(description)?;
    let (interrupt, allows) = (Arc::default(), Arc::new(|_: &std::path::Path| true));
    let (connector, notify) = (options.connector()?, Arc::new(drop));
    Ok(connector.source(Declaration { fields: declared, options, zone, interrupt, notify, allows }, inferred)?.1)
}
