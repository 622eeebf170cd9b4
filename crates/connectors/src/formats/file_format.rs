//! The formats of files, and how one is told from an option, a name or the first bytes.

use std::path::Path;

use tailrace_common::{Error, Result};

use crate::api::Options;
use crate::io::listing::{File, extensions};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileFormat {
    Csv,
    Json,
    Raw,
    Parquet,
    Arrow,
}

/// Each format's name in the option `format`, then its other extensions.
const NAMES: [(FileFormat, &[&str]); 5] = [
    (FileFormat::Csv, &["csv", "tsv"]),
    (FileFormat::Json, &["json", "jsonl", "ndjson", "geojson"]),
    (FileFormat::Raw, &["raw"]),
    (FileFormat::Parquet, &["parquet", "pq"]),
    (FileFormat::Arrow, &["arrow", "arrows", "ipc", "feather"]),
];

/// Returns true if a name is that of a log, which may have been rotated or compressed: `app.log`, `app.log.1` or
/// `app.log-2026.gz`.
pub fn is_log_name(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.match_indices(".log").any(|(at, found)| !name[at + found.len()..].starts_with(char::is_alphabetic))
}

impl FileFormat {
    fn named(name: &str) -> Option<FileFormat> {
        NAMES.iter().find(|(_, names)| names.contains(&name)).map(|(format, _)| *format)
    }

    pub fn extension(self) -> &'static str {
        NAMES[self as usize].1[0]
    }

    /// Returns the format that the options name.
    pub fn asked(options: &Options) -> Result<Option<FileFormat>> {
        let unknown = |name: &str| {
            Error::unsupported(format!("the format '{name}'"))
                .suggest(name, NAMES.map(|(_, names)| names[0]))
                .near(name)
        };
        options
            .get("format")
            .map(|name| FileFormat::named(&name.to_lowercase()).ok_or_else(|| unknown(name)))
            .transpose()
    }

    /// Returns the format that the options name, or else the one that the path's extension stands for.
    pub fn of_path(options: &Options, path: &Path) -> Result<Option<FileFormat>> {
        Ok(FileFormat::asked(options)?.or_else(|| FileFormat::named(&extensions(path).0)))
    }

    /// Returns the format of a table's files, or `None` for text whose first lines must tell.
    pub fn of_input(options: &Options, files: &[File]) -> Result<Option<FileFormat>> {
        let (None, Some(first)) = (FileFormat::asked(options)?, files.first()) else {
            return FileFormat::of_path(
                options,
                Path::new(options.get("path").filter(|path| path.contains('*')).unwrap_or("")),
            );
        };
        let named = |file: &File| FileFormat::named(&extensions(&file.path).0);
        if let Some(other) = files.iter().find(|file| named(file) != named(first)) {
            return Err(Error::data(format!("{} and {} are not of one format", first.name(), other.name()))
                .hint("narrow the path, as in 'folder/**/*.csv', or set the option format"));
        }
        if let Some(format) = named(first) {
            return Ok(Some(format));
        }
        let mut head = vec![];
        first.read_range(0, 8, &mut head).map_err(|error| first.unreadable(error))?;
        Ok(match &head[..] {
            [b'P', b'A', b'R', b'1', ..] => Some(FileFormat::Parquet),
            [b'A', b'R', b'R', b'O', b'W', b'1', ..] | [0xff, 0xff, 0xff, 0xff, ..] => Some(FileFormat::Arrow),
            _ => None,
        })
    }
}
