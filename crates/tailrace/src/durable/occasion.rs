//! What the folder knows of a statement, and is to know of it.
//!
//! A script that is run again passes over its statements that have a *mark*. A mark is committed with the
//! statement's effect, and with marks for those before it: a query must not run again after a `DROP` that followed it.
//! A program decides for itself what to run, so it has no marks: only its definitions and its jobs are known again.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use tailrace_plan::node::{Node, Plan};
use tailrace_plan::settings::Settings;
use tailrace_plan::source::Notify;
use tailrace_plan::{Error, Result};
use tailrace_sql::{Creation, Located, Statement};
use tailrace_storage::Edit;

use super::record::Kept;
use super::{Definition, JobRecord, Record, Slot, State, slot};

const DONE: &str = "done/";

/// A script that carries on where an earlier run of it stopped.
pub struct Course {
    state: Arc<State>,
    name: String,
    ids: HashSet<String>,
    /// The statements that have run and have no mark, and the marks of those that it no longer has.
    unmarked: Mutex<(Vec<String>, Vec<String>)>,
}

impl Course {
    /// Also gives each statement's id: its fingerprint, and how many before it have the same.
    pub fn new(
        state: &Arc<State>,
        name: &str,
        fingerprints: impl Iterator<Item = u64>,
    ) -> Result<(Course, Vec<String>)> {
        let mut counts = HashMap::<u64, usize>::new();
        let id = |own| format!("{own:016x}-{}", counts.entry(own).and_modify(|count| *count += 1).or_default());
        let listed: Vec<String> = fingerprints.map(id).collect();
        let (ids, marks) = (HashSet::from_iter(listed.iter().cloned()), state.store.list::<String>(DONE)?);
        let absent = marks.into_iter().filter(|(id, script)| script == name && !ids.contains(id)).map(|(id, _)| id);
        let unmarked = Mutex::new((vec![], absent.collect()));
        Ok((Course { state: state.clone(), name: name.into(), ids, unmarked }, listed))
    }

    fn is_marked(&self, id: &str) -> bool {
        !self.state.is_programs
            && self.state.store.get::<String>(&format!("{DONE}{id}")).is_ok_and(|mark| mark.is_some())
    }

    /// Whether an earlier run has done all that a statement would.
    pub fn has_done(&self, id: &String, statement: &Statement) -> Result<bool> {
        Ok(match statement {
            Statement::Create { name, replace, .. } => match self.state.dormant_by(std::slice::from_ref(id)) {
                Some(record) => record.has_rows,
                None => {
                    let record = self.state.store.get::<Record>(&Record::key(name))?;
                    let is_same = record.is_some_and(|record| record.definition.ids.contains(id));
                    self.is_marked(id) || (is_same && !(self.state.is_programs && *replace == Some(true)))
                }
            },
            _ => self.is_marked(id) && !self.state.jobs()?.iter().any(|job| job.definition.ids.contains(id)),
        })
    }

    /// Whether something was made by a script's statement that this script does not have.
    fn lacks(&self, definition: &Definition) -> bool {
        !definition.ids.is_empty() && !definition.ids.iter().any(|id| self.ids.contains(id))
    }
}

impl State {
    fn dormant_by(&self, ids: &[String]) -> Option<Record> {
        let dormant = self.dormant.lock();
        dormant
            .values()
            .map(|(record, _)| record)
            .find(|record| !ids.is_empty() && record.definition.ids == ids)
            .cloned()
    }

    /// Whether a `rejects` file has rows of statements that will not run again.
    pub fn has_rejects(&self, path: &Path) -> Result<bool> {
        Ok(self.store.get::<bool>(&rejects_key(path))?.is_some())
    }
}

fn rejects_key(path: &Path) -> String {
    format!("rejects/{}", path.display())
}

/// A statement of an engine that has a state folder.
pub struct Occasion {
    pub state: Arc<State>,
    definition: Mutex<Definition>,
    has_parameters: bool,
    course: Option<Arc<Course>>,
    is_in_transaction: bool,
    /// If it is a stored statement, its number.
    pub revives: Option<u64>,
    /// Set if it reads what a later run would not get again, so that it is never done.
    is_repeated: AtomicBool,
    /// Notes of the `rejects` files that it has begun.
    rejects: Mutex<Vec<Edit>>,
}

impl Occasion {
    pub fn new(state: &Arc<State>, sql: &str, located: &Located, settings: &Settings, is_clients: bool) -> Occasion {
        let (sql, has_secret, settings, (widths, ids)) =
            (sql.into(), located.has_secret, Kept::of(settings), Default::default());
        let definition = Definition { sql, has_secret, is_clients, settings, widths, ids };
        Occasion { has_parameters: located.has_parameters, ..Occasion::of(state, definition, None) }
    }

    pub fn of(state: &Arc<State>, definition: Definition, revives: Option<u64>) -> Occasion {
        let (state, definition, (is_repeated, rejects)) = (state.clone(), definition.into(), Default::default());
        Occasion {
            state,
            definition,
            has_parameters: false,
            course: None,
            is_in_transaction: false,
            revives,
            is_repeated,
            rejects,
        }
    }

    /// As a statement of a script. A `COMMIT` has no ids, and marks those before it.
    pub fn within(mut self, course: &Arc<Course>, ids: Vec<String>, is_in_transaction: bool) -> Result<Occasion> {
        let job =
            self.state.jobs()?.into_iter().map(|job| job.definition).find(|own| !ids.is_empty() && own.ids == ids);
        let earlier = job.or_else(|| self.state.dormant_by(&ids).map(|record| record.definition));
        let own = self.definition.get_mut();
        own.settings.revision = earlier.as_ref().unwrap_or(own).settings.revision;
        (own.ids, own.widths) = (ids, earlier.map(|own| own.widths).unwrap_or_default());
        Ok(Occasion { course: Some(course.clone()), is_in_transaction, ..self })
    }

    pub fn is_in_script(&self) -> bool {
        self.course.is_some() && !self.state.is_programs
    }

    /// Whether a later run can know it again.
    pub fn has_course(&self) -> bool {
        self.course.is_some()
    }

    /// How many of a table's columns it sees: those that there were when it was first run.
    pub fn width(&self, name: &str, now: usize) -> usize {
        now.min(*self.definition.lock().widths.entry(name.to_lowercase()).or_insert(now))
    }

    /// Fails if its text would not make it again.
    pub fn refuse_unstorable(&self) -> Result<()> {
        if self.has_parameters {
            return Err(Error::query("a statement that is kept in the state folder can have no parameters")
                .hint("write the values out"));
        }
        if self.definition.lock().has_secret && self.course.is_none() {
            return Err(Error::query("the statement spells out a secret, and the state folder keeps none").hint(
                "put it in the operator's script; or, as the operator, write '{{ NAME }}' and set that variable",
            ));
        }
        Ok(())
    }

    pub fn definition(&self) -> Definition {
        self.definition.lock().clone()
    }

    /// Takes note of what its queries read.
    pub fn note_plans(&self, plans: &[Plan]) {
        let is_pipe = |plan: &Plan| matches!(&plan.node, Node::Scan(table, _) if table.source.is_outside() && !table.source.is_repeatable());
        self.is_repeated.store(plans.iter().any(|plan| plan.any(&is_pipe)), Relaxed);
    }

    pub fn note_rejects(&self, path: &Path) -> Result<()> {
        self.rejects.lock().push(Edit::put(&rejects_key(path), &true, vec![])?);
        Ok(())
    }

    /// What is committed with its effect.
    pub fn marks(&self) -> Result<Vec<Edit>> {
        let (ids, mut edits) = (self.definition.lock().ids.clone(), self.rejects.lock().clone());
        let is_new = |course: &&Arc<Course>| {
            !self.is_repeated.load(Relaxed) && (ids.is_empty() || !ids.iter().all(|id| course.is_marked(id)))
        };
        let Some(course) = self.course.as_ref().filter(|_| self.is_in_script()).filter(is_new) else {
            return Ok(edits);
        };
        let (unmarked, absent) = &*course.unmarked.lock();
        edits.extend(absent.iter().map(|id| Edit::remove(&format!("{DONE}{id}"))));
        for id in unmarked.iter().filter(|_| !self.is_in_transaction).chain(&ids) {
            edits.push(Edit::put(&format!("{DONE}{id}"), &course.name, vec![])?);
        }
        Ok(edits)
    }

    /// Tells its script that it has run. `was_marked` is what [`Occasion::is_marked`] said before.
    pub fn conclude(&self, was_marked: bool) {
        let Some(course) = self.course.as_ref().filter(|_| !was_marked && !self.is_repeated.load(Relaxed)) else {
            return;
        };
        match self.is_marked() && !self.is_in_transaction {
            true => *course.unmarked.lock() = Default::default(),
            false => course.unmarked.lock().0.extend(self.definition().ids),
        }
    }

    pub fn is_marked(&self) -> bool {
        self.course.as_ref().is_some_and(|course| self.definition.lock().ids.iter().all(|id| course.is_marked(id)))
    }

    /// The dormant entry whose place a `CREATE` takes: its own, or that of a statement that it is an edit of.
    pub fn forerunner(&self, name: &str, replace: Option<bool>, what: &Creation) -> Option<Record> {
        let course = self.course.as_ref()?;

        let is_edited = |record: &Record| {
            replace != Some(false) && !what.has_rows() && !record.has_rows && course.lacks(&record.definition)
        };
        let named = self.state.dormant.lock().get(&name.to_lowercase()).map(|(record, _)| record.clone());
        self.state.dormant_by(&self.definition().ids).or(named.filter(is_edited))
    }

    /// The stored job that it carries on, if any.
    pub fn job(&self, targets: &[String], runs_on: bool) -> Result<Option<JobRecord>> {
        let (mut jobs, ids) = (self.state.jobs()?, self.definition().ids);
        jobs.retain(|job| !self.state.owners.lock().running.contains(&job.number));
        let is_own =
            |job: &&JobRecord| Some(job.number) == self.revives || job.definition.ids.iter().any(|id| ids.contains(id));
        let is_left = |job: &&JobRecord| {
            job.id.is_some() == runs_on && self.course.as_ref().is_some_and(|own| own.lacks(&job.definition))
        };
        let mut left = jobs.iter().filter(is_left);
        let edited = left.clone().find(|job| job.targets == targets).or_else(|| left.find(|_| !runs_on));
        Ok(jobs.iter().find(is_own).or(edited).cloned())
    }

    /// Where its checkpoints go, which is where those of `earlier` went. `id` is its own, if it runs on by itself.
    pub fn slot(
        &self,
        earlier: Option<JobRecord>,
        id: Option<u64>,
        (targets, results): (Vec<String>, Vec<String>),
        notify: &Notify,
    ) -> Result<Slot> {
        if id.is_some() && self.revives.is_none() {
            self.refuse_unstorable()?;
        }
        let owner = self.state.owner(earlier.map(|job| job.number));

        let record = JobRecord { number: owner.number, id, targets, definition: self.definition() };
        let mut slot = Slot::open(owner, slot::Part::Results)?;
        self.state.owners.lock().running.insert(record.number);
        slot.expect(results, &self.state.durability(None), notify)?;
        slot.edits.push(Edit::put(&JobRecord::key(record.number), &record, vec![])?);
        Ok(slot)
    }

    /// What is committed with its first checkpoint. A job that runs on by itself is done once it has been started.
    pub fn beginning(&self, runs_on: bool) -> Result<Vec<Edit>> {
        if runs_on { self.marks() } else { Ok(self.rejects.lock().clone()) }
    }
}
