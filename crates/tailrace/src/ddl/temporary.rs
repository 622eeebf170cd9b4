//! `CREATE TEMPORARY`. Only the session that creates a temporary entry sees it. It is never stored, and it is dropped
//! when the session ends.

use tailrace_common::{Error, Result};
use tailrace_sql::Creation;

use super::CatalogEditor;
use super::build::build;
use super::create::outcome;
use crate::catalog::Entry;
use crate::query::resolver::Resolver;
use crate::query::rows::Outcome;
use crate::transaction::CatalogChange;

impl CatalogEditor<'_> {
    /// Returns true if a `CREATE` makes a temporary entry. It does if it `says_so`, and, as in PostgreSQL, if it makes
    /// a view or an index of something temporary. `used` is a temporary entry that it names, if there is one.
    pub fn is_temporary(&self, name: &str, says_so: bool, what: &Creation, used: Option<String>) -> Result<bool> {
        // The first release stored temporary entries like any other, and their script must find them again.
        if says_so && self.context.durable.as_ref().is_some_and(|durable| durable.has_stored_temporary(name)) {
            return Ok(false);
        }
        let refuse = |what: &str| Err(Error::unsupported(format!("a temporary {what}")).hint("leave TEMPORARY out"));
        match (what, used) {
            (Creation::Stream(_), _) if says_so => refuse("stream"),
            (Creation::MaterializedView(..), _) if says_so => refuse("materialized view"),
            (Creation::Index(..), None) if says_so => refuse("index of a permanent table"),
            (Creation::MaterializedView(..), Some(used)) => {
                Err(Error::query(format!("a materialized view cannot use \"{used}\", which is temporary"))
                    .hint(format!("create \"{used}\" without TEMPORARY"))
                    .coded("0A000")
                    .near(used))
            }
            (Creation::View(..), Some(used)) if !says_so => {
                (self.context.notify)(format!("the view \"{name}\" is temporary, since it uses \"{used}\""));
                Ok(true)
            }
            (Creation::Index(..), Some(_)) => Ok(true),
            _ => Ok(says_so),
        }
    }

    /// Creates an entry that belongs to the statement's session.
    pub fn create_temporary(&self, name: &str, replace: Option<bool>, what: &Creation) -> Result<Outcome> {
        if what.has_rows() && self.context.durable.as_ref().is_some_and(|durable| durable.is_in_script()) {
            return Err(Error::query("a script with a state folder cannot keep rows in a temporary table")
                .hint("it could not resume without them: leave TEMPORARY out, and DROP the table when it is done with")
                .coded("0A000")
                .near(name));
        }
        let name = self.name_for(name, what);
        let session = self.names.session();
        if self.catalog().conflicts(session, &name, replace)?.is_none() {
            return Ok(outcome(what, None));
        }
        let (entry, first_rows) = build(&name, what, None, None, &mut Resolver::new(self.names, self.context))?;
        Ok(outcome(what, self.install(Entry { session, ..entry }, first_rows, replace, CatalogChange::default())?))
    }
}
