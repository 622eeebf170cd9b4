//! The Arrow IPC messages of one connection. Columns stay in the buffer that their message came in.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::buffer::Buffer;
use arrow::datatypes::{Field, Fields, SchemaRef};
use arrow::ipc::reader::{read_dictionary, read_record_batch};
use arrow::ipc::{self, Message, root_as_message};
use tailrace_common::{Error, Result};
use tailrace_plan::source::{Decoded, Next, ScanRequest};

use super::conform::{ColumnPositions, RequestedColumns, first_number, position};
use crate::formats::infer::Hints;

/// The limit on a message, packed or unpacked, and on all of a connection's dictionaries.
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;

pub fn too_large(bytes: u64) -> Error {
    Error::data(format!("it announces a message of {bytes} bytes, and the limit is {} MB", MAX_MESSAGE_BYTES >> 20))
        .hint("send smaller batches, and check the option format")
}

fn flawed(cause: impl std::fmt::Display) -> Error {
    Error::data(format!("this is no valid Arrow stream: {}", cause.to_string().lines().next().unwrap_or_default()))
        .hint("send the IPC stream format, as pyarrow.ipc.new_stream writes it")
}

fn parse(metadata: &[u8]) -> Result<(Message<'_>, usize)> {
    let message = root_as_message(metadata).map_err(flawed)?;
    let body = usize::try_from(message.bodyLength()).ok().filter(|bytes| *bytes <= MAX_MESSAGE_BYTES);
    Ok((message, body.ok_or_else(|| too_large(message.bodyLength() as u64))?))
}

/// Returns the length of the body that follows a message's metadata.
pub fn body_bytes(metadata: &[u8]) -> Result<usize> {
    parse(metadata).map(|(_, bytes)| bytes)
}

/// Checks the lengths that a batch gives, since Arrow's reader trusts them.
fn check(batch: &ipc::RecordBatch, body: &[u8]) -> Result<()> {
    let mut unpacked = 0u64;
    for buffer in batch.buffers().iter().flatten() {
        let bytes = body.get(buffer.offset() as usize..).and_then(|rest| rest.get(..buffer.length() as usize));
        let bytes = bytes.ok_or_else(|| flawed("a column lies outside its message"))?;
        if let Some(length) = bytes.first_chunk().filter(|_| batch.compression().is_some()) {
            unpacked = unpacked.saturating_add(i64::from_le_bytes(*length).max(0) as u64);
        }
    }
    let counts = batch.nodes().into_iter().flatten().map(|node| node.length()).chain([batch.length()]);
    match counts.map(|rows| rows as u64 / 8).fold(unpacked, u64::max) {
        bytes if bytes > MAX_MESSAGE_BYTES as u64 => Err(too_large(bytes)),
        _ => Ok(()),
    }
}

pub struct Messages {
    name: String,
    fields: Fields,
    hints: Hints,
    request: Arc<ScanRequest>,
    schema: Option<SchemaRef>,
    dictionaries: HashMap<i64, ArrayRef>,
    /// How the requested columns are read. The first rows of a schema settle this.
    wanted: Option<(Arc<RequestedColumns>, Arc<ColumnPositions>)>,
    rows: u64,
}

impl Messages {
    pub fn new(name: &str, fields: Fields, hints: Hints, request: Arc<ScanRequest>) -> Messages {
        Messages {
            name: name.into(),
            fields,
            hints,
            request,
            schema: None,
            dictionaries: HashMap::new(),
            wanted: None,
            rows: 0,
        }
    }

    /// Takes whole messages. A stream may end among them, and another begin.
    pub fn take(&mut self, mut bytes: Buffer, give: &mut dyn FnMut(Next) -> Result<()>) -> Result<()> {
        let cut_short = || flawed("a message is cut short");
        while !bytes.is_empty() {
            let [0xff, 0xff, 0xff, 0xff, length @ ..] = *bytes.first_chunk::<8>().ok_or_else(cut_short)? else {
                return Err(flawed("a message does not start with its marker"));
            };
            let start = 8 + u32::from_le_bytes(length) as usize;
            let mut end = start;
            if start > 8 {
                let (message, body_bytes) = parse(bytes.get(8..start).ok_or_else(cut_short)?)?;
                end += body_bytes;
                let body = bytes.get(start..end).map(|_| bytes.slice_with_length(start, body_bytes));
                let body = body.ok_or_else(cut_short)?;
                // On some schemas and batches that make no sense, Arrow panics.
                let read = catch_unwind(AssertUnwindSafe(|| self.read(&message, &body)));
                if let Some(batch) = read.map_err(|_| flawed("a message does not fit its schema"))?? {
                    self.hand_out(batch, give)?;
                }
            }
            bytes = bytes.slice(end);
        }
        Ok(())
    }

    fn read(&mut self, message: &Message, body: &Buffer) -> Result<Option<RecordBatch>> {
        if let Some(schema) = message.header_as_schema() {
            let schema = Some(Arc::new(ipc::convert::try_fb_to_schema(schema).map_err(flawed)?));
            self.wanted.take_if(|_| schema != self.schema);
            self.schema = schema;
            self.dictionaries = HashMap::new();
            return Ok(None);
        }
        let schema = self.schema.clone().ok_or_else(|| flawed("it has no schema"))?;
        let version = message.version();
        if let Some(dictionary) = message.header_as_dictionary_batch() {
            if let Some(batch) = dictionary.data() {
                check(&batch, body)?;
            }
            read_dictionary(body, dictionary, &schema, &mut self.dictionaries, &version).map_err(flawed)?;
            let sizes = self.dictionaries.values().map(|values| values.to_data().get_slice_memory_size().unwrap_or(0));
            let bytes = sizes.sum::<usize>();
            return if bytes > MAX_MESSAGE_BYTES { Err(too_large(bytes as u64)) } else { Ok(None) };
        }
        let batch = message.header_as_record_batch().ok_or_else(|| flawed("a message holds no rows"))?;
        check(&batch, body)?;
        if batch.length() == 0 {
            return Ok(None);
        }
        let read = |columns: &[usize]| {
            read_record_batch(body, batch, schema.clone(), &self.dictionaries, Some(columns), &version).map_err(flawed)
        };
        let (_, positions) = match &mut self.wanted {
            Some(wanted) => wanted,
            none => {
                if self.fields.iter().all(|field| position(&schema, field).is_none()) {
                    return Err(Error::data("its batches have none of the table's columns"));
                }
                let typical = |field: &Field| {
                    let column = position(&schema, field).filter(|at| schema.field(*at).data_type().is_numeric())?;
                    first_number(read(&[column]).ok()?.column(0))
                };
                let wanted = RequestedColumns::new(&self.fields, None, &self.hints, &self.request, typical)?;
                let positions = wanted.find(&schema, &self.name)?;
                none.insert((wanted.into(), positions.into()))
            }
        };
        read(&positions.columns).map(Some)
    }

    fn hand_out(&mut self, batch: RecordBatch, give: &mut dyn FnMut(Next) -> Result<()>) -> Result<()> {
        let Some((wanted, positions)) = &self.wanted else { return Ok(()) };
        for start in (0..batch.num_rows()).step_by(self.request.morsel_rows) {
            let rows = batch.slice(start, self.request.morsel_rows.min(batch.num_rows() - start));
            let span = self.rows..self.rows + rows.num_rows() as u64;
            let wanted = wanted.clone();
            let positions = positions.clone();
            self.rows = span.end;
            give(Next::Morsel(Box::new(move |_| {
                Ok(Decoded { span: span.clone(), ..wanted.conform(&rows, &positions)? })
            })))?;
        }
        Ok(())
    }
}
