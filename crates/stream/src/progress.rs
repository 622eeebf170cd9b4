//! How far a job has come: in event time, and in the order of its results.

use serde::{Deserialize, Serialize};
use tailrace_plan::window::{FINAL_WATERMARK, NO_WATERMARK};

/// A position in the order of a job's results: an epoch, and a sequence number within it. That number is a morsel's,
/// a window's end or a row's time, depending on where the results come from. A failure has a position too.
pub type Position = (u64, i64);

/// The position before all results.
pub const FIRST_POSITION: Position = (0, i64::MIN);

/// How far event time has come at the end of an epoch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub watermark: i64,
    /// The greatest time that has been seen.
    pub latest: i64,
    /// The greatest time that waits to be confirmed. Unlike `latest`, it is forgotten if it proves to be a stray.
    #[serde(default)]
    pub jump: Option<i64>,
}

impl Progress {
    /// The identity of [`Progress::and`].
    pub const ANY: Progress = Progress { watermark: FINAL_WATERMARK, latest: NO_WATERMARK, jump: None };

    /// The progress of an input that has had no rows.
    pub const START: Progress = Progress { watermark: NO_WATERMARK, latest: NO_WATERMARK, jump: None };

    /// Returns the progress of two inputs together.
    pub fn and(self, other: Progress) -> Progress {
        Progress {
            watermark: self.watermark.min(other.watermark),
            latest: self.latest.max(other.latest),
            jump: self.jump.max(other.jump),
        }
    }
}
