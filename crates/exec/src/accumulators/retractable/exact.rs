//! Sums of doubles with no rounding, so that a value that is retracted leaves no trace.

use num_bigint::{BigInt, Sign};

/// The number `digits * 2^exponent`.
#[derive(Clone, Default)]
struct Exact {
    digits: BigInt,
    exponent: i64,
}

impl Exact {
    /// Converts a finite double.
    pub fn new(value: f64) -> Exact {
        let field = (value.to_bits() >> 52 & 0x7ff) as i64;
        let fraction = (value.to_bits() & ((1 << 52) - 1)) as i64;
        let digits = if field == 0 { fraction } else { fraction | 1 << 52 };
        if digits == 0 {
            return Exact::default();
        }
        let zeros = digits.trailing_zeros();
        Exact {
            digits: (value.signum() as i64 * (digits >> zeros)).into(),
            exponent: field.max(1) - 1075 + i64::from(zeros),
        }
    }

    pub fn times(&self, other: &Exact) -> Exact {
        Exact { digits: &self.digits * &other.digits, exponent: self.exponent + other.exponent }
    }

    /// Adds `other`, multiplied by `count`.
    pub fn add(&mut self, other: &Exact, count: i64) {
        if other.exponent < self.exponent {
            self.digits <<= self.exponent - other.exponent;
            self.exponent = other.exponent;
        }
        self.digits += (&other.digits * count) << (other.exponent - self.exponent);
    }

    /// Returns the double nearest to this number divided by `divisor`, which is positive.
    pub fn over(&self, divisor: i64) -> f64 {
        const SPARE_BITS: i64 = 128;
        let scaled = self.digits.magnitude() << SPARE_BITS;
        let divisor = divisor.unsigned_abs();
        let quotient = &scaled / divisor;
        let Some(zeros) = quotient.trailing_zeros() else { return 0.0 };
        // The highest 64 bits round as the whole quotient does, provided that their lowest bit records whether any is
        // lost.
        let lost = quotient.bits().saturating_sub(64);
        let inexact = zeros < lost || (scaled % divisor).bits() > 0;
        let highest = (quotient >> lost).iter_u64_digits().next().unwrap_or(0) | u64::from(inexact);
        let exponent = (self.exponent + lost as i64 - SPARE_BITS).clamp(-2000, 2000) as i32;
        let size = highest as f64 * 2f64.powi(exponent / 2) * 2f64.powi(exponent - exponent / 2);
        if self.digits.sign() == Sign::Minus { -size } else { size }
    }
}

/// An exact sum of doubles, which may be infinite or NaN.
#[derive(Default)]
pub struct FloatSum {
    finite: Exact,
    /// The counts of the values that are NaN, infinity and minus infinity.
    others: [i64; 3],
}

impl FloatSum {
    pub fn add(&mut self, value: f64, count: i64) {
        match value {
            _ if value.is_finite() => self.finite.add(&Exact::new(value), count),
            _ if value.is_nan() => self.others[0] += count,
            _ => self.others[1 + usize::from(value < 0.0)] += count,
        }
    }

    pub fn is_finite(&self) -> bool {
        self.others == [0; 3]
    }

    pub fn value(&self) -> f64 {
        let others = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY].into_iter().zip(self.others);
        others
            .filter(|(_, count)| *count != 0)
            .map(|(value, _)| value)
            .reduce(|a, b| a + b)
            .unwrap_or_else(|| self.finite.over(1))
    }
}

/// The sum of the products of two doubles' distances from their means, computed from exact sums.
#[derive(Default)]
pub struct ExactComoment {
    rows: i64,
    sums: [FloatSum; 2],
    products: Exact,
}

impl ExactComoment {
    pub fn add(&mut self, x: f64, y: f64, count: i64) {
        self.rows += count;
        self.sums.iter_mut().zip([x, y]).for_each(|(sum, value)| sum.add(value, count));
        if x.is_finite() && y.is_finite() {
            self.products.add(&Exact::new(x).times(&Exact::new(y)), count);
        }
    }

    pub fn value(&self) -> f64 {
        if !self.sums.iter().all(FloatSum::is_finite) {
            return f64::NAN;
        }
        let mut scaled = Exact::default();
        scaled.add(&self.products, self.rows);
        scaled.add(&self.sums[0].finite.times(&self.sums[1].finite), -1);
        scaled.over(self.rows.max(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sum_of_two_rounds_as_addition_does_whatever_came_and_went() {
        let values = [0.0, 0.1, -0.3, 1.0, 2f64.powi(53), 1e300, -1e-300, 5e-324, f64::MAX, f64::INFINITY, f64::NAN];
        for (a, b) in values.into_iter().flat_map(|a| values.map(|b| (a, b))) {
            let mut sum = FloatSum::default();
            values.iter().for_each(|value| sum.add(*value, 3));
            [a, b].into_iter().for_each(|value| sum.add(value, 1));
            values.iter().for_each(|value| sum.add(*value, -3));
            assert!(sum.value() == a + b || (sum.value().is_nan() && (a + b).is_nan()), "{a} + {b}");
        }
    }
}
