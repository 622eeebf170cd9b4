//! The arrangements that exist, by id and by relation.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Weak};

use tailrace_plan::view::{Op, Relation};

use crate::arrangement::Arrangement;

/// Every installed arrangement. The registry keeps none of them alive.
///
/// Dropping the last handle of an arrangement locks the registry, so no handle may be dropped while it is locked.
#[derive(Default)]
pub struct Registry {
    running: BTreeMap<u64, Running>,
    /// The ids of the arrangements that any query may use.
    shared: HashMap<Relation, Vec<u64>>,
    /// The feeds whose initial rows are still arriving.
    pub loading: HashSet<u64>,
}

struct Running {
    arrangement: Weak<Arrangement>,
    inputs: Arc<[u64]>,
    is_live: bool,
}

impl Registry {
    /// Adds an arrangement that is not live yet. Other queries find it by its relation only if `is_shared`.
    pub fn insert(&mut self, arrangement: &Arc<Arrangement>, is_shared: bool) {
        let inputs = arrangement.inputs.clone();
        self.running
            .insert(arrangement.id, Running { arrangement: Arc::downgrade(arrangement), inputs, is_live: false });
        if is_shared {
            self.shared.entry(arrangement.relation.clone()).or_default().push(arrangement.id);
        }
    }

    /// Removes an arrangement. Returns false if it was never installed.
    pub fn remove(&mut self, arrangement: &Arrangement) -> bool {
        if self.running.remove(&arrangement.id).is_none() {
            return false;
        }
        if let Some(ids) = self.shared.get_mut(&arrangement.relation) {
            ids.retain(|id| *id != arrangement.id);
            if ids.is_empty() {
                self.shared.remove(&arrangement.relation);
            }
        }
        for input in arrangement.inputs.iter() {
            self.loading.remove(input);
        }
        true
    }

    /// Makes every later commit wait for these arrangements.
    pub fn set_live(&mut self, ids: &[u64]) {
        for id in ids {
            if let Some(running) = self.running.get_mut(id) {
                running.is_live = true;
            }
        }
    }

    pub fn get(&self, id: u64) -> Option<Arc<Arrangement>> {
        self.running.get(&id)?.arrangement.upgrade()
    }

    pub fn all(&self) -> Vec<Arc<Arrangement>> {
        self.running.values().filter_map(|running| running.arrangement.upgrade()).collect()
    }

    /// Returns the shared arrangements of a relation. A table's or a view's primary arrangement is first.
    pub fn of_relation(&self, relation: &Relation) -> Vec<Arc<Arrangement>> {
        let primary = if let Op::Stored(id) = &relation.op { Some(id) } else { None };
        let others = self.shared.get(relation).into_iter().flatten().filter(|id| Some(*id) != primary);
        primary.into_iter().chain(others).filter_map(|id| self.get(*id)).collect()
    }

    /// Adds to `inputs` those that arrangements connect to them, and to `awaited` the live ones of those arrangements.
    /// Feeds that are still loading are then left out, since they stay at their first epoch.
    pub fn close_over(&self, inputs: &mut BTreeSet<u64>, awaited: &mut BTreeSet<u64>) {
        let mut unconnected: Vec<_> = self.running.iter().collect();
        loop {
            let is_connected = |(_, running): &mut (_, &Running)| running.inputs.iter().any(|id| inputs.contains(id));
            let connected: Vec<_> = unconnected.extract_if(.., is_connected).collect();
            if connected.is_empty() {
                break;
            }
            inputs.extend(connected.iter().flat_map(|(_, running)| running.inputs.iter()));
            awaited.extend(connected.iter().filter(|(_, running)| running.is_live).map(|(id, _)| **id));
        }
        inputs.retain(|input| !self.loading.contains(input));
    }
}
