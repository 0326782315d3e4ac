//! Instance normalisation and the LayerNorm plugins. Each normalises the rows of a matrix.

mod cpu;
mod cuda;

use super::standalone::Case;
use super::{Attributes, Call, Declaration, Dim, Op, Port, Shapes};
use crate::cpu::Cpu;
use crate::cuda::{Floats, Gpu};
use crate::tensor::HostTensor;
use crate::{Result, ensure};

const LAYER_NORM: Declaration = Declaration {
    inputs: &[Port::main("input"), Port::any("gamma").optional(), Port::any("beta").optional()],
    outputs: &[Port::main("output")],
    cuda_example: Some(|rng| example(rng, [3, 5, 200], 200)),
    ..Declaration::new("TRTLayerNormalizationv2", |attributes| Ok(Box::new(LayerNorm::parse(attributes)?)))
};

pub const OPS: &[Declaration] = &[
    Declaration {
        inputs: &[Port::main("input"), Port::any("scale"), Port::any("bias")],
        outputs: &[Port::main("output")],
        cuda_example: Some(|rng| example(rng, [2, 3, 2500], 3)),
        ..Declaration::new("TRTInstanceNormalization", |attributes| {
            Ok(Box::new(InstanceNorm::parse(attributes)?))
        })
    },
    Declaration { name: "LayerNorm", any_domain: false, ..LAYER_NORM },
    LAYER_NORM,
];

const INPUT: usize = 0;
const SCALE: usize = 1;
const BIAS: usize = 2;

/// The input as a matrix whose rows are normalised one by one.
#[derive(Clone, Copy, Debug)]
struct Rows {
    len: usize,
    epsilon: f32,
    /// Row `r` takes scale and bias number `r % channels`. With `None`, each column has its own.
    channels: Option<usize>,
}

fn example(rng: &mut fastrand::Rng, shape: [usize; 3], scales: usize) -> Case {
    let mut draw = |shape: &[usize]| HostTensor::random(shape, -1.0..2.0, rng);
    Case::default().input(draw(&shape)).input(draw(&[scales])).input(draw(&[scales]))
}

fn read_epsilon(attributes: &Attributes) -> Result<f32> {
    attributes.float("epsilon", Some(1e-5))
}

fn same_shape(inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
    vec![inputs.of(INPUT).map(<[Dim]>::to_vec)]
}

#[derive(Clone, Copy, Debug)]
pub struct InstanceNorm {
    pub epsilon: f32,
}

impl InstanceNorm {
    pub fn parse(attributes: &Attributes) -> Result<Self> {
        Ok(Self { epsilon: read_epsilon(attributes)? })
    }

    fn rows<Device>(&self, call: &Call<Device>) -> Result<Rows> {
        let shape = call.input(INPUT)?.shape();
        ensure!(shape.len() >= 3, "{} must have at least 3 axes", call.describe(INPUT));
        call.expect_shape(SCALE, &shape[1..2], INPUT)?;
        call.expect_shape(BIAS, &shape[1..2], INPUT)?;
        Ok(Rows { len: shape[2..].iter().product(), epsilon: self.epsilon, channels: Some(shape[1]) })
    }
}

impl Op for InstanceNorm {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        same_shape(inputs)
    }

    fn batched_inputs(&self, _: &Shapes) -> &'static [usize] {
        &[INPUT]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let rows = self.rows(call)?;
        let (input, scale, bias) = (call.floats(INPUT)?, call.floats(SCALE)?, call.floats(BIAS)?);
        let affine = [Some(&*scale), Some(&*bias)];
        call.fill_floats(0, None, |output| cpu::normalize(&call.device, rows, &input, affine, output))
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        // SAFETY: `rows` checks every shape.
        unsafe { cuda::normalize(call, self.rows(call)?, [call.floats(SCALE)?, call.floats(BIAS)?]) }
    }
}

#[derive(Clone, Debug)]
pub struct LayerNorm {
    pub epsilon: f32,
    /// The first axis that is normalised over. Without it, the scale's shape tells.
    pub axis: Option<i64>,
    /// The scale and the bias, where attributes hold them.
    pub stored: [Option<Vec<f32>>; 2],
}

impl LayerNorm {
    pub fn parse(attributes: &Attributes) -> Result<Self> {
        let stored = |name| attributes.floats(attributes.spelling_of("LayerNorm", name));
        Ok(Self {
            epsilon: read_epsilon(attributes)?,
            axis: attributes.ints("axis")?.map(|_| attributes.int("axis", None)).transpose()?,
            stored: [stored("gamma")?, stored("beta")?],
        })
    }

    fn rows<Device>(&self, call: &Call<Device>) -> Result<Rows> {
        let shape = call.input(INPUT)?.shape();
        // Leading axes of 1 only broadcast, and are not normalised over.
        let scale_rank =
            call.optional(SCALE).map(|scale| scale.shape().iter().skip_while(|&&n| n == 1).count());
        let axis = self.axis.unwrap_or(-(scale_rank.unwrap_or(1).max(1) as i64));
        let rank = shape.len() as i64;
        ensure!((-rank..rank).contains(&axis), "{} has no axis {axis}", call.describe(INPUT));
        let len = shape[axis.rem_euclid(rank) as usize..].iter().product();
        for (input, stored) in [SCALE, BIAS].into_iter().zip(&self.stored) {
            let given = call.optional(input).map(|tensor| tensor.len()).or(stored.as_ref().map(Vec::len));
            let given = given.unwrap_or(len);
            ensure!(
                given == len,
                "{} has {given} values, but {} has {len} from axis {axis} on",
                call.name(input),
                call.describe(INPUT)
            );
        }
        Ok(Rows { len, epsilon: self.epsilon, channels: None })
    }
}

impl Op for LayerNorm {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        same_shape(inputs)
    }

    fn batched_inputs(&self, inputs: &Shapes) -> &'static [usize] {
        let rank = |input| inputs.of(input).map_or(1, <[Dim]>::len).max(1) as i64;
        let axis = self.axis.unwrap_or(-rank(SCALE));
        if axis > 0 || (1 - rank(INPUT)..0).contains(&axis) { &[INPUT] } else { &[] }
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (rows, input) = (self.rows(call)?, call.floats(INPUT)?);
        let given = |input| call.optional(input).map(|_| call.floats(input)).transpose();
        let given = [given(SCALE)?, given(BIAS)?];
        let affine = [0, 1].map(|i| given[i].as_deref().or(self.stored[i].as_deref()));
        call.fill_floats(0, None, |output| cpu::normalize(&call.device, rows, &input, affine, output))
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        let find = |input, stored: &Option<Vec<f32>>| match (call.optional(input), stored) {
            (Some(_), _) => call.floats(input),
            (None, Some(stored)) => call.device.upload(stored).map(Floats::from),
            (None, None) => Ok(Floats::default()),
        };
        let affine = [find(SCALE, &self.stored[0])?, find(BIAS, &self.stored[1])?];
        // SAFETY: `rows` checks every shape.
        unsafe { cuda::normalize(call, self.rows(call)?, affine) }
    }
}
