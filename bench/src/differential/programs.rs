//! The views of `graph.sql` and `datalog.sql`, over 64-bit nodes and 32-bit times.
//!
//! Each collection is arranged once for each key, outside a loop if it can be.

use std::collections::BTreeMap;

use clap::ValueEnum;
use differential_dataflow::VecCollection;
use differential_dataflow::algorithms::graphs::propagate::propagate_at;
use differential_dataflow::operators::arrange::{Arranged, TraceAgent};
use differential_dataflow::operators::iterate::Variable;
use differential_dataflow::trace::implementations::{KeyBuilder, KeySpine, ValBuilder, ValSpine};
use timely::order::Product;

pub type Commit = u32;
pub type Pair = (u64, u64);
/// A row of a view, padded with zeros.
pub type Triple = [u64; 3];

type Rows<'scope, Row> = VecCollection<'scope, Commit, Row>;
type Index<'scope, Value = u64> = Arranged<'scope, TraceAgent<ValSpine<u64, Value, Commit, isize>>>;
type Tables<'a, 'scope> = BTreeMap<&'a str, Rows<'scope, Pair>>;
type Views<'scope> = Vec<(&'static str, Rows<'scope, Triple>)>;

const NEXT_ROUND: Product<Commit, u32> = Product { outer: 0, inner: 1 };

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Program {
    Graph,
    Tc,
    TcFrom,
    Sg,
    SgFrom,
    Reach,
    Distances,
    Components,
    PointsTo,
}

impl Program {
    pub fn build<'scope>(self, tables: &Tables<'_, 'scope>) -> Views<'scope> {
        let edges = || tables["edges"].clone();
        let roots = || tables["roots"].clone().map(|(node, _)| node);
        let (name, pairs) = match self {
            Program::Graph => return graph(tables),
            Program::Tc => ("tc", closure(edges())),
            Program::TcFrom => {
                let next = edges().flat_map(|(src, dst)| (src == 0).then_some(dst));
                ("tc_from", reach(edges().arrange_by_key(), next).map(|node| (0, node)))
            }
            Program::Sg => {
                let children = edges().arrange_by_key();
                ("sg", same_generation(children.clone(), children))
            }
            Program::SgFrom => ("sg_from", same_generation_from(edges(), roots())),
            Program::Reach => ("reach", reach(edges().arrange_by_key(), roots()).map(|node| (node, 0))),
            Program::Distances => ("distances", distances(edges().arrange_by_key(), roots())),
            Program::Components => ("components", components(edges())),
            Program::PointsTo => ("points_to", points_to(tables)),
        };
        vec![(name, pairs.map(|(first, second)| [first, second, 0]))]
    }
}

fn flip((first, second): Pair) -> Pair {
    (second, first)
}

/// A path of up to four edges is found from both of its ends.
fn graph<'scope>(tables: &Tables<'_, 'scope>) -> Views<'scope> {
    let edges = &tables["edges"];
    let questions = &tables["questions"];
    let forward = edges.clone().arrange_by_key();
    let backward = edges.clone().map(flip).arrange_by_key();
    let by_node = |rows: &Rows<'scope, (u64, Pair)>| rows.clone().arrange_by_key();
    let follow = |from: Index<'scope, Pair>, index: &Index<'scope>| {
        from.join_core(index.clone(), |_, &question, &node| Some((node, question)))
    };
    let sources = questions.clone().map(|ends| (ends.0, ends));
    let targets = questions.clone().map(|ends| (ends.1, ends));
    let by_source = by_node(&sources);
    let labels = follow(by_source.clone(), &tables["nodes"].clone().arrange_by_key());
    let ahead = follow(by_source, &forward);
    let behind = follow(by_node(&targets), &backward);
    let two_ahead = follow(by_node(&ahead), &forward);
    let two_behind = follow(by_node(&behind), &backward);

    let with_hops = |[none, one, two]: [Rows<'scope, (u64, Pair)>; 3]| {
        let after = |rows: Rows<'scope, _>, hops: u64| rows.map(move |place| (place, hops));
        after(none, 0).concat(after(one, 1)).concat(after(two, 2))
    };
    let paths = with_hops([sources, ahead.clone(), two_ahead.clone()])
        .join_map(with_hops([targets, behind, two_behind]), |&(_, ends), ahead, behind| (ends, ahead + behind))
        .reduce(|_, lengths, least| least.push((*lengths[0].0, 1)));
    let answers = |rows: Rows<'scope, (u64, Pair)>| rows.map(|(found, (src, _))| [src, found, 0]);
    vec![
        ("look_up", answers(labels)),
        ("one_hop", answers(ahead)),
        ("two_hops", answers(two_ahead)),
        ("paths", paths.map(|((src, dst), hops)| [src, dst, hops])),
    ]
}

fn closure(edges: Rows<'_, Pair>) -> Rows<'_, Pair> {
    let outer = edges.scope();
    let forward = edges.clone().arrange_by_key();
    outer.iterative::<u32, _, _>(|inner| {
        let (variable, by_end) = Variable::new(inner, NEXT_ROUND);
        let longer = by_end.join_core(forward.enter(inner), |_, &src, &dst| Some((dst, src)));
        let all = longer.concat(edges.map(flip).enter(inner)).distinct();
        variable.set(all.clone());
        all.leave(outer).map(flip)
    })
}

/// The join reads the arrangement that removes duplicates.
fn reach<'scope>(edges: Index<'scope>, roots: Rows<'scope, u64>) -> Rows<'scope, u64> {
    let outer = roots.scope();
    outer.iterative::<u32, _, _>(|inner| {
        let (variable, next) = Variable::new(inner, NEXT_ROUND);
        let found = roots.enter(inner).concat(next).arrange_by_self();
        let reached = found.reduce_abelian::<_, KeyBuilder<u64, _, isize>, KeySpine<u64, _, isize>, _, _>(
            "Distinct",
            |_, _, once| once.push(((), 1)),
            |batch, &node, changes| {
                batch.clear();
                batch.extend(changes.drain(..).map(|((), time, diff)| ((node, ()), time, diff)));
            },
        );
        variable.set(reached.clone().join_core(edges.enter(inner), |_, _, &dst| Some(dst)));
        reached.as_collection(|&node, _| node).leave(outer)
    })
}

/// Returns pairs whose first node descends along `left`, and whose second descends along `right`.
fn same_generation<'scope>(left: Index<'scope>, right: Index<'scope>) -> Rows<'scope, Pair> {
    let siblings = left.clone().join_core(right.clone(), |_, &x, &y| (x != y).then_some((x, y)));
    let outer = siblings.scope();
    outer.iterative::<u32, _, _>(|inner| {
        let (variable, parents) = Variable::new(inner, NEXT_ROUND);
        let halfway = parents.join_core(left.enter(inner), |_, &y: &u64, &x| Some((y, x)));
        let all =
            halfway.join_core(right.enter(inner), |_, &x, &y| Some((x, y))).concat(siblings.enter(inner)).distinct();
        variable.set(all.clone());
        all.leave(outer)
    })
}

/// This uses magic sets: only a root's ancestors can be the first of a pair that matters.
fn same_generation_from<'scope>(edges: Rows<'scope, Pair>, roots: Rows<'scope, u64>) -> Rows<'scope, Pair> {
    let parents = edges.clone().map(flip).arrange_by_key();
    let ancestors = reach(parents.clone(), roots.clone()).arrange_by_self();
    let lineage = ancestors.join_core(parents, |&child, _, &parent| Some((parent, child)));
    same_generation(lineage.arrange_by_key(), edges.arrange_by_key()).semijoin(roots)
}

fn distances<'scope>(edges: Index<'scope>, roots: Rows<'scope, u64>) -> Rows<'scope, Pair> {
    let outer = roots.scope();
    outer.iterative::<u32, _, _>(|inner| {
        let (variable, next) = Variable::new(inner, NEXT_ROUND);
        let offers = roots.map(|node| (node, 0)).enter(inner).concat(next);
        let least = offers.reduce_abelian::<_, ValBuilder<u64, u64, _, isize>, ValSpine<u64, u64, _, isize>>(
            "Least",
            |_, hops, least| least.push((*hops[0].0, 1)),
        );
        variable.set(least.clone().join_core(edges.enter(inner), |_, hops, &dst| Some((dst, hops + 1))));
        least.as_collection(|&node, &hops| (node, hops)).leave(outer)
    })
}

/// This is differential dataflow's own algorithm, in which small labels spread first, so that few are retracted.
fn components(edges: Rows<'_, Pair>) -> Rows<'_, Pair> {
    let links = edges.clone().map(flip).concat(edges);
    propagate_at(links.clone(), links.map(|(node, _)| (node, node)), |&label| label)
}

fn points_to<'scope>(tables: &Tables<'_, 'scope>) -> Rows<'scope, Pair> {
    let [addresses, copies, loads, stores] =
        ["addresses", "copies", "loads", "stores"].map(|name| tables[name].clone());
    let outer = addresses.scope();
    let loads = loads.map(flip).arrange_by_key();
    let stores = stores.arrange_by_key();
    outer.iterative::<u32, _, _>(|inner| {
        let (variable, known) = Variable::new(inner, NEXT_ROUND);
        let known = known.arrange_by_key();
        let loaded = known.clone().join_core(loads.enter(inner), |_, &object: &u64, &target| Some((object, target)));
        let stored = known.clone().join_core(stores.enter(inner), |_, &object, &source| Some((source, object)));
        let flows = copies.map(flip).enter(inner).concat(loaded).concat(stored);
        let all = flows.join_core(known, |_, &target, &object| Some((target, object))).concat(addresses.enter(inner));
        let all = all.distinct();
        variable.set(all.clone());
        all.leave(outer)
    })
}
