//! Finds how much memory the process may use.

use std::path::Path;
use std::sync::OnceLock;

use super::files::Root;
use super::nodes::Tier;
use super::{Topology, calls};

/// Returns the least of physical memory and the limits of the process's cgroup and its ancestors, as they were at the
/// first call. High-bandwidth memory does not count, since rows and state never go there.
pub fn memory_bytes() -> u64 {
    static BYTES: OnceLock<u64> = OnceLock::new();
    *BYTES.get_or_init(|| least(&Root::real(), Topology::get(), calls::physical_bytes()))
}

fn least(root: &Root, topology: &Topology, physical_bytes: Option<u64>) -> u64 {
    let large = || topology.large().map(|node| node.size_bytes).fold(0, u64::saturating_add);
    let large = topology.of_tier(Tier::Fast).next().map(|_| large());
    [physical_bytes, large, cgroup_bytes(root)].into_iter().flatten().min().unwrap_or(u64::MAX)
}

fn cgroup_bytes(root: &Root) -> Option<u64> {
    let groups = root.text("proc/self/cgroup")?;
    let mounts = root.text("proc/self/mountinfo")?;
    mounts.lines().filter_map(|mount| limit_under(root, &groups, mount)).min()
}

/// Returns the least limit that a line of `mountinfo` leads to. A group with no limit has `max`, which is not a number.
fn limit_under(root: &Root, groups: &str, mount: &str) -> Option<u64> {
    let (location, kind) = mount.split_once(" - ")?;
    // Version 2 has one hierarchy, which names no controller.
    let (controller, file) = match kind.split(' ').collect::<Vec<_>>()[..] {
        ["cgroup2", ..] => ("", "memory.max"),
        ["cgroup", _, options] if options.split(',').any(|name| name == "memory") => {
            ("memory", "memory.limit_in_bytes")
        }
        _ => return None,
    };
    let group = groups.lines().find_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        controllers.split(',').any(|name| name == controller).then_some(Path::new(group))
    })?;
    // A container mounts only the part of the hierarchy from its own group down.
    let mut words = location.split(' ').skip(3);
    let top = words.next()?;
    let folder = Path::new(words.next()?.trim_start_matches('/'));
    group.strip_prefix(top).ok()?.ancestors().filter_map(|group| root.number(folder.join(group).join(file))).min()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::described::{Described, NODE_BYTES};

    fn within(groups: &str, mounts: &str) -> Described {
        let machine = Described::new(&[("0", "10")]);
        machine.write("proc/self/cgroup", groups).write("proc/self/mountinfo", mounts);
        machine
    }

    fn bytes(machine: &Described) -> u64 {
        least(&machine.root, &machine.topology(), Some(9000))
    }

    #[test]
    fn the_least_limit_of_all_ancestors_holds() {
        let machine = within("0::/a/b", "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw");
        assert_eq!(bytes(machine.write("sys/fs/cgroup/a/b/memory.max", "max")), 9000);
        assert_eq!(bytes(machine.write("sys/fs/cgroup/a/b/memory.max", "10000")), 9000);
        assert_eq!(bytes(machine.write("sys/fs/cgroup/a/memory.max", "700")), 700);
        assert_eq!(bytes(machine.write("sys/fs/cgroup/a/c/memory.max", "5")), 700);
        assert_eq!(bytes(machine.write("sys/fs/cgroup/memory.max", "600")), 600);
    }

    #[test]
    fn a_container_of_version_1_sees_its_own_group_at_the_top() {
        let mounts = "1 0 0:1 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n\
                      2 0 0:2 /pods/x /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory";
        let machine = within("5:cpu,cpuacct:/other\n4:memory:/pods/x/y\n0::/", mounts);
        assert_eq!(bytes(machine.write("sys/fs/cgroup/memory/y/memory.limit_in_bytes", "9223372036854771712")), 9000);
        assert_eq!(bytes(machine.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "800")), 800);
        assert_eq!(bytes(machine.write("sys/fs/cgroup/memory/y/memory.limit_in_bytes", "300")), 300);
    }

    #[test]
    fn odd_files_set_no_limit() {
        assert_eq!(bytes(&within("0:", "x - cgroup2\n - cgroup\n?")), 9000);
    }

    #[test]
    fn the_fast_tier_does_not_count() {
        let machine = Described::tiered();
        assert_eq!(least(&machine.root, &machine.topology(), Some(4 * NODE_BYTES)), 3 * NODE_BYTES);
    }

    #[test]
    fn this_machine_has_a_limit() {
        assert!((1 << 20..=calls::physical_bytes().unwrap()).contains(&memory_bytes()));
    }
}
