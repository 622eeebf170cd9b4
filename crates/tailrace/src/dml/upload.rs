//! Rows that a client gives as the bytes of a file. They are read as that file would be.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use arrow::array::RecordBatch;
use arrow::datatypes::{Fields, SchemaRef};
use serde::de::IgnoredAny;
use tailrace_common::{Error, ErrorKind, Result};
use tailrace_connectors::{Declaration, Options, connect};
use tailrace_plan::instants::fields_in_zone;
use tailrace_plan::node::Plan;
use tailrace_plan::source::Table;
use tempfile::NamedTempFile;

use crate::catalog::Columns;
use crate::query::launcher::Launcher;
use crate::runtime::context::StatementContext;
use crate::tables::external::completed;

/// What messages call the file.
pub const NAME: &str = "the data";

/// The bytes of a file, in a temporary file.
pub struct Upload<'a> {
    file: NamedTempFile,
    format: &'a str,
    /// The keys of all objects, if the file is JSON.
    keys: Option<Vec<String>>,
    /// Whether the file is known to have no rows.
    pub is_empty: bool,
}

impl<'a> Upload<'a> {
    pub fn new(format: &'a str, bytes: &[u8]) -> Result<Upload<'a>> {
        let file = NamedTempFile::new().and_then(|mut file| file.write_all(bytes).map(|()| file));
        let file = file.map_err(|error| Error::io("write a temporary file", error))?;
        let keys = (format == "json").then(|| keys(bytes)).flatten();
        let is_empty = bytes.trim_ascii().is_empty() || (keys.is_some() && !bytes.contains(&b'{'));
        Ok(Upload { file, format, keys, is_empty })
    }

    /// Plans the file's rows for a table, and also returns the names of the table's columns that they have. Columns
    /// are matched by name, and the table must have every one.
    pub fn rows_for(&self, table: &Columns, context: &StatementContext) -> Result<(Vec<String>, Plan)> {
        let names = match &self.keys {
            Some(keys) => keys.clone(),
            None => self.plan(None, context)?.columns.into_iter().map(|column| column.name).collect(),
        };
        let given = names.chunks(1).map(|name| Ok(table.positions(name)?[0])).collect::<Result<BTreeSet<_>>>()?;
        let fields: Fields = given.iter().map(|at| table.fields[*at].as_ref().clone().with_nullable(true)).collect();
        let fields = fields_in_zone(&fields, context.settings.zone);
        Ok((fields.iter().map(|field| field.name().clone()).collect(), self.plan(Some(fields), context)?))
    }

    /// Reads the file into batches, with the columns `fields`, or else with inferred ones.
    pub fn decode(&self, fields: Option<Fields>, context: &StatementContext) -> Result<(SchemaRef, Vec<RecordBatch>)> {
        let plan = self.plan(fields, context)?;
        let columns = Columns::plain(plan.fields());
        for name in self.keys.as_deref().unwrap_or_default().chunks(1) {
            columns.positions(name)?;
        }
        let mut cursor = Launcher::new(context).open(vec![plan], None)?;
        let mut batches = vec![];
        cursor.drain(|_, batch| {
            batches.push(batch);
            Ok(())
        })?;
        Ok((cursor.schema(), batches))
    }

    fn path(&self) -> String {
        self.file.path().display().to_string()
    }

    /// Plans a scan of the file, with the columns `fields`, or else with inferred ones. One bad row fails the whole
    /// upload.
    fn plan(&self, fields: Option<Fields>, context: &StatementContext) -> Result<Plan> {
        let pairs = [("path", &*self.path()), ("format", self.format), ("on_error", "fail")]
            .map(|(name, value)| (name.into(), value.into()));
        let options = Options::new(pairs)?;
        let zone = context.settings.zone;
        let interrupt = context.interrupt().clone();
        let notify = context.notify.clone();
        let allows = std::sync::Arc::new(|_: &std::path::Path| true);
        let connection = connect(Declaration { fields, options, zone, interrupt, notify, allows })?;
        let table = Table { policy: connection.policy, ..Table::new(NAME, connection.fields, connection.source) };
        Plan::scan(if table.source.is_sampled() { completed(&table, None, context)? } else { table }.into())
            .within_limits()
    }

    /// Replaces the temporary file's path in an error with [`NAME`].
    pub fn renamed(&self, error: Error) -> Error {
        let path = self.path();
        let message = error.message();
        let renamed = match error.kind() {
            ErrorKind::Io if message.contains(&path) => Error::data(message.replace(&path, NAME)),
            kind => Error::new(kind, message.replace(&path, NAME)).coded(error.sqlstate()),
        };
        let renamed = error.place().into_iter().fold(renamed, |renamed, place| renamed.at(place.replace(&path, NAME)));
        // Hints about `on_error` are left out, since an upload takes no options.
        error.hints().iter().filter(|hint| !hint.contains("on_error")).fold(renamed, |renamed, hint| renamed.hint(hint))
    }
}

/// Returns the keys of all objects, if the text is objects or arrays of them. Inference from a sample could miss some.
fn keys(json: &[u8]) -> Option<Vec<String>> {
    type Object = BTreeMap<String, IgnoredAny>;
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    let mut keys = BTreeSet::new();
    if json.trim_ascii_start().starts_with(b"[") {
        keys.extend(serde_json::from_slice::<Vec<Object>>(json).ok()?.into_iter().flat_map(Object::into_keys));
    } else {
        for object in serde_json::Deserializer::from_slice(json).into_iter::<Object>() {
            keys.extend(object.ok()?.into_keys());
        }
    }
    Some(keys.into_iter().collect())
}
