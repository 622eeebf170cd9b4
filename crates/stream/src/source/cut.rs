//! The positions of all partitions at the seal after which a checkpoint is taken.

use parking_lot::Mutex;
use tailrace_plan::source::Acknowledge;

use super::partition::{Acknowledgements, PartitionSnapshot, TrackedPartition};

/// Where every partition stood at the end of an epoch.
pub struct Cut {
    epoch: u64,
    /// Each partition's input, its snapshot, and the means to tell its source of a commit.
    partitions: Vec<(usize, PartitionSnapshot, Option<Acknowledge>)>,
}

impl Cut {
    /// Returns each partition's input and snapshot.
    pub fn snapshots(&self) -> impl Iterator<Item = (usize, PartitionSnapshot)> {
        self.partitions.iter().map(|(input, snapshot, _)| (*input, snapshot.clone()))
    }

    /// Tells the sources that everything up to the cut has been committed.
    pub fn acknowledge(&self) {
        let positions = self.partitions.iter().map(|(_, snapshot, acknowledge)| {
            (acknowledge.as_ref(), snapshot.name.as_str().into(), snapshot.carry.position)
        });
        Acknowledgements::of(positions).send();
    }
}

/// The cut of the checkpoint that is in progress, if there is one.
#[derive(Default)]
pub struct PendingCut(Mutex<Option<Cut>>);

impl PendingCut {
    /// Records where the partitions stand at the end of an epoch.
    pub fn begin(&self, epoch: u64, partitions: &[TrackedPartition]) {
        let snapshot =
            |partition: &TrackedPartition| (partition.input, partition.save(), partition.acknowledge.clone());
        *self.0.lock() = Some(Cut { epoch, partitions: partitions.iter().map(snapshot).collect() });
    }

    /// Replaces the snapshots of the partitions that a follower reads, each given with its index.
    pub fn amend(&self, snapshots: Vec<(usize, PartitionSnapshot)>) {
        if let Some(cut) = &mut *self.0.lock() {
            for (index, snapshot) in snapshots {
                cut.partitions[index].1 = snapshot;
            }
        }
    }

    /// Returns true if a checkpoint is cut at the end of an epoch.
    pub fn is_after(&self, epoch: u64) -> bool {
        self.0.lock().as_ref().is_some_and(|cut| cut.epoch == epoch)
    }

    /// Removes and returns the cut.
    pub fn take(&self) -> Option<Cut> {
        self.0.lock().take()
    }
}
