//! Machines for tests, described as trees of `sys` and `proc`.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Topology;
use super::files::Root;

/// The memory of each node.
pub const NODE_BYTES: u64 = 1000 << 20;

/// A machine's description in a temporary folder, which is removed when this is dropped.
pub struct Described {
    pub root: Root,
}

impl Described {
    /// Describes a machine by the CPUs and the distances of each node. The process may use all of it.
    pub fn new(nodes: &[(&str, &str)]) -> Described {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("tailrace-machine-{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let machine = Described { root: Root(std::env::temp_dir().join(name)) };
        machine.write("sys/devices/system/node/online", &format!("0-{}", nodes.len() - 1)).allow("0-255", "0-63");
        for (id, (cpus, distances)) in nodes.iter().enumerate() {
            machine.of_node(id, "cpulist", cpus).of_node(id, "distance", distances).free(id, NODE_BYTES);
        }
        machine
    }

    /// Describes two nodes of four CPUs that each read 1,000 MB/s. Node 2 is fast and near 0, and node 3 is far and
    /// near 1.
    pub fn tiered() -> Described {
        let machine =
            Described::new(&[("0-3", "10 21 13 24"), ("4-7", "21 10 23 14"), ("", "13 23 10 26"), ("", "24 14 26 10")]);
        machine.access(0, 1, 1000, 100).access(1, 1, 1000, 100).access(2, 1, 4000, 120).access(3, 1, 300, 250);
        machine
    }

    pub fn write(&self, path: &str, text: &str) -> &Described {
        let path = self.root.0.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
        self
    }

    pub fn allow(&self, cpus: &str, memories: &str) -> &Described {
        self.write("proc/self/status", &format!("Name:\tx\nCpus_allowed_list:\t{cpus}\nMems_allowed_list:\t{memories}"))
    }

    pub fn free(&self, id: usize, bytes: u64) -> &Described {
        let text = format!("Node {id} MemTotal:  {} kB\nNode {id} MemFree:   {} kB", NODE_BYTES / 1024, bytes / 1024);
        self.of_node(id, "meminfo", &text)
    }

    pub fn access(&self, id: usize, class: usize, megabytes: u64, nanoseconds: u64) -> &Described {
        self.of_node(id, &format!("access{class}/initiators/read_bandwidth"), &megabytes.to_string());
        self.of_node(id, &format!("access{class}/initiators/read_latency"), &nanoseconds.to_string())
    }

    pub fn topology(&self) -> Topology {
        Topology::read(&self.root)
    }

    fn of_node(&self, id: usize, file: &str, text: &str) -> &Described {
        self.write(&format!("sys/devices/system/node/node{id}/{file}"), text)
    }
}

impl Drop for Described {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.root.0);
    }
}
