//! Connections to the database that a table's options name.
//!
//! A pooler such as PgBouncer gives each transaction any of its sessions, which others use too. So nothing outlives a
//! transaction here: no setting, no temporary table and no prepared statement.

use std::sync::Arc;
use std::time::Duration;

use native_tls::{Certificate, TlsConnector};
use percent_encoding::percent_decode_str;
use postgres_native_tls::MakeTlsConnector;
use reqwest::Url;
use tailrace_common::zone::Zone;
use tailrace_common::{Error, Result};
use tailrace_plan::settings::choice;
use tokio_postgres::config::SslMode;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Config};

use crate::api::Options;
use crate::runtime::cancellation::Cancellation;
use crate::runtime::net;

const SSL_MODES: [&str; 6] = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];
/// The URL parameters that only tune a driver. Any other unknown parameter might choose a database or change rows.
const TUNING: [&str; 19] = [
    "binaryTransfer",
    "cancelSignalTimeout",
    "connectTimeout",
    "connect_timeout",
    "defaultRowFetchSize",
    "loggerLevel",
    "loginTimeout",
    "logServerErrorDetail",
    "logUnclosedConnections",
    "preferQueryMode",
    "preparedStatementCacheQueries",
    "preparedStatementCacheSizeMiB",
    "prepareThreshold",
    "receiveBufferSize",
    "reWriteBatchedInserts",
    "sendBufferSize",
    "socketTimeout",
    "stringtype",
    "tcpKeepAlive",
];
const CONNECT_TIME: Duration = Duration::from_secs(10);

/// An error from the database or its connection. It is transient if a retry may succeed, as after a restart.
pub struct DatabaseError {
    pub cause: String,
    pub is_transient: bool,
}

impl DatabaseError {
    pub fn permanent(cause: impl ToString) -> DatabaseError {
        DatabaseError { cause: cause.to_string(), is_transient: false }
    }
}

impl From<tokio_postgres::Error> for DatabaseError {
    fn from(error: tokio_postgres::Error) -> DatabaseError {
        let Some(reported) = error.as_db_error() else {
            let is_network = std::error::Error::source(&error).is_some_and(|cause| cause.is::<std::io::Error>());
            return DatabaseError { cause: net::causes(&error), is_transient: is_network || error.is_closed() };
        };
        // These are connection errors, rollbacks, too many connections, a shutdown, and a standby that is still
        // read-only.
        let is_transient =
            ["08", "40", "53300", "57P0", "25006"].iter().any(|start| reported.code().code().starts_with(start));
        let parts = [Some(reported.message()), reported.detail(), reported.where_()];
        DatabaseError { cause: Vec::from_iter(parts.into_iter().flatten()).join("; "), is_transient }
    }
}

#[derive(Clone)]
pub struct DatabaseAddress {
    /// The database's address in messages, as `host:port`.
    pub name: String,
    config: Config,
    ssl_mode: &'static str,
    /// The path in the parameter `sslrootcert`.
    pub root_certificates: Option<String>,
    schema: Option<String>,
    /// The names of the URL's parameters that are not used.
    others: Vec<String>,
}

impl DatabaseAddress {
    pub fn new(options: &Options) -> Result<DatabaseAddress> {
        let written = options.required("url")?;
        let url = Url::parse(written.strip_prefix("jdbc:").unwrap_or(written)).ok();
        let url = url.filter(|url| matches!(url.scheme(), "postgresql" | "postgres")).ok_or_else(|| {
            Error::query("the option url names no PostgreSQL database")
                .hint("write it as 'jdbc:postgresql://host:5432/database'")
                .near("url")
        })?;
        let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let (host, port) = (url.host_str().unwrap_or("localhost"), url.port().unwrap_or(5432));
        let (mut user, mut password) = (decoded(url.username()), url.password().map(decoded));
        let mut ssl_mode = None;
        let mut root_certificates = None;
        let mut schema = None;
        let mut others = vec![];
        let mut config = Config::new();
        config.host(host.trim_matches(['[', ']'])).port(port).application_name("tailrace");
        for (name, value) in url.query_pairs().into_owned() {
            match name.as_str() {
                "user" => user = value,
                "password" => password = Some(value),
                "ssl" if value != "false" => ssl_mode = ssl_mode.or(Some("verify-full")),
                "sslmode" => ssl_mode = Some(choice("sslmode", &value, &SSL_MODES)?),
                "sslrootcert" => root_certificates = Some(value),
                "currentSchema" => schema = Some(value),
                "ssl" => {}
                "ApplicationName" | "application_name" => _ = config.application_name(value),
                "options" => _ = config.options(value),
                _ => others.push(name),
            }
        }
        let user = options.get("username").or(Some(user.as_str()).filter(|user| !user.is_empty()));
        let user = user.map_or_else(|| options.required("username"), Ok)?;
        let database = decoded(url.path().trim_start_matches('/'));
        config.user(user).dbname(if database.is_empty() { user } else { &database });
        if let Some(password) = options.get("password").or(password.as_deref()) {
            config.password(password);
        }
        config.keepalives_idle(Duration::from_secs(15)).keepalives_interval(Duration::from_secs(5));
        let ssl_mode = ssl_mode.unwrap_or("prefer");
        config.ssl_mode(match ssl_mode {
            "disable" => SslMode::Disable,
            "allow" | "prefer" => SslMode::Prefer,
            _ => SslMode::Require,
        });
        Ok(DatabaseAddress { name: format!("{host}:{port}"), config, ssl_mode, root_certificates, schema, others })
    }

    /// Refuses the URL's unused parameters, except those that only tune a driver. Returns a warning for each of those.
    pub fn check_parameters(&self) -> Result<Vec<String>> {
        let check = |name: &String| match TUNING.iter().any(|known| known.eq_ignore_ascii_case(name)) {
            true => Ok(format!("the URL's parameter '{name}' has no effect in Tailrace")),
            false => Err(Error::unsupported(format!("the URL's parameter '{name}'"))
                .hint("leave it out; the URL's own parts name the host, the port and the database")
                .near("url")),
        };
        self.others.iter().map(check).collect()
    }

    fn tls(&self) -> Result<MakeTlsConnector, Box<dyn std::error::Error>> {
        let mut builder = TlsConnector::builder();
        let verifies = self.ssl_mode.starts_with("verify");
        builder.danger_accept_invalid_certs(!verifies).danger_accept_invalid_hostnames(self.ssl_mode != "verify-full");
        if let Some(path) = self.root_certificates.as_ref().filter(|_| verifies) {
            let all = Certificate::stack_from_pem(&std::fs::read(path).map_err(|error| format!("{path}: {error}"))?)?;
            for certificate in all {
                builder.add_root_certificate(certificate).disable_built_in_roots(true);
            }
        }
        Ok(MakeTlsConnector::new(builder.build()?))
    }

    /// Connects to the database. Transactions on the connection will run in the time zone `zone`.
    pub fn connect(&self, zone: Zone, cancellation: &Cancellation) -> Result<Arc<DatabaseConnection>, DatabaseError> {
        let tls = self.tls().map_err(DatabaseError::permanent)?;
        let config = self.config.clone();
        let schema = self.schema.clone();
        wait(cancellation, async move {
            let silent = |_| DatabaseError { cause: "it does not answer".into(), is_transient: true };
            let (client, connection) =
                tokio::time::timeout(CONNECT_TIME, config.connect(tls)).await.map_err(silent)??;
            tokio::spawn(connection);
            Ok(Arc::new(DatabaseConnection { client, zone, schema }))
        })
    }
}

/// A connection to the database. If a transaction fails, the connection must be dropped, which rolls it back.
pub struct DatabaseConnection {
    client: Client,
    zone: Zone,
    schema: Option<String>,
}

impl DatabaseConnection {
    /// Begins a transaction with the settings under which rows are read and written, and returns the client that runs
    /// it.
    pub async fn begin(&self) -> Result<&Client, DatabaseError> {
        // A checkpoint forgets rows once they are committed, so a commit must be on the disk.
        const SETTINGS: &str = "SELECT set_config('TimeZone', $1, true), set_config('DateStyle', 'ISO', true), \
            set_config('IntervalStyle', 'postgres', true), set_config('bytea_output', 'hex', true), \
            set_config('extra_float_digits', '3', true), \
            set_config('search_path', coalesce($2, current_setting('search_path')), true), \
            set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)";
        self.client.batch_execute("BEGIN ISOLATION LEVEL READ COMMITTED").await?;
        let zone = self.zone.postgres_name();
        self.client.query_typed(SETTINGS, &[(&zone, Type::TEXT), (&self.schema, Type::TEXT)]).await?;
        Ok(&self.client)
    }

    pub async fn commit(&self) -> Result<(), DatabaseError> {
        Ok(self.client.batch_execute("COMMIT").await?)
    }
}

/// Blocks until a request has finished or is cancelled.
pub fn wait<T: Send + 'static>(
    cancellation: &Cancellation,
    request: impl Future<Output = Result<T, DatabaseError>> + Send + 'static,
) -> Result<T, DatabaseError> {
    net::wait_unless(cancellation, request).map_err(DatabaseError::permanent)?
}
