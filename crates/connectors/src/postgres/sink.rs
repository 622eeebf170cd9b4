//! Writes each lot in one transaction, and sends it again if the database restarts meanwhile.
//!
//! Upserts and deletes can be repeated. Appends cannot, so their transaction also raises the sink's row in the table
//! `tailrace_commits` to the lot's number, and is left out if that is there already.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use bytes::Bytes;
use futures::SinkExt;
use tailrace_plan::source::Notify;
use tailrace_plan::{Error, Result, types};
use tokio_postgres::Client;

use super::client::{Address, Failure, wait};
use super::copy;
use super::relation::{Column, Relation};
use crate::halt::{Halt, backoff};
use crate::sink::lots::{self, Courier};
use crate::{Sink, Writing, find_field};

const PIECE_BYTES: usize = 256 << 10;

/// A statement of a lot's transaction.
#[derive(Clone)]
enum Step {
    Run(String),
    /// Copies lines into a table's columns.
    Copy(String, Vec<Bytes>),
    /// Raises the marker, given the sink and the lot. If no row changes, the lot is there already.
    Mark(String, String, i64),
}

struct Database {
    address: Address,
    table: String,
    patience: Duration,
    client: Option<Arc<Client>>,
    halt: Halt,
    notify: Notify,
}

impl Database {
    /// Does something until it works, or the database has been away for too long.
    fn insist<T>(&mut self, patience: Duration, work: impl Fn(&Arc<Client>, &Halt) -> Result<T, Failure>) -> Result<T> {
        let (mut since, mut pauses) = (None, backoff(Duration::from_secs(1)));
        loop {
            // Times that have no zone are in UTC to a column that has one.
            let client = self.client.take().map_or_else(|| self.address.connect("UTC".into(), &self.halt), Ok);
            let Failure { cause, may_pass } = match client.and_then(|own| Ok((work(&own, &self.halt)?, own))) {
                Ok((value, client)) => {
                    self.client = Some(client);
                    return Ok(value);
                }
                Err(failure) => failure,
            };
            let (is_first, name) = (since.is_none(), &self.address.name);
            let has_time = since.get_or_insert_with(Instant::now).elapsed() < patience;
            if !(may_pass && has_time && self.halt.sleep(pauses.next().unwrap_or_default())) {
                return Err(Error::io(format!("write {} in PostgreSQL at {name}", self.table), cause));
            } else if is_first {
                (self.notify)(format!("PostgreSQL at {name} is tried again for up to {patience:?}: {cause}"));
            }
        }
    }

    fn transact(&mut self, steps: &[Step]) -> Result<()> {
        self.insist(self.patience, |client, halt| wait(halt, transact(client.clone(), steps.to_vec())))
    }
}

/// A connection on which this fails is dropped, which rolls back.
async fn transact(client: Arc<Client>, steps: Vec<Step>) -> Result<(), Failure> {
    client.batch_execute("BEGIN ISOLATION LEVEL READ COMMITTED").await?;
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
            Step::Mark(sql, id, number) => {
                if client.execute(&sql, &[&id, &number]).await? == 0 {
                    break;
                }
            }
        }
    }
    Ok(client.batch_execute("COMMIT").await?)
}

struct Writer {
    database: Database,
    id: String,
    table: String,
    markers: String,
    columns: Vec<String>,
    keys: Vec<String>,
}

pub fn open(writing: Writing) -> Result<Box<dyn Sink>> {
    let (options, halt, fields) = (writing.options, Halt::after(&writing.interrupt), writing.schema.fields());
    let (address, name) = (Address::new(options)?, options.required("table-name")?);
    let patience = options.duration("connection.max-retry-timeout")?.unwrap_or(Duration::from_secs(60));
    let mut database = Database {
        address,
        table: name.into(),
        patience,
        client: None,
        halt: halt.clone(),
        notify: writing.notify.clone(),
    };
    // A database that a new job cannot reach is more likely misnamed than restarting.
    let resumes = writing.saved::<u64>()?.is_some();
    let (relation, columns) = database.insist(if resumes { patience } else { Duration::ZERO }, |client, halt| {
        let relation = Relation::find(client, name, halt)?;
        let columns = fields.iter().map(|field| relation.column(field.name())).collect::<Result<Vec<_>, _>>()?;
        Ok((relation, columns))
    })?;
    let key = |name: &String| {
        let unknown = || Error::query(format!("the key's \"{name}\" is no stored column")).near(name);
        find_field(fields, name).ok_or_else(unknown)
    };
    let keys = options.roles.key.iter().map(key).collect::<Result<Vec<_>>>()?;
    let mut writer = Writer {
        database,
        id: writing.id(),
        table: relation.name,
        markers: format!("{}.tailrace_commits", relation.schema),
        columns: columns.iter().map(Column::quoted).collect(),
        keys: keys.iter().map(|key| columns[*key].quoted()).collect(),
    };
    writer.check()?;
    lots::open(&writing, Box::new(move |batch| encode(batch, &columns, &keys)), writer, &halt)
}

/// Each row's line; and if there are keys, its key's line and whether it comes or goes.
fn encode(batch: &RecordBatch, columns: &[Column], keys: &[usize]) -> Result<RecordBatch> {
    let (rows, (ops, values)) = (batch.num_rows(), batch.columns().split_at(batch.num_columns() - columns.len()));
    let lines =
        |all: &[usize]| lots::column(rows, copy::line(all.iter().map(|at| (&values[*at], columns[*at].is_array()))));
    let mut encoded = vec![lines(&Vec::from_iter(0..columns.len()))?];
    if !keys.is_empty() {
        let comes = |ops: &arrow::array::ArrayRef| BooleanArray::from_unary(ops.as_string::<i32>(), |op| op == "+");
        encoded.extend([lines(keys)?, Arc::new(ops.first().map_or_else(|| vec![true; rows].into(), comes))]);
    }
    types::batch(encoded, rows)
}

fn pieces(bytes: Bytes) -> impl Iterator<Item = Bytes> {
    (0..bytes.len()).step_by(PIECE_BYTES).map(move |start| bytes.slice(start..bytes.len().min(start + PIECE_BYTES)))
}

impl Writer {
    /// Has the database refuse now what it would refuse with rows.
    fn check(&mut self) -> Result<()> {
        if !self.keys.is_empty() {
            let cure = "it takes the right to insert and update, and a unique index on just the columns of the key";
            return self.database.transact(&self.upsert(vec![])).map_err(|error| error.hint(cure));
        }
        let create =
            format!("CREATE TABLE IF NOT EXISTS {} (sink text PRIMARY KEY, lot bigint NOT NULL)", self.markers);
        let mark = [self.mark(0)];
        // Two sinks may make the table at once, or this one may lack the right to.
        let marked = self.database.transact(&mark).or_else(|_| {
            let created = self.database.transact(&[Step::Run(create.clone())]);
            self.database.transact(&mark).map_err(|error| created.err().unwrap_or(error))
        });
        marked.map_err(|error| error.hint(format!("appends need all rights on this table: {create}")))?;
        self.database.transact(&[self.append(&[])])
    }

    fn mark(&self, number: u64) -> Step {
        let insert = format!("INSERT INTO {} AS own VALUES ($1, $2)", self.markers);
        let sql = format!("{insert} ON CONFLICT (sink) DO UPDATE SET lot = $2 WHERE own.lot < $2");
        Step::Mark(sql, self.id.clone(), number as i64)
    }

    fn append(&self, lot: &[RecordBatch]) -> Step {
        let bytes = |batch: &RecordBatch| {
            let lines = batch.column(0).as_binary::<i64>();
            let range = lines.offsets()[0] as usize..lines.offsets()[lines.len()] as usize;
            pieces(Bytes::from(lines.values().clone()).slice(range))
        };
        Step::Copy(format!("{} ({})", self.table, self.columns.join(", ")), lot.iter().flat_map(bytes).collect())
    }

    /// Copies lines into a temporary table with some of the columns.
    fn stage(&self, name: &str, columns: &[String], lines: Vec<u8>) -> Vec<Step> {
        let like = format!("SELECT {} FROM {} WITH NO DATA", columns.join(", "), self.table);
        vec![
            Step::Run(format!("CREATE TEMPORARY TABLE IF NOT EXISTS {name} ON COMMIT DELETE ROWS AS {like}")),
            Step::Copy(format!("pg_temp.{name}"), pieces(lines.into()).collect()),
        ]
    }

    fn upsert(&self, lines: Vec<u8>) -> Vec<Step> {
        let others = self.columns.iter().filter(|column| !self.keys.contains(column));
        let set = Vec::from_iter(others.map(|column| format!("{column} = excluded.{column}"))).join(", ");
        let action = if set.is_empty() { "NOTHING".into() } else { format!("UPDATE SET {set}") };
        let (table, columns, keys) = (&self.table, self.columns.join(", "), self.keys.join(", "));
        let sql =
            format!("INSERT INTO {table} ({columns}) TABLE pg_temp.tailrace_rows ON CONFLICT ({keys}) DO {action}");
        [self.stage("tailrace_rows", &self.columns, lines), vec![Step::Run(sql)]].concat()
    }

    fn delete(&self, lines: Vec<u8>) -> Vec<Step> {
        let sql =
            format!("DELETE FROM {} WHERE ({}) IN (TABLE pg_temp.tailrace_keys)", self.table, self.keys.join(", "));
        [self.stage("tailrace_keys", &self.keys, lines), vec![Step::Run(sql)]].concat()
    }

    /// The steps that leave each key as its last change does.
    fn changes(&self, lot: &[RecordBatch]) -> Vec<Step> {
        let (mut seen, mut coming, mut going) = (HashSet::new(), vec![], vec![]);
        for batch in lot.iter().rev() {
            let ([lines, keys], comes) =
                ([0, 1].map(|at| batch.column(at).as_binary::<i64>()), batch.column(2).as_boolean());
            for row in (0..batch.num_rows()).rev().filter(|row| seen.insert(keys.value(*row))) {
                if comes.value(row) { coming.push(lines.value(row)) } else { going.push(keys.value(row)) }
            }
        }
        coming.reverse();
        let deletes = (!going.is_empty()).then(|| self.delete(going.concat()));
        deletes.into_iter().chain((!coming.is_empty()).then(|| self.upsert(coming.concat()))).flatten().collect()
    }
}

impl Courier for Writer {
    fn deliver(&mut self, number: u64, lot: &[RecordBatch]) -> Result<()> {
        if lot.iter().any(|batch| (batch.num_columns() == 1) != self.keys.is_empty()) {
            return Err(Error::query("the stored state is of a table with another key").hint("change the table back"));
        }
        let steps = if self.keys.is_empty() { vec![self.mark(number), self.append(lot)] } else { self.changes(lot) };
        self.database.transact(&steps)
    }

    fn retire(&mut self) {
        let (sql, id) = (format!("DELETE FROM {} WHERE sink = $1", self.markers), self.id.clone());
        if let Some(client) = self.database.client.take().filter(|_| self.keys.is_empty()) {
            let _ = wait(&self.database.halt, async move { Ok(client.execute(&sql, &[&id]).await?) });
        }
    }
}
