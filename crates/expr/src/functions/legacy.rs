//! How functions bind in a statement that a state folder has kept from revision 0 of SQL's rules.
//!
//! Such a statement's stored rows have the types that its calls had then, and its operators' state is known by the
//! wording of those calls. So it must bind as it did, which is mostly to DataFusion's function of the same name.

use arrow::datatypes::DataType::{Binary, Boolean, Decimal128, Float64, Int64, Interval, List, Null, Timestamp, Utf8};
use tailrace_common::Result;
use tailrace_common::text::time::EpochUnit;
use tailrace_common::types::TIMESTAMP;
use tailrace_common::zone::Zone;

use super::time::{self, in_zone, patterns, timestamp};
use super::{Context, arrays, cast, datafusion, exactly, interval, math};
use crate::expr::{Expr, Op};

/// The names that DataFusion has too, but that were ours already in revision 0 and have not changed.
const UNCHANGED: &[&str] = &[
    "abs",
    "coalesce",
    "current_date",
    "current_timestamp",
    "get_field",
    "ifnull",
    "length",
    "now",
    "nullif",
    "nvl",
    "nvl2",
    "split_part",
    "today",
];

/// Pairs of the letters in a pattern with no `%`, and strftime's field for them. The first pair that matches is taken.
const FIELDS: &str = "yyyy %Y YYYY %Y yy %y YY %y MMMM %B MMM %b Month %B Mon %b MM %m dd %d DD %d HH24 %H HH12 %I HH %H \
    hh %I mm %M MI %M ss %S SSSSSS %6f SSS %3f SS %S MS %3f US %6f EEEE %A EEE %a Day %A Dy %a AM %p PM %p XXX %:z a %p \
    M %-m d %-d H %-H h %-I";

/// Binds a call as revision 0 did, or returns `None` if the function has not changed since.
pub(super) fn bind(name: &str, mut args: Vec<Expr>, context: &Context) -> Result<Option<Expr>> {
    let theirs = |name: &str, args: Vec<Expr>| datafusion::bind(name, args, context);
    let field = |name: &str, args: Vec<Expr>| date_part([vec![Expr::literal(name)], args].concat(), context);
    let all_text = |args: Vec<Expr>| args.into_iter().map(as_text).collect::<Result<Vec<_>>>();
    let call = match (name, &args[..]) {
        (arrays::ELEMENT, _) => theirs("array_element", args),
        (arrays::SLICE, _) => theirs("array_slice", args),
        ("||", [left, right]) => match (&left.ty, &right.ty) {
            (List(_), List(_)) => theirs("array_concat", args),
            (Binary, Binary) => return Ok(None),
            _ => all_text(args).and_then(|args| super::strings::concatenate(args, context)),
        },
        ("concat" | "concat_ws", _) => theirs(name, all_text(args)?),
        ("regexp_matches", _) => theirs("regexp_like", args),
        ("split", _) => theirs("string_to_array", args),
        ("split_index", [value, separator, index]) => {
            let parts = theirs("string_to_array", vec![value.clone(), separator.clone()])?;
            let position = Expr::binary(Op::Add, index.clone().cast(&Int64)?, Expr::literal(1))?;
            let is_counted = Expr::binary(Op::GreaterOrEqual, index.clone(), Expr::literal(0))?;
            theirs("array_element", vec![parts, position]).map(|part| part.only_if(is_counted))
        }
        ("sign", [number]) => math::sign(number.clone(), false),
        ("floor" | "ceil" | "ceiling" | "trunc", [number]) if number.ty.is_integer() => return Ok(None),
        ("strftime" | "to_char" | "date_format", [time, pattern]) => {
            let respelt = pattern.as_text().map(|pattern| Expr::literal(respell(pattern).replace("%f", "%6f")));
            theirs("to_char", vec![timestamp(time.clone())?, respelt.unwrap_or(pattern.clone())])
        }
        ("strptime" | "try_strptime" | "to_timestamp", [_, pattern]) => {
            let respelt = respell(pattern.as_text().unwrap_or_default());
            patterns::strptime(args, Some(&respelt), context, name == "try_strptime")
        }
        ("to_timestamp", [seconds]) if seconds.ty.is_numeric() => {
            cast::from_epoch(args.remove(0), EpochUnit::ALL[0], &TIMESTAMP)
        }
        ("to_timestamp", _) => return Ok(None),
        ("timezone", [zone, time]) => {
            in_zone(timestamp(time.clone())?, Zone::parse(zone.as_text().unwrap_or_default())?, context)
        }
        ("timestampadd", [unit, count, start]) => Expr::binary(
            Op::Add,
            timestamp(start.clone())?,
            Expr::binary(Op::Multiply, time::one(unit)?, count.clone())?,
        ),
        (time::FLOOR, _) => theirs("date_trunc", args.into_iter().rev().collect()),
        ("date_part", _) => date_part(args, context),
        ("year" | "quarter" | "month" | "week" | "day" | "hour" | "minute" | "epoch", _) => field(name, args),
        ("dayofmonth", _) => field("day", args),
        ("dayofyear", _) => field("doy", args),
        ("second", _) => theirs("date_part", [vec![Expr::literal("second")], args].concat()),
        _ if datafusion::udf(name).is_some() && !UNCHANGED.contains(&name) => theirs(name, args),
        _ => return Ok(None),
    };
    call.map(Some)
}

/// Binds `value op ANY (list)` or `ALL` as revision 0 did, by comparing with the least and the greatest element.
pub(super) fn quantified(value: Expr, op: Op, list: Expr, is_all: bool, context: &Context) -> Result<Expr> {
    let of_list =
        |name: &str, more: &[Expr]| datafusion::bind(name, [std::slice::from_ref(&list), more].concat(), context);
    if op == if is_all { Op::NotEqual } else { Op::Equal } {
        return of_list("array_has", &[value]).map(|has| if is_all { has.negated() } else { has });
    }
    let (least, greatest) = (of_list("array_min", &[])?, of_list("array_max", &[])?);
    let test = |op, bound: &Expr| Expr::binary(op, bound.clone(), value.clone());
    let is_above = matches!(op, Op::Greater | Op::GreaterOrEqual);
    let is_known = |value: &Expr| value.clone().is_null().negated();
    let (yes, no, unknown) = (Expr::literal(true), Expr::literal(false), Expr::null(&Boolean));
    if !is_all {
        let bound = if is_above { &least } else { &greatest };
        let holds = match op {
            Op::NotEqual => Expr::connect(Op::Or, [test(op, &least)?, test(op, &greatest)?]),
            _ => test(op.mirrored(), bound)?,
        };
        return Expr::case(vec![is_known(bound), is_known(&list)], vec![holds, no, unknown]);
    }
    let holds = match op {
        Op::Equal => Expr::connect(Op::And, [test(op, &least)?, test(op, &greatest)?]),
        _ => Expr::binary(op, value.clone(), if is_above { greatest } else { least })?,
    };
    let zero = Expr::literal(0).cast(&Decimal128(20, 0))?;
    let is_empty = Expr::binary(Op::Equal, of_list("cardinality", &[])?, zero)?;
    let has_null = is_known(&of_list("array_position", &[Expr::null(&Null), Expr::literal(1)])?);
    let conditions = vec![list.clone().is_null(), is_empty, value.is_null(), holds.negated(), has_null];
    Expr::case(conditions, vec![unknown.clone(), yes.clone(), unknown.clone(), no, unknown, yes])
}

fn as_text(value: Expr) -> Result<Expr> {
    if value.ty == Binary { super::bytes::as_utf8(value, false) } else { value.cast(&Utf8) }
}

fn date_part(args: Vec<Expr>, context: &Context) -> Result<Expr> {
    let [field, time] = exactly(args, "date_part('hour', timestamp)")?;
    let is = |name: &str| field.as_text().is_some_and(|field| field.eq_ignore_ascii_case(name));
    match time.ty {
        Interval(_) if is("epoch") => {
            Expr::binary(Op::Divide, interval::to_nanos(time).cast(&Float64)?, Expr::literal(1e9))
        }
        Utf8 => date_part(vec![field, timestamp(time)?], context),
        Timestamp(..) if is("second") => {
            Ok(datafusion::bind("date_part", vec![Expr::literal("microsecond"), time], context)?
                .retype(Decimal128(8, 6)))
        }
        _ => datafusion::bind("date_part", vec![field, time], context),
    }
}

/// Respells a pattern in any language as one of strftime's.
fn respell(pattern: &str) -> String {
    if pattern.contains('%') {
        return pattern.into();
    }
    let fields = Vec::from_iter(FIELDS.split_whitespace());
    let mut respelt = String::new();
    // Every second piece stood in quotes, and is no field.
    for (index, mut rest) in pattern.split(['\'', '"']).enumerate() {
        while let Some(next) = rest.chars().next() {
            let plain = &rest[..next.len_utf8()];
            let field = fields.as_chunks().0.iter().find(|[letters, _]| index % 2 == 0 && rest.starts_with(letters));
            let [written, meaning] = field.copied().unwrap_or([plain, plain]);
            respelt.push_str(meaning);
            rest = &rest[written.len()..];
        }
    }
    respelt
}
