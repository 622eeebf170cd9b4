//! Parses numbers.

/// Which sign stands before a number's fraction. The other one may group thousands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Point {
    /// `1234.5`, with no grouping.
    #[default]
    Plain,
    /// `1,234.5`.
    Dot,
    /// `1.234,5`.
    Comma,
}

/// Parses digits with an optional sign.
#[inline]
pub fn integer(text: &[u8]) -> Option<i64> {
    let (negative, digits) = split_sign(text);
    if digits.is_empty() || digits.len() > 18 {
        return std::str::from_utf8(text).ok()?.parse().ok();
    }
    let mut value = 0i64;
    for byte in digits {
        let digit = byte.wrapping_sub(b'0');
        if digit > 9 {
            return None;
        }
        value = value * 10 + i64::from(digit);
    }
    Some(if negative { -value } else { value })
}

/// Parses a float, which may be `NaN` or `Infinity`. Digits that overflow the type are refused.
#[inline]
pub fn float<T: fast_float2::FastFloat + Into<f64>>(text: &[u8]) -> Option<T> {
    let value: T = fast_float2::parse(text).ok()?;
    (!value.into().is_infinite() || !text.iter().any(u8::is_ascii_digit)).then_some(value)
}

/// Does what [`scaled`] does, but only for plain digits that need no rounding and fit 64 bits.
#[inline]
pub fn short_scaled(text: &[u8], scale: u8) -> Option<i64> {
    let (negative, text) = split_sign(text);
    let mut value = 0i64;
    let mut point = None;
    for (at, byte) in text.iter().enumerate() {
        match byte.wrapping_sub(b'0') {
            digit @ ..=9 => value = value.wrapping_mul(10).wrapping_add(digit.into()),
            _ if *byte == b'.' && point.is_none() => point = Some(at),
            _ => return None,
        }
    }
    let (whole, places) = point.map_or((text.len(), 0), |at| (at, text.len() - at - 1));
    let missing = usize::from(scale).checked_sub(places).filter(|_| whole > 0 && whole + usize::from(scale) <= 18)?;
    Some(if negative { -value } else { value } * 10i64.pow(missing as u32))
}

/// Parses a number and multiplies it by ten to the `scale`, rounding half away from zero. Also returns whether that was
/// exact.
pub fn scaled(text: &[u8], scale: u8) -> Option<(i128, bool)> {
    let (negative, text) = split_sign(text);
    let (mantissa, exponent) = match text.iter().position(|byte| byte | 0x20 == b'e') {
        Some(at) => (&text[..at], integer(&text[at + 1..])?.clamp(-9999, 9999)),
        None => (text, 0),
    };
    let (whole, fraction) = match mantissa.iter().position(|byte| *byte == b'.') {
        Some(at) => (&mantissa[..at], &mantissa[at + 1..]),
        None => (mantissa, &[][..]),
    };
    let count = (whole.len() + fraction.len()) as i64;
    let kept = whole.len() as i64 + exponent + i64::from(scale);
    let mut value = 0i128;
    let mut exact = true;
    let mut round_up = false;
    for (position, byte) in (0..).zip(whole.iter().chain(fraction)) {
        let digit = byte.is_ascii_digit().then(|| byte - b'0')?;
        if position < kept {
            value = value.checked_mul(10)?.checked_add(digit.into())?;
        } else {
            round_up |= position == kept && digit >= 5;
            exact &= digit == 0;
        }
    }
    if value != 0 && kept > count {
        value = value.checked_mul(10i128.checked_pow((kept - count) as u32)?)?;
    }
    let value = value.checked_add(round_up.into())?;
    (count > 0).then_some((if negative { -value } else { value }, exact))
}

/// Respells a number as people type it (`−1.234,5`, `1 234`) as a program would (`-1234.5`).
/// Groups of thousands must have three digits.
pub fn respell(text: &[u8], point: Point, out: &mut Vec<u8>) -> Option<()> {
    let text = std::str::from_utf8(text).ok()?.trim();
    out.clear();
    let unsigned = text.strip_prefix(['-', '−']).inspect(|_| out.push(b'-'));
    let text = unsigned.or(text.strip_prefix('+')).unwrap_or(text);
    if text.starts_with(['+', '-']) {
        return None;
    }
    let (decimal, grouping) = if point == Point::Comma { (',', '.') } else { ('.', ',') };
    let (whole, fraction) = text.split_once(decimal).map_or((text, None), |(whole, rest)| (whole, Some(rest)));
    let separates = |c: char| point != Point::Plain && (c == grouping || matches!(c, '\u{a0}' | '\u{202f}' | '’'));
    let grouped = whole.contains(separates);
    for (index, group) in whole.split(separates).enumerate() {
        let sized =
            if index == 0 { (1..=3).contains(&group.len()) && !group.starts_with('0') } else { group.len() == 3 };
        if grouped && !(sized && group.bytes().all(|byte| byte.is_ascii_digit())) {
            return None;
        }
        out.extend(group.bytes());
    }
    if let Some(fraction) = fraction {
        out.push(b'.');
        out.extend(fraction.bytes());
    }
    Some(())
}

#[inline]
fn split_sign(text: &[u8]) -> (bool, &[u8]) {
    match text {
        [b'-', rest @ ..] => (true, rest),
        [b'+', rest @ ..] => (false, rest),
        _ => (false, text),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scaled_rounds_half_away_from_zero() {
        assert_eq!(scaled(b"-1.255", 2), Some((-126, false)));
        assert_eq!(scaled(b"1.2e3", 0), Some((1200, true)));
        assert_eq!(scaled(b"5e-1", 0), Some((1, false)));
        assert_eq!(scaled(b"5e-2", 0), Some((0, false)));
        assert_eq!(scaled(b".", 0), None);
        assert_eq!(scaled(b"1e40", 0), None);
    }

    #[test]
    fn the_short_way_agrees_with_the_general_one() {
        let texts =
            ["0", "-0.5", "+12.50", "7.", ".5", ".", "", "-", "1.2.3", "1e2", "1,5", "999999999999999999", "1.255"];
        let mut short = 0;
        for (text, scale) in texts.into_iter().flat_map(|text| [0, 1, 2, 17, 18, 30].map(|scale| (text, scale))) {
            if let Some(value) = short_scaled(text.as_bytes(), scale) {
                assert_eq!(scaled(text.as_bytes(), scale), Some((value.into(), true)), "{text} at {scale}");
                short += 1;
            }
        }
        assert_eq!(short, 14);
    }

    #[test]
    fn groups_have_three_digits() {
        let respelt = |text: &str, point| {
            let mut out = vec![];
            respell(text.as_bytes(), point, &mut out).map(|()| String::from_utf8(out).unwrap())
        };
        assert_eq!(respelt("−1.234,5", Point::Comma).as_deref(), Some("-1234.5"));
        assert_eq!(respelt("1,234,567", Point::Dot).as_deref(), Some("1234567"));
        assert_eq!(respelt("1,23", Point::Dot), None);
        assert_eq!(respelt("0.123", Point::Comma), None);
    }
}
