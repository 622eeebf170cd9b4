//! A stream that rows are pushed to. Each job that reads it gets the same batches.
//!
//! A stream keeps no rows. The state folder's log keeps those that some checkpoint has not read yet.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arrow::array::RecordBatch;
use parking_lot::{Mutex, MutexGuard};
use serde_json::json;
use tailrace_common::{Error, ErrorKind, Result};
use tailrace_plan::source::{Acknowledge, Bookmark, Decoded, Next, Partition, ScanRequest, Source};
use tailrace_plan::view::fresh_id;
use tailrace_storage::{Collection, Edit};

use crate::recovery::Owner;

/// The most bytes that wait for one reader. Past this, a client's query is cut off, and for any other reader the push
/// waits.
const MOST_BYTES: usize = 16 << 20;

/// The most bytes that are added to the rows which are kept in memory for jobs that have not been resumed.
const MOST_PAST_BYTES: usize = 256 << 20;

pub struct Stream {
    pub id: u64,
    name: String,
    /// The stream's owner in the state folder, and the name of the collection that has its rows.
    owner: Option<(Owner, String)>,
    tail: Mutex<Tail>,
    shared: Arc<Mutex<StreamState>>,
}

/// The rows that are in the log, and that readers do not get until they are on the disk.
pub struct Tail {
    /// Each batch, with the position of its first row.
    undelivered: VecDeque<(u64, RecordBatch)>,
    end: u64,
}

impl Tail {
    /// Adds batches that have been logged, and returns the position after them.
    pub fn append(&mut self, batches: Vec<RecordBatch>) -> u64 {
        for batch in batches {
            let first = self.end;
            self.end += batch.num_rows() as u64;
            self.undelivered.push_back((first, batch));
        }
        self.end
    }
}

#[derive(Default)]
struct StreamState {
    queues: Vec<Weak<ReaderQueue>>,
    /// The number of rows that have been pushed.
    position: u64,
    /// The latest rows, while a job that needs them has not been resumed, and the bytes that have been added to them.
    past: Option<(Collection, usize)>,
}

struct ReaderQueue {
    request: ScanRequest,
    waiting: Mutex<Waiting>,
    /// The position of the first row that the reader would need after a crash.
    needed: AtomicU64,
}

#[derive(Default)]
struct Waiting {
    batches: VecDeque<(RecordBatch, usize)>,
    bytes: usize,
    failure: Option<Error>,
}

impl Stream {
    pub fn new(name: &str, owner: Option<&Owner>) -> Result<Stream> {
        let owner = owner.map(|owner| (owner.clone(), owner.collection("rows")));
        let past = owner.as_ref().map(|(owner, collection)| owner.take(collection)).transpose()?.map(|rows| (rows, 0));
        let position = past.as_ref().map_or(0, |(rows, _)| rows.first + count(&rows.batches));
        Ok(Stream {
            id: fresh_id(),
            name: name.into(),
            owner,
            tail: Tail { undelivered: VecDeque::new(), end: position }.into(),
            shared: Mutex::new(StreamState { queues: vec![], position, past }).into(),
        })
    }

    /// Returns the number of rows that have been pushed.
    pub fn rows(&self) -> u64 {
        self.shared.lock().position
    }

    /// Locks the stream's end, so that rows are appended there in the order in which they are logged.
    pub fn tail(&self) -> MutexGuard<'_, Tail> {
        self.tail.lock()
    }

    /// Returns the edits that log `batches` at the stream's end, and that trim the rows which no checkpoint needs.
    pub fn edits(&self, tail: &Tail, batches: &[RecordBatch]) -> Vec<Edit> {
        let Some((owner, collection)) = &self.owner else { return vec![] };
        let mut position = tail.end;
        let needed = self
            .queues()
            .iter()
            .map(|queue| queue.needed.load(Relaxed))
            .fold(self.rows().min(owner.held().0), u64::min);
        let append = |batch: &RecordBatch| {
            position += batch.num_rows() as u64;
            Edit::append(collection, position - batch.num_rows() as u64, batch.clone())
        };
        [Edit::trim(collection, needed)].into_iter().chain(batches.iter().map(append)).collect()
    }

    fn queues(&self) -> Vec<Arc<ReaderQueue>> {
        let queues = &mut self.shared.lock().queues;
        queues.retain(|queue| queue.strong_count() > 0);
        queues.iter().filter_map(Weak::upgrade).collect()
    }

    pub fn readers(&self) -> usize {
        self.queues().len()
    }

    /// Waits until the readers that must lose no row have room for more.
    pub fn wait_for_room(&self, interrupt: &AtomicBool) -> Result<()> {
        while self.queues().iter().any(|queue| !queue.request.may_be_cut_off && queue.waiting.lock().bytes > MOST_BYTES)
        {
            if interrupt.load(Relaxed) {
                return Err(Error::interrupted());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    /// Gives the readers the rows before a position, unless they have them.
    pub fn deliver(&self, end: u64) {
        let mut tail = self.tail.lock();
        let batches = std::iter::from_fn(|| tail.undelivered.pop_front_if(|(first, _)| *first < end));
        let batches = &Vec::from_iter(batches.map(|(_, batch)| batch));
        let sized: Vec<_> = batches.iter().map(|batch| (batch.clone(), size(batch))).collect();
        let bytes = sized.iter().map(|(_, bytes)| bytes).sum::<usize>();
        let mut shared = self.shared.lock();
        shared.position += count(batches);
        shared.past.take_if(|(_, added)| {
            *added > MOST_PAST_BYTES || self.owner.as_ref().is_none_or(|(owner, _)| !owner.held().1)
        });
        if let Some((rows, added)) = &mut shared.past {
            rows.batches.extend(batches.iter().cloned());
            *added += bytes;
        }
        shared.for_each_queue(|queue, waiting| {
            if queue.request.may_be_cut_off && waiting.bytes > MOST_BYTES {
                let message = format!(
                    "the reader is too slow: it fell more than {} MB behind, and was cut off",
                    MOST_BYTES >> 20
                );
                *waiting =
                    Waiting { failure: Some(Error::new(ErrorKind::Io, message).coded("53000")), ..Waiting::default() };
            } else {
                waiting.bytes += bytes;
                waiting.batches.extend(sized.iter().cloned());
            }
        });
    }

    /// Fails the stream's readers, once they have read the rows so far.
    pub fn close(&self) {
        self.shared.lock().for_each_queue(|_, waiting| {
            waiting.failure = Some(Error::data("the stream has been dropped").coded("42P01"))
        });
    }
}

fn count<'a>(batches: impl IntoIterator<Item = &'a RecordBatch>) -> u64 {
    batches.into_iter().map(|batch| batch.num_rows() as u64).sum()
}

fn size(batch: &RecordBatch) -> usize {
    const BATCH_BYTES: usize = 256;
    batch.columns().iter().map(|column| column.to_data().get_slice_memory_size().unwrap_or(0) + BATCH_BYTES).sum()
}

impl StreamState {
    fn for_each_queue(&self, change: impl Fn(&ReaderQueue, &mut Waiting)) {
        for queue in self.queues.iter().filter_map(Weak::upgrade) {
            Some(&mut *queue.waiting.lock())
                .filter(|waiting| waiting.failure.is_none())
                .into_iter()
                .for_each(|waiting| change(&queue, waiting));
            (queue.request.wake)();
        }
    }
}

impl Source for Stream {
    fn open(&self, request: &ScanRequest) -> Result<Vec<Box<dyn Partition>>> {
        let mut shared = self.shared.lock();
        let position = shared.position;
        let number = self.owner.as_ref().map(|(owner, _)| owner.number);
        let needed = AtomicU64::new(if request.is_durable { position } else { u64::MAX });
        let queue = Arc::new(ReaderQueue { request: request.clone(), waiting: Mutex::default(), needed });
        shared.queues.retain(|queue| queue.strong_count() > 0);
        shared.queues.push(Arc::downgrade(&queue));
        Ok(vec![Box::new(StreamReader {
            name: self.name.clone(),
            number,
            shared: self.shared.clone(),
            queue,
            position,
        })])
    }

    fn is_unbounded(&self) -> bool {
        true
    }

    fn pushed(&self) -> Option<u64> {
        Some(self.id)
    }

    fn is_repeatable(&self) -> bool {
        false
    }

    fn size_bytes(&self) -> Option<u64> {
        None
    }
}

struct StreamReader {
    name: String,
    /// The stream's number in the state folder.
    number: Option<u64>,
    shared: Arc<Mutex<StreamState>>,
    queue: Arc<ReaderQueue>,
    position: u64,
}

impl Partition for StreamReader {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn next(&mut self) -> Result<Next> {
        let mut waiting = self.queue.waiting.lock();
        let Some((batch, bytes)) = waiting.batches.pop_front() else {
            return waiting.failure.clone().map_or(Ok(Next::Pending), Err);
        };
        let rows = batch.num_rows().min(self.queue.request.morsel_rows);
        match batch.num_rows() - rows {
            0 => waiting.bytes -= bytes,
            rest => waiting.batches.push_front((batch.slice(rows, rest), bytes)),
        }
        let columns: Vec<_> =
            self.queue.request.columns.iter().map(|column| batch.column(*column).slice(0, rows)).collect();
        let span = self.position..self.position + rows as u64;
        self.position = span.end;
        Ok(Next::Morsel(Box::new(move |_| {
            Ok(Decoded { columns: columns.clone(), rows, span: span.clone(), ..Decoded::default() })
        })))
    }

    fn start(&self) -> Result<Bookmark> {
        Ok(Bookmark { position: self.position, detail: json!({ "stream": self.number }) })
    }

    fn seek(&mut self, bookmark: &Bookmark) -> Result<()> {
        if bookmark.detail["stream"].as_u64() != self.number || bookmark.position > self.position {
            return Err(Error::data(format!("{} is not the stream that was being read", self.name)));
        }
        let shared = self.shared.lock();
        let mut waiting = self.queue.waiting.lock();
        let mut end = shared.position;
        let past = shared.past.iter().flat_map(|(rows, _)| &rows.batches);
        for batch in past.rev() {
            let span = end - batch.num_rows() as u64..end;
            let wanted = span.start.max(bookmark.position)..span.end.min(self.position);
            if !wanted.is_empty() {
                let rows = batch.slice((wanted.start - span.start) as usize, (wanted.end - wanted.start) as usize);
                // These rows are in memory whoever reads them, so they do not count against the reader.
                waiting.batches.push_front((rows, 0));
                self.position = wanted.start;
            }
            end = span.start;
        }
        if self.position > bookmark.position {
            let message = format!("the rows of {} since the checkpoint are no longer in memory", self.name);
            return Err(Error::new(ErrorKind::Io, message).hint("start Tailrace again"));
        }
        self.queue.needed.fetch_min(self.position, Relaxed);
        Ok(())
    }

    fn acknowledger(&self) -> Option<Acknowledge> {
        let queue = Some(Arc::downgrade(&self.queue)).filter(|_| self.queue.request.is_durable)?;
        Some(Arc::new(move |positions| {
            queue
                .upgrade()
                .iter()
                .zip(positions)
                .for_each(|(queue, (_, position))| queue.needed.store(*position, Relaxed))
        }))
    }
}
