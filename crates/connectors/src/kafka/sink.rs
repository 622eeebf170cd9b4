//! Writes rows to a topic: as they come, or in one transaction after each checkpoint.
//!
//! librdkafka cannot take up a transaction of an earlier process. So the messages go into the checkpoint,
//! and the transaction that sends them also sets an offset of the sink's own group to the checkpoint's
//! number. A later run fences the earlier, reads that offset, and sends them again if it is behind. If it is
//! ahead, the checkpoint is from an older copy of the state folder.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use arrow::array::*;
use arrow::datatypes::Int64Type;
use parking_lot::{Condvar, Mutex};
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::{DeliveryResult, Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, Producer, ProducerContext, ThreadedProducer};
use rdkafka::{ClientContext, Offset, TopicPartitionList};
use serde_json::json;
use tailrace_common::{Error, Result, types};
use tailrace_expr::functions::cast;

use super::client::{self, BROKER_TIMEOUT, BrokerContext};
use super::layout::{MessageLayout, MetadataKey};
use super::offsets::{KafkaConsumer, OffsetMode};
use crate::api::{Moment, Prepared, Saved, Sink, Writing};
use crate::formats::message::Encoder;

/// The sink asks for a checkpoint once this many bytes of messages are waiting for one.
const DUE_BYTES: usize = 16 << 20;
const DEFAULTS: [(&str, &str); 5] = [
    ("partitioner", "murmur2_random"),
    ("linger.ms", "1"),
    ("queue.buffering.max.kbytes", "32768"),
    ("message.timeout.ms", "0"),
    // If librdkafka 2.16 forgets its brokers while they are all away, a transaction waits for its coordinator for ever.
    ("metadata.recovery.strategy", "none"),
];

/// Tracks the messages that the brokers have not yet acknowledged.
struct Deliveries {
    context: BrokerContext,
    /// The number of such messages for each commit, and the first delivery error.
    waiting: Mutex<(BTreeMap<usize, u64>, Option<KafkaError>)>,
    answered: Condvar,
}

impl ClientContext for Deliveries {
    fn error(&self, error: KafkaError, reason: &str) {
        self.context.error(error, reason);
    }
}

impl ProducerContext for Deliveries {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult, commit: usize) {
        let (counts, failure) = &mut *self.waiting.lock();
        let count = counts.entry(commit).or_insert(1);
        *count -= 1;
        if let Err((error, _)) = result {
            failure.get_or_insert_with(|| error.clone());
        }
        if *count == 0 {
            counts.remove(&commit);
            self.answered.notify_all();
        }
    }
}

struct TopicProducer {
    topic: String,
    client: ThreadedProducer<Deliveries>,
    /// With transactions, a consumer in the group whose offset is the number of the last committed transaction.
    marker: Option<KafkaConsumer>,
    interrupt: Arc<AtomicBool>,
}

impl TopicProducer {
    fn failure(&self, cause: impl std::fmt::Display) -> Error {
        self.client.context().context.failure(&format!("write the topic {} to", self.topic), cause)
    }

    /// Returns true if a wait may end because the brokers have long been silent. A transaction never gives up: its
    /// messages are in a checkpoint that is already committed, and `STOP JOB` would forget them with it.
    fn may_give_up(&self) -> bool {
        self.marker.is_none() && self.interrupt.load(Relaxed)
    }

    /// Sends a batch of messages, whose columns are keys, values, times in microseconds, and headers.
    fn send(&self, messages: &RecordBatch, commit: usize) -> KafkaResult<()> {
        let [keys, values] = [0, 1].map(|column| messages.column(column).as_binary::<i32>());
        let times = messages.column(2).as_primitive::<Int64Type>();
        let headers = messages.column(3).as_list::<i32>();
        let waiting = &self.client.context().waiting;
        for (((key, value), time), headers) in keys.iter().zip(values).zip(times).zip(headers.iter()) {
            let mut record = BaseRecord::<[u8], [u8], _>::with_opaque_to(&self.topic, commit);
            (record.key, record.payload, record.timestamp) = (key, value, time.map(|micros| micros.div_euclid(1000)));
            record.headers = headers.map(|headers| {
                let (keys, values) = (headers.as_struct().column(0).as_string::<i32>(), headers.as_struct().column(1));
                let pairs = keys
                    .iter()
                    .zip(values.as_binary::<i32>())
                    .filter_map(|(key, value)| Some(Header { key: key?, value }));
                pairs.fold(OwnedHeaders::new(), OwnedHeaders::insert)
            });
            *waiting.lock().0.entry(commit).or_default() += 1;
            let mut since = None;
            while let Err((error, refused)) = self.client.send(record) {
                let is_stuck = since.get_or_insert_with(Instant::now).elapsed() > BROKER_TIMEOUT;
                if error.rdkafka_error_code() != Some(Code::QueueFull) || (is_stuck && self.may_give_up()) {
                    waiting.lock().0.entry(commit).and_modify(|count| *count -= 1);
                    return Err(error);
                }
                record = refused;
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(())
    }

    /// Waits until the brokers have answered for every message of a commit.
    fn wait(&self, commit: usize) -> KafkaResult<()> {
        let Deliveries { waiting, answered, .. } = &**self.client.context();
        let mut waiting = waiting.lock();
        while let Some(before) = waiting.0.get(&commit).copied().filter(|count| *count > 0) {
            let has_timed_out = answered.wait_for(&mut waiting, BROKER_TIMEOUT).timed_out();
            if has_timed_out && waiting.0.get(&commit) == Some(&before) && self.may_give_up() {
                return Err(KafkaError::MessageProduction(Code::MessageTimedOut));
            }
        }
        waiting.1.take().map_or(Ok(()), Err)
    }

    /// Sends messages in one transaction, however long the brokers are away.
    fn transact(&self, messages: &[RecordBatch], commit: usize) -> Result<()> {
        let Some(group) = self.marker.as_ref().and_then(KafkaConsumer::group_metadata).filter(|_| !messages.is_empty())
        else {
            return Ok(());
        };
        let mut offsets = TopicPartitionList::new();
        let producer = &self.client;
        offsets.add_partition_offset(&self.topic, 0, Offset::Offset(commit as i64)).map_err(Error::internal)?;
        loop {
            let sent = producer
                .begin_transaction()
                .and_then(|()| messages.iter().try_for_each(|batch| self.send(batch, commit)));
            let outcome = self.wait(commit).and(sent).and_then(|()| {
                retry_while_retriable(|| producer.send_offsets_to_transaction(&offsets, &group, BROKER_TIMEOUT))?;
                retry_while_retriable(|| producer.commit_transaction(BROKER_TIMEOUT))
            });
            let Err(error) = outcome else { return Ok(()) };
            let transient_codes = [Code::MessageTimedOut, Code::State, Code::PurgeQueue, Code::InvalidProducerEpoch];
            let is_transient = match &error {
                KafkaError::Transaction(cause) => {
                    cause.txn_requires_abort() && !cause.string().to_lowercase().contains("authoriz")
                }
                other => other.rdkafka_error_code().is_some_and(|code| transient_codes.contains(&code)),
            };
            if retry_while_retriable(|| producer.abort_transaction(BROKER_TIMEOUT)).is_err() || !is_transient {
                return Err(self.failure(error));
            }
        }
    }
}

fn retry_while_retriable(call: impl Fn() -> KafkaResult<()>) -> KafkaResult<()> {
    loop {
        match call() {
            Err(KafkaError::Transaction(error)) if error.is_retriable() => {}
            Err(KafkaError::Flush(_)) => {}
            outcome => return outcome,
        }
    }
}

struct KafkaSink {
    producer: Arc<TopicProducer>,
    /// The encoder and the columns of the key, and then those of the value.
    key: Option<(Encoder, Vec<usize>)>,
    value: (Encoder, Vec<usize>),
    metadata_columns: Vec<(usize, MetadataKey)>,
    width: usize,
    is_upsert: bool,
    /// The keys that were removed since the last instant and not upserted again, each with the order of its removal.
    removed_keys: HashMap<Vec<u8>, usize>,
    /// The messages of the next transaction.
    pending: Vec<RecordBatch>,
    pending_bytes: usize,
    /// The number of the next commit.
    commit: usize,
}

pub fn open(writing: Writing) -> Result<Box<dyn Sink>> {
    let options = writing.options;
    let topic = options.get("topic").filter(|topic| !topic.contains(';'));
    let topic =
        topic.ok_or_else(|| Error::query("a table that is written to needs the option topic, with one name"))?;
    let layout = MessageLayout::new(options, writing.schema.fields().clone())?;
    if let Some((column, _)) = layout
        .metadata_columns
        .iter()
        .find(|(_, metadata_key)| !matches!(metadata_key, MetadataKey::Timestamp | MetadataKey::Headers))
    {
        let name = layout.fields[*column].name();
        return Err(Error::query(format!("the metadata in \"{name}\" cannot be written")).hint("declare it VIRTUAL"));
    }
    let only_read = ["timestamp_format", "timestamp_unit"].into_iter().find(|name| options.get(name).is_some());
    if let Some(name) = only_read.filter(|_| !options.is_legacy) {
        return Err(
            Error::unsupported(format!("writing with the option {name}")).hint("declare another table to write")
        );
    }
    let guarantee = options.choice("sink.delivery-guarantee", &["exactly-once", "at-least-once", "none"])?;
    let has_pending = !writing.pending().is_empty();
    let is_transactional =
        has_pending || guarantee.map_or(writing.resumable.is_some(), |guarantee| guarantee == "exactly-once");
    let id = format!("{}-{}", options.get("sink.transactional-id-prefix").unwrap_or("tailrace"), writing.id());
    let mut config = client::config(options, &DEFAULTS)?;
    let marker = is_transactional.then(|| {
        let context = BrokerContext::new(options, &writing.notify)?;
        config
            .clone()
            .set("group.id", &id)
            .set("isolation.level", "read_committed")
            .create_with_context(context)
            .map_err(client::config_error)
    });
    if is_transactional {
        config.set("transactional.id", &id).remove("message.timeout.ms");
    }
    let (waiting, answered) = Default::default();
    let deliveries = Deliveries { context: BrokerContext::new(options, &writing.notify)?, waiting, answered };
    let producer =
        config.set("enable.idempotence", "true").create_with_context(deliveries).map_err(client::config_error)?;
    let interrupt = writing.interrupt.clone();
    let producer =
        Arc::new(TopicProducer { topic: topic.into(), client: producer, marker: marker.transpose()?, interrupt });
    await_topic(&producer)?;
    let encoder = |(format, columns): (crate::formats::message::Format, Vec<usize>), part: &str| {
        Ok::<_, Error>((format.encoder(&format!("{topic}-{part}"))?, columns))
    };
    let key = layout.key.map(|key| encoder(key, "key")).transpose()?;
    let value = encoder(layout.value, "value")?;
    let saved = writing.saved::<usize>()?;
    let mut last = saved.unwrap_or(0);
    if let Some(marker) = &producer.marker {
        producer.client.init_transactions(4 * BROKER_TIMEOUT).map_err(|error| producer.failure(error))?;
        let committed =
            if saved.is_some() { OffsetMode::Group.find(marker, &[(topic.into(), 0)], true)?[0] } else { None };
        let committed = committed.unwrap_or(0) as usize;
        if committed < last {
            producer.transact(writing.pending(), last)?;
        } else if committed > last {
            writing.allow_repeats(&format!("the topic {topic}"))?;
            last = committed;
        }
    }

    Ok(Box::new(KafkaSink {
        producer,
        key,
        value,
        metadata_columns: layout.metadata_columns,
        width: writing.schema.fields().len(),
        is_upsert: layout.is_changelog,
        removed_keys: HashMap::new(),
        pending: vec![],
        pending_bytes: 0,
        commit: last + 1,
    }))
}

/// Waits for the topic to exist, since a broker that creates topics on demand takes a moment to do so.
fn await_topic(producer: &TopicProducer) -> Result<()> {
    let began = Instant::now();
    loop {
        let metadata =
            producer.client.context().context.metadata(producer.client.client(), Some(&producer.topic), || {})?;
        match metadata.topics().iter().filter(|topic| topic.partitions().is_empty()).find_map(|topic| topic.error()) {
            None => return Ok(()),
            Some(code) if began.elapsed() > BROKER_TIMEOUT / 8 => return Err(producer.failure(Code::from(code))),
            Some(_) => std::thread::sleep(Duration::from_millis(100)),
        }
    }
}

impl KafkaSink {
    fn encode(rows: &RecordBatch, part: Option<&(Encoder, Vec<usize>)>) -> Result<BinaryArray> {
        let Some((encoder, columns)) = part else { return Ok(BinaryArray::new_null(rows.num_rows())) };
        let rows = rows.project(columns)?;
        let mut all = BinaryBuilder::new();
        let mut bytes = vec![];
        let encode = encoder(&rows)?;
        for row in 0..rows.num_rows() {
            bytes.clear();
            let has_message = encode(row, &mut bytes)?;
            all.append_option(has_message.then_some(&bytes));
        }
        Ok(all.finish())
    }

    /// Returns the messages for some rows, or tombstones for the keys if there are no rows.
    fn messages(&self, keys: BinaryArray, rows: Option<&RecordBatch>) -> Result<RecordBatch> {
        let count = keys.len();
        let metadata_key = |metadata_key: MetadataKey| match rows
            .zip(self.metadata_columns.iter().find(|(_, key)| *key == metadata_key))
        {
            Some((rows, (column, _))) => cast::convert(rows.column(*column), &metadata_key.data_type(), false),
            None => Ok(new_null_array(&metadata_key.data_type(), count)),
        };
        let values =
            rows.map_or(Ok(BinaryArray::new_null(count)), |rows| KafkaSink::encode(rows, Some(&self.value)))?;
        let times = types::recast(&metadata_key(MetadataKey::Timestamp)?, &arrow::datatypes::DataType::Int64)?;
        types::batch(vec![Arc::new(keys), Arc::new(values), times, metadata_key(MetadataKey::Headers)?], count)
    }

    fn take(&mut self, messages: RecordBatch) -> Result<()> {
        if self.producer.marker.is_none() {
            let failure = self.producer.client.context().waiting.lock().1.take();
            return failure
                .map_or_else(|| self.producer.send(&messages, self.commit), Err)
                .map_err(|e| self.producer.failure(e));
        }
        self.pending_bytes += messages.get_array_memory_size();
        self.pending.extend((messages.num_rows() > 0).then_some(messages));
        Ok(())
    }
}

impl Sink for KafkaSink {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let rows = batch.project(&Vec::from_iter(batch.num_columns() - self.width..batch.num_columns()))?;
        let keys = KafkaSink::encode(&rows, self.key.as_ref())?;
        if self.is_upsert && keys.null_count() > 0 {
            return Err(Error::data("a raw key is NULL, so no later message could replace its row")
                .hint("use another key.format, or COALESCE the key"));
        }
        if batch.num_columns() == self.width {
            return self.take(self.messages(keys, Some(&rows))?);
        }
        let is_upserted = BooleanArray::from_unary(batch.column(0).as_string::<i32>(), |op| op == "+");
        for (key, is_upserted) in
            keys.iter().zip(is_upserted.values()).filter_map(|(key, is_upserted)| Some((key?, is_upserted)))
        {
            let order = self.removed_keys.len();
            _ = if is_upserted { self.removed_keys.remove(key) } else { self.removed_keys.insert(key.into(), order) };
        }
        let keys = arrow::compute::filter(&keys, &is_upserted)?;
        let rows = arrow::compute::filter_record_batch(&rows, &is_upserted)?;
        self.take(self.messages(keys.as_binary().clone(), Some(&rows))?)
    }

    fn settle(&mut self) -> Result<()> {
        let mut removed_keys = Vec::from_iter(self.removed_keys.drain());
        removed_keys.sort_by_key(|(_, order)| *order);
        if removed_keys.is_empty() {
            return Ok(());
        }
        self.take(self.messages(BinaryArray::from_iter_values(removed_keys.iter().map(|(key, _)| key)), None)?)
    }

    fn is_due(&self) -> bool {
        self.pending_bytes > DUE_BYTES
    }

    fn is_full(&self) -> bool {
        self.pending_bytes > 4 * DUE_BYTES
    }

    fn prepare(&mut self, _: Moment) -> Result<Prepared> {
        self.settle()?;
        let rows = std::mem::take(&mut self.pending);
        let commit = self.commit;
        let [first, second] = [(); 2].map(|()| self.producer.clone());
        (self.commit, self.pending_bytes) = (commit + 1, 0);
        Ok(Prepared {
            saved: Saved { value: json!(commit), rows: rows.clone() },
            secure: Box::new(move || first.wait(commit).map_err(|error| first.failure(error))),
            commit: Box::new(move || second.transact(&rows, commit)),
        })
    }
}
