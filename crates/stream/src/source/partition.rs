//! A partition as the scheduler tracks it, and how an input's partitions are opened where a checkpoint left them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tailrace_common::{Error, ErrorKind, Result};
use tailrace_exec::event_time::watermark;
use tailrace_plan::source::{Acknowledge, Bookmark, KnownPartitions, Partition, PartitionKind, ScanRequest, Source};
use tailrace_plan::window::{FINAL_WATERMARK, NO_WATERMARK};

use crate::source::carry::Carry;

const START_ANEW: &str = "to go on all the same, give --allow-non-restored-state";

/// What a checkpoint stores of a partition.
#[derive(Clone, Serialize, Deserialize)]
pub struct PartitionSnapshot {
    pub name: String,
    /// The partition's number within its input, which orders its rows among those of the others.
    pub number: usize,
    pub carry: Carry,
    pub detail: Value,
    pub has_ended: bool,
}

impl PartitionSnapshot {
    /// Returns the partition's name, and the position that it had been read to.
    pub fn bookmark(&self) -> (String, Bookmark) {
        (self.name.clone(), Bookmark { position: self.carry.position, detail: self.detail.clone() })
    }
}

/// A partition's progress, as the process that reads it tells the others.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct PartitionStatus {
    pub carry: Carry,
    pub watermark: i64,
    pub is_silent: bool,
    pub is_idle: bool,
}

/// A partition of an input, with all that the scheduler knows of it.
pub struct TrackedPartition {
    pub input: usize,
    pub name: Arc<str>,
    pub kind: PartitionKind,
    pub number: usize,
    /// The process that reads the partition, and the status that the others were last sent.
    pub owner: usize,
    pub last_sent: Option<PartitionStatus>,
    /// The open partition. It is `None` while a worker reads from it, after its end, and in other processes.
    pub reader: Option<Box<dyn Partition>>,
    pub acknowledge: Option<Acknowledge>,
    pub carry: Carry,
    pub detail: Value,
    /// The watermark after the morsels that have been put in order.
    pub watermark: i64,
    /// The partition's key among those that are ready to be read. The least is read first.
    pub priority: (i64, u64),
    /// If the partition has no rows: when that was first found, and when last.
    pub silent: Option<(Instant, Instant)>,
    pub is_fetching: bool,
    /// Whether the partition has been silent for its table's `idle_timeout`.
    pub is_idle: bool,
    /// Whether the user has been told that the partition holds results back.
    pub reported: bool,
}

impl TrackedPartition {
    /// Tracks a partition that has not been read. If `is_durable` is set, its start position is recorded.
    pub fn new(input: usize, reader: Box<dyn Partition>, is_durable: bool) -> Result<TrackedPartition> {
        let start = if is_durable { reader.start()? } else { Bookmark::default() };
        let carry = Carry { position: start.position, ..Carry::default() };
        let detail = start.detail;
        let partition = TrackedPartition::unopened(
            input,
            reader.kind(),
            PartitionSnapshot { name: reader.name(), number: 0, carry, detail, has_ended: false },
        );
        Ok(TrackedPartition { acknowledge: reader.acknowledger(), reader: Some(reader), ..partition })
    }

    /// Tracks a partition from a snapshot, with no reader and no watermark.
    pub fn unopened(
        input: usize,
        kind: PartitionKind,
        PartitionSnapshot { name, number, carry, detail, .. }: PartitionSnapshot,
    ) -> TrackedPartition {
        TrackedPartition {
            input,
            name: name.into(),
            kind,
            number,
            owner: 0,
            last_sent: None,
            reader: None,
            acknowledge: None,
            carry,
            detail,
            watermark: NO_WATERMARK,
            priority: (NO_WATERMARK, 0),
            silent: None,
            is_fetching: false,
            is_idle: false,
            reported: false,
        }
    }

    /// Assigns the partition to the process whose turn it is, and returns true, if `is_shared` says that any process
    /// can read it. Otherwise the leader keeps it.
    pub fn assign(&mut self, turn: usize, is_shared: bool, processes: usize) -> bool {
        let is_dealt = is_shared && self.kind != PartitionKind::Discovery && !self.has_ended();
        self.owner = if is_dealt { turn % processes } else { 0 };
        self.reader.take_if(|_| self.owner > 0);
        is_dealt
    }

    pub fn has_ended(&self) -> bool {
        self.watermark == FINAL_WATERMARK
    }

    /// Moves the greatest time forward without a row, given the watermark's delay. Returns true if it has moved.
    pub fn raise(&mut self, greatest: i64, delay: i64) -> bool {
        let rises = greatest > self.carry.greatest;
        if rises {
            (self.carry.greatest, self.carry.greatest_line, self.watermark) = (greatest, 0, watermark(greatest, delay));
        }
        rises
    }

    pub fn save(&self) -> PartitionSnapshot {
        let name = self.name.to_string();
        PartitionSnapshot {
            name,
            number: self.number,
            carry: self.carry.clone(),
            detail: self.detail.clone(),
            has_ended: self.has_ended(),
        }
    }
}

/// Committed positions, grouped by the source that is to be told of them.
pub struct Acknowledgements(Vec<(Acknowledge, Positions)>);

type Positions = Vec<(Arc<str>, u64)>;

impl Acknowledgements {
    /// Groups partitions, each given as its acknowledger, its name and its position.
    pub fn of<'a>(partitions: impl Iterator<Item = (Option<&'a Acknowledge>, Arc<str>, u64)>) -> Acknowledgements {
        let mut all: Vec<(Acknowledge, Positions)> = vec![];
        for (acknowledge, position) in partitions.filter_map(|(known, name, position)| Some((known?, (name, position))))
        {
            match all.iter_mut().find(|(known, _)| Arc::ptr_eq(known, acknowledge)) {
                Some((_, positions)) => positions.push(position),
                None => all.push((acknowledge.clone(), vec![position])),
            }
        }
        Acknowledgements(all)
    }

    pub fn send(self) {
        self.0.into_iter().for_each(|(acknowledge, positions)| acknowledge(&positions));
    }
}

/// Opens the partitions of one input.
pub struct InputOpener<'a> {
    pub input: usize,
    pub source: &'a dyn Source,
    pub request: ScanRequest,
    /// The delay of the input's watermark, if it has one.
    pub delay: Option<i64>,
    /// The input's partitions in the checkpoint that the job resumes from, if there is one.
    pub snapshots: Option<Vec<PartitionSnapshot>>,
    /// Whether a stored position that is no longer valid may be dropped.
    pub may_drop: bool,
}

impl InputOpener<'_> {
    pub fn open(mut self) -> Result<Vec<TrackedPartition>> {
        let Some(mut snapshots) = self.snapshots.take() else {
            let partition = |(number, reader)| {
                Ok(TrackedPartition { number, ..TrackedPartition::new(self.input, reader, self.request.is_durable)? })
            };
            return self.source.open(&self.request)?.into_iter().enumerate().map(partition).collect();
        };
        let bookmarks =
            snapshots.iter().filter(|snapshot| !snapshot.has_ended).map(PartitionSnapshot::bookmark).collect();
        self.request.known = Some(Arc::new(KnownPartitions { bookmarks, is_share: false }));
        let mut numbers = snapshots.iter().map(|snapshot| snapshot.number + 1).max().unwrap_or(0)..;
        // If two snapshots have one name, the later took it over from a transient partition that had ended.
        snapshots.sort_by_key(|snapshot| snapshot.number);
        let mut snapshots: HashMap<String, PartitionSnapshot> =
            snapshots.into_iter().map(|snapshot| (snapshot.name.clone(), snapshot)).collect();
        let (mut partitions, mut appeared) = (vec![], vec![]);
        for reader in self.source.open(&self.request)? {
            match snapshots
                .remove(&reader.name())
                .filter(|snapshot| !snapshot.has_ended || reader.kind() != PartitionKind::Transient)
            {
                Some(snapshot) => partitions.push(self.resume(reader, snapshot)?),
                None => appeared.push(reader),
            }
        }
        // New partitions start at the watermark that the input had.
        let discovery = partitions
            .iter()
            .find(|partition| partition.kind == PartitionKind::Discovery)
            .map(|discovery| discovery.carry.greatest);
        let all = || {
            partitions
                .iter()
                .map(|partition| partition.carry.greatest)
                .chain(snapshots.values().map(|snapshot| snapshot.carry.greatest))
        };
        let greatest = discovery.or_else(|| all().min()).unwrap_or(NO_WATERMARK);
        for snapshot in snapshots.values().filter(|snapshot| !snapshot.has_ended) {
            let message = format!("{} was being read, and is no longer in its table", snapshot.name);
            if !(self.source.is_unbounded() || self.may_drop) {
                return Err(Error::data(message).hint(START_ANEW));
            }
            (self.request.notify)(message);
        }
        for reader in appeared {
            if !(self.source.is_unbounded()
                || (self.may_drop && partitions.iter().all(|partition| !partition.has_ended())))
            {
                (self.request.notify)(format!("{} has come since the query began, and is left out", reader.name()));
                continue;
            }
            let partition = partitions.push_mut(TrackedPartition::new(self.input, reader, true)?);
            partition.number = numbers.next().unwrap_or_default();
            if let Some(delay) = self.delay {
                partition.raise(greatest, delay);
            }
        }
        partitions.sort_by_key(|partition| partition.number);
        Ok(partitions)
    }

    fn resume(&self, mut reader: Box<dyn Partition>, snapshot: PartitionSnapshot) -> Result<TrackedPartition> {
        let PartitionSnapshot { name, number, carry, detail, has_ended } = snapshot;
        let bookmark = Bookmark { position: carry.position, detail };
        let mut partition = match reader.seek(&bookmark) {
            Err(error) if error.kind() != ErrorKind::Data => return Err(error),
            Err(error) if !(has_ended || self.may_drop) => return Err(error.hint(START_ANEW)),
            Err(error) if !has_ended => {
                (self.request.notify)(format!("{}; it is read from its start", error.message()));
                let partition = TrackedPartition::new(self.input, reader, true)?;
                TrackedPartition { carry: Carry { position: partition.carry.position, lines: 0, ..carry }, ..partition }
            }
            sought => {
                if sought.is_err() {
                    (self.request.notify)(format!("{name} has changed since it was read, and is not read again"));
                }
                TrackedPartition { carry, detail: bookmark.detail, ..TrackedPartition::new(self.input, reader, false)? }
            }
        };
        partition.number = number;
        partition.watermark = self.delay.map_or(NO_WATERMARK, |delay| watermark(partition.carry.greatest, delay));
        if has_ended {
            (partition.reader, partition.watermark) = (None, FINAL_WATERMARK);
        }
        Ok(partition)
    }
}
