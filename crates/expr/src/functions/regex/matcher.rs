//! Finds the match that PostgreSQL would.
//!
//! Of the matches that start first, Perl, Java and the `regex` crate take the first that the pattern leads to.
//! PostgreSQL takes the longest, or the shortest if the pattern's first quantifier is reluctant. Where those can
//! differ, a second search from the same start settles the end.

use std::ops::Range;

use regex_automata::meta::{Cache, Regex};
use regex_automata::util::captures::Captures;
use regex_automata::util::pool::{Pool, PoolGuard};
use regex_automata::{Anchored, Input, MatchKind, PatternID};
use regex_syntax::hir::{Hir, HirKind, Look};
use serde::{Deserialize, Serialize};
use tailrace_common::wire::Portable;
use tailrace_common::{Error, Result};

use super::sequence::Sequence;

/// Which of the matches with one start is taken.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Preference {
    Java,
    Postgres,
}

/// A compiled regular expression.
pub(super) struct Matcher {
    source: (String, Preference),
    /// The searchers that no thread is using. Each keeps the automaton's states that it has built so far.
    searchers: Pool<Searcher, MakeSearcher>,
}

type MakeSearcher = Box<dyn Fn() -> Searcher + Send + Sync>;

/// A regular expression and the memory that its searches need, for one thread at a time.
#[derive(Clone)]
pub(super) struct Searcher {
    /// Finds the match that the pattern leads to first.
    first: (Regex, Cache),
    /// Finds every end of a match, if the first match may not be the one that PostgreSQL takes.
    every: Option<(Regex, Cache)>,
    /// Whether the earliest of those ends is wanted, and not the latest.
    is_reluctant: bool,
    /// Finds most matches and their groups faster, if the pattern allows.
    sequence: Option<Sequence>,
    captures: Captures,
}

impl Matcher {
    /// Compiles a pattern in the `regex` crate's syntax.
    pub fn new(pattern: String, preference: Preference) -> Result<Matcher> {
        let refuse = |cause: String| {
            let cause = cause.lines().last().unwrap_or_default().trim_start_matches("error: ");
            Error::query(format!("bad regular expression: {cause}"))
        };
        let tree = regex_syntax::parse(&pattern).map_err(|error| refuse(error.to_string()))?;
        let build = |kind| {
            let built = Regex::builder().configure(Regex::config().match_kind(kind)).build_from_hir(&tree);
            let regex = built.map_err(|_| refuse("it is too large".into()))?;
            let cache = regex.create_cache();
            Ok::<_, Error>((regex, cache))
        };
        let first = build(MatchKind::LeftmostFirst)?;
        let every = (preference == Preference::Postgres && has_choices(&tree)).then(|| build(MatchKind::All));
        let captures = first.0.create_captures();
        let is_reluctant = is_greedy(&tree) == Some(false);
        let sequence = Sequence::new(&tree);
        let unused = Searcher { first, every: every.transpose()?, is_reluctant, sequence, captures };
        Ok(Matcher { source: (pattern, preference), searchers: Pool::new(Box::new(move || unused.clone())) })
    }

    /// Borrows a searcher. Threads contend for this, so a kernel does it once for a batch, and not for each row.
    pub fn searcher(&self) -> PoolGuard<'_, Searcher, MakeSearcher> {
        self.searchers.get()
    }
}

impl Searcher {
    /// Returns the number of groups, not counting the whole match.
    pub fn groups(&self) -> usize {
        self.first.0.captures_len() - 1
    }

    pub fn is_match(&mut self, text: &str) -> bool {
        let (regex, cache) = &mut self.first;
        regex.search_half_with(cache, &Input::new(text).earliest(true)).is_some()
    }

    /// Finds the first match from the byte `start` on, and moves `start` past it. An empty match moves it by a
    /// character.
    #[inline]
    pub fn next_match(&mut self, text: &str, start: &mut usize) -> Option<Range<usize>> {
        if *start > text.len() {
            return None;
        }
        let (regex, cache) = &mut self.first;
        let mut found = regex.search_with(cache, &Input::new(text).range(*start..))?.range();
        if let Some((regex, cache)) = &mut self.every {
            let rest = Input::new(text).range(found.start..).anchored(Anchored::Yes).earliest(self.is_reluctant);
            found.end = regex.search_half_with(cache, &rest)?.offset();
        }
        let step = if found.is_empty() { text[found.end..].chars().next().map_or(1, char::len_utf8) } else { 0 };
        *start = found.end + step;
        Some(found)
    }

    /// Finds the groups of a match, which [`Searcher::captured`] then gives.
    pub fn capture(&mut self, text: &str, found: Range<usize>) {
        let input = Input::new(text).range(found.clone()).anchored(Anchored::Yes);
        // The second search is much the slower, and is needed only if the first ends elsewhere.
        for (regex, cache) in std::iter::once(&mut self.first).chain(&mut self.every) {
            regex.search_captures_with(cache, &input, &mut self.captures);
            if self.captures.get_match().is_some_and(|captured| captured.end() == found.end) {
                return;
            }
        }
    }

    /// Returns the range of a group of the match that was last captured.
    pub fn captured(&self, group: usize) -> Option<Range<usize>> {
        self.captures.get_group(group).map(|span| span.range())
    }

    /// Finds the groups of the first match, which [`Searcher::captured`] then gives. Returns false if there is none.
    pub fn capture_first(&mut self, text: &str) -> bool {
        if let Some(sequence) = &self.sequence
            && let Some(is_match) = sequence.search(text.as_bytes(), self.captures.slots_mut())
        {
            self.captures.set_pattern(is_match.then_some(PatternID::ZERO));
            let is_longest = || sequence.is_forced || self.captured(0).is_some_and(|found| found.end == text.len());
            if !is_match || self.every.is_none() || (!self.is_reluctant && is_longest()) {
                return is_match;
            }
        }
        if self.every.is_none() {
            let (regex, cache) = &mut self.first;
            regex.search_captures_with(cache, &Input::new(text), &mut self.captures);
            return self.captures.is_match();
        }
        self.next_match(text, &mut 0).map(|found| self.capture(text, found)).is_some()
    }

    /// Returns a group of the first match, where group 0 is the whole match.
    pub fn group<'a>(&mut self, text: &'a str, group: usize) -> Option<&'a str> {
        if group == 0 {
            return Some(&text[self.next_match(text, &mut 0)?]);
        }
        self.capture_first(text).then(|| Some(&text[self.captured(group)?]))?
    }
}

/// Returns true if the first match that the pattern leads to may be neither the longest nor the shortest. That is ruled
/// out only if it must end with the text, or is a plain sequence with at most one quantifier, over single characters.
fn has_choices(tree: &Hir) -> bool {
    fn quantifiers(tree: &Hir) -> usize {
        match tree.kind() {
            HirKind::Alternation(_) => 2,
            HirKind::Repetition(repeat) if repeat.max != Some(repeat.min) => 1 + 2 * quantifiers(&repeat.sub),
            kind => kind.subs().iter().map(quantifiers).sum(),
        }
    }
    quantifiers(tree) > 1 && !tree.properties().look_set_suffix().contains(Look::End)
}

/// Returns whether the pattern's first quantifier or alternation is greedy, if it has one.
fn is_greedy(tree: &Hir) -> Option<bool> {
    match tree.kind() {
        HirKind::Alternation(_) => Some(true),
        HirKind::Repetition(repeat) if repeat.max != Some(repeat.min) => Some(repeat.greedy),
        kind => kind.subs().iter().find_map(is_greedy),
    }
}

impl Portable for Matcher {
    type Form = (String, Preference);

    fn to_form(&self) -> Result<Self::Form> {
        Ok(self.source.clone())
    }

    fn from_form((pattern, preference): Self::Form) -> Result<Matcher> {
        Matcher::new(pattern, preference)
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn a_sequence_finds_the_groups_that_the_automaton_finds() {
        let random = &mut StdRng::seed_from_u64(7);
        let atoms =
            ["a", "b", " ", "é", "ab", "[ab]", "[^ ]", "[^a]", r"\w", ".", "[^ab]", "[aé]", "(?:a|b |ab)", "(?:ab)"];
        let quantifiers = ["", "", "", "+", "+", "*", "?", "+?", "*?", "{2}", "{1,2}", "{2,}"];
        let mut decided = 0;
        for _ in 0..1500 {
            let mut pattern = String::from(*["", "", "^"].choose(random).unwrap());
            for _ in 0..random.random_range(1..5) {
                let piece = format!("{}{}", atoms.choose(random).unwrap(), quantifiers.choose(random).unwrap());
                pattern += &if random.random() { format!("({piece})") } else { piece };
            }
            pattern += ["", "", "$"].choose(random).unwrap();
            let preference = *[Preference::Java, Preference::Postgres].choose(random).unwrap();
            let mut fast = Matcher::new(pattern.clone(), preference).unwrap().searcher().clone();
            let mut plain = Searcher { sequence: None, ..fast.clone() };
            for _ in 0..30 {
                let length = random.random_range(0..9);
                let text =
                    String::from_iter((0..length).map(|_| *['a', 'a', 'b', ' ', 'é', 'c'].choose(random).unwrap()));
                let groups = |searcher: &mut Searcher| {
                    let is_match = searcher.capture_first(&text);
                    is_match.then(|| Vec::from_iter((0..=searcher.groups()).map(|group| searcher.captured(group))))
                };
                assert_eq!(groups(&mut fast), groups(&mut plain), "{pattern} in {text:?}");
                let search = |sequence: &Sequence| sequence.search(text.as_bytes(), &mut [None; 10]);
                decided += usize::from(fast.sequence.as_ref().and_then(search) == Some(true));
            }
        }
        assert!(decided > 3000, "{decided}");
    }
}
