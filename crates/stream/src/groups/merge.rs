//! Merges groups of one pane or window that fit the cache, so that each key has one.

use std::sync::Arc;

use tailrace_jit::KeyTable;
use tailrace_kernels::{Simd, Sorter};
use tailrace_plan::Result;
use tailrace_plan::job::Aggregation;
use tailrace_plan::settings::Strategy;

use crate::cells::stacks::{self, OUT, Stacks};
use crate::frame::Frame;
use crate::operator::Station;
use crate::rows::order::{Order, by};

pub struct Merger {
    station: Arc<Station>,
    key_count: usize,
    keys: KeyTable,
    cells: Vec<Box<dyn Stacks>>,
    sorter: Sorter,
}

impl Merger {
    pub fn new(station: &Arc<Station>, aggregation: &Aggregation, simd: Simd) -> Merger {
        Merger {
            station: station.clone(),
            key_count: aggregation.keys,
            keys: KeyTable::new(&station.code),
            cells: aggregation.cells.iter().map(|cell| stacks::of(cell, simd)).collect(),
            sorter: Sorter::new(simd),
        }
    }

    /// Takes groups whose columns are numbered from 0. Gives their cells in the portable form, or as results.
    pub fn merge(&mut self, groups: Vec<Frame>, portable: bool) -> Result<Frame> {
        let mut groups = Frame::concat(groups)?;
        if groups.rows == 0 {
            return Ok(groups);
        }
        let cells = groups.columns.split_off(&self.key_count);
        let (ids, mut merged) = if *self.station.strategy.lock() == Strategy::Sort {
            self.by_sorting(groups)?
        } else {
            self.by_hashing(groups)?
        };
        for (cell, (slot, column)) in self.cells.iter_mut().zip(cells) {
            cell.resize(OUT, merged.rows);
            cell.take_in(OUT, &column, 0, &ids);
            merged.columns.insert(slot, cell.take_out(portable)?);
        }
        Ok(merged)
    }

    /// The number of each row's key, and the keys.
    fn by_hashing(&mut self, keys: Frame) -> Result<(Vec<u32>, Frame)> {
        self.keys.clear((self.keys.bound() / 8 * 9).min(keys.rows));
        let ids = self.keys.identify(&Vec::from_iter(keys.columns.into_values()), keys.rows)?;
        let distinct = self.keys.keys(&Vec::from_iter(0..self.keys.bound() as u32))?;
        Ok((ids, Frame::new(distinct.into_iter().enumerate(), self.keys.bound())))
    }

    fn by_sorting(&mut self, keys: Frame) -> Result<(Vec<u32>, Frame)> {
        let order = Order::new(&keys, &Vec::from_iter((0..self.key_count).map(by)), None)?;
        let (ids, firsts) = order.group(&mut self.sorter);
        Ok((ids, keys.reordered(firsts)?))
    }
}
