//! The bytes that a followed table's columns are inferred from.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::disk::{DiskSnapshot, FileEntry};
use super::identity::{self, Positioned, skip_padding};
use super::names::{Kinship, is_unreadable};
use crate::api::Allows;
use crate::io::decoding::{EncodingChoice, Text};
use crate::io::listing;

/// A followed file as a sample reads it. It never ends, so that a last line which is still being written does not count
/// as a row.
pub struct Unfinished {
    path: PathBuf,
    /// This is set once the file has had some text.
    text: Option<Positioned>,
}

impl Unfinished {
    pub fn new(path: &Path) -> Unfinished {
        Unfinished { path: path.into(), text: None }
    }
}

impl Read for Unfinished {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.text.is_none() {
            let file = match File::open(&self.path) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Err(ErrorKind::WouldBlock.into()),
                file => Arc::new(file?),
            };
            let padding = skip_padding(&mut BufReader::new(Positioned(file.clone(), 0)))?;
            self.text = (file.metadata()?.len() > padding).then_some(Positioned(file, padding));
        }
        match self.text.as_mut().map_or(Ok(0), |text| text.read(buffer))? {
            0 => Err(ErrorKind::WouldBlock.into()),
            count => Ok(count),
        }
    }
}

fn has_row(path: &Path) -> bool {
    const MOST_BYTES: u64 = 1 << 20;
    let mut text = vec![];
    // The read ends with an error where the file does.
    let _ =
        Text::new(Box::new(Unfinished::new(path)), EncodingChoice::Detected).take(MOST_BYTES).read_to_end(&mut text);
    identity::has_row(&text)
}

/// Returns the newest rotated file that has a row, if the log itself has none, as just after a rotation.
pub fn stand_in(log: &Path, allows: &Allows) -> Option<listing::File> {
    let mut rotated = if has_row(log) { vec![] } else { DiskSnapshot::default().kin(log, Kinship::Rotated).ok()? };
    rotated.sort_by_cached_key(FileEntry::age);
    let mut paths = rotated.into_iter().rev().map(|entry| entry.path);
    let path = paths.find(|path| !is_unreadable(path) && allows(path) && has_row(path))?;
    path.metadata().ok().map(|metadata| listing::File::local(path, listing::Stamp::of(&metadata)))
}
