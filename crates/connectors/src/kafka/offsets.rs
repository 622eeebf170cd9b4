//! Finds the offsets at which a table starts and ends in each partition.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::KafkaResult;
use rdkafka::{Offset, TopicPartitionList};
use tailrace_common::{Error, Result};

use super::client::{BROKER_TIMEOUT, BrokerContext};
use crate::api::Options;

impl ConsumerContext for BrokerContext {}

pub type KafkaConsumer = BaseConsumer<BrokerContext>;
/// The name of a topic, and the number of one of its partitions.
pub type PartitionId = (String, i32);

/// The value of `scan.startup.mode` or `scan.bounded.mode`.
#[derive(Clone, PartialEq)]
pub enum OffsetMode {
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
            let name = format!("{stem}.{detail}");
            let mode = options.get(&format!("{stem}.mode"));
            if options.get(&name).is_some() && !mode.is_some_and(|mode| mode.eq_ignore_ascii_case(needed)) {
                return Err(Error::query(format!("the option '{name}' needs '{stem}.mode' = '{needed}'")).near(name));
            }
        }
    }
    Ok(())
}

impl OffsetMode {
    /// Returns the mode in the options that start with `stem`, which is `scan.startup` or `scan.bounded`.
    pub fn of(options: &Options, stem: &str) -> Result<Option<OffsetMode>> {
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
            Some("earliest-offset") => OffsetMode::Earliest,
            Some("latest-offset") => OffsetMode::Latest,
            Some("group-offsets") if options.get("properties.group.id").is_none() => {
                return Err(lacks("properties.group.id"));
            }
            Some("group-offsets") => OffsetMode::Group,
            Some("timestamp") => {
                let name = format!("{stem}.timestamp-millis");
                OffsetMode::Timestamp(options.count(&name)?.ok_or_else(|| lacks(&name))?.min(1 << 62) as i64)
            }
            Some(_) => {
                let name = format!("{stem}.specific-offsets");
                let cure = "write 'partition:0,offset:42;partition:1,offset:7'";
                OffsetMode::Specific(options.parsed(&name, cure, specific)?.ok_or_else(|| lacks(&name))?)
            }
        }))
    }

    /// Refuses an offset for a partition that is not there.
    pub fn check(&self, partition_ids: &[PartitionId]) -> Result<()> {
        let OffsetMode::Specific(given) = self else { return Ok(()) };
        match given.keys().filter(|named| partition_ids.iter().all(|(_, partition)| partition != *named)).min() {
            Some(named) => {
                Err(Error::query(format!("an offset is given for partition {named}, which the topic lacks")))
            }
            None => Ok(()),
        }
    }

    /// Returns the offset before which each partition ends. A partition for which this mode has none is not read at
    /// all.
    pub fn find_ends(&self, consumer: &KafkaConsumer, partition_ids: &[PartitionId]) -> Result<Vec<i64>> {
        let ends = self.find(consumer, partition_ids, *self == OffsetMode::Group)?;
        Ok(ends.into_iter().map(|end| end.unwrap_or(0)).collect())
    }

    /// Returns each partition's offset, or `None` where this mode has none.
    pub fn find(
        &self,
        consumer: &KafkaConsumer,
        partition_ids: &[PartitionId],
        has_group: bool,
    ) -> Result<Vec<Option<i64>>> {
        let list = |offset: Offset| {
            let mut list = TopicPartitionList::new();
            partition_ids
                .iter()
                .try_for_each(|(topic, partition)| list.add_partition_offset(topic, *partition, offset))
                .map(|()| list)
        };
        let at =
            |offset| retried(consumer, partition_ids, || consumer.offsets_for_times(list(offset)?, BROKER_TIMEOUT));
        let of_group = || match has_group {
            true => {
                retried(consumer, partition_ids, || consumer.committed_offsets(list(Offset::Invalid)?, BROKER_TIMEOUT))
            }
            false => Ok(vec![None; partition_ids.len()]),
        };
        let either = |first: Vec<Option<i64>>, second: Vec<Option<i64>>| {
            first.into_iter().zip(second).map(|(a, b)| a.or(b)).collect()
        };
        match self {
            _ if partition_ids.is_empty() => Ok(vec![]),
            OffsetMode::Earliest => at(Offset::Beginning),
            OffsetMode::Latest => at(Offset::End),
            OffsetMode::Group => of_group(),
            OffsetMode::Timestamp(millis) => {
                at(Offset::End).and_then(|ends| Ok(either(at(Offset::Offset(*millis))?, ends)))
            }
            OffsetMode::Specific(given) => Ok(either(
                partition_ids.iter().map(|(_, partition)| given.get(partition).copied()).collect(),
                of_group()?,
            )),
        }
    }
}

/// Retries a request for offsets, since for a moment a new partition has no leader and a new group no coordinator.
fn retried(
    consumer: &KafkaConsumer,
    partition_ids: &[PartitionId],
    ask: impl Fn() -> KafkaResult<TopicPartitionList>,
) -> Result<Vec<Option<i64>>> {
    let began = Instant::now();
    loop {
        let offsets = ask().and_then(|list| {
            let offset = |(topic, partition): &PartitionId| match list.find_partition(topic, *partition) {
                Some(entry) => entry.error().map(|()| entry.offset().to_raw().filter(|offset| *offset >= 0)),
                None => Ok(None),
            };
            partition_ids.iter().map(offset).collect()
        });
        match offsets {
            Err(_) if began.elapsed() < BROKER_TIMEOUT => std::thread::sleep(Duration::from_millis(100)),
            offsets => return offsets.map_err(|error| consumer.context().failure("get offsets from", error)),
        }
    }
}
