//! The text of one connection, which is handed in as it comes. Only whole records become morsels.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::sync::Arc;

use arrow::datatypes::Fields;
use parking_lot::Mutex;
use tailrace_common::{Error, Result};
use tailrace_plan::source::{Next, Partition, ScanRequest};

use super::partition::{TextInput, TextPartition, too_long};
use super::{MAX_RECORD_BYTES, TextOptions, TextTable};
use crate::formats::FileFormat;

const PIECE_BYTES: usize = 1 << 20;

/// The bytes that have come, and whether they are the last.
#[derive(Clone, Default)]
struct Inbox(Arc<Mutex<(VecDeque<u8>, bool)>>);

impl Read for Inbox {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (bytes, has_ended) = &mut *self.0.lock();
        if bytes.is_empty() && !*has_ended { Err(ErrorKind::WouldBlock.into()) } else { bytes.read(buffer) }
    }
}

pub struct Arriving {
    inbox: Inbox,
    partition: TextPartition,
}

impl Arriving {
    /// Starts to read a connection. If no format is given, the first line tells CSV from JSON.
    pub fn new(
        name: &str,
        fields: Fields,
        settings: TextOptions,
        format: Option<FileFormat>,
        request: Arc<ScanRequest>,
    ) -> Self {
        let table = TextTable::new(settings, format, fields);
        let inbox = Inbox::default();
        let input = TextInput::new(name.into(), None, Box::new(inbox.clone()), &table);
        Arriving { inbox, partition: TextPartition::new(input, table.into(), None, request) }
    }

    pub fn take(&mut self, bytes: &[u8], give: &mut dyn FnMut(Next) -> Result<()>) -> Result<()> {
        for piece in bytes.chunks(PIECE_BYTES) {
            if self.partition.unread().len() + piece.len() > MAX_RECORD_BYTES {
                return Err(too_long());
            }
            self.inbox.0.lock().0.extend(piece);
            self.drain(give)?;
        }
        Ok(())
    }

    /// Ends the text. A last line with no line end is an error, since it may have been cut short, unless it is a whole
    /// JSON value.
    pub fn finish(&mut self, give: &mut dyn FnMut(Next) -> Result<()>) -> Result<()> {
        let rest = self.partition.unread().trim_ascii();
        let is_whole = matches!(rest, [] | [b']'])
            || (matches!(rest, [b'{' | b'[', ..]) && serde_json::from_slice::<serde::de::IgnoredAny>(rest).is_ok());
        if !is_whole && self.partition.has_unended_record() {
            return Err(Error::data(format!("it ended in the middle of a row, {} bytes long so far", rest.len()))
                .hint("end each row with a line break, the last too"));
        }
        self.inbox.0.lock().1 = true;
        self.drain(give)
    }

    fn drain(&mut self, give: &mut dyn FnMut(Next) -> Result<()>) -> Result<()> {
        while let morsel @ Next::Morsel(_) = self.partition.next()? {
            give(morsel)?;
        }
        Ok(())
    }
}
