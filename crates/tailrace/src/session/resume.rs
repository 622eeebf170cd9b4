//! Restarts all that a state folder holds, as a server does when it starts.

use tailrace_common::Result;

use super::restore::not_restored;
use super::script::Script;
use super::state::SessionState;
use crate::recovery::DurableStatement;

/// Restores every entry, and restarts every background job. One that fails is reported as a warning.
pub fn resume(session: &SessionState) -> Result<()> {
    let Some(state) = session.database.state() else { return Ok(()) };
    let restorer = session.restorer();
    restorer.retry_all();
    let queries = session.database.runtime.activity.queries().concat();
    for job in state.jobs()? {
        let Some(id) = job.id.filter(|id| !queries.iter().any(|query| query.id == *id)) else { continue };
        let started = restorer.environment(&job.definition, state).and_then(|(settings, access)| {
            let original = SessionState::new(session.database.clone(), settings, access, true);
            *original.interrupt.lock() = session.interrupt();
            let durable = DurableStatement::of(state, job.definition.clone(), Some(job.number));
            Script::parse(&original.into(), "the job", &job.definition.sql, &[])?.restore(durable)
        });
        if let Err(error) = started {
            session.notifier()(not_restored(&format!("job {id}"), error).message().into());
        }
    }
    Ok(())
}
