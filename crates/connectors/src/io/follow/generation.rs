//! A generation is what a followed name has held between two rotations. This module keeps track of where it is now, and
//! of how far it has been read.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::disk::FileEntry;
use super::identity::{Content, Identity, Likeness, is_archive};
use crate::io::listing::Stamp;

/// How a file holds a generation.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Form {
    /// The file has all the bytes of the generation's identity, and may get more.
    #[default]
    Growing,
    /// The file is a copy that was made before the last of those bytes were written.
    Copy,
    /// The file has those bytes compressed.
    Archive,
}

/// One generation of a log. Its serialised fields are those of a checkpoint's `detail`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Generation {
    #[serde(flatten)]
    pub identity: Identity,
    /// The path at which the generation was last found, unless it is lost.
    #[serde(default, with = "lossy")]
    pub path: Option<PathBuf>,
    /// The stamp that the file had when it last proved to hold the generation.
    #[serde(default)]
    pub stamp: Stamp,
    #[serde(default)]
    pub form: Form,
    /// The position in the generation's text at which its last morsel ended.
    #[serde(default)]
    pub position: u64,
    /// The length of the generation when it was read to its end. If it grows after that, it is read again from
    /// `position`.
    #[serde(default)]
    pub finished: Option<u64>,
    /// The generation's number in this process. `taken` counts the bytes that its reader has taken.
    #[serde(skip)]
    pub id: u64,
    #[serde(skip)]
    pub taken: u64,
    /// True if the file has been written to while it had too few bytes for a truncation to show.
    #[serde(skip)]
    pub may_hide_truncation: bool,
    /// The file, while it is among the [`OpenFiles`]. It can then be read even if it has no name any more.
    #[serde(skip)]
    pub open: Weak<File>,
}

/// Stores a path that may not be UTF-8. Such a file is found again by its inode.
mod lossy {
    use std::path::PathBuf;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(path: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
        path.as_ref().map(|path| path.to_string_lossy()).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<PathBuf>, D::Error> {
        Option::deserialize(deserializer)
    }
}

/// The few files of a table that are kept open: those that were opened last.
#[derive(Default)]
pub struct OpenFiles(Mutex<VecDeque<Arc<File>>>);

impl OpenFiles {
    const MOST: usize = 32;

    pub fn keep(&self, file: &Arc<File>) -> Weak<File> {
        let mut files = self.0.lock();
        if files.len() == Self::MOST {
            files.pop_front();
        }
        files.push_back(file.clone());
        Arc::downgrade(file)
    }

    pub fn close(&self, file: &mut Weak<File>) {
        let file = std::mem::take(file);
        self.0.lock().retain(|kept| Arc::as_ptr(kept) != file.as_ptr());
    }
}

impl Generation {
    /// Returns the generation that a file holds. An archive is identified by its text only if it `is_rotated`, since
    /// any other may still grow.
    pub fn of(entry: &FileEntry, file: &Arc<File>, is_rotated: bool) -> io::Result<Generation> {
        let (identity, form) = match is_rotated && is_archive(&entry.path) {
            true => (Identity::of_archive(file, &entry.path)?, Form::Archive),
            false => (Identity::of_plain(file)?, Form::Growing),
        };
        Ok(Generation { identity, form, path: Some(entry.path.clone()), stamp: entry.stamp, ..Generation::default() })
    }

    pub fn entry(&self) -> Option<FileEntry> {
        self.path.clone().map(|path| FileEntry { path, stamp: self.stamp })
    }

    /// Returns true if the generation has neither a name nor an open file, and so cannot be read.
    pub fn is_lost(&self) -> bool {
        self.path.is_none() && self.open.strong_count() == 0
    }

    /// Returns true if the generation has known bytes that have not been read, or may get more.
    pub fn is_due(&self) -> bool {
        self.finished.is_none_or(|bytes| bytes < self.identity.bytes)
    }

    /// Makes sure that the generation is never read, whatever is added to it.
    pub fn pass_over(&mut self) {
        self.finished = Some(u64::MAX);
    }

    pub fn is_passed_over(&self) -> bool {
        self.finished == Some(u64::MAX)
    }

    /// Returns the file that the generation was written to, if that is open or still where it was.
    pub fn growing_file(&self) -> io::Result<Option<Arc<File>>> {
        let entry = || self.entry().filter(|_| self.form == Form::Growing);
        match self.open.upgrade().map(Ok).or_else(|| Some(entry()?.open())).transpose() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            file => file,
        }
    }

    /// Extends the identity by what has been added to `file`. Returns false if that file no longer holds the
    /// generation.
    pub fn refresh(&mut self, file: &Arc<File>) -> io::Result<bool> {
        let extended = self.identity.extended(file)?;
        // The check comes second, so that it also notices a truncation while the new bytes were read.
        let holds = extended.bytes >= self.identity.bytes && self.identity.holds(file)?;
        if holds {
            let is_written = !Stamp::of(&file.metadata()?).is_unchanged_from(&self.stamp);
            self.may_hide_truncation |= is_written && self.identity.is_vague(file)?;
            self.identity = extended;
        }
        Ok(holds)
    }

    /// Moves the generation to a file with another inode, and returns true, if that file has its bytes. With
    /// `may_be_short`, the start of them is enough.
    pub fn move_to(&mut self, entry: &FileEntry, may_be_short: bool) -> io::Result<bool> {
        let file = entry.open()?;
        let mut likeness = self.identity.compare(Content::Plain(file.clone()))?;
        let mut form = Form::Growing;
        if is_archive(&entry.path) && !likeness.is_whole() {
            likeness = self.identity.compare(Content::of(&file, &entry.path)?)?;
            form = Form::Archive;
        }
        match (likeness, form) {
            (Likeness::Different | Likeness::Unknown, _) => return Ok(false),
            (Likeness::Shorter, _) if !may_be_short => return Ok(false),
            (Likeness::Shorter, Form::Growing) => form = Form::Copy,
            // The generation grew after it was read to its end, and before it was compressed.
            (Likeness::Longer, Form::Archive) if self.form == Form::Growing && !self.is_passed_over() => {
                self.finished = None
            }
            _ => {}
        }
        self.path = Some(entry.path.clone());
        self.stamp = entry.stamp;
        self.form = form;
        Ok(true)
    }

    /// Returns true if a file is a copy of the generation, or of its start. The result is `NotFound` if the generation
    /// has to be located first.
    pub fn is_copied_to(&self, entry: &FileEntry, file: &Arc<File>) -> io::Result<bool> {
        let likeness = self.identity.compare(Content::of(file, &entry.path)?)?;
        if likeness == Likeness::Different {
            return Ok(false);
        }
        let Some(original) = self.growing_file()? else {
            return match self.form == Form::Growing && self.path.is_some() {
                true => Err(ErrorKind::NotFound.into()),
                false => Ok(matches!(likeness, Likeness::Shorter | Likeness::Same)),
            };
        };
        let is_copy = Generation::of(entry, file, true)?.identity.holds(&original)?;
        if is_copy || self.identity.holds(&original)? { Ok(is_copy) } else { Err(ErrorKind::NotFound.into()) }
    }
}
