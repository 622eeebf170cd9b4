//! The `filesystem` connector, which reads and writes files on this machine and on S3.

mod folders;
mod sink;
mod source;
#[cfg(test)]
mod tests;

use arrow::datatypes::Fields;
use tailrace_common::{Error, Result};

pub use self::sink::open_part_writer;
use crate::api::{Connector, Declaration, Destination, Options, Readable, Sink, Writing};
use crate::io::listing;

const OPTIONS: &[&str] = &[
    "path",
    "format",
    "follow",
    "scan.startup.mode",
    "encoding",
    "header",
    "csv.ignore-first-line",
    "skip_lines",
    "decimal_separator",
    "timestamp_format",
    "timestamp_unit",
    "source.monitor-interval",
    "sink.rolling-policy.file-size",
    "sink.rolling-policy.rollover-interval",
    "append",
    "overwrite",
    "overwrite_or_ignore",
    "s3.access-key",
    "s3.secret-key",
    "s3.session-token",
    "s3.region",
    "s3.endpoint",
];

pub struct Filesystem;

impl Connector for Filesystem {
    fn options(&self) -> Vec<&'static str> {
        OPTIONS.into()
    }

    fn tuning_options(&self) -> &'static [&'static str] {
        &[
            "source.report-statistics",
            "sink.shuffle-by-partition.enable",
            "sink.rolling-policy.check-interval",
            "parquet.batch-size",
        ]
    }

    fn fixed_options(&self) -> &'static [(&'static str, &'static str)] {
        &[
            ("parquet.compression", "snappy"),
            ("parquet.utc-timezone", "true"),
            ("auto-compaction", "false"),
            ("partition.default-name", listing::NULL_FOLDER),
        ]
    }

    fn format_prefixes(&self) -> &'static [&'static str] {
        &[""]
    }

    fn source(&self, declaration: Declaration, inferred: Option<Fields>) -> Result<Readable> {
        source::connect(declaration, inferred)
    }

    fn hosts(&self, options: &Options) -> Result<Vec<String>> {
        match options.get("s3.endpoint") {
            _ if !options.is_remote() => Ok(vec![]),
            Some(endpoint) => Ok(vec![crate::runtime::net::host_of("s3.endpoint", endpoint)?]),
            None => Err(Error::query("a client's table on S3 needs the option s3.endpoint").coded("42501")),
        }
    }

    fn target<'a>(&self, options: &'a Options) -> Option<Destination<'a>> {
        Destination::appended(options.get("path")?, "a file")
    }

    fn sink(&self, writing: Writing) -> Result<Box<dyn Sink>> {
        sink::open_files(writing)
    }
}
