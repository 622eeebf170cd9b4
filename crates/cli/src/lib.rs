//! The `tailrace` command, for its own binary and for the Python package.

mod cluster;
mod serve;
mod shell;
mod signals;
mod status;

use std::ffi::OsString;
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};

use clap::{Args, Parser, Subcommand, ValueEnum};
use tailrace::frontend::Access;
use tailrace::{Engine, ErrorKind, Format};

use crate::cluster::{Cluster, Role};
use crate::signals::stop_with_cluster;
use crate::status::Status;

/// Streaming SQL, compiled to machine code. With no command, an interactive shell.
#[derive(Parser)]
#[command(name = "tailrace", version)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    /// Worker threads [default: the cores that the process may use]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// How results are printed [default: table on a terminal, else csv]
    #[arg(long, global = true, value_name = "F")]
    format: Option<OutputFormat>,
    /// The same as SQL's SET; may repeat
    #[arg(long, global = true, value_name = "NAME=VALUE", value_parser = setting)]
    set: Vec<(String, String)>,
    #[command(flatten)]
    state: StateOptions,
    #[command(flatten)]
    cluster: Cluster,
}

#[derive(Args)]
struct StateOptions {
    /// A folder for durable state, or s3://bucket/folder: the same command again carries on
    #[arg(long = "state", global = true, value_name = "DIR")]
    folder: Option<PathBuf>,
    /// Drop stored state that an edited query has no place for
    #[arg(long, global = true, requires = "folder")]
    allow_non_restored_state: bool,
}

impl StateOptions {
    /// Opens the state folder, if one was given. `clients` are the rights with which the stored statements of clients
    /// are restored.
    fn open(&self, engine: &Engine, clients: Access) -> tailrace::Result<()> {
        let Some(path) = &self.folder else { return Ok(()) };
        tailrace::frontend::open_state(engine, path, self.allow_non_restored_state, clients)
    }
}

#[derive(Subcommand)]
enum Command {
    /// Run statements; exit when the inputs end, or on Ctrl-C
    #[command(
        after_help = "Example:\n  tailrace run -c \"SELECT window_start, count(*) FROM TUMBLE('log.csv', ts, INTERVAL '1 minute') GROUP BY window_start\""
    )]
    Run(Source),
    /// Serve PostgreSQL's protocol, HTTP and the web console, until Ctrl-C
    #[command(
        after_help = "Environment:\n  TAILRACE_PASSWORD  What clients must know; needed unless the address is loopback"
    )]
    Serve(serve::Options),
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct Source {
    /// A file of SQL statements
    #[arg(value_name = "SCRIPT.sql")]
    script: Option<PathBuf>,
    /// The statements themselves
    #[arg(short = 'c', value_name = "SQL", allow_hyphen_values = true)]
    sql: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum OutputFormat {
    Table,
    Csv,
    Json,
}

fn setting(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    let value = value.trim();
    Ok((
        name.trim().into(),
        value.strip_prefix('\'').and_then(|value| value.strip_suffix('\'')).unwrap_or(value).into(),
    ))
}

/// The exit status and the message of a command that has failed.
struct Failure(u8, String);

impl From<tailrace::Error> for Failure {
    fn from(error: tailrace::Error) -> Self {
        Failure(1, error.to_string())
    }
}

/// Runs the command with a name and its arguments, and returns its status.
pub fn main(arguments: Vec<OsString>) -> u8 {
    // A panic in a worker comes back as the query's error, which says all that a user can act on.
    if std::env::var_os("TAILRACE_BACKTRACE").is_none() {
        std::panic::set_hook(Box::new(|_| {}));
    }
    let outcome = std::panic::catch_unwind(|| run(Cli::parse_from(arguments)));
    match outcome
        .unwrap_or_else(|_| Err(Failure(1, "internal error; please report it, with TAILRACE_BACKTRACE=1 set".into())))
    {
        Ok(()) => 0,
        Err(Failure(status, message)) => {
            status::print_line(&format!("error: {message}"));
            status
        }
    }
}

fn run(mut cli: Cli) -> Result<(), Failure> {
    let (command, script) = match &cli.command {
        Some(Command::Run(Source { script: Some(path), .. })) => (Some("run"), read_script(path)?),
        Some(Command::Run(Source { sql, .. })) => (Some("run"), ("-c".into(), sql.clone().unwrap_or_default())),
        Some(Command::Serve(options)) => {
            (Some("serve"), options.script.as_deref().map(read_script).transpose()?.unwrap_or_default())
        }
        None => Default::default(),
    };
    let threads = cli.threads.map_or_else(tailrace::frontend::cores, usize::from);
    let state = cli.state.folder.as_deref();
    let work = command.map(|command| format!("{command} {}", script.1));
    let engine = match std::mem::take(&mut cli.cluster).join(work, threads, state.is_some())? {
        Role::Alone => Engine::with_threads(threads)?,
        Role::Leader(member) => member.lead()?,
        Role::Follower(member) => return cluster::follow(member, state),
    };
    engine.on_warning(status::warn);
    let outcome = dispatch(&engine, cli, script);
    // The threads that watch for signals keep the engine from being dropped.
    tailrace::frontend::close(&engine);
    tailrace::frontend::cluster::part(&engine, outcome.as_ref().err().map(|Failure(_, message)| message.as_str()));
    outcome
}

/// Applies `--set`, and runs the subcommand. `script` has the script's name and its text.
fn dispatch(engine: &Engine, cli: Cli, script: (String, String)) -> Result<(), Failure> {
    for (name, value) in &cli.set {
        engine.set(name, value).map_err(|error| Failure(2, error.to_string()))?;
    }
    let format = match cli.format {
        Some(OutputFormat::Table) => Format::Table,
        None if io::stdout().is_terminal() => Format::Table,
        Some(OutputFormat::Json) => Format::Json,
        Some(OutputFormat::Csv) | None => Format::Csv,
    };

    let ((name, sql), path) = match cli.command {
        Some(Command::Run(source)) => (script, source.script),
        Some(Command::Serve(options)) => return serve::serve(engine, options, script, &cli.state, format),
        None if io::stdin().is_terminal() => {
            cli.state.open(engine, Access::NOTHING)?;
            return shell::run_shell(engine, format);
        }
        None => {
            let unreadable = |error| Failure(1, format!("cannot read standard input: {error}"));
            (("stdin".into(), read_text(io::stdin()).map_err(unreadable)?), None)
        }
    };
    cli.state.open(engine, Access::NOTHING)?;
    run_script(engine, &name, path.as_deref(), &sql, format, cli.state.folder.is_some())
}

fn run_script(
    engine: &Engine,
    name: &str,
    path: Option<&Path>,
    sql: &str,
    format: Format,
    has_state: bool,
) -> Result<(), Failure> {
    let status = Status::show(engine);
    let mut script = tailrace::frontend::resumable(engine, name, path, sql)?;
    let stopped_engine = engine.clone();
    let stopped_status = status.clone();
    stop_with_cluster(engine, move || {
        stopped_status.note_stop();
        stopped_engine.interrupt();
    })?;
    let closed = script.find_map(|rows| {
        rows.and_then(|rows| rows.print(format, status.stdout())).map(|whole| (!whole).then_some(())).transpose()
    });
    status.clear();
    let closed = match closed {
        Some(Err(_)) => closed,
        _ => script.end().err().map(Err).or(closed),
    };
    drop(script);
    tailrace::frontend::close(engine);
    match closed {
        // A closed pipe ends the run quietly.
        Some(Ok(())) => Ok(()),
        Some(Err(error)) if error.kind() != ErrorKind::Interrupted => Err(error.into()),
        Some(Err(_)) => {
            status.summarise(has_state);
            Err(Failure(1, "the query was stopped before its end".into()))
        }
        None => {
            status.summarise(has_state);
            Ok(())
        }
    }
}

/// Reads a script's file, and returns its name for messages and its text.
fn read_script(path: &Path) -> Result<(String, String), Failure> {
    let name = path.display().to_string();
    match std::fs::File::open(path).and_then(read_text) {
        Ok(text) => Ok((name, text)),
        Err(error) if name.contains(' ') => {
            Err(Failure(1, format!("cannot read {name:?}: {error}\n  hint: to run SQL itself, put -c before it")))
        }
        Err(error) => Err(Failure(1, format!("cannot read {name:?}: {error}"))),
    }
}

fn read_text(input: impl Read) -> io::Result<String> {
    /// This is above the engine's limit, so that it is the engine that refuses a longer script.
    const MOST_BYTES: u64 = 16 << 20;
    io::read_to_string(input.take(MOST_BYTES))
}
