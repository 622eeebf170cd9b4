//! A folder of parts, perhaps in folders by the values of some columns. A commit shows those that are finished.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{Array, RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tailrace_plan::text::{show, size};
use tailrace_plan::{Error, Result};

use super::encoder::{Encoder, Style};
use super::shelf::{Part, Shelf, append_to, cut_back};
use super::{Moment, Prepared, Saved, Sink, Writing, unwritable};
use crate::listing::{NULL_FOLDER, escape};

/// With more folders under way, the part that was begun first is finished.
const MOST_OPEN_PARTS: usize = 128;

#[derive(Default, Serialize, Deserialize)]
struct State {
    /// The number of the next part.
    next: u64,
    /// Those that the commit shows, and those that go on, with their lengths.
    finished: Vec<Part>,
    open: Vec<(Part, u64)>,
}

struct Open {
    number: u64,
    began: Instant,
    encoder: Option<Encoder>,
    /// Its rows so far, and about how many bytes they have.
    rows: u64,
    bytes: u64,
}

pub struct Parts {
    shelf: Arc<Shelf>,
    style: Style,
    /// The columns that name folders, with their names, and the others.
    partitions: Vec<(usize, String)>,
    stored: Vec<usize>,
    most_bytes: u64,
    /// How long a part stays open through commits.
    lifetime: Duration,
    open: BTreeMap<String, Open>,
    finished: Vec<Part>,
    next: u64,
    /// Whether hidden parts stay when it is dropped.
    is_kept: bool,
}

impl Parts {
    pub fn open(path: &str, writing: Writing) -> Result<Parts> {
        let (options, fields) = (writing.options, writing.schema.fields());
        let named = |column: usize| (column, escape(fields[column].name().as_bytes()));
        let partitions = Vec::from_iter(options.roles.partition_columns(fields)?.into_iter().map(named));
        let stored = Vec::from_iter((0..fields.len()).filter(|column| partitions.iter().all(|(own, _)| own != column)));
        if stored.is_empty() {
            return Err(Error::query("PARTITIONED BY leaves no column for the files").hint("leave one out of it"));
        }
        let style = Style::new(&writing, path, true, writing.schema.project(&stored)?.into())?;
        let parse = |text: &str| size::parse_bytes(text).filter(|bytes| *bytes > 0);
        let most_bytes = options.parsed("sink.rolling-policy.file-size", "write an amount like '128MB'", parse)?;
        let lifetime = options.duration("sink.rolling-policy.rollover-interval")?;
        let shelf = Arc::new(Shelf::open(options, path, &writing.id(), style.format.extension())?);
        let mut parts = Parts {
            lifetime: lifetime.filter(|_| style.is_text() && !shelf.is_remote()).unwrap_or_default(),
            most_bytes: most_bytes.unwrap_or(128 << 20),
            is_kept: writing.resumable.is_some(),
            open: BTreeMap::new(),
            finished: vec![],
            next: 0,
            shelf,
            style,
            partitions,
            stored,
        };
        writing.saved()?.map_or(Ok(()), |state| parts.resume(state)).map_err(|error| unwritable(path, error))?;
        Ok(parts)
    }

    fn resume(&mut self, state: State) -> io::Result<()> {
        self.shelf.publish(&state.finished)?;
        self.shelf.clear(&Vec::from_iter(state.open.iter().map(|(part, _)| part.number)))?;
        for (Part { number, folder }, bytes) in state.open {
            cut_back(&self.shelf.file(number), bytes)?;
            self.open.insert(folder, Open { number, began: Instant::now(), encoder: None, rows: 0, bytes });
        }
        self.next = state.next;
        Ok(())
    }

    fn finish(&mut self, folder: &str) -> io::Result<()> {
        let Some((folder, Open { number, encoder, .. })) = self.open.remove_entry(folder) else { return Ok(()) };
        self.finished.push(Part { number, folder });
        encoder.map_or(Ok(()), |encoder| encoder.finish().map(drop))
    }

    /// Adds rows to a folder's part, and to the next when that is full.
    fn add(&mut self, folder: &str, mut rest: RecordBatch) -> io::Result<()> {
        const FIRST_ROWS: u64 = 64;
        loop {
            if self.open.len() >= MOST_OPEN_PARTS && !self.open.contains_key(folder) {
                let oldest = self.open.iter().min_by_key(|(_, own)| own.number).map(|(folder, _)| folder.clone());
                self.finish(&oldest.unwrap_or_default())?;
            }
            let open = self.open.entry(folder.into()).or_insert_with(|| {
                self.next += 1;
                Open { number: self.next - 1, began: Instant::now(), encoder: None, rows: 0, bytes: 0 }
            });
            let file = self.shelf.file(open.number);
            let encoder = match open.encoder.take() {
                Some(encoder) => open.encoder.insert(encoder),
                None => open.encoder.insert(Encoder::new(&self.style, append_to(&file)?)?),
            };
            let room = self.most_bytes.saturating_sub(open.bytes).saturating_mul(open.rows) / open.bytes.max(1);
            let rows = rest.num_rows().min(room.min(4 * open.rows).max(FIRST_ROWS) as usize);
            encoder.write(&rest.slice(0, rows))?;
            (open.rows, open.bytes) = (open.rows + rows as u64, file.metadata()?.len() + encoder.held_bytes());
            if open.bytes >= self.most_bytes {
                self.finish(folder)?;
            }
            rest = rest.slice(rows, rest.num_rows() - rows);
            if rest.num_rows() == 0 {
                return Ok(());
            }
        }
    }

    /// The rows of each folder.
    fn split(&self, batch: &RecordBatch) -> BTreeMap<String, Vec<u32>> {
        let columns =
            Vec::from_iter(self.partitions.iter().map(|(own, _)| (batch.column(*own), show(batch.column(*own)))));
        let mut rows: BTreeMap<Vec<Option<Vec<u8>>>, Vec<u32>> = BTreeMap::new();
        for row in 0..batch.num_rows() {
            let value = |(column, show): &(&arrow::array::ArrayRef, tailrace_plan::text::Show)| {
                let mut text = vec![];
                column.is_valid(row).then(|| show(row, &mut text)).map(|()| text)
            };
            rows.entry(columns.iter().map(value).collect()).or_default().push(row as u32);
        }
        let mut folders: BTreeMap<String, Vec<u32>> = BTreeMap::new();
        for (values, rows) in rows {
            let folder = self.partitions.iter().zip(values).map(|((_, name), value)| {
                format!("{name}={}/", value.map_or(NULL_FOLDER.into(), |value| escape(&value)))
            });
            folders.entry(folder.collect()).or_default().extend(rows);
        }
        folders
    }

    fn is_old(&self, open: &Open) -> bool {
        open.began.elapsed() >= self.lifetime
    }

    /// Finishes the parts that a commit shows, and gives the lengths of the others.
    fn roll(&mut self, moment: Moment) -> io::Result<State> {
        // A result with no rows still says what its columns are.
        if moment == Moment::End && self.next == 0 && self.partitions.is_empty() {
            self.add("", RecordBatch::new_empty(self.style.schema.clone()))?;
        }
        let due = self.open.iter().filter(|(_, own)| moment != Moment::Checkpoint || self.is_old(own));
        Vec::from_iter(due.map(|(folder, _)| folder.clone())).iter().try_for_each(|folder| self.finish(folder))?;
        let mut state = State { next: self.next, finished: std::mem::take(&mut self.finished), open: vec![] };
        for (folder, open) in &mut self.open {
            open.encoder.take().map(Encoder::finish).transpose()?;
            let part = Part { number: open.number, folder: folder.clone() };
            state.open.push((part, self.shelf.file(open.number).metadata()?.len()));
        }
        Ok(state)
    }
}

impl Sink for Parts {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let stored = batch.project(&self.stored)?;
        if self.partitions.is_empty() {
            return self.add("", stored).map_err(|error| unwritable(&self.shelf.path, error));
        }
        for (folder, rows) in self.split(batch) {
            let rows = take_record_batch(&stored, &UInt32Array::from(rows))?;
            self.add(&folder, rows).map_err(|error| unwritable(format_args!("{}{folder}", self.shelf.path), error))?;
        }
        Ok(())
    }

    fn is_due(&self) -> bool {
        !self.lifetime.is_zero() && self.open.values().any(|open| self.is_old(open))
    }

    fn prepare(&mut self, moment: Moment) -> Result<Prepared> {
        let state = self.roll(moment).map_err(|error| unwritable(&self.shelf.path, error))?;
        let numbers =
            Vec::from_iter(state.finished.iter().chain(state.open.iter().map(|(own, _)| own)).map(|own| own.number));
        let (first, second) = (self.shelf.clone(), self.shelf.clone());
        Ok(Prepared {
            saved: Saved { value: json!(state), rows: vec![] },
            secure: Box::new(move || first.secure(&numbers).map_err(|error| unwritable(&first.path, error))),
            commit: Box::new(move || second.publish(&state.finished).map_err(|error| unwritable(&second.path, error))),
        })
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        let numbers = self.open.values().map(|own| own.number).chain(self.finished.iter().map(|own| own.number));
        numbers.filter(|_| !self.is_kept).for_each(|number| _ = std::fs::remove_file(self.shelf.file(number)));
    }
}
