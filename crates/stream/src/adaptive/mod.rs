//! Chooses how rows are grouped, by the range, the number and the skew of their keys.

pub mod key_statistics;

use std::sync::{Arc, OnceLock};

use arrow::array::{Array, AsArray};
use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_exec::adaptive::{Cache, CompileContext, FilterOrder, Filters, Tunable, Tuned, percent, spread_chunks};
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::values;
use tailrace_jit::{Accumulator, Axis, Emitter, Finder, MAX_AXES, Method, are_narrow, is_axis, slots};
use tailrace_plan::job::{Grouping, Metrics, Step, WatermarkSource};
use tailrace_plan::settings::Strategy;

use crate::adaptive::key_statistics::Keys;
use crate::operators::aggregate::merge::Merging;
use crate::report::Report;

const SAMPLE_KEYS: usize = 1 << 14;
/// With fewer in a sample, grouping is too little of the work to matter.
const LEAST_KEYS: usize = 256;
/// The largest hash tables that are faster than passing rows on: of whole keys, and of slots.
const MOST_TABLE_BYTES: f64 = 16e6;
const MOST_SLOT_TABLE_BYTES: f64 = 200e6;
/// A table that is larger than the cache needs so many rows for each key.
const CACHED_BYTES: f64 = 4e6;
const LEAST_REPEATS: f64 = 1.7;
/// With more keys than this, the owners do better to merge them a bucket at a time.
const MOST_WHOLE_KEYS: f64 = 1.5e6;
/// The generic code finds a smaller array as soon by itself.
const LEAST_ADVISED_SLOTS: usize = 1 << 16;

/// How rows find their groups.
#[derive(Clone, Copy, PartialEq)]
enum Way {
    Find(Finder),
    /// They go to their key's owner, which merges them by this strategy.
    Pass(Strategy),
}

impl Way {
    const ALL: [Way; 7] = [
        Way::Find(Finder::Dense),
        Way::Find(Finder::Hashed),
        Way::Find(Finder::Narrow),
        Way::Find(Finder::SharedDense),
        Way::Find(Finder::SharedHashed),
        Way::Pass(Strategy::Partitioned),
        Way::Pass(Strategy::Sort),
    ];

    fn finder(self) -> Finder {
        if let Way::Find(finder) = self { finder } else { Finder::Hashed }
    }

    fn strategy(self) -> Strategy {
        match self {
            Way::Find(finder) if finder.is_shared() => Strategy::Shared,
            Way::Find(_) => Strategy::Local,
            Way::Pass(strategy) => strategy,
        }
    }

    fn describe(self) -> String {
        let how = match self {
            Way::Find(Finder::Dense) => "in dense arrays where the keys allow",
            Way::Find(Finder::Hashed) => "in hash tables",
            Way::Find(Finder::Narrow) => "in hash tables of keys narrowed to one word",
            Way::Find(Finder::SharedDense) => "in one dense array, with atomics",
            Way::Find(Finder::SharedHashed) => "in one hash table, with atomics",
            Way::Pass(Strategy::Sort) => "by key/pointer arrays at the keys' owners",
            Way::Pass(_) => "and merged a partition at a time by the keys' owners",
        };
        format!("{}, {how}", self.strategy().name())
    }
}

/// A variant of a grouping's loop.
pub struct Variant {
    pub filter_order: FilterOrder,
    pub accumulator: Accumulator,
    pub method: Arc<Method>,
    way: Way,
    /// Whether the owners may try sorting, which is only ever faster for one integer.
    may_sort: bool,
    /// What the method was made for.
    axes: Vec<Axis>,
    keys: f64,
}

impl Variant {
    pub fn merging(&self) -> Merging {
        match self.way {
            Way::Pass(Strategy::Sort) => Merging::SortedBuckets,
            Way::Find(Finder::Dense | Finder::SharedDense) => Merging::Whole,
            Way::Find(_) if self.keys < MOST_WHOLE_KEYS => Merging::Whole,
            _ if self.may_sort => Merging::Buckets,
            _ => Merging::HashedBuckets,
        }
    }

    /// Whether its method must be made anew, now that its way would get these axes and so many keys.
    fn is_outgrown(&self, profile: &Profile, axes: &[Axis], keys: f64) -> bool {
        match self.way.finder() {
            Finder::Hashed => false,
            // The generic code follows a range that moves.
            Finder::Dense => !(0.5..2.0).contains(&(slots(axes) as f64 / slots(&self.axes) as f64)),
            Finder::SharedHashed if keys > 1.5 * self.keys => true,
            Finder::Narrow if keys > 3.0 * self.keys => true,
            _ => !profile.keys.are_on(&self.axes),
        }
    }
}

/// The last loop of a pipeline, if all its accumulators are compiled.
pub struct Groupings {
    grouping: Grouping,
    filters: Filters,
    forced: Option<Strategy>,
    /// Whether the owners merge whole panes, as they close. If not, rows are best grouped at once.
    has_panes: bool,
    workers: usize,
    /// The most bytes of one worker's dense array.
    pub most_dense_bytes: usize,
    report: Arc<Report>,
    probe: OnceLock<Emitter>,
    code: Cache<(Vec<Step>, Finder), Accumulator>,
}

/// What is known of a pane, on one worker.
struct Profile {
    keys: Keys,
    rows: f64,
    /// The axes if all keys are integers, and the slots of an array if there can be one.
    axes: Option<Vec<Axis>>,
    slots: f64,
}

impl Groupings {
    pub fn tuned(
        grouping: &Grouping,
        forced: Option<Strategy>,
        (has_panes, workers, most_dense_bytes): (bool, usize, usize),
        compile_context: &CompileContext,
        report: &Arc<Report>,
        metrics: &Arc<Metrics>,
    ) -> Arc<Tuned<Groupings>> {
        const FIRST_SHARED_KEYS: f64 = 256.0;
        let asked = match forced {
            None | Some(Strategy::Local) => Way::Find(Finder::Dense),
            Some(Strategy::Shared) => Way::Find(Finder::SharedHashed),
            Some(passing) => Way::Pass(passing),
        };
        let way = Some(asked).filter(|way| way.finder().suits(grouping)).unwrap_or(Way::Find(Finder::Dense));
        let why = match forced {
            Some(strategy) if way == asked => format!("grouping = '{}'", strategy.name()),
            Some(strategy) => format!("these keys and aggregates cannot be grouped as '{}'", strategy.name()),
            None => "every grouping starts so".into(),
        };
        metrics.choose("grouping", format!("{}, since {why}", way.describe()));
        // With no profile, the keys have equal parts of a word, around zero.
        let extent = u64::MAX >> (64 - 64 / grouping.keys.len().clamp(1, 64));
        let axis = Axis { base: -((extent / 2) as i64), extent };
        let axes = vec![axis; if way.finder().is_shared() { grouping.keys.len() } else { 0 }];
        let steps = grouping.body.steps.clone();
        let accumulator = Accumulator::new(&compile_context.scope, grouping, steps.clone(), way.finder());
        let groupings = Groupings {
            grouping: grouping.clone(),
            filters: Filters::new(&grouping.body, compile_context),
            forced: forced.map(|_| way.strategy()),
            has_panes,
            workers,
            most_dense_bytes,
            report: report.clone(),
            probe: OnceLock::new(),
            code: Cache::with((steps, way.finder()), accumulator.clone()),
        };
        let (filter_order, method) = (groupings.filters.generic(), method(way, &axes, FIRST_SHARED_KEYS));
        let may_sort = forced.is_none() && matches!(&grouping.keys[..], [key] if is_axis(&key.ty));
        let generic = Variant { filter_order, accumulator, method, way, may_sort, axes, keys: FIRST_SHARED_KEYS };
        Tuned::new(groupings, generic, true, compile_context, metrics)
    }

    fn measure(&self, sample: &Batch) -> Result<Option<Profile>> {
        let (Grouping { keys, body, timing, progress, .. }, compile_context) =
            (&self.grouping, &self.filters.compile_context);
        let probe = self.probe.get_or_init(|| Emitter::of_values(&compile_context.scope, &body.steps, keys));
        let (columns, rows, seen) = self.filters.probe(probe, sample, (spread_chunks(sample.rows, 32), SAMPLE_KEYS))?;
        if rows < compile_context.faults.min_sample_rows(LEAST_KEYS) {
            return Ok(None);
        }
        let rows_read = match timing {
            Some(timing) => {
                let (least, greatest) =
                    compile_context.simd.bounds(&values::<i64>(sample.column(timing.time)?)[..seen]);
                let span = timing.windows.span(timing.windows.pane(least));
                let length = (span.end as f64 - span.start as f64).max(1.0);
                seen as f64 * length / (greatest as f64 - least as f64 + 1.0) / self.workers as f64
            }
            // Groups that update leave with each epoch.
            None if !self.has_panes || *progress != WatermarkSource::None => 4.0 * sample.rows as f64,
            None => f64::INFINITY,
        };
        // The input may end long before a pane would.
        let rows_read = rows_read.min((self.report.expected_rows() / self.workers as f64).max(sample.rows as f64));
        let keys_seen = Keys::new(&Batch::new(columns, rows), compile_context.simd)?;
        let axes = keys_seen.axes(1.0 / 256.0);
        // Coded text has an axis too. So has a look-up's, which is no column of the frame.
        let extent = |(key, axis): (&tailrace_expr::Expr, &Option<Axis>)| match (axis, key.as_column()) {
            (Some(axis), _) => axis.extent as f64,
            (None, Some(slot)) if key.ty == DataType::Utf8 => {
                let dictionary = sample
                    .columns
                    .get(&slot)
                    .map(|column| column.as_any_dictionary_opt().map(|coded| coded.values().len()));
                dictionary.map_or(keys_seen.distinct, |values| values.map_or(f64::INFINITY, |count| count as f64))
            }
            _ => f64::INFINITY,
        };
        Ok(Some(Profile {
            slots: if keys.len() > MAX_AXES { f64::INFINITY } else { keys.iter().zip(&axes).map(extent).product() },
            rows: (rows_read * rows as f64 / seen as f64).max(1.0),
            axes: axes.into_iter().collect(),
            keys: keys_seen,
        }))
    }

    /// The best way, and why. Each bound is looser for the way that runs, so that noise changes nothing.
    fn choose(&self, Profile { keys, rows, axes, slots }: &Profile, current: &Variant) -> (Way, &'static str) {
        let slack = |holds: bool| if holds { 1.5 } else { 1.0 };
        let allows = |strategy| self.forced.is_none_or(|forced| forced == strategy);
        let (key_words, accumulator_words) = current.accumulator.words();
        let (array_bytes, workers) = (8.0 * slots * accumulator_words as f64, self.workers as f64);
        let was_dense = matches!(current.way.finder(), Finder::Dense | Finder::SharedDense);
        // Keys that are always new outrun any array.
        let pays_array = |rows: f64| {
            *slots <= slack(was_dense) * (4.0 * rows + 4096.0) && keys.distinct <= 8.0 * slack(was_dense) * slots
        };
        let fits = |workers: f64| array_bytes <= workers * self.most_dense_bytes as f64;
        let can_share = Finder::SharedDense.suits(&self.grouping) && allows(Strategy::Shared);
        if allows(Strategy::Local) && pays_array(*rows) && fits(1.0) {
            return (Way::Find(Finder::Dense), "their range is small for a pane's rows");
        }
        let is_calm =
            keys.top_share < 0.01 * slack(current.way.finder().is_shared()) && self.has_panes && workers > 2.0;
        if can_share && pays_array(rows * workers) && fits(workers) && (is_calm || self.forced.is_some()) {
            return (Way::Find(Finder::SharedDense), "their range is too large for each worker to have an array");
        }
        if self.forced == Some(Strategy::Shared) {
            return (Way::Find(Finder::SharedHashed), "their range is too large for an array");
        }
        let narrows = Finder::Narrow.suits(&self.grouping) && axes.as_deref().is_some_and(are_narrow);
        let (key_bytes, most_bytes) = match narrows {
            true => (24 * (1 + accumulator_words), MOST_SLOT_TABLE_BYTES),
            false => (24 + 8 * (key_words + accumulator_words), MOST_TABLE_BYTES),
        };
        let most_bytes = slack(matches!(current.way, Way::Find(_))) * most_bytes.min(self.most_dense_bytes as f64);
        let (bytes, repeats) = (keys.among(*rows) * key_bytes as f64, rows / keys.among(*rows));
        let pays = repeats * slack(matches!(current.way, Way::Find(_))) >= LEAST_REPEATS || bytes <= CACHED_BYTES;
        let is_small = (bytes <= most_bytes && pays) || keys.rare_share < 0.05;
        if allows(Strategy::Local) && (is_small || !self.has_panes || self.forced.is_some()) {
            return (
                Way::Find(if narrows { Finder::Narrow } else { Finder::Hashed }),
                "their range is too large for an array",
            );
        }
        (
            Way::Pass(self.forced.unwrap_or(Strategy::Partitioned)),
            "a table of them would be large, for how often they repeat",
        )
    }

    /// The axes of a way, if it can have those that it needs.
    fn axes(way: Way, profile: &Profile) -> Option<Vec<Axis>> {
        let roomy = [8.0, 1.0, 0.25, 0.01, 0.0]
            .into_iter()
            .filter_map(|margin| profile.keys.axes(margin).into_iter().collect::<Option<Vec<_>>>());
        match way.finder() {
            Finder::Hashed => Some(vec![]),
            Finder::Dense => {
                let is_advised =
                    |axes: &Vec<Axis>| axes.len() <= MAX_AXES && are_narrow(axes) && slots(axes) >= LEAST_ADVISED_SLOTS;
                Some(profile.axes.clone().filter(is_advised).unwrap_or_default())
            }
            Finder::SharedDense => profile.axes.clone().filter(|axes| are_narrow(axes)),
            Finder::Narrow | Finder::SharedHashed => roomy.into_iter().find(|axes| are_narrow(axes)),
        }
    }

    /// The way for rows like these, its axes and its keys, if those of the variant that runs will not do.
    fn regroup(&self, sample: &Batch, current: &Variant, metrics: &Metrics) -> Result<Option<(Way, Vec<Axis>, f64)>> {
        if self.grouping.keys.is_empty() {
            return Ok(None);
        }
        let Some(profile) = self.measure(sample)? else { return Ok(None) };
        let (mut way, why) = self.choose(&profile, current);
        let by_chance = self.filters.compile_context.faults.pick(&Way::ALL);
        let is_possible = |way: &Way| {
            way.finder().suits(&self.grouping) && (profile.slots < 1e5 || way.finder() != Finder::SharedDense)
        };
        way = by_chance.filter(is_possible).unwrap_or(way);
        let Some(axes) = Groupings::axes(way, &profile) else { return Ok(None) };
        metrics.choose("grouping", self.explain(way, why, &profile));
        let sharers = if way.finder().is_shared() { self.workers } else { 1 };
        let most_keys = (self.most_dense_bytes * sharers / 16 / (1 + current.accumulator.words().1)) as f64;
        let keys = profile.keys.among(profile.rows * sharers as f64).min(most_keys);
        let changes = way != current.way || current.is_outgrown(&profile, &axes, keys) || by_chance.is_some();
        Ok(changes.then_some((way, axes, keys)))
    }

    /// What the metrics says of a way that has been chosen.
    fn explain(&self, way: Way, why: &str, profile: &Profile) -> String {
        let keys = profile.keys.among(profile.rows * self.workers as f64);
        let why = self.forced.map_or(why.into(), |forced| format!("grouping = '{}'", forced.name()));
        format!(
            "{}, since {why}; a pane has about {keys:.0} keys, and the commonest {} of the rows",
            way.describe(),
            percent(profile.keys.top_share)
        )
    }
}

fn method(way: Way, axes: &[Axis], keys: f64) -> Arc<Method> {
    Arc::new(match way {
        Way::Find(finder) => Method::new(finder, axes.to_vec(), keys as usize),
        Way::Pass(_) => Method::passing(),
    })
}

impl Tunable for Groupings {
    type Variant = Variant;

    fn profile(&self, sample: &Batch, current: &Variant, metrics: &Metrics) -> Result<Option<Variant>> {
        let (filter_order, regrouped) =
            (self.filters.profile(sample, &current.filter_order, metrics)?, self.regroup(sample, current, metrics)?);
        let changes = filter_order != current.filter_order || regrouped.is_some();
        let (method, (way, axes, keys)) = match regrouped {
            Some((way, axes, keys)) => (method(way, &axes, keys), (way, axes, keys)),
            None => (current.method.clone(), (current.way, current.axes.clone(), current.keys)),
        };
        let (scope, mut is_new) = (&self.filters.compile_context.scope, false);
        let accumulator = self.code.get((self.filters.steps(&filter_order), way.finder()), |(steps, finder)| {
            is_new = true;
            Accumulator::new(scope, &self.grouping, steps.clone(), *finder)
        });
        accumulator.prepare(&sample.columns, sample.rows, is_new)?;
        Ok(changes.then_some(Variant {
            filter_order,
            accumulator,
            method,
            way,
            may_sort: current.may_sort,
            axes,
            keys,
        }))
    }
}
