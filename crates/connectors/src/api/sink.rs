//! The interface of sinks. A sink commits in two phases, between which a checkpoint is stored.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::SystemTime;

use arrow::array::RecordBatch;
use arrow::datatypes::{Fields, SchemaRef};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tailrace_common::tasks::TaskPool;
use tailrace_common::{Error, Result};
use tailrace_plan::sink::Handover;
use tailrace_plan::source::Notify;

use crate::api::{Options, Roles};

/// What becomes of a file that is already there, unless the options say.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WriteMode {
    /// The file is replaced, once the new one is whole.
    Replace,
    /// Rows are added to the file.
    Append,
}

/// What a sink is told when it is opened.
pub struct Writing<'a> {
    /// The options of the table that is written.
    pub options: &'a Options,
    /// The columns that are written. A batch of a changelog has the column `op` before them.
    pub schema: SchemaRef,
    /// `Replace` for `COPY TO`, and `Append` for `INSERT`.
    pub mode: WriteMode,
    /// True if the rows never end.
    pub is_unbounded: bool,
    /// Present if the job's state is kept, so that a later run may resume it.
    pub resumable: Option<Resumable>,
    /// Where the sink's warnings go.
    pub notify: Notify,
    /// The workers, which may encode the rows.
    pub pool: TaskPool,
    /// This is set when the user asks the job to stop.
    pub interrupt: Arc<AtomicBool>,
}

/// What a sink needs to resume in a later run.
pub struct Resumable {
    /// An id of letters, digits and dashes. It is the same in every run, and no other sink has it.
    pub id: String,
    /// The sink's part of the checkpoint that the job resumes from.
    pub saved: Option<Saved>,
    /// True if the sink may go on even though its target has rows from after that checkpoint. It then writes those
    /// again.
    pub may_repeat: bool,
}

impl Resumable {
    /// Returns a new id, for a sink that has had no earlier run.
    pub fn fresh() -> Resumable {
        Resumable { id: format!("{:016x}", random_number()), saved: None, may_repeat: false }
    }
}

/// Returns a number that no other run or sink draws.
pub fn random_number() -> u64 {
    RandomState::new().hash_one(SystemTime::now())
}

/// A sink's part of a checkpoint.
#[derive(Clone, Default)]
pub struct Saved {
    /// What the sink needs to complete its commit, and to go on from there.
    pub value: Value,
    /// Rows that the sink needs too, until the commit is known to be complete.
    pub rows: Vec<RecordBatch>,
}

/// The reason for a commit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    /// The job takes a checkpoint, and more rows may follow.
    Checkpoint,
    /// The job stops, and more rows may follow in a later run.
    Stop,
    /// The job has ended, and no row follows.
    End,
}

type Phase = Box<dyn FnOnce() -> Result<()> + Send>;

/// A commit, whose phases may run on another thread while the sink takes more rows.
pub struct Prepared {
    /// What the checkpoint is to hold.
    pub saved: Saved,
    /// Runs before the checkpoint is stored, and makes sure that the rows will not be lost.
    pub secure: Phase,
    /// Runs after the checkpoint is stored, and makes the rows visible. If it is cut short, the next run completes it.
    pub commit: Phase,
}

/// A sink's offer to let the followers of a cluster write parts of their own.
pub struct Offer {
    /// What a follower gives to [`open_part_writer`](crate::open_part_writer).
    pub description: Vec<u8>,
    /// Runs after every follower has answered, and removes what they have recognised the target by.
    pub withdraw: Phase,
}

/// A target that is being written. Rows that are not committed when the sink is dropped never will be.
pub trait Sink: Send {
    /// Adds rows.
    fn write(&mut self, batch: &RecordBatch) -> Result<()>;

    /// Tells the sink that the rows so far are a consistent state of the result, which it may deliver.
    fn settle(&mut self) -> Result<()> {
        Ok(())
    }

    /// Returns true if the sink should commit soon, and not wait for the next checkpoint.
    fn is_due(&self) -> bool {
        false
    }

    /// Returns true if the sink holds so much that it should get no more rows until the current commit has ended.
    fn is_full(&self) -> bool {
        false
    }

    /// Returns true if the sink can commit before its last row.
    fn can_pause(&self) -> bool {
        true
    }

    /// Returns an offer to followers, if the target can be written in parts. It is called at most once, before any row
    /// is written and after the job's first checkpoint, so that a later run can remove what the followers leave.
    fn offer(&mut self) -> Result<Option<Offer>> {
        Ok(None)
    }

    /// Adds a follower's parts to the next commit.
    fn adopt(&mut self, _: Handover) -> Result<()> {
        Err(Error::internal("a sink that has made no offer is given parts"))
    }

    /// Begins to commit the rows so far. It is not called until the previous commit has ended.
    fn prepare(&mut self, moment: Moment) -> Result<Prepared>;
}

impl Writing<'_> {
    /// Returns the value that the sink saved in the checkpoint, if the job resumes.
    pub(crate) fn saved<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let saved = self.resumable.as_ref().and_then(|resumable| resumable.saved.as_ref());
        let unfit = |_| Error::query("the stored state is of another kind of sink").hint("change the table back");
        saved.map(|saved| T::deserialize(&saved.value).map_err(unfit)).transpose()
    }

    /// Returns the rows that the sink saved in the checkpoint, which may not have been delivered.
    pub(crate) fn pending(&self) -> &[RecordBatch] {
        self.resumable.as_ref().and_then(|resumable| resumable.saved.as_ref()).map_or(&[], |saved| &saved.rows)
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

    /// Returns the sink's [`Resumable::id`], or a new id if the job keeps no state.
    pub(crate) fn id(&self) -> String {
        self.resumable.as_ref().map_or_else(|| Resumable::fresh().id, |resumable| resumable.id.clone())
    }
}

impl Roles {
    /// Returns the positions in `fields` of the columns of `PRIMARY KEY`.
    pub fn key_columns(&self, fields: &Fields) -> Result<Vec<usize>> {
        let position = |name: &String| {
            let unknown = || Error::query(format!("the key's \"{name}\" is no stored column")).near(name);
            crate::api::find_field(fields, name).ok_or_else(unknown)
        };
        self.key.iter().map(position).collect()
    }
}
