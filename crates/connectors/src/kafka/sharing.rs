//! Lets the queries of one table fetch and decode each message once.
//!
//! Each query keeps a position and a fetch of its own. But a query first looks for its next
//! messages among the recent batches, and then for any query's fetch that is at its position. So queries that come
//! within a few megabytes of each other go on together, and one that falls far behind fetches for itself again.
//!
//! A shared batch is decoded for the columns of all queries. Which rows are bad depends on the columns that a query
//! reads, so each query decodes a batch with bad rows again.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tailrace_common::Result;
use tailrace_plan::source::{Decoded, Next, ScanRequest};

use super::batch::MessageBatch;
use super::decode::MessageDecoder;
use super::fetch::{Fetch, Limits};
use super::offsets::PartitionId;

/// The bytes of recent messages that a table keeps for the queries that are behind, and the least for each partition.
const RECENT_BYTES: usize = 32 << 20;
const MIN_PARTITION_BYTES: usize = 4 << 20;
/// When those are full, fetching pauses for the last query until that is this far behind.
const PATIENCE: Duration = Duration::from_secs(2);

/// What the queries of one table share.
#[derive(Default)]
pub struct SharedReads {
    last_id: AtomicU64,
    requests: Mutex<BTreeMap<u64, ScanRequest>>,
    /// The decoder for the columns of all queries, once there have been several.
    decoder: Mutex<Option<Arc<MessageDecoder>>>,
    partitions: Mutex<HashMap<PartitionId, Weak<Mutex<SharedPartition>>>>,
}

/// One query's part in that.
pub struct Member {
    id: u64,
    reads: Arc<SharedReads>,
    decoder: Arc<MessageDecoder>,
}

impl Member {
    /// Adds a query to those that share `reads`. `decoder` makes a decoder for a request.
    pub fn new(
        reads: Arc<SharedReads>,
        request: &ScanRequest,
        decoder: impl Fn(&ScanRequest) -> Result<MessageDecoder>,
    ) -> Result<Member> {
        let member = Member { id: reads.last_id.fetch_add(1, Relaxed), decoder: decoder(request)?.into(), reads };
        let mut shared_decoder = member.reads.decoder.lock();
        let mut requests = member.reads.requests.lock();
        requests.insert(member.id, request.clone());
        let columns = BTreeSet::from_iter(requests.values().flat_map(|request| request.columns.iter().copied()));
        let all = ScanRequest {
            coverage: requests.values().map(|request| request.coverage).max().unwrap_or_default(),
            notify: request.notify.clone(),
            ..ScanRequest::new(Vec::from_iter(columns), request.morsel_rows)
        };
        let is_alone = requests.len() == 1;
        drop(requests);
        *shared_decoder = if is_alone { None } else { Some(decoder(&all)?.into()) };
        drop(shared_decoder);
        Ok(member)
    }

    /// Returns a function that wakes all the queries, since any of them may take what a fetch has.
    pub fn wake(&self) -> impl Fn() + Send + Sync + 'static {
        let reads = self.reads.clone();
        move || reads.requests.lock().values().for_each(|request| (request.wake)())
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let _request = self.reads.requests.lock().remove(&self.id);
    }
}

#[derive(Default)]
struct SharedPartition {
    /// Each query's position, once it has begun, and its fetch.
    readers: BTreeMap<u64, (Option<i64>, Fetch)>,
    /// The batches that some query has yet to take, by their first offsets.
    recent: BTreeMap<i64, Arc<SharedBatch>>,
    recent_bytes: usize,
}

impl SharedPartition {
    /// Forgets the batches that all queries have passed, and the oldest past `most_bytes`. Returns false if it keeps
    /// more than that for a moment, because a query is about to take the oldest.
    fn trim(&mut self, most_bytes: usize) -> bool {
        let positions = || self.readers.values().filter_map(|(position, _)| *position);
        let slowest = positions().min().unwrap_or(i64::MAX);
        while let Some(oldest) = self.recent.first_entry()
            && (*oldest.key() < slowest || self.recent_bytes > most_bytes)
        {
            if oldest.get().fetched.elapsed() < PATIENCE && positions().any(|position| position == *oldest.key()) {
                return false;
            }
            self.recent_bytes -= oldest.remove().messages.size_bytes();
        }
        true
    }

    fn note_position(&mut self, reader: u64, position: i64) {
        self.readers.entry(reader).and_modify(|(known, _)| *known = Some(position));
    }
}

struct SharedBatch {
    messages: MessageBatch,
    span: Range<u64>,
    fetched: Instant,
    decoder: Arc<MessageDecoder>,
    /// The rows, unless some are bad.
    decoded: OnceLock<Option<Decoded>>,
}

impl SharedBatch {
    fn decode(&self, decoder: &MessageDecoder) -> Result<Decoded> {
        let decode = |decoder: &MessageDecoder| decoder.decode(&mut decoder.copy(&self.messages), self.span.clone());
        match self.decoded.get_or_init(|| decode(&self.decoder).ok().filter(|decoded| decoded.bad.is_empty())) {
            Some(decoded) => Ok(self.decoder.narrow(decoded, decoder)),
            None => decode(decoder),
        }
    }
}

/// One query's read of one partition.
pub struct Reader {
    member: Arc<Member>,
    partition_id: Arc<PartitionId>,
    shared: Arc<Mutex<SharedPartition>>,
}

impl Reader {
    pub fn new(member: &Arc<Member>, partition_id: &Arc<PartitionId>, fetch: Fetch) -> Reader {
        let mut partitions = member.reads.partitions.lock();
        let known = partitions.entry((**partition_id).clone()).or_default();
        let shared = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&shared);
        drop(partitions);
        shared.lock().readers.insert(member.id, (None, fetch));
        Reader { member: member.clone(), partition_id: partition_id.clone(), shared }
    }

    /// Returns the messages from `position` on, and moves it past them. `origin` is that of [`MessageBatch`].
    pub fn next(&self, position: &mut i64, origin: i64, mut limits: Limits) -> Result<Next> {
        let Member { id, reads, decoder } = &*self.member;
        let most_bytes = MIN_PARTITION_BYTES.max(RECENT_BYTES / reads.partitions.lock().len());
        let (shared_decoder, decoder, start) = (reads.decoder.lock().clone(), decoder.clone(), *position);
        let shared = &mut *self.shared.lock();
        shared.note_position(*id, start);
        let has_room = shared.trim(most_bytes);
        if let Some(batch) = shared.recent.get(&start).filter(|batch| batch.decoder.covers(&decoder)).cloned() {
            *position = batch.span.end as i64;
            shared.note_position(*id, *position);
            return Ok(Next::Morsel(Box::new(move |_| batch.decode(&decoder))));
        }
        if !has_room {
            return Ok(Next::Fetching);
        }
        let shared_decoder = shared_decoder.filter(|all| shared.readers.len() > 1 && all.covers(&decoder));
        let mut messages = shared_decoder.as_ref().unwrap_or(&decoder).new_batch(&self.partition_id, origin);
        limits.end = shared.recent.range(start + 1..).next().map_or(limits.end, |(next, _)| *next);
        let mut here = shared.readers.iter_mut().filter(|(_, (_, fetch))| fetch.is_at(start));
        let chosen = here.next().map_or(*id, |(id, _)| *id);
        here.try_for_each(|(_, (_, fetch))| fetch.stop())?;
        let (_, fetch) = shared.readers.get_mut(&chosen).expect("a reader is listed until it is dropped");
        *position = fetch.poll(start, limits, &mut messages)?;
        if *position == start {
            return Ok(if fetch.is_caught_up() { Next::Pending } else { Next::Fetching });
        }
        shared.note_position(*id, *position);
        let span = start as u64..*position as u64;
        let Some(shared_decoder) = shared_decoder else {
            return Ok(Next::Morsel(Box::new(move |_| decoder.decode(&mut messages, span.clone()))));
        };
        let batch = Arc::new(SharedBatch {
            messages,
            span,
            decoder: shared_decoder,
            decoded: OnceLock::new(),
            fetched: Instant::now(),
        });
        shared.recent_bytes += batch.messages.size_bytes();
        shared.recent_bytes -= shared.recent.insert(start, batch.clone()).map_or(0, |old| old.messages.size_bytes());
        Ok(Next::Morsel(Box::new(move |_| batch.decode(&decoder))))
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let _fetch = self.shared.lock().readers.remove(&self.member.id);
    }
}
