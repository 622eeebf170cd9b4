//! Writes what a base and some logs come to, as a new base.
//!
//! It reads them twice. The first time it finds the rows that go, and the second it writes the others.
//! So it holds no more than the rows that have been deleted.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;

use arrow::array::{AsArray, Int64Array, RecordBatch};
use arrow::compute::kernels::cmp;
use arrow::compute::{concat_batches, filter_record_batch};
use arrow::datatypes::Int64Type;
use arrow::row::{RowConverter, SortField};
use tailrace_common::{Error, Result};

use crate::contents::{Edit, Head, Values};
use crate::folder::{Folder, Kind, unwritable};
use crate::frame;
use crate::log::Span;

/// Smaller batches of a collection are joined.
const BATCH_BYTES: usize = 1 << 20;

#[derive(Default)]
struct Collection {
    /// How often it is still to be cleared. Until then its rows do not count.
    clears: usize,
    /// Each row that goes, and how often.
    gone: HashMap<Box<[u8]>, i64>,
    trimmed: Option<u64>,
    /// Batches that wait to be joined, their bytes, and the head that they will get.
    waiting: (Vec<RecordBatch>, usize, Option<Head>),
}

/// A multiset's rows as bytes, and their counts.
fn encoded(batch: &RecordBatch) -> Result<(arrow::row::Rows, Vec<i64>)> {
    let unfit = || Error::data("the state is damaged: rows lack their counts");
    let (counts, columns) = batch.columns().split_last().ok_or_else(unfit)?;
    let counts = counts.as_primitive_opt::<Int64Type>().ok_or_else(unfit)?;
    // Rows with no column are all the same, as their counts' being there is.
    let same = [std::sync::Arc::new(arrow::array::NullArray::new(batch.num_rows())) as _];
    let columns = if columns.is_empty() { &same } else { columns };
    let converter = RowConverter::new(columns.iter().map(|own| SortField::new(own.data_type().clone())).collect())?;
    Ok((converter.convert_columns(columns)?, counts.values().to_vec()))
}

impl Collection {
    fn note(&mut self, batch: &RecordBatch) -> Result<()> {
        let (rows, counts) = encoded(batch)?;
        for (row, count) in rows.iter().zip(counts).filter(|(_, count)| *count < 0) {
            let gone = self.gone.entry(row.data().into()).or_default();
            *gone = gone.saturating_sub(count);
        }
        Ok(())
    }

    /// The rows of a batch that stay.
    fn staying(&mut self, batch: RecordBatch) -> Result<RecordBatch> {
        if self.gone.is_empty() {
            return Ok(batch);
        }
        let (rows, mut counts) = encoded(&batch)?;
        for (row, count) in rows.iter().zip(&mut counts).filter(|(_, count)| **count > 0) {
            if let Some(gone) = self.gone.get_mut(row.data()) {
                (*count, *gone) = (*count - (*count).min(*gone), *gone - (*count).min(*gone));
            }
        }
        let (counts, mut columns) = (Int64Array::from(counts), batch.columns().to_vec());
        let stays = cmp::gt(&counts, &Int64Array::new_scalar(0))?;
        columns[batch.num_columns() - 1] = std::sync::Arc::new(counts);
        Ok(filter_record_batch(&RecordBatch::try_new(batch.schema(), columns)?, &stays)?)
    }

    fn write(&mut self, head: Head, batch: RecordBatch, out: &mut Out) -> Result<()> {
        if self.waiting.0.first().is_some_and(|first| first.schema_ref() != batch.schema_ref()) {
            self.flush(out)?;
        }
        let (batches, bytes, first_head) = &mut self.waiting;
        let of_column = |column: &arrow::array::ArrayRef| column.to_data().get_slice_memory_size().unwrap_or(0) + 256;
        *bytes += batch.columns().iter().map(of_column).sum::<usize>();
        batches.push(batch);
        first_head.get_or_insert(head);
        if *bytes >= BATCH_BYTES { self.flush(out) } else { Ok(()) }
    }

    fn flush(&mut self, out: &mut Out) -> Result<()> {
        let (batches, _, Some(head)) = std::mem::take(&mut self.waiting) else { return Ok(()) };
        let batch = concat_batches(batches[0].schema_ref(), &batches)?;
        if batch.num_rows() > 0 { out(Edit(head, Some(batch))) } else { Ok(()) }
    }
}

type Out<'a> = dyn FnMut(Edit) -> Result<()> + 'a;

/// Writes the base that follows a span, and gives its length. It gives up once `goes_on` says no.
pub fn compact(folder: &Folder, span: Span, goes_on: &dyn Fn() -> bool) -> Result<u64> {
    let (mut values, mut collections) = (Values::default(), HashMap::<String, Collection>::new());
    let read = |take: &mut Out| {
        span.read(folder, false, &mut |edit| if goes_on() { take(edit) } else { Err(Error::interrupted()) })
    };
    read(&mut |edit| {
        values.apply(&edit);
        match edit {
            Edit(Head::Change { collection }, Some(rows)) => collections.entry(collection).or_default().note(&rows)?,
            Edit(Head::Trim { collection, before }, _) => {
                let trimmed = &mut collections.entry(collection).or_default().trimmed;
                *trimmed = Some(before).max(*trimmed);
            }
            Edit(Head::Clear { collection }, _) => {
                let own = collections.entry(collection).or_default();
                *own = Collection { clears: own.clears + 1, ..Collection::default() };
            }
            _ => {}
        }
        Ok(())
    })?;
    let (mut bytes, mut length) = (vec![], 0);
    let fill = |mut file: &File| {
        let out: &mut Out = &mut |Edit(head, batch)| {
            bytes.clear();
            frame::put(&head, batch.as_ref(), &mut bytes)?;
            length += bytes.len() as u64;
            file.write_all(&bytes).map_err(|error| unwritable(&folder.file(Kind::Base, span.last + 1), error))
        };
        values.0.into_values().try_for_each(&mut *out)?;
        read(&mut |Edit(head, rows)| {
            let (Head::Change { collection } | Head::Append { collection, .. } | Head::Clear { collection }) = &head
            else {
                return Ok(());
            };
            let own = collections.entry(collection.clone()).or_default();
            match (&head, rows) {
                (Head::Clear { .. }, _) => own.clears -= 1,
                (Head::Append { first, .. }, Some(rows))
                    if own.clears == 0 && Some(first.saturating_add(rows.num_rows() as u64)) > own.trimmed =>
                {
                    own.write(head, rows, out)?
                }
                (Head::Change { .. }, Some(rows)) if own.clears == 0 => {
                    let rows = own.staying(rows)?;
                    own.write(head, rows, out)?
                }
                _ => {}
            }
            Ok(())
        })?;
        for (name, mut own) in collections {
            own.flush(out)?;
            own.trimmed.map_or(Ok(()), |before| out(Edit::trim(&name, before)))?;
        }
        out(Edit(Head::Commit, None))
    };
    folder.create_whole(Kind::Base, span.last + 1, fill).map(|_| length)
}
