//! What sinks do to local files and folders.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use tailrace_storage::sync_folder;

use tailrace_common::Error;

use crate::io::listing::folder_of;

pub fn append_to(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).open(path)
}

/// Makes a file that only its owner can read, unless it is there.
pub fn create_private(path: &Path) -> io::Result<()> {
    File::options().append(true).create(true).mode(0o600).open(path).map(drop)
}

/// Makes a folder and those above it, and syncs each folder that has got a new name.
pub fn create_folders(path: &Path) -> io::Result<()> {
    let missing = Vec::from_iter(path.ancestors().take_while(|folder| !folder.join(".").exists()));
    fs::create_dir_all(path)?;
    missing.into_iter().try_for_each(|folder| sync_folder(folder_of(folder)))
}

/// Takes a file back to the length that it had at a checkpoint.
pub fn cut_back(path: &Path, bytes: u64) -> io::Result<()> {
    match path.metadata().map_or(0, |metadata| metadata.len()) {
        length if length == bytes => Ok(()),
        length if length > bytes => File::options().write(true).open(path)?.set_len(bytes),
        _ => Err(io::Error::other(format!("{} has lost rows that the last checkpoint had in it", path.display()))),
    }
}

/// Returns the path that a chain of links leads to, whether or not a file is there. Returns `None` if the chain passes
/// an open descriptor, as that of `/dev/stdout` does.
pub fn follow_links(path: &Path) -> io::Result<Option<PathBuf>> {
    const MOST_LINKS: usize = 40;
    let mut path = path.to_owned();
    for _ in 0..MOST_LINKS {
        let Ok(target) = path.read_link() else { return Ok(Some(path)) };
        if folder_of(&path).canonicalize()?.starts_with("/proc") {
            return Ok(None);
        }
        path = folder_of(&path).join(target);
    }
    Err(io::Error::other("its links lead round in a circle"))
}

/// Puts a finished file in the place of another, whose mode, owner and hard links stay as they were.
/// It may be called again after a crash, as long as `finished` is there.
pub fn replace(finished: &Path, path: &Path) -> io::Result<()> {
    let old = path.metadata().ok();
    if old.as_ref().is_some_and(|old| old.nlink() > 1) {
        return copy_over(finished, path);
    }
    if let Some(old) = old {
        let file = File::open(finished)?;
        // Only root may give a file away. Another group than the old one must not get that one's rights.
        let has_group =
            fchown(&file, Some(old.uid()), Some(old.gid())).or_else(|_| fchown(&file, None, Some(old.gid()))).is_ok();
        let mode = old.mode() & if has_group { 0o7777 } else { 0o5707 };
        if file.metadata()?.mode() & 0o7777 != mode {
            file.set_permissions(Permissions::from_mode(mode)).and_then(|()| file.sync_all())?;
        }
    }
    match fs::rename(finished, path) {
        // A file that is mounted by itself, as in a container, cannot be renamed over.
        Err(error) if matches!(error.kind(), ErrorKind::CrossesDevices | ErrorKind::ResourceBusy) => {
            copy_over(finished, path)
        }
        renamed => renamed.and_then(|()| sync_folder(folder_of(path))),
    }
}

/// Copies a finished file over another, and removes the finished one. The target grows first, so that a full disk
/// leaves it as it was.
fn copy_over(finished: &Path, path: &Path) -> io::Result<()> {
    let mut from = File::open(finished)?;
    let mut to = File::options().write(true).create(true).truncate(false).open(path)?;
    let new_bytes = from.metadata()?.len();
    let old_bytes = to.metadata()?.len();
    let mut copy = |start: u64, count: u64| {
        from.seek(SeekFrom::Start(start)).and(to.seek(SeekFrom::Start(start)))?;
        io::copy(&mut from.by_ref().take(count), &mut to)
    };
    copy(old_bytes, new_bytes.saturating_sub(old_bytes)).inspect_err(|_| _ = cut_back(path, old_bytes))?;
    copy(0, old_bytes)?;
    to.set_len(new_bytes).and_then(|()| to.sync_data())?;
    fs::remove_file(finished)
}

pub fn unwritable(path: impl std::fmt::Display, cause: io::Error) -> Error {
    Error::io(format!("write {path}"), cause)
}
