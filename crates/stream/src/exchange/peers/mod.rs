//! A job's processes, and what they say to each other beside the dataflow.
//!
//! The *leader* deals the partitions out, ends each epoch, takes the results and commits. The others *follow*. A word
//! from one process to another comes after all that it has said before.

mod adopt;
mod counts;
mod hear;

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, RecordBatch};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tailrace_common::wire::{self, Blob, Wire};
use tailrace_common::{Error, Result};
use tailrace_expr::{Body, ColumnarValue, Kernel};
use tailrace_plan::job::Job;
use tailrace_plan::source::Source;

pub use self::adopt::{Allotted, adopt};
pub use self::counts::{Counts, Unsent};
use crate::exchange::message::Receipt;
use crate::sink::queue::Key;
use crate::source::partition::Reading;
use crate::source::scheduler::{Seal, Standing};

#[derive(Serialize, Deserialize)]
pub enum Word {
    // From the leader.
    Seal(Seal),
    /// Partitions that have appeared, each with its index.
    Adopt(Vec<(usize, Allotted)>),
    /// Read no more.
    Stop,
    /// The reader has taken so many bytes: of a lane, or of rejects.
    Freed(Vec<(Option<usize>, usize)>),

    // From a follower.
    /// It would end this epoch.
    Urge(u64),
    /// It has stopped reading.
    Halted,
    /// Its partitions at a cut, each by its index.
    Cut(#[serde(with = "wire::json")] Vec<(usize, Reading)>),
    /// For a lane: an epoch, places, rows and their bytes.
    Piece(usize, u64, Vec<i64>, Wire<RecordBatch>, usize),
    Mark(usize, Option<u64>),
    /// For an epoch and an input.
    Reject(u64, usize, Blob),
    Counts(Counts),
    Notice(String),

    // From either.
    /// Partitions that have moved, each by its index.
    News(Vec<(usize, Standing)>),
    Fail(Key, Error),
    Taken(Receipt),
    Ask(u64, Question),
    Answer(u64, Result<Blob>),
}

#[derive(Serialize, Deserialize)]
pub enum Question {
    /// The values of a kernel that only the leader has, for arguments of so many rows. Each says whether it is a constant.
    Call(usize, Vec<(Wire<ArrayRef>, bool)>, usize),
    /// What the follower has made of the cut, with segments from this number on.
    Write(u64),
}

/// Makes a source of its description.
pub type Connect = fn(&[u8]) -> Result<Arc<dyn Source>>;

/// One process's way to the others of a job.
pub struct Crew {
    pub(crate) process: usize,
    pub(crate) processes: usize,
    send: Box<dyn Fn(usize, Vec<u8>) + Send + Sync>,
    connect: Connect,
    questions: Mutex<Questions>,
    kernels: OnceLock<Vec<Kernel>>,
}

#[derive(Default)]
struct Questions {
    last: u64,
    open: HashMap<u64, SyncSender<Result<Blob>>>,
    is_closed: bool,
}

/// The answer to a question, once it has come.
pub struct Awaited(Receiver<Result<Blob>>);

impl Awaited {
    pub fn wait<T: DeserializeOwned>(self) -> Result<T> {
        wire::unpack(&self.0.recv().unwrap_or_else(|_| Err(Error::interrupted()))?)
    }
}

impl Crew {
    /// For one of so many processes. `send` has another [`hear`](crate::Execution::hear) some bytes, and never waits.
    pub fn new(
        (process, processes): (usize, usize),
        connect: Connect,
        send: impl Fn(usize, Vec<u8>) + Send + Sync + 'static,
    ) -> Arc<Crew> {
        let (questions, kernels) = Default::default();
        Arc::new(Crew { process, processes, send: Box::new(send), connect, questions, kernels })
    }

    /// For a job that one process runs.
    pub fn alone() -> Arc<Crew> {
        Crew::new((0, 1), |_| Err(Error::internal("a lone process is given a table")), |_, _| {})
    }

    /// Tells the user something, by way of the leader.
    pub fn notify(&self, warning: String) {
        self.say(0, &Word::Notice(warning));
    }

    /// Says that the leader will answer no more.
    pub fn disband(&self) {
        *self.questions.lock() = Questions { is_closed: true, ..Questions::default() };
    }

    pub(crate) fn follows(&self) -> bool {
        self.process > 0
    }

    pub(crate) fn is_alone(&self) -> bool {
        self.processes == 1
    }

    pub(crate) fn say(&self, to: usize, word: &Word) {
        self.say_to(to..to + 1, word);
    }

    /// The leader tells every follower, and a follower the leader.
    pub(crate) fn tell(&self, word: &Word) {
        self.say_to(if self.follows() { 0..1 } else { 1..self.processes }, word);
    }

    /// What cannot be packed fails the job instead.
    fn say_to(&self, processes: std::ops::Range<usize>, word: &Word) {
        let Some(last) = processes.clone().next_back() else { return };
        let bytes = wire::pack(word).or_else(|error| wire::pack(&Word::Fail((0, i64::MIN), error))).unwrap_or_default();
        (processes.start..last).for_each(|to| (self.send)(to, bytes.clone()));
        (self.send)(last, bytes);
    }

    pub(crate) fn ask(&self, process: usize, question: Question) -> Awaited {
        let ((sender, receiver), mut questions) = (sync_channel(1), self.questions.lock());
        if !questions.is_closed {
            questions.last += 1;
            let number = questions.last;
            questions.open.insert(number, sender);
            drop(questions);
            self.say(process, &Word::Ask(number, question));
        }
        Awaited(receiver)
    }

    /// Has followers ask the leader for the values of the kernels that only it can run.
    pub(crate) fn share_kernels(self: &Arc<Self>, job: &mut Job) {
        if !self.follows() {
            self.kernels.get_or_init(|| job.local_kernels().map(|kernel| kernel.clone()).collect());
            return;
        }
        for (index, kernel) in job.local_kernels().enumerate() {
            let crew = self.clone();
            kernel.body = Body::local(move |args, rows| {
                let portable = |arg: &ColumnarValue| match arg {
                    ColumnarValue::Array(values) => Ok((Wire(values.clone()), false)),
                    ColumnarValue::Scalar(value) => Ok((Wire(value.to_array().map_err(Error::internal)?), true)),
                };
                let question = Question::Call(index, args.iter().map(portable).collect::<Result<_>>()?, rows);
                crew.ask(0, question).wait().map(|Wire(values)| values)
            });
        }
    }
}
