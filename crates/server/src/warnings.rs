//! A bounded queue of the warnings that wait for a client. Those that do not fit are only counted.

pub struct Warnings {
    capacity: usize,
    kept: Vec<String>,
    left_out: usize,
}

impl Warnings {
    pub fn new(capacity: usize) -> Warnings {
        Warnings { capacity, kept: vec![], left_out: 0 }
    }

    pub fn push(&mut self, warning: &str) {
        if self.kept.len() < self.capacity {
            self.kept.push(warning.into());
        } else {
            self.left_out += 1;
        }
    }

    /// Removes and returns the warnings that wait. If some were left out, a last one says how many.
    pub fn take(&mut self) -> Vec<String> {
        let mut all = std::mem::take(&mut self.kept);
        let more = std::mem::take(&mut self.left_out);
        if more > 0 {
            all.push(format!("{more} more warnings are left out; system.rejects counts all rows that were not used"));
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn those_that_are_left_out_are_counted() {
        let mut warnings = Warnings::new(1);
        ["a", "b", "c"].into_iter().for_each(|warning| warnings.push(warning));
        let taken = warnings.take();
        assert_eq!((taken.len(), taken[0].as_str()), (2, "a"));
        assert!(taken[1].starts_with("2 more warnings"));
        assert!(warnings.take().is_empty());
    }
}
