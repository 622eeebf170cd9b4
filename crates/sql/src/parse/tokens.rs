//! Helpers for looking at tokens and their locations.

use sqlparser::tokenizer::{Location, Token, TokenWithSpan};
use tailrace_common::error::Anchor;

/// Returns the location after the character `c`, which stands at `here`, counted as the tokenizer counts.
pub fn location_after(here: Location, c: char) -> Location {
    if c == '\n' { Location::new(here.line + 1, 1) } else { Location::new(here.line, here.column + 1) }
}

/// Finds the byte offsets of locations in a text. They must be asked for in ascending order, so the text is walked
/// once.
pub struct Offsets<'a> {
    text: &'a str,
    offset: usize,
    location: Location,
}

impl<'a> Offsets<'a> {
    pub fn new(text: &'a str) -> Offsets<'a> {
        Offsets { text, offset: 0, location: Location::new(1, 1) }
    }

    pub fn of(&mut self, location: Location) -> usize {
        while let Some(next) = self.text[self.offset..].chars().next().filter(|_| self.location < location) {
            self.location = location_after(self.location, next);
            self.offset += next.len_utf8();
        }
        self.offset
    }
}

/// Returns the anchor for an error about a token.
pub fn at(token: &TokenWithSpan) -> Anchor {
    Anchor::At(token.span.start.line, token.span.start.column)
}

/// Returns true if a token is this word, without quotes and in any letter case.
pub fn is_word(token: Option<&TokenWithSpan>, word: &str) -> bool {
    matches!(token.map(|token| &token.token), Some(Token::Word(found)) if found.quote_style.is_none() && found.value.eq_ignore_ascii_case(word))
}

/// Returns true if a token is one of some words, which have spaces between them.
pub fn is_any_word(token: Option<&TokenWithSpan>, words: &str) -> bool {
    words.split(' ').any(|word| is_word(token, word))
}

/// Finds the next of these words from the index `from` on. It skips brackets, and stops where the brackets or the
/// statement around `from` end.
pub fn next_at_top(tokens: &[TokenWithSpan], from: usize, words: &[&str]) -> Option<usize> {
    let mut depth = 0;
    for (at, token) in tokens.iter().enumerate().skip(from) {
        match token.token {
            Token::LParen => depth += 1,
            Token::RParen | Token::SemiColon if depth == 0 => break,
            Token::RParen => depth -= 1,
            _ if depth == 0 && words.iter().any(|word| is_word(Some(token), word)) => return Some(at),
            _ => {}
        }
    }
    None
}
