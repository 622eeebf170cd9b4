//! Finds the statements of a script that need its temporary entries.
//!
//! Those entries are not stored, so a script that resumes must create them again. It must do so only if a statement
//! that is still to run needs them, since what they were defined by may be gone.

use std::collections::{BTreeSet, HashMap};

use tailrace_sql::{Creation, Located, Statement, TableName};

/// Returns the lower-case names of the entries that a statement reads, writes or indexes.
pub fn used_names(statement: &Statement) -> Vec<String> {
    if let Statement::Create { what, .. } = statement
        && let Creation::Index(table, _) = &**what
    {
        return vec![table.to_lowercase()];
    }
    let named = |table| if let TableName::Named(name) = table { Some(name.to_lowercase()) } else { None };
    statement.tables().into_iter().filter_map(named).collect()
}

/// Returns, for the position of each statement that creates a temporary entry, the positions of all statements that
/// need the entry, directly or not. The `DROP` of an entry has the same list, since it runs again if the `CREATE` does.
pub fn dependents(statements: &[&Located]) -> HashMap<usize, Vec<usize>> {
    // Each temporary name has the positions of its `CREATE` and of those under it. Its own is the last.
    let mut definitions = HashMap::<String, BTreeSet<usize>>::new();
    let mut dependents = HashMap::<usize, Vec<usize>>::new();
    let mut drops = vec![];
    for (position, Located { statement, .. }) in statements.iter().enumerate() {
        let names = match statement {
            Statement::Drop { names, .. } => names.iter().map(|name| name.to_lowercase()).collect(),
            _ if definitions.is_empty() => vec![],
            _ => used_names(statement),
        };
        let mut needed = BTreeSet::from_iter(names.iter().filter_map(|name| definitions.get(name)).flatten().copied());
        match statement {
            Statement::Create { name, is_temporary, what, .. }
                if !what.has_rows()
                    && (*is_temporary || (matches!(**what, Creation::View(..)) && !needed.is_empty())) =>
            {
                needed.insert(position);
                definitions.insert(name.to_lowercase(), needed.clone());
            }
            Statement::Drop { .. } => {
                let created = Vec::from_iter(names.iter().filter_map(|name| definitions.remove(name)?.pop_last()));
                if let ([_], [created]) = (&names[..], &created[..]) {
                    drops.push((position, *created));
                }
            }
            _ => {}
        }
        for created in needed {
            dependents.entry(created).or_default().push(position);
        }
    }
    for (position, created) in drops {
        dependents.insert(position, dependents[&created].clone());
    }
    dependents
}
