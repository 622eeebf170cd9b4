//! The sink that writes a folder of part files, perhaps in partition folders. A commit makes the finished parts
//! visible.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{Array, RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::row::{Row, RowConverter, SortField};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tailrace_common::text::{show, size};
use tailrace_common::{Error, Result};

use super::disk::{append_to, cut_back, unwritable};
use super::staging::{Part, StagingDirectory, is_part};
use super::{Existing, FILE_SIZE, ROLLOVER_INTERVAL, check_style, refuse, spool};
use crate::api::{Moment, Options, Prepared, Saved, Sink, Writing};
use crate::formats::FileFormat;
use crate::formats::write::encoder::{Encoder, Style};
use crate::io::listing::{NULL_FOLDER, escape};

/// When more parts than this would be open, the one that was begun first is finished.
const MOST_OPEN_PARTS: usize = 128;
/// When the open parts together hold more rows in memory than this, those that hold most write theirs out.
const MOST_HELD_BYTES: usize = 256 << 20;

#[derive(Default, Serialize, Deserialize)]
struct PartsCheckpoint {
    /// The number of the next part.
    next: u64,
    /// The parts that the commit makes visible. `open` has those that go on, with their lengths.
    finished: Vec<Part>,
    open: Vec<(Part, u64)>,
    /// True if the open parts are spools.
    #[serde(default)]
    is_spooled: bool,
    /// The earlier parts that the commit first removes, if any.
    #[serde(default)]
    overwrites: Option<Overwrite>,
}

/// Which of a folder's earlier parts are replaced.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Overwrite {
    All,
    /// Only the parts that are in no partition folder are replaced.
    Top,
}

impl PartsCheckpoint {
    /// Makes the finished parts visible. It may be called again after a crash.
    fn commit(&self, staging: &StagingDirectory) -> io::Result<()> {
        if let Some(overwrite) = self.overwrites {
            staging.remove_parts(&self.finished, overwrite == Overwrite::All)?;
        }
        staging.publish(&self.finished)
    }
}

struct OpenPart {
    number: u64,
    began: Instant,
    is_spool: bool,
    encoder: Option<Encoder>,
    /// The number of the part's rows so far. `bytes` is their approximate size.
    rows: u64,
    bytes: u64,
}

pub struct PartsSink {
    pub staging: Arc<StagingDirectory>,
    style: Style,
    /// The positions and names of the partition columns. `stored` has the positions of the other columns.
    partitions: Vec<(usize, String)>,
    stored: Vec<usize>,
    most_bytes: u64,
    /// How long a part stays open through commits.
    lifetime: Duration,
    open: BTreeMap<String, OpenPart>,
    finished: Vec<Part>,
    /// The spools that have been converted, which are needed until the next checkpoint is stored.
    converted: Vec<u64>,
    next: u64,
    /// The earlier parts that are to be replaced, until a commit has done so. A query that ends does that at its end.
    overwrites: Option<Overwrite>,
    is_unbounded: bool,
    /// True if hidden parts stay when the sink is dropped.
    pub is_kept: bool,
}

impl PartsSink {
    /// Checks the options, and returns a sink that has not touched its folder. Its hidden names have `id` in them.
    pub fn new(path: &str, writing: &Writing, id: &str, existing: Existing) -> Result<PartsSink> {
        let options = writing.options;
        let fields = writing.schema.fields();
        let named = |column: usize| (column, escape(fields[column].name().as_bytes()));
        let partitions = Vec::from_iter(options.roles.partition_columns(fields)?.into_iter().map(named));
        let stored =
            Vec::from_iter((0..fields.len()).filter(|column| partitions.iter().all(|(named, _)| named != column)));
        if stored.is_empty() {
            return Err(Error::query("PARTITIONED BY leaves no column for the files").hint("leave one out of it"));
        }
        let style = Style::new(writing, path, true, writing.schema.project(&stored)?.into())?;
        check_style(writing, &style)?;
        let parse = |text: &str| size::parse_bytes(text).filter(|bytes| *bytes > 0);
        let most_bytes = options.parsed(FILE_SIZE, "write an amount like '128MB'", parse)?;
        let mut lifetime = options.duration(ROLLOVER_INTERVAL)?;
        if lifetime.take_if(|_| options.is_remote() && writing.resumable.is_some()).is_some() {
            let cure = "each checkpoint must put its parts on S3, so set checkpoint_interval in its place";
            refuse(writing, &format!("the option '{ROLLOVER_INTERVAL}'"), "a folder on S3 under --state", cure)?;
        }
        let staging = Arc::new(StagingDirectory::locate(options, path, id, style.format.extension())?);
        Ok(PartsSink {
            lifetime: lifetime.unwrap_or_default(),
            most_bytes: most_bytes.unwrap_or(128 << 20),
            is_kept: writing.resumable.is_some(),
            open: BTreeMap::new(),
            finished: vec![],
            converted: vec![],
            next: 0,
            overwrites: match existing {
                Existing::Overwrite => Some(Overwrite::All),
                Existing::OverwriteOrIgnore => Some(Overwrite::Top),
                Existing::Unsaid | Existing::Append => None,
            },
            is_unbounded: writing.is_unbounded,
            staging,
            style,
            partitions,
            stored,
        })
    }

    /// Returns a sink whose folder is ready for rows. If the job resumes, this completes its checkpoint's commit.
    pub fn open(path: &str, writing: &Writing, id: &str, existing: Existing) -> Result<PartsSink> {
        let mut parts = PartsSink::new(path, writing, id, existing)?;
        parts.staging.create().map_err(|error| unwritable(path, error))?;
        match writing.saved::<PartsCheckpoint>()? {
            Some(mut state) => {
                if let Some(last) = parts.staging.last_uploaded().map_err(|error| unwritable(path, error))?
                    && last >= state.next
                {
                    writing.allow_repeats(path)?;
                    state.next = last + 1;
                }
                parts.resume(state).map_err(|error| unwritable(path, error))?
            }
            None => parts.check_folder(existing)?,
        }
        Ok(parts)
    }

    /// Refuses a folder in which the new rows would stand beside earlier ones, unless that is what the user has asked
    /// for.
    fn check_folder(&self, existing: Existing) -> Result<()> {
        let path = &self.staging.path;
        let files = || self.staging.visible_files().map_err(|error| unwritable(path, error));
        let has_format =
            |file: &str| FileFormat::of_path(&Options::default(), Path::new(file)).is_ok_and(|found| found.is_some());
        match existing {
            Existing::Unsaid if files()?.iter().any(|file| is_part(file)) => {
                Err(Error::query(format!("{path} has parts already"))
                    .hint("give the option (OVERWRITE) to replace them, or (APPEND) to add to them"))
            }
            Existing::Overwrite
                if let Some(other) = files()?.iter().find(|file| !is_part(file) && has_format(file)) =>
            {
                Err(Error::query(format!(
                    "{path} cannot be overwritten: {other} is no part, and only parts are removed"
                ))
                .hint("remove that file, or give the option (OVERWRITE_OR_IGNORE) to leave it there"))
            }
            _ => Ok(()),
        }
    }

    fn resume(&mut self, state: PartsCheckpoint) -> io::Result<()> {
        state.commit(&self.staging)?;
        self.staging.clear(&Vec::from_iter(state.open.iter().map(|(part, _)| part.number)))?;
        for (Part { number, folder, .. }, bytes) in state.open {
            cut_back(&self.staging.file(number), bytes)?;
            let is_spool = state.is_spooled;
            self.open
                .insert(folder, OpenPart { number, began: Instant::now(), is_spool, encoder: None, rows: 0, bytes });
        }
        // The parts in the folder are now the job's own, unless the job is to start again from its beginning.
        self.overwrites.take_if(|_| self.is_unbounded || state.next > 0);
        self.next = state.next;
        Ok(())
    }

    /// Returns true if a part may stay open through commits.
    pub fn keeps_parts_open(&self) -> bool {
        !self.lifetime.is_zero()
    }

    /// Takes a finished part that another process has staged under `name`. That process must secure it.
    pub fn add_staged(&mut self, name: String, folder: String) {
        self.finished.push(Part { number: self.next, folder, staged_as: Some(name) });
        self.next += 1;
    }

    /// Finishes every part, and returns them for another sink to commit.
    pub fn finish_all(&mut self) -> io::Result<Vec<Part>> {
        Ok(self.roll(Moment::Stop)?.finished)
    }

    /// Returns true if a new part is spooled, since it must outlast checkpoints in a format that cannot be added to.
    fn spools(&self) -> bool {
        self.is_kept && self.keeps_parts_open() && !self.style.is_text()
    }

    fn finish(&mut self, folder: &str) -> io::Result<()> {
        let Some((folder, open)) = self.open.remove_entry(folder) else { return Ok(()) };
        let number = if open.is_spool { self.next } else { open.number };
        self.finished.push(Part { number, folder, staged_as: None });
        open.encoder.map(Encoder::finish).transpose()?;
        if open.is_spool {
            self.next += 1;
            self.converted.push(open.number);
            spool::convert(&self.staging.file(open.number), &self.staging.file(number), &self.style)?;
        }
        Ok(())
    }

    /// Adds rows to a folder's part, and to the next when that is full.
    fn add(&mut self, folder: &str, mut rest: RecordBatch) -> io::Result<()> {
        const FIRST_ROWS: u64 = 64;
        loop {
            if self.open.len() >= MOST_OPEN_PARTS && !self.open.contains_key(folder) {
                let oldest = self.open.iter().min_by_key(|(_, part)| part.number).map(|(folder, _)| folder.clone());
                self.finish(&oldest.unwrap_or_default())?;
            }
            let is_spool = self.spools();
            let open = self.open.entry(folder.into()).or_insert_with(|| {
                self.next += 1;
                OpenPart { number: self.next - 1, began: Instant::now(), is_spool, encoder: None, rows: 0, bytes: 0 }
            });
            let file = self.staging.file(open.number);
            let encoder = match open.encoder.take() {
                Some(encoder) => open.encoder.insert(encoder),
                None if open.is_spool => open.encoder.insert(Encoder::spool(&self.style, append_to(&file)?)?),
                None => open.encoder.insert(Encoder::new(&self.style, append_to(&file)?)?),
            };
            let room = self.most_bytes.saturating_sub(open.bytes).saturating_mul(open.rows) / open.bytes.max(1);
            let rows = rest.num_rows().min(room.min(4 * open.rows).max(FIRST_ROWS) as usize);
            encoder.write(&rest.slice(0, rows))?;
            open.rows += rows as u64;
            open.bytes = file.metadata()?.len() + encoder.held_bytes();
            if open.bytes >= self.most_bytes {
                // The held bytes were only an estimate. A Parquet file that is nearly full is not worth a tiny row group.
                encoder.flush()?;
                open.bytes = file.metadata()?.len();
                let slack = if matches!(encoder, Encoder::Parquet(_)) { self.most_bytes / 8 } else { 0 };
                if open.bytes + slack >= self.most_bytes {
                    self.finish(folder)?;
                }
            }
            rest = rest.slice(rows, rest.num_rows() - rows);
            if rest.num_rows() == 0 {
                return Ok(());
            }
        }
    }

    fn limit_memory(&mut self) -> io::Result<()> {
        let mut encoders = Vec::from_iter(self.open.values_mut().filter_map(|open| open.encoder.as_mut()));
        encoders.sort_unstable_by_key(|encoder| encoder.memory_bytes());
        let mut held: usize = encoders.iter().map(|encoder| encoder.memory_bytes()).sum();
        while let Some(largest) = encoders.pop_if(|_| held > MOST_HELD_BYTES) {
            held -= largest.memory_bytes();
            largest.flush()?;
        }
        Ok(())
    }

    /// Returns the rows of a batch that go to each partition folder.
    fn split(&self, batch: &RecordBatch) -> Result<BTreeMap<String, Vec<u32>>> {
        let columns = Vec::from_iter(self.partitions.iter().map(|(at, _)| batch.column(*at).clone()));
        let fields = columns.iter().map(|column| SortField::new(column.data_type().clone()));
        let keys = RowConverter::new(fields.collect())?.convert_columns(&columns)?;
        let mut groups: foldhash::HashMap<Row, Vec<u32>> = Default::default();
        keys.iter().zip(0..).for_each(|(key, row)| groups.entry(key).or_default().push(row));
        let shows = Vec::from_iter(columns.iter().map(|column| show(column)));
        let mut folders: BTreeMap<String, Vec<u32>> = BTreeMap::new();
        for rows in groups.into_values() {
            let folder = self.partitions.iter().zip(&columns).zip(&shows).map(|(((_, name), column), show)| {
                let mut text = vec![];
                let value = column.is_valid(rows[0] as usize).then(|| show(rows[0] as usize, &mut text));
                format!("{name}={}/", value.map_or(NULL_FOLDER.into(), |()| escape(&text)))
            });
            // Values that differ may be spelt alike, as NaNs are.
            let all = folders.entry(folder.collect()).or_default();
            all.extend(rows);
            all.sort();
        }
        Ok(folders)
    }

    fn is_old(&self, open: &OpenPart) -> bool {
        open.began.elapsed() >= self.lifetime
    }

    /// Finishes the parts that a commit makes visible, and returns those together with the lengths of the others.
    fn roll(&mut self, moment: Moment) -> io::Result<PartsCheckpoint> {
        // A result with no rows still says what its columns are.
        if moment == Moment::End && self.next == 0 && self.partitions.is_empty() {
            self.add("", RecordBatch::new_empty(self.style.schema.clone()))?;
        }
        let due = self.open.iter().filter(|(_, part)| moment != Moment::Checkpoint || self.is_old(part));
        Vec::from_iter(due.map(|(folder, _)| folder.clone())).iter().try_for_each(|folder| self.finish(folder))?;
        let mut state = PartsCheckpoint {
            next: self.next,
            finished: std::mem::take(&mut self.finished),
            open: vec![],
            is_spooled: self.open.values().any(|open| open.is_spool),
            overwrites: self.overwrites.take_if(|_| self.is_unbounded || moment == Moment::End),
        };
        for (folder, open) in self.open.iter_mut().filter(|_| self.is_kept) {
            open.encoder.take().map(Encoder::finish).transpose()?;
            let part = Part { number: open.number, folder: folder.clone(), staged_as: None };
            state.open.push((part, self.staging.file(open.number).metadata()?.len()));
        }
        Ok(state)
    }
}

impl Sink for PartsSink {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let stored = batch.project(&self.stored)?;
        if self.partitions.is_empty() {
            return self.add("", stored).map_err(|error| unwritable(&self.staging.path, error));
        }
        for (folder, rows) in self.split(batch)? {
            let rows = take_record_batch(&stored, &UInt32Array::from(rows))?;
            self.add(&folder, rows)
                .map_err(|error| unwritable(format_args!("{}{folder}", self.staging.path), error))?;
        }
        self.limit_memory().map_err(|error| unwritable(&self.staging.path, error))
    }

    fn is_due(&self) -> bool {
        self.keeps_parts_open() && self.open.values().any(|open| self.is_old(open))
    }

    fn can_pause(&self) -> bool {
        self.overwrites.is_none()
    }

    fn prepare(&mut self, moment: Moment) -> Result<Prepared> {
        let state = self.roll(moment).map_err(|error| unwritable(&self.staging.path, error))?;
        let parts = state.finished.iter().chain(state.open.iter().map(|(part, _)| part));
        let numbers = Vec::from_iter(parts.filter(|part| part.staged_as.is_none()).map(|part| part.number));
        let first = self.staging.clone();
        let second = self.staging.clone();
        let value = json!(state);
        let converted = std::mem::take(&mut self.converted);
        let commit = move || {
            state.commit(&second).map_err(|error| unwritable(&second.path, error))?;
            converted.into_iter().for_each(|number| _ = std::fs::remove_file(second.file(number)));
            Ok(())
        };
        Ok(Prepared {
            saved: Saved { value, rows: vec![] },
            secure: Box::new(move || first.secure(&numbers).map_err(|error| unwritable(&first.path, error))),
            commit: Box::new(commit),
        })
    }
}

impl Drop for PartsSink {
    fn drop(&mut self) {
        let numbers = self.open.values().map(|part| part.number).chain(self.finished.iter().map(|part| part.number));
        numbers.filter(|_| !self.is_kept).for_each(|number| _ = std::fs::remove_file(self.staging.file(number)));
    }
}
