//! Turns a stream of bytes into UTF-8 text, whatever its compression and encoding. The first bytes settle both.

use std::collections::VecDeque;
use std::io::{self, Cursor, Read};
use std::sync::{Arc, OnceLock};

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE};

use super::bytes::Stream;

/// The number of bytes at the start of a stream that its compression, its encoding and its layout are told from.
pub const HEAD_BYTES: usize = 256 << 10;

/// The first bytes of files that are no text, and what to call each kind in a message.
const BINARY_FORMATS: [(&[u8], &str); 6] = [
    (b"PK\x03\x04", "a ZIP or Excel file"),
    (b"PAR1", "Parquet"),
    (b"ARROW1", "Arrow"),
    (b"\xff\xff\xff\xff", "Arrow"),
    (b"BZh9", "bzip2"),
    (b"\xfd7zXZ", "xz"),
];

/// Returns what a file is, if its first bytes show that it is no text.
pub fn binary_format(head: &[u8]) -> Option<&'static str> {
    BINARY_FORMATS.iter().find(|(magic, _)| head.starts_with(magic)).map(|(_, name)| *name)
}

/// How the encoding of text with no byte-order mark is chosen.
#[derive(Clone, Copy)]
pub enum EncodingChoice {
    /// The table names the encoding, or its format has only one.
    Given(&'static Encoding),
    /// chardetng guesses it.
    Detected,
    /// It is chosen as in revision 0 of SQL's rules, because stored positions count bytes of the decoded text.
    Stored { may_guess: bool },
}

/// What a stream turned out to be.
#[derive(Clone, Copy, Default)]
pub struct Coding {
    pub is_compressed: bool,
    /// The encoding, unless it is UTF-8.
    pub encoding: Option<&'static Encoding>,
    /// True if that encoding is a guess.
    pub is_guessed: bool,
}

/// A stream that is read as UTF-8 text.
pub struct Text {
    stream: Stream,
    choice: EncodingChoice,
    /// The most bytes that the first read needs room for.
    head_bytes: usize,
    coding: Arc<OnceLock<Coding>>,
}

impl Text {
    pub fn new(stream: Stream, choice: EncodingChoice) -> Text {
        Text { stream, choice, head_bytes: HEAD_BYTES, coding: Arc::default() }
    }

    /// Says how long the stream is expected to be. Clearing a whole head for each of many small files would take longer
    /// than reading them.
    pub fn expecting(self, size_bytes: u64) -> Text {
        const SLACK_BYTES: u64 = 1024;
        Text { head_bytes: size_bytes.saturating_add(SLACK_BYTES).min(HEAD_BYTES as u64) as usize, ..self }
    }

    /// Returns the cell in which the first read notes the stream's coding.
    pub fn coding(&self) -> Arc<OnceLock<Coding>> {
        self.coding.clone()
    }

    fn wrap(&mut self, wrap: impl FnOnce(Stream) -> io::Result<Stream>) -> io::Result<()> {
        self.stream = wrap(std::mem::replace(&mut self.stream, Box::new(io::empty())))?;
        Ok(())
    }

    /// Returns what one read gives, and arranges for those bytes to be read again.
    fn peek(&mut self, most_bytes: usize) -> io::Result<Vec<u8>> {
        let mut head = vec![0; most_bytes];
        let count = self.stream.read(&mut head)?;
        head.truncate(count);
        self.wrap(|rest| Ok(Box::new(Replay(head.clone().into()).chain(rest))))?;
        Ok(head)
    }

    /// Puts the decoders that the first bytes call for in front of the stream.
    fn detect(&mut self) -> io::Result<Coding> {
        let mut head = self.peek(self.head_bytes)?;
        let buffered = |stream| io::BufReader::with_capacity(64 << 10, stream);
        // A zstd stream may start with a skippable frame, as those of pzstd do.
        let is_compressed =
            matches!(head[..], [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..]);
        if is_compressed {
            self.wrap(|stream| match head[0] {
                0x1f => Ok(Box::new(flate2::bufread::MultiGzDecoder::new(buffered(stream)))),
                _ => Ok(Box::new(zstd::Decoder::with_buffer(buffered(stream))?)),
            })?;
            head = self.peek(HEAD_BYTES)?;
        }
        let (encoding, is_guessed) = match (Encoding::for_bom(&head), self.choice) {
            _ if binary_format(&head).is_some() => (UTF_8, false),
            (Some((encoding, _)), _) | (None, EncodingChoice::Given(encoding)) => (encoding, false),
            (None, EncodingChoice::Detected) => (guess(&head), true),
            (None, EncodingChoice::Stored { may_guess }) => stored_choice(&head, may_guess),
        };
        let encoding = Some(encoding).filter(|encoding| *encoding != UTF_8);
        if let Some(decoder) = encoding.map(Encoding::new_decoder) {
            self.wrap(|stream| Ok(Box::new(Transcoded { stream, decoder, ready: Cursor::default(), ended: false })))?;
        }
        Ok(Coding { is_compressed, encoding, is_guessed })
    }
}

impl Read for Text {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.coding.get().is_none() {
            let coding = self.detect()?;
            self.coding.get_or_init(|| coding);
        }
        self.stream.read(buffer)
    }
}

/// Returns chardetng's guess for text that starts with `head`.
fn guess(head: &[u8]) -> &'static Encoding {
    // The detector always answers UTF-8 for valid UTF-8, but only after it has scored every other encoding too.
    if simdutf8::compat::from_utf8(head).err().and_then(|error| error.error_len()).is_none() {
        return UTF_8;
    }
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(head, false);
    detector.guess(None, Utf8Detection::Allow)
}

/// Returns the encoding in which a stored statement of revision 0 has counted its positions, and whether it is a guess.
/// Text in which most second bytes are zero is UTF-16. Text is UTF-8 unless it has more invalid bytes than it has valid
/// characters beyond ASCII.
fn stored_choice(head: &[u8], may_guess: bool) -> (&'static Encoding, bool) {
    let pairs = head[..head.len().min(1024)].as_chunks::<2>().0;
    for (half, encoding) in [(1, UTF_16LE), (0, UTF_16BE)] {
        if 2 * pairs.iter().filter(|pair| pair[half] == 0 && pair[1 - half] != 0).count() > pairs.len() {
            return (encoding, false);
        }
    }
    let invalid: usize = head.utf8_chunks().map(|chunk| chunk.invalid().len()).sum();
    let valid = || head.utf8_chunks().flat_map(|chunk| chunk.valid().chars()).filter(|c| !c.is_ascii()).count();
    if may_guess && invalid > 0 && invalid > valid() { (guess(head), true) } else { (UTF_8, false) }
}

/// Bytes that are read a second time, and then freed.
struct Replay(VecDeque<u8>);

impl Read for Replay {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        if self.0.is_empty() {
            self.0.shrink_to_fit();
        }
        Ok(count)
    }
}

/// A stream in another encoding, read as UTF-8. Bytes that are not valid in it are an error, and are never replaced.
struct Transcoded {
    stream: Stream,
    decoder: Decoder,
    ready: Cursor<Vec<u8>>,
    ended: bool,
}

impl Read for Transcoded {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        const BLOCK_BYTES: usize = 32 << 10;
        while self.ready.position() == self.ready.get_ref().len() as u64 && !self.ended {
            let mut block = [0; BLOCK_BYTES];
            let count = self.stream.read(&mut block)?;
            let mut text = String::with_capacity(4 * BLOCK_BYTES);
            self.ended = count == 0;
            if self.decoder.decode_to_string_without_replacement(&block[..count], &mut text, self.ended).0
                != DecoderResult::InputEmpty
            {
                return Err(io::Error::other(format!(
                    "it is not valid {}; it may be cut short, or need the option encoding",
                    self.decoder.encoding().name()
                )));
            }
            self.ready = Cursor::new(text.into_bytes());
        }
        self.ready.read(buffer)
    }
}
