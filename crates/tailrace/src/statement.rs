//! What each statement does: changes the session, or becomes a job to run.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Fields};
use tailrace_connectors::{Options, WriteMode};
use tailrace_plan::expr::Expr;
use tailrace_plan::job::Job;
use tailrace_plan::node::Plan;
use tailrace_plan::settings::Settings;
use tailrace_plan::source::Notify;
use tailrace_plan::{Error, Result, types};
use tailrace_sql::{Insert, Planner, Statement};

use crate::catalog::{Catalog, Entry, Resolver, open};

/// What statements leave for those after them.
#[derive(Default)]
pub struct Session {
    pub catalog: Catalog,
    pub settings: Settings,
}

/// What is left to do of a statement.
pub enum Action {
    Nothing,
    /// A result that is already known.
    Show(RecordBatch),
    /// A job whose one output is the result.
    Select(Job),
    /// A job with an output for each of these files.
    Write(Job, Vec<Options>, WriteMode),
}

impl Session {
    pub fn prepare(&mut self, statement: &Statement, notify: &Notify, interrupt: &Arc<AtomicBool>) -> Result<Action> {
        let planner = Planner { settings: &self.settings, notify };
        let mut tables =
            Resolver { catalog: &mut self.catalog, settings: &self.settings, interrupt, paths: HashMap::new() };
        match statement {
            Statement::Select(query) => {
                return Ok(Action::Select(Job::new(&[typed(planner.query(query, &mut tables)?)?], &self.settings)?));
            }
            Statement::Copy(query, pairs) => {
                let (options, plan) = (options(pairs, notify)?, appending(typed(planner.query(query, &mut tables)?)?)?);
                return Ok(Action::Write(Job::new(&[plan], &self.settings)?, vec![options], WriteMode::Replace));
            }
            Statement::Insert(inserts) => {
                let (mut plans, mut sinks) = (vec![], Vec::<Options>::new());
                for insert in inserts {
                    let read_only = || {
                        Error::query(format!("\"{}\" cannot be written to", insert.table))
                            .hint("only a table with a path can")
                            .near(&insert.table)
                    };
                    let (options, fields) = tables.catalog.get(&insert.table)?.sink.clone().ok_or_else(read_only)?;
                    plans.push(appending(fitted(planner.query(&insert.query, &mut tables)?, insert, &fields)?)?);
                    sinks.push(options);
                }
                return Ok(Action::Write(Job::new(&plans, &self.settings)?, sinks, WriteMode::Append));
            }
            Statement::Describe(query) => {
                let columns = planner.query(query, &mut tables)?.columns;
                let (names, types) = columns.into_iter().map(|column| (column.name, types::name(&column.ty))).unzip();
                return show([("column_name", names), ("column_type", types)]);
            }
            Statement::Explain(inner)
                if matches!(**inner, Statement::Select(_) | Statement::Copy(..) | Statement::Insert(_)) =>
            {
                if let Action::Select(job) | Action::Write(job, ..) = self.prepare(inner, notify, interrupt)? {
                    return show([("plan", job.explain())]);
                }
            }
            Statement::Explain(_) => return Err(Error::query("EXPLAIN takes a SELECT, an INSERT or a COPY")),
            Statement::CreateTable { name, replace, definition } if tables.catalog.may_create(name, *replace)? => {
                let options = options(&definition.options, notify)?;
                let table = open(name, planner.stored_fields(definition)?, options.clone(), &self.settings, interrupt)?;
                let sink = options.get("path").is_some().then(|| (options, table.fields.clone()));
                self.catalog.insert(name, Entry { plan: planner.table(definition, table)?, sink });
            }
            Statement::CreateView { name, replace, columns, query } if tables.catalog.may_create(name, *replace)? => {
                let mut plan = planner.view(query, &mut tables)?;
                if columns.len() > plan.columns.len() {
                    return Err(Error::query(format!(
                        "the view names {} columns, but its query has {}",
                        columns.len(),
                        plan.columns.len()
                    )));
                }
                plan.columns.iter_mut().zip(columns).for_each(|(column, name)| column.name.clone_from(name));
                self.catalog.insert(name, Entry { plan, sink: None });
            }
            Statement::CreateTable { .. } | Statement::CreateView { .. } => {}
            Statement::Drop { name, if_exists } => {
                self.catalog.remove(name).or_else(|error| if *if_exists { Ok(()) } else { Err(error) })?
            }
            Statement::Set(name, value) => {
                self.settings.set(name, value)?.into_iter().for_each(|warning| notify(warning))
            }
        }
        Ok(Action::Nothing)
    }
}

fn show<const N: usize>(columns: [(&str, Vec<String>); N]) -> Result<Action> {
    Ok(Action::Show(RecordBatch::try_from_iter(
        columns.map(|(name, texts)| (name, Arc::new(StringArray::from(texts)) as ArrayRef)),
    )?))
}

fn options(pairs: &[(String, String)], notify: &Notify) -> Result<Options> {
    let pairs = pairs.iter().map(|(name, value)| Ok((name.clone(), with_environment(value)?)));
    let (options, warnings) = Options::new(pairs.collect::<Result<Vec<_>>>()?)?;
    warnings.into_iter().for_each(|warning| notify(warning));
    Ok(options)
}

/// Puts an environment variable in the place of each `{{ NAME }}`.
fn with_environment(value: &str) -> Result<String> {
    let Some((before, (name, after))) =
        value.split_once("{{").and_then(|(before, rest)| Some((before, rest.split_once("}}")?)))
    else {
        return Ok(value.into());
    };
    let variable = std::env::var(name.trim())
        .map_err(|_| Error::query(format!("the environment variable {} is not set", name.trim())).near(value))?;
    Ok(format!("{before}{variable}{}", with_environment(after)?))
}

/// A result whose columns of bare NULLs are text.
fn typed(plan: Plan) -> Result<Plan> {
    if plan.columns.is_empty() {
        return Err(Error::query("the query selects no column"));
    }
    let with_type = |(name, value): (String, Expr)| {
        (name, if value.ty == DataType::Null { Expr::null(&DataType::Utf8) } else { value })
    };
    let outputs = plan.named(0..plan.columns.len()).into_iter().map(with_type).collect();
    Ok(plan.project(outputs))
}

fn appending(plan: Plan) -> Result<Plan> {
    if plan.updates() {
        return Err(Error::query("the result updates, and a file can only be added to")
            .hint("group by a window, so that each row is final"));
    }
    Ok(plan)
}

/// A query's result as the columns of the table that it is inserted into.
fn fitted(plan: Plan, insert: &Insert, fields: &Fields) -> Result<Plan> {
    let names = || fields.iter().map(|field| field.name());
    let position = |name: &String| {
        names()
            .position(|known| known.to_lowercase() == name.to_lowercase())
            .ok_or_else(|| Error::query(format!("column \"{name}\" does not exist")).suggest(name, names()).near(name))
    };
    let targets: Vec<usize> = if insert.columns.is_empty() {
        (0..fields.len()).collect()
    } else {
        insert.columns.iter().map(position).collect::<Result<_>>()?
    };
    if targets.len() != plan.columns.len() {
        let message =
            format!("\"{}\" takes {} columns, but the query has {}", insert.table, targets.len(), plan.columns.len());
        return Err(Error::query(message).near(&insert.table));
    }
    let value = |(index, field): (usize, &Arc<arrow::datatypes::Field>)| {
        let value = targets
            .iter()
            .position(|target| *target == index)
            .map_or(Expr::null(field.data_type()), |column| plan.column(column));
        Ok((
            field.name().clone(),
            value
                .cast(field.data_type())
                .map_err(|error| error.hint(format!("it is for column \"{}\"", field.name())))?,
        ))
    };
    let outputs = fields.iter().enumerate().map(value).collect::<Result<_>>()?;
    Ok(plan.project(outputs))
}
