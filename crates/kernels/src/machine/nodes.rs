//! Reads the kernel's description of the NUMA nodes, and classifies their memory.

use super::files::{self, Root};

const NODES: &str = "sys/devices/system/node";
const TIERING: &str = "sys/devices/virtual/memory_tiering";

/// A class of memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tier {
    Ordinary,
    /// High-bandwidth memory.
    Fast,
    /// Slower than ordinary memory, as over CXL.
    Far,
}

/// A node, as far as the process may use it.
#[derive(Debug, Default, PartialEq)]
pub struct Node {
    /// The kernel's number for the node.
    pub id: usize,
    pub cpus: Vec<usize>,
    pub memory: Option<Tier>,
    pub size_bytes: u64,
    /// The bytes that the nearest CPUs can read from the node in a second.
    pub bandwidth: Option<u64>,
    /// The distance to each node, in the order of their numbers.
    pub distances: Vec<u32>,
}

/// Returns the index of the nearest of the `wanted` nodes.
pub fn nearest(nodes: &[Node], from: &Node, wanted: impl Fn(&Node) -> bool) -> Option<usize> {
    (0..nodes.len()).filter(|at| wanted(&nodes[*at])).min_by_key(|at| from.distances[*at])
}

/// Returns every node that is online. At least one has CPUs, and at least one has memory that is not in the fast tier.
pub fn read(root: &Root) -> Option<Vec<Node>> {
    let online = root.list(format!("{NODES}/online"))?;
    let mut nodes: Vec<Node> = online.iter().map(|id| read_node(root, *id, online.len())).collect::<Option<_>>()?;
    // Nodes are classified before the cpuset is applied, since a node whose CPUs are not ours is still an ordinary one.
    let tiers: Vec<Tier> = nodes.iter().map(|node| class(root, &nodes, node)).collect();

    let status = root.text("proc/self/status")?;
    let cpus = files::list(files::field(&status, "Cpus_allowed_list:")?)?;
    // A kernel without cpusets has no such line.
    let memories = files::field(&status, "Mems_allowed_list:").map_or(Some(online), files::list)?;
    for (node, tier) in nodes.iter_mut().zip(tiers) {
        node.cpus.retain(|cpu| cpus.binary_search(cpu).is_ok());
        node.memory = (node.size_bytes > 0 && memories.contains(&node.id)).then_some(tier);
    }
    // Rows need somewhere to go, so if all memory is fast it counts as ordinary.
    if nodes.iter().filter_map(|node| node.memory).all(|tier| tier == Tier::Fast) {
        nodes.iter_mut().for_each(|node| node.memory = node.memory.and(Some(Tier::Ordinary)));
    }
    (nodes.iter().any(|node| !node.cpus.is_empty()) && nodes.iter().any(|node| node.memory.is_some())).then_some(nodes)
}

/// Returns the bytes of a node that nothing uses now.
pub fn free_bytes(root: &Root, id: usize) -> Option<u64> {
    meminfo_bytes(root, id, "MemFree:")
}

fn read_node(root: &Root, id: usize, count: usize) -> Option<Node> {
    let distances = root.text(format!("{NODES}/node{id}/distance"))?;
    let distances: Vec<u32> = distances.split_whitespace().map(|word| word.parse().ok()).collect::<Option<_>>()?;
    (distances.len() == count).then_some(Node {
        id,
        cpus: root.list(format!("{NODES}/node{id}/cpulist"))?,
        memory: None,
        size_bytes: meminfo_bytes(root, id, "MemTotal:")?,
        bandwidth: access(root, id, "read_bandwidth").map(|megabytes| megabytes.saturating_mul(1 << 20)),
        distances,
    })
}

fn meminfo_bytes(root: &Root, id: usize, label: &str) -> Option<u64> {
    let text = root.text(format!("{NODES}/node{id}/meminfo"))?;
    files::field(&text, label)?.strip_suffix(" kB")?.parse::<u64>().ok()?.checked_mul(1024)
}

/// Returns a figure from the firmware's HMAT. Class 1 is access by CPUs, and class 0 by any device. Zero means unknown.
fn access(root: &Root, id: usize, figure: &str) -> Option<u64> {
    let of = |class| root.number(format!("{NODES}/node{id}/access{class}/initiators/{figure}"));
    [1, 0].into_iter().filter_map(of).find(|value| *value > 0)
}

/// Returns the number of the kernel's own tier for a node. A lower number is faster.
fn kernel_tier(root: &Root, id: usize) -> Option<u64> {
    std::fs::read_dir(root.0.join(TIERING)).ok()?.flatten().find_map(|folder| {
        let name = folder.file_name().into_string().ok()?;
        let number = name.strip_prefix("memory_tier")?.parse().ok()?;
        root.list(format!("{TIERING}/{name}/nodelist"))?.contains(&id).then_some(number)
    })
}

/// Classifies a node's memory. Memory beside CPUs is ordinary, and other memory is compared with the nearest such.
fn class(root: &Root, nodes: &[Node], node: &Node) -> Tier {
    let beside_cpus = |node: &Node| !node.cpus.is_empty() && node.size_bytes > 0;
    let Some(base) = nearest(nodes, node, beside_cpus).filter(|_| node.cpus.is_empty()) else {
        return Tier::Ordinary;
    };
    let ratio = |figure: &dyn Fn(usize) -> Option<u64>| Some(figure(node.id)? as f64 / figure(nodes[base].id)? as f64);
    let latency = ratio(&|id| access(root, id, "read_latency"));
    let bandwidth = ratio(&|id| access(root, id, "read_bandwidth"));
    match (latency, bandwidth, ratio(&|id| kernel_tier(root, id))) {
        (Some(latency), _, _) if latency > 1.5 => Tier::Far,
        (_, Some(bandwidth), _) if bandwidth >= 1.5 => Tier::Fast,
        (_, Some(bandwidth), _) if bandwidth < 0.75 => Tier::Far,
        (_, _, Some(tier)) if tier < 1.0 => Tier::Fast,
        (_, _, Some(tier)) if tier > 1.0 => Tier::Far,
        (_, Some(_), _) => Tier::Ordinary,
        // The kernel's default tier says nothing, and nothing should rely on memory of unknown speed.
        _ => Tier::Far,
    }
}

#[cfg(test)]
mod tests {
    use super::Tier::*;
    use super::*;
    use crate::machine::described::Described;

    fn tiers(machine: &Described) -> Vec<Option<Tier>> {
        read(&machine.root).unwrap().iter().map(|node| node.memory).collect()
    }

    #[test]
    fn memory_without_cpus_is_classed_by_its_speed() {
        for (megabytes, nanoseconds, tier) in
            [(400, 120, Fast), (100, 100, Ordinary), (30, 120, Far), (200, 250, Far), (0, 0, Far)]
        {
            for class in [0, 1] {
                let machine = Described::new(&[("0-1", "10 13"), ("", "13 10")]);
                machine.access(0, class, 100, 100).access(1, class, megabytes, nanoseconds);
                assert_eq!(tiers(&machine), [Some(Ordinary), Some(tier)], "{megabytes} MB/s, {nanoseconds} ns");
            }
        }
    }

    #[test]
    fn speed_from_cpus_counts_before_speed_from_devices() {
        let machine = Described::new(&[("0-1", "10 13"), ("", "13 10")]);
        machine.access(0, 1, 100, 100).access(1, 0, 900, 100).access(1, 1, 40, 100);
        assert_eq!(tiers(&machine), [Some(Ordinary), Some(Far)]);
    }

    #[test]
    fn the_kernels_tiers_stand_in_for_speeds() {
        let machine =
            Described::new(&[("0", "10 20 20 20"), ("", "20 10 20 20"), ("", "20 20 10 20"), ("", "20 20 20 10")]);
        for (tier, nodes) in [(1, "1"), (4, "0,3"), (22, "2")] {
            machine.write(&format!("{TIERING}/memory_tier{tier}/nodelist"), nodes);
        }
        assert_eq!(tiers(&machine), [Ordinary, Fast, Far, Far].map(Some));
    }

    #[test]
    fn a_cpuset_hides_cpus_and_memory_but_changes_no_class() {
        let machine = Described::tiered();
        machine.allow("1", "1-2");
        assert_eq!(tiers(&machine), [None, Some(Ordinary), Some(Fast), None]);
        let cpus: Vec<_> = read(&machine.root).unwrap().into_iter().map(|node| node.cpus).collect();
        assert_eq!(cpus, [vec![1], vec![], vec![], vec![]]);
    }

    #[test]
    fn fast_memory_alone_is_ordinary() {
        assert_eq!(tiers(Described::tiered().allow("0-7", "2")), [None, None, Some(Ordinary), None]);
    }
}
