//! Writes rows to one receiver at a time. Nothing comes back to say that they have arrived.

use std::marker::PhantomData;

use arrow::array::RecordBatch;
use arrow::ipc::writer::StreamWriter;
use tailrace_common::{Error, Result};
use tailrace_plan::source::Notify;

use super::door::{Door, Endpoint};
use super::{Outlet, Protocol};
use crate::api::{Moment, Prepared, Saved, Sink, Writing};
use crate::formats::FileFormat;
use crate::formats::write::encoder::Style;
use crate::formats::write::print::json_row;
use crate::runtime::cancellation::Cancellation;

/// The bytes that end an Arrow stream.
const END_OF_STREAM: [u8; 8] = [0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0];

/// Appends one row of a batch.
type Encode<'a> = Box<dyn Fn(usize, &mut Vec<u8>) -> Result<()> + 'a>;

struct Receiver {
    outlet: Box<dyn Outlet>,
    name: String,
    /// If it gets one Arrow stream.
    stream: Option<StreamWriter<Vec<u8>>>,
    has_had_bytes: bool,
}

struct Sender<P> {
    door: Door,
    style: Style,
    receiver: Option<Receiver>,
    is_unbounded: bool,
    notify: Notify,
    protocol: PhantomData<P>,
}

pub fn open<P: Protocol>(writing: Writing) -> Result<Box<dyn Sink>> {
    let Writing { options, schema, is_unbounded, notify, interrupt, threads, .. } = writing;
    let mut style =
        Style::of_format(options, super::format::<P>(options)?.unwrap_or(FileFormat::Json), "", schema, threads)?;
    style.has_header &= options.flag("header")?.unwrap_or(P::MESSAGE_BYTES.is_none());
    let door = Door::open(&Endpoint::new(options)?, &Cancellation::after(&interrupt), &notify)?;
    let mut sender = Sender::<P> { door, style, receiver: None, is_unbounded, notify, protocol: PhantomData };
    if !sender.door.endpoint.listens {
        sender.receiver = Some(sender.meet()?);
    }
    Ok(Box::new(sender))
}

impl<P: Protocol> Sender<P> {
    /// Waits for a receiver, and sends it what comes before any row.
    fn meet(&self) -> Result<Receiver> {
        loop {
            let line = self.door.next()?;
            let name = format!("the receiver at {}", line.peer);
            let begun = P::outlet(line).and_then(|outlet| {
                let mut receiver = Receiver { outlet, name: name.clone(), stream: None, has_had_bytes: false };
                if self.style.has_header {
                    receiver.send(
                        &self
                            .style
                            .printer(vec![], true)
                            .finish()
                            .map_err(|error| Error::io("write a header", error))?,
                    )?;
                } else if self.style.format == FileFormat::Arrow && P::MESSAGE_BYTES.is_none() {
                    receiver.stream = Some(StreamWriter::try_new(vec![], &self.style.schema)?);
                }
                Ok(receiver)
            });
            match begun {
                Err(error) if self.door.endpoint.listens => (self.notify)(format!("{name} is cut off: {error}")),
                begun => return begun.map_err(|error| error.at(name)),
            }
        }
    }

    /// Does something with the receiver. If that has gone and the rows never end, it is done again with the next.
    fn with_receiver(&mut self, step: impl Fn(&mut Receiver, &Style) -> Result<()>) -> Result<()> {
        loop {
            let mut receiver = self.receiver.take().map_or_else(|| self.meet(), Ok)?;
            match step(&mut receiver, &self.style) {
                Ok(()) => {
                    self.receiver = Some(receiver);
                    return Ok(());
                }
                Err(error) if !self.is_unbounded || error.kind() != tailrace_common::ErrorKind::Io => {
                    return Err(error.at(receiver.name));
                }
                Err(error) => (self.notify)(format!(
                    "{} has gone, and may have missed rows; the rest wait for another: {error}",
                    receiver.name
                )),
            }
        }
    }
}

impl Receiver {
    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.has_had_bytes = true;
        self.outlet.send(bytes)
    }

    fn write(&mut self, batch: &RecordBatch, style: &Style, message_bytes: Option<usize>) -> Result<()> {
        if let Some(stream) = &mut self.stream {
            stream.write(batch)?;
            let bytes = std::mem::take(stream.get_mut());
            return self.send(&bytes);
        }
        let row: Encode = match style.format {
            FileFormat::Csv => Box::new(style.csv.rows(batch)),
            FileFormat::Json => {
                let object = json_row(batch, &style.schema, style.has_iso_times);
                Box::new(move |row, out| {
                    object(row, out);
                    Ok(())
                })
            }
            _ => return self.write_stream(batch, style, message_bytes.unwrap_or(usize::MAX)),
        };
        let mut bytes = vec![];
        for index in 0..batch.num_rows() {
            row(index, &mut bytes)?;
            match message_bytes {
                Some(_) => self.send(&bytes).map(|()| bytes.clear())?,
                None => bytes.push(b'\n'),
            }
        }
        if bytes.is_empty() { Ok(()) } else { self.send(&bytes) }
    }

    /// Sends a batch as a whole Arrow stream in one message, or as several if that would be too large.
    fn write_stream(&mut self, batch: &RecordBatch, style: &Style, most_bytes: usize) -> Result<()> {
        let (mut stream, rows) = (StreamWriter::try_new(vec![], &style.schema)?, batch.num_rows());
        stream.write(batch)?;
        let bytes = stream.into_inner()?;
        if bytes.len() <= most_bytes {
            return self.send(&bytes);
        } else if rows <= 1 {
            return Err(Error::data(format!("a row is larger than a message's limit of {} MB", most_bytes >> 20)));
        }
        let step = (rows / (bytes.len() / most_bytes + 1)).max(1);
        let mut pieces = (0..rows).step_by(step).map(|start| batch.slice(start, step.min(rows - start)));
        pieces.try_for_each(|piece| self.write_stream(&piece, style, most_bytes))
    }

    fn close(&mut self, is_framed: bool) -> Result<()> {
        match self.stream.take() {
            Some(stream) => self.send(&[&stream.get_ref()[..], &END_OF_STREAM].concat())?,
            // A connection that brings no byte does not count as one.
            None if !(self.has_had_bytes || is_framed) => self.send(b"\n")?,
            None => {}
        }
        self.outlet.flush().and_then(|()| self.outlet.close())
    }
}

impl<P: Protocol> Sink for Sender<P> {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.with_receiver(|receiver, style| receiver.write(batch, style, P::MESSAGE_BYTES))
    }

    fn settle(&mut self) -> Result<()> {
        if self.receiver.is_some() { self.with_receiver(|receiver, _| receiver.outlet.flush()) } else { Ok(()) }
    }

    fn prepare(&mut self, moment: Moment) -> Result<Prepared> {
        self.settle()?;
        let is_owed = self.receiver.is_some() || (moment == Moment::End && !self.is_unbounded);
        if moment != Moment::Checkpoint && is_owed {
            let mut receiver = self.receiver.take().map_or_else(|| self.meet(), Ok)?;
            receiver.close(P::MESSAGE_BYTES.is_some()).map_err(|error| error.at(receiver.name))?;
        }
        Ok(Prepared { saved: Saved::default(), secure: Box::new(|| Ok(())), commit: Box::new(|| Ok(())) })
    }
}
