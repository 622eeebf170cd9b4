//! Removes from a state folder the comments and secrets that the first release stored.
//!
//! Comments go when the folder is opened. A secret stays for as long as nothing else can give it: until the operator's
//! script runs its `CREATE` again, or it is dropped.

use tailrace_common::Result;
use tailrace_sql::Script;
use tailrace_storage::Edit;

use super::{EntryRecord, JobRecord, StateFolder, StoredStatement};

/// Blanks a definition's comments, and returns true if it had any.
fn blank_comments(definition: &mut StoredStatement) -> bool {
    let (sql, _) = Script::without_comments(&definition.sql);
    std::mem::replace(&mut definition.sql, sql) != definition.sql
}

impl StateFolder {
    pub(super) fn scrub_comments(&self) -> Result<()> {
        let mut edits = vec![];
        for (name, mut record) in self.store.list::<EntryRecord>(EntryRecord::PREFIX)? {
            let definitions = [&mut record.definition].into_iter().chain(&mut record.additions);
            if definitions.fold(false, |any, definition| blank_comments(definition) | any) {
                let key = EntryRecord::key(&name);
                edits.push(Edit::put(&key, &record, vec![])?.with(self.store.batch(&key)));
                self.unrestored.lock().insert(name, (record, None));
            }
        }
        for mut job in self.jobs()? {
            if blank_comments(&mut job.definition) {
                edits.push(Edit::put(&JobRecord::key(job.number), &job, vec![])?);
            }
        }
        if edits.is_empty() { Ok(()) } else { self.store.commit(edits).and_then(|()| self.store.purge()) }
    }

    /// Counts the stored definitions that spell out a secret.
    pub(super) fn count_exposed(&self) -> Result<usize> {
        let records =
            self.store.list::<EntryRecord>(EntryRecord::PREFIX)?.into_iter().map(|(_, record)| record.definition);
        let definitions = records.chain(self.jobs()?.into_iter().map(|job| job.definition));
        let is_exposed = |definition: &StoredStatement| {
            Script::parse("", &definition.sql).is_ok_and(|(script, statements)| {
                statements.iter().any(|located| located.has_secret && !definition.sql.contains(script.text(located)))
            })
        };
        Ok(definitions.filter(|definition| definition.script.is_none()).filter(is_exposed).count())
    }

    /// Compacts the log if a definition that spelt out a secret has gone since the last call.
    pub fn purge_secrets(&self) -> Result<()> {
        let mut exposed = self.exposed.lock();
        if *exposed == 0 {
            return Ok(());
        }
        let before = std::mem::replace(&mut *exposed, self.count_exposed()?);
        if *exposed < before { self.store.purge() } else { Ok(()) }
    }
}
