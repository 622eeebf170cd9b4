//! The stack that parsing and planning run on.

/// The size of that stack. A statement that runs on a thread with less has one mapped for it.
pub const STACK_BYTES: usize = 256 << 20;

/// Runs `work` on a stack that is large enough for SQL that nests as deeply as the limits allow.
pub fn with_large_stack<T>(work: impl FnOnce() -> T) -> T {
    const SLACK_BYTES: usize = 4 << 20;
    stacker::maybe_grow(STACK_BYTES - SLACK_BYTES, STACK_BYTES, work)
}
