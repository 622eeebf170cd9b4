//! Questions about SQL text that its tokens answer. The text need not parse.

use sqlparser::dialect::GenericDialect;
use sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer};

use super::tokens::{Offsets, is_word};

/// Returns the tokens of some text without white space and comments, and true if all of the text could be read. It
/// cannot if a quote or a comment is left open.
fn tokenize(sql: &str) -> (Vec<TokenWithSpan>, bool) {
    let mut tokens = vec![];
    let is_whole = Tokenizer::new(&GenericDialect, sql).tokenize_with_location_into_buf(&mut tokens).is_ok();
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    (tokens, is_whole)
}

/// Returns the text of each statement that a semicolon ends, and that of a last statement that none ends.
fn statements(sql: &str) -> (Vec<&str>, Option<&str>) {
    let (tokens, is_whole) = tokenize(sql);
    let mut offsets = Offsets::new(sql);
    let mut ended = vec![];
    let mut first = 0;
    for (index, token) in tokens.iter().enumerate().filter(|(_, token)| token.token == Token::SemiColon) {
        let statement = &tokens[first..index];
        let is_set = is_word(statement.first(), "execute") && is_word(statement.get(1), "statement");
        let closes_set =
            matches!(statement, [.., before, last] if before.token == Token::SemiColon && is_word(Some(last), "end"));
        if is_set && !closes_set {
            continue;
        }
        if let Some(start) = statement.first() {
            ended.push(&sql[offsets.of(start.span.start)..offsets.of(token.span.start)]);
        }
        first = index + 1;
    }
    let after_last = || tokens.last().map_or(Location::new(1, 1), |token| token.span.end);
    let rest = tokens.get(first).map(|token| token.span.start).or_else(|| (!is_whole).then(after_last));
    (ended, rest.map(|start| &sql[offsets.of(start)..]))
}

/// Returns the text of each statement in a script.
pub fn split(sql: &str) -> Vec<&str> {
    let (ended, rest) = statements(sql);
    ended.into_iter().chain(rest).map(str::trim).collect()
}

/// Returns true if every statement in a script has its semicolon.
pub fn is_complete(sql: &str) -> bool {
    statements(sql).1.is_none()
}

/// Returns the query in a `CREATE VIEW` or a `CREATE MATERIALIZED VIEW`.
pub fn view_query(sql: &str) -> &str {
    let (tokens, _) = tokenize(sql);
    let keyword = tokens.iter().find(|token| is_word(tokens.first(), "create") && is_word(Some(token), "as"));
    sql[keyword.map_or(0, |token| Offsets::new(sql).of(token.span.end))..].trim()
}

/// Returns the last part of a name as SQL writes it, such as `public."Sales"`, without its quotes.
pub fn unqualified_name(written: &str) -> Option<String> {
    match tokenize(written).0.pop()?.token {
        Token::Word(word) => Some(word.value),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn semicolons_in_quotes_comments_and_statement_sets_end_nothing() {
        let parts = [
            r#"SELECT ';''', E'\';', "a;""", `;`, $$;$$, $é$ $$; $é$ /* ; /* ; */ ; */ x"#,
            "EXECUTE STATEMENT SET BEGIN INSERT INTO t SELECT CASE WHEN a THEN 1 END; INSERT INTO u SELECT 1; END",
            "SELECT $1",
            "SELECT 'open; SELECT 2",
        ];
        assert_eq!(split(&parts.join("; -- ;\n;")), parts);
    }

    #[test]
    fn a_script_is_complete_at_its_last_semicolon() {
        for complete in ["", "-- x", "SELECT 1; /* x */"] {
            assert!(is_complete(complete), "{complete}");
        }
        for open in ["SELECT 1", "SELECT ';", "SELECT 1; /* ;", "SELECT E'\\", "EXECUTE STATEMENT SET BEGIN x;"] {
            assert!(!is_complete(open), "{open}");
        }
    }
}
