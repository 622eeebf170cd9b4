//! Finds the passwords and keys that a script spells out, so that no message, table or file gets them.

use datafusion_sql::sqlparser::keywords::Keyword;
use datafusion_sql::sqlparser::tokenizer::{Location, Span, Token, TokenWithSpan};

use crate::tokens::place_after;

/// Whether an option's value is a secret, and not only the name of a variable that holds one.
fn is_secret(name: &str, value: &str) -> bool {
    let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
    let secret = match value.split_once("password") {
        _ if !(name.starts_with("properties.") || name.starts_with("s3.") || name.contains("confluent.")) => None,
        Some((_, rest)) if has(&["jaas"]) => Some(rest.trim_start_matches([' ', '=', '"', '\''])),
        _ if has(&["user-info"]) => Some(value.split_once(':').map_or(value, |(_, password)| password)),
        _ if has(&["password", "secret", "access-key", "key.pem", "keystore.key", "jaas"]) => Some(value),
        _ => password_in(value),
    };
    secret.is_some_and(|secret| !secret.starts_with("{{"))
}

/// The same of the options whose names could as well be those of columns.
fn is_plain_secret(name: &str, value: &str) -> bool {
    let secret = match name.strip_prefix("headers.") {
        Some(header) => {
            ["auth", "key", "token", "secret", "cookie"].iter().any(|word| header.contains(word)).then_some(value)
        }
        None if name == "url" => value.split_once("password=").map(|(_, rest)| rest).or(password_in(value)),
        None => (name == "password").then_some(value),
    };
    secret.is_some_and(|secret| !secret.contains("{{"))
}

fn password_in(url: &str) -> Option<&str> {
    url.split_once("://")?.1.split_once('@')?.0.rsplit(':').next()
}

/// Whether text that could not be read as SQL may have one.
pub fn may_be_in(text: &str) -> bool {
    ["properties.", "s3.", "confluent.", "jdbc", "webhook"].iter().any(|start| text.to_lowercase().contains(start))
}

/// Where the secrets are, in order.
pub fn find(tokens: &[TokenWithSpan]) -> Vec<Span> {
    const MOST_NAME_TOKENS: usize = 16;
    let mut is_in_options = false;
    let secret = |(index, token): (usize, &TokenWithSpan)| {
        if matches!(token.token, Token::LParen | Token::RParen) {
            let is_with =
                |own: &TokenWithSpan| matches!(&own.token, Token::Word(word) if word.keyword == Keyword::WITH);
            is_in_options = token.token == Token::LParen && tokens[..index].last().is_some_and(is_with);
        }
        let value = match &token.token {
            Token::SingleQuotedString(value) | Token::Number(value, _) => value,
            Token::Word(word) => &word.value,
            _ => return None,
        };
        let before = tokens[..index].split_last().filter(|(last, _)| last.token == Token::Eq)?.1;
        let name = before.iter().rev().take(MOST_NAME_TOKENS).map_while(|own| match &own.token {
            Token::SingleQuotedString(text) => Some(text.to_lowercase()),
            Token::Word(word) => Some(word.value.to_lowercase()),
            Token::Period | Token::Minus => Some(own.to_string()),
            _ => None,
        });
        let name: String = Vec::from_iter(name).into_iter().rev().collect();
        (is_secret(&name, value) || (is_in_options && is_plain_secret(&name, value))).then_some(token.span)
    };
    tokens.iter().enumerate().filter_map(secret).collect()
}

/// The text with each secret as stars in quotes. Every other character keeps its line and its column.
pub fn hide(text: &str, secrets: &[Span]) -> String {
    let (mut here, mut secrets) = (Location::new(1, 1), secrets.iter().peekable());
    let hide = |c: char| {
        let next = place_after(here, c);
        secrets.next_if(|secret| secret.end <= here);
        let shown = match secrets.peek().filter(|secret| secret.start <= here && c != '\n') {
            Some(secret) if secret.start == here || secret.end == next => '\'',
            Some(_) => '*',
            None => c,
        };
        here = next;
        shown
    };
    text.chars().map(hide).collect()
}
