//! Reads the formats of `/sys` and `/proc`. Whatever is missing or malformed reads as `None`.

use std::path::{Path, PathBuf};

/// The folder that holds `sys` and `proc`.
pub struct Root(pub PathBuf);

impl Root {
    /// Returns the root of this machine.
    pub fn real() -> Root {
        Root("/".into())
    }

    pub fn text(&self, path: impl AsRef<Path>) -> Option<String> {
        Some(String::from_utf8_lossy(&std::fs::read(self.0.join(path)).ok()?).into_owned())
    }

    /// Reads a file that holds one number.
    pub fn number(&self, path: impl AsRef<Path>) -> Option<u64> {
        self.text(path)?.trim().parse().ok()
    }

    /// Reads a file that holds one [`list`].
    pub fn list(&self, path: impl AsRef<Path>) -> Option<Vec<usize>> {
        list(&self.text(path)?)
    }
}

/// Parses a list of CPUs or nodes, such as `0-3,8`.
pub fn list(text: &str) -> Option<Vec<usize>> {
    let mut numbers = vec![];
    for range in text.trim().split_terminator(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last) = (usize::from(first.parse::<u16>().ok()?), usize::from(last.parse::<u16>().ok()?));
        if first > last || numbers.last().is_some_and(|before| *before >= first) {
            return None;
        }
        numbers.extend(first..=last);
    }
    Some(numbers)
}

/// Returns the rest of the first line that has `label`.
pub fn field<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.split_once(label)?.1.trim()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_ascend_and_are_bounded() {
        assert_eq!(list("0-2,8,10-11\n"), Some(vec![0, 1, 2, 8, 10, 11]));
        assert_eq!(list("\n"), Some(vec![]));
        for odd in ["x", "3-1", "1,1", "1,,2", "-1", "0-99999999999"] {
            assert_eq!(list(odd), None, "{odd}");
        }
    }
}
