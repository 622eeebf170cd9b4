//! Finds out whether an input can supply again all the rows that a job has read from it.

use std::collections::HashMap;

use tailrace_common::Result;
use tailrace_plan::source::{Bookmark, PartitionKind, ScanRequest, Source};

use crate::source::carry::Carry;
use crate::source::partition::PartitionSnapshot;

/// How an input is read again.
pub enum Rewind {
    /// The input is opened as if for the first time.
    Afresh,
    /// The partitions go back to these positions, since a first read might now start later.
    To(Vec<PartitionSnapshot>),
    /// Some of the rows are gone.
    Impossible,
}

/// Returns how to read an input again. `snapshots` say how far each of its partitions has been read.
pub fn rewind(source: &dyn Source, snapshots: &[PartitionSnapshot]) -> Result<Rewind> {
    if !source.is_repeatable() {
        return Ok(Rewind::Impossible);
    }
    let request = ScanRequest { is_durable: true, ..ScanRequest::new(vec![], 1) };
    let mut partitions = HashMap::<_, _>::from_iter(source.open(&request)?.into_iter().map(|it| (it.name(), it)));
    let mut rewound = vec![];
    let mut has_offsets = false;
    for snapshot in snapshots {
        let PartitionSnapshot { carry, detail, .. } = snapshot;
        let first = if carry.rows == 0 { Some(carry.position) } else { carry.first_position };
        let is_there = match (partitions.get_mut(&snapshot.name), first) {
            (Some(partition), Some(position)) if partition.kind() == PartitionKind::Messages => {
                has_offsets = true;
                partition.seek(&Bookmark { position, detail: detail.clone() }).is_ok()
            }
            _ if carry.rows == 0 => true,
            (Some(partition), _) => {
                let start = partition.start()?;
                // A followed name that has been rotated has another file, whose lines are counted from 0.
                let is_rotated = start.detail["inode"] != detail["inode"] || carry.rows as u64 > carry.lines;
                start.position == first.unwrap_or(0) && !is_rotated
            }
            (None, _) => false,
        };
        if !is_there {
            return Ok(Rewind::Impossible);
        }
        let carry = Carry { position: first.unwrap_or(0), ..Carry::default() };
        rewound.push(PartitionSnapshot { carry, has_ended: false, ..snapshot.clone() });
    }
    Ok(if has_offsets { Rewind::To(rewound) } else { Rewind::Afresh })
}
