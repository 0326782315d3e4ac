//! Optimisation profiles as the provider spells them: `a:1x3,b:2`, with a name repeated for each further profile.

use std::collections::BTreeMap;

pub const PROFILE_KEYS: [&str; 3] =
    ["trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_profile_max_shapes"];
/// No name that holds one of these can be written.
pub const SEPARATORS: [char; 2] = [':', ','];

/// The least, the usual and the largest: of a value's shape, or of its elements if it describes a shape.
pub type Range = [Vec<i64>; 3];

/// For each value, its range in each profile.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profiles(pub BTreeMap<String, Vec<Range>>);

impl Profiles {
    /// `None` if the lists are malformed or do not match, in which case the provider warns and ignores them.
    pub fn parse(lists: [&str; 3]) -> Option<Self> {
        let mut values = BTreeMap::<_, [Vec<Vec<i64>>; 3]>::new();
        for (point, list) in lists.into_iter().enumerate() {
            for entry in list.split_terminator(',') {
                let (name, sizes) = entry.split_once(':')?;
                let sizes = sizes.split('x').map(|size| size.trim().parse().ok()).collect::<Option<_>>()?;
                values.entry(name.to_owned()).or_default()[point].push(sizes);
            }
        }
        let count = values.values().next()?[0].len();
        values.values().flatten().all(|shapes| shapes.len() == count).then_some(())?;
        let ranges = |points: [Vec<Vec<i64>>; 3]| {
            (0..count).map(|profile| points.each_ref().map(|shapes| shapes[profile].clone())).collect()
        };
        Some(Self(values.into_iter().map(|(name, points)| (name, ranges(points))).collect()))
    }

    pub fn count(&self) -> usize {
        self.0.values().next().map_or(0, Vec::len)
    }

    pub fn lists(&self) -> [String; 3] {
        std::array::from_fn(|point| {
            let entry = |name: &str, range: &Range| {
                format!("{name}:{}", range[point].iter().map(i64::to_string).collect::<Vec<_>>().join("x"))
            };
            let entries =
                self.0.iter().flat_map(|(name, ranges)| ranges.iter().map(move |range| entry(name, range)));
            entries.collect::<Vec<_>>().join(",")
        })
    }
}
