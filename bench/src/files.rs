//! Arrow files, which carry tables and results to and from the suite.

use std::fs::File;
use std::path::Path;

use tailrace::arrow::array::RecordBatch;
use tailrace::arrow::datatypes::{Schema, SchemaRef};
use tailrace::arrow::ipc::reader::FileReader;
use tailrace::arrow::ipc::writer::FileWriter;

use crate::Result;

pub fn read(path: &Path) -> Result<(SchemaRef, Vec<RecordBatch>)> {
    let reader = FileReader::try_new_buffered(File::open(path)?, None)?;
    Ok((reader.schema(), reader.collect::<std::result::Result<_, _>>()?))
}

pub fn write(path: &Path, schema: &Schema, batches: &[RecordBatch]) -> Result<()> {
    let mut writer = FileWriter::try_new_buffered(File::create(path)?, schema)?;
    batches.iter().try_for_each(|batch| writer.write(batch))?;
    Ok(writer.finish()?)
}
