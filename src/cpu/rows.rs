//! Matrices whose rows lie a stride apart, such as some channels of a map's pixels.

use std::marker::PhantomData;
use std::ops::Range;

use fearless_simd::prelude::*;

use super::Cpu;
use super::simd::{MAX_LANES, copy, covering, read, write};
use crate::Result;

/// Room for so many values in an odd number of cache lines, which spreads rows over the cache's sets.
pub fn spread_stride(values: usize) -> usize {
    (values.div_ceil(MAX_LANES) | 1) * MAX_LANES
}

fn span([count, width]: [usize; 2], stride: usize) -> usize {
    if count == 0 || width == 0 { 0 } else { (count - 1).strict_mul(stride).strict_add(width) }
}

#[inline(always)]
fn assert_within(range: &Range<usize>, len: usize) {
    assert!(range.start <= range.end && range.end <= len);
}

/// A stride of 0 repeats one row.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    start: *const f32,
    shape: [usize; 2],
    stride: usize,
    borrow: PhantomData<&'a [f32]>,
}

// SAFETY: it is a shared borrow of floats.
unsafe impl Sync for Rows<'_> {}

impl<'a> Rows<'a> {
    #[inline(always)]
    pub fn new(values: &'a [f32], shape: [usize; 2], stride: usize) -> Self {
        assert!(span(shape, stride) <= values.len());
        Self { start: values.as_ptr(), shape, stride, borrow: PhantomData }
    }

    #[inline(always)]
    pub fn dense(values: &'a [f32], width: usize) -> Self {
        Self::new(values, [values.len() / width.max(1), width], width)
    }

    #[inline(always)]
    pub fn repeated(row: &'a [f32], count: usize) -> Self {
        Self::new(row, [count, row.len()], 0)
    }

    #[inline(always)]
    pub fn shape(self) -> [usize; 2] {
        self.shape
    }

    #[inline(always)]
    pub fn stride(self) -> usize {
        self.stride
    }

    #[inline(always)]
    pub fn start(self) -> *const f32 {
        self.start
    }

    #[inline(always)]
    pub fn rows(self, rows: Range<usize>) -> Self {
        assert_within(&rows, self.shape[0]);
        let start = self.start.wrapping_add(rows.start * self.stride);
        Self { start, shape: [rows.len(), self.shape[1]], ..self }
    }

    /// `count` rows from `first` on, `step` apart.
    #[inline(always)]
    pub fn stepped(self, first: usize, count: usize, step: usize) -> Self {
        assert!(step > 0);
        let reached = self.rows(first..first + span([count, 1], step));
        Self { shape: [count, self.shape[1]], stride: self.stride * step, ..reached }
    }

    #[inline(always)]
    pub fn columns(self, columns: Range<usize>) -> Self {
        assert_within(&columns, self.shape[1]);
        Self { start: self.start.wrapping_add(columns.start), shape: [self.shape[0], columns.len()], ..self }
    }

    #[inline(always)]
    pub fn row(self, index: usize) -> &'a [f32] {
        self.run(index, 1, self.shape[1])
    }

    /// Several rows as one slice. No gap may lie between them.
    #[inline(always)]
    pub fn joined(self, first: usize, count: usize) -> &'a [f32] {
        assert!(self.is_dense());
        self.run(first, count, count * self.stride)
    }

    #[inline(always)]
    pub fn is_dense(self) -> bool {
        self.stride == self.shape[1]
    }

    #[inline(always)]
    fn run(self, first: usize, count: usize, len: usize) -> &'a [f32] {
        assert!(first < self.shape[0] && count <= self.shape[0] - first);
        // SAFETY: every row lies in the borrowed values.
        unsafe { std::slice::from_raw_parts(self.start.wrapping_add(first * self.stride), len) }
    }
}

/// The gaps between its rows may belong to another.
pub struct RowsMut<'a> {
    view: Rows<'a>,
    borrow: PhantomData<&'a mut [f32]>,
}

impl<'a> RowsMut<'a> {
    #[inline(always)]
    pub fn new(values: &'a mut [f32], shape: [usize; 2], stride: usize) -> Self {
        assert!(span(shape, stride) <= values.len() && shape[1] <= stride);
        Self::of(Rows { start: values.as_mut_ptr(), shape, stride, borrow: PhantomData })
    }

    #[inline(always)]
    pub fn dense(values: &'a mut [f32], width: usize) -> Self {
        let count = values.len() / width.max(1);
        Self::new(values, [count, width], width)
    }

    #[inline(always)]
    fn of(view: Rows<'a>) -> Self {
        Self { view, borrow: PhantomData }
    }

    #[inline(always)]
    pub fn view(&self) -> Rows<'_> {
        self.view
    }

    #[inline(always)]
    pub fn shape(&self) -> [usize; 2] {
        self.view.shape
    }

    #[inline(always)]
    pub fn part(&mut self, rows: Range<usize>, columns: Range<usize>) -> RowsMut<'_> {
        RowsMut::of(self.view.rows(rows).columns(columns))
    }

    #[inline(always)]
    pub fn columns(&mut self, columns: Range<usize>) -> RowsMut<'_> {
        RowsMut::of(self.view.columns(columns))
    }

    /// The same values, as one row if no gaps lie between them.
    #[inline(always)]
    pub fn as_few_rows(&mut self) -> RowsMut<'_> {
        let len = self.view.shape[0] * self.view.stride;
        RowsMut::of(if self.view.is_dense() {
            Rows { shape: [1, len], stride: len, ..self.view }
        } else {
            self.view
        })
    }

    #[inline(always)]
    pub fn row(&mut self, index: usize) -> &mut [f32] {
        assert!(index < self.view.shape[0]);
        let start = self.view.start.wrapping_add(index * self.view.stride).cast_mut();
        // SAFETY: the row lies in values that are borrowed mutably, and no other part has it.
        unsafe { std::slice::from_raw_parts_mut(start, self.view.shape[1]) }
    }

    #[inline(always)]
    pub fn copy_from<S: Simd>(&mut self, simd: S, from: Rows) {
        let ([count, width], lanes, to) = (self.shape(), S::f32s::LEN, self.view);
        assert!(from.shape == to.shape);
        if width < lanes {
            for row in 0..count {
                copy(simd, from.row(row), self.row(row));
            }
            return;
        }
        // Rows are often two vectors long, which leaves no time for checks, or for a loop within each.
        for row in 0..count {
            // SAFETY: both have this row, and each vector ends within it.
            unsafe {
                let (from, to) =
                    (from.start.add(row * from.stride), to.start.add(row * to.stride).cast_mut());
                if width <= 2 * lanes {
                    write::<S>(read(simd, from), to);
                    write::<S>(read(simd, from.add(width - lanes)), to.add(width - lanes));
                    continue;
                }
                for start in covering::<S>(width) {
                    write::<S>(read(simd, from.add(start)), to.add(start));
                }
            }
        }
    }

    /// Some columns of the rows that [`Rows::stepped`] picks, for tasks whose parts interleave.
    ///
    /// # Safety
    /// Nothing else may use those values while the part is in use.
    #[inline(always)]
    pub unsafe fn share(&self, [first, count, step]: [usize; 3], columns: Range<usize>) -> RowsMut<'_> {
        RowsMut::of(self.view.stepped(first, count, step).columns(columns))
    }

    /// Runs `task` in parallel on bands of a multiple of `unit` rows, for work that is light on each value.
    pub fn for_each_band(
        &mut self,
        cpu: &Cpu,
        unit: usize,
        task: impl Fn(Range<usize>, RowsMut) -> Result<()> + Sync,
    ) -> Result<()> {
        /// Fewer are not worth a thread's waking, and more leave the others waiting at the end.
        const BAND_VALUES: Range<usize> = 1 << 13..1 << 17;
        let [rows, columns] = self.shape();
        let (units, values) = (rows / unit.max(1), rows * columns);
        let even = values.div_ceil(BAND_VALUES.end).next_multiple_of(cpu.threads);
        let bands = even.min(values.div_ceil(BAND_VALUES.start)).min(units);
        let bound = |band: usize| band * units / bands.max(1) * unit;
        self.for_each_block(cpu, (bands, bound), columns, |rows, _, band| task(rows, band))
    }

    /// Runs `task` in parallel on blocks of the matrix, with each one's rows and columns.
    ///
    /// A block is `width` columns wide, and runs from row `bound(i)` to row `bound(i + 1)`, for `i` under
    /// `bands`.
    pub fn for_each_block(
        &mut self,
        cpu: &Cpu,
        (bands, bound): (usize, impl Fn(usize) -> usize),
        width: usize,
        task: impl Fn(Range<usize>, Range<usize>, RowsMut) -> Result<()> + Sync,
    ) -> Result<()> {
        let mut bounds = cpu.scratch(&[bands + 1])?;
        bounds.iter_mut().enumerate().for_each(|(band, row)| *row = bound(band));
        assert!(bounds.is_sorted());
        let (view, cuts) = (self.view, self.view.shape[1].div_ceil(width.max(1)));
        cpu.for_each(bands * cuts, |index| {
            let (band, first) = (index % bands, index / bands * width);
            let (rows, columns) = (bounds[band]..bounds[band + 1], first..view.shape[1].min(first + width));
            // The bounds are in order, so no two blocks meet.
            task(rows.clone(), columns.clone(), RowsMut::of(view.rows(rows).columns(columns)))
        })
    }
}
