//! Merges the panes of the workers on one NUMA node before they cross to other nodes.
//!
//! Each worker leaves its small panes here at the end of an epoch. The last of a node's workers to arrive merges and
//! sends them all, in that same epoch, so no worker waits for another.

use std::collections::{BTreeMap, HashMap};

use parking_lot::Mutex;
use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_plan::window::Pane;

use crate::operators::aggregate::merge::Merger;
use crate::state::portable::Partials;

/// Larger output is sent as it is, since one worker would otherwise do work that the keys' owners share.
const MAX_ROWS: usize = 1 << 16;
const MAX_PANES: usize = 16;

/// Closed panes, each with the worker that owns its keys.
type ClosedPanes = Vec<(usize, Partials)>;

/// For each node and epoch, how many workers have arrived, and the panes that they left.
#[derive(Default)]
pub struct NodeMerge(Mutex<HashMap<(usize, u64), (usize, ClosedPanes)>>);

impl NodeMerge {
    /// Takes the panes that one of a node's `workers` has closed in an epoch, and returns those that it must send.
    pub fn contribute(
        &self,
        (node, workers): (usize, usize),
        epoch: u64,
        mut closed: ClosedPanes,
        merger: &mut Merger,
    ) -> Result<ClosedPanes> {
        let is_small = closed.iter().map(|(_, partials)| partials.rows()).sum::<usize>() <= MAX_ROWS;
        let mut nodes = self.0.lock();
        let (arrived, left) = nodes.entry((node, epoch)).or_default();
        left.extend(closed.extract_if(.., |(_, partials)| is_small && partials.panes.len() <= MAX_PANES));
        *arrived += 1;
        let all = if *arrived == workers { nodes.remove(&(node, epoch)) } else { None };
        drop(nodes);
        let mut parts: BTreeMap<(usize, Pane), Vec<Batch>> = BTreeMap::new();
        for (owner, partials) in all.into_iter().flat_map(|(_, left)| left) {
            partials.by_pane().for_each(|(pane, groups)| parts.entry((owner, pane)).or_default().push(groups));
        }
        for ((owner, pane), groups) in parts {
            closed.push((owner, Partials::of(pane, merger.merge(groups, true)?)));
        }
        Ok(closed)
    }
}
