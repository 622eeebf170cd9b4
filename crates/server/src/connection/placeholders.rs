//! What the text of a statement says about its `$1`s.

use arrow::datatypes::DataType;
use tailrace_common::types;

use crate::command::Query;
use crate::error::{ClientError, Result, code};
use crate::lexer::{self, Kind, Token};
use crate::values::{self, parameter};

/// The position of the parameter that a token is.
fn position(token: &Token) -> Option<usize> {
    token.text.strip_prefix('$').filter(|_| token.kind == Kind::Parameter)?.parse::<usize>().ok()?.checked_sub(1)
}

/// How many parameters a statement has.
pub fn count(sql: &str) -> Result<usize> {
    match lexer::tokens(sql).filter_map(|token| position(&token)).max().map_or(0, |last| last + 1) {
        count if count <= u16::MAX.into() => Ok(count),
        _ => Err(ClientError::new(code::LIMIT, format!("a statement has {} parameters at most", u16::MAX))),
    }
}

/// A query with a cast around each parameter whose type the client gave, so that it is described with those.
pub fn with_casts(query: &Query, declared: &[Option<u32>]) -> Query {
    let (mut sql, mut copied) = (String::new(), 0);
    for token in lexer::tokens(&query.sql) {
        if let Some(ty) = position(&token).and_then(|at| parameter::type_for((*declared.get(at)?)?)) {
            sql += &format!("{}CAST({} AS {})", &query.sql[copied..token.start], token.text, types::name(&ty));
            copied = token.end();
        }
    }
    Query { sql: sql + &query.sql[copied..], before: query.before.filter(|_| copied == 0), ..*query }
}

/// Gives a type to each parameter that has none and stands in a cast, a `LIMIT` or an `ANY`.
pub fn fill_types(sql: &str, known: &mut [Option<DataType>]) {
    let tokens: Vec<Token> = lexer::tokens(sql).collect();
    for (index, token) in tokens.iter().enumerate() {
        let Some(unknown @ None) = position(token).and_then(|at| known.get_mut(at)) else { continue };
        *unknown = match (&tokens[..index], &tokens[index + 1..]) {
            (_, [first, second, rest @ ..]) if first.is(":") && second.is(":") => type_at(rest),
            ([.., cast, open], [word, rest @ ..]) if cast.is("cast") && open.is("(") && word.is("as") => type_at(rest),
            ([.., word], _) if word.is("limit") || word.is("offset") => Some(DataType::Int64),
            // Its elements become literals, which take the type of what they are compared with.
            ([.., word, open], _) if (word.is("any") || word.is("all")) && open.is("(") => {
                Some(types::array_of(DataType::Utf8))
            }
            _ => None,
        };
    }
}

/// The type of PostgreSQL's that some tokens start with.
fn type_at(tokens: &[Token]) -> Option<DataType> {
    /// As in `timestamp with time zone[]`.
    const MOST_TOKENS: usize = 6;
    let named = |length: usize| {
        let words: Vec<String> = tokens.get(..length)?.iter().map(Token::value).collect();
        values::named(&words.join(" ").replace(" [ ]", "[]"))
    };
    (1..=MOST_TOKENS).rev().find_map(named).and_then(values::type_of)
}
