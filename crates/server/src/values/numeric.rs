//! PostgreSQL's binary `numeric`: a sign, a scale, and digits in base 10,000 with the weight of the first.

const NEGATIVE: u16 = 0x4000;

/// Writes a plain decimal, such as `-12.50`.
pub fn write(text: &[u8], out: &mut Vec<u8>) {
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    let mut parts = unsigned.splitn(2, |byte| *byte == b'.');
    let (whole, fraction) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    let group = |digits: &[u8]| digits.iter().fold(0u16, |group, digit| group * 10 + u16::from(digit - b'0'));
    let mut groups: Vec<u16> = whole.rchunks(4).rev().map(group).collect();
    let whole_groups = groups.len() as i16;
    groups.extend(fraction.chunks(4).map(|digits| group(digits) * 10u16.pow(4 - digits.len() as u32)));
    while groups.pop_if(|group| *group == 0).is_some() {}
    let zeros = groups.iter().take_while(|group| **group == 0).count();
    let weight = if groups.is_empty() { 0 } else { whole_groups - 1 - zeros as i16 };
    let sign = if unsigned.len() < text.len() { NEGATIVE } else { 0 };
    let header = [(groups.len() - zeros) as u16, weight as u16, sign, fraction.len() as u16];
    out.extend(header.iter().chain(&groups[zeros..]).flat_map(|word| word.to_be_bytes()));
}

/// Reads one as a plain decimal.
pub fn read(bytes: &[u8]) -> Option<String> {
    /// Past any DECIMAL and any DOUBLE. It keeps a few bytes from standing for a very long text.
    const MAX_GROUPS: i32 = 100;
    let (words, []) = bytes.as_chunks() else { return None };
    let words: Vec<u16> = words.iter().map(|word| u16::from_be_bytes(*word)).collect();
    let (&[count, weight, sign, scale], groups) = words.split_first_chunk()?;
    let (weight, scale) = (i32::from(weight as i16), i32::from(scale));
    let sign = match sign {
        0 => "",
        NEGATIVE => "-",
        0xc000 => return Some("NaN".into()),
        0xd000 => return Some("Infinity".into()),
        0xf000 => return Some("-Infinity".into()),
        _ => return None,
    };
    let is_sound = groups.len() == usize::from(count) && groups.iter().all(|group| *group < 10_000);
    (is_sound && weight.max(scale / 4) < MAX_GROUPS).then_some(())?;
    let group = |power: i32| {
        format!("{:04}", usize::try_from(weight - power).ok().and_then(|index| groups.get(index)).unwrap_or(&0))
    };
    let whole: String = (0..=weight).rev().map(group).collect();
    let fraction: String = (1..=scale / 4 + 1).map(|place| group(-place)).collect();
    let point = if scale > 0 { "." } else { "" };
    Some(format!("{sign}{:0>1}{point}{}", whole.trim_start_matches('0'), &fraction[..scale as usize]))
}

#[cfg(test)]
mod tests {
    #[test]
    fn decimals_read_back_the_same() {
        for text in ["0", "0.00", "1", "-12.50", "10000", "0.00001", "100000000.000100", "-99999999999999999999.999"] {
            let mut bytes = vec![];
            super::write(text.as_bytes(), &mut bytes);
            assert_eq!(super::read(&bytes).as_deref(), Some(text));
        }
    }
}
