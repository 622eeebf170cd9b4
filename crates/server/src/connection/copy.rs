//! The messages that a connection exchanges during `COPY ... FROM STDIN` and `COPY ... TO STDOUT`.

use std::cell::Cell;

use arrow::array::StringArray;
use arrow::datatypes::FieldRef;
use pgwire::messages::PgWireFrontendMessage as Request;
use pgwire::messages::copy::{CopyDone, CopyInResponse, CopyOutResponse};
use tailrace::Error;
use tailrace_common::text::postgres::binary::COPY_HEADER;

use super::Connection;
use super::results::{Cursor, Layout};
use crate::copy::{Format, Load, Options};
use crate::error::{ClientError, Result, code};
use crate::values::Writer;

impl Connection<'_> {
    /// Receives a client's rows, inserts them all at once when they end, and returns their number.
    pub fn copy_in(&mut self, table: &str, columns: &[String], options: &Options) -> Result<u64> {
        let fields = self.fields_of(table, columns)?;
        let format = i8::from(options.format == Format::Binary);
        self.wire.send(CopyInResponse::new(format, fields.len() as i16, vec![format.into(); fields.len()]))?;
        let mut load = Load::new(table, fields, options);
        loop {
            let request = self.wire.receive()?;
            self.client.check()?;
            match request {
                Request::CopyData(data) => load.take(&data.data)?,
                Request::CopyDone(_) => return Ok(self.session.insert(table, columns, load.finish()?)?),
                Request::CopyFail(failed) => {
                    return Err(ClientError::new(
                        code::CANCELLED,
                        format!("COPY from stdin failed: {}", failed.message),
                    ));
                }
                // A client may send these before it knows that its statement is a COPY.
                Request::Flush(_) | Request::Sync(_) => {}
                _ => return Err(ClientError::fatal(code::PROTOCOL_VIOLATION, "expected the data of a COPY")),
            }
        }
    }

    /// Returns the named columns of a table, or all of them if none is named.
    fn fields_of(&self, table: &str, columns: &[String]) -> Result<Vec<FieldRef>> {
        let same = |known: &str, name: &str| known.to_lowercase() == name.to_lowercase();
        let missing = |code, error: Error| ClientError::from(error.coded(code));
        let relations = self.session.relations();
        let relation = relations.iter().find(|relation| same(&relation.name, table)).ok_or_else(|| {
            let error = Error::query(format!("table \"{table}\" does not exist"));
            missing(code::NO_TABLE, error.suggest(table, relations.iter().map(|relation| &relation.name)))
        })?;
        let fields = || relation.written.iter();
        let field = |name: &String| {
            let found = fields().find(|field| field.name() == name).or(fields().find(|field| same(field.name(), name)));
            found.cloned().ok_or_else(|| {
                let error = Error::query(format!("column \"{name}\" does not exist"));
                missing(code::NO_COLUMN, error.suggest(name, fields().map(|field| field.name())))
            })
        };
        if columns.is_empty() { Ok(relation.written.to_vec()) } else { columns.iter().map(field).collect() }
    }

    /// Sends a result's rows as they are produced, and returns their number.
    pub fn copy_out(&mut self, mut cursor: Cursor, options: &Options) -> Result<u64> {
        let fields = cursor.schema.fields();
        let is_binary = options.format == Format::Binary;
        self.wire.send(CopyOutResponse::new(
            is_binary.into(),
            fields.len() as i16,
            vec![is_binary.into(); fields.len()],
        ))?;
        if options.has_header && !is_binary {
            let names: Vec<_> = fields.iter().map(|field| StringArray::from(vec![field.name().as_str()])).collect();
            let names: Vec<_> = names.iter().map(|name| Writer::new(name, false)).collect();
            self.wire.send_with(b'd', |out| options.write_line(&names, 0, out))?;
        }
        let header = Cell::new(COPY_HEADER);
        let layout = if is_binary { Layout::Tuples(&header) } else { Layout::Lines(options) };
        let count = self.send_rows(&mut cursor, None, &layout)?;
        if is_binary {
            self.wire.send_with(b'd', |out| out.extend(header.take().iter().chain(&(-1i16).to_be_bytes())))?;
        }
        self.wire.send(CopyDone::new()).map(|()| count)
    }
}
