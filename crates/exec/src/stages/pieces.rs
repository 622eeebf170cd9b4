//! Cuts a batch into pieces when its stages make much more of it than was read.

use std::collections::HashSet;

use arrow::array::AsArray;
use tailrace_common::Result;
use tailrace_plan::job::{Slot, StageKind};

use crate::batch::Batch;
use crate::calls::foreseen_bytes;
use crate::columns::column_bytes;

/// About the most bytes that the stages add to one piece.
const MAX_GROWTH_BYTES: usize = 16 << 20;
/// The number of pieces that rows are cut into each time that they prove too many.
const PIECES: usize = 8;

/// Some rows, and the stage that they go to next.
#[derive(Clone)]
pub struct Piece {
    /// The stage's index.
    pub stage: usize,
    /// The rows.
    pub batch: Batch,
}

impl Piece {
    /// Pushes the rows onto a stack in smaller pieces, with the first on top.
    pub fn split_onto(self, pending: &mut Vec<Piece>) -> Result<()> {
        let (rows, piece_rows) = (self.batch.rows as u32, self.batch.rows.div_ceil(PIECES));
        for first in (0..rows).step_by(piece_rows).rev() {
            let batch = self.batch.clone().take((first..rows.min(first + piece_rows as u32)).collect())?;
            pending.push(Piece { batch, ..self });
        }
        Ok(())
    }
}

/// The results of the calls that a piece has been through.
#[derive(Default)]
pub struct Growth {
    slots: HashSet<Slot>,
    /// At least the size of those that are still live.
    bytes: usize,
}

impl Growth {
    /// Counts what a stage has added to a batch.
    pub fn note(&mut self, stage: &StageKind, batch: &Batch) {
        if let StageKind::Call(slot, _) = stage
            && let Some(results) = batch.columns.get(slot)
        {
            self.slots.insert(*slot);
            self.bytes += column_bytes(results);
        }
    }

    /// Returns true if a batch should be cut before it goes through a stage.
    pub fn is_too_much_for(&mut self, stage: &StageKind, batch: &Batch) -> Result<bool> {
        let foreseen = match stage {
            StageKind::Call(_, call) => foreseen_bytes(call, batch)?,
            StageKind::Unnest { list, .. } => {
                let (lists, offsets) = (batch.column(*list)?, batch.column(*list)?.as_list::<i32>().offsets());
                let row_bytes = batch.size_bytes().saturating_sub(column_bytes(lists)) / batch.rows + 16;
                (offsets[batch.rows] - offsets[0]) as usize * row_bytes
            }
            _ => return Ok(false),
        };
        if self.bytes > MAX_GROWTH_BYTES {
            self.slots.retain(|slot| batch.columns.contains_key(slot));
            self.bytes = self.slots.iter().map(|slot| column_bytes(&batch.columns[slot])).sum();
        }
        Ok(self.bytes.saturating_add(foreseen) > MAX_GROWTH_BYTES)
    }
}
