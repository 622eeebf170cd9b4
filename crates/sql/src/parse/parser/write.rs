//! Parses `INSERT`, `UPDATE`, `DELETE` and `COPY`.

use sqlparser::ast::{self, Ident};
use sqlparser::keywords::Keyword::*;
use sqlparser::tokenizer::Token;
use tailrace_common::Result;

use super::StatementParser;
use crate::parse::tokens::is_word;
use crate::statement::{Command, Insert, Query, Statement, Upsert};
use crate::syntax::{INTERNAL_PREFIX, select_all_from};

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

    /// Returns true if brackets come next, and `TO STDOUT` after them. Such brackets may hold any statement that has rows.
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

    pub(super) fn insert(&mut self) -> Result<Insert> {
        self.expect(INTO)?;
        let table = self.table_name()?;
        let columns = if self.starts_query(1) { vec![] } else { self.list(Self::name)? };
        let query = self.query()?;
        let mut on_conflict = None;
        if self.take(&[ON, CONFLICT]) {
            let key = self.list(Self::name)?;
            self.expect(DO)?;
            let (values, condition) = if self.take(&[NOTHING]) {
                (vec![], None)
            } else {
                self.expect(UPDATE).and_then(|()| self.assignments())?
            };
            on_conflict = Some(Upsert { key, values, condition });
        }
        self.refuse_more()?;
        Ok(Insert { table, columns, query, on_conflict })
    }

    pub(super) fn statement_set(&mut self) -> Result<Statement> {
        let mut inserts = vec![];
        while inserts.is_empty() || !self.take(&[END]) {
            self.expect(INSERT)?;
            inserts.push(self.insert()?);
            self.parse(|parser| parser.expect_token(&Token::SemiColon))?;
        }
        Ok(Statement::Insert(inserts))
    }

    pub(super) fn update(&mut self) -> Result<Statement> {
        let (table, mut query) = self.target()?;
        let (values, condition) = self.assignments()?;
        let (columns, values): (Vec<_>, Vec<_>) = values.into_iter().unzip();
        self.refuse_more()?;
        if let ast::SetExpr::Select(select) = &mut *query.body.body {
            let item = |(at, expr)| ast::SelectItem::ExprWithAlias {
                expr,
                alias: Ident::with_quote('"', format!("{INTERNAL_PREFIX}value {at}")),
            };
            select.projection.extend(values.into_iter().enumerate().map(item));
            select.selection = condition;
        }
        Ok(Statement::Update { table, columns, query })
    }

    pub(super) fn delete(&mut self) -> Result<Statement> {
        let (table, mut query) = self.target()?;
        if let ast::SetExpr::Select(select) = &mut *query.body.body {
            select.selection = self.condition()?;
        }
        self.refuse_more()?;
        Ok(Statement::Delete { table, query })
    }

    /// Parses the table of an `UPDATE` or a `DELETE`, with any alias. Also returns a query for all its rows.
    fn target(&mut self) -> Result<(String, Query)> {
        let span = self.parser.peek_token().span;
        let table = self.table_name()?;
        let mut body = select_all_from(vec![Ident::with_quote_and_span('"', span, table.clone())]);
        let is_next = |word: &&str| is_word(Some(&self.parser.peek_token()), word);
        let has_alias = matches!(self.parser.peek_token().token, Token::Word(_))
            && !["set", "where", "using", "returning"].iter().any(is_next);
        if let (ast::SetExpr::Select(select), true) = (&mut *body.body, has_alias)
            && let ast::TableFactor::Table { alias, .. } = &mut select.from[0].relation
        {
            self.take(&[AS]);
            *alias =
                Some(ast::TableAlias { explicit: true, name: self.name()?.as_str().into(), columns: vec![], at: None });
        }
        Ok((table, Query { body, emits_on_update: false }))
    }

    /// Parses `SET` with its assignments, and the `WHERE` after them.
    fn assignments(&mut self) -> Result<(Vec<Assignment>, Option<ast::Expr>)> {
        self.expect(SET)?;
        let mut values = vec![];
        while values.is_empty() || self.parser.consume_token(&Token::Comma) {
            let name = self.name()?;
            self.parse(|parser| parser.expect_token(&Token::Eq))?;
            values.push((name, self.expr()?));
        }
        Ok((values, self.condition()?))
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
