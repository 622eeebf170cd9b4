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

use super::client::{self, Contact, PATIENCE};
use super::offsets::{Mode, Reader};
use super::shape::{Fact, Shape};
use crate::api::{Moment, Prepared, Saved, Sink, Writing};
use crate::formats::message::Encoder;

/// With this much waiting for a checkpoint, one is asked for.
const DUE_BYTES: usize = 16 << 20;
const DEFAULTS: [(&str, &str); 5] = [
    ("partitioner", "murmur2_random"),
    ("linger.ms", "1"),
    ("queue.buffering.max.kbytes", "32768"),
    ("message.timeout.ms", "0"),
    // If librdkafka 2.16 forgets its brokers while they are all away, a transaction waits for its coordinator for ever.
    ("metadata.recovery.strategy", "none"),
];

/// Counts the messages that have had no answer, by the commit that they are part of.
struct Deliveries {
    contact: Contact,
    waiting: Mutex<(BTreeMap<usize, u64>, Option<KafkaError>)>,
    answered: Condvar,
}

impl ClientContext for Deliveries {
    fn error(&self, error: KafkaError, reason: &str) {
        self.contact.error(error, reason);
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

struct Outlet {
    topic: String,
    producer: ThreadedProducer<Deliveries>,
    /// For transactions, a member of the group whose offset says which was the last.
    marker: Option<Reader>,
    interrupt: Arc<AtomicBool>,
}

impl Outlet {
    fn failure(&self, cause: impl std::fmt::Display) -> Error {
        self.producer.context().contact.failure(&format!("write the topic {} to", self.topic), cause)
    }

    /// Whether a wait ends when the brokers have long been silent. That of a transaction never does: its messages are
    /// in a checkpoint that counts already, and `STOP JOB` would forget them with it.
    fn may_give_up(&self) -> bool {
        self.marker.is_none() && self.interrupt.load(Relaxed)
    }

    /// Sends messages: keys, values, times in microseconds, and headers.
    fn send(&self, messages: &RecordBatch, commit: usize) -> KafkaResult<()> {
        let [keys, values] = [0, 1].map(|column| messages.column(column).as_binary::<i32>());
        let (times, headers) = (messages.column(2).as_primitive::<Int64Type>(), messages.column(3).as_list::<i32>());
        let waiting = &self.producer.context().waiting;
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
            while let Err((error, refused)) = self.producer.send(record) {
                let is_stuck = since.get_or_insert_with(Instant::now).elapsed() > PATIENCE;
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

    /// Waits until the messages of a commit have all had their answers.
    fn wait(&self, commit: usize) -> KafkaResult<()> {
        let Deliveries { waiting, answered, .. } = &**self.producer.context();
        let mut waiting = waiting.lock();
        while let Some(before) = waiting.0.get(&commit).copied().filter(|count| *count > 0) {
            let has_timed_out = answered.wait_for(&mut waiting, PATIENCE).timed_out();
            if has_timed_out && waiting.0.get(&commit) == Some(&before) && self.may_give_up() {
                return Err(KafkaError::MessageProduction(Code::MessageTimedOut));
            }
        }
        waiting.1.take().map_or(Ok(()), Err)
    }

    /// Sends messages in one transaction, however long the brokers are away.
    fn transact(&self, messages: &[RecordBatch], commit: usize) -> Result<()> {
        let Some(group) = self.marker.as_ref().and_then(Reader::group_metadata).filter(|_| !messages.is_empty()) else {
            return Ok(());
        };
        let (mut offsets, producer) = (TopicPartitionList::new(), &self.producer);
        offsets.add_partition_offset(&self.topic, 0, Offset::Offset(commit as i64)).map_err(Error::internal)?;
        loop {
            let sent =
                producer.begin_transaction().and_then(|()| messages.iter().try_for_each(|own| self.send(own, commit)));
            let outcome = self.wait(commit).and(sent).and_then(|()| {
                patiently(|| producer.send_offsets_to_transaction(&offsets, &group, PATIENCE))?;
                patiently(|| producer.commit_transaction(PATIENCE))
            });
            let Err(error) = outcome else { return Ok(()) };
            let passes = [Code::MessageTimedOut, Code::State, Code::PurgeQueue, Code::InvalidProducerEpoch];
            let may_pass = match &error {
                KafkaError::Transaction(own) => {
                    own.txn_requires_abort() && !own.string().to_lowercase().contains("authoriz")
                }
                other => other.rdkafka_error_code().is_some_and(|code| passes.contains(&code)),
            };
            if patiently(|| producer.abort_transaction(PATIENCE)).is_err() || !may_pass {
                return Err(self.failure(error));
            }
        }
    }
}

fn patiently(call: impl Fn() -> KafkaResult<()>) -> KafkaResult<()> {
    loop {
        match call() {
            Err(KafkaError::Transaction(error)) if error.is_retriable() => {}
            Err(KafkaError::Flush(_)) => {}
            outcome => return outcome,
        }
    }
}

struct Topic {
    outlet: Arc<Outlet>,
    /// Each part's encoder and columns.
    key: Option<(Encoder, Vec<usize>)>,
    value: (Encoder, Vec<usize>),
    facts: Vec<(usize, Fact)>,
    width: usize,
    is_upsert: bool,
    /// Keys that have gone since the last instant, and have not come back.
    gone: HashMap<Vec<u8>, usize>,
    /// The messages of the next transaction, their bytes, and the number of the next commit.
    held: Vec<RecordBatch>,
    held_bytes: usize,
    commit: usize,
}

pub fn open(writing: Writing) -> Result<Box<dyn Sink>> {
    let options = writing.options;
    let topic = options.get("topic").filter(|topic| !topic.contains(';'));
    let topic =
        topic.ok_or_else(|| Error::query("a table that is written to needs the option topic, with one name"))?;
    let shape = Shape::new(options, writing.schema.fields().clone())?;
    if let Some((column, _)) = shape.facts.iter().find(|(_, fact)| !matches!(fact, Fact::Timestamp | Fact::Headers)) {
        let name = shape.fields[*column].name();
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
    let is_transactional = has_pending || guarantee.map_or(writing.resumable.is_some(), |own| own == "exactly-once");
    let id = format!("{}-{}", options.get("sink.transactional-id-prefix").unwrap_or("tailrace"), writing.id());
    let mut config = client::config(options, &DEFAULTS)?;
    let marker = is_transactional.then(|| {
        let (mut own, contact) = (config.clone(), Contact::new(options, &writing.notify)?);
        own.set("group.id", &id)
            .set("isolation.level", "read_committed")
            .create_with_context(contact)
            .map_err(client::unusable)
    });
    if is_transactional {
        config.set("transactional.id", &id).remove("message.timeout.ms");
    }
    let (waiting, answered) = Default::default();
    let deliveries = Deliveries { contact: Contact::new(options, &writing.notify)?, waiting, answered };
    let producer =
        config.set("enable.idempotence", "true").create_with_context(deliveries).map_err(client::unusable)?;
    let interrupt = writing.interrupt.clone();
    let outlet = Arc::new(Outlet { topic: topic.into(), producer, marker: marker.transpose()?, interrupt });
    await_topic(&outlet)?;
    let encoder = |(format, columns): (crate::formats::message::Format, Vec<usize>), part: &str| {
        Ok::<_, Error>((format.encoder(&format!("{topic}-{part}"))?, columns))
    };
    let (key, value) = (shape.key.map(|key| encoder(key, "key")).transpose()?, encoder(shape.value, "value")?);
    let saved = writing.saved::<usize>()?;
    let mut last = saved.unwrap_or(0);
    if let Some(marker) = &outlet.marker {
        outlet.producer.init_transactions(4 * PATIENCE).map_err(|error| outlet.failure(error))?;
        let committed = if saved.is_some() { Mode::Group.find(marker, &[(topic.into(), 0)], true)?[0] } else { None };
        let committed = committed.unwrap_or(0) as usize;
        if committed < last {
            outlet.transact(writing.pending(), last)?;
        } else if committed > last {
            writing.allow_repeats(&format!("the topic {topic}"))?;
            last = committed;
        }
    }
    let (width, gone) = (writing.schema.fields().len(), HashMap::new());
    Ok(Box::new(Topic {
        outlet,
        key,
        value,
        facts: shape.facts,
        width,
        is_upsert: shape.is_changelog,
        gone,
        held: vec![],
        held_bytes: 0,
        commit: last + 1,
    }))
}

/// A broker that makes topics when asked for them takes a moment to.
fn await_topic(outlet: &Outlet) -> Result<()> {
    let began = Instant::now();
    loop {
        let metadata =
            outlet.producer.context().contact.metadata(outlet.producer.client(), Some(&outlet.topic), || {})?;
        match metadata.topics().iter().filter(|topic| topic.partitions().is_empty()).find_map(|topic| topic.error()) {
            None => return Ok(()),
            Some(code) if began.elapsed() > PATIENCE / 8 => return Err(outlet.failure(Code::from(code))),
            Some(_) => std::thread::sleep(Duration::from_millis(100)),
        }
    }
}

impl Topic {
    fn encode(rows: &RecordBatch, part: Option<&(Encoder, Vec<usize>)>) -> Result<BinaryArray> {
        let Some((encoder, columns)) = part else { return Ok(BinaryArray::new_null(rows.num_rows())) };
        let (rows, mut all, mut bytes) = (rows.project(columns)?, BinaryBuilder::new(), vec![]);
        let encode = encoder(&rows)?;
        for row in 0..rows.num_rows() {
            bytes.clear();
            let has_message = encode(row, &mut bytes)?;
            all.append_option(has_message.then_some(&bytes));
        }
        Ok(all.finish())
    }

    /// The messages of some rows, or with none the tombstones of some keys.
    fn messages(&self, keys: BinaryArray, rows: Option<&RecordBatch>) -> Result<RecordBatch> {
        let count = keys.len();
        let fact = |fact: Fact| match rows.zip(self.facts.iter().find(|(_, own)| *own == fact)) {
            Some((rows, (column, _))) => cast::convert(rows.column(*column), &fact.data_type(), false),
            None => Ok(new_null_array(&fact.data_type(), count)),
        };
        let values = rows.map_or(Ok(BinaryArray::new_null(count)), |rows| Topic::encode(rows, Some(&self.value)))?;
        let times = types::recast(&fact(Fact::Timestamp)?, &arrow::datatypes::DataType::Int64)?;
        types::batch(vec![Arc::new(keys), Arc::new(values), times, fact(Fact::Headers)?], count)
    }

    fn take(&mut self, messages: RecordBatch) -> Result<()> {
        if self.outlet.marker.is_none() {
            let failure = self.outlet.producer.context().waiting.lock().1.take();
            return failure
                .map_or_else(|| self.outlet.send(&messages, self.commit), Err)
                .map_err(|e| self.outlet.failure(e));
        }
        self.held_bytes += messages.get_array_memory_size();
        self.held.extend((messages.num_rows() > 0).then_some(messages));
        Ok(())
    }
}

impl Sink for Topic {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let rows = batch.project(&Vec::from_iter(batch.num_columns() - self.width..batch.num_columns()))?;
        let keys = Topic::encode(&rows, self.key.as_ref())?;
        if self.is_upsert && keys.null_count() > 0 {
            return Err(Error::data("a raw key is NULL, so no later message could replace its row")
                .hint("use another key.format, or COALESCE the key"));
        }
        if batch.num_columns() == self.width {
            return self.take(self.messages(keys, Some(&rows))?);
        }
        let comes = BooleanArray::from_unary(batch.column(0).as_string::<i32>(), |op| op == "+");
        for (key, comes) in keys.iter().zip(comes.values()).filter_map(|(key, comes)| Some((key?, comes))) {
            let order = self.gone.len();
            _ = if comes { self.gone.remove(key) } else { self.gone.insert(key.into(), order) };
        }
        let (keys, rows) =
            (arrow::compute::filter(&keys, &comes)?, arrow::compute::filter_record_batch(&rows, &comes)?);
        self.take(self.messages(keys.as_binary().clone(), Some(&rows))?)
    }

    fn settle(&mut self) -> Result<()> {
        let mut gone = Vec::from_iter(self.gone.drain());
        gone.sort_by_key(|(_, order)| *order);
        if gone.is_empty() {
            return Ok(());
        }
        self.take(self.messages(BinaryArray::from_iter_values(gone.iter().map(|(key, _)| key)), None)?)
    }

    fn is_due(&self) -> bool {
        self.held_bytes > DUE_BYTES
    }

    fn is_full(&self) -> bool {
        self.held_bytes > 4 * DUE_BYTES
    }

    fn prepare(&mut self, _: Moment) -> Result<Prepared> {
        self.settle()?;
        let (rows, commit, [first, second]) =
            (std::mem::take(&mut self.held), self.commit, [(); 2].map(|()| self.outlet.clone()));
        (self.commit, self.held_bytes) = (commit + 1, 0);
        Ok(Prepared {
            saved: Saved { value: json!(commit), rows: rows.clone() },
            secure: Box::new(move || first.wait(commit).map_err(|error| first.failure(error))),
            commit: Box::new(move || second.transact(&rows, commit)),
        })
    }
}
