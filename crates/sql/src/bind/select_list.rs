//! Binds the names in a select list, and expands each `*`.

use std::collections::HashSet;

use sqlparser::ast::{self, Ident, SelectItem, WildcardAdditionalOptions};
use tailrace_common::{Error, Result};

use super::scope::Visibility;
use super::select::{OutputSource, SelectListItem};
use super::{Scope, ScopeColumn, refuse};

/// Returns the items of a select list, with each `*` expanded.
pub(super) fn items<'a>(
    projection: &'a [SelectItem],
    scope: &Scope,
    has_from: bool,
) -> Result<Vec<SelectListItem<'a>>> {
    let mut items = vec![];
    let stars = Vec::from_iter(projection.iter().filter_map(|item| match item {
        SelectItem::Wildcard(_) => Some(None),
        SelectItem::QualifiedWildcard(ast::SelectItemQualifiedWildcardKind::ObjectName(table), _) => {
            Some(Some(table.0.last()?.as_ident()?.value.to_lowercase()))
        }
        _ => None,
    }));
    // These are the lower-case names of the items so far, with their tables' names where those are written.
    let mut taken = HashSet::new();
    for item in projection {
        match item {
            SelectItem::UnnamedExpr(expr) => {
                let parts = name_parts(expr);
                let key = Vec::from_iter(parts.iter().map(|part| part.value.to_lowercase()));
                let is_repeated =
                    !taken.insert(key) || stars.iter().any(|table| star_has(table.as_deref(), parts, scope));
                items.push(unnamed(expr, scope, is_repeated));
            }
            SelectItem::ExprWithAlias { expr, alias } => {
                taken.insert(vec![alias.value.to_lowercase()]);
                items.push(aliased(expr, alias));
            }
            SelectItem::ExprWithAliases { expr: _, aliases: _ } => {
                return Err(Error::unsupported("a result with several aliases"));
            }
            SelectItem::Wildcard(_) if !has_from => return Err(Error::query("SELECT * needs a FROM").near("select")),
            SelectItem::Wildcard(options) => items.extend(star(scope, None, Some(options))?),
            SelectItem::QualifiedWildcard(ast::SelectItemQualifiedWildcardKind::ObjectName(table), options) => {
                items.extend(star(scope, table.0.last().and_then(|part| part.as_ident()), Some(options))?)
            }
            SelectItem::QualifiedWildcard(ast::SelectItemQualifiedWildcardKind::Expr(_), _) => {
                return Err(Error::unsupported("* after an expression").hint("list the fields"));
            }
        }
    }
    Ok(items)
}

/// Returns the parts of a name such as `t.a`. Any other expression has none.
fn name_parts(expr: &ast::Expr) -> &[Ident] {
    match expr {
        ast::Expr::Identifier(name) => std::slice::from_ref(name),
        ast::Expr::CompoundIdentifier(parts) => parts,
        _ => &[],
    }
}

/// Returns true if `*`, or `table.*` with this lower-case name, covers the column that `parts` name.
fn star_has(table: Option<&str>, parts: &[Ident], scope: &Scope) -> bool {
    match (table, parts) {
        (None, _) => true,
        (Some(_), [name]) => !matches!(scope.local(table, name), Ok(None)),
        (Some(table), _) => parts.first().is_some_and(|first| first.value.to_lowercase() == table),
    }
}

fn aliased<'a>(expr: &'a ast::Expr, alias: &Ident) -> SelectListItem<'a> {
    SelectListItem {
        entry: ScopeColumn::new(None, &alias.value, 0),
        has_alias: true,
        source: OutputSource::Written(expr),
    }
}

/// Makes the item for an expression with no alias. A column keeps its declared name, a field its own name, and any
/// other expression is named by its text. A column whose name is repeated in the list is spelled as it is written,
/// so that `id, ID` gives two names.
fn unnamed<'a>(expr: &'a ast::Expr, scope: &Scope, is_repeated: bool) -> SelectListItem<'a> {
    fn implicit_name(expr: &ast::Expr) -> Option<String> {
        match expr {
            ast::Expr::Identifier(name) => Some(name.value.to_lowercase()),
            ast::Expr::CompoundIdentifier(parts) => Some(parts.last()?.value.to_lowercase()),
            ast::Expr::Function(call) => Some(super::call::function_name(&call.name)),
            ast::Expr::Cast { expr, kind: _, data_type: _, format: _ } | ast::Expr::Nested(expr) => implicit_name(expr),
            _ => None,
        }
    }
    let parts = name_parts(expr);
    let entry = match parts.last().map(|last| (last, scope.find(parts))) {
        Some((last, Ok(Some((entry, [])))))
            if !is_repeated && entry.name.to_lowercase() == last.value.to_lowercase() =>
        {
            ScopeColumn::new(None, &entry.name, 0)
        }
        Some((last, _)) => ScopeColumn::new(None, &last.value, 0),
        None => ScopeColumn { implicit_name: implicit_name(expr), ..ScopeColumn::new(None, &expr.to_string(), 0) },
    };
    SelectListItem { entry, has_alias: false, source: OutputSource::Written(expr) }
}

/// Returns the items that `*` or `table.*` stands for.
pub(super) fn star<'a>(
    scope: &Scope,
    table: Option<&Ident>,
    options: Option<&'a WildcardAdditionalOptions>,
) -> Result<Vec<SelectListItem<'a>>> {
    let mut entries = match table {
        None => Vec::from_iter(
            scope.entries.iter().filter(|entry| matches!(entry.visibility, Visibility::Any | Visibility::Star)),
        ),
        Some(written) => {
            let mut entries = scope.columns_of(written)?;
            entries.retain(|entry| entry.visibility != Visibility::RowMarker && entry.rank.is_some());
            entries.sort_by_key(|entry| entry.rank);
            entries
        }
    };
    let item = |entry: &ScopeColumn| SelectListItem {
        entry: ScopeColumn {
            table: None,
            visibility: if entry.visibility == Visibility::Star { Visibility::Star } else { Visibility::Any },
            ..entry.clone()
        },
        has_alias: false,
        source: OutputSource::Column(entry.id),
    };
    let Some(WildcardAdditionalOptions {
        wildcard_token: _,
        opt_ilike,
        opt_exclude,
        opt_except,
        opt_replace,
        opt_rename,
        opt_alias,
    }) = options
    else {
        return Ok(entries.into_iter().map(item).collect());
    };
    refuse([(opt_ilike.is_some(), "ILIKE after *"), (opt_alias.is_some(), "an alias for *")])?;
    let table = table.map(|table| table.value.to_lowercase());
    let find = |parts: &[Ident]| {
        let found = match parts {
            [name] if table.is_some() => scope.local(table.as_deref(), name)?,
            _ => scope.find(parts)?.map(|(entry, _)| entry),
        };
        found.map(|entry| entry.id).ok_or_else(|| scope.undefined(parts, &[]))
    };
    let excluded = match opt_exclude {
        None => &[][..],
        Some(ast::ExcludeSelectItem::Single(name)) => std::slice::from_ref(name),
        Some(ast::ExcludeSelectItem::Multiple(names)) => names,
    };
    let excluded =
        excluded.iter().map(|name| Vec::from_iter(name.0.iter().filter_map(|part| part.as_ident()).cloned()));
    let excepted = opt_except.iter().flat_map(|ast::ExceptSelectItem { first_element, additional_elements }| {
        [first_element].into_iter().chain(additional_elements)
    });
    for parts in excluded.chain(excepted.map(|name| vec![name.clone()])) {
        let id = find(&parts)?;
        entries.retain(|entry| entry.id != id);
    }
    let mut items = Vec::from_iter(entries.iter().copied().map(item));
    let index = |name: &Ident| {
        let id = find(std::slice::from_ref(name))?;
        entries.iter().position(|entry| entry.id == id).ok_or_else(|| scope.undefined(std::slice::from_ref(name), &[]))
    };
    for replacement in opt_replace.iter().flat_map(|ast::ReplaceSelectItem { items }| items) {
        let ast::ReplaceSelectElement { expr, column_name, as_keyword: _ } = &**replacement;
        items[index(column_name)?].source = OutputSource::Written(expr);
    }
    let renamed = match opt_rename {
        None => &[][..],
        Some(ast::RenameSelectItem::Single(name)) => std::slice::from_ref(name),
        Some(ast::RenameSelectItem::Multiple(names)) => names,
    };
    for ast::IdentWithAlias { ident, alias } in renamed {
        let item = &mut items[index(ident)?];
        (item.entry, item.has_alias) = (ScopeColumn::new(None, &alias.value, 0), true);
    }
    Ok(items)
}
