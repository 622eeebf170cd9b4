//! Reads topics as a table. A query has one consumer for all its partitions.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, SyncSender, sync_channel};
use std::time::Duration;

use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use regex::Regex;
use serde_json::json;
use tailrace_common::{Error, Result};
use tailrace_plan::source::{
    Acknowledge, Bookmark, Next, Notify, Partition, PartitionKind, Sampled, ScanRequest, Source,
};

use super::client::{self, BrokerContext};
use super::decode::MessageDecoder;
use super::fetch::{Fetch, Limits, expired, name};
use super::layout::MessageLayout;
use super::offsets::{KafkaConsumer, OffsetMode, PartitionId};
use super::sharing::{Member, Reader, SharedReads};
use crate::api::Declaration;
use crate::formats::infer::Hints;
use crate::runtime::discovery::{self, Partitions};

/// How long a checkpoint waits for its offsets to be committed.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(2);
/// The topics that brokers keep for themselves, which a pattern leaves out.
const INTERNAL: [&str; 3] = ["__consumer_offsets", "__transaction_state", "__share_group_state"];
const DEFAULTS: [(&str, &str); 6] = [
    ("check.crcs", "true"),
    ("group.id", "tailrace"),
    ("fetch.wait.max.ms", "100"),
    ("fetch.queue.backoff.ms", "5"),
    ("queued.max.messages.kbytes", "8192"),
    ("queued.min.messages", "50000"),
];

#[derive(Clone)]
pub struct KafkaSource {
    names: Vec<String>,
    pattern: Option<Regex>,
    takes_internal: bool,
    config: ClientConfig,
    declaration: Declaration,
    layout: Arc<MessageLayout>,
    hints: Hints,
    start: OffsetMode,
    /// Where to start in a partition for which `start` has no offset. `None` makes that an error.
    reset: Option<OffsetMode>,
    end: Option<OffsetMode>,
    discovery: Option<Duration>,
    reads: Arc<SharedReads>,
}

impl KafkaSource {
    pub fn new(declaration: &Declaration, layout: MessageLayout) -> Result<KafkaSource> {
        let options = &declaration.options;
        let names =
            options.get("topic").iter().flat_map(|names| names.split(';')).map(|name| name.trim().to_owned()).collect();
        let whole = |pattern: &str| Regex::new(&format!("^(?:{pattern})$")).ok();
        let pattern = options.parsed("topic-pattern", "give a regular expression", whole)?;
        if pattern.is_some() == options.get("topic").is_some() {
            return Err(
                Error::query("the table needs one of the options 'topic' and 'topic-pattern'").near("connector")
            );
        }
        let mut config = client::config(options, &DEFAULTS)?;
        config.set("enable.auto.commit", "false").set("enable.auto.offset.store", "false");
        config.set("enable.partition.eof", "true").set("auto.offset.reset", "error");
        let reset = match options.choice("properties.auto.offset.reset", &["earliest", "latest", "none"])? {
            Some("none") => None,
            Some("latest") => Some(OffsetMode::Latest),
            _ => Some(OffsetMode::Earliest),
        };
        let start = OffsetMode::of(options, "scan.startup")?;
        let discovery = options.duration("scan.topic-partition-discovery.interval")?.unwrap_or(Duration::from_secs(10));
        Ok(KafkaSource {
            start: start.unwrap_or(if super::is_upsert(options) { OffsetMode::Earliest } else { OffsetMode::Group }),
            end: OffsetMode::of(options, "scan.bounded")?,
            discovery: Some(discovery).filter(|interval| !interval.is_zero()),
            hints: Hints::new(options, declaration.zone)?,
            declaration: declaration.clone(),
            layout: layout.into(),
            takes_internal: options.flag("properties.exclude.internal.topics")? == Some(false),
            reads: Arc::default(),
            names,
            pattern,
            config,
            reset,
        })
    }

    fn has_group(&self) -> bool {
        self.declaration.options.get("properties.group.id").is_some()
    }

    /// Returns true if the table reads a topic that the brokers list.
    fn takes(&self, topic: &str) -> bool {
        self.pattern
            .as_ref()
            .is_none_or(|pattern| pattern.is_match(topic) && (self.takes_internal || !INTERNAL.contains(&topic)))
    }

    /// Returns the table's partitions, in order.
    fn partition_ids(&self, consumer: &KafkaConsumer) -> Result<Vec<PartitionId>> {
        let context = consumer.context();
        let mut partition_ids = vec![];

        let asked = self.names.iter().map(|name| Some(name.as_str())).chain(self.pattern.iter().map(|_| None));
        for name in asked {
            let metadata = context.metadata(consumer.client(), name, || poll_errors(consumer))?;
            for topic in metadata.topics().iter().filter(|topic| self.takes(topic.name())) {
                if let Some(code) =
                    topic.error().map(Code::from).filter(|_| topic.partitions().is_empty() && name.is_some())
                {
                    return Err(context
                        .failure(&format!("read the topic {} from", topic.name()), code)
                        .near(topic.name()));
                }
                partition_ids
                    .extend(topic.partitions().iter().map(|partition| (topic.name().to_owned(), partition.id())));
            }
        }
        partition_ids.sort();
        partition_ids.dedup();
        Ok(partition_ids)
    }

    /// Opens partitions. With `is_first` they start where the table's options say, and otherwise at their beginning.
    fn partitions(&self, scan: &Arc<TopicScan>, partition_ids: &[PartitionId], is_first: bool) -> Result<Partitions> {
        let find = |mode: &OffsetMode| mode.find(&scan.consumer, partition_ids, self.has_group());
        let firsts = find(&OffsetMode::Earliest)?;
        let lasts = self.end.as_ref().map(|_| find(&OffsetMode::Latest)).transpose()?;
        let starts = if is_first { find(&self.start)? } else { firsts.clone() };
        let resets = self.reset.as_ref().filter(|_| starts.contains(&None)).map(find).transpose()?;
        let ends = self.end.as_ref().map(|mode| mode.find_ends(&scan.consumer, partition_ids)).transpose()?;
        let partition = |(index, partition_id): (usize, &PartitionId)| -> Result<Box<dyn Partition>> {
            let lost = |what: &str| Error::data(format!("{} has no offset to {what}", name(partition_id)));
            let position = starts[index].or_else(|| resets.as_ref()?[index]);
            let hint = "choose another scan.startup.mode, or set 'properties.auto.offset.reset'";
            let position = position.ok_or_else(|| lost("start from").hint(hint))?;
            let last = lasts.as_ref().and_then(|lasts| lasts[index]);
            let shared_id = Arc::new(partition_id.clone());
            let fetch = Fetch::new(&scan.consumer, &shared_id, scan.member.wake()).ok_or_else(|| lost("read"))?;
            Ok(Box::new(KafkaPartition {
                reader: Reader::new(&scan.member, &shared_id, fetch),
                partition_id: shared_id,
                first: firsts[index].unwrap_or(0),
                origin: position,
                position,
                end: ends.as_ref().map(|ends| ends[index]).zip(last),
                scan: scan.clone(),
            }))
        };
        partition_ids.iter().enumerate().map(partition).collect()
    }
}

/// Makes a consumer deliver its errors to its context. With a timeout of zero, it would stop at the first log line.
fn poll_errors(consumer: &KafkaConsumer) {
    while consumer.poll(Duration::from_millis(1)).is_some() {}
}

impl Source for KafkaSource {
    fn open(&self, request: &ScanRequest) -> Result<Partitions> {
        let context = BrokerContext::new(&self.declaration.options, &request.notify)?;
        let consumer: Arc<KafkaConsumer> =
            Arc::new(self.config.create_with_context(context).map_err(client::config_error)?);
        let partition_ids = self.partition_ids(&consumer)?;
        let commits = spawn_poller(consumer.clone(), request.notify.clone())?;
        [Some(&self.start), self.end.as_ref()].into_iter().flatten().try_for_each(|mode| mode.check(&partition_ids))?;
        let sender = commits.clone();
        let acknowledge = self.has_group().then(|| Arc::new(move |all: &[_]| commit(&sender, all)) as Acknowledge);
        // The rows of a changelog depend on where a query has begun, and a query that ends has an end of its own.
        let is_shared = self.end.is_none() && !self.layout.is_changelog && !self.layout.value.0.is_debezium;
        let decoder = |request: &ScanRequest| {
            MessageDecoder::new(&self.layout, &self.hints, &self.declaration.options, &self.config, request)
        };
        let member = Member::new(if is_shared { self.reads.clone() } else { Arc::default() }, request, decoder)?.into();
        let scan =
            Arc::new(TopicScan { consumer, morsel_rows: request.morsel_rows, member, acknowledge, _commits: commits });
        let mut partitions = self.partitions(&scan, &partition_ids, request.known.is_none())?;
        if let Some(interval) = self.discovery.filter(|_| self.end.is_none()) {
            let topics = self.clone();
            let mut known = HashSet::<PartitionId>::from_iter(partition_ids);
            // A broker that is away is asked again the next time.
            let look = move || {
                let mut partition_ids = topics.partition_ids(&scan.consumer).unwrap_or_default();
                partition_ids.retain(|partition_id| !known.contains(partition_id));
                let found = topics.partitions(&scan, &partition_ids, false).inspect(|_| known.extend(partition_ids));
                Ok(found.unwrap_or_default())
            };
            partitions.push(discovery::start(interval, request, look)?);
        }
        Ok(partitions)
    }

    fn is_outside(&self) -> bool {
        true
    }

    fn description(&self) -> Option<Result<Vec<u8>>> {
        Some(self.declaration.describe(None))
    }

    fn is_unbounded(&self) -> bool {
        self.end.is_none()
    }

    fn is_text(&self) -> bool {
        true
    }

    fn size_bytes(&self) -> Option<u64> {
        None
    }

    fn sampled(&self, _: usize) -> Sampled {
        self.hints.unit_of(None)
    }
}

/// Offsets to commit, and a channel that is closed once that is done.
type Commit = (TopicPartitionList, SyncSender<()>);

/// Starts the thread that polls a consumer for errors, commits its offsets, and finally closes it, which may take long.
fn spawn_poller(consumer: Arc<KafkaConsumer>, notify: Notify) -> Result<SyncSender<Commit>> {
    const TICK: Duration = Duration::from_millis(200);
    let (sender, commits) = sync_channel::<Commit>(1);
    let spawn_poller = move || {
        loop {
            match commits.recv_timeout(TICK) {
                Ok((offsets, _done)) if let Err(error) = consumer.commit(&offsets, CommitMode::Sync) => {
                    notify(format!("the group's offsets are not committed: {error}"))
                }
                Err(RecvTimeoutError::Disconnected) if Arc::strong_count(&consumer) == 1 => return,
                Err(RecvTimeoutError::Disconnected) => std::thread::sleep(TICK),
                _ => poll_errors(&consumer),
            }
        }
    };
    crate::runtime::background::spawn("kafka", spawn_poller).map(|()| sender)
}

/// Commits the group's offsets. They only serve lag monitors, so they are skipped while an earlier commit is waiting.
fn commit(commits: &SyncSender<Commit>, positions: &[(Arc<str>, u64)]) {
    let mut offsets = TopicPartitionList::new();
    let (done, wait) = sync_channel(0);
    for (name, position) in positions {
        let partition_id = name.strip_prefix("topic ").and_then(|rest| rest.rsplit_once(", partition "));
        if let Some((topic, Ok(partition))) = partition_id.map(|(topic, partition)| (topic, partition.parse())) {
            let _ = offsets.add_partition_offset(topic, partition, Offset::Offset(*position as i64));
        }
    }
    if commits.try_send((offsets, done)).is_ok() {
        let _ = wait.recv_timeout(COMMIT_TIMEOUT);
    }
}

/// The state that the partitions of one query share.
struct TopicScan {
    consumer: Arc<KafkaConsumer>,
    morsel_rows: usize,
    member: Arc<Member>,
    acknowledge: Option<Acknowledge>,
    _commits: SyncSender<Commit>,
}

struct KafkaPartition {
    partition_id: Arc<PartitionId>,
    reader: Reader,
    scan: Arc<TopicScan>,
    /// The partition's earliest offset when it was opened.
    first: i64,
    /// The next offset to read.
    position: i64,
    /// The offset at which the job first started to read the partition, before any restart.
    origin: i64,
    /// In a bounded table: the offset before which reading ends, and the partition's latest offset when it was opened.
    end: Option<(i64, i64)>,
}

impl Partition for KafkaPartition {
    fn name(&self) -> String {
        name(&self.partition_id)
    }

    fn kind(&self) -> PartitionKind {
        PartitionKind::Messages
    }

    fn next(&mut self) -> Result<Next> {
        let limits = Limits {
            messages: self.scan.morsel_rows,
            end: self.end.map_or(i64::MAX, |(end, _)| end),
            ends_with_partition: self.end.is_some_and(|(end, last)| end <= last),
        };
        if self.position >= limits.end {
            Ok(Next::End)
        } else {
            self.reader.next(&mut self.position, self.origin, limits)
        }
    }

    fn start(&self) -> Result<Bookmark> {
        Ok(Bookmark {
            position: self.position as u64,
            detail: json!({ "end": self.end.map(|(end, _)| end), "origin": self.origin }),
        })
    }

    fn seek(&mut self, bookmark: &Bookmark) -> Result<()> {
        let first = std::mem::replace(&mut self.position, bookmark.position as i64);
        self.origin = bookmark.detail["origin"].as_i64().unwrap_or(0);
        if let Some(((end, _), earlier)) = self.end.as_mut().zip(bookmark.detail["end"].as_i64()) {
            *end = earlier;
        }
        if self.position >= self.first {
            return Ok(());
        }
        Err(expired(&self.partition_id, std::mem::replace(&mut self.position, first)))
    }

    fn acknowledger(&self) -> Option<Acknowledge> {
        self.scan.acknowledge.clone()
    }
}
