//! Streams of bytes. One that has nothing for now says `WouldBlock`; none waits.

use std::collections::VecDeque;
use std::io::{self, Cursor, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE};
use parking_lot::Mutex;

use crate::io::listing::File;

pub type Stream = Box<dyn Read + Send>;

/// The bytes that compression and encoding are told from.
pub const HEAD_BYTES: usize = 256 << 10;

/// A file that is open only during a read, so that ten thousand can be under way at once.
pub struct Reopening {
    file: File,
    /// Where the bytes in hand end.
    position: u64,
    in_hand: Cursor<Vec<u8>>,
    /// The least that is fetched of an object at once.
    least_bytes: u64,
}

impl Reopening {
    pub fn new(file: &File) -> Reopening {
        Reopening::at(file, 0, 1 << 20)
    }

    pub fn at(file: &File, position: u64, least_bytes: u64) -> Reopening {
        Reopening { file: file.clone(), position, in_hand: Cursor::default(), least_bytes }
    }
}

impl Read for Reopening {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.file.is_remote() {
            let count = std::fs::File::open(&self.file.path)?.read_at(buffer, self.position)?;
            self.position += count as u64;
            return Ok(count);
        }
        if self.in_hand.position() == self.in_hand.get_ref().len() as u64 {
            let mut bytes = vec![];
            self.position +=
                self.file.read_range(self.position, self.least_bytes.max(buffer.len() as u64), &mut bytes)? as u64;
            self.in_hand = Cursor::new(bytes);
        }
        self.in_hand.read(buffer)
    }
}

impl Seek for Reopening {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let unread = self.in_hand.get_ref().len() as u64 - self.in_hand.position();
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.file.size_bytes.checked_add_signed(offset),
            SeekFrom::Current(offset) => (self.position - unread).checked_add_signed(offset),
        };
        (self.position, self.in_hand) = (position.ok_or(ErrorKind::InvalidInput)?, Cursor::default());
        Ok(self.position)
    }
}

/// What to call when a pipe has more.
pub type Waker = Arc<Mutex<Option<Arc<dyn Fn() + Send + Sync>>>>;

/// A pipe, read by a thread of its own so that no worker waits on it.
pub struct Pipe {
    blocks: Receiver<io::Result<Vec<u8>>>,
    current: Cursor<Vec<u8>>,
}

impl Pipe {
    pub fn spawn(mut source: Stream, waker: Waker) -> io::Result<Pipe> {
        const BLOCK_BYTES: usize = 256 << 10;
        const MOST_BLOCKS: usize = 32;
        let (sender, blocks) = sync_channel(MOST_BLOCKS);
        let wake = move || waker.lock().clone().into_iter().for_each(|wake| wake());
        std::thread::Builder::new().name("tailrace-pipe".into()).spawn(move || {
            let mut buffer = vec![0; BLOCK_BYTES];
            let read = catch_unwind(AssertUnwindSafe(|| {
                loop {
                    let block = match source.read(&mut buffer) {
                        Ok(0) => break,
                        Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                        result => result.map(|count| buffer[..count].to_vec()),
                    };
                    if (block.is_err(), sender.send(block).is_err()) != (false, false) {
                        break;
                    }
                    wake();
                }
            }));
            if read.is_err() {
                let _ = sender.send(Err(io::Error::other("the thread that reads it has panicked")));
            }
            drop(sender);
            wake();
        })?;
        Ok(Pipe { blocks, current: Cursor::default() })
    }
}

impl Read for Pipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.position() == self.current.get_ref().len() as u64 {
            self.current = Cursor::new(match self.blocks.try_recv() {
                Ok(block) => block?,
                Err(TryRecvError::Empty) => return Err(ErrorKind::WouldBlock.into()),
                Err(TryRecvError::Disconnected) => return Ok(0),
            });
        }
        self.current.read(buffer)
    }
}

/// What a stream turned out to be.
#[derive(Clone, Copy, Default)]
pub struct Coding {
    pub compressed: bool,
    /// Its encoding, if not UTF-8.
    pub encoding: Option<&'static Encoding>,
    /// Whether that encoding is a guess.
    pub guessed: bool,
}

/// A stream as UTF-8 text, whatever its compression and encoding. Its first bytes settle those.
pub struct Text {
    stream: Stream,
    asked: Option<&'static Encoding>,
    /// Whether to guess a legacy encoding for text that is not UTF-8.
    may_guess: bool,
    coding: Arc<Mutex<Option<Coding>>>,
    settled: bool,
}

impl Text {
    /// Also returns where the coding will be noted.
    pub fn new(
        stream: Stream,
        asked: Option<&'static Encoding>,
        may_guess: bool,
    ) -> (Text, Arc<Mutex<Option<Coding>>>) {
        let coding = Arc::<Mutex<_>>::default();
        (Text { stream, asked, may_guess, coding: coding.clone(), settled: false }, coding)
    }

    fn wrap(&mut self, wrap: impl FnOnce(Stream) -> io::Result<Stream>) -> io::Result<()> {
        self.stream = wrap(std::mem::replace(&mut self.stream, Box::new(io::empty())))?;
        Ok(())
    }

    /// What one read gives, which is then read again.
    fn peek(&mut self) -> io::Result<Vec<u8>> {
        let mut head = vec![0; HEAD_BYTES];
        let count = self.stream.read(&mut head)?;
        head.truncate(count);
        self.wrap(|rest| Ok(Box::new(Replay(head.clone().into()).chain(rest))))?;
        Ok(head)
    }

    fn settle(&mut self) -> io::Result<()> {
        let (mut head, mut coding) = (self.peek()?, Coding::default());
        let buffered = |stream| io::BufReader::with_capacity(64 << 10, stream);
        // A zstd stream may start with a skippable frame, as those of pzstd do.
        if matches!(head[..], [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..]) {
            self.wrap(|stream| match head[0] {
                0x1f => Ok(Box::new(flate2::bufread::MultiGzDecoder::new(buffered(stream)))),
                _ => Ok(Box::new(zstd::Decoder::with_buffer(buffered(stream))?)),
            })?;
            (head, coding.compressed) = (self.peek()?, true);
        }
        let marked = Encoding::for_bom(&head).map(|(encoding, _)| encoding);
        let encoding = marked.or(self.asked).or_else(|| wide_encoding(&head)).or_else(|| {
            let guess = legacy_encoding(&head).filter(|_| self.may_guess);
            coding.guessed = guess.is_some();
            guess
        });
        coding.encoding = encoding.filter(|encoding| *encoding != UTF_8);
        if let Some(decoder) = coding.encoding.map(Encoding::new_decoder) {
            self.wrap(|stream| Ok(Box::new(Transcoded { stream, decoder, ready: Cursor::default(), ended: false })))?;
        }
        (*self.coding.lock(), self.settled) = (Some(coding), true);
        Ok(())
    }
}

impl Read for Text {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.settled {
            self.settle()?;
        }
        self.stream.read(buffer)
    }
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

/// Another encoding as UTF-8. Bytes that are no text in it are an error, never a stand-in character.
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

/// UTF-16 with no byte-order mark: mostly ASCII, so that every second byte is zero.
fn wide_encoding(head: &[u8]) -> Option<&'static Encoding> {
    let pairs = head[..head.len().min(1024)].as_chunks::<2>().0;
    let mostly_zero =
        |half: usize| 2 * pairs.iter().filter(|pair| pair[half] == 0 && pair[1 - half] != 0).count() > pairs.len();
    [(1, UTF_16LE), (0, UTF_16BE)].into_iter().find(|(half, _)| mostly_zero(*half)).map(|(_, encoding)| encoding)
}

/// A guess, if the text has more flaws as UTF-8 than it has characters that only UTF-8 explains.
fn legacy_encoding(head: &[u8]) -> Option<&'static Encoding> {
    simdutf8::compat::from_utf8(head).err().filter(|_| !head.starts_with(&[0xff; 4]))?.error_len()?;
    let count = |(flaws, fine), chunk: std::str::Utf8Chunk| {
        (flaws + chunk.invalid().len(), fine + chunk.valid().chars().filter(|c| !c.is_ascii()).count())
    };
    let (flaws, fine) = head.utf8_chunks().fold((0, 0), count);
    let mut detector = chardetng::EncodingDetector::new(chardetng::Iso2022JpDetection::Deny);
    detector.feed(head, false);
    (flaws > fine).then(|| detector.guess(None, chardetng::Utf8Detection::Deny))
}
