//! `grid_sampler` as PyTorch's ATen fallback writes it, with its settings as inputs.

use super::{GRID_SAMPLER, GridSample, cuda};
use crate::cpu::Cpu;
use crate::cuda::Gpu;
use crate::ops::{Attribute, Attributes, Call, Declaration, Dim, Op, Port, Shapes};
use crate::tensor::HostTensor;
use crate::{Result, ensure};

const SETTINGS: &[usize] = &[2, 3, 4];

pub const ATEN: Declaration = Declaration {
    name: "ATen",
    domains: &["org.pytorch.aten", ""],
    any_domain: false,
    selector: Some(("operator", &["grid_sampler", "grid_sampler_2d", "grid_sampler_3d"])),
    inputs: &[
        Port::main("input"),
        Port::any("grid"),
        Port::any("interpolation_mode"),
        Port::any("padding_mode"),
        Port::any("align_corners"),
    ],
    host_inputs: SETTINGS,
    build: |attributes| {
        ATEN.check_selector(attributes)?;
        Ok(Box::new(Aten { any_mode: GridSample::parse(&Attributes(&|_| None))? }))
    },
    cuda_example: Some(|rng| {
        let case = cuda::example(rng, [2, 6, 9, 2], 1.3)
            .attribute("operator", Attribute::Text("grid_sampler".into()));
        [0i64, 1, 1].iter().fold(case, |case, &setting| case.input(HostTensor::new(&[], &[setting])))
    }),
    ..GRID_SAMPLER
};

struct Aten {
    /// For what the settings do not change.
    any_mode: GridSample,
}

/// Each setting's input is named as `grid_sampler`'s attribute is.
fn read_settings<Device>(call: &Call<Device>) -> Result<GridSample> {
    let read = |&input: &usize| {
        ensure!(call.input(input)?.len() == 1, "{} must hold one value", call.describe(input));
        Ok((call.name(input), Attribute::from(call.host_input(input)?)))
    };
    let settings: Vec<_> = SETTINGS.iter().map(read).collect::<Result<_>>()?;
    GridSample::parse(&Attributes(&|name| settings.iter().find(|own| own.0 == name).map(|own| own.1.clone())))
}

impl Op for Aten {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        self.any_mode.output_shapes(inputs)
    }

    fn batched_inputs(&self, inputs: &Shapes) -> &'static [usize] {
        self.any_mode.batched_inputs(inputs)
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        read_settings(call)?.run_cpu(call)
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        read_settings(call)?.run_cuda(call)
    }
}
