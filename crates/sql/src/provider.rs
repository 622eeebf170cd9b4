//! What DataFusion's planner asks of its host.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion_common::config::ConfigOptions;
use datafusion_common::{Result, TableReference, plan_err};
use datafusion_expr::planner::{ContextProvider, ExprPlanner, RelationPlanner, TypePlanner};
use datafusion_expr::{AggregateUDF, HigherOrderUDF, ScalarUDF, TableSource, WindowUDF};
use datafusion_sql::planner::{ParserOptions, SqlToRel};
use datafusion_sql::sqlparser::ast;
use tailrace_plan::functions::{self, Context};
use tailrace_plan::{aggregate, over};

use crate::errors::wrap;
use crate::relation::Relations;
use crate::rewrite::NAMED_CAST;
use crate::tokens::{ASOF, VERSION};
use crate::{group_window, sql_types, stubs};

pub struct Provider {
    context: Context,
    options: ConfigOptions,
    forms: [Arc<dyn ExprPlanner>; 1],
    relations: [Arc<dyn RelationPlanner>; 1],
}

impl Provider {
    pub fn new(context: Context, relations: Relations) -> Provider {
        let mut options = ConfigOptions::new();
        options.sql_parser.enable_subquery_sort_elimination = false;
        Provider {
            forms: [Arc::new(stubs::Forms(context.clone()))],
            context,
            options,
            relations: [Arc::new(relations)],
        }
    }

    pub fn planner(&self) -> SqlToRel<'_, Provider> {
        let options = ParserOptions::new().with_parse_float_as_decimal(true).with_enable_ident_normalization(false);
        SqlToRel::new_with_options(self, options.with_collect_spans(true).with_map_string_types_to_utf8view(false))
    }
}

#[derive(Debug)]
struct Types(Context);

impl TypePlanner for Types {
    fn plan_type_field(&self, ty: &ast::DataType) -> Result<Option<FieldRef>> {
        Ok(Some(Arc::new(Field::new("", sql_types::convert(ty, self.0.zone).map_err(wrap)?, true))))
    }
}

impl ContextProvider for Provider {
    /// [`Relations`] plans every table, so this is asked only beside a `WITH` query of the name.
    fn get_table_source(&self, name: TableReference) -> Result<Arc<dyn TableSource>> {
        plan_err!("table \"{name}\" does not exist")
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        &self.forms
    }

    fn get_relation_planners(&self) -> &[Arc<dyn RelationPlanner>] {
        &self.relations
    }

    fn get_type_planner(&self) -> Option<Arc<dyn TypePlanner>> {
        Some(Arc::new(Types(self.context.clone())))
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        (functions::exists(name)
            || self.context.functions.scalar(name).is_some()
            || [NAMED_CAST, ASOF, VERSION].contains(&name)
            || group_window::part(name).is_some())
        .then(|| stubs::scalar(name, &self.context))
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        (aggregate::names().any(|known| known == name) || self.context.functions.aggregate(name).is_some())
            .then(|| stubs::aggregate(name, &self.context))
    }

    fn get_higher_order_meta(&self, _: &str) -> Option<Arc<HigherOrderUDF>> {
        None
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        over::FUNCTIONS.contains(&name).then(|| stubs::window(name, &self.context))
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        &self.options
    }

    fn udf_names(&self) -> Vec<String> {
        functions::names()
    }

    fn udaf_names(&self) -> Vec<String> {
        aggregate::names().map(Into::into).collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        vec![]
    }

    fn udwf_names(&self) -> Vec<String> {
        vec![]
    }
}
