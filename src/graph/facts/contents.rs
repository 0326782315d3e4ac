//! The elements of small tensors, which is how exporters work out shapes.

use super::fact::{Axis, Fact, is_float, is_wide, numbers, position, product, small_len};
use super::moves::{cuts, permutation};
use super::site::Site;
use super::size::{Dependence, Size};
use crate::graph::Attribute;
use crate::tensor::DType;

/// The elements of the node's output number `index`, given the shapes of all its outputs.
pub fn of(site: &Site, shapes: &[Vec<Axis>], index: usize) -> Option<Vec<Size>> {
    let len = small_len(shapes.get(index)?).filter(|_| site.node.is_standard())?;
    let input = |at: usize| site.fact(at)?.content.as_deref();
    // Broadcast from one element, or from as many.
    let stretched =
        |own: &[Size]| [1, len].contains(&own.len()).then(|| own.iter().cycle().take(len).cloned().collect());
    let op = site.node.op.as_str();
    let content: Vec<_> = match op {
        "Shape" => shape(site)?.iter().map(|axis| axis.size.clone()).collect(),
        "Size" => vec![product(site.parameter(0)?)],
        "Identity" | "Flatten" | "Squeeze" | "Unsqueeze" | "Reshape" => input(0)?.to_vec(),
        "ConstantOfShape" => match site.node.attribute("value") {
            Some(Attribute::Tensor(value)) => stretched(&Fact::constant(value).content?)?,
            _ => vec![Size::fixed(0); len],
        },
        "Expand" => stretched(input(0)?)?,
        "Concat" if site.axis(0, shapes[0].len())? == 0 => {
            (0..site.inputs.len()).map(input).collect::<Option<Vec<_>>>()?.concat()
        }
        "Split" if site.axis(0, shapes[index].len())? == 0 && shapes.len() <= input(0)?.len() => {
            let start: usize = shapes[..index].iter().map(|shape| small_len(shape)).sum::<Option<_>>()?;
            input(0)?.get(start..start + len)?.to_vec()
        }
        "Gather" | "Slice" | "Transpose" => picked(site, input(0)?, &numbers(site.parameter(0)?)?)?,
        "ReduceProd" if len == 1 && site.fact(0)?.is_whole() => vec![Size::product(input(0)?)?],
        _ => {
            let operands: Vec<Vec<_>> =
                (0..site.inputs.len()).map(|at| stretched(input(at)?)).collect::<Option<_>>()?;
            let at_place = |at: usize| operands.iter().map(|operand| &operand[at]).collect::<Vec<_>>();
            (0..len).map(|at| element(site, op, &at_place(at))).collect::<Option<_>>()?
        }
    };
    (content.len() == len).then_some(content)
}

/// What an element-wise op makes of one element of each input.
fn element(site: &Site, op: &str, operands: &[&Size]) -> Option<Size> {
    let numbers = || operands.iter().map(|operand| operand.number()).collect::<Option<Vec<_>>>();
    let opaque = || Size::derived((op, "opaque"), operands.iter().copied());
    Some(match (op, operands) {
        ("Cast", [value]) => cast(value, site.named_type("to")?),
        ("Where", [condition, left, right]) => {
            condition.number().map_or_else(opaque, |truth| if truth == 0 { *right } else { *left }.clone())
        }
        ("Equal" | "Less" | "Greater", [left, right]) if site.fact(0)?.is_whole() || numbers().is_some() => {
            calculate(op, left, right)
        }
        ("Equal" | "Less" | "Greater", _) => opaque(),
        ("Add" | "Sub" | "Mul" | "Div" | "Mod", [left, right]) => {
            let dtype = site.dtype(0).or(site.dtype(1))?;
            let real = || match (op, left.real()?, right.real()?) {
                ("Add", left, right) => Some(left + right),
                ("Sub", left, right) => Some(left - right),
                ("Mul", left, right) => Some(left * right),
                ("Div", left, right) => Some(left / right),
                _ => None,
            };
            let exact =
                if is_float(dtype) { real().map(Size::of_real) } else { Some(calculate(op, left, right)) };
            exact.map_or_else(opaque, |exact| cast(&exact, dtype))
        }
        ("And" | "Min", _) => Size::fixed(numbers()?.into_iter().min()?),
        ("Or" | "Max", _) => Size::fixed(numbers()?.into_iter().max()?),
        ("Not", [value]) => calculate("Equal", value, &Size::fixed(0)),
        ("Floor", [value]) => value.real().map(f64::floor).map_or_else(opaque, Size::of_real),
        ("Ceil", [value]) => value.real().map(f64::ceil).map_or_else(opaque, Size::of_real),
        _ => return None,
    })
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

/// What a tensor of `dtype` holds in place of the value.
fn cast(value: &Size, dtype: DType) -> Size {
    match (value.real(), dtype) {
        (Some(0.0 | 1.0), _) | (_, DType::F64) => value.clone(),
        (None, _) if is_wide(dtype) => value.clone(),
        (_, DType::I64) if value.number().is_some() => value.clone(),
        (Some(real), DType::F32) => Size::of_real((real as f32).into()),
        (Some(real), DType::I32 | DType::I64) if real.abs() <= i32::MAX.into() => Size::fixed(real as i64),
        _ => Size::derived(dtype as i32, [value]),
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
        let (axis, indices) = (site.axis(0, sizes.len())?, site.fact(1)?.content.as_ref()?);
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
