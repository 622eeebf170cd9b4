//! The bytes of a file that grows, and may be rotated or truncated.
//!
//! What a name holds between two such events is a *generation*. It is known by its first bytes and its
//! inode, and is read to its end, under whatever name it has by then, before the next is begun.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tailrace_plan::source::Notify;

use crate::listing::folder_of;

/// The first bytes, by which a generation is known, and the latest, by which a truncation is.
const HEAD_BYTES: usize = 4096;
const TAIL_BYTES: usize = 64;

/// What a generation is known by.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Identity {
    inode: u64,
    /// The bytes that have been read of it, and the checksum of the first of those.
    bytes: u64,
    sum: u32,
}

impl Identity {
    /// That of a file which has been read so far.
    pub fn of(file: &File, bytes: u64) -> io::Result<Identity> {
        let mut head = vec![0; bytes.min(HEAD_BYTES as u64) as usize];
        file.read_exact_at(&mut head, 0)?;
        Ok(Identity { inode: file.metadata()?.ino(), bytes, sum: crc32fast::hash(&head) })
    }

    fn fits(&self, file: &File) -> bool {
        file.metadata().is_ok_and(|own| own.len() >= self.bytes)
            && Identity::of(file, self.bytes).is_ok_and(|own| own.sum == self.sum)
    }

    /// Where it is now: under `path`, or a rotated name. The very file comes before a copy.
    pub fn find(&self, path: &Path) -> Option<PathBuf> {
        let names = [path.to_owned()].into_iter().chain(rotated(path).into_iter().rev().map(|(_, path)| path));
        let open = |name: PathBuf| Some((File::open(&name).ok().filter(|own| self.fits(own))?.metadata().ok()?, name));
        names.filter_map(open).min_by_key(|(own, _)| own.ino() != self.inode).map(|(_, name)| name)
    }
}

/// Whether a name is that of another with a number or a date after it.
pub fn is_rotation_of(name: &Path, original: &Path) -> bool {
    let rest = name.as_os_str().as_encoded_bytes().strip_prefix(original.as_os_str().as_encoded_bytes());
    matches!(rest, Some([b'.' | b'-' | b'_', b'0'..=b'9', ..]))
}

/// Earlier generations were written earlier or, within a tick of the clock, have greater numbers.
type Age = (Option<SystemTime>, Reverse<u32>);

/// The rotated files of a path that are not compressed, oldest first.
fn rotated(path: &Path) -> Vec<(Age, PathBuf)> {
    let with_age = |entry: fs::DirEntry| {
        let name = Some(path.with_file_name(entry.file_name())).filter(|name| is_rotation_of(name, path))?;
        let (number, is_plain) = (name.extension().and_then(|own| own.to_str()?.parse().ok()), name.extension());
        let is_plain =
            !is_plain.is_some_and(|own| ["gz", "zst", "bz2", "xz", "zip"].iter().any(|packed| own == *packed));
        let metadata = entry.metadata().ok().filter(|own| own.is_file() && is_plain)?;
        Some(((metadata.modified().ok(), Reverse(number.unwrap_or(0))), name))
    };
    let mut all = Vec::from_iter(fs::read_dir(folder_of(path)).into_iter().flatten().flatten().filter_map(with_age));
    all.sort();
    all
}

/// One generation, as it is read.
pub struct Growing {
    /// The name that is followed.
    path: PathBuf,
    pub state: Arc<Mutex<Generation>>,
    /// The last bytes that were read.
    tail: Vec<u8>,
    notify: Option<Notify>,
}

pub struct Generation {
    pub file: File,
    pub identity: Identity,
    /// Its first bytes, until there are enough.
    head: crc32fast::Hasher,
}

impl Generation {
    /// Where the one after this is, now that this has been read to its end.
    pub fn successor(&self, path: &Path) -> PathBuf {
        let is_own = |(_, name): &(Age, PathBuf)| name.metadata().is_ok_and(|own| own.ino() == self.identity.inode);
        let mut later = rotated(path).into_iter().skip_while(|own| !is_own(own)).skip(1);
        later.next().map_or_else(|| path.into(), |(_, name)| name)
    }
}

impl Growing {
    /// The generation of `path` that is at `name`.
    pub fn open(path: &Path, name: &Path, notify: Option<Notify>) -> io::Result<Growing> {
        let file = File::open(name)?;
        let generation = Generation { identity: Identity::of(&file, 0)?, file, head: crc32fast::Hasher::new() };
        Ok(Growing { path: path.into(), state: Arc::new(generation.into()), tail: vec![], notify })
    }
}

impl Read for Growing {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (mut state, mut tail) = (self.state.lock(), vec![0; self.tail.len()]);
        // A writer that has begun the next generation has finished this one.
        let is_over =
            fs::metadata(&self.path).is_ok_and(|named| named.ino() != state.identity.inode && named.len() > 0);
        let (position, count) = (state.identity.bytes, state.file.read_at(buffer, state.identity.bytes)?);
        // Only now is it known that those bytes went on from the last.
        if state.file.read_exact_at(&mut tail, position - self.tail.len() as u64).is_err() || tail != self.tail {
            let copy = rotated(&self.path).into_iter().rev().filter_map(|(_, name)| File::open(name).ok());
            let is_other = |copy: &File| copy.metadata().is_ok_and(|own| own.ino() != state.identity.inode);
            let copy = copy.filter(is_other).find(|copy| state.identity.fits(copy));
            let finding =
                if copy.is_some() { "the rest is read from its copy" } else { "rows not read by then are lost" };
            let warning = format!("{} was truncated, and is read from its start; {finding}", self.path.display());
            self.notify.iter().for_each(|notify| notify(warning.clone()));
            let Some(copy) = copy else { return Ok(0) };
            (state.identity.inode, state.file) = (copy.metadata()?.ino(), copy);
            self.tail.clear();
            drop(state);
            return self.read(buffer);
        }
        if count == 0 && !is_over {
            return Err(ErrorKind::WouldBlock.into());
        }
        state.head.update(&buffer[..count.min((HEAD_BYTES as u64).saturating_sub(position) as usize)]);
        (state.identity.bytes, state.identity.sum) = (position + count as u64, state.head.clone().finalize());
        self.tail.extend(&buffer[count.saturating_sub(TAIL_BYTES)..count]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        Ok(count)
    }
}
