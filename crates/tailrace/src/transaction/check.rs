//! Checks changes against the rows that a table has.

use std::sync::atomic::AtomicBool;

use tailrace_common::{Error, Result, text};
use tailrace_views::{Arrangement, ArrangementSnapshot, ChangeSet, Diff, codec};

use crate::interrupt::refuse_if_interrupted;

/// Returns the error for a row that another transaction has changed since this one read it.
pub fn concurrent_update(table: &str) -> Error {
    let message = format!("could not serialize access: another transaction has changed a row of \"{table}\"");
    Error::data(message).hint("run the transaction again").coded("40001")
}

fn duplicate_key(table: &Arrangement, key: &[u8]) -> Result<Error> {
    let types = Vec::from_iter(table.layout.stored_types().into_iter().take(table.layout.keys).enumerate());
    let show = |column: &arrow::array::ArrayRef| {
        let mut shown = vec![];
        text::show(column)(0, &mut shown);
        String::from_utf8_lossy(&shown).into_owned()
    };
    let values = Vec::from_iter(codec::decode([key].into_iter(), &types)?.iter().map(show)).join(", ");
    let message =
        format!("duplicate key: \"{}\" would have two rows with ({}) = ({values})", table.name, table.key_names());
    Ok(Error::data(message).hint("to keep one of them, write INSERT ... ON CONFLICT").coded("23505"))
}

/// Returns true if a table has every row that `changes` remove.
pub fn has_removed(rows: &ArrangementSnapshot, changes: &ChangeSet, interrupt: &AtomicBool) -> Result<bool> {
    let (mut found, mut has_all) = (vec![], true);
    changes.try_for_each_key(|key, changes| {
        if has_all && changes.iter().any(|(_, diff)| *diff < 0) {
            rows.find(key, &mut found);
            let count = |value: &[u8]| found.iter().find(|(known, _)| *known == value).map_or(0, |(_, count)| *count);
            has_all = changes.iter().all(|(value, diff)| count(value) + diff >= 0);
        }
        refuse_if_interrupted(interrupt)
    })?;
    Ok(has_all)
}

/// Fails if `changes`, which remove only rows that the table has, would give a key two rows.
pub fn refuse_duplicates(
    table: &Arrangement,
    rows: &ArrangementSnapshot,
    changes: &ChangeSet,
    interrupt: &AtomicBool,
) -> Result<()> {
    if !table.is_unique {
        return Ok(());
    }
    let mut found = vec![];
    changes.try_for_each_key(|key, changes| {
        let added: Diff = changes.iter().map(|(_, diff)| diff).sum();
        if added > 0 {
            rows.find(key, &mut found);
            if added + found.len() as Diff > 1 {
                return Err(duplicate_key(table, key)?);
            }
        }
        refuse_if_interrupted(interrupt)
    })
}
