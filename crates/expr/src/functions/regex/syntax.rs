//! PostgreSQL's and Java's regular expressions, respelt for the `regex` crate where the same text means something else.

use std::iter::Peekable;
use std::str::Chars;

use tailrace_common::{Error, Result};

/// What PostgreSQL's flags ask for.
#[derive(Default)]
pub(super) struct Flags {
    pub is_global: bool,
    any_case: bool,
    /// Whether `.` and `[^x]` stop at a line's end.
    stops_at_lines: bool,
    /// Whether `^` and `$` match at each line's ends.
    anchors_at_lines: bool,
    is_literal: bool,
    is_expanded: bool,
}

impl Flags {
    pub fn new(letters: &str) -> Result<Flags> {
        let mut flags = Flags::default();
        flags.add(letters).map(|()| flags)
    }

    fn add(&mut self, letters: &str) -> Result<()> {
        for letter in letters.chars() {
            match letter {
                'g' => self.is_global = true,
                'i' | 'c' => self.any_case = letter == 'i',
                'n' | 'm' | 'p' | 'w' | 's' => {
                    self.stops_at_lines = matches!(letter, 'n' | 'm' | 'p');
                    self.anchors_at_lines = matches!(letter, 'n' | 'm' | 'w');
                }
                'x' | 't' => self.is_expanded = letter == 'x',
                'q' => self.is_literal = true,
                _ => {
                    let error = Error::query(format!("'{letter}' is no flag of a regular expression"));
                    return Err(error.hint("choose from: g, i, c, n, m, p, w, s, x, t, q").near(letters));
                }
            }
        }
        Ok(())
    }
}

/// Respells one of PostgreSQL's regular expressions for the `regex` crate.
pub(super) fn from_postgres(pattern: &str, flags: &str) -> Result<String> {
    let mut flags = Flags::new(flags)?;
    let embedded = pattern.strip_prefix("(?").and_then(|rest| rest.split_once(')'));
    let pattern = match embedded.filter(|(letters, _)| letters.bytes().all(|byte| byte.is_ascii_lowercase())) {
        Some((letters, rest)) if !flags.is_literal => flags.add(letters).map(|()| rest)?,
        _ => pattern,
    };
    let mut respelt = String::new();
    let modes = [(flags.any_case, "(?i)"), (!flags.stops_at_lines, "(?s)"), (flags.anchors_at_lines, "(?m)")];
    respelt.extend(modes.into_iter().filter_map(|(is_on, mode)| is_on.then_some(mode)));
    if flags.is_literal {
        return Ok(respelt + &regex_syntax::escape(pattern));
    }
    let mut rest = pattern.chars().peekable();
    while let Some(next) = rest.next() {
        match next {
            '\\' => postgres_escape(rest.next(), &mut respelt).map_err(|error| error.near(pattern))?,
            '[' => postgres_brackets(&mut rest, &flags, &mut respelt).map_err(|error| error.near(pattern))?,
            '{' if !rest.peek().is_some_and(char::is_ascii_digit) => respelt.push_str(r"\{"),
            '#' if flags.is_expanded => while rest.next_if(|c| *c != '\n').is_some() {},
            _ if flags.is_expanded && next.is_whitespace() => {}
            _ => respelt.push(next),
        }
    }
    Ok(respelt)
}

fn postgres_escape(escaped: Option<char>, respelt: &mut String) -> Result<()> {
    match escaped {
        Some('y') => respelt.push_str(r"\b"),
        Some('Y') => respelt.push_str(r"\B"),
        Some('m') => respelt.push_str(r"\b{start}"),
        Some('M') => respelt.push_str(r"\b{end}"),
        Some('Z') => respelt.push_str(r"\z"),
        Some('d') => respelt.push_str("[0-9]"),
        Some('D') => respelt.push_str("[^0-9]"),
        // To PostgreSQL these are a backspace and a backslash, which is never what their writer means.
        Some(letter @ ('b' | 'B')) => {
            return Err(Error::query(format!("bad regular expression: \\{letter} is no word boundary in PostgreSQL"))
                .hint(r"write \y for a word boundary, and \Y for any other place"));
        }
        Some(other) if !other.is_ascii_alphanumeric() => push_literal(other, respelt),
        other => respelt.extend(['\\'].into_iter().chain(other)),
    }
    Ok(())
}

fn push_literal(character: char, respelt: &mut String) {
    regex_syntax::escape_into(character.encode_utf8(&mut [0; 4]), respelt);
}

/// Respells what follows a `[`, up to its `]`. The `regex` crate would take `[`, `&&` and `~~` in there for operators,
/// and its named classes know only ASCII.
fn postgres_brackets(rest: &mut Peekable<Chars>, flags: &Flags, respelt: &mut String) -> Result<()> {
    respelt.push('[');
    if rest.next_if_eq(&'^').is_some() {
        respelt.push_str(if flags.stops_at_lines { r"^\n" } else { "^" });
    }
    if let Some(first) = rest.next_if(|c| matches!(c, ']' | '-')) {
        push_literal(first, respelt);
    }
    while let Some(next) = rest.next() {
        match next {
            ']' => {
                respelt.push(']');
                break;
            }
            '\\' => postgres_escape(rest.next(), respelt)?,
            '[' if let Some(kind) = rest.next_if(|c| matches!(c, ':' | '.' | '=')) => {
                let name: String = rest.by_ref().take_while(|c| *c != ']').collect();
                match name.strip_suffix(':').filter(|_| kind == ':') {
                    Some("alpha") => respelt.push_str(r"\p{Alphabetic}"),
                    Some("alnum") => respelt.push_str(r"\p{Alphabetic}0-9"),
                    Some("upper") => respelt.push_str(r"\p{Uppercase}"),
                    Some("lower") => respelt.push_str(r"\p{Lowercase}"),
                    Some("print") => respelt.push_str(r"\P{Control}"),
                    Some("word") => respelt.push_str(r"\w"),
                    Some(class) if regex_syntax::ast::ClassAsciiKind::from_name(class).is_some() => {
                        respelt.push_str(&format!("[:{class}:]"))
                    }
                    _ => return Err(Error::unsupported(format!("[{kind}{name}] in a regular expression"))),
                }
            }
            '-' if !matches!(rest.peek(), Some(']')) && !respelt.ends_with('-') => respelt.push('-'),
            _ => push_literal(next, respelt),
        }
    }
    Ok(())
}

/// Respells one of Java's regular expressions, whose classes such as `\w` know only ASCII, and whose `.` also stops at
/// a carriage return.
pub(super) fn from_java(pattern: &str) -> String {
    let mut respelt = String::from("(?R)");
    let mut rest = pattern.chars();
    while let Some(next) = rest.next() {
        match (next == '\\').then(|| rest.next()) {
            Some(Some('d')) => respelt.push_str("[0-9]"),
            Some(Some('D')) => respelt.push_str("[^0-9]"),
            Some(Some('w')) => respelt.push_str("[[:word:]]"),
            Some(Some('W')) => respelt.push_str("[[:^word:]]"),
            Some(Some('s')) => respelt.push_str("[[:space:]]"),
            Some(Some('S')) => respelt.push_str("[[:^space:]]"),
            Some(Some(other)) if !other.is_ascii_alphanumeric() => push_literal(other, &mut respelt),
            escaped => respelt.extend([next].into_iter().chain(escaped.flatten())),
        }
    }
    respelt
}
