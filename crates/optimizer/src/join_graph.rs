//! Chooses the order of a join of many inputs. Both engines describe their joins as a [`JoinGraph`].
//!
//! A job may build a hash table of any partial result, and so asks for the cheapest tree. A view looks each changed row
//! up in one input after another, and so asks for a path.

/// The inputs of an inner join, and what is expected of the conditions between them.
pub struct JoinGraph {
    /// The inputs, which all else names by their positions here.
    pub inputs: Vec<JoinInput>,
    /// The keys.
    pub classes: Vec<KeyClass>,
    /// For each other condition on several inputs, those inputs and the share of rows that meet it.
    pub conditions: Vec<(Vec<usize>, f64)>,
}

/// What is expected of one input of a join.
pub struct JoinInput {
    /// Its rows that meet its own conditions.
    pub rows: f64,
    /// All its rows.
    pub unfiltered_rows: f64,
    /// The bytes of each row that the join passes on.
    pub row_bytes: f64,
}

/// Values that must all be equal, one from each of some inputs.
pub struct KeyClass {
    /// Those inputs.
    pub inputs: Vec<usize>,
    /// How many distinct values they have between them.
    pub domain: f64,
    /// Whether nothing is known of the values, so that there may be far fewer.
    pub is_guess: bool,
}

/// An order of hash joins.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum JoinTree {
    Input(usize),
    /// The probe side, and then the build side.
    Join(Box<[JoinTree; 2]>),
}

impl JoinTree {
    /// Returns its inputs from left to right. The first is the one that is streamed through the others.
    pub fn inputs(&self) -> Vec<usize> {
        match self {
            JoinTree::Input(input) => vec![*input],
            JoinTree::Join(sides) => sides.iter().flat_map(JoinTree::inputs).collect(),
        }
    }
}

/// What joining some of the inputs in one order gives and costs. The unit of cost is one probe of a small table.
#[derive(Clone, Copy)]
struct Partial {
    /// One bit for each input.
    inputs: u32,
    rows: f64,
    /// The rows that there may be at worst. See [`JoinGraph::most_rows`].
    most_rows: f64,
    row_bytes: f64,
    cost: f64,
}

impl JoinGraph {
    /// The most inputs for which a tree is chosen.
    pub(crate) const MOST_INPUTS: usize = u32::BITS as usize;

    /// Returns how many rows of `input` are expected to match one row of the join of the inputs `known`.
    pub fn matches(&self, known: &[usize], input: usize) -> f64 {
        self.inputs[input].rows * self.selectivity(|other| known.contains(&other), |other| other == input).0
    }

    /// Returns the rows that the join of the first two inputs gives if no filter drops any, and guessed keys match all
    /// pairs.
    pub(crate) fn most_rows(&self) -> f64 {
        let pairs = self.inputs[0].unfiltered_rows * self.inputs[1].unfiltered_rows;
        pairs * self.greatest_share(|input| input == 0, |input| input == 1)
    }

    /// Returns the share of all pairs of rows of two sets of inputs that may match at worst.
    fn greatest_share(&self, is_left: impl Fn(usize) -> bool, is_right: impl Fn(usize) -> bool) -> f64 {
        let spans =
            |class: &&KeyClass| class.inputs.iter().any(|i| is_left(*i)) && class.inputs.iter().any(|i| is_right(*i));
        let known = self.classes.iter().filter(spans).filter(|class| !class.is_guess);
        1.0 / known.map(|class| class.domain).fold(1.0, f64::max)
    }

    /// Returns an order that begins with `start`, in which each next input is the one with the fewest matches. An input
    /// comes only where `may_follow` allows it after those before it, and if none may there is no path.
    pub fn path(&self, start: usize, may_follow: impl Fn(&[usize], usize) -> bool) -> Option<Vec<usize>> {
        let mut order = vec![start];
        let mut is_known = vec![false; self.inputs.len()];
        is_known[start] = true;
        while order.len() < self.inputs.len() {
            let rate = |input: usize| {
                let (share, has_key) = self.selectivity(|other| is_known[other], |other| other == input);
                let JoinInput { rows, unfiltered_rows, .. } = self.inputs[input];
                (!has_key && unfiltered_rows > 1.0, rows * share, input)
            };
            let candidates = (0..self.inputs.len()).filter(|input| !is_known[*input] && may_follow(&order, *input));
            let (.., next) = candidates.map(rate).min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)))?;
            order.push(next);
            is_known[next] = true;
        }
        Some(order)
    }

    /// Returns the share of all pairs of rows of two sets of inputs that match, and whether the sets have a key in
    /// common.
    fn selectivity(&self, is_left: impl Fn(usize) -> bool, is_right: impl Fn(usize) -> bool) -> (f64, bool) {
        let spans = |inputs: &[usize]| inputs.iter().any(|i| is_left(*i)) && inputs.iter().any(|i| is_right(*i));
        let keys = || self.classes.iter().filter(|class| spans(&class.inputs));
        let mut combinations: f64 = keys().map(|class| class.domain).product();
        if keys().nth(1).is_some() {
            // The columns of a composite key depend on each other: two tables share no more values than the smaller has
            // rows.
            let holders = keys().take(1).flat_map(|class| &class.inputs);
            let holders = holders.filter(|input| keys().all(|class| class.inputs.contains(input)));
            let least_rows = |is_side: &dyn Fn(usize) -> bool| {
                let rows = holders.clone().filter(|input| is_side(**input)).map(|i| self.inputs[*i].unfiltered_rows);
                rows.reduce(f64::min)
            };
            if let Some((left, right)) = least_rows(&is_left).zip(least_rows(&is_right)) {
                let widest = keys().map(|class| class.domain).fold(1.0, f64::max);
                combinations = combinations.min(left.min(right).max(widest));
            }
        }
        let is_ready = |inputs: &[usize]| spans(inputs) && inputs.iter().all(|i| is_left(*i) || is_right(*i));
        let others: f64 =
            self.conditions.iter().filter(|(inputs, _)| is_ready(inputs)).map(|(_, share)| share).product();
        (others / combinations, keys().next().is_some())
    }

    /// Returns the cheapest tree in which every join has a key, or has one of `single_rows` as its build side. If
    /// `probe` is given, that input is in no build side. There is no tree if the keys do not connect the inputs.
    ///
    /// The result of a join becomes a build side only if `fits` holds for its rows at worst, and for the bytes of each.
    pub(crate) fn best_tree(
        &self,
        probe: Option<usize>,
        single_rows: &[usize],
        fits: impl Fn(f64, f64) -> bool,
    ) -> Option<JoinTree> {
        /// Every tree over this many parts is tried, which takes about a millisecond.
        const MOST_PARTS: usize = 9;
        let join = |left: &Partial, right: &Partial| {
            let has = |side: &Partial, input: usize| side.inputs >> input & 1 == 1;
            let (share, has_key) = self.selectivity(|input| has(left, input), |input| has(right, input));
            let is_single_row = single_rows.iter().any(|input| right.inputs == 1 << input);
            let is_allowed = (has_key || is_single_row) && !probe.is_some_and(|probe| has(right, probe));
            let may_build = right.inputs.is_power_of_two() || fits(right.most_rows, right.row_bytes);
            let greatest_share = || self.greatest_share(|input| has(left, input), |input| has(right, input));
            (is_allowed && may_build).then(|| left.join(right, share, greatest_share()))
        };
        let part = |(index, input): (usize, &JoinInput)| {
            let partial = Partial {
                inputs: 1 << index,
                rows: input.rows,
                most_rows: input.unfiltered_rows,
                row_bytes: input.row_bytes,
                cost: 0.0,
            };
            (partial, JoinTree::Input(index))
        };
        let mut parts = Vec::from_iter(self.inputs.iter().enumerate().map(part));

        // Of many inputs, those that are cheapest to join are joined first, until few enough parts are left.
        while parts.len() > MOST_PARTS {
            let pairs = (0..parts.len()).flat_map(|a| (0..parts.len()).filter(move |b| *b != a).map(move |b| (a, b)));
            let joins = pairs.filter_map(|(a, b)| Some((a, b, join(&parts[a].0, &parts[b].0)?)));
            let added = |(a, b, joined): &(usize, usize, Partial)| joined.cost - parts[*a].0.cost - parts[*b].0.cost;
            let (a, b, joined) = joins.min_by(|x, y| added(x).total_cmp(&added(y)))?;
            parts[a] = (joined, JoinTree::Join([parts[a].1.clone(), parts[b].1.clone()].into()));
            parts.remove(b);
        }

        // For each set of parts, this is the cheapest join of them and the subset that is its probe side.
        let mut best: Vec<Option<(Partial, usize)>> = vec![None; 1 << parts.len()];
        for set in 1..best.len() {
            if set.is_power_of_two() {
                best[set] = Some((parts[set.ilog2() as usize].0, set));
                continue;
            }
            let next_subset = |subset: &usize| Some(subset.wrapping_sub(set) & set).filter(|next| *next != set);
            let splits = std::iter::successors(next_subset(&0), next_subset);
            let joins = splits.filter_map(|left| Some((join(&best[left]?.0, &best[set ^ left]?.0)?, left)));
            best[set] = joins.min_by(|a, b| a.0.cost.total_cmp(&b.0.cost));
        }
        fn tree(set: usize, best: &[Option<(Partial, usize)>], parts: &[(Partial, JoinTree)]) -> Option<JoinTree> {
            Some(match best[set]?.1 {
                left if left == set => parts[set.ilog2() as usize].1.clone(),
                left => JoinTree::Join([tree(left, best, parts)?, tree(set ^ left, best, parts)?].into()),
            })
        }
        tree(best.len() - 1, &best, &parts)
    }
}

impl Partial {
    /// Probes a hash table of `build` with these rows, where `share` of all pairs match, or `greatest_share` at worst.
    fn join(&self, build: &Partial, share: f64, greatest_share: f64) -> Partial {
        /// A table of so many rows has left the processor's cache, which doubles the cost of a probe.
        const CACHED_ROWS: f64 = 200_000.0;
        const INSERT_COST: f64 = 6.0;
        const COPY_COST_PER_BYTE: f64 = 0.15;
        let rows = (self.rows * build.rows * share).max(1.0);
        let probing = self.rows * (1.0 + (build.rows / CACHED_ROWS).min(2.0));
        let building = build.rows * (INSERT_COST + COPY_COST_PER_BYTE * build.row_bytes);
        Partial {
            inputs: self.inputs | build.inputs,
            rows,
            most_rows: self.most_rows * build.most_rows * greatest_share,
            row_bytes: self.row_bytes + build.row_bytes,
            cost: self.cost + build.cost + probing + building + rows / 2.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A fact table, and one dimension for each of `kept`, which is the share of its 1,000 rows that its filter keeps.
    fn star(kept: &[f64]) -> JoinGraph {
        let input = |rows, unfiltered_rows| JoinInput { rows, unfiltered_rows, row_bytes: 8.0 };
        let dimensions = kept.iter().map(|share| input(1000.0 * share, 1000.0));
        JoinGraph {
            inputs: dimensions.chain([input(1e7, 1e7)]).collect(),
            classes: (0..kept.len())
                .map(|index| KeyClass { inputs: vec![index, kept.len()], domain: 1000.0, is_guess: false })
                .collect(),
            conditions: vec![],
        }
    }

    #[test]
    fn the_fact_table_meets_the_most_selective_dimension_first() {
        let graph = star(&[1.0, 0.01, 0.5]);
        assert_eq!(graph.best_tree(None, &[], |_, _| true).unwrap().inputs(), [3, 1, 2, 0]);
        assert_eq!(graph.path(3, |_, _| true).unwrap(), [3, 1, 2, 0]);
        assert_eq!(graph.best_tree(Some(0), &[], |_, _| true).unwrap().inputs()[0], 0);
    }

    #[test]
    fn many_inputs_are_each_joined_once() {
        let mut inputs = star(&[0.9; 31]).best_tree(None, &[], |_, _| true).unwrap().inputs();
        assert_eq!(inputs[0], 31);
        inputs.sort_unstable();
        assert_eq!(inputs, Vec::from_iter(0..32));
    }

    #[test]
    fn only_a_single_row_is_joined_without_a_key() {
        let mut graph = star(&[1.0, 0.001]);
        graph.classes.pop();
        assert_eq!(graph.best_tree(None, &[], |_, _| true), None);
        assert!(graph.best_tree(None, &[1], |_, _| true).is_some());
    }
}
