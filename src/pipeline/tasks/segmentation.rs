//! Semantic segmentation: a label for each pixel of the picture.

use bytemuck::Pod;

use super::masks::Axis;
use super::{Output, Source, Task, View};
use crate::pipeline::picture::Size;
use crate::pipeline::{Field, Findings};
use crate::runtime::parallel;
use crate::settings::Settings;
use crate::tensor::{DType, HostTensor};
use crate::{Result, ensure};

pub struct Segmentor {
    dtype: DType,
    has_logits: bool,
    aligns_corners: bool,
    /// What the logit of a head with one channel must pass.
    least_logit: f32,
}

impl Segmentor {
    pub fn read(Source { params, .. }: Source, settings: &mut Settings) -> Result<Self> {
        // 255 is for padding.
        let is_narrow = params.get::<usize>("num_classes")?.is_some_and(|classes| classes <= 255);
        let has_logits = !params.or("with_argmax", true)?;
        let threshold: f32 = if has_logits { params.or_set(settings, "threshold", 0.3)? } else { 0.5 };
        Ok(Self {
            dtype: if is_narrow { DType::U8 } else { DType::I32 },
            has_logits,
            aligns_corners: params.or("align_corners", false)?,
            least_logit: (threshold / (1.0 - threshold)).ln(),
        })
    }

    fn fill<T: Pod + Send>(
        &self,
        output: &Output,
        view: &View,
        labels: &mut [T],
        cast: impl Fn(f32) -> T + Copy + Sync,
    ) -> Result<()> {
        let [channels, height, width] = output.full_sizes("[channels, height, width]")?;
        let (values, size) = (output.floats()?, [width, height]);
        // The part of the map that shows the picture, and not padding.
        let [start, extent] = [
            view.plan.mapping.offset,
            [0, 1].map(|axis| view.picture[axis] as f64 * view.plan.mapping.scale[axis]),
        ]
        .map(|own| {
            [0, 1].map(|axis| (own[axis] * size[axis] as f64 / view.plan.size()[axis] as f64).round())
        });
        let rows = labels.chunks_exact_mut(view.picture[0]);
        if self.has_logits {
            let [across, down] = [0, 1].map(|axis| {
                let (pixels, start, extent) = (view.picture[axis] as f64, start[axis], extent[axis]);
                Axis::new(0..view.picture[axis], size[axis], |pixel| match self.aligns_corners {
                    true => start + pixel * (extent - 1.0).max(0.0) / (pixels - 1.0).max(1.0),
                    false => start + ((pixel + 0.5) * extent / pixels - 0.5).min(extent - 1.0).max(0.0),
                })
            });
            let label_row = |(row, &tap): (&mut [T], _)| {
                row.iter_mut()
                    .zip(self.best_classes(&values, size, &across, tap))
                    .for_each(|(label, class)| *label = cast(class));
                Ok(())
            };
            return parallel::map(rows.zip(&down.taps), label_row).into_iter().collect();
        }
        ensure!(channels == 1, "the network gives {channels} channels, though pipeline.json has with_argmax");
        let [across, down] = [0, 1].map(|axis| {
            let step = 1.0 / (view.picture[axis] as f64 / extent[axis]);
            let nearest = |pixel| ((start[axis] + pixel as f64 * step) as usize).min(size[axis] - 1);
            (0..view.picture[axis]).map(nearest).collect::<Vec<_>>()
        });
        let own: Vec<_> = values.iter().copied().map(cast).collect();
        for (row, y) in rows.zip(down) {
            let source = &own[y * width..][..width];
            row.iter_mut().zip(&across).for_each(|(label, &x)| *label = source[x]);
        }
        Ok(())
    }

    /// For one row of the picture.
    fn best_classes(
        &self,
        logits: &[f32],
        [width, height]: Size,
        across: &Axis,
        (y, weight): (usize, f32),
    ) -> Vec<f32> {
        let is_binary = logits.len() == width * height;
        let mut best = vec![if is_binary { self.least_logit } else { f32::NEG_INFINITY }; across.taps.len()];
        let (mut classes, mut line) = (vec![0.0; best.len()], Vec::with_capacity(width + 1));
        for (class, plane) in (u32::from(is_binary)..).zip(logits.chunks_exact(width * height)) {
            let [upper, lower] = [y, (y + 1).min(height - 1)].map(|y| &plane[y * width..][..width]);
            line.clear();
            line.extend(upper.iter().zip(lower).map(|(upper, lower)| upper + (lower - upper) * weight));
            line.push(line[width - 1]);
            for ((best, own), &(x, weight)) in best.iter_mut().zip(&mut classes).zip(&across.taps) {
                let logit = line[x] + (line[x + 1] - line[x]) * weight;
                if logit > *best {
                    (*best, *own) = (logit, class as f32);
                }
            }
        }
        classes
    }
}

impl Task for Segmentor {
    fn fields(&self) -> Vec<Field> {
        vec![Field::LabelMap(self.dtype)]
    }

    fn decode(&self, outputs: &[Output], view: &View, found: &mut Findings) -> Result<()> {
        let map = HostTensor::try_filled(self.dtype, &[view.picture[1], view.picture[0]], 0)?;
        let map = found.label_map.insert(map);
        match self.dtype {
            DType::U8 => self.fill(&outputs[0], view, map.bytes_mut(), |label| label as u8),
            _ => self.fill(&outputs[0], view, map.values_mut(), |label| label as i32),
        }
    }
}
