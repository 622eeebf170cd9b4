//! Opens the sink of a path, which is one file or a folder of parts. Each option is honoured or refused.

mod disk;
mod parts;
mod shared;
mod single;
mod spool;
mod staging;

use std::path::Path;

use tailrace_common::{Error, Result};

use self::shared::SharedPartsSink;
pub use self::shared::open_part_writer;
use self::single::SingleFileSink;
use crate::api::{Sink, WriteMode, Writing};
use crate::formats::FileFormat;
use crate::formats::write::encoder::Style;
use crate::io::listing::extensions;

pub const FILE_SIZE: &str = "sink.rolling-policy.file-size";
pub const ROLLOVER_INTERVAL: &str = "sink.rolling-policy.rollover-interval";

/// The options of `COPY TO` that say what becomes of existing rows, as DuckDB spells them.
const POLICIES: [(&str, Existing); 3] = [
    ("append", Existing::Append),
    ("overwrite", Existing::Overwrite),
    ("overwrite_or_ignore", Existing::OverwriteOrIgnore),
];

/// The options that bear only on reading. A table may have them, since it may be read too.
const READING_OPTIONS: [&str; 7] =
    ["follow", "scan.startup.mode", "source.monitor-interval", "on_error", "rejects", "max_time_jump", "idle_timeout"];
const CSV_OPTIONS: [&str; 7] = ["header", "delimiter", "quote", "escape", "comment", "null", "skip_empty_rows"];

/// What becomes of the rows that a path has already.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Existing {
    /// No option is given. A file is replaced, and a folder with parts is refused.
    Unsaid,
    Append,
    /// The rows are replaced. A folder that has rows in other files than parts is refused.
    Overwrite,
    /// The parts that stand directly in a folder are replaced, and all else stays.
    OverwriteOrIgnore,
}

impl Existing {
    fn of(writing: &Writing) -> Result<Existing> {
        let mut given = vec![];
        for (name, policy) in POLICIES {
            given.extend((writing.options.flag(name)? == Some(true)).then_some((name, policy)));
        }
        match (&given[..], writing.mode) {
            ([], WriteMode::Replace) => Ok(Existing::Unsaid),
            ([] | [(_, Existing::Append)], WriteMode::Append) => Ok(Existing::Append),
            ([(_, policy)], WriteMode::Replace) => Ok(*policy),
            ([(name, _)], WriteMode::Append) => {
                Err(Error::query(format!("INSERT only adds rows, so its table cannot have the option {name}"))
                    .hint(format!("use COPY (SELECT ...) TO 'path' ({name})")))
            }
            ([(first, _), (second, _), ..], _) => {
                Err(Error::query(format!("the options {first} and {second} exclude each other")).near(*second))
            }
        }
    }
}

/// Refuses an option that cannot be honoured. A job that has checkpoints with it goes on as it began, with a warning.
pub fn refuse(writing: &Writing, option: &str, target: &str, cure: &str) -> Result<()> {
    let problem = format!("{option} does not apply to {target}");
    match writing.resumable.as_ref().is_some_and(|resumable| resumable.saved.is_some()) {
        true => (writing.notify)(problem),
        false => return Err(Error::query(problem).hint(cure)),
    }
    Ok(())
}

/// Refuses the options of other formats than the one that is written.
pub fn check_style(writing: &Writing, style: &Style) -> Result<()> {
    let target = format!("writing {}", style.format.extension());
    for name in writing.options.names().filter(|name| !name.ends_with(".ignore-parse-errors")) {
        let is_csv = CSV_OPTIONS.contains(&name) || name.starts_with("csv.");
        let is_json = name.starts_with("json.");
        if (is_csv && style.format != FileFormat::Csv) || (is_json && style.format != FileFormat::Json) {
            refuse(
                writing,
                &format!("the option '{name}'"),
                &target,
                "remove it, or choose the format that it is for",
            )?;
        }
    }
    match &style.compression {
        Some(ending) if !style.is_text() => {
            refuse(writing, &format!("the ending .{ending}"), &target, "only text is compressed as a whole file")
        }
        _ => Ok(()),
    }
}

pub fn open_files(writing: Writing) -> Result<Box<dyn Sink>> {
    let options = writing.options;
    let existing = Existing::of(&writing)?;
    let path = options.required("path")?;
    if (path.contains("://") && !options.is_remote()) || path.contains('*') || path == "-" {
        return Err(Error::unsupported(format!("writing to '{path}'"))
            .hint("give the path of a file, or of a folder with / at its end"));
    }
    let is_for_reading = |name: &&str| READING_OPTIONS.contains(name) || name.ends_with(".ignore-parse-errors");
    for name in options.names().filter(is_for_reading).filter(|_| writing.mode == WriteMode::Replace) {
        refuse(&writing, &format!("the option '{name}'"), "COPY TO", "give it to the table that is read")?;
    }
    let is_partitioned = !options.roles.partitions.is_empty();
    let may_be_folder = is_partitioned && extensions(Path::new(path)).0.is_empty() && !Path::new(path).exists();
    if path.ends_with('/') || Path::new(path).is_dir() || may_be_folder {
        return Ok(Box::new(SharedPartsSink::open(path, writing, existing)?));
    }
    let rolling = [FILE_SIZE, ROLLOVER_INTERVAL].into_iter().filter(|name| options.get(name).is_some());
    for option in
        rolling.map(|name| format!("the option '{name}'")).chain(is_partitioned.then(|| "PARTITIONED BY".into()))
    {
        refuse(
            &writing,
            &option,
            &format!("the single file {path}"),
            "end the path with / to write a folder of parts",
        )?;
    }
    Ok(Box::new(SingleFileSink::open(path, writing, existing == Existing::Append)?))
}
