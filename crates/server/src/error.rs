//! Errors and notices in the form in which PostgreSQL's protocol carries them.

use std::io;

use pgwire::error::PgWireError;
use tailrace_common::error::Printable;

pub type Result<T> = std::result::Result<T, ClientError>;

/// The SQLSTATE codes that the server gives by itself.
pub mod code {
    pub const WARNING: &str = "01000";
    pub const CONNECTION_FAILURE: &str = "08006";
    pub const PROTOCOL_VIOLATION: &str = "08P01";
    pub const UNSUPPORTED: &str = "0A000";
    pub const BAD_ENCODING: &str = "22021";
    pub const BAD_SETTING: &str = "22023";
    pub const BAD_TEXT: &str = "22P02";
    pub const BAD_BINARY: &str = "22P03";
    pub const BAD_COPY: &str = "22P04";
    pub const IN_TRANSACTION: &str = "25001";
    pub const READ_ONLY: &str = "25006";
    pub const NO_TRANSACTION: &str = "25P01";
    pub const FAILED_TRANSACTION: &str = "25P02";
    pub const NO_STATEMENT: &str = "26000";
    pub const NOT_AUTHORIZED: &str = "28000";
    pub const BAD_PASSWORD: &str = "28P01";
    pub const NO_CURSOR: &str = "34000";
    pub const SYNTAX: &str = "42601";
    pub const NO_COLUMN: &str = "42703";
    pub const NO_OBJECT: &str = "42704";
    pub const NO_TABLE: &str = "42P01";
    pub const DUPLICATE_CURSOR: &str = "42P03";
    pub const DUPLICATE_STATEMENT: &str = "42P05";
    pub const TOO_MANY_CONNECTIONS: &str = "53300";
    pub const LIMIT: &str = "54000";
    pub const FIXED_SETTING: &str = "55P02";
    pub const CANCELLED: &str = "57014";
    pub const SHUTDOWN: &str = "57P01";
    pub const INTERNAL: &str = "XX000";
}

/// An error or a warning that is sent to a client.
#[derive(Debug)]
pub struct ClientError {
    code: String,
    message: String,
    hint: Option<String>,
    place: Option<String>,
    /// The position of the fault in the client's text, in characters counted from 1.
    position: Option<usize>,
    /// Whether the error ends the connection.
    pub is_fatal: bool,
}

impl ClientError {
    pub fn new(code: &str, message: impl Into<String>) -> ClientError {
        ClientError {
            code: code.into(),
            message: message.into(),
            hint: None,
            place: None,
            position: None,
            is_fatal: false,
        }
    }

    pub fn fatal(code: &str, message: impl Into<String>) -> ClientError {
        ClientError { is_fatal: true, ..ClientError::new(code, message) }
    }

    pub fn unsupported(what: &str) -> ClientError {
        ClientError::new(code::UNSUPPORTED, format!("{what} is not supported"))
    }

    pub fn hint(self, hint: impl Into<String>) -> ClientError {
        ClientError { hint: Some(hint.into()), ..self }
    }

    pub fn at(self, place: String) -> ClientError {
        ClientError { place: Some(place), ..self }
    }

    /// Turns a line and a column of `sql`, which is the client's text, into the position that the protocol has.
    pub fn within(self, sql: &str) -> ClientError {
        let place = self.place.as_deref().and_then(|place| place.strip_prefix("SQL:")?.split_once(':'));
        let Some((Ok(line @ 1..), Ok(column))) = place.map(|(line, column)| (line.parse(), column.parse::<usize>()))
        else {
            return self;
        };
        let above: usize = sql.split_inclusive('\n').take(line - 1).map(|line| line.chars().count()).sum();
        ClientError { place: None, position: Some(above + column), ..self }
    }

    /// Returns the fields of an ErrorResponse or a NoticeResponse message.
    pub fn fields(self, severity: &str) -> Vec<(u8, String)> {
        let fields = [
            (b'S', Some(severity.into())),
            (b'V', Some(severity.into())),
            (b'C', Some(self.code.clone())),
            (b'M', Some(self.message)),
            (b'H', self.hint),
            (b'W', self.place),
            (b'P', self.position.map(|position| position.to_string())),
        ];
        fields.into_iter().filter_map(|(tag, text)| Some((tag, Printable(&text?).to_string()))).collect()
    }
}

impl From<tailrace::Error> for ClientError {
    fn from(error: tailrace::Error) -> ClientError {
        ClientError {
            hint: (!error.hints().is_empty()).then(|| error.hints().join("; ")),
            place: error.place().map(String::from),
            ..ClientError::new(error.sqlstate(), error.message())
        }
    }
}

impl From<arrow::error::ArrowError> for ClientError {
    fn from(error: arrow::error::ArrowError) -> ClientError {
        tailrace::Error::from(error).into()
    }
}

impl From<io::Error> for ClientError {
    fn from(error: io::Error) -> ClientError {
        ClientError::fatal(code::CONNECTION_FAILURE, format!("the connection failed: {error}"))
    }
}

impl From<PgWireError> for ClientError {
    fn from(error: PgWireError) -> ClientError {
        ClientError::fatal(code::PROTOCOL_VIOLATION, format!("bad message: {error}"))
    }
}
