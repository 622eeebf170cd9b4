//! Where a table starts in each partition, and where it ends.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::KafkaResult;
use rdkafka::{Offset, TopicPartitionList};
use tailrace_common::{Error, Result};

use super::client::{Contact, PATIENCE};
use crate::api::Options;

impl ConsumerContext for Contact {}

pub type Reader = BaseConsumer<Contact>;
/// A topic, and one of its partitions.
pub type Place = (String, i32);

#[derive(Clone, PartialEq)]
pub enum Mode {
    Earliest,
    Latest,
    Group,
    Timestamp(i64),
    Specific(HashMap<i32, i64>),
}

/// Refuses a time or offsets that the table's modes would not use.
pub fn check(options: &Options) -> Result<()> {
    for stem in ["scan.startup", "scan.bounded"] {
        for (detail, needed) in [("timestamp-millis", "timestamp"), ("specific-offsets", "specific-offsets")] {
            let (name, mode) = (format!("{stem}.{detail}"), options.get(&format!("{stem}.mode")));
            if options.get(&name).is_some() && !mode.is_some_and(|mode| mode.eq_ignore_ascii_case(needed)) {
                return Err(Error::query(format!("the option '{name}' needs '{stem}.mode' = '{needed}'")).near(name));
            }
        }
    }
    Ok(())
}

impl Mode {
    /// That of `scan.startup` or of `scan.bounded`, if it is given.
    pub fn of(options: &Options, stem: &str) -> Result<Option<Mode>> {
        let first = if stem == "scan.startup" { "earliest-offset" } else { "unbounded" };
        let modes = [first, "latest-offset", "group-offsets", "timestamp", "specific-offsets"];
        let lacks =
            |name: &str| Error::query(format!("the table needs the option '{name}'")).near(format!("{stem}.mode"));
        let specific = |text: &str| {
            let pair = |pair: &str| {
                let (partition, offset) = pair.trim().strip_prefix("partition:")?.split_once(",offset:")?;
                Some((partition.trim().parse().ok()?, offset.trim().parse().ok().filter(|offset| *offset >= 0)?))
            };
            text.replace(' ', "").split(';').map(pair).collect()
        };
        Ok(Some(match options.choice(&format!("{stem}.mode"), &modes)? {
            None | Some("unbounded") => return Ok(None),
            Some("earliest-offset") => Mode::Earliest,
            Some("latest-offset") => Mode::Latest,
            Some("group-offsets") if options.get("properties.group.id").is_none() => {
                return Err(lacks("properties.group.id"));
            }
            Some("group-offsets") => Mode::Group,
            Some("timestamp") => {
                let name = format!("{stem}.timestamp-millis");
                Mode::Timestamp(options.count(&name)?.ok_or_else(|| lacks(&name))?.min(1 << 62) as i64)
            }
            Some(_) => {
                let (name, cure) =
                    (format!("{stem}.specific-offsets"), "write 'partition:0,offset:42;partition:1,offset:7'");
                Mode::Specific(options.parsed(&name, cure, specific)?.ok_or_else(|| lacks(&name))?)
            }
        }))
    }

    /// Refuses an offset for a partition that is not there.
    pub fn check(&self, places: &[Place]) -> Result<()> {
        let Mode::Specific(given) = self else { return Ok(()) };
        match given.keys().filter(|named| places.iter().all(|(_, partition)| partition != *named)).min() {
            Some(named) => {
                Err(Error::query(format!("an offset is given for partition {named}, which the topic lacks")))
            }
            None => Ok(()),
        }
    }

    /// The offset before which each partition ends. One for which this mode has none is not read at all.
    pub fn find_ends(&self, reader: &Reader, places: &[Place]) -> Result<Vec<i64>> {
        let ends = self.find(reader, places, *self == Mode::Group)?;
        Ok(ends.into_iter().map(|end| end.unwrap_or(0)).collect())
    }

    /// Each partition's offset, where this mode has one.
    pub fn find(&self, reader: &Reader, places: &[Place], has_group: bool) -> Result<Vec<Option<i64>>> {
        let list = |offset: Offset| {
            let mut list = TopicPartitionList::new();
            places
                .iter()
                .try_for_each(|(topic, partition)| list.add_partition_offset(topic, *partition, offset))
                .map(|()| list)
        };
        let at = |offset| retried(reader, places, || reader.offsets_for_times(list(offset)?, PATIENCE));
        let of_group = || match has_group {
            true => retried(reader, places, || reader.committed_offsets(list(Offset::Invalid)?, PATIENCE)),
            false => Ok(vec![None; places.len()]),
        };
        let either = |first: Vec<Option<i64>>, second: Vec<Option<i64>>| {
            first.into_iter().zip(second).map(|(a, b)| a.or(b)).collect()
        };
        match self {
            _ if places.is_empty() => Ok(vec![]),
            Mode::Earliest => at(Offset::Beginning),
            Mode::Latest => at(Offset::End),
            Mode::Group => of_group(),
            Mode::Timestamp(millis) => at(Offset::End).and_then(|ends| Ok(either(at(Offset::Offset(*millis))?, ends))),
            Mode::Specific(given) => {
                Ok(either(places.iter().map(|(_, own)| given.get(own).copied()).collect(), of_group()?))
            }
        }
    }
}

/// A partition that has just been made has no leader for a moment, and a group no coordinator.
fn retried(
    reader: &Reader,
    places: &[Place],
    ask: impl Fn() -> KafkaResult<TopicPartitionList>,
) -> Result<Vec<Option<i64>>> {
    let began = Instant::now();
    loop {
        let offsets = ask().and_then(|list| {
            let offset = |(topic, partition): &Place| match list.find_partition(topic, *partition) {
                Some(own) => own.error().map(|()| own.offset().to_raw().filter(|offset| *offset >= 0)),
                None => Ok(None),
            };
            places.iter().map(offset).collect()
        });
        match offsets {
            Err(_) if began.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(100)),
            offsets => return offsets.map_err(|error| reader.context().failure("get offsets from", error)),
        }
    }
}
