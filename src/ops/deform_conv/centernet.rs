//! DCNv2 as CenterNet's and FairMOT's exporters write it: the mask may be logits that follow the offsets, and
//! the settings may be JSON.

use serde_json::{Map, Value};

use super::{DeformConv, DeformConvParameters, Mask, OPS, example};
use crate::cpu::Cpu;
use crate::cuda::Gpu;
use crate::ops::standalone::Case;
use crate::ops::{Attribute, Attributes, Call, Constants, Declaration, Dim, Op, Port, Shapes};
use crate::tensor::HostTensor;
use crate::{Error, Result};

pub const DCN_V2: Declaration = Declaration {
    inputs: &[
        Port::main("input"),
        Port::any("offset"),
        Port::any("weight_or_mask"),
        Port::any("bias_or_weight").optional(),
        Port::any("bias").optional(),
    ],
    outputs: OPS[0].outputs,
    cuda_example: Some(|rng| example(rng, true)),
    ..Declaration::new("DCNv2_TRT", |attributes| {
        let separate = with_settings(attributes, |settings| DeformConv::read(settings, true))?;
        Ok(Box::new(EitherForm { joined: joined(attributes)?, separate }))
    })
};

pub const PLUGIN: Declaration = Declaration {
    domains: &[""],
    any_domain: false,
    selector: Some(("name", &["DCNv2"])),
    inputs: &[Port::main("input"), Port::any("offset"), Port::any("weight"), Port::any("bias").optional()],
    outputs: OPS[0].outputs,
    cuda_example: Some(|rng| {
        let case = Case::default().attribute("name", Attribute::Text("DCNv2".into()));
        let shapes: [&[usize]; 4] = [&[2, 8, 5, 7], &[2, 27, 5, 7], &[6, 8, 3, 3], &[6]];
        shapes.iter().fold(case, |case, shape| case.input(HostTensor::random(shape, -1.0..1.0, rng)))
    }),
    ..Declaration::new("Plugin", |attributes| {
        PLUGIN.check_selector(attributes)?;
        Ok(Box::new(joined(attributes)?))
    })
};

/// The attributes of the ops in this file.
pub struct CenterNetParameters(pub DeformConvParameters);

impl CenterNetParameters {
    pub fn parse(attributes: &Attributes) -> Result<Self> {
        with_settings(attributes, DeformConvParameters::parse).map(Self)
    }
}

/// Calls `read` with the node's attributes, and behind them the members of the JSON object in `info`.
fn with_settings<T>(attributes: &Attributes, read: impl FnOnce(&Attributes) -> Result<T>) -> Result<T> {
    let info: Map<String, Value> = match attributes.text("info", Some(""))?.as_str() {
        "" => Map::new(),
        text => serde_json::from_str(text)
            .map_err(|error| Error::invalid(format!("attribute 'info' must be a JSON object: {error}")))?,
    };
    // A node that gives no padding has the plugins' fixed one.
    let fixed = |name: &str| (name == "padding").then(|| Attribute::Ints(vec![1]));
    read(&Attributes(&|name| {
        attributes.0(name).or_else(|| info.get(name).map(from_json)).or_else(|| fixed(name))
    }))
}

fn from_json(value: &Value) -> Attribute {
    let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let ints: Option<_> = list.iter().map(Value::as_i64).collect();
    ints.map_or_else(|| Attribute::Text(value.to_string()), Attribute::Ints)
}

/// For inputs (input, offsets and mask logits, weight, bias).
fn joined(attributes: &Attributes) -> Result<DeformConv> {
    let plain = with_settings(attributes, |settings| DeformConv::read(settings, false))?;
    Ok(DeformConv { mask: Mask::Logits, ..plain })
}

/// Exporters write one name for both forms. The fourth input tells them apart: it is a bias or a weight.
struct EitherForm {
    joined: DeformConv,
    separate: DeformConv,
}

const FOURTH: usize = 3;

impl EitherForm {
    fn for_shapes(&self, inputs: &Shapes) -> Option<&DeformConv> {
        match (inputs.0.len(), inputs.of(FOURTH)) {
            (5.., _) | (_, Some([_, _, _, _])) => Some(&self.separate),
            (..=FOURTH, _) | (_, Some(_)) => Some(&self.joined),
            _ => None,
        }
    }

    fn for_call<Device>(&self, call: &Call<Device>) -> &DeformConv {
        self.for_shapes(&call.input_shapes()).unwrap_or(&self.joined)
    }
}

impl Op for EitherForm {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        match self.for_shapes(inputs) {
            Some(form) => form.output_shapes(inputs),
            None => vec![Some(vec![inputs.dim(0, 0), Dim::Unknown, Dim::Unknown, Dim::Unknown])],
        }
    }

    fn batched_inputs(&self, inputs: &Shapes) -> &'static [usize] {
        self.for_shapes(inputs).map_or(&[], |form| form.batched_inputs(inputs))
    }

    fn prepare(&mut self, constants: &mut Constants) -> Result<()> {
        match (constants.loaded().len(), constants.get(FOURTH).map(|fourth| fourth.shape().len())) {
            (_, Some(4)) => self.separate.prepare(constants),
            (..=FOURTH, _) | (_, Some(_)) => self.joined.prepare(constants),
            _ => Ok(()),
        }
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        self.for_call(call).run_cpu(call)
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        self.for_call(call).run_cuda(call)
    }
}
