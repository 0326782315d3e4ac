//! Transposes matrices, a square of vectors at a time.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::Cpu;
use super::rows::{Rows, RowsMut};
use super::simd::{for_each_lane, load, square_from, store, transpose};
use crate::Result;

/// The values that a task moves, and the side of the squares in which it does.
const TASK_VALUES: usize = 1 << 15;
const SIDE: usize = 64;

/// Transposes each of a batch of dense matrices of this shape, in parallel.
pub fn transpose_each(cpu: &Cpu, from: &[f32], [rows, columns]: [usize; 2], to: &mut [f32]) -> Result<()> {
    let len = rows * columns;
    if len <= TASK_VALUES {
        let task_len = TASK_VALUES / len.max(1) * len;
        return cpu.for_each_chunk(to, task_len, |task, to| {
            for (from, to) in from[task * task_len..].chunks(len).zip(to.chunks_mut(len)) {
                transpose_block(cpu.level, Rows::dense(from, columns), &mut RowsMut::dense(to, rows));
            }
            Ok(())
        });
    }
    let height = (TASK_VALUES / rows.min(TASK_VALUES / SIDE)).next_multiple_of(SIDE);
    let width = (TASK_VALUES / height.min(columns)).next_multiple_of(SIDE);
    from.chunks(len).zip(to.chunks_mut(len)).try_for_each(|(from, to)| {
        let bands = (columns.div_ceil(height), |band: usize| columns.min(band * height));
        RowsMut::dense(to, rows).for_each_block(cpu, bands, width, |own_rows, own_columns, mut block| {
            transpose_block(
                cpu.level,
                Rows::dense(from, columns).rows(own_columns).columns(own_rows),
                &mut block,
            );
            Ok(())
        })
    })
}

/// On the calling thread.
pub fn transpose_block(level: Level, from: Rows, to: &mut RowsMut) {
    let [rows, columns] = from.shape();
    assert_eq!(to.shape(), [columns, rows]);
    dispatch!(level, simd => transpose_squares(simd, from, to));
}

#[inline(always)]
fn transpose_squares<S: Simd>(simd: S, from: Rows, to: &mut RowsMut) {
    let ([rows, columns], lanes) = (from.shape(), S::f32s::LEN);
    match rows {
        2 if to.view().is_dense() => return interleave::<2>(from, to),
        3 if to.view().is_dense() => return interleave::<3>(from, to),
        _ => {}
    }
    if rows.min(columns) < lanes {
        return transpose_singly(from, to);
    }
    for band in (0..rows).step_by(SIDE) {
        // The last square overlaps the one before it, rather than running past the end.
        for left in (0..columns).step_by(lanes).map(|left| left.min(columns - lanes)) {
            for top in (band..rows.min(band + SIDE)).step_by(lanes).map(|top| top.min(rows - lanes)) {
                let source = from.rows(top..top + lanes).columns(left..left + lanes);
                let square = transpose::<S>(square_from(
                    simd,
                    #[inline(always)]
                    |row| load(simd, source.row(row)),
                ));
                let mut target = to.part(left..left + lanes, top..top + lanes);
                for_each_lane::<S>(
                    #[inline(always)]
                    |row| store::<S>(square[row], target.row(row)),
                );
            }
        }
    }
}

/// For a picture's planes, or a shuffle's groups. With their number a constant, the loop becomes vector code.
#[inline(always)]
fn interleave<const ROWS: usize>(from: Rows, to: &mut RowsMut) {
    let mut to = to.as_few_rows();
    let columns = to.row(0).as_chunks_mut::<ROWS>().0;
    let rows: [&[f32]; ROWS] = std::array::from_fn(|row| &from.row(row)[..columns.len()]);
    for (index, column) in columns.iter_mut().enumerate() {
        for (value, row) in column.iter_mut().zip(&rows) {
            // SAFETY: each row is as long as there are columns.
            *value = unsafe { *row.get_unchecked(index) };
        }
    }
}

/// With the long side innermost.
fn transpose_singly(from: Rows, to: &mut RowsMut) {
    let [rows, columns] = from.shape();
    if rows < columns {
        for row in 0..rows {
            from.row(row).iter().enumerate().for_each(|(column, &value)| to.row(column)[row] = value);
        }
    } else {
        for column in 0..columns {
            to.row(column).iter_mut().enumerate().for_each(|(row, value)| *value = from.row(row)[column]);
        }
    }
}
