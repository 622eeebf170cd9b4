//! Amounts of memory. A kB is 1,000 bytes, and a KiB 1,024.

const PREFIXES: [&str; 5] = ["", "k", "m", "g", "t"];

/// Parses an amount such as `500MB` or `1.5 GiB`, which must have a unit.
pub fn parse_bytes(text: &str) -> Option<u64> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
    let (prefix, base) = match unit.strip_suffix("ib") {
        Some(prefix) if !prefix.is_empty() => (prefix, 1024f64),
        _ => (unit.strip_suffix('b').unwrap_or(unit), 1000.0),
    };
    let power = PREFIXES.iter().position(|known| *known == prefix)?;
    let bytes = number.trim().parse::<f64>().ok()? * base.powi(power as i32);
    (0.0..u64::MAX as f64).contains(&bytes).then(|| bytes.round() as u64)
}

/// Writes an amount to three digits, in the largest unit of which it has at least one.
pub fn show_bytes(bytes: u64) -> String {
    let power = (bytes.max(1).ilog10() as usize / 3).min(PREFIXES.len() - 1);
    let amount = bytes as f64 / 1000f64.powi(power as i32);
    let scale = [100.0, 10.0, 1.0][usize::from(amount >= 10.0) + usize::from(amount >= 100.0)];
    format!("{} {}", (amount * scale).round() / scale, ["B", "kB", "MB", "GB", "TB"][power])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_need_a_number_and_a_unit() {
        let good = ["500MB", " 1.5 GiB ", "64k", "10 b", "2tb"].map(parse_bytes);
        assert_eq!(good, [500_000_000, 3 << 29, 64_000, 10, 2_000_000_000_000].map(Some));
        assert_eq!(["500", "MB", "-1MB", "5 ib", "5 pb", "1e3MB", "99999999999TB"].map(parse_bytes), [None; 7]);
    }

    #[test]
    fn sizes_show_three_digits() {
        assert_eq!(
            [0, 999, 1234, 25_640_000, 256_000_000].map(show_bytes),
            ["0 B", "999 B", "1.23 kB", "25.6 MB", "256 MB"]
        );
    }
}
