//! Follows rows' own numbers, with which RoIs name their image and in-place assignments their place.

use super::fact::{Axis, Origin, is_wide};
use super::moves::cuts;
use super::site::Site;
use super::size::Size;

/// The origin of an output that is made from rows' numbers, and keeps or drops them in a known way.
pub fn origin(site: &Site, shape: &[Axis]) -> Option<Origin> {
    let (op, first) = (site.node.is_standard().then_some(site.node.op.as_str())?, site.fact(0)?);
    if op == "Range" {
        return is_plain_batch(shape.first()?).then_some(Origin::Numbers);
    }
    let last = first.shape.as_ref()?.len().checked_sub(1)?;
    let columns = &first.shape.as_ref()?[last];
    let is_exact = site.named_type("to").is_some_and(is_wide);
    let origin = match (&first.origin, op) {
        (Origin::Numbers | Origin::Addresses, "Cast") if is_exact => first.origin.clone(),
        (
            Origin::Numbers,
            "Expand" | "Flatten" | "Identity" | "Reshape" | "Squeeze" | "Tile" | "Unsqueeze",
        ) => Origin::Numbers,
        (Origin::Numbers, "Concat") if columns.size.is_one() && site.axis(0, last + 1)? == last => {
            Origin::Addresses
        }
        (Origin::Addresses, "Flatten" | "Identity" | "Reshape") if shape.last() == Some(columns) => {
            Origin::Addresses
        }
        (Origin::Addresses, "Slice") => {
            let [(axis, bounds)] = &cuts(site, last + 1)?[..] else { return None };
            match bounds.each_ref().map(Size::number) {
                _ if *axis != last => Origin::Addresses,
                [Some(1..), _, Some(1..)] => Origin::Rows,
                [Some(0), Some(1), Some(1..)] => Origin::Numbers,
                _ => return None,
            }
        }
        _ => return None,
    };
    site.trust(0);
    (site.origin(Some(shape))? == Origin::Rows).then_some(origin)
}

/// Whether each row has one place along the axis, which its number then names.
fn is_plain_batch(axis: &Axis) -> bool {
    axis.size.per_row().is_some_and(|each| each.is_one())
}

/// Accepts the inputs `tables`, and input `at`, if that holds `origin` and so reads or writes only its own rows of them.
pub fn accept(site: &Site, at: usize, origin: Origin, tables: impl IntoIterator<Item = usize>) -> bool {
    let is_table = |at: usize| site.data(at).and_then(<[Axis]>::first).is_some_and(is_plain_batch);
    let fits = site.fact(at).is_some_and(|fact| fact.origin == origin) && tables.into_iter().all(is_table);
    if fits {
        site.trust(at);
    }
    fits
}
