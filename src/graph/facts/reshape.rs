//! Where a batch ends up when the same elements get another shape.

use super::fact::{Axis, position, product};
use super::site::{Shapes, Site};
use super::size::{Dependence, Size};

pub fn reshape(site: &Site) -> Shapes {
    let (old, sizes) = (site.data(0), site.sizes(1)?);
    let copies_zeros = site.int("allowzero", 0) == 0;
    let is_axis = |size: &Size| old.into_iter().flatten().any(|axis| axis.size == *size);
    let size = |(at, size): (usize, &Size)| match size.number() {
        Some(0) if copies_zeros => Some(old?.get(at)?.size.clone().into()),
        // What a tensor holds may turn out to be 0 or -1.
        _ if size.dependence() == Dependence::Data && !size.is_count() && !is_axis(size) => {
            Some(Size::derived((site.id, at), [size]).into())
        }
        _ => Some(Axis::from(size.clone())),
    };
    let mut new: Vec<_> = sizes.iter().enumerate().map(size).collect::<Option<_>>()?;
    if let Some(open) = new.iter().position(|axis| axis.size.number() == Some(-1)) {
        new[open] = Axis::fixed(1);
        new[open] = match old {
            Some(old) => quotient(site, product(old), &product(&new)).into(),
            None => Size::derived("open", [&site.count().size]).into(),
        };
    }
    Some(vec![regroup(site, old.unwrap_or_default(), new)])
}

fn quotient(site: &Site, total: Size, rest: &Size) -> Size {
    if let Some(exact) = total.clone().over(rest) {
        return exact;
    }
    match (total.per_row(), rest.per_row()) {
        (Some(total), Some(rest)) => Size::derived("quotient", [&total, &rest]),
        // A row may not divide evenly where a whole batch does.
        (Some(each), None) if each.number().and(rest.number()).is_none() => {
            let share = Size::derived("quotient", [&each, rest]);
            site.assumed_whole.set(Some(share.clone()));
            let batch = total.clone().over(&each);
            batch.and_then(|batch| Size::product([&batch, &share])).unwrap_or(total)
        }
        _ => Size::derived("quotient", [&total, rest]),
    }
}

pub fn flatten(site: &Site) -> Shapes {
    let old = site.data(0)?;
    let axis = site.int("axis", 1);
    let (front, back) = old.split_at(position(axis, old.len() + usize::from(axis >= 0))?);
    Some(vec![regroup(site, old, vec![product(front).into(), product(back).into()])])
}

/// Gives the axis of `new` that holds the batch its laps, unless the rows do not line up with it.
fn regroup(site: &Site, old: &[Axis], mut new: Vec<Axis>) -> Vec<Axis> {
    let laps = |from: usize, to: usize| {
        let (own, each) = (&old[from].laps, new[to].size.per_row()?);
        // In memory, so many runs through the batch, of so many elements for each row.
        let runs = Size::product([&product(&old[..from]), own])?;
        let by_front = runs.over(&product(&new[..to])).filter(|laps| each.clone().over(laps).is_some());
        by_front.or_else(|| {
            let elements = product(&old[from..]).per_row()?.over(own)?;
            each.over(&elements.over(&product(&new[to + 1..]))?)
        })
    };
    let places = old.iter().position(Axis::holds_batch).zip(new.iter().position(Axis::holds_batch));
    match places.and_then(|(from, to)| Some((to, laps(from, to)?))) {
        Some((to, laps)) => new[to].laps = laps,
        None => site.mixes_if(true),
    }
    new
}

pub fn squeeze(site: &Site) -> Shapes {
    let shape = site.data(0)?;
    let mut axes = site.axes(1, shape.len())?;
    if axes.is_empty() {
        let sizes = super::fact::numbers(shape)?;
        axes = (0..sizes.len()).filter(|&axis| sizes[axis] == 1).collect();
    }
    let kept = shape.iter().enumerate().filter(|(at, _)| !axes.contains(at));
    Some(vec![kept.map(|(_, axis)| axis.clone()).collect()])
}

pub fn unsqueeze(site: &Site) -> Shapes {
    let shape = site.data(0)?;
    let rank = shape.len() + site.list("axes", 1)?.len();
    let (axes, mut old) = (site.axes(1, rank)?, shape.iter().cloned());
    let axis = |at| if axes.contains(&at) { Some(Axis::fixed(1)) } else { old.next() };
    Some(vec![(0..rank.min(super::fact::LONGEST + 1)).map(axis).collect::<Option<_>>()?])
}
