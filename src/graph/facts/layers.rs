//! Rules for the ops that compute.

use std::collections::HashMap;
use std::ops::RangeBounds;

use super::addresses::accept;
use super::fact::{Axis, Origin, position};
use super::moves::replaced;
use super::site::{Shapes, Site};
use super::size::Size;
use crate::ops::{self, Declaration, Dim};

/// The output is shaped like the first input, and the node works across these of its axes.
pub fn across(site: &Site, axes: impl RangeBounds<usize>) -> Shapes {
    let shape = site.data(0)?;
    site.across(shape.iter().enumerate().filter(|(at, _)| axes.contains(at)).map(|(_, axis)| axis));
    Some(vec![shape.to_vec()])
}

pub fn along(site: &Site, axis: i64) -> Shapes {
    let axis = position(axis, site.data(0)?.len())?;
    across(site, axis..=axis)
}

pub fn from_axis(site: &Site, axis: i64) -> Shapes {
    across(site, position(axis, site.data(0)?.len())?..)
}

pub fn elementwise(site: &Site, inputs: impl IntoIterator<Item = usize>) -> Shapes {
    // Before opset 7, this attribute aligned the operands.
    (!site.node.has("axis")).then_some(())?;
    Some(vec![
        inputs.into_iter().try_fold(Vec::new(), |shape, at| Some(site.broadcast(&shape, site.data(at)?)))?,
    ])
}

/// QuantizeLinear and DequantizeLinear.
pub fn quantize(site: &Site) -> Shapes {
    match site.parameter(1)? {
        scale if scale.iter().all(|axis| axis.size.is_one()) => across(site, 0..0),
        [_] => along(site, site.int("axis", 1)),
        _ => across(site, ..),
    }
}

pub fn reduce(site: &Site) -> Shapes {
    let shape = site.data(0)?;
    let mut axes = match site.node.op.as_str() {
        "ArgMax" | "ArgMin" => vec![site.axis(0, shape.len())?],
        _ => site.axes(1, shape.len())?,
    };
    if axes.is_empty() && site.int("noop_with_empty_axes", 0) == 0 {
        axes.extend(0..shape.len());
    }
    site.across(axes.iter().map(|&axis| &shape[axis]));
    let reduced = (site.int("keepdims", 1) != 0).then(|| Axis::fixed(1));
    let axis =
        |(at, axis): (usize, &Axis)| if axes.contains(&at) { reduced.clone() } else { Some(axis.clone()) };
    Some(vec![shape.iter().enumerate().filter_map(axis).collect()])
}

pub fn top_k(site: &Site) -> Shapes {
    let (shape, count) = (site.data(0)?, Axis::from(site.list("k", 1)?.pop()?));
    let axis = site.axis(-1, shape.len())?;
    site.across([&shape[axis], &count]);
    Some(vec![replaced(shape, axis, count); 2])
}

/// A convolution, whose weight is the input `weight`, or a pool. A pool's indices count through the whole batch.
pub fn window(site: &Site, weight: Option<usize>) -> Shapes {
    let shape @ [batch, channels, sides @ ..] = site.data(0)? else { return None };
    site.across(&shape[1..]);
    let (channels, kernel) = match weight.map(|at| site.parameter(at)) {
        None => (channels.clone(), site.ints("kernel_shape")),
        Some(Some([filters, _, kernel @ ..])) if !site.node.is("ConvTranspose") => {
            (filters.clone(), kernel.iter().map_while(|axis| axis.size.number()).collect())
        }
        Some(Some([_, filters, kernel @ ..])) => {
            let groups = Size::fixed(site.int("group", 1));
            let channels = Size::product([&filters.size, &groups])?.into();
            let side = |(at, axis)| spread(site, at, axis, kernel).unwrap_or(site.some_size(at));
            return Some(vec![
                [batch.clone(), channels].into_iter().chain(sides.iter().enumerate().map(side)).collect(),
            ]);
        }
        Some(_) => (site.some_size(usize::MAX), Vec::new()),
    };
    let [pads, strides, dilations] = ["pads", "strides", "dilations"].map(|name| site.ints(name));
    let (padding, rounds_up) = (site.text("auto_pad"), site.int("ceil_mode", 0) != 0);
    let side = |at: usize, size: &Size| {
        let entry = |list: &[i64], at: usize, default| i128::from(list.get(at).copied().unwrap_or(default));
        let span = (i128::from(*kernel.get(at)?) - 1) * entry(&dilations, at, 1) + 1;
        let stride = Some(entry(&strides, at, 1)).filter(|&stride| stride > 0)?;
        let lost = match padding.starts_with("SAME") {
            true => 1,
            false => span - entry(&pads, at, 0) - entry(&pads, at + sides.len(), 0),
        };
        Some(match size.number().map(|size| i128::from(size) - lost) {
            _ if lost == 1 && stride == 1 => size.clone(),
            Some(rest @ 0..) if !rounds_up || rest % stride == 0 => {
                Size::fixed((rest / stride + 1).try_into().ok()?)
            }
            _ => Size::derived((lost, stride, rounds_up.then_some(site.id)), [size]),
        })
    };
    let sides = sides
        .iter()
        .enumerate()
        .map(|(at, axis)| side(at, &axis.size).map_or(site.some_size(at), Axis::from));
    Some(vec![[batch.clone(), channels].into_iter().chain(sides).collect()])
}

/// What a ConvTranspose makes of a side whose size is a number, unless it works out its own padding.
fn spread(site: &Site, at: usize, side: &Axis, kernel: &[Axis]) -> Option<Axis> {
    (site.ints("output_shape").is_empty() && !site.text("auto_pad").starts_with("SAME")).then_some(())?;
    let entry = |name, at: usize, default| site.ints(name).get(at).copied().unwrap_or(default);
    let reach = |count: &Axis, step| count.size.number()?.checked_sub(1)?.checked_mul(step);
    let gains = [reach(side, entry("strides", at, 1))?, reach(kernel.get(at)?, entry("dilations", at, 1))?];
    let gained = gains.into_iter().chain([entry("output_padding", at, 0)]).try_fold(1, i64::checked_add)?;
    let size = [at, at + kernel.len()]
        .into_iter()
        .try_fold(gained, |size, at| size.checked_sub(entry("pads", at, 0)))?;
    (size > 0).then(|| Axis::fixed(size))
}

pub fn global_pool(site: &Site) -> Shapes {
    let (kept, sides) = site.data(0)?.split_at_checked(2)?;
    site.across(sides);
    site.mixes_if(site.int("channels_last", 0) != 0);
    Some(vec![[kept, &vec![Axis::fixed(1); sides.len()]].concat()])
}

/// Notes that input `at`, if it is given, goes through `batch` along one axis and no other.
fn follows(site: &Site, at: usize, axis: usize, batch: &Axis) -> Option<()> {
    if site.has(at) {
        site.in_step(batch, site.data(at)?.get(axis)?);
        site.across(site.data(at)?.iter().enumerate().filter(|(other, _)| *other != axis).map(|pair| pair.1));
    }
    Some(())
}

pub fn deform_conv(site: &Site) -> Shapes {
    [2, 4].into_iter().try_for_each(|at| follows(site, at, 0, site.data(0)?.first()?))?;
    window(site, Some(1))
}

pub fn grid_sample(site: &Site) -> Shapes {
    let ([batch, channels, ..], [_, sides @ .., _]) = (site.data(0)?, site.data(1)?) else { return None };
    [0, 1].into_iter().try_for_each(|at| follows(site, at, 0, batch))?;
    Some(vec![[&[batch.clone(), channels.clone()], sides].concat()])
}

pub fn roi_align(site: &Site) -> Shapes {
    site.mixes_if(!accept(site, 2, Origin::Numbers, [0]));
    follows(site, 1, 0, site.parameter(2)?.first()?)?;
    let [height, width] = ["output_height", "output_width"].map(|name| Axis::fixed(site.int(name, 1)));
    Some(vec![vec![site.parameter(1)?.first()?.clone(), site.parameter(0)?.get(1)?.clone(), height, width]])
}

pub fn recurrent(site: &Site) -> Shapes {
    let [steps, batch, _] = site.data(0).filter(|_| site.int("layout", 0) == 0)? else { return None };
    [(0, 1), (4, 0), (5, 1), (6, 1)].into_iter().try_for_each(|(at, axis)| follows(site, at, axis, batch))?;
    let [directions, _, hidden] = site.parameter(2)? else { return None };
    let state = vec![directions.clone(), batch.clone(), hidden.clone()];
    Some(vec![[std::slice::from_ref(steps), &state].concat(), state.clone(), state])
}

/// `second` is the input that holds the right operand.
pub fn matmul(site: &Site, second: usize) -> Shapes {
    let ((depth, left), right) = (site.data(0)?.split_last()?, site.data(second)?);
    let (left, rows) = left.split_at(left.len().saturating_sub(1));
    let (right, own_depth, columns) = match right {
        [depth] => (&[][..], depth, None),
        [front @ .., depth, columns] => (front, depth, Some(columns.clone())),
        [] => return None,
    };
    site.across([depth, own_depth]);
    Some(vec![site.broadcast(left, right).into_iter().chain(rows.iter().cloned()).chain(columns).collect()])
}

pub fn gemm(site: &Site) -> Shapes {
    let operand = |at, flag| match site.data(at)? {
        [first, second] => Some(if site.int(flag, 0) == 0 { [first, second] } else { [second, first] }),
        _ => None,
    };
    let ([rows, depth], [own_depth, columns]) = (operand(0, "transA")?, operand(1, "transB")?);
    site.across([depth, own_depth]);
    let shape = vec![rows.clone(), columns.clone()];
    Some(vec![if site.has(2) { site.broadcast(&shape, site.data(2)?) } else { shape }])
}

pub fn einsum(site: &Site) -> Shapes {
    let equation = site.text("equation").replace(' ', "");
    let (terms, result) = equation.split_once("->")?;
    let (mut letters, mut dots) = (HashMap::new(), Vec::new());
    for (at, term) in terms.split(',').enumerate() {
        let (front, back) = term.split_once("...").unwrap_or((term, ""));
        let (first, rest) = site.data(at)?.split_at_checked(front.len())?;
        let (middle, last) = rest.split_at(rest.len().checked_sub(back.len())?);
        dots = site.broadcast(&dots, middle);
        for (letter, axis) in front.bytes().zip(first).chain(back.bytes().zip(last)) {
            let known = letters.entry(letter).or_insert_with(|| axis.clone());
            *known = site.stretched(known, axis);
        }
    }
    let (front, back) = result.split_once("...").unwrap_or((result, ""));
    let [front, back] = [front, back]
        .map(|term| term.bytes().map(|letter| letters.remove(&letter)).collect::<Option<Vec<_>>>());
    let kept = if result.contains("...") { std::mem::take(&mut dots) } else { Vec::new() };
    site.across(letters.values().chain(&dots));
    Some(vec![[front?, kept, back?].concat()])
}

/// One of ORT's fused layers, which works along all but the first axis of `inputs`. Each output has `rank` axes.
pub fn fused(site: &Site, inputs: &[usize], ranks: &[usize]) -> Shapes {
    let batch = site.data(0)?.first()?;
    inputs.iter().try_for_each(|&at| follows(site, at, 0, batch))?;
    let shape = |&rank: &usize| {
        std::iter::once(batch.clone()).chain((1..rank).map(|at| site.some_size(at))).collect()
    };
    Some(ranks.iter().map(shape).collect())
}

pub fn ours(site: &Site, declaration: &Declaration) -> Shapes {
    let op = site.node.parse(declaration.build).ok()?;
    let mut named = Vec::new();
    let mut dim = |axis: &Axis| match axis.size.number().map(usize::try_from) {
        Some(Ok(size)) => Dim::Fixed(size),
        _ => {
            named.push(axis.clone());
            Dim::Named(named.len() - 1)
        }
    };
    let dims = |at| Some(site.parameter(at)?.iter().map(&mut dim).collect());
    let inputs = ops::Shapes((0..site.inputs.len().min(declaration.inputs.len())).map(dims).collect());
    let batched = op.batched_inputs(&inputs);
    let addresses = op.addressing_input();
    if let Some(at) = addresses {
        site.mixes_if(!accept(
            site,
            at,
            Origin::Addresses,
            batched.iter().copied().filter(|&at| site.has(at)),
        ));
    }
    for &at in batched.iter().filter(|_| addresses.is_none()) {
        let is_for_all = site.fact(at).is_some_and(|fact| fact.origin == Origin::Shared)
            && site.parameter(at).and_then(<[Axis]>::first).is_some_and(|axis| axis.size.is_one());
        if at == batched[0] || !is_for_all {
            let batch = site.data(batched[0]).and_then(<[Axis]>::first);
            site.mixes_if(batch.and_then(|batch| follows(site, at, 0, batch)).is_none());
        }
    }
    let axis = |(at, dim)| match dim {
        Dim::Fixed(size) => Axis::fixed(size as i64),
        Dim::Named(index) => named[index].clone(),
        Dim::Unknown if batched.is_empty() && at == 0 => site.count(),
        Dim::Unknown => site.some_size(at),
    };
    let shapes = op.output_shapes(&inputs).into_iter();
    Some(shapes.map_while(|dims| Some(dims?.into_iter().enumerate().map(axis).collect())).collect())
}
