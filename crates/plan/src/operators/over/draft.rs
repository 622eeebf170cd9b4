//! Turns the functions that `OVER` takes into ranks, value functions and accumulators, and converts their frames.

use std::collections::HashMap;

use arrow::datatypes::DataType::{self, *};
use tailrace_common::text::number;
use tailrace_common::{Error, Result, find_or_push, types};
use tailrace_expr::aggregate::{Accumulators, Call, WINDOW_FUNCTIONS};
use tailrace_expr::{Expr, Op};

use super::{Frame, Over, Rank, ValueFunction};
use crate::window;

/// An [`Over`] that is being built. Its results are numbered in the order that they were asked for.
pub(super) struct Draft {
    pub over: Over,
    pub accumulators: Vec<(Frame, Accumulators)>,
    pub fresh: Accumulators,
    /// Whether the order is the query's own, so that rows have peers.
    pub has_order: bool,
    pub results: Vec<Value>,
}

#[derive(Clone, Copy)]
pub(super) enum Value {
    Rank(usize),
    Function(usize),
    Accumulator(usize, usize),
}

impl Draft {
    fn value(&mut self, value: Value, ty: DataType) -> Expr {
        self.results.push(value);
        Expr::column(self.results.len() - 1, ty)
    }

    fn rank(&mut self, rank: Rank) -> Expr {
        if rank != Rank::Row && !self.has_order {
            return Expr::literal(1i64);
        }
        let index = find_or_push(&mut self.over.ranks, rank, PartialEq::eq);
        self.value(Value::Rank(index), Int64)
    }

    fn value_function(&mut self, value_function: ValueFunction) -> Expr {
        let ty = self.over.value_functions.push_mut(value_function).value.ty.clone();
        self.value(Value::Function(self.over.value_functions.len() - 1), ty)
    }

    fn aggregate(&mut self, frame: Frame, call: &Call) -> Result<Expr> {
        let index =
            find_or_push(&mut self.accumulators, (frame, self.fresh.clone()), |known, fresh| known.0 == fresh.0);
        let result = self.accumulators[index].1.call(call)?;
        let mut positions = HashMap::new();
        for accumulator in result.columns() {
            positions.insert(accumulator, self.results.len());
            self.results.push(Value::Accumulator(index, accumulator));
        }
        Ok(result.renumber(|accumulator| positions[&accumulator]))
    }

    fn count(&mut self, frame: Frame) -> Result<Expr> {
        self.aggregate(frame, &Call { name: "count".into(), args: vec![Expr::literal(1)], ..Call::default() })
    }

    pub(super) fn call(&mut self, call: &Call, frame: Frame) -> Result<Expr> {
        let name = call.name.as_str();
        if !WINDOW_FUNCTIONS.contains(&name) {
            return self.aggregate(frame, call);
        }
        call.check_arity(&match name {
            "lag" | "lead" => 1..=3,
            "nth_value" => 2..=2,
            "ntile" | "first_value" | "last_value" => 1..=1,
            _ => 0..=0,
        })?;
        if call.filter.is_some() || call.distinct {
            return Err(Error::query(format!("{name} takes no FILTER or DISTINCT")).hint("use CASE, with IGNORE NULLS"));
        }
        let constant = |index: usize, least: i64| {
            let number = call
                .args
                .get(index)
                .map_or(Some(1), Expr::as_integer)
                .filter(|number| (least..1 << 40).contains(number));
            number.ok_or_else(|| Error::query(format!("the number in {name} must be a constant of {least} or more")))
        };
        let value_function = |value: &Expr, frame, nth: i64, from_end| ValueFunction {
            value: if value.ty == Null { Expr::null(&Int32) } else { value.clone() },
            frame,
            skipped: nth as usize - 1,
            from_end,
            skips_nulls: call.skips_nulls == Some(true),
        };
        let (binary, number) = (Expr::binary, |number: i64| Expr::literal(number));
        Ok(match name {
            "row_number" => self.rank(Rank::Row),
            "rank" => self.rank(Rank::Sparse),
            "dense_rank" => self.rank(Rank::Dense),
            "percent_rank" => {
                let [before, others] = [self.rank(Rank::Sparse), self.count(Frame::default())?]
                    .map(|count| binary(Op::Subtract, count, number(1))?.cast(&Float64));
                let others = others?;
                let share = binary(Op::Divide, before?, others.clone())?;
                Expr::case(vec![binary(Op::Equal, others, number(0))?], vec![Expr::literal(0.0), share])?
            }
            "cume_dist" => {
                let so_far = self.count(Frame { by_range: true, start: None, end: self.has_order.then_some(0) })?;
                binary(Op::Divide, so_far.cast(&Float64)?, self.count(Frame::default())?)?
            }
            "ntile" => {
                // The first `extra` tiles have one row more than the others.
                let (tiles, rows) = (number(constant(0, 1)?), self.count(Frame::default())?);
                let (size, extra) =
                    (binary(Op::Divide, rows.clone(), tiles.clone())?, binary(Op::Remainder, rows, tiles)?);
                let before = binary(Op::Subtract, self.rank(Rank::Row), number(1))?;
                let early = binary(Op::Divide, before.clone(), binary(Op::Add, size.clone(), number(1))?)?;
                let later = binary(Op::Divide, binary(Op::Subtract, before, extra.clone())?, size)?;
                binary(
                    Op::Add,
                    Expr::case(vec![binary(Op::Less, early.clone(), extra)?], vec![early, later])?,
                    number(1),
                )?
            }
            "first_value" | "nth_value" => {
                self.value_function(value_function(&call.args[0], frame, constant(1, 1)?, false))
            }
            "last_value" => self.value_function(value_function(&call.args[0], frame, 1, true)),
            _ => {
                let offset = constant(1, 0)?;
                let (start, end) = match (offset, name) {
                    (0, _) => (Some(0), Some(0)),
                    (_, "lag") => (None, Some(-1)),
                    _ => (Some(1), None),
                };
                let other = |value: &Expr| {
                    value_function(value, Frame { by_range: false, start, end }, offset.max(1), name == "lag")
                };
                let value = self.value_function(other(&call.args[0]));
                let Some(default) = call.args.get(2) else { return Ok(value) };
                let exists = match call.skips_nulls {
                    Some(true) => value.clone().is_null().negated(),
                    _ => self.value_function(other(&Expr::literal(true))),
                };
                let current_row = Frame { by_range: false, start: Some(0), end: Some(0) };
                let default = if default.as_literal().is_some() {
                    default.clone()
                } else {
                    self.value_function(value_function(default, current_row, 1, true))
                };
                Expr::case(vec![exists], vec![value, default])?
            }
        })
    }

    /// Converts a frame whose offsets are as they were written, each with its sign.
    pub(super) fn frame(&mut self, written: &Frame<(i64, String)>) -> Result<Frame> {
        if written.start.as_ref().zip(written.end.as_ref()).is_some_and(|(start, end)| start.0 > end.0) {
            return Err(
                Error::query("the frame starts after its end").hint("write BETWEEN the earlier bound AND the later")
            );
        }
        let mut offset = |bound: &Option<(i64, String)>, is_start: bool| match bound {
            Some((0, _)) if written.by_range && !self.has_order => Ok(None),
            Some((0, _)) => Ok(Some(0)),
            Some((sign, text)) if written.by_range => self.range_offset(*sign, text, is_start).map(Some),
            Some((sign, text)) => Ok(Some(sign * text.parse::<u64>().unwrap_or(u64::MAX).min(1 << 60) as i64)),
            None => Ok(None),
        };
        Ok(Frame {
            by_range: written.by_range,
            start: offset(&written.start, true)?,
            end: offset(&written.end, false)?,
        })
    }

    /// Converts the offset of a `RANGE` frame's start or end to the units of the order's one term.
    fn range_offset(&mut self, sign: i64, text: &str, is_start: bool) -> Result<i64> {
        let ([key], true) = (&self.over.order[..], self.has_order) else {
            return Err(Error::query("RANGE with an offset needs one ORDER BY term").near("range"));
        };
        let key = key.value.clone();
        let is_number = text.parse::<f64>().is_ok();
        let (measure, offset) = match &key.ty {
            Date32 | Timestamp(..) if !is_number => {
                let time = if key.ty == Date32 { key.clone().cast(&types::TIMESTAMP)? } else { key.clone() };
                let ticks = window::ticks(&Expr::literal(text), &time.ty, "frame's offset")?;
                (time.retype(Int64), Some(ticks))
            }
            Float32 | Float64 | Decimal128(19.., _) if is_number => {
                let offset = text.parse::<f64>().ok().filter(|offset| offset.is_finite() && *offset >= 0.0);
                self.over.measure = Some(key.cast(&Float64)?);
                return offset
                    .map(|offset| (sign as f64 * offset + 0.0).to_bits() as i64)
                    .ok_or_else(|| bad_offset(text));
            }
            ty if is_number && let Some((_, scale)) = types::digits(ty) => {
                // No value lies between two of the term's units, so a finer offset is rounded towards the frame's
                // inside.
                const MORE_PLACES: u8 = 18;
                let unit = 10u128.pow(MORE_PLACES.into());
                let fine =
                    number::scaled(text.as_bytes(), scale + MORE_PLACES).and_then(|(fine, _)| fine.try_into().ok());
                let rounds_up = is_start == (sign > 0);
                let units = fine.map(|fine: u128| if rounds_up { fine.div_ceil(unit) } else { fine / unit });
                (key.clone().retype(Int64), units.and_then(|units| units.try_into().ok()))
            }
            _ => (key, None),
        };
        self.over.measure = Some(measure);
        offset.filter(|offset| *offset >= 0).map(|offset| sign * offset).ok_or_else(|| bad_offset(text))
    }
}

fn bad_offset(text: &str) -> Error {
    Error::query(format!("{text} is not an offset for this ORDER BY term"))
        .hint("a time takes an INTERVAL, and a number takes a number of 0 or more")
        .near("range")
}
