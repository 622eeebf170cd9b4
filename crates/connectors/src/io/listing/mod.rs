//! The files that a path names, and what their names say.

mod pattern;

use std::fs;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tailrace_common::{Error, Result};

pub use self::pattern::is_data;
use self::pattern::{Pattern, is_glob};
use crate::s3::{Bucket, Object};

/// How a folder's name spells NULL.
pub const NULL_FOLDER: &str = "__HIVE_DEFAULT_PARTITION__";

/// Returns the error for a link that leads to a file which may not be read.
pub fn leads_out(path: &str) -> Error {
    Error::query(format!("a link in '{path}' leads out of the folders that clients may use")).coded("42501").near(path)
}

/// What a local file's metadata says of which file it is, and of whether it has changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    /// The device is not stored, since its number may change when the machine restarts.
    #[serde(skip)]
    pub device: u64,
    pub inode: u64,
    pub size_bytes: u64,
    pub modified_nanos: i64,
}

impl Stamp {
    pub fn of(metadata: &fs::Metadata) -> Stamp {
        let modified_nanos = metadata.mtime().saturating_mul(1_000_000_000).saturating_add(metadata.mtime_nsec());
        Stamp { device: metadata.dev(), inode: metadata.ino(), size_bytes: metadata.len(), modified_nanos }
    }

    pub fn is_unchanged_from(&self, earlier: &Stamp) -> bool {
        *self == Stamp { device: self.device, ..*earlier }
    }
}

/// A file or an object, as it was when it was listed.
#[derive(Clone, Debug)]
pub struct File {
    pub path: PathBuf,
    pub size_bytes: u64,
    pub stamp: Stamp,
    object: Option<Arc<(Bucket, Object)>>,
}

impl PartialEq for File {
    fn eq(&self, other: &File) -> bool {
        // Keys that differ only by a doubled slash are equal as paths.
        (self.path.as_os_str(), self.size_bytes, self.stamp, self.tag())
            == (other.path.as_os_str(), other.size_bytes, other.stamp, other.tag())
    }
}

impl File {
    pub fn local(path: PathBuf, stamp: Stamp) -> File {
        File { size_bytes: stamp.size_bytes, stamp, path, object: None }
    }

    pub fn name(&self) -> String {
        self.path.display().to_string()
    }

    pub fn is_remote(&self) -> bool {
        self.object.is_some()
    }

    fn tag(&self) -> Option<&String> {
        self.object.as_ref()?.1.tag.as_ref()
    }

    pub fn unreadable(&self, cause: io::Error) -> Error {
        Error::io(format!("read {}", self.name()), cause)
    }

    /// Appends up to `count` of the file's bytes, from `start`.
    pub fn read_range(&self, start: u64, count: u64, bytes: &mut Vec<u8>) -> io::Result<usize> {
        if let Some((bucket, object)) = self.object.as_deref() {
            let before = bytes.len();
            return bucket.read(object, start..start.saturating_add(count), bytes).map(|()| bytes.len() - before);
        }
        let mut file = fs::File::open(&self.path)?;
        file.seek(SeekFrom::Start(start))?;
        bytes.reserve(count.min(self.size_bytes) as usize);
        file.take(count).read_to_end(bytes)
    }

    /// Returns what tells this file from another of the same name: its size, and either an object's tag or a checksum
    /// of samples from across the file.
    pub fn fingerprint(&self) -> Result<Value> {
        const SAMPLES: u64 = 8;
        const SAMPLE_BYTES: u64 = 4096;
        if let Some(tag) = self.tag() {
            return Ok(json!({ "bytes": self.size_bytes, "tag": tag }));
        }
        let mut bytes = vec![];
        let each = if self.size_bytes > SAMPLES * SAMPLE_BYTES { SAMPLE_BYTES } else { self.size_bytes };
        for sample in 0..if each == self.size_bytes { 1 } else { SAMPLES } {
            let start = (self.size_bytes - each) * sample / (SAMPLES - 1);
            self.read_range(start, each, &mut bytes).map_err(|error| self.unreadable(error))?;
        }
        Ok(json!({ "bytes": self.size_bytes, "sum": crc32fast::hash(&bytes) }))
    }

    /// Returns this file at the size that it had when `fingerprint` was taken, or fails if it has been replaced. It may
    /// be longer now only if it `may_grow`.
    pub fn as_it_was(&self, fingerprint: &Value, may_grow: bool) -> Result<File> {
        // A file that a filter has left out was never opened, and so has no fingerprint.
        if fingerprint.is_null() {
            return Ok(self.clone());
        }
        let size = fingerprint["bytes"]
            .as_u64()
            .filter(|size| *size == self.size_bytes || (may_grow && *size < self.size_bytes));
        match size.map(|size_bytes| File { size_bytes, ..self.clone() }) {
            Some(earlier) if earlier.fingerprint()? == *fingerprint => Ok(earlier),
            _ => Err(Error::data(format!("{} has been replaced since it was last read", self.name()))),
        }
    }

    /// Returns the names and values of the folders in the file's path that are named like `date=2026-03-01`.
    pub fn folder_values(&self) -> Vec<(String, Option<String>)> {
        let folders = self.path.parent().into_iter().flat_map(Path::iter);
        let pair = |folder: &std::ffi::OsStr| {
            let (name, value) = folder.to_str()?.split_once('=').filter(|(name, _)| !name.is_empty())?;
            Some((unescape(name), Some(value).filter(|value| *value != NULL_FOLDER).map(unescape)))
        };
        folders.filter_map(pair).collect()
    }
}

/// Escapes any name or value, so that it can stand in a folder's name.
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

/// Returns the folder that a file is in. For a bare name, that is the working folder.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Returns a path's extension in lower case, and the extension of a compression if one follows it.
pub fn extensions(path: &Path) -> (String, Option<String>) {
    let last = |path: &Path| path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    match last(path) {
        outer if ["gz", "zst", "zstd"].contains(&&*outer) => (last(&path.with_extension("")), Some(outer)),
        only => (only, None),
    }
}

/// Returns true if a path is read as it arrives, and only once: standard input, or a pipe.
pub fn is_pipe(path: &str) -> bool {
    path == "-" || fs::metadata(path).is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

/// What a table's path names: a file, all that are in a folder, or a glob's matches.
/// In folders, names that start with `.` or `_` are not data.
#[derive(Clone)]
pub struct Listing {
    pub path: String,
    /// The bucket and the rest of the path, if the path is on S3.
    remote: Option<(Bucket, String)>,
}

/// The result of listing a path.
#[derive(Default)]
pub struct Listed {
    pub files: Vec<File>,
    /// The local folders in which other files of the table may appear. Some may not exist.
    pub folders: Vec<PathBuf>,
    /// A link among the table's files that leads nowhere.
    broken_link: Option<PathBuf>,
}

impl Listing {
    pub fn new(options: &crate::api::Options, path: &str) -> Result<Listing> {
        let remote = options.is_remote().then(|| crate::s3::open(options, path)).transpose()?;
        Ok(Listing { path: path.into(), remote })
    }

    pub fn is_remote(&self) -> bool {
        self.remote.is_some()
    }

    /// Returns the path if it names one local file, so that no others can appear. The file need not exist yet.
    pub fn only_file(&self) -> Option<PathBuf> {
        let path = Path::new(&self.path);
        let is_file = path.is_file() || !(path.exists() || is_glob(&self.path) || self.path.ends_with('/'));
        is_file.then(|| path.into())
    }

    /// Returns true if the path is local, and no file or folder has it as its name.
    pub fn is_missing(&self) -> bool {
        !(self.is_remote() || Path::new(&self.path).exists())
    }

    /// Lists the files, in the order of their paths. Unless `may_be_empty`, a path that names no file or folder is an
    /// error.
    pub fn list(&self, may_be_empty: bool) -> Result<Listed> {
        let path = &self.path;
        let mut listed = Listed::default();
        if let Some((bucket, key)) = &self.remote {
            let pattern = Pattern::new(key).map_err(|error| error.near(path))?;
            listed.files =
                objects(bucket, key, &pattern).map_err(|error| Error::io(format!("list {path}"), error).near(path))?;
        } else if path.contains("://") {
            let hint = "paths are local or on S3; download the file, or pipe it in and read FROM stdin";
            return Err(Error::unsupported("reading from this kind of URL").hint(hint).near(path));
        } else if Path::new(path).exists() || !is_glob(path) {
            if !may_be_empty {
                fs::metadata(path).map_err(|error| Error::io(format!("read {path}"), error).near(path))?;
            }
            listed.folders.push(Path::new(path).components().collect());
            pattern::add(path.into(), 0, &mut listed).map_err(|error| error.near(path))?;
        } else {
            let walked = Pattern::new(path).and_then(|pattern| pattern.walk(path.starts_with('/'), &mut listed));
            walked.map_err(|error| error.near(path))?;
        }
        if let Some(link) = listed.broken_link.as_ref().filter(|_| !may_be_empty) {
            return Err(Error::io(format!("read {}", link.display()), "it is a link that leads nowhere").near(path));
        }
        if listed.files.is_empty() && !may_be_empty && (self.is_remote() || !Path::new(path).exists()) {
            return Err(Error::io(format!("read {path}"), "no file matches").near(path));
        }
        listed.files.sort_by_cached_key(|file| sort_key(&file.path));
        listed.files.dedup();
        Ok(listed)
    }
}

/// Returns bytes that sort as paths do, name by name. Comparing paths themselves would parse them again each time.
fn sort_key(path: &Path) -> Vec<u8> {
    let mut key = Vec::with_capacity(path.as_os_str().len() + 2);
    for name in path {
        key.extend_from_slice(name.as_encoded_bytes());
        key.push(0);
    }
    key
}

fn objects(bucket: &Bucket, key: &str, pattern: &Pattern) -> io::Result<Vec<File>> {
    let file = |object: Object| File {
        path: format!("{}{}", bucket.url, object.key).into(),
        size_bytes: object.size,
        stamp: Stamp::default(),
        object: Some(Arc::new((bucket.clone(), object))),
    };
    let may_be_one = !is_glob(key) && !key.is_empty() && !key.ends_with('/');
    // Some tools mark a folder with an empty object of its name.
    let marker = match may_be_one.then(|| bucket.find(key)).transpose()?.flatten() {
        Some(object) if object.size > 0 => return Ok(vec![file(object)]),
        marker => marker,
    };
    let folder = Vec::from_iter(key.split('/').take_while(|name| !is_glob(name))).join("/");
    let mut objects = match bucket.list(&folder) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && marker.is_some() => vec![],
        objects => objects?,
    };
    objects.retain(|object| object.size > 0 && pattern.names(&object.key));
    objects.extend(marker.filter(|_| objects.is_empty()));
    Ok(objects.into_iter().map(file).collect())
}
