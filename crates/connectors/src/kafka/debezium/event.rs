//! What Debezium's events mean, whether they come as JSON or as Avro.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::json;
use tailrace_common::error::quoted;
use tailrace_common::{Error, Result};

/// The warning for a tombstone whose key cannot be read as the table's primary key.
pub const KEYLESS_TOMBSTONE: &str = "the keys of tombstones lack the PRIMARY KEY, so only delete events remove rows";

/// The value that Debezium sends for a large (TOAST) value that an update has not changed, which PostgreSQL does not
/// log.
pub const PLACEHOLDER: &str = "__debezium_unavailable_value";

/// The placeholder as JSON with no spaces, for each type of column that has one.
static PLACEHOLDERS: LazyLock<Vec<String>> = LazyLock::new(|| {
    const AS_UUID: &str = "b68a35a7-17ad-35b3-af2a-ae46edb4545a";
    let hex = String::from_iter(PLACEHOLDER.bytes().map(|byte| format!("{byte:02x}")));
    let map = json!({ PLACEHOLDER: PLACEHOLDER });
    let texts = [PLACEHOLDER.into(), STANDARD.encode(PLACEHOLDER), format!("\\x{hex}"), hex];
    let others = [json!([AS_UUID]), json!(PLACEHOLDER.as_bytes()), json!(map.to_string()), map];
    texts.iter().flat_map(|text| [json!(text), json!([text])]).chain(others).map(|form| form.to_string()).collect()
});

/// Returns true if the JSON of a value is the placeholder.
pub fn is_placeholder(json: &str) -> bool {
    let is_form = |form: &String| {
        form.bytes().eq(json.bytes().filter(|byte| json.starts_with('"') || !byte.is_ascii_whitespace()))
    };
    json.len() > PLACEHOLDER.len() && PLACEHOLDERS.iter().any(is_form)
}

/// The `op` of an event.
#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Snapshot,
    Create,
    Update,
    Delete,
    Truncate,
    /// A message that an application has put in the database's log. It changes no row.
    Message,
}

impl Operation {
    /// Fails if `op` is unknown, or if the event lacks the row before or after the change that it needs.
    pub fn parse(op: Option<&str>, has_before: bool, has_after: bool) -> Result<Operation> {
        Ok(match op {
            Some("r") if has_after => Operation::Snapshot,
            Some("c") if has_after => Operation::Create,
            Some("u") if has_after => Operation::Update,
            Some("d") if has_before => Operation::Delete,
            Some("t") => Operation::Truncate,
            Some("m") => Operation::Message,
            _ => {
                let op = op.map_or("missing".into(), |op| quoted(op.as_bytes()));
                return Err(Error::data(format!("an event whose op is {op} cannot be applied")));
            }
        })
    }

    /// Fails unless a column whose value the event lacks can keep the value that its row had. That takes an update
    /// which has not changed the row's key.
    pub fn check_keeps_value(self, has_new_key: bool, column: &str) -> Result<()> {
        if self == Operation::Update && !has_new_key {
            return Ok(());
        }
        Err(Error::data(format!("the row's key has changed, and the event lacks its \"{column}\""))
            .hint("give the source's table REPLICA IDENTITY FULL"))
    }
}

/// Returns the error for a delete event whose key is all NULL.
pub fn keyless_delete() -> Error {
    Error::data("the delete event lacks the row's key")
        .hint("declare the source's PRIMARY KEY, or give its table REPLICA IDENTITY FULL")
}

/// What an event does to its table.
pub enum Change<Key, Row = ()> {
    Remove(Key),
    Upsert(Key, Row),
    Truncate,
}
