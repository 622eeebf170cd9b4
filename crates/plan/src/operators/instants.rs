//! Moves TIMESTAMPTZ columns from one time zone to another.
//!
//! The type of a TIMESTAMPTZ names a zone, in which functions read it, print it and take it apart. The value is an
//! instant, which is the same in every zone. So a statement takes each table and view in its own session's zone, and
//! only the types change.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, FieldRef, Fields};
use tailrace_common::zone::Zone;
use tailrace_common::{Result, types};
use tailrace_expr::Expr;

use crate::operators::node::{Node, Plan};
use crate::source::Table;

/// Returns true if a type is TIMESTAMPTZ, or holds one at any depth.
pub fn has_instants(ty: &DataType) -> bool {
    match ty {
        DataType::Timestamp(_, zone) => zone.is_some(),
        DataType::List(item) => has_instants(item.data_type()),
        DataType::Struct(fields) => fields.iter().any(|field| has_instants(field.data_type())),
        _ => false,
    }
}

/// Returns a type with every TIMESTAMPTZ in it moved to a zone.
pub fn type_in_zone(ty: &DataType, zone: Zone) -> DataType {
    if has_instants(ty) { types::canonical(ty, zone) } else { ty.clone() }
}

/// Returns columns with every TIMESTAMPTZ in them moved to a zone.
pub fn fields_in_zone(fields: &Fields, zone: Zone) -> Fields {
    let moved = |field: &FieldRef| field.as_ref().clone().with_data_type(type_in_zone(field.data_type(), zone));
    fields.iter().map(moved).collect()
}

/// Gives a source's values the zone of the type that a plan reads them as.
pub fn relabel(values: ArrayRef, ty: &DataType) -> Result<ArrayRef> {
    if has_instants(ty) { types::recast(&values, ty) } else { Ok(values) }
}

/// Returns the same value with its instants in a zone.
pub fn value_in_zone(value: Expr, zone: Zone) -> Result<Expr> {
    let ty = type_in_zone(&value.ty, zone);
    value.cast(&ty)
}

impl Plan {
    /// Returns the same rows with their instants in a zone. What the plan computes from instants stays as it is.
    pub fn in_zone(self, zone: Zone) -> Result<Plan> {
        let (before, fields) = (self.fields(), fields_in_zone(&self.fields(), zone));
        match &self.node {
            _ if fields == before => Ok(self),
            // A scan stays a scan, so that filters still find its indexes.
            Node::Scan(table, None) if table.watermark.is_none() => {
                let table = Table { fields: fields_in_zone(&table.fields, zone), ..(**table).clone() };
                let mut scan = Plan::scan(Arc::new(table));
                scan.columns.iter_mut().zip(self.columns).for_each(|(moved, column)| moved.name = column.name);
                Ok(scan)
            }
            _ => {
                let moved = |(name, value): (String, Expr)| Ok((name, value_in_zone(value, zone)?));
                let outputs = self.named(0..self.columns.len()).into_iter().map(moved).collect::<Result<_>>()?;
                Ok(self.project(outputs))
            }
        }
    }
}
