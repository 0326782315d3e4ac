//! NVIDIA's PyramidROIAlign_TRT. A first step places each RoI on its level, and the usual kernel pools it.

use super::{Form, Geometry, OUTPUT, RoiAlign, cpu, cuda};
use crate::cpu::Cpu;
use crate::cuda::{Floats, Gpu, Grid, Ints, Pointer, View, twin};
use crate::ops::standalone::Case;
use crate::ops::{Attributes, Call, Declaration, Dim, Op, Port, Shapes};
use crate::tensor::{DType, HostTensor};
use crate::{Result, ensure};

const ROIS: usize = 0;
const LEVELS: usize = 4;

pub const PYRAMID_PLUGIN: Declaration = Declaration {
    inputs: &[Port::any("rois"), Port::main("p2"), Port::any("p3"), Port::any("p4"), Port::any("p5")],
    outputs: OUTPUT,
    cuda_example: Some(|rng| {
        let case = Case::default().int("pooled_size", 3).ints("image_size", &[64, 96]).int("fpn_scale", 24);
        let case = case.input(HostTensor::random(&[2, 9, 4], 0.0..70.0, rng));
        let map = |level: usize| HostTensor::random(&[2, 11, 16 >> level, 24 >> level], -1.0..1.0, rng);
        (0..LEVELS).map(map).fold(case, Case::input)
    }),
    ..Declaration::new("PyramidROIAlign_TRT", |attributes| Ok(Box::new(Pyramid::parse(attributes)?)))
};

twin! {
    "roi_align.cu": Placement;
    /// Pairs are (height, width).
    #[derive(Clone, Copy)]
    struct Placement {
        image: [f32; 2],
        /// The share of the image above which a RoI leaves the first level. Each next bound is four times
        /// that.
        first_area: f32,
        bins: f32,
        sampling_ratio: f32,
        /// 2 shifts RoIs by half a pixel, and 1 does not. With 0, samples also start at their bin's edge.
        /// With -1 they run from one end of the RoI to the other, on a map that ends at its last pixel's
        /// centre.
        transform: i32,
        is_absolute: bool,
        has_y_first: bool,
        /// Whether a RoI's area includes the pixels at both of its ends.
        counts_ends: bool,
    }
}

twin! {
    "roi_align.cu": Placing;
    struct Placing {
        placement: Placement,
        rois: Floats,
        corners: Pointer<f32>,
        image_indices: Pointer<i32>,
        levels: Pointer<i32>,
        maps: [[f32; 2]; LEVELS],
        count: i32,
        per_image: i32,
    }
}

impl Placement {
    /// A RoI's level, and the corners there whose bins have their samples where the plugin takes them.
    fn place(&self, roi: &[f32], maps: &[[f32; 2]; LEVELS]) -> (usize, [f32; 4]) {
        let ends = [0, 1].map(|axis| {
            let first = if self.has_y_first { axis } else { 1 - axis };
            let unit = if self.is_absolute { self.image[axis] } else { 1.0 };
            // Not `clamp`, which keeps NaN.
            let share = |end: f32| 0f32.max(end.min(unit)) / unit;
            [share(roi[first].min(roi[first + 2])), share(roi[first].max(roi[first + 2]))]
        });
        let side = |axis: usize| {
            ends[axis][1] - ends[axis][0] + if self.counts_ends { self.image[axis].recip() } else { 0.0 }
        };
        let level =
            [1.0, 4.0, 16.0].iter().filter(|&&times| side(0) * side(1) > times * self.first_area).count();
        let [[top, bottom], [left, right]] = [0, 1].map(|axis| {
            let scale = maps[level][axis] - f32::from(self.transform < 0);
            let [start, end] = ends[axis].map(|end| end * scale);
            match self.transform {
                -1 if self.bins == 1.0 => [start; 2],
                -1 => {
                    let half_bin = (end - start) / (self.bins - 1.0) / 2.0;
                    [start - half_bin, end + half_bin]
                }
                0 => {
                    let bin = (end - start) / self.bins;
                    let samples =
                        if self.sampling_ratio > 0.0 { self.sampling_ratio } else { bin.ceil().max(1.0) };
                    [start, end].map(|end| end - bin / samples / 2.0)
                }
                _ => [start, end],
            }
        });
        (level, [left, top, right, bottom])
    }
}

struct Pyramid {
    placement: Placement,
    pooling: RoiAlign,
}

impl Pyramid {
    fn parse(attributes: &Attributes) -> Result<Self> {
        /// The side of the images of NVIDIA's Mask R-CNN sample.
        const SAMPLE_SIDE: usize = 1024;
        let bins = attributes.size("pooled_size", 1, Some(7))?;
        let plain = RoiAlign::new(attributes, [bins; 2], vec![1.0; LEVELS], 0)?;
        let image = attributes.pair("image_size", 1, Some([SAMPLE_SIDE; 2]))?.map(|side| side as f32);
        let scale = attributes.size("fpn_scale", 1, Some(224))? as f32;
        let transform = attributes.int("roi_coords_transform", Some(2))?;
        ensure!(
            (-1..=2).contains(&transform),
            "attribute 'roi_coords_transform' must be -1 to 2, not {transform}"
        );
        let mut placement = Placement {
            image,
            first_area: scale * scale / (image[0] * image[1]) / 4.0,
            bins: bins as f32,
            sampling_ratio: plain.sampling_ratio as f32,
            transform: transform as i32,
            is_absolute: attributes.flag("roi_coords_absolute", true)?,
            has_y_first: attributes.flag("roi_coords_swap", false)?,
            counts_ends: attributes.flag("roi_coords_plusone", false)?,
        };
        if attributes.flag("legacy", false)? {
            placement = Placement {
                first_area: (224.0 / SAMPLE_SIDE as f32).powi(2) / 8.0,
                sampling_ratio: 1.0,
                transform: -1,
                is_absolute: false,
                has_y_first: true,
                counts_ends: false,
                ..placement
            };
        }
        ensure!(
            placement.transform >= 0 || placement.sampling_ratio == 1.0,
            "attribute 'sampling_ratio' must be 1 when 'roi_coords_transform' is -1"
        );
        let (aligned, sampling_ratio) = (placement.transform == 2, placement.sampling_ratio as usize);
        Ok(Self { placement, pooling: RoiAlign { form: Form::Placed, aligned, sampling_ratio, ..plain } })
    }

    /// Also the RoIs of each image, and the maps' sizes.
    fn geometry<Device>(&self, call: &Call<Device>) -> Result<(Geometry, usize, [[f32; 2]; LEVELS])> {
        let ([_, per_image, _], [images, ..]) = (call.dims(ROIS)?, call.dims::<4>(1)?);
        call.expect_shape(ROIS, &[images, per_image, 4], 1)?;
        let geometry = self.pooling.geometry_of_maps(call, images * per_image)?;
        let maps = std::array::from_fn(|level| geometry.levels[level].map(|side| side as f32));
        Ok((geometry, per_image, maps))
    }
}

impl Op for Pyramid {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let [height, width] = self.pooling.bins.map(Dim::Fixed);
        vec![Some(vec![inputs.dim(ROIS, 0), inputs.dim(ROIS, 1), inputs.dim(1, 1), height, width])]
    }

    fn batched_inputs(&self, _: &Shapes) -> &'static [usize] {
        &[ROIS, 1, 2, 3, LEVELS]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (cpu, (geometry, per_image, maps)) = (&call.device, self.geometry(call)?);
        let mut corners = cpu.scratch::<[f32; 4]>(&[geometry.rois])?;
        let (mut images, mut routes) = (cpu.scratch(&[geometry.rois])?, cpu.scratch(&[geometry.rois])?);
        for (index, roi) in call.floats(ROIS)?.chunks_exact(4).enumerate() {
            let (level, placed) = self.placement.place(roi, &maps);
            (corners[index], images[index], routes[index]) =
                (placed, (index / per_image) as i64, level as i64);
        }
        let operands = cpu::Operands {
            rois: corners.as_flattened(),
            levels: &(1..=LEVELS).map(|input| call.floats(input)).collect::<Result<Vec<_>>>()?,
            offset: None,
            images: Some(&images),
            routes: Some(&routes),
        };
        call.fill_floats(0, None, |output| cpu::pool(cpu, &self.pooling, &geometry, &operands, output))
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        let (gpu, (geometry, per_image, maps)) = (&call.device, self.geometry(call)?);
        let count = if geometry.channels == 0 { 0 } else { geometry.rois };
        let placing = Placing {
            placement: self.placement,
            rois: call.floats(ROIS)?,
            corners: gpu.workspace(&[count, 4])?,
            image_indices: gpu.workspace(&[count])?,
            levels: gpu.workspace(&[count])?,
            maps,
            count: count as i32,
            per_image: per_image as i32,
        };
        let rois = cuda::Rois {
            values: placing.corners.into(),
            image_indices: Ints::new(DType::I32, placing.image_indices.address())?,
            routes: Ints::new(DType::I32, placing.levels.address())?,
        };
        // SAFETY: `geometry` checked the shapes, and the lists have an entry for each RoI that is pooled.
        unsafe {
            gpu.launch("roi_align_place", Grid::over(count), &placing)?;
            cuda::pool(&self.pooling, call, geometry, rois)
        }
    }
}
