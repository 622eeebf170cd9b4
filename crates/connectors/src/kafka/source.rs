//! Topics as a table. One consumer fetches for all its partitions, each into a bounded queue of its own.
//!
//! A partition that is not read therefore stops being fetched, which is how it is paused.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use rdkafka::consumer::base_consumer::PartitionQueue;
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use regex::Regex;
use serde_json::json;
use tailrace_common::{Error, Result};
use tailrace_plan::source::{
    Acknowledge, Bookmark, Next, Notify, Partition, PartitionKind, Sampled, ScanRequest, Source,
};

use super::client::{self, Contact};
use super::decode::{Decoder, Messages};
use super::offsets::{Mode, Place, Reader};
use super::shape::Shape;
use crate::api::Declaration;
use crate::formats::infer::Hints;
use crate::runtime::discovery::{self, Partitions};

const MORSEL_BYTES: usize = 1 << 20;
/// How long a checkpoint waits for its offsets to be committed.
const COMMIT_PATIENCE: Duration = Duration::from_secs(2);
/// How long a partition is silent before its position is moved past the marks of transactions.
const SETTLING: Duration = Duration::from_millis(500);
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
pub struct Topics {
    names: Vec<String>,
    pattern: Option<Regex>,
    takes_internal: bool,
    config: ClientConfig,
    declaration: Declaration,
    shape: Arc<Shape>,
    hints: Hints,
    start: Mode,
    /// Where a partition starts for which `start` has no offset. With none, that is an error.
    reset: Option<Mode>,
    end: Option<Mode>,
    discovery: Option<Duration>,
}

impl Topics {
    pub fn new(declaration: &Declaration, shape: Shape) -> Result<Topics> {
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
            Some("latest") => Some(Mode::Latest),
            _ => Some(Mode::Earliest),
        };
        let start = Mode::of(options, "scan.startup")?;
        let discovery = options.duration("scan.topic-partition-discovery.interval")?.unwrap_or(Duration::from_secs(10));
        Ok(Topics {
            start: start.unwrap_or(if super::is_upsert(options) { Mode::Earliest } else { Mode::Group }),
            end: Mode::of(options, "scan.bounded")?,
            discovery: Some(discovery).filter(|interval| !interval.is_zero()),
            hints: Hints::new(options, declaration.zone)?,
            declaration: declaration.clone(),
            shape: shape.into(),
            takes_internal: options.flag("properties.exclude.internal.topics")? == Some(false),
            names,
            pattern,
            config,
            reset,
        })
    }

    fn has_group(&self) -> bool {
        self.declaration.options.get("properties.group.id").is_some()
    }

    /// Whether a topic that the brokers list is one of its own.
    fn takes(&self, topic: &str) -> bool {
        self.pattern
            .as_ref()
            .is_none_or(|pattern| pattern.is_match(topic) && (self.takes_internal || !INTERNAL.contains(&topic)))
    }

    /// Its partitions, in order.
    fn places(&self, reader: &Reader) -> Result<Vec<Place>> {
        let (contact, mut places) = (reader.context(), vec![]);

        let asked = self.names.iter().map(|name| Some(name.as_str())).chain(self.pattern.iter().map(|_| None));
        for name in asked {
            let metadata = contact.metadata(reader.client(), name, || listen(reader))?;
            for topic in metadata.topics().iter().filter(|topic| self.takes(topic.name())) {
                if let Some(code) =
                    topic.error().map(Code::from).filter(|_| topic.partitions().is_empty() && name.is_some())
                {
                    return Err(contact
                        .failure(&format!("read the topic {} from", topic.name()), code)
                        .near(topic.name()));
                }
                places.extend(topic.partitions().iter().map(|own| (topic.name().to_owned(), own.id())));
            }
        }
        places.sort();
        places.dedup();
        Ok(places)
    }

    /// With `is_first`, they start where the table says. Any that appear later start at their beginning.
    fn partitions(&self, reading: &Arc<Reading>, places: &[Place], is_first: bool) -> Result<Partitions> {
        let find = |mode: &Mode| mode.find(&reading.reader, places, self.has_group());
        let (firsts, lasts) = (find(&Mode::Earliest)?, self.end.as_ref().map(|_| find(&Mode::Latest)).transpose()?);
        let starts = if is_first { find(&self.start)? } else { firsts.clone() };
        let resets = self.reset.as_ref().filter(|_| starts.contains(&None)).map(find).transpose()?;
        let ends = self.end.as_ref().map(|mode| mode.find_ends(&reading.reader, places)).transpose()?;
        let partition = |(index, place): (usize, &Place)| -> Result<Box<dyn Partition>> {
            let lost = |what: &str| Error::data(format!("{} has no offset to {what}", name(place)));
            let position = starts[index].or_else(|| resets.as_ref()?[index]);
            let hint = "choose another scan.startup.mode, or set 'properties.auto.offset.reset'";
            let position = position.ok_or_else(|| lost("start from").hint(hint))?;
            let last = lasts.as_ref().and_then(|lasts| lasts[index]);
            let mut queue = reading.reader.split_partition_queue(&place.0, place.1).ok_or_else(|| lost("read"))?;
            let wake = reading.request.wake.clone();
            queue.set_nonempty_callback(move || wake());
            Ok(Box::new(TopicPartition {
                place: place.clone().into(),
                queue,
                first: firsts[index].unwrap_or(0),
                origin: position,
                position,
                end: ends.as_ref().map(|ends| ends[index]).zip(last),
                is_assigned: false,
                caught_up: None,
                reading: reading.clone(),
            }))
        };
        places.iter().enumerate().map(partition).collect()
    }
}

/// Lets a consumer hear its errors. With no time at all, it would stop at the first line for its log.
fn listen(reader: &Reader) {
    while reader.poll(Duration::from_millis(1)).is_some() {}
}

fn name((topic, partition): &Place) -> String {
    format!("topic {topic}, partition {partition}")
}

impl Source for Topics {
    fn open(&self, request: &ScanRequest) -> Result<Partitions> {
        let contact = Contact::new(&self.declaration.options, &request.notify)?;
        let reader: Arc<Reader> = Arc::new(self.config.create_with_context(contact).map_err(client::unusable)?);
        let (places, commits) = (self.places(&reader)?, attend(reader.clone(), request.notify.clone())?);
        [Some(&self.start), self.end.as_ref()].into_iter().flatten().try_for_each(|mode| mode.check(&places))?;
        let sender = commits.clone();
        let acknowledge = self.has_group().then(|| Arc::new(move |all: &[_]| commit(&sender, all)) as Acknowledge);
        let decoder = Decoder::new(&self.shape, &self.hints, &self.declaration.options, &self.config, request)?.into();
        let reading = Arc::new(Reading { reader, request: request.clone(), decoder, acknowledge, _commits: commits });
        let mut partitions = self.partitions(&reading, &places, request.known.is_none())?;
        if let Some(interval) = self.discovery.filter(|_| self.end.is_none()) {
            let (topics, mut known) = (self.clone(), HashSet::<Place>::from_iter(places));
            // A broker that is away is asked again the next time.
            let look = move || {
                let mut places = topics.places(&reading.reader).unwrap_or_default();
                places.retain(|place| !known.contains(place));
                let found = topics.partitions(&reading, &places, false).inspect(|_| known.extend(places));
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

/// Offsets to commit, and where to say that it is done.
type Commit = (TopicPartitionList, SyncSender<()>);

/// Starts the thread that hears a consumer's errors, commits its offsets, and in the end closes it, which may take long.
fn attend(reader: Arc<Reader>, notify: Notify) -> Result<SyncSender<Commit>> {
    const TICK: Duration = Duration::from_millis(200);
    let (sender, commits) = sync_channel::<Commit>(1);
    let attend = move || {
        loop {
            match commits.recv_timeout(TICK) {
                Ok((offsets, _done)) if let Err(error) = reader.commit(&offsets, CommitMode::Sync) => {
                    notify(format!("the group's offsets are not committed: {error}"))
                }
                Err(RecvTimeoutError::Disconnected) if Arc::strong_count(&reader) == 1 => return,
                Err(RecvTimeoutError::Disconnected) => std::thread::sleep(TICK),
                _ => listen(&reader),
            }
        }
    };
    crate::runtime::background::spawn("kafka", attend).map(|()| sender)
}

/// They are only for those who watch, so they are passed over while an earlier commit waits for a broker.
fn commit(commits: &SyncSender<Commit>, positions: &[(Arc<str>, u64)]) {
    let (mut offsets, (done, wait)) = (TopicPartitionList::new(), sync_channel(0));
    for (name, position) in positions {
        let place = name.strip_prefix("topic ").and_then(|rest| rest.rsplit_once(", partition "));
        if let Some((topic, Ok(partition))) = place.map(|(topic, partition)| (topic, partition.parse())) {
            let _ = offsets.add_partition_offset(topic, partition, Offset::Offset(*position as i64));
        }
    }
    if commits.try_send((offsets, done)).is_ok() {
        let _ = wait.recv_timeout(COMMIT_PATIENCE);
    }
}

/// What the partitions of one read share.
struct Reading {
    reader: Arc<Reader>,
    request: ScanRequest,
    decoder: Arc<Decoder>,
    acknowledge: Option<Acknowledge>,
    _commits: SyncSender<Commit>,
}

struct TopicPartition {
    place: Arc<Place>,
    queue: PartitionQueue<Contact>,
    reading: Arc<Reading>,
    /// The first offset that it had when it was opened, and the next to read.
    first: i64,
    position: i64,
    /// The offset from which the job has read it, in all its runs.
    origin: i64,
    /// If it ends: before which offset, and the end that it had when it was opened.
    end: Option<(i64, i64)>,
    is_assigned: bool,
    /// If it has no more messages for now: when its position is next to be looked at.
    caught_up: Option<Option<Instant>>,
}

impl TopicPartition {
    fn expired(&self) -> Error {
        Error::data(format!("offset {} of {} has expired, or was never there", self.position, name(&self.place)))
            .hint("messages may have been deleted before they were read; raise the topic's retention")
    }

    fn failure(&self, error: KafkaError) -> Error {
        self.reading.reader.context().failure("read from", error)
    }

    fn assign(&mut self) -> Result<()> {
        let (mut list, (topic, partition)) = (TopicPartitionList::new(), &*self.place);
        let assigned = list.add_partition_offset(topic, *partition, Offset::Offset(self.position));
        self.is_assigned = true;
        assigned.and_then(|()| self.reading.reader.incremental_assign(&list)).map_err(|error| self.failure(error))
    }

    /// Takes the messages that have come, and moves past them.
    fn gather(&mut self, messages: &mut Messages) -> Result<()> {
        let end = self.end.map_or(i64::MAX, |(end, _)| end);
        while self.position < end
            && messages.len() < self.reading.request.morsel_rows
            && messages.bytes() < MORSEL_BYTES
        {
            match self.queue.poll(Duration::ZERO) {
                None => break,
                Some(Ok(message)) if message.offset() >= end => self.position = end,
                Some(Ok(message)) => {
                    (self.position, self.caught_up) = (message.offset() + 1, None);
                    if !messages.push(&message) {
                        break;
                    }
                }
                Some(Err(KafkaError::PartitionEOF(_))) => {
                    self.caught_up = Some(Some(Instant::now() + SETTLING));
                    self.position = if self.end.is_some_and(|(end, last)| end <= last) { end } else { self.position };
                }
                Some(Err(error)) => match error.rdkafka_error_code() {
                    Some(Code::AutoOffsetReset | Code::OffsetOutOfRange) => return Err(self.expired()),
                    Some(code) if client::is_passing(code) => {}
                    Some(Code::BadMessage) => {
                        let problem = format!("{} is damaged at or after offset {}", name(&self.place), self.position);
                        return Err(self.reading.reader.context().failure("read from", format!("{problem}: {error}")));
                    }
                    _ => return Err(self.failure(error)),
                },
            }
        }
        // The marks of transactions take offsets too. A position before one would seem to expire with it.
        if self.caught_up.as_mut().and_then(|due| due.take_if(|due| *due <= Instant::now())).is_some() {
            let positions = self.reading.reader.position().map_err(|error| self.failure(error))?;
            let own = positions.find_partition(&self.place.0, self.place.1).and_then(|own| own.offset().to_raw());
            self.position = self.position.max(own.unwrap_or(0).min(end));
        }
        Ok(())
    }
}

impl Partition for TopicPartition {
    fn name(&self) -> String {
        name(&self.place)
    }

    fn kind(&self) -> PartitionKind {
        PartitionKind::Messages
    }

    fn next(&mut self) -> Result<Next> {
        if self.end.is_some_and(|(end, _)| self.position >= end) {
            return Ok(Next::End);
        }
        if !self.is_assigned {
            self.assign()?;
        }
        let (start, mut messages) = (self.position, self.reading.decoder.messages(&self.place, self.origin));
        self.gather(&mut messages)?;
        if self.position == start {
            return Ok(if self.caught_up.is_some() { Next::Pending } else { Next::Fetching });
        }
        let (decoder, span) = (self.reading.decoder.clone(), start as u64..self.position as u64);
        Ok(Next::Morsel(Box::new(move |_| decoder.decode(&mut messages, span.clone()))))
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
        if self.position >= self.first { Ok(()) } else { Err(self.expired()).inspect_err(|_| self.position = first) }
    }

    fn acknowledger(&self) -> Option<Acknowledge> {
        self.reading.acknowledge.clone()
    }
}
