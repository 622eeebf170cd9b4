//! Plans what a statement inserts: rows with the columns of their target.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use tailrace_common::{Error, Result, types};
use tailrace_connectors::{Destination, Options, WriteMode};
use tailrace_expr::constraints::require;
use tailrace_expr::{Expr, Op, ScalarValue};
use tailrace_plan::node::{Node, Plan};
use tailrace_plan::source::Source;
use tailrace_plan::view::{columns, substitute};
use tailrace_sql::{Accumulator, Catalog, Insert, Upsert};
use tailrace_stream::Evaluator;
use tailrace_views::{Arrangement, Mapper};

use crate::catalog::{Body, Columns, Entry};
use crate::query::launcher::Launcher;
use crate::query::resolver::Resolver;
use crate::recovery::results_of;
use crate::runtime::context::StatementContext;
use crate::session::Session;
use crate::session::script::with_large_stack;

/// Where a query's rows go.
pub struct Target {
    /// Queries with the same share a sink.
    pub name: String,
    /// What must stay the same of its rows for a job to be resumed.
    pub results: String,
    pub kind: TargetKind,
}

impl Target {
    pub fn new(name: &str, rows: &Plan, kind: TargetKind) -> Target {
        Target { name: name.into(), results: results_of(name, rows), kind }
    }
}

pub enum TargetKind {
    Sink(Options, WriteMode),
    /// A table or a stream.
    Stored(Arc<Entry>, Option<OnConflict>),
}

/// What becomes of a row whose key is taken.
pub enum OnConflict {
    Nothing,
    /// Makes the new row, if there is to be one, of the stored row that is there and then the one that came.
    Update(Box<Mapper>),
}

impl Session {
    pub fn inserted(
        &self,
        insert: &Insert,
        tables: &mut Resolver,
        context: &StatementContext,
    ) -> Result<(Plan, Target)> {
        let entry = self.entry(&insert.table)?;
        let own = &entry.written(context)?;
        let mut given = own.positions(&insert.columns)?;
        if insert.columns.is_empty() && !entry.is_plain() {
            given.truncate(context.width(&format!("into {}", entry.name), given.len()));
        }
        let rows = match context.planner().accumulators(&insert.query)?.filter(|_| !entry.is_plain()) {
            Some(rows) => {
                let named = std::mem::replace(&mut given, own.positions(&[])?);
                values(rows, &entry.name, own, &named, tables, context)?
            }
            None => context.planner().query(&insert.query, tables)?,
        };
        let on_conflict =
            insert.on_conflict.as_ref().map(|upsert| self.on_conflict(&entry, upsert, context)).transpose()?;
        if on_conflict.is_some() && (rows.updates() || !Launcher::is_job(&rows)) {
            return Err(Error::query("ON CONFLICT takes rows that are final, and the result updates")
                .hint("leave it out: each update replaces its row"));
        }
        target(entry, own, &given, rows, on_conflict)
    }

    /// Inserts rows, as `COPY FROM` does.
    pub fn load(&self, table: &str, columns: &[String], rows: Plan, context: &StatementContext) -> Result<u64> {
        let entry = self.entry(table)?;
        let written = entry.written(context)?;
        let (rows, target) = target(entry, &written, &written.positions(columns)?, rows, None)?;
        self.write(vec![rows], vec![target], context)
    }

    /// The same as a statement of its own. `rows` gives the names of some columns, or none for all, and their rows.
    pub fn copy(
        &self,
        table: &str,
        rows: impl FnOnce(&StatementContext) -> Result<(Vec<String>, Plan)>,
    ) -> Result<u64> {
        self.interrupt().store(false, Relaxed);
        let copy = || {
            self.admit(true)?;
            let context = self.context(&format!("COPY {table}"), &self.notifier());
            rows(&context).and_then(|(columns, rows)| self.load(table, &columns, rows, &context))
        };
        with_large_stack(copy).inspect_err(|_| self.fail())
    }
}

pub fn appending(plan: Plan, what: &str) -> Result<Plan> {
    if plan.updates() || !Launcher::is_job(&plan) {
        return Err(Error::query(format!("the result updates, and {what} can only be added to"))
            .hint("group by a window, so that each row is final"));
    }
    Ok(plan)
}

/// Rows that have the `given` columns of an entry, as all of them, and the entry as their target.
fn target(
    entry: Arc<Entry>,
    own: &Columns,
    given: &[usize],
    rows: Plan,
    on_conflict: Option<OnConflict>,
) -> Result<(Plan, Target)> {
    if given.len() != rows.columns.len() {
        return Err(miscount(&entry.name, given.len(), rows.columns.len()));
    }
    let value = |column: usize| {
        let (name, default) = (own.fields[column].name(), &own.defaults[column]);
        let value = match given.iter().position(|target| *target == column) {
            Some(at) => rows.column(at),
            None if default.is_volatile() && (rows.updates() || !Launcher::is_job(&rows)) => {
                return Err(Error::query(format!(
                    "the result updates, and the DEFAULT of \"{name}\" differs each time"
                ))
                .hint("an update finds its row by all its values, so give that column a value from the query"));
            }
            None => default.clone(),
        };
        let value = converted(value, own, column)?;
        // A stream's log keeps all its batches in the zone that the stream was created under.
        let stream = matches!(entry.body, Body::Stream(..)).then_some(entry.columns()?);
        Ok((name.clone(), value.cast(stream.unwrap_or(own).fields[column].data_type())?))
    };
    let outputs = (0..own.fields.len()).map(value).collect::<Result<_>>()?;
    // A stored table may have had columns added since its job began.
    let stored = Target::new(&entry.name.to_lowercase(), &rows, TargetKind::Stored(entry.clone(), on_conflict));
    let rows = rows.project(outputs);
    match &entry.body {
        Body::External(Some((options, _))) if let Some(Destination { name, noun, updates }) = options.target() => {
            // Tables with one path share its file.
            let name =
                options.get("path").map_or_else(|| format!("{name} of {}", entry.name.to_lowercase()), String::from);
            let required = own.fields.iter().enumerate().filter(|(_, field)| !field.is_nullable());
            let checks =
                Vec::from_iter(required.map(|(at, field)| require(rows.column(at), &entry.name, field.name())));
            let rows = rows.filter(Expr::connect(Op::And, checks))?;
            let target = Target::new(&name, &rows, TargetKind::Sink(options.clone(), WriteMode::Append));
            let Err(cure) = updates else { return Ok((rows, target)) };
            Ok((appending(rows, noun).map_err(|error| cure.into_iter().fold(error, Error::hint))?, target))
        }
        Body::Stream(stream, _) => {
            let source: Arc<dyn Source> = stream.clone();
            if rows.any(&|plan| matches!(&plan.node, Node::Scan(table, _) if Arc::ptr_eq(&table.source, &source))) {
                return Err(Error::query(format!("\"{}\" cannot be fed from itself", entry.name)));
            }
            Ok((appending(rows, "a stream")?, stored))
        }
        _ => Ok((rows, stored)),
    }
}

fn miscount(table: &str, wanted: usize, given: usize) -> Error {
    Error::query(format!("\"{table}\" takes {wanted} columns, but the query has {given}")).coded("42601").near(table)
}

/// A value as the type and the length of the column that it is for.
pub fn converted(value: Expr, own: &Columns, column: usize) -> Result<Expr> {
    let (name, ty) = (own.fields[column].name(), own.fields[column].data_type());
    let value = value.cast(ty).map_err(|error| error.hint(format!("it is for column \"{name}\"")))?;
    Ok(own.lengths[column].fit(value, name))
}

/// The rows of `VALUES`, which give some columns, as a table of all of them.
fn values(
    rows: Vec<Vec<Accumulator>>,
    table: &str,
    own: &Columns,
    given: &[usize],
    tables: &mut Resolver,
    context: &StatementContext,
) -> Result<Plan> {
    const ACCUMULATORS_AT_ONCE: usize = 256;
    let (count, width, mut accumulators) = (rows.len(), own.fields.len(), Vec::<Expr>::new());
    // A default that is no constant, such as `uuid()`, is computed for each row that takes it.
    let mut defaulted = vec![vec![]; width];
    for row in rows {
        if row.len() != given.len() {
            return Err(miscount(table, given.len(), row.len()));
        }
        let first = accumulators.len();
        let mut has_value = vec![false; width];
        accumulators.extend_from_slice(&own.defaults);
        for (accumulator, column) in row.into_iter().zip(given) {
            has_value[*column] = !matches!(accumulator, Accumulator::Default);
            match accumulator {
                Accumulator::Value(value) => accumulators[first + column] = converted(value, own, *column)?,
                Accumulator::Parameter(position) => {
                    tables.expect(position, own.fields[*column].data_type().clone());
                    accumulators[first + column] = Expr::null(own.fields[*column].data_type());
                }
                Accumulator::Default => {}
            }
        }
        let computed = (0..width).filter(|column| !has_value[*column] && own.defaults[*column].as_literal().is_none());
        computed.for_each(|column| defaulted[column].push(first + column));
    }
    for (default, positions) in own.defaults.iter().zip(defaulted).filter(|(_, positions)| !positions.is_empty()) {
        let values = evaluate(vec![default.clone()], positions.len(), context)?.remove(0);
        for (row, position) in positions.into_iter().enumerate() {
            accumulators[position] = Expr::literal(ScalarValue::try_from_array(&values, row).map_err(Error::internal)?);
        }
    }
    // What is no constant yet is computed as the columns of one row.
    let mut computed: Vec<&mut Expr> =
        accumulators.iter_mut().filter(|accumulator| accumulator.as_literal().is_none()).collect();
    for chunk in computed.chunks_mut(ACCUMULATORS_AT_ONCE) {
        let values = evaluate(chunk.iter().map(|accumulator| (**accumulator).clone()).collect(), 1, context)?;
        for (accumulator, value) in chunk.iter_mut().zip(&values) {
            **accumulator = Expr::literal(ScalarValue::try_from_array(value, 0).map_err(Error::internal)?);
        }
    }
    let column = |column: usize| {
        let values =
            accumulators.iter().skip(column).step_by(width).filter_map(|accumulator| accumulator.as_literal().cloned());
        types::recast(&ScalarValue::iter_to_array(values).map_err(Error::internal)?, own.fields[column].data_type())
    };
    Ok(Plan::constant(types::batch((0..width).map(column).collect::<Result<_>>()?, count)?))
}

/// Computes expressions that read no column, once for each of so many rows.
pub fn evaluate(exprs: Vec<Expr>, rows: usize, context: &StatementContext) -> Result<Vec<ArrayRef>> {
    let row =
        Plan::constant(types::batch(vec![], 1)?).project(exprs.into_iter().map(|expr| (String::new(), expr)).collect());
    let mut results = Evaluator::new(&row, &context.settings)?.run(vec![], rows)?;
    results.failures.pop().map_or(Ok(results.columns), |(_, error)| Err(error))
}

impl Session {
    fn on_conflict(&self, entry: &Entry, upsert: &Upsert, context: &StatementContext) -> Result<OnConflict> {
        let keyed = |arrangement: &Arrangement, own: &Columns| {
            let named = own.positions(&upsert.key)?;
            let is_key = named.len() == arrangement.layout.keys
                && named.iter().all(|column| arrangement.layout.key().contains(column));
            Ok::<_, Error>(arrangement.is_unique && (upsert.key.is_empty() || is_key))
        };
        let (arrangement, own) = match &entry.body {
            Body::Table(arrangement, own) if keyed(arrangement, own)? => (arrangement, &entry.written(context)?),
            _ => {
                let message = format!(
                    "ON CONFLICT needs the primary key of a stored table, and \"{}\" has no such key",
                    entry.name
                );
                return Err(Error::query(message).coded("42P10").near("conflict"));
            }
        };
        let (layout, width) = (&arrangement.layout, own.fields.len());
        let (plan, types) =
            (entry.rows(self, context)?, Vec::from_iter(own.fields.iter().map(|field| field.data_type().clone())));
        let all = if let Node::Project(exprs) = &plan.node { exprs.clone() } else { columns(&types) };
        let named: Vec<_> = plan.columns.iter().map(|column| column.name.clone()).zip(all).collect();
        let resolution = context.planner().resolution(upsert, &entry.name, &named, width)?;
        if resolution.values.is_empty() {
            return Ok(OnConflict::Nothing);
        }
        let ((names, values), mut row): ((Vec<_>, Vec<_>), _) =
            (resolution.values.into_iter().unzip(), columns(&types));
        for (column, value) in own.positions(&names)?.into_iter().zip(values) {
            row[column] = converted(value, own, column)?;
        }
        let old =
            layout.columns().into_iter().zip(&types).map(|(value, ty)| value.cast(ty)).collect::<Result<Vec<_>>>()?;
        let both: Vec<Expr> = old.iter().cloned().chain(old.iter().map(|new| new.renumber(|at| width + at))).collect();
        let outputs = substitute(&Vec::from_iter(layout.order.iter().map(|column| row[*column].clone())), &both);
        let conditions =
            Vec::from_iter(Some(resolution.condition).filter(|condition| *condition != Expr::literal(true)));
        let types: Vec<DataType> = [layout.stored_types(), layout.stored_types()].concat();
        Ok(OnConflict::Update(
            Mapper::new(&types, None, &substitute(&conditions, &both), &outputs, &context.settings)?.into(),
        ))
    }
}
