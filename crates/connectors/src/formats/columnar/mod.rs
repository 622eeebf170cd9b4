//! Tables of Parquet or Arrow IPC files. Their columns match by name, and convert to the table's types.

mod conform;
mod convert;
mod ipc;
mod leaves;
mod messages;
mod parquet;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Fields, Schema};
use tailrace_common::{Error, Result};
use tailrace_plan::source::{
    Bookmark, ColumnSearch, Decoded, Next, Partition, Predicate, Sampled, ScanRequest, Statistics, UsedFields,
};

use self::conform::{ColumnPositions, RequestedColumns, TableColumns, first_number, position, sql_fields};
pub use self::leaves::change_arrow_leaves;
pub use self::messages::{MAX_MESSAGE_BYTES, Messages, body_bytes, too_large};
use crate::api::Declaration;
use crate::formats::infer::Hints;
use crate::formats::schema::{Merge, merge_parts};
use crate::formats::survey::{Survey, spread};
use crate::formats::text::CsvOptions;
use crate::io::listing::File;

/// The approximate limit on the bytes of a piece. Arrow's text cannot pass 2 GB in one array, and rows differ in
/// length.
const PIECE_BYTES: usize = 128 << 20;
/// The columns that files have under one name are one column, whose type holds the values of all.
const UNION: Merge = Merge { folds_case: true, keeps_types: false };

/// Rows of a file that can be decoded on any thread.
struct Piece {
    rows: usize,
    /// This is absent if the filter passes none of the rows.
    decode: Option<Box<dyn FnOnce() -> Result<RecordBatch> + Send>>,
}

/// An open file.
trait FileReader: Send {
    fn schema(&self) -> &Schema;

    /// Returns the number of rows, if the file records it.
    fn rows(&self) -> Option<u64>;

    /// Returns estimates for a table's columns in this file. No rows may be asked for afterwards.
    fn statistics(&mut self, table: &TableColumns) -> Option<Statistics>;

    /// Leaves out the fields of ROW columns that a query does not use, if the format stores them apart.
    fn narrow(&mut self, _: &UsedFields, _: &TableColumns) {}

    /// Leaves out the rows that cannot pass a predicate, as far as the file's statistics tell. The predicate is over
    /// the table's columns, and `columns` are those of the file that will be decoded.
    fn prune(&mut self, _: &Predicate, _: &TableColumns, _columns: &[usize]) {}

    /// Returns the next rows, with the given columns of the file, which are in ascending order.
    fn next(&mut self, columns: &[usize]) -> Result<Option<Piece>>;
}

fn open(file: &File, is_parquet: bool) -> Result<Box<dyn FileReader>> {
    if is_parquet { self::parquet::open(file) } else { ipc::open(file) }
}

#[derive(Clone)]
struct Columnar {
    files: Vec<File>,
    is_parquet: bool,
    fields: Fields,
    /// The columns that come from the names of folders.
    folders: Fields,
    is_inferred: bool,
    /// True if the columns were inferred from the schema of every file.
    is_inferred_from_all: bool,
    hints: Hints,
}

pub fn survey(
    files: &[File],
    is_parquet: bool,
    declaration: &Declaration,
    folders: &Fields,
    is_inferred: bool,
) -> Result<Box<dyn Survey>> {
    let hints = Hints::new(&declaration.options, declaration.zone)?;
    let of_text = [&CsvOptions::OF_ROWS[..], &["skip_lines"]].concat();
    declaration.options.misplaced(&of_text, "Parquet or Arrow").map_or(Ok(()), Err)?;
    let mut fields = declaration.fields.clone().unwrap_or_default();
    for file in spread(files).filter(|_| declaration.fields.is_none()) {
        fields = UNION.fields(&fields, &sql_fields(open(file, is_parquet)?.schema(), folders, &hints));
    }
    let is_inferred_from_all = declaration.fields.is_none() && spread(files).count() == files.len();
    Ok(Box::new(Columnar {
        is_inferred_from_all,
        files: files.to_vec(),
        is_parquet,
        fields,
        folders: folders.clone(),
        is_inferred,
        hints,
    }))
}

impl Columnar {
    /// Returns a value from the start of a column, if the column is stored as numbers.
    fn typical(&self, field: &Field) -> Option<f64> {
        let mut reader = open(self.files.first()?, self.is_parquet).ok()?;
        let column = position(reader.schema(), field)
            .filter(|column| reader.schema().field(*column).data_type().is_numeric())?;
        let batch = (reader.next(&[column]).ok()??.decode?)().ok()?;
        first_number(batch.column(0))
    }
}

impl Survey for Columnar {
    fn fields(&self) -> &Fields {
        &self.fields
    }

    fn all_fields(&self, files: &[File], search: &ColumnSearch) -> Result<Fields> {
        if self.is_inferred_from_all {
            return Ok(self.fields.clone());
        }
        let fields_of = |file: &File| Ok(sql_fields(open(file, self.is_parquet)?.schema(), &self.folders, &self.hints));
        Ok(UNION.fields(&self.fields, &merge_parts(files, UNION, search, fields_of)?))
    }

    fn sampled(&self, column: usize) -> Sampled {
        self.hints.unit_of(self.typical(&self.fields[column]))
    }

    fn statistics(&self, file: &File) -> Option<Statistics> {
        let mut reader = open(file, self.is_parquet).ok()?;
        reader.statistics(&TableColumns::new(&self.fields, reader.schema(), &self.hints))
    }

    fn open(&self, request: &ScanRequest, files: &[File]) -> Result<Vec<Box<dyn Partition>>> {
        let inferred_beside = self.is_inferred.then(|| self.folders.clone());
        let wanted = Arc::new(RequestedColumns::new(&self.fields, inferred_beside, &self.hints, request, |field| {
            self.typical(field)
        })?);
        let partition = |file: &File| {
            Box::new(FilePartition {
                file: file.clone(),
                is_parquet: self.is_parquet,
                wanted: wanted.clone(),
                open: None,
                piece: None,
                row: 0,
                skip: 0,
            }) as _
        };
        Ok(files.iter().map(partition).collect())
    }
}

/// A piece that several morsels take parts of. The first to need it decodes it.
type SharedPiece = Arc<std::sync::LazyLock<Result<RecordBatch>, Box<dyn FnOnce() -> Result<RecordBatch> + Send>>>;

struct OpenFile {
    reader: Box<dyn FileReader>,
    positions: Arc<ColumnPositions>,
}

struct FilePartition {
    file: File,
    is_parquet: bool,
    wanted: Arc<RequestedColumns>,
    open: Option<OpenFile>,
    /// The current piece, and its rows that no morsel has yet.
    piece: Option<(SharedPiece, Range<usize>)>,
    row: u64,
    skip: u64,
}

impl FilePartition {
    fn opened(&self) -> Result<OpenFile> {
        let mut reader = open(&self.file, self.is_parquet)?;
        let positions = self.wanted.find(reader.schema(), &self.file.name())?;
        let used_fields = &self.wanted.request.used_fields;
        if !used_fields.is_whole() {
            reader.narrow(used_fields, &self.wanted.table_columns(reader.schema()));
        }
        if let Some(predicate) = self.wanted.predicate() {
            reader.prune(predicate, &self.wanted.table_columns(reader.schema()), &positions.columns);
        }
        Ok(OpenFile { reader, positions: positions.into() })
    }
}

impl Partition for FilePartition {
    fn name(&self) -> String {
        self.file.name()
    }

    fn next(&mut self) -> Result<Next> {
        if self.open.is_none() {
            self.open = Some(self.opened()?);
        }
        let OpenFile { reader, positions } = self.open.as_mut().expect("it was just opened");
        let (piece, left) = loop {
            if let Some(current) = self.piece.as_mut().filter(|(_, left)| left.start < left.end) {
                break current;
            }
            let Some(Piece { rows, decode }) = reader.next(&positions.columns)? else { return Ok(Next::End) };
            let Some(decode) = decode else {
                self.row += rows as u64;
                continue;
            };
            let skipped = self.skip.saturating_sub(self.row).min(rows as u64);
            self.row += skipped;
            self.piece = Some((Arc::new(std::sync::LazyLock::new(decode)), skipped as usize..rows));
        };
        // Cutting a Parquet piece up makes workers wait for each other, so it is done only if the request asks for
        // small morsels.
        let most = Some(self.wanted.request.morsel_rows).filter(|rows| *rows < 1 << 16 || !self.is_parquet);
        let rows = left.start..left.end.min(left.start.saturating_add(most.unwrap_or(usize::MAX)));
        let span = self.row..self.row + rows.len() as u64;
        let progress_bytes =
            reader.rows().map_or(0, |all| (self.file.size_bytes as f64 * rows.len() as f64 / all as f64) as u64);
        let mut piece = Some(piece.clone());
        let wanted = self.wanted.clone();
        let positions = positions.clone();
        left.start = rows.end;
        self.row = span.end;
        self.piece.take_if(|(_, left)| left.start == left.end);
        Ok(Next::Morsel(Box::new(move |_| {
            let piece = piece.take().ok_or_else(|| Error::internal("a piece is decoded twice"))?;
            let batch =
                std::sync::LazyLock::force(&piece).as_ref().map_err(Error::clone)?.slice(rows.start, rows.len());
            Ok(Decoded {
                span: span.clone(),
                progress_bytes,
                lines_before: Some(span.start),
                ..wanted.conform(&batch, &positions)?
            })
        })))
    }

    fn start(&self) -> Result<Bookmark> {
        Ok(Bookmark { position: 0, detail: self.file.fingerprint()? })
    }

    fn seek(&mut self, bookmark: &Bookmark) -> Result<()> {
        self.file.as_it_was(&bookmark.detail, false).map(|_| self.skip = bookmark.position)
    }
}
