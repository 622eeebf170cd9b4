//! A table, stream, view or index in the catalog.

use arrow::datatypes::Field;
use parking_lot::Mutex;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use tailrace_common::{Error, Result};
use tailrace_connectors::Options;
use tailrace_expr::Expr;
use tailrace_plan::instants::fields_in_zone;
use tailrace_plan::node::{Node, Plan};
use tailrace_plan::settings::Settings;
use tailrace_plan::source::Table;
use tailrace_sql::Object;
use tailrace_views::Arrangement;

use super::columns::Columns;
use super::declared::Declared;
use crate::ingest::MaintainedView;
use crate::runtime::context::StatementContext;
use crate::tables::stream::Stream;
use crate::tables::version::TableVersion;

/// Identifies a session, as the owner of its temporary entries.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SessionId(u64);

impl SessionId {
    pub fn unique() -> SessionId {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        SessionId(NEXT.fetch_add(1, Relaxed))
    }
}

/// A table, a stream, a view or an index.
pub struct Entry {
    pub id: u32,
    pub name: String,
    /// The only session that sees the entry, if it is temporary.
    pub session: Option<SessionId>,
    /// The plan that reads the entry's rows. An index has that of its table.
    pub plan: Plan,
    pub body: Body,
    /// The definition of a table or a stream.
    pub declared: Option<Arc<Declared>>,
    pub sql: String,
    /// The number that identifies the entry in the state folder, if it is stored.
    pub number: Option<u64>,
    /// `uses` are the entries that the definition names. `needs` are the ids of all that it depends on, directly or
    /// not.
    pub uses: Vec<Arc<Entry>>,
    pub needs: BTreeSet<u32>,
    pub status: Arc<EntryStatus>,
}

/// The status that an entry shares with its later versions and with its subscribers.
#[derive(Default)]
pub struct EntryStatus {
    /// Whether the entry has been dropped from the catalog.
    pub dropped: AtomicBool,
    /// The table to scan from now on, once the entry or a view under it has been replaced.
    pub successor: Mutex<Option<Arc<Table>>>,
}

pub enum Body {
    /// Registered batches, a file or the like. One with a path or a topic can be written to, with these options and
    /// columns.
    External(Option<(Options, Columns)>),
    Table(TableVersion, Columns),
    Stream(Arc<Stream>, Columns),
    View,
    /// A materialized view, with the plan of its query and the settings that it was created with.
    MaterializedView(MaintainedView, Box<(Plan, Settings)>),
    /// An index, with the id of the entry that it indexes.
    Index(Arc<Arrangement>, u32),
}

/// The kind of a table, stream or view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Kind {
    Table,
    Stream,
    External,
    View,
    MaterializedView,
}

impl Kind {
    /// Returns the kind's name in listings.
    pub fn words(self) -> &'static str {
        ["table", "stream", "external table", "view", "materialized view"][self as usize]
    }
}

impl Entry {
    pub fn new(name: &str, plan: Plan, body: Body, sql: &str, uses: &[Arc<Entry>]) -> Entry {
        static NEXT_ID: AtomicU32 = AtomicU32::new(1);
        let needs = uses.iter().flat_map(|used| used.needs.iter().copied().chain([used.id])).collect();
        Entry {
            id: NEXT_ID.fetch_add(1, Relaxed),
            name: name.into(),
            session: None,
            plan,
            body,
            declared: None,
            sql: sql.into(),
            number: None,
            uses: uses.to_vec(),
            needs,
            status: Arc::default(),
        }
    }

    /// Gives the entry the identity of `old`, so that all that depends on `old` depends on this.
    pub fn succeeding(self, old: &Entry) -> Entry {
        Entry { id: old.id, session: old.session, status: old.status.clone(), ..self }
    }

    /// Tells the entry's readers and writers that it has gone.
    pub fn mark_dropped(&self) {
        self.status.dropped.store(true, Relaxed);
        if let Body::Stream(stream, _) = &self.body {
            stream.close();
        }
    }

    pub fn is_dropped(&self) -> bool {
        self.status.dropped.load(Relaxed)
    }

    /// Returns the table that plans scan, if the entry is a stored table or a materialized view.
    pub fn scanned(&self) -> Option<&Arc<Table>> {
        match (&self.body, &self.plan.inputs.first().unwrap_or(&self.plan).node) {
            (Body::Table(..) | Body::MaterializedView(..), Node::Scan(table, _)) => Some(table),
            _ => None,
        }
    }

    pub fn table(&self) -> Result<(&TableVersion, &Columns)> {
        let Body::Table(table, columns) = &self.body else {
            let message = format!("\"{}\" is {}, and only a stored table can be changed", self.name, self.noun());
            return Err(Error::query(message).coded("42809").near(&self.name));
        };
        Ok((table, columns))
    }

    /// For a stored table, returns the column of its plan for each position in its stored rows.
    pub fn stored_columns(&self) -> Result<Vec<usize>> {
        let (version, declared) = self.table()?;
        let position =
            |stored: &usize| self.plan.columns.iter().position(|c| c.name == *declared.fields[*stored].name());
        Ok(version.layout.order.iter().filter_map(position).collect())
    }

    pub fn object(&self) -> Object {
        match self.body {
            Body::External(_) | Body::Table(..) => Object::Table,
            Body::Stream(..) => Object::Stream,
            Body::View => Object::View,
            Body::MaterializedView(..) => Object::MaterializedView,
            Body::Index(..) => Object::Index,
        }
    }

    /// Returns what messages call this kind of entry.
    pub fn noun(&self) -> &'static str {
        match self.body {
            Body::External(_) => "a table outside Tailrace",
            Body::Table(..) => "a table",
            Body::Stream(..) => "a stream",
            Body::View => "a view",
            Body::MaterializedView(..) => "a materialized view",
            Body::Index(..) => "an index",
        }
    }

    /// Returns true for a plain view or an external table. Those are only definitions: a plan that uses one has a copy
    /// of it.
    pub fn is_plain(&self) -> bool {
        matches!(self.body, Body::External(_) | Body::View)
    }

    pub fn arrangement(&self) -> Option<&Arc<Arrangement>> {
        match &self.body {
            Body::Table(TableVersion { arrangement, .. }, _) | Body::Index(arrangement, _) => Some(arrangement),
            Body::MaterializedView(maintained, _) => Some(&maintained.arrangement),
            _ => None,
        }
    }

    pub fn columns(&self) -> Result<&Columns> {
        match &self.body {
            Body::External(Some((_, columns))) | Body::Table(_, columns) | Body::Stream(_, columns) => Ok(columns),
            _ => Err(Error::query(format!("\"{}\" cannot be written to", self.name))
                .hint("only a stored table, a stream, or a table with a path or a topic can")
                .coded("42809")
                .near(&self.name)),
        }
    }

    /// Returns the plan of the entry's rows, in the statement's time zone.
    pub fn rows(&self, context: &StatementContext) -> Result<Plan> {
        let zone = context.settings.zone;
        match &self.declared {
            _ if context.settings.is_legacy() => Ok(self.plan.clone()),
            Some(declared) => declared.in_zone(&self.plan, context),
            None => self.plan.clone().in_zone(zone),
        }
    }

    /// Returns the columns that a statement writes, with their defaults, in the statement's time zone.
    pub fn written(&self, context: &StatementContext) -> Result<Columns> {
        let columns = self.columns()?;
        let zone = context.settings.zone;
        if context.settings.is_legacy() {
            return Ok(columns.unconstrained());
        }
        let fields = fields_in_zone(&columns.fields, zone);
        let default = |(field, value): (&Arc<Field>, &Expr)| match &self.declared {
            // A constant default was fixed when the table was created, as in PostgreSQL.
            Some(declared) if declared.zone != zone && value.as_literal().is_none() => {
                context.planner().default(&declared.definition, field)
            }
            _ => tailrace_plan::instants::value_in_zone(value.clone(), zone),
        };
        let defaults = fields.iter().zip(&columns.defaults).map(default).collect::<Result<_>>()?;
        Ok(Columns { fields, defaults, ..columns.clone() })
    }

    /// Returns the entry's kind in listings. An index is not listed.
    pub fn kind(&self) -> Option<Kind> {
        Some(match self.body {
            Body::External(_) => Kind::External,
            Body::Table(..) => Kind::Table,
            Body::Stream(..) => Kind::Stream,
            Body::View => Kind::View,
            Body::MaterializedView(..) => Kind::MaterializedView,
            Body::Index(..) => return None,
        })
    }
}
