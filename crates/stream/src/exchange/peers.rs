//! A job's processes, and the control messages that they send each other beside the dataflow.
//!
//! The *leader*, process 0, assigns the partitions, ends each epoch, takes the results and commits. The others are
//! *followers*. Messages from one process to another arrive in the order that they were sent. Each part of a job
//! defines its own [`JobMessage`], and a [`Topic`] says which part a message is for.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, OnceLock};

use arrow::array::ArrayRef;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tailrace_common::panics::catch_panic;
use tailrace_common::wire::{self, Blob, Wire};
use tailrace_common::{Error, Result};
use tailrace_expr::{Body, ColumnarValue, Kernel, ScalarValue};
use tailrace_plan::job::Job;
use tailrace_plan::source::{Notify, Source};

use crate::progress::{FIRST_POSITION, Position};

/// The part of a job that a control message is for.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Topic {
    Peers,
    Failure,
    Scheduler,
    Results,
    Counters,
    Exchange,
    Checkpoint,
    Delegation,
}

impl Topic {
    /// Returns the topic of a packed message, which is its first field.
    pub fn of(bytes: &[u8]) -> Result<Topic> {
        wire::unpack(bytes)
    }
}

/// A message from a part of a job to the same part in another process.
pub trait JobMessage: Serialize + DeserializeOwned {
    /// The topic that messages of this type are sent under. No other type has it.
    const TOPIC: Topic;

    /// Returns the message with its topic, as bytes.
    fn pack(&self) -> Result<Vec<u8>> {
        wire::pack(&(Self::TOPIC, self))
    }

    /// Returns the message that [`JobMessage::pack`] packed.
    fn unpack(bytes: &[u8]) -> Result<Self> {
        wire::unpack(bytes).map(|(_, message): (Topic, Self)| message)
    }
}

/// Says that the job has failed, after the results up to a position.
#[derive(Serialize, Deserialize)]
pub struct Failure(pub Position, pub Error);

impl JobMessage for Failure {
    const TOPIC: Topic = Topic::Failure;
}

/// The messages that [`Peers`] handles itself.
#[derive(Serialize, Deserialize)]
pub enum PeerMessage {
    /// From a follower: a warning for the user.
    Notice(String),
    /// From a follower: a request to run a kernel that only the leader has. Each argument says whether it is a
    /// constant.
    Call { request: u64, kernel: usize, args: Vec<(Wire<ArrayRef>, bool)>, rows: usize },
    /// The packed response to a request.
    Response(u64, Result<Blob>),
}

impl JobMessage for PeerMessage {
    const TOPIC: Topic = Topic::Peers;
}

/// Makes a source from its description.
pub type Connect = fn(&[u8]) -> Result<Arc<dyn Source>>;

/// One process's links to the other processes of a job.
pub struct Peers {
    pub(crate) process: usize,
    pub(crate) processes: usize,
    pub(crate) connect: Connect,
    send: Box<dyn Fn(usize, Vec<u8>) + Send + Sync>,
    requests: Mutex<Requests>,
    /// On the leader, the kernels that followers may ask it to run.
    kernels: OnceLock<Vec<Kernel>>,
}

/// The requests that wait for a response, by their numbers.
#[derive(Default)]
struct Requests {
    last: u64,
    open: HashMap<u64, SyncSender<Result<Blob>>>,
    is_closed: bool,
}

/// The response to a request that has been sent.
pub struct PendingResponse(Receiver<Result<Blob>>);

impl PendingResponse {
    /// Blocks until the response has come, or until [`Peers::close`] is called.
    pub fn wait<T: DeserializeOwned>(self) -> Result<T> {
        wire::unpack(&self.0.recv().unwrap_or_else(|_| Err(Error::interrupted()))?)
    }
}

impl Peers {
    /// Returns the links of process number `process` of `processes`. `send` must pass some bytes to
    /// [`Execution::receive`](crate::Execution::receive) in another process, and must never wait.
    pub fn new(
        (process, processes): (usize, usize),
        connect: Connect,
        send: impl Fn(usize, Vec<u8>) + Send + Sync + 'static,
    ) -> Arc<Peers> {
        let send = Box::new(send);
        Arc::new(Peers { process, processes, connect, send, requests: Mutex::default(), kernels: OnceLock::new() })
    }

    /// Returns the links of a job that runs in one process.
    pub fn none() -> Arc<Peers> {
        Peers::new((0, 1), |_| Err(Error::internal("a lone process is given a table")), |_, _| {})
    }

    /// Sends a warning to the user, by way of the leader.
    pub fn notify(&self, warning: String) {
        self.send_to(0, &PeerMessage::Notice(warning));
    }

    /// Fails all open and future requests, since the leader will respond no more.
    pub fn close(&self) {
        *self.requests.lock() = Requests { is_closed: true, ..Requests::default() };
    }

    pub(crate) fn is_follower(&self) -> bool {
        self.process > 0
    }

    pub(crate) fn is_alone(&self) -> bool {
        self.processes == 1
    }

    pub(crate) fn send_to(&self, process: usize, message: &impl JobMessage) {
        self.send_to_each(process..process + 1, message);
    }

    /// Sends a message from the leader to every follower, or from a follower to the leader.
    pub(crate) fn announce(&self, message: &impl JobMessage) {
        self.send_to_each(if self.is_follower() { 0..1 } else { 1..self.processes }, message);
    }

    /// Sends a message to some processes. If it cannot be packed, they get a failure instead.
    fn send_to_each(&self, processes: Range<usize>, message: &impl JobMessage) {
        let Some(last) = processes.clone().next_back() else { return };
        let bytes = message.pack().or_else(|error| Failure(FIRST_POSITION, error).pack()).unwrap_or_default();
        (processes.start..last).for_each(|process| (self.send)(process, bytes.clone()));
        (self.send)(last, bytes);
    }

    /// Sends the message that `message` makes of a new request number. Its receiver must call [`Peers::respond`].
    pub(crate) fn request<M: JobMessage>(&self, process: usize, message: impl FnOnce(u64) -> M) -> PendingResponse {
        let (sender, receiver) = sync_channel(1);
        let mut requests = self.requests.lock();
        if !requests.is_closed {
            requests.last += 1;
            let request = requests.last;
            requests.open.insert(request, sender);
            drop(requests);
            self.send_to(process, &message(request));
        }
        PendingResponse(receiver)
    }

    /// Responds to a request of another process with the outcome of `compute`.
    pub(crate) fn respond<T: Serialize>(&self, process: usize, request: u64, compute: impl FnOnce() -> Result<T>) {
        let response = catch_panic(|| wire::pack(&compute()?));
        self.send_to(process, &PeerMessage::Response(request, response.map(Into::into)));
    }

    /// Handles a message from another process. Warnings go to `notify`.
    pub(crate) fn receive(&self, from: usize, message: PeerMessage, notify: &Notify) {
        match message {
            PeerMessage::Notice(warning) => notify(warning),
            PeerMessage::Call { request, kernel, args, rows } => {
                self.respond(from, request, || self.run_kernel(kernel, args, rows).map(Wire))
            }
            PeerMessage::Response(request, response) => {
                if let Some(sender) = self.requests.lock().open.remove(&request) {
                    // This fails only if the response is no longer awaited.
                    let _ = sender.send(response);
                }
            }
        }
    }

    /// Makes followers ask the leader for the results of the kernels that only the leader can run.
    pub(crate) fn share_kernels(self: &Arc<Self>, job: &mut Job) {
        if !self.is_follower() {
            self.kernels.get_or_init(|| job.local_kernels().map(|kernel| kernel.clone()).collect());
            return;
        }
        for (index, kernel) in job.local_kernels().enumerate() {
            let peers = self.clone();
            kernel.body = Body::local(move |args, rows| {
                let portable = |arg: &ColumnarValue| match arg {
                    ColumnarValue::Array(values) => Ok((Wire(values.clone()), false)),
                    ColumnarValue::Scalar(value) => Ok((Wire(value.to_array().map_err(Error::internal)?), true)),
                };
                let args = args.iter().map(portable).collect::<Result<_>>()?;
                let response = peers.request(0, |request| PeerMessage::Call { request, kernel: index, args, rows });
                response.wait().map(|Wire(values)| values)
            });
        }
    }

    fn run_kernel(&self, kernel: usize, args: Vec<(Wire<ArrayRef>, bool)>, rows: usize) -> Result<ArrayRef> {
        let value = |(Wire(values), is_constant): (Wire<ArrayRef>, bool)| match is_constant {
            true => ScalarValue::try_from_array(&values, 0).map(ColumnarValue::Scalar).map_err(Error::internal),
            false => Ok(ColumnarValue::Array(values)),
        };
        let kernel = self.kernels.get().and_then(|all| all.get(kernel));
        let args = args.into_iter().map(value).collect::<Result<Vec<_>>>()?;
        kernel.ok_or_else(|| Error::internal("a function is not in this process"))?.run(&args, rows)
    }
}
