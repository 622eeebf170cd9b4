//! Matches the patterns that take log lines apart several times as fast as an automaton that notes groups.
//!
//! Such a pattern is a sequence of literals, choices among literals, and runs of characters. This follows only the first
//! way through it that a backtracking search would try. If that way matches, it is the match. If not, the `regex`
//! crate decides.

use memchr::memmem::{Finder, FinderRev};
use regex_automata::util::primitives::NonMaxUsize;
use regex_syntax::hir::{Class, Hir, HirKind, Look};
use tailrace_common::text::json::find_either;

/// A pattern that is a sequence of pieces.
#[derive(Clone)]
pub(super) struct Sequence {
    pieces: Vec<Piece>,
    /// Whether each run has only one length after which the pattern can go on, so that a match is also the longest.
    pub is_forced: bool,
}

#[derive(Clone)]
enum Piece {
    Literal(Box<Literal>),
    /// Literals in the order that they are tried. An optional one is a choice between it and nothing.
    Choice(Vec<Box<[u8]>>),
    Run(Box<Run>),
    /// The start or the end of a group, by the number of its slot.
    Mark(usize),
    TextStart,
    TextEnd,
}

/// A repeated class of characters.
#[derive(Clone)]
struct Run {
    has_byte: [bool; 256],
    /// The only bytes that end the run, if they are at most two.
    stops: Option<[u8; 2]>,
    /// Whether the run cannot tell what to do with a character outside ASCII.
    knows_only_ascii: bool,
    min: usize,
    max: usize,
    is_greedy: bool,
    /// The literal after the run, if the run could swallow it, or is reluctant.
    until: Option<Box<Literal>>,
}

impl Run {
    fn new(class: &Hir, min: u32, max: Option<u32>, is_greedy: bool) -> Option<Run> {
        let ranges: Vec<(u32, u32)> = match class.kind() {
            HirKind::Class(Class::Unicode(class)) => {
                class.iter().map(|range| (range.start().into(), range.end().into())).collect()
            }
            HirKind::Literal(literal) if let [byte] = *literal.0 => vec![(byte.into(), byte.into())],
            _ => return None,
        };
        // A byte stands for a character only if all characters outside ASCII are alike, and are not counted.
        let has_all_others = ranges.last().is_some_and(|(start, end)| *start <= 0x80 && *end == u32::from(char::MAX));
        let takes_others = has_all_others && min <= 1 && max.is_none();
        let has = |byte: u32| ranges.iter().any(|(start, end)| (*start..=*end).contains(&byte));
        let has_byte = std::array::from_fn(|byte| if byte < 0x80 { has(byte as u32) } else { takes_others });
        let stops = match Vec::from_iter((0..=u8::MAX).filter(|byte| !has_byte[usize::from(*byte)]))[..] {
            [stop] => Some([stop; 2]),
            [first, second] => Some([first, second]),
            _ => None,
        };
        Some(Run {
            has_byte,
            stops,
            knows_only_ascii: !takes_others && ranges.last().is_some_and(|(_, end)| *end >= 0x80),
            min: min as usize,
            max: max.map_or(usize::MAX, |max| max as usize),
            is_greedy,
            until: None,
        })
    }

    /// Returns the length that the run first tries at the start of a text, unless it cannot match or cannot tell.
    #[inline]
    fn length(&self, text: &[u8]) -> Option<usize> {
        let allowed = &text[..text.len().min(self.max)];
        let longest = match self.stops {
            Some([a, b]) => find_either(allowed, 0, a, b),
            None => allowed.iter().position(|byte| !self.has_byte[usize::from(*byte)]).unwrap_or(allowed.len()),
        };
        if longest < self.min || (self.knows_only_ascii && allowed.get(longest).is_some_and(|byte| !byte.is_ascii())) {
            return None;
        }
        let Some(literal) = &self.until else {
            let length = if self.is_greedy { longest } else { self.min };
            let splits_character = text.get(length).is_some_and(|byte| byte & 0xC0 == 0x80);
            return (!splits_character).then_some(length);
        };
        let rest = &text[self.min..text.len().min(longest + literal.bytes().len())];
        Some(self.min + if self.is_greedy { literal.backward.rfind(rest) } else { literal.forward.find(rest) }?)
    }
}

/// Some text, and the means to search for it from either end.
#[derive(Clone)]
struct Literal {
    forward: Finder<'static>,
    backward: FinderRev<'static>,
}

impl Literal {
    fn new(text: &[u8]) -> Literal {
        Literal { forward: Finder::new(text).into_owned(), backward: FinderRev::new(text).into_owned() }
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        self.forward.needle()
    }
}

/// Returns the alternatives of a pattern, if they are all literals.
fn literals(tree: &Hir) -> Option<Vec<Box<[u8]>>> {
    let literal = |tree: &Hir| if let HirKind::Literal(literal) = tree.kind() { Some(literal.0.clone()) } else { None };
    match tree.kind() {
        HirKind::Alternation(alternatives) => alternatives.iter().map(literal).collect(),
        _ => Some(vec![literal(tree)?]),
    }
}

fn flatten(tree: &Hir, pieces: &mut Vec<Piece>) -> Option<()> {
    match tree.kind() {
        HirKind::Empty => {}
        HirKind::Literal(literal) => pieces.push(Piece::Literal(Literal::new(&literal.0).into())),
        HirKind::Class(_) => pieces.push(Piece::Run(Run::new(tree, 1, Some(1), true)?.into())),
        HirKind::Alternation(_) => pieces.push(Piece::Choice(literals(tree)?)),
        HirKind::Repetition(repeat)
            if (repeat.min, repeat.max, repeat.greedy) == (0, Some(1), true)
                && let Some(literals) = literals(&repeat.sub).filter(|literals| literals.concat().len() > 1) =>
        {
            pieces.push(Piece::Choice(literals.into_iter().chain([Box::default()]).collect()))
        }
        HirKind::Repetition(repeat) => {
            pieces.push(Piece::Run(Run::new(&repeat.sub, repeat.min, repeat.max, repeat.greedy)?.into()))
        }
        HirKind::Look(Look::Start) => pieces.push(Piece::TextStart),
        HirKind::Look(Look::End) => pieces.push(Piece::TextEnd),
        HirKind::Capture(group) => {
            pieces.push(Piece::Mark(2 * group.index as usize));
            flatten(&group.sub, pieces)?;
            pieces.push(Piece::Mark(2 * group.index as usize + 1));
        }
        HirKind::Concat(parts) => parts.iter().try_for_each(|part| flatten(part, pieces))?,
        HirKind::Look(_) => return None,
    }
    Some(())
}

fn first_unmarked(pieces: &[Piece]) -> Option<&Piece> {
    pieces.iter().find(|piece| !matches!(piece, Piece::Mark(_)))
}

impl Sequence {
    /// Returns the sequence of a pattern, if it is one.
    pub fn new(tree: &Hir) -> Option<Sequence> {
        let mut pieces = vec![Piece::Mark(0)];
        flatten(tree, &mut pieces)?;
        pieces.push(Piece::Mark(1));
        let mut is_forced = !pieces.iter().any(|piece| matches!(piece, Piece::Choice(_)));
        let mut rest = &mut pieces[..];
        while let [piece, later @ ..] = rest {
            if let Piece::Run(run) = piece
                && run.min < run.max
            {
                is_forced &= match first_unmarked(later) {
                    Some(Piece::Literal(literal))
                        if run.is_greedy && !run.has_byte[usize::from(literal.bytes()[0])] =>
                    {
                        true
                    }
                    Some(Piece::Literal(literal)) => {
                        run.until = Some(literal.clone());
                        false
                    }
                    Some(Piece::Run(next)) => {
                        next.min > 0 && run.has_byte.iter().zip(next.has_byte).all(|(here, next)| !(*here && next))
                    }
                    _ => true,
                };
                is_forced &= run.is_greedy;
            }
            rest = later;
        }
        Some(Sequence { pieces, is_forced })
    }

    /// Looks for the first match, and writes where its groups start and end. Returns `None` if it cannot tell.
    pub fn search(&self, text: &[u8], slots: &mut [Option<NonMaxUsize>]) -> Option<bool> {
        let start = match first_unmarked(&self.pieces) {
            Some(Piece::Literal(literal)) => literal.forward.find(text),
            Some(Piece::Run(run)) if run.min > 0 => {
                text.iter().position(|byte| run.has_byte[usize::from(*byte)] || !byte.is_ascii())
            }
            _ => Some(0),
        };
        let Some(mut at) = start else { return Some(false) };
        for piece in &self.pieces {
            match piece {
                Piece::Literal(literal) => {
                    let literal = literal.bytes();
                    let found = text[at..].get(..literal.len())?;
                    found.iter().zip(literal).all(|(a, b)| a == b).then_some(())?;
                    at += literal.len();
                }
                Piece::Choice(literals) => at += literals.iter().find(|literal| text[at..].starts_with(literal))?.len(),
                Piece::Run(run) => at += run.length(&text[at..])?,
                Piece::Mark(slot) => slots[*slot] = NonMaxUsize::new(at),
                Piece::TextStart => (at == 0).then_some(())?,
                Piece::TextEnd => (at == text.len()).then_some(())?,
            }
        }
        Some(true)
    }
}
