//! Writing results to files.

mod print;
mod table;

use std::fs::{self, File};
use std::io::{self, BufRead, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::ipc::writer::FileWriter;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use tailrace_plan::{Error, Result};
use tempfile::TempPath;

pub use self::print::{Format, Printer};
use crate::Options;
use crate::bytes::Text;
use crate::format::FileFormat;
use crate::listing::extensions;

/// What becomes of a file that is already there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WriteMode {
    /// It is replaced, once the new one is whole.
    Replace,
    /// It gets more rows.
    Append,
}

/// A file, perhaps compressed.
enum Bytes {
    Plain(BufWriter<File>),
    Gzip(flate2::write::GzEncoder<File>),
    Zstd(zstd::Encoder<'static, File>),
}

impl Bytes {
    fn inner(&mut self) -> &mut dyn Write {
        match self {
            Bytes::Plain(file) => file,
            Bytes::Gzip(file) => file,
            Bytes::Zstd(file) => file,
        }
    }

    fn finish(self) -> io::Result<File> {
        match self {
            Bytes::Plain(file) => file.into_inner().map_err(io::IntoInnerError::into_error),
            Bytes::Gzip(file) => file.finish(),
            Bytes::Zstd(file) => file.finish(),
        }
    }
}

impl Write for Bytes {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner().flush()
    }
}

enum Encoder {
    Text(Box<Printer<Bytes>>),
    Parquet(Box<ArrowWriter<File>>),
    Arrow(Box<FileWriter<BufWriter<File>>>),
}

/// A file under way. Unless rows must show in it as they come, it has a name that starts with a dot
/// until [`FileSink::finish`], and is removed if that is never called.
pub struct FileSink {
    path: PathBuf,
    encoder: Encoder,
    hidden: Option<TempPath>,
    /// Whether `path` is a folder, in which the file becomes the next part.
    part_extension: Option<&'static str>,
}

impl FileSink {
    /// Starts the file at the option `path`. An `endless` result is flushed as it comes.
    pub fn create(options: &Options, schema: SchemaRef, mode: WriteMode, endless: bool) -> Result<FileSink> {
        let written = options.get("path").filter(|_| options.get("connector").is_none_or(|name| name == "filesystem"));
        let written = written.ok_or_else(|| Error::query("only a table with a path can be written to"))?;
        if written.contains("://") || written.contains('*') || written == "-" {
            return Err(Error::unsupported(format!("writing to '{written}'"))
                .hint("give the path of a file, or of a folder with / at its end"));
        }
        let path = PathBuf::from(written);
        let is_folder = written.ends_with('/') || path.is_dir();
        let format =
            FileFormat::of_path(options, &path)?.or(is_folder.then_some(FileFormat::Csv)).ok_or_else(|| {
                Error::query(format!("the name '{written}' does not tell its format"))
                    .hint("end it in .csv, .jsonl, .parquet or .arrow, or give the option format")
            })?;
        if format == FileFormat::Raw {
            return Err(Error::unsupported("writing raw lines").hint("use the format csv or json"));
        }
        let is_text = matches!(format, FileFormat::Csv | FileFormat::Json);
        let only_read = |name: &&str| {
            options.get(name).is_some_and(|value| !matches!(&*value.to_lowercase(), "." | "utf-8" | "utf8"))
        };
        if let Some(name) = ["decimal_separator", "encoding", "timestamp_format", "timestamp_unit", "skip_lines"]
            .into_iter()
            .find(only_read)
        {
            return Err(Error::unsupported(format!("writing with the option {name}"))
                .hint("files are written in UTF-8, with decimal points and ISO times"));
        }
        let (extension, compression) = extensions(&path);
        let delimiter = options.delimiter()?.unwrap_or(if extension == "tsv" { b'\t' } else { b',' });
        let has_header = format == FileFormat::Csv && options.flag("header")?.unwrap_or(true);
        let existing = fs::metadata(&path).ok().filter(|_| !is_folder);
        let appends = mode == WriteMode::Append && existing.as_ref().is_some_and(|file| file.len() > 0);
        let failure = |error: io::Error| Error::io(format!("write {written}"), error);
        if appends
            && !(is_text && continues(&path, format, has_header.then_some((&schema, delimiter))).map_err(failure)?)
        {
            return Err(Error::query(format!(
                "{written} is already there, in a format or layout that cannot be added to"
            ))
            .hint("end the path with / to write a new part each time, or use COPY to replace the file"));
        }
        let in_place = appends || (endless && is_text && !is_folder) || existing.is_some_and(|file| !file.is_file());
        let (file, hidden) = open(&path, is_folder, in_place, appends).map_err(failure)?;
        let encoder = match format {
            FileFormat::Parquet => {
                let properties = WriterProperties::builder()
                    .set_compression(Compression::SNAPPY)
                    .set_max_row_group_row_count(Some(1 << 17));
                Encoder::Parquet(
                    ArrowWriter::try_new(file, schema, Some(properties.build()))
                        .map_err(|error| failure(error.into()))?
                        .into(),
                )
            }
            FileFormat::Arrow => Encoder::Arrow(FileWriter::try_new_buffered(file, &schema)?.into()),
            _ => {
                let bytes = match compression.as_deref() {
                    None => Bytes::Plain(BufWriter::new(file)),
                    Some("gz") => Bytes::Gzip(flate2::write::GzEncoder::new(file, flate2::Compression::fast())),
                    Some(_) => Bytes::Zstd(zstd::Encoder::new(file, 0).map_err(failure)?),
                };
                let mut printer =
                    Printer::new(if format == FileFormat::Csv { Format::Csv } else { Format::Json }, schema, bytes);
                (printer.delimiter, printer.owes_header) = (delimiter, has_header && !appends);
                Encoder::Text(printer.into())
            }
        };
        Ok(FileSink { path, encoder, hidden, part_extension: is_folder.then(|| format.extension()) })
    }

    /// Adds rows.
    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let written = match &mut self.encoder {
            Encoder::Text(printer) => {
                printer.write(batch).and_then(|()| if self.hidden.is_none() { printer.flush() } else { Ok(()) })
            }
            Encoder::Parquet(writer) => writer.write(batch).map_err(Into::into),
            Encoder::Arrow(writer) => writer.write(batch).map_err(io::Error::other),
        };
        written.map_err(|error| Error::io(format!("write {}", self.path.display()), error))
    }

    /// Ends the file, and gives it its name.
    pub fn finish(self) -> Result<()> {
        let path = self.path.clone();
        self.commit().map_err(|error| Error::io(format!("write {}", path.display()), error))
    }

    fn commit(self) -> io::Result<()> {
        let file = match self.encoder {
            Encoder::Text(printer) => printer.finish()?.finish()?,
            Encoder::Parquet(writer) => writer.into_inner()?,
            Encoder::Arrow(writer) => writer.into_inner().map_err(io::Error::other)?.into_inner()?,
        };
        let Some(mut hidden) = self.hidden else { return Ok(()) };
        file.sync_data()?;
        let Some(extension) = self.part_extension else { return Ok(hidden.persist(&self.path)?) };
        for number in 0.. {
            match hidden.persist_noclobber(self.path.join(format!("part-{number:05}.{extension}"))) {
                Err(taken) if taken.error.kind() == io::ErrorKind::AlreadyExists => hidden = taken.path,
                result => return Ok(result?),
            }
        }
        Ok(())
    }
}

/// Whether a file starts as one of ours would: with this header, or with a JSON object on a line.
fn continues(path: &Path, format: FileFormat, header: Option<(&SchemaRef, u8)>) -> io::Result<bool> {
    const MOST_LINE_BYTES: u64 = 1 << 20;
    let ((text, coding), mut line) = (Text::new(Box::new(File::open(path)?), None, true), vec![]);
    io::BufReader::new(text.take(MOST_LINE_BYTES)).read_until(b'\n', &mut line)?;
    let fits = match header {
        Some((schema, delimiter)) => {
            let mut printer = Printer::new(Format::Csv, schema.clone(), vec![]);
            printer.delimiter = delimiter;
            printer.finish()?.trim_ascii().eq_ignore_ascii_case(line.trim_ascii())
        }
        None => format == FileFormat::Csv || matches!(line.trim_ascii(), [b'{', .., b'}']),
    };
    Ok(fits && coding.lock().is_some_and(|coding| coding.encoding.is_none()))
}

fn open(path: &Path, is_folder: bool, in_place: bool, appends: bool) -> io::Result<(File, Option<TempPath>)> {
    let folder = if is_folder {
        path
    } else {
        path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
    };
    fs::create_dir_all(folder)?;
    if appends {
        let (mut file, mut last) = (File::options().append(true).open(path)?, vec![]);
        crate::bytes::read_range(path, file.metadata()?.len() - 1, 1, &mut last)?;
        if last != b"\n" && extensions(path).1.is_none() {
            file.write_all(b"\n")?;
        }
        return Ok((file, None));
    }
    if in_place {
        return Ok((File::create(path)?, None));
    }
    let (file, hidden) =
        tempfile::Builder::new().prefix(".part-").make_in(folder, |path| File::create_new(path))?.into_parts();
    Ok((file, Some(hidden)))
}
