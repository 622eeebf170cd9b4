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
use crate::query::resolver::completed;
use crate::runtime::context::StatementContext;
use crate::session::Session;
use crate::session::script::with_large_stack;

/// What messages call the file.
const NAME: &str = "the data";

struct Upload<'a> {
    file: NamedTempFile,
    format: &'a str,
}

impl<'a> Upload<'a> {
    fn new(format: &'a str, bytes: &[u8]) -> Result<Upload<'a>> {
        let file = NamedTempFile::new().and_then(|mut file| file.write_all(bytes).map(|()| file));
        Ok(Upload { file: file.map_err(|error| Error::io("write a temporary file", error))?, format })
    }

    fn path(&self) -> String {
        self.file.path().display().to_string()
    }

    /// With these columns, or else those that it is found to have. One bad row fails it all.
    fn plan(&self, fields: Option<Fields>, context: &StatementContext) -> Result<Plan> {
        let pairs = [("path", &*self.path()), ("format", self.format), ("on_error", "fail")]
            .map(|(name, value)| (name.into(), value.into()));
        let (options, zone, interrupt) = (Options::new(pairs)?, context.settings.zone, context.interrupt().clone());
        let (notify, allows) = (context.notify.clone(), std::sync::Arc::new(|_: &std::path::Path| true));
        let own = connect(Declaration { fields, options, zone, interrupt, notify, allows })?;
        let table = Table { policy: own.policy, ..Table::new(NAME, own.fields, own.source) };
        Plan::scan(if table.source.is_sampled() { completed(&table, None, context)? } else { table }.into())
            .within_limits()
    }

    fn renamed(&self, error: Error) -> Error {
        let (path, message) = (self.path(), error.message());
        let renamed = match error.kind() {
            ErrorKind::Io if message.contains(&path) => Error::data(message.replace(&path, NAME)),
            kind => Error::new(kind, message.replace(&path, NAME)).coded(error.sqlstate()),
        };
        let renamed = error.place().into_iter().fold(renamed, |renamed, place| renamed.at(place.replace(&path, NAME)));
        // The others are about options, which it cannot be given.
        error.hints().iter().filter(|hint| !hint.contains("on_error")).fold(renamed, |renamed, hint| renamed.hint(hint))
    }
}

/// The keys of all objects, if the text is objects or arrays of them. A sample could miss some.
fn keys(json: &[u8]) -> Option<Vec<String>> {
    type Object = BTreeMap<String, IgnoredAny>;
    let (json, mut keys) = (json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json), BTreeSet::new());
    if json.trim_ascii_start().starts_with(b"[") {
        keys.extend(serde_json::from_slice::<Vec<Object>>(json).ok()?.into_iter().flat_map(Object::into_keys));
    } else {
        for object in serde_json::Deserializer::from_slice(json).into_iter::<Object>() {
            keys.extend(object.ok()?.into_keys());
        }
    }
    Some(keys.into_iter().collect())
}

impl Session {
    /// Writes the rows of a file to a table or a stream. Its columns are matched by name, and none is left unused.
    pub fn upload(&self, table: &str, format: &str, bytes: &[u8]) -> Result<u64> {
        let (upload, entry) = (Upload::new(format, bytes)?, self.entry(table)?);
        let (own, keys) = (entry.columns()?, (format == "json").then(|| keys(bytes)).flatten());
        if bytes.trim_ascii().is_empty() || (keys.is_some() && !bytes.contains(&b'{')) {
            return Ok(0);
        }
        let rows = |context: &StatementContext| {
            let found =
                || Ok::<_, Error>(upload.plan(None, context)?.columns.into_iter().map(|column| column.name).collect());
            let names: Vec<String> = keys.map_or_else(found, Ok)?;
            let given = names.chunks(1).map(|name| Ok(own.positions(name)?[0])).collect::<Result<BTreeSet<_>>>()?;
            let fields: Fields = given.iter().map(|at| own.fields[*at].as_ref().clone().with_nullable(true)).collect();
            let fields = fields_in_zone(&fields, context.settings.zone);
            Ok((fields.iter().map(|field| field.name().clone()).collect(), upload.plan(Some(fields), context)?))
        };
        self.copy(table, rows).map_err(|error| upload.renamed(error))
    }

    /// JSON objects as batches, with these columns or else those that they are found to have.
    pub fn decode(&self, json: &[u8], fields: Option<Fields>) -> Result<(SchemaRef, Vec<RecordBatch>)> {
        let (upload, context, mut batches) = (Upload::new("json", json)?, self.context(NAME, &self.notifier()), vec![]);
        let decode = || {
            let plan = upload.plan(fields, &context)?;
            let own = Columns::plain(plan.fields());
            keys(json).unwrap_or_default().chunks(1).try_for_each(|name| own.positions(name).map(drop))?;
            let mut cursor = Launcher::new(&context).open(vec![plan], None)?;
            let take = |_, batch| {
                batches.push(batch);
                Ok(())
            };
            cursor.drain(take).map(|()| cursor.schema())
        };
        Ok((with_large_stack(decode).map_err(|error| upload.renamed(error))?, batches))
    }
}
