//! From messages to columns. Each becomes a line of JSON, or one for each key that it changes.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::OffsetBuffer;
use rdkafka::message::{BorrowedMessage, Headers, Message};
use rdkafka::{ClientConfig, Timestamp};
use tailrace_common::text::write_json_string;
use tailrace_common::{Error, ErrorKind, Result, types};
use tailrace_expr::functions::cast;
use tailrace_plan::keyed::REMOVES;
use tailrace_plan::source::{Decoded, ScanRequest};

use super::debezium::{Change, Events, Recent};
use super::offsets::Place;
use super::shape::{Fact, Shape, header_fields};
use super::truncation::Truncations;
use crate::api::Options;
use crate::formats::infer::Hints;
use crate::formats::message::{match_members, members};
use crate::formats::text::Lines;

type Header = (String, Option<Vec<u8>>);

/// Messages of one partition, copied out of the client's buffers.
pub struct Messages {
    place: Arc<Place>,
    /// The offset from which the job has read the partition, in all its runs.
    origin: i64,
    /// Each value and then a line end, with its key before it if that is wanted.
    bytes: Vec<u8>,
    all: Vec<Copied>,
    /// Each one's, if they are wanted.
    times: Option<Vec<Timestamp>>,
    headers: Option<Vec<Vec<Header>>>,
    wants_keys: bool,
}

struct Copied {
    offset: i64,
    key: Option<Range<u32>>,
    value: Option<Range<u32>>,
}

impl Messages {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Says whether the next may follow: lines are counted in 32 bits.
    pub fn push(&mut self, message: &BorrowedMessage) -> bool {
        let mut copy = |bytes: &[u8]| {
            self.bytes.extend_from_slice(bytes);
            (self.bytes.len() - bytes.len()) as u32..self.bytes.len() as u32
        };
        let key = if self.wants_keys { message.key().map(&mut copy) } else { None };
        self.all.push(Copied { offset: message.offset(), key, value: message.payload().map(copy) });
        self.bytes.push(b'\n');
        self.times.iter_mut().for_each(|times| times.push(message.timestamp()));
        if let Some(headers) = &mut self.headers {
            let own = message.headers().into_iter().flat_map(|all| (0..all.count()).filter_map(|at| all.try_get(at)));
            headers.push(own.map(|header| (header.key.into(), header.value.map(Into::into))).collect());
        }
        message.offset() - self.all[0].offset < 1 << 31
    }

    fn get(&self, range: &Option<Range<u32>>) -> Option<&[u8]> {
        range.as_ref().map(|range| &self.bytes[range.start as usize..range.end as usize])
    }

    /// Whether its bytes are JSON lines as they are, if they are JSON at all.
    fn are_lines(&self) -> bool {
        let has_value = |own: &Copied| self.get(&own.value).is_some_and(|value| !value.trim_ascii_start().is_empty());
        memchr::memchr_iter(b'\n', &self.bytes).count() == self.all.len() && self.all.iter().all(has_value)
    }

    /// A fact about some of them.
    fn column(&self, fact: Fact, rows: &[usize]) -> Result<ArrayRef> {
        let times = || rows.iter().map(|row| self.times.as_ref().map_or(Timestamp::NotAvailable, |times| times[*row]));
        Ok(match fact {
            Fact::Topic => Arc::new(StringArray::from(vec![self.place.0.as_str(); rows.len()])),
            Fact::Partition => Arc::new(Int32Array::from_value(self.place.1, rows.len())),
            Fact::Offset => Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| self.all[*row].offset))),
            Fact::Timestamp => {
                let micros: ArrayRef =
                    Arc::new(Int64Array::from_iter(times().map(|own| own.to_millis()?.checked_mul(1000))));
                types::recast(&micros, &fact.data_type())?
            }
            Fact::TimestampType => Arc::new(StringArray::from_iter_values(times().map(|own| match own {
                Timestamp::NotAvailable => "NoTimestampType",
                Timestamp::CreateTime(_) => "CreateTime",
                Timestamp::LogAppendTime(_) => "LogAppendTime",
            }))),
            Fact::Headers => {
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

pub struct Decoder {
    shape: Arc<Shape>,
    lines: Lines,
    /// The requested columns that are metadata, each with its place among those.
    facts: Vec<(usize, usize, Fact)>,
    wants_keys: bool,
    debezium: Option<(Events, Truncations)>,
}

/// JSON lines, with the message of each and what is wrong with some.
#[derive(Default)]
struct Text {
    bytes: Vec<u8>,
    messages: Vec<usize>,
    flaws: BTreeMap<u32, Error>,
}

impl Text {
    /// Ends the line that starts at a place.
    fn end_line(&mut self, start: usize, message: usize) {
        self.bytes[start..].iter_mut().filter(|byte| **byte == b'\n').for_each(|byte| *byte = b' ');
        self.bytes.push(b'\n');
        self.messages.push(message);
    }

    /// Adds a line that is an object with more members, which take the place of any with their names.
    fn add(&mut self, object: &[u8], more: &[(&str, &str)], message: usize) -> Result<()> {
        let [b'{', inner @ .., b'}'] = object.trim_ascii() else {
            return Err(members(object).err().unwrap_or_else(|| Error::data("broken JSON: expected an object")));
        };
        let start = self.bytes.len();
        self.bytes.push(b'{');
        self.bytes.extend(inner.trim_ascii());
        for (name, value) in more {
            self.bytes.extend((self.bytes.len() > start + 1).then_some(b','));
            write_json_string(name.as_bytes(), &mut self.bytes);
            self.bytes.extend(b":".iter().chain(value.as_bytes()));
        }
        self.bytes.push(b'}');
        self.end_line(start, message);
        Ok(())
    }
}

impl Decoder {
    pub fn new(
        shape: &Arc<Shape>,
        hints: &Hints,
        options: &Options,
        config: &ClientConfig,
        request: &ScanRequest,
    ) -> Result<Decoder> {
        let fact = |column: &usize| shape.facts.iter().find(|(own, _)| own == column).map(|(_, fact)| *fact);
        let facts =
            request.columns.iter().enumerate().filter_map(|(at, column)| Some((at, *column, fact(column)?))).collect();
        let columns = Vec::from_iter(request.columns.iter().copied().filter(|column| fact(column).is_none()));
        let (format, notify) = (&shape.value.0, &request.notify);
        let wants_keys =
            shape.is_changelog || shape.key.iter().any(|(_, keys)| keys.iter().any(|key| columns.contains(key)));
        let debezium = format.is_debezium.then(|| options.roles.key_columns(&format.fields)).transpose()?.map(|key| {
            let of_keys = Events::new(shape, &[], key.clone(), notify);
            (Events::new(shape, &columns, key, notify), Truncations::new(of_keys, config, options, notify))
        });
        let lines = Lines::new(shape.fields.clone(), hints.clone(), ScanRequest { columns, ..request.clone() });
        Ok(Decoder { shape: shape.clone(), lines, facts, wants_keys, debezium })
    }

    /// None yet, with room for what it needs of each.
    pub fn messages(&self, place: &Arc<Place>, origin: i64) -> Messages {
        let wants = |facts: &[Fact]| self.facts.iter().any(|(.., fact)| facts.contains(fact));
        Messages {
            place: place.clone(),
            origin,
            bytes: vec![],
            all: vec![],
            times: wants(&[Fact::Timestamp, Fact::TimestampType]).then(Vec::new),
            headers: wants(&[Fact::Headers]).then(Vec::new),
            wants_keys: self.wants_keys,
        }
    }

    /// Adds the lines of one of some messages.
    fn add(&self, messages: &Messages, message: usize, recent: &mut Recent, text: &mut Text) -> Result<()> {
        let copied = &messages.all[message];
        let (key, value) = (messages.get(&copied.key), messages.get(&copied.value));
        let Some((events, truncations)) = &self.debezium else { return self.add_row(key, value, message, text) };
        for change in events.read(key, value, recent)? {
            let removed = match change {
                Change::Upsert(_, line) => {
                    let start = text.bytes.len();
                    text.bytes.extend(line);
                    text.end_line(start, message);
                    continue;
                }
                Change::Remove(key) => [key].into(),
                Change::Truncate => truncations.live_keys(&messages.place, messages.origin, copied.offset)?,
            };
            for key in removed {
                let start = text.bytes.len();
                events.write_removal(&key, &mut text.bytes)?;
                text.end_line(start, message);
            }
        }
        Ok(())
    }

    fn add_row(&self, key: Option<&[u8]>, value: Option<&[u8]>, message: usize, text: &mut Text) -> Result<()> {
        let (Shape { fields, value: (format, _), is_changelog, .. }, mut json, mut key_json) =
            (&*self.shape, vec![], vec![]);
        match value {
            Some(value) if format.is_comment(value) => return Ok(()),
            Some(value) => format.to_json(value, &mut json)?,
            None if *is_changelog => json.extend(b"{}"),
            None => {
                return Err(
                    Error::data("the message has no value").hint("for tombstones, use the connector upsert-kafka")
                );
            }
        }
        let mut more = vec![];
        match self.shape.key.as_ref().zip(key) {
            Some(((format, columns), key)) => {
                format.to_json(key, &mut key_json)?;
                let members = members(&key_json)?;
                for (found, column) in match_members(&format.fields, &members).into_iter().zip(columns) {
                    more.extend(found?.map(|at| (fields[*column].name().as_str(), members[at].1.get())));
                }
            }
            None if *is_changelog => return Err(Error::data("the message has no key")),
            None => {}
        }
        more.extend(is_changelog.then_some((REMOVES, if value.is_some() { "false" } else { "true" })));
        text.add(&json, &more, message)
    }

    fn text(&self, messages: &mut Messages) -> Result<Text> {
        if self.shape.value.0.is_json() && !self.shape.is_changelog && !self.wants_keys && messages.are_lines() {
            return Ok(Text {
                bytes: std::mem::take(&mut messages.bytes),
                messages: (0..messages.len()).collect(),
                ..Text::default()
            });
        }
        let (mut text, mut recent) = (Text::default(), Recent::default());
        for (index, own) in messages.all.iter().enumerate() {
            let (start, lines, value) = (text.bytes.len(), text.messages.len(), messages.get(&own.value));
            match self.add(messages, index, &mut recent, &mut text) {
                Err(error) if error.kind() == ErrorKind::Data => {
                    // A line that is no JSON keeps the message's place, and its text for `rejects`.
                    text.bytes.truncate(start);
                    text.messages.truncate(lines);
                    text.bytes.extend(b"!".iter().chain(value.unwrap_or_default()));
                    text.flaws.insert(lines as u32, error);
                    text.end_line(start, index);
                }
                added => added?,
            }
        }
        Ok(text)
    }

    pub fn decode(&self, messages: &mut Messages, span: Range<u64>) -> Result<Decoded> {
        let Text { bytes, messages: of_lines, mut flaws } = self.text(messages)?;
        let (mut decoded, first) =
            (self.lines.decode(bytes)?, messages.all.first().map_or(span.end as i64, |own| own.offset));
        let good = decoded.text.as_mut().map_or(&mut [][..], |text| &mut text.rows);
        if !self.facts.is_empty() {
            let rows = Vec::from_iter(good.iter().map(|extent| of_lines[extent.line as usize]));
            for (at, column, fact) in &self.facts {
                let values =
                    cast::convert(&messages.column(*fact, &rows)?, self.shape.fields[*column].data_type(), false)?;
                decoded.columns.insert(*at, values);
            }
        }
        for bad in &mut decoded.bad {
            if let Some(flaw) = flaws.remove(&bad.extent.line) {
                (bad.error, bad.extent.bytes.start) = (flaw, bad.extent.bytes.start + 1);
            }
        }
        for extent in good.iter_mut().chain(decoded.bad.iter_mut().map(|bad| &mut bad.extent)) {
            extent.line = (messages.all[of_lines[extent.line as usize]].offset - first) as u32;
        }
        Ok(Decoded { span, lines_before: Some(first as u64), ..decoded })
    }
}
