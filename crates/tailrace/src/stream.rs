//! A stream that rows are pushed to. It keeps none: each job that reads it gets the same batches.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arrow::array::RecordBatch;
use parking_lot::Mutex;
use tailrace_plan::source::{Decoded, Next, Partition, Request, Source};
use tailrace_plan::{Error, ErrorKind, Result};

/// When this much waits for a reader, a client's is cut off, and a push waits for any other.
const MOST_BYTES: usize = 16 << 20;

pub struct Stream {
    name: String,
    taps: Mutex<Vec<Weak<Tap>>>,
    /// The rows that have been pushed.
    pub rows: AtomicU64,
}

struct Tap {
    request: Request,
    waiting: Mutex<Waiting>,
}

#[derive(Default)]
struct Waiting {
    batches: VecDeque<(RecordBatch, usize)>,
    bytes: usize,
    failure: Option<Error>,
}

impl Stream {
    pub fn new(name: &str) -> Stream {
        Stream { name: name.into(), taps: Mutex::default(), rows: 0.into() }
    }

    fn taps(&self) -> Vec<Arc<Tap>> {
        let mut taps = self.taps.lock();
        taps.retain(|tap| tap.strong_count() > 0);
        taps.iter().filter_map(Weak::upgrade).collect()
    }

    pub fn readers(&self) -> usize {
        self.taps().len()
    }

    /// Waits until the readers that must lose no row have room for more.
    pub fn wait_for_room(&self, interrupt: &AtomicBool) -> Result<()> {
        while self.taps().iter().any(|tap| !tap.request.may_be_cut_off && tap.waiting.lock().bytes > MOST_BYTES) {
            if interrupt.load(Relaxed) {
                return Err(Error::interrupted());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    pub fn push(&self, batches: &[RecordBatch]) {
        const BATCH_BYTES: usize = 256;
        let size = |batch: &RecordBatch| -> usize {
            batch
                .columns()
                .iter()
                .map(|column| column.to_data().get_slice_memory_size().unwrap_or(0) + BATCH_BYTES)
                .sum()
        };
        let sized: Vec<_> = batches.iter().map(|batch| (batch.clone(), size(batch))).collect();
        self.rows.fetch_add(batches.iter().map(|batch| batch.num_rows() as u64).sum(), Relaxed);
        self.each_tap(|tap, waiting| {
            if tap.request.may_be_cut_off && waiting.bytes > MOST_BYTES {
                let message = format!(
                    "the reader is too slow: it fell more than {} MB behind, and was cut off",
                    MOST_BYTES >> 20
                );
                *waiting =
                    Waiting { failure: Some(Error::new(ErrorKind::Io, message).coded("53000")), ..Waiting::default() };
            } else {
                waiting.bytes += sized.iter().map(|(_, bytes)| bytes).sum::<usize>();
                waiting.batches.extend(sized.iter().cloned());
            }
        });
    }

    /// Ends its readers, once they have the rows so far.
    pub fn close(&self) {
        self.each_tap(|_, waiting| waiting.failure = Some(Error::data("the stream has been dropped").coded("42P01")));
    }

    fn each_tap(&self, change: impl Fn(&Tap, &mut Waiting)) {
        for tap in self.taps() {
            Some(&mut *tap.waiting.lock())
                .filter(|waiting| waiting.failure.is_none())
                .into_iter()
                .for_each(|waiting| change(&tap, waiting));
            (tap.request.wake)();
        }
    }
}

impl Source for Stream {
    fn open(&self, request: &Request) -> Result<Vec<Box<dyn Partition>>> {
        let tap = Arc::new(Tap { request: request.clone(), waiting: Mutex::default() });
        self.taps.lock().push(Arc::downgrade(&tap));
        Ok(vec![Box::new(Reader { name: self.name.clone(), tap, position: 0 })])
    }

    fn is_endless(&self) -> bool {
        true
    }

    fn is_pushed(&self) -> bool {
        true
    }

    fn is_repeatable(&self) -> bool {
        false
    }

    fn size_bytes(&self) -> Option<u64> {
        None
    }
}

struct Reader {
    name: String,
    tap: Arc<Tap>,
    position: u64,
}

impl Partition for Reader {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn next(&mut self) -> Result<Next> {
        let mut waiting = self.tap.waiting.lock();
        let Some((batch, bytes)) = waiting.batches.pop_front() else {
            return waiting.failure.clone().map_or(Ok(Next::Pending), Err);
        };
        let rows = batch.num_rows().min(self.tap.request.morsel_rows);
        match batch.num_rows() - rows {
            0 => waiting.bytes -= bytes,
            rest => waiting.batches.push_front((batch.slice(rows, rest), bytes)),
        }
        let columns: Vec<_> =
            self.tap.request.columns.iter().map(|column| batch.column(*column).slice(0, rows)).collect();
        let span = self.position..self.position + rows as u64;
        self.position = span.end;
        Ok(Next::Morsel(Box::new(move |_| {
            Ok(Decoded { columns: columns.clone(), rows, span: span.clone(), ..Decoded::default() })
        })))
    }

    fn seek(&mut self, _: u64) -> Result<()> {
        Err(Error::internal("a stream keeps no rows to go back to"))
    }
}
