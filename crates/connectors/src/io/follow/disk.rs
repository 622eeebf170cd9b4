//! The file system as one scan sees it. A folder is read only when a file in it is missing or new.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use super::identity::is_archive;
use super::names::{self, Kinship, SEPARATORS, file_name};
use crate::io::listing::{Stamp, folder_of};

/// A regular file, as it was when it was asked about.
#[derive(Clone)]
pub struct FileEntry {
    pub path: PathBuf,
    pub stamp: Stamp,
}

impl FileEntry {
    /// Opens the file. The result is `NotFound` if another file has taken its name since.
    pub fn open(&self) -> io::Result<Arc<File>> {
        let file = File::open(&self.path)?;
        if file.metadata()?.ino() == self.stamp.inode { Ok(file.into()) } else { Err(ErrorKind::NotFound.into()) }
    }

    /// Returns a key that orders rotated files from the oldest. Compressed files come first, since compressing may
    /// renew their times.
    pub fn age(&self) -> (bool, i64, i128) {
        (!is_archive(&self.path), self.stamp.modified_nanos, names::rank(&self.path))
    }

    /// Returns true if this file was rotated before `other`. Of an archive and a plain file, only their names can tell.
    pub fn is_older_than(&self, other: &FileEntry) -> bool {
        match is_archive(&self.path) == is_archive(&other.path) {
            true => self.age() < other.age(),
            false => names::rank(&self.path) < names::rank(&other.path),
        }
    }
}

/// What a folder had at one moment. Links are left out.
#[derive(Default)]
pub struct Folder {
    by_name: BTreeMap<String, FileEntry>,
    pub by_inode: HashMap<u64, FileEntry>,
    pub by_time: Vec<FileEntry>,
    pub folders: Vec<PathBuf>,
    /// The names that came, went or changed their files while it was read.
    shifting: BTreeSet<String>,
}

impl Folder {
    /// Reads a folder. One that cannot be read is empty.
    fn read(path: &Path) -> Folder {
        let names = || {
            let entries = fs::read_dir(folder_of(&path.join("name"))).into_iter().flatten().flatten();
            BTreeSet::from_iter(entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.ino()))))
        };
        let mut folder = Folder::default();
        let before = names();
        for (name, _) in &before {
            let path = path.join(name);
            match path.symlink_metadata() {
                Ok(metadata) if metadata.is_dir() => folder.folders.push(path),
                Ok(metadata) if metadata.is_file() => {
                    folder.by_name.insert(name.clone(), FileEntry { path, stamp: Stamp::of(&metadata) });
                }
                _ => {}
            }
        }
        folder.shifting = before.symmetric_difference(&names()).map(|(name, _)| name.clone()).collect();
        folder.by_inode = folder.by_name.values().map(|entry| (entry.stamp.inode, entry.clone())).collect();
        folder.by_time = folder.by_name.values().cloned().collect();
        folder.by_time.sort_by_key(|entry| entry.stamp.modified_nanos);
        folder
    }

    /// Returns the files whose names start with `prefix` and pass a test. The result is `NotFound` if one was being
    /// renamed.
    pub fn starting_with(&self, prefix: &str, test: impl Fn(&str) -> bool) -> io::Result<Vec<FileEntry>> {
        let mut shifting = self.shifting.range(prefix.to_owned()..).take_while(|name| name.starts_with(prefix));
        if shifting.any(|name| test(name)) {
            return Err(ErrorKind::NotFound.into());
        }
        let files = self.by_name.range(prefix.to_owned()..).take_while(|(name, _)| name.starts_with(prefix));
        Ok(files.filter(|(name, _)| test(name)).map(|(_, entry)| entry.clone()).collect())
    }
}

#[derive(Default)]
pub struct DiskSnapshot {
    stamps: HashMap<PathBuf, Option<Stamp>>,
    folders: HashMap<PathBuf, Rc<Folder>>,
}

/// Returns the folder of a path in the form that gives the same path again when its name is joined to it.
pub fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

impl DiskSnapshot {
    /// Returns a snapshot that starts with what a listing has just found out.
    pub fn with(files: &[crate::io::listing::File]) -> DiskSnapshot {
        DiskSnapshot {
            stamps: files.iter().map(|file| (file.path.clone(), Some(file.stamp))).collect(),
            ..DiskSnapshot::default()
        }
    }

    /// Returns the regular file that a path leads to.
    pub fn entry(&mut self, path: &Path) -> Option<FileEntry> {
        let ask = || fs::metadata(path).ok().filter(fs::Metadata::is_file).map(|metadata| Stamp::of(&metadata));
        let stamp = self.stamps.get(path).copied().unwrap_or_else(|| *self.stamps.entry(path.into()).or_insert(ask()));
        stamp.map(|stamp| FileEntry { path: path.into(), stamp })
    }

    /// Reads a folder, unless this scan has read it already. What the folder says of each file then holds for the rest
    /// of the scan.
    pub fn folder(&mut self, path: &Path) -> Rc<Folder> {
        if let Some(folder) = self.folders.get(path) {
            return folder.clone();
        }
        let folder = Rc::new(Folder::read(path));
        self.stamps.extend(folder.by_time.iter().map(|entry| (entry.path.clone(), Some(entry.stamp))));
        self.folders.entry(path.into()).or_insert(folder).clone()
    }

    /// Returns the files beside a path whose names have at least some kinship with its name.
    pub fn kin(&mut self, original: &Path, least: Kinship) -> io::Result<Vec<FileEntry>> {
        let folder = self.folder(parent(original));
        let original = file_name(original);
        let mut kin = vec![];
        for separator in SEPARATORS {
            let prefix = format!("{}{separator}", names::split_extension(original).0);
            kin.extend(folder.starting_with(&prefix, |name| names::kinship(name, original) >= Some(least))?);
        }
        Ok(kin)
    }
}
