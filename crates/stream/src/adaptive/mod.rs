//! Chooses how rows are grouped, by the range, the number and the skew of their keys.

pub mod key_statistics;

use std::sync::{Arc, OnceLock};

use arrow::array::{Array, AsArray};
use arrow::datatypes::DataType;
use tailrace_common::Result;
use tailrace_exec::adaptive::{Cache, CompileContext, FilterOrder, Filters, Tunable, Tuned, percent, spread_chunks};
use tailrace_exec::batch::Batch;
use tailrace_exec::columns::values;
use tailrace_jit::{Axis, Emitter, Finder, GroupingLoop, MAX_AXES, Method, are_narrow, is_axis, slots};
use tailrace_plan::job::{Grouping, Metrics, Step, WatermarkSource};
use tailrace_plan::settings::Strategy;

use crate::adaptive::key_statistics::KeyStatistics;
use crate::report::Report;

const SAMPLE_KEYS: usize = 1 << 14;
/// If a sample has fewer keys, grouping is too little of the work to matter.
const MIN_KEYS: usize = 256;
/// The largest hash tables that are faster than sending rows on ungrouped: of whole keys, and of narrowed keys.
const MAX_TABLE_BYTES: f64 = 16e6;
const MAX_SLOT_TABLE_BYTES: f64 = 200e6;
/// A table that is larger than `CACHED_BYTES` pays only with `MIN_REPEATS` rows for each key.
const CACHED_BYTES: f64 = 4e6;
const MIN_REPEATS: f64 = 1.7;
/// With more keys than this, the keys' owners do better to merge a bucket at a time.
const MAX_WHOLE_KEYS: f64 = 1.5e6;
/// A smaller dense array needs no hint, since the generic code finds its bounds as quickly.
const MIN_ADVISED_SLOTS: usize = 1 << 16;

/// How a key's owner merges the groups of a window.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MergeStrategy {
    /// In one table of all its keys.
    Whole,
    /// A bucket at a time, by hashing.
    HashedBuckets,
    /// A bucket at a time, by sorting.
    SortedBuckets,
    /// A bucket at a time, by whichever of the two proves faster.
    FasterBuckets,
}

/// How rows find their groups.
#[derive(Clone, Copy, PartialEq)]
enum GroupingMode {
    /// The worker that reads a row finds its group.
    Find(Finder),
    /// Rows go ungrouped to their key's owner, which merges them by this strategy.
    Pass(Strategy),
}

impl GroupingMode {
    const ALL: [GroupingMode; 7] = [
        GroupingMode::Find(Finder::Dense),
        GroupingMode::Find(Finder::Hashed),
        GroupingMode::Find(Finder::Narrow),
        GroupingMode::Find(Finder::SharedDense),
        GroupingMode::Find(Finder::SharedHashed),
        GroupingMode::Pass(Strategy::Partitioned),
        GroupingMode::Pass(Strategy::Sort),
    ];

    fn finder(self) -> Finder {
        if let GroupingMode::Find(finder) = self { finder } else { Finder::Hashed }
    }

    fn strategy(self) -> Strategy {
        match self {
            GroupingMode::Find(finder) if finder.is_shared() => Strategy::Shared,
            GroupingMode::Find(_) => Strategy::Local,
            GroupingMode::Pass(strategy) => strategy,
        }
    }

    fn describe(self) -> String {
        let how = match self {
            GroupingMode::Find(Finder::Dense) => "in dense arrays where the keys allow",
            GroupingMode::Find(Finder::Hashed) => "in hash tables",
            GroupingMode::Find(Finder::Narrow) => "in hash tables of keys narrowed to one word",
            GroupingMode::Find(Finder::SharedDense) => "in one dense array, with atomics",
            GroupingMode::Find(Finder::SharedHashed) => "in one hash table, with atomics",
            GroupingMode::Pass(Strategy::Sort) => "by key/pointer arrays at the keys' owners",
            GroupingMode::Pass(_) => "and merged a partition at a time by the keys' owners",
        };
        format!("{}, {how}", self.strategy().name())
    }
}

/// A variant of a grouping's loop.
pub struct Variant {
    pub filter_order: FilterOrder,
    pub accumulator: GroupingLoop,
    pub method: Arc<Method>,
    mode: GroupingMode,
    /// Whether the owners may try sorting, which is only ever faster for a single integer key.
    may_sort: bool,
    /// The ranges of the keys, and their number, that the method was sized for.
    axes: Vec<Axis>,
    keys: f64,
}

impl Variant {
    /// Returns how the keys' owners should merge the groups that this variant makes.
    pub fn merge_strategy(&self) -> MergeStrategy {
        match self.mode {
            GroupingMode::Pass(Strategy::Sort) => MergeStrategy::SortedBuckets,
            GroupingMode::Find(Finder::Dense | Finder::SharedDense) => MergeStrategy::Whole,
            GroupingMode::Find(_) if self.keys < MAX_WHOLE_KEYS => MergeStrategy::Whole,
            _ if self.may_sort => MergeStrategy::FasterBuckets,
            _ => MergeStrategy::HashedBuckets,
        }
    }

    /// Returns true if the method must be rebuilt, since a new one would be sized for `axes` and `keys`.
    fn is_outgrown(&self, profile: &Profile, axes: &[Axis], keys: f64) -> bool {
        match self.mode.finder() {
            Finder::Hashed => false,
            // The generic code follows a range that moves, so only a change of size matters.
            Finder::Dense => !(0.5..2.0).contains(&(slots(axes) as f64 / slots(&self.axes) as f64)),
            Finder::SharedHashed if keys > 1.5 * self.keys => true,
            Finder::Narrow if keys > 3.0 * self.keys => true,
            _ => !profile.keys.are_on(&self.axes),
        }
    }
}

/// What limits the choice of a grouping method.
pub struct GroupingOptions {
    /// The strategy that the `grouping` setting demands.
    pub forced: Option<Strategy>,
    /// Whether the keys' owners merge whole panes as those close. If not, rows are best grouped at once.
    pub has_panes: bool,
    /// The number of workers in this process.
    pub workers: usize,
    /// The most memory for one worker's dense array.
    pub max_dense_bytes: usize,
}

/// The last loop of a pipeline, which adds rows to groups whose accumulators are all compiled.
pub struct AdaptiveGrouping {
    grouping: Grouping,
    filters: Filters,
    pub options: GroupingOptions,
    report: Arc<Report>,
    probe: OnceLock<Emitter>,
    code: Cache<(Vec<Step>, Finder), GroupingLoop>,
}

/// What a sample predicts of one pane on one worker.
struct Profile {
    keys: KeyStatistics,
    rows: f64,
    /// The axes if all keys are integers, and the length of a dense array, which is infinite if there can be none.
    axes: Option<Vec<Axis>>,
    slots: f64,
}

impl AdaptiveGrouping {
    /// Returns a grouping in its generic variant.
    pub fn tuned(
        grouping: &Grouping,
        options: GroupingOptions,
        compile_context: &CompileContext,
        report: &Arc<Report>,
        metrics: &Arc<Metrics>,
    ) -> Arc<Tuned<AdaptiveGrouping>> {
        const FIRST_SHARED_KEYS: f64 = 256.0;
        let forced = options.forced;
        let asked = match forced {
            None | Some(Strategy::Local) => GroupingMode::Find(Finder::Dense),
            Some(Strategy::Shared) => GroupingMode::Find(Finder::SharedHashed),
            Some(passing) => GroupingMode::Pass(passing),
        };
        let mode =
            Some(asked).filter(|mode| mode.finder().suits(grouping)).unwrap_or(GroupingMode::Find(Finder::Dense));
        let why = match forced {
            Some(strategy) if mode == asked => format!("grouping = '{}'", strategy.name()),
            Some(strategy) => format!("these keys and aggregates cannot be grouped as '{}'", strategy.name()),
            None => "every grouping starts so".into(),
        };
        metrics.choose("grouping", format!("{}, since {why}", mode.describe()));
        // Without a profile, each key gets an equal share of a word's bits, centred on zero.
        let extent = u64::MAX >> (64 - 64 / grouping.keys.len().clamp(1, 64));
        let axis = Axis { base: -((extent / 2) as i64), extent };
        let axes = vec![axis; if mode.finder().is_shared() { grouping.keys.len() } else { 0 }];
        let steps = grouping.body.steps.clone();
        let accumulator = GroupingLoop::new(&compile_context.scope, grouping, steps.clone(), mode.finder());
        let groupings = AdaptiveGrouping {
            grouping: grouping.clone(),
            filters: Filters::new(&grouping.body, compile_context),
            options: GroupingOptions { forced: forced.map(|_| mode.strategy()), ..options },
            report: report.clone(),
            probe: OnceLock::new(),
            code: Cache::with((steps, mode.finder()), accumulator.clone()),
        };
        let filter_order = groupings.filters.generic();
        let method = method(mode, &axes, FIRST_SHARED_KEYS);
        let may_sort = forced.is_none() && matches!(&grouping.keys[..], [key] if is_axis(&key.ty));
        let generic = Variant { filter_order, accumulator, method, mode, may_sort, axes, keys: FIRST_SHARED_KEYS };
        Tuned::new(groupings, generic, true, compile_context, metrics)
    }

    fn measure(&self, sample: &Batch) -> Result<Option<Profile>> {
        let Grouping { keys, body, assigner, watermark_source, .. } = &self.grouping;
        let compile_context = &self.filters.compile_context;
        let probe = self.probe.get_or_init(|| Emitter::of_values(&compile_context.scope, &body.steps, keys));
        let (columns, rows, seen) = self.filters.probe(probe, sample, (spread_chunks(sample.rows, 32), SAMPLE_KEYS))?;
        if rows < compile_context.faults.min_sample_rows(MIN_KEYS) {
            return Ok(None);
        }
        let rows_read = match assigner {
            Some(assigner) => {
                let (least, greatest) =
                    compile_context.simd.bounds(&values::<i64>(sample.column(assigner.time)?)[..seen]);
                let span = assigner.windows.span(assigner.windows.pane(least));
                let length = (span.end as f64 - span.start as f64).max(1.0);
                seen as f64 * length / (greatest as f64 - least as f64 + 1.0) / self.options.workers as f64
            }
            // Updating groups leave the worker at the end of each epoch.
            None if !self.options.has_panes || *watermark_source != WatermarkSource::None => 4.0 * sample.rows as f64,
            None => f64::INFINITY,
        };
        // The input may end long before a pane would.
        let rows_read =
            rows_read.min((self.report.expected_rows() / self.options.workers as f64).max(sample.rows as f64));
        let mut keys_seen = KeyStatistics::new(&Batch::new(columns, rows), compile_context.simd)?;
        let is_coded = |key: &usize| {
            let column = keys[*key].as_column().and_then(|slot| sample.columns.get(&slot));
            column
                .and_then(|column| column.as_any_dictionary_opt())
                .is_some_and(|coded| 2 * coded.values().len() <= sample.rows)
        };
        keys_seen.coded = (0..keys.len()).filter(is_coded).collect();
        let axes = keys_seen.axes(1.0 / 256.0);
        // Dictionary-encoded text has an axis too. So does text from a build side, which is not a column of the batch.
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

    /// Returns the best mode, and the reason. Each threshold is looser for the current mode, so that noise causes no
    /// change.
    fn choose(&self, Profile { keys, rows, slots, .. }: &Profile, current: &Variant) -> (GroupingMode, &'static str) {
        let slack = |holds: bool| if holds { 1.5 } else { 1.0 };
        let allows = |strategy| self.options.forced.is_none_or(|forced| forced == strategy);
        let (key_words, accumulator_words) = current.accumulator.words();
        let array_bytes = 8.0 * slots * accumulator_words as f64;
        let workers = self.options.workers as f64;
        let was_dense = matches!(current.mode.finder(), Finder::Dense | Finder::SharedDense);
        // Keys that are always new would outgrow any array.
        let pays_array = |rows: f64| {
            *slots <= slack(was_dense) * (4.0 * rows + 4096.0) && keys.distinct <= 8.0 * slack(was_dense) * slots
        };
        let fits = |workers: f64| array_bytes <= workers * self.options.max_dense_bytes as f64;
        let can_share = Finder::SharedDense.suits(&self.grouping) && allows(Strategy::Shared);
        if allows(Strategy::Local) && pays_array(*rows) && fits(1.0) {
            return (GroupingMode::Find(Finder::Dense), "their range is small for a pane's rows");
        }
        let has_low_contention =
            keys.top_share < 0.01 * slack(current.mode.finder().is_shared()) && self.options.has_panes && workers > 2.0;
        if can_share
            && pays_array(rows * workers)
            && fits(workers)
            && (has_low_contention || self.options.forced.is_some())
        {
            return (
                GroupingMode::Find(Finder::SharedDense),
                "their range is too large for each worker to have an array",
            );
        }
        if self.options.forced == Some(Strategy::Shared) {
            return (GroupingMode::Find(Finder::SharedHashed), "their range is too large for an array");
        }
        let narrows =
            Finder::Narrow.suits(&self.grouping) && keys.narrow_axes(1.0 / 256.0).is_some_and(|axes| are_narrow(&axes));
        let (key_bytes, max_bytes) = match narrows {
            true => (24 * (1 + accumulator_words), MAX_SLOT_TABLE_BYTES),
            false => (24 + 8 * (key_words + accumulator_words), MAX_TABLE_BYTES),
        };
        let max_bytes =
            slack(matches!(current.mode, GroupingMode::Find(_))) * max_bytes.min(self.options.max_dense_bytes as f64);
        let bytes = keys.among(*rows) * key_bytes as f64;
        let repeats = rows / keys.among(*rows);
        let pays =
            repeats * slack(matches!(current.mode, GroupingMode::Find(_))) >= MIN_REPEATS || bytes <= CACHED_BYTES;
        let is_small = (bytes <= max_bytes && pays) || keys.rare_share < 0.05;
        if allows(Strategy::Local) && (is_small || !self.options.has_panes || self.options.forced.is_some()) {
            return (
                GroupingMode::Find(if narrows { Finder::Narrow } else { Finder::Hashed }),
                "their range is too large for an array",
            );
        }
        (
            GroupingMode::Pass(self.options.forced.unwrap_or(Strategy::Partitioned)),
            "a table of them would be large, for how often they repeat",
        )
    }

    /// Returns the axes that a mode needs, or `None` if the keys do not allow them.
    fn axes(mode: GroupingMode, profile: &Profile) -> Option<Vec<Axis>> {
        let roomy = [8.0, 1.0, 0.25, 0.01, 0.0].into_iter().filter_map(|margin| profile.keys.narrow_axes(margin));
        match mode.finder() {
            Finder::Hashed => Some(vec![]),
            Finder::Dense => {
                let is_advised =
                    |axes: &Vec<Axis>| axes.len() <= MAX_AXES && are_narrow(axes) && slots(axes) >= MIN_ADVISED_SLOTS;
                Some(profile.axes.clone().filter(is_advised).unwrap_or_default())
            }
            Finder::SharedDense => profile.axes.clone().filter(|axes| are_narrow(axes)),
            Finder::Narrow | Finder::SharedHashed => roomy.into_iter().find(|axes| are_narrow(axes)),
        }
    }

    /// Returns a mode for rows like the sample's, with its axes and number of keys, if the current variant should go.
    fn regroup(
        &self,
        sample: &Batch,
        current: &Variant,
        metrics: &Metrics,
    ) -> Result<Option<(GroupingMode, Vec<Axis>, f64)>> {
        if self.grouping.keys.is_empty() {
            return Ok(None);
        }
        let Some(profile) = self.measure(sample)? else { return Ok(None) };
        let (mut mode, why) = self.choose(&profile, current);
        let injected = self.filters.compile_context.faults.pick(&GroupingMode::ALL);
        let is_possible = |mode: &GroupingMode| {
            mode.finder().suits(&self.grouping) && (profile.slots < 1e5 || mode.finder() != Finder::SharedDense)
        };
        mode = injected.filter(is_possible).unwrap_or(mode);
        let Some(axes) = AdaptiveGrouping::axes(mode, &profile) else { return Ok(None) };
        metrics.choose("grouping", self.explain(mode, why, &profile));
        let sharers = if mode.finder().is_shared() { self.options.workers } else { 1 };
        let max_keys = (self.options.max_dense_bytes * sharers / 16 / (1 + current.accumulator.words().1)) as f64;
        let keys = profile.keys.among(profile.rows * sharers as f64).min(max_keys);
        let changes = mode != current.mode || current.is_outgrown(&profile, &axes, keys) || injected.is_some();
        Ok(changes.then_some((mode, axes, keys)))
    }

    /// Returns the description of a choice for the step's metrics.
    fn explain(&self, mode: GroupingMode, why: &str, profile: &Profile) -> String {
        let keys = profile.keys.among(profile.rows * self.options.workers as f64);
        let why = self.options.forced.map_or(why.into(), |forced| format!("grouping = '{}'", forced.name()));
        format!(
            "{}, since {why}; a pane has about {keys:.0} keys, and the commonest {} of the rows",
            mode.describe(),
            percent(profile.keys.top_share)
        )
    }
}

fn method(mode: GroupingMode, axes: &[Axis], keys: f64) -> Arc<Method> {
    Arc::new(match mode {
        GroupingMode::Find(finder) => Method::new(finder, axes.to_vec(), keys as usize),
        GroupingMode::Pass(_) => Method::passing(),
    })
}

impl Tunable for AdaptiveGrouping {
    type Variant = Variant;

    fn profile(&self, sample: &Batch, current: &Variant, metrics: &Metrics) -> Result<Option<Variant>> {
        let filter_order = self.filters.profile(sample, &current.filter_order, metrics)?;
        let regrouped = self.regroup(sample, current, metrics)?;
        let changes = filter_order != current.filter_order || regrouped.is_some();
        let (method, (mode, axes, keys)) = match regrouped {
            Some((mode, axes, keys)) => (method(mode, &axes, keys), (mode, axes, keys)),
            None => (current.method.clone(), (current.mode, current.axes.clone(), current.keys)),
        };
        let scope = &self.filters.compile_context.scope;
        let mut is_new = false;
        let accumulator = self.code.get((self.filters.steps(&filter_order), mode.finder()), |(steps, finder)| {
            is_new = true;
            GroupingLoop::new(scope, &self.grouping, steps.clone(), *finder)
        });
        accumulator.prepare(&sample.columns, sample.rows, is_new)?;
        Ok(changes.then_some(Variant {
            filter_order,
            accumulator,
            method,
            mode,
            may_sort: current.may_sort,
            axes,
            keys,
        }))
    }
}
