//! Fetches the messages of one partition into a bounded queue. A partition that is not polled stops being fetched.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer;
use rdkafka::consumer::base_consumer::PartitionQueue;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{Message, Offset, TopicPartitionList};
use tailrace_common::{Error, Result};

use super::batch::MessageBatch;
use super::client::{self, BrokerContext};
use super::offsets::{KafkaConsumer, PartitionId};

/// How long a partition must be silent before its position is moved past transaction markers.
const POSITION_CHECK_DELAY: Duration = Duration::from_millis(500);

pub fn name((topic, partition): &PartitionId) -> String {
    format!("topic {topic}, partition {partition}")
}

pub fn expired(partition_id: &PartitionId, offset: i64) -> Error {
    Error::data(format!("offset {offset} of {} has expired, or was never there", name(partition_id)))
        .hint("messages may have been deleted before they were read; raise the topic's retention")
}

/// Where one poll stops.
#[derive(Clone, Copy)]
pub struct Limits {
    pub messages: usize,
    /// The offset before which it stops.
    pub end: i64,
    /// Whether the partition's last message stands for that offset too.
    pub ends_with_partition: bool,
}

pub struct Fetch {
    partition_id: Arc<PartitionId>,
    queue: PartitionQueue<BrokerContext>,
    consumer: Arc<KafkaConsumer>,
    /// The next offset, while the partition is assigned to the consumer.
    position: Option<i64>,
    /// Set while the partition has no more messages. It holds the time at which to check the consumer's position.
    caught_up: Option<Option<Instant>>,
}

impl Fetch {
    /// Returns a fetch that has not started. It calls `wake` when messages arrive.
    pub fn new(
        consumer: &Arc<KafkaConsumer>,
        partition_id: &Arc<PartitionId>,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> Option<Fetch> {
        let mut queue = consumer.split_partition_queue(&partition_id.0, partition_id.1)?;
        queue.set_nonempty_callback(wake);
        Some(Fetch {
            partition_id: partition_id.clone(),
            queue,
            consumer: consumer.clone(),
            position: None,
            caught_up: None,
        })
    }

    pub fn is_at(&self, offset: i64) -> bool {
        self.position == Some(offset)
    }

    pub fn is_caught_up(&self) -> bool {
        self.caught_up.is_some()
    }

    fn failure(&self, error: KafkaError) -> Error {
        self.consumer.context().failure("read from", error)
    }

    fn assignment(&self, offset: i64) -> Result<TopicPartitionList> {
        let (mut list, (topic, partition)) = (TopicPartitionList::new(), &*self.partition_id);
        list.add_partition_offset(topic, *partition, Offset::Offset(offset)).map_err(|error| self.failure(error))?;
        Ok(list)
    }

    /// Stops fetching. The client discards the messages that are queued or on their way.
    pub fn stop(&mut self) -> Result<()> {
        self.caught_up = None;
        let Some(position) = self.position.take() else { return Ok(()) };
        self.consumer.incremental_unassign(&self.assignment(position)?).map_err(|error| self.failure(error))
    }

    /// Copies the messages from `start` on that have arrived, and returns the offset after them.
    pub fn poll(&mut self, start: i64, limits: Limits, messages: &mut MessageBatch) -> Result<i64> {
        if !self.is_at(start) {
            self.stop()?;
            self.consumer.incremental_assign(&self.assignment(start)?).map_err(|error| self.failure(error))?;
        }
        let mut position = start;
        let outcome = self.copy(&mut position, limits, messages);
        self.position = Some(position);
        // A message at or past the end may have been taken from the queue.
        if position >= limits.end || outcome.is_err() {
            self.stop()?;
        }
        outcome.map(|()| position)
    }

    fn copy(&mut self, position: &mut i64, limits: Limits, messages: &mut MessageBatch) -> Result<()> {
        let end = limits.end;
        while *position < end && messages.len() < limits.messages && !messages.is_full() {
            match self.queue.poll(Duration::ZERO) {
                None => break,
                Some(Ok(message)) if message.offset() >= end => *position = end,
                Some(Ok(message)) => {
                    (*position, self.caught_up) = (message.offset() + 1, None);
                    messages.push(&message);
                }
                Some(Err(KafkaError::PartitionEOF(_))) => {
                    self.caught_up = Some(Some(Instant::now() + POSITION_CHECK_DELAY));
                    *position = if limits.ends_with_partition { end } else { *position };
                }
                Some(Err(error)) => match error.rdkafka_error_code() {
                    Some(Code::AutoOffsetReset | Code::OffsetOutOfRange) => {
                        return Err(expired(&self.partition_id, *position));
                    }
                    Some(code) if client::is_transient(code) => {}
                    Some(Code::BadMessage) => {
                        let problem = format!("{} is damaged at or after offset {position}", name(&self.partition_id));
                        return Err(self.consumer.context().failure("read from", format!("{problem}: {error}")));
                    }
                    _ => return Err(self.failure(error)),
                },
            }
        }
        // Transaction markers take up offsets too. A position before a marker would seem to expire together with it.
        if self.caught_up.as_mut().and_then(|due| due.take_if(|due| *due <= Instant::now())).is_some() {
            let positions = self.consumer.position().map_err(|error| self.failure(error))?;
            let fetched = positions
                .find_partition(&self.partition_id.0, self.partition_id.1)
                .and_then(|entry| entry.offset().to_raw());
            *position = (*position).max(fetched.unwrap_or(0).min(end));
        }
        Ok(())
    }
}
