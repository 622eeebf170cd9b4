//! One file or pipe of text, cut into morsels.
//!
//! A plain file is cut into ranges of bytes, which workers read and decode at the same time. Each
//! takes the records that start in its range, guessing that the first starts after a line end.
//! Anything else can only be read in order, and is cut at the true ends of records as it is read.

use std::io::{ErrorKind, Read};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use tailrace_common::{Error, Result};
use tailrace_plan::source::{Bookmark, Decoded, Next, Partition, RowText, ScanRequest};

use super::rows::{RecordError, RowOutcomes};
use super::{Decoder, Layout, MAX_RECORD_BYTES, Sample, TextColumns, TextTable};
use crate::formats::infer::SAMPLE_ROWS;
use crate::io::bytes::{Pipe, Reopening, Stream, Waker};
use crate::io::decoding::{Coding, HEAD_BYTES, Text};
use crate::io::follow::Unfinished;
use crate::io::listing::File;

/// The most bytes in a morsel, unless a record is longer.
const MORSEL_BYTES: usize = 1 << 20;

pub fn too_long() -> Error {
    Error::data(format!("a row is longer than the limit of {} MB", MAX_RECORD_BYTES >> 20))
        .hint("look for a quote that is never closed; write a large JSON document as an array or as lines")
}

/// A stream of text, and what has been read of it but not used.
pub struct TextInput {
    pub name: String,
    file: Option<File>,
    stream: Stream,
    coding: Arc<OnceLock<Coding>>,
    pub waker: Waker,
    buffer: Vec<u8>,
    used: usize,
    pub ended: bool,
}

impl TextInput {
    pub(super) fn new(name: String, file: Option<File>, stream: Stream, table: &TextTable) -> TextInput {
        let size_bytes = file.as_ref().filter(|_| !table.settings.follows).map_or(u64::MAX, |file| file.size_bytes);
        let text = Text::new(stream, table.encoding_choice()).expecting(size_bytes);
        let coding = text.coding();
        TextInput {
            name,
            file,
            stream: Box::new(text),
            coding,
            waker: Waker::default(),
            buffer: vec![],
            used: 0,
            ended: false,
        }
    }

    pub fn file(file: &File, table: &TextTable, follows: bool) -> TextInput {
        let stream: Stream = match follows {
            true => Box::new(Unfinished::new(&file.path)),
            false => Box::new(Reopening::new(file)),
        };
        TextInput::new(file.name(), Some(file.clone()), stream, table)
    }

    /// Opens a named pipe, or standard input if the path is `-`.
    pub fn pipe(path: &str, table: &TextTable) -> Result<TextInput> {
        let failure = |error| Error::io(format!("read {path}"), error);
        let mut input = match path {
            "-" => TextInput::new("stdin".into(), None, Box::new(crate::io::stdin::Stdin), table),
            _ => TextInput::new(path.into(), None, Box::new(std::fs::File::open(path).map_err(failure)?), table),
        };
        input.stream = Box::new(Pipe::spawn(input.stream, input.waker.clone()).map_err(failure)?);
        Ok(input)
    }

    pub fn unread(&self) -> &[u8] {
        &self.buffer[self.used..]
    }

    /// Frees the buffer and the stream, when no more will be read through them.
    fn close(&mut self) {
        self.buffer = vec![];
        self.used = 0;
        self.stream = Box::new(std::io::empty());
    }

    /// Passes over some of the unread bytes.
    pub fn consume(&mut self, bytes: usize) {
        self.used += bytes;
    }

    /// Reads until `bytes` are unread, or there is no more for now.
    pub fn fill(&mut self, bytes: usize) -> Result<()> {
        let missing = bytes.saturating_sub(self.unread().len());
        if missing == 0 || self.ended {
            return Ok(());
        }
        self.buffer.drain(..std::mem::take(&mut self.used));
        let wanted = missing.max(64 << 10);
        match self.stream.by_ref().take(wanted as u64).read_to_end(&mut self.buffer) {
            Ok(count) => self.ended = count < wanted,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(Error::io(format!("read {}", self.name), error)),
        }
        Ok(())
    }

    /// Reads enough to tell the layout: some whole lines, unless there are no more.
    pub fn fill_head(&mut self) -> Result<()> {
        let mut wanted = HEAD_BYTES;
        loop {
            self.fill(wanted)?;
            let lines = memchr::memchr2_iter(b'\n', b'\r', self.unread()).take(8).count();
            if lines == 8 || self.unread().len() < wanted || wanted >= 4 << 20 {
                return Ok(());
            }
            wanted *= 2;
        }
    }

    /// Returns the average length of the unread lines.
    pub fn line_bytes(&self, layout: &dyn Layout) -> usize {
        self.unread().len() / (memchr::memchr_iter(layout.newline(), self.unread()).count() + 1) + 1
    }

    /// Returns the file, if it is neither compressed nor transcoded, so that positions in the text are positions in the
    /// file.
    pub fn plain_file(&self) -> Option<File> {
        let coding = self.coding.get()?;
        self.file.clone().filter(|_| !coding.is_compressed && coding.encoding.is_none())
    }
}

/// The layout and the decoder that a partition's morsels share.
struct FileDecoder {
    layout: Box<dyn Layout>,
    decoder: Box<Decoder>,
}

impl FileDecoder {
    /// Decodes `bytes[start..]`, which come after `lines` lines that no other morsel has counted.
    fn decode(&self, bytes: Vec<u8>, start: usize, lines: u32, span: Range<u64>) -> Result<Decoded> {
        let mut rows = RowOutcomes {
            line: lines,
            is_utf8: simdutf8::basic::from_utf8(&bytes[start..]).is_ok(),
            ..RowOutcomes::default()
        };
        let columns = (self.decoder)(&bytes, start, &mut rows)?;
        Ok(Self::decoded(columns, rows, bytes, span))
    }

    /// Returns a morsel whose only row is a record past the length limit, so that the error has its line.
    fn refuse(&self, lines: u32, span: Range<u64>) -> Result<Decoded> {
        let mut rows = RowOutcomes { line: lines, ..RowOutcomes::default() };
        let columns = (self.decoder)(&[], 0, &mut rows)?;
        rows.add(0..0, Err(Box::new(RecordError { error: too_long(), column: None, fatal: true })));
        Ok(Self::decoded(columns, rows, vec![], span))
    }

    fn decoded(columns: Vec<arrow::array::ArrayRef>, rows: RowOutcomes, bytes: Vec<u8>, span: Range<u64>) -> Decoded {
        let count = rows.good.len();
        let text = Some(RowText { bytes, rows: rows.good, lines: rows.line.into() });
        Decoded {
            columns,
            rows: count,
            progress_bytes: span.end - span.start,
            span,
            text,
            bad: rows.bad,
            ..Decoded::default()
        }
    }

    /// Decodes the records that start in `range` of a file.
    fn decode_range(&self, file: &File, range: Range<u64>, start: Option<u64>, lines: u32) -> Result<Decoded> {
        let size = &file.size_bytes;
        let from = start.unwrap_or(range.start - 1);
        let mut bytes = vec![];
        let mut slack = 4096;
        let target = range.end.saturating_sub(from) as usize;
        let decoded = loop {
            let wanted = ((target + slack) as u64).min(size - from) - bytes.len() as u64;
            let count = file.read_range(from + bytes.len() as u64, wanted, &mut bytes);
            if count.map_err(|error| file.unreadable(error))? < wanted as usize {
                return Err(Error::io(format!("read {}", file.name()), "it shrank while it was read"));
            }
            let first =
                if start.is_some() { Some(0) } else { memchr::memchr(self.layout.newline(), &bytes).map(|at| at + 1) };
            let Some(first) = first else { break self.decode(vec![], 0, lines, u64::MAX..u64::MAX)? };
            let mut end = first + if first < target { self.layout.cut(&bytes[first..], target - first) } else { 0 };
            if end < target && from + bytes.len() as u64 == *size {
                end = bytes.len();
            }
            let span = from + first as u64..from + end as u64;
            if end >= target {
                bytes.truncate(end);
                break self.decode(bytes, first, lines, span)?;
            }
            if slack > MAX_RECORD_BYTES {
                let before = memchr::memchr_iter(self.layout.newline(), &bytes[first..end]).count();
                break self.refuse(lines + before as u32, span)?;
            }
            slack *= 4;
            slack = slack.min(MAX_RECORD_BYTES + 1);
        };
        Ok(Decoded { guessed: start.is_none(), ..decoded })
    }
}

/// Some decoded morsels of a file.
pub struct SampledMorsels {
    pub morsels: Vec<Decoded>,
    /// True if the morsels come from across the file, and not just from its start.
    pub is_spread: bool,
    /// True if they hold all of the file's rows.
    pub is_whole: bool,
}

pub struct TextPartition {
    input: TextInput,
    table: Arc<TextTable>,
    columns: Option<Arc<TextColumns>>,
    request: Arc<ScanRequest>,
    format: Option<Arc<FileDecoder>>,
    /// The file, if it is read by ranges.
    ranged: Option<Arc<File>>,
    morsel_bytes: usize,
    /// The position at which the next morsel starts. `at_record` says that a record is known to start there.
    position: u64,
    at_record: bool,
    /// The records that end at or before this position are passed over. The flag says whether their lines are counted.
    skip: (u64, bool),
    /// The number of lines that have been passed over, which the next morsel counts.
    lines: u32,
    last_byte: Option<u8>,
    /// The part of the file's size that is still to be reported as progress, if the text has another length than the
    /// file.
    unreported_bytes: Option<u64>,
}

impl TextPartition {
    pub(super) fn new(
        input: TextInput,
        table: Arc<TextTable>,
        columns: Option<Arc<TextColumns>>,
        request: Arc<ScanRequest>,
    ) -> Self {
        TextPartition {
            input,
            table,
            columns,
            request,
            format: None,
            ranged: None,
            morsel_bytes: 0,
            position: 0,
            at_record: true,
            skip: (0, true),
            lines: 0,
            last_byte: None,
            unreported_bytes: None,
        }
    }

    /// Makes the partition pass over the records that end at or before a position. `counts_lines` says that no earlier
    /// run has counted their lines.
    pub(super) fn skip(&mut self, position: u64, counts_lines: bool) {
        self.skip = (position, counts_lines);
    }

    /// Returns the position at which the last morsel ends.
    pub(super) fn position(&self) -> u64 {
        self.position
    }

    /// Frees the memory that the partition does not need while it waits, as thousands of followed files may.
    pub(super) fn release_buffer(&mut self) {
        self.input.buffer.drain(..std::mem::take(&mut self.input.used));
        self.input.buffer.shrink_to_fit();
    }

    /// Returns the bytes that have been read and are in no morsel yet.
    pub(super) fn unread(&self) -> &[u8] {
        self.input.unread()
    }

    /// Returns true if the unread bytes are part of a record, and not just lines that come before the first record.
    pub(super) fn has_unended_record(&self) -> bool {
        self.format.is_some()
            || !self.unread().ends_with(b"\n")
            || memchr::memchr_iter(b'"', self.unread()).count() % 2 == 1
    }

    /// Decodes up to `count` morsels from across a plain file, or from the start of any other.
    pub(super) fn sample(mut self, count: u64) -> Result<SampledMorsels> {
        let mut morsels = vec![];
        while (morsels.len() as u64) < count {
            let Next::Morsel(mut morsel) = self.next()? else {
                return Ok(SampledMorsels { morsels, is_spread: true, is_whole: self.ranged.is_none() });
            };
            morsels.push(morsel.decode(None)?);
            if let Some(file) = &self.ranged {
                let last_start = file.size_bytes.saturating_sub(self.morsel_bytes as u64);
                self.position = self.position.max(last_start * morsels.len() as u64 / (count - 1).max(1));
            }
        }
        Ok(SampledMorsels { morsels, is_spread: self.ranged.is_some(), is_whole: false })
    }

    /// Settles the layout. Returns `None` if too little text has come for that.
    fn settle(&mut self) -> Result<Option<Arc<FileDecoder>>> {
        let input = &mut self.input;
        let table = &self.table;
        input.fill_head()?;
        let head = input.unread();
        let lines = memchr::memchr_iter(super::newline_of(head), head.trim_ascii_start()).count() as u64;
        if !input.ended && head.len() < HEAD_BYTES && lines <= table.settings.skip_lines.unwrap_or(0) {
            return Ok(None);
        }
        let layout = table.layout(head, input.ended)?;
        let columns = match self.columns.take() {
            Some(columns) => columns,
            None => {
                let mut sample = Sample::new(table);
                sample.add_head(input, table, SAMPLE_ROWS)?;
                if sample.rows == 0 && !input.ended && layout.cut(&input.unread()[layout.start()..], 1) == 0 {
                    return Ok(None);
                }
                table.columns(table.readings.get_or_init(|| sample.readings(table)), &self.request)?
            }
        };
        let notify = |notice: String| (self.request.notify)(format!("{}: {notice}", input.name));
        if let Some(Coding { encoding: Some(encoding), is_guessed: true, .. }) = input.coding.get() {
            notify(format!(
                "the text is not UTF-8, and is read as {}; if that is wrong, set the option encoding",
                encoding.name()
            ));
        }
        let decoder = layout.decoder(columns, &notify)?;
        self.morsel_bytes =
            self.request.morsel_rows.saturating_mul(input.line_bytes(layout.as_ref())).min(MORSEL_BYTES);
        self.ranged = input
            .plain_file()
            .filter(|_| layout.is_splittable() && !input.ended && !table.settings.follows)
            .map(Arc::new);
        self.unreported_bytes =
            input.file.as_ref().filter(|_| input.plain_file().is_none()).map(|file| file.size_bytes);
        self.pass(layout.start(), layout.newline());
        if self.ranged.is_some() {
            self.position = self.position.max(self.skip.0);
            self.input.close();
        }
        Ok(Some(self.format.insert(Arc::new(FileDecoder { layout, decoder })).clone()))
    }

    /// Passes over bytes that no morsel gets.
    fn pass(&mut self, bytes: usize, newline: u8) {
        if self.skip.1 {
            self.lines += memchr::memchr_iter(newline, &self.input.unread()[..bytes]).count() as u32;
        }
        self.take(bytes);
    }

    fn take(&mut self, bytes: usize) -> &[u8] {
        let taken = &self.input.buffer[self.input.used..][..bytes];
        self.last_byte = taken.trim_ascii_end().last().copied().or(self.last_byte);
        self.input.used += bytes;
        self.position += bytes as u64;
        taken
    }

    fn next_range(&mut self, format: Arc<FileDecoder>, file: Arc<File>) -> Next {
        if self.position >= file.size_bytes {
            return Next::End;
        }
        let range = self.position..file.size_bytes.min(self.position + self.morsel_bytes as u64);
        let known = std::mem::take(&mut self.at_record).then_some(range.start);
        let lines = std::mem::take(&mut self.lines);
        self.position = range.end;
        Next::Morsel(Box::new(move |start: Option<u64>| {
            format.decode_range(&file, range.clone(), start.or(known), lines)
        }))
    }

    fn next_block(&mut self, format: Arc<FileDecoder>) -> Result<Next> {
        let mut wanted = self.morsel_bytes + 4096;
        let length = loop {
            self.input.fill(wanted)?;
            let unread = self.input.unread();
            let skipping = self.skip.0.saturating_sub(self.position) as usize;
            let skipped = format.layout.cut(&unread[..skipping.min(unread.len())], usize::MAX);
            let skipped = if self.input.ended && skipping >= unread.len() { unread.len() } else { skipped };
            if skipped > 0 {
                self.pass(skipped, format.layout.newline());
                continue;
            }
            match format.layout.cut(unread, self.morsel_bytes) {
                _ if unread.is_empty() && self.input.ended => {
                    return format.layout.check_end(self.last_byte).map(|()| Next::End);
                }
                0 if self.input.ended => break unread.len(),
                0 if unread.len() > MAX_RECORD_BYTES => {
                    let lines = self.lines;
                    let at = self.position;
                    self.input.buffer = vec![];
                    self.input.used = 0;
                    self.input.ended = true;
                    return Ok(Next::Morsel(Box::new(move |_| format.refuse(lines, at..at))));
                }
                0 if unread.len() < wanted => return Ok(Next::Pending),
                0 => wanted = (2 * unread.len()).min(MAX_RECORD_BYTES + 1),
                length => break length,
            }
        };
        let span = self.position..self.position + length as u64;
        let lines = std::mem::take(&mut self.lines);
        let mut bytes = self.take(length).to_vec();
        // Compressed text is taken to be five times as long as its file. The last morsel makes up the difference.
        let is_last = self.input.ended && self.input.unread().is_empty();
        let progress = self.unreported_bytes.as_mut().map(|left| {
            let share = if is_last { *left } else { (length as u64 / 5).min(*left / 4) };
            *left -= share;
            share
        });
        Ok(Next::Morsel(Box::new(move |_| {
            let decoded = format.decode(std::mem::take(&mut bytes), 0, lines, span.clone())?;
            Ok(Decoded { progress_bytes: progress.unwrap_or(decoded.progress_bytes), ..decoded })
        })))
    }
}

impl Partition for TextPartition {
    fn name(&self) -> String {
        self.input.name.clone()
    }

    fn next(&mut self) -> Result<Next> {
        let Some(format) = self.format.clone().map_or_else(|| self.settle(), |format| Ok(Some(format)))? else {
            return Ok(Next::Pending);
        };
        let next = match self.ranged.clone() {
            Some(file) => self.next_range(format, file),
            None => self.next_block(format)?,
        };
        if self.input.ended && self.input.unread().is_empty() {
            // Ten thousand files may wait for their turn to end; none keeps its buffers meanwhile.
            self.input.close();
        }
        Ok(next)
    }

    fn start(&self) -> Result<Bookmark> {
        let detail = self.input.file.as_ref().map(File::fingerprint).transpose()?;
        Ok(Bookmark { position: 0, detail: detail.unwrap_or_default() })
    }

    /// A pipe cannot go back, so whatever it has now is taken to follow the bookmark.
    fn seek(&mut self, bookmark: &Bookmark) -> Result<()> {
        let Some(file) = &self.input.file else { return Ok(()) };
        let file = file.as_it_was(&bookmark.detail, true)?;
        let stream = Box::new(Reopening::new(&file).take(file.size_bytes));
        self.input = TextInput::new(file.name(), Some(file), stream, &self.table);
        self.skip(bookmark.position, bookmark.position == 0);
        Ok(())
    }
}
