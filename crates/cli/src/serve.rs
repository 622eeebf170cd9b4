//! `tailrace serve`.

use std::env::{self, VarError};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use clap::Args;
use tailrace::frontend::{Access, Session, Transaction};
use tailrace::{Engine, ErrorKind, Format};
use tailrace_server::{Config, Server};

use crate::signals::stop_with_cluster;
use crate::{Failure, StateOptions, status};

const HTTP: &str = "127.0.0.1:8433";

#[derive(Args)]
pub struct Options {
    /// Statements to run before any client is served
    #[arg(value_name = "INIT.sql")]
    pub script: Option<PathBuf>,
    /// The address for PostgreSQL's clients; port 0 takes any that is free
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:5433")]
    listen: String,
    /// The address of the web console, the HTTP API and /metrics, or `off` [default: 127.0.0.1:8433]
    #[arg(long, value_name = "HOST:PORT")]
    http: Option<String>,
    /// A folder under which clients may read and write files; may repeat
    #[arg(long, value_name = "DIR")]
    allow: Vec<PathBuf>,
    /// A host that clients' tables may connect to or listen on; may repeat
    #[arg(long, value_name = "HOST[:PORT]")]
    allow_host: Vec<String>,
    /// A certificate chain in PEM; every client must then use TLS
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

pub fn serve(
    engine: &Engine,
    options: Options,
    (name, sql): (String, String),
    state: &StateOptions,
    format: Format,
) -> Result<(), Failure> {
    let password = match env::var("TAILRACE_PASSWORD") {
        Err(VarError::NotUnicode(_)) => return Err(Failure(2, "TAILRACE_PASSWORD is not UTF-8".into())),
        password => password.ok().filter(|password| !password.is_empty()),
    };
    let config = Config {
        listen: options.listen,
        password,
        tls: options.tls_cert.zip(options.tls_key),
        folders: options.allow,
        hosts: options.allow_host,
    };
    let refused =
        |error: tailrace::Error| Failure(if error.kind() == ErrorKind::Query { 2 } else { 1 }, error.to_string());
    let mut server = Server::bind(&config).map_err(refused)?;
    let url = match options.http.as_deref() {
        Some("off") => None,
        Some(address) => Some(Ok(server.bind_http(address).map_err(refused)?)),
        // A second server on a machine, with only its own --listen, must still start.
        None => Some(server.bind_http(HTTP)),
    };

    state.open(engine, server.access())?;
    let session = Session::open(engine, Access::Operator);
    session.engine().on_warning(status::warn);
    let mut script = tailrace::frontend::resumable(session.engine(), &name, options.script.as_deref(), &sql)?;
    let stop = Arc::new(AtomicBool::new(false));
    let stopped = stop.clone();
    let operator = session.engine().clone();
    stop_with_cluster(engine, move || {
        stopped.store(true, Relaxed);
        operator.interrupt();
    })?;
    let initialised = script.try_for_each(|rows| rows?.print(format, io::stdout()).map(drop));
    if stop.load(Relaxed) {
        return Ok(());
    }
    initialised?;
    if session.transaction() != Transaction::None {
        return Err(Failure(1, format!("{name} leaves a transaction open\n  hint: end it with COMMIT")));
    }
    session.resume()?;

    status::print_line(&format!("listening on {}", server.address()));
    match url {
        Some(Ok(url)) => status::print_line(&format!("the console is at {url}")),
        Some(Err(error)) => status::warn(&format!("there is no console: {error}; give --http")),
        None => {}
    }
    Ok(server.run(&session, &stop)?)
}
