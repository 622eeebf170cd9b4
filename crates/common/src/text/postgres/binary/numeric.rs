//! PostgreSQL's binary `numeric`: a sign, a scale, and digits in base 10,000 with the weight of the first.

/// The values of the sign, apart from 0 for a positive number.
const NEGATIVE: u16 = 0x4000;
const NAN: u16 = 0xc000;
const INFINITY: u16 = 0xd000;
const NEGATIVE_INFINITY: u16 = 0xf000;

/// Appends a `numeric`, given its text as a plain decimal such as `-12.50`.
pub fn write_numeric(text: &[u8], out: &mut Vec<u8>) {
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

/// A `numeric` that has been checked.
#[derive(Clone, Copy)]
pub struct Numeric<'a> {
    sign: u16,
    /// The power of 10,000 that the first group counts.
    weight: i32,
    /// The number of decimal places that the value is shown with.
    scale: i32,
    groups: &'a [[u8; 2]],
}

impl<'a> Numeric<'a> {
    pub(super) fn decode(bytes: &'a [u8]) -> Option<Numeric<'a>> {
        let (words, []) = bytes.as_chunks() else { return None };
        let (header, groups) = words.split_first_chunk()?;
        let [count, weight, sign, scale] = header.map(u16::from_be_bytes);
        let is_valid = [0, NEGATIVE, NAN, INFINITY, NEGATIVE_INFINITY].contains(&sign)
            && groups.len() == usize::from(count)
            && groups.iter().all(|group| u16::from_be_bytes(*group) < 10_000);
        is_valid.then_some(Numeric { sign, weight: (weight as i16).into(), scale: scale.into(), groups })
    }

    /// Returns true if the value is NaN.
    pub fn is_nan(self) -> bool {
        self.sign == NAN
    }

    /// Returns the value times ten to the `scale`, rounded half away from zero, if that is finite and fits.
    pub fn scaled(self, scale: i8) -> Option<i128> {
        let mut magnitude = 0u128;
        for (position, group) in (0..).zip(self.groups) {
            let group = u32::from(u16::from_be_bytes(*group));
            let term = match 4 * (self.weight - position) + i32::from(scale) {
                exponent @ 0.. => 10u128.checked_pow(exponent as u32)?.checked_mul(group.into())?,
                exponent @ -4.. => {
                    let divisor = 10u32.pow(exponent.unsigned_abs());
                    ((group + divisor / 2) / divisor).into()
                }
                _ => break,
            };
            magnitude = magnitude.checked_add(term)?;
        }
        let magnitude = i128::try_from(magnitude).ok()?;
        match self.sign {
            0 => Some(magnitude),
            NEGATIVE => Some(-magnitude),
            _ => None,
        }
    }

    /// Returns the value as a plain decimal, unless that is longer than any DECIMAL and any DOUBLE. A few bytes can
    /// stand for a hundred thousand digits.
    pub(super) fn to_text(self) -> Option<String> {
        const MAX_GROUPS: i32 = 100;
        let Numeric { sign, weight, scale, groups } = self;
        let sign = match sign {
            NAN => return Some("NaN".into()),
            INFINITY => return Some("Infinity".into()),
            NEGATIVE_INFINITY => return Some("-Infinity".into()),
            _ if weight.max(scale / 4) >= MAX_GROUPS => return None,
            NEGATIVE => "-",
            _ => "",
        };
        let group = |power: i32| {
            let group = usize::try_from(weight - power).ok().and_then(|index| groups.get(index));
            format!("{:04}", group.map_or(0, |group| u16::from_be_bytes(*group)))
        };
        let whole: String = (0..=weight).rev().map(group).collect();
        let fraction: String = (1..=scale / 4 + 1).map(|place| group(-place)).collect();
        let point = if scale > 0 { "." } else { "" };
        Some(format!("{sign}{:0>1}{point}{}", whole.trim_start_matches('0'), &fraction[..scale as usize]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::number;

    #[test]
    fn decimals_read_back_the_same() {
        for text in ["0", "0.00", "1", "-12.55", "10000", "0.00005", "100000000.000100", "-99999999999999999999.999"] {
            let mut bytes = vec![];
            write_numeric(text.as_bytes(), &mut bytes);
            let numeric = Numeric::decode(&bytes).unwrap();
            assert_eq!(numeric.to_text().as_deref(), Some(text));
            for scale in 0..=38 {
                let expected = number::scaled(text.as_bytes(), scale as u8).map(|(value, _)| value);
                assert_eq!(numeric.scaled(scale), expected, "{text} at scale {scale}");
            }
        }
    }
}
