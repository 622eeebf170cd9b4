//! Applies the policy to the process: it samples the machine, and maps arrays on fast nodes.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::calls::{self, Mapping};
use super::files::Root;
use super::nodes::{self, Tier};
use super::policy::Policy;
use super::{Topology, Urgency};

/// The least time between refreshes of the policy.
const REFRESH: Duration = Duration::from_millis(10);

/// The process's tiers, or `None` if the machine has no fast tier.
static TIERS: LazyLock<Option<Tiers>> = LazyLock::new(|| {
    let topology = Topology::get();
    topology.of_tier(Tier::Fast).next().map(|_| Tiers::new(Root::real(), topology, Instant::now()))
});

/// Returns true if the machine has high-bandwidth memory.
pub fn has_fast_tier() -> bool {
    TIERS.is_some()
}

/// Counts bytes that were read or written in the large tier, from which its use of bandwidth is estimated.
pub fn touched(bytes: usize) {
    if let Some(tiers) = &*TIERS {
        tiers.touched_bytes.fetch_add(bytes as u64, Ordering::Relaxed);
        if let Ok(mut state) = tiers.state.try_lock() {
            tiers.refresh(&mut state, Instant::now());
        }
    }
}

/// Memory in the fast tier. Its room is given back when it is dropped.
pub struct Lease {
    pub words: Mapping,
    node: usize,
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(tiers) = &*TIERS {
            tiers.lock().policy.release(self.node, bytes_of(self.words.len()));
        }
    }
}

/// Returns fast memory for a new array, or `None` if the array belongs in the large tier. The memory of the previous
/// array, `old`, is used again if it suits.
pub fn place(words: usize, urgency: Urgency, old: Option<Lease>) -> Option<Lease> {
    let lease = TIERS.as_ref()?.place(words, urgency, old);
    if lease.is_none() {
        touched(words * size_of::<i64>());
    }
    lease
}

fn bytes_of(words: usize) -> u64 {
    (words * size_of::<i64>()) as u64
}

/// Returns the fast node that is nearest to a node.
fn fast_node(topology: &Topology, from: usize) -> Option<usize> {
    let from = topology.nodes.iter().find(|node| node.id == from)?;
    nodes::nearest(&topology.nodes, from, |node| node.memory == Some(Tier::Fast)).map(|at| topology.nodes[at].id)
}

struct Tiers {
    root: Root,
    /// The bytes touched in the large tier since the last refresh.
    touched_bytes: AtomicU64,
    state: Mutex<PolicyState>,
}

struct PolicyState {
    policy: Policy,
    refreshed: Instant,
}

impl Tiers {
    fn new(root: Root, topology: &Topology, now: Instant) -> Tiers {
        let mut policy = Policy::new(topology, 1);
        policy.refresh(|node| nodes::free_bytes(&root, node), 0, REFRESH);
        Tiers { root, touched_bytes: AtomicU64::new(0), state: Mutex::new(PolicyState { policy, refreshed: now }) }
    }

    fn lock(&self) -> MutexGuard<'_, PolicyState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn refresh(&self, state: &mut PolicyState, now: Instant) {
        let elapsed = now.saturating_duration_since(state.refreshed);
        if elapsed >= REFRESH {
            let touched_bytes = self.touched_bytes.swap(0, Ordering::Relaxed);
            state.policy.refresh(|node| nodes::free_bytes(&self.root, node), touched_bytes, elapsed);
            state.refreshed = now;
        }
    }

    /// Places an array. Dropping a lease takes the lock, so none is dropped while that is held.
    fn place(&self, words: usize, urgency: Urgency, old: Option<Lease>) -> Option<Lease> {
        let node = fast_node(Topology::get(), calls::current_node()?)?;
        let favoured = {
            let mut state = self.lock();
            self.refresh(&mut state, Instant::now());
            state.policy.favours(urgency)
        };
        if !favoured {
            return None;
        }
        if let Some(old) = old.filter(|old| old.node == node && (words..words * 4).contains(&old.words.len())) {
            return Some(old);
        }
        // An eighth to spare lets arrays of about one size share a mapping.
        let words = words + words / 8;
        let mapping = Mapping::on(node, words)?;
        let taken = self.lock().policy.take(node, bytes_of(words), urgency);
        taken.then(|| Lease { words: mapping, node })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::described::{Described, NODE_BYTES};

    #[test]
    fn each_node_uses_its_nearest_fast_node() {
        let machine = Described::tiered();
        assert_eq!([0, 1, 9].map(|from| fast_node(&machine.topology(), from)), [Some(2), Some(2), None]);
        machine.access(3, 1, 4000, 120);
        assert_eq!([0, 1].map(|from| fast_node(&machine.topology(), from)), [Some(2), Some(3)]);
        assert_eq!(fast_node(&machine.allow("0-7", "0-1").topology(), 0), None);
    }

    #[test]
    fn the_machine_is_sampled_at_most_every_ten_milliseconds() {
        let (machine, start) = (Described::tiered(), Instant::now());
        let tiers = Tiers::new(Root(machine.root.0.clone()), &machine.topology(), start);
        let has_room_at = |milliseconds| {
            let mut state = tiers.lock();
            tiers.refresh(&mut state, start + Duration::from_millis(milliseconds));
            state.policy.take(2, 1, Urgency::Urgent)
        };
        machine.free(2, 0);
        assert_eq!([9, 10].map(has_room_at), [true, false]);
        machine.free(2, NODE_BYTES);
        assert_eq!([19, 20].map(has_room_at), [false, true]);
    }
}
