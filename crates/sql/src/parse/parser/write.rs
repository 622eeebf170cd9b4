//! Parses `INSERT`, `UPDATE`, `DELETE` and `COPY`.

use sqlparser::ast::{self, Ident};
use sqlparser::keywords::Keyword::*;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::Token;
use tailrace_common::{Error, Result};

use super::StatementParser;
use crate::parse::tokens::{is_any_word, is_word};
use crate::statement::{Command, Insert, Query, Statement, Upsert};
use crate::syntax::{ASSIGNED_VALUE, select_all_from};

/// A column and its new value.
type Assignment = (String, ast::Expr);

impl StatementParser<'_> {
    pub(super) fn copy(&mut self) -> Result<Statement> {
        if self.is_query_to_stdout() {
            self.parser.next_token();
            let query = self.statement_with_rows()?.into();
            self.parse(|parser| parser.expect_token(&Token::RParen))?;
            self.take(&[TO, STDOUT]);
            return Ok(Statement::Command(Command::CopyOut { query, options: self.copy_options()? }));
        }
        let start = self.parser.index();
        let is_table = matches!(self.parser.peek_token().token, Token::Word(_)) && !self.starts_query(0);
        if is_table
            && let (table, columns) = (self.table_name()?, self.list(Self::name)?)
            && self.take(&[FROM])
        {
            if self.take(&[STDIN]) {
                return Ok(Statement::Command(Command::CopyIn { table, columns, options: self.copy_options()? }));
            }
            return Ok(Statement::CopyFrom { table, columns, options: self.file()? });
        }
        while self.parser.index() > start {
            self.parser.prev_token();
        }
        let mut query = self.query_or_table()?;
        let columns = if is_table { self.list(|this| this.parse(|parser| parser.parse_identifier()))? } else { vec![] };
        if let (ast::SetExpr::Select(select), false) = (&mut *query.body.body, columns.is_empty()) {
            select.projection =
                columns.into_iter().map(|name| ast::SelectItem::UnnamedExpr(ast::Expr::Identifier(name))).collect();
        }
        self.expect(TO)?;
        if self.take(&[STDOUT]) {
            let query = Statement::Select(query).into();
            return Ok(Statement::Command(Command::CopyOut { query, options: self.copy_options()? }));
        }
        Ok(Statement::CopyTo(query, self.file()?))
    }

    /// Returns true if brackets come next, and `TO STDOUT` after them. Such brackets may hold any statement that has
    /// rows.
    fn is_query_to_stdout(&self) -> bool {
        let token = |index: usize| self.parser.token_at(index);
        let mut depth = 0;
        let close = (self.parser.index()..).find(|index| {
            depth += i32::from(token(*index).token == Token::LParen) - i32::from(token(*index).token == Token::RParen);
            depth <= 0 || token(*index).token == Token::EOF
        });
        let is_after =
            |close: usize| is_word(Some(token(close + 1)), "to") && is_word(Some(token(close + 2)), "stdout");
        self.parser.peek_token().token == Token::LParen && close.is_some_and(is_after)
    }

    /// Parses the path and the options of a `COPY`. The path becomes the first option.
    fn file(&mut self) -> Result<Vec<(String, String)>> {
        if !matches!(self.parser.peek_token().token, Token::SingleQuotedString(_) | Token::Placeholder(_)) {
            return Err(self.expected("a path in single quotes"));
        }
        let path = ("path".into(), self.value()?);
        self.take(&[WITH]);
        Ok([path].into_iter().chain(self.list(Self::option)?).collect())
    }

    /// Returns true if `WITH` comes next, and its queries belong to an `INSERT`, an `UPDATE` or a `DELETE`.
    pub(super) fn is_write_after_with(&self) -> bool {
        let token = |index: usize| self.parser.token_at(index);
        let mut depth = 0;
        // The statement's own keyword is the first word after a closing bracket that is not the `AS` of a WITH query.
        let is_body = |index: &usize| {
            depth += i32::from(token(*index).token == Token::LParen) - i32::from(token(*index).token == Token::RParen);
            let next = token(index + 1);
            let ends_with = depth == 0 && token(*index).token == Token::RParen;
            next.token == Token::EOF || (ends_with && next.token != Token::Comma && !is_word(Some(next), "as"))
        };
        self.parser.peek_keyword(WITH)
            && (self.parser.index()..)
                .find(is_body)
                .is_some_and(|last| is_any_word(Some(token(last + 1)), "insert update delete"))
    }

    pub(super) fn write_after_with(&mut self) -> Result<Statement> {
        let with_token = self.parser.next_token().into();
        let recursive = self.take(&[RECURSIVE]);
        let cte_tables = self.bounded(|parser| parser.parse_comma_separated(Parser::parse_cte))?;
        let with = Some(ast::With { with_token, recursive, cte_tables });
        if self.take(&[INSERT]) {
            Ok(Statement::Insert(vec![self.insert(with)?]))
        } else if self.take(&[UPDATE]) {
            self.update(with)
        } else if self.take(&[DELETE, FROM]) {
            self.delete(with)
        } else {
            Err(self.expected("INSERT, UPDATE or DELETE FROM"))
        }
    }

    pub(super) fn insert(&mut self, with: Option<ast::With>) -> Result<Insert> {
        self.expect(INTO)?;
        let table = self.table_name()?;
        let alias = if self.take(&[AS]) { Some(self.name()?) } else { None };
        let columns = if self.starts_query(1) { vec![] } else { self.list(Self::name)? };
        if self.parser.peek_keyword(DEFAULT) {
            return Err(self.unsupported("DEFAULT VALUES").hint("name a column, and write VALUES (DEFAULT)"));
        }
        let mut query = self.query()?;
        if with.is_some() {
            let body = ast::SetExpr::Query(query.body).into();
            query.body = ast::Query { with: with.clone(), body, ..*select_all_from(vec![]) }.into();
        }
        let mut on_conflict = None;
        if self.take(&[ON, CONFLICT]) {
            if self.parser.peek_keyword(ON) {
                return Err(self.unsupported("ON CONFLICT ON CONSTRAINT").hint("list the columns of the primary key"));
            }
            let key = self.list(Self::name)?;
            self.expect(DO)?;
            let (values, condition) = if self.take(&[NOTHING]) {
                (vec![], None)
            } else {
                self.expect(UPDATE).and_then(|()| self.assignments())?
            };
            on_conflict = Some(Upsert { key, alias, with, values, condition });
        }
        self.refuse_more()?;
        Ok(Insert { table, columns, query, on_conflict })
    }

    pub(super) fn statement_set(&mut self) -> Result<Statement> {
        let mut inserts = vec![];
        while inserts.is_empty() || !self.take(&[END]) {
            self.expect(INSERT)?;
            inserts.push(self.insert(None)?);
            self.parse(|parser| parser.expect_token(&Token::SemiColon))?;
        }
        Ok(Statement::Insert(inserts))
    }

    pub(super) fn update(&mut self, with: Option<ast::With>) -> Result<Statement> {
        let (table, mut query) = self.target(with)?;
        let (values, condition) = self.assignments()?;
        let (columns, values): (Vec<_>, Vec<_>) = values.into_iter().unzip();
        self.refuse_more()?;
        if let ast::SetExpr::Select(select) = &mut *query.body.body {
            let item = |(at, expr)| ast::SelectItem::ExprWithAlias {
                expr,
                alias: Ident::with_quote('"', format!("{ASSIGNED_VALUE} {at}")),
            };
            select.projection.extend(values.into_iter().enumerate().map(item));
            select.selection = condition;
        }
        Ok(Statement::Update { table, columns, query })
    }

    pub(super) fn delete(&mut self, with: Option<ast::With>) -> Result<Statement> {
        let (table, mut query) = self.target(with)?;
        if let ast::SetExpr::Select(select) = &mut *query.body.body {
            select.selection = self.condition()?;
        }
        self.refuse_more()?;
        Ok(Statement::Delete { table, query })
    }

    /// Parses `TRUNCATE`, which is a `DELETE` of every row.
    pub(super) fn truncate(&mut self) -> Result<Statement> {
        let start = self.parser.index();
        self.table_name()?;
        let more = self.parser.peek_token();
        let is_end = matches!(more.token, Token::SemiColon | Token::EOF);
        // No table can depend on another's rows, so these two options mean the same.
        let message = format!("syntax error: TRUNCATE takes only the name of a table, and not {more}");
        self.refuse_if(!is_end && !is_any_word(Some(&more), "cascade restrict"), &message, &more.to_string());
        while self.parser.index() > start {
            self.parser.prev_token();
        }
        self.delete(None)
    }

    /// Parses the table of an `UPDATE` or a `DELETE`, with any alias. Also returns a query for all its rows.
    fn target(&mut self, with: Option<ast::With>) -> Result<(String, Query)> {
        let span = self.parser.peek_token().span;
        let table = self.table_name()?;
        // With its schema, the name cannot mean a WITH query.
        let schema = with.is_some().then(|| Ident::with_span(span, "public"));
        let name = schema.into_iter().chain([Ident::with_quote_and_span('"', span, table.clone())]);
        let mut body = select_all_from(name.collect());
        body.with = with;
        let next = self.parser.peek_token();
        let has_alias = matches!(next.token, Token::Word(_)) && !is_any_word(Some(&next), "set where using returning");
        if let (ast::SetExpr::Select(select), true) = (&mut *body.body, has_alias)
            && let ast::TableFactor::Table { alias, .. } = &mut select.from[0].relation
        {
            self.take(&[AS]);
            *alias =
                Some(ast::TableAlias { explicit: true, name: self.name()?.as_str().into(), columns: vec![], at: None });
        }
        Ok((table, Query::new(body, false)))
    }

    /// Parses `SET` with its assignments, and the `WHERE` after them.
    fn assignments(&mut self) -> Result<(Vec<Assignment>, Option<ast::Expr>)> {
        self.expect(SET)?;
        let mut assignments = vec![];
        while assignments.is_empty() || self.parser.consume_token(&Token::Comma) {
            let is_list = self.parser.peek_token().token == Token::LParen;
            let names = if is_list { self.list(Self::name)? } else { vec![self.name()?] };
            self.parse(|parser| parser.expect_token(&Token::Eq))?;
            if is_list && self.starts_query(1) {
                return Err(self.unsupported("setting several columns from one subquery").hint("give each a subquery"));
            }
            let values = if is_list {
                self.take(&[ROW]);
                self.list(Self::assigned_value)?
            } else {
                vec![self.assigned_value()?]
            };
            if names.len() != values.len() || names.is_empty() {
                return Err(Error::query("SET needs one value for each of its columns").coded("42601").near("set"));
            }
            assignments.extend(names.into_iter().zip(values));
        }
        Ok((assignments, self.condition()?))
    }

    fn assigned_value(&mut self) -> Result<ast::Expr> {
        if self.parser.peek_keyword(DEFAULT) {
            return Err(self.unsupported("DEFAULT in SET").hint("write the column's default value"));
        }
        self.expr()
    }

    fn condition(&mut self) -> Result<Option<ast::Expr>> {
        self.take(&[WHERE]).then(|| self.expr()).transpose()
    }

    /// Refuses the clauses that PostgreSQL allows at the end of a write, and we do not.
    fn refuse_more(&self) -> Result<()> {
        if self.parser.peek_keyword(FROM) || self.parser.peek_keyword(USING) {
            return Err(self.unsupported("a second table in UPDATE or DELETE").hint("name it in a subquery"));
        }
        if self.parser.peek_keyword(RETURNING) { Err(self.unsupported("RETURNING")) } else { Ok(()) }
    }
}
