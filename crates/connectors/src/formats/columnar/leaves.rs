//! Changes the leaves of Parquet's and Arrow's schemas, which have them in the same order.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use parquet::basic::Type as Physical;
use parquet::errors::Result;
use parquet::schema::types::{PrimitiveTypeBuilder, SchemaDescriptor, Type, TypePtr};

/// Returns a schema in which `change` has replaced some leaves. It is called with each in turn.
pub fn change_parquet_leaves(
    schema: &SchemaDescriptor,
    change: &mut dyn FnMut(&Type) -> Option<Result<Type>>,
) -> Result<SchemaDescriptor> {
    fn changed(node: &TypePtr, change: &mut dyn FnMut(&Type) -> Option<Result<Type>>) -> Result<TypePtr> {
        let Type::GroupType { basic_info, fields } = node.as_ref() else {
            return change(node).map_or(Ok(node.clone()), |leaf| leaf.map(Arc::new));
        };
        let fields = fields.iter().map(|field| changed(field, change)).collect::<Result<_>>()?;
        Ok(Arc::new(Type::GroupType { basic_info: basic_info.clone(), fields }))
    }
    Ok(SchemaDescriptor::new(changed(&schema.root_schema_ptr(), change)?))
}

/// Starts a leaf that takes the place of another.
pub fn leaf_like(leaf: &Type, physical: Physical) -> PrimitiveTypeBuilder<'_> {
    Type::primitive_type_builder(leaf.name(), physical).with_repetition(leaf.get_basic_info().repetition())
}

/// Returns a field in which `change` has replaced each leaf in turn.
pub fn change_arrow_leaves(field: &FieldRef, change: &mut dyn FnMut(Field) -> Field) -> FieldRef {
    use DataType::*;
    let ty = match field.data_type() {
        Struct(fields) => Struct(fields.iter().map(|field| change_arrow_leaves(field, change)).collect()),
        List(element) => List(change_arrow_leaves(element, change)),
        LargeList(element) => LargeList(change_arrow_leaves(element, change)),
        ListView(element) => ListView(change_arrow_leaves(element, change)),
        LargeListView(element) => LargeListView(change_arrow_leaves(element, change)),
        FixedSizeList(element, length) => FixedSizeList(change_arrow_leaves(element, change), *length),
        Map(entries, is_sorted) => Map(change_arrow_leaves(entries, change), *is_sorted),
        _ => return Arc::new(change(field.as_ref().clone())),
    };
    Arc::new(field.as_ref().clone().with_data_type(ty))
}
