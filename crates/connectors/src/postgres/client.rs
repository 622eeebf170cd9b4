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
/// The URL's parameters that only tune a driver. Any other that is not read here might choose a database or change rows.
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

/// What has gone wrong, and whether it may pass, as when the database restarts.
pub struct Failure {
    pub cause: String,
    pub may_pass: bool,
}

impl Failure {
    pub fn lasting(cause: impl ToString) -> Failure {
        Failure { cause: cause.to_string(), may_pass: false }
    }
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Failure {
        let Some(said) = error.as_db_error() else {
            let is_network = std::error::Error::source(&error).is_some_and(|own| own.is::<std::io::Error>());
            return Failure { cause: net::causes(&error), may_pass: is_network || error.is_closed() };
        };
        // Of the connection, a rollback, too many connections, a shutdown, and a standby that has yet to take over.
        let may_pass = ["08", "40", "53300", "57P0", "25006"].iter().any(|start| said.code().code().starts_with(start));
        let parts = [Some(said.message()), said.detail(), said.where_()];
        Failure { cause: Vec::from_iter(parts.into_iter().flatten()).join("; "), may_pass }
    }
}

#[derive(Clone)]
pub struct Address {
    /// The host and the port.
    pub name: String,
    config: Config,
    ssl_mode: &'static str,
    /// The file of `sslrootcert`.
    pub authorities: Option<String>,
    schema: Option<String>,
    /// The URL's other parameters.
    others: Vec<String>,
}

impl Address {
    pub fn new(options: &Options) -> Result<Address> {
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
        let (mut ssl_mode, mut authorities, mut schema, mut others) = (None, None, None, vec![]);
        let mut config = Config::new();
        config.host(host.trim_matches(['[', ']'])).port(port).application_name("tailrace");
        for (name, value) in url.query_pairs().into_owned() {
            match name.as_str() {
                "user" => user = value,
                "password" => password = Some(value),
                "ssl" if value != "false" => ssl_mode = ssl_mode.or(Some("verify-full")),
                "sslmode" => ssl_mode = Some(choice("sslmode", &value, &SSL_MODES)?),
                "sslrootcert" => authorities = Some(value),
                "currentSchema" => schema = Some(value),
                "ssl" => {}
                "ApplicationName" | "application_name" => _ = config.application_name(value),
                "options" => _ = config.options(value),
                _ => others.push(name),
            }
        }
        let user = options.get("username").or(Some(user.as_str()).filter(|own| !own.is_empty()));
        let user = user.map_or_else(|| options.required("username"), Ok)?;
        let database = decoded(url.path().trim_start_matches('/'));
        config.user(user).dbname(if database.is_empty() { user } else { &database });
        options.get("password").or(password.as_deref()).into_iter().for_each(|own| _ = config.password(own));
        config.keepalives_idle(Duration::from_secs(15)).keepalives_interval(Duration::from_secs(5));
        let ssl_mode = ssl_mode.unwrap_or("prefer");
        config.ssl_mode(match ssl_mode {
            "disable" => SslMode::Disable,
            "allow" | "prefer" => SslMode::Prefer,
            _ => SslMode::Require,
        });
        Ok(Address { name: format!("{host}:{port}"), config, ssl_mode, authorities, schema, others })
    }

    /// Refuses the URL's parameters that are not read, but for those that only tune a driver. Each of them gets a warning.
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
        if let Some(path) = self.authorities.as_ref().filter(|_| verifies) {
            let all = Certificate::stack_from_pem(&std::fs::read(path).map_err(|error| format!("{path}: {error}"))?)?;
            all.into_iter().for_each(|own| _ = builder.add_root_certificate(own).disable_built_in_roots(true));
        }
        Ok(MakeTlsConnector::new(builder.build()?))
    }

    /// Connects, for transactions in a time zone.
    pub fn connect(&self, zone: Zone, cancellation: &Cancellation) -> Result<Arc<Connection>, Failure> {
        let (tls, config, schema) = (self.tls().map_err(Failure::lasting)?, self.config.clone(), self.schema.clone());
        wait(cancellation, async move {
            let silent = |_| Failure { cause: "it does not answer".into(), may_pass: true };
            let (client, connection) =
                tokio::time::timeout(CONNECT_TIME, config.connect(tls)).await.map_err(silent)??;
            tokio::spawn(connection);
            Ok(Arc::new(Connection { client, zone, schema }))
        })
    }
}

/// A connection to the database. One on which a transaction fails must be dropped, which rolls that back.
pub struct Connection {
    client: Client,
    zone: Zone,
    schema: Option<String>,
}

impl Connection {
    /// Begins a transaction with the settings that rows are read and written under, and gives the client that runs it.
    pub async fn begin(&self) -> Result<&Client, Failure> {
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

    pub async fn commit(&self) -> Result<(), Failure> {
        Ok(self.client.batch_execute("COMMIT").await?)
    }
}

pub fn wait<T: Send + 'static>(
    cancellation: &Cancellation,
    request: impl Future<Output = Result<T, Failure>> + Send + 'static,
) -> Result<T, Failure> {
    net::wait_unless(cancellation, request).map_err(Failure::lasting)?
}
