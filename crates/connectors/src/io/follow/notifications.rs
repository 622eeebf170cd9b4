//! The operating system's notifications of changes in folders. Where it has none, a table is scanned more often.

use std::path::PathBuf;

pub use self::system::Notifications;

#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub enum Change {
    /// This file has been written to.
    Written(PathBuf),
    /// A name has come, gone or moved, or some changes were not reported.
    Renamed,
}

#[cfg(target_os = "linux")]
mod system {
    use std::collections::{HashMap, HashSet};
    use std::mem::MaybeUninit;
    use std::os::fd::{AsFd, OwnedFd};
    use std::os::unix::ffi::OsStrExt;
    use std::path::{Path, PathBuf};
    use std::time::Duration;

    use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
    use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

    use super::Change;
    use crate::io::listing::folder_of;

    /// The kinds of file system, as `statfs` numbers them, that only this machine writes to and that so report every
    /// change: ext4, XFS, Btrfs, tmpfs, overlayfs, ZFS, F2FS and bcachefs.
    const LOCAL: [u32; 8] =
        [0xef53, 0x5846_5342, 0x9123_683e, 0x0102_1994, 0x794c_7630, 0x2fc1_2fc1, 0xf2f5_2010, 0xca45_1a4e];

    pub struct Notifications {
        inotify: Option<OwnedFd>,
        /// The paths by which each watched folder is known, and whether its file system is local.
        watches: HashMap<i32, (Vec<PathBuf>, bool)>,
        is_complete: bool,
    }

    impl Notifications {
        pub fn new() -> Notifications {
            let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
            Notifications { inotify, watches: HashMap::new(), is_complete: false }
        }

        /// Watches just these folders from now on. Returns whether one of them was not watched before.
        pub fn watch(&mut self, folders: HashSet<PathBuf>) -> bool {
            let Some(inotify) = &self.inotify else { return false };
            let names = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::MOVE_SELF;
            let flags = names | WatchFlags::MODIFY | WatchFlags::ATTRIB | WatchFlags::ONLYDIR;
            let mut earlier = std::mem::take(&mut self.watches);
            let mut has_new = false;
            self.is_complete = true;
            for folder in folders {
                let inside = folder.join("name");
                // While a folder is missing, the nearest one above it tells of its coming.
                let existing = folder_of(&inside).ancestors().find(|above| above.is_dir()).unwrap_or(Path::new("."));
                let Ok(watch) = inotify::add_watch(inotify, existing, flags) else {
                    self.is_complete = false;
                    continue;
                };
                let is_local = || rustix::fs::statfs(existing).is_ok_and(|kind| LOCAL.contains(&(kind.f_type as u32)));
                let (paths, is_local) = self.watches.entry(watch).or_insert_with(|| {
                    has_new |= !earlier.contains_key(&watch);
                    (vec![], earlier.remove(&watch).map_or_else(is_local, |(_, is_local)| is_local))
                });
                paths.push(folder);
                self.is_complete &= *is_local;
            }
            earlier.into_keys().for_each(|watch| _ = inotify::remove_watch(inotify, watch));
            has_new
        }

        /// Returns true if every write to a file in the watched folders is reported.
        pub fn is_complete(&self) -> bool {
            self.is_complete
        }

        /// Waits for changes, for `longest_wait` at most.
        pub fn wait(&mut self, longest_wait: Duration) -> Vec<Change> {
            const MOST_EVENTS: usize = 1 << 14;
            let Some(inotify) = &self.inotify else {
                std::thread::sleep(longest_wait);
                return vec![];
            };
            let timeout = PollTimeout::try_from(longest_wait).unwrap_or(PollTimeout::MAX);
            let _ = poll(&mut [PollFd::new(inotify.as_fd(), PollFlags::POLLIN)], timeout);
            let mut buffer = [MaybeUninit::uninit(); 16 << 10];
            let mut changes = vec![];
            let mut events = inotify::Reader::new(inotify, &mut buffer);
            while changes.len() < MOST_EVENTS || !events.is_buffer_empty() {
                let Ok(event) = events.next() else { break };
                match (event.file_name(), self.watches.get(&event.wd())) {
                    (Some(name), Some((folders, _))) if event.events() == ReadFlags::MODIFY => {
                        let name = std::ffi::OsStr::from_bytes(name.to_bytes());
                        changes.extend(folders.iter().map(|folder| Change::Written(folder.join(name))));
                    }
                    _ => changes.push(Change::Renamed),
                }
            }
            changes
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::collections::HashSet;
    use std::path::PathBuf;
    use std::time::Duration;

    pub struct Notifications;

    impl Notifications {
        pub fn new() -> Notifications {
            Notifications
        }

        pub fn watch(&mut self, _: HashSet<PathBuf>) -> bool {
            false
        }

        pub fn is_complete(&self) -> bool {
            false
        }

        pub fn wait(&mut self, longest_wait: Duration) -> Vec<super::Change> {
            std::thread::sleep(longest_wait);
            vec![]
        }
    }
}
