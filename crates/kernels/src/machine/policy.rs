//! Decides which key/pointer arrays go to the fast tier, after StreamBox-HBM.
//!
//! The fast tier is short of room, and the large tier of bandwidth. A *knob* of two probabilities steers new arrays
//! away from whichever is scarcer. Nothing here reads a clock or calls the system.

use std::time::Duration;

use super::Topology;
use super::nodes::Tier;

/// The number of steps from probability 0 to 1, so that each is 0.05.
const STEPS: u64 = 20;
/// One part in this many of each fast node is kept for urgent arrays.
const RESERVE_PARTS: u64 = 10;
/// While less than this share of the fast tier is used, there is no reason to avoid it.
const ROOMY: f64 = 0.75;
/// The knob does not move while the used shares of room and of bandwidth are this close.
const BALANCED: f64 = 0.1;

/// How soon a result will wait for an array.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Urgency {
    /// A result waits for it now.
    #[default]
    Urgent,
    /// A result will wait for it in a window or two.
    High,
    /// A result will wait for it later than that.
    Low,
}

impl Urgency {
    /// Returns the urgency of rows that are this many windows ahead of the watermark.
    pub fn of(windows_ahead: i64) -> Urgency {
        match windows_ahead {
            ..=0 => Urgency::Urgent,
            1..=2 => Urgency::High,
            _ => Urgency::Low,
        }
    }
}

/// The room on one fast node.
struct Room {
    node: usize,
    size_bytes: u64,
    /// The bytes that other processes used at the last refresh.
    foreign_bytes: u64,
    /// The bytes that our arrays have taken.
    held_bytes: u64,
}

impl Room {
    fn used_bytes(&self) -> u64 {
        self.foreign_bytes.saturating_add(self.held_bytes)
    }
}

/// The knob, and the accounts of room and bandwidth that move it.
pub struct Policy {
    rooms: Vec<Room>,
    /// The bandwidth of the ordinary memory beside our CPUs in bytes a second, or 0 if that is not described.
    bandwidth: f64,
    /// The probabilities, in steps, that an array of low or high urgency gets the fast tier. `k_low` is never above
    /// `k_high`.
    k_low: u64,
    k_high: u64,
    random: u64,
}

impl Policy {
    /// Returns a policy that starts by putting everything in the fast tier.
    pub fn new(topology: &Topology, seed: u64) -> Policy {
        let rooms = topology.of_tier(Tier::Fast);
        let rooms =
            rooms.map(|node| Room { node: node.id, size_bytes: node.size_bytes, foreign_bytes: 0, held_bytes: 0 });
        let bandwidth = topology.with_cpus().filter_map(|node| node.bandwidth).map(|bytes| bytes as f64).sum();
        Policy { rooms: rooms.collect(), bandwidth, k_low: STEPS, k_high: STEPS, random: seed }
    }

    /// Moves the knob by at most one step, given each fast node's free bytes and the traffic of the large tier.
    pub fn refresh(&mut self, free_bytes: impl Fn(usize) -> Option<u64>, touched_bytes: u64, elapsed: Duration) {
        for room in &mut self.rooms {
            if let Some(free_bytes) = free_bytes(room.node) {
                room.foreign_bytes = room.size_bytes.saturating_sub(free_bytes).saturating_sub(room.held_bytes);
            }
        }
        let fullest =
            self.rooms.iter().map(|room| room.used_bytes() as f64 / room.size_bytes as f64).fold(0.0, f64::max);
        let possible_bytes = self.bandwidth * elapsed.as_secs_f64();
        let busy = if possible_bytes > 0.0 { (touched_bytes as f64 / possible_bytes).min(1.0) } else { 0.0 };
        if fullest < ROOMY || busy > fullest + BALANCED {
            let k = if self.k_high < STEPS { &mut self.k_high } else { &mut self.k_low };
            *k = STEPS.min(*k + 1);
        } else if fullest > busy + BALANCED {
            let k = if self.k_low > 0 { &mut self.k_low } else { &mut self.k_high };
            *k = k.saturating_sub(1);
        }
    }

    /// Decides at random, with the knob's probabilities, whether a new array should go to the fast tier.
    pub fn favours(&mut self, urgency: Urgency) -> bool {
        // Knuth's linear congruential generator, whose high bits are the random ones.
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        let draw = (self.random >> 32) % STEPS;
        match urgency {
            Urgency::Urgent => true,
            Urgency::High => draw < self.k_high,
            Urgency::Low => draw < self.k_low,
        }
    }

    /// Takes room on a fast node and returns true, if the node has enough. Only urgent arrays may use the reserve.
    pub fn take(&mut self, node: usize, bytes: u64, urgency: Urgency) -> bool {
        let Some(room) = self.rooms.iter_mut().find(|room| room.node == node) else { return false };
        let reserve_bytes = if urgency == Urgency::Urgent { 0 } else { room.size_bytes / RESERVE_PARTS };
        let fits = room.used_bytes().saturating_add(bytes) <= room.size_bytes - reserve_bytes;
        if fits {
            room.held_bytes += bytes;
        }
        fits
    }

    /// Gives back room that [`Policy::take`] took.
    pub fn release(&mut self, node: usize, bytes: u64) {
        self.rooms.iter_mut().filter(|room| room.node == node).for_each(|room| room.held_bytes -= bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::Urgency::*;
    use super::*;
    use crate::machine::described::{Described, NODE_BYTES};

    const PERCENT: u64 = NODE_BYTES / 100;

    fn policy() -> Policy {
        Policy::new(&Described::tiered().topology(), 7)
    }

    /// Returns the knob after some refreshes, at percentages of the fast tier's room and of the large tier's bandwidth.
    fn after(policy: &mut Policy, refreshes: usize, full: u64, busy: u64) -> (u64, u64) {
        for _ in 0..refreshes {
            policy.refresh(|_| Some((100 - full) * PERCENT), busy * (20 << 20) / 100, Duration::from_millis(10));
        }
        (policy.k_low, policy.k_high)
    }

    #[test]
    fn urgency_falls_with_distance() {
        assert_eq!([i64::MIN, 0, 1, 2, 3, i64::MAX].map(Urgency::of), [Urgent, Urgent, High, High, Low, Low]);
    }

    #[test]
    fn low_arrays_leave_first_and_return_last() {
        let policy = &mut policy();
        assert_eq!(after(policy, 9, 70, 0), (20, 20));
        assert_eq!(after(policy, 1, 85, 20), (19, 20));
        assert_eq!(after(policy, 24, 85, 20), (0, 15));
        assert_eq!(after(policy, 99, 85, 20), (0, 0));
        assert_eq!(after(policy, 23, 30, 20), (3, 20));
    }

    #[test]
    fn scarce_bandwidth_sends_arrays_back() {
        let policy = &mut policy();
        assert_eq!(after(policy, 10, 80, 0), (10, 20));
        assert_eq!(after(policy, 9, 80, 85), (10, 20));
        assert_eq!(after(policy, 4, 80, 95), (14, 20));
        assert_eq!(after(policy, 9, 99, 300), (14, 20));
    }

    #[test]
    fn room_alone_decides_where_bandwidth_is_not_described() {
        let policy = &mut Policy { bandwidth: 0.0, ..policy() };
        assert_eq!(after(policy, 5, 80, 100), (15, 20));
        assert_eq!(after(policy, 2, 10, 100), (17, 20));
    }

    #[test]
    fn arrays_are_drawn_with_the_knobs_chances() {
        let policy = &mut policy();
        for (refreshes, percents) in [(0, [100, 100, 100]), (15, [100, 100, 25]), (13, [100, 60, 0]), (12, [100, 0, 0])]
        {
            after(policy, refreshes, 85, 0);
            let mut percent = |urgency| ((0..100_000).filter(|_| policy.favours(urgency)).count() + 500) / 1000;
            assert_eq!([Urgent, High, Low].map(&mut percent), percents);
        }
    }

    #[test]
    fn only_urgent_arrays_take_the_reserve() {
        let policy = &mut policy();
        assert!(policy.take(2, 90 * PERCENT, Low));
        assert!(!policy.take(2, 1, High));
        assert!(policy.take(2, 10 * PERCENT, Urgent));
        assert!(!policy.take(2, 1, Urgent));
        policy.release(2, 90 * PERCENT);
        assert!(policy.take(2, 80 * PERCENT, High));
        assert!(!policy.take(0, 1, Urgent));
    }

    #[test]
    fn other_processes_take_room_and_our_arrays_count_once() {
        let policy = &mut policy();
        assert!(policy.take(2, 20 * PERCENT, Urgent));
        after(policy, 1, 70, 0);
        assert!(!policy.take(2, 31 * PERCENT, Urgent));
        assert!(policy.take(2, 30 * PERCENT, Urgent));
    }
}
