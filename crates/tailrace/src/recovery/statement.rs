//! Connects a running statement with its records in the state folder.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tailrace_common::{Error, Result};
use tailrace_plan::node::{Node, Plan};
use tailrace_plan::settings::Settings;
use tailrace_plan::source::Notify;
use tailrace_sql::{Creation, Located};
use tailrace_storage::Edit;

use super::record::{StoredSettings, creates_temporary};
use super::{CheckpointStore, EntryRecord, JobRecord, ScriptProgress, StateFolder, StoredStatement, checkpoint};

impl StateFolder {
    pub(super) fn unrestored_by_ids(&self, ids: &[String]) -> Option<EntryRecord> {
        let unrestored = self.unrestored.lock();
        unrestored
            .values()
            .map(|(record, _)| record)
            .find(|record| !ids.is_empty() && record.definition.ids == ids)
            .cloned()
    }

    /// Returns true if a `rejects` file has rows of statements that will not run again.
    pub fn has_rejects(&self, path: &Path) -> Result<bool> {
        Ok(self.store.get::<bool>(&rejects_key(path))?.is_some())
    }
}

fn rejects_key(path: &Path) -> String {
    format!("rejects/{}", path.display())
}

/// A statement of an engine that has a state folder.
pub struct DurableStatement {
    pub state: Arc<StateFolder>,
    definition: Mutex<StoredStatement>,
    has_parameters: bool,
    progress: Option<Arc<ScriptProgress>>,
    is_in_transaction: bool,
    /// The number of the stored entry or job, if the statement is being restored.
    pub restored_number: Option<u64>,
    /// Whether the statement reads input that a later run would not get again, such as a pipe. It is then never
    /// recorded as finished.
    is_repeated: AtomicBool,
    /// The edits that record the `rejects` files which the statement has opened.
    rejects: Mutex<Vec<Edit>>,
}

impl DurableStatement {
    pub fn new(
        state: &Arc<StateFolder>,
        sql: &str,
        located: &Located,
        settings: &Settings,
        is_clients: bool,
    ) -> DurableStatement {
        let definition = StoredStatement {
            sql: sql.into(),
            has_secret: located.has_secret,
            uses_temporary: false,
            is_clients,
            settings: StoredSettings::of(settings),
            widths: Default::default(),
            ids: vec![],
            script: None,
            resolution: Default::default(),
        };
        DurableStatement { has_parameters: located.has_parameters, ..DurableStatement::of(state, definition, None) }
    }

    pub fn of(state: &Arc<StateFolder>, definition: StoredStatement, restored_number: Option<u64>) -> DurableStatement {
        let state = state.clone();
        let definition = definition.into();
        let (is_repeated, rejects) = Default::default();
        DurableStatement {
            state,
            definition,
            has_parameters: false,
            progress: None,
            is_in_transaction: false,
            restored_number,
            is_repeated,
            rejects,
        }
    }

    /// Makes the statement part of a script, in which it has `ids`. A `COMMIT` has no ids, and records the statements
    /// before it as finished.
    pub fn within(
        mut self,
        progress: &Arc<ScriptProgress>,
        ids: Vec<String>,
        is_in_transaction: bool,
    ) -> Result<DurableStatement> {
        let jobs = self.state.jobs()?;
        let job =
            progress.matching_job(&jobs, &ids, true).map(|job| job.definition.clone()).filter(|job| job.ids == ids);
        let entry = self.state.unrestored_by_ids(&ids).map(|record| record.definition);
        // An entry that several scripts define alike stays with the first.
        let script = entry.as_ref().and_then(|entry| entry.script.clone()).unwrap_or_else(|| progress.key().into());
        let earlier = job.or(entry);
        let definition = self.definition.get_mut();
        definition.settings.revision = earlier.as_ref().unwrap_or(definition).settings.revision;
        (definition.script, definition.resolution) = (Some(script), progress.resolution(&ids));
        (definition.ids, definition.widths) = (ids, earlier.map(|earlier| earlier.widths).unwrap_or_default());
        Ok(DurableStatement { progress: Some(progress.clone()), is_in_transaction, ..self })
    }

    pub fn is_in_script(&self) -> bool {
        self.progress.is_some() && !self.state.is_embedded
    }

    /// Returns true if a later run of the same script or program can recognise the statement.
    pub fn is_resumable(&self) -> bool {
        self.progress.is_some()
    }

    /// Returns how many of a table's columns the statement sees. Those are the columns that the table had when the
    /// statement first ran.
    pub fn width(&self, name: &str, now: usize) -> usize {
        now.min(*self.definition.lock().widths.entry(name.to_lowercase()).or_insert(now))
    }

    /// Fails if the statement could not be run again from its stored text.
    pub fn refuse_unstorable(&self) -> Result<()> {
        if self.has_parameters {
            return Err(Error::query("a statement that is kept in the state folder can have no parameters")
                .hint("write the values out"));
        }
        if self.definition.lock().has_secret && self.progress.is_none() {
            return Err(Error::query("the statement spells out a secret, and the state folder keeps none").hint(
                "put it in the operator's script; or, as the operator, write '{{ NAME }}' and set that variable",
            ));
        }
        if self.definition.lock().uses_temporary && self.progress.is_none() {
            return Err(Error::query("the job uses a temporary table or view, so it could not go on after a restart")
                .hint("create that without TEMPORARY")
                .coded("0A000"));
        }
        Ok(())
    }

    pub fn definition(&self) -> StoredStatement {
        self.definition.lock().clone()
    }

    /// Notes whether the statement's queries read a pipe, in which case every run repeats it.
    pub fn note_plans(&self, plans: &[Plan]) {
        let is_pipe = |plan: &Plan| matches!(&plan.node, Node::Scan(table, _) if table.source.is_outside() && !table.source.is_repeatable());
        self.is_repeated.store(plans.iter().any(|plan| plan.any(&is_pipe)), Relaxed);
    }

    /// Notes that the statement uses a temporary entry.
    pub fn note_temporary(&self) {
        self.definition.lock().uses_temporary = true;
    }

    /// Returns true if an earlier run of a script has stored a temporary entry of this name, as the first release did.
    pub fn has_stored_temporary(&self, name: &str) -> bool {
        let is_temporary = |(record, _): &(EntryRecord, _)| {
            !record.has_rows && !record.definition.ids.is_empty() && creates_temporary(&record.definition.sql)
        };
        self.progress.is_some() && self.state.unrestored.lock().get(&name.to_lowercase()).is_some_and(is_temporary)
    }

    pub fn note_rejects(&self, path: &Path) -> Result<()> {
        self.rejects.lock().push(Edit::put(&rejects_key(path), &true, vec![])?);
        Ok(())
    }

    /// Returns the edits that record the statement as finished. They must be committed together with its effect.
    pub fn completion_edits(&self) -> Result<Vec<Edit>> {
        let ids = self.definition().ids;
        let mut edits = self.first_edits()?;
        let is_new = !self.is_repeated.load(Relaxed) && (ids.is_empty() || !self.is_recorded());
        if let Some(progress) = self.progress.as_ref().filter(|_| self.is_in_script() && is_new) {
            edits.extend(progress.completion(&ids, !self.is_in_transaction)?);
        }
        Ok(edits)
    }

    /// Returns the edits that must be in the statement's first commit.
    fn first_edits(&self) -> Result<Vec<Edit>> {
        let script = self.progress.as_ref().map(|progress| progress.script_edit()).transpose()?;
        Ok(self.rejects.lock().iter().cloned().chain(script.flatten()).collect())
    }

    /// Tells the script that the statement has run. `was_recorded` is what [`DurableStatement::is_recorded`] returned
    /// before it ran.
    pub fn conclude(&self, was_recorded: bool) {
        if let Some(progress) = self.progress.as_ref().filter(|_| !was_recorded && !self.is_repeated.load(Relaxed)) {
            progress.conclude(self.definition().ids, self.is_recorded() && !self.is_in_transaction);
        }
    }

    pub fn is_recorded(&self) -> bool {
        self.progress
            .as_ref()
            .is_some_and(|progress| self.definition.lock().ids.iter().all(|id| progress.is_finished(id)))
    }

    /// Returns the unrestored entry that a `CREATE` takes over: the one that it made in an earlier run, or that of a
    /// statement which it is an edit of.
    pub fn predecessor(&self, name: &str, replace: Option<bool>, what: &Creation) -> Result<Option<EntryRecord>> {
        let Some(progress) = &self.progress else { return Ok(None) };
        let named = self.state.unrestored.lock().get(&name.to_lowercase()).map(|(record, _)| record.clone());
        Ok(match (self.state.unrestored_by_ids(&self.definition().ids), named) {
            (None, Some(named)) if replace != Some(false) && progress.replaces(&named, what)? => Some(named),
            (same, _) => same.filter(|record| !record.has_rows),
        })
    }

    /// Returns the stored job that the statement resumes, if there is one.
    pub fn job(&self, targets: &[String], is_background: bool) -> Result<Option<JobRecord>> {
        let mut jobs = self.state.jobs()?;
        let ids = self.definition().ids;
        jobs.retain(|job| !self.state.owners.lock().running.contains(&job.number));
        let found = match &self.progress {
            Some(progress) => progress
                .matching_job(&jobs, &ids, is_background)
                .or_else(|| progress.edited_job(&jobs, &ids, targets, is_background)),
            None => jobs.iter().find(|job| Some(job.number) == self.restored_number),
        };
        Ok(found.cloned())
    }

    /// Opens the store for the statement's checkpoints, which is that of the `earlier` job if there is one. `id` is the
    /// id of a background job.
    pub fn checkpoints(
        &self,
        earlier: Option<JobRecord>,
        id: Option<u64>,
        (targets, results): (Vec<String>, Vec<String>),
        notify: &Notify,
    ) -> Result<CheckpointStore> {
        if id.is_some() && self.restored_number.is_none() {
            self.refuse_unstorable()?;
        }
        let owner = self.state.owner(earlier.map(|job| job.number));

        let record = JobRecord { number: owner.number, id, targets, definition: self.definition() };
        let mut checkpoints = CheckpointStore::open(owner, checkpoint::CheckpointKind::Results)?;
        self.state.owners.lock().running.insert(record.number);
        checkpoints.expect(results, record.definition.settings.revision == 0, &self.state.durability(None), notify)?;
        checkpoints.edits.push(Edit::put(&JobRecord::key(record.number), &record, vec![])?);
        Ok(checkpoints)
    }

    /// Returns the edits to commit with the statement's first checkpoint. The statement of a background job is finished
    /// once the job has started.
    pub fn first_checkpoint_edits(&self, is_background: bool) -> Result<Vec<Edit>> {
        if is_background { self.completion_edits() } else { self.first_edits() }
    }
}
