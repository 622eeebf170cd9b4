//! Finds the match that PostgreSQL would.
//!
//! Of the matches that start first, Perl, Java and the `regex` crate take the first that the pattern leads to. PostgreSQL
//! takes the longest, or the shortest if the pattern's first quantifier is reluctant. Where those can differ, a second
//! search from the same start settles the end.

use std::ops::Range;

use regex_automata::meta::Regex;
use regex_automata::util::captures::Captures;
use regex_automata::{Anchored, Input, MatchKind};
use regex_syntax::hir::{Hir, HirKind};
use serde::{Deserialize, Serialize};
use tailrace_common::wire::Portable;
use tailrace_common::{Error, Result};

/// Which of the matches with one start is taken.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Preference {
    Java,
    Postgres,
}

/// A compiled regular expression.
#[derive(Clone)]
pub(super) struct Matcher {
    source: (String, Preference),
    first: Regex,
    /// What finds every end of a match, and whether the earliest is wanted.
    every: Option<(Regex, bool)>,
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
            built.map_err(|_| refuse("it is too large".into()))
        };
        let every = match preference == Preference::Postgres && has_choices(&tree) {
            true => Some((build(MatchKind::All)?, is_greedy(&tree) == Some(false))),
            false => None,
        };
        Ok(Matcher { first: build(MatchKind::LeftmostFirst)?, every, source: (pattern, preference) })
    }

    /// How many groups it has, without the whole match.
    pub fn groups(&self) -> usize {
        self.first.captures_len() - 1
    }

    pub fn is_match(&self, text: &str) -> bool {
        self.first.is_match(text)
    }

    /// The matches from the byte `start` on. After an empty one, the search moves on by a character.
    pub fn matches(&self, text: &str, mut start: usize) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(move || {
            let mut found =
                self.first.search(&Input::new(text).range((start <= text.len()).then_some(start..)?))?.range();
            if let Some((every, is_earliest)) = &self.every {
                let rest = Input::new(text).range(found.start..).anchored(Anchored::Yes).earliest(*is_earliest);
                found.end = every.search_half(&rest)?.offset();
            }
            let step = if found.is_empty() { text[found.end..].chars().next().map_or(1, char::len_utf8) } else { 0 };
            start = found.end + step;
            Some(found)
        })
    }

    /// Room for [`Matcher::capture`].
    pub fn captures(&self) -> Captures {
        self.first.create_captures()
    }

    /// Finds the groups of a match.
    pub fn capture(&self, text: &str, found: Range<usize>, captures: &mut Captures) {
        let regex = self.every.as_ref().map_or(&self.first, |(every, _)| every);
        regex.search_captures(&Input::new(text).range(found).anchored(Anchored::Yes), captures);
    }

    /// A group of the first match, of which 0 is all.
    pub fn group<'a>(&self, text: &'a str, group: usize, captures: &mut Captures) -> Option<&'a str> {
        match &self.every {
            None if group > 0 => self.first.search_captures(&Input::new(text), captures),
            _ if group > 0 => self.capture(text, self.matches(text, 0).next()?, captures),
            _ => return Some(&text[self.matches(text, 0).next()?]),
        }
        Some(&text[captures.get_group(group)?.range()])
    }
}

/// Whether the first match that the pattern leads to may be neither the longest nor the shortest. That is ruled out only
/// for a plain sequence with at most one quantifier, over single characters.
fn has_choices(tree: &Hir) -> bool {
    fn quantifiers(tree: &Hir) -> usize {
        match tree.kind() {
            HirKind::Alternation(_) => 2,
            HirKind::Repetition(repeat) if repeat.max != Some(repeat.min) => 1 + 2 * quantifiers(&repeat.sub),
            kind => kind.subs().iter().map(quantifiers).sum(),
        }
    }
    quantifiers(tree) > 1
}

/// Whether the pattern's first quantifier or alternation is greedy, if it has one.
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
