//! The dialect in which `sqlparser` reads queries and expressions. It is the generic one, with PostgreSQL's precedence
//! of operators, fewer reserved words, and some forms that the generic one lacks.

use std::any::TypeId;

use sqlparser::ast::{Expr, TrimWhereField};
use sqlparser::dialect::{Dialect, GenericDialect, Precedence};
use sqlparser::keywords::Keyword::{self, *};
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::Token;

use super::tokens::{is_any_word, is_word};

/// The precedence of `=`, `<` and the other comparisons, which is just above that of `IS`.
const COMPARISON: u8 = 18;
/// The precedence of `~` and its kind. PostgreSQL has them level with `||`, which makes `a ~ b || c` a mistake.
const PATTERN_MATCH: u8 = 19;
/// The precedence of `BETWEEN`, `IN` and `LIKE`.
pub const MEMBERSHIP: u8 = 20;
/// The precedence of `||`, `&` and `|`, which is below that of `+`.
const OTHER_OPERATOR: u8 = 26;

const SET_OPERATORS: &str = "union except intersect minus";

/// The words that are reserved only because of clauses in other dialects.
const SOFT_KEYWORDS: [Keyword; 17] = [
    ANALYZE, CLUSTER, CONNECT, DISTRIBUTE, EXCLUDE, EXPLAIN, FORMAT, GLOBAL, MINUS, OPEN, OUTPUT, SAMPLE, SETTINGS,
    SORT, START, TOP, VIEW,
];

#[derive(Debug)]
pub struct SqlDialect {
    /// Whether operators are those of revision 0 of SQL's rules, which had the generic dialect's precedence.
    pub is_legacy: bool,
}

/// Defines methods of [`Dialect`] that return true.
macro_rules! enable {
    ($($feature:ident)+) => {$(fn $feature(&self) -> bool { true })+};
}

impl Dialect for SqlDialect {
    // The binder refuses some of this syntax. Parsing it lets the error name the clause.
    enable! {
        allow_extract_custom allow_extract_single_quotes support_map_literal_syntax supports_aliased_function_args
        supports_array_join_syntax supports_array_typedef_with_brackets supports_bitwise_shift_operators
        supports_comma_separated_trim supports_connect_by supports_cte_without_as supports_data_type_signed_suffix
        supports_dictionary_syntax supports_empty_projections supports_extract_comma_syntax
        supports_filter_during_aggregation supports_from_first_select supports_group_by_expr
        supports_group_by_with_modifier supports_interpolate supports_interval_options
        supports_left_associative_joins_without_parens supports_limit_by supports_limit_comma
        supports_named_fn_args_with_assignment_operator supports_order_by_using_operator
        supports_parens_around_table_factor supports_pipe_operator supports_prewhere supports_projection_trailing_commas
        supports_select_format supports_select_item_multi_column_alias supports_select_wildcard_except
        supports_select_wildcard_exclude supports_select_wildcard_ilike supports_select_wildcard_rename
        supports_select_wildcard_replace supports_settings supports_struct_literal supports_table_versioning
        supports_values_as_table_factor supports_window_clause_named_window_reference
        supports_window_function_null_treatment_arg supports_with_fill
    }

    /// The parser accepts some syntax, such as `UNNEST` in `FROM`, only from the dialects that it knows.
    fn dialect(&self) -> TypeId {
        TypeId::of::<GenericDialect>()
    }

    fn is_identifier_start(&self, c: char) -> bool {
        GenericDialect.is_identifier_start(c)
    }

    fn is_identifier_part(&self, c: char) -> bool {
        GenericDialect.is_identifier_part(c)
    }

    fn is_column_alias(&self, keyword: &Keyword, parser: &mut Parser) -> bool {
        is_alias(GenericDialect.is_column_alias(keyword, parser), keyword, parser)
    }

    fn is_table_alias(&self, keyword: &Keyword, parser: &mut Parser) -> bool {
        is_alias(GenericDialect.is_table_alias(keyword, parser), keyword, parser)
    }

    fn prec_value(&self, precedence: Precedence) -> u8 {
        match precedence {
            _ if self.is_legacy => GenericDialect.prec_value(precedence),
            Precedence::Eq => COMPARISON,
            Precedence::Between | Precedence::Like => MEMBERSHIP,
            Precedence::Ampersand | Precedence::Pipe => OTHER_OPERATOR,
            other => GenericDialect.prec_value(other),
        }
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        use Token::*;
        let next = parser.peek_token_ref();
        Some(Ok(match &next.token {
            _ if self.is_legacy => return None,
            StringConcat => OTHER_OPERATOR,
            Tilde | TildeAsterisk | ExclamationMarkTilde | ExclamationMarkTildeAsterisk => PATTERN_MATCH,
            DoubleTilde | DoubleTildeAsterisk => PATTERN_MATCH,
            ExclamationMarkDoubleTilde | ExclamationMarkDoubleTildeAsterisk => PATTERN_MATCH,
            Word(_) if is_any_word(Some(next), "isnull notnull") => self.prec_value(Precedence::Is),
            // These are operators only in other dialects, so here they are aliases.
            Word(word) if matches!(word.keyword, DIV | GLOB | MATCH | MEMBER | XOR) => self.prec_unknown(),
            _ => return None,
        }))
    }

    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
        if starts_bracketed_query(parser) {
            return Some(parser.parse_query().map(Expr::Subquery));
        }
        let Token::Word(word) = &parser.peek_token_ref().token else { return None };
        match word.keyword {
            INTERVAL | STRUCT | TRIM if is_column_name(word.keyword, parser) => {
                Some(parser.parse_identifier().map(Expr::Identifier))
            }
            TRIM => parse_trim_of_blanks(parser),
            _ => None,
        }
    }

    fn parse_infix(&self, parser: &mut Parser, operand: &Expr, _: u8) -> Option<Result<Expr, ParserError>> {
        let word = |ahead: usize, word: &str| is_word(Some(parser.peek_nth_token_ref(ahead)), word);
        if !self.is_legacy && (word(0, "isnull") || word(0, "notnull")) {
            let test = if word(0, "isnull") { Expr::IsNull } else { Expr::IsNotNull };
            parser.advance_token();
            return Some(Ok(test(operand.clone().into())));
        }
        // The parser would take a list that starts with a subquery for that subquery alone.
        let negated = word(0, "not");
        let open = parser.index() + usize::from(negated) + 1;
        if !word(usize::from(negated), "in") || parser.token_at(open).token != Token::LParen {
            return None;
        }
        let after_first = parser.token_at(after_brackets(parser, open + 1)?);
        if after_first.token == Token::RParen
            || is_any_word(Some(after_first), SET_OPERATORS)
            || is_any_word(Some(after_first), "order limit offset fetch")
        {
            return None;
        }
        (parser.index()..=open).for_each(|_| parser.advance_token());
        Some(parser.parse_comma_separated(Parser::parse_expr).and_then(|list| {
            parser.expect_token(&Token::RParen)?;
            Ok(Expr::InList { expr: operand.clone().into(), list, negated })
        }))
    }
}

/// Returns true if the word that the parser has just taken can be an alias with no `AS` before it.
fn is_alias(is_unreserved: bool, keyword: &Keyword, parser: &Parser) -> bool {
    let next = parser.peek_token_ref();
    if is_word(Some(parser.get_current_token()), "emit") {
        return !(is_word(Some(next), "on") && is_word(Some(parser.peek_nth_token_ref(1)), "update"));
    }
    let starts_clause = match keyword {
        GLOBAL => is_any_word(Some(next), "join inner left right full cross"),
        MINUS | EXCLUDE => next.token == Token::LParen || is_any_word(Some(next), "select values all distinct"),
        _ => matches!(next.token, Token::Number(..)) || is_word(Some(next), "by"),
    };
    is_unreserved || (SOFT_KEYWORDS.contains(keyword) && !starts_clause)
}

/// Returns true if the next token, which is `keyword`, is the name of a column and not the start of an expression.
fn is_column_name(keyword: Keyword, parser: &Parser) -> bool {
    const AFTER_OPERANDS: &str = "and as asc between desc else end except fetch from group having ilike in intersect is \
        like limit not nulls offset or order qualify then union when where window";
    let next = parser.peek_nth_token_ref(1);
    match next.token {
        Token::LParen => false,
        Token::Lt => keyword != STRUCT,
        _ if keyword != INTERVAL => true,
        Token::Word(_) => is_any_word(Some(next), AFTER_OPERANDS),
        Token::Comma | Token::RParen | Token::SemiColon | Token::EOF | Token::Period | Token::DoubleColon => true,
        Token::Eq | Token::Neq | Token::LtEq | Token::Gt | Token::GtEq => true,
        Token::Mul | Token::Div | Token::Mod | Token::StringConcat => true,
        _ => false,
    }
}

/// Returns the index of the token after the brackets that open at `open`, if any do.
fn after_brackets(parser: &Parser, open: usize) -> Option<usize> {
    if parser.token_at(open).token != Token::LParen {
        return None;
    }
    let mut depth = 0;
    for index in open.. {
        match parser.token_at(index).token {
            Token::LParen => depth += 1,
            Token::RParen if depth == 1 => return Some(index + 1),
            Token::RParen => depth -= 1,
            Token::EOF => break,
            _ => {}
        }
    }
    None
}

/// Returns true after the first bracket of `(VALUES ...)` or `((SELECT ...) UNION ...)`. The parser itself knows a
/// subquery in an expression only by its `SELECT` or `WITH`.
fn starts_bracketed_query(parser: &Parser) -> bool {
    let here = parser.index();
    let is_values = || parser.peek_keyword(VALUES) && parser.token_at(here + 1).token == Token::LParen;
    let is_set_operation =
        || after_brackets(parser, here).is_some_and(|after| is_any_word(Some(parser.token_at(after)), SET_OPERATORS));
    here > 0 && parser.token_at(here - 1).token == Token::LParen && (is_values() || is_set_operation())
}

/// Parses `TRIM([BOTH | LEADING | TRAILING] FROM text)`, if that comes next. The parser wants characters before `FROM`.
fn parse_trim_of_blanks(parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
    let sides =
        [("both", TrimWhereField::Both), ("leading", TrimWhereField::Leading), ("trailing", TrimWhereField::Trailing)];
    let side = sides.into_iter().find(|(word, _)| is_word(Some(parser.peek_nth_token_ref(2)), word));
    let from = 2 + usize::from(side.is_some());
    if !is_word(Some(parser.peek_nth_token_ref(from)), "from") {
        return None;
    }
    (0..=from).for_each(|_| parser.advance_token());
    Some(parser.parse_expr().and_then(|text| {
        parser.expect_token(&Token::RParen)?;
        let trim_where = side.map(|(_, side)| side);
        Ok(Expr::Trim { expr: text.into(), trim_where, trim_what: None, trim_characters: None })
    }))
}
