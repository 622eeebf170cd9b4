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

use crate::activity::Purpose;
use crate::bind::Binder;
use crate::changelog::with_op;
use crate::door::{Description, Outcome};
use crate::insert::{Place, Target, appending};
use crate::resolver::{Resolver, open};
use crate::rows::Rows;
use crate::run::Reading;
use crate::runner::Runner;
use crate::session::Session;
use crate::system;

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

    pub fn run(&self, statement: &Statement, runner: &Runner) -> Result<Outcome> {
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
        let tables = &mut Resolver::new(self, runner);
        let known = |batch| Ok(Outcome::Rows(Rows::known(batch)));
        match statement {
            Statement::Select(query) => {
                let plan = typed(runner.planner().query(query, tables)?)?;
                Rows::start(plan, false, self.binder(runner).for_client(&tables.used)).map(Outcome::Rows)
            }
            Statement::Subscribe(query) => {
                let plan = typed(runner.planner().view(query, tables)?)?;
                Rows::start(plan, true, self.binder(runner).for_client(&tables.used)).map(Outcome::Rows)
            }
            Statement::Insert(_) | Statement::CopyTo(..) => {
                let (plans, targets) = self.outputs(statement, tables, runner)?;
                match statement {
                    Statement::Insert(_) => self.insert(plans, targets, "INSERT", runner),
                    _ => self.insert(plans, targets, "COPY", runner),
                }
            }
            Statement::CopyFrom { table, columns, options } => {
                let own = self.entry(table)?.written(runner)?;
                let fields = own
                    .positions(columns)?
                    .into_iter()
                    .map(|at| own.fields[at].as_ref().clone().with_nullable(true))
                    .collect();
                let options = self.access.options(options, runner)?;
                let (file, _) =
                    open(options.get("path").unwrap_or(table), Some(fields), options.clone(), &runner.settings, self)?;
                done("COPY", Some(self.load(table, columns, Plan::scan(file.into()), runner)?))
            }
            Statement::Update { table, columns, query } => {
                done("UPDATE", Some(self.update(table, Some(columns), query, tables, runner)?))
            }
            Statement::Delete { table, query } => {
                done("DELETE", Some(self.update(table, None, query, tables, runner)?))
            }
            Statement::Create { name, replace, what } => self.create(name, *replace, what, tables, runner),
            Statement::Drop { object, names, if_exists, cascade } => {
                self.drop_all(*object, names, *if_exists, *cascade, runner)
            }
            Statement::AddColumn { table, column, if_not_exists } => {
                self.add_column(table, column, *if_not_exists, runner)
            }
            Statement::Describe(query) => {
                let columns = runner.planner().query(query, tables)?.columns;
                let rows = columns.into_iter().map(|column| [column.name, types::name(&column.ty)]);
                known(system::texts(["column_name", "column_type"], rows)?)
            }
            Statement::Explain { statement, analyze } => {
                let lines = if *analyze {
                    self.analyse(statement, tables, runner)
                } else {
                    self.explain(statement, tables, runner)
                };
                known(system::texts(["plan"], lines?.into_iter().map(|line| [line]))?)
            }
            Statement::Show(what) => {
                self.revive_all();
                known(system::show(what, &self.shared)?)
            }
            Statement::Set(name, value) => {
                let warning = self.settings.lock().set(name, value)?;
                warning.into_iter().for_each(|warning| (runner.notify)(warning));
                done("SET", None)
            }
            Statement::Begin { read_only } => {
                if self.transaction.lock().is_some() {
                    (runner.notify)("a transaction is open already".into());
                }
                self.transaction.lock().get_or_insert_default().is_read_only |= read_only;
                done("BEGIN", None)
            }
            Statement::Commit | Statement::Rollback => {
                let ended = self.transaction.lock().take();
                match ended {
                    Some(own) if own.has_failed || matches!(statement, Statement::Rollback) => done("ROLLBACK", None),
                    Some(own) => own.commit(runner).and_then(|()| done("COMMIT", None)),
                    None => done(if matches!(statement, Statement::Commit) { "COMMIT" } else { "ROLLBACK" }, None),
                }
            }
            Statement::StopJob(id) => self.stop(*id, runner).and_then(|()| done("STOP JOB", None)),
        }
    }

    pub fn describe(&self, statement: &Statement, parameters: usize, runner: &Runner) -> Result<Description> {
        let tables = &mut Resolver::new(self, runner);
        let mut plan = |query: &Query| runner.planner().query(query, tables);
        let schema: Option<SchemaRef> = match statement {
            Statement::Select(query) | Statement::Subscribe(query) => {
                let plan = typed(plan(query)?)?;
                let is_changelog =
                    matches!(statement, Statement::Subscribe(_)) || plan.updates() || !Binder::is_job(&plan);
                Some(if is_changelog { with_op(&plan) } else { Schema::new(plan.fields()).into() })
            }
            Statement::Update { query, .. } | Statement::Delete { query, .. } => plan(query).map(|_| None)?,
            Statement::Insert(_) | Statement::CopyTo(..) => {
                let is_job = self.detaches && self.outputs(statement, tables, runner)?.0.iter().any(Plan::is_unbounded);
                is_job.then(|| system::job_id(0).map(|batch| batch.schema())).transpose()?
            }
            Statement::Explain { .. } => Some(system::texts(["plan"], [])?.schema()),
            Statement::Describe(_) | Statement::Show(_) => match self.run(statement, runner)? {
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
        runner: &Runner,
    ) -> Result<(Vec<Plan>, Vec<Target>)> {
        match statement {
            Statement::Insert(inserts) => inserts.iter().map(|insert| self.inserted(insert, tables, runner)).collect(),
            Statement::CopyTo(query, pairs) => {
                let options = self.access.options(pairs, runner)?;
                let plan = appending(typed(runner.planner().query(query, tables)?)?, "a file")?;
                let name = options.target().map(|own| own.name).unwrap_or_default().to_owned();
                let target = Target::new(&name, &plan, Place::Sink(options, WriteMode::Replace));
                Ok((vec![plan], vec![target]))
            }
            _ => Err(Error::query("EXPLAIN takes a SELECT, an INSERT, a COPY TO or a CREATE MATERIALIZED VIEW")),
        }
    }

    fn explain(&self, statement: &Statement, tables: &mut Resolver, runner: &Runner) -> Result<Vec<String>> {
        let binder = self.binder(runner).explaining();
        match statement {
            Statement::Select(query) => binder.explain(vec![typed(runner.planner().query(query, tables)?)?]),
            Statement::Subscribe(query) => {
                binder.explain_view("the result", &runner.planner().view(query, tables)?, false)
            }
            Statement::Create { name, what, .. } if let Creation::MaterializedView(_, query, options) = &**what => {
                binder.explain_view(name, &runner.planner().view(query, tables)?, !options.is_empty())
            }
            _ => binder.explain(self.outputs(statement, tables, runner)?.0),
        }
    }

    /// Runs a statement, and gives its steps with what each did. A query's rows are thrown away.
    fn analyse(&self, statement: &Statement, tables: &mut Resolver, runner: &Runner) -> Result<Vec<String>> {
        let (plans, targets) = match statement {
            Statement::Select(query) => (vec![typed(runner.planner().query(query, tables)?)?], vec![]),
            Statement::Insert(_) | Statement::CopyTo(..) => self.outputs(statement, tables, runner)?,
            _ => return Err(Error::query("EXPLAIN ANALYZE takes a SELECT, an INSERT or a COPY TO")),
        };
        if plans.iter().any(Plan::is_unbounded) {
            return Err(Error::query("EXPLAIN ANALYZE needs a query that ends")
                .hint("add a LIMIT; or start the query, and read its plan in system.queries"));
        }
        if targets.is_empty() {
            let mut binder = self.binder(runner);
            let bound = binder.bind(plans)?;
            Reading::Job(binder.start(&bound, None)?).drain(|_, _| Ok(()))?;
        } else {
            self.admit(matches!(statement, Statement::Insert(_)))?;
            self.write(plans, targets, runner)?;
        }
        let (query, threads) = (&runner.account.query, counted(runner.runtime.workers.count() as u64, "thread"));
        let (millis, limit) =
            (query.began.elapsed().as_secs_f64() * 1000.0, show_bytes(runner.budget.limit_bytes() as u64));
        let total = format!("total: {millis:.1} ms on {threads} and {}; memory_limit {limit}", Topology::get());
        Ok([query.analysed(), vec![total]].concat())
    }

    /// Stops a job or another session's query. A job has ended, finished its files and been forgotten when this returns.
    fn stop(&self, id: u64, runner: &Runner) -> Result<()> {
        let ([running, _], jobs) =
            (runner.runtime.activity.queries(), self.state().map_or(Ok(vec![]), |state| state.jobs())?);
        let stored = Vec::from_iter(jobs.iter().filter(|job| job.id == Some(id)).map(|job| job.number));
        match running.iter().find(|query| query.id == id && query.id != runner.account.query.id) {
            None if stored.is_empty() => {
                return Err(Error::query(format!("no job {id} is running")).hint("see SHOW QUERIES").coded("42704"));
            }
            None => {}
            Some(query) if query.purpose == Purpose::View => {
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
        runner.sync(runner.log(&stored, vec![])?)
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
