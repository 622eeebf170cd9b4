//! Brings a step back from its segments. Each worker reads them all, and takes the keys that are now its own.

use tailrace_common::{Result, types};
use tailrace_exec::batch::Batch;
use tailrace_exec::memory::Meter;
use tailrace_exec::stages::StageContext;
use tailrace_kernels::Sorter;
use tailrace_plan::job::{EmitMode, OperatorKind};
use tailrace_plan::window::{FINAL_WATERMARK, MAX_WINDOWS_PER_ROW, NO_WATERMARK, Pane};

use super::segment;
use crate::exchange::rows::{deal, parcel};
use crate::execution::Execution;
use crate::operators::sort::order::{by, sorted};
use crate::operators::{Operator, Reached, Station};
use crate::sink::finish::Finish;
use crate::state::portable::{Partials, Role};

/// One worker's state of an operator as it is before the first epoch, and the greatest time that it has seen.
pub fn restore(
    execution: &Execution,
    index: usize,
    worker: usize,
    meter: &mut Meter,
    pass: &mut StageContext,
) -> Result<(Box<dyn Operator>, i64)> {
    let (station, step) = (&execution.stations[index], &execution.origin.operators[index]);
    let has_ended = step.reached.is_some_and(|reached| reached.watermark == FINAL_WATERMARK);
    let mut operator = station.start(execution, worker, has_ended)?;
    let (Some(durability), Some(reached)) = (&execution.options.durability, step.reached) else {
        return Ok((operator, NO_WATERMARK));
    };
    station.ledger.settle(&step.segments);
    let open = station.open_panes(reached.watermark);
    // In a time zone, a period has numbers to spare.
    let is_too_long = |(pane, _): &(Pane, usize)| {
        open.is_some_and(|(first, _)| pane.last.saturating_sub(pane.first.max(first)) > 2 * MAX_WINDOWS_PER_ROW)
    };
    let (mut own, mut passed) = (Restoring { station, worker, operator: &mut *operator, meter, pass }, None);
    for segment in &step.segments {
        let (mut files, mut kept) = (vec![], [vec![], vec![]]);
        for number in segment.numbers() {
            let mut file = durability.segments.read(number)?;
            let mut next = segment::read(&mut file, &station.sides)?;
            while let Some((Role::Kept(side), rows)) = next.take_if(|(role, _)| matches!(role, Role::Kept(_))) {
                kept[side].extend(deal(station, side, rows)?.into_iter().nth(worker));
                next = segment::read(&mut file, &station.sides)?;
            }
            files.push((file, next));
        }
        own.keep(kept)?;
        for (mut file, mut next) in files {
            while let Some((role, rows)) = next {
                match role {
                    Role::Kept(_) => return Err(file.flaw("its parts are out of order")),
                    Role::Waiting(side) => own.wait(side, rows)?,
                    Role::Groups(panes) if panes.iter().any(is_too_long) => {
                        return Err(file.flaw("a pane counts in too many windows"));
                    }
                    Role::Groups(panes) => {
                        own.groups(Partials { columns: rows.columns.into_values().collect(), panes }, open)?
                    }
                }
                next = segment::read(&mut file, &station.sides)?;
            }
        }
        // A whole copy owes no results, but for groups that update: they come as if they were new.
        if open.is_none() && (!segment.is_whole || matches!(station.closing(), Some(EmitMode::Updates(_)))) {
            own.pass_over(segment.reached)?;
        }
        passed = Some(segment.reached);
    }
    if open.is_none() && passed != Some(reached) {
        own.pass_over(reached)?;
    }
    Ok((operator, reached.latest))
}

struct Restoring<'a, 'b> {
    station: &'a Station,
    worker: usize,
    operator: &'a mut dyn Operator,
    meter: &'a mut Meter,
    pass: &'a mut StageContext<'b>,
}

impl Restoring<'_, '_> {
    fn accept(&mut self, side: usize, input: Partials) -> Result<()> {
        self.meter.note_input(input.size_bytes());
        self.operator.accept(side, input)?;
        self.meter.enforce(self.operator, true)
    }

    fn keep(&mut self, kept: [Vec<Batch>; 2]) -> Result<()> {
        for (side, kept) in kept.into_iter().enumerate().filter(|(_, kept)| kept.iter().any(|rows| rows.rows > 0)) {
            self.operator.restore(side, Batch::concat(kept)?)?;
        }
        Ok(())
    }

    fn wait(&mut self, side: usize, rows: Batch) -> Result<()> {
        let own = &self.station.sides[side];
        let rows = sorted(rows, &Vec::from_iter(own.time.map(by)), None, &mut Sorter::new(self.pass.simd))?;
        let rows = deal(self.station, side, rows)?.into_iter().nth(self.worker).filter(|rows| rows.rows > 0);
        rows.map_or(Ok(()), |rows| self.accept(side, parcel(own, &rows)?))
    }

    /// Groups by window count only in the windows that are still open.
    fn groups(&mut self, mut groups: Partials, open: Option<(i64, i64)>) -> Result<()> {
        if let Some((first, least)) = open {
            for (pane, _) in &mut groups.panes {
                *pane = if pane.last < least { Pane::NONE } else { Pane { first: pane.first.max(first), ..*pane } };
            }
        }
        let OperatorKind::Groups(aggregation) = &self.station.task else { return Ok(()) };
        if groups.panes.iter().all(|(pane, _)| *pane == Pane::NONE) {
            return Ok(());
        }
        let own = groups.deal(aggregation.keys, self.station.workers)?.into_iter().find(|(to, _)| *to == self.worker);
        // The other workers' groups would otherwise stay in memory with these.
        own.map_or(Ok(()), |(_, own)| self.accept(0, own.compacted()))
    }

    /// Drops the results that an earlier run has given.
    fn pass_over(&mut self, reached: Reached) -> Result<()> {
        while self.operator.next(reached, self.pass)?.is_some() {
            self.pass.rejected.clear();
        }
        self.meter.enforce(self.operator, true)
    }
}

/// Gives an output what it held, and what its `OFFSET` and `LIMIT` have had.
pub fn restore_output(execution: &Execution, output: usize, finish: &mut Finish) -> Result<()> {
    let (Some(durability), step) = (&execution.options.durability, &execution.origin.outputs[output]) else {
        return Ok(());
    };
    finish.pass(step.passed);
    finish.ledger.settle(&step.segments);
    for segment in &step.segments {
        let mut file = durability.segments.read(segment.number)?;
        while let Some((_, rows)) = segment::read(&mut file, &[])? {
            finish.take(vec![types::batch(rows.columns.into_values().collect(), rows.rows)?], false)?;
        }
    }
    Ok(())
}
