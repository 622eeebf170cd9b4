//! Limits on how deeply SQL nests, which keep the parser and the binder within their stack.

use sqlparser::tokenizer::{Token, TokenWithSpan};
use tailrace_common::{Error, Result};

use super::tokens::{at, is_word};

/// How deeply brackets and subqueries may nest.
pub const MAX_NESTING: usize = 100;
/// The most operators that may be chained in an expression, and the most set operations and joins in a statement.
pub const MAX_CHAIN: usize = 1000;

/// Refuses a script whose brackets nest too deeply, or that chains too many set operations and joins.
pub fn check_nesting(tokens: &[TokenWithSpan]) -> Result<()> {
    let mut depth = 0usize;
    let mut chained = 0;
    let mut brackets = 0;
    for token in tokens {
        // Each pair in `INT[][]` or `INT[2][2]` is a level of the type.
        brackets = match token.token {
            Token::LBracket => brackets + 1,
            Token::RBracket | Token::Number(..) => brackets,
            _ => 0,
        };
        match token.token {
            Token::LParen | Token::LBracket => depth += 1,
            Token::RParen | Token::RBracket => depth = depth.saturating_sub(1),
            Token::SemiColon => chained = 0,
            _ => {
                chained +=
                    usize::from(["union", "except", "intersect", "join"].iter().any(|word| is_word(Some(token), word)))
            }
        }
        if depth.max(brackets) > MAX_NESTING {
            return Err(too_deep().anchored(at(token)));
        }
        if chained > MAX_CHAIN {
            return Err(Error::query(format!(
                "a statement has more than {MAX_CHAIN} unions and joins, which is the limit"
            ))
            .anchored(at(token)));
        }
    }
    Ok(())
}

/// Returns the error for SQL that nests too deeply.
pub fn too_deep() -> Error {
    Error::query(format!("the SQL nests more than {MAX_NESTING} levels deep, which is the limit"))
}
