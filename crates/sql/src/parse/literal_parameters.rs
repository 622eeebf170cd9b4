//! Parameters that stand where SQL takes only a literal: for a path, or for the value of an option or a setting.
//!
//! These are no expressions, so the binder never sees them. A statement that has any is parsed again with their values.

use sqlparser::tokenizer::{Token, TokenWithSpan};

use super::tokens::is_word;

/// Returns the indices of the parameters that follow `FROM` or `JOIN` as paths.
pub fn paths(tokens: &[TokenWithSpan]) -> Vec<usize> {
    const CALLS_WITH_FROM: [&str; 5] = ["extract", "overlay", "substr", "substring", "trim"];
    let mut found = vec![];
    // For each open bracket, this says whether a `FROM` directly inside it comes before an argument.
    let mut is_in_call = vec![];
    for (index, token) in tokens.iter().enumerate() {
        let follows = |back: usize, word: &str| is_word(tokens.get(index.wrapping_sub(back)), word);
        match token.token {
            Token::LParen => is_in_call.push(CALLS_WITH_FROM.iter().any(|name| follows(1, name))),
            Token::RParen => _ = is_in_call.pop(),
            Token::Placeholder(_) => {
                let is_operand = follows(2, "distinct") || is_in_call.last() == Some(&true);
                found.extend((follows(1, "join") || (follows(1, "from") && !is_operand)).then_some(index));
            }
            _ => {}
        }
    }
    found
}
