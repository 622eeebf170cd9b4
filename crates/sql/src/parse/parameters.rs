//! `$1` and the like. Each becomes the tokens of a constant, so a value is never read as SQL.

use arrow::datatypes::DataType;
use sqlparser::dialect::GenericDialect;
use sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};
use tailrace_common::{Error, Result, types};

use super::tokens::at;
use crate::syntax::parameter_position;

/// The value of a parameter.
#[derive(Clone, Debug)]
pub struct Parameter {
    /// As `CAST` reads it, but BYTES as `\x` and hex digits, and an array as JSON. None is NULL.
    pub text: Option<String>,
    /// Without one it takes the type that it needs, like a constant in quotes.
    pub ty: Option<DataType>,
}

pub fn bind(tokens: Vec<TokenWithSpan>, parameters: &[Parameter]) -> Result<Vec<TokenWithSpan>> {
    let mut bound = Vec::with_capacity(tokens.len());
    for token in tokens {
        let Token::Placeholder(name) = &token.token else {
            bound.push(token);
            continue;
        };
        let missing = || {
            Error::query(format!("the parameter {name} has no value"))
                .hint("parameters are $1, $2 and so on")
                .coded("42P02")
                .anchored(at(&token))
        };
        let Parameter { text, ty } =
            parameter_position(name).and_then(|position| parameters.get(position)).ok_or_else(missing)?;
        bound
            .extend(constant(text.as_deref(), ty.as_ref())?.into_iter().map(|own| TokenWithSpan::new(own, token.span)));
    }
    Ok(bound)
}

fn constant(text: Option<&str>, ty: Option<&DataType>) -> Result<Vec<Token>> {
    let quoted = text.map_or(Token::make_keyword("NULL"), |text| Token::SingleQuotedString(text.into()));
    let value = match (text, ty) {
        (_, None | Some(DataType::Utf8)) => return Ok(vec![quoted]),
        // A plain number may stand where only a constant can. It is an INT, so wider types keep their cast.
        (Some(digits), Some(DataType::Int32)) if digits.parse::<i32>().is_ok() && !digits.starts_with(['+', '-']) => {
            return Ok(vec![Token::Number(digits.into(), false)]);
        }
        (Some(text), Some(DataType::Binary)) if let Some(hex) = text.strip_prefix("\\x") => {
            return Ok(vec![Token::HexStringLiteral(hex.into())]);
        }
        (Some(json), Some(DataType::List(item))) => {
            let bad = || Error::data("an array parameter cannot be read").coded("22P02");
            let elements: Vec<serde_json::Value> = serde_json::from_str(json).map_err(|_| bad())?;
            let element = |value: &serde_json::Value| {
                let text = value.as_str().map(String::from).or_else(|| (!value.is_null()).then(|| value.to_string()));
                constant(text.as_deref(), Some(item.data_type()))
            };
            let inner = elements.iter().map(element).collect::<Result<Vec<_>>>()?.join(&Token::Comma);
            let array = [vec![Token::make_keyword("ARRAY"), Token::LBracket], inner, vec![Token::RBracket]].concat();
            if !elements.is_empty() {
                return Ok(array);
            }
            array
        }
        _ => vec![quoted],
    };
    let name = ty.map(types::name).unwrap_or_default();
    let mut name = Tokenizer::new(&GenericDialect, &name).tokenize().map_err(Error::internal)?;
    name.retain(|token| !matches!(token, Token::Whitespace(_)));
    Ok([
        vec![Token::make_keyword("CAST"), Token::LParen],
        value,
        vec![Token::make_keyword("AS")],
        name,
        vec![Token::RParen],
    ]
    .concat())
}
