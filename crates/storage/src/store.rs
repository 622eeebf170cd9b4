//! An open state folder. A commit is first *appended*, which orders it and makes it survive a crash of the process, and
//! then *synced*, which makes it survive a crash of the machine. One sync serves all the commits that wait for it.
//!
//! Nothing in the folder changes before the first commit that changes something.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use arrow::array::RecordBatch;
use parking_lot::{Mutex, MutexGuard};
use serde::de::DeserializeOwned;
use tailrace_common::{Error, Result};
use tailrace_plan::source::Notify;

use crate::compact::compact;
use crate::contents::{self, Collection, Edit, FrameHead, Values};
use crate::folder::{FileKind, Folder, Location, unwritable};
use crate::frame::{self, PREAMBLE_BYTES, damaged};
use crate::log::LogRange;
use crate::object_log;
use crate::segment::Segments;
use crate::tail::{Tail, remove_before};

/// A log is compacted once it is this long, and longer than the base.
const LEAST_COMPACTED_BYTES: u64 = 16 << 20;
/// Logs are also compacted once there are this many, plus one for each `LOG_WORTH_BYTES` of the base.
const LEAST_COMPACTED_LOGS: u64 = 64;
const LOG_WORTH_BYTES: u64 = 1 << 20;

/// A state folder that this process has to itself.
pub struct Store {
    folder: Arc<Folder>,
    /// The folder's segments.
    pub segments: Segments,
    tail: Mutex<Tail>,
    /// The number of the last commit that is on the disk. The thread that syncs holds this lock.
    synced: Mutex<u64>,
    /// The collections as they were at the start, until they are taken.
    recovered: Mutex<HashMap<String, Collection>>,
    last_segment: AtomicU64,
    closing: Arc<AtomicBool>,
    notify: Notify,
    pub(crate) least_compacted_bytes: u64,
}

/// A commit that may not be on the disk yet.
#[must_use]
pub struct Ticket(u64);

impl Store {
    /// Creates a folder if it is missing, locks it, and reads its commits.
    pub fn open(location: impl Into<Location>, notify: Notify) -> Result<Store> {
        let folder = Folder::new(location.into()).lock()?;
        let mut values = Values::default();
        let mut recovered = HashMap::new();
        if let Some(Err(error)) = folder.objects.is_none().then(|| folder.make_private()) {
            notify(format!(
                "other users may be able to read {}, whose mode cannot be changed: {error}",
                folder.path.display()
            ));
        }
        let claim = folder.objects.as_deref().map(|store| object_log::claim(&folder, store)).transpose()?;
        let span = LogRange::find(&folder)?.map(|span| LogRange { last: claim.unwrap_or(span.last), ..span });
        let mut length = PREAMBLE_BYTES;
        if let Some(span) = span {
            let ending = span.read(&folder, true, &mut |edit| {
                values.apply(&edit);
                contents::apply(&mut recovered, edit);
                Ok(())
            })?;
            if ending.torn_bytes > 0 {
                let (log, bytes) = (folder.file(FileKind::Log, span.last), ending.torn_bytes);
                notify(format!("the last write to {} was cut short, and its {bytes} bytes are dropped", log.display()));
            }
            length = ending.length;
        }
        let segments = folder.numbers(FileKind::Segment)?;
        if let Some(lost) = values.segments().find(|number| segments.binary_search(number).is_err()) {
            return Err(damaged(&folder.file(FileKind::Segment, lost), "is missing"));
        }
        let named: HashSet<u64> = values.segments().collect();
        // No number that an earlier run has given out is given again.
        let last_segment = segments.last().copied().max(claim.map(|claim| claim << 20)).unwrap_or(0);
        let tail = Tail {
            span,
            file: None,
            unsent: vec![],
            length,
            zeroed: 0,
            base_bytes: span.and_then(|span| folder.length(FileKind::Base, span.first)).unwrap_or(0),
            commits: 0,
            values,
            unreferenced: segments.iter().filter(|number| !named.contains(number)).map(|number| (1, *number)).collect(),
            compaction: None,
            tried_logs: 0,
            failure: None,
        };
        let folder = Arc::new(folder);
        Ok(Store {
            segments: Segments(folder.clone()),
            folder,
            tail: tail.into(),
            synced: 0.into(),
            recovered: recovered.into(),
            last_segment: last_segment.into(),
            closing: Arc::default(),
            notify,
            least_compacted_bytes: LEAST_COMPACTED_BYTES,
        })
    }

    /// Returns the folder's path or URL.
    pub fn path(&self) -> &Path {
        &self.folder.path
    }

    /// Returns the value of a key.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.tail.lock().values.get(key).map(T::deserialize).transpose();
        value.map_err(|error| damaged(self.path(), format_args!("has a value of {key} that cannot be read: {error}")))
    }

    /// Returns the batch that is attached to a key's value.
    pub fn batch(&self, key: &str) -> Option<RecordBatch> {
        self.tail.lock().values.0.get(key)?.1.clone()
    }

    /// Returns the keys that start with `prefix`, without the prefix, and their values.
    pub fn list<T: DeserializeOwned>(&self, prefix: &str) -> Result<Vec<(String, T)>> {
        let keys = Vec::from_iter(self.tail.lock().values.0.keys().filter(|key| key.starts_with(prefix)).cloned());
        let entry = |key: &String| self.get(key).transpose().map(|value| Ok((key[prefix.len()..].into(), value?)));
        keys.iter().filter_map(entry).collect()
    }

    /// Returns the names of the collections that existed at the start and have not been taken.
    pub fn collections(&self) -> Vec<String> {
        self.recovered.lock().keys().cloned().collect()
    }

    /// Takes a collection as it was at the start. A second call returns no rows.
    pub fn take(&self, collection: &str) -> Collection {
        self.recovered.lock().remove(collection).unwrap_or_default()
    }

    /// Returns a collection as it is now. This reads the whole log, and blocks commits meanwhile.
    pub fn read(&self, collection: &str) -> Result<Collection> {
        self.commit(vec![])?;
        let _synced = self.synced.lock();
        let mut tail = self.tail.lock();
        let mut found = HashMap::new();
        tail.end_compaction();
        if let Some(span) = tail.span {
            span.read(&self.folder, true, &mut |edit| {
                if edit.collection() == Some(collection) {
                    contents::apply(&mut found, edit);
                }
                Ok(())
            })?;
        }
        Ok(found.remove(collection).unwrap_or_default())
    }

    /// Compacts the log now, so that no file keeps the values that have been replaced or removed.
    pub fn purge(&self) -> Result<()> {
        self.commit(vec![])?;
        let _synced = self.synced.lock();
        let mut tail = self.tail.lock();
        tail.end_compaction();
        if let Some(span) = tail.span {
            self.start_compaction(&mut tail, span)?;
            tail.end_compaction();
        }
        Ok(())
    }

    /// Reserves `count` consecutive segment numbers, and returns the first.
    pub fn number_segments(&self, count: usize) -> Result<u64> {
        // Segments with no log would look like a folder that has lost it.
        if self.folder.objects.is_none() {
            self.tail.lock().open(&self.folder)?;
        }
        Ok(self.last_segment.fetch_add(count as u64, Relaxed) + 1)
    }

    /// Commits `edits` atomically, and returns when they are on the disk.
    pub fn commit(&self, edits: Vec<Edit>) -> Result<()> {
        self.sync(self.append(edits)?)
    }

    /// Commits `edits` atomically, without waiting for the disk.
    pub fn append(&self, edits: Vec<Edit>) -> Result<Ticket> {
        const CALL_BYTES: usize = 1 << 20;
        let mut tail = self.tail.lock();
        if edits.iter().all(|edit| tail.values.has(edit)) {
            return Ok(Ticket(tail.commits));
        }
        let (start, mut bytes) = (tail.length, vec![]);
        let written = edits.iter().chain([&Edit(FrameHead::Commit, None)]).try_for_each(|Edit(head, batch)| {
            frame::put(head, batch.as_ref(), &mut bytes)?;
            let is_due = bytes.len() >= CALL_BYTES || matches!(head, FrameHead::Commit);
            if is_due { tail.write(&self.folder, &std::mem::take(&mut bytes)) } else { Ok(()) }
        });
        written.inspect_err(|error| tail.cut(start, error))?;
        tail.commits += 1;
        let mut unreferenced = HashSet::<u64>::from_iter(edits.iter().flat_map(|edit| tail.values.apply(edit)));
        // Two values may refer to one segment, as when a view has just replaced another.
        if !unreferenced.is_empty() {
            tail.values.segments().for_each(|number| _ = unreferenced.remove(&number));
        }
        let commit = tail.commits;
        tail.unreferenced.extend(unreferenced.into_iter().map(|number| (commit, number)));
        Ok(Ticket(tail.commits))
    }

    /// Returns when a commit is on the disk.
    pub fn sync(&self, ticket: Ticket) -> Result<()> {
        let mut synced = self.synced.lock();
        let mut tail = self.tail.lock();
        let (Some(span), true) = (tail.span, *synced < ticket.0) else { return Ok(()) };
        tail.check()?;
        let (commits, length) = (tail.commits, tail.length);
        if let Some(store) = self.folder.objects.as_deref() {
            let bytes = std::mem::take(&mut tail.unsent);
            let outcome =
                MutexGuard::unlocked(&mut tail, || object_log::append(&self.folder, store, span.last + 1, &bytes));
            outcome.map_err(|error| tail.fail(error))?;
            tail.span = Some(LogRange { last: span.last + 1, ..span });
        } else {
            let file = tail.open(&self.folder)?;
            let outcome = MutexGuard::unlocked(&mut tail, || file.sync_data());
            outcome.map_err(|error| tail.fail(unwritable(&self.folder.file(FileKind::Log, span.last), error)))?;
            // Without this frame, damage is only harder to tell from a torn tail, so a failure to write it is ignored.
            let (mut bytes, end) = (vec![], tail.length);
            frame::put(&FrameHead::Synced(length), None, &mut bytes)?;
            let _ = tail.write(&self.folder, &bytes).inspect_err(|error| tail.cut(end, error));
        }
        *synced = commits;
        if let Err(error) = self.compact_if_due(&mut tail) {
            (self.notify)(format!("the log is not compacted: {}", error.message()));
        }
        let unreferenced = Vec::from_iter(tail.unreferenced.extract_if(.., |(commit, _)| *commit <= commits));
        drop((tail, synced));
        unreferenced.into_iter().for_each(|(_, number)| _ = self.folder.remove(FileKind::Segment, number));
        Ok(())
    }

    /// Starts a compaction if the logs are long or many. No sync may be under way.
    fn compact_if_due(&self, tail: &mut Tail) -> Result<()> {
        if tail.compaction.as_ref().is_some_and(|thread| thread.is_finished()) {
            tail.end_compaction();
        }
        let Some(span) = tail.span.filter(|_| tail.compaction.is_none()) else { return Ok(()) };
        // After a failed compaction, the number of logs triggers another only once it has doubled.
        let logs = span.last - span.first;
        let are_many = logs > (LEAST_COMPACTED_LOGS + tail.base_bytes / LOG_WORTH_BYTES).max(2 * tail.tried_logs);
        if !are_many && tail.length <= tail.base_bytes.max(self.least_compacted_bytes) {
            return Ok(());
        }
        tail.tried_logs = logs;
        self.start_compaction(tail, span)
    }

    /// Starts the next log, and a thread that compacts everything before it into a base.
    fn start_compaction(&self, tail: &mut Tail, mut span: LogRange) -> Result<()> {
        if self.folder.objects.is_some() {
            (span.last, tail.length) = (span.last - 1, PREAMBLE_BYTES + tail.unsent.len() as u64);
        } else {
            let file = tail.open(&self.folder)?;
            let synced = tail.trim().and_then(|()| file.sync_data());
            synced.map_err(|error| tail.fail(unwritable(&self.folder.file(FileKind::Log, span.last), error)))?;
            // If there is no room for the next log, it is tried again when this one has doubled.
            let next = self.folder.create_whole(FileKind::Log, span.last + 1, |_| Ok(()));
            let next = next.inspect_err(|_| tail.base_bytes = 2 * tail.length)?;
            (tail.file, tail.length) = (Some(next.into()), PREAMBLE_BYTES);
            tail.span = Some(LogRange { last: span.last + 1, ..span });
        }
        let (folder, closing, notify) = (self.folder.clone(), self.closing.clone(), self.notify.clone());
        let work = move || match compact(&folder, span, &|| !closing.load(Relaxed)) {
            Ok(bytes) => Some((span.last + 1, bytes)).inspect(|_| _ = remove_before(&folder, span.last + 1)),
            Err(_) if closing.load(Relaxed) => None,
            Err(error) => {
                notify(format!("the log is not compacted: {}", error.message()));
                None
            }
        };
        let thread = std::thread::Builder::new().name("tailrace-compact".into()).spawn(work);
        tail.compaction = Some(thread.map_err(|error| Error::io("start a thread", error))?);
        Ok(())
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.closing.store(true, Relaxed);
        let _ = self.tail.get_mut().trim();
        if !self.tail.get_mut().unsent.is_empty() {
            let _ = self.sync(Ticket(u64::MAX));
        }
        if let Some(thread) = self.tail.get_mut().compaction.take() {
            let _ = thread.join();
        }
    }
}
