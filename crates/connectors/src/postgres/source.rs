//! Reads a snapshot of a table, in one query. Rows come as JSON, so that they convert by the rules of every other input.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};

use arrow::datatypes::{DataType, Field, Fields};
use futures::TryStreamExt;
use tailrace_plan::source::{Decoded, Kind, Next, Partition, Request, Source};
use tailrace_plan::{Error, Result};
use tokio_postgres::{Client, RowStream};

use super::client::{Address, Failure, wait};
use super::relation::Relation;
use crate::Declaration;
use crate::connector::Readable;
use crate::fed::{self, Feeder};
use crate::halt::Halt;
use crate::infer::Hints;
use crate::text::Lines;

const MORSEL_BYTES: usize = 1 << 20;

#[derive(Clone)]
struct Table {
    address: Address,
    name: String,
    fields: Fields,
    hints: Hints,
    halt: Halt,
    size_bytes: OnceLock<Option<u64>>,
}

pub fn connect(Declaration { fields, options, zone, interrupt, .. }: Declaration) -> Result<Readable> {
    let (address, name, hints) =
        (Address::new(&options)?, options.required("table-name")?, Hints::new(&options, zone)?);
    let (halt, fields, size_bytes) = (Halt::after(&interrupt), fields.unwrap_or_default(), OnceLock::new());
    let mut table = Table { address, name: name.into(), fields, hints, halt, size_bytes };
    if table.fields.is_empty() {
        let (_, relation) = table.find().map_err(|failure| table.unreadable(failure))?;
        table.fields = relation.columns.iter().map(|column| column.field(zone)).collect();
    }
    Ok((table.fields.clone(), Arc::new(Table { halt: Halt::default(), ..table })))
}

impl Table {
    fn unreadable(&self, failure: Failure) -> Error {
        Error::io(format!("read {} from PostgreSQL at {}", self.name, self.address.name), failure.cause)
    }

    fn find(&self) -> Result<(Arc<Client>, Relation), Failure> {
        let client = self.address.connect(self.hints.zone.postgres_name(), &self.halt)?;
        Relation::find(&client, &self.name, &self.halt).map(|relation| (client, relation))
    }

    /// Also returns the columns that are asked for, under the names that they have in its rows.
    fn query(&self, request: &Request) -> Result<(Arc<Client>, String, Fields), Failure> {
        let ((client, relation), mut values, mut fields) = (self.find()?, vec![], vec![]);
        for own in request.columns.iter().map(|column| &self.fields[*column]) {
            let column = relation.column(own.name())?;
            let cast = if own.data_type() == &DataType::Utf8 { "::text" } else { "" };
            values.push(format!("{}{cast}", column.quoted()));
            fields.push(Field::new(column.name, own.data_type().clone(), true));
        }
        let rows = format!("SELECT {} FROM {}", values.join(", "), relation.name);
        Ok((client, format!("SELECT row_to_json(\"a row\".*)::text FROM ({rows}) \"a row\""), fields.into()))
    }

    fn pump(
        &self,
        client: Arc<Client>,
        query: String,
        lines: Arc<Lines>,
        most_rows: usize,
        feeder: &Feeder,
    ) -> Result<()> {
        let (own, mut position) = (client.clone(), 0);
        let started = wait(&self.halt, async move { Ok(Box::pin(own.query_raw(&query, [0i32; 0]).await?)) });
        let mut stream = started.map_err(|failure| self.unreadable(failure))?;
        loop {
            let (mut bytes, rows);
            (stream, bytes, rows) = wait(&self.halt, gather(stream, most_rows)).map_err(|own| self.unreadable(own))?;
            let (span, lines) = (position..position + rows as u64, lines.clone());
            let is_last = rows < most_rows && bytes.len() < MORSEL_BYTES;
            position = span.end;
            let decode = move |_| Ok(Decoded { span: span.clone(), ..lines.decode(std::mem::take(&mut bytes))? });
            feeder.give(Ok(Next::Morsel(Box::new(decode))))?;
            if is_last {
                return Ok(());
            }
        }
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
    fn open(&self, request: &Request) -> Result<Vec<Box<dyn Partition>>> {
        let (client, query, fields) = self.query(request).map_err(|failure| self.unreadable(failure))?;
        let (table, most_rows) = (Table { halt: Halt::default(), ..self.clone() }, request.morsel_rows);
        let own = Request { columns: Vec::from_iter(0..fields.len()), ..request.clone() };
        let (lines, interest) =
            (Arc::new(Lines::new(fields, self.hints.clone(), own)), Some(table.halt.interest().into()));
        let (partition, feeder) = fed::partition(self.name.clone(), Kind::Instant, interest, request);
        fed::spawn("postgres", move || feeder.end(table.pump(client, query, lines, most_rows, &feeder)))?;
        Ok(vec![partition])
    }

    fn is_outside(&self) -> bool {
        true
    }

    /// It settles which side of a join is looked up.
    fn size_bytes(&self) -> Option<u64> {
        *self.size_bytes.get_or_init(|| self.find().ok().map(|(_, relation)| relation.size_bytes))
    }
}
