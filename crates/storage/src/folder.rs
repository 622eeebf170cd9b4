//! The files of a state folder, and its lock.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tailrace_plan::{Error, Result};

use crate::frame::{preamble, unreadable};

#[derive(Clone, Copy)]
pub enum Kind {
    /// The commits since the base of its number, or since the log before it.
    Log,
    /// All that the logs before its number came to.
    Base,
    Segment,
    /// A log or a base that is not whole yet.
    Draft,
}

const NAMES: [&str; 4] = ["log", "base", "segment", "draft"];

pub struct Folder {
    pub path: PathBuf,
    _lock: File,
}

pub fn unwritable(path: &Path, cause: io::Error) -> Error {
    let is_full = matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
    let error = Error::io(format!("write {}", path.display()), cause);
    if is_full { error.hint("make room on that disk; nothing acknowledged is lost").coded("53100") } else { error }
}

impl Folder {
    /// Makes it if it is not there, and keeps other processes out until it is dropped.
    pub fn lock(path: &Path) -> Result<Folder> {
        let failure = |error| Error::io(format!("keep state in {}", path.display()), error);
        fs::create_dir_all(path).map_err(failure)?;
        let lock = File::options().append(true).create(true).open(path.join("lock")).map_err(failure)?;
        match lock.try_lock() {
            Ok(()) => Ok(Folder { path: path.into(), _lock: lock }),
            Err(TryLockError::Error(error)) => Err(failure(error)),
            Err(TryLockError::WouldBlock) => {
                Err(Error::io(format!("keep state in {}", path.display()), "it is in use by another process")
                    .hint("stop that process, or give this one a folder of its own"))
            }
        }
    }

    pub fn file(&self, kind: Kind, number: u64) -> PathBuf {
        self.path.join(format!("{}-{number:06}", NAMES[kind as usize]))
    }

    /// The numbers of the files of a kind, ascending.
    pub fn numbers(&self, kind: Kind) -> Result<Vec<u64>> {
        let entries = fs::read_dir(&self.path).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let number = |entry: &fs::DirEntry| {
            let number = entry.file_name().to_str()?.rsplit_once('-')?.1.parse::<u32>().ok()?.into();
            (entry.path() == self.file(kind, number)).then_some(number)
        };
        let mut numbers = Vec::from_iter(entries.map_err(|e| unreadable(&self.path, e))?.iter().filter_map(number));
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// Starts a file, with its preamble.
    pub fn create(&self, kind: Kind, number: u64) -> io::Result<File> {
        File::create(self.file(kind, number)).and_then(|mut file| file.write_all(&preamble()).map(|()| file))
    }

    /// Makes a file that has its name only once `fill` has written it whole.
    pub fn create_whole(&self, kind: Kind, number: u64, fill: impl FnOnce(&File) -> Result<()>) -> Result<File> {
        let path = self.file(kind, number);
        let failure = |error| unwritable(&path, error);
        let file = self.create(Kind::Draft, number).map_err(failure).and_then(|file| {
            fill(&file)?;
            file.sync_data().and_then(|()| fs::rename(self.file(Kind::Draft, number), &path)).map_err(failure)?;
            self.sync().map(|()| file)
        });
        file.inspect_err(|_| self.remove(Kind::Draft, number))
    }

    /// Makes the files' names last.
    pub fn sync(&self) -> Result<()> {
        File::open(&self.path).and_then(|folder| folder.sync_all()).map_err(|error| unwritable(&self.path, error))
    }

    /// A file that stays is removed after the next start.
    pub fn remove(&self, kind: Kind, number: u64) {
        let _ = fs::remove_file(self.file(kind, number));
    }
}
