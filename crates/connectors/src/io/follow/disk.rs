//! The file system as one look sees it. A folder is read only when a file in it is missing or new.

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
pub struct Entry {
    pub path: PathBuf,
    pub stamp: Stamp,
}

impl Entry {
    /// Opens the file. It is not found if another has taken its name since.
    pub fn open(&self) -> io::Result<Arc<File>> {
        let file = File::open(&self.path)?;
        if file.metadata()?.ino() == self.stamp.inode { Ok(file.into()) } else { Err(ErrorKind::NotFound.into()) }
    }

    /// Orders rotated files from the oldest. The older ones are those that are compressed, which may renew their times.
    pub fn age(&self) -> (bool, i64, i128) {
        (!is_archive(&self.path), self.stamp.modified_nanos, names::rank(&self.path))
    }

    /// Whether it was rotated before another. Of an archive and a plain file, only their names can tell.
    pub fn is_older_than(&self, other: &Entry) -> bool {
        match is_archive(&self.path) == is_archive(&other.path) {
            true => self.age() < other.age(),
            false => names::rank(&self.path) < names::rank(&other.path),
        }
    }
}

/// What a folder had at one moment. Links are left out.
#[derive(Default)]
pub struct Folder {
    by_name: BTreeMap<String, Entry>,
    pub by_inode: HashMap<u64, Entry>,
    pub by_time: Vec<Entry>,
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
        let (mut folder, before) = (Folder::default(), names());
        for (name, _) in &before {
            let path = path.join(name);
            match path.symlink_metadata() {
                Ok(metadata) if metadata.is_dir() => folder.folders.push(path),
                Ok(metadata) if metadata.is_file() => {
                    folder.by_name.insert(name.clone(), Entry { path, stamp: Stamp::of(&metadata) });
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

    /// The files whose names start with `prefix` and pass a test. The answer is `NotFound` if one was being renamed.
    pub fn starting_with(&self, prefix: &str, test: impl Fn(&str) -> bool) -> io::Result<Vec<Entry>> {
        let mut shifting = self.shifting.range(prefix.to_owned()..).take_while(|name| name.starts_with(prefix));
        if shifting.any(|name| test(name)) {
            return Err(ErrorKind::NotFound.into());
        }
        let files = self.by_name.range(prefix.to_owned()..).take_while(|(name, _)| name.starts_with(prefix));
        Ok(files.filter(|(name, _)| test(name)).map(|(_, entry)| entry.clone()).collect())
    }
}

#[derive(Default)]
pub struct Disk {
    stamps: HashMap<PathBuf, Option<Stamp>>,
    folders: HashMap<PathBuf, Rc<Folder>>,
}

/// The folder of a path in the form that gives the same path again when its name is joined to it.
pub fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

impl Disk {
    /// Starts with what a listing has just found out.
    pub fn with(files: &[crate::io::listing::File]) -> Disk {
        Disk { stamps: files.iter().map(|file| (file.path.clone(), Some(file.stamp))).collect(), ..Disk::default() }
    }

    /// The regular file that a path leads to.
    pub fn entry(&mut self, path: &Path) -> Option<Entry> {
        let ask = || fs::metadata(path).ok().filter(fs::Metadata::is_file).map(|metadata| Stamp::of(&metadata));
        let stamp = self.stamps.get(path).copied().unwrap_or_else(|| *self.stamps.entry(path.into()).or_insert(ask()));
        stamp.map(|stamp| Entry { path: path.into(), stamp })
    }

    /// Reads a folder, if this look has not. What it says of each file then holds for the rest of the look.
    pub fn folder(&mut self, path: &Path) -> Rc<Folder> {
        if let Some(folder) = self.folders.get(path) {
            return folder.clone();
        }
        let folder = Rc::new(Folder::read(path));
        self.stamps.extend(folder.by_time.iter().map(|entry| (entry.path.clone(), Some(entry.stamp))));
        self.folders.entry(path.into()).or_insert(folder).clone()
    }

    /// The files beside a path whose names have at least some kinship with its name.
    pub fn kin(&mut self, original: &Path, least: Kinship) -> io::Result<Vec<Entry>> {
        let (folder, original, mut kin) = (self.folder(parent(original)), file_name(original), vec![]);
        for separator in SEPARATORS {
            let prefix = format!("{}{separator}", names::split_extension(original).0);
            kin.extend(folder.starting_with(&prefix, |name| names::kinship(name, original) >= Some(least))?);
        }
        Ok(kin)
    }
}
