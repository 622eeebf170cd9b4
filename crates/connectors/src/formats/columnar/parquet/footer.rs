//! Reads a Parquet file's footer, and mends what some writers are known to get wrong in it.

use parquet::errors::Result;
use parquet::file::metadata::{FileMetaData, ParquetMetaData, ParquetMetaDataReader};
use parquet::file::reader::ChunkReader;
use parquet::schema::types::SchemaDescPtr;

/// The greatest length of the header of a dictionary page.
const MOST_HEADER_BYTES: i64 = 100;

/// Returns a file's metadata, as its writer meant it.
pub fn read(file: &impl ChunkReader) -> Result<ParquetMetaData> {
    let metadata = ParquetMetaDataReader::new().parse_and_finish(file);
    let metadata = metadata.or_else(|error| without_foreign_field(file).ok_or(error))?;
    // The earliest parquet-mr left a page's header out of a chunk's length, and Dremio puts 0 for no dictionary.
    let missing_bytes = if metadata.file_metadata().created_by() == Some("parquet-mr") { MOST_HEADER_BYTES } else { 0 };
    let mut builder = metadata.into_builder();
    let mut groups = builder.take_row_groups();
    for chunk in groups.iter_mut().flat_map(|group| group.columns_mut()) {
        if missing_bytes > 0 || chunk.dictionary_page_offset() == Some(0) {
            let mended = chunk
                .clone()
                .into_builder()
                .set_total_compressed_size(chunk.compressed_size().saturating_add(missing_bytes));
            *chunk = mended
                .set_dictionary_page_offset(chunk.dictionary_page_offset().filter(|offset| *offset > 0))
                .build()?;
        }
    }
    let metadata = builder.set_row_groups(groups).build();
    let is_miscounted = rows(&metadata) != metadata.file_metadata().num_rows();
    Ok(if is_miscounted { with_schema(&metadata, metadata.file_metadata().schema_descr_ptr()) } else { metadata })
}

/// Counts the rows of the row groups, since some writers leave the file's own count at zero.
fn rows(metadata: &ParquetMetaData) -> i64 {
    metadata.row_groups().iter().fold(0, |rows, group| rows.saturating_add(group.num_rows()))
}

/// Returns the same row groups under another schema with the same leaves.
pub fn with_schema(metadata: &ParquetMetaData, schema: SchemaDescPtr) -> ParquetMetaData {
    let file = metadata.file_metadata();
    let writer = file.created_by().map(Into::into);
    let pairs = file.key_value_metadata().cloned();
    let file = FileMetaData::new(file.version(), rows(metadata), writer, pairs, schema, file.column_orders().cloned());
    ParquetMetaData::new(file, metadata.row_groups().to_vec())
}

/// Dremio kept a list of its own in field 15 of a column's metadata, which the format has since given to a number.
/// Thrift says to pass over a field of the wrong type, and the library does not. So that field gets an unknown id.
fn without_foreign_field(file: &impl ChunkReader) -> Option<ParquetMetaData> {
    let end = file.len().checked_sub(8)?;
    let tail = file.get_bytes(end, 8).ok()?;
    let length = u32::from_le_bytes(tail.strip_suffix(b"PAR1")?.try_into().ok()?);
    let bytes = file.get_bytes(end.checked_sub(length.into())?, length as usize).ok()?.to_vec();
    let mut thrift = Thrift { bytes, at: 0, path: vec![] };
    thrift.value(STRUCT)?;
    ParquetMetaDataReader::decode_metadata(&thrift.bytes).ok()
}

const LIST: u8 = 9;
const STRUCT: u8 = 12;
/// The ids of the fields that lead to Dremio's list: row groups, columns, metadata.
const FOREIGN_FIELD: [u64; 4] = [4, 1, 3, 15];

/// A walk through Thrift's compact protocol, as far as Parquet uses it.
struct Thrift {
    bytes: Vec<u8>,
    at: usize,
    /// The ids of the fields that enclose the cursor.
    path: Vec<u64>,
}

impl Thrift {
    fn byte(&mut self) -> Option<u8> {
        self.at = self.at.checked_add(1)?;
        self.bytes.get(self.at - 1).copied()
    }

    fn number(&mut self) -> Option<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(number);
            }
        }
        None
    }

    /// Passes over a value that takes at least one byte.
    fn value(&mut self, kind: u8) -> Option<()> {
        const MOST_DEPTH: usize = 16;
        match kind {
            1..=3 => _ = self.byte()?,
            4..=6 => _ = self.number()?,
            7 => self.at = self.at.checked_add(8).filter(|end| *end <= self.bytes.len())?,
            8 => self.at = usize::try_from(self.number()?).ok()?.checked_add(self.at)?,
            LIST => {
                let header = self.byte().filter(|header| header & 15 != LIST)?;
                let count = if header >> 4 == 15 { self.number()? } else { (header >> 4).into() };
                (0..count).try_for_each(|_| self.value(header & 15))?;
            }
            STRUCT if self.path.len() < MOST_DEPTH => {
                let mut id = 0u64;
                while let header @ 1.. = self.byte()? {
                    let step = header >> 4;
                    let kind = header & 15;
                    id = if step == 0 { self.number()? >> 1 } else { id.saturating_add(step.into()) };
                    self.path.push(id);
                    if self.path == FOREIGN_FIELD && kind == LIST && step > 0 {
                        self.bytes[self.at - 1] |= 0xf0;
                    }
                    // The two kinds of boolean are their own values.
                    if kind > 2 {
                        self.value(kind)?;
                    }
                    self.path.pop();
                }
            }
            _ => return None,
        }
        Some(())
    }
}
