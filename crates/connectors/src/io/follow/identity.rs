//! What tells a followed file from all others, whatever its name: its inode, its first bytes and its latest.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::io::bytes::Stream;
use crate::io::listing::extensions;

/// How many of a file's first bytes, and of its latest, have a checksum.
pub const HEAD_BYTES: u64 = 4096;
const TAIL_BYTES: u64 = 256;
/// How many of a file's first bytes are held in memory, to recognise a copy that is too short for the checksum.
const HELD_BYTES: usize = 256;
/// An archive is known by this much of its text, so that it need not be decompressed whole.
const ARCHIVE_BYTES: u64 = 1 << 20;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Identity {
    pub inode: u64,
    /// The length that the file is known to have had, without its padding.
    pub bytes: u64,
    /// The checksum of the file's head. `tail` is the checksum of its last bytes, as far as they are not in the head.
    sum: u32,
    #[serde(default)]
    tail: Option<u32>,
    /// The NULs that the file starts with. A writer that keeps its offset through a truncation leaves them.
    #[serde(default)]
    pub padding: u64,
    #[serde(skip)]
    start: Vec<u8>,
}

/// How a file's bytes compare with those of an [`Identity`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Likeness {
    Different,
    /// The file is too short to tell.
    Unknown,
    /// The file starts in the same way, but ends sooner.
    Shorter,
    Same,
    Longer,
}

impl Likeness {
    /// Returns true if the file has all the bytes of the identity.
    pub fn is_whole(self) -> bool {
        matches!(self, Likeness::Same | Likeness::Longer)
    }
}

/// An open file, and a position in it that no other reader shares.
pub struct Positioned(pub Arc<File>, pub u64);

impl Read for Positioned {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|count| self.1 += *count as u64)
    }
}

/// Returns true if a name says that its file is compressed in a way that can be read.
pub fn is_archive(path: &Path) -> bool {
    extensions(path).1.is_some()
}

/// Returns a stream of an archive's text.
pub fn decompressed(file: Arc<File>, path: &Path) -> io::Result<Stream> {
    Ok(match extensions(path).1.as_deref() {
        Some("gz") => Box::new(flate2::read::MultiGzDecoder::new(Positioned(file, 0))),
        _ => Box::new(zstd::Decoder::new(Positioned(file, 0))?),
    })
}

/// Passes over the NULs at the start of some bytes, and counts them. A single one is no padding: UTF-16 may start so.
pub fn skip_padding(bytes: &mut impl BufRead) -> io::Result<u64> {
    let mut padding = 0;
    loop {
        let buffer = bytes.fill_buf()?;
        let count = buffer.iter().take_while(|byte| **byte == 0).count();
        if count == 0 || (padding == 0 && count == 1 && buffer.len() > 1) {
            return Ok(padding);
        }
        bytes.consume(count);
        padding += count as u64;
    }
}

/// The bytes of a file, which are asked for in ascending order.
pub enum Content {
    Plain(Arc<File>),
    /// The text of an archive, and how much of it has been passed. One that is still being written ends early.
    Decompressed(Stream, u64),
}

impl Content {
    /// Returns the text of a file, which is decompressed if its name says so.
    pub fn of(file: &Arc<File>, path: &Path) -> io::Result<Content> {
        Ok(match is_archive(path) {
            true => Content::Decompressed(decompressed(file.clone(), path)?, 0),
            false => Content::Plain(file.clone()),
        })
    }

    /// Reads `count` bytes from `start`, or fewer at the end.
    fn read(&mut self, start: u64, count: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(count as usize);
        match self {
            Content::Plain(file) => _ = Positioned(file.clone(), start).take(count).read_to_end(&mut bytes)?,
            Content::Decompressed(text, passed) => {
                let gap = start - std::mem::replace(passed, start + count);
                let skipped = io::copy(&mut text.by_ref().take(gap), &mut io::sink());
                let read = skipped.and_then(|_| text.by_ref().take(count).read_to_end(&mut bytes));
                // The system's errors are passed on. Those of the decoder mean that the archive ends here.
                if let Some(error) = read.err().filter(|error| error.raw_os_error().is_some()) {
                    return Err(error);
                }
            }
        }
        Ok(bytes)
    }
}

/// Returns true if the start of a file surely has a row: it has a second line, or its first line is a JSON object.
pub fn has_row(text: &[u8]) -> bool {
    text.trim_ascii().contains(&b'\n') || text.trim_ascii().ends_with(b"}")
}

/// Returns the length of the head of a file with so many bytes, and the position at which its tail starts.
fn bounds(bytes: u64) -> (u64, u64) {
    let head = bytes.min(HEAD_BYTES);
    (head, bytes.saturating_sub(TAIL_BYTES).max(head))
}

impl Identity {
    fn new(inode: u64, padding: u64, bytes: u64, head: &[u8], tail: &[u8]) -> Identity {
        let sum = crc32fast::hash(head);
        let tail = Some(crc32fast::hash(tail));
        Identity { inode, bytes, sum, tail, padding, start: head[..head.len().min(HELD_BYTES)].into() }
    }

    /// Returns the identity of a file's own bytes, as they are now.
    pub fn of_plain(file: &Arc<File>) -> io::Result<Identity> {
        Identity::default().extended(file)
    }

    /// Returns the identity of the text of an archive.
    pub fn of_archive(file: &Arc<File>, path: &Path) -> io::Result<Identity> {
        let mut text = BufReader::new(decompressed(file.clone(), path)?);
        let padding = skip_padding(&mut text).unwrap_or(0);
        let text = Content::Decompressed(Box::new(text), 0).read(0, ARCHIVE_BYTES)?;
        let (head, tail) = bounds(text.len() as u64);
        let inode = file.metadata()?.ino();
        Ok(Identity::new(inode, padding, text.len() as u64, &text[..head as usize], &text[tail as usize..]))
    }

    /// Returns the identity of the same file with all the bytes that it has now. The caller must then check that the
    /// file has not been truncated meanwhile.
    pub fn extended(&self, file: &Arc<File>) -> io::Result<Identity> {
        let metadata = file.metadata()?;
        let mut content = Content::Plain(file.clone());
        let padding = match self.bytes {
            0 => skip_padding(&mut BufReader::new(Positioned(file.clone(), 0)))?,
            _ => self.padding,
        };
        let bytes = metadata.len().saturating_sub(padding);
        let (head, tail) = bounds(bytes);
        let head = content.read(padding, head)?;
        let tail = content.read(padding + tail, bytes - tail)?;
        Ok(Identity::new(metadata.ino(), padding, bytes, &head, &tail))
    }

    pub fn compare(&self, mut content: Content) -> io::Result<Likeness> {
        let (head_bytes, tail_start) = bounds(self.bytes);
        let head = content.read(self.padding, head_bytes)?;
        if (head.len() as u64) < head_bytes {
            let common = head.len().min(self.start.len());
            return Ok(match head[..common] == self.start[..common] {
                true if common == 0 => Likeness::Unknown,
                true => Likeness::Shorter,
                false => Likeness::Different,
            });
        }
        if crc32fast::hash(&head) != self.sum {
            return Ok(Likeness::Different);
        }
        let rest = content.read(self.padding + tail_start, self.bytes - tail_start + 1)?;
        Ok(match rest.split_at_checked((self.bytes - tail_start) as usize) {
            None => Likeness::Shorter,
            Some((tail, _)) if self.tail.is_some_and(|sum| sum != crc32fast::hash(tail)) => Likeness::Different,
            Some((_, [])) => Likeness::Same,
            Some(_) => Likeness::Longer,
        })
    }

    /// Returns true if an uncompressed file still starts with all the bytes of this identity.
    pub fn holds(&self, file: &Arc<File>) -> io::Result<bool> {
        Ok(self.compare(Content::Plain(file.clone()))?.is_whole())
    }

    /// Returns true if the identity covers no more than what may be a header. The next generation may then start with
    /// the same bytes.
    pub fn is_vague(&self, file: &Arc<File>) -> io::Result<bool> {
        let head = || Content::Plain(file.clone()).read(self.padding, self.bytes);
        Ok(self.bytes <= HEAD_BYTES && !has_row(&head()?))
    }
}
