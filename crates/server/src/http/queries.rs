//! Runs SQL, and sends a result in the shape that is asked for.

use std::cell::RefCell;
use std::io::{self, Write};
use std::rc::Rc;

use arrow::array::RecordBatch;
use arrow::ipc::writer::StreamWriter;
use serde_json::{Value, json};
use tailrace::door::{Outcome, Polled};
use tailrace::{Error, Format, Result, Rows};
use tailrace_connectors::Printer;

use super::reply::Reply;
use super::response::Refusal;

/// So much of a result that ends is held back, so that an early error gets its status, and a warning its header.
const HELD_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    Json,
    Csv,
    Arrow,
    Events,
}

impl Shape {
    pub fn of(format: Option<&str>) -> Result<Shape, Refusal> {
        Ok(match format {
            None | Some("json") => Shape::Json,
            Some("csv") => Shape::Csv,
            Some("arrow") => Shape::Arrow,
            Some("events") => Shape::Events,
            Some(other) => return Err(Error::unsupported(format!("a result as {other}")).into()),
        })
    }
}

/// Runs statements, and answers with what the last gives.
pub fn run(sql: &str, shape: Shape, reply: &mut Reply) -> Result<()> {
    let (mut script, mut last) = (reply.session.script(sql, &[])?, Value::Null);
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
    if shape == Shape::Events { reply.event("done", last) } else { reply.send_json(last) }
}

/// What has been written and not sent.
#[derive(Clone, Default)]
struct Written(Rc<RefCell<Vec<u8>>>);

impl Write for Written {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.borrow_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

enum Encoder {
    Text(Box<Printer<Written>>),
    Arrow(Box<StreamWriter<Written>>),
}

impl Encoder {
    /// Writes a batch, or else the end.
    fn write(&mut self, batch: Option<&RecordBatch>) -> Result<()> {
        let failure = |error| Error::io("write the results", error);
        match (self, batch) {
            (Encoder::Text(own), Some(batch)) => own.write(batch).and_then(|()| own.flush()).map_err(failure),
            (Encoder::Text(_), None) => Ok(()),
            (Encoder::Arrow(own), Some(batch)) => Ok(own.write(batch)?),
            (Encoder::Arrow(own), None) => Ok(own.finish()?),
        }
    }
}

pub fn send(mut rows: Rows, shape: Shape, reply: &mut Reply) -> Result<()> {
    let (written, is_unbounded, mut count) = (Written::default(), rows.is_unbounded(), 0);
    let text = |format| Encoder::Text(Printer::new(format, rows.schema(), written.clone()).into());
    let (content_type, mut encoder) = match shape {
        Shape::Json | Shape::Events => ("application/x-ndjson", text(Format::Json)),
        Shape::Csv => ("text/csv; charset=utf-8", text(Format::Csv)),
        Shape::Arrow => (
            "application/vnd.apache.arrow.stream",
            Encoder::Arrow(StreamWriter::try_new(written.clone(), &rows.schema())?.into()),
        ),
    };
    // A header needs no rows.
    if shape == Shape::Csv {
        encoder.write(Some(&RecordBatch::new_empty(rows.schema())))?;
    }
    loop {
        if shape == Shape::Events {
            reply.keep_up()?;
        }
        let polled = reply.check().and_then(|()| rows.poll())?;
        if let Polled::Rows(batch) = &polled {
            count += batch.num_rows();
            encoder.write(Some(batch))?;
        }
        let is_last = matches!(polled, Polled::End);
        if is_last {
            encoder.write(None)?;
        }
        if !(is_last || written.0.borrow().len() > HELD_BYTES || (is_unbounded && !rows.has_rows())) {
            continue;
        }
        match written.0.take() {
            bytes if shape != Shape::Events => reply.send(content_type, bytes, is_last)?,
            lines if lines.is_empty() => {}
            lines => reply
                .event("rows", format_args!("[{}]", String::from_utf8_lossy(&lines).trim_end().replace('\n', ",")))?,
        }
        if is_last {
            return if shape == Shape::Events {
                reply.event("done", json!({ "command": "SELECT", "rows": count }))
            } else {
                Ok(())
            };
        }
    }
}
