//! Sizes that are known only as products of other sizes.

use std::rc::Rc;

/// Something that a graph's inputs decide.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unknown {
    Axis(Rc<str>, usize),
    AxisFromEnd(Rc<str>, usize),
    /// The content of a tensor that has one element.
    Content(Rc<str>),
}

/// A number times some unknowns. Two that are equal are equal in every run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Size {
    factor: i64,
    /// Sorted.
    unknowns: Vec<Unknown>,
}

impl Size {
    pub fn fixed(factor: i64) -> Self {
        Self { factor, unknowns: Vec::new() }
    }

    pub fn axis(value: &str, axis: usize) -> Self {
        Unknown::Axis(value.into(), axis).into()
    }

    pub fn number(&self) -> Option<i64> {
        self.unknowns.is_empty().then_some(self.factor)
    }

    pub fn has_content(&self) -> bool {
        self.unknowns.iter().any(|unknown| matches!(unknown, Unknown::Content(_)))
    }

    pub fn product<'a>(sizes: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        /// A chain of squarings would double them at each step.
        const MOST_UNKNOWNS: usize = 16;
        let mut product = Self::fixed(1);
        for size in sizes {
            product.factor = product.factor.checked_mul(size.factor)?;
            product.unknowns.extend_from_slice(&size.unknowns);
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
