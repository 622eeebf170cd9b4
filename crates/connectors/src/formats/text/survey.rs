//! Samples a table of text, and opens its files.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use arrow::datatypes::Fields;
use parking_lot::Mutex;
use tailrace_common::{Error, Result};
use tailrace_plan::source::{ColumnSearch, Notify, Partition, Sampled, ScanRequest, Statistics};

use super::followed::Followed;
use super::partition::{TextInput, TextPartition};
use super::{MAX_RECORD_BYTES, Sample, TextColumns, TextOptions, TextTable, newline_of, raw, search, statistics};
use crate::api::Declaration;
use crate::formats::infer::SAMPLE_ROWS;
use crate::formats::schema::without_folders;
use crate::formats::survey::{Survey, spread};
use crate::formats::{FileFormat, is_log_name};
use crate::io::follow::FollowedFile;
use crate::io::listing::File;

struct TextSurvey {
    name: String,
    table: Arc<TextTable>,
    /// A pipe, with what has been read of it, until a query takes it.
    pipe: Option<Mutex<Option<TextInput>>>,
    warnings: Vec<String>,
    /// True if the columns were inferred from a sample of every file.
    is_inferred_from_all: bool,
}

/// Samples the files, or the pipe at `path` if there are none. Inferred columns leave out `folders`.
pub fn survey(
    path: &str,
    files: &[File],
    format: Option<FileFormat>,
    declaration: &Declaration,
    folders: &Fields,
    inferred: bool,
) -> Result<Box<dyn Survey>> {
    let settings = TextOptions::new(declaration)?;
    let fields = declaration.fields.clone().unwrap_or_default();
    let is_named_log = is_log_name(files.first().map_or(path.as_ref(), |file| &file.path));
    let mut table =
        TextTable { inferred, folders: folders.clone(), is_named_log, ..TextTable::new(settings, format, fields) };
    if format == Some(FileFormat::Raw) {
        table.fields = raw::fields(&table.fields)?;
    }
    let needs_rows = table.fields.is_empty();
    let mut pipe = crate::io::listing::is_pipe(path).then(|| TextInput::pipe(path, &table)).transpose()?;
    let name = pipe.as_ref().map_or(path.into(), |pipe| pipe.name.clone());
    let mut sample = Sample::new(&table);
    if let Some(pipe) = pipe.as_mut().filter(|_| needs_rows) {
        await_rows(pipe, declaration)?;
        sample.add_head(pipe, &table, SAMPLE_ROWS).map_err(|error| error.at(&name))?;
    }
    let rows = SAMPLE_ROWS / spread(files).count().max(1);
    for file in spread(files) {
        let mut input = TextInput::file(file, &table, table.settings.follows);
        if needs_rows && table.settings.follows && files.len() == 1 {
            await_rows(&mut input, declaration)?;
        }
        sample.add_file(&mut input, &table, rows).map_err(|error| error.at(file.name()))?;
    }
    let is_live = pipe.is_some() || table.settings.follows;
    for folder in folders.iter().filter(|folder| sample.columns.find(folder.name()).is_some()) {
        sample
            .warnings
            .push(format!("column \"{}\" is taken from the folders' names, not from the files", folder.name()));
    }

    table.comma_likely = sample.comma_likely;
    if needs_rows && table.format.get() == Some(&FileFormat::Raw) {
        table.fields = raw::fields(&table.fields)?;
        let notice = "is read as raw lines, in the column \"line\"; if that is wrong, set the option format";
        sample.warnings.push(format!("{name} {notice}"));
    } else if needs_rows {
        table.fields = sample.fields(folders, table.settings.follows);
    }
    if needs_rows || sample.rows > 0 || !is_live {
        table.readings = sample.readings(&table).into();
    }
    let warnings = sample.warnings;
    let is_inferred_from_all = needs_rows && spread(files).count() == files.len();
    Ok(Box::new(TextSurvey {
        is_inferred_from_all,
        name,
        table: Arc::new(table),
        pipe: pipe.map(|pipe| Mutex::new(Some(pipe))),
        warnings,
    }))
}

/// Waits until a live input has a row, and then for a moment's silence.
fn await_rows(input: &mut TextInput, declaration: &Declaration) -> Result<()> {
    const SILENCE: Duration = Duration::from_millis(50);
    const LONGEST_WAIT: Duration = Duration::from_millis(500);
    let mut first_row = None;
    let mut last_byte = Instant::now();
    while !declaration.interrupt.load(Relaxed) {
        let had = input.unread().len();
        input.fill(MAX_RECORD_BYTES.min(had + (1 << 20)))?;
        let head = input.unread();
        let lines = memchr::memchr_iter(newline_of(head), head.trim_ascii_start()).count();
        if lines >= 2 || (lines == 1 && head.trim_ascii_end().ends_with(b"}")) {
            first_row.get_or_insert_with(Instant::now);
        }
        let settled = first_row.is_some_and(|at| last_byte.elapsed() > SILENCE || at.elapsed() > LONGEST_WAIT);
        if input.ended || lines > SAMPLE_ROWS || head.len() >= MAX_RECORD_BYTES || settled {
            return Ok(());
        }
        if head.len() > had {
            last_byte = Instant::now()
        } else {
            std::thread::sleep(Duration::from_millis(if first_row.is_some() { 1 } else { 10 }))
        }
    }
    Err(Error::interrupted())
}

impl TextSurvey {
    /// Gives a query the sample's warnings. Returns the request that its partitions share, and how they read its
    /// columns if that is settled yet.
    fn prepare(&self, request: &ScanRequest) -> Result<(Arc<ScanRequest>, Option<Arc<TextColumns>>)> {
        for warning in &self.warnings {
            (request.notify)(warning.clone());
        }
        let request = ScanRequest { notify: first_few(request.notify.clone()), ..request.clone() };
        let columns = self.table.readings.get().map(|readings| self.table.columns(readings, &request));
        Ok((Arc::new(request), columns.transpose().map_err(|error| error.at(&self.name))?))
    }
}

impl Survey for TextSurvey {
    fn fields(&self) -> &Fields {
        &self.table.fields
    }

    fn all_fields(&self, files: &[File], limits: &ColumnSearch) -> Result<Fields> {
        match self.table.format.get() {
            Some(FileFormat::Raw) => Ok(self.table.fields.clone()),
            Some(FileFormat::Csv) if self.is_inferred_from_all => Ok(self.table.fields.clone()),
            _ => Ok(without_folders(&search::all_columns(&self.table, files, limits)?, &self.table.folders)),
        }
    }

    fn sampled(&self, column: usize) -> Sampled {
        self.table
            .readings
            .get()
            .map_or_else(|| self.table.settings.hints.unit_of(None), |readings| readings[column].sampled.clone())
    }

    fn statistics(&self, file: &File) -> Option<Statistics> {
        statistics::estimate(&self.table, file)
    }

    fn is_ambiguous(&self, columns: &[usize]) -> bool {
        self.table.readings.get().is_some_and(|readings| columns.iter().any(|column| readings[*column].is_ambiguous))
    }

    fn follow(&self, request: &ScanRequest, logs: &[FollowedFile]) -> Result<Vec<Box<dyn Partition>>> {
        let (request, columns) = self.prepare(request)?;
        Ok(logs.iter().map(|log| Box::new(Followed::open(log, &self.table, &columns, &request)) as _).collect())
    }

    fn open(&self, request: &ScanRequest, files: &[File]) -> Result<Vec<Box<dyn Partition>>> {
        let (request, columns) = self.prepare(request)?;
        let partition = |input| -> Box<dyn Partition> {
            Box::new(TextPartition::new(input, self.table.clone(), columns.clone(), request.clone()))
        };
        let mut partitions =
            Vec::from_iter(files.iter().map(|file| partition(TextInput::file(file, &self.table, false))));
        if let Some(pipe) = &self.pipe {
            let taken = || {
                Error::query(format!("{} can be read only once", self.name))
                    .hint("put the statements that read it next to each other, as INSERT INTO")
            };
            let input = pipe.lock().take().ok_or_else(taken)?;
            *input.waker.lock() = Some(request.wake.clone());
            partitions.push(partition(input));
        }
        Ok(partitions)
    }
}

/// Passes on only the first few notices, since each of ten thousand files may have one.
fn first_few(notify: Notify) -> Notify {
    const MOST: usize = 12;
    let count = std::sync::atomic::AtomicUsize::new(0);
    Arc::new(move |notice| match count.fetch_add(1, Relaxed) {
        ..MOST => notify(notice),
        MOST => notify("further warnings about this table's files are left out".into()),
        _ => {}
    })
}
