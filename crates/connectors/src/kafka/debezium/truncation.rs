//! Finds the keys that a truncation removes, by reading their partition again up to it.
//!
//! A changelog can only remove rows by their keys, and the event names none. Truncations are too rare to keep state
//! for.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaError;
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use tailrace_common::{Error, Result};
use tailrace_plan::source::Notify;

use super::event::Change;
use crate::api::Options;
use crate::kafka::batch::MessageBatch;
use crate::kafka::client::{self, BROKER_TIMEOUT, BrokerContext};
use crate::kafka::offsets::{KafkaConsumer, OffsetMode, PartitionId};

pub struct Truncations {
    config: ClientConfig,
    options: Options,
    notify: Notify,
    /// The offset of each partition's latest truncation. No live key is older than that.
    latest: Mutex<HashMap<PartitionId, i64>>,
}

fn refusal(cause: &str) -> Error {
    Error::data(format!("the source's table was truncated, and that cannot be applied, since {cause}"))
        .hint("empty the targets, and start again with no state, from an offset after this one")
}

impl Truncations {
    pub fn new(config: &ClientConfig, options: &Options, notify: &Notify) -> Truncations {
        Truncations {
            config: config.clone(),
            options: options.clone(),
            notify: notify.clone(),
            latest: Mutex::default(),
        }
    }

    /// Returns the keys that have a row just before a message. `changes` returns what the good messages of a batch do.
    pub fn live_keys<Key: Ord, Row>(
        &self,
        batch: &MessageBatch,
        message: usize,
        changes: impl Fn(&MessageBatch) -> Result<Vec<Change<Key, Row>>>,
    ) -> Result<BTreeSet<Key>> {
        let partition_id = &*batch.partition_id;
        let origin = batch.origin;
        let end = batch.offset(message);
        let context = BrokerContext::new(&self.options, &self.notify)?;
        let consumer: KafkaConsumer = self.config.create_with_context(context).map_err(client::config_error)?;
        let context = consumer.context();
        let (topic, partition) = partition_id;
        let metadata = context.metadata(consumer.client(), Some(topic), || {})?;
        if metadata.topics().iter().any(|topic| topic.partitions().len() > 1) {
            return Err(refusal("the topic has several partitions, and the event has no order among their rows"));
        }
        let since =
            self.latest.lock().get(partition_id).copied().filter(|latest| *latest < end).unwrap_or(0).max(origin);
        let first = OffsetMode::Earliest.find(&consumer, std::slice::from_ref(partition_id), false)?[0].unwrap_or(0);
        let mut next = since.max(first);
        let mut is_whole = first <= since;
        let mut keys = BTreeSet::new();
        let mut list = TopicPartitionList::new();
        let failure = |error| context.failure("read from", error);
        list.add_partition_offset(topic, *partition, Offset::Offset(next))
            .and_then(|()| consumer.assign(&list))
            .map_err(failure)?;
        let mut apply = |batch: &MessageBatch| {
            for change in changes(batch)? {
                match change {
                    Change::Upsert(key, _) => _ = keys.insert(key),
                    Change::Remove(key) => _ = keys.remove(&key),
                    Change::Truncate => {
                        keys.clear();
                        is_whole = true;
                    }
                }
            }
            Ok::<_, Error>(())
        };
        let new_batch = || MessageBatch::new(&batch.partition_id, origin, true, &[]);
        let mut batch = new_batch();
        let mut last_heard = Instant::now();
        while next < end {
            let message = match consumer.poll(Duration::from_millis(100)) {
                Some(Ok(message)) if message.offset() >= end => break,
                Some(Ok(message)) => message,
                Some(Err(error @ KafkaError::MessageConsumption(code))) if !client::is_transient(code) => {
                    return Err(failure(error));
                }
                _ if last_heard.elapsed() > 4 * BROKER_TIMEOUT => {
                    return Err(context.failure("read from", "it does not answer"));
                }
                _ => continue,
            };
            next = message.offset() + 1;
            last_heard = Instant::now();
            batch.push(&message);
            if batch.is_full() {
                apply(&std::mem::replace(&mut batch, new_batch()))?;
            }
        }
        apply(&batch)?;
        if !is_whole {
            return Err(refusal(&format!("the events before offset {first}, which name its rows, have expired")));
        }
        self.latest.lock().entry(partition_id.clone()).and_modify(|latest| *latest = end.max(*latest)).or_insert(end);
        Ok(keys)
    }
}
