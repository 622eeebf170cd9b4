//! The thread that wakes the readers of followed files, and has the tracker scan when names have changed.
//!
//! The cost of a scan grows with the table's files, so the time until the next scan is a multiple of what the last has
//! taken.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tailrace_common::{Error, Result};

use super::notifications::{Change, Notifications};
use super::tracker::{FollowedFile, Tracker};
use crate::runtime::background;
use crate::runtime::cancellation::POLL_INTERVAL;

/// Changes that come within this time of each other are handled together.
const LINGER: Duration = Duration::from_millis(5);

/// The time from one scan to the next: a multiple of a scan's duration, with a lower and an upper bound.
struct Pace(u32, Duration, Duration);

/// The paces for when a scan is known to be needed, when changes are not reported, and when all changes should be.
const URGENT: Pace = Pace(3, Duration::ZERO, Duration::from_secs(1));
const POLLING: Pace = Pace(10, Duration::from_millis(50), Duration::from_secs(60));
const IDLE: Pace = Pace(1000, Duration::from_secs(1), Duration::from_secs(300));

/// Watches a tracker's files while any is read. `found` gets those that appear, or else why the table has failed.
pub fn watch(mut tracker: Tracker, mut found: impl FnMut(Result<Vec<FollowedFile>>) + Send + 'static) -> Result<()> {
    let mut notifications = Notifications::new();
    background::spawn("follow", move || {
        let mut scanned = Instant::now();
        let mut cost = Duration::ZERO;
        let mut is_urgent = true;
        while !tracker.cancellation.is_due() {
            is_urgent |= tracker.shared.wants_scan.swap(false, Relaxed);
            let Pace(factor, least, most) = match notifications.is_complete() && !tracker.is_unsettled {
                _ if is_urgent => URGENT,
                true => IDLE,
                false => POLLING,
            };
            if let Some(left) = (cost * factor).clamp(least, most).checked_sub(scanned.elapsed()) {
                let changes = notifications.wait(left.clamp(LINGER, POLL_INTERVAL));
                for change in &changes {
                    match change {
                        Change::Written(path) => tracker.wake(path),
                        Change::Renamed => is_urgent = true,
                    }
                }
                std::thread::sleep(if changes.is_empty() { Duration::ZERO } else { LINGER });
                continue;
            }
            let began = Instant::now();
            // The readers would sleep for ever if this thread ended without telling them.
            let outcome = catch_unwind(AssertUnwindSafe(|| tracker.scan()));
            match outcome.unwrap_or_else(|_| Err(Error::internal("the tracking of files has panicked"))) {
                Ok(files) if files.is_empty() => {}
                Ok(files) => found(Ok(files)),
                Err(error) => {
                    tracker.fail(&error);
                    return found(Err(error));
                }
            }
            // What happened in a folder before it was watched has not been reported.
            is_urgent = notifications.watch(tracker.folders());
            scanned = Instant::now();
            cost = began.elapsed();
        }
    })
}
