//! Respells what Flink writes and the parser does not know. Tokens keep their places in the text.

use datafusion_sql::sqlparser::tokenizer::{Token, TokenWithSpan};

/// The table functions that take a table as their first argument.
pub const WINDOW_FUNCTIONS: [&str; 5] = ["tumble", "hop", "cumulate", "session", "count_window"];

pub fn is_word(token: Option<&TokenWithSpan>, word: &str) -> bool {
    matches!(token.map(|token| &token.token), Some(Token::Word(found)) if found.quote_style.is_none() && found.value.eq_ignore_ascii_case(word))
}

fn is(tokens: &[TokenWithSpan], at: usize, token: Token) -> bool {
    tokens.get(at).is_some_and(|found| found.token == token)
}

/// Where each argument starts, in the call whose `(` is at `open`, then one past its `)`.
fn arguments(tokens: &[TokenWithSpan], open: usize) -> Option<Vec<usize>> {
    let (mut starts, mut depth) = (vec![open + 1], 0);
    for (at, token) in tokens.iter().enumerate().skip(open) {
        match token.token {
            Token::LParen | Token::LBracket => depth += 1,
            Token::RParen | Token::RBracket => depth -= 1,
            Token::Comma if depth == 1 => starts.push(at + 1),
            _ => {}
        }
        if depth == 0 {
            starts.push(at + 1);
            return Some(starts);
        }
    }
    None
}

/// `tokens` has no white space.
pub fn respell(mut tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    let mut at = 0;
    while at < tokens.len() {
        let word = |offset: usize, word: &str| is_word(tokens.get(at + offset), word);
        let any_word =
            |offset: usize| matches!(tokens.get(at + offset).map(|token| &token.token), Some(Token::Word(_)));
        let is_operator = ["and", "or", "is", "in", "not", "like", "between", "then", "from", "as"]
            .iter()
            .any(|operator| word(3, operator));
        if word(0, "with") && word(1, "local") && word(2, "time") {
            tokens.remove(at + 1);
        } else if word(0, "row") && any_word(2) && any_word(3) && !is_operator && !word(2, "case") && !word(2, "not") {
            row_type(&mut tokens, at);
        } else if WINDOW_FUNCTIONS.iter().any(|name| word(0, name)) && is(&tokens, at + 1, Token::LParen) {
            window_input(&mut tokens, at + 1);
        }
        at += 1;
    }
    tokens
}

/// `ROW<a INT>` and `ROW(a INT)` become `STRUCT<a INT>`.
fn row_type(tokens: &mut [TokenWithSpan], at: usize) {
    if let Some(end) = is(tokens, at + 1, Token::LParen).then(|| arguments(tokens, at + 1)?.pop()).flatten() {
        (tokens[at + 1].token, tokens[end - 1].token) = (Token::Lt, Token::Gt);
    }
    if is(tokens, at + 1, Token::Lt) {
        tokens[at].token = Token::make_keyword("STRUCT");
    }
}

/// A window function's input, `[TABLE] x`, becomes the expression `(SELECT * FROM x)`.
fn window_input(tokens: &mut Vec<TokenWithSpan>, open: usize) {
    let Some(starts) = arguments(tokens, open).filter(|starts| starts.len() > 2) else { return };
    if is_word(tokens.get(starts[1]), "interval") {
        // No time column follows, so this is not the table function.
        return;
    }
    let named =
        starts.iter().position(|start| is_word(tokens.get(*start), "data") && is(tokens, start + 1, Token::RArrow));
    let (start, mut end) = named.map_or((starts[0], starts[1] - 1), |index| {
        (starts[index] + 2, starts.get(index + 1).map_or(0, |next| next - 1))
    });
    if start >= end {
        return;
    }
    let is_call = is_word(tokens.get(start + 2), "tumble") || is_word(tokens.get(start + 2), "hop");
    if is_word(tokens.get(start), "table") && end > start + 1 && !is_call {
        tokens.remove(start);
        end -= 1;
    }
    let span = tokens[start].span;
    let made = |token| TokenWithSpan::new(token, span);
    tokens.insert(end, made(Token::RParen));
    tokens.splice(
        start..start,
        [Token::LParen, Token::make_keyword("SELECT"), Token::Mul, Token::make_keyword("FROM")].map(made),
    );
}
