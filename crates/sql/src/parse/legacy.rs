//! Parses a statement that was stored under revision 0 of SQL's rules, which had another precedence of operators.

use sqlparser::tokenizer::{Token, TokenWithSpan};
use tailrace_common::Result;

use super::dialect::SqlDialect;
use super::parser::StatementParser;
use super::tokens::is_word;
use crate::statement::Statement;

/// Parses the tokens of one statement.
pub fn parse(mut tokens: Vec<TokenWithSpan>) -> Result<Statement> {
    // Revision 0 read `'\x00'::bytea` as `X'00'::bytea`, which shows in the name of a result with no alias.
    for at in 2..tokens.len() {
        if is_word(tokens.get(at), "bytea")
            && tokens[at - 1].token == Token::DoubleColon
            && let Token::SingleQuotedString(text) = &tokens[at - 2].token
            && let Some(digits) = text.strip_prefix("\\x")
        {
            tokens[at - 2].token = Token::HexStringLiteral(digits.into());
        }
    }
    StatementParser::in_dialect(&SqlDialect { is_legacy: true }, tokens).statement()
}
