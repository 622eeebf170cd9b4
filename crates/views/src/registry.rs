//! The arrangements that exist, by id and by relation.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use tailrace_plan::view::{Op, Relation};

use crate::arrangement::Arrangement;

/// Every installed arrangement. The registry keeps none of them alive.
///
/// Dropping the last handle of an arrangement locks the registry, so no handle may be dropped while it is locked.
#[derive(Default)]
pub struct Registry {
    by_id: BTreeMap<u64, Weak<Arrangement>>,
    /// The ids of the arrangements that any query may use.
    shared: HashMap<Relation, Vec<u64>>,
}

impl Registry {
    /// Adds an arrangement. Other queries find it by its relation only if `is_shared`.
    pub fn insert(&mut self, arrangement: &Arc<Arrangement>, is_shared: bool) {
        self.by_id.insert(arrangement.id, Arc::downgrade(arrangement));
        if is_shared {
            self.shared.entry(arrangement.relation.clone()).or_default().push(arrangement.id);
        }
    }

    /// Removes an arrangement. Returns false if it was never installed.
    pub fn remove(&mut self, arrangement: &Arrangement) -> bool {
        if let Some(ids) = self.shared.get_mut(&arrangement.relation) {
            ids.retain(|id| *id != arrangement.id);
            if ids.is_empty() {
                self.shared.remove(&arrangement.relation);
            }
        }
        self.by_id.remove(&arrangement.id).is_some()
    }

    pub fn get(&self, id: u64) -> Option<Arc<Arrangement>> {
        self.by_id.get(&id)?.upgrade()
    }

    pub fn all(&self) -> Vec<Arc<Arrangement>> {
        self.by_id.values().filter_map(Weak::upgrade).collect()
    }

    /// Returns the shared arrangements of a relation. A table's or a view's primary arrangement is first.
    pub fn of_relation(&self, relation: &Relation) -> Vec<Arc<Arrangement>> {
        let primary = if let Op::Stored(id) = &relation.op { Some(id) } else { None };
        let others = self.shared.get(relation).into_iter().flatten().filter(|id| Some(*id) != primary);
        primary.into_iter().chain(others).filter_map(|id| self.get(*id)).collect()
    }
}
