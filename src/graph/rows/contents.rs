//! The elements of small tensors, which is how exporters work out shapes.

use super::fact::{Axis, Content, Fact, is_float, numbers, position, product, small_len};
use super::moves::{cuts, permutation};
use super::site::Site;
use crate::graph::size::{Dependence, Size};
use crate::tensor::DType;

/// The elements of the node's output number `index`, given the shapes of all its outputs.
pub fn of(site: &Site, shapes: &[Vec<Axis>], index: usize) -> Option<Content> {
    let len = small_len(shapes.get(index)?).filter(|_| site.node.is_standard())?;
    let input = |at: usize| site.fact(at)?.content.as_ref();
    let sizes = || numbers(site.parameter(0)?);
    let like_first = |values| Some(Content { values, is_float: input(0)?.is_float });
    let content = match site.node.op_type() {
        "Shape" => {
            Content { values: shape(site)?.iter().map(|axis| axis.size.clone()).collect(), is_float: false }
        }
        "Size" => Content { values: vec![product(site.parameter(0)?)], is_float: false },
        "Identity" | "Flatten" | "Squeeze" | "Unsqueeze" | "Reshape" => input(0)?.clone(),
        "Cast" => cast(input(0)?, DType::from_onnx(site.int("to", 0).try_into().ok()?)?),
        "ConstantOfShape" => {
            let value = site.node.attribute.first().map(|value| Fact::constant(&value.t).content);
            repeated(&value.unwrap_or(Some(Content::of_floats([0.0], true)))?, len)?
        }
        "Expand" => repeated(input(0)?, len)?,
        "Concat" if site.axis(0, shapes[0].len())? == 0 => {
            let parts = (0..site.inputs.len()).map(|at| Some(&input(at)?.values[..]));
            like_first(parts.collect::<Option<Vec<_>>>()?.concat())?
        }
        "Split" if site.axis(0, shapes[index].len())? == 0 && shapes.len() <= input(0)?.values.len() => {
            let start: usize = shapes[..index].iter().map(|shape| small_len(shape)).sum::<Option<_>>()?;
            like_first(input(0)?.values.get(start..start + len)?.to_vec())?
        }
        "Gather" | "Slice" | "Transpose" => like_first(picked(site, &input(0)?.values, &sizes()?)?)?,
        "ReduceProd" if len == 1 && !input(0)?.is_float => {
            like_first(vec![Size::product(&input(0)?.values)?])?
        }
        "Where" => {
            let [conditions, left, right] = [0, 1, 2].map(|at| repeated(input(at)?, len));
            let (conditions, left, right) = (conditions?.values, left?, right?.values);
            let choose = |at: usize| match conditions[at].number() {
                Some(0) => right[at].clone(),
                Some(_) => left.values[at].clone(),
                None => Size::derived("Where", [&conditions[at], &left.values[at], &right[at]]),
            };
            Content { values: (0..len).map(choose).collect(), is_float: left.is_float }
        }
        op @ ("Add" | "Sub" | "Mul" | "Div" | "Mod" | "Equal" | "Less" | "Greater") => {
            let (left, right) = (repeated(input(0)?, len)?, repeated(input(1)?, len)?);
            let result = |(first, second): (&Size, &Size)| match first.number().zip(second.number()) {
                None if left.is_float => Size::derived((op, "float"), [first, second]),
                Some(_) if left.is_float && op == "Div" && first.clone().over(second).is_none() => {
                    Size::derived((op, "float"), [first, second])
                }
                _ => calculate(op, first, second),
            };
            let values = left.values.iter().zip(&right.values).map(result).collect();
            Content { values, is_float: left.is_float && !matches!(op, "Equal" | "Less" | "Greater") }
        }
        op @ ("And" | "Or" | "Min" | "Max") => {
            let operands: Vec<_> =
                (0..site.inputs.len()).map(|at| repeated(input(at)?, len)).collect::<Option<_>>()?;
            let result = |at: usize| {
                let numbers = operands
                    .iter()
                    .map(|own| own.values[at].number())
                    .collect::<Option<Vec<_>>>()?
                    .into_iter();
                if matches!(op, "And" | "Min") { numbers.min() } else { numbers.max() }.map(Size::fixed)
            };
            like_first((0..len).map(result).collect::<Option<_>>()?)?
        }
        "Not" => {
            like_first(input(0)?.values.iter().map(|own| calculate("Equal", own, &Size::fixed(0))).collect())?
        }
        op @ ("Floor" | "Ceil") => {
            let round = |own: &Size| own.number().map_or_else(|| Size::derived(op, [own]), Size::fixed);
            like_first(input(0)?.values.iter().map(round).collect())?
        }
        _ => return None,
    };
    (content.values.len() == len).then_some(content)
}

/// The axes that a Shape node reports.
pub fn shape<'a>(site: &Site<'a>) -> Option<&'a [Axis]> {
    let shape = site.parameter(0)?;
    let rank = shape.len() as i64;
    let [start, end] = [site.int("start", 0), site.int("end", rank)]
        .map(|at| if at < 0 { at.saturating_add(rank) } else { at }.clamp(0, rank) as usize);
    Some(&shape[start..end.max(start)])
}

/// What an op makes of two whole numbers.
pub fn calculate(op: &str, left: &Size, right: &Size) -> Size {
    let exact = match (op, left.number(), right.number()) {
        ("Mul", ..) => Size::product([left, right]),
        (_, Some(left), Some(right)) => match op {
            "Add" => left.checked_add(right),
            "Sub" => left.checked_sub(right),
            "Div" => left.checked_div(right),
            "Mod" if left >= 0 && right > 0 => Some(left % right),
            "Equal" => Some((left == right).into()),
            "Less" => Some((left < right).into()),
            "Greater" => Some((left > right).into()),
            _ => None,
        }
        .map(Size::fixed),
        ("Add" | "Sub", _, Some(0)) => Some(left.clone()),
        ("Add", Some(0), _) => Some(right.clone()),
        ("Div", ..) => left.clone().over(right),
        ("Equal", ..) if left == right => Some(Size::fixed(1)),
        // PyTorch's `expand` looks for -1 among sizes.
        ("Equal", _, Some(-1)) if left.per_row().is_some() || left.dependence() == Dependence::Nothing => {
            Some(Size::fixed(0))
        }
        _ => None,
    };
    exact.unwrap_or_else(|| Size::derived(op, [left, right]))
}

fn cast(content: &Content, dtype: DType) -> Content {
    let is_wide = matches!(dtype, DType::I32 | DType::I64 | DType::F32 | DType::F64);
    let value = |own: &Size| match own.number() {
        Some(0 | 1) => own.clone(),
        Some(number) if dtype == DType::I64 || (is_wide && number.unsigned_abs() <= 1 << 24) => own.clone(),
        None if is_wide => own.clone(),
        _ => Size::derived(dtype as i32, [own]),
    };
    Content { values: content.values.iter().map(value).collect(), is_float: is_float(dtype) }
}

/// Broadcast to `len` elements, from one or from as many.
fn repeated(content: &Content, len: usize) -> Option<Content> {
    match &content.values[..] {
        [only] => Some(Content { values: vec![only.clone(); len], ..*content }),
        values => (values.len() == len).then(|| content.clone()),
    }
}

/// The places that a Slice keeps along an axis.
pub fn slice_indices(len: &Size, bounds: &[Size; 3]) -> Option<impl ExactSizeIterator<Item = usize> + use<>> {
    let len = i128::from(len.number().filter(|&len| len >= 0)?);
    let [start, end, step] = bounds.each_ref().map(|bound| bound.number().map(i128::from));
    let step = step.filter(|&step| step != 0)?;
    let [start, end] = [start?, end?].map(|at| if at < 0 { at + len } else { at });
    let (start, end) = match step > 0 || len == 0 {
        true => (start.clamp(0, len), end.clamp(0, len)),
        false => (start.clamp(0, len - 1), end.clamp(-1, len - 1)),
    };
    let count = (end - start + step - step.signum()) / step;
    Some((0..count.max(0) as usize).map(move |at| (start + at as i128 * step) as usize))
}

/// What a Gather, Slice or Transpose takes from `values`, which have the shape `sizes`.
fn picked(site: &Site, values: &[Size], sizes: &[usize]) -> Option<Vec<Size>> {
    let mut places: Vec<Vec<_>> = sizes.iter().map(|&size| (0..size.min(values.len())).collect()).collect();
    let mut order: Vec<_> = (0..sizes.len()).collect();
    if site.node.is("Transpose") {
        order = permutation(site, sizes.len())?;
    } else if site.node.is("Gather") {
        let (axis, indices) = (site.axis(0, sizes.len())?, &site.fact(1)?.content.as_ref()?.values);
        places[axis] = indices.iter().map(|at| position(at.number()?, sizes[axis])).collect::<Option<_>>()?;
    } else {
        for (axis, bounds) in cuts(site, sizes.len())? {
            places[axis] = slice_indices(&Size::fixed(places[axis].len() as i64), &bounds)?.collect();
        }
    }
    if places.iter().any(Vec::is_empty) {
        return Some(Vec::new());
    }
    let offsets = order.into_iter().fold(vec![0], |offsets, axis| {
        let stride: usize = sizes[axis + 1..].iter().product();
        offsets.iter().flat_map(|offset| places[axis].iter().map(move |at| offset + at * stride)).collect()
    });
    offsets.into_iter().map(|offset| values.get(offset).cloned()).collect()
}
