//! Resizes a map line by line. Each row of the input is stretched to the output's width once, and each row of
//! the output is a blend of two such lines.

use std::ops::Range;

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use crate::Result;
use crate::cpu::lists::ScratchList;
use crate::cpu::rows::{Rows, RowsMut};
use crate::cpu::simd::{MAX_LANES, lanes, load, load_partial, permute, store};
use crate::cpu::transpose::transpose_block;
use crate::cpu::{Cpu, Scratch};
use crate::ops::resizing::Mapping;

/// Pairs are (down, across).
#[derive(Clone, Copy)]
pub struct Geometry {
    pub images: usize,
    pub channels: usize,
    pub is_channels_last: bool,
    pub from: [usize; 2],
    pub to: [usize; 2],
    /// None if the size stays.
    pub mappings: Option<[Mapping; 2]>,
    pub is_linear: bool,
}

impl Geometry {
    /// The two places that an index of the output reads, and the share of the second.
    fn neighbours(&self, axis: usize, index: usize) -> ([usize; 2], f32) {
        match self.mappings.map_or(([index; 2], 0.0), |mappings| mappings[axis].neighbours(index)) {
            // Halves, since a share of 0 would turn an infinity into NaN where ONNX Runtime keeps it.
            ([first, second], _) if first == second || !self.is_linear => ([first; 2], 0.5),
            apart => apart,
        }
    }

    /// The same for a row, where the rows of all images are numbered together.
    pub fn sources(&self, row: usize) -> ([usize; 2], f32) {
        let (rows, share) = self.neighbours(0, row % self.to[0]);
        (rows.map(|own| row / self.to[0] * self.from[0] + own), share)
    }

    /// Has `write` fill bands of the output's rows, in parallel. It is given their numbers.
    pub fn for_each_band<T: Send>(
        &self,
        cpu: &Cpu,
        (input, output): (&[f32], &mut [T]),
        write: impl Fn(&mut Lines, Range<usize>, &mut [T]) -> Result<()> + Sync,
    ) -> Result<()> {
        /// Fewer values are not worth a thread's waking.
        const LEAST_VALUES: usize = 1 << 15;
        const BANDS_PER_THREAD: usize = 4;
        if output.is_empty() {
            return Ok(());
        }
        let (width, lanes) = (self.to[1], lanes(cpu.level));
        let mut strips = ScratchList::new(cpu, &[width.div_ceil(lanes)])?;
        strips.extend((0..width).step_by(lanes).map(|first| Strip::new(self, first, lanes)));
        let even = (output.len() / width).div_ceil(BANDS_PER_THREAD * cpu.threads);
        let height = even.max(LEAST_VALUES / (width * self.channels));
        cpu.for_each_chunk(output, height * width, |band, output| {
            let mut lines = Lines {
                cpu: *cpu,
                geometry: self,
                input,
                strips: &strips,
                stretched: cpu.scratch(&[2, strips.len(), self.channels, lanes])?,
                held: [None; 2],
                transposed: cpu.scratch(&[self.is_channels_last.into(), self.channels, self.from[1]])?,
            };
            write(&mut lines, band * height..band * height + output.len() / width, output)
        })
    }
}

/// What a vector of the output's columns reads.
struct Strip {
    /// For the left and for the right neighbours: the first column, and how far each lane's lies past it.
    starts: [usize; 2],
    offsets: [[u32; MAX_LANES]; 2],
    shares: [f32; MAX_LANES],
    /// Whether each set of neighbours lies within one vector, as it does unless the map shrinks.
    is_compact: bool,
}

impl Strip {
    fn new(geometry: &Geometry, first: usize, lanes: usize) -> Self {
        let last = geometry.to[1].min(first + lanes) - 1;
        let taps: [_; MAX_LANES] = std::array::from_fn(|lane| geometry.neighbours(1, last.min(first + lane)));
        let starts = taps[0].0;
        let offsets = [0, 1].map(|side| taps.map(|(columns, _)| (columns[side] - starts[side]) as u32));
        let is_compact = offsets.as_flattened().iter().all(|&offset| (offset as usize) < lanes);
        Self { starts, offsets, shares: taps.map(|(_, share)| share), is_compact }
    }

    #[inline(always)]
    fn neighbours<S: Simd>(&self, simd: S, row: &[f32], side: usize) -> S::f32s {
        let (row, offsets) = (&row[self.starts[side]..], &self.offsets[side][..S::f32s::LEN]);
        if self.is_compact {
            permute(simd, load_partial(simd, row), S::u32s::from_slice(simd, offsets))
        } else {
            S::f32s::from_fn(simd, |lane| row[offsets[lane] as usize])
        }
    }
}

/// Unlike `first + (second - first) * share`, this keeps an infinity.
#[inline(always)]
pub fn blend<S: Simd>([first, second]: [S::f32s; 2], share: S::f32s) -> S::f32s {
    second.mul_add(share, first * (-share + 1.0))
}

/// The two stretched lines that were last asked for.
pub struct Lines<'a> {
    cpu: Cpu<'a>,
    geometry: &'a Geometry,
    input: &'a [f32],
    strips: &'a [Strip],
    /// An even row's line, and an odd one's.
    stretched: Scratch<'a, f32>,
    held: [Option<usize>; 2],
    /// One row of an input whose channels come last.
    transposed: Scratch<'a, f32>,
}

impl Lines<'_> {
    /// The lines of two rows that are equal or adjacent, each as [strips, channels, lanes].
    pub fn pair(&mut self, rows: [usize; 2]) -> [&[f32]; 2] {
        let len = self.stretched.len() / 2;
        for row in rows {
            if self.held[row % 2].replace(row) != Some(row) {
                self.stretch(row, row % 2 * len..(row % 2 + 1) * len);
            }
        }
        rows.map(|row| &self.stretched[row % 2 * len..][..len])
    }

    fn stretch(&mut self, row: usize, place: Range<usize>) {
        let Geometry { channels, from: [height, width], is_linear, .. } = *self.geometry;
        let planes = if self.geometry.is_channels_last {
            let pixels = Rows::dense(&self.input[row * width * channels..][..width * channels], channels);
            transpose_block(self.cpu.level, pixels, &mut RowsMut::dense(&mut self.transposed, width));
            Rows::dense(&self.transposed, width)
        } else {
            let first = row / height * channels * height + row % height;
            Rows::new(&self.input[first * width..], [channels, width], height * width)
        };
        let (strips, line) = (self.strips, &mut self.stretched[place]);
        dispatch!(self.cpu.level, simd => stretch(simd, planes, strips, is_linear, line));
    }
}

#[inline(always)]
fn stretch<S: Simd>(simd: S, planes: Rows, strips: &[Strip], is_linear: bool, line: &mut [f32]) {
    let [channels, _] = planes.shape();
    for channel in 0..channels {
        let row = planes.row(channel);
        for (index, strip) in strips.iter().enumerate() {
            let mut values = strip.neighbours(simd, row, 0);
            if is_linear {
                values = blend::<S>([values, strip.neighbours(simd, row, 1)], load(simd, &strip.shares));
            }
            store::<S>(values, &mut line[(index * channels + channel) * S::f32s::LEN..]);
        }
    }
}
