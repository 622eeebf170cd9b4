//! `INSERT`, `UPDATE`, `DELETE` and `COPY`.

use sqlparser::ast::{self, Ident};
use sqlparser::keywords::Keyword::*;
use sqlparser::tokenizer::Token;
use tailrace_common::Result;

use super::StatementParser;
use crate::parse::tokens::is_word;
use crate::statement::{Insert, Query, Statement, Upsert};
use crate::syntax::{MADE_UP, all_of};

/// A column and its new value.
type Assignment = (String, ast::Expr);

impl StatementParser<'_> {
    pub(super) fn copy(&mut self) -> Result<Statement> {
        let start = self.0.index();
        let is_table = matches!(self.0.peek_token().token, Token::Word(_)) && !self.starts_query(0);
        if is_table
            && let (table, columns) = (self.table_name()?, self.list(Self::name)?)
            && self.take(&[FROM])
        {
            return Ok(Statement::CopyFrom { table, columns, options: self.file()? });
        }
        while self.0.index() > start {
            self.0.prev_token();
        }
        let mut query = self.query_or_table()?;
        let columns = if is_table { self.list(|this| this.parse(|parser| parser.parse_identifier()))? } else { vec![] };
        if let (ast::SetExpr::Select(select), false) = (&mut *query.body.body, columns.is_empty()) {
            select.projection =
                columns.into_iter().map(|name| ast::SelectItem::UnnamedExpr(ast::Expr::Identifier(name))).collect();
        }
        self.expect(TO)?;
        Ok(Statement::CopyTo(query, self.file()?))
    }

    /// A path, and options.
    fn file(&mut self) -> Result<Vec<(String, String)>> {
        if !matches!(self.0.peek_token().token, Token::SingleQuotedString(_)) {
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
        let (query, mut on_conflict) = (self.query()?, None);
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
                alias: Ident::with_quote('"', format!("{MADE_UP}value {at}")),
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

    /// A table, perhaps with an alias, and a query for all of it.
    fn target(&mut self) -> Result<(String, Query)> {
        let (span, table) = (self.0.peek_token().span, self.table_name()?);
        let mut body = all_of(vec![Ident::with_quote_and_span('"', span, table.clone())]);
        let is_next = |word: &&str| is_word(Some(&self.0.peek_token()), word);
        let has_alias = matches!(self.0.peek_token().token, Token::Word(_))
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

    /// `SET`, and `WHERE`.
    fn assignments(&mut self) -> Result<(Vec<Assignment>, Option<ast::Expr>)> {
        self.expect(SET)?;
        let mut values = vec![];
        while values.is_empty() || self.0.consume_token(&Token::Comma) {
            let name = self.name()?;
            self.parse(|parser| parser.expect_token(&Token::Eq))?;
            values.push((name, self.expr()?));
        }
        Ok((values, self.condition()?))
    }

    fn condition(&mut self) -> Result<Option<ast::Expr>> {
        self.take(&[WHERE]).then(|| self.expr()).transpose()
    }

    fn refuse_more(&self) -> Result<()> {
        if self.0.peek_keyword(FROM) || self.0.peek_keyword(USING) {
            return Err(self.unsupported("a second table in UPDATE or DELETE").hint("name it in a subquery"));
        }
        if self.0.peek_keyword(RETURNING) { Err(self.unsupported("RETURNING")) } else { Ok(()) }
    }
}
