//! Merges the panes of a node's workers before they cross to other nodes.
//!
//! Each worker leaves its small panes here at the end of an epoch. The last of a node to do so
//! merges and sends them all, in that same epoch, so none waits for another.

use std::collections::{BTreeMap, HashMap};

use parking_lot::Mutex;
use tailrace_common::Result;
use tailrace_exec::batch::Batch;
use tailrace_plan::window::Pane;

use crate::operators::aggregate::merge::Merger;
use crate::state::portable::Partials;

/// Beyond these, one worker would do work that the owners share out.
const MOST_ROWS: usize = 1 << 16;
const MOST_PANES: usize = 16;

type Closed = Vec<(usize, Partials)>;

/// For each node and epoch, how many workers have come, and what they left.
#[derive(Default)]
pub struct Meeting(Mutex<HashMap<(usize, u64), (usize, Closed)>>);

impl Meeting {
    /// Takes what one of a node's so many workers has closed in an epoch, and gives what it must send.
    pub fn attend(
        &self,
        (node, workers): (usize, usize),
        epoch: u64,
        mut closed: Closed,
        merger: &mut Merger,
    ) -> Result<Closed> {
        let is_small = closed.iter().map(|(_, partials)| partials.rows()).sum::<usize>() <= MOST_ROWS;
        let mut meetings = self.0.lock();
        let (come, left) = meetings.entry((node, epoch)).or_default();
        left.extend(closed.extract_if(.., |(_, partials)| is_small && partials.panes.len() <= MOST_PANES));
        *come += 1;
        let all = if *come == workers { meetings.remove(&(node, epoch)) } else { None };
        drop(meetings);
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
