//! What is certain about a value in every run that succeeds.

use std::hash::Hash;
use std::sync::{Arc, LazyLock};

use super::size::{Dependence, Size, Unknown};
use crate::graph::Constant;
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Layout {
    /// The file's.
    #[default]
    Plain,
    /// A map of f32 or f16, as images, height, width, channels.
    ChannelsLast,
}

#[derive(Clone, Debug)]
pub struct Fact {
    /// A sequence or an optional has that of its elements.
    pub dtype: Option<DType>,
    pub shape: Option<Vec<Axis>>,
    /// The elements of a small tensor.
    pub content: Option<Vec<Size>>,
    /// The tensor, if it lies in the graph and no request can override it.
    pub constant: Option<Constant>,
    pub layout: Layout,
    pub origin: Origin,
    /// Whether it is made from the inputs' elements, and not only from their shapes.
    pub is_from_request: bool,
}

impl Default for Fact {
    fn default() -> Self {
        static NOWHERE: LazyLock<Arc<str>> = LazyLock::new(|| "a value of unknown origin".into());
        Self::unknown(Origin::Mixed(NOWHERE.clone()))
    }
}

impl Fact {
    pub fn unknown(origin: Origin) -> Self {
        let (dtype, shape, content, constant, layout, is_from_request) = Default::default();
        Self { dtype, shape, content, constant, layout, origin, is_from_request }
    }

    pub fn constant(tensor: &Constant) -> Self {
        let content =
            (tensor.len() <= LONGEST).then(|| tensor.to_host()).flatten().map(|host| match host.dtype() {
                DType::I64 => host.values().iter().copied().map(Size::fixed).collect(),
                _ => host.to_f64().into_iter().map(Size::of_real).collect(),
            });
        let shape = Some(tensor.dims()).filter(|dims| dims.len() <= LONGEST);
        let shape = shape.map(|dims| dims.iter().copied().map(Axis::fixed).collect());
        let (dtype, constant) = (tensor.dtype(), Some(tensor.clone()));
        Self { dtype, shape, content, constant, ..Self::unknown(Origin::Shared) }
    }

    pub fn rank(&self) -> Option<usize> {
        self.shape.as_ref().map(Vec::len)
    }

    /// The sizes of a value that has so many axes.
    pub fn sizes<const RANK: usize>(&self) -> Option<[&Size; RANK]> {
        let shape: &[Axis; RANK] = self.shape.as_deref()?.try_into().ok()?;
        Some(shape.each_ref().map(|axis| &axis.size))
    }

    /// An axis's size, if it is the same in every run.
    pub fn size(&self, axis: usize) -> Option<i64> {
        self.shape.as_ref()?.get(axis)?.size.number()
    }

    /// Each axis's size, where it is the same in every run.
    pub fn numbers(&self) -> Option<Vec<Option<usize>>> {
        Some(self.shape.as_ref()?.iter().map(|axis| axis.size.number()?.try_into().ok()).collect())
    }

    pub fn is_f32_or_f16(&self) -> bool {
        matches!(self.dtype, Some(DType::F32 | DType::F16))
    }

    /// Whether its elements are certain to be whole numbers.
    pub fn is_whole(&self) -> bool {
        self.dtype.is_some_and(|dtype| !is_float(dtype))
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

    /// A size or an element of this value that is not worked out. `tag` tells it from others.
    pub(super) fn some_size(&self, tag: impl Hash) -> Size {
        let dependence = match self.origin {
            Origin::Shared => Dependence::Nothing,
            Origin::BatchSize => Dependence::Batch,
            _ => Dependence::Data,
        };
        Size::derived(tag, [&Unknown::Derived(dependence, 0).into()])
    }
}

pub fn is_float(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
}

/// Whether the type holds every size exactly.
pub fn is_wide(dtype: DType) -> bool {
    matches!(dtype, DType::I32 | DType::I64 | DType::F32 | DType::F64)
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
