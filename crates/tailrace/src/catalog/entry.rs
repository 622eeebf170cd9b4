//! A table, stream, view or index in the catalog.

use arrow::datatypes::Field;
use parking_lot::Mutex;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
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

/// Something with a name.
pub struct Entry {
    pub id: u32,
    pub name: String,
    /// Its rows; for an index, its table's.
    pub plan: Plan,
    pub body: Body,
    /// For a table or a stream, what it was created from.
    pub declared: Option<Arc<Declared>>,
    pub sql: String,
    /// What it is known by in the state folder.
    pub number: Option<u64>,
    /// What its definition names, and the ids of all that it is defined by, directly or not.
    pub uses: Vec<Arc<Entry>>,
    pub needs: BTreeSet<u32>,
    pub status: Arc<EntryStatus>,
}

/// What an entry shares with those that succeed it, and with its subscribers.
#[derive(Default)]
pub struct EntryStatus {
    /// Set when it leaves the catalog.
    pub dropped: AtomicBool,
    /// Once it or a view under it has been replaced, what it is now scanned as.
    pub successor: Mutex<Option<Arc<Table>>>,
}

pub enum Body {
    /// Batches, a file or the like. One with a path or a topic can be written to.
    External(Option<(Options, Columns)>),
    Table(TableVersion, Columns),
    Stream(Arc<Stream>, Columns),
    View,
    /// With the plan of its query, and the settings that it was made with.
    MaterializedView(MaintainedView, Box<(Plan, Settings)>),
    /// With the entry that it is of.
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
    /// Its name in listings.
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

    /// As the same thing as an earlier one, to all that is defined by that.
    pub fn succeeding(self, old: &Entry) -> Entry {
        Entry { id: old.id, status: old.status.clone(), ..self }
    }

    pub fn is_dropped(&self) -> bool {
        self.status.dropped.load(Relaxed)
    }

    /// What plans scan it as, if it keeps rows.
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

    pub fn object(&self) -> Object {
        match self.body {
            Body::External(_) | Body::Table(..) => Object::Table,
            Body::Stream(..) => Object::Stream,
            Body::View => Object::View,
            Body::MaterializedView(..) => Object::MaterializedView,
            Body::Index(..) => Object::Index,
        }
    }

    /// What it is, in a message.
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

    /// Whether it is only a definition, which what is defined by it can do without.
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

    /// Its rows, as a statement reads them.
    pub fn rows(&self, context: &StatementContext) -> Result<Plan> {
        let zone = context.settings.zone;
        match &self.declared {
            _ if context.settings.is_legacy() => Ok(self.plan.clone()),
            Some(declared) => declared.in_zone(&self.plan, context),
            None => self.plan.clone().in_zone(zone),
        }
    }

    /// Its columns, as a statement writes them.
    pub fn written(&self, context: &StatementContext) -> Result<Columns> {
        let (columns, zone) = (self.columns()?, context.settings.zone);
        if context.settings.is_legacy() {
            return Ok(columns.unconstrained());
        }
        let fields = fields_in_zone(&columns.fields, zone);
        let default = |(field, value): (&Arc<Field>, &Expr)| match &self.declared {
            // A constant was fixed when the table was created, as in PostgreSQL.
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
