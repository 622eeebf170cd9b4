//! One scan of a followed table, which decides which files are new generations of a log.
//!
//! Files may be renamed during a scan. A step that notices that returns `NotFound`, and is left to the next scan.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tailrace_common::Error;

use super::disk::{DiskSnapshot, FileEntry, parent};
use super::generation::{Form, Generation};
use super::identity::{HEAD_BYTES, is_archive};
use super::log::{Log, LogState};
use super::names::{self, Kinship, Scheme, file_name};
use crate::api::Allows;
use crate::io::listing::File;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ScanPhase {
    /// `Start` is the first scan of a query that has no checkpoint, and `Resume` is that of a query that has one.
    Start,
    Resume,
    Running,
}

pub struct Scan {
    pub phase: ScanPhase,
    pub disk: DiskSnapshot,
    pub allows: Allows,
    /// A time a little before the scan began, since the times of files lag behind the clock.
    began_nanos: i64,
    /// The paths of the table's files.
    pub listed: HashSet<PathBuf>,
    /// The files, by device and inode, that have a known generation.
    claimed: HashSet<(u64, u64)>,
    /// The paths for which a step has not been completed.
    pub undecided: HashSet<PathBuf>,
    /// True if a step was not completed because a file had moved. `failure` is the first error of any other kind.
    pub is_stale: bool,
    pub failure: Option<Error>,
}

/// Returns the file that a path leads to, under its own name if the path is a link.
fn resolved(entry: FileEntry) -> io::Result<FileEntry> {
    Ok(if entry.path.is_symlink() { FileEntry { path: entry.path.canonicalize()?, ..entry } } else { entry })
}

/// Returns true if a file is a copy of one of some generations.
pub fn is_copy<'a>(entry: &FileEntry, generations: impl IntoIterator<Item = &'a Generation>) -> io::Result<bool> {
    let file = entry.open()?;
    for generation in generations {
        if !(generation.form == Form::Archive && is_archive(&entry.path)) && generation.is_copied_to(entry, &file)? {
            return Ok(true);
        }
    }
    Ok(false)
}

impl Scan {
    pub fn new(phase: ScanPhase, files: Vec<File>, allows: Allows) -> Scan {
        let (disk, listed) = (DiskSnapshot::with(&files), files.into_iter().map(|file| file.path).collect());
        const LAG: Duration = Duration::from_millis(100);
        let began = (SystemTime::now() - LAG).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Scan {
            phase,
            disk,
            allows,
            began_nanos: began.as_nanos() as i64,
            listed,
            claimed: HashSet::new(),
            undecided: HashSet::new(),
            is_stale: false,
            failure: None,
        }
    }

    /// Notes why a step for a path has failed, if it has.
    pub fn note<T>(&mut self, path: &Path, outcome: io::Result<T>) -> Option<T> {
        match outcome {
            Ok(value) => return Some(value),
            Err(error) if error.kind() == ErrorKind::NotFound => self.is_stale = true,
            Err(error) => _ = self.failure.get_or_insert(Error::io(format!("read {}", path.display()), error)),
        }
        self.undecided.insert(path.into());
        None
    }

    pub fn claim(&mut self, entry: &FileEntry) {
        self.claimed.insert((entry.stamp.device, entry.stamp.inode));
    }

    pub fn is_free(&self, entry: &FileEntry) -> bool {
        !self.claimed.contains(&(entry.stamp.device, entry.stamp.inode))
    }

    pub fn may_read(&self, entry: &FileEntry) -> bool {
        !names::is_unreadable(&entry.path) && (self.allows)(&entry.path)
    }

    /// Returns the file under a log's name, and the rotated files beside the name or beside the file that it is a link
    /// to.
    fn family(&mut self, log: &Log) -> io::Result<(Option<FileEntry>, Vec<FileEntry>)> {
        let mut rotated = self.disk.kin(&log.path, Kinship::Rotated)?;
        let named = self.disk.entry(&log.path).map(resolved).transpose()?;
        if let Some(target) = named.as_ref().filter(|target| target.path != log.path) {
            rotated.extend(self.disk.kin(&target.path, Kinship::Rotated)?);
        }
        Ok((named, rotated))
    }

    /// Gives a new log the file under its name, if there is one, and the rotated files beside that. Of those, it reads
    /// the ones that are in the table or have been written since `stopped_nanos`.
    pub fn begin(&mut self, log: &Log, stopped_nanos: Option<i64>) -> io::Result<()> {
        let (state, (named, rotated)) = (&mut *log.state.lock(), self.family(log)?);
        if let Some(entry) = &named {
            self.append(log, state, entry)?;
        }
        let is_recent = |entry: &FileEntry| stopped_nanos.is_some_and(|nanos| entry.stamp.modified_nanos > nanos);
        let is_wanted = |entry: &FileEntry| self.listed.contains(&entry.path) || is_recent(entry);
        let (wanted, mut unwanted): (Vec<_>, Vec<_>) = rotated.into_iter().partition(is_wanted);
        self.insert_rotated(state, 0, wanted)?;
        let numbered = self.disk.kin(&log.path, Kinship::Numbered)?;
        unwanted.extend(numbered.into_iter().filter(|entry| !self.listed.contains(&entry.path)));
        self.pass_over(state, unwanted);
        Ok(())
    }

    /// Completes a log whose checkpoint has only the generation that was being read. All older ones have been read.
    pub fn pass_over_older(&mut self, log: &Log) -> io::Result<()> {
        let state = &mut *log.state.lock();
        let current = state.generations.last().and_then(Generation::entry);
        // An archive may be newer than the files after it. If it has a usual name, those before it are passed over
        // below.
        let has_usual_name =
            |entry: &FileEntry| names::kinship(file_name(&entry.path), file_name(&log.path)) >= Some(Kinship::Numbered);
        state.since_nanos =
            current.as_ref().filter(|entry| !has_usual_name(entry)).map_or(0, |entry| entry.stamp.modified_nanos);
        let rotated = current.filter(|entry| entry.path != log.path);
        let mut older = self.disk.kin(&log.path, Kinship::Numbered)?;
        older.retain(|entry| rotated.as_ref().is_none_or(|rotated| entry.is_older_than(rotated)));
        // A file of the table with any other kind of name was a partition of its own, if it was read.
        older.retain(|entry| {
            !self.listed.contains(&entry.path) || file_name(&entry.path).starts_with(file_name(&log.path))
        });
        self.pass_over(state, older);
        Ok(())
    }

    /// Notes some rotated files as generations that are not to be read, so that they are known under any later name.
    fn pass_over(&mut self, state: &mut LogState, entries: Vec<FileEntry>) {
        for entry in entries {
            // A copy that is being made will be needed when its original has been truncated.
            let due = state.generations.iter().filter(|generation| generation.is_due());
            if self.is_free(&entry)
                && self.may_read(&entry)
                && is_copy(&entry, due).is_ok_and(|is_copy| !is_copy)
                && let Ok(generation) = entry.open().and_then(|file| Generation::of(&entry, &file, true))
            {
                state.insert(0, generation).pass_over();
                self.claim(&entry);
            }
        }
    }

    /// Gives a log the generations that have come after its last.
    pub fn extend(&mut self, log: &Log) -> io::Result<()> {
        let state = &mut *log.state.lock();
        let last = state.generations.last_mut().filter(|last| !last.is_passed_over());
        let (may_hide_truncation, last) = last.map_or((false, None), |last| (last.may_hide_truncation, last.entry()));
        let is_last = |named: &FileEntry| last.as_ref().is_some_and(|last| last.stamp.inode == named.stamp.inode);
        let named = self.disk.entry(&log.path);
        if named.as_ref().map_or(last.is_none(), |named| is_last(named) && !may_hide_truncation) {
            // If a log has no rows, only the modification time tells its copy from another file with a rotated name.
            if named.is_some() && state.generations.last().is_some_and(|last| last.identity.bytes <= HEAD_BYTES) {
                state.since_nanos = state.since_nanos.max(self.began_nanos);
            }
            return Ok(());
        }
        let (named, mut between) = self.family(log)?;
        let is_in_place = named.as_ref().is_some_and(is_last);
        // The name that the last generation has got shows how the files between it and the present one are named.
        if let Some(rotated) = last.as_ref().filter(|_| !is_in_place) {
            let (folder, scheme) = (parent(&rotated.path), Scheme::new(file_name(&rotated.path), file_name(&log.path)));
            between.extend(self.disk.folder(folder).starting_with(&scheme.prefix, |name| scheme.matches(name))?);
        }
        let is_named = |entry: &FileEntry| named.as_ref().is_some_and(|named| named.stamp.inode == entry.stamp.inode);
        between.retain(|entry| entry.stamp.modified_nanos >= state.since_nanos && !is_named(entry));
        self.insert_rotated(state, state.generations.len() - usize::from(is_in_place), between)?;
        state.generations.iter_mut().for_each(|generation| generation.may_hide_truncation = false);
        match named.filter(|named| self.is_free(named)) {
            Some(named) if (self.allows)(&named.path) => self.append(log, state, &named)?,
            Some(_) => self.failure = Some(crate::io::listing::leads_out(&log.path.to_string_lossy())),
            None => {}
        }
        Ok(())
    }

    /// Makes a file the last generation of a log.
    fn append(&mut self, log: &Log, state: &mut LogState, entry: &FileEntry) -> io::Result<()> {
        let file = entry.open()?;
        let generation = Generation { open: log.shared.open_files.keep(&file), ..Generation::of(entry, &file, false)? };
        state.insert(state.generations.len(), generation);
        state.since_nanos = entry.stamp.modified_nanos;
        state.wake();
        self.claim(entry);
        Ok(())
    }

    /// Makes generations of some rotated files, all or none, from an index on. Copies of known generations are left
    /// out.
    fn insert_rotated(&mut self, state: &mut LogState, index: usize, mut entries: Vec<FileEntry>) -> io::Result<()> {
        entries.retain(|entry| entry.stamp.size_bytes > 0 && self.is_free(entry) && self.may_read(entry));
        entries.sort_by_cached_key(|entry| (entry.age(), entry.stamp.inode));
        entries.dedup_by_key(|entry| entry.stamp.inode);
        let mut newest_first = vec![];
        // In this order, a file that is being compressed is taken in the place of its archive.
        for entry in entries.iter().rev() {
            if !is_copy(entry, state.generations.iter().chain(&newest_first))? {
                newest_first.push(Generation::of(entry, &entry.open()?, true)?);
            }
        }
        for generation in newest_first {
            if let Some(entry) = generation.entry() {
                self.claim(&entry);
            }
            state.insert(index, generation);
            state.wake();
        }
        Ok(())
    }
}
