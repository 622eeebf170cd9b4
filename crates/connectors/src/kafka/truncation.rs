//! Finds the keys that a truncation removes, by reading their partition again up to it.
//!
//! A changelog can only remove rows by their keys, and the event names none. No state is kept for so rare a thing.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaError;
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use tailrace_common::{Error, ErrorKind, Result};
use tailrace_plan::source::Notify;

use super::client::{self, Contact, PATIENCE};
use super::debezium::{Change, Events, Key, Recent};
use super::offsets::{Mode, Place, Reader};
use crate::api::Options;

pub struct Truncations {
    /// A reader of only the keys.
    events: Events,
    config: ClientConfig,
    options: Options,
    notify: Notify,
    /// The offset of the latest that each partition has had. No key is older.
    latest: Mutex<HashMap<Place, i64>>,
}

fn refusal(cause: &str) -> Error {
    Error::data(format!("the source's table was truncated, and that cannot be applied, since {cause}"))
        .hint("empty the targets, and start again with no state, from an offset after this one")
}

impl Truncations {
    pub fn new(events: Events, config: &ClientConfig, options: &Options, notify: &Notify) -> Truncations {
        Truncations {
            events,
            config: config.clone(),
            options: options.clone(),
            notify: notify.clone(),
            latest: Mutex::default(),
        }
    }

    /// The keys that have a row just before an offset, for a job that has read the partition from `origin`.
    pub fn live_keys(&self, place: &Place, origin: i64, end: i64) -> Result<BTreeSet<Key>> {
        let contact = Contact::new(&self.options, &self.notify)?;
        let reader: Reader = self.config.create_with_context(contact).map_err(client::unusable)?;
        let (contact, (topic, partition)) = (reader.context(), place);
        let metadata = contact.metadata(reader.client(), Some(topic), || {})?;
        if metadata.topics().iter().any(|topic| topic.partitions().len() > 1) {
            return Err(refusal("the topic has several partitions, and the event has no order among their rows"));
        }
        let since = self.latest.lock().get(place).copied().filter(|latest| *latest < end).unwrap_or(0).max(origin);
        let first = Mode::Earliest.find(&reader, std::slice::from_ref(place), false)?[0].unwrap_or(0);
        let (mut next, mut is_whole, mut keys) = (since.max(first), first <= since, BTreeSet::new());
        let (mut list, failure) = (TopicPartitionList::new(), |error| contact.failure("read from", error));
        list.add_partition_offset(topic, *partition, Offset::Offset(next))
            .and_then(|()| reader.assign(&list))
            .map_err(failure)?;
        let (mut recent, mut last_heard) = (Recent::default(), Instant::now());
        while next < end {
            let message = match reader.poll(Duration::from_millis(100)) {
                Some(Ok(message)) if message.offset() >= end => break,
                Some(Ok(message)) => message,
                Some(Err(error @ KafkaError::MessageConsumption(code))) if !client::is_passing(code) => {
                    return Err(failure(error));
                }
                _ if last_heard.elapsed() > 4 * PATIENCE => {
                    return Err(contact.failure("read from", "it does not answer"));
                }
                _ => continue,
            };
            (next, last_heard) = (message.offset() + 1, Instant::now());
            let changes = match self.events.read(message.key(), message.payload(), &mut recent) {
                // That message has been reported already, and has changed nothing.
                Err(error) if error.kind() == ErrorKind::Data => continue,
                changes => changes?,
            };
            for change in changes {
                match change {
                    Change::Upsert(key, _) => _ = keys.insert(key),
                    Change::Remove(key) => _ = keys.remove(&key),
                    Change::Truncate => (keys, is_whole) = (BTreeSet::new(), true),
                }
            }
        }
        if !is_whole {
            return Err(refusal(&format!("the events before offset {first}, which name its rows, have expired")));
        }
        self.latest.lock().entry(place.clone()).and_modify(|latest| *latest = end.max(*latest)).or_insert(end);
        Ok(keys)
    }
}
