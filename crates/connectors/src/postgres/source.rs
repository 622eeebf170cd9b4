//! Reads a snapshot of a table with one binary `COPY`, of only the columns and rows that the query can use.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};

use arrow::datatypes::Fields;
use futures::TryStreamExt;
use tailrace_common::{Error, Result};
use tailrace_plan::source::{Decoded, Next, Partition, PartitionKind, ScanRequest, Source};
use tokio_postgres::CopyOutStream;

use super::catalog::RemoteTable;
use super::client::{DatabaseAddress, DatabaseConnection, DatabaseError, wait};
use super::decode::CopyDecoder;
use super::filter::FilterWriter;
use super::select::SelectedColumn;
use crate::api::{Declaration, Readable};
use crate::formats::infer::Hints;
use crate::runtime::background::{self, PartitionSender};
use crate::runtime::cancellation::Cancellation;

const MORSEL_BYTES: usize = 1 << 20;

#[derive(Clone)]
struct PostgresSource {
    address: DatabaseAddress,
    name: String,
    fields: Fields,
    hints: Hints,
    cancellation: Cancellation,
    size_bytes: OnceLock<Option<u64>>,
}

/// A query that is ready to run.
struct Snapshot {
    connection: Arc<DatabaseConnection>,
    sql: String,
    decoder: Arc<CopyDecoder>,
    morsel_rows: usize,
}

pub fn connect(Declaration { fields, options, zone, interrupt, .. }: Declaration) -> Result<Readable> {
    let mut source = PostgresSource {
        address: DatabaseAddress::new(&options)?,
        name: options.required("table-name")?.into(),
        fields: fields.unwrap_or_default(),
        hints: Hints::new(&options, zone)?,
        cancellation: Cancellation::after(&interrupt),
        size_bytes: OnceLock::new(),
    };
    if source.fields.is_empty() {
        let fields =
            source.find().and_then(|(connection, table)| table.fields(&connection, zone, &source.cancellation));
        source.fields = fields.map_err(|error| source.unreadable(error))?;
    }
    Ok((source.fields.clone(), Arc::new(PostgresSource { cancellation: Cancellation::default(), ..source })))
}

impl PostgresSource {
    fn unreadable(&self, error: DatabaseError) -> Error {
        Error::io(format!("read {} from PostgreSQL at {}", self.name, self.address.name), error.cause)
    }

    fn find(&self) -> Result<(Arc<DatabaseConnection>, RemoteTable), DatabaseError> {
        let connection = self.address.connect(self.hints.zone, &self.cancellation)?;
        RemoteTable::find(&connection, &self.name, &self.cancellation).map(|table| (connection, table))
    }

    fn prepare(&self, request: &ScanRequest) -> Result<Snapshot, DatabaseError> {
        let (connection, table) = self.find()?;
        let mut columns = vec![];
        for (position, column) in table.columns_for(&self.fields).into_iter().enumerate() {
            if request.columns.binary_search(&position).is_ok() {
                columns.push((position, SelectedColumn::new(column?, self.fields[position].data_type())));
            }
        }
        let selected = Vec::from_iter(columns.iter().map(|(_, column)| column.sql.as_str())).join(", ");
        let condition =
            FilterWriter { columns: &columns, is_utf8: table.is_utf8 }.condition(&request.filter.predicate());
        let filter = condition.map(|condition| format!(" WHERE {condition}")).unwrap_or_default();
        Ok(Snapshot {
            connection,
            sql: format!("COPY (SELECT {selected} FROM {}{filter}) TO STDOUT (FORMAT binary)", table.name),
            decoder: CopyDecoder::new(columns.iter().map(|(_, column)| column), &self.hints, request).into(),
            morsel_rows: request.morsel_rows,
        })
    }

    /// Runs a query, and sends its rows to the workers, which decode them.
    fn read(
        &self,
        Snapshot { connection, sql, decoder, morsel_rows }: Snapshot,
        sender: &PartitionSender,
    ) -> Result<()> {
        let reader = connection.clone();
        let start = async move { Ok(Box::pin(reader.begin().await?.copy_out(&sql).await?)) };
        let mut stream = Some(wait(&self.cancellation, start).map_err(|error| self.unreadable(error))?);
        let mut position = 0;
        while let Some(open) = stream {
            let Received { mut bytes, rows, rest } =
                wait(&self.cancellation, receive(open, morsel_rows)).map_err(|error| self.unreadable(error))?;
            let span = position..position + rows as u64;
            let decoder = decoder.clone();
            position = span.end;
            stream = rest;
            let decode = move |_| {
                Ok(Decoded { span: span.clone(), ..decoder.decode(&std::mem::take(&mut bytes), span.start == 0)? })
            };
            sender.give(Ok(Next::Morsel(Box::new(decode))))?;
        }
        // A pooler closes a session that is left in a transaction. All rows have arrived, so a failure does not matter.
        let _ = wait(&self.cancellation, async move { connection.commit().await });
        Ok(())
    }
}

/// The data of one morsel.
struct Received {
    bytes: Vec<u8>,
    rows: usize,
    /// The stream, unless it has ended.
    rest: Option<Pin<Box<CopyOutStream>>>,
}

/// Receives the next rows. The protocol has one row in each message, and the last message only marks the end.
async fn receive(mut stream: Pin<Box<CopyOutStream>>, max_rows: usize) -> Result<Received, DatabaseError> {
    let mut bytes = vec![];
    let mut rows = 0;
    while rows < max_rows && bytes.len() < MORSEL_BYTES {
        let Some(message) = stream.try_next().await? else {
            return Ok(Received { bytes, rows: rows.saturating_sub(1), rest: None });
        };
        bytes.extend_from_slice(&message);
        rows += 1;
    }
    Ok(Received { bytes, rows, rest: Some(stream) })
}

impl Source for PostgresSource {
    fn open(&self, request: &ScanRequest) -> Result<Vec<Box<dyn Partition>>> {
        let snapshot = self.prepare(request).map_err(|error| self.unreadable(error))?;
        let source = PostgresSource { cancellation: Cancellation::default(), ..self.clone() };
        let cancel_on_drop = Some(source.cancellation.cancel_on_drop().into());
        let (partition, sender) =
            background::partition(self.name.clone(), PartitionKind::Instant, cancel_on_drop, request);
        background::spawn("postgres", move || sender.end(source.read(snapshot, &sender)))?;
        Ok(vec![partition])
    }

    fn is_outside(&self) -> bool {
        true
    }

    /// Asks the database once. The size decides which side of a join is the build side.
    fn size_bytes(&self) -> Option<u64> {
        *self.size_bytes.get_or_init(|| {
            let (connection, table) = self.find().ok()?;
            table.size_bytes(&connection, &self.cancellation)
        })
    }
}
