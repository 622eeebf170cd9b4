//! How far a script has come: which of its statements have finished, and which stored jobs and definitions are its own.
//!
//! A script that is run again passes over the statements that have a *completion record*. That is committed with the
//! statement's effect, and with records for those before it: a query must not run again after a `DROP` that followed
//! it. A program decides for itself what to run, so it has no such records: only its definitions and its jobs are known
//! again.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::de::IgnoredAny;
use tailrace_common::{Error, Result};
use tailrace_plan::source::Notify;
use tailrace_sql::{Creation, Located, Script, Statement, hash};
use tailrace_storage::Edit;

use super::identity::{Identity, Relationship, is_text};
use super::resolution::{Resolution, StaticResolver};
use super::{EntryRecord, JobRecord, StateFolder, StoredStatement, temporary};

/// The prefix of the first release's completion records, which hold only the name of a script.
const FORMER_PREFIX: &str = "done/";

pub struct ScriptProgress {
    state: Arc<StateFolder>,
    identity: Identity,
    /// The progress of each statement, by its id.
    statements: HashMap<String, StatementProgress>,
    /// What the jobs of the first release resolve to, by number. That release stored no resolutions.
    former_jobs: HashMap<u64, Resolution>,
    unrecorded: Mutex<Unrecorded>,
}

#[derive(Default)]
struct StatementProgress {
    resolution: Resolution,
    /// Whether an earlier run has finished the statement.
    was_finished: bool,
    /// The keys of the statement's completion records from before a view under it was edited.
    outdated: Vec<String>,
    /// If the statement creates or drops a temporary entry, the ids of the statements that need the entry.
    dependents: Vec<String>,
}

/// What goes into the commit of the next completion record.
#[derive(Default)]
struct Unrecorded {
    /// The ids of the statements that have run since the last completion record.
    ids: Vec<String>,
    /// The keys of the records of statements that the script no longer has.
    absent: Vec<String>,
}

/// Returns each statement's id, which is its fingerprint and the number of earlier statements that have the same.
fn ids(state: &StateFolder, script: &Script, statements: &[&Located], former: &[(String, String)]) -> Vec<String> {
    let is_stored = |fingerprint: &u64| {
        let id = format!("{fingerprint:016x}-0");
        former.iter().any(|(former, _)| *former == id) || state.unrestored_by_ids(&[id]).is_some()
    };
    let mut counts = HashMap::<u64, usize>::new();
    let id = |located: &&Located| {
        let fingerprint = script.former_fingerprint(located).filter(is_stored).unwrap_or(script.fingerprint(located));
        format!("{fingerprint:016x}-{}", counts.entry(fingerprint).and_modify(|count| *count += 1).or_default())
    };
    statements.iter().map(id).collect()
}

impl ScriptProgress {
    /// Finds out what earlier runs of a script have done. `path` is the script's file, if it has one. Also returns each
    /// statement's id.
    pub fn new(
        state: &Arc<StateFolder>,
        path: Option<&Path>,
        script: &Script,
        statements: &[&Located],
        notify: &Notify,
    ) -> Result<(ScriptProgress, Vec<String>)> {
        let former = if state.is_embedded { vec![] } else { state.store.list::<String>(FORMER_PREFIX)? };
        let ids = ids(state, script, statements, &former);
        let created = |located: &&Located| match &located.statement {
            Statement::Create { name, replace: None, .. } => Some(name.to_lowercase()),
            _ => None,
        };
        let identity = match path {
            _ if state.is_embedded => Identity::of_program(),
            Some(path) => Identity::of_file(state, path, hash(&ids), notify)?,
            None => Identity::of_text(state, statements.iter().filter_map(created).collect(), hash(&ids))?,
        };
        let known = HashSet::<&String>::from_iter(&ids);
        let is_scripts = |definition: &StoredStatement| definition.ids.iter().any(|id| known.contains(id));
        let resolutions = StaticResolver::new(state, &is_scripts).script(script, statements)?.into_iter();
        let mut dependents = temporary::dependents(statements);
        let unstarted = |(position, resolution)| {
            let positions = dependents.remove(&position).unwrap_or_default();
            let dependents = positions.into_iter().map(|position| ids[position].clone()).collect();
            StatementProgress { resolution, dependents, ..StatementProgress::default() }
        };
        let statements = ids.iter().cloned().zip(resolutions.enumerate().map(unstarted)).collect();
        let mut resolver = StaticResolver::new(state, &|_| false);
        let mut former_jobs = HashMap::new();
        for job in state.jobs()?.iter().filter(|job| job.definition.script.is_none() && !job.definition.ids.is_empty())
        {
            former_jobs.insert(job.number, resolver.stored(&job.definition)?);
        }
        let mut progress =
            ScriptProgress { state: state.clone(), identity, statements, former_jobs, unrecorded: Mutex::default() };
        if !state.is_embedded {
            progress.read_records()?;
            progress.adopt(&former)?;
        }
        Ok((progress, ids))
    }

    fn prefix(&self) -> String {
        format!("finished/{}/", self.identity.key)
    }

    fn read_records(&mut self) -> Result<()> {
        let prefix = self.prefix();
        for (name, earlier) in self.state.store.list::<Resolution>(&prefix)? {
            let key = format!("{prefix}{name}");
            match self.statements.get_mut(name.split('/').next().unwrap_or_default()) {
                None => self.unrecorded.get_mut().absent.push(key),
                Some(statement) if statement.resolution.has_same_views(&earlier) => {
                    statement.was_finished |= statement.resolution.is_same(&earlier)
                }
                Some(statement) => statement.outdated.push(key),
            }
        }
        Ok(())
    }

    /// Takes over the first release's completion records, at a script's first run since.
    ///
    /// That release passed over a statement whichever script had finished it. So every record counts for a script that
    /// it had run, and for any other script only those of files that are gone, since it may be one of them under a new
    /// name.
    fn adopt(&mut self, former: &[(String, String)]) -> Result<()> {
        let identity = &self.identity;
        let mut edits = vec![];
        let has_run = !identity.is_command() && former.iter().any(|(_, name)| identity.was_called(name));
        let is_renamed = |name: &str| !(identity.is_command() || is_text(name) || Path::new(name).exists());
        let counts = |name: &str| identity.is_new && (has_run || identity.was_called(name) || is_renamed(name));
        for (id, _) in former.iter().filter(|(id, name)| self.statements.contains_key(id) && counts(name)) {
            edits.extend(self.record(id)?);
        }
        if edits.is_empty() && !identity.has_moved {
            return Ok(());
        }
        edits.push(identity.edit()?);
        self.state.store.commit(edits)
    }

    fn record_key(&self, id: &str) -> Option<String> {
        Some(format!("{}{id}/{:016x}", self.prefix(), self.statements.get(id)?.resolution.digest()))
    }

    /// Returns the edits that record a statement as finished.
    fn record(&self, id: &str) -> Result<Vec<Edit>> {
        let Some((statement, key)) = self.statements.get(id).zip(self.record_key(id)) else { return Ok(vec![]) };
        let removals = statement.outdated.iter().map(|key| Edit::remove(key));
        Ok(removals.chain([Edit::put(&key, &statement.resolution, vec![])?]).collect())
    }

    /// Returns the key of the script, which its definitions and jobs are stored with.
    pub fn key(&self) -> &str {
        &self.identity.key
    }

    /// Returns the edit that stores the script's record, unless the script is a command that need not be recognised
    /// again.
    pub fn script_edit(&self) -> Result<Option<Edit>> {
        (!self.identity.is_command()).then(|| self.identity.edit()).transpose()
    }

    /// Returns the combined resolution of statements that run together.
    pub fn resolution(&self, ids: &[String]) -> Resolution {
        let mut resolution = Resolution::default();
        ids.iter().filter_map(|id| self.statements.get(id)).for_each(|statement| resolution.add(&statement.resolution));
        resolution
    }

    pub fn is_finished(&self, id: &str) -> bool {
        let is_recorded = |key: String| self.state.store.get::<IgnoredAny>(&key).is_ok_and(|record| record.is_some());
        self.statements.get(id).is_some_and(|statement| statement.was_finished)
            || self.record_key(id).is_some_and(is_recorded)
    }

    /// Returns the edits that record some statements as finished, and if `with_earlier` also those that have run before
    /// them.
    pub fn completion(&self, ids: &[String], with_earlier: bool) -> Result<Vec<Edit>> {
        let unrecorded = self.unrecorded.lock();
        let mut edits = Vec::from_iter(unrecorded.absent.iter().map(|key| Edit::remove(key)));
        for id in unrecorded.ids.iter().filter(|_| with_earlier).chain(ids) {
            edits.extend(self.record(id)?);
        }
        Ok(edits)
    }

    /// Notes that some statements have run, and whether their completion has been committed.
    pub fn conclude(&self, ids: Vec<String>, is_recorded: bool) {
        match is_recorded {
            true => *self.unrecorded.lock() = Unrecorded::default(),
            false => self.unrecorded.lock().ids.extend(ids),
        }
    }

    /// Notes that the script has run to its end. A command is then forgotten, so that it can be given again.
    pub fn end(&self) -> Result<()> {
        let prefix = self.prefix();
        let records = if self.identity.is_command() { self.state.store.list::<IgnoredAny>(&prefix)? } else { vec![] };
        self.state.store.commit(records.iter().map(|(name, _)| Edit::remove(&format!("{prefix}{name}"))).collect())
    }

    /// Returns true if an earlier run has done all that a statement would. `is_background` says whether its jobs run on
    /// by themselves.
    pub fn has_done(&self, id: &String, statement: &Statement, is_background: bool) -> Result<bool> {
        let ids = std::slice::from_ref(id);
        let has_ended = |id: &String| {
            let ids = std::slice::from_ref(id);
            Ok(self.is_finished(id) && self.matching_job(&self.state.jobs()?, ids, is_background).is_none())
        };
        let dependents = self.statements.get(id).map_or(&[][..], |statement| &statement.dependents);
        let is_unneeded = || dependents.iter().try_fold(true, |all, id| Ok(all && has_ended(id)?));
        let Statement::Create { name, replace, what, .. } = statement else {
            return if dependents.is_empty() { has_ended(id) } else { is_unneeded() };
        };
        if let Some(record) = self.state.unrestored_by_ids(ids) {
            let is_stale = *replace == Some(true) && !self.resolution(ids).is_same(&record.definition.resolution);
            return Ok(record.has_rows && !is_stale);
        }
        let record = self.state.store.get::<EntryRecord>(&EntryRecord::key(name))?;
        if record.as_ref().is_some_and(|record| record.definition.ids.contains(id)) {
            return Ok(!(self.state.is_embedded && *replace == Some(true)));
        }
        if !dependents.is_empty() {
            return is_unneeded();
        }
        // Another script has given the name a meaning of its own, which is not to stand in for this one's.
        let is_displaced = |record: EntryRecord| self.lacks(&record.definition) && is_plain(what) && record.is_plain();
        Ok(self.is_finished(id) && !record.is_some_and(is_displaced))
    }

    fn relationship(&self, definition: &StoredStatement) -> Relationship {
        self.identity.relationship(definition.script.as_deref())
    }

    /// Returns true if something was made by a script's statement that this script does not have.
    fn lacks(&self, definition: &StoredStatement) -> bool {
        !definition.ids.is_empty() && !definition.ids.iter().any(|id| self.statements.contains_key(id))
    }

    fn resolution_of<'a>(&'a self, job: &'a JobRecord) -> &'a Resolution {
        self.former_jobs.get(&job.number).unwrap_or(&job.definition.resolution)
    }

    /// Returns the stored job that an earlier run of these statements has left.
    ///
    /// A job that used other tables is theirs only if the script has been edited. If a variable or the working
    /// directory has changed instead, the job waits for a run with the earlier values. A server runs all its jobs, so
    /// it has no two alike.
    pub fn matching_job<'a>(
        &self,
        jobs: &'a [JobRecord],
        ids: &[String],
        is_background: bool,
    ) -> Option<&'a JobRecord> {
        let resolution = self.resolution(ids);
        let alike = || jobs.iter().filter(|job| job.definition.ids.iter().any(|id| ids.contains(id)));
        let has_same_tables = |job: &&JobRecord| {
            resolution.has_tables_of(self.resolution_of(job))
                && ((is_background && job.id.is_some()) || self.relationship(&job.definition) != Relationship::Other)
        };
        let is_edited = |job: &&JobRecord| {
            matches!(self.relationship(&job.definition), Relationship::Same | Relationship::Unknown)
                && (job.id.is_some() || !resolution.has_same_definitions(self.resolution_of(job)))
        };
        alike().find(has_same_tables).or_else(|| alike().find(is_edited))
    }

    /// Returns the stored job of a statement that the script no longer has, if these statements are an edit of that
    /// one.
    pub fn edited_job<'a>(
        &self,
        jobs: &'a [JobRecord],
        ids: &[String],
        targets: &[String],
        is_background: bool,
    ) -> Option<&'a JobRecord> {
        let resolution = self.resolution(ids);
        let left = || jobs.iter().filter(|job| job.id.is_some() == is_background && self.lacks(&job.definition));
        let is_alike = |job: &&JobRecord| {
            self.relationship(&job.definition) != Relationship::Other
                && job.targets == targets
                && resolution.has_tables_of(self.resolution_of(job))
        };
        let of_same_file = || left().filter(|job| self.relationship(&job.definition) == Relationship::Same);
        left()
            .find(is_alike)
            .or_else(|| of_same_file().find(|job| job.targets == targets))
            .or_else(|| of_same_file().find(|_| !is_background))
    }

    /// Returns true if a `CREATE` takes the place of a stored entry that is not restored yet, and that has other words.
    ///
    /// A script may edit its own definitions. Another script's table or plain view gives way too, since that script
    /// defines it again when it runs; but not while something that keeps state rests on it.
    pub fn replaces(&self, record: &EntryRecord, what: &Creation) -> Result<bool> {
        if what.has_rows() || record.has_rows || !self.lacks(&record.definition) {
            return Ok(false);
        }
        let is_foreign = |definition: &StoredStatement| self.relationship(definition) == Relationship::Other;
        if !is_foreign(&record.definition) {
            return Ok(true);
        }
        if !(record.is_plain() && is_plain(what)) {
            return Ok(false);
        }
        let name = record.name.to_lowercase();
        let records = self.state.store.list::<EntryRecord>(EntryRecord::PREFIX)?;
        let mut above = BTreeSet::from([&name]);
        while let Some((key, user)) =
            records.iter().find(|(key, user)| !above.contains(key) && user.uses.iter().any(|used| above.contains(used)))
        {
            let is_ours = user.definition.ids.iter().any(|id| self.statements.contains_key(id));
            if !(is_ours || user.is_plain()) {
                return Err(in_use(&record.name, &format!("\"{}\"", user.name)));
            }
            above.insert(key);
        }
        let uses =
            |job: &JobRecord| job.id.filter(|_| is_foreign(&job.definition) && job.definition.resolution.has(&name));
        self.state.jobs()?.iter().find_map(uses).map_or(Ok(true), |id| Err(in_use(&record.name, &format!("job {id}"))))
    }
}

/// Returns true for what is only a definition, and keeps no rows.
pub fn is_plain(what: &Creation) -> bool {
    matches!(what, Creation::External(_) | Creation::View(..))
}

fn in_use(name: &str, user: &str) -> Error {
    Error::query(format!(
        "another script has defined \"{name}\" otherwise in the state folder, and {user} rests on that"
    ))
    .hint("use another name, or give each script a folder of its own")
    .coded("42P07")
    .near(name)
}
