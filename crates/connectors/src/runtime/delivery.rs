//! A sink that delivers its rows to a service in numbered *sink batches*.
//!
//! If the job keeps state, a sink batch is the rows between two checkpoints. It is stored in the second checkpoint and
//! delivered after it. The next run may deliver it once more, with the same number and rows. If the job keeps no state,
//! a thread delivers whatever has gathered.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use arrow::array::RecordBatch;
use parking_lot::Mutex;
use serde_json::json;
use tailrace_common::{Error, Result};

use crate::api::{Moment, Prepared, Saved, Sink, Writing};
use crate::runtime::cancellation::{CancelOnDrop, Cancellation};

/// A commit is due when this much is held. The job waits when eight times as much is held.
const DUE_BYTES: usize = 4 << 20;
const MOST_WAITING: usize = 4;

/// Turns rows into what a [`DeliveryClient`] takes. The result is stored in checkpoints, so later versions must be able
/// to deliver it.
pub type Encode = Box<dyn Fn(&RecordBatch) -> Result<RecordBatch> + Send>;

pub trait DeliveryClient: Send + 'static {
    /// Takes up a job whose checkpoint has the number `last`, and delivers [`Writing::pending`] under that number.
    /// Returns a number to count on from. The checkpoint may be an old copy, whose next numbers another run has used.
    fn resume(&mut self, last: u64, writing: &Writing) -> Result<u64>;

    /// Delivers a sink batch, and returns once it has arrived.
    fn deliver(&mut self, number: u64, rows: &[RecordBatch]) -> Result<()>;

    /// Tells the client that no further sink batch will come, in this run or another.
    fn retire(&mut self) {}
}

enum Request {
    Deliver(Vec<RecordBatch>),
    /// Asks for an answer once all earlier rows have arrived. The flag says that no request follows.
    Confirm(SyncSender<()>, bool),
}

enum Route {
    /// Batches go through checkpoints. The number is that of the last batch.
    Stored(Arc<Mutex<dyn DeliveryClient>>, u64),
    Direct(DeliveryThread),
}

#[derive(Clone)]
struct DeliveryThread {
    requests: SyncSender<Request>,
    failure: Arc<Mutex<Option<Error>>>,
}

struct DeliverySink {
    encode: Encode,
    route: Route,
    held: Vec<RecordBatch>,
    held_bytes: usize,
    is_unbounded: bool,
    /// The number of the result's columns. A batch of changes has one more.
    width: usize,
    _cancel_on_drop: CancelOnDrop,
}

/// Opens a sink that delivers through `client`. Dropping the sink triggers `cancellation`, which ends the client's
/// waits.
pub fn open(
    writing: &Writing,
    encode: Encode,
    mut client: impl DeliveryClient,
    cancellation: &Cancellation,
) -> Result<Box<dyn Sink>> {
    let route = if writing.resumable.is_some() {
        let last = writing.saved()?.map_or(Ok(0), |last| client.resume(last, writing))?;
        Route::Stored(Arc::new(Mutex::new(client)), last)
    } else {
        let (requests, receiver) = sync_channel(MOST_WAITING);
        let failure = Arc::<Mutex<_>>::default();
        let thread = DeliveryThread { requests, failure: failure.clone() };
        crate::runtime::background::spawn("deliver", move || {
            // The requests outlive `run`, so that whoever waits for an answer finds the failure recorded.
            let mut requests = vec![];
            *failure.lock() = run(client, &receiver, &mut requests).err();
        })?;
        Route::Direct(thread)
    };
    let is_unbounded = writing.is_unbounded;
    let width = writing.schema.fields().len();
    let _cancel_on_drop = cancellation.cancel_on_drop();
    Ok(Box::new(DeliverySink { encode, route, held: vec![], held_bytes: 0, is_unbounded, width, _cancel_on_drop }))
}

fn run(mut client: impl DeliveryClient, receiver: &Receiver<Request>, requests: &mut Vec<Request>) -> Result<()> {
    for (first, number) in receiver.iter().zip(1..) {
        requests.extend([first].into_iter().chain(receiver.try_iter().take(MOST_WAITING)));
        let take_rows =
            |request: &mut Request| if let Request::Deliver(rows) = request { std::mem::take(rows) } else { vec![] };
        let rows = Vec::from_iter(requests.iter_mut().flat_map(take_rows));
        if !rows.is_empty() {
            client.deliver(number, &rows)?;
        }
        for request in requests.drain(..) {
            if let Request::Confirm(answer, is_last) = request {
                is_last.then(|| client.retire());
                let _ = answer.send(());
            }
        }
    }
    Ok(())
}

impl DeliveryThread {
    fn failure(&self) -> Error {
        self.failure.lock().clone().unwrap_or_else(|| Error::internal("the thread that delivers rows has ended"))
    }

    fn give(&self, request: Request) -> Result<()> {
        self.requests.send(request).map_err(|_| self.failure())
    }
}

impl DeliverySink {
    fn take(&mut self) -> Vec<RecordBatch> {
        self.held_bytes = 0;
        std::mem::take(&mut self.held)
    }
}

impl Sink for DeliverySink {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        if batch.num_rows() > 0 {
            self.held_bytes += self.held.push_mut((self.encode)(batch)?).get_array_memory_size();
        }
        // An update is a row that goes and a later one that comes. Delivered apart, they would delete a live key.
        let is_mid_instant = self.is_unbounded && batch.num_columns() > self.width;
        if self.held_bytes > DUE_BYTES && !is_mid_instant { self.settle() } else { Ok(()) }
    }

    fn settle(&mut self) -> Result<()> {
        match &self.route {
            Route::Direct(thread) if !self.held.is_empty() => thread.clone().give(Request::Deliver(self.take())),
            _ => Ok(()),
        }
    }

    fn is_due(&self) -> bool {
        match &self.route {
            Route::Stored(..) => self.held_bytes > if self.is_unbounded { 0 } else { DUE_BYTES },
            Route::Direct(thread) => thread.failure.lock().is_some(),
        }
    }

    fn is_full(&self) -> bool {
        self.held_bytes > 8 * DUE_BYTES
    }

    fn prepare(&mut self, moment: Moment) -> Result<Prepared> {
        self.settle()?;
        let rows = self.take();
        let nothing = Box::new(|| Ok(()));
        match &mut self.route {
            Route::Stored(client, last) => {
                *last += u64::from(!rows.is_empty());
                let client = client.clone();
                let number = *last;
                let saved = Saved { value: json!(last), rows: rows.clone() };
                let commit = move || if rows.is_empty() { Ok(()) } else { client.lock().deliver(number, &rows) };
                Ok(Prepared { saved, secure: nothing, commit: Box::new(commit) })
            }
            Route::Direct(thread) => {
                let (answer, answered) = sync_channel(1);
                let thread = thread.clone();
                thread.give(Request::Confirm(answer, moment == Moment::End))?;
                let secure = Box::new(move || answered.recv().map_err(|_| thread.failure()));
                Ok(Prepared { saved: Saved::default(), secure, commit: nothing })
            }
        }
    }
}

/// Returns a binary column in which `write` has produced the bytes of each row.
pub fn column(rows: usize, write: impl Fn(usize, &mut Vec<u8>)) -> Result<arrow::array::ArrayRef> {
    let mut bytes = vec![];
    let mut ends = vec![0];
    for row in 0..rows {
        write(row, &mut bytes);
        ends.push(bytes.len() as i64);
    }
    let offsets = arrow::buffer::OffsetBuffer::new(ends.into());
    Ok(Arc::new(arrow::array::LargeBinaryArray::try_new(offsets, bytes.into(), None)?))
}
