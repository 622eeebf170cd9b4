//! The functions of `pg_catalog` that clients call to inspect a database or their session.

use std::ops::RangeInclusive;

use arrow::datatypes::DataType::{self, Int32, Int64, Utf8};
use tailrace::{Error, Result};
use tailrace_common::types;
use tailrace_expr::functions::{Context, call};
use tailrace_expr::{Expr, Op};
use tailrace_sql::SystemValue;

use super::kernels::{self, look_up};
use super::object_types::ObjectType;
use super::snapshot::{Snapshot, quote_ident};
use crate::error::code;
use crate::settings::VERSION;
use crate::values;

/// Builds a call from its arguments, whose number has been checked.
type Bind = fn(&[Expr], &Snapshot, &Context) -> Result<Expr>;

/// Functions that do the same: their names between spaces, the number of their arguments, and what binds a call.
type Functions = (&'static str, RangeInclusive<usize>, Bind);

/// PostgreSQL's number for UTF-8.
const UTF8: i32 = 6;

/// The functions that give one value.
const SCALARS: &[Functions] = &[
    ("version", 0..=0, |_, _, _| Ok(Expr::literal(format!("PostgreSQL {VERSION}")))),
    ("current_schema", 0..=0, |_, _, _| Ok(Expr::literal("public"))),
    ("current_schemas", 1..=1, |args, _, _| {
        let schemas = |names: &str| Expr::literal(names).cast(&types::array_of(Utf8));
        Expr::case(vec![args[0].clone().condition()?], vec![schemas("{pg_catalog,public}")?, schemas("{public}")?])
    }),
    ("current_database current_catalog", 0..=0, |_, snapshot, _| Ok(Expr::literal(&*snapshot.settings.database))),
    ("current_user current_role session_user user", 0..=0, user),
    ("pg_get_userbyid", 1..=1, user),
    ("current_setting", 1..=2, current_setting),
    ("pg_backend_pid", 0..=0, |_, snapshot, _| Ok(Expr::literal(snapshot.process))),
    ("pg_is_in_recovery", 0..=0, |_, _, _| Ok(Expr::literal(false))),
    ("pg_relation_is_publishable", 1..=1, |_, _, _| Ok(Expr::literal(false))),
    ("getdatabaseencoding", 0..=0, |_, _, _| Ok(Expr::literal("UTF8"))),
    ("pg_encoding_to_char", 1..=1, |args, _, _| look_up("pg_encoding_to_char", args, [(UTF8, "UTF8".into())])),
    ("pg_char_to_encoding", 1..=1, |args, _, _| {
        look_up("pg_char_to_encoding", args, [("UTF8", UTF8.to_string())])?.cast(&Int32)
    }),
    ("pg_typeof", 1..=1, |args, _, _| Ok(Expr::literal(values::sql_name(values::oid_of(&args[0].ty))))),
    ("format_type", 2..=2, |args, _, _| kernels::bind_format_type(args)),
    ("to_regclass", 1..=1, |args, snapshot, _| ObjectType::Class.number(args[0].clone(), false, snapshot)),
    ("to_regtype", 1..=1, |args, snapshot, _| ObjectType::Type.number(args[0].clone(), false, snapshot)),
    ("pg_get_viewdef", 1..=2, |args, snapshot, _| {
        let views = snapshot.classes.iter().filter_map(|class| Some((class.oid, class.query.clone()?)));
        look_up("pg_get_viewdef", &[ObjectType::Class.cast(args[0].clone(), snapshot)?], views)
    }),
    ("pg_get_constraintdef", 1..=2, |args, snapshot, _| {
        let keys = snapshot.keys().map(|(key, _)| (key.oid, format!("PRIMARY KEY {}", key.column_list())));
        look_up("pg_get_constraintdef", &args[..1], keys)
    }),
    ("pg_get_indexdef", 1..=3, index_definition),
    // Sizes are not known by relation.
    ("pg_table_size pg_relation_size pg_total_relation_size pg_database_size pg_tablespace_size", 1..=2, |_, _, _| {
        Ok(Expr::null(&Int64))
    }),
    ("pg_size_pretty", 1..=1, |args, _, context| {
        call("||", vec![args[0].clone().cast(&Utf8)?, Expr::literal(" bytes")], context)
    }),
    // These describe comments, stored expressions and objects that the catalog has none of.
    (
        "obj_description col_description shobj_description pg_get_expr pg_get_partkeydef pg_get_serial_sequence \
        pg_get_function_result pg_get_function_arguments pg_get_function_identity_arguments pg_get_function_sqlbody \
        pg_get_functiondef pg_get_ruledef pg_get_triggerdef pg_get_statisticsobjdef pg_get_statisticsobjdef_columns \
        pg_tablespace_location",
        1..=3,
        |_, _, _| Ok(Expr::null(&Utf8)),
    ),
    // All objects are in schemas of the search path, and every client may do everything.
    (
        "pg_table_is_visible pg_type_is_visible pg_function_is_visible pg_collation_is_visible pg_conversion_is_visible \
        pg_opclass_is_visible pg_opfamily_is_visible pg_operator_is_visible pg_statistics_obj_is_visible \
        has_database_privilege has_schema_privilege has_table_privilege has_column_privilege has_any_column_privilege \
        has_function_privilege has_sequence_privilege has_tablespace_privilege has_type_privilege",
        1..=4,
        |_, _, _| Ok(Expr::literal(true)),
    ),
    ("array_upper", 2..=2, |args, _, context| call("array_length", args.to_vec(), context)?.cast(&Int32)),
    ("quote_ident", 1..=1, |args, _, _| kernels::bind_quote_ident(args)),
    ("format", 1..=100, |args, _, _| kernels::bind_format(args)),
    ("json_build_object", 0..=100, |args, _, _| kernels::bind_json_build_object(args)),
];

/// The functions that give a row for each element of the array that their `Bind` returns.
const SETS: &[Functions] = &[
    ("generate_subscripts", 2..=2, |args, _, context| subscripts(&args[0], &args[1], context)),
    ("information_schema._pg_expandarray", 1..=1, |args, _, context| {
        let positions = subscripts(&args[0], &Expr::literal(1), context)?;
        let pairs = call("arrays_zip", vec![args[0].clone(), positions], context)?;
        let DataType::List(element) = &args[0].ty else { return Err(Error::query("_pg_expandarray takes an ARRAY")) };
        let fields = [("x", element.data_type().clone()), ("n", Int32)];
        let fields = fields.map(|(name, ty)| arrow::datatypes::Field::new(name, ty, true));
        pairs.cast(&types::array_of(DataType::Struct(Vec::from(fields).into())))
    }),
];

fn find(functions: &'static [Functions], name: &str) -> Option<&'static Functions> {
    functions.iter().find(|(names, ..)| names.split(' ').any(|known| known == name))
}

/// Returns true if there is a function with this name in lower case.
pub fn exists(name: &str) -> bool {
    find(SCALARS, name).or(find(SETS, name)).is_some()
}

/// Binds a call of the function with this name in lower case.
pub fn bind(name: &str, args: Vec<Expr>, snapshot: &Snapshot, context: &Context) -> Result<SystemValue> {
    let takes_args = |(_, counts, _): &&Functions| counts.contains(&args.len());
    match (find(SCALARS, name).filter(takes_args), find(SETS, name).filter(takes_args)) {
        (Some((.., bind)), _) => bind(&args, snapshot, context).map(SystemValue::One),
        (_, Some((.., bind))) => bind(&args, snapshot, context).map(SystemValue::Set),
        _ => Err(Error::query(format!("wrong number of arguments for {name}")).coded("42883")),
    }
}

fn user(_: &[Expr], snapshot: &Snapshot, _: &Context) -> Result<Expr> {
    Ok(Expr::literal(&*snapshot.settings.user))
}

/// Binds `current_setting(name [, missing_ok])`. An unknown name gives NULL, unless it is a constant that must be
/// known.
fn current_setting(args: &[Expr], snapshot: &Snapshot, context: &Context) -> Result<Expr> {
    let may_be_missing = args.get(1).is_some_and(|missing_ok| *missing_ok != Expr::literal(false));
    match args[0].as_text().map(|name| (name, snapshot.settings.get(name))) {
        Some((_, Ok((_, value)))) => Ok(Expr::literal(value)),
        Some((name, Err(_))) if !may_be_missing => {
            Err(Error::query(format!("\"{name}\" is no setting of PostgreSQL's that Tailrace has"))
                .coded(code::NO_OBJECT))
        }
        _ => {
            let settings = snapshot.settings.all().map(|(name, value)| (name.to_lowercase(), value.into()));
            look_up("current_setting", &[call("lower", args[..1].to_vec(), context)?], settings)
        }
    }
}

/// Binds `pg_get_indexdef(index [, column, pretty])`, which gives one column's name, or for column 0 the whole
/// statement.
fn index_definition(args: &[Expr], snapshot: &Snapshot, _: &Context) -> Result<Expr> {
    let definitions = snapshot.indexes().flat_map(|(class, index)| {
        let columns = class.columns().map(|(number, field)| (number, quote_ident(field.name())));
        columns.chain([(0, class.definition(index))]).map(|(number, text)| (format!("{} {number}", class.oid), text))
    });
    look_up("pg_get_indexdef", &[args[0].clone(), args.get(1).cloned().unwrap_or(Expr::literal(0))], definitions)
}

/// Returns an array of the positions that an array has in one dimension.
fn subscripts(array: &Expr, dimension: &Expr, context: &Context) -> Result<Expr> {
    let length = call("array_length", vec![array.clone(), dimension.clone()], context)?;
    let end = Expr::binary(Op::Add, length, Expr::literal(1))?;
    call("range", vec![Expr::literal(1), end], context)?.cast(&types::array_of(Int32))
}
