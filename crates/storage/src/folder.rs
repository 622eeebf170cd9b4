//! The files of a state folder, and its lock.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Seek, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tailrace_common::{Error, Result};

use crate::frame::{FrameReader, preamble, unreadable};
use crate::objects::Objects;

#[derive(Clone, Copy)]
pub enum FileKind {
    /// The commits since the base with the same number, or since the previous log.
    Log,
    /// The combined effect of all the logs with lower numbers.
    Base,
    Segment,
    /// A log or a base that is still being written.
    Draft,
}

const NAMES: [&str; 4] = ["log", "base", "segment", "draft"];
const LOCK: &str = "lock";

/// Only its owner may use a folder and its files, since they hold the user's rows and SQL.
const FOLDER_MODE: u32 = 0o700;
const FILE_MODE: u32 = 0o600;

/// Where a state folder is.
pub struct Location {
    /// The folder's path, or its URL.
    pub path: PathBuf,
    /// The object store behind a URL.
    pub objects: Option<Box<dyn Objects>>,
}

impl From<&Path> for Location {
    fn from(path: &Path) -> Location {
        Location { path: path.into(), objects: None }
    }
}

pub struct Folder {
    pub path: PathBuf,
    pub objects: Option<Box<dyn Objects>>,
    _lock: Option<File>,
}

pub fn unwritable(path: &Path, cause: io::Error) -> Error {
    let is_full = matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
    let error = Error::io(format!("write {}", path.display()), cause);
    if is_full { error.hint("make room on that disk; nothing acknowledged is lost").coded("53100") } else { error }
}

pub fn name(kind: FileKind, number: u64) -> String {
    format!("{}-{number:06}", NAMES[kind as usize])
}

/// Makes the file names in a folder durable. A folder that may be written but not read cannot be synced, and is
/// skipped.
pub fn sync_folder(path: &Path) -> io::Result<()> {
    match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
        folder => folder?.sync_all(),
    }
}

/// Creates a folder and its ancestors durably. A new name survives a crash only once the folder that holds it is
/// synced.
fn create_durably(path: &Path) -> io::Result<()> {
    let missing =
        Vec::from_iter(path.ancestors().take_while(|folder| !folder.as_os_str().is_empty() && !folder.exists()));
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    DirBuilder::new().recursive(true).mode(FOLDER_MODE).create(path)?;
    missing.into_iter().try_for_each(|folder| sync_folder(&folder.join("..")))
}

impl Folder {
    /// Refers to a folder without creating or locking it.
    pub fn new(Location { path, objects }: Location) -> Folder {
        Folder { path, objects, _lock: None }
    }

    /// Creates the folder if it is missing, and keeps other processes out until it is dropped. An object store has no
    /// locks: see [`crate::object_log`].
    pub fn lock(self) -> Result<Folder> {
        if self.objects.is_some() {
            return Ok(self);
        }
        let lock = create_durably(&self.path)
            .and_then(|()| File::options().append(true).create(true).mode(FILE_MODE).open(self.path.join(LOCK)))
            .map_err(|error| self.refusal(error))?;
        match lock.try_lock() {
            Ok(()) => Ok(Folder { _lock: Some(lock), ..self }),
            Err(TryLockError::Error(error)) => Err(self.refusal(error)),
            Err(TryLockError::WouldBlock) => Err(self.in_use()),
        }
    }

    /// Removes other users' permissions from our files, and from the folder itself unless it holds other files too.
    pub fn make_private(&self) -> io::Result<()> {
        let restrict = |path: &Path| match path.metadata()?.permissions().mode() {
            mode if mode & 0o077 == 0 => Ok(()),
            mode => fs::set_permissions(path, Permissions::from_mode(mode & !0o077)),
        };
        let is_ours = |name: &str| {
            let numbered = name.split_once('-').filter(|(_, number)| number.parse::<u64>().is_ok());
            name == LOCK || numbered.is_some_and(|(kind, _)| NAMES.contains(&kind))
        };
        let mut is_shared = false;
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            match entry.file_name().to_str() {
                Some(name) if is_ours(name) => restrict(&entry.path())?,
                name => is_shared |= name != Some("lost+found"),
            }
        }
        if is_shared { Ok(()) } else { restrict(&self.path) }
    }

    /// Returns the error for a folder that this process cannot use.
    pub fn refusal(&self, cause: impl std::fmt::Display) -> Error {
        Error::io(format!("keep state in {}", self.path.display()), cause)
    }

    pub fn in_use(&self) -> Error {
        self.refusal("it is in use by another process").hint("stop that process, or give this one a folder of its own")
    }

    pub fn file(&self, kind: FileKind, number: u64) -> PathBuf {
        self.path.join(name(kind, number))
    }

    /// Returns the numbers of the files of a kind, in ascending order.
    pub fn numbers(&self, kind: FileKind) -> Result<Vec<u64>> {
        const MOST: u64 = 1 << 60;
        let of_entry = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
        let names = match &self.objects {
            Some(objects) => objects.list(),
            None => fs::read_dir(&self.path).and_then(|entries| entries.map(of_entry).collect()),
        };
        let number = |file_name: &String| {
            file_name.rsplit_once('-')?.1.parse().ok().filter(|n| *n < MOST && *file_name == name(kind, *n))
        };
        let mut numbers = Vec::from_iter(names.map_err(|e| unreadable(&self.path, e))?.iter().filter_map(number));
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// Returns the length of a file, or `None` if it does not exist.
    pub fn length(&self, kind: FileKind, number: u64) -> Option<u64> {
        match &self.objects {
            Some(objects) => objects.length(&name(kind, number)).ok()?,
            None => {
                File::open(self.file(kind, number)).and_then(|file| file.metadata()).ok().map(|metadata| metadata.len())
            }
        }
    }

    pub fn read(&self, kind: FileKind, number: u64) -> Result<FrameReader> {
        let download = |objects: &dyn Objects| {
            let mut file = tempfile::tempfile()?;
            objects.download(&name(kind, number), &file).and_then(|()| file.rewind()).map(|()| file)
        };
        let path = self.file(kind, number);
        FrameReader::new(self.objects.as_deref().map_or_else(|| File::open(&path), download), &path)
    }

    /// Creates a file and writes its preamble. It fails if the file exists, so a process from an earlier run can
    /// overwrite nothing.
    pub fn create(&self, kind: FileKind, number: u64) -> io::Result<File> {
        let mut file = match self.objects {
            Some(_) => tempfile::tempfile()?,
            None => {
                File::options().read(true).write(true).create_new(true).mode(FILE_MODE).open(self.file(kind, number))?
            }
        };
        file.write_all(&preamble()).inspect_err(|_| _ = self.remove(kind, number)).map(|()| file)
    }

    /// Makes a file durable, and renames it from the kind `begun` to `kind`.
    pub fn keep(&self, mut file: &File, [begun, kind]: [FileKind; 2], number: u64) -> Result<()> {
        let path = self.file(kind, number);
        let kept = match &self.objects {
            Some(objects) => file.rewind().and_then(|()| objects.upload(&name(kind, number), file)),
            None => file
                .sync_data()
                .and_then(|()| fs::rename(self.file(begun, number), &path))
                .and_then(|()| File::open(&self.path)?.sync_all()),
        };
        kept.map_err(|error| unwritable(&path, error))
    }

    /// Creates a file that gets its name only after `fill` has written all of it.
    pub fn create_whole(&self, kind: FileKind, number: u64, fill: impl FnOnce(&File) -> Result<()>) -> Result<File> {
        let file = self.create(FileKind::Draft, number).map_err(|error| unwritable(&self.file(kind, number), error))?;
        let kept = fill(&file).and_then(|()| self.keep(&file, [FileKind::Draft, kind], number));
        kept.map(|()| file).inspect_err(|_| _ = self.remove(FileKind::Draft, number))
    }

    /// Removes a file, and returns true if that succeeded. A file that stays is removed after the next start.
    pub fn remove(&self, kind: FileKind, number: u64) -> bool {
        match &self.objects {
            Some(objects) => objects.remove(&name(kind, number)).is_ok(),
            None => fs::remove_file(self.file(kind, number)).is_ok(),
        }
    }
}
