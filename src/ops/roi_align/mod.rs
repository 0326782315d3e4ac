//! RoIAlign: upright or rotated, on one feature map or a pyramid, and with bins that move.

mod cost;
mod cpu;
mod cuda;
mod private;
mod pyramid_plugin;
mod region;
mod samples;

use super::limits::{Limit, SAMPLES};
use super::shape::map_size;
use super::{Attributes, Call, Declaration, Dim, Op, Port, Shapes};
use crate::cpu::Cpu;
use crate::cuda::{Gpu, Ints};
use crate::{Result, bail, ensure};
pub use private::PRIVATE;

const ONE_MAP: &[Port] = &[Port::main("input"), Port::any("rois")];
const INDEXED: &[Port] = &[Port::main("input"), Port::any("rois"), Port::any("batch_indices")];
const OUTPUT: &[Port] = &[Port::main("output")];

/// ONNX Runtime cannot infer types through a variadic input, so each level has a port.
const PYRAMID: &[Port] = &[
    Port::any("rois"),
    Port::main("level0"),
    Port::any("level1").optional(),
    Port::any("level2").optional(),
    Port::any("level3").optional(),
    Port::any("level4").optional(),
    Port::any("level5").optional(),
    Port::any("level6").optional(),
    Port::any("level7").optional(),
];
const MAX_LEVELS: usize = PYRAMID.len() - 1;

/// Models use 4 at most.
const MAX_SAMPLING_RATIO: i64 = 64;

const OFFSET: usize = 2;
const IMAGES: usize = 2;
const LEVELS: usize = 1;

pub const OPS: &[Declaration] = &[
    Declaration {
        inputs: ONE_MAP,
        outputs: OUTPUT,
        cuda_example: Some(|rng| cuda::example(rng, cuda::UPRIGHT_ROIS)),
        ..Declaration::new("MMCVRoiAlign", |attributes| Ok(Box::new(RoiAlign::parse(attributes)?)))
    },
    Declaration {
        inputs: ONE_MAP,
        outputs: OUTPUT,
        cuda_example: Some(|rng| cuda::example(rng, cuda::ROTATED_ROIS)),
        ..Declaration::new("MMCVRoIAlignRotated", |attributes| Ok(Box::new(RoiAlign::rotated(attributes)?)))
    },
    Declaration {
        inputs: PYRAMID,
        outputs: OUTPUT,
        cuda_example: Some(|rng| cuda::pyramid_example(rng, cuda::UPRIGHT_ROIS)),
        ..Declaration::new("MMCVMultiLevelRoiAlign", RoiAlign::upright_pyramid)
    },
    Declaration {
        inputs: PYRAMID,
        outputs: OUTPUT,
        cuda_example: Some(|rng| cuda::pyramid_example(rng, cuda::ROTATED_ROIS)),
        ..Declaration::new("MMCVMultiLevelRotatedRoiAlign", RoiAlign::rotated_pyramid)
    },
    Declaration {
        inputs: &[Port::main("input"), Port::any("rois"), Port::any("offset").optional()],
        outputs: OUTPUT,
        cuda_example: Some(cuda::deformable_example),
        ..Declaration::new("MMCVDeformRoIPool", RoiAlign::deformable)
    },
    Declaration {
        inputs: INDEXED,
        outputs: OUTPUT,
        cuda_example: Some(cuda::indexed_example),
        ..Declaration::new("ROIAlign_TRT", |attributes| Ok(Box::new(RoiAlign::parse_plugin(attributes)?)))
    },
    pyramid_plugin::PYRAMID_PLUGIN,
];

/// What the inputs are.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    /// A map, and RoIs that begin with their image.
    OneMap,
    /// A map, RoIs, and each one's image.
    Indexed,
    /// RoIs, and maps among which their sizes choose.
    Pyramid { finest_scale: f32 },
    /// RoIs, each one's level, and maps. A RoI whose level has no map gives zeros.
    Routed,
    /// Maps from the second input on. Another kernel gives each RoI's image, level, and corners in that
    /// level's pixels. A RoI is never widened, and its bins have at least one sample.
    Placed,
}

/// Pairs are (height, width).
#[derive(Clone, Debug)]
pub struct RoiAlign {
    pub bins: [usize; 2],
    /// Samples along each side of a bin, or 0 for about one a pixel.
    pub sampling_ratio: usize,
    pub aligned: bool,
    /// Whether even an aligned RoI is at least a pixel on each side.
    always_widens: bool,
    pub takes_max: bool,
    /// Whether a maximum is of each sample's weighted corners, as in ONNX, and not of their sums.
    pub compares_corners: bool,
    /// Present for rotated RoIs: what their angles are multiplied by.
    turn: Option<f32>,
    /// From image units to each level's pixels.
    pub scales: Vec<f32>,
    form: Form,
    /// Enlarges each RoI about its centre, once its level is chosen.
    growth: f32,
    /// Present when an input moves the bins: by this much of the RoI's size for each unit.
    gamma: Option<f32>,
    /// Whether the maps have their channels last. The output never has.
    is_channels_last: bool,
}

/// A call's sizes, checked against each other.
struct Geometry {
    rois: usize,
    images: usize,
    channels: usize,
    levels: Vec<[usize; 2]>,
    has_offset: bool,
    /// On the samples of all RoIs together.
    limit: Limit,
}

impl RoiAlign {
    fn new(attributes: &Attributes, bins: [usize; 2], scales: Vec<f32>, ratio: i64) -> Result<Self> {
        let ratio = attributes.int("sampling_ratio", Some(ratio))?;
        ensure!(
            ratio <= MAX_SAMPLING_RATIO,
            "attribute 'sampling_ratio' is {ratio}, over the limit of {MAX_SAMPLING_RATIO}"
        );
        Ok(Self {
            bins,
            sampling_ratio: ratio.max(0) as usize,
            aligned: true,
            always_widens: false,
            takes_max: false,
            compares_corners: false,
            turn: None,
            scales,
            form: Form::OneMap,
            growth: 1.0,
            gamma: None,
            is_channels_last: attributes.flag("channels_last", false)?,
        })
    }

    /// MMCVRoiAlign's attributes: upright RoIs on one map.
    pub fn parse(attributes: &Attributes) -> Result<Self> {
        let takes_max = match attributes.text("mode", Some("avg"))?.as_str() {
            "avg" => false,
            "max" => true,
            other => bail!("attribute 'mode' must be \"avg\" or \"max\", not {other:?}"),
        };
        let scales = vec![attributes.float("spatial_scale", Some(1.0))?];
        let plain = Self::new(attributes, output_size(attributes, Some(7))?, scales, 0)?;
        Ok(Self { takes_max, aligned: attributes.flag("aligned", true)?, ..plain })
    }

    /// ROIAlign_TRT's attributes, which are ONNX's as numbers.
    pub fn parse_plugin(attributes: &Attributes) -> Result<Self> {
        let takes_max = attributes.choice("mode", &["max", "avg"], Some(1))? == 0;
        let modes = ["output_half_pixel", "half_pixel"];
        let aligned = attributes.choice("coordinate_transformation_mode", &modes, Some(1))? == 1;
        let scales = vec![attributes.float("spatial_scale", Some(1.0))?];
        let plain = Self::new(attributes, output_size(attributes, Some(1))?, scales, 0)?;
        Ok(Self { form: Form::Indexed, takes_max, compares_corners: takes_max, aligned, ..plain })
    }

    fn rotated(attributes: &Attributes) -> Result<Self> {
        let scales = vec![attributes.float("spatial_scale", None)?];
        let plain = Self::new(attributes, output_size(attributes, None)?, scales, 0)?;
        Ok(Self { turn: turn(attributes)?, aligned: attributes.flag("aligned", true)?, ..plain })
    }

    fn deformable(attributes: &Attributes) -> Result<Box<dyn Op>> {
        let bins = [attributes.size("pooled_height", 1, None)?, attributes.size("pooled_width", 1, None)?];
        let plain = Self::new(attributes, bins, vec![attributes.float("spatial_scale", None)?], 0)?;
        Ok(Box::new(Self { gamma: Some(attributes.float("gamma", None)?), ..plain }))
    }

    fn pyramid(attributes: &Attributes) -> Result<Self> {
        let strides = attributes.floats("featmap_strides")?.unwrap_or_default();
        ensure!(
            (1..=MAX_LEVELS).contains(&strides.len()) && strides.iter().all(|&stride| stride > 0.0),
            "attribute 'featmap_strides' must hold 1 to {MAX_LEVELS} positive strides, not {strides:?}"
        );
        let bins @ [height, width] = output_size(attributes, Some(7))?;
        if height != width {
            tracing::warn!(
                "a multi-level RoIAlign node has {height} x {width} outputs. mmdeploy's exporter swaps \
                 output_height and output_width: if the model was trained with {width} x {height}, swap them back"
            );
        }
        let factor = attributes.float("roi_scale_factor", Some(-1.0))?;
        Ok(Self {
            aligned: attributes.flag("aligned", false)?,
            form: Form::Pyramid { finest_scale: attributes.float("finest_scale", Some(56.0))? },
            // mmdetection returns before it rescales, when there is one level.
            growth: if factor > 0.0 && strides.len() > 1 { factor } else { 1.0 },
            ..Self::new(attributes, bins, strides.iter().map(|stride| stride.recip()).collect(), 2)?
        })
    }

    fn upright_pyramid(attributes: &Attributes) -> Result<Box<dyn Op>> {
        let takes_max = match attributes.int("pool_mode", Some(1))? {
            0 => true,
            1 => false,
            other => bail!("attribute 'pool_mode' must be 0 (max) or 1 (avg), not {other}"),
        };
        Ok(Box::new(Self { takes_max, ..Self::pyramid(attributes)? }))
    }

    fn rotated_pyramid(attributes: &Attributes) -> Result<Box<dyn Op>> {
        Ok(Box::new(Self { turn: turn(attributes)?, ..Self::pyramid(attributes)? }))
    }

    fn rois_input(&self) -> usize {
        usize::from(matches!(self.form, Form::OneMap | Form::Indexed))
    }

    fn level_input(&self, level: usize) -> usize {
        match self.form {
            Form::OneMap | Form::Indexed => level,
            Form::Pyramid { .. } | Form::Placed => level + 1,
            Form::Routed => level + 2,
        }
    }

    fn channel_axis(&self) -> usize {
        if self.is_channels_last { 3 } else { 1 }
    }

    fn widens(&self) -> bool {
        self.form != Form::Placed && (self.always_widens || !self.aligned)
    }

    /// Along each side of a bin.
    fn least_samples(&self) -> f32 {
        if self.form == Form::Placed { 1.0 } else { 0.0 }
    }

    /// Values in a RoI.
    fn roi_len(&self) -> usize {
        4 + usize::from(!matches!(self.form, Form::Indexed | Form::Placed)) + usize::from(self.turn.is_some())
    }

    fn geometry<Device>(&self, call: &Call<Device>) -> Result<Geometry> {
        let ([rois, roi_len], first) = (call.dims(self.rois_input())?, self.level_input(0));
        ensure!(
            roi_len == self.roi_len(),
            "{} must have {} values for each RoI",
            call.describe(self.rois_input()),
            self.roi_len()
        );
        match self.form {
            Form::Indexed => call.expect_shape(IMAGES, &[rois], self.rois_input())?,
            Form::Routed => call.expect_shape(LEVELS, &[rois], self.rois_input())?,
            _ => {}
        }
        if first > 0 {
            let maps = (first..first + MAX_LEVELS).filter(|&input| call.optional(input).is_some()).count();
            let strides = self.scales.len();
            ensure!(
                maps == strides,
                "there are {maps} feature maps, but 'featmap_strides' has {strides} values"
            );
        }
        self.geometry_of_maps(call, rois)
    }

    fn geometry_of_maps<Device>(&self, call: &Call<Device>, rois: usize) -> Result<Geometry> {
        let first = self.level_input(0);
        let shape = call.dims::<4>(first)?;
        let (images, channels, down) =
            (shape[0], shape[self.channel_axis()], if self.is_channels_last { 1 } else { 2 });
        let level = |level| {
            let mut own = call.dims::<4>(self.level_input(level))?;
            (own[0], own[self.channel_axis()]) = (images, channels);
            call.expect_shape(self.level_input(level), &own, first)?;
            Ok(map_size(own[down], own[down + 1]))
        };
        let levels = (0..self.scales.len()).map(level).collect::<Result<_>>()?;
        let has_offset =
            self.gamma.is_some() && call.optional(OFFSET).is_some_and(|offset| !offset.is_empty());
        if has_offset {
            call.expect_shape(OFFSET, &[rois, 2, self.bins[0], self.bins[1]], self.rois_input())?;
        }
        let geometry = Geometry { rois, images, channels, levels, has_offset, limit: call.limit(SAMPLES) };
        let in_bin = self.sampling_ratio.pow(2);
        geometry.limit.check(&[rois, self.bins[0], self.bins[1], in_bin, geometry.samples_per_point()])?;
        Ok(geometry)
    }
}

fn output_size(attributes: &Attributes, default: Option<usize>) -> Result<[usize; 2]> {
    Ok([attributes.size("output_height", 1, default)?, attributes.size("output_width", 1, default)?])
}

fn turn(attributes: &Attributes) -> Result<Option<f32>> {
    Ok(Some(if attributes.flag("clockwise", false)? { -1.0 } else { 1.0 }))
}

pub(super) fn bad_image(roi: usize, images: usize) -> String {
    format!("the image index of RoI {roi} is outside the batch of {images}")
}

impl Op for RoiAlign {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let [height, width] = self.bins.map(Dim::Fixed);
        vec![Some(vec![
            inputs.dim(self.rois_input(), 0),
            inputs.dim(self.level_input(0), self.channel_axis()),
            height,
            width,
        ])]
    }

    fn batched_inputs(&self, _: &Shapes) -> &'static [usize] {
        match self.form {
            Form::OneMap => &[0],
            Form::Pyramid { .. } => &[1, 2, 3, 4, 5, 6, 7, MAX_LEVELS],
            Form::Indexed | Form::Routed | Form::Placed => &[],
        }
    }

    fn addressing_input(&self) -> Option<usize> {
        matches!(self.form, Form::OneMap | Form::Pyramid { .. }).then(|| self.rois_input())
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let geometry = self.geometry(call)?;
        let levels = (0..self.scales.len()).map(|level| call.floats(self.level_input(level)));
        let offset = geometry.has_offset.then(|| call.floats(OFFSET)).transpose()?;
        let ints_of = |form, input| (self.form == form).then(|| call.ints(input)).transpose();
        let (images, routes) = (ints_of(Form::Indexed, IMAGES)?, ints_of(Form::Routed, LEVELS)?);
        let operands = cpu::Operands {
            rois: &call.floats(self.rois_input())?,
            levels: &levels.collect::<Result<Vec<_>>>()?,
            offset: offset.as_deref(),
            images: images.as_deref(),
            routes: routes.as_deref(),
        };
        call.fill_floats(0, None, |output| cpu::pool(&call.device, self, &geometry, &operands, output))
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        ensure!(!self.is_channels_last, "attribute 'channels_last' is only for the CPU");
        let geometry = self.geometry(call)?;
        let ints_of = |form, input| if self.form == form { call.ints(input) } else { Ok(Ints::default()) };
        let rois = cuda::Rois {
            values: call.floats(self.rois_input())?,
            image_indices: ints_of(Form::Indexed, IMAGES)?,
            routes: ints_of(Form::Routed, LEVELS)?,
        };
        // SAFETY: `geometry` checked the shapes.
        unsafe { cuda::pool(self, call, geometry, rois) }
    }
}
