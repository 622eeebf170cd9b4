//! The queries of `workloads/nexmark.sql`. Days and minutes stay numbers, and are never formatted.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use dbsp::algebra::UnimplementedSemigroup;
use dbsp::operator::{Fold, Max};
use dbsp::typed_batch::ZSet;
use dbsp::utils::{Tup2, Tup3, Tup4, Tup5, Tup7};
use dbsp::{DBData, OrdIndexedZSet, OrdZSet, RootCircuit, Stream};
use regex::Regex;

use crate::{Auction, Bid, Person};

type Rows<T> = Stream<RootCircuit, OrdZSet<T>>;
type Keyed<K, V> = Stream<RootCircuit, OrdIndexedZSet<K, V>>;
type Pair = Tup2<i64, i64>;
type Counts = Tup4<i64, i64, i64, i64>;
type Group = Tup2<String, i64>;

const SECOND: i64 = 1_000_000;
const TEN: i64 = 10 * SECOND;
const HOUR: i64 = 3600 * SECOND;

/// Whether a query reads people, auctions and bids.
pub fn inputs(name: &str) -> [bool; 3] {
    let has_people = matches!(name, "q3" | "q8");
    [has_people, has_people || matches!(name, "q4" | "q6" | "q9" | "q20"), !has_people]
}

pub struct Query {
    pub people: Rows<Person>,
    pub auctions: Rows<Auction>,
    pub bids: Rows<Bid>,
    pub rows: Arc<AtomicI64>,
}

/// One for all prices, and one for its rank.
fn counts(price: i64) -> Counts {
    Tup4(1, (price < 10_000).into(), (10_000..1_000_000).contains(&price).into(), (price >= 1_000_000).into())
}

/// Each key's values, in order.
fn sorted<V: DBData>(values: &Keyed<i64, V>) -> Keyed<i64, Vec<V>> {
    let step =
        |all: &mut Vec<V>, value: &V, weight: i64| all.extend(std::iter::repeat_n(value.clone(), weight as usize));
    values.aggregate(Fold::<_, _, UnimplementedSemigroup<_>, _, _>::new(vec![], step))
}

impl Query {
    fn give<T: DBData>(&self, result: Rows<T>) {
        let rows = self.rows.clone();
        result.inspect(move |changes| _ = rows.fetch_add(changes.weighted_count(), Relaxed));
    }

    /// For each auction, its `column`, and the price and time of each bid while it was open.
    fn offers(&self, column: fn(&Auction) -> i64) -> Keyed<Pair, Pair> {
        let auctions = self.auctions.map_index(move |record| (record.0, Tup3(record.5, record.6, column(record))));
        auctions.join_index(&self.bids.map_index(|bid| (bid.0, Tup2(bid.2, bid.5))), |id, auction, bid| {
            (auction.0..=auction.1).contains(&bid.1).then_some((Tup2(*id, auction.2), Tup2(bid.0, -bid.1)))
        })
    }

    /// Bids, bidders and auctions, in all and by rank.
    fn statistics(&self, group: fn(&Bid) -> Group) -> Keyed<Group, Tup3<Counts, Counts, Counts>> {
        let total = |rows: Keyed<Group, Counts>| rows.aggregate_linear_postprocess(|record| *record, |sum| sum);
        let different = |id: fn(&Bid) -> i64| {
            let seen = self.bids.map_index(move |bid| (Tup2(group(bid), id(bid)), counts(bid.2)));
            let seen = seen.aggregate_linear_postprocess(
                |record| *record,
                |sum| Tup4(1, sum.1.min(1), sum.2.min(1), sum.3.min(1)),
            );
            total(seen.map_index(|(key, seen): (_, &Counts)| (key.0.clone(), *seen)))
        };
        let bids = total(self.bids.map_index(move |bid| (group(bid), counts(bid.2))));
        let both = bids.join_index(&different(|bid| bid.1), |key, a, b| Some((key.clone(), Tup2(*a, *b))));
        both.join_index(&different(|bid| bid.0), |key, both, c| Some((key.clone(), Tup3(both.0, both.1, *c))))
    }

    pub fn build(&self, name: &str) {
        let Query { people, auctions, bids, .. } = self;
        let count = |rows: Keyed<Pair, ()>| rows.aggregate_linear_postprocess(|()| 1i64, |sum| sum);
        let by_auction = || bids.map_index(|bid| (bid.0, bid.clone()));
        match name {
            "q0" => self.give(bids.map(|bid| Tup5(bid.0, bid.1, bid.2, bid.5, bid.6.clone()))),
            "q1" => self.give(bids.map(|bid| Tup5(bid.0, bid.1, 908 * bid.2, bid.5, bid.6.clone()))),
            "q2" => self.give(bids.flat_map(|bid| (bid.0 % 123 == 0).then_some(Tup2(bid.0, bid.2)))),
            "q3" => {
                let sellers = people.flat_map_index(|record| {
                    ["or", "id", "ca"]
                        .contains(&&*record.5)
                        .then(|| (record.0, Tup3(record.1.clone(), record.4.clone(), record.5.clone())))
                });
                let wanted = auctions.flat_map_index(|record| (record.8 == 10).then_some((record.7, record.0)));
                self.give(wanted.join(&sellers, |_, id, seller| Tup2(seller.clone(), *id)))
            }
            "q4" => {
                let sales = self.offers(|record| record.8).aggregate(Max).map_index(|(key, best)| (key.1, best.0));
                let means = sales.aggregate_linear_postprocess(|price| Tup2(*price, 1i64), |sum| sum.0 / sum.1);
                self.give(means.map(|(category, mean)| Tup2(*category, *mean)))
            }
            "q5" => {
                let hops = bids
                    .flat_map_index(|bid| [0, 1, 2, 3, 4].map(|back| (Tup2(bid.5 / (2 * SECOND) - back, bid.0), ())));
                let counts = count(hops);
                let most = counts.map_index(|(key, count)| (key.0, *count)).aggregate(Max);
                let by_count = counts.map_index(|(key, count)| (Tup2(key.0, *count), key.1));
                self.give(by_count.join(&most.map_index(|(hop, most)| (Tup2(*hop, *most), ())), |key, auction, ()| {
                    Tup2(*auction, key.1)
                }))
            }
            "q6" => {
                let sales = self
                    .offers(|record| record.7)
                    .aggregate(Max)
                    .map_index(|(key, best)| (key.1, Tup2(-best.1, best.0)));
                self.give(sorted(&sales).flat_map(|(seller, sales)| {
                    let mean = |last: &[Pair]| last.iter().map(|sale| sale.1).sum::<i64>() / last.len() as i64;
                    Vec::from_iter(
                        (0..sales.len()).map(|at| Tup3(*seller, sales[at].0, mean(&sales[at.saturating_sub(9)..=at]))),
                    )
                }))
            }
            "q7" => {
                let most = bids.map_index(|bid| (bid.5 / TEN, bid.2)).aggregate(Max);
                let all =
                    bids.map_index(|bid| (Tup2(bid.5 / TEN, bid.2), Tup5(bid.0, bid.2, bid.1, bid.5, bid.6.clone())));
                self.give(
                    all.join(&most.map_index(|(window, most)| (Tup2(*window, *most), ())), |_, bid, ()| bid.clone()),
                )
            }
            "q8" => {
                let sellers = count(auctions.map_index(|record| (Tup2(record.7, record.5 / TEN), ())));
                let new = people.map_index(|record| (Tup2(record.0, record.6 / TEN), record.1.clone()));
                self.give(new.join(&sellers, |key, name, _| Tup2(name.clone(), *key)))
            }
            "q9" => {
                let auctions = auctions.map_index(|record| (record.0, record.clone()));
                let ranked = bids.map_index(|bid| (bid.0, Tup5(bid.2, -bid.5, bid.0, bid.1, bid.6.clone())));
                let open = auctions.map_index(|(id, record)| (*id, Tup2(record.5, record.6)));
                let offers = open.join_index(&ranked, |id, open, bid| {
                    (open.0..=open.1).contains(&-bid.1).then(|| (*id, bid.clone()))
                });
                self.give(offers.aggregate(Max).join(&auctions, |_, bid, auction| Tup2(auction.clone(), bid.clone())))
            }
            "q11" => self.give(sorted(&bids.map_index(|bid| (bid.1, bid.5))).flat_map(|(bidder, times)| {
                let session =
                    |record: &[i64]| Tup4(*bidder, record.len() as i64, record[0], record[record.len() - 1] + TEN);
                Vec::from_iter(times.chunk_by(|a, b| b - a <= TEN).map(session))
            })),
            "q12" => {
                let began = std::time::Instant::now();
                let counts = count(bids.map_index(move |bid| (Tup2(bid.1, began.elapsed().as_secs() as i64 / 10), ())));
                self.give(counts.map(|(key, count)| Tup3(key.0, *count, key.1)))
            }
            "q13" => {
                let side = Vec::from_iter((0..10_000).map(|key| key.to_string()));
                self.give(bids.map(move |bid| Tup5(bid.0, bid.1, bid.2, bid.5, side[bid.0 as usize % 10_000].clone())))
            }
            "q14" => self.give(bids.flat_map(|bid| {
                let kind = match bid.5 / HOUR % 24 {
                    8..=18 => "dayTime",
                    7 | 19 => "otherTime",
                    _ => "nightTime",
                };
                let row = || {
                    Tup7(
                        bid.0,
                        bid.1,
                        908 * bid.2,
                        kind.to_owned(),
                        bid.6.clone(),
                        bid.5,
                        bid.6.matches('c').count() as i64,
                    )
                };
                (1_000_000_001..50_000_000_000).contains(&(908 * bid.2)).then(row)
            })),
            "q15" => {
                let all = self.statistics(|bid| Tup2(String::new(), bid.5 / (24 * HOUR)));
                self.give(all.map(|(key, all)| Tup3(key.clone(), 0i64, *all)))
            }
            "q16" => {
                let group = |bid: &Bid| Tup2(bid.3.clone(), bid.5 / (24 * HOUR));
                let minutes = bids.map_index(move |bid| (group(bid), bid.5 / (60 * SECOND))).aggregate(Max);
                self.give(self.statistics(group).join(&minutes, |key, all, minute| Tup3(key.clone(), *minute, *all)))
            }
            "q17" => {
                let prices = bids.map_index(|bid| (Tup2(bid.0, bid.5 / (24 * HOUR)), bid.2));
                let sums = prices.aggregate_linear_postprocess(|price| Tup2(counts(*price), *price), |sum| sum);
                let (least, most) = (prices.aggregate(dbsp::operator::Min), prices.aggregate(Max));
                let bounds = least.join_index(&most, |key, least, most| Some((*key, Tup2(*least, *most))));
                self.give(sums.join(&bounds, |key, sums, bounds| Tup4(*key, *sums, *bounds, sums.1 / sums.0.0)))
            }
            "q18" => {
                let timed = bids.map_index(|bid| (Tup2(bid.1, bid.0), Tup2(Tup2(bid.5, 0i64), bid.clone())));
                self.give(timed.topk_desc(1).map(|(_, record)| record.1.clone()))
            }
            "q19" => {
                let priced = bids.map_index(|bid| (Tup2(bid.0, 0i64), Tup2(Tup2(bid.2, -bid.5), bid.clone())));
                self.give(priced.topk_desc(10).map(|(_, record)| record.1.clone()))
            }
            "q20" => {
                let wanted = auctions.flat_map_index(|record| (record.8 == 10).then(|| (record.0, record.clone())));
                self.give(by_auction().join(&wanted, |_, bid, auction| Tup2(bid.clone(), auction.clone())))
            }
            "q21" => {
                let pattern = Regex::new("(&|^)channel_id=([^&]*)").expect("it is valid");
                self.give(bids.flat_map(move |bid| {
                    let known = ["apple", "google", "facebook", "baidu"]
                        .iter()
                        .position(|record| record.eq_ignore_ascii_case(&bid.3));
                    let given = || {
                        pattern.captures(&bid.4).map(|record| record[2].to_owned()).filter(|record| !record.is_empty())
                    };
                    known.map(|id| id.to_string()).or_else(given).map(|id| Tup5(bid.0, bid.1, bid.2, bid.3.clone(), id))
                }))
            }
            "q22" => self.give(bids.map(|bid| {
                let mut folders = bid.4.split('/').skip(3);
                let mut next = || folders.next().unwrap_or_default().to_owned();
                Tup5(bid.0, bid.1, bid.2, bid.3.clone(), Tup3(next(), next(), next()))
            })),
            _ => panic!("there is no query {name}"),
        }
    }
}
