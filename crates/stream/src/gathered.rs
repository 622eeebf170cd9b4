//! One worker's panes, where some cell keeps values or a sketch. Compiled code finds each row's
//! group, and each cell then takes the rows of a whole frame at once.

use std::collections::BTreeMap;

use tailrace_jit::{KeyCode, KeyTable};
use tailrace_kernels::{Parts, Simd};
use tailrace_plan::Result;
use tailrace_plan::job::Grouping;
use tailrace_plan::window::Pane;

use crate::cells::Args;
use crate::cells::stacks::{self, BACK, Stacks};
use crate::frame::Frame;
use crate::portable::Partials;

/// The groups in one exported batch, but for the last.
const BATCH_ROWS: usize = 1 << 11;

pub struct Gathered {
    keys: KeyTable,
    cells: Vec<Box<dyn Stacks>>,
}

impl Gathered {
    pub fn new(code: &KeyCode, grouping: &Grouping, simd: Simd) -> Gathered {
        Gathered {
            keys: KeyTable::new(code),
            cells: grouping.cells.iter().map(|cell| stacks::of(cell, simd)).collect(),
        }
    }

    pub fn add(&mut self, grouping: &Grouping, frame: &Frame) -> Result<()> {
        let keys = grouping.keys.iter().map(|key| frame.value(key).cloned()).collect::<Result<Vec<_>>>()?;
        let ids = self.keys.identify(&keys, frame.rows)?;
        for (cell, states) in grouping.cells.iter().zip(&mut self.cells) {
            states.resize(BACK, self.keys.bound());
            states.add_rows(BACK, &Args::new(cell, frame)?, &ids);
        }
        Ok(())
    }

    /// Turns panes into their portable form, split by the worker that owns each key.
    pub fn export(panes: BTreeMap<Pane, Gathered>, workers: usize) -> Result<Vec<(usize, Partials)>> {
        let mut batches = vec![];
        for (pane, Gathered { keys, mut cells }) in panes {
            let owners: Vec<u32> = (0..keys.bound() as u32).map(|id| keys.owner(id, workers) as u32).collect();
            let parts = Parts::new(&owners, workers);
            for (worker, own) in parts.ranges().enumerate() {
                for ids in parts.pointers[own].chunks(BATCH_ROWS) {
                    let mut columns = keys.keys(ids)?;
                    for cell in &mut cells {
                        cell.move_out(BACK, ids);
                        columns.push(cell.take_out(true)?);
                    }
                    batches.push((worker, Partials { columns, panes: vec![(pane, ids.len())] }));
                }
            }
        }
        Ok(batches)
    }
}
