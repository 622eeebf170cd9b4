//! PostgreSQL's text for arrays: `{1,NULL,"a b"}`.

use super::Value;

/// The most dimensions of an array, as in PostgreSQL.
pub const MAX_DIMENSIONS: usize = 6;

/// Puts the element at `out[start..]` in quotes, if it would not read back the same without.
pub fn quote(out: &mut Vec<u8>, start: usize) {
    let element = &out[start..];
    let is_special = |byte: &u8| b"{},\"\\".contains(byte) || byte.is_ascii_whitespace();
    if element.is_empty() || element.eq_ignore_ascii_case(b"null") || element.iter().any(is_special) {
        let element = out.split_off(start);
        out.push(b'"');
        for byte in element {
            out.extend(matches!(byte, b'"' | b'\\').then_some(b'\\').into_iter().chain([byte]));
        }
        out.push(b'"');
    }
}

/// Reads an array, whose elements stay text.
pub fn parse(text: &str) -> Option<Value> {
    let mut rest = text.trim();
    list(&mut rest, 1).filter(|_| rest.is_empty())
}

fn take(rest: &mut &str, symbol: char) -> bool {
    rest.trim_start().strip_prefix(symbol).map(|after| *rest = after).is_some()
}

fn list(rest: &mut &str, depth: usize) -> Option<Value> {
    (depth <= MAX_DIMENSIONS && take(rest, '{')).then_some(())?;
    let mut elements = vec![];
    while !take(rest, '}') {
        (elements.is_empty() || take(rest, ',')).then_some(())?;
        elements.push(if rest.trim_start().starts_with('{') { list(rest, depth + 1)? } else { element(rest)? });
    }
    Some(Value::List(elements))
}

fn element(rest: &mut &str) -> Option<Value> {
    if !take(rest, '"') {
        // A bare element also ends at a character that needs quotes, which `list` then refuses.
        let (bare, after) = rest.split_at(rest.find([',', '}', '{', '"', '\\'])?);
        *rest = after;
        return match bare.trim() {
            "" => None,
            bare if bare.eq_ignore_ascii_case("null") => Some(Value::Null),
            bare => Some(Value::Text(bare.into())),
        };
    }
    let mut characters = rest.chars();
    let mut text = String::new();
    loop {
        match characters.next()? {
            '"' => break,
            '\\' => text.push(characters.next()?),
            other => text.push(other),
        }
    }
    *rest = characters.as_str();
    Some(Value::Text(text))
}

#[cfg(test)]
mod tests {
    #[test]
    fn quotes_braces_and_backslashes_need_quotes() {
        assert!(super::parse(r#"{a b, "c\",{", NULL}"#).is_some());
        for text in [r"{a\,b}", r#"{a"b,c"}"#, "{a{b}"] {
            assert!(super::parse(text).is_none(), "{text}");
        }
    }
}
