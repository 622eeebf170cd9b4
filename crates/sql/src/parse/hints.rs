//! Checks optimiser hints, which are comments that start with `/*+`. A hint that could change a result is refused.

use sqlparser::tokenizer::{Location, Token, TokenWithSpan, Whitespace};
use tailrace_common::Error;

use super::tokens::at;

/// Flink's hints that only choose how a join is run. Tailrace chooses that itself, and the rows are the same.
const JOIN_HINTS: [&str; 6] = ["BROADCAST", "SHUFFLE_HASH", "SHUFFLE_MERGE", "NEST_LOOP", "MULTI_JOIN", "LOOKUP"];

/// Returns the location and the error of each hint that is refused, in order.
pub fn refused(tokens: &[TokenWithSpan]) -> Vec<(Location, Error)> {
    let refusal = |token: &TokenWithSpan| {
        let Token::Whitespace(Whitespace::MultiLineComment(comment)) = &token.token else { return None };
        Some((token.span.start, refusal(&comment.strip_prefix('+')?.to_uppercase())?.anchored(at(token))))
    };
    tokens.iter().filter_map(refusal).collect()
}

/// Returns the error for the first hint in a comment that cannot be honoured.
fn refusal(hints: &str) -> Option<Error> {
    let name = names(hints)
        .into_iter()
        .find(|name| !JOIN_HINTS.contains(name) || (*name == "LOOKUP" && hints.contains("RETRY")))?;
    Some(Error::unsupported(format!("the hint {name}")).hint(match name {
        "OPTIONS" => "give the options in the WITH clause of the table, or of a second table with the same source",
        "STATE_TTL" => "write SET state_ttl = '1 day' before the statement",
        "LOOKUP" => "a look-up is never tried again; remove the retry options",
        _ => "remove it, or remove the + to make it a comment",
    }))
}

/// Returns the words that stand outside brackets.
fn names(hints: &str) -> Vec<&str> {
    let mut names = vec![];
    let mut depth = 0usize;
    let mut is_quoted = false;
    for piece in hints.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_') {
        let word = piece.trim_end_matches(|c: char| !c.is_alphanumeric() && c != '_');
        names.extend((depth == 0 && !word.is_empty()).then_some(word));
        match &piece[word.len()..] {
            "'" => is_quoted = !is_quoted,
            "(" if !is_quoted => depth += 1,
            ")" if !is_quoted => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    names
}
