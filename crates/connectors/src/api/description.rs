//! A table as another process of a cluster is told of it, secrets and all.

use arrow::datatypes::Fields;
use serde::{Deserialize, Serialize};
use tailrace_common::zone::Zone;
use tailrace_common::{Result, wire};

use crate::api::{Declaration, Options};

#[derive(Serialize, Deserialize)]
pub struct Description {
    #[serde(with = "wire")]
    pub declared: Option<Fields>,
    #[serde(with = "wire")]
    pub inferred: Option<Fields>,
    pub options: Options,
    #[serde(with = "wire")]
    pub zone: Zone,
}

impl Declaration {
    /// A [`Source::description`].
    pub(crate) fn describe(&self, inferred: Option<Fields>) -> Result<Vec<u8>> {
        let (declared, options) = (self.fields.clone(), self.options.clone());
        wire::pack(&Description { declared, inferred, options, zone: self.zone })
    }
}
