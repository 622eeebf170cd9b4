//! The system calls that place threads and pages, which only Linux has. Any of them may be refused, as in a container.

use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};

/// Where new pages come from.
#[derive(Debug, PartialEq)]
pub enum MemoryPolicy {
    /// Pages come from this node, and from any other when it is full.
    Prefer(usize),
    /// Pages come from the nearest of these nodes that has room.
    Only(Vec<usize>),
}

pub use system::{allocate_from, current_node, pin};

/// Returns the node that holds the first page of `bytes`, which should have been written. Returns `None` if `bytes` is
/// empty, or if the system does not tell.
pub fn node_of(bytes: &[u8]) -> Option<usize> {
    system::node_of(bytes.first()?)
}

pub fn physical_bytes() -> Option<u64> {
    // SAFETY: `sysconf` takes and gives only numbers.
    let read = |name| u64::try_from(unsafe { libc::sysconf(name) }).ok();
    read(libc::_SC_PHYS_PAGES)?.checked_mul(read(libc::_SC_PAGESIZE)?)
}

/// Words in a memory mapping of their own.
pub struct Mapping(NonNull<[i64]>);

// SAFETY: it owns its words, as a `Box` would.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps zeroed words, whose pages come from `node` while that has any.
    pub fn on(node: usize, words: usize) -> Option<Mapping> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let kind = libc::MAP_PRIVATE | libc::MAP_ANON;
        // SAFETY: a new anonymous mapping, at an address that the kernel picks, overlaps nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), words.checked_mul(size_of::<i64>())?, access, kind, -1, 0) };
        if start == libc::MAP_FAILED {
            return None;
        }
        let mapping = Mapping(NonNull::slice_from_raw_parts(NonNull::new(start.cast())?, words));
        system::bind(&mapping, &MemoryPolicy::Prefer(node)).then_some(mapping)
    }
}

impl Deref for Mapping {
    type Target = [i64];

    #[inline]
    fn deref(&self) -> &[i64] {
        // SAFETY: the words are aligned, initialised, and mapped until `self` is dropped.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for Mapping {
    #[inline]
    fn deref_mut(&mut self) -> &mut [i64] {
        // SAFETY: as for `deref`, and only `self` leads to them.
        unsafe { self.0.as_mut() }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `on` mapped, and no borrow of it is left.
        unsafe { libc::munmap(self.0.as_ptr().cast(), self.0.len() * size_of::<i64>()) };
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::ptr::null_mut;

    use libc::{c_int, c_long, c_uint, c_ulong, syscall};

    use super::MemoryPolicy;

    const WORD_BITS: usize = c_ulong::BITS as usize;
    /// `MPOL_F_NODE | MPOL_F_ADDR`.
    const NODE_OF_ADDRESS: c_ulong = 1 | 2;

    fn mask(numbers: &[usize]) -> Vec<c_ulong> {
        let mut mask = vec![0; numbers.iter().max().map_or(0, |most| most / WORD_BITS + 1)];
        numbers.iter().for_each(|number| mask[number / WORD_BITS] |= 1 << (number % WORD_BITS));
        mask
    }

    /// Returns a mode, a mask of nodes and its `maxnode`, which is one more than the bits that the kernel reads.
    fn arguments(memory: &MemoryPolicy) -> (c_long, Vec<c_ulong>, usize) {
        let (mode, mask) = match memory {
            MemoryPolicy::Prefer(node) => (libc::MPOL_PREFERRED, mask(&[*node])),
            MemoryPolicy::Only(nodes) => (libc::MPOL_BIND, mask(nodes)),
        };
        let maxnode = mask.len() * WORD_BITS + 1;
        (mode.into(), mask, maxnode)
    }

    /// Keeps the calling thread on these CPUs.
    pub fn pin(cpus: &[usize]) {
        let mask = mask(cpus);
        // SAFETY: the kernel reads only the mask, whose size it is given.
        unsafe { syscall(libc::SYS_sched_setaffinity, 0 as c_long, size_of_val(&*mask), mask.as_ptr()) };
    }

    /// Sets where the pages that the calling thread first touches come from.
    pub fn allocate_from(memory: &MemoryPolicy) {
        let (mode, mask, maxnode) = arguments(memory);
        // SAFETY: the kernel reads only the mask, whose size it is given.
        unsafe { syscall(libc::SYS_set_mempolicy, mode, mask.as_ptr(), maxnode) };
    }

    /// Sets where some pages come from, whichever thread touches them. Returns true if the kernel agreed.
    pub fn bind(pages: &[i64], memory: &MemoryPolicy) -> bool {
        let (mode, mask, maxnode) = arguments(memory);
        let bytes = size_of_val(pages);
        // SAFETY: the kernel reads only the mask, whose size it is given, and changes no page's contents.
        unsafe { syscall(libc::SYS_mbind, pages.as_ptr(), bytes, mode, mask.as_ptr(), maxnode, 0 as c_long) == 0 }
    }

    pub fn node_of(byte: *const u8) -> Option<usize> {
        let (mut node, no_mask): (c_int, *mut c_ulong) = (0, null_mut());
        // SAFETY: the kernel checks the address, and writes only `node`.
        let status = unsafe { syscall(libc::SYS_get_mempolicy, &raw mut node, no_mask, 0usize, byte, NODE_OF_ADDRESS) };
        (status == 0).then_some(node as usize)
    }

    /// Returns the node that the calling thread is running on.
    pub fn current_node() -> Option<usize> {
        let (mut node, unwanted): (c_uint, *mut c_uint) = (0, null_mut());
        // SAFETY: the kernel writes only `node`.
        let status = unsafe { syscall(libc::SYS_getcpu, unwanted, &raw mut node, unwanted) };
        (status == 0).then_some(node as usize)
    }

    #[test]
    fn masks_reach_past_one_word() {
        assert_eq!(mask(&[0, 2, WORD_BITS + 1]), [5, 2]);
        assert_eq!(arguments(&MemoryPolicy::Prefer(WORD_BITS - 1)).2, WORD_BITS + 1);
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::MemoryPolicy;

    pub fn pin(_: &[usize]) {}

    pub fn allocate_from(_: &MemoryPolicy) {}

    pub fn bind(_: &[i64], _: &MemoryPolicy) -> bool {
        false
    }

    pub fn node_of(_: *const u8) -> Option<usize> {
        None
    }

    pub fn current_node() -> Option<usize> {
        None
    }
}

/// Starts to write a file's changed pages to its disk, and does not wait. It is only a hint: an error shows in the sync
/// that follows.
pub fn start_writeback(_file: &std::fs::File) {
    // SAFETY: the descriptor is open, and the call touches no memory of ours.
    #[cfg(target_os = "linux")]
    unsafe {
        libc::sync_file_range(std::os::fd::AsRawFd::as_raw_fd(_file), 0, 0, libc::SYNC_FILE_RANGE_WRITE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_does_not_exist_is_refused() {
        assert_eq!(node_of(&[]), None);
        assert!(Mapping::on(60_000, 512).is_none());
        assert!(Mapping::on(0, 0).is_none());
        assert!(Mapping::on(0, usize::MAX / 8).is_none());
    }
}
