//! Encodes rows into a file of some format.

use std::fs::File;
use std::io::{self, BufRead, BufWriter, Read, Write};
use std::path::Path;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::ipc::writer::{FileWriter, StreamWriter};
use tailrace_common::tasks::TaskPool;
use tailrace_common::{Error, Result};

use super::output::OutputFile;
use super::parquet::ParquetWriter;
use super::print::{Format, Printer};
use crate::api::{Options, Writing};
use crate::formats::FileFormat;
use crate::formats::text::{CsvOptions, CsvWriter};
use crate::io::decoding::{EncodingChoice, Text};
use crate::io::listing::extensions;

/// How a sink's files are written.
pub struct Style {
    pub format: FileFormat,
    pub schema: SchemaRef,
    pub csv: CsvWriter,
    pub has_iso_times: bool,
    pub has_header: bool,
    pub compression: Option<String>,
    pool: TaskPool,
}

impl Style {
    pub fn new(writing: &Writing, path: &str, is_folder: bool, schema: SchemaRef) -> Result<Style> {
        let format = FileFormat::of_path(writing.options, Path::new(path))?.or(is_folder.then_some(FileFormat::Csv));
        let format = format.ok_or_else(|| {
            Error::query(format!("the name '{path}' does not tell its format"))
                .hint("end it in .csv, .jsonl, .parquet or .arrow, or give the option format")
        })?;
        Style::of_format(writing.options, format, path, schema, &writing.pool)
    }

    pub fn of_format(
        options: &Options,
        format: FileFormat,
        path: &str,
        schema: SchemaRef,
        pool: &TaskPool,
    ) -> Result<Style> {
        if format == FileFormat::Raw {
            return Err(Error::unsupported("writing raw lines").hint("use the format csv or json"));
        }
        let only_read = |name: &&str| {
            options.get(name).is_some_and(|value| !matches!(&*value.to_lowercase(), "." | "utf-8" | "utf8"))
        };
        let names = ["decimal_separator", "encoding", "timestamp_format", "timestamp_unit", "skip_lines"];
        if let Some(name) = names.into_iter().find(only_read) {
            return Err(Error::unsupported(format!("writing with the option {name}"))
                .hint("text is written in UTF-8, with decimal points and ISO times"));
        }
        let (extension, compression) = extensions(Path::new(path));
        let is_tsv = extension == "tsv" || options.get("format").is_some_and(|name| name.eq_ignore_ascii_case("tsv"));
        let csv = CsvWriter::new(&CsvOptions::new(options, "")?, if is_tsv { b'\t' } else { b',' });
        let csv = if schema.fields().len() == 1 { csv.quoting_any_delimiter() } else { csv };
        let has_iso_times = options.writes_iso_times("")?;
        let has_header = format == FileFormat::Csv && options.flag("header")?.unwrap_or(true);
        Ok(Style { format, schema, csv, has_iso_times, has_header, compression, pool: pool.clone() })
    }

    /// Returns true if the format is text, which can be finished and then added to.
    pub fn is_text(&self) -> bool {
        matches!(self.format, FileFormat::Csv | FileFormat::Json)
    }

    pub fn printer<W: Write>(&self, out: W, owes_header: bool) -> Printer<W> {
        let format = if self.format == FileFormat::Csv { Format::Csv } else { Format::Json };
        let mut printer = Printer::new(format, self.schema.clone(), out).with_pool(&self.pool);
        printer.lines.csv = self.csv.clone();
        printer.lines.has_iso_times = self.has_iso_times;
        printer.owes_header = owes_header;
        printer
    }

    /// Returns true if a file starts as one of ours would: with this header, or with a JSON object on a line.
    pub fn continues(&self, path: &Path) -> io::Result<bool> {
        const MOST_LINE_BYTES: u64 = 1 << 20;
        let text = Text::new(Box::new(File::open(path)?), EncodingChoice::Detected);
        let coding = text.coding();
        let mut line = vec![];
        io::BufReader::new(text.take(MOST_LINE_BYTES)).read_until(b'\n', &mut line)?;
        let fits = match self.format {
            _ if self.has_header => {
                self.printer(vec![], true).finish()?.trim_ascii().eq_ignore_ascii_case(line.trim_ascii())
            }
            FileFormat::Json => matches!(line.trim_ascii(), [b'{', .., b'}']),
            format => format == FileFormat::Csv,
        };
        Ok(fits
            && coding
                .get()
                .is_some_and(|coding| coding.encoding.is_none() && coding.is_compressed == self.compression.is_some()))
    }
}

fn gzip(text: &[u8]) -> io::Result<Vec<u8>> {
    let mut encoder = flate2::write::GzEncoder::new(vec![], flate2::Compression::fast());
    encoder.write_all(text)?;
    encoder.finish()
}

fn zstd(text: &[u8]) -> io::Result<Vec<u8>> {
    zstd::bulk::compress(text, 0)
}

pub enum Encoder {
    Text(Box<Printer<OutputFile>>),
    Parquet(Box<ParquetWriter>),
    Arrow(Box<FileWriter<BufWriter<OutputFile>>>),
    /// Batches that are to be converted later. Like text, these can be added to.
    Spool(Box<StreamWriter<BufWriter<File>>>),
}

impl Encoder {
    /// Writes at the end of a file.
    pub fn new(style: &Style, file: File) -> io::Result<Encoder> {
        Ok(match style.format {
            FileFormat::Parquet => Encoder::Parquet(ParquetWriter::new(file, &style.schema, &style.pool)?.into()),
            FileFormat::Arrow => Encoder::Arrow(
                FileWriter::try_new_buffered(OutputFile::new(file), &style.schema).map_err(io::Error::other)?.into(),
            ),
            _ => {
                let owes_header = style.has_header && file.metadata()?.len() == 0;
                let mut printer = style.printer(OutputFile::new(file), owes_header);
                printer.lines.compress =
                    style.compression.as_ref().map(|ending| if ending == "gz" { gzip } else { zstd });
                Encoder::Text(printer.into())
            }
        })
    }

    pub fn spool(style: &Style, file: File) -> io::Result<Encoder> {
        Ok(Encoder::Spool(StreamWriter::try_new_buffered(file, &style.schema).map_err(io::Error::other)?.into()))
    }

    pub fn write(&mut self, batch: &RecordBatch) -> io::Result<()> {
        match self {
            Encoder::Text(printer) => printer.write(batch),
            Encoder::Parquet(writer) => writer.write(batch),
            Encoder::Arrow(writer) => writer.write(batch).map_err(io::Error::other),
            Encoder::Spool(writer) => writer.write(batch).map_err(io::Error::other),
        }
    }

    /// Puts the rows so far in the file. In Parquet, that ends a row group.
    pub fn flush(&mut self) -> io::Result<()> {
        match self {
            Encoder::Text(printer) => printer.flush(),
            Encoder::Parquet(writer) => writer.flush(),
            _ => Ok(()),
        }
    }

    /// Returns about how many bytes the encoder holds that are not in the file yet.
    pub fn held_bytes(&self) -> u64 {
        match self {
            Encoder::Text(printer) => printer.held_bytes() as u64,
            Encoder::Parquet(writer) => writer.held_bytes() as u64,
            _ => 0,
        }
    }

    /// Returns the memory of the rows that [`flush`](Self::flush) would put in the file.
    pub fn memory_bytes(&self) -> usize {
        match self {
            Encoder::Text(printer) => printer.held_bytes(),
            Encoder::Parquet(writer) => writer.memory_bytes(),
            _ => 0,
        }
    }

    pub fn finish(self) -> io::Result<File> {
        match self {
            Encoder::Text(printer) => Ok(printer.finish()?.file),
            Encoder::Parquet(writer) => writer.finish(),
            Encoder::Arrow(writer) => Ok(writer.into_inner().map_err(io::Error::other)?.into_inner()?.file),
            Encoder::Spool(writer) => Ok(writer.into_inner().map_err(io::Error::other)?.into_inner()?),
        }
    }
}
