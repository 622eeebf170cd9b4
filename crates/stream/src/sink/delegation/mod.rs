//! Lets followers write their own rows for a sink that can be written in parts.
//!
//! 1. The followers of a job with sinks hold back until the leader has *offered* them those that can be written so.
//! 2. A follower that accepts a sink is a *delegate*. It reads its own lanes of that sink's outputs, and writes their
//!    rows as hidden parts. All its other rows go to the leader, and so do the frontiers of all its lanes.
//! 3. At each barrier, and at the end, the leader asks the delegates to *hand over* their parts. A delegate's queue has
//!    the same barrier as the leader's, so those parts have exactly the rows before it.
//! 4. The delegates secure their parts while the job goes on. The leader's commit waits for that.

mod follower;
mod leader;

use serde::{Deserialize, Serialize};

pub use self::follower::Delegate;
pub use self::leader::{Delegates, Handovers};
use crate::exchange::peers::{JobMessage, Topic};

/// A sink that followers may write parts for.
#[derive(Clone, Serialize, Deserialize)]
pub struct SinkOffer {
    /// The sink's name, which no other sink of the job has.
    pub name: String,
    /// The outputs whose rows the followers may write. Each must be [divisible](crate::Results::is_divisible).
    pub outputs: Vec<usize>,
    /// What the sink's connector needs to open a writer.
    pub description: Vec<u8>,
}

/// A request from the leader to a follower, with its number.
#[derive(Serialize, Deserialize)]
pub struct DelegationRequest(u64, Request);

#[derive(Serialize, Deserialize)]
enum Request {
    /// This comes first, and once. The response lists the outputs that the follower will write.
    Offer(Vec<SinkOffer>),
    /// The response is [`Written`].
    HandOver,
    /// The response comes once the parts that were last handed over for the named sink will survive a crash.
    Secure(String),
    /// The response comes once the follower has discarded the rows that it has not handed over.
    Close,
}

impl JobMessage for DelegationRequest {
    const TOPIC: Topic = Topic::Delegation;
}

/// What a delegate has written since its last handover.
#[derive(Serialize, Deserialize)]
struct Written {
    /// The number of rows for each of the job's outputs.
    rows: Vec<usize>,
    /// The name of each sink, with the list of its parts.
    parts: Vec<(String, Vec<u8>)>,
}
