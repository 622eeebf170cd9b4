//! Plans what a statement inserts: rows with the columns of their target.

use std::sync::Arc;

use arrow::datatypes::DataType;
use tailrace_common::{Error, Result};
use tailrace_connectors::{Destination, WriteMode};
use tailrace_expr::constraints::require;
use tailrace_expr::{Expr, Op};
use tailrace_plan::node::{Node, Plan};
use tailrace_plan::source::Source;
use tailrace_plan::view::{columns, substitute};
use tailrace_sql::{ConflictTable, ConflictUpdate, Insert, Statement, Upsert};
use tailrace_views::{Arrangement, Mapper};

use super::target::{OnConflict, Target, TargetKind};
use super::values::{assign_parameters, column_count_error, converted, values};
use crate::catalog::{Body, Columns, Entry};
use crate::query::launcher::Launcher;
use crate::query::resolver::Resolver;
use crate::runtime::context::StatementContext;

/// Plans the queries of an `INSERT` or a `COPY TO`, and returns them with their targets.
pub fn plan_outputs(statement: &Statement, tables: &mut Resolver) -> Result<(Vec<Plan>, Vec<Target>)> {
    match statement {
        Statement::Insert(inserts) => inserts.iter().map(|insert| plan_insert(insert, tables)).collect(),
        Statement::CopyTo(query, pairs) => {
            let options = tables.context.table_options(pairs)?;
            let plan = appending(tables.plan_result(query)?, "a file")?;
            let name = options.target().map(|destination| destination.name).unwrap_or_default().to_owned();
            let target = Target::new(&name, &plan, TargetKind::Sink(options, WriteMode::Replace));
            Ok((vec![plan], vec![target]))
        }
        _ => Err(Error::query("EXPLAIN takes a SELECT, an INSERT, a COPY TO or a CREATE MATERIALIZED VIEW")),
    }
}

/// Plans the rows of an `INSERT`, with all the columns of its target.
fn plan_insert(insert: &Insert, tables: &mut Resolver) -> Result<(Plan, Target)> {
    let context = tables.context;
    let entry = tables.names.entry(&insert.table)?;
    let declared = &entry.written(context)?;
    let mut given = declared.positions(&insert.columns)?;
    if insert.columns.is_empty() && !entry.is_plain() {
        given.truncate(context.width(&format!("into {}", entry.name), given.len()));
    }
    assign_parameters(&insert.query, declared, &given, context);
    let rows = match context.planner().values_rows(&insert.query)?.filter(|_| !entry.is_plain()) {
        Some(rows) => {
            let named = std::mem::replace(&mut given, declared.positions(&[])?);
            values(rows, &entry.name, declared, &named, context)?
        }
        None => context.planner().query(&insert.query, tables)?,
    };
    let (rows, target) = target(entry.clone(), declared, &given, rows)?;
    let Some(upsert) = &insert.on_conflict else { return Ok((rows, target)) };
    let (rows, on_conflict) = plan_on_conflict(&entry, upsert, rows, tables)?;
    if rows.updates() || !Launcher::is_job(&rows) {
        return Err(Error::query("ON CONFLICT takes rows that are final, and the result updates")
            .hint("leave it out: each update replaces its row"));
    }
    Ok((rows, Target { kind: TargetKind::Stored(entry, Some(on_conflict)), ..target }))
}

/// Plans rows for some `columns` of a table, or for all if none is named, as `COPY FROM` inserts them.
pub fn plan_copy(
    entry: Arc<Entry>,
    columns: &[String],
    rows: Plan,
    context: &StatementContext,
) -> Result<(Plan, Target)> {
    let written = entry.written(context)?;
    target(entry, &written, &written.positions(columns)?, rows)
}

/// Fails if the result of `plan` updates, since `what` can only be appended to.
fn appending(plan: Plan, what: &str) -> Result<Plan> {
    if plan.updates() || !Launcher::is_job(&plan) {
        return Err(Error::query(format!("the result updates, and {what} can only be added to"))
            .hint("group by a window, so that each row is final"));
    }
    Ok(plan)
}

/// Extends `rows`, which have the `given` columns of an entry, to all its columns, and returns them with the entry as
/// their target.
fn target(entry: Arc<Entry>, declared: &Columns, given: &[usize], rows: Plan) -> Result<(Plan, Target)> {
    if given.len() != rows.columns.len() {
        return Err(column_count_error(&entry.name, given.len(), rows.columns.len()));
    }
    let value = |column: usize| {
        let name = declared.fields[column].name();
        let default = &declared.defaults[column];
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
        let value = converted(value, declared, column)?;
        // A stream's log keeps all its batches in the zone that the stream was created under.
        let stream = matches!(entry.body, Body::Stream(..)).then_some(entry.columns()?);
        Ok((name.clone(), value.cast(stream.unwrap_or(declared).fields[column].data_type())?))
    };
    let outputs = (0..declared.fields.len()).map(value).collect::<Result<_>>()?;
    // The target describes the query's columns and not the table's, since columns may be added to a table while a job
    // writes to it.
    let stored = Target::new(&entry.name.to_lowercase(), &rows, TargetKind::Stored(entry.clone(), None));
    let rows = rows.project(outputs);
    match &entry.body {
        Body::External(Some((options, _))) if let Some(Destination { name, noun, updates }) = options.target() => {
            // Tables with one path share its file.
            let name =
                options.get("path").map_or_else(|| format!("{name} of {}", entry.name.to_lowercase()), String::from);
            let required = declared.fields.iter().enumerate().filter(|(_, field)| !field.is_nullable());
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

/// Compiles the `ON CONFLICT` clause of an `INSERT` of `rows` into `entry`. The rows come back with the values of the
/// clause's subqueries before their own columns.
fn plan_on_conflict(entry: &Entry, upsert: &Upsert, rows: Plan, tables: &mut Resolver) -> Result<(Plan, OnConflict)> {
    let context = tables.context;
    let keyed = |arrangement: &Arrangement, declared: &Columns| {
        let named = declared.positions(&upsert.key)?;
        let is_key = named.len() == arrangement.layout.keys
            && named.iter().all(|column| arrangement.layout.key().contains(column));
        Ok::<_, Error>(arrangement.is_unique && (upsert.key.is_empty() || is_key))
    };
    let (arrangement, declared) = match &entry.body {
        Body::Table(arrangement, declared) if keyed(arrangement, declared)? => (arrangement, &entry.written(context)?),
        _ => {
            let message =
                format!("ON CONFLICT needs the primary key of a stored table, and \"{}\" has no such key", entry.name);
            return Err(Error::query(message).coded("42P10").near("conflict"));
        }
    };
    let layout = &arrangement.layout;
    let width = declared.fields.len();
    let plan = entry.rows(context)?;
    let types = Vec::from_iter(declared.fields.iter().map(|field| field.data_type().clone()));
    let all = if let Node::Project(exprs) = &plan.node { exprs.clone() } else { columns(&types) };
    let named: Vec<_> = plan.columns.iter().map(|column| column.name.clone()).zip(all).collect();
    let table = ConflictTable { name: &entry.name, columns: &named, key: layout.key() };
    let ConflictUpdate { rows, values, condition } = context.planner().conflict_update(upsert, table, rows, tables)?;
    if values.is_empty() {
        return Ok((rows, OnConflict::Nothing));
    }
    let ((names, values), mut row): ((Vec<_>, Vec<_>), _) = (values.into_iter().unzip(), columns(&types));
    for (column, value) in declared.positions(&names)?.into_iter().zip(values) {
        row[column] = converted(value, declared, column)?;
    }
    let old = layout.columns().into_iter().zip(&types).map(|(value, ty)| value.cast(ty)).collect::<Result<Vec<_>>>()?;
    let subqueries = rows.columns[..rows.columns.len() - width].iter().map(|column| column.ty.clone());
    let input_types: Vec<DataType> = [layout.stored_types(), layout.stored_types(), subqueries.collect()].concat();
    let new = old.iter().map(|new| new.renumber(|at| width + at));
    let inputs = Vec::from_iter(old.iter().cloned().chain(new).chain(columns(&input_types).split_off(2 * width)));
    let outputs = substitute(&Vec::from_iter(layout.order.iter().map(|column| row[*column].clone())), &inputs);
    let conditions = Vec::from_iter(Some(condition).filter(|condition| *condition != Expr::literal(true)));
    let mapper = Mapper::new(&input_types, None, &substitute(&conditions, &inputs), &outputs, &context.settings)?;
    Ok((rows, OnConflict::Update(mapper.into())))
}
