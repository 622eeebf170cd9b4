//! A follower's end of delegation: a thread that reads the follower's own result queue, and writes parts.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tailrace_common::panics::catch_panic;
use tailrace_common::tasks::TaskPool;
use tailrace_common::{Error, Result};
use tailrace_plan::sink::{Handover, OpenPartWriter, PartWriter, Secure};

use super::{DelegationRequest, Request, SinkOffer, Written};
use crate::exchange::peers::Peers;
use crate::progress::FIRST_POSITION;
use crate::sink::batch::ResultBatch;
use crate::sink::counters::Counters;
use crate::sink::finisher::OutputFinisher;
use crate::sink::merge::merge;
use crate::sink::queue::{Delivery, ResultQueue};

/// How often the thread looks for a request while it waits for rows. Only a leader that gives up on a stopped job asks
/// at such a time.
const POLL_TIME: Duration = Duration::from_millis(50);

/// The steps that secure the parts which were last handed over, by the names of their sinks.
type Unsecured = Arc<Mutex<HashMap<String, Secure>>>;

/// A handle to the thread that writes a follower's parts.
pub struct Delegate {
    peers: Arc<Peers>,
    /// The leader waits for each response, so this channel holds at most one request.
    requests: Sender<DelegationRequest>,
    unsecured: Unsecured,
}

impl Delegate {
    /// Holds the job's results back, and starts the thread that waits for the leader's offer. There is a finisher for
    /// each of the job's outputs.
    pub fn start(
        open: OpenPartWriter,
        finishers: Vec<OutputFinisher>,
        pool: TaskPool,
        results: Arc<ResultQueue>,
        counters: Arc<Counters>,
        peers: Arc<Peers>,
    ) -> Result<Delegate> {
        results.set_held(true);
        let (sender, requests) = channel();
        let delegate = Delegate { peers: peers.clone(), requests: sender, unsecured: Unsecured::default() };
        let unsecured = delegate.unsecured.clone();
        let reader = Reader { open, finishers, pool, results, counters, peers, unsecured, writers: vec![] };
        spawn(move || reader.run(&requests))?;
        Ok(delegate)
    }

    /// Handles a request of the leader, without waiting for the disk.
    pub fn receive(&self, request: DelegationRequest) {
        let number = request.0;
        let passed_on = match &request.1 {
            Request::Secure(name) => self.secure(number, name),
            _ => self.requests.send(request).map_err(|_| Error::internal("a follower writes no parts")),
        };
        if let Err(error) = passed_on {
            self.peers.respond::<()>(0, number, || Err(error));
        }
    }

    /// Secures a sink's parts on a new thread, which then responds to the request with that number.
    fn secure(&self, number: u64, name: &str) -> Result<()> {
        let secure = self.unsecured.lock().remove(name).ok_or_else(|| Error::internal("no parts were handed over"))?;
        let peers = self.peers.clone();
        spawn(move || peers.respond(0, number, || secure().map_err(|error| with_node(error, &peers))))
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name("tailrace-parts".into()).spawn(work);
    thread.map(drop).map_err(|error| Error::io("start a thread", error))
}

/// Tells the user which process a failure to write comes from.
fn with_node(error: Error, peers: &Peers) -> Error {
    error.hint(format!("this happened on node {}, which writes its own parts", peers.process))
}

/// The reader of the lanes that a follower writes itself.
struct Reader {
    open: OpenPartWriter,
    finishers: Vec<OutputFinisher>,
    pool: TaskPool,
    results: Arc<ResultQueue>,
    counters: Arc<Counters>,
    peers: Arc<Peers>,
    unsecured: Unsecured,
    /// The offers that the follower has accepted, each with its writer.
    writers: Vec<(SinkOffer, Box<dyn PartWriter>)>,
}

impl Reader {
    /// Serves the leader's requests until it closes the follower's writers, or releases the job.
    fn run(mut self, requests: &Receiver<DelegationRequest>) {
        let peers = self.peers.clone();
        let Ok(DelegationRequest(number, Request::Offer(offers))) = requests.recv() else { return };
        peers.respond(0, number, || Ok(self.accept(offers)));
        if self.writers.is_empty() {
            return;
        }
        // After a failure the parts may lack rows, so every later handover fails too.
        let mut outcome: Result<()> = Ok(());
        loop {
            let mut asked = None;
            outcome = outcome.and_then(|()| self.write_rows(requests, &mut asked));
            let Some(DelegationRequest(number, request)) = asked.or_else(|| requests.recv().ok()) else { return };
            if matches!(request, Request::Close) {
                drop(self);
                return peers.respond(0, number, || Ok(()));
            }
            peers.respond(0, number, || outcome.clone().and_then(|()| self.hand_over()));
        }
    }

    /// Opens a writer for each sink that this process can reach, and lets the job go on. Returns the outputs that it
    /// will write.
    fn accept(&mut self, offers: Vec<SinkOffer>) -> Vec<usize> {
        let process = self.peers.process;
        for offer in offers {
            match catch_panic(|| (self.open)(&offer.description, &self.pool)) {
                Ok(writer) => self.writers.push((offer, writer)),
                Err(error) => {
                    self.peers.notify(format!("node {process} sends its rows through node 0: {}", error.message()))
                }
            }
        }
        let outputs = Vec::from_iter(self.writers.iter().flat_map(|(offer, _)| offer.outputs.iter().copied()));
        self.results.delegate(process, &outputs);
        self.results.set_held(false);
        outputs
    }

    /// Writes rows up to the next barrier, or up to the end. A request that comes meanwhile is put in `asked`, and then
    /// this waits for no more rows.
    ///
    /// The leader reaches a barrier, or the end, only after all this follower's lanes have. So when it asks from there,
    /// every earlier row is in the queue already, and only a failure of the job can keep one from being taken.
    fn write_rows(
        &mut self,
        requests: &Receiver<DelegationRequest>,
        asked: &mut Option<DelegationRequest>,
    ) -> Result<()> {
        loop {
            if asked.is_none() {
                *asked = requests.try_recv().ok();
            }
            let longest_wait = if asked.is_some() { Duration::ZERO } else { POLL_TIME };
            let delivery = match catch_panic(|| self.results.take(Instant::now() + longest_wait)) {
                Err(error) if self.results.failure().is_none() => return Err(self.fail(error)),
                delivery => delivery?,
            };
            match delivery {
                Delivery::Rows(output, lanes, ends_epoch) => {
                    let written = catch_panic(|| self.write(output, lanes, ends_epoch));
                    written.map_err(|error| self.fail(error))?
                }
                Delivery::Rejects(..) => return Err(self.fail(Error::internal("a follower has kept its rejects"))),
                Delivery::Barrier | Delivery::End => return Ok(()),
                Delivery::Nothing if asked.is_some() => {
                    return self.results.failure().map_or(Ok(()), |(_, error)| Err(error));
                }
                Delivery::Nothing => {}
            }
        }
    }

    /// Ends the job at once, since nothing takes this follower's rows any more. Returns the error that it ends with.
    fn fail(&self, error: Error) -> Error {
        let error = with_node(error, &self.peers);
        self.results.fail(FIRST_POSITION, error.clone());
        error
    }

    fn write(&mut self, output: usize, lanes: Vec<Vec<ResultBatch>>, ends_epoch: bool) -> Result<()> {
        let batches = merge(lanes, &self.pool)?;
        let accepted = self.writers.iter_mut().find(|(offer, _)| offer.outputs.contains(&output));
        let (_, writer) = accepted.ok_or_else(|| Error::internal("an output has no writer"))?;
        self.finishers[output].push(batches, ends_epoch)?.iter().try_for_each(|batch| writer.write(batch))
    }

    /// Finishes the parts of every sink, and keeps the steps that secure them until the leader asks for those.
    fn hand_over(&mut self) -> Result<Written> {
        let mut lists = vec![];
        for (offer, writer) in &mut self.writers {
            let Handover { parts, secure } = writer.hand_over().map_err(|error| with_node(error, &self.peers))?;
            self.unsecured.lock().insert(offer.name.clone(), secure);
            lists.push((offer.name.clone(), parts));
        }
        // The rows that were written after the last epoch had ended are not in the leader's metrics yet.
        self.counters.send_to_leader();
        let rows = Vec::from_iter(self.finishers.iter_mut().map(|finisher| std::mem::take(&mut finisher.passed)));
        Ok(Written { rows, parts: lists })
    }
}
