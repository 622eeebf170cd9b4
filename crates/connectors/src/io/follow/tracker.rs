//! Keeps a followed table's logs up to date, so that each generation is read once.
//!
//! A scan has three steps. First it locates every known generation. Then each log that has been rotated gets the files
//! that have come after its last generation. Last, any file of the table that has no known generation starts a log of
//! its own.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use serde::Deserialize;
use tailrace_common::{Error, ErrorKind, Result};
use tailrace_plan::source::{Bookmark, ScanRequest};

use super::disk::{FileEntry, parent};
use super::generation::Generation;
use super::log::{Log, LogReader, SharedState, StoredLog};
use super::names::{self, Kinship};
use super::scan::{Scan, ScanPhase, is_copy};
use crate::api::Allows;
use crate::io::listing::{File, Listed};
use crate::runtime::cancellation::{CancelOnDrop, Cancellation};

/// How long a new file that starts as a related log does is taken for a copy, after which that log will be truncated.
const COPY_TIME: Duration = Duration::from_secs(3);

/// The files that a table may follow.
pub struct FollowScope {
    /// The table's path, if that is one file. Otherwise files come and go.
    pub only: Option<PathBuf>,
    pub list: Box<dyn Fn() -> Result<Listed> + Send>,
    pub allows: Allows,
}

/// A followed name, which may have no file for now.
pub struct FollowedFile {
    pub file: File,
    /// The reader that follows the name through its rotations.
    pub log: Arc<LogReader>,
}

pub struct Tracker {
    scope: FollowScope,
    /// True if the tracker starts logs for the new files of its table.
    pub discovers: bool,
    logs: BTreeMap<PathBuf, Arc<Log>>,
    /// The logs from a checkpoint that lists no earlier generations, until those have been found.
    incomplete: Vec<Arc<Log>>,
    /// While the tracker resumes, this is the time of the latest write that its checkpoint knew of.
    stopped_nanos: Option<i64>,
    /// The log of each file that has a generation.
    by_path: HashMap<PathBuf, Arc<Log>>,
    /// The folders in which the table's files may appear.
    listed_folders: Vec<PathBuf>,
    /// True if the last scan has left something for the next to decide.
    pub(super) is_unsettled: bool,
    cancel_on_drop: Weak<CancelOnDrop>,
    pub(super) cancellation: Cancellation,
    pub(super) shared: Arc<SharedState>,
}

/// Returns true if a file has been made, written or renamed within the [`COPY_TIME`].
fn is_fresh(path: &Path) -> bool {
    let changed = path.metadata().map_or(0, |metadata| metadata.ctime()).max(0).unsigned_abs();
    (SystemTime::UNIX_EPOCH + Duration::from_secs(changed)).elapsed().is_ok_and(|age| age < COPY_TIME)
}

impl Tracker {
    /// Takes the first scan. Returns the tracker, its logs, and a handle that keeps the watcher running.
    pub fn open(scope: FollowScope, request: &ScanRequest) -> Result<(Tracker, Vec<FollowedFile>, Arc<CancelOnDrop>)> {
        const MOST_SCANS: usize = 100;
        let cancellation = Cancellation::default();
        let cancel_on_drop = Arc::new(cancellation.cancel_on_drop());
        let mut tracker = Tracker {
            discovers: scope.only.is_none() && request.known.as_ref().is_none_or(|known| !known.is_share),
            scope,
            logs: BTreeMap::new(),
            incomplete: vec![],
            stopped_nanos: None,
            by_path: HashMap::new(),
            listed_folders: vec![],
            is_unsettled: false,
            cancel_on_drop: Arc::downgrade(&cancel_on_drop),
            cancellation,
            shared: Arc::new(SharedState {
                open_files: Default::default(),
                wants_scan: false.into(),
                failure: None.into(),
                notify: request.notify.clone(),
            }),
        };
        if let Some(known) = &request.known {
            tracker.restore(&known.bookmarks)?;
        }
        let phase = if request.known.is_some() { ScanPhase::Resume } else { ScanPhase::Start };
        let mut scan = tracker.scan_once(phase)?.0;
        for _ in 0..MOST_SCANS {
            if scan.is_stale {
                scan = tracker.scan_once(phase)?.0;
            }
        }
        scan.failure.take().map_or(Ok(()), Err)?;
        tracker.stopped_nanos = None;
        match tracker.scope.only.clone() {
            Some(path) if !tracker.logs.contains_key(&path) => {
                _ = tracker.logs.insert(path.clone(), tracker.new_log(&path))
            }
            Some(_) => {}
            // A log of which nothing is left is no partition any more.
            None => tracker.logs.retain(|_, log| !log.state.lock().generations.is_empty()),
        }
        let files = tracker.logs.values().map(|log| followed_file(log, &cancel_on_drop, &mut scan)).collect();
        Ok((tracker, files, cancel_on_drop))
    }

    fn new_log(&self, path: &Path) -> Arc<Log> {
        Arc::new(Log { path: path.into(), state: Default::default(), shared: self.shared.clone() })
    }

    /// Makes the logs that a checkpoint has.
    fn restore(&mut self, bookmarks: &HashMap<String, Bookmark>) -> Result<()> {
        let listed = if self.discovers { (self.scope.list)()?.files } else { vec![] };
        let listed: HashMap<String, PathBuf> = listed.into_iter().map(|file| (file.name(), file.path)).collect();
        for (name, bookmark) in bookmarks {
            let Ok(StoredLog { mut last, earlier, since_nanos }) = StoredLog::deserialize(&bookmark.detail) else {
                continue;
            };
            let path = listed.get(name).cloned().unwrap_or_else(|| name.into());
            let has_left_table = match &self.scope.only {
                Some(only) => *only != path,
                None => self.discovers && !listed.contains_key(name) && path.exists(),
            };
            if has_left_table {
                continue;
            }
            let log = self.new_log(&path);
            if since_nanos.is_none() {
                last.position = bookmark.position;
                last.stamp.inode = last.identity.inode;
                self.incomplete.push(log.clone());
            }
            let mut state = log.state.lock();
            state.since_nanos = since_nanos.unwrap_or(0);
            for generation in earlier.into_iter().chain([last]).filter(|generation| generation.stamp.inode != 0) {
                self.stopped_nanos = self.stopped_nanos.max(since_nanos.map(|_| generation.stamp.modified_nanos));
                let index = state.generations.len();
                let path = generation.path.clone().or(Some(path.clone()));
                state.insert(index, Generation { path, ..generation });
            }
            self.logs.insert(path, log.clone());
        }
        Ok(())
    }

    /// Scans the table, wakes the readers of the logs that have changed, and returns the new logs.
    pub(super) fn scan(&mut self) -> Result<Vec<FollowedFile>> {
        let (failure, files) = match self.scan_once(ScanPhase::Running) {
            Ok((mut scan, started)) => {
                let cancel_on_drop = self.cancel_on_drop.upgrade().ok_or_else(Error::interrupted)?;
                (
                    scan.failure.take(),
                    started.iter().map(|log| followed_file(log, &cancel_on_drop, &mut scan)).collect(),
                )
            }
            Err(error) => (Some(error), vec![]),
        };
        match failure {
            // Such a failure may pass, as when a new file has not been given its owner yet.
            Some(error) if error.kind() == ErrorKind::Io => {
                (self.shared.notify)(format!("{}; it is tried again", error.message()));
                self.is_unsettled = true;
            }
            Some(error) => return Err(error),
            None => {}
        }
        Ok(files)
    }

    /// Runs the three steps of a scan. Returns the scan, and the logs that it has started.
    fn scan_once(&mut self, phase: ScanPhase) -> Result<(Scan, Vec<Arc<Log>>)> {
        // A listing may miss a file that is being renamed, so a generation is lost only if two have missed it.
        let mut scan = match self.locate(phase, false)? {
            scan if scan.is_stale => self.locate(phase, true)?,
            scan => scan,
        };
        self.incomplete.retain(|log| {
            let completed = (!scan.undecided.contains(&log.path)).then(|| scan.pass_over_older(log));
            completed.and_then(|completed| scan.note(&log.path, completed)).is_none()
        });
        for log in self.logs.values() {
            let extended = if scan.undecided.contains(&log.path) { Ok(()) } else { scan.extend(log) };
            scan.note(&log.path, extended);
        }
        self.is_unsettled = false;
        if self.discovers && phase == ScanPhase::Running {
            self.end_empty_logs(&scan);
        }
        self.index_paths();
        let started = if scan.is_stale { vec![] } else { self.start_logs(&mut scan) };
        self.is_unsettled |= scan.is_stale;
        if let Some(path) = self.scope.only.as_ref().filter(|path| path.is_dir()) {
            let error = Error::query(format!("{} has turned out to be a folder", path.display()));
            return Err(error.hint("to wait for a folder, end the path with /"));
        }
        Ok((scan, started))
    }

    fn locate(&mut self, phase: ScanPhase, may_lose: bool) -> Result<Scan> {
        let Listed { files, folders, .. } = if self.discovers { (self.scope.list)()? } else { Listed::default() };
        let mut scan = Scan::new(phase, files, self.scope.allows.clone());
        let mut missing = vec![];
        self.listed_folders = folders;
        for log in self.logs.values() {
            let confirmed = scan.confirm(log);
            missing.extend(scan.note(&log.path, confirmed).filter(|ids| !ids.is_empty()).map(|ids| (log, ids)));
        }
        for (log, ids) in missing {
            let found = scan.find(log, &ids, may_lose);
            scan.note(&log.path, found);
        }
        Ok(scan)
    }

    /// Forgets the logs whose files have all been deleted. One that another process reads goes on there, and so stays.
    fn end_empty_logs(&mut self, scan: &Scan) {
        self.logs.retain(|path, log| {
            let mut state = log.state.lock();
            let has_ended = if state.is_unread || scan.undecided.contains(path) { None } else { state.expire() };
            self.is_unsettled |= has_ended == Some(false);
            has_ended != Some(true)
        });
    }

    fn start_logs(&mut self, scan: &mut Scan) -> Vec<Arc<Log>> {
        let paths = scan.listed.iter().chain(&self.scope.only).filter(|path| !self.logs.contains_key(*path));
        let mut paths = Vec::from_iter(paths.cloned());
        paths.retain(|path| scan.disk.entry(path).is_none_or(|entry| scan.is_free(&entry)));
        // An original comes before its rotated files, and a file before the links to it.
        paths.sort_by_cached_key(|path| (path.is_symlink(), path.as_os_str().len(), path.clone()));
        let mut started = BTreeMap::new();
        for path in paths {
            let log = self.start_log(&path, scan);
            started.extend(scan.note(&path, log).flatten().map(|log| (path, log)));
        }
        if !started.is_empty() {
            self.index_paths();
        }
        started.into_values().collect()
    }

    /// Starts a log for a file of the table, unless it has a generation of another log, or a copy of one.
    fn start_log(&mut self, path: &Path, scan: &mut Scan) -> io::Result<Option<Arc<Log>>> {
        scan.disk.folder(parent(path));
        if let Some(entry) = scan.disk.entry(path)
            && (!scan.is_free(&entry) || self.belongs_to_another(&entry, scan)?)
        {
            return Ok(None);
        }
        let log = self.new_log(path);
        scan.begin(&log, self.stopped_nanos)?;
        self.logs.insert(path.into(), log.clone());
        Ok(Some(log))
    }

    fn belongs_to_another(&mut self, entry: &FileEntry, scan: &Scan) -> io::Result<bool> {
        for (original, kinship) in names::originals(&entry.path) {
            let is_rotated = kinship == Kinship::Rotated;
            if is_rotated && scan.undecided.contains(&original) {
                return Ok(true);
            }
            let Some(log) = self.logs.get(&original).or(self.by_path.get(&original)) else { continue };
            let may_be_copy = is_rotated || (scan.phase == ScanPhase::Running && is_fresh(&entry.path));
            if (is_rotated && names::is_unreadable(&entry.path))
                || (may_be_copy && is_copy(entry, &log.state.lock().generations)?)
            {
                self.is_unsettled |= !is_rotated || is_fresh(&entry.path);
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn index_paths(&mut self) {
        self.by_path.clear();
        for log in self.logs.values() {
            let state = log.state.lock();
            let paths = state.generations.iter().filter_map(|generation| generation.path.clone());
            self.by_path.extend(paths.map(|path| (path, log.clone())));
        }
    }

    /// Returns the folders whose changes matter.
    pub(super) fn folders(&self) -> HashSet<PathBuf> {
        let folders: HashSet<&Path> = self.logs.keys().chain(self.by_path.keys()).map(|path| parent(path)).collect();
        folders.into_iter().map(PathBuf::from).chain(self.listed_folders.iter().cloned()).collect()
    }

    /// Wakes the reader of a file that has been written to.
    pub(super) fn wake(&self, path: &Path) {
        if let Some(log) = self.by_path.get(path) {
            log.state.lock().wake();
        }
    }

    /// Makes every reader fail.
    pub(super) fn fail(&self, error: &Error) {
        *self.shared.failure.lock() = Some(error.clone());
        self.logs.values().for_each(|log| log.state.lock().wake());
    }
}

fn followed_file(log: &Arc<Log>, cancel_on_drop: &Arc<CancelOnDrop>, scan: &mut Scan) -> FollowedFile {
    let stamp = scan.disk.entry(&log.path).map(|entry| entry.stamp).unwrap_or_default();
    FollowedFile { file: File::local(log.path.clone(), stamp), log: LogReader::new(log, cancel_on_drop).into() }
}
