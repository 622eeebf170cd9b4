//! Gives a follower its partitions. The leader has found them, and says which process reads each and from where.
//!
//! The follower opens their table again on a thread of its own, since that may wait for a disk or a broker.

use std::collections::{BTreeMap, HashMap};
use std::sync::mpsc::{Receiver, SyncSender, TryRecvError, sync_channel};

use serde::{Deserialize, Serialize};
use tailrace_common::panics::catch_panic;
use tailrace_common::{Error, Result, wire};
use tailrace_plan::source::{Bookmark, KnownPartitions, Next, Partition, PartitionKind, ScanRequest};

use crate::exchange::peers::Peers;
use crate::source::partition::{PartitionSnapshot, TrackedPartition};
use crate::source::scan::ScanContext;

/// A partition, its owner and its start, as the leader announces them to every process.
#[derive(Serialize, Deserialize)]
pub struct Assignment {
    input: usize,
    owner: usize,
    kind: PartitionKind,
    watermark: i64,
    #[serde(with = "wire::json")]
    snapshot: PartitionSnapshot,
}

impl Assignment {
    pub fn of(partition: &TrackedPartition) -> Assignment {
        Assignment {
            input: partition.input,
            owner: partition.owner,
            kind: partition.kind,
            watermark: partition.watermark,
            snapshot: partition.save(),
        }
    }
}

type Opened = Result<Box<dyn Partition>>;

/// Returns the partitions for a follower's scheduler, and starts to open those that this process owns.
pub fn open_assigned(all: Vec<Assignment>, scans: &[ScanContext], peers: &Peers) -> Result<Vec<TrackedPartition>> {
    let (mut partitions, mut wanted) = (vec![], BTreeMap::<usize, Vec<(PartitionSnapshot, SyncSender<Opened>)>>::new());
    for Assignment { input, owner, kind, watermark, snapshot } in all {
        let partition = partitions.push_mut(TrackedPartition {
            owner,
            watermark,
            ..TrackedPartition::unopened(input, kind, snapshot.clone())
        });
        if owner == peers.process {
            let (sender, receiver) = sync_channel(1);
            partition.reader = Some(Box::new(OpeningPartition { name: snapshot.name.clone(), receiver, reader: None }));
            wanted.entry(input).or_default().push((snapshot, sender));
        }
    }
    for (input, wanted) in wanted {
        let known = KnownPartitions {
            bookmarks: wanted.iter().map(|(snapshot, _)| snapshot.bookmark()).collect(),
            is_share: true,
        };
        let request = ScanRequest { known: Some(std::sync::Arc::new(known)), ..scans[input].request.clone() };
        let description = scans[input].table.source.description();
        let connect = peers.connect;
        let cure = format!("node {} reads it, and every node must find a table's files as node 0 does", peers.process);
        let open = move || {
            let all = catch_panic(|| connect(&description.transpose()?.unwrap_or_default())?.open(&request));
            let mut all =
                all.map(|all| HashMap::<_, _>::from_iter(all.into_iter().map(|reader| (reader.name(), reader))));
            for (PartitionSnapshot { name, carry, detail, .. }, sender) in wanted {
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
    Ok(partitions)
}

/// A partition that is being opened on another thread. Until then, it says that its rows are being fetched.
struct OpeningPartition {
    name: String,
    receiver: Receiver<Opened>,
    reader: Option<Box<dyn Partition>>,
}

impl Partition for OpeningPartition {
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
