//! Tables of text: CSV, JSON and raw lines.
//!
//! A sample from across the files settles the columns' types and spelling. Each file's own first
//! lines settle its layout: the separator and the header, or how its JSON values are set out.

mod arriving;
mod census;
mod csv;
mod followed;
mod json;
mod lines;
mod partition;
mod raw;
mod rows;
mod sample;
mod statistics;

use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use arrow::datatypes::{Field, Fields};
use encoding_rs::Encoding;
use parking_lot::Mutex;
use tailrace_common::text::number::Point;
use tailrace_common::{Error, Result};
use tailrace_plan::source::{ColumnSearch, Notify, Partition, Sampled, ScanRequest, Statistics};

pub use self::arriving::Arriving;
pub use self::csv::{CopyReader, CsvOptions, CsvWriter, cells};
use self::followed::Followed;
pub use self::lines::Lines;
use self::partition::{Input, TextPartition};
pub use self::raw::fields as raw_fields;
use self::rows::Rows;
use self::sample::Sample;
use crate::api::Declaration;
use crate::formats::infer::{Hints, Reading, SAMPLE_ROWS, Tolerance};
use crate::formats::schema::{RefusesUnknown, without_folders};
use crate::formats::survey::{Survey, spread};
use crate::formats::{FileFormat, is_log_name};
use crate::io::decoding::{EncodingChoice, binary_format};
use crate::io::follow::FollowedFile;
use crate::io::listing::File;

/// The longest line, CSV row or JSON value.
const MAX_RECORD_BYTES: usize = 64 << 20;

/// What a table's options say of its text.
#[derive(Clone)]
pub struct Settings {
    hints: Hints,
    encoding: Option<&'static Encoding>,
    csv: CsvOptions,
    /// Why the text must be CSV, if it must.
    needs_csv: Option<Error>,
    header: Option<bool>,
    /// Whether the first record is left out, and names nothing.
    ignores_first_line: bool,
    skip_lines: Option<u64>,
    follows: bool,
    starts_at_end: bool,
}

impl Settings {
    pub fn new(Declaration { options, zone, .. }: &Declaration) -> Result<Settings> {
        let settings = Settings {
            hints: Hints::new(options, *zone)?,
            encoding: options.parsed(
                "encoding",
                "give a name such as 'utf-8', 'utf-16' or 'windows-1252'",
                |label| Encoding::for_label_no_replacement(label.replace("latin-", "latin").as_bytes()),
            )?,
            csv: CsvOptions::new(options, "")?,
            needs_csv: options.misplaced(&CsvOptions::OF_ROWS, "JSON or raw lines"),
            ignores_first_line: options.flag("csv.ignore-first-line")?.unwrap_or(false),
            header: options.flag("header")?,
            skip_lines: options.count("skip_lines")?,
            follows: options.flag("follow")?.unwrap_or(false) && !options.is_remote(),
            starts_at_end: options.choice("scan.startup.mode", &["earliest-offset", "latest-offset"])?
                == Some("latest-offset"),
        };
        if settings.starts_at_end && !settings.follows {
            return Err(Error::query("a file that is read from its end must be followed")
                .hint("add follow = true")
                .near("latest-offset"));
        }
        Ok(settings)
    }
}

/// How one file sets out its records.
trait Layout: Send + Sync {
    /// Where the first record is.
    fn start(&self) -> usize;

    /// The byte that ends a line.
    fn newline(&self) -> u8;

    /// Whether records mostly start where lines do, so that a reader may begin anywhere on a guess.
    fn is_splittable(&self) -> bool {
        true
    }

    /// Of bytes that start with a record: the first end of a record at or after `target`, or
    /// else the last that there is, or zero.
    fn cut(&self, bytes: &[u8], target: usize) -> usize {
        cut_lines(bytes, target, self.newline())
    }

    /// Checks the end of the input, whose last byte other than white space is given.
    fn check_end(&self, _last: Option<u8>) -> Result<()> {
        Ok(())
    }

    /// Adds whole records to a sample. `line` is the number of their first line, if known.
    fn sample(&self, bytes: &[u8], line: Option<u64>, sample: &mut Sample);

    /// Whether its header names a column that is not among those `known`.
    fn names_other_columns(&self, _known: &Fields) -> bool {
        false
    }

    fn as_json(&self) -> Option<json::Json> {
        None
    }

    /// Makes ready to decode the given columns.
    fn decoder(&self, columns: Arc<Columns>, notify: &dyn Fn(String)) -> Result<Box<Decoder>>;
}

/// Decodes whole records from a position in some bytes.
type Decoder = dyn Fn(&[u8], usize, &mut Rows) -> Result<Vec<arrow::array::ArrayRef>> + Send + Sync;

fn cut_lines(bytes: &[u8], target: usize, newline: u8) -> usize {
    let from = target.saturating_sub(1).min(bytes.len());
    let after = memchr::memchr(newline, &bytes[from..]).map(|at| from + at);
    after.or_else(|| memchr::memrchr(newline, &bytes[..from])).map_or(0, |at| at + 1)
}

/// `\n`, unless the text has only the `\r` of old Macs.
fn newline_of(head: &[u8]) -> u8 {
    if memchr::memchr(b'\n', head).is_none() && memchr::memchr(b'\r', head.trim_ascii_end()).is_some() {
        b'\r'
    } else {
        b'\n'
    }
}

/// The columns that a query reads.
struct Columns {
    fields: Vec<(Arc<Field>, Reading)>,
    /// All the columns that the table's text holds, and where the wanted ones stand among those.
    all: Fields,
    positions: Vec<usize>,
    /// The columns that come from the names of folders, whatever the text holds.
    folders: Fields,
    /// Whether a JSON key may differ in case from its column, and the columns for which it may not even so.
    folds_case: bool,
    twins: Arc<HashSet<String>>,
    refuses_unknown: RefusesUnknown,
    tolerance: Tolerance,
    notify: Notify,
    /// Whether decimal commas were inferred from files with another separator than the comma.
    foreign_commas: bool,
    hints: Hints,
}

/// What is known of a table's text.
struct Table {
    settings: Settings,
    format: OnceLock<FileFormat>,
    /// The columns; none while they are being inferred.
    fields: Fields,
    inferred: bool,
    folders: Fields,
    /// Whether its files are named as logs are.
    is_named_log: bool,
    /// Whether a sampled file had a separator that goes with decimal commas.
    comma_likely: bool,
    /// How each is read. For a live input that has had no rows, its first rows settle it.
    readings: OnceLock<Vec<Reading>>,
}

impl Table {
    /// A table that declares its columns.
    fn new(settings: Settings, format: Option<FileFormat>, fields: Fields) -> Table {
        Table {
            settings,
            format: format.map(OnceLock::from).unwrap_or_default(),
            fields,
            inferred: false,
            folders: Fields::empty(),
            is_named_log: false,
            comma_likely: false,
            readings: OnceLock::new(),
        }
    }

    /// Returns how the encoding of a file with no byte-order mark is chosen. JSON is UTF-8 by its definition.
    fn encoding_choice(&self) -> EncodingChoice {
        let may_guess = self.format.get() != Some(&FileFormat::Json);
        match self.settings.encoding {
            Some(encoding) => EncodingChoice::Given(encoding),
            None if self.settings.hints.is_legacy => EncodingChoice::Stored { may_guess },
            None if may_guess => EncodingChoice::Detected,
            None => EncodingChoice::Given(encoding_rs::UTF_8),
        }
    }

    /// The format of text whose options and names do not say.
    fn guess_format(&self, head: &[u8], start: usize, newline: u8, ended: bool) -> FileFormat {
        let Settings { csv, header, ignores_first_line, .. } = &self.settings;
        let may_be_log = match self.inferred {
            true => self.fields.is_empty() || raw::fields(&Fields::empty()).is_ok_and(|line| line == self.fields),
            false => self.is_named_log && raw::fields(&self.fields).is_ok(),
        };
        let is_json = if self.is_named_log && may_be_log { json::is_json_log } else { json::is_json };
        if is_json(&head[start..]) {
            FileFormat::Json
        } else if may_be_log
            && !self.settings.hints.is_legacy
            && !(csv.is_given() || header.is_some() || *ignores_first_line)
            && csv::is_log(head, start, newline, ended, self, self.is_named_log)
        {
            FileFormat::Raw
        } else {
            FileFormat::Csv
        }
    }

    /// The layout of a file that starts with `head`, which is all of it if `ended`.
    fn layout(&self, head: &[u8], ended: bool) -> Result<Box<dyn Layout>> {
        let mut start = if head.starts_with(b"\xef\xbb\xbf") { 3 } else { 0 };
        let newline = newline_of(head);
        for _ in 0..self.settings.skip_lines.unwrap_or(0).min(head.len() as u64) {
            start = memchr::memchr(newline, &head[start..]).map_or(head.len(), |at| start + at + 1);
        }
        if let Some(kind) = binary_format(head) {
            let cure = "unpack or convert it first; Parquet and Arrow are read from files, by their extension or the option format";
            return Err(Error::data(format!("this is {kind}, not text")).hint(cure));
        }
        // No header or JSON value starts so. A table that names its encoding is taken at its word.
        if matches!(head, [1..=0xff, 0, ..] | [0, 1..=0xff, ..])
            && self.settings.encoding.is_none()
            && !self.settings.hints.is_legacy
        {
            return Err(Error::data("the text has NUL bytes between its characters, as UTF-16 and UTF-32 do")
                .hint("if it is UTF-16 with no byte-order mark, set the option encoding to 'utf-16le' or 'utf-16be'")
                .hint("convert UTF-32 to UTF-8 first"));
        }
        Ok(match self.format.get_or_init(|| self.guess_format(head, start, newline, ended)) {
            FileFormat::Json | FileFormat::Raw if let Some(error) = &self.settings.needs_csv => {
                return Err(error.clone());
            }
            FileFormat::Json => Box::new(json::Json::sniff(head, start, newline)),
            FileFormat::Raw => Box::new(raw::Raw { start, newline }),
            _ => Box::new(csv::sniff(head, start, newline, ended, self)?),
        })
    }

    /// The columns of a request. Fails if one of them is in doubt.
    fn columns(&self, readings: &[Reading], request: &ScanRequest) -> Result<Arc<Columns>> {
        let column = |index: &usize| {
            let reading = &readings[*index];
            reading.notice.iter().for_each(|notice| (request.notify)(notice.clone()));
            reading.doubt.clone().map_or_else(|| Ok((self.fields[*index].clone(), reading.clone())), Err)
        };
        let fields = request.columns.iter().map(column).collect::<Result<_>>()?;
        let commas = |index: &usize| {
            self.fields[*index].data_type().is_numeric() && readings[*index].spelling.point == Point::Comma
        };
        let foreign_commas =
            self.comma_likely && self.settings.hints.point.is_none() && request.columns.iter().any(commas);
        Ok(Arc::new(Columns {
            fields,
            all: self.fields.clone(),
            positions: request.columns.clone(),
            folders: self.folders.clone(),
            // Inferred columns are spelt as their keys are, and another spelling is another column.
            folds_case: !self.inferred,
            twins: readings.first().map(|reading| reading.twins.clone()).unwrap_or_default(),
            refuses_unknown: RefusesUnknown::new(request, self.fields.len(), self.inferred),
            tolerance: Tolerance::new(&self.settings.hints, &request.notify),
            notify: request.notify.clone(),
            foreign_commas,
            hints: self.settings.hints.clone(),
        }))
    }
}

struct TextSurvey {
    name: String,
    table: Arc<Table>,
    /// A pipe, with what has been read of it, until a query takes it.
    pipe: Option<Mutex<Option<Input>>>,
    warnings: Vec<String>,
    /// Whether the columns were inferred from a sample of each of its files.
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
    let (settings, fields) = (Settings::new(declaration)?, declaration.fields.clone().unwrap_or_default());
    let is_named_log = is_log_name(files.first().map_or(path.as_ref(), |file| &file.path));
    let mut table = Table { inferred, folders: folders.clone(), is_named_log, ..Table::new(settings, format, fields) };
    if format == Some(FileFormat::Raw) {
        table.fields = raw::fields(&table.fields)?;
    }
    let needs_rows = table.fields.is_empty();
    let mut pipe = crate::io::listing::is_pipe(path).then(|| Input::pipe(path, &table)).transpose()?;
    let name = pipe.as_ref().map_or(path.into(), |pipe| pipe.name.clone());
    let mut sample = Sample::new(&table);
    if let Some(pipe) = pipe.as_mut().filter(|_| needs_rows) {
        await_rows(pipe, declaration)?;
        sample.add_head(pipe, &table, SAMPLE_ROWS).map_err(|error| error.at(&name))?;
    }
    let rows = SAMPLE_ROWS / spread(files).count().max(1);
    for file in spread(files) {
        let mut input = Input::file(file, &table, table.settings.follows);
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
fn await_rows(input: &mut Input, declaration: &Declaration) -> Result<()> {
    const SILENCE: Duration = Duration::from_millis(50);
    const PATIENCE: Duration = Duration::from_millis(500);
    let (mut first_row, mut last_byte) = (None, Instant::now());
    while !declaration.interrupt.load(Relaxed) {
        let had = input.unread().len();
        input.fill(MAX_RECORD_BYTES.min(had + (1 << 20)))?;
        let head = input.unread();
        let lines = memchr::memchr_iter(newline_of(head), head.trim_ascii_start()).count();
        if lines >= 2 || (lines == 1 && head.trim_ascii_end().ends_with(b"}")) {
            first_row.get_or_insert_with(Instant::now);
        }
        let settled = first_row.is_some_and(|at| last_byte.elapsed() > SILENCE || at.elapsed() > PATIENCE);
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
    /// Gives a query the sample's warnings. Returns the request that its partitions share, and how they read its columns
    /// if that is settled yet.
    fn prepare(&self, request: &ScanRequest) -> Result<(Arc<ScanRequest>, Option<Arc<Columns>>)> {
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

    fn all_fields(&self, files: &[File], census: &ColumnSearch) -> Result<Fields> {
        match self.table.format.get() {
            Some(FileFormat::Raw) => Ok(self.table.fields.clone()),
            Some(FileFormat::Csv) if self.is_inferred_from_all => Ok(self.table.fields.clone()),
            _ => Ok(without_folders(&census::all_columns(&self.table, files, census)?, &self.table.folders)),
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
        let mut partitions = Vec::from_iter(files.iter().map(|file| partition(Input::file(file, &self.table, false))));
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
