//! All that the binder does differently for a statement that was stored under revision 0 of SQL's rules.
//!
//! Such a statement is planned again at each restart. It must get the columns, the types and the shape of plan that it
//! had then, since its stored rows and its operators' state were made by that plan. Functions differ too: see `legacy`
//! in `tailrace_expr::functions`. So does the syntax: see `legacy` in `parse`.

use arrow::datatypes::{DataType, TimeUnit};
use sqlparser::ast;
use tailrace_common::Result;
use tailrace_expr::Expr;

use super::scope::Visibility;
use super::select::unbracketed;
use super::{Binder, BoundRelation, ScopeColumn};

/// The revision of SQL's rules under which a statement is bound.
#[derive(Clone, Copy, PartialEq)]
pub enum Revision {
    /// Revision 0, which the first release had.
    Legacy,
    /// The rules that the docs describe.
    Current,
}

impl Revision {
    pub fn of(is_legacy: bool) -> Revision {
        if is_legacy { Revision::Legacy } else { Revision::Current }
    }

    /// Returns true if a name that two columns of one table have means the first, and is not ambiguous.
    pub fn allows_duplicate_columns(self) -> bool {
        self == Revision::Legacy
    }

    /// Returns true if a table hides the tables with the same name in the queries around it.
    pub fn hides_outer_tables(self) -> bool {
        self == Revision::Current
    }

    /// Returns true if an alias beats a column of the same name even inside an expression in `ORDER BY`.
    pub fn prefers_aliases_in_order(self) -> bool {
        self == Revision::Legacy
    }

    /// Returns true if the `ORDER BY` of a set operation may put a table's name before an output.
    pub fn orders_by_qualified_outputs(self) -> bool {
        self == Revision::Legacy
    }

    /// Returns true if `FOR UPDATE` and `FOR SHARE` are refused, and not ignored.
    pub fn refuses_locks(self) -> bool {
        self == Revision::Current
    }

    /// Returns true if `= ANY (subquery)` may become a semi join, as `IN` does.
    pub fn joins_quantified(self) -> bool {
        self == Revision::Current
    }

    /// Returns true if `generate_series` in a select list gives a row for each value, and not an array.
    pub fn unnests_series(self) -> bool {
        self == Revision::Current
    }

    /// Returns true if a cast between TEXT and BYTEA takes the bytes as UTF-8, and not in PostgreSQL's spelling.
    pub fn casts_bytes_as_utf8(self) -> bool {
        self == Revision::Legacy
    }

    /// Returns true if a cast applies the length of `CHAR`, the digits of a timestamp and the fields of an interval.
    pub fn applies_type_modifiers(self) -> bool {
        self == Revision::Current
    }

    /// Returns true if an interval that is finer than its last field, such as `'1.5' HOUR`, is refused.
    pub fn checks_interval_fields(self) -> bool {
        self == Revision::Current
    }

    /// Returns true if the step of a recursion that PostgreSQL accepts sees only the rows of the round before.
    pub fn recurses_by_rounds(self) -> bool {
        self == Revision::Current
    }

    /// Returns true if a DECIMAL that gains places in each round of a recursion gets room for them.
    pub fn widens_growing_decimals(self) -> bool {
        self == Revision::Current
    }

    /// Returns true if `count(t.*)` leaves out the rows that an outer join has padded, and does not count every row.
    pub fn marks_counted_rows(self) -> bool {
        self == Revision::Current
    }

    /// Returns true if `(a, b) IS NULL` tests the fields, and not the row, which is never NULL.
    pub fn tests_fields_for_null(self) -> bool {
        self == Revision::Current
    }

    /// Returns true if a number in `DISTINCT ON` is a position, and not a constant.
    pub fn takes_positions_in_distinct_on(self) -> bool {
        self == Revision::Current
    }

    /// Returns true if a column in `USING` may have a table's name before it, which is ignored.
    pub fn allows_qualified_using(self) -> bool {
        self == Revision::Legacy
    }

    /// Returns true if a placeholder such as `:name` is NULL, and not an error.
    pub fn takes_named_placeholders_as_null(self) -> bool {
        self == Revision::Legacy
    }

    /// Removes the brackets around a term of `ORDER BY`, so that `(1)` is a position. In revision 0 it is a constant.
    pub(super) fn order_term(self, term: &ast::Expr) -> &ast::Expr {
        if self == Revision::Current { unbracketed(term) } else { term }
    }

    /// In revision 0, makes a BOOLEAN of each output that is a plain NULL and a key of `GROUP BY`.
    pub(super) fn type_null_keys(self, outputs: &mut [Expr], keys: &[Expr]) {
        for output in outputs {
            if self == Revision::Legacy && output.ty == DataType::Null && keys.contains(output) {
                *output = Expr::null(&DataType::Boolean);
            }
        }
    }

    /// In revision 0, widens the items of a column of `VALUES` that mixes kinds of numbers or of times.
    pub(super) fn type_values(self, items: Vec<Expr>, written: &[&ast::Expr]) -> Result<Vec<Expr>> {
        let integers = || written.iter().filter(|item| item.to_string().parse::<i64>().is_ok()).count();
        let may_widen = |item: &Expr| item.ty.is_floating() || item.ty == DataType::Date32;
        if self == Revision::Current || !((1..items.len()).contains(&integers()) || items.iter().any(may_widen)) {
            return Ok(items);
        }
        let has_decimal = items.iter().any(|item| matches!(item.ty, DataType::Decimal128(..)));
        let has_timestamp = items.iter().any(|item| matches!(item.ty, DataType::Timestamp(_, None)));
        let widen = |item: Expr| match item.ty {
            DataType::Int32 | DataType::Int64 if has_decimal => item.cast(&DataType::Decimal128(20, 0)),
            DataType::Int32 => item.cast(&DataType::Int64),
            DataType::Float32 if has_decimal => item.cast(&DataType::Decimal128(14, 7)),
            DataType::Float64 if has_decimal => item.cast(&DataType::Decimal128(30, 15)),
            DataType::Date32 if has_timestamp => item.cast(&DataType::Timestamp(TimeUnit::Nanosecond, None)),
            _ => Ok(item),
        };
        items.into_iter().map(widen).collect()
    }
}

impl Binder<'_> {
    /// In revision 0, rearranges the columns of a `USING` or `NATURAL` join. `written` has those of both its sides.
    pub(super) fn order_shared_columns(
        &self,
        mut joined: BoundRelation,
        written: &[ScopeColumn],
        is_natural: bool,
    ) -> BoundRelation {
        match self.revision {
            Revision::Current => joined,
            // A shared column keeps its position in the table whose name sorts first.
            Revision::Legacy if is_natural => {
                joined.entries.sort_by_cached_key(|entry| {
                    let same =
                        (0..written.len()).filter(|index| written[*index].name.eq_ignore_ascii_case(&entry.name));
                    same.min_by_key(|index| &written[*index].table)
                });
                self.keep(joined.relation, joined.entries)
            }
            // `table.*` has only those columns of the table that `*` has.
            Revision::Legacy => {
                for (entry, rank) in joined.entries.iter_mut().zip(0..) {
                    entry.rank = (entry.visibility != Visibility::Qualified).then_some(rank);
                }
                joined
            }
        }
    }
}
