//! Reads a followed name as one partition, through all its generations. Each generation has its own header and line
//! numbers.

use std::sync::Arc;

use arrow::array::new_empty_array;
use tailrace_common::Result;
use tailrace_plan::source::{Bookmark, Decoded, Next, Partition, PartitionKind, ScanRequest};

use super::partition::{TextInput, TextPartition};
use super::{TextColumns, TextTable};
use crate::io::follow::{FollowedFile, LogReader, Turn};

pub struct Followed {
    name: String,
    log: Arc<LogReader>,
    table: Arc<TextTable>,
    columns: Option<Arc<TextColumns>>,
    request: Arc<ScanRequest>,
    /// The id of the generation that is being read, and its text.
    current: Option<(u64, Box<TextPartition>)>,
    /// True if that generation has not given a morsel yet. `position` is where the last morsel of any generation has
    /// ended.
    is_new: bool,
    position: u64,
}

impl Followed {
    pub(super) fn open(
        FollowedFile { file, log }: &FollowedFile,
        table: &Arc<TextTable>,
        columns: &Option<Arc<TextColumns>>,
        request: &Arc<ScanRequest>,
    ) -> Followed {
        // A file that appears after the query has begun is read from its start.
        if table.settings.starts_at_end && request.known.is_none() {
            log.skip_to_end();
        }
        Followed {
            name: file.name(),
            log: log.clone(),
            table: table.clone(),
            columns: columns.clone(),
            request: request.clone(),
            current: None,
            is_new: true,
            position: 0,
        }
    }

    /// Returns the text of the generation whose turn it is, from where its last morsel ended.
    fn text(&mut self, turn: &Turn) -> &mut TextPartition {
        self.current.take_if(|(id, _)| *id != turn.id);
        let begin = || {
            let input = TextInput::new(self.name.clone(), None, self.log.stream(turn), &self.table);
            let mut text = TextPartition::new(input, self.table.clone(), self.columns.clone(), self.request.clone());
            text.skip(turn.position, true);
            self.is_new = true;
            (turn.id, Box::new(text))
        };
        &mut self.current.get_or_insert_with(begin).1
    }

    /// Returns a morsel with no rows, which tells the next checkpoint where the log's generations are.
    fn empty_morsel(&self) -> Next {
        let empty = |column: &usize| new_empty_array(self.table.fields[*column].data_type());
        let columns = Vec::from_iter(self.request.columns.iter().map(empty));
        let detail = self.log.detail();
        let span = self.position..self.position;
        Next::Morsel(Box::new(move |_| {
            Ok(Decoded {
                columns: columns.clone(),
                span: span.clone(),
                detail: Some(detail.clone()),
                ..Decoded::default()
            })
        }))
    }
}

impl Partition for Followed {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn kind(&self) -> PartitionKind {
        PartitionKind::Transient
    }

    fn next(&mut self) -> Result<Next> {
        while let Some(turn) = self.log.turn()? {
            let text = self.text(&turn);
            match text.next()? {
                Next::Morsel(mut morsel) => {
                    self.position = text.position();
                    self.log.advance(&turn, self.position);
                    let detail = self.request.is_durable.then(|| self.log.detail());
                    let lines_before = std::mem::take(&mut self.is_new).then_some(0);
                    return Ok(Next::Morsel(Box::new(move |start| {
                        Ok(Decoded { detail: detail.clone(), lines_before, ..morsel.decode(start)? })
                    })));
                }
                next => {
                    text.release_buffer();
                    if !self.log.rest(&turn, matches!(next, Next::End)) {
                        break;
                    }
                    self.current = None;
                }
            }
        }
        Ok(if self.request.is_durable && self.log.is_unsaved() { self.empty_morsel() } else { self.log.sleep() })
    }

    fn start(&self) -> Result<Bookmark> {
        Ok(self.log.start())
    }

    /// The tracker has restored the log from the same bookmark already, since a file can only be told from others if
    /// all are known.
    fn seek(&mut self, bookmark: &Bookmark) -> Result<()> {
        self.position = bookmark.position;
        self.log.check_whole()
    }
}
