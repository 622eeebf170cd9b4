//! The form in which a table is sent to another process of a cluster. It includes the table's secrets.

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
    /// Returns the table's [`description`](tailrace_plan::source::Source::description).
    pub(crate) fn describe(&self, inferred: Option<Fields>) -> Result<Vec<u8>> {
        let declared = self.fields.clone();
        let options = self.options.clone();
        wire::pack(&Description { declared, inferred, options, zone: self.zone })
    }
}
