//! A sink that hands its rows to a service in numbered lots.
//!
//! With state, a lot is the rows between two checkpoints. It is stored in the second and delivered after it, and so
//! perhaps once more by the next run, with the same number and rows. With none, a thread delivers what has gathered.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use arrow::array::RecordBatch;
use parking_lot::Mutex;
use serde_json::json;
use tailrace_common::{Error, Result};

use crate::api::{Moment, Prepared, Saved, Sink, Writing};
use crate::runtime::cancellation::{CancelOnDrop, Cancellation};

/// With this much held, a lot is due; the job waits at eight times as much.
const DUE_BYTES: usize = 4 << 20;
const MOST_WAITING: usize = 4;

/// Turns rows into what a courier takes. That is stored in checkpoints, so later versions must be able to deliver it.
pub type Encode = Box<dyn Fn(&RecordBatch) -> Result<RecordBatch> + Send>;

pub trait DeliveryClient: Send + 'static {
    /// Takes up a job whose checkpoint has the number `last`, and delivers [`Writing::pending`] under that number.
    /// Returns a number to count on from. The checkpoint may be an old copy, whose next numbers another run has used.
    fn resume(&mut self, last: u64, writing: &Writing) -> Result<u64>;

    /// Returns once a lot has arrived.
    fn deliver(&mut self, number: u64, lot: &[RecordBatch]) -> Result<()>;

    /// Says that no lot will come, in this run or another.
    fn retire(&mut self) {}
}

enum Errand {
    Deliver(Vec<RecordBatch>),
    /// Answer once all before it has arrived. The flag says that it is the last.
    Confirm(SyncSender<()>, bool),
}

enum Route {
    /// With the number of the last lot.
    Stored(Arc<Mutex<dyn DeliveryClient>>, u64),
    Direct(Thread),
}

#[derive(Clone)]
struct Thread {
    errands: SyncSender<Errand>,
    failure: Arc<Mutex<Option<Error>>>,
}

struct Lots {
    encode: Encode,
    route: Route,
    held: Vec<RecordBatch>,
    held_bytes: usize,
    is_unbounded: bool,
    /// The number of its columns, which a batch of changes exceeds.
    width: usize,
    _cancel_on_drop: CancelOnDrop,
}

/// `cancellation` is that of the courier's waits.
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
        let ((errands, receiver), failure) = (sync_channel(MOST_WAITING), Arc::<Mutex<_>>::default());
        let thread = Thread { errands, failure: failure.clone() };
        crate::runtime::background::spawn("deliver", move || {
            // No errand is dropped before the failure can be seen.
            let mut errands = vec![];
            *failure.lock() = run(client, &receiver, &mut errands).err();
        })?;
        Route::Direct(thread)
    };
    let (is_unbounded, width, _cancel_on_drop) =
        (writing.is_unbounded, writing.schema.fields().len(), cancellation.cancel_on_drop());
    Ok(Box::new(Lots { encode, route, held: vec![], held_bytes: 0, is_unbounded, width, _cancel_on_drop }))
}

fn run(mut client: impl DeliveryClient, receiver: &Receiver<Errand>, errands: &mut Vec<Errand>) -> Result<()> {
    for (first, number) in receiver.iter().zip(1..) {
        errands.extend([first].into_iter().chain(receiver.try_iter().take(MOST_WAITING)));
        let rows = |errand: &mut Errand| if let Errand::Deliver(rows) = errand { std::mem::take(rows) } else { vec![] };
        let lot = Vec::from_iter(errands.iter_mut().flat_map(rows));
        if !lot.is_empty() {
            client.deliver(number, &lot)?;
        }
        for errand in errands.drain(..) {
            if let Errand::Confirm(answer, is_last) = errand {
                is_last.then(|| client.retire());
                let _ = answer.send(());
            }
        }
    }
    Ok(())
}

impl Thread {
    fn failure(&self) -> Error {
        self.failure.lock().clone().unwrap_or_else(|| Error::internal("the thread that delivers rows has ended"))
    }

    fn give(&self, errand: Errand) -> Result<()> {
        self.errands.send(errand).map_err(|_| self.failure())
    }
}

impl Lots {
    fn take(&mut self) -> Vec<RecordBatch> {
        self.held_bytes = 0;
        std::mem::take(&mut self.held)
    }
}

impl Sink for Lots {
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
            Route::Direct(thread) if !self.held.is_empty() => thread.clone().give(Errand::Deliver(self.take())),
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
        let (rows, nothing) = (self.take(), Box::new(|| Ok(())));
        match &mut self.route {
            Route::Stored(client, last) => {
                *last += u64::from(!rows.is_empty());
                let (client, number, saved) = (client.clone(), *last, Saved { value: json!(last), rows: rows.clone() });
                let commit = move || if rows.is_empty() { Ok(()) } else { client.lock().deliver(number, &rows) };
                Ok(Prepared { saved, secure: nothing, commit: Box::new(commit) })
            }
            Route::Direct(thread) => {
                let ((answer, answered), thread) = (sync_channel(1), thread.clone());
                thread.give(Errand::Confirm(answer, moment == Moment::End))?;
                let secure = Box::new(move || answered.recv().map_err(|_| thread.failure()));
                Ok(Prepared { saved: Saved::default(), secure, commit: nothing })
            }
        }
    }
}

/// A column with some bytes for each row.
pub fn column(rows: usize, write: impl Fn(usize, &mut Vec<u8>)) -> Result<arrow::array::ArrayRef> {
    let (mut bytes, mut ends) = (vec![], vec![0]);
    for row in 0..rows {
        write(row, &mut bytes);
        ends.push(bytes.len() as i64);
    }
    let offsets = arrow::buffer::OffsetBuffer::new(ends.into());
    Ok(Arc::new(arrow::array::LargeBinaryArray::try_new(offsets, bytes.into(), None)?))
}
