//! Runs the SQL of a request, and sends its result in the format that the client asked for.

use std::cell::RefCell;
use std::io::{self, Write};
use std::rc::Rc;

use arrow::array::RecordBatch;
use arrow::ipc::writer::StreamWriter;
use serde_json::{Value, json};
use tailrace::frontend::{Outcome, Polled};
use tailrace::{Error, Format, Result, Rows};
use tailrace_connectors::Printer;

use super::reply::Reply;
use super::response::Refusal;

/// So much of a bounded result is buffered, so that an early error can still set the status, and a warning a header.
const HELD_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum ResultFormat {
    Json,
    Csv,
    Arrow,
    Events,
}

impl ResultFormat {
    pub fn of(format: Option<&str>) -> Result<ResultFormat, Refusal> {
        Ok(match format {
            None | Some("json") => ResultFormat::Json,
            Some("csv") => ResultFormat::Csv,
            Some("arrow") => ResultFormat::Arrow,
            Some("events") => ResultFormat::Events,
            Some(other) => return Err(Error::unsupported(format!("a result as {other}")).into()),
        })
    }
}

/// Runs statements, and responds with the result of the last one.
pub fn run(sql: &str, shape: ResultFormat, reply: &mut Reply) -> Result<()> {
    let mut script = reply.session.script(sql, &[])?;
    let mut last = Value::Null;
    if script.is_done() {
        let hint = "curl -d @file joins lines, so that a comment takes them all; use --data-binary";
        return Err(Error::query("the body has no statement").hint(hint));
    }
    while let Some(outcome) = reply.check().map(|()| script.step())? {
        match outcome? {
            Outcome::Done { command, rows } => last = json!({ "command": command, "rows": rows }),
            Outcome::Rows(rows) if script.is_done() => {
                return reply.check_committed().and_then(|()| send(rows, shape, reply));
            }
            Outcome::Rows(rows) => rows.discard()?,
        }
    }
    reply.check_committed()?;
    if shape == ResultFormat::Events { reply.event("done", last) } else { reply.send_json(last) }
}

/// A buffer of the bytes that an encoder has written, and that have not been sent yet.
#[derive(Clone, Default)]
struct Buffer(Rc<RefCell<Vec<u8>>>);

impl Write for Buffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.borrow_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

enum Encoder {
    Text(Box<Printer<Buffer>>),
    Arrow(Box<StreamWriter<Buffer>>),
}

impl Encoder {
    /// Writes a batch. Without one, it writes the text that is held back, or the end of an Arrow stream.
    fn write(&mut self, batch: Option<&RecordBatch>) -> Result<()> {
        let failure = |error| Error::io("write the results", error);
        match (self, batch) {
            (Encoder::Text(writer), Some(batch)) => writer.write(batch).map_err(failure),
            (Encoder::Text(writer), None) => writer.flush().map_err(failure),
            (Encoder::Arrow(writer), Some(batch)) => Ok(writer.write(batch)?),
            (Encoder::Arrow(writer), None) => Ok(writer.finish()?),
        }
    }
}

pub fn send(mut rows: Rows, shape: ResultFormat, reply: &mut Reply) -> Result<()> {
    let buffer = Buffer::default();
    let is_unbounded = rows.is_unbounded();
    let mut count = 0;
    let text = |format| Encoder::Text(rows.printer(format, buffer.clone()).into());
    let (content_type, mut encoder) = match shape {
        ResultFormat::Json | ResultFormat::Events => ("application/x-ndjson", text(Format::Json)),
        ResultFormat::Csv => ("text/csv; charset=utf-8", text(Format::Csv)),
        ResultFormat::Arrow => (
            "application/vnd.apache.arrow.stream",
            Encoder::Arrow(StreamWriter::try_new(buffer.clone(), &rows.schema())?.into()),
        ),
    };
    // A CSV result has its header even if it has no rows.
    if shape == ResultFormat::Csv {
        encoder.write(Some(&RecordBatch::new_empty(rows.schema())))?;
    }
    loop {
        if shape == ResultFormat::Events {
            reply.send_pending_events()?;
        }
        let polled = reply.check().and_then(|()| rows.poll())?;
        if let Polled::Rows(batch) = &polled {
            count += batch.num_rows();
            encoder.write(Some(batch))?;
        }
        let is_last = matches!(polled, Polled::End);
        let is_waiting = is_unbounded && !rows.has_rows();
        if is_last || (is_waiting && matches!(encoder, Encoder::Text(_))) {
            encoder.write(None)?;
        }
        if !(is_last || is_waiting || buffer.0.borrow().len() > HELD_BYTES) {
            continue;
        }
        match buffer.0.take() {
            bytes if shape != ResultFormat::Events => reply.send(content_type, bytes, is_last)?,
            lines if lines.is_empty() => {}
            lines => reply
                .event("rows", format_args!("[{}]", String::from_utf8_lossy(&lines).trim_end().replace('\n', ",")))?,
        }
        if is_last {
            return if shape == ResultFormat::Events {
                reply.event("done", json!({ "command": "SELECT", "rows": count }))
            } else {
                Ok(())
            };
        }
    }
}
