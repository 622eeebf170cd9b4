//! The backslash escapes of `E'...'` literals.

/// Appends text with its escapes, such as `\t`, `\101` and `\x41`, replaced.
pub fn unescape(mut text: &[u8], out: &mut Vec<u8>) {
    let number = |digits: &[u8], radix: u32, most: usize| {
        let digits = digits.iter().take(most).map_while(|digit| char::from(*digit).to_digit(radix));
        let (value, count) = digits.fold((0, 0), |(value, count), digit| (value * radix + digit, count + 1));
        (value as u8, count)
    };
    loop {
        let (byte, length) = match text {
            [] => return,
            [b'\\', b'0'..=b'7', ..] => {
                let (byte, digits) = number(&text[1..], 8, 3);
                (byte, 1 + digits)
            }
            [b'\\', b'x', digit, ..] if digit.is_ascii_hexdigit() => {
                let (byte, digits) = number(&text[2..], 16, 2);
                (byte, 2 + digits)
            }
            [b'\\', letter, ..] => {
                (b"btnvfr".iter().position(|known| known == letter).map_or(*letter, |at| 8 + at as u8), 2)
            }
            [byte, ..] => (*byte, 1),
        };
        out.push(byte);
        text = &text[length..];
    }
}
