//! The order of the columns in an arrangement's rows.

use arrow::datatypes::DataType;
use tailrace_expr::Expr;

/// Where a relation's columns stand in the rows of an arrangement.
#[derive(Debug)]
pub struct Layout {
    /// The types of the relation's columns.
    pub types: Vec<DataType>,
    /// The column at each position: those of the key, then the others.
    pub order: Vec<usize>,
    /// The number of columns in the key.
    pub keys: usize,
}

impl Layout {
    pub(crate) fn new(types: &[DataType], key: &[usize]) -> Layout {
        let order = key.iter().copied().chain((0..types.len()).filter(|column| !key.contains(column))).collect();
        Layout { types: types.to_vec(), order, keys: key.len() }
    }

    /// Returns the columns of the key.
    pub fn key(&self) -> &[usize] {
        &self.order[..self.keys]
    }

    /// Returns the type at each position of a stored row.
    pub fn stored_types(&self) -> Vec<DataType> {
        self.order.iter().map(|column| self.types[*column].clone()).collect()
    }

    /// Returns the stored position and the type of each of the relation's columns.
    pub fn positions(&self) -> Vec<(usize, DataType)> {
        let mut positions: Vec<_> = self.types.iter().map(|ty| (0, ty.clone())).collect();
        self.order.iter().enumerate().for_each(|(position, column)| positions[*column].0 = position);
        positions
    }

    /// Returns the relation's columns, as expressions over a stored row.
    pub fn columns(&self) -> Vec<Expr> {
        self.positions().into_iter().map(|(position, ty)| Expr::column(position, ty)).collect()
    }
}
