//! The error type, which holds a primary message, a location and hints.

use std::fmt::{self, Write};

use serde::{Deserialize, Serialize};

/// The result of anything that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Whose fault an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The SQL, a setting or an option is wrong.
    Query,
    /// The SQL is right, but Tailrace cannot run it.
    Unsupported,
    /// A row cannot be read, or an expression fails on it.
    Data,
    /// Reading or writing failed.
    Io,
    /// The user stopped the statement before it had a result.
    Interrupted,
    /// A bug in Tailrace.
    Internal,
}

/// The part of a script that an error is about. It becomes a quoted excerpt once the script's text is at hand.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Anchor {
    /// A line and a column, both counted from 1.
    At(u64, u64),
    /// The statement's first token with this text.
    Word(String),
}

/// A failure, with all that a user needs to mend it. `Display` prints the whole message.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    message: String,
    anchor: Option<Anchor>,
    place: Option<String>,
    /// The rendered excerpt, and the line, the first column and the width of what is underlined in it.
    excerpt: Option<(String, [u64; 3])>,
    hints: Vec<String>,
    sqlstate: Option<Box<str>>,
}

impl Error {
    /// Returns the kind of error, which says whose fault it is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Returns the primary message, without the location and the hints.
    pub fn message(&self) -> &str {
        &self.0.message
    }
}

/// These methods are for the engine's own crates, and are no part of the public API.
#[doc(hidden)]
impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Box::new(Details {
            kind,
            message,
            anchor: None,
            place: None,
            excerpt: None,
            hints: vec![],
            sqlstate: None,
        }))
    }

    pub fn query(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Query, message)
    }

    pub fn unsupported(what: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unsupported, format!("{what} is not supported"))
    }

    pub fn data(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Data, message)
    }

    pub fn io(action: impl fmt::Display, cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Io, format!("cannot {action}: {cause}"))
    }

    pub fn interrupted() -> Self {
        Self::new(ErrorKind::Interrupted, "interrupted")
    }

    pub fn internal(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Internal, format!("internal error: {cause}"))
            .hint("this is a bug in Tailrace; please report it with the query")
    }

    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.0.hints.push(hint.into());
        self
    }

    /// Passes the message, the location and the hints through `redact`, which removes what must not be shown.
    pub fn redacted(mut self, redact: impl Fn(&str) -> String) -> Self {
        let Details { message, place, hints, .. } = &mut *self.0;
        [message].into_iter().chain(place).chain(hints).for_each(|text| *text = redact(text));
        self
    }

    /// Adds a hint that names the candidate nearest to a misspelt `name`, or else lists the candidates if they are few.
    pub fn suggest<S: AsRef<str>>(self, name: &str, candidates: impl IntoIterator<Item = S>) -> Self {
        const MOST_LISTED: usize = 24;
        let candidates: Vec<String> = candidates.into_iter().map(|c| c.as_ref().to_owned()).collect();
        let distance = |c: &String| strsim::damerau_levenshtein(&c.to_lowercase(), &name.to_lowercase());
        match candidates.iter().min_by_key(|c| distance(c)) {
            Some(best) if distance(best) <= (name.len() / 3).max(2) => self.hint(format!("did you mean \"{best}\"?")),
            Some(_) if candidates.len() <= MOST_LISTED => self.hint(format!("choose from: {}", candidates.join(", "))),
            _ => self,
        }
    }

    /// Sets the location that the error is shown with, unless it has one already.
    pub fn at(mut self, place: impl Into<String>) -> Self {
        self.0.place.get_or_insert_with(|| place.into());
        self
    }

    /// Sets the part of the script that the error is about, unless it has one already.
    pub fn anchored(mut self, anchor: Anchor) -> Self {
        self.0.anchor.get_or_insert(anchor);
        self
    }

    /// Anchors the error at the statement's first token with this text, unless it has an anchor already.
    pub fn near(self, word: impl Into<String>) -> Self {
        self.anchored(Anchor::Word(word.into()))
    }

    /// Sets a SQLSTATE that is more specific than the one that the error's kind implies.
    pub fn coded(mut self, sqlstate: &str) -> Self {
        self.0.sqlstate = Some(sqlstate.into());
        self
    }

    pub fn sqlstate(&self) -> &str {
        self.0.sqlstate.as_deref().unwrap_or(match self.0.kind {
            ErrorKind::Query => "42000",
            ErrorKind::Unsupported => "0A000",
            ErrorKind::Data => "22000",
            ErrorKind::Io => "58030",
            ErrorKind::Interrupted => "57014",
            ErrorKind::Internal => "XX000",
        })
    }

    pub fn hints(&self) -> &[String] {
        &self.0.hints
    }

    pub fn place(&self) -> Option<&str> {
        self.0.place.as_deref()
    }

    pub fn anchor(&self) -> Option<&Anchor> {
        self.0.anchor.as_ref()
    }

    /// Returns the line, the column and the width of the text that the error underlines.
    pub fn span(&self) -> Option<[u64; 3]> {
        Some(self.0.excerpt.as_ref()?.1)
    }

    /// Quotes `text`, which is line `line` of `file`, and underlines `width` characters from `column`.
    pub fn quoting(mut self, file: &str, line: u64, column: u64, width: usize, text: &str) -> Self {
        const CONTEXT: usize = 70;
        let before = (column as usize).saturating_sub(1);
        let skipped = before.saturating_sub(CONTEXT);
        let shown = text.chars().skip(skipped).take(2 * CONTEXT);
        let shown: String = shown.map(|c| if c.is_control() { ' ' } else { c }).collect();
        let margin = " ".repeat(line.to_string().len());
        let marks = " ".repeat(before - skipped) + &"^".repeat(width.clamp(1, CONTEXT));
        self.0.excerpt =
            Some((format!(" {margin} |\n {line} | {shown}\n {margin} | {marks}"), [line, column, width as u64]));
        self.at(format!("{file}:{line}:{column}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", Printable(&self.0.message))?;
        if let Some(place) = &self.0.place {
            write!(f, "\n  --> {}", Printable(place))?;
        }
        if let Some((excerpt, _)) = &self.0.excerpt {
            write!(f, "\n{excerpt}")?;
        }
        self.0.hints.iter().try_for_each(|hint| write!(f, "\n  hint: {}", Printable(hint)))
    }
}

impl std::error::Error for Error {}

impl From<arrow::error::ArrowError> for Error {
    fn from(error: arrow::error::ArrowError) -> Self {
        match error {
            arrow::error::ArrowError::OffsetOverflowError(_) => {
                Self::data("one batch of a column has more than 2 GB of text")
                    .hint("keep less text in a window or an aggregate, such as its md5 or its start")
            }
            _ => Self::data(error.to_string()),
        }
    }
}

/// Text with its control characters escaped, so that a terminal shows them and does not obey them.
pub struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => write!(f, "{}", c.escape_unicode()),
            _ if c.is_control() => write!(f, "{}", c.escape_default()),
            _ => f.write_char(c),
        })
    }
}

/// Returns a user's value in double quotes, cut short if it is long.
pub fn quoted(value: &[u8]) -> String {
    const MOST_BYTES: usize = 80;
    let shown = String::from_utf8_lossy(&value[..value.len().min(MOST_BYTES)]);
    format!("\"{shown}{}\"", if value.len() > MOST_BYTES { "…" } else { "" })
}

/// Returns a count with its noun, such as `1 row` or `2 rows`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
