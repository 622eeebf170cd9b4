//! What each statement does.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::datatypes::{DataType, Schema, SchemaRef};
use tailrace_common::error::counted;
use tailrace_common::text::size::show_bytes;
use tailrace_common::{Error, Result, types};
use tailrace_connectors::WriteMode;
use tailrace_expr::Expr;
use tailrace_plan::node::Plan;
use tailrace_sql::{Creation, Query, Statement};
use tailrace_stream::Topology;

use crate::api::frontend::{Description, Outcome};
use crate::dml::insert::{Target, TargetKind, appending};
use crate::query::changelog::with_op;
use crate::query::launcher::Launcher;
use crate::query::resolver::{Resolver, open};
use crate::query::rows::Rows;
use crate::runtime::activity::QueryKind;
use crate::runtime::context::StatementContext;
use crate::runtime::job::Cursor;
use crate::session::{Session, system};

pub fn done(command: &'static str, rows: Option<u64>) -> Result<Outcome> {
    Ok(Outcome::Done { command, rows })
}

impl Session {
    /// Whether its transaction, if it has one, lets a statement run.
    pub fn admit(&self, writes: bool) -> Result<()> {
        match &*self.transaction.lock() {
            Some(own) if own.has_failed => {
                Err(Error::query("the transaction has failed, so nothing runs until it ends")
                    .hint("write ROLLBACK")
                    .coded("25P02"))
            }
            Some(own) if own.is_read_only && writes => {
                Err(Error::query("the transaction is READ ONLY").hint("end it, or begin it without").coded("25006"))
            }
            _ => Ok(()),
        }
    }

    pub fn run(&self, statement: &Statement, context: &StatementContext) -> Result<Outcome> {
        use Statement::{AddColumn, CopyFrom, Create, Delete, Drop, Insert, Update};
        if !matches!(statement, Statement::Commit | Statement::Rollback) {
            self.admit(matches!(
                statement,
                Insert(_)
                    | Update { .. }
                    | Delete { .. }
                    | CopyFrom { .. }
                    | Create { .. }
                    | Drop { .. }
                    | AddColumn { .. }
            ))?;
        }
        let tables = &mut Resolver::new(self, context);
        let known = |batch| Ok(Outcome::Rows(Rows::known(batch)));
        match statement {
            Statement::Select(query) => {
                let plan = typed(context.planner().query(query, tables)?)?;
                Rows::start(plan, false, self.launcher(context).for_client(&tables.used)).map(Outcome::Rows)
            }
            Statement::Subscribe(query) => {
                let plan = typed(context.planner().view(query, tables)?)?;
                Rows::start(plan, true, self.launcher(context).for_client(&tables.used)).map(Outcome::Rows)
            }
            Statement::Insert(_) | Statement::CopyTo(..) => {
                let (plans, targets) = self.outputs(statement, tables, context)?;
                match statement {
                    Statement::Insert(_) => self.insert(plans, targets, "INSERT", context),
                    _ => self.insert(plans, targets, "COPY", context),
                }
            }
            Statement::CopyFrom { table, columns, options } => {
                let own = self.entry(table)?.written(context)?;
                let fields = own
                    .positions(columns)?
                    .into_iter()
                    .map(|at| own.fields[at].as_ref().clone().with_nullable(true))
                    .collect();
                let options = self.access.options(options, context)?;
                let (file, _) =
                    open(options.get("path").unwrap_or(table), Some(fields), options.clone(), &context.settings, self)?;
                done("COPY", Some(self.load(table, columns, Plan::scan(file.into()), context)?))
            }
            Statement::Update { table, columns, query } => {
                done("UPDATE", Some(self.update(table, Some(columns), query, tables, context)?))
            }
            Statement::Delete { table, query } => {
                done("DELETE", Some(self.update(table, None, query, tables, context)?))
            }
            Statement::Create { name, replace, what } => self.create(name, *replace, what, tables, context),
            Statement::Drop { object, names, if_exists, cascade } => {
                self.drop_all(*object, names, *if_exists, *cascade, context)
            }
            Statement::AddColumn { table, column, if_not_exists } => {
                self.add_column(table, column, *if_not_exists, context)
            }
            Statement::Describe(query) => {
                let columns = context.planner().query(query, tables)?.columns;
                let rows = columns.into_iter().map(|column| [column.name, types::name(&column.ty)]);
                known(system::texts(["column_name", "column_type"], rows)?)
            }
            Statement::Explain { statement, analyze } => {
                let lines = if *analyze {
                    self.analyse(statement, tables, context)
                } else {
                    self.explain(statement, tables, context)
                };
                known(system::texts(["plan"], lines?.into_iter().map(|line| [line]))?)
            }
            Statement::Show(what) => {
                self.restore_all();
                known(system::show(what, &self.shared)?)
            }
            Statement::Set(name, value) => {
                let warning = self.settings.lock().set(name, value)?;
                warning.into_iter().for_each(|warning| (context.notify)(warning));
                done("SET", None)
            }
            Statement::Begin { read_only } => {
                if self.transaction.lock().is_some() {
                    (context.notify)("a transaction is open already".into());
                }
                self.transaction.lock().get_or_insert_default().is_read_only |= read_only;
                done("BEGIN", None)
            }
            Statement::Commit | Statement::Rollback => {
                let ended = self.transaction.lock().take();
                match ended {
                    Some(own) if own.has_failed || matches!(statement, Statement::Rollback) => done("ROLLBACK", None),
                    Some(own) => own.commit(context).and_then(|()| done("COMMIT", None)),
                    None => done(if matches!(statement, Statement::Commit) { "COMMIT" } else { "ROLLBACK" }, None),
                }
            }
            Statement::StopJob(id) => self.stop(*id, context).and_then(|()| done("STOP JOB", None)),
        }
    }

    pub fn describe(
        &self,
        statement: &Statement,
        parameters: usize,
        context: &StatementContext,
    ) -> Result<Description> {
        let tables = &mut Resolver::new(self, context);
        let mut plan = |query: &Query| context.planner().query(query, tables);
        let schema: Option<SchemaRef> = match statement {
            Statement::Select(query) | Statement::Subscribe(query) => {
                let plan = typed(plan(query)?)?;
                let is_changelog =
                    matches!(statement, Statement::Subscribe(_)) || plan.updates() || !Launcher::is_job(&plan);
                Some(if is_changelog { with_op(&plan) } else { Schema::new(plan.fields()).into() })
            }
            Statement::Update { query, .. } | Statement::Delete { query, .. } => plan(query).map(|_| None)?,
            Statement::Insert(_) | Statement::CopyTo(..) => {
                let is_job =
                    self.detaches && self.outputs(statement, tables, context)?.0.iter().any(Plan::is_unbounded);
                is_job.then(|| system::job_id(0).map(|batch| batch.schema())).transpose()?
            }
            Statement::Explain { .. } => Some(system::texts(["plan"], [])?.schema()),
            Statement::Describe(_) | Statement::Show(_) => match self.run(statement, context)? {
                Outcome::Rows(rows) => Some(rows.schema()),
                Outcome::Done { .. } => None,
            },
            _ => None,
        };
        Ok(Description { parameters: (0..parameters).map(|at| tables.parameters.remove(&at)).collect(), schema })
    }

    /// The queries of an `INSERT` or a `COPY TO`, and where their rows go.
    fn outputs(
        &self,
        statement: &Statement,
        tables: &mut Resolver,
        context: &StatementContext,
    ) -> Result<(Vec<Plan>, Vec<Target>)> {
        match statement {
            Statement::Insert(inserts) => inserts.iter().map(|insert| self.inserted(insert, tables, context)).collect(),
            Statement::CopyTo(query, pairs) => {
                let options = self.access.options(pairs, context)?;
                let plan = appending(typed(context.planner().query(query, tables)?)?, "a file")?;
                let name = options.target().map(|own| own.name).unwrap_or_default().to_owned();
                let target = Target::new(&name, &plan, TargetKind::Sink(options, WriteMode::Replace));
                Ok((vec![plan], vec![target]))
            }
            _ => Err(Error::query("EXPLAIN takes a SELECT, an INSERT, a COPY TO or a CREATE MATERIALIZED VIEW")),
        }
    }

    fn explain(&self, statement: &Statement, tables: &mut Resolver, context: &StatementContext) -> Result<Vec<String>> {
        let launcher = self.launcher(context).explaining();
        match statement {
            Statement::Select(query) => launcher.explain(vec![typed(context.planner().query(query, tables)?)?]),
            Statement::Subscribe(query) => {
                launcher.explain_view("the result", &context.planner().view(query, tables)?, false)
            }
            Statement::Create { name, what, .. } if let Creation::MaterializedView(_, query, options) = &**what => {
                launcher.explain_view(name, &context.planner().view(query, tables)?, !options.is_empty())
            }
            _ => launcher.explain(self.outputs(statement, tables, context)?.0),
        }
    }

    /// Runs a statement, and gives its steps with what each did. A query's rows are thrown away.
    fn analyse(&self, statement: &Statement, tables: &mut Resolver, context: &StatementContext) -> Result<Vec<String>> {
        let (plans, targets) = match statement {
            Statement::Select(query) => (vec![typed(context.planner().query(query, tables)?)?], vec![]),
            Statement::Insert(_) | Statement::CopyTo(..) => self.outputs(statement, tables, context)?,
            _ => return Err(Error::query("EXPLAIN ANALYZE takes a SELECT, an INSERT or a COPY TO")),
        };
        if plans.iter().any(Plan::is_unbounded) {
            return Err(Error::query("EXPLAIN ANALYZE needs a query that ends")
                .hint("add a LIMIT; or start the query, and read its plan in system.queries"));
        }
        if targets.is_empty() {
            let mut launcher = self.launcher(context);
            let bound = launcher.bind(plans)?;
            Cursor::Job(launcher.start(&bound, None)?).drain(|_, _| Ok(()))?;
        } else {
            self.admit(matches!(statement, Statement::Insert(_)))?;
            self.write(plans, targets, context)?;
        }
        let (query, threads) = (&context.guard.query, counted(context.runtime.workers.count() as u64, "thread"));
        let (millis, limit) =
            (query.began.elapsed().as_secs_f64() * 1000.0, show_bytes(context.budget.limit_bytes() as u64));
        let total = format!("total: {millis:.1} ms on {threads} and {}; memory_limit {limit}", Topology::get());
        Ok([query.analysed(), vec![total]].concat())
    }

    /// Stops a job or another session's query. A job has ended, finished its files and been forgotten when this returns.
    fn stop(&self, id: u64, context: &StatementContext) -> Result<()> {
        let ([running, _], jobs) =
            (context.runtime.activity.queries(), self.state().map_or(Ok(vec![]), |state| state.jobs())?);
        let stored = Vec::from_iter(jobs.iter().filter(|job| job.id == Some(id)).map(|job| job.number));
        match running.iter().find(|query| query.id == id && query.id != context.guard.query.id) {
            None if stored.is_empty() => {
                return Err(Error::query(format!("no job {id} is running")).hint("see SHOW QUERIES").coded("42704"));
            }
            None => {}
            Some(query) if query.kind == QueryKind::View => {
                return Err(Error::query(format!("query {id} feeds a view")).hint("to stop it, drop the view"));
            }
            Some(query) => {
                query.interrupt.store(true, Relaxed);
                let jobs: Vec<_> =
                    self.shared.jobs.lock().extract_if(.., |(_, own)| Arc::ptr_eq(own, &query.interrupt)).collect();
                jobs.into_iter().for_each(|(thread, _)| _ = thread.join());
                // Its last checkpoint may hold rows that their sink has not got.
                if let Some(error) = query.failure.lock().clone().filter(|_| !stored.is_empty()) {
                    let cure = "the job has stopped, and goes on at the next start. A second STOP JOB forgets it, with its rows";
                    return Err(error.hint(cure));
                }
            }
        }
        context.sync(context.log(&stored, vec![])?)
    }
}

/// A result whose columns of bare NULLs are text.
pub fn typed(plan: Plan) -> Result<Plan> {
    if plan.columns.is_empty() {
        return Err(Error::query("the query selects no column"));
    }
    let with_type = |(name, value): (String, Expr)| {
        (name, if value.ty == DataType::Null { Expr::null(&DataType::Utf8) } else { value })
    };
    let outputs = plan.named(0..plan.columns.len()).into_iter().map(with_type).collect();
    Ok(plan.project(outputs))
}
