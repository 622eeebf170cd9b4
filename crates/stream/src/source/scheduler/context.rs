//! What the scheduler needs from the rest of its job.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use tailrace_exec::memory::Budget;
use tailrace_exec::stages::SequenceLayout;
use tailrace_kernels::node_of;
use tailrace_plan::source::Morsel;

use super::messages::SchedulerMessage;
use crate::exchange::peers::Peers;
use crate::sink::counters::Counters;
use crate::sink::queue::ResultQueue;
use crate::source::cut::PendingCut;
use crate::source::partition::TrackedPartition;
use crate::source::scan::ScanContext;
use crate::state::journal::JournalGroup;
use crate::wake::Sleepers;
use crate::workers::WorkerLayout;

/// The parts of a job that the scheduler reads or tells.
pub struct SchedulerContext {
    pub scans: Arc<[ScanContext]>,
    pub workers: WorkerLayout,
    pub budget: Budget,
    pub sequence_layout: SequenceLayout,
    pub peers: Arc<Peers>,
    /// The result queue, which exerts the back pressure and knows of failures.
    pub results: Arc<ResultQueue>,
    pub sleepers: Arc<Sleepers>,
    /// Set by a source when a partition that had no rows has more.
    pub arrived: Arc<AtomicBool>,
    /// What must be told when a checkpoint is cut. There is a journal group for each operator.
    pub cut: Arc<PendingCut>,
    pub counters: Arc<Counters>,
    pub journals: Vec<Arc<JournalGroup>>,
}

impl SchedulerContext {
    pub(super) fn has_arrival(&self) -> bool {
        self.arrived.load(SeqCst)
    }

    pub(super) fn take_arrival(&self) -> bool {
        self.arrived.swap(false, SeqCst)
    }

    /// Returns the NUMA node that holds a morsel's rows, if there are several nodes and that one has workers.
    pub(super) fn home_of(&self, morsel: &dyn Morsel) -> Option<usize> {
        let homes = &self.workers.homes;
        let column = morsel.resident().filter(|_| homes.first() != homes.last())?.to_data();
        let home = self.budget.faults.pick(homes).or_else(|| node_of(column.buffers().first()?));
        home.filter(|node| homes.contains(node))
    }

    /// Begins a checkpoint after an epoch that is being sealed. Returns the operators that take a full snapshot.
    pub(super) fn begin_cut(&self, epoch: u64, partitions: &[TrackedPartition]) -> Vec<usize> {
        self.cut.begin(epoch, partitions);
        self.counters.begin_cut(epoch);
        if self.peers.is_follower() {
            let local = partitions.iter().enumerate().filter(|(_, partition)| partition.owner == self.peers.process);
            self.peers.announce(&SchedulerMessage::Cut(local.map(|(index, local)| (index, local.save())).collect()));
        }
        self.results.set_barrier(epoch);
        (0..self.journals.len()).filter(|index| self.journals[*index].cut(epoch)).collect()
    }

    /// Returns the operators that will take a full snapshot at the next cut, if there are followers to tell.
    pub(super) fn full_snapshots(&self) -> Vec<usize> {
        let is_forced = |index: &usize| !self.peers.is_alone() && self.journals[*index].is_full_snapshot_forced();
        (0..self.journals.len()).filter(is_forced).collect()
    }
}
