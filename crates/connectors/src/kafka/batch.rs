//! Messages of one partition, copied out of the client's buffers so that any worker can decode them.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::OffsetBuffer;
use rdkafka::Timestamp;
use rdkafka::message::{BorrowedMessage, Headers, Message};
use tailrace_common::{Result, types};

use super::layout::{MetadataKey, header_fields};
use super::offsets::PartitionId;

/// A batch is full once it has this many bytes.
const FULL_BYTES: usize = 1 << 20;

type Header = (String, Option<Vec<u8>>);

/// A batch of messages, which are numbered from 0.
#[derive(Clone)]
pub struct MessageBatch {
    pub partition_id: Arc<PartitionId>,
    /// The offset at which the job first started to read the partition, before any restart.
    pub origin: i64,
    /// Each message's key if keys are wanted, its value, and a line feed.
    bytes: Vec<u8>,
    messages: Vec<CopiedMessage>,
    /// Each message's timestamp and headers, if they are wanted.
    times: Option<Vec<Timestamp>>,
    headers: Option<Vec<Vec<Header>>>,
    wants_keys: bool,
}

#[derive(Clone)]
struct CopiedMessage {
    offset: i64,
    key: Option<Range<u32>>,
    value: Option<Range<u32>>,
}

impl MessageBatch {
    /// Returns an empty batch that keeps of each message what the columns of `metadata` need.
    pub fn new(
        partition_id: &Arc<PartitionId>,
        origin: i64,
        wants_keys: bool,
        metadata: &[MetadataKey],
    ) -> MessageBatch {
        let wants_times = metadata.contains(&MetadataKey::Timestamp) || metadata.contains(&MetadataKey::TimestampType);
        MessageBatch {
            partition_id: partition_id.clone(),
            origin,
            bytes: vec![],
            messages: vec![],
            times: wants_times.then(Vec::new),
            headers: metadata.contains(&MetadataKey::Headers).then(Vec::new),
            wants_keys,
        }
    }

    pub fn len(&self) -> usize {
        self.messages.len()
    }

    pub fn size_bytes(&self) -> usize {
        size_of::<Self>() + self.bytes.len() + size_of_val(&self.messages[..])
    }

    /// Makes it seem that no message has a key.
    pub fn hide_keys(&mut self) {
        self.messages.iter_mut().for_each(|message| message.key = None);
    }

    /// Returns true if no more messages should be added. A row's distance from the first offset must fit 32 bits.
    pub fn is_full(&self) -> bool {
        let span = self.messages.last().map_or(0, |last| last.offset - self.messages[0].offset);
        self.bytes.len() >= FULL_BYTES || span >= 1 << 31
    }

    pub fn push(&mut self, message: &BorrowedMessage) {
        let mut copy = |bytes: &[u8]| {
            self.bytes.extend_from_slice(bytes);
            (self.bytes.len() - bytes.len()) as u32..self.bytes.len() as u32
        };
        let key = if self.wants_keys { message.key().map(&mut copy) } else { None };
        self.messages.push(CopiedMessage { offset: message.offset(), key, value: message.payload().map(copy) });
        self.bytes.push(b'\n');
        if let Some(times) = &mut self.times {
            times.push(message.timestamp());
        }
        if let Some(headers) = &mut self.headers {
            let each = message.headers().into_iter().flat_map(|all| (0..all.count()).filter_map(|at| all.try_get(at)));
            headers.push(each.map(|header| (header.key.into(), header.value.map(Into::into))).collect());
        }
    }

    pub fn offset(&self, message: usize) -> i64 {
        self.messages[message].offset
    }

    pub fn key(&self, message: usize) -> Option<&[u8]> {
        self.slice(&self.messages[message].key)
    }

    pub fn value(&self, message: usize) -> Option<&[u8]> {
        self.slice(&self.messages[message].value)
    }

    fn slice(&self, range: &Option<Range<u32>>) -> Option<&[u8]> {
        range.as_ref().map(|range| &self.bytes[range.start as usize..range.end as usize])
    }

    /// Takes the values out of the batch as lines, if it has no keys and each value is one line that is not blank.
    pub fn take_lines(&mut self) -> Option<Vec<u8>> {
        let has_value = |message| self.value(message).is_some_and(|value| !value.trim_ascii_start().is_empty());
        let are_lines = !self.wants_keys
            && memchr::memchr_iter(b'\n', &self.bytes).count() == self.len()
            && (0..self.len()).all(has_value);
        are_lines.then(|| std::mem::take(&mut self.bytes))
    }

    /// Returns a column of metadata, with a row for each of the messages `rows`.
    pub fn metadata(&self, metadata_key: MetadataKey, rows: &[usize]) -> Result<ArrayRef> {
        let times = || rows.iter().map(|row| self.times.as_ref().map_or(Timestamp::NotAvailable, |times| times[*row]));
        Ok(match metadata_key {
            MetadataKey::Topic => Arc::new(StringArray::from(vec![self.partition_id.0.as_str(); rows.len()])),
            MetadataKey::Partition => Arc::new(Int32Array::from_value(self.partition_id.1, rows.len())),
            MetadataKey::Offset => Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| self.offset(*row)))),
            MetadataKey::Timestamp => {
                let micros: ArrayRef =
                    Arc::new(Int64Array::from_iter(times().map(|time| time.to_millis()?.checked_mul(1000))));
                types::recast(&micros, &metadata_key.data_type())?
            }
            MetadataKey::TimestampType => Arc::new(StringArray::from_iter_values(times().map(|time| match time {
                Timestamp::NotAvailable => "NoTimestampType",
                Timestamp::CreateTime(_) => "CreateTime",
                Timestamp::LogAppendTime(_) => "LogAppendTime",
            }))),
            MetadataKey::Headers => {
                let each = || rows.iter().filter_map(|row| self.headers.as_ref()?.get(*row));
                let keys = Arc::new(StringArray::from_iter(each().flatten().map(|(key, _)| Some(key))));
                let values = Arc::new(BinaryArray::from_iter(each().flatten().map(|(_, value)| value.as_ref())));
                let all = StructArray::try_new(header_fields(), vec![keys, values], None)?;
                let item = arrow::datatypes::Field::new_list_field(all.data_type().clone(), true).into();
                Arc::new(ListArray::try_new(
                    item,
                    OffsetBuffer::from_lengths(each().map(Vec::len)),
                    Arc::new(all),
                    None,
                )?)
            }
        })
    }
}
