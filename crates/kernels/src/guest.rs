//! Tests of the real system calls, on the machine that `scripts/test-numa` boots. They run one at a time.
//!
//! Nodes 0 and 1 have one CPU each. Node 2 has 128 MB of fast memory, nearest to 0, and node 3 has far memory.

use std::collections::BTreeSet;
use std::hint::black_box;

use crate::machine::files::{self, Root};
use crate::machine::{PairArray, Topology, Urgency, memory_bytes, node_of, nodes, touched};
use crate::{MergeJoin, Simd, Sorter};

const FAST: usize = 2;
const FAR: usize = 3;
const MEGABYTE_WORDS: usize = 1 << 17;

fn on_node<T: Send>(node: usize, work: impl FnOnce() -> T + Send) -> T {
    let settled = || {
        Topology::get().settle(node);
        work()
    };
    std::thread::scope(|scope| scope.spawn(settled).join().unwrap())
}

fn allowed_cpus() -> Vec<usize> {
    let status = Root::real().text("proc/thread-self/status").unwrap();
    files::list(files::field(&status, "Cpus_allowed_list:").unwrap()).unwrap()
}

/// Returns the distinct nodes that hold the pages of some words, in ascending order.
fn nodes_of(words: &[i64]) -> Vec<usize> {
    // SAFETY: any bytes of an integer are valid bytes.
    let bytes = unsafe { words.align_to::<u8>().1 };
    bytes.chunks(4096).map(|page| node_of(page).unwrap()).collect::<BTreeSet<_>>().into_iter().collect()
}

/// Allocates so much memory that the allocator takes it fresh from the kernel.
fn rows() -> Vec<i64> {
    black_box(vec![1; 40 * MEGABYTE_WORDS])
}

fn array(urgency: Urgency, words: usize) -> PairArray {
    let mut array = PairArray::default();
    array.fill(urgency, (0..words).map(|word| word as i64));
    array
}

/// Returns the megabytes of this process that are on the fast node because they were bound to it.
fn bound_megabytes() -> usize {
    let maps = Root::real().text("proc/self/numa_maps").unwrap();
    let words = maps.lines().filter(|line| line.contains(" prefer:2 ")).flat_map(str::split_whitespace);
    words.filter_map(|word| word.strip_prefix("N2=")?.parse::<usize>().ok()).sum::<usize>() / 256
}

mod whole {
    use super::*;

    #[test]
    #[ignore = "needs the machine of scripts/test-numa"]
    fn the_topology_is_the_described_one() {
        let topology = Topology::get();
        assert_eq!(topology.to_string(), "2 nodes, 1 with high-bandwidth memory, 1 with far memory");
        assert_eq!(topology.homes(4), [0, 0, 1, 1]);
        assert_eq!(topology.large().map(|node| node.id).collect::<Vec<_>>(), [0, 1, FAR]);
        assert_eq!(topology.nodes[0].bandwidth, Some(10 << 30));
        assert!((800 << 20..=1024 << 20).contains(&memory_bytes()));
    }

    #[test]
    #[ignore = "needs the machine of scripts/test-numa"]
    fn a_worker_and_its_rows_stay_on_its_node() {
        for node in [0, 1] {
            assert_eq!(on_node(node, || (allowed_cpus(), nodes_of(&rows()))), (vec![node], vec![node]));
        }
        assert_eq!(allowed_cpus(), [0, 1]);
    }

    #[test]
    #[ignore = "needs the machine of scripts/test-numa"]
    fn rows_overflow_to_far_memory_and_not_to_the_nearer_fast() {
        let free_bytes: u64 = [0, 1].map(|node| nodes::free_bytes(&Root::real(), node).unwrap()).iter().sum();
        assert_eq!(on_node(0, || nodes_of(&black_box(vec![1; free_bytes as usize / 8]))), [0, 1, FAR]);
    }

    #[test]
    #[ignore = "needs the machine of scripts/test-numa"]
    fn large_arrays_go_to_the_fast_tier() {
        for node in [0, 1] {
            assert_eq!(on_node(node, || nodes_of(&array(Urgency::Urgent, MEGABYTE_WORDS))), [FAST]);
            assert!(!on_node(node, || nodes_of(&array(Urgency::Urgent, 1000))).contains(&FAST));
        }
    }

    #[test]
    #[ignore = "needs the machine of scripts/test-numa"]
    fn sorts_and_joins_work_in_the_fast_tier() {
        let keys: Vec<i64> = (0..MEGABYTE_WORDS as i64).rev().collect();
        let mut sorter = Sorter::new(Simd::choose(None));
        let mut pointers = Vec::from_iter(0..keys.len() as u32);
        sorter.sort(&mut pointers, &keys, usize::MAX, |a, b| a.cmp(&b));
        assert!(pointers.iter().map(|row| i64::from(*row)).eq(keys.iter().copied()));
        assert_eq!(bound_megabytes(), 1);

        let mut join = MergeJoin::new(sorter.simd, &keys, &[-1, 0]);
        assert_eq!(join.next(usize::MAX), [(keys.len() as u32 - 1, 1)]);
        assert_eq!(bound_megabytes(), 2);
        drop((sorter, join));
        assert_eq!(bound_megabytes(), 0);
    }

    #[test]
    #[ignore = "needs the machine of scripts/test-numa"]
    fn a_full_fast_tier_turns_arrays_away_until_it_has_room() {
        let is_fast = |array: &PairArray| nodes_of(&array[..1]) == [FAST];
        let fill = |urgency| -> Vec<PairArray> {
            (0..200).map(|_| array(urgency, MEGABYTE_WORDS)).take_while(is_fast).collect()
        };
        let turn_the_knob_fully = || {
            for _ in 0..40 {
                std::thread::sleep(std::time::Duration::from_millis(10));
                touched(0);
            }
        };
        on_node(1, || {
            let low = fill(Urgency::Low);
            let mut urgent = fill(Urgency::Urgent);
            assert!(low.len() > 30 && urgent.len() > 5 && low.len() + urgent.len() < 128);
            assert!(low.iter().all(is_fast));

            turn_the_knob_fully();
            // This makes room outside the reserve, so only the knob keeps arrays out.
            let mut held = low;
            held.append(&mut urgent);
            held.truncate(held.len() - 18);
            assert!(!is_fast(&array(Urgency::Low, MEGABYTE_WORDS)));
            assert!(is_fast(&array(Urgency::Urgent, MEGABYTE_WORDS)));

            drop(held);
            turn_the_knob_fully();
            assert!(is_fast(&array(Urgency::Low, MEGABYTE_WORDS)));
        });
    }
}

/// These tests run in a cgroup with CPU 1 and nodes 1 and 3, whose parent has a limit of 200 MB.
mod confined {
    use super::*;

    #[test]
    #[ignore = "needs the machine of scripts/test-numa"]
    fn the_cgroup_bounds_the_machine() {
        assert_eq!(Topology::get().to_string(), "1 node, 1 with far memory");
        assert_eq!((Topology::get().homes(2), memory_bytes()), (vec![1, 1], 200 << 20));
        assert_eq!(on_node(1, || nodes_of(&rows())), [1]);
        assert_eq!(on_node(1, || nodes_of(&array(Urgency::Urgent, MEGABYTE_WORDS))), [1]);
    }
}
