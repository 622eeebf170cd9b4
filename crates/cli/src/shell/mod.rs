//! The interactive shell.

mod editing;
mod live;

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use rustyline::error::ReadlineError;
use rustyline::history::DefaultHistory;
use rustyline::{CompletionType, Config, Editor};
use signal_hook::consts::SIGINT;
use tailrace::frontend::{Access, Outcome, Session, Transaction};
use tailrace::{Engine, ErrorKind, Format};

use self::editing::{ShellCommand, SqlHelper};
use crate::Failure;
use crate::signals::watch_signals;
use crate::status::{self, print_line};

const HISTORY_ENTRIES: usize = 1000;
const HELP: &str = "\
End a statement with a semicolon. Tab completes, Ctrl-R searches the history, Ctrl-C cancels, and Ctrl-D leaves.
  SELECT * FROM 'file.csv' LIMIT 10;    a path in quotes is a table
  SHOW TABLES;   DESCRIBE t;            what there is
  SUBSCRIBE v;                          a table or a view, as it changes";

struct Shell<'a> {
    session: &'a Session,
    editor: Editor<SqlHelper<'a>, DefaultHistory>,
    history: Option<PathBuf>,
    format: Format,
    cancelled: Arc<AtomicBool>,
}

/// Reads statements from the terminal and runs them, until the user leaves.
pub fn run_shell(engine: &Engine, format: Format) -> Result<(), Failure> {
    let session = Session::open(engine, Access::Operator);
    session.engine().on_warning(status::warn);
    session.resume()?;
    let cancelled = Arc::new(AtomicBool::new(false));
    let flag = cancelled.clone();
    let running = session.engine().clone();
    watch_signals(&[SIGINT], move |mut signals| {
        for _ in signals.forever() {
            flag.store(true, Relaxed);
            running.interrupt();
        }
    })?;
    let history = std::env::home_dir().map(|home| home.join(".tailrace_history"));
    let outcome =
        editor(&session).and_then(|editor| Shell { session: &session, editor, history, format, cancelled }.run());
    outcome.map_err(|error| Failure(1, format!("cannot use the terminal: {error}")))
}

fn editor(session: &Session) -> rustyline::Result<Editor<SqlHelper<'_>, DefaultHistory>> {
    let config = Config::builder().completion_type(CompletionType::List).max_history_size(HISTORY_ENTRIES)?.build();
    let mut editor = Editor::with_config(config)?;
    editor.set_helper(Some(SqlHelper(session)));
    Ok(editor)
}

impl Shell<'_> {
    fn run(mut self) -> rustyline::Result<()> {
        // Loading fails the first time, when there is no history yet.
        let _ = self.history.as_ref().map(|path| self.editor.load_history(path));
        print_line(&format!("Tailrace {}. Type help for help.", env!("CARGO_PKG_VERSION")));
        loop {
            let prompt = match self.session.transaction() {
                Transaction::None => "tailrace> ",
                Transaction::Open => "tailrace*> ",
                Transaction::Failed => "tailrace!> ",
            };
            match self.editor.readline(prompt) {
                Ok(entry) => match ShellCommand::of(&entry) {
                    Some(ShellCommand::Quit) => return Ok(()),
                    Some(ShellCommand::Help) => print_line(HELP),
                    None => self.enter(&entry),
                },
                Err(ReadlineError::Interrupted) => {}
                Err(ReadlineError::Eof) => return Ok(()),
                Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                    print_line("error: the input is not UTF-8");
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Runs the statements of an entry, up to the first that fails.
    fn enter(&mut self, entry: &str) {
        self.remember(entry);
        self.cancelled.store(false, Relaxed);
        for sql in tailrace::frontend::split(entry) {
            let began = Instant::now();
            match self.execute(sql) {
                Err(error) if error.kind() != ErrorKind::Interrupted => {
                    self.session.fail();
                    return print_line(&format!("error: {error}"));
                }
                Ok(Some(command)) => print_line(&command),
                Ok(None) if !self.cancelled.load(Relaxed) => {
                    print_line(&format!("{:.3} s", began.elapsed().as_secs_f64()))
                }
                _ => self.cancelled.store(true, Relaxed),
            }
            if self.cancelled.load(Relaxed) {
                // The carriage return overwrites the ^C that the terminal has echoed.
                return print_line("\rcancelled");
            }
        }
    }

    /// Prints a statement's rows, or returns what it did if it has none.
    fn execute(&mut self, sql: &str) -> tailrace::Result<Option<String>> {
        match self.session.execute(sql, &[])? {
            Outcome::Done { command, rows } => {
                Ok(Some(rows.map_or(command.into(), |rows| format!("{command} {rows}"))))
            }
            Outcome::Rows(rows) if rows.updates() && self.format == Format::Table && io::stdout().is_terminal() => {
                let height = || self.editor.dimensions().map_or(0, |(_, rows)| rows.into());
                live::show(rows, height).map(|()| None)
            }
            Outcome::Rows(rows) => rows.print(self.format, io::stdout()).map(|_| None),
        }
    }

    /// Adds an entry to the history, without its comments. An entry that may hold a secret is left out.
    fn remember(&mut self, entry: &str) {
        let names_secret =
            |entry: &String| ["password", "secret"].iter().any(|word| entry.to_lowercase().contains(word));
        let Some(entry) = tailrace::frontend::without_secrets(entry).filter(|entry| !names_secret(entry)) else {
            return;
        };
        let added = self.editor.add_history_entry(entry.trim());
        let saved = added.and_then(|_| self.history.as_ref().map_or(Ok(()), |path| self.editor.append_history(path)));
        if let Err(error) = saved {
            status::warn(&format!("the history will not be saved: {error}"));
            self.history = None;
        }
    }
}
