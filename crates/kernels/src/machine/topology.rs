//! Where workers run, and where their ordinary memory comes from.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::OnceLock;

use super::calls::{self, MemoryPolicy};
use super::files::Root;
use super::nodes::{self, Node, Tier, nearest};

/// The NUMA nodes that the process may use. They go by the kernel's numbers, which can have gaps.
#[derive(Debug)]
pub struct Topology {
    /// At least one node has CPUs, and at least one has memory.
    pub(crate) nodes: Vec<Node>,
}

impl Topology {
    /// Returns this machine's topology, as it was at the first call.
    pub fn get() -> &'static Topology {
        static TOPOLOGY: OnceLock<Topology> = OnceLock::new();
        TOPOLOGY.get_or_init(|| Topology::read(&Root::real()))
    }

    /// Reads a topology. If the description is missing or makes no sense, the result is one plain node.
    pub(crate) fn read(root: &Root) -> Topology {
        let plain = || Node { cpus: vec![0], memory: Some(Tier::Ordinary), distances: vec![10], ..Node::default() };
        Topology { nodes: nodes::read(root).unwrap_or_else(|| vec![plain()]) }
    }

    /// Returns the node of each worker. Nodes get workers in proportion to their CPUs, and a node's workers are
    /// consecutive.
    pub fn homes(&self, workers: usize) -> Vec<usize> {
        let of_cpus: Vec<usize> = self.nodes.iter().flat_map(|node| node.cpus.iter().map(|_| node.id)).collect();
        // Each worker has an equal share of the CPUs, and goes where the middle of that is.
        (0..workers).map(|worker| of_cpus[((2 * worker + 1) * of_cpus.len() - 1) / (2 * workers)]).collect()
    }

    /// Pins the calling thread to a node's CPUs, and takes its new pages from the large tier, nearest first.
    /// Threads that it starts inherit both. With one node and no tiers it does nothing.
    pub fn settle(&self, node: usize) {
        if let Some((cpus, memory)) = self.settlement(node) {
            calls::pin(cpus);
            calls::allocate_from(&memory);
        }
    }

    fn settlement(&self, id: usize) -> Option<(&[usize], MemoryPolicy)> {
        let node = self.with_cpus().find(|node| node.id == id)?;
        let has = |tier| self.of_tier(tier).next().is_some();
        let memory = if has(Tier::Fast) {
            // A mere preference would overflow into the fast tier, which is usually the next nearest.
            MemoryPolicy::Only(self.large().map(|node| node.id).collect())
        } else if has(Tier::Far) || self.with_cpus().count() > 1 {
            let ordinary = nearest(&self.nodes, node, |node| node.memory == Some(Tier::Ordinary));
            MemoryPolicy::Prefer(ordinary.map_or(id, |at| self.nodes[at].id))
        } else {
            return None;
        };
        Some((&node.cpus, memory))
    }

    pub(crate) fn with_cpus(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| !node.cpus.is_empty())
    }

    pub(crate) fn of_tier(&self, tier: Tier) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(move |node| node.memory == Some(tier))
    }

    /// Returns the nodes that may hold whole rows.
    pub(crate) fn large(&self) -> impl Iterator<Item = &Node> {
        self.of_tier(Tier::Ordinary).chain(self.of_tier(Tier::Far))
    }
}

/// Counts the nodes with CPUs, and those of them that are the nearest to some memory of each tier.
impl fmt::Display for Topology {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let count = self.with_cpus().count();
        write!(out, "{count} node{}", if count == 1 { "" } else { "s" })?;
        for (tier, name) in [(Tier::Fast, "high-bandwidth"), (Tier::Far, "far")] {
            let owner = |memory| nearest(&self.nodes, memory, |node| !node.cpus.is_empty());
            match self.of_tier(tier).map(owner).collect::<BTreeSet<_>>().len() {
                0 => {}
                owners => write!(out, ", {owners} with {name} memory")?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::described::Described;

    #[test]
    fn workers_are_spread_as_the_allowed_cpus_are() {
        let machine = Described::tiered();
        assert!(machine.topology().homes(0).is_empty());
        assert_eq!(machine.topology().homes(1), [0]);
        assert_eq!(machine.topology().homes(4), [0, 0, 1, 1]);
        assert_eq!(machine.allow("3-6", "0-3").topology().homes(8), [0, 0, 1, 1, 1, 1, 1, 1]);
        assert_eq!(machine.allow("5", "0-3").topology().homes(2), [1, 1]);
    }

    #[test]
    fn nodes_keep_the_kernels_numbers() {
        let machine = Described::new(&[("0,2", "10 40"), ("1,3", "40 10")]);
        let folder = machine.root.0.join("sys/devices/system/node");
        std::fs::rename(folder.join("node1"), folder.join("node8")).unwrap();
        let topology = machine.write("sys/devices/system/node/online", "0,8").topology();
        assert_eq!(topology.homes(2), [0, 8]);
        assert_eq!(topology.settlement(8), Some((&[1, 3][..], MemoryPolicy::Prefer(8))));
        assert_eq!(topology.settlement(1), None);
    }

    #[test]
    fn rows_stay_out_of_the_fast_tier() {
        let machine = Described::tiered();
        assert_eq!(machine.topology().settlement(1), Some((&[4, 5, 6, 7][..], MemoryPolicy::Only(vec![0, 1, 3]))));
        assert_eq!(machine.allow("0-4", "0-1").topology().settlement(1), Some((&[4][..], MemoryPolicy::Prefer(1))));
        // Far memory is nearer to node 1 than the only ordinary memory is.
        assert_eq!(machine.allow("4", "0,3").topology().settlement(1), Some((&[4][..], MemoryPolicy::Prefer(0))));
        assert_eq!(machine.allow("4", "0-1").topology().settlement(1), None);
    }

    #[test]
    fn it_reads_as_one_line() {
        let machine = Described::tiered();
        assert_eq!(machine.topology().to_string(), "2 nodes, 1 with high-bandwidth memory, 1 with far memory");
        assert_eq!(machine.allow("0-7", "0-1").topology().to_string(), "2 nodes");
        assert_eq!(machine.allow("0", "0").topology().to_string(), "1 node");
    }

    #[test]
    fn an_odd_description_is_one_plain_node() {
        let files = ["online", "node1/cpulist", "node2/distance", "node0/meminfo"];
        let files = files.map(|file| format!("sys/devices/system/node/{file}"));
        let mut topologies = vec![Topology::read(&Root("/no/such/folder".into()))];
        for file in files.iter().map(String::as_str).chain(["proc/self/status"]) {
            for text in ["?", "10 20", "0-4000000000", "Node 0 MemTotal: 18446744073709551615 kB"] {
                topologies.push(Described::tiered().write(file, text).topology());
            }
        }
        topologies.push(Described::tiered().allow("99", "0").topology());
        topologies.push(Described::tiered().allow("0", "99").topology());
        for topology in topologies {
            assert_eq!(topology.to_string(), "1 node");
            assert_eq!((topology.homes(2), topology.settlement(0)), (vec![0, 0], None));
        }
    }
}
