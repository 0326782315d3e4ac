//! A model's inputs: read from files or drawn at random, and checked against the graph.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use rustops::graph::{Extent, Signature, Value};
use rustops::tensor::{DType, HostTensor, element_count};
use rustops::{Error, Result, bail, ensure};

use super::output::one_line;
use super::tensors::{self, Role, Tensors};

/// A slip in --shape must not exhaust the memory.
const MOST_RANDOM_ELEMENTS: usize = 1 << 28;

#[derive(clap::Args)]
#[command(next_help_heading = "Inputs")]
pub struct InputChoice {
    /// A .npz or .npy file, NAME=FILE.npy, a test-data folder, or Polygraphy's saved inputs. May be repeated.
    /// Inputs not given are random
    #[arg(long, value_name = "IN")]
    inputs: Vec<PathBuf>,
    /// The shape of a random input, such as input=1x3x736x1280. May be repeated
    #[arg(long = "shape", value_name = "NAME=SHAPE", value_parser = parse_shape)]
    shapes: Vec<(String, Vec<usize>)>,
    /// The seed of the random inputs
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn parse_shape(text: &str) -> Result<(String, Vec<usize>), &'static str> {
    const EXPECTED: &str = "expected a name and sizes, such as input=1x3x736x1280";
    let (name, sizes) = text.rsplit_once('=').ok_or(EXPECTED)?;
    let sizes = sizes.split(['x', 'X', ',']).filter(|_| !sizes.is_empty()).map(|size| size.trim().parse());
    Ok((name.to_owned(), sizes.collect::<Result<_, _>>().map_err(|_| EXPECTED)?))
}

impl InputChoice {
    /// The tensors that --inputs names.
    pub fn read(&self, signature: &Signature) -> Result<Tensors> {
        let mut given = Tensors::new();
        let mut add = |name: &str, load: &dyn Fn() -> Result<HostTensor>| {
            find(signature, name)?;
            ensure!(given.insert(name.to_owned(), load()?.into()).is_none(), "input '{name}' is given twice");
            Ok(())
        };
        for path in &self.inputs {
            match path.to_str().and_then(|text| text.split_once('=')).filter(|_| !path.exists()) {
                Some((name, file)) => add(name, &|| tensors::read_npy(Path::new(file)))?,
                None => {
                    let saved = tensors::open(path, Role::Input, signature)?;
                    ensure!(!saved.is_empty(), "{} holds no tensor", path.display());
                    saved.iter().try_for_each(|(name, load)| add(name, load))?;
                }
            }
        }
        Ok(given)
    }

    /// Checks `given`, and draws each input that it lacks.
    pub fn complete(&self, signature: &Signature, mut given: Tensors) -> Result<Tensors> {
        let mut shapes: BTreeMap<_, _> = self.shapes.iter().cloned().collect();
        for (name, tensor) in &given {
            let (expected, actual) = (element_type(find(signature, name)?)?, tensor.dtype());
            ensure!(actual == expected, "input '{name}' is {actual}, but the model takes {expected}");
            let asked = shapes.insert(name.clone(), tensor.shape().to_vec());
            ensure!(
                asked.is_none_or(|asked| asked == tensor.shape()),
                "input '{name}' has shape {:?} in its file, and another in --shape",
                tensor.shape()
            );
        }
        let mut named_sizes = HashMap::new();
        for (name, shape) in &shapes {
            let input = find(signature, name)?;
            check_shape(input, shape)?;
            for (extent, &size) in input.dims.iter().flatten().zip(shape) {
                if let Extent::Named(axis) = extent {
                    named_sizes.insert(axis.as_str(), size);
                }
            }
        }
        let mut rng = fastrand::Rng::with_seed(self.seed);
        for input in
            signature.inputs.iter().filter(|input| !input.optional || shapes.contains_key(&input.name))
        {
            if !given.contains_key(&input.name) {
                let shape =
                    shapes.get(&input.name).cloned().map_or_else(|| own_shape(input, &named_sizes), Ok)?;
                given.insert(input.name.clone(), random(input, &shape, &mut rng)?.into());
                eprintln!("note: input '{}' is random, with shape {shape:?}", one_line(&input.name));
            }
        }
        Ok(given)
    }
}

fn find<'a>(signature: &'a Signature, name: &str) -> Result<&'a Value> {
    signature.inputs.iter().find(|input| input.name == name).ok_or_else(|| {
        let names: Vec<_> = signature.required_inputs().map(|input| format!("'{}'", input.name)).collect();
        Error::invalid(format!("the model has no input '{name}'. Its inputs are: {}", names.join(", ")))
    })
}

pub fn element_type(input: &Value) -> Result<DType> {
    let dtype = input.dtype.filter(|&dtype| dtype != DType::String);
    dtype.ok_or_else(|| Error::invalid(format!("input '{}' is not a numeric tensor", input.name)))
}

pub fn check_shape(input: &Value, shape: &[usize]) -> Result<()> {
    let fits = |(extent, size): (&Extent, &usize)| !matches!(extent, Extent::Fixed(own) if own != size);
    ensure!(
        input.dims.as_ref().is_none_or(|dims| dims.len() == shape.len() && dims.iter().zip(shape).all(fits)),
        "input '{}' has shape {shape:?}, but the model takes {}",
        input.name,
        input.shape_text()
    );
    Ok(())
}

/// A dynamic axis takes its size from another input's axis of the same name. The first is otherwise 1.
fn own_shape(input: &Value, named_sizes: &HashMap<&str, usize>) -> Result<Vec<usize>> {
    let size = |(axis, extent): (usize, &Extent)| match extent {
        Extent::Fixed(size) => Some(*size),
        Extent::Named(name) if named_sizes.contains_key(name.as_str()) => Some(named_sizes[name.as_str()]),
        _ => (axis == 0).then_some(1),
    };
    let Some(shape) = input.dims.as_ref().and_then(|dims| dims.iter().enumerate().map(size).collect()) else {
        let (name, shape) = (&input.name, input.shape_text());
        bail!("input '{name}' is {shape}: give it with --inputs, or its sizes with --shape {name}=AxBx...");
    };
    Ok(shape)
}

fn random(input: &Value, shape: &[usize], rng: &mut fastrand::Rng) -> Result<HostTensor> {
    ensure!(
        element_count(shape)? <= MOST_RANDOM_ELEMENTS,
        "input '{}' with shape {shape:?} is over the limit of {MOST_RANDOM_ELEMENTS} random elements",
        input.name
    );
    let dtype = element_type(input)?;
    let draw = || match dtype {
        _ if tensors::is_float(dtype) => rng.f64() * 2.0 - 1.0,
        DType::U8 => rng.u8(..).into(),
        // Other integers are often indices, so they stay small.
        _ => rng.u8(0..2).into(),
    };
    Ok(tensors::from_values(dtype, shape, std::iter::repeat_with(draw)))
}
