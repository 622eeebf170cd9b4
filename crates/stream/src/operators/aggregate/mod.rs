//! Aggregation by key alone, and by time, session and count windows.

pub mod backlog;
pub mod count_output;
pub mod count_sliding;
pub mod count_tumbling;
pub mod holistic;
pub mod merge;
pub mod numa;
pub mod panes;
pub mod sessions;
pub mod slide;
pub mod windows;
