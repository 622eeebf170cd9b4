//! Reads a snapshot of a table, in one query. Rows come as JSON, so that they convert by the rules of every other input.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};

use arrow::datatypes::{Field, Fields};
use futures::TryStreamExt;
use tailrace_common::{Error, Result};
use tailrace_plan::source::{Decoded, Next, Notify, Partition, PartitionKind, ScanRequest, Source};
use tokio_postgres::RowStream;
use tokio_postgres::types::Type;

use super::client::{Address, Connection, Failure, wait};
use super::relation::Relation;
use super::special;
use crate::api::{Declaration, Readable};
use crate::formats::infer::Hints;
use crate::formats::text::Lines;
use crate::runtime::background::{self, PartitionSender};
use crate::runtime::cancellation::Cancellation;

const MORSEL_BYTES: usize = 1 << 20;

#[derive(Clone)]
struct Table {
    address: Address,
    name: String,
    fields: Fields,
    hints: Hints,
    cancellation: Cancellation,
    size_bytes: OnceLock<Option<u64>>,
}

pub fn connect(Declaration { fields, options, zone, interrupt, .. }: Declaration) -> Result<Readable> {
    let (address, name, hints) =
        (Address::new(&options)?, options.required("table-name")?, Hints::new(&options, zone)?);
    let (cancellation, fields, size_bytes) =
        (Cancellation::after(&interrupt), fields.unwrap_or_default(), OnceLock::new());
    let mut table = Table { address, name: name.into(), fields, hints, cancellation, size_bytes };
    if table.fields.is_empty() {
        let fields =
            table.find().and_then(|(connection, relation)| relation.fields(&connection, zone, &table.cancellation));
        table.fields = fields.map_err(|failure| table.unreadable(failure))?;
    }
    Ok((table.fields.clone(), Arc::new(Table { cancellation: Cancellation::default(), ..table })))
}

impl Table {
    fn unreadable(&self, failure: Failure) -> Error {
        Error::io(format!("read {} from PostgreSQL at {}", self.name, self.address.name), failure.cause)
    }

    fn find(&self) -> Result<(Arc<Connection>, Relation), Failure> {
        let connection = self.address.connect(self.hints.zone, &self.cancellation)?;
        Relation::find(&connection, &self.name, &self.cancellation).map(|relation| (connection, relation))
    }

    /// Also returns the columns that are asked for, under the names that they have in its rows.
    fn query(&self, request: &ScanRequest) -> Result<(Arc<Connection>, String, Fields), Failure> {
        let ((connection, relation), mut values, mut fields) = (self.find()?, vec![], vec![]);
        let columns = relation.columns_for(&self.fields).into_iter().zip(&self.fields).enumerate();
        for (_, (column, field)) in columns.filter(|(at, _)| request.columns.contains(at)) {
            let column = column?;
            values.push(column.read_as(field.data_type()));
            fields.push(Field::new(column.name, field.data_type().clone(), true));
        }
        let rows = format!("SELECT {} FROM {}", values.join(", "), relation.name);
        Ok((connection, format!("SELECT row_to_json(\"a row\".*)::text FROM ({rows}) \"a row\""), fields.into()))
    }

    fn pump(
        &self,
        connection: Arc<Connection>,
        query: String,
        decoder: Arc<Decoder>,
        most_rows: usize,
        feeder: &PartitionSender,
    ) -> Result<()> {
        let (reader, mut position) = (connection.clone(), 0);
        let start =
            async move { Ok(Box::pin(reader.begin().await?.query_typed_raw(&query, [(0, Type::INT4); 0]).await?)) };
        let mut stream = wait(&self.cancellation, start).map_err(|failure| self.unreadable(failure))?;
        loop {
            let (mut bytes, rows);
            (stream, bytes, rows) =
                wait(&self.cancellation, gather(stream, most_rows)).map_err(|own| self.unreadable(own))?;
            let (span, decoder) = (position..position + rows as u64, decoder.clone());
            let is_last = rows < most_rows && bytes.len() < MORSEL_BYTES;
            position = span.end;
            let decode = move |_| Ok(Decoded { span: span.clone(), ..decoder.decode(std::mem::take(&mut bytes))? });
            feeder.give(Ok(Next::Morsel(Box::new(decode))))?;
            if is_last {
                // A pooler closes a session that is left in a transaction. All rows have come, however this ends.
                let _ = wait(&self.cancellation, async move { connection.commit().await });
                return Ok(());
            }
        }
    }
}

/// Makes columns of the rows that the database sends.
struct Decoder {
    lines: Lines,
    /// A row, as one field.
    row: Field,
    notify: Notify,
}

impl Decoder {
    fn decode(&self, bytes: Vec<u8>) -> Result<Decoded> {
        if !special::may_be_in(&bytes) {
            return self.lines.decode(bytes);
        }
        let mut replaced = Vec::with_capacity(bytes.len());
        for line in std::str::from_utf8(&bytes).map_err(Error::internal)?.lines() {
            match special::may_be_in(line.as_bytes()) {
                true => special::replace(line, &self.row, &self.notify, &mut replaced)?,
                false => replaced.extend(line.as_bytes()),
            }
            replaced.push(b'\n');
        }
        self.lines.decode(replaced)
    }
}

type Rows = Pin<Box<RowStream>>;

/// The next rows as lines, and their number.
async fn gather(mut stream: Rows, most_rows: usize) -> Result<(Rows, Vec<u8>, usize), Failure> {
    let (mut bytes, mut rows) = (vec![], 0);
    while rows < most_rows && bytes.len() < MORSEL_BYTES {
        let Some(row) = stream.try_next().await? else { break };
        // A value of the type json keeps the line breaks between its tokens.
        bytes.extend(row.try_get::<_, &str>(0)?.bytes().map(|byte| if byte == b'\n' { b' ' } else { byte }));
        bytes.push(b'\n');
        rows += 1;
    }
    Ok((stream, bytes, rows))
}

impl Source for Table {
    fn open(&self, request: &ScanRequest) -> Result<Vec<Box<dyn Partition>>> {
        let (connection, query, fields) = self.query(request).map_err(|failure| self.unreadable(failure))?;
        let (table, most_rows) = (Table { cancellation: Cancellation::default(), ..self.clone() }, request.morsel_rows);
        let own = ScanRequest { columns: Vec::from_iter(0..fields.len()), ..request.clone() };
        let (row, notify) = (Field::new_struct("", fields.clone(), true), request.notify.clone());
        let decoder = Arc::new(Decoder { lines: Lines::new(fields, self.hints.clone(), own), row, notify });
        let cancel_on_drop = Some(table.cancellation.cancel_on_drop().into());
        let (partition, feeder) =
            background::partition(self.name.clone(), PartitionKind::Instant, cancel_on_drop, request);
        background::spawn("postgres", move || feeder.end(table.pump(connection, query, decoder, most_rows, &feeder)))?;
        Ok(vec![partition])
    }

    fn is_outside(&self) -> bool {
        true
    }

    /// It settles which side of a join is looked up.
    fn size_bytes(&self) -> Option<u64> {
        *self.size_bytes.get_or_init(|| {
            let (connection, relation) = self.find().ok()?;
            relation.size_bytes(&connection, &self.cancellation)
        })
    }
}
