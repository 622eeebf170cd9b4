//! A cursor over JSON text that checks what it passes over, and builds nothing.

/// The deepest that arrays and objects may nest.
pub const MAX_DEPTH: usize = 128;

/// The result of a scan. An error says what was expected at the cursor.
pub type Scanned<T> = Result<T, &'static str>;

/// A position in JSON text.
pub struct Scanner<'a> {
    /// The text.
    pub bytes: &'a [u8],
    /// The position of the next byte.
    pub at: usize,
}

/// Text that is likely to come next. Its first sixteen bytes are compared at once.
pub struct Expected {
    text: Vec<u8>,
    head: u128,
    mask: u128,
}

impl Expected {
    /// Prepares to look for a text.
    pub fn new(text: &[u8]) -> Expected {
        let word = |byte: &dyn Fn(u8) -> u8| {
            u128::from_le_bytes(std::array::from_fn(|at| text.get(at).copied().map_or(0, byte)))
        };
        Expected { text: text.to_vec(), head: word(&|byte| byte), mask: word(&|_| 0xff) }
    }
}

/// A string's text between its quotes, and whether it has escapes.
#[derive(Clone, Copy)]
pub struct Quoted<'a>(&'a [u8], bool);

impl<'a> Quoted<'a> {
    /// Returns the text with its escapes undone, using `scratch` if it has any. A lone surrogate becomes U+FFFD.
    #[inline]
    pub fn text<'b>(self, scratch: &'b mut Vec<u8>) -> &'b [u8]
    where
        'a: 'b,
    {
        if self.1 { unescape(self.0, scratch) } else { self.0 }
    }
}

/// Undoes escapes, which [`Scanner::string`] must have checked.
fn unescape<'b>(mut rest: &[u8], out: &'b mut Vec<u8>) -> &'b [u8] {
    out.clear();
    while let Some(at) = memchr::memchr(b'\\', rest) {
        out.extend(&rest[..at]);
        rest = &rest[at..];
        let mut units = vec![];
        while let [b'\\', b'u', digits @ ..] = rest {
            units.push(
                digits[..4]
                    .iter()
                    .fold(0, |unit, digit| unit << 4 | char::from(*digit).to_digit(16).unwrap_or(0) as u16),
            );
            rest = &digits[4..];
        }
        out.extend(String::from_utf16_lossy(&units).bytes());
        if let [b'\\', escaped, after @ ..] = rest {
            out.push(
                b"bfnrt".iter().position(|letter| letter == escaped).map_or(*escaped, |index| b"\x08\x0c\n\r\t"[index]),
            );
            rest = after;
        }
    }
    out.extend(rest);
    out
}

/// Returns the position of the first `a` or `b` from `at`, or else the end. Cells are short, so a word at a time beats
/// a vector search.
#[inline(always)]
pub fn find_either(bytes: &[u8], mut at: usize, a: u8, b: u8) -> usize {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    while let Some(word) = bytes[at..].first_chunk::<8>().map(|word| u64::from_le_bytes(*word)) {
        let zeros = |word: u64| word.wrapping_sub(ONES) & !word;
        let found = (zeros(word ^ (ONES * u64::from(a))) | zeros(word ^ (ONES * u64::from(b)))) & (ONES << 7);
        if found != 0 {
            return at + found.trailing_zeros() as usize / 8;
        }
        at += 8;
    }
    at + bytes[at..].iter().take_while(|byte| **byte != a && **byte != b).count()
}

/// Returns the first position from `at` that has no digit. Numbers vary in length, so a word at a time saves a
/// mispredicted branch.
#[inline(always)]
fn end_of_digits(bytes: &[u8], mut at: usize) -> usize {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    while let Some(word) =
        bytes.get(at..).and_then(<[u8]>::first_chunk).map(|word| u64::from_le_bytes(*word) ^ (ONES * 0x30))
    {
        // A carry comes only from a byte that is no digit, and spoils only those after it.
        let others = (word | word.wrapping_add(ONES * 6)) & (ONES * 0xf0);
        if others != 0 {
            return at + others.trailing_zeros() as usize / 8;
        }
        at += 8;
    }
    at + bytes.get(at..).unwrap_or_default().iter().take_while(|byte| byte.is_ascii_digit()).count()
}

impl<'a> Scanner<'a> {
    /// Passes over white space, and returns the byte after it.
    #[inline(always)]
    pub fn peek(&mut self) -> Option<u8> {
        while let Some(b' ' | b'\t' | b'\n' | b'\r') = self.bytes.get(self.at) {
            self.at += 1;
        }
        self.bytes.get(self.at).copied()
    }

    #[inline(always)]
    fn eat(&mut self, byte: u8) -> bool {
        let found = self.bytes.get(self.at) == Some(&byte) || self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    /// Passes over some text, if it comes next.
    #[inline(always)]
    pub fn eat_text(&mut self, expected: &Expected) -> bool {
        let rest = &self.bytes[self.at..];
        let found = match rest.first_chunk::<16>().filter(|_| expected.text.len() <= 16) {
            Some(head) => u128::from_le_bytes(*head) & expected.mask == expected.head,
            None => rest.starts_with(&expected.text),
        };
        self.at += if found { expected.text.len() } else { 0 };
        found
    }

    /// Steps into the array or object at the cursor, or past the comma after one of its items.
    /// Says whether an item follows, and steps out if not.
    #[inline(always)]
    pub fn next_item(&mut self, close: u8, first: bool, depth: usize) -> Scanned<bool> {
        if first {
            self.at += 1;
            return if depth >= MAX_DEPTH { Err("no more than 128 levels of nesting") } else { Ok(!self.eat(close)) };
        }
        if self.eat(b',') {
            return Ok(true);
        }
        if self.eat(close) { Ok(false) } else { Err(if close == b'}' { "a comma or }" } else { "a comma or ]" }) }
    }

    /// Reads a member's name, and the colon after it.
    #[inline]
    pub fn key(&mut self) -> Scanned<Quoted<'a>> {
        let key = if self.peek() == Some(b'"') { self.string()? } else { return Err("a name in double quotes") };
        if self.eat(b':') { Ok(key) } else { Err("a colon") }
    }

    /// Reads the string at the cursor.
    #[inline(always)]
    pub fn string(&mut self) -> Scanned<Quoted<'a>> {
        let start = self.at + 1;
        let end = find_either(self.bytes, start, b'"', b'\\');
        if self.bytes.get(end) != Some(&b'"') {
            return self.escaped_string(start);
        }
        self.at = end + 1;
        Ok(Quoted(&self.bytes[start..end], false))
    }

    fn escaped_string(&mut self, start: usize) -> Scanned<Quoted<'a>> {
        let mut at = start;
        loop {
            at = find_either(self.bytes, at, b'"', b'\\');
            self.at = at;
            match &self.bytes[at..] {
                [b'"', ..] => {
                    self.at += 1;
                    return Ok(Quoted(&self.bytes[start..at], true));
                }
                [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => at += 2,
                [b'\\', b'u', rest @ ..] if rest.get(..4).is_some_and(|hex| hex.iter().all(u8::is_ascii_hexdigit)) => {
                    at += 6
                }
                [b'\\', ..] => return Err("a valid escape"),
                _ => return Err("a closing quote"),
            }
        }
    }

    /// Reads a number, `true`, `false` or `null`. It also takes `NaN` and `Infinity`, which Python writes.
    #[inline(always)]
    pub fn word(&mut self) -> Scanned<&'a [u8]> {
        let rest = &self.bytes[self.at..];
        let digits = |from: usize| end_of_digits(rest, from);
        let sign = usize::from(rest.first() == Some(&b'-'));
        let mut end = digits(sign);
        if end == sign {
            let words = [&b"null"[..], b"true", b"false", b"NaN", b"Infinity", b"-Infinity"];
            end = words.iter().find(|word| rest.starts_with(word)).ok_or("a value")?.len();
        } else {
            let some_digits = |from: usize| Some(digits(from)).filter(|end| *end > from).ok_or("a number");
            if rest.get(end) == Some(&b'.') {
                end = some_digits(end + 1)?;
            }
            if let Some(b'e' | b'E') = rest.get(end) {
                end = some_digits(end + 1 + usize::from(matches!(rest.get(end + 1), Some(b'+' | b'-'))))?;
            }
        }
        self.at += end;
        Ok(&rest[..end])
    }

    /// Passes over any value, and returns its text.
    #[inline(always)]
    pub fn skip(&mut self, depth: usize) -> Scanned<&'a [u8]> {
        let first = self.peek();
        let start = self.at;
        match first {
            Some(b'"') => _ = self.string()?,
            Some(open @ (b'{' | b'[')) => self.skip_nested(open, depth)?,
            _ => _ = self.word()?,
        }
        Ok(&self.bytes[start..self.at])
    }

    fn skip_nested(&mut self, open: u8, depth: usize) -> Scanned<()> {
        let mut first = true;
        while self.next_item(if open == b'{' { b'}' } else { b']' }, std::mem::take(&mut first), depth)? {
            if open == b'{' {
                self.key()?;
            }
            self.skip(depth + 1)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    /// serde_json is the plain twin. The scanner also lets through leading zeros and raw control characters.
    #[test]
    fn agrees_with_serde_json_on_damaged_documents() {
        let document =
            r#"{"a":[1,-2.5e+3,true,null,{"b":"x\"y\\z\u00e9\ud83d\ude00\n"}],"long enough name":"","c":{}}"#;
        let mut random = StdRng::seed_from_u64(3);
        for _ in 0..20_000 {
            let mut text = document.as_bytes().to_vec();
            for _ in 0..random.random_range(0..3) {
                let at = random.random_range(0..text.len());
                if random.random() {
                    text[at] = *br#"{}[],:"\.e-7 "#.choose(&mut random).unwrap()
                } else {
                    _ = text.remove(at)
                }
            }
            let mut scanner = Scanner { bytes: &text, at: 0 };
            let accepted = scanner.skip(0).is_ok() && scanner.peek().is_none();
            let wanted = serde_json::from_slice::<&serde_json::value::RawValue>(&text).is_ok();
            assert_eq!(accepted, wanted, "{}", String::from_utf8_lossy(&text));
        }
    }

    #[test]
    fn digits_end_at_any_other_byte() {
        for (length, other) in (0..20).flat_map(|length| (0..=255u8).map(move |other| (length, other))) {
            let text = [&b"12345678909876543210"[..length], &[other], b"77,\xff\xff\xff\xff\xff"].concat();
            assert_eq!(end_of_digits(&text, 0), text.iter().take_while(|byte| byte.is_ascii_digit()).count());
        }
    }

    #[test]
    fn escapes_are_undone() {
        let text = r#""a\"b\\c\/\u00e9\ud83d\ude00\t\ud800!""#;
        let mut scratch = vec![];
        let read = Scanner { bytes: text.as_bytes(), at: 0 }.string().unwrap().text(&mut scratch);
        assert_eq!(std::str::from_utf8(read).unwrap(), "a\"b\\c/é😀\t\u{fffd}!");
    }
}
