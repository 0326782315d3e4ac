//! A depthwise convolution with the pointwise ones beside it, a few lines at a time.
//!
//! The maps between them are often six times as wide as the others. This way they never leave a core's cache.

use std::ops::Range;

use super::{Filter, Source};
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::epilogue::Epilogue;
use crate::cpu::rows::{Rows, RowsMut, spread_stride};

/// What a step holds of the wide maps, unless its fewest pixels have more.
const STEP_VALUES: usize = 56 << 10;
/// Each step streams the weights, which fewer pixels could not hide.
const LEAST_STEP_PIXELS: usize = 96;
/// Neighbouring tasks both make the lines between them. A task has this many of its own for each of those.
const LINES_PER_SHARED: Range<usize> = 3..16;

#[derive(Clone, Copy)]
pub struct Stage<'a> {
    pub filter: Filter,
    pub weight: &'a [f32],
    pub epilogue: Epilogue<'a>,
}

impl Stage<'_> {
    fn channels(&self) -> usize {
        self.filter.groups * self.filter.outputs
    }

    /// Of its output in scratch memory.
    fn stride(&self) -> usize {
        spread_stride(self.channels())
    }

    fn run(
        &self,
        cpu: &Cpu,
        input: Rows,
        images: usize,
        [from, to]: [[usize; 2]; 2],
        output: &mut RowsMut,
    ) -> Result<()> {
        let source = Source { parts: &[input], images, size: from };
        match output.shape() {
            [0, _] => Ok(()),
            _ => self.filter.convolve(cpu, (source, self.weight), to, self.epilogue, output),
        }
    }

    fn for_pixels(self, pixels: Range<usize>) -> Self {
        Self { epilogue: self.epilogue.part(pixels, 0..self.channels()), ..self }
    }
}

/// Only the last stage may have a residual.
pub struct Block<'a> {
    pub expansion: Option<Stage<'a>>,
    pub depthwise: Stage<'a>,
    pub projection: Option<Stage<'a>>,
    pub input: Rows<'a>,
    pub images: usize,
    /// The height and width of the input, and those of the output.
    pub sizes: [[usize; 2]; 2],
}

impl Block<'_> {
    pub fn convolve(&self, cpu: &Cpu, output: &RowsMut) -> Result<()> {
        let ([_, [height, _]], Filter { kernel, axes: [down, _], .. }) = (self.sizes, self.depthwise.filter);
        let shared = down.reach(kernel[0]).saturating_sub(down.stride).div_ceil(down.stride).max(1);
        let fewest = cpu.threads.div_ceil(self.images);
        if height < fewest * shared * LINES_PER_SHARED.start {
            // SAFETY: there is no other task.
            return unsafe { self.run_whole(cpu, output) };
        }
        let bands = (height / (shared * LINES_PER_SHARED.end)).max(1).next_multiple_of(fewest);
        cpu.for_each(self.images * bands, |task| {
            let (image, band) = (task / bands, task % bands);
            let lines = band * height / bands..(band + 1) * height / bands;
            // SAFETY: no other task has these lines.
            cpu.within_task(|cpu| unsafe { self.run_lines(cpu, image, lines, output) })
        })
    }

    /// One stage after the other, for maps with too few lines to share out.
    ///
    /// # Safety
    /// Nothing else uses the output.
    unsafe fn run_whole(&self, cpu: &Cpu, output: &RowsMut) -> Result<()> {
        let (pixels, mut input, mut wide) = (self.input.shape()[0], self.input, None);
        if let Some(stage) = &self.expansion {
            let (wide, shape) =
                (wide.insert(cpu.scratch(&[pixels, stage.stride()])?), [pixels, stage.channels()]);
            stage.run(cpu, input, 1, [[1, pixels]; 2], &mut RowsMut::new(wide, shape, stage.stride()))?;
            input = Rows::new(wide, shape, stage.stride());
        }
        // SAFETY: as the caller promises.
        unsafe { self.finish(cpu, self.depthwise, (input, self.images, self.sizes), 0, output) }
    }

    /// # Safety
    /// Nothing else uses these lines of the output.
    unsafe fn run_lines(&self, cpu: &Cpu, image: usize, lines: Range<usize>, output: &RowsMut) -> Result<()> {
        let [[height, width], [own_height, own_width]] = self.sizes;
        let (down, stride) =
            (self.depthwise.filter.axes[0], self.expansion.map_or(0, |stage| stage.stride()));
        let reach = down.reach(self.depthwise.filter.kernel[0]);
        let line_values = down.stride.min(height) * width * stride + own_width * self.depthwise.stride();
        let most = (STEP_VALUES / line_values).max(LEAST_STEP_PIXELS.div_ceil(own_width));
        let step = lines.len().div_ceil(lines.len().div_ceil(most));
        let mut wide = cpu.scratch(&[((step - 1) * down.stride + reach).min(height), width, stride])?;
        // The lines of the expansion that `wide` begins with.
        let mut held = 0..0usize;
        for first in lines.clone().step_by(step) {
            let (count, top) = (step.min(lines.end - first), first * down.stride);
            let unpadded = |line: usize| line.saturating_sub(down.padding).min(height);
            let read = unpadded(top)..unpadded(top + (count - 1) * down.stride + reach);
            let pixels_of = |lines: Range<usize>| {
                self.input.rows((image * height + lines.start) * width..(image * height + lines.end) * width)
            };
            // With the lines that follow, which the kernel then fetches early.
            let mut input = pixels_of(read.start..height);
            if let Some(stage) = &self.expansion {
                let (kept, line_len) = (held.end.saturating_sub(read.start), width * stride);
                wide.copy_within((held.len() - kept) * line_len..held.len() * line_len, 0);
                let new = pixels_of(read.start + kept..read.end);
                let shape = [new.shape()[0], stage.channels()];
                stage.run(
                    cpu,
                    new,
                    1,
                    [[1, shape[0]]; 2],
                    &mut RowsMut::new(&mut wide[kept * line_len..], shape, stride),
                )?;
                input = Rows::new(&wide, [read.len() * width, stage.channels()], stride);
                held = read.clone();
            }
            let mut depthwise = self.depthwise;
            depthwise.filter.axes[0].padding = down.padding.saturating_sub(top);
            let sizes = [
                [if self.expansion.is_some() { read.len() } else { height - read.start }, width],
                [count, own_width],
            ];
            // SAFETY: as the caller promises.
            unsafe {
                self.finish(
                    cpu,
                    depthwise,
                    (input, 1, sizes),
                    (image * own_height + first) * own_width,
                    output,
                )
            }?;
        }
        Ok(())
    }

    /// The depthwise stage and the projection, for the output's pixels from `first` on.
    ///
    /// # Safety
    /// Nothing else uses those.
    unsafe fn finish(
        &self,
        cpu: &Cpu,
        depthwise: Stage,
        (input, images, sizes): (Rows, usize, [[usize; 2]; 2]),
        first: usize,
        output: &RowsMut,
    ) -> Result<()> {
        let count = images * sizes[1][0] * sizes[1][1];
        // SAFETY: as the caller promises.
        let output = &mut unsafe { output.share([first, count, 1], 0..output.shape()[1]) };
        let Some(projection) = self.projection else {
            return depthwise.for_pixels(first..first + count).run(cpu, input, images, sizes, output);
        };
        let mut filtered = cpu.scratch(&[count, depthwise.stride()])?;
        let mut filtered = RowsMut::new(&mut filtered, [count, depthwise.channels()], depthwise.stride());
        depthwise.run(cpu, input, images, sizes, &mut filtered)?;
        projection.for_pixels(first..first + count).run(cpu, filtered.view(), 1, [[1, count]; 2], output)
    }
}
