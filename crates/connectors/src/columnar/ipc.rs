//! Arrow IPC, in its file form or its stream form. Each piece is one of the file's batches, or part of a large one.

use std::io::{BufReader, Read};

use arrow::array::{RecordBatch, RecordBatchReader};
use arrow::datatypes::{Schema, SchemaRef};
use arrow::error::ArrowError;
use arrow::ipc::reader::{FileReader, StreamReader};
use tailrace_plan::{Error, Result};

use super::{PIECE_BYTES, Piece, Reader};
use crate::bytes::Reopening;
use crate::listing::File;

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
        let (batch, most_rows) = match self.rest.take() {
            Some(rest) => rest,
            None => {
                let Some(batch) = batches.next().transpose().map_err(|error| failure(&self.file, error))? else {
                    return Ok(None);
                };
                let most_rows = batch.num_rows() / batch.get_array_memory_size().div_ceil(PIECE_BYTES).max(1);
                (batch, most_rows.max(1))
            }
        };
        let rows = batch.num_rows().min(most_rows);
        self.rest = (rows < batch.num_rows()).then(|| (batch.slice(rows, batch.num_rows() - rows), most_rows));
        Ok(Some(Piece { rows, decode: Some(Box::new(move || Ok(batch.slice(0, rows)))) }))
    }
}
