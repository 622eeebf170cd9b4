//! Parquet and Arrow files cannot be cut back to a checkpoint. One that stays open through checkpoints is therefore
//! spooled, as Arrow streams that are added to, and is converted when it is finished.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use arrow::ipc::reader::StreamReader;

use crate::formats::write::encoder::{Encoder, Style};

/// Writes the rows of a spool to a file of their own, and returns that.
pub fn convert(spool: &Path, path: &Path, style: &Style) -> io::Result<File> {
    let mut encoder = Encoder::new(style, File::create(path)?)?;
    let mut spool = BufReader::new(File::open(spool)?);
    while !spool.fill_buf()?.is_empty() {
        for batch in StreamReader::try_new(&mut spool, None).map_err(io::Error::other)? {
            encoder.write(&batch.map_err(io::Error::other)?)?;
        }
    }
    encoder.finish()
}
