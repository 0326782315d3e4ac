//! Text detection by growing kernels: PSENet's progressive expansion, and PANet's pixel aggregation.

use std::collections::VecDeque;

use super::text_regions::Form;
use super::{Output, Source, Task, View, sigmoid};
use crate::memory::host;
use crate::pipeline::geometry::{self, Pixel};
use crate::pipeline::picture::Size;
use crate::pipeline::{Field, Findings};
use crate::settings::Settings;
use crate::{Result, ensure};

pub struct Kernels {
    form: Form,
    threshold: f32,
    kernel_confidence: f32,
    least_area: usize,
    /// The map's size over the input's.
    ratio: f32,
    growth: Growth,
}

enum Growth {
    /// From the smallest kernels, over all text.
    Progressive { least_kernel_area: usize },
    /// Over text whose embedding is near the kernel's.
    Aggregation { text_confidence: f32, distance: f32 },
}

impl Kernels {
    pub fn read(
        source @ Source { params, .. }: Source,
        is_pan: bool,
        settings: &mut Settings,
    ) -> Result<Self> {
        let growth = match is_pan {
            true => Growth::Aggregation {
                text_confidence: params.or_set(settings, "min_text_confidence", 0.5)?,
                distance: params.or_set(settings, "distance_threshold", 3.0)?,
            },
            false => {
                Growth::Progressive { least_kernel_area: params.or_set(settings, "min_kernel_area", 0)? }
            }
        };
        let ratio = params.or_set(settings, "downsample_ratio", 0.25)?;
        ensure!(ratio > 0.0, "'downsample_ratio' must be positive");
        Ok(Self {
            form: Form::read(source, settings)?,
            threshold: source.threshold(settings, "score_threshold", 0.3)?,
            kernel_confidence: params.or_set(settings, "min_kernel_confidence", 0.5)?,
            least_area: params.or_set(settings, "min_text_area", 16)?,
            ratio,
            growth,
        })
    }

    fn regions(&self, planes: &[&[f32]], text: &[f32], size: Size) -> Result<Regions> {
        let is_kernel = |plane: &[f32], at: usize| sigmoid(plane[at]) > self.kernel_confidence;
        match self.growth {
            Growth::Progressive { least_kernel_area } => {
                let is_seed =
                    |at: usize| text[at] > self.kernel_confidence && is_kernel(planes[planes.len() - 1], at);
                let mut regions = Regions::find(size, least_kernel_area, is_seed)?;
                // mmcv 2 means to grow through each channel in turn, but reads the first every time. MMOCR's
                // results come from that.
                regions.flood(regions.labelled(), |_, at| text[at] > self.kernel_confidence);
                Ok(regions)
            }
            Growth::Aggregation { text_confidence, distance } => {
                ensure!(
                    planes.len() > 2,
                    "the network gives {} channels, but PANet needs an embedding",
                    planes.len()
                );
                let (is_text, embedding) = (|at: usize| text[at] > text_confidence, &planes[2..]);
                let mut regions = Regions::find(size, 0, |at| is_text(at) && is_kernel(planes[1], at))?;
                let means = |pixels: &Vec<usize>| {
                    embedding.iter().map(|plane| mean(plane, pixels)).collect::<Vec<_>>()
                };
                let means: Vec<_> = regions.pixels.iter().map(means).collect();
                regions.flood(regions.labelled(), |region, at| {
                    let squares =
                        embedding.iter().zip(&means[region]).map(|(plane, mean)| (plane[at] - mean).powi(2));
                    is_text(at) && squares.sum::<f32>() < distance * distance
                });
                Ok(regions)
            }
        }
    }
}

fn mean(plane: &[f32], pixels: &[usize]) -> f32 {
    (pixels.iter().map(|&at| f64::from(plane[at])).sum::<f64>() / pixels.len() as f64) as f32
}

impl Task for Kernels {
    fn fields(&self) -> Vec<Field> {
        self.form.fields()
    }

    fn threshold(&self) -> Option<f32> {
        Some(self.threshold)
    }

    fn decode(&self, outputs: &[Output], view: &View, found: &mut Findings) -> Result<()> {
        let ([_, height, width], logits) =
            (outputs[0].full_sizes("[channels, height, width]")?, outputs[0].floats()?);
        let planes: Vec<_> = logits.chunks_exact(width * height).collect();
        let text: Vec<_> = planes[0].iter().copied().map(sigmoid).collect();
        for pixels in self.regions(&planes, &text, [width, height])?.pixels {
            let score = mean(&text, &pixels);
            let (is_large, is_sure) = (pixels.len() >= self.least_area, score > view.threshold);
            let is_kept = match self.growth {
                Growth::Progressive { .. } => is_large || is_sure,
                Growth::Aggregation { .. } => is_large && is_sure,
            };
            if is_kept {
                let place = |point: [f32; 2]| view.plan.mapping.to_picture(point.map(|at| at / self.ratio));
                self.form.add(&outline(&pixels, width)?, score, 0.0, place, found);
            }
        }
        Ok(())
    }
}

/// The outer border of a connected region of a map that is `width` wide.
fn outline(pixels: &[usize], width: usize) -> Result<Vec<Pixel>> {
    let pixels: Vec<_> = pixels.iter().map(|at| [(at % width) as i32, (at / width) as i32]).collect();
    let [[left, top], [right, bottom]] = geometry::bounds(&pixels);
    let size = [right - left, bottom - top].map(|span| span as usize + 1);
    let mut mask = host::zeros(size[0] * size[1])?;
    pixels.iter().for_each(|[x, y]| mask[(y - top) as usize * size[0] + (x - left) as usize] = true);
    let outer = geometry::borders(&mask, size, |is_set| is_set)?.iter().next().unwrap_or_default();
    Ok(outer.into_iter().map(|[x, y]| [x + left, y + top]).collect())
}

/// Parts of a map that do not overlap, each 4-connected.
struct Regions {
    size: Size,
    owners: Vec<Option<u32>>,
    pixels: Vec<Vec<usize>>,
}

impl Regions {
    /// In the order in which rows meet them.
    fn find(size: Size, least_area: usize, is_set: impl Fn(usize) -> bool) -> Result<Self> {
        let mut own = Self { size, owners: host::zeros(size[0] * size[1])?, pixels: Vec::new() };
        let mut too_small = Vec::new();
        for at in 0..own.owners.len() {
            if own.owners[at].is_none() && is_set(at) {
                own.owners[at] = Some(own.pixels.len() as u32);
                own.pixels.push(vec![at]);
                own.flood([at].into(), |_, at| is_set(at));
                too_small.extend(own.pixels.pop_if(|pixels| pixels.len() < least_area).unwrap_or_default());
            }
        }
        too_small.into_iter().for_each(|at| own.owners[at] = None);
        Ok(own)
    }

    fn labelled(&self) -> VecDeque<usize> {
        (0..self.owners.len()).filter(|&at| self.owners[at].is_some()).collect()
    }

    /// Grows breadth first from `front`, and the first to reach a pixel keeps it.
    fn flood(&mut self, mut front: VecDeque<usize>, may_take: impl Fn(usize, usize) -> bool) {
        let [width, height] = self.size;
        while let Some(at) = front.pop_front() {
            let Some(region) = self.owners[at].map(|region| region as usize) else { continue };
            let (x, y) = (at % width, at / width);
            let neighbours = [
                (y > 0, at.wrapping_sub(width)),
                (y + 1 < height, at + width),
                (x > 0, at.wrapping_sub(1)),
                (x + 1 < width, at + 1),
            ];
            for (_, next) in neighbours.into_iter().filter(|(is_inside, _)| *is_inside) {
                if self.owners[next].is_none() && may_take(region, next) {
                    self.owners[next] = self.owners[at];
                    self.pixels[region].push(next);
                    front.push_back(next);
                }
            }
        }
    }
}
