//! Rows in memory, on their way in or out through Arrow's C stream interface.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchIterator, RecordBatchReader};
use arrow::datatypes::{
    DurationMicrosecondType, Field, FieldRef, IntervalMonthDayNano, IntervalMonthDayNanoType, SchemaRef,
};
use arrow::ffi_stream::{FFI_ArrowArrayStream, RecordBatchStreamReader};
use arrow_pyarrow::FromPyArrow;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyList, PyTuple};
use tailrace::{Error, Format};
use tailrace_common::{text, types};
use tailrace_connectors::Printer;

use crate::{raised, released, values};

#[pyclass(frozen)]
pub struct Batches {
    pub schema: SchemaRef,
    pub batches: Vec<RecordBatch>,
}

#[pymethods]
impl Batches {
    /// Reads all the batches of an Arrow stream.
    #[staticmethod]
    fn of_stream(source: &Bound<PyAny>) -> PyResult<Batches> {
        let reader = RecordBatchStreamReader::from_pyarrow_bound(source)?;
        released(source.py(), || Ok(Batches { schema: reader.schema(), batches: reader.collect::<Result<_, _>>()? }))
    }

    /// Returns these rows, followed by those of `others`, which have the same columns.
    fn joined(&self, others: Vec<PyRef<Batches>>) -> Batches {
        let batches = self.batches.iter().chain(others.iter().flat_map(|other| &other.batches));
        Batches { schema: self.schema.clone(), batches: batches.cloned().collect() }
    }

    fn head(&self, mut rows: usize) -> Batches {
        let take = |batch: &RecordBatch| {
            let head = (rows > 0).then(|| batch.slice(0, rows.min(batch.num_rows())))?;
            rows -= head.num_rows();
            Some(head)
        };
        Batches { schema: self.schema.clone(), batches: self.batches.iter().map_while(take).collect() }
    }

    fn __len__(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }

    /// Returns the name and the SQL type of each column.
    fn columns(&self) -> Vec<(String, String)> {
        self.schema.fields().iter().map(|field| (field.name().clone(), types::name(field.data_type()))).collect()
    }

    fn rows<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        /// The objects of this many rows stay in the cache until they are in their tuples.
        const STEP_ROWS: usize = 4096;
        let rows = PyList::empty(py);
        let _pause = values::CollectorPause::new(py)?;
        for batch in &self.batches {
            for start in (0..batch.num_rows()).step_by(STEP_ROWS) {
                py.check_signals()?;
                let part = batch.slice(start, STEP_ROWS.min(batch.num_rows() - start));
                let columns = part.columns().iter().map(|column| values::objects(py, column));
                let columns = columns.collect::<PyResult<Vec<_>>>()?;
                for row in 0..part.num_rows() {
                    rows.append(PyTuple::new(py, columns.iter().map(|column| &column[row]))?)?;
                }
            }
        }
        Ok(rows)
    }

    /// Returns each row's values as the command prints them.
    fn texts(&self) -> Vec<Vec<Option<String>>> {
        let row = |(batch, row): (&RecordBatch, usize)| {
            Vec::from_iter(batch.columns().iter().map(|column| {
                let mut bytes = column.logical_nulls().is_none_or(|nulls| nulls.is_valid(row)).then(Vec::new)?;
                text::show(column)(row, &mut bytes);
                Some(String::from_utf8_lossy(&bytes).into_owned())
            }))
        };
        self.batches.iter().flat_map(|batch| (0..batch.num_rows()).map(move |row| (batch, row))).map(row).collect()
    }

    /// Returns the table as the command draws it on a terminal.
    fn drawn(&self) -> PyResult<String> {
        let mut printer = Printer::new(Format::Table, self.schema.clone(), vec![]);
        let drawn = self.batches.iter().try_for_each(|batch| printer.write(batch)).and_then(|()| printer.finish());
        Ok(String::from_utf8_lossy(&drawn.map_err(|error| raised(Error::internal(error)))?).into_owned())
    }

    /// Returns the rows with their intervals as durations, which is all that Polars and pandas have. A month counts as
    /// 30 days.
    fn with_durations(&self) -> PyResult<Batches> {
        const DAY_MICROS: i64 = 86_400_000_000;
        let micros = |interval: IntervalMonthDayNano| {
            let days = (30 * i64::from(interval.months) + i64::from(interval.days)).checked_mul(DAY_MICROS);
            days.and_then(|days| days.checked_add(interval.nanoseconds / 1000))
                .ok_or_else(|| Error::data("an interval is too long"))
        };
        let column = |column: &ArrayRef| match column.as_primitive_opt::<IntervalMonthDayNanoType>() {
            Some(intervals) => Ok(Arc::new(intervals.try_unary::<_, DurationMicrosecondType, _>(micros)?) as ArrayRef),
            None => Ok(column.clone()),
        };
        let batch = |batch: &RecordBatch| {
            let columns = batch.columns().iter().map(column).collect::<Result<Vec<_>, Error>>()?;
            let field =
                |(field, values): (&FieldRef, &ArrayRef)| Field::new(field.name(), values.data_type().clone(), true);
            types::named_batch(
                self.schema.fields().iter().zip(&columns).map(field).collect(),
                columns,
                batch.num_rows(),
            )
        };
        let schema = batch(&RecordBatch::new_empty(self.schema.clone())).map_err(raised)?.schema();
        Ok(Batches { schema, batches: self.batches.iter().map(batch).collect::<Result<_, _>>().map_err(raised)? })
    }

    fn capsule<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyCapsule>> {
        let reader = RecordBatchIterator::new(self.batches.clone().into_iter().map(Ok), self.schema.clone());
        PyCapsule::new_with_value(py, FFI_ArrowArrayStream::new(Box::new(reader)), c"arrow_array_stream")
    }
}
