//! The files that a path names, and what their names say.

use std::fs;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use object_store::ObjectMeta;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use tailrace_plan::{Error, Result};

use crate::s3::Bucket;

/// How a folder's name spells NULL.
pub const NULL_FOLDER: &str = "__HIVE_DEFAULT_PARTITION__";
const GLOB: glob::MatchOptions =
    glob::MatchOptions { case_sensitive: true, require_literal_separator: true, require_literal_leading_dot: true };

/// A file or an object, as it was when it was listed.
#[derive(Clone, Debug)]
pub struct File {
    pub path: PathBuf,
    pub size_bytes: u64,
    modified: Option<SystemTime>,
    object: Option<Arc<(Bucket, ObjectMeta)>>,
}

impl PartialEq for File {
    fn eq(&self, other: &File) -> bool {
        (&self.path, self.size_bytes, self.modified, self.tag())
            == (&other.path, other.size_bytes, other.modified, other.tag())
    }
}

impl File {
    pub fn local(path: PathBuf, metadata: &fs::Metadata) -> File {
        File { size_bytes: metadata.len(), modified: metadata.modified().ok(), path, object: None }
    }

    pub fn name(&self) -> String {
        self.path.display().to_string()
    }

    pub fn is_remote(&self) -> bool {
        self.object.is_some()
    }

    fn tag(&self) -> Option<&String> {
        self.object.as_ref()?.1.e_tag.as_ref()
    }

    pub fn unreadable(&self, cause: io::Error) -> Error {
        Error::io(format!("read {}", self.name()), cause)
    }

    /// Appends up to `count` of its bytes, from `start`.
    pub fn read_range(&self, start: u64, count: u64, bytes: &mut Vec<u8>) -> io::Result<usize> {
        if let Some((bucket, object)) = self.object.as_deref() {
            let read = bucket.read(object, start..start.saturating_add(count))?;
            bytes.extend_from_slice(&read);
            return Ok(read.len());
        }
        let mut file = fs::File::open(&self.path)?;
        file.seek(SeekFrom::Start(start))?;
        bytes.reserve(count.min(self.size_bytes) as usize);
        file.take(count).read_to_end(bytes)
    }

    /// What tells it from another file of its name: its size, and an object's tag or a checksum of samples from across it.
    pub fn fingerprint(&self) -> Result<Value> {
        const SAMPLES: u64 = 8;
        const SAMPLE_BYTES: u64 = 4096;
        if let Some(tag) = self.tag() {
            return Ok(json!({ "bytes": self.size_bytes, "tag": tag }));
        }
        let (mut bytes, each) =
            (vec![], if self.size_bytes > SAMPLES * SAMPLE_BYTES { SAMPLE_BYTES } else { self.size_bytes });
        for sample in 0..if each == self.size_bytes { 1 } else { SAMPLES } {
            let start = (self.size_bytes - each) * sample / (SAMPLES - 1);
            self.read_range(start, each, &mut bytes).map_err(|error| self.unreadable(error))?;
        }
        Ok(json!({ "bytes": self.size_bytes, "sum": crc32fast::hash(&bytes) }))
    }

    /// Itself at the size that it had with a fingerprint. Only if it `may_grow` may it be longer now.
    pub fn as_it_was(&self, fingerprint: &Value, may_grow: bool) -> Result<File> {
        let size = fingerprint["bytes"]
            .as_u64()
            .filter(|size| *size == self.size_bytes || (may_grow && *size < self.size_bytes));
        match size.map(|size_bytes| File { size_bytes, ..self.clone() }) {
            Some(earlier) if earlier.fingerprint()? == *fingerprint => Ok(earlier),
            _ => Err(Error::data(format!("{} has been replaced since it was last read", self.name()))),
        }
    }

    /// The columns that its folders give, such as `date=2026-03-01`.
    pub fn folder_values(&self) -> Vec<(String, Option<String>)> {
        let folders = self.path.parent().into_iter().flat_map(Path::iter);
        let pair = |folder: &std::ffi::OsStr| {
            let (name, value) = folder.to_str()?.split_once('=').filter(|(name, _)| !name.is_empty())?;
            Some((unescape(name), Some(value).filter(|value| *value != NULL_FOLDER).map(unescape)))
        };
        folders.filter_map(pair).collect()
    }
}

/// A name or a value as it can stand in a folder's name, whatever it is.
pub fn escape(text: &[u8]) -> String {
    let escape = |c: char| match c {
        _ if c.is_alphanumeric() || " -_.,+@()".contains(c) => c.into(),
        _ => c.encode_utf8(&mut [0; 4]).bytes().map(|byte| format!("%{byte:02X}")).collect::<String>(),
    };
    String::from_utf8_lossy(text).chars().map(escape).collect()
}

/// Undoes `%20` and the like.
fn unescape(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// The folder that a file is in, which for a bare name is the working one.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The extension in lower case, before any for compression, and that one.
pub fn extensions(path: &Path) -> (String, Option<String>) {
    let last = |path: &Path| path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    match last(path) {
        outer if ["gz", "zst", "zstd"].contains(&&*outer) => (last(&path.with_extension("")), Some(outer)),
        only => (only, None),
    }
}

/// Whether a path is read as it arrives, and only once: standard input, or a pipe.
pub fn is_pipe(path: &str) -> bool {
    path == "-" || fs::metadata(path).is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

/// What a table's path names: a file, all that are in a folder, or a glob's matches.
/// In folders, names that start with `.` or `_` are not data.
#[derive(Clone)]
pub struct Listing {
    pub path: String,
    /// If it is on S3, the bucket and the rest of the path.
    remote: Option<(Bucket, String)>,
}

fn is_glob(path: &str) -> bool {
    path.contains(['*', '?', '['])
}

fn is_data(name: &str) -> bool {
    !name.starts_with('.') && (!name.starts_with('_') || name.contains('='))
}

impl Listing {
    pub fn new(options: &crate::Options, path: &str) -> Result<Listing> {
        let remote = options.is_remote().then(|| crate::s3::open(options, path)).transpose()?;
        Ok(Listing { path: path.into(), remote })
    }

    pub fn is_remote(&self) -> bool {
        self.remote.is_some()
    }

    /// Whether it is one local file, and no others can come.
    pub fn is_one_file(&self) -> bool {
        Path::new(&self.path).is_file()
    }

    /// The files, in order. Unless it `may_be_empty`, a glob must match one.
    pub fn list(&self, may_be_empty: bool) -> Result<Vec<File>> {
        let (path, mut files) = (&self.path, vec![]);
        let bad_glob = |error: glob::PatternError| Error::query(format!("bad glob: {}", error.msg)).near(path);
        if let Some((bucket, key)) = &self.remote {
            let pattern = is_glob(key).then(|| glob::Pattern::new(key)).transpose().map_err(bad_glob)?;
            files =
                objects(bucket, key, pattern).map_err(|error| Error::io(format!("list {path}"), error).near(path))?;
        } else if path.contains("://") {
            let hint = "paths are local or on S3; download the file, or pipe it in and read FROM stdin";
            return Err(Error::unsupported("reading from this kind of URL").hint(hint).near(path));
        } else if Path::new(path).exists() || !is_glob(path) {
            add(path.into(), 0, &mut files).map_err(|error| error.near(path))?;
        } else {
            for found in glob::glob_with(path, GLOB).map_err(bad_glob)? {
                let found =
                    found.map_err(|error| Error::io(format!("list {}", error.path().display()), error.error()))?;
                if !found.ends_with("_SUCCESS") {
                    add(found, 1, &mut files)?;
                }
            }
        }
        if files.is_empty() && !may_be_empty && (self.is_remote() || !Path::new(path).exists()) {
            return Err(Error::io(format!("read {path}"), "no file matches").near(path));
        }
        files.sort_by(|a, b| a.path.cmp(&b.path));
        files.dedup();
        Ok(files)
    }
}

fn objects(bucket: &Bucket, key: &str, pattern: Option<glob::Pattern>) -> io::Result<Vec<File>> {
    let file = |object: ObjectMeta| File {
        path: format!("{}{}", bucket.url, object.location).into(),
        size_bytes: object.size,
        modified: None,
        object: Some(Arc::new((bucket.clone(), object))),
    };
    let may_be_one = pattern.is_none() && !key.is_empty() && !key.ends_with('/');
    if let Some(object) = may_be_one.then(|| bucket.find(key)).transpose()?.flatten() {
        return Ok(vec![file(object)]);
    }
    let folder = Vec::from_iter(key.split('/').take_while(|name| !is_glob(name))).join("/");
    // It is in the table if it, or a folder that it is in, matches, and no name below that hides it.
    let is_named = |own: &str| match &pattern {
        Some(pattern) => pattern.matches_with(own, GLOB) && !own.ends_with("_SUCCESS"),
        None => own == folder.trim_end_matches('/'),
    };
    let is_in = |object: &ObjectMeta| {
        let key = object.location.as_ref();
        let ends = [0].into_iter().chain(key.match_indices('/').map(|(at, _)| at)).chain([key.len()]);
        ends.into_iter().any(|end| is_named(&key[..end]) && key[end..].split('/').all(is_data))
    };
    Ok(bucket.list(&folder)?.into_iter().filter(|object| object.size > 0 && is_in(object)).map(file).collect())
}

fn add(path: PathBuf, depth: usize, files: &mut Vec<File>) -> Result<()> {
    const MOST_DEPTH: usize = 32;
    let failure = |error| Error::io(format!("read {}", path.display()), error);
    let metadata = match fs::metadata(&path) {
        // It went between the listing and now.
        Err(_) if depth > 0 && path.symlink_metadata().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) => {
            return Ok(());
        }
        metadata => metadata.map_err(failure)?,
    };
    if metadata.is_file() {
        files.push(File::local(path, &metadata));
    } else if depth > MOST_DEPTH {
        return Err(Error::io(format!("read {}", path.display()), format!("folders nest more than {MOST_DEPTH} deep")));
    } else if metadata.is_dir() {
        for entry in fs::read_dir(&path).map_err(failure)? {
            let entry = entry.map_err(failure)?;
            if is_data(&entry.file_name().to_string_lossy()) {
                add(entry.path(), depth + 1, files)?;
            }
        }
    }
    Ok(())
}
