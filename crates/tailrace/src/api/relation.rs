//! The catalog as front ends list it.

use arrow::datatypes::{Field, Fields};
use std::sync::Arc;
use tailrace_common::zone::Zone;
use tailrace_plan::instants::fields_in_zone;

use crate::catalog::{Body, Entry, Kind};

/// A table, a stream or a view.
#[allow(missing_docs)]
pub struct Relation {
    pub id: u32,
    pub name: String,
    pub kind: Kind,
    pub fields: Fields,
    /// The columns that a write supplies, which are all but the computed ones.
    pub written: Fields,
    /// The positions of the primary key's columns.
    pub key: Vec<usize>,
    /// The id, the name and the columns of each index.
    pub indexes: Vec<(u32, String, Vec<usize>)>,
    pub sql: String,
}

/// Describes an entry, unless it is an index. `all` are the entries among which its indexes are found.
pub fn relation(entry: &Entry, all: &[Arc<Entry>], zone: Zone) -> Option<Relation> {
    let kind = entry.kind()?;
    let fields = entry.plan.fields();
    let stored = |name: &str| entry.columns().ok().and_then(|columns| columns.fields.find(name));
    let field = |field: &Arc<Field>| stored(field.name()).map_or(field, |(_, stored)| stored).clone();
    let key = |arrangement: &tailrace_views::Arrangement| {
        let names = entry.columns().map_or(&fields, |columns| &columns.fields);
        arrangement.layout.key().iter().filter_map(|column| Some(fields.find(names[*column].name())?.0)).collect()
    };
    let index = |other: &Arc<Entry>| match &other.body {
        Body::Index(arrangement, of) if *of == entry.id => Some((other.id, other.name.clone(), key(arrangement))),
        _ => None,
    };
    Some(Relation {
        id: entry.id,
        name: entry.name.clone(),
        kind,
        fields: fields_in_zone(&fields.iter().map(field).collect(), zone),
        written: fields_in_zone(entry.columns().map_or(&fields, |columns| &columns.fields), zone),
        key: entry
            .arrangement()
            .filter(|arrangement| kind == Kind::Table && arrangement.is_unique)
            .map_or(vec![], |arrangement| key(arrangement)),
        indexes: all.iter().filter_map(index).collect(),
        sql: entry.sql.clone(),
    })
}
