//! A table whose batches come from an iterator, and can be read once. As with a pipe, a thread of its own waits for
//! them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};

use arrow::array::RecordBatch;
use arrow::datatypes::Fields;
use parking_lot::Mutex;
use tailrace_common::{Error, Result, types};
use tailrace_plan::source::{Bookmark, Decoded, Next, Partition, ScanRequest, Source};

/// The most batches that are pulled ahead of the query.
const MOST_AHEAD: usize = 2;

pub type BatchIterator = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;

pub struct IteratorSource {
    pub name: String,
    pub fields: Fields,
    pub batches: Mutex<Option<BatchIterator>>,
}

impl Source for IteratorSource {
    fn open(&self, request: &ScanRequest) -> Result<Vec<Box<dyn Partition>>> {
        let used = || {
            Error::query(format!("\"{}\" is an iterator, which has been read", self.name)).hint("register a new one")
        };
        let batches = self.batches.lock().take().ok_or_else(used)?;
        let (sender, receiver) = sync_channel(MOST_AHEAD);
        let wake = request.wake.clone();
        let pull = move || {
            let pulled = catch_unwind(AssertUnwindSafe(|| {
                for batch in batches {
                    if (batch.is_err(), sender.send(batch).is_err()) != (false, false) {
                        break;
                    }
                    wake();
                }
            }));
            if pulled.is_err() {
                let _ = sender.send(Err(Error::internal("the thread that reads it has panicked")));
            }
            drop(sender);
            wake();
        };
        std::thread::Builder::new()
            .name("tailrace-pull".into())
            .spawn(pull)
            .map_err(|error| Error::io("start a thread", error))?;
        let name = self.name.clone();
        let fields = self.fields.clone();
        let request = request.clone();
        Ok(vec![Box::new(IteratorReader { name, fields, request, receiver, rest: None, position: 0 })])
    }

    fn is_repeatable(&self) -> bool {
        false
    }

    fn size_bytes(&self) -> Option<u64> {
        None
    }
}

struct IteratorReader {
    name: String,
    fields: Fields,
    request: ScanRequest,
    receiver: Receiver<Result<RecordBatch>>,
    /// What is left of a batch that is too long for one morsel.
    rest: Option<RecordBatch>,
    position: u64,
}

impl Partition for IteratorReader {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn next(&mut self) -> Result<Next> {
        let batch = match self.rest.take().map_or_else(|| self.receiver.try_recv(), |rest| Ok(Ok(rest))) {
            Ok(batch) => batch?,
            Err(TryRecvError::Empty) => return Ok(Next::Pending),
            Err(TryRecvError::Disconnected) => return Ok(Next::End),
        };
        if !batch
            .schema_ref()
            .fields()
            .iter()
            .map(|field| field.name())
            .eq(self.fields.iter().map(|field| field.name()))
        {
            return Err(Error::data("a batch does not have the columns of the first"));
        }
        let rows = batch.num_rows().min(self.request.morsel_rows);
        self.rest = (rows < batch.num_rows()).then(|| batch.slice(rows, batch.num_rows() - rows));
        let part = |at: &usize| (batch.column(*at).slice(0, rows), self.fields[*at].clone());
        let parts = Vec::from_iter(self.request.columns.iter().map(part));
        let span = self.position..self.position + rows as u64;
        self.position = span.end;
        Ok(Next::Morsel(Box::new(move |_| {
            let columns = parts.iter().map(|(array, field)| types::recast_coded(array, field.data_type()));
            Ok(Decoded { columns: columns.collect::<Result<_>>()?, rows, span: span.clone(), ..Decoded::default() })
        })))
    }

    /// An iterator cannot go back, so a resumed job goes on with whatever it gives next.
    fn seek(&mut self, bookmark: &Bookmark) -> Result<()> {
        self.position = bookmark.position;
        Ok(())
    }
}
