//! What an engine keeps in its state folder. `docs/format.md` lists the keys.
//!
//! Each table, stream, view and job has a number, and *owns* the values and collections whose names start with it.

mod checkpoint;
pub mod diffs;
pub mod group_commit;
mod identity;
mod location;
mod progress;
mod record;
mod resolution;
mod scrub;
mod statement;
mod temporary;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use parking_lot::{Mutex, ReentrantMutex};
use serde::de::IgnoredAny;
use tailrace_common::{Error, Result};
use tailrace_plan::source::Notify;
use tailrace_storage::{Collection, Edit, Store, Ticket};
use tailrace_stream::{Durability, Manifest};

pub use self::checkpoint::{CheckpointKind, CheckpointStore, results_of};
use self::group_commit::GroupCommit;
pub use self::progress::ScriptProgress;
pub use self::record::{EntryRecord, JobRecord, StoredStatement, creation_in};
pub use self::statement::DurableStatement;
pub use self::temporary::used_names;
use crate::access::Access;

pub struct StateFolder {
    pub store: Arc<Store>,
    pub group_commit: GroupCommit,
    /// Whether stored state that fits no operator of an edited query is dropped, and not refused.
    pub may_drop: bool,
    /// Whether the engine is embedded in a program, which gives it statements one by one. It is false for the command's
    /// scripts and a server's clients.
    pub is_embedded: bool,
    /// The rights with which the stored statements of clients are restored.
    pub clients: Access,
    /// The stored entries that are not in the catalog yet, by lower-case name. Each has the error, if restoring it has
    /// failed.
    pub unrestored: Mutex<BTreeMap<String, (EntryRecord, Option<Error>)>>,
    /// This lock is held while an entry is restored, together with the entries that it names.
    pub restoring: ReentrantMutex<()>,
    owners: Mutex<Owners>,
    /// How many definitions of the first release still spell out a secret.
    exposed: Mutex<usize>,
}

#[derive(Default)]
struct Owners {
    last: u64,
    live: HashSet<u64>,
    /// The numbers of the jobs whose checkpoints are open in this process.
    running: HashSet<u64>,
    taken: HashSet<String>,
    collections: BTreeSet<String>,
    /// What each checkpoint needs of streams, by the checkpoint's key.
    holds: HashMap<String, Hold>,
}

/// The positions that a checkpoint has reached in the streams that it reads. The log keeps the rows after them.
struct Hold {
    positions: Vec<(u64, u64)>,
    /// Whether the checkpoint's job has not been resumed yet.
    is_unrestored: bool,
}

/// The handle of a table, a stream, a view or a job on the values and collections that it owns in the state folder.
#[derive(Clone)]
pub struct Owner {
    pub state: Arc<StateFolder>,
    pub number: u64,
}

fn owner_of(name: &str) -> Option<u64> {
    name.split_once('/')?.0.parse().ok()
}

impl StateFolder {
    pub fn open(path: &Path, may_drop: bool, clients: Access, notify: Notify) -> Result<StateFolder> {
        let store = Arc::new(Store::open(tailrace_connectors::locate_state(path)?, notify)?);
        let unrestored =
            store.list::<EntryRecord>(EntryRecord::PREFIX)?.into_iter().map(|(name, record)| (name, (record, None)));
        let state = StateFolder {
            unrestored: Mutex::new(unrestored.collect()),
            store,
            group_commit: GroupCommit::default(),
            may_drop,
            is_embedded: false,
            clients,
            restoring: ReentrantMutex::new(()),
            owners: Mutex::default(),
            exposed: Mutex::default(),
        };
        state.scrub_comments()?;
        *state.exposed.lock() = state.count_exposed()?;
        let keys = state.store.list::<IgnoredAny>("")?;
        let collections = state.store.collections();
        let mut live = HashSet::from_iter(state.unrestored.lock().values().map(|(record, _)| record.number));
        live.extend(state.jobs()?.iter().map(|job| job.number));
        let named =
            HashSet::from_iter(keys.iter().map(|(key, _)| key).chain(&collections).filter_map(|name| owner_of(name)));
        // A crash in the middle of a `CREATE` leaves numbers that own values and have no record. They are removed.
        let last = live.union(&named).copied().max().unwrap_or(0);
        let unowned = Vec::from_iter(&named - &live);
        *state.owners.lock() =
            Owners { last, live, collections: collections.into_iter().collect(), ..Owners::default() };
        for (key, _) in &keys {
            if let Some(manifest) = &checkpoint::stored_manifest(&state.store, key)? {
                state.hold(key, manifest, true);
            }
        }
        state.store.sync(state.forget(&unowned, vec![])?).map(|()| state)
    }

    pub fn jobs(&self) -> Result<Vec<JobRecord>> {
        Ok(self.store.list(JobRecord::PREFIX)?.into_iter().map(|(_, job)| job).collect())
    }

    /// Returns the owner that has `number`, or one with a new number.
    pub fn owner(self: &Arc<Self>, number: Option<u64>) -> Owner {
        let mut owners = self.owners.lock();
        let number = number.unwrap_or(owners.last + 1);
        owners.last = owners.last.max(number);
        owners.live.insert(number);
        Owner { state: self.clone(), number }
    }

    /// Removes all that some numbers own, and then makes `edits`, in one commit.
    pub fn forget(&self, numbers: &[u64], edits: Vec<Edit>) -> Result<Ticket> {
        let mut owners = self.owners.lock();
        let mut all = vec![];
        let is_theirs = |name: &String| owner_of(name).is_some_and(|number| numbers.contains(&number));
        for number in numbers {
            let keys = self.store.list::<IgnoredAny>(&format!("{number}/"))?;
            all.extend(keys.iter().map(|(name, _)| Edit::remove(&format!("{number}/{name}"))));
            all.push(Edit::remove(&JobRecord::key(*number)));
        }
        all.extend(owners.collections.iter().filter(|name| is_theirs(name)).map(|name| Edit::clear(name)));
        all.extend(edits);
        let ticket = self.store.append(all)?;
        owners.collections.extract_if(.., is_theirs).for_each(|name| _ = self.store.take(&name));
        owners.holds.retain(|key, _| !is_theirs(key));
        owners.live.retain(|number| !numbers.contains(number));
        Ok(ticket)
    }

    fn hold(&self, key: &str, manifest: &Manifest, is_unrestored: bool) {
        let positions =
            manifest.bookmarks().filter_map(|(position, detail)| Some((detail["stream"].as_u64()?, position)));
        let mut owners = self.owners.lock();
        if is_unrestored || owner_of(key).is_some_and(|number| owners.live.contains(&number)) {
            owners.holds.insert(key.into(), Hold { positions: positions.collect(), is_unrestored });
        }
    }

    pub fn durability(&self, resume: Option<Manifest>) -> Durability {
        Durability { segments: self.store.segments.clone(), resume: resume.map(Arc::new), may_drop: self.may_drop }
    }

    /// Fails with a `difference` between a query and its stored state, unless such state may be dropped.
    pub fn allow(&self, difference: String, notify: &Notify) -> Result<()> {
        self.durability(None).allow(vec![difference], notify)
    }
}

impl Owner {
    pub fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.number)
    }

    pub fn collection(&self, name: &str) -> String {
        self.state.owners.lock().collections.insert(self.key(name));
        self.key(name)
    }

    /// Takes the rows that a collection had when the folder was opened. They can be taken only once, even if the taker
    /// fails.
    pub fn take(&self, collection: &str) -> Result<Collection> {
        match self.state.owners.lock().taken.insert(collection.into()) {
            true => Ok(self.state.store.take(collection)),
            false => {
                Err(Error::query("its stored rows are read only once by each process")
                    .hint("open the state folder again"))
            }
        }
    }

    pub fn is_live(&self) -> bool {
        self.state.owners.lock().live.contains(&self.number)
    }

    /// Commits edits and waits for the disk. They are dropped if the owner has been forgotten.
    pub fn commit(&self, edits: Vec<Edit>) -> Result<()> {
        let owners = self.state.owners.lock();
        let ticket = self.state.store.append(if owners.live.contains(&self.number) { edits } else { vec![] })?;
        drop(owners);
        self.state.store.sync(ticket)
    }

    /// Removes all that the owner has, and makes `edits`, in one commit.
    pub fn forget(&self, edits: Vec<Edit>) -> Result<()> {
        self.state.store.sync(self.state.forget(&[self.number], edits)?)
    }

    /// For a stream, returns the position of the first row that some checkpoint has not read, and whether any such
    /// checkpoint's job has not been resumed.
    pub fn held(&self) -> (u64, bool) {
        let owners = self.state.owners.lock();
        let holds =
            owners.holds.values().flat_map(|hold| hold.positions.iter().map(|position| (position, hold.is_unrestored)));
        let of_stream = holds.filter(|((stream, _), _)| *stream == self.number);
        of_stream.fold((u64::MAX, false), |(least, any), ((_, position), is_unrestored)| {
            (least.min(*position), any || is_unrestored)
        })
    }
}
