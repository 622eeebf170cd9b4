//! Reads and writes the values that PostgreSQL spells differently from us: arrays and bytes.

pub mod array;
pub mod binary;
mod builder;

pub use self::builder::Builder;

/// A value whose type is not yet known.
pub enum Value {
    /// NULL.
    Null,
    /// A scalar, as text.
    Text(String),
    /// An array.
    List(Vec<Value>),
}

/// Parses `bytea` text, which is either `\x` and hex digits, or characters with the escapes `\\` and `\000`.
pub fn bytea(text: &[u8]) -> Option<Vec<u8>> {
    text.strip_prefix(b"\\x").map_or_else(|| unescape(text), from_hex)
}

/// Writes bytes as hex digits in lower case.
pub fn to_hex(bytes: &[u8]) -> String {
    bytes
        .iter()
        .flat_map(|byte| [byte >> 4, byte & 15])
        .filter_map(|digit| char::from_digit(digit.into(), 16))
        .collect()
}

/// Parses hex digits, which may have blanks between their pairs.
pub fn from_hex(text: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(text.len() / 2);
    let digit = |digit: &u8| char::from(*digit).to_digit(16);
    for word in text.split(u8::is_ascii_whitespace) {
        let (pairs, []) = word.as_chunks() else { return None };
        for [high, low] in pairs {
            bytes.push((digit(high)? << 4 | digit(low)?) as u8);
        }
    }
    Some(bytes)
}

/// Parses characters among which `\\` is a backslash, and `\` with three octal digits is any byte.
pub fn unescape(mut text: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(text.len());
    loop {
        let (byte, rest) = match text {
            [] => return Some(bytes),
            [b'\\', b'\\', rest @ ..] => (b'\\', rest),
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', rest @ ..] => {
                ((high - b'0') << 6 | (middle - b'0') << 3 | (low - b'0'), rest)
            }
            [b'\\', ..] => return None,
            [byte, rest @ ..] => (*byte, rest),
        };
        bytes.push(byte);
        text = rest;
    }
}

/// Removes the offset from the end of a date or a time, if it has one. PostgreSQL ignores it in a type that has no
/// zone.
pub fn without_offset(text: &str) -> Option<&str> {
    let (date, rest) = text.split_at_checked(10)?;
    let is_date = date
        .bytes()
        .enumerate()
        .all(|(at, byte)| if at == 4 || at == 7 { byte == b'-' } else { byte.is_ascii_digit() });
    let sign = rest.find(['+', '-']).filter(|_| is_date)?;
    rest[sign + 1..].bytes().all(|byte| byte.is_ascii_digit() || byte == b':').then(|| text[..10 + sign].trim_end())
}
