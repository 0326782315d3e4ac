//! Rules for the ops that pick, repeat or rearrange elements.

use super::addresses::accept;
use super::contents::{calculate, slice_indices};
use super::fact::{Axis, Origin, position};
use super::site::{Shapes, Site};
use super::size::{Dependence, Size};

pub fn permutation(site: &Site, rank: usize) -> Option<Vec<usize>> {
    let order = site.ints("perm");
    if order.is_empty() {
        return Some((0..rank).rev().collect());
    }
    let order: Vec<_> = order.into_iter().map(|axis| position(axis, rank)).collect::<Option<_>>()?;
    (order.len() == rank && (0..rank).all(|axis| order.contains(&axis))).then_some(order)
}

pub fn transpose(site: &Site) -> Shapes {
    let shape = site.data(0)?;
    Some(vec![permutation(site, shape.len())?.into_iter().map(|axis| shape[axis].clone()).collect()])
}

pub fn concat(site: &Site) -> Shapes {
    let mut shape = site.data(0)?.to_vec();
    let along = site.axis(0, shape.len())?;
    for at in 1..site.inputs.len() {
        let part = site.data(at).filter(|part| part.len() == shape.len())?;
        site.across([&shape[along], &part[along]]);
        for (axis, (own, other)) in shape.iter_mut().zip(part).enumerate() {
            *own = match axis == along {
                true => calculate("Add", &own.size, &other.size).into(),
                false => site.in_step(own, other),
            };
        }
    }
    Some(vec![shape])
}

pub fn split(site: &Site) -> Shapes {
    let (shape, sizes, parts) = (site.data(0)?, site.list("split", 1)?, site.node.outputs.len());
    let along = site.axis(0, shape.len())?;
    site.across([&shape[along]]);
    site.mixes_if(sizes.iter().any(|size| size.dependence() > Dependence::Nothing));
    let whole = &shape[along].size;
    let even = whole.clone().over(&Size::fixed(parts as i64));
    let part = |at: usize| {
        let size = sizes.get(at).or(even.as_ref()).cloned();
        replaced(shape, along, size.unwrap_or_else(|| Size::derived(("part", at, parts), [whole])).into())
    };
    Some((0..parts).map(part).collect())
}

/// The axis, and then the start, end and step, of each cut.
pub fn cuts(site: &Site, rank: usize) -> Option<Vec<(usize, [Size; 3])>> {
    let (starts, ends) = (site.list("starts", 1)?, site.list("ends", 2)?);
    let (axes, steps) = (site.axes(3, rank)?, site.list("steps", 4)?);
    let cut = |(at, (start, end))| {
        let axis = Some(axes.get(at).copied().unwrap_or(at)).filter(|&axis| axis < rank)?;
        Some((axis, [start, end, steps.get(at).cloned().unwrap_or(Size::fixed(1))]))
    };
    starts.into_iter().zip(ends).enumerate().map(cut).collect()
}

pub fn slice(site: &Site) -> Shapes {
    let mut shape = site.data(0)?.to_vec();
    for (axis, bounds @ [start, end, step]) in &cuts(site, shape.len())? {
        let own = &mut shape[*axis];
        let reaches_end = *end == own.size || end.number().is_some_and(|end| end >= i32::MAX.into());
        if !(start.number() == Some(0) && step.is_one() && reaches_end) {
            site.across([&*own]);
            *own = match slice_indices(&own.size, bounds) {
                Some(indices) => Axis::fixed(indices.len() as i64),
                None => Size::derived("slice", [&own.size, start, end, step]).into(),
            };
        }
    }
    Some(vec![shape])
}

pub fn pad(site: &Site) -> Shapes {
    let (mut shape, pads) = (site.data(0)?.to_vec(), site.list("pads", 1)?);
    let mut axes = site.axes(3, shape.len())?;
    if axes.is_empty() {
        axes.extend(0..shape.len());
    }
    (pads.len() == 2 * axes.len()).then_some(())?;
    for (at, &axis) in axes.iter().enumerate() {
        let (front, back) = (&pads[at], &pads[at + axes.len()]);
        if [front, back].iter().any(|pad| pad.number() != Some(0)) {
            site.across([&shape[axis], &front.clone().into(), &back.clone().into()]);
            shape[axis] = calculate("Add", &shape[axis].size, &calculate("Add", front, back)).into();
        }
    }
    Some(vec![shape])
}

pub fn gather(site: &Site) -> Shapes {
    let (data, indices) = (site.data(0)?, site.data(1)?);
    let axis = site.axis(0, data.len())?;
    site.across([&data[axis]]);
    Some(vec![[&data[..axis], indices, &data[axis + 1..]].concat()])
}

pub fn gather_elements(site: &Site) -> Shapes {
    let (data, indices) = (site.data(0)?, site.data(1)?);
    let along = site.axis(0, data.len())?;
    site.across([&data[along]]);
    // The indices may be shorter than the data along any axis.
    let others = data.iter().zip(indices).enumerate().filter(|(axis, _)| *axis != along);
    others.filter(|(_, (own, other))| own != other).for_each(|(_, (own, other))| site.across([own, other]));
    Some(vec![indices.to_vec()])
}

pub fn gather_nd(site: &Site) -> Shapes {
    let (data, (depth, places)) = (site.data(0)?, site.data(1)?.split_last()?);
    let leading = usize::try_from(site.int("batch_dims", 0)).ok()?;
    let (picked, rest) = data.get(leading..)?.split_at_checked(depth.size.number()?.try_into().ok()?)?;
    let is_own = leading == 0 && accept(site, 1, Origin::Addresses, [0]);
    site.across(picked.iter().skip(is_own.into()));
    data.iter().zip(places).take(leading).for_each(|(own, other)| _ = site.in_step(own, other));
    Some(vec![[places, rest].concat()])
}

pub fn scatter_nd(site: &Site) -> Shapes {
    let (places, updates) = (site.parameter(1).and_then(<[Axis]>::split_last), site.data(2));
    match places.zip(updates).filter(|_| accept(site, 1, Origin::Addresses, [0])) {
        Some(((_, places), updates)) => {
            places.iter().zip(updates).for_each(|(own, other)| _ = site.in_step(own, other))
        }
        None => site.mixes_if(true),
    }
    Some(vec![site.parameter(0)?.to_vec()])
}

pub fn scatter_elements(site: &Site) -> Shapes {
    let [data, indices, updates] = [0, 1, 2].map(|at| site.data(at));
    site.mixes_if(indices != updates);
    site.across([indices?.get(site.axis(0, data?.len())?)?]);
    gather_elements(site).and(Some(vec![data?.to_vec()]))
}

fn described(site: &Site, at: usize) -> Option<Vec<Axis>> {
    Some(site.sizes(at)?.iter().cloned().map(Axis::from).collect())
}

pub fn fill(site: &Site) -> Shapes {
    Some(vec![described(site, 0)?])
}

pub fn expand(site: &Site) -> Shapes {
    Some(vec![site.broadcast(site.data(0)?, &described(site, 1)?)])
}

pub fn tile(site: &Site) -> Shapes {
    let (shape, repeats) = (site.data(0)?, site.sizes(1)?);
    let axis = |(axis, repeats): (&Axis, &Size)| {
        let laps = if axis.holds_batch() { Size::product([&axis.laps, repeats])? } else { Size::fixed(1) };
        Some(Axis { size: calculate("Mul", &axis.size, repeats), laps })
    };
    (shape.len() == repeats.len()).then_some(())?;
    Some(vec![shape.iter().zip(repeats).map(axis).collect::<Option<_>>()?])
}

pub fn range(site: &Site) -> Shapes {
    let ([start], [limit], [step]) = (site.sizes(0)?, site.sizes(1)?, site.sizes(2)?) else { return None };
    let is_count = start.number() == Some(0) && step.is_one() && site.fact(1)?.is_whole();
    // Each row would get another number.
    site.mixes_if(true);
    let steps = || Some((limit.real()? - start.real()?) / step.real()?).filter(|steps| steps.is_finite());
    let count = match steps() {
        Some(steps) => Size::fixed(steps.ceil().max(0.0) as i64),
        None if is_count => limit.clone(),
        None => Size::derived("range", [start, limit, step]),
    };
    Some(vec![vec![count.into()]])
}

pub fn one_hot(site: &Site) -> Shapes {
    let (mut shape, depth) = (site.data(0)?.to_vec(), Axis::from(site.sizes(1)?.first()?.clone()));
    site.across([&depth]);
    shape.insert(site.axis(-1, shape.len() + 1)?, depth);
    Some(vec![shape])
}

pub fn resize(site: &Site) -> Shapes {
    let mut shape = site.data(0)?.to_vec();
    site.mixes_if(site.text("coordinate_transformation_mode") == "tf_crop_and_resize");
    matches!(site.text("keep_aspect_ratio_policy").as_str(), "" | "stretch").then_some(())?;
    let sizes = if site.has(3) { site.sizes(3)? } else { &[] };
    let scales = if sizes.is_empty() {
        site.list("scales", if site.graph.opset() < 11 { 1 } else { 2 })?
    } else {
        vec![]
    };
    let mut axes = site.axes(usize::MAX, shape.len())?;
    if axes.is_empty() {
        axes.extend(0..shape.len());
    }
    for (at, axis) in axes.into_iter().enumerate() {
        let old = &shape[axis];
        let size = match sizes.get(at) {
            Some(size) => size.clone(),
            None if scales.get(at)?.number().is_some() => calculate("Mul", &old.size, &scales[at]),
            None => Size::derived("scale", [&old.size, &scales[at]]),
        };
        if size != old.size {
            site.across([old, &size.clone().into()]);
            shape[axis] = size.into();
        }
    }
    Some(vec![shape])
}

/// DepthToSpace and SpaceToDepth.
pub fn shuffle_pixels(site: &Site) -> Shapes {
    let [batch, rest @ ..]: &[Axis; 4] = site.data(0)?.try_into().ok()?;
    site.across(rest);
    let side = Size::fixed(site.int("blocksize", 1));
    let (depth, space) = if site.node.is("DepthToSpace") { ("Div", "Mul") } else { ("Mul", "Div") };
    let channels = calculate(depth, &rest[0].size, &calculate("Mul", &side, &side));
    let [height, width] = [1, 2].map(|axis| calculate(space, &rest[axis].size, &side).into());
    Some(vec![vec![batch.clone(), channels.into(), height, width]])
}

pub fn replaced(shape: &[Axis], at: usize, axis: Axis) -> Vec<Axis> {
    [&shape[..at], &[axis], &shape[at + 1..]].concat()
}
