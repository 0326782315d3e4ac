//! Repeats a set of anchors at each cell of a feature map.

use fearless_simd::dispatch;

use super::BYTES_PER_TASK;
use crate::cpu::Cpu;
use crate::cuda::{Floats, Gpu, Grid, twin};
use crate::ops::standalone::Case;
use crate::ops::{Attributes, Call, Declaration, Dim, Op, Port, Shapes};
use crate::tensor::HostTensor;
use crate::{Result, ensure};

pub const GRID_PRIORS: Declaration = Declaration {
    inputs: &[Port::main("base_anchors"), Port::any("feat_h"), Port::any("feat_w")],
    outputs: &[Port::main("anchors")],
    cuda_example: Some(|rng| {
        let case = Case::default().input(HostTensor::random(&[3, 4], -9.0..9.0, rng));
        let side = |len| HostTensor::new(&[len], &vec![0i64; len]);
        case.input(side(5)).input(side(7)).int("stride_h", 8).int("stride_w", 4)
    }),
    ..Declaration::new("GridPriorsTRT", GridPriors::build)
};

const BASE: usize = 0;
const ROWS: usize = 1;
const COLUMNS: usize = 2;

twin! {
    "indexing.cu": Priors;
    struct Priors {
        base: Floats,
        output: Floats,
        count: i32,
        columns: i32,
        base_values: i32,
        stride: [i32; 2],
    }
}

struct GridPriors {
    /// (height, width)
    stride: [usize; 2],
}

impl GridPriors {
    fn build(attributes: &Attributes) -> Result<Box<dyn Op>> {
        let stride = |name| attributes.size(name, 0, Some(1));
        Ok(Box::new(Self { stride: [stride("stride_h")?, stride("stride_w")?] }))
    }
}

/// Checks the inputs, and returns the columns of the map and the anchors in a cell.
fn sizes<Device>(call: &Call<Device>) -> Result<[usize; 2]> {
    let ([anchors, width], [_], [columns]) = (call.dims(BASE)?, call.dims(ROWS)?, call.dims(COLUMNS)?);
    ensure!(width == 4, "{} must have 4 values for each anchor", call.describe(BASE));
    Ok([columns, anchors])
}

impl Op for GridPriors {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let count = inputs.dim(ROWS, 0).times(inputs.dim(COLUMNS, 0)).times(inputs.dim(BASE, 0));
        vec![Some(vec![count, Dim::Fixed(4)])]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (cpu, [columns, anchors], base) = (&call.device, sizes(call)?, call.floats(BASE)?);
        call.fill_floats(0, None, |output| {
            if output.is_empty() {
                return Ok(());
            }
            // Every row of the map is the first one, moved down.
            let mut first_row = cpu.scratch::<[f32; 4]>(&[columns, anchors])?;
            for (column, cell) in first_row.chunks_mut(anchors).enumerate() {
                let x = (column * self.stride[1]) as f32;
                shift(base.as_chunks().0, [x, 0.0, x, 0.0], cell);
            }
            let task_rows = BYTES_PER_TASK.div_ceil(size_of_val(&*first_row));
            cpu.for_each_chunk(output.as_chunks_mut().0, task_rows * first_row.len(), |task, output| {
                for (row, output) in (task * task_rows..).zip(output.chunks_mut(first_row.len())) {
                    let y = (row * self.stride[0]) as f32;
                    dispatch!(cpu.level, _simd => shift(&first_row, [0.0, y, 0.0, y], output));
                }
                Ok(())
            })
        })
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        let ([columns, anchors], output) = (sizes(call)?, call.output_floats(0, None)?);
        let count = call.input(ROWS)?.len() * columns * anchors * 4;
        let priors = Priors {
            base: call.floats(BASE)?,
            output,
            count: count as i32,
            columns: columns as i32,
            base_values: anchors as i32 * 4,
            stride: self.stride.map(|stride| stride as i32),
        };
        // SAFETY: `count` is the size of the output.
        unsafe { call.device.launch("indexing_priors", Grid::over(count), &priors) }
    }
}

#[inline(always)]
fn shift(anchors: &[[f32; 4]], by: [f32; 4], shifted: &mut [[f32; 4]]) {
    for (shifted, anchor) in shifted.iter_mut().zip(anchors) {
        *shifted = std::array::from_fn(|field| anchor[field] + by[field]);
    }
}
