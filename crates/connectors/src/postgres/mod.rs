//! The `jdbc` connector, with Flink's options, for PostgreSQL.

mod catalog;
mod client;
mod decode;
mod encode;
mod filter;
mod select;
mod sink;
mod source;
mod statements;

use arrow::datatypes::Fields;
use tailrace_common::{Error, Result};

use self::client::DatabaseAddress;
use crate::api::{Connector, Declaration, Destination, Options, Readable, Sink, Writing};

pub struct Postgres;

impl Connector for Postgres {
    fn options(&self) -> Vec<&'static str> {
        vec!["url", "table-name", "username", "password", "driver", "connection.max-retry-timeout"]
    }

    fn tuning_options(&self) -> &'static [&'static str] {
        &[
            "scan.auto-commit",
            "scan.fetch-size",
            "scan.partition.column",
            "scan.partition.num",
            "lookup.cache",
            "lookup.cache.caching-missing-key",
            "lookup.cache.max-rows",
            "lookup.cache.ttl",
            "lookup.max-retries",
            "lookup.partial-cache.cache-missing-key",
            "lookup.partial-cache.expire-after-access",
            "lookup.partial-cache.expire-after-write",
            "lookup.partial-cache.max-rows",
            "sink.buffer-flush.interval",
            "sink.buffer-flush.max-rows",
            "sink.max-retries",
        ]
    }

    fn check(&self, options: &Options) -> Result<Vec<String>> {
        DatabaseAddress::new(options).map_or(Ok(vec![]), |address| address.check_parameters())
    }

    fn source(&self, declaration: Declaration, _: Option<Fields>) -> Result<Readable> {
        source::connect(declaration)
    }

    fn hosts(&self, options: &Options) -> Result<Vec<String>> {
        let address = DatabaseAddress::new(options)?;
        match address.root_certificates {
            Some(_) => Err(Error::query("clients may not name a file in sslrootcert").coded("42501")),
            None => Ok(vec![address.name]),
        }
    }

    fn target<'a>(&self, options: &'a Options) -> Option<Destination<'a>> {
        let cure = "or declare its PRIMARY KEY (column) NOT ENFORCED";
        let updates = if options.roles.key.is_empty() { Err(Some(cure)) } else { Ok(()) };
        Some(Destination { name: options.get("table-name")?, noun: "a table with no key", updates })
    }

    fn sink(&self, writing: Writing) -> Result<Box<dyn Sink>> {
        sink::open(writing)
    }
}
