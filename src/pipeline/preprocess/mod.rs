//! From a picture to a network's input. The steps first make a [`Plan`] from sizes alone, so that limits are
//! checked, and equal shapes are found, before any pixel is touched.

mod normalize;
mod plan;
mod steps;

pub use normalize::Normalization;
pub use plan::{Crop, Plan};

use serde_json::Value as Json;

use self::steps::{Overrides, Step};
use super::params::{Params, Repeated, setting};
use super::picture::Picture;
use crate::settings::Settings;
use crate::{Result, bail, ensure};

/// 4096 x 4096.
const MOST_INPUT_PIXELS: usize = 1 << 24;

/// These read annotations, or only arrange what the other steps have made.
const SKIPPED: [&str; 8] = [
    "Collect",
    "ConvertBoxType",
    "ConvertMask2BoxType",
    "DefaultFormatBundle",
    "FixInvalidPolygon",
    "GenerateTarget",
    "ImageToTensor",
    "ToTensor",
];

pub struct Preprocess {
    steps: Vec<Step>,
    pub normalization: Normalization,
    /// Whether the steps list a colour's channels from blue to red.
    is_bgr: bool,
    most_pixels: usize,
}

impl Preprocess {
    pub fn read(transforms: &[Json], settings: &mut Settings) -> Result<Self> {
        let mut overrides = Overrides::read(settings)?;
        let most_pixels = setting(settings, "max_input_pixels")?.unwrap_or(MOST_INPUT_PIXELS);
        let mut own =
            Self { steps: Vec::new(), normalization: Normalization::NONE, is_bgr: true, most_pixels };
        for params in transforms.iter().map(Params) {
            let name: String = params.need("type")?;
            let added = own.add(name.rsplit('.').next().unwrap_or(&name), params, &mut overrides);
            added.map_err(|error| error.within(format!("step '{name}'")))?;
        }
        Ok(own)
    }

    fn add(&mut self, name: &str, params: Params, overrides: &mut Overrides) -> Result<()> {
        match name {
            _ if SKIPPED.contains(&name) || name.starts_with("Load") && name.ends_with("Annotations") => {}
            "LoadImageFromFile" | "LoadImageFromNDArray" | "LoadImage" => {
                self.is_bgr = params.or("channel_order", "bgr".to_owned())? == "bgr";
                self.normalization.is_bgr = self.is_bgr;
                self.normalization.channels = match &*params.or("color_type", "color".to_owned())? {
                    "color" | "color_ignore_orientation" => 3,
                    "grayscale" | "grayscale_ignore_orientation" => 1,
                    other => bail!("color_type '{other}' is not supported"),
                };
            }
            "Normalize" => {
                ensure!(!overrides.is_normalized, "it comes twice");
                let [mean, std] = ["mean", "std"].map(|key| params.need::<Repeated<f32, 3>>(key));
                (self.normalization.mean, self.normalization.std) = (mean?.0, std?.0);
                ensure!(!self.normalization.std.contains(&0.0), "'std' cannot be 0");
                self.normalization.is_bgr ^= params.or("to_rgb", true)?;
                overrides.is_normalized = true;
            }
            _ => self.steps.push(steps::read(name, params, overrides)?),
        }
        Ok(())
    }

    /// For the picture, or for a part of it.
    pub fn plan(&self, picture: &Picture, crop: Option<Crop>) -> Result<Plan> {
        let mut plan = Plan::new(picture.size(), self.is_bgr, self.most_pixels);
        crop.map(|crop| plan.narrow_to(crop)).transpose()?;
        if picture.channels() > self.normalization.channels {
            plan.turn_grey();
        }
        self.steps.iter().try_for_each(|step| step(&mut plan))?;
        plan.check(plan.size()).map(|()| plan)
    }
}
