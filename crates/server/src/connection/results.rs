//! Sends a query's rows to the client.

use std::cell::Cell;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::datatypes::{Schema, SchemaRef};
use pgwire::messages::data::{FieldDescription, RowDescription};
use tailrace::Rows;
use tailrace::frontend::Polled;
use tailrace_common::types;
use tailrace_expr::functions::cast;

use super::Connection;
use crate::error::{ClientError, Result, code};
use crate::{copy, values};

/// The most rows that are sent between two checks of whether the statement has been cancelled.
const STEP_ROWS: usize = 4096;

/// Says which columns or parameters are binary. No entry means text, and a single entry applies to all of them.
#[derive(Clone, Default)]
pub struct Formats(Vec<bool>);

impl Formats {
    pub fn new(codes: &[i16]) -> Result<Formats> {
        match codes.iter().find(|code| !matches!(code, 0 | 1)) {
            Some(other) => Err(ClientError::new(code::PROTOCOL_VIOLATION, format!("there is no format {other}"))),
            None => Ok(Formats(codes.iter().map(|code| *code == 1).collect())),
        }
    }

    pub fn all(is_binary: bool) -> Formats {
        Formats(vec![is_binary])
    }

    /// Fails unless there is a format for each of so many values.
    pub fn check(&self, values: usize) -> Result<()> {
        match self.0.len() {
            given @ 2.. if given != values => Err(ClientError::new(
                code::PROTOCOL_VIOLATION,
                format!("{given} formats were given for {values} values"),
            )),
            _ => Ok(()),
        }
    }

    pub fn is_binary(&self, index: usize) -> bool {
        self.0.get(index).or(self.0.first()) == Some(&true)
    }
}

/// The kind of message that rows are sent in.
pub enum Layout<'a> {
    Rows(&'a Formats),
    /// `COPY` as text or CSV.
    Lines(&'a copy::Options),
    /// `COPY` in binary. Clients expect its header in the message of the first row.
    Tuples(&'a Cell<&'static [u8]>),
    Nothing,
}

/// The rows of a result that are still to be sent. Dropping the cursor cancels its query.
pub struct Cursor {
    pub schema: SchemaRef,
    pub is_unbounded: bool,
    held: Option<RecordBatch>,
    running: Option<Rows>,
}

impl Cursor {
    pub fn running(rows: Rows) -> Cursor {
        Cursor { schema: rows.schema(), is_unbounded: rows.is_unbounded(), held: None, running: Some(rows) }
    }

    pub fn known(batch: RecordBatch) -> Cursor {
        Cursor { schema: batch.schema(), is_unbounded: false, held: Some(batch), running: None }
    }

    pub fn has_ended(&self) -> bool {
        self.held.is_none() && self.running.is_none()
    }

    fn has_rows(&self) -> bool {
        self.held.is_some() || self.running.as_ref().is_some_and(Rows::has_rows)
    }

    /// Returns up to `max_rows` more rows, and waits only briefly for them.
    fn poll(&mut self, max_rows: usize) -> Result<Polled> {
        let polled = match (self.held.take(), &mut self.running) {
            (Some(batch), _) => Polled::Rows(batch),
            (None, Some(rows)) => rows.poll()?,
            (None, None) => Polled::End,
        };
        match polled {
            Polled::Rows(batch) if batch.num_rows() > max_rows => {
                self.held = Some(batch.slice(max_rows, batch.num_rows() - max_rows));
                return Ok(Polled::Rows(batch.slice(0, max_rows)));
            }
            Polled::End => self.running = None,
            _ => {}
        }
        Ok(polled)
    }
}

impl Connection<'_> {
    pub fn send_columns(&mut self, schema: &Schema, formats: &Formats) -> Result<()> {
        formats.check(schema.fields().len())?;
        let columns = schema.fields().iter().enumerate().map(|(index, field)| {
            let ty = field.data_type();
            let name = field.name().replace('\0', "");
            let oid = values::oid_of(ty);
            let format = formats.is_binary(index).into();
            FieldDescription::new(name, 0, 0, oid, values::length_of(oid), values::modifier_of(ty), format)
        });
        self.wire.send(RowDescription::new(columns.collect()))
    }

    /// Sends rows until the result ends, or up to a `limit`, and returns their number. An unbounded result stops short
    /// of its limit once it has given a row and has no more ready.
    pub fn send_rows(&mut self, cursor: &mut Cursor, limit: Option<u64>, layout: &Layout) -> Result<u64> {
        let mut sent = 0;
        while limit != Some(sent) {
            let wanted = limit.map_or(STEP_ROWS, |limit| (limit - sent).min(STEP_ROWS as u64) as usize);
            let polled = cursor.poll(wanted)?;
            // An interrupted query may end as if it were complete.
            self.client.check()?;
            let must_wait = match polled {
                Polled::Rows(batch) => {
                    self.send_batch(&batch, layout)?;
                    sent += batch.num_rows() as u64;
                    cursor.is_unbounded && !cursor.has_rows()
                }
                Polled::Idle => true,
                Polled::End => break,
            };
            if must_wait && cursor.is_unbounded && limit.is_some() && sent > 0 {
                break;
            }
            if must_wait {
                self.send_warnings()?;
                self.wire.flush()?;
            }
        }
        Ok(sent)
    }

    fn send_batch(&mut self, batch: &RecordBatch, layout: &Layout) -> Result<()> {
        let (message_type, formats) = match layout {
            Layout::Rows(formats) => (b'D', *formats),
            Layout::Lines(_) => (b'd', &Formats::all(false)),
            Layout::Tuples(_) => (b'd', &Formats::all(true)),
            Layout::Nothing => return Ok(()),
        };
        let plain = |array| {
            types::decoded(array).and_then(|array| match layout {
                Layout::Rows(_) => cast::convert(&array, &values::in_microseconds(array.data_type()), false),
                _ => Ok(array),
            })
        };
        let arrays: Vec<ArrayRef> = batch.columns().iter().map(plain).collect::<tailrace::Result<_>>()?;
        let column = |(index, array)| values::Writer::new(array, formats.is_binary(index));
        let columns: Vec<_> = arrays.iter().map(|array| array as &dyn Array).enumerate().map(column).collect();
        (0..batch.num_rows()).try_for_each(|row| {
            self.wire.send_with(message_type, |out| {
                match layout {
                    Layout::Lines(options) => return options.write_line(&columns, row, out),
                    Layout::Tuples(header) => out.extend(header.take()),
                    _ => {}
                }
                out.extend((columns.len() as i16).to_be_bytes());
                columns.iter().for_each(|column| column.write_with_length(row, out));
            })
        })
    }
}
