//! A folder that parts are put in, on this machine or on S3. A part is hidden there first, and then given its name.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tailrace_plan::Result;
use tempfile::{TempDir, TempPath};

use super::unwritable;
use crate::Options;
use crate::s3::{self, Bucket};

pub fn append_to(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).open(path)
}

pub fn sync_folder(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Takes a file back to the length that it had at a checkpoint.
pub fn cut_back(path: &Path, bytes: u64) -> io::Result<()> {
    match path.metadata().map_or(0, |own| own.len()) {
        length if length == bytes => Ok(()),
        length if length > bytes => File::options().write(true).open(path)?.set_len(bytes),
        _ => Err(io::Error::other(format!("{} has lost rows that the last checkpoint had in it", path.display()))),
    }
}

/// A part: its number among its sink's, and the folder below the shelf that it is for.
#[derive(Clone, Serialize, Deserialize)]
pub struct Part {
    pub number: u64,
    pub folder: String,
}

pub struct Shelf {
    pub path: String,
    /// What the names of its sink's hidden parts start with.
    prefix: String,
    extension: &'static str,
    /// The bucket, the start of the keys, and where parts are until they go up.
    remote: Option<(Bucket, String, TempDir)>,
    /// For each local folder, a number before which no part's name is free.
    taken: Mutex<HashMap<String, u64>>,
}

impl Shelf {
    pub fn open(options: &Options, path: &str, id: &str, extension: &'static str) -> Result<Shelf> {
        let (path, failure) = (format!("{}/", path.trim_end_matches('/')), |error| unwritable(path, error));
        let remote = match options.is_remote().then(|| s3::open(options, &path)).transpose()? {
            Some((bucket, key)) => Some((bucket, key, TempDir::new().map_err(failure)?)),
            None => {
                fs::create_dir_all(&path).and_then(|()| tempfile::tempfile_in(&path)).map(|_| None).map_err(failure)?
            }
        };
        Ok(Shelf { path, prefix: format!(".part-{id}-"), extension, remote, taken: Mutex::default() })
    }

    pub fn is_remote(&self) -> bool {
        self.remote.is_some()
    }

    fn hidden(&self, number: u64) -> String {
        format!("{}{number}", self.prefix)
    }

    /// The file that a part is written to.
    pub fn file(&self, number: u64) -> PathBuf {
        self.remote.as_ref().map_or(Path::new(&self.path), |(.., staging)| staging.path()).join(self.hidden(number))
    }

    /// Makes sure that hidden parts will be there after a crash.
    pub fn secure(&self, numbers: &[u64]) -> io::Result<()> {
        for number in numbers {
            let file = self.file(*number);
            match &self.remote {
                Some((bucket, key, _)) => bucket
                    .upload(&File::open(&file)?, &format!("{key}{}", self.hidden(*number)))
                    .and_then(|()| fs::remove_file(file))?,
                None => File::open(file)?.sync_data()?,
            }
        }
        if self.is_remote() || numbers.is_empty() { Ok(()) } else { sync_folder(Path::new(&self.path)) }
    }

    /// Gives parts their names, but for those that have them already.
    pub fn publish(&self, parts: &[Part]) -> io::Result<()> {
        let mut folders = BTreeSet::new();
        for part in parts {
            let Some((bucket, key, _)) = &self.remote else {
                let folder = Path::new(&self.path).join(&part.folder);
                folders.extend(folder.ancestors().take_while(|own| own.starts_with(&self.path)).map(PathBuf::from));
                self.rename(part, &folder)?;
                continue;
            };
            let name = format!("{key}{}{}{:06}.{}", part.folder, &self.prefix[1..], part.number, self.extension);
            match bucket.rename(&format!("{key}{}", self.hidden(part.number)), &name) {
                Err(_) if bucket.find(&format!("{key}{}", self.hidden(part.number)))?.is_none() => {}
                renamed => renamed?,
            }
        }
        folders.iter().filter(|folder| folder.exists()).try_for_each(|folder| sync_folder(folder))
    }

    fn rename(&self, part: &Part, folder: &Path) -> io::Result<()> {
        const MOST_FOLDERS: usize = 1 << 12;
        if !self.file(part.number).exists() {
            return Ok(());
        }
        fs::create_dir_all(folder)?;
        let (mut hidden, mut taken) = (TempPath::try_from_path(self.file(part.number))?, self.taken.lock());
        hidden.disable_cleanup(true);
        if taken.len() > MOST_FOLDERS {
            taken.clear();
        }
        let number = taken.entry(part.folder.clone()).or_default();
        loop {
            let name = folder.join(format!("part-{number:05}.{}", self.extension));
            *number += 1;
            match hidden.persist_noclobber(name) {
                Err(refused) if refused.error.kind() == io::ErrorKind::AlreadyExists => hidden = refused.path,
                renamed => return Ok(renamed?),
            }
        }
    }

    /// Removes its sink's hidden parts, but for some.
    pub fn clear(&self, kept: &[u64]) -> io::Result<()> {
        let is_stale = |name: &str| {
            name.strip_prefix(&self.prefix).and_then(|own| own.parse().ok()).is_some_and(|own| !kept.contains(&own))
        };
        if let Some((bucket, key, _)) = &self.remote {
            let objects = bucket.list(key)?.into_iter().map(|object| object.location);
            return objects
                .filter(|own| own.filename().is_some_and(is_stale))
                .try_for_each(|own| bucket.remove(own.as_ref()));
        }
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            entry
                .file_name()
                .to_str()
                .filter(|name| is_stale(name))
                .map_or(Ok(()), |_| fs::remove_file(entry.path()))?;
        }
        Ok(())
    }
}
