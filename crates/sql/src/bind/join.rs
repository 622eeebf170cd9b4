//! Binds joins: their kinds, their conditions, and the columns that `USING` and `NATURAL` merge.

use std::collections::HashSet;

use sqlparser::ast::{self, Ident, JoinConstraint, JoinOperator, TableFactor};
use tailrace_common::{Error, Result};
use tailrace_expr::{Expr, Op};
use tailrace_plan::join::JoinKind;
use tailrace_plan::logical::{Join, Operator, Pairing};

use super::from::FromScopes;
use super::scope::{Visibility, anchor};
use super::{Binder, BoundRelation, ScopeColumn};

impl Binder<'_> {
    /// Binds the right side of a join and its condition, given the left side.
    pub(super) fn join(&mut self, left: BoundRelation, join: &ast::Join, scopes: FromScopes) -> Result<BoundRelation> {
        use JoinOperator::*;
        // DuckDB's `ASOF` has been respelt as `GLOBAL`, which users cannot write.
        let ast::Join { relation, global: is_asof, join_operator } = join;
        let mut match_condition = None;
        let (kind, is_swapped, constraint) = match join_operator {
            Join(on) | Inner(on) | CrossJoin(on) => (JoinKind::Inner, false, on),
            Left(on) | LeftOuter(on) => (JoinKind::Left, false, on),
            Right(on) | RightOuter(on) => (JoinKind::Right, false, on),
            FullOuter(on) => (JoinKind::Full, false, on),
            Semi(on) | LeftSemi(on) => (JoinKind::Semi, false, on),
            Anti(on) | LeftAnti(on) => (JoinKind::Anti, false, on),
            RightSemi(on) => (JoinKind::Semi, true, on),
            RightAnti(on) => (JoinKind::Anti, true, on),
            CrossApply | OuterApply => return Err(Error::unsupported("APPLY").hint("use LATERAL").near("apply")),
            ArrayJoin | LeftArrayJoin | InnerArrayJoin => {
                return Err(Error::unsupported("ARRAY JOIN").hint("use UNNEST").near("join"));
            }
            StraightJoin(_) => return Err(Error::unsupported("STRAIGHT_JOIN").near("straight_join")),
            // Snowflake's `ASOF` join keeps the rows with no match.
            AsOf { match_condition: condition, constraint } => {
                match_condition = Some(condition);
                (JoinKind::Left, false, constraint)
            }
        };
        let lateral = self.scope(left.entries.clone(), scopes.lateral);
        let right = self.all_versions(relation, FromScopes { lateral: Some(&lateral), ..scopes })?;
        let (left, right) = if is_swapped { (right, left) } else { (left, right) };
        if (kind.keeps(1) || is_swapped)
            && [&left, &right]
                .iter()
                .any(|side| lateral.entries.iter().any(|entry| side.relation.free.contains(&entry.id)))
        {
            return Err(
                Error::query("a LATERAL subquery cannot be the right side of a RIGHT or FULL join").near("lateral")
            );
        }
        let scope = self.scope([&left.entries[..], &right.entries].concat(), scopes.outer);
        let mut clause = self.clause(&scope, "in the condition of a join");
        let pairing = match (version_time(relation), *is_asof || match_condition.is_some()) {
            (None, false) => Pairing::All,
            (None, true) => Pairing::Nearest,
            (Some(time), false) => Pairing::Version(clause.expr(time)?),
            (Some(_), true) => {
                return Err(Error::query("an ASOF join cannot have FOR SYSTEM_TIME AS OF").near("system_time"));
            }
        };
        let on = if let JoinConstraint::On(condition) = constraint { Some(condition) } else { None };
        let mut conditions = vec![];
        for condition in match_condition.into_iter().chain(on) {
            conditions.extend(clause.condition(condition)?.conjuncts());
        }
        let shared: Vec<Ident> = match constraint {
            JoinConstraint::None
                if match_condition.is_none() && (kind != JoinKind::Inner || pairing != Pairing::All) =>
            {
                return Err(Error::query("this join needs ON or USING").near("join"));
            }
            JoinConstraint::None | JoinConstraint::On(_) => return self.pair(left, right, kind, pairing, conditions),
            JoinConstraint::Using(names) => {
                let allows_table = self.revision.allows_qualified_using();
                let name = |name: &ast::ObjectName| {
                    name.0.last()?.as_ident().filter(|_| allows_table || name.0.len() == 1).cloned()
                };
                names
                    .iter()
                    .map(name)
                    .collect::<Option<_>>()
                    .ok_or_else(|| Error::query("USING takes plain names").near("using"))?
            }
            JoinConstraint::Natural => {
                let names = |side: &BoundRelation| {
                    Vec::from_iter(
                        side.entries
                            .iter()
                            .filter(|entry| entry.visibility == Visibility::Any)
                            .map(|entry| entry.name.clone()),
                    )
                };
                let mut theirs = HashSet::<String>::from_iter(names(&right).iter().map(|name| name.to_lowercase()));
                names(&left).into_iter().filter(|name| theirs.remove(&name.to_lowercase())).map(Ident::new).collect()
            }
        };
        let joined = self.using(left, right, kind, pairing, conditions, &shared)?;
        Ok(self.order_shared_columns(joined, &scope.entries, *constraint == JoinConstraint::Natural))
    }

    /// Makes the join of two bound sides, unless a table's name and a column's name occur on both.
    pub(super) fn pair(
        &self,
        left: BoundRelation,
        right: BoundRelation,
        kind: JoinKind,
        pairing: Pairing,
        conditions: Vec<Expr>,
    ) -> Result<BoundRelation> {
        let key = |entry: &ScopeColumn| Some((entry.table.clone()?, entry.name.to_lowercase()));
        let theirs = HashSet::<_>::from_iter(right.entries.iter().filter_map(key));
        if let Some((table, _)) = left.entries.iter().filter_map(key).find(|key| theirs.contains(key)) {
            let error = Error::query(format!("there are two tables \"{table}\"")).coded("42712");
            return Err(error.hint("give one of them another name with AS").near(table));
        }
        let entries = if kind.pairs() { [left.entries, right.entries].concat() } else { left.entries };
        let join = Join { left: left.relation, right: right.relation, kind, pairing, conditions };
        Ok(self.bound(Operator::Join(join.into()), entries))
    }

    /// Binds a join on the columns that both sides have under `names`. The result has each of those once and first,
    /// taken from the side that keeps its rows, or from either in a full join. Each side's column can still be named
    /// with its table.
    fn using(
        &mut self,
        left: BoundRelation,
        right: BoundRelation,
        kind: JoinKind,
        pairing: Pairing,
        mut conditions: Vec<Expr>,
        names: &[Ident],
    ) -> Result<BoundRelation> {
        let needs_time = pairing == Pairing::Nearest && conditions.is_empty();
        let scopes = [&left, &right].map(|side| self.scope(side.entries.clone(), None));
        let mut pairs = Vec::<[ScopeColumn; 2]>::new();
        for (index, name) in names.iter().enumerate() {
            let [a, b] = scopes.each_ref().map(|scope| {
                scope.local(None, name)?.cloned().ok_or_else(|| scope.undefined(std::slice::from_ref(name), &[]))
            });
            let [a, b] = pairs.push_mut([a?, b?]).each_ref().map(|entry| self.definitions.column(entry.id));
            // As in DuckDB, the last column of an ASOF join is its time, unless MATCH_CONDITION has named one.
            let op = if needs_time && index + 1 == names.len() { Op::GreaterOrEqual } else { Op::Equal };
            conditions.push(Expr::binary(op, a, b).map_err(|error| error.anchored(anchor(name)))?);
            if pairs[..index].iter().any(|[earlier, _]| earlier.id == pairs[index][0].id) {
                return Err(Error::query(format!("USING names \"{}\" twice", name.value)).anchored(anchor(name)));
            }
        }
        let joined = self.pair(left, right, kind, pairing, conditions)?;
        if !kind.pairs() {
            return Ok(joined);
        }
        let mut columns = vec![];
        let mut copies = vec![];
        for [a, b] in pairs.iter().cloned() {
            let [a, b] = if kind == JoinKind::Right { [b, a] } else { [a, b] };
            if kind == JoinKind::Full {
                let either = Expr::coalesce(vec![self.definitions.column(a.id), self.definitions.column(b.id)])?;
                columns.push((self.entry(None, &a.name, either.ty.clone()), either));
                copies.extend([b, a]);
            } else {
                columns.push((a.clone(), self.definitions.column(a.id)));
                copies.push(b);
            }
        }
        let others =
            joined.entries.into_iter().filter(|entry| pairs.iter().flatten().all(|paired| paired.id != entry.id));
        let kept = others.chain(copies.into_iter().map(ScopeColumn::qualified));
        columns.extend(kept.map(|entry| (entry.clone(), self.definitions.column(entry.id))));
        let (entries, outputs) = columns.into_iter().map(|(entry, value)| (entry.clone(), (entry.name, value))).unzip();
        Ok(self.bound(Operator::Project(joined.relation.into(), outputs), entries))
    }
}

/// Returns the time in a table's `FOR SYSTEM_TIME AS OF`.
pub(super) fn version_time(factor: &TableFactor) -> Option<&ast::Expr> {
    match factor {
        TableFactor::Table { version: Some(ast::TableVersion::ForSystemTimeAsOf(time)), .. } => Some(time),
        _ => None,
    }
}
