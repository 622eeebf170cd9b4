//! Respells what Flink or PostgreSQL writes and the parser does not know. Tokens keep their places in the text.

use sqlparser::tokenizer::{Location, Token, TokenWithSpan};
use tailrace_common::error::Anchor;

use crate::syntax::{ASOF, VERSION, WINDOW_FUNCTIONS};

/// What stands for these three words, so that the parser ends the query before them.
pub const EMIT_ON_UPDATE: Token = Token::Char('\u{1}');

/// Returns the location after the character `c`, which stands at `here`, counted as the tokenizer counts.
pub fn location_after(here: Location, c: char) -> Location {
    if c == '\n' { Location::new(here.line + 1, 1) } else { Location::new(here.line, here.column + 1) }
}

/// Finds the byte offsets of locations in a text. They must be asked for in ascending order, so the text is walked once.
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
        } else if (word(0, "isnull") || word(0, "notnull")) && at > 0 && ends_operand(&tokens[at - 1]) {
            let words = if word(0, "isnull") { &["IS"][..] } else { &["IS", "NOT"] };
            tokens[at].token = Token::make_keyword("NULL");
            insert(&mut tokens, at, words.iter().map(|word| Token::make_keyword(word)));
        } else if word(0, "in") && is(&tokens, at + 1, Token::LParen) && is(&tokens, at + 2, Token::LParen) {
            in_list(&mut tokens, at + 1);
        } else if word(0, "emit") && word(1, "on") && word(2, "update") {
            tokens[at] = TokenWithSpan::new(EMIT_ON_UPDATE, tokens[at].span.union(&tokens[at + 2].span));
            tokens.drain(at + 1..at + 3);
        } else if word(0, "asof") && (1..=3).any(|offset| word(offset, "join")) {
            asof(&mut tokens, at);
        } else if word(0, "for") && word(1, "system_time") && word(2, "as") && word(3, "of") {
            version(&mut tokens, at);
        }
        at += 1;
    }
    tokens
}

/// Whether a token can be the last of an operand, so that a word after it is an operator and not a name.
fn ends_operand(token: &TokenWithSpan) -> bool {
    const BEFORE_NAMES: &str = "and as between by case column distinct else exists from having into join not on or select \
        set stream table then to update view when where with";
    match token.token {
        Token::Word(_) => !BEFORE_NAMES.split(' ').any(|word| is_word(Some(token), word)),
        Token::RParen | Token::RBracket | Token::Number(..) | Token::SingleQuotedString(_) => true,
        _ => false,
    }
}

/// The parser takes a list that starts with a subquery for that subquery alone. So `IN ((SELECT ...), b)` gets a call around it.
fn in_list(tokens: &mut Vec<TokenWithSpan>, open: usize) {
    let starts_query = ["select", "with"].iter().any(|word| is_word(tokens.get(open + 2), word));
    let end = starts_query.then(|| arguments(tokens, open + 1)?.pop()).flatten();
    if let Some(end) = end.filter(|end| is(tokens, *end, Token::Comma)) {
        insert(tokens, end, [Token::RParen]);
        insert(tokens, open + 1, [Token::make_word("coalesce", None), Token::LParen]);
    }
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

/// A window function's input, `[TABLE] x [PARTITION BY k]`, becomes `(SELECT * FROM x [GROUP BY k])`.
fn window_input(tokens: &mut Vec<TokenWithSpan>, open: usize) {
    let Some(starts) = arguments(tokens, open).filter(|starts| starts.len() > 2) else { return };
    if is_word(tokens.get(starts[1]), "interval") && !is_word(tokens.get(open - 1), "count_window") {
        // No time column follows, so this is not the table function.
        return;
    }
    let is_named = |index: usize| is(tokens, starts[index] + 1, Token::RArrow);
    let data = (0..starts.len() - 1).position(|index| is_word(tokens.get(starts[index]), "data") && is_named(index));
    let (start, mut after) = data.map_or((starts[0], 1), |index| (starts[index] + 2, index + 1));
    let partition = next_at_top(tokens, start, &["partition"]).filter(|at| *at < starts[after]);
    if let Some(at) = partition {
        // The keys go on to the time and the gap, or to the numbers, or to a named argument.
        let is_count = is_word(tokens.get(open - 1), "count_window");
        let is_key = |index: usize| match is_count {
            true => !matches!(tokens[starts[index]].token, Token::Number(..) | Token::Minus),
            false => {
                index + 3 < starts.len()
                    || starts[index..starts.len() - 1].iter().any(|at| is(tokens, at + 1, Token::RArrow))
            }
        };
        let is_time = |index: usize| is_word(tokens.get(starts[index]), "descriptor");
        after = (after..starts.len() - 1)
            .find(|index| is_named(*index) || is_time(*index) || !is_key(*index))
            .unwrap_or(starts.len() - 1);
        tokens[at].token = Token::make_keyword("GROUP");
    }
    let mut end = starts[after] - 1;
    if start >= end {
        return;
    }
    let is_call = WINDOW_FUNCTIONS.iter().any(|name| is_word(tokens.get(start + 2), name))
        && is(tokens, start + 3, Token::LParen);
    if is_word(tokens.get(start), "table") && end > start + 1 && !is_call {
        tokens.remove(start);
        end -= 1;
    }
    insert(tokens, end, [Token::RParen]);
    insert(tokens, start, [Token::LParen, Token::make_keyword("SELECT"), Token::Mul, Token::make_keyword("FROM")]);
}

fn insert(tokens: &mut Vec<TokenWithSpan>, at: usize, added: impl IntoIterator<Item = Token>) {
    let span = tokens[at.min(tokens.len() - 1)].span;
    tokens.splice(at..at, added.into_iter().map(|token| TokenWithSpan::new(token, span)));
}

/// The next of these words outside brackets, within the brackets and the statement that `from` is in.
fn next_at_top(tokens: &[TokenWithSpan], from: usize, words: &[&str]) -> Option<usize> {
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

fn marker(name: &str, args: Vec<Token>) -> Vec<Token> {
    [vec![Token::make_word(name, Some('"')), Token::LParen], args, vec![Token::RParen, Token::make_keyword("AND")]]
        .concat()
}

/// DuckDB's and Snowflake's `ASOF` joins become plain ones with a mark in their condition.
fn asof(tokens: &mut Vec<TokenWithSpan>, at: usize) {
    let join = next_at_top(tokens, at, &["join"]).unwrap_or(at);
    let found = next_at_top(tokens, join + 1, &["on", "using", "match_condition", "join", "where"]);
    let Some(word) = found.filter(|word| !is_word(tokens.get(*word), "join") && !is_word(tokens.get(*word), "where"))
    else {
        return;
    };
    if is_word(tokens.get(word), "using") {
        insert(tokens, (word + 2).min(tokens.len()), [Token::make_word(ASOF, Some('"')), Token::Comma]);
    } else if is_word(tokens.get(word), "on") {
        insert(tokens, word + 1, marker(ASOF, vec![]));
    } else if let Some(after) = arguments(tokens, word + 1).and_then(|mut starts| starts.pop()) {
        if is_word(tokens.get(after), "on") {
            tokens[after].token = Token::make_keyword("AND");
        }
        tokens[word].token = Token::make_keyword("ON");
        insert(tokens, word + 1, marker(ASOF, vec![]));
        // Snowflake's keeps the rows with no match.
        if join == at + 1 && !is_word(tokens.get(at.wrapping_sub(1)), "left") {
            insert(tokens, join, [Token::make_keyword("LEFT")]);
        }
    }
    tokens.remove(at);
}

/// `FOR SYSTEM_TIME AS OF time [AS] alias ON` becomes `[AS] alias ON version(time) AND`.
fn version(tokens: &mut Vec<TokenWithSpan>, at: usize) {
    let mut end = at + 5;
    while is(tokens, end, Token::Period) {
        end += 2;
    }
    end += if is(tokens, end, Token::LParen) && is(tokens, end + 1, Token::RParen) { 2 } else { 0 };
    if let Some(on) = next_at_top(tokens, end, &["on"]).filter(|on| *on <= end + 2) {
        let time = tokens[at + 4..end].iter().map(|token| token.token.clone()).collect();
        insert(tokens, on + 1, marker(VERSION, time));
        tokens.drain(at..end);
    }
}
