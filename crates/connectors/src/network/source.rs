//! Reads each connection on its own thread, as its own partition.
//!
//! An error on a connection ends only that connection. The exception is a table with the option `connections`, whose
//! result must be complete.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::sync::Arc;

use arrow::datatypes::Fields;
use parking_lot::Mutex;
use tailrace_common::{Error, Result};
use tailrace_plan::source::{Next, PartitionKind, Sampled, ScanRequest, Source};

use super::endpoint::{Connections, Endpoint};
use super::{CancellableStream, Inbound, Protocol};
use crate::api::{Declaration, Readable};
use crate::formats::columnar::Messages;
use crate::formats::infer::Hints;
use crate::formats::{FileFormat, text};
use crate::runtime::background::{self, PartitionSender};
use crate::runtime::cancellation::Cancellation;
use crate::runtime::discovery::{self, Partitions};

const MAX_CONNECTIONS: usize = 1000;

#[derive(Clone)]
struct SourceSettings {
    fields: Fields,
    endpoint: Endpoint,
    format: Option<FileFormat>,
    settings: text::TextOptions,
    hints: Hints,
    /// The number of connections after which the table ends, if it is bounded.
    connections: Option<usize>,
}

struct NetworkSource<P>(SourceSettings, PhantomData<P>);

pub fn connect<P: Protocol>(declaration: Declaration) -> Result<Readable> {
    let options = &declaration.options;
    let format = super::format::<P>(options)?;
    let fields = match format {
        Some(FileFormat::Raw) => text::raw_fields(&declaration.fields.clone().unwrap_or_default())?,
        _ => declaration.declared()?,
    };
    let count = |value: &str| value.parse().ok().filter(|count| (1..=MAX_CONNECTIONS).contains(count));
    let table = SourceSettings {
        fields: fields.clone(),
        endpoint: Endpoint::new(options)?,
        format,
        settings: text::TextOptions::new(&declaration)?,
        hints: Hints::new(options, declaration.zone)?,
        connections: options.parsed("connections", &format!("give a number from 1 to {MAX_CONNECTIONS}"), count)?,
    };
    Ok((fields, Arc::new(NetworkSource::<P>(table, PhantomData))))
}

/// How connections are assigned to partitions.
enum PartitionAssignment {
    /// Each connection takes the next of a fixed number of partitions.
    Counted(Mutex<VecDeque<PartitionSender>>),
    /// Each connection becomes a new partition, which is announced through this sender once it has a whole row.
    Found(PartitionSender),
    /// Successive connections all feed the same partition.
    Same(PartitionSender),
}

/// The state that the connections of one query share.
struct NetworkScan {
    table: SourceSettings,
    request: Arc<ScanRequest>,
    assignment: PartitionAssignment,
    cancellation: Cancellation,
}

impl<P: Protocol> Source for NetworkSource<P> {
    fn open(&self, request: &ScanRequest) -> Result<Partitions> {
        let table = self.0.clone();
        let cancellation = Cancellation::default();
        let connections = Connections::open(&table.endpoint, &cancellation, &request.notify)?;
        let (partitions, assignment) = match table.connections {
            Some(count) => {
                let cancel_on_drop = Arc::new(cancellation.cancel_on_drop());
                let sender = |number| {
                    background::partition(
                        format!("connection {number}"),
                        PartitionKind::Rows,
                        Some(cancel_on_drop.clone()),
                        request,
                    )
                };
                let (partitions, senders): (_, VecDeque<_>) = (1..=count).map(sender).unzip();
                (partitions, PartitionAssignment::Counted(senders.into()))
            }
            None if table.endpoint.listens => {
                let (discovery, sender) = discovery::new(&cancellation, request);
                (vec![discovery], PartitionAssignment::Found(sender))
            }
            None => {
                let name = table.endpoint.address.clone();
                let cancel_on_drop = Some(cancellation.cancel_on_drop().into());
                let (partition, sender) = background::partition(name, PartitionKind::Rows, cancel_on_drop, request);
                (vec![partition], PartitionAssignment::Same(sender))
            }
        };
        let scan = Arc::new(NetworkScan { table, request: request.clone().into(), assignment, cancellation });
        background::spawn("accept", move || {
            scan.accept_all::<P>(connections).unwrap_or_else(|error| scan.fail(error))
        })?;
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

impl NetworkScan {
    /// Accepts or dials connections and reads them, until the table has had all of its connections.
    fn accept_all<P: Protocol>(self: &Arc<Self>, connections: Connections) -> Result<()> {
        while connections.endpoint.listens
            || !matches!(&self.assignment, PartitionAssignment::Counted(left) if left.lock().is_empty())
        {
            let stream = connections.next()?;
            let scan = self.clone();
            let name = format!(
                "{} {}",
                if connections.endpoint.listens { "the sender at" } else { "the server at" },
                stream.peer
            );
            if !connections.endpoint.listens {
                self.serve::<P>(stream, &name);
                self.cancellation.sleep(crate::runtime::cancellation::POLL_INTERVAL);
            } else if Arc::strong_count(self) > MAX_CONNECTIONS + 2 {
                self.warn(&name, Error::data(format!("the limit is {MAX_CONNECTIONS} connections at once")));
            } else if let Err(error) = background::spawn("receive", move || scan.serve::<P>(stream, &name)) {
                self.warn("a sender", error);
            }
        }
        Ok(())
    }

    fn fail(&self, error: Error) {
        match &self.assignment {
            PartitionAssignment::Counted(left) => {
                left.lock().drain(..).for_each(|sender| sender.end(Err(error.clone())))
            }
            PartitionAssignment::Found(sender) | PartitionAssignment::Same(sender) => sender.end(Err(error)),
        }
    }

    fn warn(&self, name: &str, error: Error) {
        if !self.cancellation.is_due() {
            (self.request.notify)(format!("{name} is cut off: {error}"));
        }
    }

    fn serve<P: Protocol>(&self, stream: CancellableStream, name: &str) {
        let inbound = match P::inbound(stream, self.table.format == Some(FileFormat::Arrow)) {
            Ok(Some(inbound)) => inbound,
            Ok(None) => return,
            Err(error) if self.table.endpoint.listens => return self.warn(name, error),
            Err(error) => return self.fail(error.at(name)),
        };
        let outcome = match &self.assignment {
            PartitionAssignment::Counted(left) => {
                // A partition that had ended before a restart refuses input, and is skipped.
                let mut assignment = std::iter::from_fn(|| left.lock().pop_front());
                match assignment.find(|sender| sender.give(Ok(Next::Pending)).is_ok()) {
                    Some(sender) => return sender.end(self.read(inbound, name, &mut |next| sender.give(Ok(next)))),
                    None => Err(Error::data("the table has had all its connections")),
                }
            }
            PartitionAssignment::Same(sender) => self.read(inbound, name, &mut |next| sender.give(Ok(next))),
            PartitionAssignment::Found(discovery) => {
                let mut sender: Option<PartitionSender> = None;
                let outcome = self.read(inbound, name, &mut |next| match &sender {
                    Some(sender) => sender.give(Ok(next)),
                    None => {
                        let (partition, new_sender) =
                            background::partition(name.into(), PartitionKind::Transient, None, &self.request);
                        sender.insert(new_sender).give(Ok(next))?;
                        discovery.give(Ok(Next::Found(vec![partition])))
                    }
                });
                if let Some(sender) = sender {
                    sender.end(Ok(()));
                }
                outcome
            }
        };
        outcome.unwrap_or_else(|error| self.warn(name, error))
    }

    fn read(&self, mut inbound: Box<dyn Inbound>, name: &str, give: &mut dyn FnMut(Next) -> Result<()>) -> Result<()> {
        let SourceSettings { fields, format, settings, hints, .. } = self.table.clone();
        let request = self.request.clone();
        if format == Some(FileFormat::Arrow) {
            let mut messages = Messages::new(name, fields, hints, request);
            while let Some(bytes) = inbound.receive()? {
                messages.take(bytes, give)?;
            }
            return Ok(());
        }
        let mut text = text::Arriving::new(name, fields, settings, format, request);
        while let Some(bytes) = inbound.receive()? {
            text.take(&bytes, give)?;
        }
        text.finish(give)
    }
}
