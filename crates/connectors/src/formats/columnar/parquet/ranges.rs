//! The bytes of a Parquet file as its decoder asks for them: a page's header, and then the page.
//!
//! On S3 each of those would be a request. So the column chunks that a query needs are fetched whole there, together
//! with their neighbours, by the first worker that needs one of them.

use std::io::{self, BufReader, Cursor, Read};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};

use crate::io::bytes::Reopening;
use crate::io::listing::File;

/// Chunks are fetched together if the gap between them is at most `MOST_GAP_BYTES`, up to `MOST_SPAN_BYTES` in all.
const MOST_GAP_BYTES: u64 = 512 << 10;
const MOST_SPAN_BYTES: u64 = 8 << 20;
/// This much of a file's end is read at once, in the hope that it has the whole footer.
const FOOTER_BYTES: u64 = 64 << 10;

/// A range of an object that is fetched once, when it is first needed.
struct Span {
    range: Range<u64>,
    bytes: OnceLock<Result<Bytes, String>>,
}

/// A file, with the spans in which it is fetched if it is remote. Their bytes last as long as some clone has them.
#[derive(Clone)]
pub struct Ranges {
    file: File,
    spans: Vec<Arc<Span>>,
}

impl Ranges {
    /// Returns the ranges for reading a file's footer. Its last bytes are read at once, even from a local file.
    pub fn of_footer(file: &File) -> Ranges {
        let range = file.size_bytes.saturating_sub(FOOTER_BYTES)..file.size_bytes;
        Ranges { file: file.clone(), spans: vec![Arc::new(Span { range, bytes: OnceLock::new() })] }
    }

    /// Returns these ranges if one span has the whole file, so that nothing more needs to be fetched.
    pub fn if_whole(self) -> Option<Ranges> {
        self.spans.iter().any(|span| span.range == (0..self.file.size_bytes)).then_some(self)
    }

    /// Returns the ranges for reading some column chunks.
    pub fn new(file: &File, chunks: impl Iterator<Item = Range<u64>>) -> Ranges {
        let mut chunks = Vec::from_iter(chunks.take_while(|_| file.is_remote()));
        let mut ranges = Vec::<Range<u64>>::new();
        chunks.sort_by_key(|chunk| chunk.start);
        for chunk in chunks {
            match ranges.last_mut() {
                Some(last)
                    if chunk.start.saturating_sub(last.end) <= MOST_GAP_BYTES
                        && chunk.end - last.start <= MOST_SPAN_BYTES =>
                {
                    last.end = last.end.max(chunk.end)
                }
                _ => ranges.push(chunk),
            }
        }
        let spans = ranges.into_iter().map(|range| Arc::new(Span { range, bytes: OnceLock::new() }));
        Ranges { file: file.clone(), spans: spans.collect() }
    }

    /// Keeps only the spans that overlap a range.
    pub fn within(&self, range: Range<u64>) -> Ranges {
        let overlaps = |span: &&Arc<Span>| span.range.start < range.end && range.start < span.range.end;
        Ranges { file: self.file.clone(), spans: self.spans.iter().filter(overlaps).cloned().collect() }
    }

    /// Returns the bytes from `start` to the end of a span that has at least `count` of them, if there is one.
    fn fetched(&self, start: u64, count: u64) -> io::Result<Option<Bytes>> {
        let has_all = |span: &&Arc<Span>| span.range.start <= start && start.saturating_add(count) <= span.range.end;
        let Some(span) = self.spans.iter().find(has_all) else { return Ok(None) };
        let fetch = || {
            let mut bytes = vec![];
            let read = self.file.read_range(span.range.start, span.range.end - span.range.start, &mut bytes);
            read.map(|_| bytes.into()).map_err(|error| error.to_string())
        };
        let bytes = span.bytes.get_or_init(fetch).as_ref().map_err(|cause| io::Error::other(cause.clone()))?;
        Ok(Some(bytes.slice(bytes.len().min((start - span.range.start) as usize)..)))
    }
}

impl Length for Ranges {
    fn len(&self) -> u64 {
        self.file.size_bytes
    }
}

impl ChunkReader for Ranges {
    type T = Box<dyn Read>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        Ok(match self.fetched(start, 1)? {
            Some(bytes) => Box::new(Cursor::new(bytes)),
            None => Box::new(BufReader::new(Reopening::at(&self.file, start, 0))),
        })
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        let read = || {
            let mut bytes = vec![];
            self.file.read_range(start, length as u64, &mut bytes).map(|_| Bytes::from(bytes))
        };
        match self.fetched(start, length as u64)?.map_or_else(read, Ok)? {
            bytes if bytes.len() >= length => Ok(bytes.slice(..length)),
            _ => Err(ParquetError::EOF("it is cut short".into())),
        }
    }
}
