//! Decodes messages that are not Avro. Each becomes a line of JSON, or one line for each key that it changes.

use std::collections::BTreeMap;
use std::sync::Arc;

use tailrace_common::text::write_json_string;
use tailrace_common::{Error, ErrorKind, Result};
use tailrace_plan::keyed::REMOVES;
use tailrace_plan::source::{Decoded, ScanRequest};

use crate::formats::infer::Hints;
use crate::formats::message::json::{match_members, members};
use crate::formats::text::Lines;
use crate::kafka::batch::MessageBatch;
use crate::kafka::debezium::{Change, JsonEvents, Recent, Truncations};
use crate::kafka::layout::MessageLayout;
use crate::kafka::rows::extents;

pub struct JsonDecoder {
    layout: Arc<MessageLayout>,
    lines: Lines,
    debezium: Option<Debezium>,
}

struct Debezium {
    events: JsonEvents,
    /// A reader of only the keys, for truncations.
    key_events: JsonEvents,
    truncations: Truncations,
}

/// JSON lines, with the number of each line's message, and the errors of the lines that stand for bad messages.
#[derive(Default)]
struct MessageLines {
    bytes: Vec<u8>,
    messages: Vec<usize>,
    errors: BTreeMap<u32, Error>,
}

impl MessageLines {
    /// Ends the line that starts at the byte `start`.
    fn end_line(&mut self, start: usize, message: usize) {
        self.bytes[start..].iter_mut().filter(|byte| **byte == b'\n').for_each(|byte| *byte = b' ');
        self.bytes.push(b'\n');
        self.messages.push(message);
    }

    /// Adds a line that is `object` with more members, which override any of the same name.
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

impl JsonDecoder {
    /// `debezium` is present if the messages are Debezium's events, and has the key's columns among those of the value.
    pub fn new(
        layout: &Arc<MessageLayout>,
        hints: &Hints,
        request: &ScanRequest,
        debezium: Option<(Vec<usize>, Truncations)>,
    ) -> JsonDecoder {
        let debezium = debezium.map(|(key, truncations)| Debezium {
            events: JsonEvents::new(layout, &request.columns, key.clone(), &request.notify),
            key_events: JsonEvents::new(layout, &[], key, &request.notify),
            truncations,
        });
        let lines = Lines::new(layout.fields.clone(), hints.clone(), request.clone());
        JsonDecoder { layout: layout.clone(), lines, debezium }
    }

    /// Decodes a batch. The `line` of each row is the number of its message.
    pub fn decode(&self, batch: &mut MessageBatch) -> Result<Decoded> {
        if self.layout.value.0.is_json()
            && let Some(lines) = batch.take_lines()
        {
            return self.lines.decode(lines);
        }
        let MessageLines { bytes, messages, mut errors } = self.to_lines(batch)?;
        let mut decoded = self.lines.decode(bytes)?;
        for bad in &mut decoded.bad {
            if let Some(error) = errors.remove(&bad.extent.line) {
                bad.error = error;
                bad.extent.bytes.start += 1;
            }
        }
        for extent in extents(&mut decoded) {
            extent.line = messages[extent.line as usize] as u32;
        }
        Ok(decoded)
    }

    fn to_lines(&self, batch: &MessageBatch) -> Result<MessageLines> {
        let mut lines = MessageLines::default();
        let mut recent = Recent::default();
        for message in 0..batch.len() {
            let start = lines.bytes.len();
            let count = lines.messages.len();
            let added = match &self.debezium {
                Some(debezium) => debezium.add_event(batch, message, &mut recent, &mut lines),
                None => self.add_row(batch, message, &mut lines),
            };
            match added {
                Err(error) if error.kind() == ErrorKind::Data => {
                    // A line that is not JSON keeps the message's place among the rows, and its text for `rejects`.
                    lines.bytes.truncate(start);
                    lines.messages.truncate(count);
                    lines.bytes.extend(b"!".iter().chain(batch.value(message).unwrap_or_default()));
                    lines.errors.insert(count as u32, error);
                    lines.end_line(start, message);
                }
                added => added?,
            }
        }
        Ok(lines)
    }

    fn add_row(&self, batch: &MessageBatch, message: usize, lines: &mut MessageLines) -> Result<()> {
        let MessageLayout { fields, value: (format, _), is_changelog, .. } = &*self.layout;
        let (key, value) = (batch.key(message), batch.value(message));
        let mut json = vec![];
        match value {
            Some(value) if format.is_comment(value) => return Ok(()),
            Some(value) => format.to_json(value, &mut json)?,
            None => json.extend(b"{}"),
        }
        self.layout.check_parts(key, value)?;
        let mut key_json = vec![];
        let mut more = vec![];
        if let Some(((format, columns), key)) = self.layout.key.as_ref().zip(key) {
            format.to_json(key, &mut key_json)?;
            let members = members(&key_json)?;
            for (found, column) in match_members(&format.fields, &members).into_iter().zip(columns) {
                more.extend(found?.map(|at| (fields[*column].name().as_str(), members[at].1.get())));
            }
        }
        more.extend(is_changelog.then_some((REMOVES, if value.is_some() { "false" } else { "true" })));
        lines.add(&json, &more, message)
    }
}

impl Debezium {
    fn add_event(
        &self,
        batch: &MessageBatch,
        message: usize,
        recent: &mut Recent,
        lines: &mut MessageLines,
    ) -> Result<()> {
        for change in self.events.read(batch.key(message), batch.value(message), recent)? {
            let removed = match change {
                Change::Upsert(_, line) => {
                    let start = lines.bytes.len();
                    lines.bytes.extend(line);
                    lines.end_line(start, message);
                    continue;
                }
                Change::Remove(key) => [key].into(),
                Change::Truncate => {
                    self.truncations.live_keys(batch, message, |batch| self.key_events.read_all(batch))?
                }
            };
            for key in removed {
                let start = lines.bytes.len();
                self.events.write_removal(&key, &mut lines.bytes)?;
                lines.end_line(start, message);
            }
        }
        Ok(())
    }
}
