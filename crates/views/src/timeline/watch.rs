//! A standing interest in an arrangement.

/// While one of these is held, each commit to the arrangement's inputs goes to the workers at once.
pub struct Watch {
    pub(crate) arrangement: u64,
    /// Whether jobs look rows up in the arrangement, so that a write is not complete until it is there.
    pub(crate) is_lookup: bool,
}
