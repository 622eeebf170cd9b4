//! Arrow IPC, in its file form or its stream form. Each piece is one of the file's batches, or part of a large one.

use std::io::{BufReader, Read};

use arrow::array::{RecordBatch, RecordBatchReader, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::datatypes::{Schema, SchemaRef};
use arrow::error::ArrowError;
use arrow::ipc::reader::{FileReader, StreamReader};
use tailrace_common::{Error, Result};

use super::{PIECE_BYTES, Piece, Reader};
use crate::io::bytes::Reopening;
use crate::io::listing::File;

type Batches = Box<dyn RecordBatchReader + Send>;

struct Ipc {
    file: File,
    schema: SchemaRef,
    batches: Option<Batches>,
    /// What no piece has yet of the latest batch, and how many rows of it make a piece.
    rest: Option<(RecordBatch, usize)>,
}

fn failure(file: &File, cause: ArrowError) -> Error {
    Error::io(format!("read {} as Arrow", file.name()), cause).hint("it may have been cut short")
}

fn batches(file: &File, columns: Option<Vec<usize>>) -> Result<Batches, ArrowError> {
    let mut magic = [0; 6];
    Reopening::at(file, 0, 0).read_exact(&mut magic)?;
    let file = BufReader::new(Reopening::new(file));
    Ok(if &magic == b"ARROW1" {
        Box::new(FileReader::try_new(file, columns)?)
    } else {
        Box::new(StreamReader::try_new(file, columns)?)
    })
}

/// The size of a batch's columns whose values vary in length.
fn text_bytes(batch: &RecordBatch) -> usize {
    let varying = batch.columns().iter().filter(|column| !column.data_type().is_primitive());
    varying.map(|column| column.to_data().get_slice_memory_size().unwrap_or(0)).sum()
}

pub(super) fn open(file: &File) -> Result<Box<dyn Reader>> {
    let schema = batches(file, None).map_err(|error| failure(file, error))?.schema();
    Ok(Box::new(Ipc { file: file.clone(), schema, batches: None, rest: None }))
}

impl Reader for Ipc {
    fn schema(&self) -> &Schema {
        &self.schema
    }

    fn rows(&self) -> Option<u64> {
        None
    }

    fn next(&mut self, columns: &[usize]) -> Result<Option<Piece>> {
        let batches = match &mut self.batches {
            Some(batches) => batches,
            None => self
                .batches
                .insert(batches(&self.file, Some(columns.to_vec())).map_err(|error| failure(&self.file, error))?),
        };
        let is_rest = self.rest.is_some();
        let (batch, most_rows) = match self.rest.take() {
            Some(rest) => rest,
            None => {
                let Some(batch) = batches.next().transpose().map_err(|error| failure(&self.file, error))? else {
                    return Ok(None);
                };
                let most_rows = batch.num_rows() / text_bytes(&batch).div_ceil(PIECE_BYTES).max(1);
                (batch, most_rows.max(1))
            }
        };
        let rows = batch.num_rows().min(most_rows);
        self.rest = (rows < batch.num_rows()).then(|| (batch.slice(rows, batch.num_rows() - rows), most_rows));
        let is_cut = is_rest || self.rest.is_some();
        // A slice would keep the offsets of the whole batch, which may be too large to convert.
        let decode = move || match is_cut {
            true => Ok(take_record_batch(&batch, &UInt32Array::from_iter_values(0..rows as u32))?),
            false => Ok(batch),
        };
        Ok(Some(Piece { rows, decode: Some(Box::new(decode)) }))
    }
}
