//! Arrow batches as a table.

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Fields, SchemaRef};
use tailrace_common::zone::Zone;
use tailrace_common::{Error, Result, types};
use tailrace_plan::node::Plan;
use tailrace_plan::source::memory::Batches;

/// Returns a plan that scans `batches`, without copying them.
pub fn scan(name: &str, schema: &SchemaRef, batches: Vec<RecordBatch>, zone: Zone) -> Result<Plan> {
    let types = |schema: &SchemaRef| schema.fields().iter().map(|field| field.data_type().clone()).collect::<Vec<_>>();
    if batches.iter().any(|batch| types(batch.schema_ref()) != types(schema)) {
        return Err(Error::query(format!("a batch of \"{name}\" does not have the table's schema")));
    }
    Plan::scan(Batches::new(name, sql_fields(schema, zone), batches).into_table()).within_limits()
}

/// Returns the columns of an Arrow schema with the types that they have in SQL.
pub fn sql_fields(schema: &SchemaRef, zone: Zone) -> Fields {
    let fields = schema.fields().iter();
    fields.map(|field| Field::new(field.name(), types::canonical(field.data_type(), zone), true)).collect()
}
