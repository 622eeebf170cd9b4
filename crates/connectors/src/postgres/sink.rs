//! Writes each sink batch in one transaction, and sends it again if the database restarts meanwhile.
//!
//! The transaction also raises the sink's *commit marker*, its row in the table `tailrace_commits`, to the batch's
//! number, and does nothing if the marker has reached that already. So no batch counts twice, and a marker past a
//! checkpoint's number shows that the state folder is an older copy. Upserts and deletes can be repeated, so they do
//! without a marker if they must.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use futures::SinkExt;
use tailrace_common::zone::Zone;
use tailrace_common::{Error, Result, types};
use tailrace_plan::source::Notify;
use tokio_postgres::types::Type;

use super::catalog::{RemoteColumn, RemoteTable};
use super::client::{DatabaseAddress, DatabaseConnection, DatabaseError, wait};
use super::encode;
use super::statements::{Step, TargetTable};
use crate::api::{Sink, Writing};
use crate::runtime::cancellation::{Cancellation, backoff};
use crate::runtime::delivery::{self, DeliveryClient};

/// A sink's row in `tailrace_commits`.
#[derive(Clone)]
struct CommitMarker {
    table: String,
    sink: String,
}

struct Database {
    address: DatabaseAddress,
    table: String,
    retry_timeout: Duration,
    connection: Option<Arc<DatabaseConnection>>,
    cancellation: Cancellation,
    notify: Notify,
}

impl Database {
    /// Runs `work` until it succeeds, fails permanently, or the database has been unreachable for `retry_timeout`.
    fn retry<T>(
        &mut self,
        retry_timeout: Duration,
        work: impl Fn(&Arc<DatabaseConnection>, &Cancellation) -> Result<T, DatabaseError>,
    ) -> Result<T> {
        let mut since = None;
        let mut pauses = backoff(Duration::from_secs(1));
        loop {
            // A TIMESTAMP that is written to a `timestamptz` column is taken to be in UTC.
            let connection =
                self.connection.take().map_or_else(|| self.address.connect(Zone::UTC, &self.cancellation), Ok);
            let outcome = connection.and_then(|connection| Ok((work(&connection, &self.cancellation)?, connection)));
            let DatabaseError { cause, is_transient } = match outcome {
                Ok((value, connection)) => {
                    self.connection = Some(connection);
                    return Ok(value);
                }
                Err(error) => error,
            };
            let is_first = since.is_none();
            let name = &self.address.name;
            let has_time = since.get_or_insert_with(Instant::now).elapsed() < retry_timeout;
            if !(is_transient && has_time && self.cancellation.sleep(pauses.next().unwrap_or_default())) {
                return Err(Error::io(format!("write {} in PostgreSQL at {name}", self.table), cause));
            } else if is_first {
                (self.notify)(format!("PostgreSQL at {name} is tried again for up to {retry_timeout:?}: {cause}"));
            }
        }
    }

    fn run(&mut self, steps: &[Step]) -> Result<()> {
        self.retry(self.retry_timeout, |connection, cancellation| {
            wait(cancellation, transact(connection.clone(), None, steps.to_vec()))
        })?;
        Ok(())
    }

    /// Runs steps unless the marker has reached `number`. Returns the marker's value if it has, and whether the
    /// transaction was attempted more than once.
    fn run_once(&mut self, marker: &CommitMarker, number: u64, steps: &[Step]) -> Result<(Option<u64>, bool)> {
        let attempts = Cell::new(0);
        let reached = self.retry(self.retry_timeout, |connection, cancellation| {
            attempts.set(attempts.get() + 1);
            wait(cancellation, transact(connection.clone(), Some((marker.clone(), number)), steps.to_vec()))
        })?;
        Ok((reached, attempts.get() > 1))
    }
}

/// Raises a marker to a number and runs steps, in one transaction. If the marker has reached that number already,
/// nothing changes, and its value is returned.
async fn transact(
    connection: Arc<DatabaseConnection>,
    mark: Option<(CommitMarker, u64)>,
    steps: Vec<Step>,
) -> Result<Option<u64>, DatabaseError> {
    let client = connection.begin().await?;
    if let Some((CommitMarker { table, sink }, number)) = mark {
        let raise = format!(
            "INSERT INTO {table} AS marker VALUES ($1, $2) ON CONFLICT (sink) DO UPDATE SET lot = $2 WHERE marker.lot < $2"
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

struct PostgresWriter {
    database: Database,
    target: TargetTable,
    marker: Option<CommitMarker>,
}

pub fn open(writing: Writing) -> Result<Box<dyn Sink>> {
    let options = writing.options;
    let cancellation = Cancellation::after(&writing.interrupt);
    let fields = writing.schema.fields();
    let address = DatabaseAddress::new(options)?;
    let name = options.required("table-name")?;
    let retry_timeout = options.duration("connection.max-retry-timeout")?.unwrap_or(Duration::from_secs(60));
    let mut database = Database {
        address,
        table: name.into(),
        retry_timeout,
        connection: None,
        cancellation: cancellation.clone(),
        notify: writing.notify.clone(),
    };
    // A database that a new job cannot reach is more likely misnamed than restarting.
    let resumes = writing.saved::<u64>()?.is_some();
    let (table, columns) =
        database.retry(if resumes { retry_timeout } else { Duration::ZERO }, |connection, cancellation| {
            let table = RemoteTable::find(connection, name, cancellation)?;
            let columns = table.columns_for(fields).into_iter().collect::<Result<Vec<_>, _>>()?;
            Ok((table, columns))
        })?;
    let keys = options.roles.key_columns(fields)?;
    let target = TargetTable {
        table,
        columns: columns.iter().map(RemoteColumn::quoted).collect(),
        keys: keys.iter().map(|key| columns[*key].quoted()).collect(),
    };
    let mut writer = PostgresWriter { database, target, marker: None };
    writer.check(&writing)?;
    delivery::open(&writing, Box::new(move |batch| encode(batch, &columns, &keys)), writer, &cancellation)
}

/// Returns a column with each row's line. If the table has a key, two more follow: the key's line, and whether the row
/// is an upsert and not a delete.
fn encode(batch: &RecordBatch, columns: &[RemoteColumn], keys: &[usize]) -> Result<RecordBatch> {
    let (rows, (ops, values)) = (batch.num_rows(), batch.columns().split_at(batch.num_columns() - columns.len()));
    let lines = |all: &[usize]| {
        delivery::column(rows, encode::line(all.iter().map(|at| (&values[*at], columns[*at].is_array()))))
    };
    let mut encoded = vec![lines(&Vec::from_iter(0..columns.len()))?];
    if !keys.is_empty() {
        let is_upserted =
            |ops: &arrow::array::ArrayRef| BooleanArray::from_unary(ops.as_string::<i32>(), |op| op == "+");
        encoded.extend([lines(keys)?, Arc::new(ops.first().map_or_else(|| vec![true; rows].into(), is_upserted))]);
    }
    types::batch(encoded, rows)
}

impl PostgresWriter {
    /// Checks the rights and indexes that writes will need, and sets up the commit marker.
    fn check(&mut self, writing: &Writing) -> Result<()> {
        let appends = self.target.keys.is_empty();
        let cure = "it takes the right to insert and update, and a unique index on just the columns of the key";
        self.database.run(&self.target.dry_run()).map_err(|error| if appends { error } else { error.hint(cure) })?;
        if !appends && writing.resumable.is_none() {
            return Ok(());
        }
        let marker =
            CommitMarker { table: format!("{}.tailrace_commits", self.target.table.schema), sink: writing.id() };
        let create =
            format!("CREATE TABLE IF NOT EXISTS {} (sink text PRIMARY KEY, lot bigint NOT NULL)", marker.table);
        // Creating the table may fail because another sink creates it at the same time, or for lack of rights.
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

    fn steps(&self, batches: &[RecordBatch]) -> Result<Vec<Step>> {
        let appends = self.target.keys.is_empty();
        if batches.iter().any(|batch| (batch.num_columns() == 1) != appends) {
            return Err(Error::query("the stored state is of a table with another key").hint("change the table back"));
        }
        Ok(if appends { self.target.append(batches) } else { self.target.changes(batches) })
    }
}

impl DeliveryClient for PostgresWriter {
    fn resume(&mut self, last: u64, writing: &Writing) -> Result<u64> {
        let steps = self.steps(writing.pending())?;
        let Some(marker) = &self.marker else { return self.database.run(&steps).map(|()| last) };
        let reached = self.database.run_once(marker, last, &steps)?.0.unwrap_or(last);
        if reached > last {
            writing.allow_repeats(&format!("the table {} in PostgreSQL", self.database.table))?;
        }
        Ok(reached)
    }

    fn deliver(&mut self, number: u64, batches: &[RecordBatch]) -> Result<()> {
        let steps = self.steps(batches)?;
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
        if let Some((connection, CommitMarker { table, sink })) =
            self.database.connection.take().zip(self.marker.take())
        {
            let _ = wait(&self.database.cancellation, async move {
                let delete = format!("DELETE FROM {table} WHERE sink = $1");
                connection.begin().await?.execute_typed(&delete, &[(&sink, Type::TEXT)]).await?;
                connection.commit().await
            });
        }
    }
}
