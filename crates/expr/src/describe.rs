//! Writes an expression into an error message.
//!
//! [`Expr::show`] writes what the engine computes, and stored outlines fix its wording. A message has only what the
//! user could have written.

use crate::{Expr, GUARD, Kind, Op, aggregate, functions};

/// Stands for a part that is left out.
const ELLIPSIS: &str = "…";

/// Returns an expression as an error shows it, given the name of each column. The engine's own functions are left out.
/// So are operands that are nested very deeply, since every operation of a long chain has an error of its own.
pub fn describe<'a>(expr: &Expr, column_name: &dyn Fn(usize) -> &'a str) -> String {
    const MAX_DEPTH: usize = 32;
    let mut abridger = Abridger { column_name, names: vec![] };
    abridger.abridge(expr, MAX_DEPTH).show(&abridger.names)
}

struct Abridger<'a, 'b> {
    column_name: &'b dyn Fn(usize) -> &'a str,
    /// The text of each column of the abridged expression.
    names: Vec<String>,
}

impl Abridger<'_, '_> {
    /// Copies the top `depth` levels of an expression.
    fn abridge(&mut self, expr: &Expr, depth: usize) -> Expr {
        let text = match &expr.kind {
            Kind::Column(column) => operand((self.column_name)(*column)),
            _ if depth == 0 && !expr.args.is_empty() => ELLIPSIS.into(),
            Kind::Op(Op::Retype) => return self.abridge(&expr.args[0], depth),
            Kind::Op(Op::Upper) => ELLIPSIS.into(),
            Kind::Op(Op::Negate) => format!("-{}", operand(&self.abridge(&expr.args[0], depth - 1).show(&self.names))),
            Kind::Call(kernel) if kernel.name != GUARD && !is_sql_function(&kernel.name) => ELLIPSIS.into(),
            kind => {
                let args = expr.args.iter().map(|arg| self.abridge(arg, depth - 1)).collect();
                return Expr { kind: kind.clone(), args, ty: expr.ty.clone() };
            }
        };
        self.names.push(text);
        Expr::column(self.names.len() - 1, expr.ty.clone())
    }
}

/// Returns a column's name as an operand. The name of a computed column is the text of its expression.
fn operand(name: &str) -> String {
    let mut depth = 0;
    let mut has_operator = false;
    for (at, character) in name.char_indices() {
        match character {
            '(' => {
                let called = name[..at].rsplit(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or_default();
                if called.starts_with(|c: char| c.is_lowercase() || c == '_') && !is_sql_function(called) {
                    return ELLIPSIS.into();
                }
                depth += 1;
            }
            ')' => depth -= 1,
            '+' | '-' | '*' | '/' | '%' => has_operator |= depth == 0,
            _ if character.is_control() => return ELLIPSIS.into(),
            _ => {}
        }
    }
    if has_operator { format!("({name})") } else { name.into() }
}

fn is_sql_function(name: &str) -> bool {
    aggregate::names().any(|known| known == name) || functions::exists(name)
}
