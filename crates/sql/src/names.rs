//! Prepares a query's syntax for DataFusion, whose names match only in one letter case.
//!
//! Every name is folded to lower case, and its spelling is kept for printing. Where two columns
//! side by side differ only in case, their exact spellings are left as they are.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow::{self, Continue};

use datafusion_sql::sqlparser::ast::*;

use crate::TableName;

/// Starts a name that no user's can equal.
pub const MADE_UP: char = '\u{1}';

#[derive(Clone, Debug, Default)]
pub struct Names {
    exact: HashSet<String>,
    /// How each alias was written.
    spellings: HashMap<String, String>,
    /// The names by which columns may be qualified.
    qualifiers: HashSet<String>,
    /// The columns of the tables that the query names, in lower case.
    pub columns: HashMap<TableName, HashSet<String>>,
    /// The tables and columns that a `USING` join must keep a copy of.
    pub copies: HashSet<(String, String)>,
}

impl Names {
    /// Takes note of names that stand side by side.
    pub fn meet<'a>(&mut self, names: impl Iterator<Item = &'a str>) {
        let mut seen: HashMap<String, &str> = HashMap::new();
        for name in names {
            if let Some(other) = seen.insert(name.to_lowercase(), name).filter(|other| *other != name) {
                self.exact.extend([name.to_owned(), other.to_owned()]);
            }
        }
    }

    /// The same for the fields of each ROW within a type.
    pub fn meet_fields(&mut self, ty: &arrow::datatypes::DataType) {
        match ty {
            arrow::datatypes::DataType::List(element) => self.meet_fields(element.data_type()),
            arrow::datatypes::DataType::Struct(fields) => {
                self.meet(fields.iter().map(|field| field.name().as_str()));
                fields.iter().for_each(|field| self.meet_fields(field.data_type()));
            }
            _ => {}
        }
    }

    pub fn fold(&self, name: &str) -> String {
        if self.exact.contains(name) { name.into() } else { name.to_lowercase() }
    }

    /// The folded names of columns side by side. Of several that are the same, the first is the one meant.
    pub fn fold_all<'a>(&self, names: impl Iterator<Item = &'a str>) -> Vec<String> {
        let mut seen = HashSet::new();
        let fold = |(index, name)| {
            Some(self.fold(name))
                .filter(|name| seen.insert(name.clone()))
                .unwrap_or_else(|| format!("{MADE_UP}{index}:{name}"))
        };
        names.enumerate().map(fold).collect()
    }

    /// An alias as it was written.
    pub fn spelling<'a>(&'a self, folded: &'a str) -> &'a str {
        let plain = folded.strip_prefix(MADE_UP).and_then(|name| name.split_once(':')).map_or(folded, |(_, name)| name);
        self.spellings.get(folded).map_or(plain, String::as_str)
    }

    pub fn is_made_up(name: &str) -> bool {
        name.starts_with(MADE_UP)
    }

    /// Names each result of a `SELECT`, folds every name, and rewrites what DataFusion would misread.
    pub fn prepare(&mut self, syntax: &mut impl VisitMut, is_legacy: bool) -> tailrace_plan::Result<()> {
        let _ = syntax.visit(&mut Naming(self, vec![]));
        let _ = syntax.visit(&mut Folding(self));
        self.copies = crate::rewrite::rewrite(syntax, is_legacy)?;
        Ok(())
    }

    fn made_up(&mut self, spelling: String) -> Ident {
        let name = format!("{MADE_UP}{}", self.spellings.len());
        self.spellings.insert(name.clone(), spelling);
        Ident::with_quote('"', name)
    }
}

pub fn table_name(name: &ObjectName) -> TableName {
    match &name.0[..] {
        [ObjectNamePart::Identifier(Ident { value, quote_style: Some('\''), .. })] => TableName::Path(value.clone()),
        [ObjectNamePart::Identifier(ident)] => TableName::Named(ident.value.to_lowercase()),
        parts => {
            let parts: Vec<String> =
                parts.iter().filter_map(ObjectNamePart::as_ident).map(|part| part.value.to_lowercase()).collect();
            TableName::Named(parts[usize::from(parts.len() == 2 && parts[0] == "public")..].join("."))
        }
    }
}

/// Also holds, for each `SELECT` that it is inside, the results as they were written.
struct Naming<'a>(&'a mut Names, Vec<Vec<String>>);

impl VisitorMut for Naming<'_> {
    type Break = ();

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<()> {
        query.with.iter().flat_map(|with| &with.cte_tables).for_each(|cte| self.note_columns(&cte.alias));
        Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<()> {
        use TableFactor::*;
        if let Derived { alias: alias @ None, .. } = factor {
            *alias =
                Some(TableAlias { explicit: true, name: self.0.made_up("subquery".into()), columns: vec![], at: None });
        }
        if let Table { name, alias: alias @ None, args: None, .. } = factor {
            let name = table_name(name);
            let stem = match &name {
                TableName::Named(name) => name.rsplit('.').next(),
                TableName::Path(path) => path.rsplit('/').next().and_then(|file| file.split('.').next()),
            };
            let stem = stem.unwrap_or_default();
            *alias = Some(TableAlias { explicit: true, name: Ident::new(stem), columns: vec![], at: None });
        }
        if let Table { alias: Some(alias), .. }
        | Derived { alias: Some(alias), .. }
        | TableFunction { alias: Some(alias), .. }
        | UNNEST { alias: Some(alias), .. } = factor
        {
            self.note_columns(alias);
            if !alias.columns.is_empty() || !matches!(factor, UNNEST { .. }) {
                self.0.qualifiers.extend(factor_alias(factor));
            }
        }
        Continue(())
    }

    /// A column may have its table's schema before it, but the table goes by its own name alone.
    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        if let Expr::CompoundIdentifier(parts) = expr
            && parts.len() > 2
            && ["public", "pg_catalog", "information_schema"].contains(&&*parts[0].value.to_lowercase())
            && !self.0.qualifiers.contains(&parts[0].value.to_lowercase())
        {
            parts.remove(0);
        }
        Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<()> {
        self.1.push(select.projection.iter().map(SelectItem::to_string).collect());
        Continue(())
    }

    /// A result with no name is called as it was written, and so is the second of two with one name.
    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<()> {
        let quoted = select.projection.iter().filter_map(|item| match item {
            SelectItem::ExprWithAlias { alias, .. } if alias.quote_style.is_some() => Some(alias.value.as_str()),
            _ => None,
        });
        self.0.meet(quoted);
        let wildcards: Vec<_> = select.projection.iter().filter_map(|item| self.wildcard(item, &select.from)).collect();
        let mut taken = HashSet::new();
        for (item, written) in select.projection.iter_mut().zip(self.1.pop().unwrap_or_default()) {
            let (expr, name, is_column) = match item {
                SelectItem::ExprWithAlias { expr, alias } => (expr, Ok(alias.clone()), false),
                SelectItem::UnnamedExpr(expr) => match &*expr {
                    Expr::Identifier(name) => (&mut expr.clone(), Ok(name.clone()), true),
                    Expr::CompoundIdentifier(parts) => {
                        let is_column = parts.len() == 2 && self.0.qualifiers.contains(&parts[0].value.to_lowercase());
                        (&mut expr.clone(), Ok(parts[parts.len() - 1].clone()), is_column)
                    }
                    other => (&mut other.clone(), Err(written), false),
                },
                _ => continue,
            };
            let key = if is_column && matches!(expr, Expr::CompoundIdentifier(_)) {
                Some(expr.to_string())
            } else {
                name.as_ref().ok().map(|n| n.value.clone())
            };
            let is_new = key.is_some_and(|key| taken.insert(self.0.fold(&key)))
                && !(is_column && wildcards.iter().any(|all| all.may_have(expr)));
            let alias = match name {
                Ok(_) if is_new && is_column => continue,
                Ok(name) if is_new => {
                    self.0.spellings.insert(self.0.fold(&name.value), name.value.clone());
                    name
                }
                Ok(name) => self.0.made_up(name.value),
                Err(text) => self.0.made_up(text),
            };
            *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias };
        }
        Continue(())
    }
}

pub fn factor_alias(factor: &TableFactor) -> Option<String> {
    use TableFactor::*;
    let (Table { alias, .. } | Derived { alias, .. } | TableFunction { alias, .. } | UNNEST { alias, .. }) = factor
    else {
        return None;
    };
    alias.as_ref().map(|alias| alias.name.value.to_lowercase())
}

/// A `*` among the results.
struct Wildcard {
    qualifier: Option<String>,
    /// Its columns, if they are known yet.
    columns: Option<HashSet<String>>,
}

impl Wildcard {
    fn may_have(&self, column: &Expr) -> bool {
        match column {
            Expr::CompoundIdentifier(parts) => {
                self.qualifier.as_ref().is_none_or(|own| *own == parts[0].value.to_lowercase())
            }
            Expr::Identifier(name) => self.columns.as_ref().is_none_or(|all| all.contains(&name.value.to_lowercase())),
            _ => false,
        }
    }
}

impl Naming<'_> {
    fn wildcard(&self, item: &SelectItem, from: &[TableWithJoins]) -> Option<Wildcard> {
        let qualifier = match item {
            SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), _) => {
                name.0.last().and_then(ObjectNamePart::as_ident).map(|name| name.value.to_lowercase())
            }
            SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..) => None,
            _ => return None,
        };
        let mut factors = from
            .iter()
            .flat_map(|from| [&from.relation].into_iter().chain(from.joins.iter().map(|join| &join.relation)));
        let columns = match factors.find(|factor| qualifier.is_some() && factor_alias(factor) == qualifier) {
            Some(TableFactor::Table { name, alias: Some(alias), .. }) if alias.columns.is_empty() => {
                self.0.columns.get(&table_name(name)).cloned()
            }
            _ => None,
        };
        Some(Wildcard { qualifier, columns })
    }
    fn note_columns(&mut self, alias: &TableAlias) {
        for column in &alias.columns {
            self.0.spellings.insert(self.0.fold(&column.name.value), column.name.value.clone());
        }
    }
}

struct Folding<'a>(&'a Names);

impl VisitorMut for Folding<'_> {
    type Break = ();

    fn pre_visit_ident(&mut self, ident: &mut Ident) -> ControlFlow<()> {
        if ident.quote_style != Some('\'') {
            ident.value = self.0.fold(&ident.value);
        }
        Continue(())
    }
}
