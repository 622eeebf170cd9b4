//! Tables of Parquet or Arrow IPC files. Their columns match by name, and convert to the table's types.

mod ipc;
mod parquet;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, new_null_array};
use arrow::compute::filter;
use arrow::datatypes::{DataType, Field, Fields, Float64Type, Schema};
use tailrace_plan::functions::cast;
use tailrace_plan::source::{BadRow, Bookmark, Decoded, Extent, Next, Partition, Request, Sampled};
use tailrace_plan::text::time::EpochUnit;
use tailrace_plan::text::{self, Spelling};
use tailrace_plan::{Error, Result, types};

use crate::files::{Survey, spread};
use crate::infer::{Hints, misfit};
use crate::listing::File;
use crate::{Declaration, find_name, same_name};

/// Rows of a file that can be decoded on any thread.
struct Piece {
    rows: usize,
    decode: Box<dyn FnOnce() -> Result<RecordBatch> + Send>,
}

/// An open file.
trait Reader: Send {
    fn schema(&self) -> &Schema;

    /// The number of rows, if the file says.
    fn rows(&self) -> Option<u64>;

    /// The next rows, with the given columns (ascending) of the file.
    fn next(&mut self, columns: &[usize]) -> Result<Option<Piece>>;
}

fn open(file: &File, is_parquet: bool) -> Result<Box<dyn Reader>> {
    if is_parquet { self::parquet::open(file) } else { ipc::open(file) }
}

#[derive(Clone)]
struct Columnar {
    files: Vec<File>,
    is_parquet: bool,
    fields: Fields,
    hints: Hints,
}

pub fn survey(
    files: &[File],
    is_parquet: bool,
    declaration: &Declaration,
    folders: &Fields,
) -> Result<Box<dyn Survey>> {
    let hints = Hints::new(&declaration.options, declaration.zone)?;
    let mut fields: Vec<Field> = vec![];
    for file in spread(files).filter(|_| declaration.fields.is_none()) {
        let known = fields.len();
        for field in open(file, is_parquet)?
            .schema()
            .fields()
            .iter()
            .filter(|f| !folders.iter().any(|folder| same_name(folder.name(), f.name())))
        {
            let ty = types::canonical(field.data_type(), hints.zone);
            match find_name(fields[..known].iter().map(|field| field.name().as_str()), field.name())
                .map(|index| &mut fields[index])
            {
                Some(known) => known.set_data_type(types::common(known.data_type(), &ty).unwrap_or(DataType::Utf8)),
                None => fields.push(Field::new(field.name(), ty, true)),
            }
        }
    }
    let fields = declaration.fields.clone().unwrap_or(fields.into());
    Ok(Box::new(Columnar { files: files.to_vec(), is_parquet, fields, hints }))
}

impl Columnar {
    /// A number from the start of a column that is stored as numbers.
    fn typical(&self, field: &Field) -> Option<f64> {
        let mut reader = open(self.files.first()?, self.is_parquet).ok()?;
        let column = position(reader.schema(), field)
            .filter(|column| reader.schema().field(*column).data_type().is_numeric())?;
        let batch = (reader.next(&[column]).ok()??.decode)().ok()?;
        types::recast(batch.column(0), &DataType::Float64).ok()?.as_primitive::<Float64Type>().iter().flatten().next()
    }
}

fn position(schema: &Schema, field: &Field) -> Option<usize> {
    find_name(schema.fields().iter().map(|field| field.name().as_str()), field.name())
}

impl Survey for Columnar {
    fn fields(&self) -> &Fields {
        &self.fields
    }

    fn sampled(&self, column: usize) -> Sampled {
        self.hints.unit_of(self.typical(&self.fields[column]))
    }

    fn open(&self, request: &Request, files: &[File]) -> Result<Vec<Box<dyn Partition>>> {
        let wanted = |column: &usize| {
            let field = &self.fields[*column];
            let mut spelling =
                Spelling { pattern: self.hints.pattern.clone(), unit: self.hints.unit, ..Spelling::default() };
            if let Some(typical) =
                (is_time(field.data_type()) && spelling.unit.is_none()).then(|| self.typical(field)).flatten()
            {
                let unit = EpochUnit::infer(typical).ok_or_else(|| EpochUnit::unknown(field.name()))?;
                (request.notify)(unit.notice(field.name()));
                spelling.unit = Some(unit);
            }
            Ok((field.clone(), spelling))
        };
        let columns = request.columns.iter().map(wanted).collect::<Result<_>>()?;
        let wanted = Arc::new(Wanted {
            columns,
            hints: self.hints.clone(),
            request: request.clone(),
            is_parquet: self.is_parquet,
        });
        let partition = |file: &File| {
            Box::new(FilePartition {
                file: file.clone(),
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

fn is_time(ty: &DataType) -> bool {
    matches!(ty, DataType::Timestamp(..) | DataType::Date32)
}

struct Wanted {
    columns: Vec<(Arc<Field>, Spelling)>,
    hints: Hints,
    request: Request,
    is_parquet: bool,
}

/// A piece that several morsels take parts of. The first to need it decodes it.
type SharedPiece = Arc<std::sync::LazyLock<Result<RecordBatch>, Box<dyn FnOnce() -> Result<RecordBatch> + Send>>>;

struct Opened {
    reader: Box<dyn Reader>,
    /// The file's columns that are read, and the place among those of each wanted one.
    columns: Vec<usize>,
    places: Arc<[Option<usize>]>,
}

struct FilePartition {
    file: File,
    wanted: Arc<Wanted>,
    open: Option<Opened>,
    /// The current piece, and its rows that no morsel has yet.
    piece: Option<(SharedPiece, Range<usize>)>,
    row: u64,
    skip: u64,
}

impl FilePartition {
    fn opened(&self) -> Result<Opened> {
        let reader = open(&self.file, self.wanted.is_parquet)?;
        let mut sources = vec![];
        for (field, spelling) in &self.wanted.columns {
            let source = position(reader.schema(), field);
            let (name, to) = (field.name(), field.data_type());
            match source
                .map(|source| types::canonical(reader.schema().field(source).data_type(), self.wanted.hints.zone))
            {
                None => (self.wanted.request.notify)(format!(
                    "{}: it has no column \"{name}\", which is NULL in its rows",
                    self.file.name()
                )),
                Some(from)
                    if cast::can_convert(&from, to)
                        || (from.is_numeric() && is_time(to) && spelling.unit.is_some()) => {}
                Some(from) => {
                    return Err(Error::data(format!(
                        "column \"{name}\" is {}, which cannot be read as {}",
                        types::name(&from),
                        types::name(to)
                    )));
                }
            }
            sources.push(source);
        }
        let mut columns: Vec<usize> = sources.iter().flatten().copied().collect();
        columns.sort_unstable();
        columns.dedup();
        let places = sources.into_iter().map(|source| columns.binary_search(&source?).ok()).collect();
        Ok(Opened { reader, columns, places })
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
        let Opened { reader, columns, places } = self.open.as_mut().expect("it was just opened");
        let (piece, left) = loop {
            if let Some(current) = self.piece.as_mut().filter(|(_, left)| left.start < left.end) {
                break current;
            }
            let Some(Piece { rows, decode }) = reader.next(columns)? else { return Ok(Next::End) };
            let skipped = self.skip.saturating_sub(self.row).min(rows as u64);
            self.row += skipped;
            self.piece = Some((Arc::new(std::sync::LazyLock::new(decode)), skipped as usize..rows));
        };
        // Cutting a piece up makes workers wait for each other, so it is done only when asked for.
        let most = Some(self.wanted.request.morsel_rows).filter(|rows| *rows < 1 << 16 || !self.wanted.is_parquet);
        let rows = left.start..left.end.min(left.start.saturating_add(most.unwrap_or(usize::MAX)));
        let span = self.row..self.row + rows.len() as u64;
        let progress_bytes =
            reader.rows().map_or(0, |all| (self.file.size_bytes as f64 * rows.len() as f64 / all as f64) as u64);
        let (mut piece, wanted, places) = (Some(piece.clone()), self.wanted.clone(), places.clone());
        (left.start, self.row) = (rows.end, span.end);
        self.piece.take_if(|(_, left)| left.start == left.end);
        Ok(Next::Morsel(Box::new(move |_| {
            let piece = piece.take().ok_or_else(|| Error::internal("a piece is decoded twice"))?;
            let batch =
                std::sync::LazyLock::force(&piece).as_ref().map_err(Error::clone)?.slice(rows.start, rows.len());
            Ok(Decoded { span: span.clone(), progress_bytes, ..wanted.conform(&batch, &places)? })
        })))
    }

    fn start(&self) -> Result<Bookmark> {
        Ok(Bookmark { position: 0, detail: self.file.fingerprint()? })
    }

    fn seek(&mut self, bookmark: &Bookmark) -> Result<()> {
        self.file.as_it_was(&bookmark.detail, false).map(|_| self.skip = bookmark.position)
    }
}

impl Wanted {
    /// The wanted columns of a batch. Rows with a value that does not convert are bad.
    fn conform(&self, batch: &RecordBatch, places: &[Option<usize>]) -> Result<Decoded> {
        let (mut columns, mut flaws) = (vec![], std::collections::BTreeMap::new());
        for ((field, spelling), place) in self.columns.iter().zip(places) {
            let Some(stored) = place.map(|place| batch.column(place)) else {
                columns.push(new_null_array(field.data_type(), batch.num_rows()));
                continue;
            };
            let own = types::canonical(stored.data_type(), self.hints.zone);
            if own == *field.data_type() {
                columns.push(types::recast_coded(stored, &own)?);
                continue;
            }
            let stored = types::recast(stored, &own)?;
            let converted = convert(&stored, field.data_type(), spelling)?;
            for row in (0..stored.len())
                .filter(|row| converted.is_null(*row) && stored.is_valid(*row) && own != DataType::Null)
            {
                let mut value = vec![];
                text::show(&stored)(row, &mut value);
                if !text::is_null_word(&value) {
                    flaws.entry(row).or_insert_with(|| (field.name().clone(), misfit(&value, field, &self.hints)));
                }
            }
            columns.push(converted);
        }
        if !flaws.is_empty() {
            let good: BooleanArray = (0..batch.num_rows()).map(|row| Some(!flaws.contains_key(&row))).collect();
            columns = columns.iter().map(|column| filter(column, &good)).collect::<Result<_, _>>()?;
        }
        let bad = |(before, (row, (column, error)))| BadRow {
            position: row - before,
            extent: Extent { bytes: 0..0, line: row as u32 },
            column: Some(column),
            error,
            fatal: false,
        };
        Ok(Decoded {
            columns,
            rows: batch.num_rows() - flaws.len(),
            bad: flaws.into_iter().enumerate().map(bad).collect(),
            ..Decoded::default()
        })
    }
}

/// Converts a column, with NULL for what does not fit. Where a direct cast would cut a fraction
/// off or know no unit, values go by their text, and so by the same rules as in CSV.
fn convert(stored: &ArrayRef, to: &DataType, spelling: &Spelling) -> Result<ArrayRef> {
    let from = stored.data_type();
    let by_text = (from.is_numeric() && is_time(to)) || (to.is_integer() && from.is_numeric() && !from.is_integer());
    match by_text || (*from == DataType::Utf8 && types::is_scalar(to)) {
        true => cast::parse(&cast::convert(stored, &DataType::Utf8, true)?, to, spelling.clone(), true),
        false => cast::convert(stored, to, !to.is_nested()),
    }
}
