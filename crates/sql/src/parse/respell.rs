//! Respells the syntax that `sqlparser` has neither a node nor a hook for, as syntax that it has: some types, table
//! arguments, and some joins. Tokens keep their locations, so errors still point into the text as it was written.

use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Token, TokenWithSpan};
use tailrace_common::{Error, Result};

use super::tokens::{at as anchor, is_any_word, is_word, next_at_top};
use crate::syntax::{VERSIONED_SUBQUERY, WINDOW_FUNCTIONS};

const JOIN_KINDS: &str = "inner left right full outer";

/// Respells a script's tokens, which have no white space. Refuses, by name, what the parser would misread.
pub fn respell(tokens: &mut Vec<TokenWithSpan>) -> Result<()> {
    (0..tokens.len()).try_for_each(|at| refuse_misread(tokens, at))?;
    let mut at = 0;
    while at < tokens.len() {
        if ["for", "system_time", "as", "of"].iter().zip(at..).all(|(word, at)| is_word(tokens.get(at), word)) {
            versioned_table(tokens, at);
        }
        at += 1;
    }
    at = 0;
    while at < tokens.len() {
        let word = |offset: usize, words: &str| is_any_word(tokens.get(at + offset), words);
        let token = |offset: usize| tokens.get(at + offset).map_or(&Token::EOF, |token| &token.token);
        let is_name = |offset: usize| matches!(token(offset), Token::Word(_));
        if word(0, "with") && word(1, "local") && word(2, "time") {
            tokens.remove(at + 1);
        } else if word(0, "row") && is_name(2) && is_name(3) {
            if !word(2, "case not") && !word(3, "and or is in not like between then from as") {
                row_type(tokens, at);
            }
        } else if WINDOW_FUNCTIONS.iter().any(|name| word(0, name)) && *token(1) == Token::LParen {
            window_input(tokens, at + 1);
        } else if word(0, "for") && word(1, "update share key no") {
            locking_clause(tokens, at);
        } else if word(0, "asof") {
            asof_join(tokens, at);
        } else if word(0, "as") {
            // `MATERIALIZED` only tells PostgreSQL how to plan a `WITH` query, and changes no result.
            let last = 1 + usize::from(word(1, "not"));
            let has_query = word(last + 2, "select with values") || *token(last + 2) == Token::LParen;
            if word(last, "materialized") && *token(last + 1) == Token::LParen && has_query {
                tokens.drain(at + 1..=at + last);
            }
        } else if word(0, "before changes")
            || (word(0, "at") && !word(1, "time"))
            || (word(0, "top") && !matches!(token(1), Token::Number(..) | Token::LParen))
        {
            // The parser would take these names for the starts of other dialects' clauses.
            if let Token::Word(name) = &mut tokens[at].token {
                name.keyword = Keyword::NoKeyword;
            }
        }
        at += 1;
    }
    Ok(())
}

/// Respells `FOR NO KEY UPDATE` and `FOR KEY SHARE` as the locks that serve for them, and `OF a, b` as a clause for
/// each table.
fn locking_clause(tokens: &mut Vec<TokenWithSpan>, at: usize) {
    for weaker in [&["no", "key", "update"][..], &["key", "share"]] {
        if weaker.iter().zip(at + 1..).all(|(word, at)| is_word(tokens.get(at), word)) {
            tokens.drain(at + 1..at + weaker.len());
        }
    }
    let is_comma = tokens.get(at + 4).is_some_and(|token| token.token == Token::Comma);
    if is_any_word(tokens.get(at + 1), "update share") && is_word(tokens.get(at + 2), "of") && is_comma {
        let start = tokens[at..at + 3].to_vec();
        tokens.splice(at + 4..=at + 4, start);
    }
}

/// Refuses the syntax that starts at a token, if the parser would misread it or would only call it a syntax error.
fn refuse_misread(tokens: &[TokenWithSpan], at: usize) -> Result<()> {
    let token = &tokens[at];
    let Some(next) = tokens.get(at + 1) else { return Ok(()) };
    let refusal = if is_word(Some(token), "match_recognize") && next.token == Token::LParen {
        Error::unsupported("MATCH_RECOGNIZE")
            .hint("most patterns can be found with LAG: see \"Patterns\" in docs/streams.md")
    } else if is_word(Some(token), "global")
        && is_any_word(Some(next), "join inner left right full cross natural asof")
        && follows_operand(tokens, at)
    {
        Error::unsupported("GLOBAL JOIN")
    } else if is_word(Some(token), "between") && is_word(Some(next), "symmetric") && !is_word(tokens.get(at + 2), "and")
    {
        Error::unsupported("BETWEEN SYMMETRIC").hint("write BETWEEN least(a, b) AND greatest(a, b)")
    } else if matches!(token.token, Token::Number(..))
        && next.span.start == token.span.end
        && matches!(&next.token, Token::Word(word) if word.quote_style.is_none() && word.value.starts_with('_'))
    {
        // The parser would read `1_000` as 1 with the alias `_000`.
        Error::unsupported("_ in a number").hint("write only its digits")
    } else {
        return Ok(());
    };
    Err(refusal.anchored(anchor(token)))
}

/// Returns true if the token at `at` comes after a table or an expression, so that it cannot be a name.
fn follows_operand(tokens: &[TokenWithSpan], at: usize) -> bool {
    let Some(previous) = tokens[..at].last() else { return false };
    match previous.token {
        Token::Word(_) => !is_any_word(Some(previous), "and as between from join like not on or"),
        Token::RParen | Token::RBracket | Token::Number(..) | Token::SingleQuotedString(_) | Token::Placeholder(_) => {
            true
        }
        _ => false,
    }
}

fn is(tokens: &[TokenWithSpan], at: usize, token: Token) -> bool {
    tokens.get(at).is_some_and(|found| found.token == token)
}

/// Returns the index at which each argument starts, in the call whose `(` is at `open`, and then the index after its
/// `)`.
fn arguments(tokens: &[TokenWithSpan], open: usize) -> Option<Vec<usize>> {
    let mut starts = vec![open + 1];
    let mut depth = 0;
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

/// Respells the types `ROW<a INT>` and `ROW(a INT)` as `STRUCT<a INT>`.
fn row_type(tokens: &mut [TokenWithSpan], at: usize) {
    if let Some(end) = is(tokens, at + 1, Token::LParen).then(|| arguments(tokens, at + 1)?.pop()).flatten() {
        (tokens[at + 1].token, tokens[end - 1].token) = (Token::Lt, Token::Gt);
    }
    if is(tokens, at + 1, Token::Lt) {
        tokens[at].token = Token::make_keyword("STRUCT");
    }
}

/// Respells a window function's input, `[TABLE] x [PARTITION BY k]`, as `(SELECT * FROM x [GROUP BY k])`.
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

/// Respells an `ASOF` join whose keyword is at `at`.
///
/// The parser knows only Snowflake's `ASOF JOIN ... MATCH_CONDITION`, which is a left join. DuckDB's `ASOF [LEFT] JOIN`
/// is any join with a word before it, and the one such word that the parser's tree has a flag for is `GLOBAL`.
fn asof_join(tokens: &mut Vec<TokenWithSpan>, at: usize) {
    let is_kind = |token: &&TokenWithSpan| is_any_word(Some(token), JOIN_KINDS);
    let start = at - tokens[..at].iter().rev().take_while(is_kind).count();
    let join = at + 1 + tokens[at + 1..].iter().take_while(is_kind).count();
    if !is_word(tokens.get(join), "join") || !follows_operand(tokens, start) {
        return;
    }
    tokens[start..=at].rotate_right(1);
    let constraint = next_at_top(tokens, join + 1, &["on", "using", "match_condition", "join", "where"]);
    if !constraint.is_some_and(|constraint| is_word(tokens.get(constraint), "match_condition")) {
        tokens[start].token = Token::make_keyword("GLOBAL");
    } else if is_word(tokens.get(start + 1), "left") {
        tokens.drain(start + 1..join);
    }
}

/// Puts the `FOR SYSTEM_TIME AS OF time` at `at` where the parser expects it, which is right after a table's name.
///
/// An alias before the clause moves behind it. A subquery becomes the argument of a table named [`VERSIONED_SUBQUERY`].
fn versioned_table(tokens: &mut Vec<TokenWithSpan>, at: usize) {
    let after_name =
        |start: usize| (start + 1..).step_by(2).find(|at| !is(tokens, *at, Token::Period)).unwrap_or(start);
    let after_brackets =
        |open: usize| is(tokens, open, Token::LParen).then(|| arguments(tokens, open)?.pop()).flatten();
    let mut depth = 0;
    let before_table = (0..at).rfind(|index| {
        depth += i32::from(is(tokens, *index, Token::RParen)) - i32::from(is(tokens, *index, Token::LParen));
        depth < 0 || (depth == 0 && is_any_word(tokens.get(*index), "join from"))
    });
    let Some(table) = before_table.filter(|index| is_word(tokens.get(*index), "join")).map(|join| join + 1) else {
        return;
    };
    let subquery_end = after_brackets(table);
    let table_end = subquery_end.unwrap_or_else(|| after_name(table));
    let time_end =
        after_brackets(at + 4).or_else(|| after_brackets(after_name(at + 4))).unwrap_or_else(|| after_name(at + 4));
    if table_end > at || time_end > tokens.len() {
        return;
    }
    tokens[table_end..time_end].rotate_left(at - table_end);
    if subquery_end.is_some() {
        let clause = time_end - at;
        let end = table_end + clause;
        tokens[table..end].rotate_right(clause);
        insert(tokens, end, [Token::RParen]);
        insert(tokens, table + clause, [Token::RParen, Token::LParen]);
        insert(tokens, table + 4, [Token::LParen]);
        insert(tokens, table, [Token::make_word(VERSIONED_SUBQUERY, Some('"'))]);
    }
}
