//! How a follower comes by its partitions. The leader has found them, and says where each starts.
//!
//! The follower opens their table again, on a thread, since that may wait for a disk or a broker.

use std::collections::{BTreeMap, HashMap};
use std::sync::mpsc::{Receiver, SyncSender, TryRecvError, sync_channel};

use serde::{Deserialize, Serialize};
use tailrace_common::{Error, Result, wire};
use tailrace_exec::panics::catch_panic;
use tailrace_plan::source::{Bookmark, KnownPartitions, Next, Partition, PartitionKind, ScanRequest};

use super::Crew;
use crate::execution::Reader;
use crate::source::partition::{Part, Reading};

/// A partition, as every process is told of it.
#[derive(Serialize, Deserialize)]
pub struct Allotted {
    input: usize,
    owner: usize,
    kind: PartitionKind,
    watermark: i64,
    #[serde(with = "wire::json")]
    reading: Reading,
}

impl Allotted {
    pub fn of(part: &Part) -> Allotted {
        Allotted {
            input: part.input,
            owner: part.owner,
            kind: part.kind,
            watermark: part.watermark,
            reading: part.save(),
        }
    }
}

type Opened = Result<Box<dyn Partition>>;

/// The parts of a follower's feed. Those that are its own have a reader.
pub fn adopt(all: Vec<Allotted>, readers: &[Reader], crew: &Crew) -> Result<Vec<Part>> {
    let (mut parts, mut wanted) = (vec![], BTreeMap::<usize, Vec<(Reading, SyncSender<Opened>)>>::new());
    for Allotted { input, owner, kind, watermark, reading } in all {
        let part = parts.push_mut(Part { owner, watermark, ..Part::unopened(input, kind, reading.clone()) });
        if owner == crew.process {
            let (sender, receiver) = sync_channel(1);
            part.reader = Some(Box::new(Coming { name: reading.name.clone(), receiver, reader: None }));
            wanted.entry(input).or_default().push((reading, sender));
        }
    }
    for (input, wanted) in wanted {
        let known = KnownPartitions {
            bookmarks: wanted.iter().map(|(reading, _)| reading.bookmark()).collect(),
            is_share: true,
        };
        let request = ScanRequest { known: Some(std::sync::Arc::new(known)), ..readers[input].request.clone() };
        let (description, connect) = (readers[input].table.source.description(), crew.connect);
        let cure = format!("node {} reads it, and every node must find a table's files as node 0 does", crew.process);
        let open = move || {
            let all = catch_panic(|| connect(&description.transpose()?.unwrap_or_default())?.open(&request));
            let mut all = all.map(|all| HashMap::<_, _>::from_iter(all.into_iter().map(|own| (own.name(), own))));
            for (Reading { name, carry, detail, .. }, sender) in wanted {
                let reader = all.as_mut().map_err(|error| error.clone()).and_then(|all| {
                    let mut reader = all.remove(&name).ok_or_else(|| Error::data("it is not there"))?;
                    catch_panic(|| reader.seek(&Bookmark { position: carry.position, detail })).map(|()| reader)
                });
                let _ = sender.send(reader.map_err(|error| error.hint(&cure)));
            }
            (request.wake)();
        };
        let thread = std::thread::Builder::new().name("tailrace-open".into()).spawn(open);
        thread.map_err(|error| Error::io("start a thread", error))?;
    }
    Ok(parts)
}

/// A partition whose rows are on their way until it has been opened.
struct Coming {
    name: String,
    receiver: Receiver<Opened>,
    reader: Option<Box<dyn Partition>>,
}

impl Partition for Coming {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn next(&mut self) -> Result<Next> {
        match &mut self.reader {
            Some(reader) => reader.next(),
            None => match self.receiver.try_recv() {
                Ok(opened) => self.reader.insert(opened?).next(),
                Err(TryRecvError::Empty) => Ok(Next::Fetching),
                Err(TryRecvError::Disconnected) => Err(Error::internal("a partition was never opened")),
            },
        }
    }

    fn seek(&mut self, _: &Bookmark) -> Result<()> {
        Err(Error::internal("a partition is moved twice"))
    }
}
