//! Arrow IPC, in its file form or its stream form. Each piece is one of the file's batches.

use std::io::{BufReader, Read};

use arrow::array::RecordBatchReader;
use arrow::datatypes::{Schema, SchemaRef};
use arrow::error::ArrowError;
use arrow::ipc::reader::{FileReader, StreamReader};
use tailrace_plan::{Error, Result};

use super::{Piece, Reader};
use crate::bytes::Reopening;
use crate::listing::File;

type Batches = Box<dyn RecordBatchReader + Send>;

struct Ipc {
    file: File,
    schema: SchemaRef,
    batches: Option<Batches>,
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
    Ok(Box::new(Ipc { file: file.clone(), schema, batches: None }))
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
        let batch = batches.next().transpose().map_err(|error| failure(&self.file, error))?;
        Ok(batch.map(|batch| Piece { rows: batch.num_rows(), decode: Some(Box::new(|| Ok(batch))) }))
    }
}
