//! One arrangement on one worker, and the reports of what it holds after each epoch.
//!
//! Each batch has the changes of one epoch until it has been reported, and only then may it be merged. So the batches
//! up to an epoch are exactly the rows as of that epoch, however far the dataflow has gone on since.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::{Arc, Weak};

use differential_dataflow::operators::arrange::ShutdownButton;
use differential_dataflow::trace::TraceReader;
use parking_lot::Mutex;
use timely::dataflow::operators::CapabilitySet;
use timely::progress::Antichain;

use crate::Diff;
use crate::dataflow::Dataflow;
use crate::protocol::{RemoteReport, Report};
use crate::render::DataflowContext;
use crate::trace::{Batch, ChangeSet, SharedTrace};

/// One arrangement's dataflow on this worker.
pub struct HostedTrace {
    pub dataflow: Arc<Dataflow>,
    pub trace: SharedTrace,
    pub arrived: Rc<RefCell<Arrived>>,
    pub context: Rc<DataflowContext>,
    pub buttons: Vec<ShutdownButton<CapabilitySet<u64>>>,
    /// The ids of the inputs that the dataflow itself reads.
    pub inputs: Vec<u64>,
    /// The epochs that are still to be reported, each with whether the leader wants the rows of that report.
    pub requests: VecDeque<(u64, bool)>,
    /// Whether the leader keeps a copy of the rows, and whether that has had its first rows.
    pub is_copied: bool,
    pub has_sent_rows: bool,
    /// The shard of the last report.
    pub reported: Weak<Mutex<Vec<Batch>>>,
}

/// What an arrangement's dataflow has put out.
pub struct Arrived {
    /// The batches that have not been reported, each with its epoch.
    pub fresh: VecDeque<(u64, Batch)>,
    /// The earliest epoch for which more batches may arrive.
    pub frontier: Option<u64>,
}

impl HostedTrace {
    /// Returns the batches that have the rows as of an epoch.
    fn batches_through(&self, epoch: u64) -> Vec<Batch> {
        let mut batches = vec![];
        self.trace.map_spans(|span| batches.extend(span.inner.clone().filter(|_| span.lower().less_equal(&epoch))));
        batches
    }

    /// Returns the next report, if its epoch is complete. Its errors are left for the caller to fill in. `follows` is
    /// true if the readers are in another process.
    pub fn next_report(&mut self, follows: bool) -> Option<Report> {
        let mut arrived = self.arrived.borrow_mut();
        let (epoch, wants_rows) =
            self.requests.pop_front_if(|(epoch, _)| arrived.frontier.is_none_or(|next| next > *epoch))?;
        let fresh = std::iter::from_fn(|| arrived.fresh.pop_front_if(|(of, _)| *of <= epoch));
        let fresh = Vec::from_iter(fresh.map(|(_, batch)| batch));
        let all = self.batches_through(epoch);
        let remote = follows.then(|| {
            let lacking =
                wants_rows.then(|| if std::mem::replace(&mut self.has_sent_rows, true) { &fresh } else { &all });
            let changes = lacking.map(|batches| ChangeSet(batches.clone()).changes());
            RemoteReport { bytes: all.iter().map(Batch::size_bytes).sum::<usize>() as u64, changes }
        });
        let added = fresh.iter().fold(0, |added: Diff, batch| added.wrapping_add(batch.total()));
        let shard = Arc::new(Mutex::new(all));
        self.reported = Arc::downgrade(&shard);
        self.trace.set_logical_compaction(Antichain::from_elem(epoch).borrow());
        Some(Report { id: self.dataflow.id, epoch, shard, added, fresh, remote, errors: vec![], failure: None })
    }

    /// Lets the batches that have been reported be merged. A merge that began sooner would keep the rows that cancel.
    pub fn allow_merges(&mut self) {
        let mut frontier = Antichain::new();
        self.trace.read_upper(&mut frontier);
        frontier.extend(self.requests.front().map(|(epoch, _)| *epoch));
        self.trace.set_physical_compaction(frontier.borrow());
    }

    /// Replaces the last report's batches with their merged form, so that readers release the old ones.
    pub fn refresh(&self) {
        if let Some(shard) = self.reported.upgrade().filter(|_| self.requests.is_empty()) {
            *shard.lock() = self.batches_through(u64::MAX);
        }
    }
}
