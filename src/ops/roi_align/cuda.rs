//! Launches kernels/roi_align.cu.

use super::cost::crowded_bin;
use super::{Form, Geometry, LEVELS, MAX_LEVELS, OFFSET, RoiAlign, bad_image};
use crate::Result;
use crate::cuda::{Fault, Floats, Gpu, Grid, Ints, Pointer, twin};
use crate::ops::standalone::Case;
use crate::ops::{Attribute, Call};
use crate::tensor::HostTensor;

twin! {
    "roi_align.cu": Level;
    #[derive(Clone, Copy, Default)]
    struct Level {
        map: Floats,
        height: i32,
        width: i32,
        scale: f32,
    }
}

twin! {
    "roi_align.cu": Pooling;
    struct Pooling {
        rois: Floats,
        offset: Floats,
        output: Floats,
        image_indices: Ints,
        routes: Ints,
        levels: [Level; MAX_LEVELS],
        bad_image: Fault,
        crowded_bin: Fault,
        too_many_points: Fault,
        is_refused: Pointer<i32>,
        most_points: f64,
        level_count: i32,
        roi_count: i32,
        roi_len: i32,
        images: i32,
        channels: i32,
        bins: [i32; 2],
        sampling_ratio: i32,
        turn: f32,
        finest_scale: f32,
        growth: f32,
        gamma: f32,
        least_samples: f32,
        aligned: bool,
        widens: bool,
        takes_max: bool,
        compares_corners: bool,
    }
}

/// RoIs for two levels, of which one hangs over the edge.
pub const UPRIGHT_ROIS: [[f32; 5]; 3] =
    [[1.0, 2.5, 3.0, 9.0, 8.25], [0.0, 1.0, 0.5, 24.0, 17.0], [1.0, 14.5, -5.0, 33.0, 9.5]];
pub const ROTATED_ROIS: [[f32; 6]; 3] =
    [[1.0, 6.0, 5.5, 6.5, 5.25, 0.5], [0.0, 12.5, 9.0, 23.0, 16.5, -1.25], [1.0, 24.0, 2.0, 18.5, 14.5, 2.0]];

/// The attributes of every op of the family, each of which reads its own.
fn example_attributes() -> Case {
    let case = Case::default().float("spatial_scale", 0.5).float("gamma", 0.1).int("finest_scale", 6);
    let case = case.attribute("featmap_strides", Attribute::Floats(vec![2.0, 4.0]));
    ["output_height", "output_width", "pooled_height", "pooled_width"]
        .into_iter()
        .fold(case, |case, name| case.int(name, 3))
}

pub fn example<const LEN: usize>(rng: &mut fastrand::Rng, rois: [[f32; LEN]; 3]) -> Case {
    let map = HostTensor::random(&[2, 11, 10, 14], -1.0..1.0, rng);
    example_attributes().input(map).input(HostTensor::new(&[rois.len(), LEN], rois.as_flattened()))
}

pub fn pyramid_example<const LEN: usize>(rng: &mut fastrand::Rng, rois: [[f32; LEN]; 3]) -> Case {
    let mut case = example(rng, rois);
    case.inputs.reverse();
    case.input(HostTensor::random(&[2, 11, 5, 7], -1.0..1.0, rng))
}

pub fn deformable_example(rng: &mut fastrand::Rng) -> Case {
    example(rng, UPRIGHT_ROIS).input(HostTensor::random(&[3, 2, 3, 3], -1.0..1.0, rng))
}

pub fn indexed_example(rng: &mut fastrand::Rng) -> Case {
    let boxes = UPRIGHT_ROIS.map(|[_, corners @ ..]| corners);
    example(rng, boxes).input(HostTensor::new(&[3], &UPRIGHT_ROIS.map(|roi| roi[0] as i64)))
}

pub fn routed_example(rng: &mut fastrand::Rng) -> Case {
    let mut case = pyramid_example(rng, UPRIGHT_ROIS);
    case.inputs.insert(LEVELS, Some(HostTensor::new(&[3], &[1i64, 0, 2])));
    case.attribute("spatial_scales", Attribute::Floats(vec![0.5, 0.25]))
}

/// The lists that the op's form does not have are null.
pub struct Rois {
    pub values: Floats,
    pub image_indices: Ints,
    pub routes: Ints,
}

/// # Safety
/// `geometry` is the call's, and each of `lists` has an entry for each of its RoIs.
pub unsafe fn pool(op: &RoiAlign, call: &Call<Gpu>, geometry: Geometry, lists: Rois) -> Result<()> {
    let gpu = &call.device;
    let samples_per_point = geometry.samples_per_point();
    let Geometry { rois, images, channels, levels: sizes, has_offset, limit } = geometry;
    let is_adaptive = op.sampling_ratio == 0 && rois * channels > 0;
    let mut levels = [Level::default(); MAX_LEVELS];
    for (level, (size, &scale)) in sizes.iter().zip(&op.scales).enumerate() {
        levels[level] = Level {
            map: call.floats(op.level_input(level))?,
            height: size[0] as i32,
            width: size[1] as i32,
            scale,
        };
    }
    let pooling = Pooling {
        rois: lists.values,
        offset: if has_offset { call.floats(OFFSET)? } else { Floats::default() },
        output: call.output_floats(0, None)?,
        image_indices: lists.image_indices,
        routes: lists.routes,
        levels,
        bad_image: gpu.fault(move |roi| bad_image(roi as usize, images))?,
        crowded_bin: gpu.fault(|roi| crowded_bin(roi as usize))?,
        too_many_points: gpu
            .fault(move |points| limit.refusal(samples_per_point.saturating_mul(points as usize)))?,
        is_refused: if is_adaptive { gpu.workspace(&[1])? } else { Pointer::default() },
        most_points: (limit.most() / samples_per_point.max(1)) as f64,
        level_count: sizes.len() as i32,
        roi_count: rois as i32,
        roi_len: op.roi_len() as i32,
        images: images as i32,
        channels: channels as i32,
        bins: op.bins.map(|side| side as i32),
        sampling_ratio: op.sampling_ratio as i32,
        turn: op.turn.unwrap_or_default(),
        finest_scale: if let Form::Pyramid { finest_scale } = op.form { finest_scale } else { 0.0 },
        growth: op.growth,
        gamma: op.gamma.unwrap_or_default(),
        least_samples: op.least_samples(),
        aligned: op.aligned,
        widens: op.widens(),
        takes_max: op.takes_max,
        compares_corners: op.compares_corners,
    };
    let grid = Grid::channel_runs([rois, channels, op.bins[0] * op.bins[1]]);
    // SAFETY: `geometry` checked the shapes, and the kernel checks each image index and coordinate.
    unsafe {
        gpu.launch("roi_align_count", Grid::blocks(is_adaptive.into()), &pooling)?;
        gpu.launch("roi_align_pool", grid, &pooling)
    }
}
