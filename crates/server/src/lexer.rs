//! Just enough of SQL's spelling to find where statements end and what they start with.
//!
//! It takes any text: what is malformed is left for the engine's parser to explain.

use crate::copy::unescape;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Word,
    /// A name in quotes.
    Name,
    /// A literal in quotes.
    Text,
    Number,
    /// `$1`.
    Parameter,
    Symbol,
    /// A quote or a comment that is never closed.
    Open,
}

#[derive(Clone, Copy, Debug)]
pub struct Token<'a> {
    pub kind: Kind,
    pub text: &'a str,
    /// In bytes.
    pub start: usize,
}

impl Token<'_> {
    /// Whether it is this keyword or symbol.
    pub fn is(&self, text: &str) -> bool {
        self.text.eq_ignore_ascii_case(text)
    }

    pub fn end(&self) -> usize {
        self.start + self.text.len()
    }

    /// What it stands for: a word in lower case, or what is between its quotes.
    pub fn value(&self) -> String {
        let text = self.text;
        match (self.kind, text.as_bytes()[0]) {
            (Kind::Word, _) => text.to_lowercase(),
            (Kind::Text, b'$') => {
                let tag = dollar_tag(text).map_or(0, str::len);
                text[tag..text.len() - tag].into()
            }
            (Kind::Text, b'e' | b'E') => unescape_literal(&text[2..text.len() - 1].replace("''", "'")),
            (Kind::Text | Kind::Name, _) => text[1..text.len() - 1].replace(&text[..1].repeat(2), &text[..1]),
            _ => text.into(),
        }
    }
}

/// The tokens of `sql`, without white space and comments.
pub fn tokens(sql: &str) -> impl Iterator<Item = Token<'_>> {
    let mut end = 0;
    std::iter::from_fn(move || {
        loop {
            let rest = sql[end..].trim_start();
            let start = sql.len() - rest.len();
            let (kind, length) = scan(rest)?;
            end = start + length;
            if let Some(kind) = kind {
                return Some(Token { kind, text: &rest[..length], start });
            }
        }
    })
}

/// The kind and length of what `rest` starts with. A comment has no kind.
fn scan(rest: &str) -> Option<(Option<Kind>, usize)> {
    let run = |from: usize, test: fn(char) -> bool| rest[from..].find(|c| !test(c)).map_or(rest.len(), |at| from + at);
    let closed = |kind, length: Option<usize>| length.map_or((Some(Kind::Open), rest.len()), |length| (kind, length));
    let first = rest.chars().next()?;
    Some(match rest.as_bytes() {
        [b'-', b'-', ..] => (None, run(0, |c| c != '\n')),
        [b'/', b'*', ..] => closed(None, comment_length(rest.as_bytes())),
        [b'\'', ..] => closed(Some(Kind::Text), quote_length(rest.as_bytes(), false)),
        [b'e' | b'E', b'\'', ..] => closed(Some(Kind::Text), quote_length(&rest.as_bytes()[1..], true).map(|n| n + 1)),
        [b'"' | b'`', ..] => closed(Some(Kind::Name), quote_length(rest.as_bytes(), false)),
        [b'$', b'0'..=b'9', ..] => (Some(Kind::Parameter), run(1, |c| c.is_ascii_digit())),
        [b'$', ..] if let Some(tag) = dollar_tag(rest) => {
            closed(Some(Kind::Text), rest[tag.len()..].find(tag).map(|at| at + 2 * tag.len()))
        }
        [b'0'..=b'9', ..] => (Some(Kind::Number), run(0, |c| c.is_ascii_digit() || c == '.')),
        _ if first.is_alphabetic() || first == '_' => {
            (Some(Kind::Word), run(0, |c| c.is_alphanumeric() || c == '_' || c == '$'))
        }
        _ => (Some(Kind::Symbol), first.len_utf8()),
    })
}

fn quote_length(text: &[u8], has_escapes: bool) -> Option<usize> {
    let (quote, mut at) = (text[0], 1);
    loop {
        at += match *text.get(at)? {
            b'\\' if has_escapes => 2,
            byte if byte != quote => 1,
            _ if text.get(at + 1) == Some(&quote) => 2,
            _ => return Some(at + 1),
        };
    }
}

/// Comments nest.
fn comment_length(text: &[u8]) -> Option<usize> {
    let (mut depth, mut at) = (1, 2);
    while depth > 0 {
        (depth, at) = match text.get(at..at + 2)? {
            b"/*" => (depth + 1, at + 2),
            b"*/" => (depth - 1, at + 2),
            _ => (depth, at + 1),
        };
    }
    Some(at)
}

/// The `$tag$` that `text` starts with.
fn dollar_tag(text: &str) -> Option<&str> {
    let end = 1 + text[1..].find(|c: char| !c.is_alphanumeric() && c != '_')?;
    text[end..].starts_with('$').then(|| &text[..=end])
}

/// Reads the escapes of `E'...'`, which are COPY's and those of Unicode.
fn unescape_literal(text: &str) -> String {
    let (bytes, mut out, mut start, mut at) = (text.as_bytes(), vec![], 0, 0);
    while at < bytes.len() {
        if let Some((character, length)) = text.get(at..).and_then(unicode_escape) {
            unescape(&bytes[start..at], &mut out);
            out.extend_from_slice(character.to_string().as_bytes());
            at += length;
            start = at;
        } else {
            at += if bytes[at] == b'\\' { 2 } else { 1 };
        }
    }
    unescape(&bytes[start..], &mut out);
    String::from_utf8_lossy(&out).into_owned()
}

/// The character and the length of the `\u00e9` or `\U000000e9` that `text` starts with.
fn unicode_escape(text: &str) -> Option<(char, usize)> {
    let length = match text.as_bytes() {
        [b'\\', b'u', ..] => 6,
        [b'\\', b'U', ..] => 10,
        _ => return None,
    };
    let number =
        text.get(2..length)?.chars().try_fold(0u32, |number, digit| Some(number * 16 + digit.to_digit(16)?))?;
    Some((char::from_u32(number)?, length))
}

/// Text as a literal.
pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// A name in quotes.
pub fn quoted_name(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// The tokens of each statement that has any, and whether the last was ended.
pub fn statements(sql: &str) -> (Vec<Vec<Token<'_>>>, bool) {
    let (mut all, mut current) = (vec![], Vec::<Token>::new());
    for token in tokens(sql) {
        let is_set = matches!(&current[..], [first, second, ..] if first.is("execute") && second.is("statement"));
        let closes_set = matches!(&current[..], [.., before, last] if before.is(";") && last.is("end"));
        if !token.is(";") || (is_set && !closes_set) {
            current.push(token);
        } else if !current.is_empty() {
            all.push(std::mem::take(&mut current));
        }
    }
    let is_ended = current.is_empty();
    all.extend((!is_ended).then_some(current));
    (all, is_ended)
}

/// The text from the first of some tokens to the last.
pub fn text_of<'a>(sql: &'a str, tokens: &[Token]) -> &'a str {
    tokens.first().zip(tokens.last()).map_or("", |(first, last)| &sql[first.start..last.end()])
}

/// The text of each statement in a script.
pub fn split(sql: &str) -> Vec<&str> {
    statements(sql).0.iter().map(|tokens| text_of(sql, tokens)).collect()
}

/// Whether every statement in a script has its semicolon.
pub fn is_complete(sql: &str) -> bool {
    statements(sql).1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn semicolons_in_quotes_comments_and_statement_sets_end_nothing() {
        let parts = [
            r#"SELECT ';''', E'\';', "a;""", `;`, $$;$$, $é$ $$; $é$ /* ; /* ; */ ; */ x"#,
            "EXECUTE STATEMENT SET BEGIN INSERT INTO t SELECT CASE WHEN a THEN 1 END; INSERT INTO u SELECT 1; END",
            "SELECT $1",
        ];
        assert_eq!(split(&parts.join("; -- ;\n;")), parts);
    }

    #[test]
    fn a_script_is_complete_at_its_last_semicolon() {
        for complete in ["", "-- x", "SELECT 1; /* x */"] {
            assert!(is_complete(complete), "{complete}");
        }
        for open in ["SELECT 1", "SELECT ';", "SELECT 1; /* ;", "SELECT E'\\", "EXECUTE STATEMENT SET BEGIN x;"] {
            assert!(!is_complete(open), "{open}");
        }
    }

    #[test]
    fn a_literal_has_unicode_escapes_and_copy_has_none() {
        assert_eq!(unescape_literal(r"\té\u00e9\U000000e9\\u00e9\u00"), "\tééé\\u00e9u00");
        let mut bytes = vec![];
        unescape(br"\u00e9", &mut bytes);
        assert_eq!(bytes, b"u00e9");
    }

    #[test]
    fn values_lose_their_quotes() {
        let values: Vec<_> = tokens(r#"Ab "C""d" 'e''f' E'\t\101\x42\\' $x$'$x$"#).map(|token| token.value()).collect();
        assert_eq!(values, ["ab", "C\"d", "e'f", "\tAB\\", "'"]);
    }
}
