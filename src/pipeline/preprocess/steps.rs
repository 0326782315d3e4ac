//! The transforms that pipeline.json may list, each with the arithmetic of the Python that trained the model.

use super::Plan;
use crate::pipeline::params::{Params, Repeated, setting};
use crate::pipeline::picture::{Filter, Size};
use crate::settings::Settings;
use crate::{Result, bail, ensure};

pub type Step = Box<dyn Fn(&mut Plan) -> Result<()> + Send + Sync>;
type Reader = fn(Params, &Overrides) -> Result<Step>;

const STEPS: [(&str, Reader); 14] = [
    ("BottomupResize", bottom_up_resize),
    ("CenterCrop", center_crop),
    ("EfficientNetCenterCrop", efficient_net_crop),
    ("FixShapeResize", fixed_resize),
    ("LetterResize", letter_resize),
    ("Pad", pad),
    ("PadToWidth", pad_to_width),
    ("RescaleToHeight", rescale_to_height),
    ("Resize", resize),
    ("ResizeOCR", resize_ocr),
    ("ShortScaleAspectJitter", short_scale),
    ("TopDownAffine", top_down_affine),
    ("TopDownGetBboxCenterScale", widen_box),
    ("YOLOv5KeepRatioResize", yolo_resize),
];
const BLACK: [f32; 3] = [0.0; 3];

/// What the exporter loses and parameters put back, and what a step must know of those before it.
pub struct Overrides {
    interpolation: Option<String>,
    backend: Option<String>,
    keeps_ratio: Option<bool>,
    box_padding: Option<f64>,
    pad_value: Option<f32>,
    restores_yolo_resize: bool,
    follows_steps: bool,
    pub is_normalized: bool,
}

impl Overrides {
    pub fn read(settings: &mut Settings) -> Result<Self> {
        Ok(Self {
            interpolation: setting(settings, "interpolation")?,
            backend: setting(settings, "resize_backend")?,
            keeps_ratio: settings.flag("keep_ratio")?,
            box_padding: setting(settings, "box_padding")?,
            pad_value: setting(settings, "pad_value")?,
            restores_yolo_resize: settings.flag("yolo_resize")?.unwrap_or(true),
            follows_steps: false,
            is_normalized: false,
        })
    }

    fn filter(&self, params: Params, default: &str) -> Result<Filter> {
        let choose = |set: &Option<String>, key, default: &str| {
            set.clone().map_or_else(|| params.or(key, default.to_owned()), Ok)
        };
        Filter::named(
            &choose(&self.interpolation, "interpolation", default)?,
            &choose(&self.backend, "backend", "cv2")?,
        )
    }
}

pub fn read(name: &str, params: Params, overrides: &mut Overrides) -> Result<Step> {
    let Some((_, reader)) = STEPS.iter().find(|(own, _)| *own == name) else {
        bail!("rustops has no such step. It has Normalize, {}", STEPS.map(|(name, _)| name).join(", "));
    };
    ensure!(name == "Pad" || !overrides.is_normalized, "only Pad can follow Normalize");
    reader(params, overrides).inspect(|_| overrides.follows_steps = true)
}

fn step(apply: impl Fn(&mut Plan) -> Result<()> + Send + Sync + 'static) -> Result<Step> {
    Ok(Box::new(apply))
}

fn floats(size: Size) -> [f64; 2] {
    size.map(|side| side as f64)
}

/// The largest scale at which the long side fits the longer limit, and the short side the shorter.
fn fitting_scale([width, height]: [f64; 2], [one, other]: [f64; 2]) -> f64 {
    (one.max(other) / width.max(height)).min(one.min(other) / width.min(height))
}

/// `pad_val` is a number, one for each channel, or either under `img`.
fn fill(params: Params) -> Result<[f32; 3]> {
    let (params, key) = if params.0["pad_val"].is_object() {
        (Params(&params.0["pad_val"]), "img")
    } else {
        (params, "pad_val")
    };
    Ok(params.or(key, Repeated(BLACK))?.0)
}

fn resize(params: Params, overrides: &Overrides) -> Result<Step> {
    let filter = overrides.filter(params, "bilinear")?;
    if let Ok([length @ 1..=0xffff, -1]) = params.need::<[i32; 2]>("size") {
        let edge: fn([f64; 2]) -> f64 = match &*params.or("edge", "short".to_owned())? {
            "short" => |[width, height]| width.min(height),
            "long" => |[width, height]| width.max(height),
            "width" => |[width, _]| width,
            "height" => |[_, height]| height,
            other => bail!("'edge' cannot be '{other}'"),
        };
        let length = f64::from(length);
        return step(move |plan| {
            plan.resize(plan.sides().map(|side| length * side / edge(plan.sides())), filter)
        });
    }
    let size = floats(params.size("size")?);
    if !overrides.keeps_ratio.map_or_else(|| params.or("keep_ratio", false), Ok)? {
        return step(move |plan| plan.resize(size, filter));
    }
    step(move |plan| {
        let scale = fitting_scale(plan.sides(), size);
        plan.resize(plan.sides().map(|side| side * scale + 0.5), filter)
    })
}

fn fixed_resize(params: Params, overrides: &Overrides) -> Result<Step> {
    let size = [params.needed_length("width")?, params.needed_length("height")?];
    let (filter, fill) = (overrides.filter(params, "bilinear")?, fill(params)?);
    let keeps_ratio = overrides.keeps_ratio.map_or_else(|| params.or("keep_ratio", false), Ok)?;
    step(move |plan| {
        let ([width, height], wanted) = (plan.sides(), floats(size));
        let scale = (wanted[0] / width).min(wanted[1] / height);
        plan.resize(if keeps_ratio { plan.sides().map(|side| side * scale + 0.5) } else { wanted }, filter)?;
        plan.window([0, 0], size, fill)
    })
}

fn yolo_resize(params: Params, _: &Overrides) -> Result<Step> {
    let size = floats(params.size("scale")?);
    step(move |plan| {
        let scale = fitting_scale(plan.sides(), size);
        let filter = if scale < 1.0 { Filter::Area } else { Filter::Bilinear };
        plan.resize(plan.sides().map(|side| side * scale), filter)
    })
}

fn letter_resize(params: Params, overrides: &Overrides) -> Result<Step> {
    let (size, filter, fill) = (params.size("scale")?, overrides.filter(params, "bilinear")?, fill(params)?);
    let (may_grow, pads_least) = (params.or("allow_scale_up", true)?, params.or("use_mini_pad", false)?);
    let stretches = params.or("stretch_only", false)? && !pads_least;
    let halves_offset = params.or("half_pad_param", false)?;
    // The exporter leaves out the step before, without which small pictures are never enlarged.
    let lacks_resize = overrides.restores_yolo_resize && !overrides.follows_steps && !may_grow;
    let before = lacks_resize.then(|| yolo_resize(params, overrides)).transpose()?;
    step(move |plan| {
        before.as_ref().map(|step| step(plan)).transpose()?;
        let ([width, height], wanted) = (plan.sides(), floats(size));
        let scale = (wanted[0] / width).min(wanted[1] / height).min(if may_grow { f64::MAX } else { 1.0 });
        let fitted = plan.sides().map(|side| (side * scale).round_ties_even());
        plan.resize(if stretches { wanted } else { fitted }, filter)?;
        let own = plan.size();
        let slack = [0, 1]
            .map(|axis| size[axis].saturating_sub(own[axis]) % if pads_least { 32 } else { usize::MAX });
        plan.window(
            slack.map(|slack| -(slack as isize / 2)),
            [0, 1].map(|axis| own[axis] + slack[axis]),
            fill,
        )?;
        for (offset, slack) in plan.mapping.offset.iter_mut().zip(slack).filter(|_| halves_offset) {
            *offset += (slack % 2) as f64 / 2.0;
        }
        Ok(())
    })
}

fn pad(params: Params, overrides: &Overrides) -> Result<Step> {
    let mode = params.or("padding_mode", "constant".to_owned())?;
    ensure!(mode == "constant", "padding_mode '{mode}' is not supported");
    let is_normalized = overrides.is_normalized;
    let fill =
        overrides.pad_value.filter(|_| is_normalized).map_or_else(|| fill(params), |value| Ok([value; 3]))?;
    let least = if params.0["size"].is_null() { [1, 1] } else { params.size("size")? };
    let (is_square, divisor) =
        (params.or("pad_to_square", false)?, params.length("size_divisor")?.unwrap_or(1));
    // CenterNet's.
    let (bits, extra) = (params.length("logical_or_val")?, usize::from(params.or::<u16>("add_pix_val", 0)?));
    step(move |plan| {
        let own = plan.size();
        let square = if is_square { own[0].max(own[1]) } else { 1 };
        let size = match bits {
            Some(bits) => own.map(|side| (side | bits) + extra),
            None => [0, 1].map(|axis| own[axis].max(least[axis]).max(square).next_multiple_of(divisor)),
        };
        let corner = [0, 1].map(|axis| if bits.is_some() { size[axis] / 2 - own[axis] / 2 } else { 0 });
        match is_normalized {
            true => plan.add_margin(corner, size, fill),
            false => plan.window(corner.map(|start| -(start as isize)), size, fill),
        }
    })
}

/// Where a stretch of `length` starts in the middle of `side`.
fn middle(side: f64, length: f64) -> f64 {
    ((side - length) / 2.0).round_ties_even().max(0.0)
}

fn center_crop(params: Params, _: &Overrides) -> Result<Step> {
    let size = params.size("crop_size")?;
    step(move |plan| {
        let corner = [0, 1].map(|axis| middle(plan.sides()[axis], size[axis] as f64) as isize);
        plan.window(corner, [0, 1].map(|axis| size[axis].min(plan.size()[axis])), BLACK)
    })
}

fn efficient_net_crop(params: Params, overrides: &Overrides) -> Result<Step> {
    let (side, padding) = (params.needed_length("crop_size")? as f64, params.or::<u16>("crop_padding", 32)?);
    let filter = overrides.filter(params, "bicubic")?;
    step(move |plan| {
        let sides = plan.sides();
        let length = side / (side + f64::from(padding)) * sides[0].min(sides[1]);
        let corner = sides.map(|side| middle(side, length) as isize);
        plan.window(corner, [(length as usize).max(1); 2], BLACK)?;
        plan.resize([side; 2], filter)
    })
}

fn short_scale(params: Params, overrides: &Overrides) -> Result<Step> {
    for key in ["ratio_range", "aspect_ratio_range"] {
        ensure!(params.or(key, [1.0; 2])? == [1.0; 2], "'{key}' is random, and so is for training only");
    }
    let [short, divisor] =
        [params.length("short_size")?.unwrap_or(736), params.length("scale_divisor")?.unwrap_or(1)];
    let filter = overrides.filter(params, "bilinear")?;
    step(move |plan| {
        let scale = short as f64 / plan.sides()[0].min(plan.sides()[1]);
        let size =
            plan.sides().map(|side| ((side * scale).round_ties_even() as usize).next_multiple_of(divisor));
        plan.resize(floats(size), filter)
    })
}

/// The limits on the width of a line of text.
struct LineSize {
    height: f64,
    least: f64,
    most: Option<usize>,
}

impl LineSize {
    fn read(params: Params) -> Result<Self> {
        let least = params.length("min_width")?.unwrap_or(1) as f64;
        Ok(Self { height: params.needed_length("height")? as f64, least, most: params.length("max_width")? })
    }

    fn natural_width(&self, plan: &Plan) -> f64 {
        (self.height / plan.sides()[1] * plan.sides()[0]).ceil()
    }

    fn clamp(&self, width: f64) -> f64 {
        width.max(self.least).min(self.most.map_or(f64::MAX, |most| most as f64))
    }
}

fn nearest_multiple(value: f64, divisor: f64) -> f64 {
    (value / divisor).round_ties_even() * divisor
}

fn pad_line(plan: &mut Plan, width: usize, fill: [f32; 3]) -> Result<()> {
    let [own, height] = plan.size();
    plan.valid_ratio = (own as f64 / width as f64).min(1.0);
    plan.window([0, 0], [own.max(width), height], fill)
}

fn rescale_to_height(params: Params, overrides: &Overrides) -> Result<Step> {
    let (line, divisor) = (LineSize::read(params)?, params.length("width_divisor")?.unwrap_or(1) as f64);
    let filter = overrides.filter(params, "bilinear")?;
    step(move |plan| {
        plan.resize([nearest_multiple(line.clamp(line.natural_width(plan)), divisor), line.height], filter)
    })
}

fn pad_to_width(params: Params, _: &Overrides) -> Result<Step> {
    let width = params.needed_length("width")?;
    step(move |plan| pad_line(plan, width, BLACK))
}

fn resize_ocr(params: Params, overrides: &Overrides) -> Result<Step> {
    let (line, filter) = (LineSize::read(params)?, overrides.filter(params, "bilinear")?);
    if !params.or("keep_aspect_ratio", true)? {
        let width = params.needed_length("max_width")? as f64;
        return step(move |plan| plan.resize([width, line.height], filter));
    }
    let divisor = (1.0 / params.or("width_downsample_ratio", 1.0 / 16.0f64)?).floor().clamp(1.0, 65535.0);
    let fill = params.or("img_pad_value", Repeated(BLACK))?.0;
    step(move |plan| {
        plan.resize([line.clamp(nearest_multiple(line.natural_width(plan), divisor)), line.height], filter)?;
        line.most.map_or(Ok(()), |width| pad_line(plan, width, fill))
    })
}

/// Grows one side of the focus, to the aspect of `size`.
fn match_aspect(plan: &mut Plan, size: Size) {
    let ([width, height], aspect) = (plan.focus[1], size[0] as f64 / size[1] as f64);
    plan.focus[1] = [width.max(height * aspect), height.max(width / aspect)];
}

fn widen_box(params: Params, overrides: &Overrides) -> Result<Step> {
    let padding = overrides.box_padding.map_or_else(|| params.or("padding", 1.25), Ok)?;
    ensure!(padding > 0.0, "the box's padding must be positive");
    step(move |plan| {
        plan.focus[1] = plan.focus[1].map(|side| side * padding);
        Ok(())
    })
}

fn top_down_affine(params: Params, _: &Overrides) -> Result<Step> {
    warp(params.size("image_size")?, params.or("use_udp", false)?, BLACK)
}

fn bottom_up_resize(params: Params, _: &Overrides) -> Result<Step> {
    let mode = params.or("resize_mode", "fit".to_owned())?;
    ensure!(mode == "fit", "resize_mode '{mode}' is not supported");
    warp(params.size("input_size")?, params.or("use_udp", false)?, fill(params)?)
}

fn warp(size: Size, is_unbiased: bool, fill: [f32; 3]) -> Result<Step> {
    step(move |plan| {
        match_aspect(plan, size);
        plan.warp_focus(size, is_unbiased, fill)
    })
}
