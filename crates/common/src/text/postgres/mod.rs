//! Values in PostgreSQL's spelling, where that is not ours: arrays and bytes.

pub mod array;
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

/// The bytes that `bytea` text stands for: `\x` and hex digits, or characters with `\\` and `\000`.
pub fn bytea(text: &[u8]) -> Option<Vec<u8>> {
    text.strip_prefix(b"\\x").map_or_else(|| unescape(text), from_hex)
}

/// The bytes of hex digits, which may have blanks between their pairs.
pub fn from_hex(text: &[u8]) -> Option<Vec<u8>> {
    let (mut bytes, digit) = (Vec::with_capacity(text.len() / 2), |digit: &u8| char::from(*digit).to_digit(16));
    for word in text.split(u8::is_ascii_whitespace) {
        let (pairs, []) = word.as_chunks() else { return None };
        for [high, low] in pairs {
            bytes.push((digit(high)? << 4 | digit(low)?) as u8);
        }
    }
    Some(bytes)
}

/// The bytes of characters among which `\\` is a backslash, and `\` with three octal digits is any byte.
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

/// A date or a time without the offset at its end, which PostgreSQL ignores in a type that has no zone.
pub fn without_offset(text: &str) -> Option<&str> {
    let (date, rest) = text.split_at_checked(10)?;
    let is_date = date
        .bytes()
        .enumerate()
        .all(|(at, byte)| if at == 4 || at == 7 { byte == b'-' } else { byte.is_ascii_digit() });
    let sign = rest.find(['+', '-']).filter(|_| is_date)?;
    rest[sign + 1..].bytes().all(|byte| byte.is_ascii_digit() || byte == b':').then(|| text[..10 + sign].trim_end())
}
