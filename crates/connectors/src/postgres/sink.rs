//! Writes each lot in one transaction, and sends it again if the database restarts meanwhile.
//!
//! The transaction also raises the sink's *marker*, its row in the table `tailrace_commits`, to the lot's number, and
//! is left out if that is there already. So no lot counts twice, and a marker past a checkpoint's number shows that the
//! state folder is an older copy. Upserts and deletes can be repeated, so they do without a marker if they must.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use futures::SinkExt;
use tailrace_common::zone::Zone;
use tailrace_common::{Error, Result, types};
use tailrace_plan::source::Notify;
use tokio_postgres::types::Type;

use super::client::{Address, Connection, Failure, wait};
use super::copy;
use super::relation::{Column, Relation};
use super::statements::{Step, Target};
use crate::api::{Sink, Writing};
use crate::runtime::cancellation::{Cancellation, backoff};
use crate::runtime::delivery::{self, DeliveryClient};

/// A sink's row in `tailrace_commits`.
#[derive(Clone)]
struct Marker {
    table: String,
    sink: String,
}

struct Database {
    address: Address,
    table: String,
    patience: Duration,
    connection: Option<Arc<Connection>>,
    cancellation: Cancellation,
    notify: Notify,
}

impl Database {
    /// Does something until it works, or the database has been away for too long.
    fn insist<T>(
        &mut self,
        patience: Duration,
        work: impl Fn(&Arc<Connection>, &Cancellation) -> Result<T, Failure>,
    ) -> Result<T> {
        let (mut since, mut pauses) = (None, backoff(Duration::from_secs(1)));
        loop {
            // Times that have no zone are in UTC to a column that has one.
            let connection =
                self.connection.take().map_or_else(|| self.address.connect(Zone::UTC, &self.cancellation), Ok);
            let outcome = connection.and_then(|connection| Ok((work(&connection, &self.cancellation)?, connection)));
            let Failure { cause, may_pass } = match outcome {
                Ok((value, connection)) => {
                    self.connection = Some(connection);
                    return Ok(value);
                }
                Err(failure) => failure,
            };
            let (is_first, name) = (since.is_none(), &self.address.name);
            let has_time = since.get_or_insert_with(Instant::now).elapsed() < patience;
            if !(may_pass && has_time && self.cancellation.sleep(pauses.next().unwrap_or_default())) {
                return Err(Error::io(format!("write {} in PostgreSQL at {name}", self.table), cause));
            } else if is_first {
                (self.notify)(format!("PostgreSQL at {name} is tried again for up to {patience:?}: {cause}"));
            }
        }
    }

    fn run(&mut self, steps: &[Step]) -> Result<()> {
        self.insist(self.patience, |connection, cancellation| {
            wait(cancellation, transact(connection.clone(), None, steps.to_vec()))
        })?;
        Ok(())
    }

    /// Runs steps unless a marker has reached their number. Also says whether the database was tried more than once.
    fn run_once(&mut self, marker: &Marker, number: u64, steps: &[Step]) -> Result<(Option<u64>, bool)> {
        let attempts = Cell::new(0);
        let reached = self.insist(self.patience, |connection, cancellation| {
            attempts.set(attempts.get() + 1);
            wait(cancellation, transact(connection.clone(), Some((marker.clone(), number)), steps.to_vec()))
        })?;
        Ok((reached, attempts.get() > 1))
    }
}

/// Raises a marker to a number and runs steps, in one transaction. If the marker has reached that number already,
/// nothing changes, and its value is returned.
async fn transact(
    connection: Arc<Connection>,
    mark: Option<(Marker, u64)>,
    steps: Vec<Step>,
) -> Result<Option<u64>, Failure> {
    let client = connection.begin().await?;
    if let Some((Marker { table, sink }, number)) = mark {
        let raise = format!(
            "INSERT INTO {table} AS own VALUES ($1, $2) ON CONFLICT (sink) DO UPDATE SET lot = $2 WHERE own.lot < $2"
        );
        if client.execute_typed(&raise, &[(&sink, Type::TEXT), (&(number as i64), Type::INT8)]).await? == 0 {
            let read = format!("SELECT lot FROM {table} WHERE sink = $1");
            let reached: i64 = client.query_typed_one(&read, &[(&sink, Type::TEXT)]).await?.try_get(0)?;
            return connection.commit().await.map(|()| Some(reached as u64));
        }
    }
    for step in steps {
        match step {
            Step::Run(sql) => client.batch_execute(&sql).await?,
            Step::Copy(target, pieces) => {
                let mut copy = std::pin::pin!(client.copy_in(&format!("COPY {target} FROM STDIN")).await?);
                for piece in pieces {
                    copy.send(piece).await?;
                }
                copy.finish().await?;
            }
        }
    }
    connection.commit().await.map(|()| None)
}

struct Writer {
    database: Database,
    target: Target,
    marker: Option<Marker>,
}

pub fn open(writing: Writing) -> Result<Box<dyn Sink>> {
    let (options, cancellation, fields) =
        (writing.options, Cancellation::after(&writing.interrupt), writing.schema.fields());
    let (address, name) = (Address::new(options)?, options.required("table-name")?);
    let patience = options.duration("connection.max-retry-timeout")?.unwrap_or(Duration::from_secs(60));
    let mut database = Database {
        address,
        table: name.into(),
        patience,
        connection: None,
        cancellation: cancellation.clone(),
        notify: writing.notify.clone(),
    };
    // A database that a new job cannot reach is more likely misnamed than restarting.
    let resumes = writing.saved::<u64>()?.is_some();
    let (relation, columns) =
        database.insist(if resumes { patience } else { Duration::ZERO }, |connection, cancellation| {
            let relation = Relation::find(connection, name, cancellation)?;
            let columns = relation.columns_for(fields).into_iter().collect::<Result<Vec<_>, _>>()?;
            Ok((relation, columns))
        })?;
    let keys = options.roles.key_columns(fields)?;
    let target = Target {
        relation,
        columns: columns.iter().map(Column::quoted).collect(),
        keys: keys.iter().map(|key| columns[*key].quoted()).collect(),
    };
    let mut writer = Writer { database, target, marker: None };
    writer.check(&writing)?;
    delivery::open(&writing, Box::new(move |batch| encode(batch, &columns, &keys)), writer, &cancellation)
}

/// Each row's line; and if there are keys, its key's line and whether it comes or goes.
fn encode(batch: &RecordBatch, columns: &[Column], keys: &[usize]) -> Result<RecordBatch> {
    let (rows, (ops, values)) = (batch.num_rows(), batch.columns().split_at(batch.num_columns() - columns.len()));
    let lines = |all: &[usize]| {
        delivery::column(rows, copy::line(all.iter().map(|at| (&values[*at], columns[*at].is_array()))))
    };
    let mut encoded = vec![lines(&Vec::from_iter(0..columns.len()))?];
    if !keys.is_empty() {
        let comes = |ops: &arrow::array::ArrayRef| BooleanArray::from_unary(ops.as_string::<i32>(), |op| op == "+");
        encoded.extend([lines(keys)?, Arc::new(ops.first().map_or_else(|| vec![true; rows].into(), comes))]);
    }
    types::batch(encoded, rows)
}

impl Writer {
    /// Has the database refuse now what it would refuse with rows, and sets up the marker.
    fn check(&mut self, writing: &Writing) -> Result<()> {
        let appends = self.target.keys.is_empty();
        let cure = "it takes the right to insert and update, and a unique index on just the columns of the key";
        self.database.run(&self.target.rehearsal()).map_err(|error| if appends { error } else { error.hint(cure) })?;
        if !appends && writing.resumable.is_none() {
            return Ok(());
        }
        let marker = Marker { table: format!("{}.tailrace_commits", self.target.relation.schema), sink: writing.id() };
        let create =
            format!("CREATE TABLE IF NOT EXISTS {} (sink text PRIMARY KEY, lot bigint NOT NULL)", marker.table);
        // Two sinks may make the table at once, or this one may lack the right to.
        let marked = self.database.run_once(&marker, 0, &[]).or_else(|_| {
            let created = self.database.run(&[Step::Run(create.clone())]);
            self.database.run_once(&marker, 0, &[]).map_err(|error| created.err().unwrap_or(error))
        });
        match marked {
            Ok(_) => self.marker = Some(marker),
            Err(error) if appends => return Err(error.hint(format!("appends need all rights on this table: {create}"))),
            Err(_) => (writing.notify)(format!(
                "an older copy of the state folder will not be recognised without all rights on this table: {create}"
            )),
        }
        Ok(())
    }

    fn steps(&self, lot: &[RecordBatch]) -> Result<Vec<Step>> {
        let appends = self.target.keys.is_empty();
        if lot.iter().any(|batch| (batch.num_columns() == 1) != appends) {
            return Err(Error::query("the stored state is of a table with another key").hint("change the table back"));
        }
        Ok(if appends { self.target.append(lot) } else { self.target.changes(lot) })
    }
}

impl DeliveryClient for Writer {
    fn resume(&mut self, last: u64, writing: &Writing) -> Result<u64> {
        let steps = self.steps(writing.pending())?;
        let Some(marker) = &self.marker else { return self.database.run(&steps).map(|()| last) };
        let reached = self.database.run_once(marker, last, &steps)?.0.unwrap_or(last);
        if reached > last {
            writing.allow_repeats(&format!("the table {} in PostgreSQL", self.database.table))?;
        }
        Ok(reached)
    }

    fn deliver(&mut self, number: u64, lot: &[RecordBatch]) -> Result<()> {
        let steps = self.steps(lot)?;
        let Some(marker) = &self.marker else { return self.database.run(&steps) };
        match self.database.run_once(marker, number, &steps)? {
            (None, _) => Ok(()),
            // An attempt has committed, and only its answer was lost.
            (Some(reached), true) if reached == number => Ok(()),
            _ => {
                let action = format!("write {} in PostgreSQL", self.database.table);
                let error = Error::io(action, "a run from another copy of the state folder writes it too");
                Err(error.hint("run one copy at a time, or start the second job with an empty folder"))
            }
        }
    }

    fn retire(&mut self) {
        if let Some((connection, Marker { table, sink })) = self.database.connection.take().zip(self.marker.take()) {
            let _ = wait(&self.database.cancellation, async move {
                let delete = format!("DELETE FROM {table} WHERE sink = $1");
                connection.begin().await?.execute_typed(&delete, &[(&sink, Type::TEXT)]).await?;
                connection.commit().await
            });
        }
    }
}
