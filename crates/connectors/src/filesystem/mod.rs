//! The `filesystem` connector: which files a table is, in which format, with its folders' columns.

mod sink;

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arrow::array::{ArrayRef, StringArray};
use arrow::datatypes::{DataType, Field, Fields};
use parking_lot::Mutex;
use tailrace_common::names::{match_names, names_of};
use tailrace_common::text::Spelling;
use tailrace_common::{Error, Result, types};
use tailrace_expr::ScalarValue;
use tailrace_expr::functions::cast;
use tailrace_plan::source::{
    Bookmark, ColumnSearch, ColumnStatistics, Next, Partition, PartitionKind, Sampled, ScanRequest, Source, Statistics,
};

use crate::api::{Connector, Declaration, Destination, Options, Readable, Sink, Writing, find_name, same_name};
use crate::formats::infer::{Evidence, Hints};
use crate::formats::survey::{Survey, spread_over};
use crate::formats::{FileFormat, columnar, text};
use crate::io::follow::{self, Scope, Tracker};
use crate::io::listing::{self, File, Listed, Listing};
use crate::runtime::cancellation::POLL_INTERVAL;
use crate::runtime::discovery::{self, Partitions};

/// How often `follow` looks for new files that are read whole, on this machine and on S3.
const LOOKS: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(1)];

#[derive(Clone)]
struct Files {
    listing: Listing,
    declaration: Declaration,
    /// The table's columns, once they are declared or inferred.
    fields: Fields,
    /// If it never ends, how often new files are looked for.
    interval: Option<Duration>,
    is_pipe: bool,
    /// The latest listing, and what was found in it.
    surveyed: Arc<Mutex<Option<Arc<Surveyed>>>>,
}

struct Surveyed {
    files: Vec<File>,
    is_text: bool,
    survey: Box<dyn Survey>,
    folders: Fields,
    /// What [`Source::with_all_columns`] has found in these files.
    completed: OnceLock<Option<Readable>>,
    statistics: OnceLock<Option<Arc<Statistics>>>,
}

const OPTIONS: &[&str] = &[
    "path",
    "format",
    "follow",
    "scan.startup.mode",
    "encoding",
    "header",
    "csv.ignore-first-line",
    "skip_lines",
    "decimal_separator",
    "timestamp_format",
    "timestamp_unit",
    "source.monitor-interval",
    "sink.rolling-policy.file-size",
    "sink.rolling-policy.rollover-interval",
    "append",
    "overwrite",
    "overwrite_or_ignore",
    "s3.access-key",
    "s3.secret-key",
    "s3.session-token",
    "s3.region",
    "s3.endpoint",
];

pub struct Filesystem;

impl Connector for Filesystem {
    fn options(&self) -> Vec<&'static str> {
        OPTIONS.into()
    }

    fn tuning_options(&self) -> &'static [&'static str] {
        &[
            "source.report-statistics",
            "sink.shuffle-by-partition.enable",
            "sink.rolling-policy.check-interval",
            "parquet.batch-size",
        ]
    }

    fn fixed_options(&self) -> &'static [(&'static str, &'static str)] {
        &[
            ("parquet.compression", "snappy"),
            ("parquet.utc-timezone", "true"),
            ("auto-compaction", "false"),
            ("partition.default-name", listing::NULL_FOLDER),
        ]
    }

    fn format_prefixes(&self) -> &'static [&'static str] {
        &[""]
    }

    fn source(&self, declaration: Declaration, inferred: Option<Fields>) -> Result<Readable> {
        connect(declaration, inferred)
    }

    fn hosts(&self, options: &Options) -> Result<Vec<String>> {
        match options.get("s3.endpoint") {
            _ if !options.is_remote() => Ok(vec![]),
            Some(endpoint) => Ok(vec![crate::runtime::net::host_of("s3.endpoint", endpoint)?]),
            None => Err(Error::query("a client's table on S3 needs the option s3.endpoint").coded("42501")),
        }
    }

    fn target<'a>(&self, options: &'a Options) -> Option<Destination<'a>> {
        Destination::appended(options.get("path")?, "a file")
    }

    fn sink(&self, writing: Writing) -> Result<Box<dyn Sink>> {
        sink::open_files(writing)
    }
}

fn connect(declaration: Declaration, inferred: Option<Fields>) -> Result<Readable> {
    let options = &declaration.options;
    let path = options
        .get("path")
        .ok_or_else(|| Error::query("the table has no path").hint("add WITH ('path' = 'file.csv')"))?;
    FileFormat::asked(options)?;
    text::Settings::new(&declaration)?;
    let (fields, is_pipe) = (inferred.or(declaration.fields.clone()).unwrap_or_default(), listing::is_pipe(path));
    let (listing, follows) = (Listing::new(options, path)?, options.flag("follow")?.unwrap_or(false));
    let interval = options.duration("source.monitor-interval")?.map(|interval| interval.max(Duration::from_millis(10)));
    let interval = interval.or(follows.then_some(LOOKS[usize::from(listing.is_remote())]));
    let mut files = Files { listing, fields, interval, is_pipe, declaration, surveyed: Arc::default() };
    if files.fields.is_empty() {
        files.await_file()?;
        let surveyed = files.survey()?;
        files.fields = surveyed.survey.fields().iter().chain(&surveyed.folders).cloned().collect();
        if files.fields.is_empty() {
            let error = Error::data(format!("{} is empty, so its columns are unknown", files.name()));
            return Err(error.hint("declare them: CREATE TABLE name (column TYPE, ...) WITH ('path' = ...)"));
        }
    }
    if files.fields.len() > types::MAX_COLUMNS {
        return Err(Error::data(format!("{} has more than {} columns", files.name(), types::MAX_COLUMNS)));
    }
    files.declaration.options.roles.partition_columns(&files.fields)?;
    Ok((files.fields.clone(), Arc::new(files)))
}

impl Files {
    fn name(&self) -> &str {
        if self.listing.path == "-" { "stdin" } else { &self.listing.path }
    }

    fn follows(&self) -> bool {
        let is_asked = self.declaration.options.flag("follow").is_ok_and(|flag| flag == Some(true));
        is_asked && !self.listing.is_remote() && !self.is_pipe
    }

    fn list(&self) -> Result<Listed> {
        let listed = if self.is_pipe { Listed::default() } else { self.listing.list(self.interval.is_some())? };
        match listed.files.iter().all(|file| file.is_remote() || (self.declaration.allows)(&file.path)) {
            true => Ok(listed),
            false => Err(listing::leads_out(&self.listing.path)),
        }
    }

    /// Waits until a followed table has a file to infer its columns from.
    fn await_file(&self) -> Result<()> {
        while self.follows() && self.list()?.files.is_empty() && self.stand_in().is_none() {
            if self.declaration.interrupt.load(Relaxed) {
                return Err(Error::interrupted());
            }
            (self.declaration.notify)(self.absence());
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    /// The rotated file that the columns of a followed file are inferred from while that has no row.
    fn stand_in(&self) -> Option<File> {
        let log = self.listing.only_file().filter(|_| self.follows() && self.is_sampled())?;
        follow::stand_in(&log, &self.declaration.allows)
    }

    fn absence(&self) -> String {
        format!("there is no file at {} yet, so one is waited for", self.name())
    }

    /// Looks into the files, unless they are as they were the last time.
    fn survey(&self) -> Result<Arc<Surveyed>> {
        let mut files = self.list()?.files;
        // The names of rotated files need not tell their format, and some archives cannot be read.
        let unrotated = self.follows().then(|| follow::without_rotated(&files));
        files.retain(|file| !(self.follows() && follow::is_unreadable(&file.path)));
        let files = self.stand_in().map_or(files, |rotated| vec![rotated]);
        let mut surveyed = self.surveyed.lock();
        if let Some(same) = surveyed.as_ref().filter(|surveyed| surveyed.files == files) {
            return Ok(same.clone());
        }
        let folders = self.folder_fields(&files)?;
        let in_files = |field: &&Arc<Field>| !folders.iter().any(|folder| folder.name() == field.name());
        let fields = (!self.fields.is_empty()).then(|| self.fields.iter().filter(in_files).cloned().collect());
        let declaration = Declaration { fields, ..self.declaration.clone() };
        let format = match (unrotated.as_ref().unwrap_or(&files).as_slice(), self.listing.only_file()) {
            ([], Some(awaited)) => FileFormat::of_path(&declaration.options, &awaited)?,
            (files, _) => FileFormat::of_input(&declaration.options, files)?,
        };
        let is_text = !matches!(format, Some(FileFormat::Parquet | FileFormat::Arrow));
        let survey = match format {
            _ if is_text => {
                text::survey(&self.listing.path, &files, format, &declaration, &folders, self.is_sampled())?
            }
            _ if self.is_pipe => return Err(Error::unsupported("reading Parquet or Arrow from a pipe")),
            _ => columnar::survey(
                &files,
                format == Some(FileFormat::Parquet),
                &declaration,
                &folders,
                self.is_sampled(),
            )?,
        };
        Ok(surveyed
            .insert(Arc::new(Surveyed {
                files,
                is_text,
                survey,
                folders,
                completed: OnceLock::new(),
                statistics: OnceLock::new(),
            }))
            .clone())
    }

    fn folder_fields(&self, files: &[File]) -> Result<Fields> {
        let hints = Hints::new(&self.declaration.options, self.declaration.zone)?;
        let mut found: Vec<(String, Evidence)> = vec![];
        for values in files.iter().map(File::folder_values) {
            let is_twin =
                |known: &String, name: &String| known != name && values.iter().any(|(other, _)| other == known);
            for (name, value) in &values {
                let is_same = |(known, _): &(String, Evidence)| same_name(known, name) && !is_twin(known, name);
                let index = found.iter().position(is_same).unwrap_or(found.len());
                if index == found.len() {
                    found.push((name.clone(), Evidence::default()));
                }
                found[index].1.observe(value.as_deref().unwrap_or_default().as_bytes(), None, &hints);
            }
        }
        let matches = match_names(&names_of(&self.fields), &Vec::from_iter(found.iter().map(|(name, _)| name)));
        if !self.fields.is_empty() {
            let matched = self.fields.iter().zip(matches).filter_map(|(field, at)| Some((at.ok()??, field.clone())));
            return Ok(BTreeMap::from_iter(matched).into_values().collect());
        }
        Ok(found.into_iter().map(|(name, evidence)| Field::new(name, evidence.data_type(hints.zone), true)).collect())
    }
}

impl Files {
    /// Gives the partitions of some files that have appeared. They are the first to be looked into if it had none.
    fn opener(
        self,
        mut surveyed: Arc<Surveyed>,
        request: &ScanRequest,
    ) -> impl FnMut(Vec<File>) -> Result<Partitions> + use<> {
        let request = ScanRequest { known: Some(request.known.clone().unwrap_or_default()), ..request.clone() };
        move |files| {
            if surveyed.files.is_empty() && !files.is_empty() {
                surveyed = self.survey()?;
            }
            if files.is_empty() { Ok(vec![]) } else { self.partitions(&surveyed, &request, &files) }
        }
    }

    /// The partition that finds the files which appear, each of which is read once, whole.
    fn monitor(
        &self,
        surveyed: Arc<Surveyed>,
        request: &ScanRequest,
        interval: Duration,
    ) -> Result<Box<dyn Partition>> {
        let mut known: HashSet<_> = surveyed.files.iter().map(|file| file.path.clone().into_os_string()).collect();
        let (table, notify, mut open) = (self.clone(), request.notify.clone(), self.clone().opener(surveyed, request));
        discovery::start(interval, request, move || {
            let mut files = match table.list() {
                Err(error) if error.kind() == tailrace_common::ErrorKind::Io => {
                    notify(format!("new files are not seen for now: {}", error.message()));
                    vec![]
                }
                listed => listed?.files,
            };
            files.retain(|file| known.insert(file.path.clone().into_os_string()));
            open(files)
        })
    }

    /// The partitions of a table whose files are read as they grow.
    fn follow(&self, surveyed: Arc<Surveyed>, request: &ScanRequest) -> Result<Partitions> {
        let (table, allows) = (self.clone(), self.declaration.allows.clone());
        let scope = Scope { only: self.listing.only_file(), list: Box::new(move || table.list()), allows };
        let (tracker, files, cancel_on_drop) = Tracker::open(scope, request)?;
        // The table's first files may have come just now.
        let surveyed = if surveyed.files.is_empty() && tracker.discovers { self.survey()? } else { surveyed };
        let mut partitions = self.partitions(&surveyed, request, &files)?;
        partitions.extend(self.rotated_partitions(&surveyed, request)?);
        let (discovery, feeder) = tracker.discovers.then(|| discovery::holding(cancel_on_drop, request)).unzip();
        partitions.extend(discovery);
        let mut open = self.clone().opener(surveyed, request);
        follow::watch(tracker, move |files| {
            let found = files.and_then(&mut open).map(Next::Found);
            let _ = feeder.as_ref().map(|feeder| feeder.give(found));
        })?;
        Ok(partitions)
    }

    /// A checkpoint may have rotated files as partitions of their own, with no inode. Those are read to their ends.
    fn rotated_partitions(&self, surveyed: &Surveyed, request: &ScanRequest) -> Result<Partitions> {
        let is_partition = |file: &&File| {
            let bookmark = request.known.as_ref().and_then(|known| known.bookmarks.get(&file.name()));
            bookmark.is_some_and(|bookmark| bookmark.detail["inode"].is_null())
        };
        let rotated = Vec::from_iter(surveyed.files.iter().filter(is_partition).cloned());
        if rotated.is_empty() {
            return Ok(vec![]);
        }
        let options = self.declaration.options.clone().without(&["follow", "scan.startup.mode"]);
        let declaration = Declaration { options, ..self.declaration.clone() };
        let still = Files { declaration, surveyed: Arc::default(), ..self.clone() };
        still.partitions(&*still.survey()?, request, &rotated)
    }

    /// Extrapolates from a few of the files, by their share of all the bytes.
    fn estimate(&self, surveyed: &Surveyed) -> Option<Statistics> {
        const SAMPLE_FILES: usize = 8;
        let Surveyed { files, survey, .. } = surveyed;
        let sample = spread_over(files.len(), SAMPLE_FILES).map(|index| &files[index]);
        let (sizes, parts): (Vec<u64>, Vec<_>) =
            sample.filter_map(|file| Some((file.size_bytes, survey.statistics(file)?))).unzip();
        if parts.is_empty() && !files.is_empty() {
            return None;
        }
        let sampled_rows: f64 = parts.iter().map(|part| part.rows as f64).sum();
        let bytes: u64 = files.iter().map(|file| file.size_bytes).sum();
        let rows = (sampled_rows * (bytes as f64 / sizes.iter().sum::<u64>().max(1) as f64)) as u64;
        let in_files = Statistics::combine(&parts, rows, survey.fields().len()).columns;
        let column = |field: &Arc<Field>| match survey.fields().find(field.name()) {
            Some((position, _)) => in_files[position].clone(),
            None => ColumnStatistics::default(),
        };
        let is_exact = parts.len() == files.len() && parts.iter().all(|part| part.is_exact);
        Some(Statistics { rows, is_exact, columns: self.fields.iter().map(column).collect() })
    }

    fn partitions(&self, surveyed: &Surveyed, request: &ScanRequest, files: &[File]) -> Result<Partitions> {
        let wanted = request.columns.iter().map(|column| &self.fields[*column]);
        let in_files = |field: &Arc<Field>| surveyed.survey.fields().find(field.name()).map(|(index, _)| index);
        let columns = wanted.clone().filter_map(in_files).collect();
        let filter = request.filter().project(|column| in_files(&self.fields[column]));
        let partitions =
            surveyed.survey.open(&ScanRequest { columns, tests: vec![filter], ..request.clone() }, files)?;
        let from_folders: Vec<_> = wanted.enumerate().filter(|(_, field)| in_files(field).is_none()).collect();
        if from_folders.is_empty() {
            return Ok(partitions);
        }
        let with_folders = |(inner, file): (Box<dyn Partition>, &File)| {
            let values = from_folders.iter().map(|(position, field)| Ok((*position, folder_value(file, field)?)));
            Ok(Box::new(WithFolders { inner, values: values.collect::<Result<_>>()? }) as Box<dyn Partition>)
        };
        partitions.into_iter().zip(files).map(with_folders).collect()
    }
}

impl Source for Files {
    fn open(&self, request: &ScanRequest) -> Result<Partitions> {
        let surveyed = self.survey()?;
        if self.interval.is_some() && surveyed.files.is_empty() && self.listing.is_missing() {
            (request.notify)(self.absence());
        }
        if self.follows() && surveyed.is_text {
            return self.follow(surveyed, request);
        }
        let mut partitions = self.partitions(&surveyed, request, &surveyed.files)?;
        if let Some(interval) = self.interval.filter(|_| !self.is_pipe) {
            partitions.push(self.monitor(surveyed, request, interval)?);
        }
        Ok(partitions)
    }

    fn is_sampled(&self) -> bool {
        self.declaration.fields.is_none()
    }

    fn with_all_columns(&self, census: &ColumnSearch) -> Result<Option<Readable>> {
        let surveyed = self.survey()?;
        if let Some(completed) = surveyed.completed.get() {
            return Ok(completed.clone());
        }
        let found = surveyed.survey.all_fields(&surveyed.files, census)?;
        let fields: Fields = found.iter().chain(&surveyed.folders).cloned().collect();
        if fields.len() > types::MAX_COLUMNS {
            return Err(Error::data(format!("{} has more than {} columns", self.name(), types::MAX_COLUMNS)));
        }
        let source = Files { fields: fields.clone(), surveyed: Arc::default(), ..self.clone() };
        let completed = (found != *surveyed.survey.fields()).then(|| (fields, Arc::new(source) as Arc<dyn Source>));
        Ok(if census.first_rows.is_some() { completed } else { surveyed.completed.get_or_init(|| completed).clone() })
    }

    fn is_pipe(&self) -> bool {
        self.is_pipe && !(self.listing.path == "-" && std::path::Path::new("/dev/stdin").is_file())
    }

    fn is_outside(&self) -> bool {
        true
    }

    fn description(&self) -> Option<Result<Vec<u8>>> {
        (!self.is_pipe).then(|| self.declaration.describe(Some(self.fields.clone())))
    }

    fn is_unbounded(&self) -> bool {
        self.interval.is_some()
    }

    fn is_repeatable(&self) -> bool {
        !self.is_pipe
    }

    fn is_text(&self) -> bool {
        self.is_pipe || self.survey().is_ok_and(|surveyed| surveyed.is_text)
    }

    fn size_bytes(&self) -> Option<u64> {
        let listed = (self.interval.is_none() && !self.is_pipe).then(|| self.listing.list(false).ok())??;
        Some(listed.files.iter().map(|file| file.size_bytes).sum())
    }

    fn statistics(&self) -> Option<Arc<Statistics>> {
        if self.is_pipe || self.interval.is_some() {
            return None;
        }
        let known = self.surveyed.lock().clone();
        let surveyed = known.or_else(|| self.survey().ok())?;
        surveyed.statistics.get_or_init(|| self.estimate(&surveyed).map(Arc::new)).clone()
    }

    fn sampled(&self, column: usize) -> Sampled {
        let known = self.surveyed.lock().clone();
        let known = known.or_else(|| self.survey().ok());
        let find = |surveyed: Arc<Surveyed>| {
            Some(surveyed.survey.sampled(surveyed.survey.fields().find(self.fields[column].name())?.0))
        };
        known.and_then(find).unwrap_or_default()
    }
}

fn folder_value(file: &File, field: &Field) -> Result<ScalarValue> {
    // Of two folders with one name, the inner counts.
    let values = Vec::from_iter(file.folder_values().into_iter().rev());
    let found = find_name(values.iter().map(|(name, _)| name.as_str()), field.name());
    let value = found.and_then(|at| values[at].1.clone());
    let value = value.filter(|value| !value.is_empty() || *field.data_type() == DataType::Utf8);
    let text: ArrayRef = Arc::new(StringArray::from(vec![value]));
    let value =
        cast::parse(&text, field.data_type(), Spelling::default(), false).map_err(|error| Error::data(error.message()));
    ScalarValue::try_from_array(&value.map_err(|error| error.at(file.name()))?, 0).map_err(Error::internal)
}

/// A file's partition, with the values of its folders put among its columns.
struct WithFolders {
    inner: Box<dyn Partition>,
    values: Arc<[(usize, ScalarValue)]>,
}

impl Partition for WithFolders {
    fn name(&self) -> String {
        self.inner.name()
    }

    fn kind(&self) -> PartitionKind {
        self.inner.kind()
    }

    fn next(&mut self) -> Result<Next> {
        let (mut morsel, values) = match self.inner.next()? {
            Next::Morsel(morsel) => (morsel, self.values.clone()),
            other => return Ok(other),
        };
        Ok(Next::Morsel(Box::new(move |start| {
            let mut decoded = morsel.decode(start)?;
            for (position, value) in values.iter() {
                decoded.columns.insert(*position, value.to_array_of_size(decoded.rows).map_err(Error::internal)?);
            }
            Ok(decoded)
        })))
    }

    fn start(&self) -> Result<Bookmark> {
        self.inner.start()
    }

    fn seek(&mut self, bookmark: &Bookmark) -> Result<()> {
        self.inner.seek(bookmark)
    }
}
