//! What is certain about a value in every run that succeeds.

use std::sync::Arc;

use crate::graph::onnx::Tensor;
use crate::graph::size::{Dependence, Size};
use crate::graph::values::{count_elements, to_host};
use crate::tensor::DType;

/// The most axes, and the most elements, that are followed.
pub const LONGEST: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Axis {
    pub size: Size,
    /// If the axis holds the batch: how many times it runs through all the rows, as one merged from two may.
    pub laps: Size,
}

impl Axis {
    pub fn fixed(size: i64) -> Self {
        Size::fixed(size).into()
    }

    pub fn holds_batch(&self) -> bool {
        self.size.per_row().is_some()
    }
}

impl From<Size> for Axis {
    fn from(size: Size) -> Self {
        Self { size, laps: Size::fixed(1) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The same for every batch of rows of one shape.
    Shared,
    /// Made from the number of rows, as a shape is.
    BatchSize,
    /// One axis holds the batch, and each row's part is what that row gives alone.
    Rows,
    /// One axis holds the batch, and each element is the number of its row.
    Numbers,
    /// Like `Rows`, except that the first column along the last axis holds the rows' numbers.
    Addresses,
    /// Anything else. It names the node that is to blame.
    Mixed(Arc<str>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Content {
    pub values: Vec<Size>,
    /// Then a value that is not a plain number may have a fraction.
    pub is_float: bool,
}

#[derive(Clone, Debug)]
pub struct Fact {
    pub origin: Origin,
    pub shape: Option<Vec<Axis>>,
    /// The elements of a small tensor.
    pub content: Option<Content>,
}

impl Fact {
    pub fn unknown(origin: Origin) -> Self {
        Self { origin, shape: None, content: None }
    }

    pub fn constant(tensor: &Tensor) -> Self {
        let is_small = count_elements(&tensor.dims).is_some_and(|len| len <= LONGEST);
        let content = is_small.then(|| to_host(tensor)).flatten().map(|host| match host.dtype() {
            DType::I64 => Content::whole(host.values()),
            dtype => Content::of_floats(host.to_f64(), is_float(dtype)),
        });
        let shape = Some(&tensor.dims).filter(|dims| dims.len() <= LONGEST);
        let shape = shape.map(|dims| dims.iter().copied().map(Axis::fixed).collect());
        Self { origin: Origin::Shared, shape, content }
    }

    /// Takes from `hint` the rank and the numbers that are not known yet.
    pub fn complete(&mut self, hint: &[Axis]) {
        let shape = self.shape.get_or_insert_with(|| hint.to_vec());
        if shape.len() == hint.len() {
            let is_news =
                |own: &Axis, hinted: &Axis| own.size.number().is_none() && hinted.size.number().is_some();
            shape
                .iter_mut()
                .zip(hint)
                .filter(|(own, hinted)| is_news(own, hinted))
                .for_each(|(own, hinted)| *own = hinted.clone());
        }
    }

    pub fn dependence(&self) -> Dependence {
        match self.origin {
            Origin::Shared => Dependence::Nothing,
            Origin::BatchSize => Dependence::Batch,
            _ => Dependence::Data,
        }
    }
}

impl Content {
    pub fn whole(numbers: &[i64]) -> Self {
        Self { values: numbers.iter().copied().map(Size::fixed).collect(), is_float: false }
    }

    pub fn of_floats(numbers: impl IntoIterator<Item = f64>, is_float: bool) -> Self {
        let size = |number: f64| match number as i64 {
            whole if whole as f64 == number => Size::fixed(whole),
            _ => Size::derived(number.to_bits(), []),
        };
        Self { values: numbers.into_iter().map(size).collect(), is_float }
    }
}

pub fn is_float(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
}

/// `None` unless every size is a number.
pub fn numbers(shape: &[Axis]) -> Option<Vec<usize>> {
    shape.iter().map(|axis| axis.size.number()?.try_into().ok()).collect()
}

/// The number of elements of a tensor that is small enough to follow.
pub fn small_len(shape: &[Axis]) -> Option<usize> {
    let sizes = numbers(shape).filter(|sizes| sizes.iter().all(|&size| size <= LONGEST))?;
    sizes.into_iter().try_fold(1, usize::checked_mul).filter(|&len| len <= LONGEST)
}

pub fn product(axes: &[Axis]) -> Size {
    let sizes = || axes.iter().map(|axis| &axis.size);
    Size::product(sizes()).unwrap_or_else(|| Size::derived("product", sizes()))
}

/// An axis or an element, which may be counted from the end.
pub fn position(index: i64, len: usize) -> Option<usize> {
    let index = if index < 0 { index.checked_add(len as i64)? } else { index };
    usize::try_from(index).ok().filter(|&index| index < len)
}
