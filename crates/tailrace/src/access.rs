//! What a session's SQL may reach outside the engine.

use std::path::{Component, Path, PathBuf};

use tailrace_common::{Error, Result};
use tailrace_connectors::Options;

/// The rights of a session to files, hosts and the environment.
#[derive(Clone, Debug)]
pub enum Access {
    /// The operator may use any file, any host, standard input and the environment.
    Operator,
    /// A server's client may use only what the operator has listed.
    Client {
        /// The folders whose files the client may read and write.
        folders: Vec<PathBuf>,
        /// The addresses that the client may connect to. Each is a host, or a host and a port.
        hosts: Vec<String>,
    },
}

impl Access {
    /// The rights of a client that may reach no file and no host.
    pub const NOTHING: Access = Access::Client { folders: vec![], hosts: vec![] };

    /// Reads the options of a table or a `COPY`. Only the operator's may refer to environment variables.
    pub(crate) fn expand(&self, pairs: &[(String, String)]) -> Result<Options> {
        let value =
            |value: &String| if matches!(self, Access::Operator) { with_environment(value) } else { Ok(value.clone()) };
        let pairs = pairs.iter().map(|(name, written)| Ok((name.clone(), value(written)?)));
        Options::new(pairs.collect::<Result<Vec<_>>>()?)
    }

    /// Fails if the options name a path or a host that is out of bounds.
    pub(crate) fn authorize(&self, mut options: Options) -> Result<Options> {
        let paths = options.get("path").filter(|_| !options.is_remote()).into_iter().chain(options.get("rejects"));
        paths.into_iter().try_for_each(|path| self.check(path))?;
        let Access::Client { hosts, .. } = self else { return Ok(options) };
        let is_allowed = |address: &String| {
            let host = address.rsplit_once(':').map_or(&address[..], |(host, _)| host);
            hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(address) || allowed.eq_ignore_ascii_case(host))
        };
        if let Some(address) = options.hosts_of_client()?.iter().find(|address| !is_allowed(address)) {
            return Err(Error::query(format!("clients may not connect to {address}"))
                .hint("the operator names the hosts that they may use with --allow-host")
                .coded("42501"));
        }
        options.is_clients = true;
        Ok(options)
    }

    /// Fails if a path leads outside the allowed folders. The path may be a pattern, and need not exist yet.
    pub(crate) fn check(&self, written: &str) -> Result<()> {
        if matches!(self, Access::Operator) {
            return Ok(());
        }
        let path = std::path::absolute(written).unwrap_or_default();
        let climbs = path.components().any(|part| {
            part == Component::ParentDir || part.as_os_str().to_string_lossy().starts_with(".") && is_pattern(part)
        });
        if written != "-" && !written.contains("://") && !climbs && self.allows(&path) {
            return Ok(());
        }
        Err(Error::query(format!("clients may not use the path '{written}'"))
            .hint("the operator names the folders that they may use with --allow; a path must be in one, with no ..")
            .coded("42501")
            .near(written))
    }

    /// Returns true if a path is in an allowed folder. Links are followed in the part of the path that exists.
    pub(crate) fn allows(&self, path: &Path) -> bool {
        let Access::Client { folders, .. } = self else { return true };
        // A dangling link counts as existing. It has no real path, so it is refused.
        let known = path.ancestors().find(|known| known.symlink_metadata().is_ok());
        let real = known.and_then(|known| known.canonicalize().ok());
        real.is_some_and(|real| {
            folders.iter().any(|folder| folder.canonicalize().is_ok_and(|folder| real.starts_with(folder)))
        })
    }
}

fn is_pattern(part: Component) -> bool {
    part.as_os_str().to_string_lossy().contains(['*', '?', '['])
}

/// Replaces each `{{ NAME }}` with the value of that environment variable.
pub(crate) fn with_environment(value: &str) -> Result<String> {
    let Some((before, (name, after))) =
        value.split_once("{{").and_then(|(before, rest)| Some((before, rest.split_once("}}")?)))
    else {
        return Ok(value.into());
    };
    let variable = std::env::var(name.trim())
        .map_err(|_| Error::query(format!("the environment variable {} is not set", name.trim())).near(value))?;
    Ok(format!("{before}{variable}{}", with_environment(after)?))
}
