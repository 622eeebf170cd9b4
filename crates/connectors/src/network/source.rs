//! Reads connections, each on a thread and as a partition of its own. What goes wrong on one ends only that one,
//! unless the table counts its connections, and so has a result that must be whole.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::sync::Arc;

use arrow::datatypes::Fields;
use parking_lot::Mutex;
use tailrace_common::{Error, Result};
use tailrace_plan::source::{Next, PartitionKind, Sampled, ScanRequest, Source};

use super::door::{Door, Endpoint};
use super::{Inlet, Line, Protocol};
use crate::api::{Declaration, Readable};
use crate::formats::columnar::Messages;
use crate::formats::infer::Hints;
use crate::formats::{FileFormat, text};
use crate::runtime::background::{self, PartitionSender};
use crate::runtime::cancellation::Cancellation;
use crate::runtime::discovery::{self, Partitions};

const MOST_CONNECTIONS: usize = 1000;

#[derive(Clone)]
struct Table {
    fields: Fields,
    endpoint: Endpoint,
    format: Option<FileFormat>,
    settings: text::Settings,
    hints: Hints,
    /// If it ends, after how many.
    connections: Option<usize>,
}

struct Connections<P>(Table, PhantomData<P>);

pub fn connect<P: Protocol>(declaration: Declaration) -> Result<Readable> {
    let (options, format) = (&declaration.options, super::format::<P>(&declaration.options)?);
    let fields = match format {
        Some(FileFormat::Raw) => text::raw_fields(&declaration.fields.clone().unwrap_or_default())?,
        _ => declaration.declared()?,
    };
    let count = |value: &str| value.parse().ok().filter(|count| (1..=MOST_CONNECTIONS).contains(count));
    let table = Table {
        fields: fields.clone(),
        endpoint: Endpoint::new(options)?,
        format,
        settings: text::Settings::new(&declaration)?,
        hints: Hints::new(options, declaration.zone)?,
        connections: options.parsed("connections", &format!("give a number from 1 to {MOST_CONNECTIONS}"), count)?,
    };
    Ok((fields, Arc::new(Connections::<P>(table, PhantomData))))
}

/// The partitions that connections get.
enum Seats {
    /// Each takes the next of these.
    Counted(Mutex<VecDeque<PartitionSender>>),
    /// Each is given to this scout once it has a whole row.
    Found(PartitionSender),
    /// One after the other, they feed this.
    Same(PartitionSender),
}

struct Reading {
    table: Table,
    request: Arc<ScanRequest>,
    seats: Seats,
    cancellation: Cancellation,
}

impl<P: Protocol> Source for Connections<P> {
    fn open(&self, request: &ScanRequest) -> Result<Partitions> {
        let (table, cancellation) = (self.0.clone(), Cancellation::default());
        let door = Door::open(&table.endpoint, &cancellation, &request.notify)?;
        let (partitions, seats) = match table.connections {
            Some(count) => {
                let cancel_on_drop = Arc::new(cancellation.cancel_on_drop());
                let seat = |number| {
                    background::partition(
                        format!("connection {number}"),
                        PartitionKind::Rows,
                        Some(cancel_on_drop.clone()),
                        request,
                    )
                };
                let (partitions, feeders): (_, VecDeque<_>) = (1..=count).map(seat).unzip();
                (partitions, Seats::Counted(feeders.into()))
            }
            None if table.endpoint.listens => {
                let (discovery, feeder) = discovery::new(&cancellation, request);
                (vec![discovery], Seats::Found(feeder))
            }
            None => {
                let (name, cancel_on_drop) =
                    (table.endpoint.address.clone(), Some(cancellation.cancel_on_drop().into()));
                let (partition, feeder) = background::partition(name, PartitionKind::Rows, cancel_on_drop, request);
                (vec![partition], Seats::Same(feeder))
            }
        };
        let reading = Arc::new(Reading { table, request: request.clone().into(), seats, cancellation });
        background::spawn("door", move || reading.admit::<P>(door).unwrap_or_else(|error| reading.fail(error)))?;
        Ok(partitions)
    }

    fn is_unbounded(&self) -> bool {
        self.0.connections.is_none()
    }

    fn is_outside(&self) -> bool {
        true
    }

    fn is_repeatable(&self) -> bool {
        false
    }

    fn is_text(&self) -> bool {
        self.0.format != Some(FileFormat::Arrow)
    }

    fn size_bytes(&self) -> Option<u64> {
        None
    }

    fn sampled(&self, _: usize) -> Sampled {
        self.0.hints.unit_of(None)
    }
}

impl Reading {
    fn admit<P: Protocol>(self: &Arc<Self>, door: Door) -> Result<()> {
        while door.endpoint.listens || !matches!(&self.seats, Seats::Counted(left) if left.lock().is_empty()) {
            let (line, own) = (door.next()?, self.clone());
            let name =
                format!("{} {}", if door.endpoint.listens { "the sender at" } else { "the server at" }, line.peer);
            if !door.endpoint.listens {
                self.serve::<P>(line, &name);
                self.cancellation.sleep(crate::runtime::cancellation::POLL_INTERVAL);
            } else if Arc::strong_count(self) > MOST_CONNECTIONS + 2 {
                self.warn(&name, Error::data(format!("the limit is {MOST_CONNECTIONS} connections at once")));
            } else if let Err(error) = background::spawn("receive", move || own.serve::<P>(line, &name)) {
                self.warn("a sender", error);
            }
        }
        Ok(())
    }

    fn fail(&self, error: Error) {
        match &self.seats {
            Seats::Counted(left) => left.lock().drain(..).for_each(|seat| seat.end(Err(error.clone()))),
            Seats::Found(feeder) | Seats::Same(feeder) => feeder.end(Err(error)),
        }
    }

    fn warn(&self, name: &str, error: Error) {
        if !self.cancellation.is_due() {
            (self.request.notify)(format!("{name} is cut off: {error}"));
        }
    }

    fn serve<P: Protocol>(&self, line: Line, name: &str) {
        let inlet = match P::inlet(line, self.table.format == Some(FileFormat::Arrow)) {
            Ok(Some(inlet)) => inlet,
            Ok(None) => return,
            Err(error) if self.table.endpoint.listens => return self.warn(name, error),
            Err(error) => return self.fail(error.at(name)),
        };
        let outcome = match &self.seats {
            Seats::Counted(left) => {
                // Those that had ended before a restart take nothing.
                let mut seats = std::iter::from_fn(|| left.lock().pop_front());
                match seats.find(|seat| seat.give(Ok(Next::Pending)).is_ok()) {
                    Some(seat) => return seat.end(self.read(inlet, name, &mut |next| seat.give(Ok(next)))),
                    None => Err(Error::data("the table has had all its connections")),
                }
            }
            Seats::Same(seat) => self.read(inlet, name, &mut |next| seat.give(Ok(next))),
            Seats::Found(discovery) => {
                let mut seat: Option<PartitionSender> = None;
                let outcome = self.read(inlet, name, &mut |next| match &seat {
                    Some(seat) => seat.give(Ok(next)),
                    None => {
                        let (partition, feeder) =
                            background::partition(name.into(), PartitionKind::Transient, None, &self.request);
                        seat.insert(feeder).give(Ok(next))?;
                        discovery.give(Ok(Next::Found(vec![partition])))
                    }
                });
                seat.iter().for_each(|seat| seat.end(Ok(())));
                outcome
            }
        };
        outcome.unwrap_or_else(|error| self.warn(name, error))
    }

    fn read(&self, mut inlet: Box<dyn Inlet>, name: &str, give: &mut dyn FnMut(Next) -> Result<()>) -> Result<()> {
        let (Table { fields, format, settings, hints, .. }, request) = (self.table.clone(), self.request.clone());
        if format == Some(FileFormat::Arrow) {
            let mut messages = Messages::new(name, fields, hints, request);
            while let Some(bytes) = inlet.receive()? {
                messages.take(bytes, give)?;
            }
            return Ok(());
        }
        let mut text = text::Arriving::new(name, fields, settings, format, request);
        while let Some(bytes) = inlet.receive()? {
            text.take(&bytes, give)?;
        }
        text.finish(give)
    }
}
