//! Sizes that are known only as products of other sizes.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::graph::{Id, NodeId};

/// What can change a size, besides the sizes of one row of the inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Dependence {
    Nothing,
    Batch,
    Data,
}

/// Something that a graph's inputs decide.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Unknown {
    /// An axis for which the file declares no number.
    Axis(Id, usize),
    /// A constant that is no whole number, by its bits.
    Fraction(u64),
    /// The first size of every input.
    Batch,
    /// How many things a node found.
    Count(NodeId),
    /// The result of some computation, by a hash of it.
    Derived(Dependence, u64),
}

/// A number times some unknowns. Two that are equal are equal in every run.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size {
    factor: i64,
    /// Sorted.
    unknowns: Vec<Unknown>,
}

impl Size {
    pub fn fixed(factor: i64) -> Self {
        Self { factor, unknowns: Vec::new() }
    }

    pub fn of_real(number: f64) -> Self {
        match number as i64 {
            whole if whole as f64 == number => Self::fixed(whole),
            _ => Unknown::Fraction(number.to_bits()).into(),
        }
    }

    /// Stands for what `recipe` makes of `operands`, so the same computation gives the same size.
    pub fn derived<'a>(recipe: impl Hash, operands: impl IntoIterator<Item = &'a Self>) -> Self {
        let (mut hasher, mut dependence) = (DefaultHasher::new(), Dependence::Nothing);
        recipe.hash(&mut hasher);
        for operand in operands {
            operand.hash(&mut hasher);
            dependence = dependence.max(operand.dependence());
        }
        Unknown::Derived(dependence, hasher.finish()).into()
    }

    pub fn dependence(&self) -> Dependence {
        let of = |unknown: &Unknown| match unknown {
            Unknown::Batch => Dependence::Batch,
            Unknown::Count(_) => Dependence::Data,
            Unknown::Derived(dependence, _) => *dependence,
            _ => Dependence::Nothing,
        };
        self.unknowns.iter().map(of).max().unwrap_or(Dependence::Nothing)
    }

    /// What it is for a batch of one, if it is the batch size times that.
    pub fn per_row(&self) -> Option<Self> {
        self.clone().over(&Unknown::Batch.into()).filter(|rest| rest.dependence() == Dependence::Nothing)
    }

    pub fn is_count(&self) -> bool {
        self.unknowns.iter().any(|unknown| matches!(unknown, Unknown::Count(_)))
    }

    pub fn is_one(&self) -> bool {
        self.number() == Some(1)
    }

    pub fn number(&self) -> Option<i64> {
        self.unknowns.is_empty().then_some(self.factor)
    }

    /// As [`number`](Self::number), also for a fraction.
    pub fn real(&self) -> Option<f64> {
        match self.unknowns[..] {
            [] => Some(self.factor as f64),
            [Unknown::Fraction(bits)] if self.factor == 1 => Some(f64::from_bits(bits)),
            _ => None,
        }
    }

    /// The declared axis that it is.
    pub fn input_axis(&self) -> Option<(Id, usize)> {
        if let ([Unknown::Axis(value, axis)], 1) = (&self.unknowns[..], self.factor) {
            Some((*value, *axis))
        } else {
            None
        }
    }

    pub fn product<'a>(sizes: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        /// A chain of squarings would double them at each step.
        const MOST_UNKNOWNS: usize = 16;
        let mut product = Self::fixed(1);
        for size in sizes {
            product.factor = product.factor.checked_mul(size.factor)?;
            product.unknowns.extend_from_slice(&size.unknowns);
        }
        if product.factor == 0 {
            product.unknowns.clear();
        }
        product.unknowns.sort();
        (product.unknowns.len() <= MOST_UNKNOWNS).then_some(product)
    }

    /// `None` unless it divides exactly.
    pub fn over(mut self, divisor: &Self) -> Option<Self> {
        for unknown in &divisor.unknowns {
            self.unknowns.remove(self.unknowns.iter().position(|own| own == unknown)?);
        }
        (self.factor.checked_rem(divisor.factor)? == 0)
            .then(|| Self { factor: self.factor / divisor.factor, ..self })
    }
}

impl From<Unknown> for Size {
    fn from(unknown: Unknown) -> Self {
        Self { factor: 1, unknowns: vec![unknown] }
    }
}
