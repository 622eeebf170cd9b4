//! Reads a table of files. Each file is a partition.
//!
//! The files are listed anew for each read. What was inferred from them is kept for as long as they stay the same.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arrow::datatypes::{FieldRef, Fields};
use parking_lot::Mutex;
use tailrace_common::{Error, ErrorKind, Result, types};
use tailrace_plan::source::{ColumnSearch, Next, Partition, Sampled, ScanFilter, ScanRequest, Source, Statistics};

use super::folders::{Folders, PrunedFile};
use crate::api::{Declaration, Readable};
use crate::formats::infer::Hints;
use crate::formats::survey::{Survey, spread_over};
use crate::formats::{FileFormat, columnar, text};
use crate::io::follow::{self, FollowScope, FollowedFile, Tracker};
use crate::io::listing::{self, File, Listed, Listing};
use crate::runtime::cancellation::POLL_INTERVAL;
use crate::runtime::discovery::{self, Partitions};

/// How often `follow` looks for new files that are read whole, on this machine and on S3.
const LOCAL_MONITOR_INTERVAL: Duration = Duration::from_millis(250);
const REMOTE_MONITOR_INTERVAL: Duration = Duration::from_secs(1);
/// The most files that the optimiser's statistics are estimated from.
const STATISTICS_FILES: usize = 8;

#[derive(Clone)]
struct FileSource {
    listing: Listing,
    declaration: Declaration,
    /// The table's columns, once they are declared or inferred.
    fields: Fields,
    /// How often to look for new files, if the table never ends.
    interval: Option<Duration>,
    is_pipe: bool,
    /// The latest survey of all the files.
    surveyed: Arc<Mutex<Option<Arc<Surveyed>>>>,
    /// The size of the files in the latest listing.
    listed_bytes: Arc<Mutex<Option<u64>>>,
}

/// Some files, and what a sample of them has shown.
struct Surveyed {
    files: Vec<File>,
    is_text: bool,
    survey: Box<dyn Survey>,
    partition_columns: Fields,
    /// The position of each column that the files hold, by its name.
    positions: HashMap<String, usize>,
    /// The result of [`Source::with_all_columns`], once all the files have been searched.
    completed: OnceLock<Option<Readable>>,
    statistics: OnceLock<Option<Arc<Statistics>>>,
}

/// Returns a table's source. Its files are touched only if its columns are neither declared nor `inferred` already.
pub fn connect(declaration: Declaration, inferred: Option<Fields>) -> Result<Readable> {
    let options = &declaration.options;
    let path = options
        .get("path")
        .ok_or_else(|| Error::query("the table has no path").hint("add WITH ('path' = 'file.csv')"))?;
    FileFormat::asked(options)?;
    text::TextOptions::new(&declaration)?;
    let listing = Listing::new(options, path)?;
    let follows = options.flag("follow")?.unwrap_or(false);
    let usual_interval = if listing.is_remote() { REMOTE_MONITOR_INTERVAL } else { LOCAL_MONITOR_INTERVAL };
    let interval = options.duration("source.monitor-interval")?.map(|interval| interval.max(Duration::from_millis(10)));
    let mut source = FileSource {
        fields: inferred.or(declaration.fields.clone()).unwrap_or_default(),
        interval: interval.or(follows.then_some(usual_interval)),
        is_pipe: listing::is_pipe(path),
        listing,
        declaration,
        surveyed: Arc::default(),
        listed_bytes: Arc::default(),
    };
    if source.fields.is_empty() {
        source.await_file()?;
        let surveyed = source.survey()?;
        source.fields = surveyed.survey.fields().iter().chain(&surveyed.partition_columns).cloned().collect();
        if source.fields.is_empty() {
            let error = Error::data(format!("{} is empty, so its columns are unknown", source.name()));
            return Err(error.hint("declare them: CREATE TABLE name (column TYPE, ...) WITH ('path' = ...)"));
        }
    }
    source.check_width(&source.fields)?;
    source.declaration.options.roles.partition_columns(&source.fields)?;
    Ok((source.fields.clone(), Arc::new(source)))
}

/// Returns the items whose flag is true.
fn kept<T: Clone>(items: &[T], flags: &[bool]) -> Vec<T> {
    items.iter().zip(flags).filter(|(_, is_kept)| **is_kept).map(|(item, _)| item.clone()).collect()
}

impl FileSource {
    fn name(&self) -> &str {
        if self.listing.path == "-" { "stdin" } else { &self.listing.path }
    }

    /// Returns true if the files are read as they grow.
    fn follows(&self) -> bool {
        let is_asked = self.declaration.options.flag("follow").is_ok_and(|flag| flag == Some(true));
        is_asked && !self.listing.is_remote() && !self.is_pipe
    }

    fn check_width(&self, fields: &Fields) -> Result<()> {
        match fields.len() > types::MAX_COLUMNS {
            true => Err(Error::data(format!("{} has more than {} columns", self.name(), types::MAX_COLUMNS))),
            false => Ok(()),
        }
    }

    /// Lists the files, and fails if one of them may not be read.
    fn list(&self) -> Result<Listed> {
        let listed = if self.is_pipe { Listed::default() } else { self.listing.list(self.interval.is_some())? };
        *self.listed_bytes.lock() = Some(listed.files.iter().map(|file| file.size_bytes).sum());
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
            (self.declaration.notify)(self.waiting_notice());
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    /// Returns the rotated file that a followed file's columns are inferred from while that has no row.
    fn stand_in(&self) -> Option<File> {
        let log = self.listing.only_file().filter(|_| self.follows() && self.is_sampled())?;
        follow::stand_in(&log, &self.declaration.allows)
    }

    fn waiting_notice(&self) -> String {
        format!("there is no file at {} yet, so one is waited for", self.name())
    }

    /// Lists the files and samples them, unless they are as they were the last time.
    fn survey(&self) -> Result<Arc<Surveyed>> {
        self.survey_listed(self.list()?.files)
    }

    /// Returns the latest survey without listing the files again, if there has been one.
    fn latest_survey(&self) -> Option<Arc<Surveyed>> {
        let latest = self.surveyed.lock().clone();
        latest.or_else(|| self.survey().ok())
    }

    fn survey_listed(&self, mut files: Vec<File>) -> Result<Arc<Surveyed>> {
        // The names of rotated files need not tell their format, and some archives cannot be read.
        let unrotated = self.follows().then(|| follow::without_rotated(&files));
        if unrotated.is_some() {
            files.retain(|file| !follow::is_unreadable(&file.path));
        }
        let files = self.stand_in().map_or(files, |rotated| vec![rotated]);
        let mut latest = self.surveyed.lock();
        if let Some(same) = latest.as_ref().filter(|latest| latest.files == files) {
            return Ok(same.clone());
        }
        let partition_columns = self.partition_columns(&Folders::of(&files))?;
        let format = self.format(unrotated.as_ref().unwrap_or(&files))?;
        Ok(latest.insert(self.sample(files, format, partition_columns)?.into()).clone())
    }

    fn partition_columns(&self, folders: &Folders) -> Result<Fields> {
        Ok(folders.fields(&self.fields, &Hints::new(&self.declaration.options, self.declaration.zone)?))
    }

    fn format(&self, files: &[File]) -> Result<Option<FileFormat>> {
        match (files, self.listing.only_file()) {
            ([], Some(awaited)) => FileFormat::of_path(&self.declaration.options, &awaited),
            _ => FileFormat::of_input(&self.declaration.options, files),
        }
    }

    /// Has a format sample some files for the columns that are not partition columns.
    fn sample(&self, files: Vec<File>, format: Option<FileFormat>, partition_columns: Fields) -> Result<Surveyed> {
        let is_in_files = |field: &&FieldRef| partition_columns.find(field.name()).is_none();
        let fields = (!self.fields.is_empty()).then(|| self.fields.iter().filter(is_in_files).cloned().collect());
        let declaration = Declaration { fields, ..self.declaration.clone() };
        let is_text = !matches!(format, Some(FileFormat::Parquet | FileFormat::Arrow));
        let survey = if is_text {
            text::survey(&self.listing.path, &files, format, &declaration, &partition_columns, self.is_sampled())?
        } else if self.is_pipe {
            return Err(Error::unsupported("reading Parquet or Arrow from a pipe"));
        } else {
            let is_parquet = format == Some(FileFormat::Parquet);
            columnar::survey(&files, is_parquet, &declaration, &partition_columns, self.is_sampled())?
        };
        let positions = survey.fields().iter().map(|field| field.name().clone()).zip(0..).collect();
        Ok(Surveyed {
            positions,
            files,
            is_text,
            survey,
            partition_columns,
            completed: OnceLock::new(),
            statistics: OnceLock::new(),
        })
    }

    /// Opens a table that ends. Files in the folders that the filter leaves out are sampled only if the others leave it
    /// open how some value is spelt.
    fn open_bounded(&self, request: &ScanRequest) -> Result<Partitions> {
        let files = self.list()?.files;
        let folders = Folders::of(&files);
        let partition_columns = self.partition_columns(&folders)?;
        let passing = folders.passing(&request.filter, &self.fields, &partition_columns)?;
        let is_surveyed = self.surveyed.lock().as_ref().is_some_and(|latest| latest.files == files);
        if !is_surveyed && passing.contains(&false) {
            let wanted = kept(&files, &passing);
            let format = self.format(&wanted)?;
            let surveyed = self.sample(wanted, format, partition_columns)?;
            if !surveyed.survey.is_ambiguous(&self.file_request(&surveyed, request).columns) {
                return self.partitions(&surveyed, request, &files, &passing);
            }
        }
        self.partitions(&*self.survey_listed(files.clone())?, request, &files, &passing)
    }

    /// Returns a partition for each of some files, and leaves out the rows of those that the filter does not need.
    fn pruned_partitions(&self, surveyed: &Surveyed, request: &ScanRequest, files: &[File]) -> Result<Partitions> {
        let passing = Folders::of(files).passing(&request.filter, &self.fields, &surveyed.partition_columns)?;
        self.partitions(surveyed, request, files, &passing)
    }

    /// Returns a partition for each of some files. Only those that are `passing` are read.
    fn partitions(
        &self,
        surveyed: &Surveyed,
        request: &ScanRequest,
        files: &[File],
        passing: &[bool],
    ) -> Result<Partitions> {
        let wanted = kept(files, passing);
        let opened = surveyed.survey.open(&self.file_request(surveyed, request), &wanted)?;
        let mut opened = self.add_partition_columns(opened, surveyed, request, &wanted)?.into_iter();
        let partition = |(file, passes): (&File, &bool)| match passes {
            true => opened.next(),
            false => Some(Box::new(PrunedFile { name: file.name() }) as Box<dyn Partition>),
        };
        let partitions = Vec::from_iter(files.iter().zip(passing).filter_map(partition));
        // A pipe is a partition with no file.
        Ok(partitions.into_iter().chain(opened).collect())
    }

    /// Returns the part of a request that concerns the columns in the files, by their positions among those.
    fn file_request(&self, surveyed: &Surveyed, request: &ScanRequest) -> ScanRequest {
        let in_files = |column: usize| surveyed.positions.get(self.fields[column].name()).copied();
        let columns = request.columns.iter().copied().filter_map(in_files).collect();
        ScanRequest { columns, filter: request.filter.project(in_files), ..request.clone() }
    }

    fn add_partition_columns(
        &self,
        partitions: Partitions,
        surveyed: &Surveyed,
        request: &ScanRequest,
        files: &[File],
    ) -> Result<Partitions> {
        let requested = request.columns.iter().map(|column| &self.fields[*column]).enumerate();
        let columns = requested.filter(|(_, field)| !surveyed.positions.contains_key(field.name()));
        Folders::of(files).add_columns(partitions, &Vec::from_iter(columns))
    }

    /// Returns the request for the files that appear after a read has begun. None of them is read from its end.
    fn later_request(request: &ScanRequest) -> ScanRequest {
        ScanRequest { known: Some(request.known.clone().unwrap_or_default()), ..request.clone() }
    }

    /// Samples the files that have appeared in a table which had none.
    fn refresh_empty(&self, surveyed: &mut Arc<Surveyed>) -> Result<()> {
        if surveyed.files.is_empty() {
            *surveyed = self.survey()?;
        }
        Ok(())
    }

    /// Returns the partition that discovers new files. Each of those is read once, whole.
    fn monitor(
        &self,
        mut surveyed: Arc<Surveyed>,
        request: &ScanRequest,
        interval: Duration,
    ) -> Result<Box<dyn Partition>> {
        let mut known: HashSet<_> = surveyed.files.iter().map(|file| file.path.clone().into_os_string()).collect();
        let source = self.clone();
        let later = FileSource::later_request(request);
        discovery::start(interval, request, move || {
            let mut files = match source.list() {
                Err(error) if error.kind() == ErrorKind::Io => {
                    (later.notify)(format!("new files are not seen for now: {}", error.message()));
                    vec![]
                }
                listed => listed?.files,
            };
            files.retain(|file| known.insert(file.path.clone().into_os_string()));
            if files.is_empty() {
                return Ok(vec![]);
            }
            source.refresh_empty(&mut surveyed)?;
            source.pruned_partitions(&surveyed, &later, &files)
        })
    }

    /// Returns the partitions of a table whose files are read as they grow.
    fn follow(&self, mut surveyed: Arc<Surveyed>, request: &ScanRequest) -> Result<Partitions> {
        let source = self.clone();
        let list = Box::new(move || source.list());
        let scope = FollowScope { only: self.listing.only_file(), list, allows: self.declaration.allows.clone() };
        let (tracker, logs, cancel_on_drop) = Tracker::open(scope, request)?;
        if tracker.discovers {
            self.refresh_empty(&mut surveyed)?;
        }
        let mut partitions = self.followed_partitions(&surveyed, request, &logs)?;
        partitions.extend(self.rotated_partitions(&surveyed, request)?);
        let (discovery, sender) = tracker.discovers.then(|| discovery::holding(cancel_on_drop, request)).unzip();
        partitions.extend(discovery);
        let source = self.clone();
        let later = FileSource::later_request(request);
        follow::watch(tracker, move |logs| {
            let found = logs.and_then(|logs| {
                source.refresh_empty(&mut surveyed)?;
                source.followed_partitions(&surveyed, &later, &logs)
            });
            if let Some(sender) = &sender {
                let _ = sender.give(found.map(Next::Found));
            }
        })?;
        Ok(partitions)
    }

    fn followed_partitions(
        &self,
        surveyed: &Surveyed,
        request: &ScanRequest,
        logs: &[FollowedFile],
    ) -> Result<Partitions> {
        let opened = surveyed.survey.follow(&self.file_request(surveyed, request), logs)?;
        self.add_partition_columns(opened, surveyed, request, &Vec::from_iter(logs.iter().map(|log| log.file.clone())))
    }

    /// Returns the rotated files that a checkpoint has as partitions of their own, with no inode. They are read to
    /// their ends.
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
        let unfollowed = FileSource { declaration, surveyed: Arc::default(), ..self.clone() };
        unfollowed.pruned_partitions(&*unfollowed.survey()?, request, &rotated)
    }

    /// Returns the files whose folders a filter may need.
    fn files_passing(&self, surveyed: &Surveyed, filter: &ScanFilter) -> Result<Vec<File>> {
        let passing = Folders::of(&surveyed.files).passing(filter, &self.fields, &surveyed.partition_columns)?;
        Ok(kept(&surveyed.files, &passing))
    }

    /// Extrapolates from a few of the files, by their share of all the bytes.
    fn estimate(&self, Surveyed { files, survey, positions, .. }: &Surveyed) -> Option<Statistics> {
        let sample = spread_over(files.len(), STATISTICS_FILES).map(|index| &files[index]);
        let (sizes, parts): (Vec<u64>, Vec<_>) =
            sample.filter_map(|file| Some((file.size_bytes, survey.statistics(file)?))).unzip();
        if parts.is_empty() && !files.is_empty() {
            return None;
        }
        let sampled_rows: f64 = parts.iter().map(|part| part.rows as f64).sum();
        let bytes: u64 = files.iter().map(|file| file.size_bytes).sum();
        let rows = (sampled_rows * (bytes as f64 / sizes.iter().sum::<u64>().max(1) as f64)) as u64;
        let in_files = Statistics::combine(&parts, rows, survey.fields().len()).columns;
        let folders = Folders::of(files);
        let column = |field: &FieldRef| match positions.get(field.name()) {
            Some(position) => in_files[*position].clone(),
            None => folders.statistics(field, rows),
        };
        let is_exact = parts.len() == files.len() && parts.iter().all(|part| part.is_exact);
        Some(Statistics { rows, is_exact, columns: self.fields.iter().map(column).collect() })
    }
}

impl Source for FileSource {
    fn open(&self, request: &ScanRequest) -> Result<Partitions> {
        let Some(interval) = self.interval else { return self.open_bounded(request) };
        let surveyed = self.survey()?;
        if surveyed.files.is_empty() && self.listing.is_missing() {
            (request.notify)(self.waiting_notice());
        }
        if self.follows() && surveyed.is_text {
            return self.follow(surveyed, request);
        }
        let mut partitions = self.pruned_partitions(&surveyed, request, &surveyed.files)?;
        if !self.is_pipe {
            partitions.push(self.monitor(surveyed, request, interval)?);
        }
        Ok(partitions)
    }

    fn is_sampled(&self) -> bool {
        self.declaration.fields.is_none()
    }

    fn is_partitioned(&self) -> bool {
        self.latest_survey().is_some_and(|surveyed| !surveyed.partition_columns.is_empty())
    }

    fn with_all_columns(&self, search: &ColumnSearch) -> Result<Option<Readable>> {
        let surveyed = self.survey()?;
        let files = self.files_passing(&surveyed, search.filter)?;
        let is_whole = files.len() == surveyed.files.len();
        if let Some(completed) = surveyed.completed.get().filter(|_| is_whole) {
            return Ok(completed.clone());
        }
        let found = surveyed.survey.all_fields(&files, search)?;
        let fields: Fields = found.iter().chain(&surveyed.partition_columns).cloned().collect();
        self.check_width(&fields)?;
        let source = FileSource { fields: fields.clone(), surveyed: Arc::default(), ..self.clone() };
        let completed = (found != *surveyed.survey.fields()).then(|| (fields, Arc::new(source) as Arc<dyn Source>));
        match is_whole && search.first_rows.is_none() {
            true => Ok(surveyed.completed.get_or_init(|| completed).clone()),
            false => Ok(completed),
        }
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
        if self.is_pipe || self.is_unbounded() {
            return None;
        }
        if self.listed_bytes.lock().is_none() {
            self.list().ok()?;
        }
        *self.listed_bytes.lock()
    }

    fn statistics(&self) -> Option<Arc<Statistics>> {
        if self.is_pipe || self.is_unbounded() {
            return None;
        }
        let surveyed = self.latest_survey()?;
        surveyed.statistics.get_or_init(|| self.estimate(&surveyed).map(Arc::new)).clone()
    }

    fn sampled(&self, column: usize) -> Sampled {
        let find = |surveyed: Arc<Surveyed>| {
            Some(surveyed.survey.sampled(*surveyed.positions.get(self.fields[column].name())?))
        };
        self.latest_survey().and_then(find).unwrap_or_default()
    }
}
