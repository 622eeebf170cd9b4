//! Operators that take rows, where panes will not do: frames, Top-N, joins and the rows of sessions.
//!
//! [`ship`] sends each row to the worker that owns its key, in runs that are sorted by time. There a
//! [`Sequencer`](sequence::Sequencer) holds the runs, and lets rows go in order as the watermark
//! passes them. So an operator sees the same rows in the same order however the input was cut up.
//! Rows that it must keep stay where they are, in a [`Store`], and it works on pointers to them.

mod arrange;
pub mod asof;
pub mod counts;
pub mod join;
pub mod lags;
pub mod order;
mod outlet;
pub mod over;
mod pairs;
mod picks;
mod rank;
mod sequence;
pub mod sessions;
pub mod ship;
mod sieve;
pub mod sliding;
mod spans;
mod store;
pub mod tumbles;
mod whole;

pub use self::rank::Ranker;
pub use self::store::Store;
