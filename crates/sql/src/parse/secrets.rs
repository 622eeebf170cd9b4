//! Finds the passwords and keys that a script spells out, so that no message, table or file gets them.
//!
//! This works on tokens, since a statement that cannot be parsed must not be quoted with its secrets either.

use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Location, Span, Token, TokenWithSpan, Whitespace};

use super::tokens::{is_word, location_after};

/// An option whose name has one of these holds a secret.
const SECRET_WORDS: [&str; 13] = [
    "password",
    "passwd",
    "passphrase",
    "secret",
    "token",
    "credentials",
    "authorization",
    "userinfo",
    "accesskey",
    "accountkey",
    "apikey",
    "privatekey",
    "oauthbearerconfig",
];
/// The HTTP headers that only describe a request's body or its answer. Any other header may hold a secret.
const PUBLIC_HEADERS: [&str; 2] = ["content-type", "accept"];
/// The parameters of a PostgreSQL URL that hold no secret. Any other parameter of any URL may hold one.
const PUBLIC_PARAMETERS: [&str; 6] = ["user", "ssl", "sslmode", "sslrootcert", "currentSchema", "ApplicationName"];

/// Returns true if a Kafka or S3 option's value is a secret, and not just the name of a variable that holds one.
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

/// Is like [`is_secret`], for options such as `password` whose names a column could have too.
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

/// Returns a value without its `{{ NAME }}` variables.
fn written_out(value: &str) -> String {
    let mut parts = value.split("{{");
    let first = parts.next().unwrap_or_default();
    [first].into_iter().chain(parts.map(|part| part.split_once("}}").map_or(part, |(_, rest)| rest))).collect()
}

/// Returns true if the user part, the query or the fragment of a URL spells out what may be a secret.
fn is_in_url(url: &str) -> bool {
    let Some((scheme, rest)) = url.split_once("://") else { return false };
    let user = rest.rsplit_once('@').map(|(user, _)| user);
    // The key of an object may have any character, and `?` is a pattern there.
    if scheme.starts_with("s3") {
        return user
            .is_some_and(|user| user.split('/').next().is_some_and(|start| start == user || start.contains(':')));
    }
    let password = user.map(|user| user.split_once(':').map_or(user, |(_, password)| password));
    let is_secret = |parameter: &str| match parameter.split_once('=') {
        Some((name, _)) if scheme.contains("postgres") && PUBLIC_PARAMETERS.contains(&name) => false,
        pair => !written_out(pair.map_or(parameter, |(_, value)| value)).is_empty(),
    };
    password.is_some_and(|password| !written_out(password).is_empty())
        || rest.split_once(['?', '#']).is_some_and(|(_, query)| query.split(['&', '#']).any(is_secret))
}

/// Returns true if the option with this lower-case name holds a secret.
fn names_secret(name: &str) -> bool {
    let letters = name.replace(['.', '-', '_'], "");
    match name.strip_prefix("headers.") {
        Some(header) => !PUBLIC_HEADERS.contains(&header),
        // These options only say where a secret can be found.
        None if ["source", "location", "provider", "url"].iter().any(|end| letters.ends_with(end)) => false,
        None => SECRET_WORDS.iter().any(|word| letters.contains(word)),
    }
}

/// Returns true if the value of an option in a list spells out what may be a secret.
fn is_listed_secret(name: &str, value: &str) -> bool {
    let is_spelt_out = match value.contains("{{") {
        _ if name.contains("userinfo") || name.contains("user-info") => {
            !written_out(value.split_once(':').map_or(value, |(_, password)| password)).is_empty()
        }
        // A word such as `Bearer` or `session=` may stand before a variable.
        true => !written_out(value).trim().trim_end_matches('=').chars().all(|c| c.is_ascii_alphabetic()),
        false => true,
    };
    let is_login = |setting: &str| {
        setting.split_once('=').is_some_and(|(name, value)| {
            names_secret(&name.to_lowercase()) && !value.trim_start_matches(['"', '\'']).starts_with("{{")
        })
    };
    (names_secret(name) && is_spelt_out)
        || is_in_url(value)
        || (name.contains("jaas") && value.split_whitespace().any(is_login))
}

/// Returns an option's value without its secrets. The value's variables must have been filled in.
pub fn public_part(name: &str, value: &str) -> String {
    let name = name.to_lowercase();
    match value.split_once("://") {
        _ if names_secret(&name) || name.contains("jaas") || (is_secret(&name, value) && !is_in_url(value)) => {
            String::new()
        }
        Some((scheme, rest)) if is_in_url(value) || !scheme.starts_with("s3") => {
            let address = rest.rsplit('@').next().and_then(|rest| rest.split(['?', '#']).next());
            format!("{scheme}://{}", address.unwrap_or_default())
        }
        _ => value.into(),
    }
}

/// Returns true if text that could not be split into tokens may hold a secret.
pub fn may_be_in(text: &str) -> bool {
    let text = text.to_lowercase();
    let signs = ["properties.", "s3.", "confluent.", "jdbc", "webhook", "headers.", "://"];
    signs.iter().chain(&SECRET_WORDS).any(|sign| text.contains(sign))
}

/// Returns the spans of the tokens that are secrets, in order.
pub fn find(tokens: &[TokenWithSpan]) -> Vec<Span> {
    let mut spans = find_assigned(tokens);
    for (index, token) in tokens.iter().enumerate() {
        let previous = tokens[..index].last();
        let starts_list = match previous.map(|previous| &previous.token) {
            None | Some(Token::SemiColon) => is_word(Some(token), "set"),
            Some(Token::SingleQuotedString(_)) => token.token == Token::LParen,
            _ => token.token == Token::LParen && is_word(previous, "with"),
        };
        if matches!(&token.token, Token::SingleQuotedString(path) if is_in_url(path)) && precedes_path(&tokens[..index])
        {
            spans.push(token.span);
        }
        if starts_list {
            let is_end =
                |token: &TokenWithSpan| matches!(token.token, Token::LParen | Token::RParen | Token::SemiColon);
            let list = tokens[index + 1..].split(is_end).next().unwrap_or_default();
            spans.extend(list.split(|token| token.token == Token::Comma).flat_map(secrets_of_option));
        }
    }
    spans.sort();
    spans.dedup();
    spans
}

/// Returns true if a string that follows `tokens` is the path of a file that is read or written.
fn precedes_path(tokens: &[TokenWithSpan]) -> bool {
    let is_any = |token: Option<&TokenWithSpan>, words: &[&str]| words.iter().any(|word| is_word(token, word));
    let mut before = tokens.iter().rev();
    let mut depth = 0;
    if !is_any(before.next(), &["from", "join", "to"]) || is_any(before.clone().next(), &["distinct", "similar"]) {
        return false;
    }
    let opens = |token: &&TokenWithSpan| {
        depth += i32::from(token.token == Token::RParen) - i32::from(token.token == Token::LParen);
        depth < 0 || token.token == Token::SemiColon
    };
    before.find(opens);
    !is_any(before.next(), &["substring", "trim", "overlay"])
}

/// Replaces each of `values` in a message with stars, and removes the user and the query from any URL that has a
/// secret.
pub fn redact(message: &str, values: &[String]) -> String {
    // A shorter value is as likely to be a part of the message's own words.
    const LEAST_BYTES: usize = 6;
    let values = values.iter().filter(|value| value.len() >= LEAST_BYTES);
    let message = values.fold(message.to_owned(), |message, value| message.replace(value, "***"));
    let redact = |piece: &str| {
        let word = piece.trim_end_matches([' ', '\'', '"']);
        if is_in_url(word) { public_part("", word) + &piece[word.len()..] } else { piece.into() }
    };
    message.split_inclusive([' ', '\'', '"']).map(redact).collect()
}

/// Returns a token's text without its quotes.
pub fn text_of(token: &TokenWithSpan) -> String {
    match &token.token {
        Token::SingleQuotedString(text) => text.clone(),
        Token::Word(word) => word.value.clone(),
        other => other.to_string(),
    }
}

/// Returns the spans of an option's value if that is a secret. An option is `name = value`, `name TO value` or `name
/// value`.
fn secrets_of_option(tokens: &[TokenWithSpan]) -> Vec<Span> {
    let joints =
        tokens.iter().skip(1).step_by(2).take_while(|token| matches!(token.token, Token::Period | Token::Minus));
    let (name, rest) = tokens.split_at(tokens.len().min(2 * joints.count() + 1));
    let is_assigned = rest.first().is_some_and(|token| token.token == Token::Eq) || is_word(rest.first(), "to");
    let value = &rest[usize::from(is_assigned)..];
    let [name, text] = [name, value].map(|tokens| String::from_iter(tokens.iter().map(text_of)));
    value.iter().filter(|_| is_listed_secret(&name.to_lowercase(), &text)).map(|token| token.span).collect()
}

/// Returns the spans of the secrets that are assigned with `=` to well-known options. The first release found only
/// these.
pub fn find_assigned(tokens: &[TokenWithSpan]) -> Vec<Span> {
    const MAX_NAME_TOKENS: usize = 16;
    let mut is_in_options = false;
    let secret = |(index, token): (usize, &TokenWithSpan)| {
        if matches!(token.token, Token::LParen | Token::RParen) {
            let is_with =
                |token: &TokenWithSpan| matches!(&token.token, Token::Word(word) if word.keyword == Keyword::WITH);
            is_in_options = token.token == Token::LParen && tokens[..index].last().is_some_and(is_with);
        }
        let value = match &token.token {
            Token::SingleQuotedString(value) | Token::Number(value, _) => value,
            Token::Word(word) => &word.value,
            _ => return None,
        };
        let before = tokens[..index].split_last().filter(|(last, _)| last.token == Token::Eq)?.1;
        let name = before.iter().rev().take(MAX_NAME_TOKENS).map_while(|part| match &part.token {
            Token::SingleQuotedString(text) => Some(text.to_lowercase()),
            Token::Word(word) => Some(word.value.to_lowercase()),
            Token::Period | Token::Minus => Some(part.to_string()),
            _ => None,
        });
        let name: String = Vec::from_iter(name).into_iter().rev().collect();
        (is_secret(&name, value) || (is_in_options && is_plain_secret(&name, value))).then_some(token.span)
    };
    tokens.iter().enumerate().filter_map(secret).collect()
}

/// Replaces comments with blanks, since a comment may hold a secret. Every other character keeps its line and its
/// column.
pub fn blank_comments(text: &str, tokens: &[TokenWithSpan]) -> String {
    let is_comment = |token: &&TokenWithSpan| {
        matches!(token.token, Token::Whitespace(Whitespace::SingleLineComment { .. } | Whitespace::MultiLineComment(_)))
    };
    let mut here = Location::new(1, 1);
    let mut comments = tokens.iter().filter(is_comment).peekable();
    let blank = |c: char| {
        comments.next_if(|comment| comment.span.end <= here);
        let is_blanked = comments.peek().is_some_and(|comment| comment.span.start <= here) && !"\r\n".contains(c);
        here = location_after(here, c);
        if is_blanked { ' ' } else { c }
    };
    text.chars().map(blank).collect()
}

/// Replaces each secret with stars in quotes. Every other character keeps its line and its column.
pub fn hide(text: &str, secrets: &[Span]) -> String {
    let mut here = Location::new(1, 1);
    let mut secrets = secrets.iter().peekable();
    let hide = |c: char| {
        let next = location_after(here, c);
        secrets.next_if(|secret| secret.end <= here);
        let shown = match secrets.peek().filter(|secret| secret.start <= here && c != '\n') {
            Some(secret) if (secret.start == here) != (secret.end == next) => '\'',
            Some(_) => '*',
            None => c,
        };
        here = next;
        shown
    };
    text.chars().map(hide).collect()
}
