//! Parses `CREATE`, `ALTER` and `DROP`.

use std::collections::BTreeSet;

use sqlparser::keywords::Keyword::*;
use sqlparser::tokenizer::Token;
use tailrace_common::{Error, Result};

use super::StatementParser;
use crate::parse::dialect::MEMBERSHIP;
use crate::parse::tokens::is_word;
use crate::statement::{ColumnDefinition, Creation, Object, Statement, TableDefinition};

impl StatementParser<'_> {
    fn object(&mut self, verb: &str) -> Result<Object> {
        let objects = [Object::Table, Object::Stream, Object::View, Object::MaterializedView, Object::Index];
        let found = objects.into_iter().find(|object| object.words().split(' ').all(|word| self.take_word(word)));
        found.ok_or_else(|| {
            self.unsupported(&format!("{verb} {}", self.parser.peek_token().to_string().to_uppercase()))
                .hint("there are TABLE, STREAM, VIEW, MATERIALIZED VIEW and INDEX")
        })
    }

    pub(super) fn drop(&mut self) -> Result<Statement> {
        let object = self.object("DROP")?;
        let if_exists = self.take(&[IF, EXISTS]);
        let mut names = vec![self.table_name()?];
        while self.parser.consume_token(&Token::Comma) {
            names.push(self.table_name()?);
        }
        Ok(Statement::Drop { object, names, if_exists, cascade: !self.take(&[RESTRICT]) && self.take(&[CASCADE]) })
    }

    pub(super) fn create(&mut self) -> Result<Statement> {
        let or_replace = self.take(&[OR, REPLACE]);
        let is_temporary = self.take(&[TEMPORARY]) || self.take(&[TEMP]);
        let object = self.object("CREATE")?;
        let replace = if self.take(&[IF, NOT, EXISTS]) { Some(false) } else { or_replace.then_some(true) };
        self.refuse_if(
            or_replace && replace == Some(false),
            "CREATE takes OR REPLACE or IF NOT EXISTS, not both",
            "replace",
        );
        let name =
            if object == Object::Index && self.parser.peek_keyword(ON) { String::new() } else { self.table_name()? };
        let lists_names = matches!(self.parser.peek_nth_token(2).token, Token::Comma | Token::RParen)
            && self.parser.peek_token().token == Token::LParen;
        let what = match object {
            Object::Index => {
                self.expect(ON)?;
                let table = self.table_name()?;
                let columns = self.list(|this| this.name().inspect(|_| _ = this.take(&[ASC]) || this.take(&[DESC])))?;
                if columns.is_empty() {
                    return Err(self.expected("the columns of the index, in brackets"));
                }
                Creation::Index(table, columns)
            }
            Object::Stream => Creation::Stream(self.definition()?.0),
            Object::Table if !lists_names && !self.parser.peek_keyword(AS) => match self.definition()? {
                (definition, _) if definition.options.is_empty() => Creation::Table(definition),
                (_, true) => {
                    return Err(Error::unsupported("a PRIMARY KEY that is enforced, on a table with options,")
                        .hint("write NOT ENFORCED after it")
                        .near("primary"));
                }
                (definition, _) if !definition.defaults.is_empty() => {
                    return Err(Error::unsupported("DEFAULT on a table with options").near("default"));
                }
                (definition, _) => Creation::External(definition),
            },
            _ => {
                let columns = self.list(Self::name)?;
                let options = if object == Object::MaterializedView && self.take(&[WITH]) {
                    self.list(Self::option)?
                } else {
                    vec![]
                };
                self.expect(AS)?;
                match object {
                    Object::Table => Creation::Snapshot(columns, self.query()?),
                    Object::View => Creation::View(columns, self.query()?),
                    _ => Creation::MaterializedView(columns, self.query()?, options),
                }
            }
        };
        Ok(Statement::Create { name, replace, is_temporary, what: what.into() })
    }

    pub(super) fn alter(&mut self) -> Result<Statement> {
        let table = self.table_name()?;
        let mut column = TableDefinition::default();
        let refusal =
            self.unsupported("this ALTER TABLE").hint("there is ADD COLUMN name TYPE [NOT NULL] [DEFAULT value]");
        if !self.take(&[ADD]) {
            return Err(refusal);
        }
        self.take(&[COLUMN]);
        let if_not_exists = self.take(&[IF, NOT, EXISTS]);
        self.table_element(&mut column, &mut false)?;
        match column.columns[..] {
            [(_, ColumnDefinition::Stored(_))] if column.key.is_empty() && column.metadata.is_empty() => {
                Ok(Statement::AddColumn { table, column: column.into(), if_not_exists })
            }
            _ => Err(refusal),
        }
    }

    /// Parses a table's columns and options. Also returns whether it has a primary key that must be enforced.
    fn definition(&mut self) -> Result<(TableDefinition, bool)> {
        let mut definition = TableDefinition::default();
        let mut enforced = false;
        self.list(|this| this.table_element(&mut definition, &mut enforced))?;
        self.comment()?;
        if self.take(&[PARTITIONED, BY]) {
            definition.partitions = self.list(Self::name)?;
        }
        if self.take(&[WITH]) {
            definition.options = self.list(Self::option)?;
        }
        let is_stored = definition.options.is_empty();
        self.refuse_if(
            is_stored && !definition.partitions.is_empty(),
            "only a table of files has PARTITIONED BY",
            "partitioned",
        );
        if !definition.metadata.is_empty() && definition.options.is_empty() {
            return Err(Error::unsupported("a METADATA column outside Kafka").near("metadata"));
        }
        Ok((definition, enforced))
    }

    /// Parses a column, a constraint or a watermark into `table`. Sets `enforced` if it is a key that must be enforced.
    fn table_element(&mut self, table: &mut TableDefinition, enforced: &mut bool) -> Result<()> {
        if is_word(Some(&self.parser.peek_nth_token(1)), "for") && self.take_word("watermark") {
            self.expect(FOR)?;
            let column = self.parse(|parser| parser.parse_identifier())?;
            self.expect(AS)?;
            let second = table.watermark.replace((column, self.expr()?));
            return second.map_or(Ok(()), |_| Err(Error::query("a table has one WATERMARK at most").near("watermark")));
        }
        if self.take(&[CONSTRAINT]) {
            self.name()?;
        }
        let mut column_name = None;
        let is_constraint = self.parser.peek_keyword(PRIMARY)
            || self.parser.peek_nth_token(1).token == Token::LParen
            || is_word(Some(&self.parser.peek_nth_token(1)), "key");
        if !is_constraint {
            let name = self.parse(|parser| parser.parse_identifier())?;
            let column = match self.take(&[AS]) {
                true => ColumnDefinition::Computed(self.expr()?.into()),
                false => ColumnDefinition::Stored(self.parse(|parser| parser.parse_data_type())?),
            };
            column_name = Some(name.value.clone());
            table.columns.push((name, column));
        }
        let is_computed = !is_constraint && matches!(table.columns.last(), Some((_, ColumnDefinition::Computed(_))));
        let mut is_nullable = false;
        loop {
            if self.take(&[PRIMARY, KEY]) {
                let key = column_name.clone().map_or_else(|| self.list(Self::name), |name| Ok(vec![name]))?;
                self.refuse_if(key.is_empty(), "a PRIMARY KEY needs its columns, in brackets", "primary");
                let is_enforced = !self.take(&[NOT, ENFORCED]);
                let folded = |key: &[String]| key.iter().map(|name| name.to_lowercase()).collect::<BTreeSet<_>>();
                let drops_enforced = *enforced && folded(&key) != folded(&table.key);
                if !table.key.is_empty() && (is_enforced || drops_enforced) {
                    return Err(Error::query("a table has one PRIMARY KEY at most")
                        .hint("write PRIMARY KEY (a, b)")
                        .near("primary"));
                }
                table.key = key;
                *enforced |= is_enforced;
            } else if let Some(name) = column_name.as_ref().filter(|_| self.take(&[NOT, NULL])) {
                table.required.push(name.clone());
            } else if let Some(name) = column_name.as_ref().filter(|_| self.take(&[DEFAULT])) {
                // The value ends before any operator that binds as loosely as NOT, so that `NOT NULL` may follow it.
                let value = self.bounded(|parser| parser.parse_subexpr(MEMBERSHIP))?;
                let is_second = table.defaults.last().is_some_and(|(last, _)| last == name);
                self.refuse_if(is_second, "a column has one DEFAULT at most", "default");
                self.refuse_if(is_computed, "a computed column cannot have a DEFAULT", "default");
                table.defaults.push((name.clone(), value));
            } else if let Some(name) = column_name.as_ref().filter(|_| self.take(&[METADATA])) {
                let key = if self.take(&[FROM]) { self.value()? } else { name.clone() };
                table.metadata.push((name.clone(), key, self.take_word("virtual")));
            } else if [UNIQUE, CHECK, FOREIGN, REFERENCES].into_iter().any(|word| self.parser.peek_keyword(word)) {
                let what = format!("the constraint {}", self.parser.peek_token().to_string().to_uppercase());
                return Err(self.unsupported(&what).hint("there are PRIMARY KEY and NOT NULL"));
            } else if self.take(&[NULL]) {
                is_nullable = true;
            } else {
                let is_required = column_name.as_ref().is_some_and(|name| table.required.last() == Some(name));
                self.refuse_if(is_nullable && is_required, "a column cannot be both NULL and NOT NULL", "null");
                return self.comment();
            }
        }
    }

    fn comment(&mut self) -> Result<()> {
        if self.take(&[COMMENT]) { self.value().map(drop) } else { Ok(()) }
    }
}
