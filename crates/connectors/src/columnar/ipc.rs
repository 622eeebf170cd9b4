//! Arrow IPC, in its file form or its stream form. Each piece is one of the file's batches.

use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use arrow::array::RecordBatchReader;
use arrow::datatypes::{Schema, SchemaRef};
use arrow::error::ArrowError;
use arrow::ipc::reader::{FileReader, StreamReader};
use tailrace_plan::{Error, Result};

use super::{Piece, Reader};
use crate::bytes::Reopening;

type Batches = Box<dyn RecordBatchReader + Send>;

struct Ipc {
    path: PathBuf,
    schema: SchemaRef,
    batches: Option<Batches>,
}

fn failure(path: &Path, cause: ArrowError) -> Error {
    Error::io(format!("read {} as Arrow", path.display()), cause).hint("it may have been cut short")
}

fn batches(path: &Path, columns: Option<Vec<usize>>) -> Result<Batches, ArrowError> {
    let (mut magic, file) = ([0; 6], BufReader::new(Reopening::new(path)));
    Reopening::new(path).read_exact(&mut magic)?;
    Ok(if &magic == b"ARROW1" {
        Box::new(FileReader::try_new(file, columns)?)
    } else {
        Box::new(StreamReader::try_new(file, columns)?)
    })
}

pub(super) fn open(path: &Path) -> Result<Box<dyn Reader>> {
    let schema = batches(path, None).map_err(|error| failure(path, error))?.schema();
    Ok(Box::new(Ipc { path: path.into(), schema, batches: None }))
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
                .insert(batches(&self.path, Some(columns.to_vec())).map_err(|error| failure(&self.path, error))?),
        };
        let batch = batches.next().transpose().map_err(|error| failure(&self.path, error))?;
        Ok(batch.map(|batch| Piece { rows: batch.num_rows(), decode: Box::new(|| Ok(batch)) }))
    }
}
