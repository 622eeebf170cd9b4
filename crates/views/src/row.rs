//! Rows as bytes. Equal values have equal bytes, bytes compare as values do, and a value's end can
//! be found without its type. So keys are prefixes, and rows are cut and joined without decoding.
//!
//! A value is a tag and what follows it:
//! - an integer: the tag has its sign and its length, and then come its bytes, the highest first;
//! - text: its bytes, with 0 and 1 escaped, and then [`END`];
//! - an array or a row: its values, and then [`END`];
//! - NULL: nothing. It comes after every other value.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::hash::{Hash, Hasher};

use serde::{Deserialize, Serialize};

pub(crate) const END: u8 = 0;
const ESCAPE: u8 = 1;
const MINUS_ONE: u8 = 0x40;
const ZERO: u8 = 0x41;
const TEXT: u8 = 0x60;
pub(crate) const OPEN: u8 = 0x61;
/// The one byte of NULL.
pub const NULL: u8 = 0x70;
/// No value starts with this byte, so some values that are followed by it come after all rows that start with them.
pub const PAST: u8 = 0xff;

const MOST_INLINE: usize = 22;

/// An owned row. A short one needs no allocation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row(Repr);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Repr {
    /// The bytes, padded with zeros, and then their length.
    Inline([u8; MOST_INLINE + 1]),
    Boxed(Box<[u8]>),
}

impl Row {
    /// Copies encoded values into a row.
    #[inline]
    pub fn new(bytes: &[u8]) -> Row {
        if bytes.len() > MOST_INLINE {
            return Row(Repr::Boxed(bytes.into()));
        }
        let mut inline = [0; MOST_INLINE + 1];
        inline[..bytes.len()].copy_from_slice(bytes);
        inline[MOST_INLINE] = bytes.len() as u8;
        Row(Repr::Inline(inline))
    }

    /// Concatenates the values of two rows.
    pub fn joined(first: &[u8], second: &[u8]) -> Row {
        let mut inline = [0; MOST_INLINE];
        let Some(both) = inline.get_mut(..first.len() + second.len()) else {
            return Row(Repr::Boxed([first, second].concat().into()));
        };
        both[..first.len()].copy_from_slice(first);
        both[first.len()..].copy_from_slice(second);
        Row::new(both)
    }

    /// Returns the memory that a row of these bytes takes.
    pub fn size_bytes(bytes: &[u8]) -> usize {
        size_of::<Row>() + if bytes.len() > MOST_INLINE { bytes.len().next_multiple_of(16) } else { 0 }
    }

    /// Returns a row of one integer.
    pub fn integer(value: i128) -> Row {
        let mut bytes = vec![];
        put_integer(value, &mut bytes);
        Row::new(&bytes)
    }
}

impl std::ops::Deref for Row {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Repr::Inline(bytes) => &bytes[..usize::from(bytes[MOST_INLINE])],
            Repr::Boxed(bytes) => bytes,
        }
    }
}

impl std::borrow::Borrow<[u8]> for Row {
    fn borrow(&self) -> &[u8] {
        self
    }
}

impl Hash for Row {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (**self).hash(state);
    }
}

impl Ord for Row {
    #[inline]
    fn cmp(&self, other: &Row) -> Ordering {
        let (Repr::Inline(a), Repr::Inline(b)) = (&self.0, &other.0) else { return (**self).cmp(&**other) };
        let word = |bytes: &[u8], at: usize| bytes[at..].first_chunk().map_or(0, |word| u64::from_be_bytes(*word));
        let by = |at: usize| word(a, at).cmp(&word(b, at));
        by(0).then_with(|| by(8)).then_with(|| by(MOST_INLINE + 1 - 8))
    }
}

impl PartialOrd for Row {
    #[inline]
    fn partial_cmp(&self, other: &Row) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Compares bytes inline. That beats `memcmp` for keys, which usually differ early.
#[inline]
pub(crate) fn compare(a: &[u8], b: &[u8]) -> Ordering {
    match a.iter().zip(b).find(|(a, b)| a != b) {
        Some((a, b)) => a.cmp(b),
        None => a.len().cmp(&b.len()),
    }
}

/// Returns the length of the first value in `bytes`.
#[inline]
fn length(bytes: &[u8]) -> usize {
    match bytes[0] {
        tag @ ..=MINUS_ONE => 1 + usize::from(MINUS_ONE - tag),
        tag @ ZERO..TEXT => 1 + usize::from(tag - ZERO),
        NULL => 1,
        _ => enclosed_length(bytes),
    }
}

fn enclosed_length(bytes: &[u8]) -> usize {
    match bytes[0] {
        TEXT => memchr::memchr(END, bytes).map_or(bytes.len(), |end| end + 1),
        _ => 2 + elements(bytes).map(<[u8]>::len).sum::<usize>(),
    }
}

/// Splits a row after its first `count` values.
#[inline]
pub fn split(row: &[u8], count: usize) -> (&[u8], &[u8]) {
    row.split_at((0..count).fold(0, |at, _| at + length(&row[at..])))
}

/// Iterates over a row's values.
pub fn values(mut row: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || row.first().filter(|tag| **tag != END).and_then(|_| row.split_off(..length(row))))
}

/// Iterates over the elements of an array or a nested row. NULL has none.
pub(crate) fn elements(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    values(&value[1..])
}

/// Returns true if a value is NULL.
#[inline]
pub fn is_null(value: &[u8]) -> bool {
    value[0] == NULL
}

/// Returns true if any of a row's values is NULL.
#[inline]
pub fn has_null(row: &[u8]) -> bool {
    values(row).any(is_null)
}

#[inline]
pub(crate) fn put_integer(value: i128, out: &mut Vec<u8>) {
    let count = (128 - (value ^ (value >> 127)).leading_zeros()).div_ceil(8) as u8;
    out.push(if value < 0 { MINUS_ONE - count } else { ZERO + count });
    out.extend_from_slice(&value.to_be_bytes()[16 - usize::from(count)..]);
}

/// Decodes an integer, or returns `None` for NULL.
#[inline]
pub fn integer(value: &[u8]) -> Option<i128> {
    let sign = -i128::from(value[0] <= MINUS_ONE);
    (!is_null(value)).then(|| value[1..].iter().fold(sign, |high, byte| high << 8 | i128::from(*byte)))
}

pub(crate) fn put_text(mut text: &[u8], out: &mut Vec<u8>) {
    out.push(TEXT);
    while let Some(at) = memchr::memchr2(END, ESCAPE, text) {
        out.extend_from_slice(&text[..at]);
        out.extend([ESCAPE, text[at] + 1]);
        text = &text[at + 1..];
    }
    out.extend_from_slice(text);
    out.push(END);
}

/// Returns the bytes of a text, still escaped. NULL has none.
#[inline]
pub(crate) fn escaped(value: &[u8]) -> &[u8] {
    value.get(1..value.len() - 1).unwrap_or_default()
}

pub(crate) fn has_escape(escaped: &[u8]) -> bool {
    memchr::memchr(ESCAPE, escaped).is_some()
}

pub(crate) fn text(value: &[u8]) -> Option<Cow<'_, [u8]>> {
    let escaped = (!is_null(value)).then(|| escaped(value))?;
    if !has_escape(escaped) {
        return Some(escaped.into());
    }
    let mut bytes = escaped.iter().copied();
    Some(
        std::iter::from_fn(|| {
            bytes.next().and_then(|byte| if byte == ESCAPE { Some(bytes.next()? - 1) } else { Some(byte) })
        })
        .collect(),
    )
}

/// Returns the worker that owns a key.
#[inline]
pub(crate) fn owner(key: &[u8], workers: usize) -> usize {
    hash(key) as usize % workers
}

/// Hashes a key. The hash modulo the number of workers is the key's worker.
#[inline]
pub(crate) fn hash(key: &[u8]) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let (words, rest) = key.as_chunks();
    let rest = rest.iter().fold(0, |word, byte| word << 8 | u64::from(*byte));
    let words = words.iter().map(|word| u64::from_be_bytes(*word)).chain([rest]);
    words.fold(0, |hash: u64, word| (hash.rotate_left(29) ^ word).wrapping_mul(ODD)) >> 32
}
