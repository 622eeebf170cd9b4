//! The warnings that wait for a client: so many of them, and a count of the rest.

pub struct Warnings {
    most: usize,
    kept: Vec<String>,
    left_out: usize,
}

impl Warnings {
    pub fn new(most: usize) -> Warnings {
        Warnings { most, kept: vec![], left_out: 0 }
    }

    pub fn push(&mut self, warning: &str) {
        if self.kept.len() < self.most {
            self.kept.push(warning.into());
        } else {
            self.left_out += 1;
        }
    }

    /// Those that wait. If some were left out, a last one says how many.
    pub fn take(&mut self) -> Vec<String> {
        let (mut all, more) = (std::mem::take(&mut self.kept), std::mem::take(&mut self.left_out));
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
