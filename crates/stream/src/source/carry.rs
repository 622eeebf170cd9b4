//! The *carry*: the state that passes from one morsel of a partition to the next. Checkpoints store it.

use serde::{Deserialize, Serialize};
use tailrace_plan::window::NO_WATERMARK;

use super::held::HeldRow;

/// What a morsel must know of the rows before it in its partition.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Carry {
    /// Where the previous morsel's span ended.
    pub position: u64,
    /// Where the first morsel's span began. The first release did not store this.
    #[serde(default)]
    pub first_position: Option<u64>,
    /// The number of lines so far, or of rows if the input is not text.
    pub lines: u64,
    /// The number of good rows so far.
    pub rows: i64,
    /// The greatest event time so far.
    pub greatest: i64,
    /// The line that first had that time, or 0 if none did, as when the partition was idle.
    pub greatest_line: u64,
    /// A time far ahead of the greatest, which waits for the next time to confirm it.
    #[serde(default)]
    pub jump: Option<Jump>,
    /// The last of the rows so far, if it waits for the next under `max_time_jump`.
    #[serde(default)]
    pub held: Option<HeldRow>,
}

impl Default for Carry {
    fn default() -> Self {
        Carry {
            position: 0,
            first_position: None,
            lines: 0,
            rows: 0,
            greatest: NO_WATERMARK,
            greatest_line: 0,
            jump: None,
            held: None,
        }
    }
}

/// A time that waits for the next to confirm it, and the line that had it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Jump {
    pub time: i64,
    pub line: u64,
}
