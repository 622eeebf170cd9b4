//! Writes rows to one receiver at a time. The receiver does not acknowledge them.

use std::marker::PhantomData;

use arrow::array::RecordBatch;
use arrow::ipc::writer::StreamWriter;
use tailrace_common::{Error, Result};
use tailrace_plan::source::Notify;

use super::endpoint::{Connections, Endpoint};
use super::{Outbound, Protocol};
use crate::api::{Moment, Prepared, Saved, Sink, Writing};
use crate::formats::FileFormat;
use crate::formats::write::encoder::Style;
use crate::formats::write::print::json_row;
use crate::runtime::cancellation::Cancellation;

/// The bytes that end an Arrow stream.
const END_OF_STREAM: [u8; 8] = [0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0];

/// Appends one row of a batch.
type Encode<'a> = Box<dyn Fn(usize, &mut Vec<u8>) -> Result<()> + 'a>;

/// A connected receiver.
struct Peer {
    outbound: Box<dyn Outbound>,
    name: String,
    /// The encoder, if all the batches go to the receiver as one Arrow stream.
    stream: Option<StreamWriter<Vec<u8>>>,
    has_sent_bytes: bool,
}

struct NetworkSink<P> {
    connections: Connections,
    style: Style,
    peer: Option<Peer>,
    is_unbounded: bool,
    notify: Notify,
    protocol: PhantomData<P>,
}

pub fn open<P: Protocol>(writing: Writing) -> Result<Box<dyn Sink>> {
    let Writing { options, schema, is_unbounded, notify, interrupt, pool, .. } = writing;
    let mut style =
        Style::of_format(options, super::format::<P>(options)?.unwrap_or(FileFormat::Json), "", schema, &pool)?;
    style.has_header &= options.flag("header")?.unwrap_or(P::MESSAGE_BYTES.is_none());
    let connections = Connections::open(&Endpoint::new(options)?, &Cancellation::after(&interrupt), &notify)?;
    let mut sink = NetworkSink::<P> { connections, style, peer: None, is_unbounded, notify, protocol: PhantomData };
    if !sink.connections.endpoint.listens {
        sink.peer = Some(sink.open_peer()?);
    }
    Ok(Box::new(sink))
}

impl<P: Protocol> NetworkSink<P> {
    /// Waits for a receiver, and sends it the header if there is one.
    fn open_peer(&self) -> Result<Peer> {
        loop {
            let stream = self.connections.next()?;
            let name = format!("the receiver at {}", stream.peer);
            let begun = P::outbound(stream).and_then(|outbound| {
                let mut peer = Peer { outbound, name: name.clone(), stream: None, has_sent_bytes: false };
                if self.style.has_header {
                    peer.send(
                        &self
                            .style
                            .printer(vec![], true)
                            .finish()
                            .map_err(|error| Error::io("write a header", error))?,
                    )?;
                } else if self.style.format == FileFormat::Arrow && P::MESSAGE_BYTES.is_none() {
                    peer.stream = Some(StreamWriter::try_new(vec![], &self.style.schema)?);
                }
                Ok(peer)
            });
            match begun {
                Err(error) if self.connections.endpoint.listens => (self.notify)(format!("{name} is cut off: {error}")),
                begun => return begun.map_err(|error| error.at(name)),
            }
        }
    }

    /// Runs a step on the receiver. If it has disconnected and the result is unbounded, the step is repeated on the
    /// next receiver.
    fn with_peer(&mut self, step: impl Fn(&mut Peer, &Style) -> Result<()>) -> Result<()> {
        loop {
            let mut peer = self.peer.take().map_or_else(|| self.open_peer(), Ok)?;
            match step(&mut peer, &self.style) {
                Ok(()) => {
                    self.peer = Some(peer);
                    return Ok(());
                }
                Err(error) if !self.is_unbounded || error.kind() != tailrace_common::ErrorKind::Io => {
                    return Err(error.at(peer.name));
                }
                Err(error) => (self.notify)(format!(
                    "{} has gone, and may have missed rows; the rest wait for another: {error}",
                    peer.name
                )),
            }
        }
    }
}

impl Peer {
    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.has_sent_bytes = true;
        self.outbound.send(bytes)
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
    fn write_stream(&mut self, batch: &RecordBatch, style: &Style, max_bytes: usize) -> Result<()> {
        let mut stream = StreamWriter::try_new(vec![], &style.schema)?;
        let rows = batch.num_rows();
        stream.write(batch)?;
        let bytes = stream.into_inner()?;
        if bytes.len() <= max_bytes {
            return self.send(&bytes);
        } else if rows <= 1 {
            return Err(Error::data(format!("a row is larger than a message's limit of {} MB", max_bytes >> 20)));
        }
        let step = (rows / (bytes.len() / max_bytes + 1)).max(1);
        let mut pieces = (0..rows).step_by(step).map(|start| batch.slice(start, step.min(rows - start)));
        pieces.try_for_each(|piece| self.write_stream(&piece, style, max_bytes))
    }

    fn close(&mut self, is_framed: bool) -> Result<()> {
        match self.stream.take() {
            Some(stream) => self.send(&[&stream.get_ref()[..], &END_OF_STREAM].concat())?,
            // A receiver does not count a connection on which no byte arrives.
            None if !(self.has_sent_bytes || is_framed) => self.send(b"\n")?,
            None => {}
        }
        self.outbound.flush().and_then(|()| self.outbound.close())
    }
}

impl<P: Protocol> Sink for NetworkSink<P> {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.with_peer(|peer, style| peer.write(batch, style, P::MESSAGE_BYTES))
    }

    fn settle(&mut self) -> Result<()> {
        if self.peer.is_some() { self.with_peer(|peer, _| peer.outbound.flush()) } else { Ok(()) }
    }

    fn prepare(&mut self, moment: Moment) -> Result<Prepared> {
        self.settle()?;
        let must_close = self.peer.is_some() || (moment == Moment::End && !self.is_unbounded);
        if moment != Moment::Checkpoint && must_close {
            let mut peer = self.peer.take().map_or_else(|| self.open_peer(), Ok)?;
            peer.close(P::MESSAGE_BYTES.is_some()).map_err(|error| error.at(peer.name))?;
        }
        Ok(Prepared { saved: Saved::default(), secure: Box::new(|| Ok(())), commit: Box::new(|| Ok(())) })
    }
}
