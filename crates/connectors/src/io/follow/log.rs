//! A followed name with its generations, which the tracker keeps up to date and one partition reads.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tailrace_common::{Error, Result};
use tailrace_plan::source::{Bookmark, Next, Notify, Wake};

use super::generation::{Form, Generation, OpenFiles};
use super::stream::GenerationStream;
use crate::io::bytes::Stream;
use crate::runtime::cancellation::CancelOnDrop;

/// What the logs of a table share.
pub struct SharedState {
    pub open_files: OpenFiles,
    /// A reader sets this when it finds that a generation has been moved or truncated.
    pub wants_scan: AtomicBool,
    /// Why the table can be followed no more.
    pub failure: Mutex<Option<Error>>,
    pub notify: Notify,
}

pub struct Log {
    pub path: PathBuf,
    pub state: Mutex<LogState>,
    pub shared: Arc<SharedState>,
}

#[derive(Default)]
pub struct LogState {
    /// The generations, from the oldest. The last is under the log's name, or was until it was rotated.
    pub generations: Vec<Generation>,
    /// The modification time of the last generation when it was first seen. No later generation was written to before
    /// that.
    pub since_nanos: i64,
    /// True if a checkpoint had rows still to read in a generation that cannot be found.
    pub has_gap: bool,
    /// True if no partition of this process reads the log.
    pub is_unread: bool,
    /// True if the log's files may have changed since its reader last asked for its turn.
    pub has_news: bool,
    /// True if the generations have changed since the reader last stored them.
    pub is_unsaved: bool,
    /// The time since which the log has had no generation. If that is long enough, the log `has_ended`.
    empty_since: Option<Instant>,
    has_ended: bool,
    last_id: u64,
    wake: Option<Wake>,
    /// No finished generation is read again until this time.
    revisit_at: Option<Instant>,
}

/// A log in a checkpoint.
#[derive(Default, Serialize, Deserialize)]
pub struct StoredLog {
    #[serde(flatten)]
    pub last: Generation,
    #[serde(default)]
    pub earlier: Vec<Generation>,
    /// This is absent from a checkpoint that lists no generation but the one that was being read.
    #[serde(default)]
    pub since_nanos: Option<i64>,
}

impl LogState {
    /// Adds a generation at an index.
    pub fn insert(&mut self, index: usize, generation: Generation) -> &mut Generation {
        self.last_id += 1;
        self.is_unsaved = true;
        self.generations.insert(index, Generation { id: self.last_id, ..generation });
        &mut self.generations[index]
    }

    pub fn index_of(&self, id: u64) -> Option<usize> {
        self.generations.iter().position(|generation| generation.id == id)
    }

    /// Returns true if a writer has begun a generation after the one at `index`, and so has finished that one.
    pub fn is_succeeded(&self, index: usize) -> bool {
        self.generations[index + 1..].iter().any(|later| later.identity.bytes > 0 && !later.is_passed_over())
    }

    /// Ends a log that has had no generation for some time. Returns `None` if it has one, and else whether it has
    /// ended.
    pub fn expire(&mut self) -> Option<bool> {
        /// A name that is deleted and soon made again stays one partition, so the watermark waits for it.
        const LONGEST_WAIT: Duration = Duration::from_secs(2);
        self.empty_since = self.generations.is_empty().then(|| self.empty_since.unwrap_or_else(Instant::now));
        self.has_ended = self.empty_since?.elapsed() >= LONGEST_WAIT;
        if self.has_ended {
            self.wake();
        }
        Some(self.has_ended)
    }

    pub fn wake(&mut self) {
        self.has_news = true;
        if let Some(wake) = self.wake.take() {
            wake();
        }
    }
}

/// The reading end of a log. A table's files are watched for as long as one of these is left.
pub struct LogReader {
    log: Arc<Log>,
    _cancel_on_drop: Arc<CancelOnDrop>,
}

/// The generation that is to be read now.
pub struct Turn {
    pub id: u64,
    pub position: u64,
}

impl LogReader {
    pub(super) fn new(log: &Arc<Log>, cancel_on_drop: &Arc<CancelOnDrop>) -> LogReader {
        LogReader { log: log.clone(), _cancel_on_drop: cancel_on_drop.clone() }
    }

    /// Leaves out all the bytes that the generations have now.
    pub fn skip_to_end(&self) {
        let generations = &mut self.log.state.lock().generations;
        for (age, generation) in generations.iter_mut().rev().enumerate().filter(|(_, generation)| generation.is_due())
        {
            generation.position = generation.identity.bytes;
            match generation.form {
                Form::Growing => generation.finished = (age > 0).then_some(generation.identity.bytes),
                Form::Copy | Form::Archive => generation.pass_over(),
            }
        }
    }

    /// Returns the oldest generation that has more to read, or may get more.
    pub fn turn(&self) -> Result<Option<Turn>> {
        let state = &mut *self.log.state.lock();
        // Every generation is checked after the flag is cleared, so that no change is missed.
        state.has_news = false;
        self.log.shared.failure.lock().clone().map_or(Ok(()), Err)?;
        let may_revisit = state.revisit_at.is_none_or(|time| Instant::now() >= time);
        let is_due = |generation: &Generation| generation.is_due() && (may_revisit || generation.finished.is_none());
        let Some(index) = state.generations.iter().position(is_due) else { return Ok(None) };
        // The first bytes of the last generation are the sign that the one before it has ended.
        if let Some(last) = state.generations[index + 1..].last_mut().filter(|last| last.identity.bytes == 0) {
            let refreshed = last.growing_file().and_then(|file| file.map(|file| last.refresh(&file)).transpose());
            refreshed.map_err(|error| self.unreadable(error))?;
        }
        Ok(Some(Turn { id: state.generations[index].id, position: state.generations[index].position }))
    }

    fn unreadable(&self, cause: io::Error) -> Error {
        Error::io(format!("read {}", self.log.path.display()), cause)
    }

    /// Returns a stream of a generation's bytes, from its start.
    pub fn stream(&self, turn: &Turn) -> Stream {
        Box::new(GenerationStream::new(self.log.clone(), turn.id))
    }

    /// Notes where the last morsel of a generation ends.
    pub fn advance(&self, turn: &Turn, position: u64) {
        let mut state = self.log.state.lock();
        if let Some(index) = state.index_of(turn.id) {
            state.generations[index].position = position;
            state.is_unsaved = true;
        }
    }

    /// Notes that a generation has no whole record for now, or that it `has_ended`. Returns true if its turn is over.
    pub fn rest(&self, turn: &Turn, has_ended: bool) -> bool {
        /// Going back to a generation reads it and the present one from their starts, so large ones wait longer.
        const BYTES_PER_MICROSECOND: u64 = 50;
        const LEAST_WAIT: Duration = Duration::from_millis(100);
        let state = &mut *self.log.state.lock();
        let Some(index) = state.index_of(turn.id) else { return true };
        let last_bytes = state.generations.last().map_or(0, |last| last.identity.bytes);
        let generation = &mut state.generations[index];
        let is_revisited = generation.finished.is_some();
        if !(has_ended || is_revisited || generation.is_lost()) {
            return false;
        }
        if is_revisited {
            let wait = Duration::from_micros((generation.identity.bytes + last_bytes) / BYTES_PER_MICROSECOND);
            state.revisit_at = Some(Instant::now() + wait.max(LEAST_WAIT));
        }
        let is_final = has_ended && generation.form != Form::Growing;
        generation.finished = Some(if is_final { generation.identity.bytes } else { generation.taken });
        self.log.shared.open_files.close(&mut generation.open);
        state.generations.retain(|generation| !(generation.is_lost() && generation.finished.is_some()));
        self.log.shared.wants_scan.fetch_or(state.generations.is_empty(), Relaxed);
        state.is_unsaved = true;
        true
    }

    /// Returns the answer of a partition that has nothing to read.
    pub fn sleep(&self) -> Next {
        if self.log.state.lock().has_ended {
            return Next::End;
        }
        let log = self.log.clone();
        Next::Asleep(Box::new(move |wake| {
            // The engine holds a lock now, so this does not wait for a tracker that is busy with the log.
            match log.state.try_lock() {
                Some(mut state) if !state.has_news => state.wake = Some(wake),
                _ => wake(),
            }
        }))
    }

    /// Returns true if [`LogReader::detail`] would differ from the last.
    pub fn is_unsaved(&self) -> bool {
        self.log.state.lock().is_unsaved
    }

    /// Returns what a checkpoint keeps of the log.
    pub fn detail(&self) -> Value {
        let mut state = self.log.state.lock();
        state.is_unsaved = false;
        // A later run must not look for a generation that has no name any more and has been read to its end.
        let is_kept = |kept: &&Generation| kept.path.is_some() || kept.position < kept.identity.bytes;
        let mut earlier = Vec::from_iter(state.generations.iter().filter(is_kept).cloned());
        json!(StoredLog { last: earlier.pop().unwrap_or_default(), earlier, since_nanos: Some(state.since_nanos) })
    }

    pub fn start(&self) -> Bookmark {
        let position = self.log.state.lock().generations.last().map_or(0, |last| last.position);
        Bookmark { position, detail: self.detail() }
    }

    /// Fails if the checkpoint that the log was opened from had rows to read that are gone.
    pub fn check_whole(&self) -> Result<()> {
        let message = "has been replaced or truncated since it was last read, and no rotated file has its rows";
        match self.log.state.lock().has_gap {
            true => Err(Error::data(format!("{} {message}", self.log.path.display()))),
            false => Ok(()),
        }
    }
}

impl Drop for LogReader {
    fn drop(&mut self) {
        self.log.state.lock().is_unread = true;
        self.log.shared.wants_scan.store(true, Relaxed);
    }
}
