//! Stores and loads the latest checkpoint of a job.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tailrace_common::{Error, Result, types};
use tailrace_connectors::{Resumable, Saved};
use tailrace_plan::node::{Node, Plan};
use tailrace_plan::source::Notify;
use tailrace_storage::{Edit, Store};
use tailrace_stream::{Checkpoint, Durability, Manifest};

use super::Owner;

const PENDING: &str = "pending";

/// An owner may have a checkpoint of each kind.
#[derive(Clone, Copy)]
pub enum CheckpointKind {
    /// The checkpoint of the job that gives a statement's results, with its sinks.
    Results,
    /// The checkpoint of the job that feeds views.
    Feeds,
}

impl CheckpointKind {
    pub fn name(self) -> &'static str {
        NAMES[self as usize]
    }

    fn key(self, owner: &Owner) -> String {
        owner.key(self.name())
    }

    pub fn is_stored(self, owner: &Owner) -> Result<bool> {
        Ok(owner.state.store.get::<IgnoredAny>(&self.key(owner))?.is_some())
    }
}

const NAMES: [&str; 2] = ["checkpoint", "feeds"];

#[derive(Default, Serialize, Deserialize)]
struct StoredCheckpoint {
    /// The job's state. It is absent if views give the results, and after the job's end.
    manifest: Option<Manifest>,
    /// The description of each result, which must stay the same. See [`results_of`].
    results: Vec<String>,
    /// Whether `results` describe the steps of today's planner. Those stored under revision 0 of SQL's rules have other
    /// steps.
    #[serde(default)]
    has_current_steps: bool,
    /// The id of each sink and what the sink has saved, by the sink's name.
    sinks: BTreeMap<String, (String, Value)>,
    /// The length of each `rejects` file at the checkpoint.
    rejects: BTreeMap<PathBuf, u64>,
    is_finished: bool,
}

/// Returns the manifest that is stored under `key`, if that is the key of a checkpoint.
pub fn stored_manifest(store: &Store, key: &str) -> Result<Option<Manifest>> {
    let is_checkpoint =
        super::owner_of(key).is_some() && key.rsplit('/').next().is_some_and(|name| NAMES.contains(&name));
    Ok(if is_checkpoint { store.get::<StoredCheckpoint>(key)?.and_then(|stored| stored.manifest) } else { None })
}

const STEP_SEPARATOR: &str = " of ";

/// Describes what must stay the same of rows that are kept across restarts: their types and, if they update, the steps
/// that compute them from the operator that updates.
pub fn results_of(name: &str, plan: &Plan) -> String {
    fn steps(plan: &Plan) -> Vec<String> {
        let names =
            Vec::from_iter((1..=plan.inputs.iter().map(|input| input.columns.len()).sum()).map(|at| format!("#{at}")));
        let top = match &plan.node {
            _ if !plan.updates() => return vec![],
            Node::Project(exprs) => vec![Vec::from_iter(exprs.iter().map(|expr| expr.show(&names))).join(", ")],
            Node::Filter(condition) => vec![format!("where {}", condition.show(&names))],
            _ => vec![],
        };
        top.into_iter().chain(plan.inputs.iter().flat_map(steps)).collect()
    }
    let columns = Vec::from_iter(plan.columns.iter().map(|column| types::name(&column.ty))).join(", ");
    [vec![format!("{name} ({columns})")], steps(plan)].concat().join(STEP_SEPARATOR)
}

pub struct CheckpointStore {
    pub owner: Owner,
    key: String,
    stored: StoredCheckpoint,
    /// Whether an earlier run has left a checkpoint.
    pub resumes: bool,
    /// Whether that run's results differ from this run's.
    pub has_other_results: bool,
    /// More edits to make in the next commit.
    pub edits: Vec<Edit>,
}

impl Drop for CheckpointStore {
    fn drop(&mut self) {
        if self.key == CheckpointKind::Results.key(&self.owner) {
            self.owner.state.owners.lock().running.remove(&self.owner.number);
        }
    }
}

impl CheckpointStore {
    pub fn open(owner: Owner, part: CheckpointKind) -> Result<CheckpointStore> {
        let key = part.key(&owner);
        let stored = owner.state.store.get::<StoredCheckpoint>(&key)?;
        Ok(CheckpointStore {
            owner,
            key,
            resumes: stored.is_some(),
            has_other_results: false,
            stored: stored.unwrap_or_default(),
            edits: vec![],
        })
    }

    /// Records the descriptions of this run's results. Fails if they differ from the stored ones, unless `durability`
    /// allows state to be dropped.
    pub fn expect(
        &mut self,
        results: Vec<String>,
        is_legacy: bool,
        durability: &Durability,
        notify: &Notify,
    ) -> Result<()> {
        let mut earlier = std::mem::replace(&mut self.stored.results, results.clone());
        if !std::mem::replace(&mut self.stored.has_current_steps, true) && is_legacy {
            // The statement is unchanged but its steps were described by another planner, so only the types are
            // compared.
            let types = |result: &String| result.split(STEP_SEPARATOR).next().map(String::from);
            for stored in &mut earlier {
                results
                    .iter()
                    .find(|result| types(result) == types(stored))
                    .inspect(|result| stored.clone_from(result));
            }
        }
        let gone = earlier
            .iter()
            .filter(|result| !results.contains(result))
            .map(|result| format!("the query no longer gives {result}"));
        let new = results
            .iter()
            .filter(|result| !earlier.contains(result))
            .map(|result| format!("the query now gives {result}"));
        let differences = Vec::from_iter(gone.chain(new).filter(|_| self.resumes));
        self.has_other_results = !differences.is_empty();
        durability.allow(differences, notify)
    }

    pub fn start_afresh(&mut self) {
        (self.stored.manifest, self.resumes) = (None, false);
    }

    pub fn durability(&self) -> Durability {
        self.owner.state.durability(self.stored.manifest.clone())
    }

    /// Returns true if the job has ended, so that at most its sinks' last commit is left to do.
    pub fn is_finished(&self) -> bool {
        self.stored.is_finished
    }

    pub fn sink(&mut self, name: &str) -> Result<Resumable> {
        let store = &self.owner.state.store;
        let Some((id, value)) = self.stored.sinks.get(name).cloned() else {
            let fresh = Resumable::fresh();
            self.stored.sinks.insert(name.into(), (fresh.id.clone(), Value::Null));
            return Ok(fresh);
        };
        let pending = store.get::<BTreeMap<String, u64>>(&self.owner.key(PENDING))?;
        let mut rows = vec![];
        if let Some(number) = pending.unwrap_or_default().get(name) {
            let mut segment = store.segments.read(*number)?;
            while let Some((true, batch)) = segment.read()? {
                rows.push(batch);
            }
        }
        Ok(Resumable { id, saved: Some(Saved { value, rows }), may_repeat: self.owner.state.may_drop })
    }

    /// Records the manifest that the job starts from, and cuts the given `rejects` files back to their stored lengths.
    pub fn begin(&mut self, manifest: Option<Manifest>, rejects: &[PathBuf], notify: &Notify) -> Result<()> {
        if self.resumes && self.stored.manifest.is_some() != manifest.is_some() {
            let (was, is) = if manifest.is_some() { ("views", "a job") } else { ("a job", "views") };
            self.owner.state.allow(format!("the query was run by {was}, and is now run by {is}"), notify)?;
        }
        self.stored.manifest = manifest;
        for (path, length) in self.stored.rejects.iter().filter(|(path, _)| rejects.contains(path)) {
            if path.metadata().is_ok_and(|file| file.is_file() && file.len() > *length) {
                let cut = File::options().write(true).open(path).and_then(|file| file.set_len(*length));
                cut.map_err(|error| Error::io(format!("write {}", path.display()), error))?;
            }
        }
        Ok(())
    }

    pub fn finish(&mut self) {
        (self.stored.manifest, self.stored.is_finished) = (None, true);
    }

    /// Writes the large parts of a checkpoint to segments, and returns the edits that commit it.
    pub fn write(
        &mut self,
        checkpoint: Option<&mut Checkpoint>,
        sinks: Vec<(String, Saved)>,
        rejects: BTreeMap<PathBuf, u64>,
    ) -> Result<Vec<Edit>> {
        let store = &self.owner.state.store;
        let mut pending = BTreeMap::new();
        if let Some((checkpoint, manifest)) = checkpoint.zip(self.stored.manifest.as_mut()) {
            checkpoint.write(store, manifest)?;
        }
        self.stored.sinks.retain(|name, _| sinks.iter().any(|(sink, _)| sink == name));
        for (name, Saved { value, rows }) in sinks {
            self.stored.sinks.entry(name.clone()).or_default().1 = value;
            if !rows.is_empty() {
                let mut segment = store.segments.write(store.number_segments(1)?)?;
                rows.iter().try_for_each(|batch| segment.push(&true, batch))?;
                pending.insert(name, segment.finish()?.0);
            }
        }
        for (path, _) in rejects.iter().filter(|(path, length)| self.stored.rejects.get(*path) != Some(length)) {
            let synced = File::open(path).and_then(|file| file.sync_data());
            synced.map_err(|error| Error::io(format!("write {}", path.display()), error))?;
        }
        self.stored.rejects = rejects;
        let segments = self.stored.manifest.as_ref().map_or(vec![], Manifest::segments);
        self.edits.push(Edit::put(&self.key, &self.stored, segments)?);
        if !pending.is_empty() {
            self.edits.push(Edit::put(&self.owner.key(PENDING), &pending, pending.values().copied().collect())?);
        } else if !self.stored.sinks.is_empty() {
            self.edits.push(Edit::remove(&self.owner.key(PENDING)));
        }
        Ok(std::mem::take(&mut self.edits))
    }

    /// Releases what is no longer needed once a checkpoint and its sinks have been committed.
    pub fn settle(&self) -> Result<()> {
        if let Some(manifest) = &self.stored.manifest {
            self.owner.state.hold(&self.key, manifest, false);
        }
        let has_pending =
            !self.stored.sinks.is_empty() && self.owner.state.store.get::<Value>(&self.owner.key(PENDING))?.is_some();
        if has_pending { self.owner.commit(vec![Edit::remove(&self.owner.key(PENDING))]) } else { Ok(()) }
    }
}
