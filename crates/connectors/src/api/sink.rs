//! Where results go. A sink commits in two phases, between which a checkpoint is stored.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::SystemTime;

use arrow::array::RecordBatch;
use arrow::datatypes::{Fields, SchemaRef};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tailrace_common::{Error, Result};
use tailrace_plan::source::Notify;

use crate::api::{Options, Roles};

/// What becomes of a file that is already there, unless the options say.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WriteMode {
    /// It is replaced, once the new one is whole.
    Replace,
    /// It gets more rows.
    Append,
}

/// What a sink is told of what it writes.
pub struct Writing<'a> {
    /// Its table's.
    pub options: &'a Options,
    /// Its columns. A batch of a changelog has `op` before them.
    pub schema: SchemaRef,
    /// That of `COPY TO`, or of `INSERT`.
    pub mode: WriteMode,
    /// Whether its rows never end.
    pub is_unbounded: bool,
    /// If its job's state is kept.
    pub resumable: Option<Resumable>,
    /// Tells the user something.
    pub notify: Notify,
    /// How many threads may encode its rows.
    pub threads: usize,
    /// Says that the user would have it stop.
    pub interrupt: Arc<AtomicBool>,
}

/// What lets a sink carry on in a later run.
pub struct Resumable {
    /// Letters, digits and dashes that are its own in every run, and no other sink's.
    pub id: String,
    /// What it gave the checkpoint that the job carries on from.
    pub saved: Option<Saved>,
    /// Whether it may go on though its target has rows from after that checkpoint, which it then writes again.
    pub may_repeat: bool,
}

impl Resumable {
    /// For a sink that has had no earlier run.
    pub fn fresh() -> Resumable {
        Resumable { id: format!("{:016x}", random_number()), saved: None, may_repeat: false }
    }
}

/// A number that no other run or sink draws.
pub fn random_number() -> u64 {
    RandomState::new().hash_one(SystemTime::now())
}

/// A sink's part of a checkpoint.
#[derive(Clone, Default)]
pub struct Saved {
    /// What it needs to complete its commit, and to go on from there.
    pub value: Value,
    /// Rows that it needs as well, until the commit is known to be complete.
    pub rows: Vec<RecordBatch>,
}

/// When a sink commits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    /// More may follow.
    Checkpoint,
    /// More may follow in a later run.
    Stop,
    /// Nothing follows.
    End,
}

type Phase = Box<dyn FnOnce() -> Result<()> + Send>;

/// A commit, whose phases may run on another thread while the sink takes more rows.
pub struct Prepared {
    /// What the checkpoint is to hold.
    pub saved: Saved,
    /// Before the checkpoint is stored: makes sure that the rows will not be lost.
    pub secure: Phase,
    /// After that: makes them visible. If this is cut short, the next run completes it.
    pub commit: Phase,
}

/// Something that is being written. What is not committed when it is dropped never will be.
pub trait Sink: Send {
    /// Adds rows.
    fn write(&mut self, batch: &RecordBatch) -> Result<()>;

    /// Says that the rows so far stand for one instant.
    fn settle(&mut self) -> Result<()> {
        Ok(())
    }

    /// Whether it should commit soon, and not wait for the next checkpoint.
    fn is_due(&self) -> bool {
        false
    }

    /// Whether it holds so much that it should get no more until the commit under way has ended.
    fn is_full(&self) -> bool {
        false
    }

    /// Whether it can commit before its end.
    fn can_pause(&self) -> bool {
        true
    }

    /// Begins to commit the rows so far. The commit before has ended.
    fn prepare(&mut self, moment: Moment) -> Result<Prepared>;
}

impl Writing<'_> {
    /// The value that it saved, if it carries on.
    pub(crate) fn saved<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let saved = self.resumable.as_ref().and_then(|own| own.saved.as_ref());
        let unfit = |_| Error::query("the stored state is of another kind of sink").hint("change the table back");
        saved.map(|saved| T::deserialize(&saved.value).map_err(unfit)).transpose()
    }

    /// The rows that it saved, if they may not have been delivered.
    pub(crate) fn pending(&self) -> &[RecordBatch] {
        self.resumable.as_ref().and_then(|own| own.saved.as_ref()).map_or(&[], |saved| &saved.rows)
    }

    /// Reports that `target` has rows from after the checkpoint, as it does when an older copy of the state folder is
    /// resumed. That is an error, unless the user has allowed those rows to be written again.
    pub(crate) fn allow_repeats(&self, target: &str) -> Result<()> {
        let problem = format!("{target} has rows that were written after this state folder's last checkpoint");
        if !self.resumable.as_ref().is_some_and(|resumable| resumable.may_repeat) {
            return Err(Error::query(problem).hint(
                "resume from the newest copy of the folder, or give --allow-non-restored-state to write them again",
            ));
        }
        (self.notify)(format!("{problem}; they are written again"));
        Ok(())
    }

    /// Its [`Resumable::id`], or else one for this run.
    pub(crate) fn id(&self) -> String {
        self.resumable.as_ref().map_or_else(|| Resumable::fresh().id, |own| own.id.clone())
    }
}

impl Roles {
    /// Where the columns of `PRIMARY KEY` stand among those that are written.
    pub fn key_columns(&self, fields: &Fields) -> Result<Vec<usize>> {
        let position = |name: &String| {
            let unknown = || Error::query(format!("the key's \"{name}\" is no stored column")).near(name);
            crate::api::find_field(fields, name).ok_or_else(unknown)
        };
        self.key.iter().map(position).collect()
    }
}
