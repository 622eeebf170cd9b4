//! The first step of a scan. It locates a log's generations: where they were, under other names, or as copies.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::disk::parent;
use super::generation::{Form, Generation};
use super::identity::is_archive;
use super::log::{Log, LogState};
use super::names::Kinship;
use super::scan::{Scan, ScanPhase};

/// How many files with unrelated names are compared with a missing generation, in each folder.
const MOST_UNRELATED: usize = 64;
/// How many of the folders beside a log are searched for a missing generation.
const MOST_FOLDERS: usize = 16;
/// A deleted file is held open until it has not been written to for this long.
const DELETED_TIME: Duration = Duration::from_secs(60);

impl Scan {
    /// Confirms each generation whose file is still there, under any name. Returns the ids of the others.
    pub fn confirm(&mut self, log: &Log) -> io::Result<Vec<u64>> {
        let state = &mut *log.state.lock();
        let mut missing = vec![];
        let mut has_news = false;
        let known = |generation: &Generation| (generation.stamp, generation.identity.bytes, generation.is_lost());
        for generation in &mut state.generations {
            let path = generation.path.clone();
            let before = known(generation);
            let is_deleted = generation.form != Form::Growing || path.is_none();
            if let Some(file) = generation.open.upgrade().filter(|_| is_deleted) {
                let is_silent = file.metadata()?.modified()?.elapsed().is_ok_and(|time| time > DELETED_TIME);
                let holds = generation.refresh(&file)?;
                if !holds || state.is_unread || (is_silent && generation.taken >= generation.identity.bytes) {
                    log.shared.open_files.close(&mut generation.open);
                }
            }
            if let Some(path) = &path
                && !self.confirm_file(generation, path, log)?
            {
                missing.push(generation.id);
            }
            let has_grown_since_finished = generation.finished.is_some() && generation.is_due();
            state.is_unsaved |= path != generation.path;
            has_news |= path != generation.path || before != known(generation) || has_grown_since_finished;
        }
        if has_news {
            state.wake();
        }
        Ok(missing)
    }

    fn confirm_file(&mut self, generation: &mut Generation, path: &Path, log: &Log) -> io::Result<bool> {
        let inode = generation.stamp.inode;
        let entry = self.disk.entry(path).filter(|entry| entry.stamp.inode == inode).or_else(|| {
            let folders = self.folders_around(path, log);
            let found = folders.iter().find_map(|folder| self.disk.folder(folder).by_inode.get(&inode).cloned());
            found.filter(|entry| (self.allows)(&entry.path))
        });
        let Some(entry) = entry else { return Ok(false) };
        let holds = match generation.form {
            _ if entry.stamp.is_unchanged_from(&generation.stamp) => true,
            Form::Growing => generation.refresh(&entry.open()?)?,
            Form::Copy | Form::Archive => generation.move_to(&entry, true)?,
        };
        if holds {
            self.claim(&entry);
            generation.path = Some(entry.path);
            generation.stamp = entry.stamp;
        }
        Ok(holds)
    }

    /// Returns the folders to which a generation may have gone from `path`: the folder of that path, the log's folder,
    /// and those directly inside the log's folder.
    fn folders_around(&mut self, path: &Path, log: &Log) -> Vec<PathBuf> {
        let mut folders = vec![parent(path).to_owned(), parent(&log.path).to_owned()];
        folders.dedup();
        folders.extend(self.disk.folder(parent(&log.path)).folders.iter().take(MOST_FOLDERS).cloned());
        folders
    }

    /// Looks for the bytes of a log's missing generations in other files. A generation that no file has is lost if
    /// `may_lose` is true. Otherwise the result is `NotFound`.
    pub fn find(&mut self, log: &Log, missing: &[u64], may_lose: bool) -> io::Result<()> {
        let state = &mut *log.state.lock();
        for index in Vec::from_iter(missing.iter().filter_map(|id| state.index_of(*id))) {
            let generation = &mut state.generations[index];
            let in_place = generation.path.as_ref().and_then(|path| self.disk.entry(path));
            let is_truncated = in_place.is_some_and(|entry| entry.stamp.inode == generation.stamp.inode);
            let is_found = generation.identity.bytes > 0 && self.find_copy(generation, log)?;
            if !(is_found || may_lose) {
                return Err(io::ErrorKind::NotFound.into());
            }
            // A file that has been deleted or compressed stays open, since a process may still write to it.
            if is_truncated || state.is_unread || (is_found && generation.form == Form::Growing) {
                log.shared.open_files.close(&mut generation.open);
            }
            generation.path.take_if(|_| !is_found);
            self.report(log, state, index, is_truncated);
            state.is_unsaved = true;
            state.wake();
        }
        // The reader of a lost generation may still have rows of it in hand, and forgets it after those.
        let has_reader = self.phase == ScanPhase::Running && !state.is_unread;
        state.generations.retain(|generation| !generation.is_lost() || (has_reader && generation.is_due()));
        Ok(())
    }

    /// Warns of a generation that has been truncated, or that is lost with rows which may not have been read.
    fn report(&self, log: &Log, state: &mut LogState, index: usize, is_truncated: bool) {
        let generation = &state.generations[index];
        let is_behind = generation.taken < generation.identity.bytes || state.has_news;
        let event = match (is_truncated, generation.is_lost()) {
            _ if state.is_unread || !generation.is_due() => return,
            (_, is_lost) if self.phase == ScanPhase::Resume => {
                state.has_gap |= is_lost && generation.identity.bytes > 0;
                return;
            }
            (true, false) => "was truncated, and is read from its start; the rest is read from its copy",
            (true, true) => "was truncated, and is read from its start; rows not read by then are lost",
            (false, true) if is_behind => "has gone, and no rotated file has its rows; rows not read by then are lost",
            (false, _) => return,
        };
        (log.shared.notify)(format!("{} {event}", log.path.display()));
    }

    fn find_copy(&mut self, generation: &mut Generation, log: &Log) -> io::Result<bool> {
        let path = generation.path.clone().unwrap_or_default();
        let written_nanos = generation.stamp.modified_nanos;
        let mut kin = self.disk.kin(&log.path, Kinship::Related)?;
        if path != log.path {
            kin.extend(self.disk.kin(&path, Kinship::Related)?);
        }
        // If a generation has only a header, each later generation starts with the same bytes, so the oldest match is
        // its copy. An archive that is still being made comes after the file that it is made from.
        kin.sort_by_cached_key(|entry| {
            let has_source = is_archive(&entry.path) && self.disk.entry(&entry.path.with_extension("")).is_some();
            (entry.stamp.modified_nanos < written_nanos, has_source, entry.age())
        });
        let mut unrelated = vec![];
        for folder in self.folders_around(&path, log) {
            // A copy or an archive was last written when its original was, or soon after.
            let files = &self.disk.folder(&folder).by_time;
            let later = &files[files.partition_point(|entry| entry.stamp.modified_nanos < written_nanos)..];
            unrelated.extend(later.iter().filter(|entry| self.is_free(entry)).take(MOST_UNRELATED).cloned());
        }
        // The log's own name has the generation if the file was replaced by a longer version of itself.
        let named = self.disk.entry(&log.path).filter(|entry| !entry.path.is_symlink());
        unrelated.retain(|entry| entry.path != log.path);
        let whole = kin.iter().chain(&unrelated).chain(&named).map(|entry| (entry, false));
        for (entry, may_be_short) in whole.chain(kin.iter().map(|entry| (entry, true))) {
            if !(self.is_free(entry) && self.may_read(entry)) {
                continue;
            }
            match generation.move_to(entry, may_be_short) {
                Ok(true) => {
                    self.claim(entry);
                    return Ok(true);
                }
                // Other files than a log's own may come and go, or be closed to this user.
                Err(error) if kin.iter().any(|related| related.path == entry.path) => return Err(error),
                _ => {}
            }
        }
        Ok(false)
    }
}
