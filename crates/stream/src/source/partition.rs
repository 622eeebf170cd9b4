//! A partition as its job knows it, and how an input's partitions are opened where a checkpoint left them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tailrace_common::{Error, ErrorKind, Result};
use tailrace_exec::event_time::watermark;
use tailrace_plan::source::{Acknowledge, Bookmark, KnownPartitions, Partition, PartitionKind, ScanRequest, Source};
use tailrace_plan::window::{FINAL_WATERMARK, NO_WATERMARK};

use crate::exchange::peers::Crew;
use crate::execution::Reader;
use crate::source::morsel::Carry;
use crate::source::scheduler::Standing;

const START_ANEW: &str = "to go on all the same, give --allow-non-restored-state";

/// What a checkpoint keeps of a partition.
#[derive(Clone, Serialize, Deserialize)]
pub struct Reading {
    pub name: String,
    /// Its number within its input, which orders its rows among the others'.
    pub number: usize,
    pub carry: Carry,
    pub detail: Value,
    pub has_ended: bool,
}

impl Reading {
    /// Its name, and where it had come to.
    pub fn bookmark(&self) -> (String, Bookmark) {
        (self.name.clone(), Bookmark { position: self.carry.position, detail: self.detail.clone() })
    }
}

pub struct Part {
    pub input: usize,
    pub name: Arc<str>,
    pub kind: PartitionKind,
    pub number: usize,
    /// The process that reads it, and what the others were last told of it.
    pub owner: usize,
    pub told: Option<Standing>,
    /// Absent while a worker reads from it, after its end, and in other processes.
    pub reader: Option<Box<dyn Partition>>,
    pub acknowledge: Option<Acknowledge>,
    pub carry: Carry,
    pub detail: Value,
    /// The watermark after its settled morsels.
    pub watermark: i64,
    /// Its key among the partitions that are ready.
    pub work: (i64, u64),
    /// When it was first found to have nothing, and when last.
    pub silent: Option<(Instant, Instant)>,
    pub is_fetching: bool,
    /// Whether it has been silent for its table's `idle_timeout`.
    pub is_idle: bool,
    pub reported: bool,
}

impl Part {
    /// One that has not been read. With `is_durable` it says where it starts.
    pub fn new(input: usize, reader: Box<dyn Partition>, is_durable: bool) -> Result<Part> {
        let start = if is_durable { reader.start()? } else { Bookmark::default() };
        let (carry, detail) = (Carry { position: start.position, ..Carry::default() }, start.detail);
        let part = Part::unopened(
            input,
            reader.kind(),
            Reading { name: reader.name(), number: 0, carry, detail, has_ended: false },
        );
        Ok(Part { acknowledge: reader.acknowledger(), reader: Some(reader), ..part })
    }

    /// One with no reader, and no watermark.
    pub fn unopened(input: usize, kind: PartitionKind, Reading { name, number, carry, detail, .. }: Reading) -> Part {
        Part {
            input,
            name: name.into(),
            kind,
            number,
            owner: 0,
            told: None,
            reader: None,
            acknowledge: None,
            carry,
            detail,
            watermark: NO_WATERMARK,
            work: (NO_WATERMARK, 0),
            silent: None,
            is_fetching: false,
            is_idle: false,
            reported: false,
        }
    }

    /// Gives it to the process whose turn it is, if any but the leader can read it. Says whether it has taken the turn.
    pub fn allot(&mut self, work: usize, reader: &Reader, crew: &Crew) -> bool {
        let is_dealt = reader.is_shared && self.kind != PartitionKind::Discovery && !self.has_ended();
        self.owner = if is_dealt { work % crew.processes } else { 0 };
        self.reader.take_if(|_| self.owner > 0);
        is_dealt
    }

    pub fn has_ended(&self) -> bool {
        self.watermark == FINAL_WATERMARK
    }

    /// Moves its greatest time on with no row, given its watermark's delay. Says whether it has moved.
    pub fn raise(&mut self, greatest: i64, delay: i64) -> bool {
        let rises = greatest > self.carry.greatest;
        if rises {
            (self.carry.greatest, self.carry.greatest_line, self.watermark) = (greatest, 0, watermark(greatest, delay));
        }
        rises
    }

    pub fn save(&self) -> Reading {
        let (name, carry, detail) = (self.name.to_string(), self.carry.clone(), self.detail.clone());
        Reading { name, number: self.number, carry, detail, has_ended: self.has_ended() }
    }
}

/// Positions that sources are to be told of.
pub struct Receipts(Vec<(Acknowledge, Positions)>);

type Positions = Vec<(Arc<str>, u64)>;

impl Receipts {
    /// Given each partition's acknowledger, name and position.
    pub fn of<'a>(parts: impl Iterator<Item = (Option<&'a Acknowledge>, Arc<str>, u64)>) -> Receipts {
        let mut all: Vec<(Acknowledge, Positions)> = vec![];
        for (acknowledge, position) in parts.filter_map(|(own, name, position)| Some((own?, (name, position)))) {
            match all.iter_mut().find(|(own, _)| Arc::ptr_eq(own, acknowledge)) {
                Some((_, positions)) => positions.push(position),
                None => all.push((acknowledge.clone(), vec![position])),
            }
        }
        Receipts(all)
    }

    pub fn send(self) {
        self.0.into_iter().for_each(|(acknowledge, positions)| acknowledge(&positions));
    }
}

/// How an input is opened.
pub struct Opening<'a> {
    pub input: usize,
    pub source: &'a dyn Source,
    pub request: ScanRequest,
    /// Its watermark's delay, if it has one.
    pub delay: Option<i64>,
    /// Its partitions in the checkpoint that it carries on from, with their times as this job counts them.
    pub readings: Option<Vec<Reading>>,
    /// Whether a position that is of no more use may be dropped.
    pub may_drop: bool,
}

impl Opening<'_> {
    pub fn open(mut self) -> Result<Vec<Part>> {
        let Some(mut readings) = self.readings.take() else {
            let part =
                |(number, reader)| Ok(Part { number, ..Part::new(self.input, reader, self.request.is_durable)? });
            return self.source.open(&self.request)?.into_iter().enumerate().map(part).collect();
        };
        let bookmarks = readings.iter().filter(|reading| !reading.has_ended).map(Reading::bookmark).collect();
        self.request.known = Some(Arc::new(KnownPartitions { bookmarks, is_share: false }));
        let mut numbers = readings.iter().map(|own| own.number + 1).max().unwrap_or(0)..;
        // Of two with one name, the later has taken it from a transient one that had ended.
        readings.sort_by_key(|reading| reading.number);
        let mut readings: HashMap<String, Reading> = readings.into_iter().map(|own| (own.name.clone(), own)).collect();
        let (mut parts, mut appeared) = (vec![], vec![]);
        for reader in self.source.open(&self.request)? {
            match readings
                .remove(&reader.name())
                .filter(|reading| !reading.has_ended || reader.kind() != PartitionKind::Transient)
            {
                Some(reading) => parts.push(self.resume(reader, reading)?),
                None => appeared.push(reader),
            }
        }
        // They start at the watermark that the input had.
        let scout = parts.iter().find(|part| part.kind == PartitionKind::Discovery).map(|scout| scout.carry.greatest);
        let all =
            || parts.iter().map(|part| part.carry.greatest).chain(readings.values().map(|own| own.carry.greatest));
        let greatest = scout.or_else(|| all().min()).unwrap_or(NO_WATERMARK);
        for reading in readings.values().filter(|reading| !reading.has_ended) {
            let message = format!("{} was being read, and is no longer in its table", reading.name);
            if !(self.source.is_unbounded() || self.may_drop) {
                return Err(Error::data(message).hint(START_ANEW));
            }
            (self.request.notify)(message);
        }
        for reader in appeared {
            if !(self.source.is_unbounded() || (self.may_drop && parts.iter().all(|part| !part.has_ended()))) {
                (self.request.notify)(format!("{} has come since the query began, and is left out", reader.name()));
                continue;
            }
            let part = parts.push_mut(Part::new(self.input, reader, true)?);
            part.number = numbers.next().unwrap_or_default();
            self.delay.into_iter().for_each(|delay| _ = part.raise(greatest, delay));
        }
        parts.sort_by_key(|part| part.number);
        Ok(parts)
    }

    fn resume(&self, mut reader: Box<dyn Partition>, reading: Reading) -> Result<Part> {
        let Reading { name, number, carry, detail, has_ended } = reading;
        let bookmark = Bookmark { position: carry.position, detail };
        let mut part = match reader.seek(&bookmark) {
            Err(error) if error.kind() != ErrorKind::Data => return Err(error),
            Err(error) if !(has_ended || self.may_drop) => return Err(error.hint(START_ANEW)),
            Err(error) if !has_ended => {
                (self.request.notify)(format!("{}; it is read from its start", error.message()));
                let part = Part::new(self.input, reader, true)?;
                Part { carry: Carry { position: part.carry.position, lines: 0, ..carry }, ..part }
            }
            sought => {
                if sought.is_err() {
                    (self.request.notify)(format!("{name} has changed since it was read, and is not read again"));
                }
                Part { carry, detail: bookmark.detail, ..Part::new(self.input, reader, false)? }
            }
        };
        part.number = number;
        part.watermark = self.delay.map_or(NO_WATERMARK, |delay| watermark(part.carry.greatest, delay));
        if has_ended {
            (part.reader, part.watermark) = (None, FINAL_WATERMARK);
        }
        Ok(part)
    }
}
