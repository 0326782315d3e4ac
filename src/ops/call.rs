//! One run of one node: its inputs, a way to its outputs, and the device.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;

use half::f16;

use super::limits::{Allowance, Limit, MAX_ELEMENTS, OUTPUT_VALUES};
use super::{Declaration, Dim, Op, Shapes};
use crate::cpu::floats::{Floats, Values, fill_halves};
use crate::cpu::{Cpu, initialize_arbitrarily, prefer_huge_pages};
use crate::tensor::{DType, Element, HostTensor, bounding_count, element_count};
use crate::{Error, Result, bail, ensure};

/// A dense, row-major tensor in the memory of the device that runs the call.
#[derive(Clone, Debug)]
pub struct Tensor<'a> {
    dtype: DType,
    shape: Vec<usize>,
    address: *const u8,
    is_on_gpu: bool,
    memory: PhantomData<&'a [u8]>,
}

impl<'a> Tensor<'a> {
    /// # Safety
    /// Unless it is empty, `address` holds such a tensor, initialised, aligned to its element and unchanged
    /// for `'a`. It is in host memory, unless [`on_gpu`](Self::on_gpu) is called before any other method.
    pub unsafe fn new(dtype: DType, shape: Vec<usize>, address: *const u8) -> Self {
        Self { dtype, shape, address, is_on_gpu: false, memory: PhantomData }
    }

    /// # Safety
    /// It is in the memory of the GPU whose calls it is given to.
    pub unsafe fn on_gpu(self) -> Self {
        Self { is_on_gpu: true, ..self }
    }

    pub fn is_on_gpu(&self) -> bool {
        self.is_on_gpu
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn address(&self) -> *const u8 {
        self.address
    }

    pub fn len(&self) -> usize {
        if self.is_empty() { 0 } else { self.shape.iter().product() }
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Strings have no bytes to show.
    ///
    /// # Panics
    /// If the tensor is on a GPU.
    pub fn bytes(&self, _: &Cpu) -> &'a [u8] {
        self.host_bytes()
    }

    fn host_bytes(&self) -> &'a [u8] {
        assert!(!self.is_on_gpu, "the tensor is on a GPU");
        if self.is_empty() || self.dtype == DType::String {
            // Aligned, so that it can be cast to any element type.
            return bytemuck::cast_slice::<u64, u8>(&[]);
        }
        // SAFETY: `new`'s caller vouched for the memory, which is the host's.
        unsafe { std::slice::from_raw_parts(self.address, self.len() * self.dtype.size()) }
    }

    pub fn floats<'c>(&self, cpu: &Cpu<'c>) -> Result<Floats<'c>>
    where
        'a: 'c,
    {
        match self.dtype {
            DType::F32 => Ok(Floats::Borrowed(bytemuck::cast_slice(self.bytes(cpu)))),
            DType::F16 => Floats::widen(cpu, bytemuck::cast_slice(self.bytes(cpu))),
            other => bail!("expected f32 or f16, not {other}"),
        }
    }

    pub fn ints<'c>(&self, cpu: &Cpu<'c>) -> Result<Values<'c, i64>>
    where
        'a: 'c,
    {
        let bytes = self.bytes(cpu);
        match self.dtype {
            DType::I64 => Ok(Values::Borrowed(bytemuck::cast_slice(bytes))),
            DType::I32 => {
                let mut wide = cpu.scratch(&[self.len()])?;
                let narrow: &[i32] = bytemuck::cast_slice(bytes);
                wide.iter_mut().zip(narrow).for_each(|(wide, &narrow)| *wide = narrow.into());
                Ok(Values::Widened(wide))
            }
            other => bail!("expected i32 or i64, not {other}"),
        }
    }
}

impl<'a> From<&'a HostTensor> for Tensor<'a> {
    fn from(tensor: &'a HostTensor) -> Self {
        // SAFETY: the borrow keeps the tensor alive and unchanged.
        unsafe { Self::new(tensor.dtype(), tensor.shape().to_vec(), tensor.bytes().as_ptr()) }
    }
}

/// Where a call's outputs go.
///
/// # Safety
/// `allocate` must return memory for such a tensor on the device of any call that `self` can be given to,
/// aligned to its element, that stays valid and otherwise unused while `self` lives. It need not be
/// initialised.
/// An empty tensor may have any address.
pub unsafe trait Outputs {
    /// Whether the node has this output. An optional one may be left out.
    fn is_wanted(&self, index: usize) -> bool;

    fn allocate(&self, index: usize, dtype: DType, shape: &[usize]) -> Result<*mut u8>;
}

pub struct Call<'a, Device> {
    pub device: Device,
    pub(super) declaration: &'a Declaration,
    inputs: Vec<Option<Tensor<'a>>>,
    outputs: &'a dyn Outputs,
    output_shapes: RefCell<Vec<Option<Vec<Dim>>>>,
    /// A bit for each output that has been handed out.
    allocated: Cell<u64>,
}

impl<'a, Device> Call<'a, Device> {
    pub fn new(
        device: Device,
        declaration: &'a Declaration,
        op: &dyn Op,
        inputs: Vec<Option<Tensor<'a>>>,
        outputs: &'a dyn Outputs,
    ) -> Result<Self> {
        for (input, port) in inputs.iter().zip(declaration.inputs) {
            input.as_ref().map(|input| check_size(port.name, &input.shape)).transpose()?;
        }
        let output_shapes = RefCell::new(op.output_shapes(&shapes_of(&inputs)));
        let call = Self { device, declaration, inputs, outputs, output_shapes, allocated: Cell::new(0) };
        // Before any work, since kernels size their scratch memory by their outputs.
        for output in (0..call.output_shapes.borrow().len()).filter(|&output| call.wants_output(output)) {
            call.output_shape(output, None).map(|shape| call.check_output(output, &shape)).transpose()?;
        }
        Ok(call)
    }

    pub(super) fn input_shapes(&self) -> Shapes {
        shapes_of(&self.inputs)
    }

    pub(super) fn limit(&self, allowance: Allowance) -> Limit {
        Limit { allowance, inputs: self.inputs.iter().flatten().map(Tensor::len).sum() }
    }

    pub fn optional(&self, input: usize) -> Option<&Tensor<'a>> {
        self.inputs.get(input)?.as_ref()
    }

    pub fn input(&self, input: usize) -> Result<&Tensor<'a>> {
        self.optional(input).ok_or_else(|| Error::invalid(format!("input {} is missing", self.name(input))))
    }

    pub fn name(&self, input: usize) -> &'static str {
        self.declaration.inputs[input].name
    }

    /// An input's name and shape, for messages.
    pub fn describe(&self, input: usize) -> String {
        format!("{} {:?}", self.name(input), self.optional(input).map_or(&[][..], Tensor::shape))
    }

    /// The sizes of an input that must have `RANK` axes.
    pub fn dims<const RANK: usize>(&self, input: usize) -> Result<[usize; RANK]> {
        let dims = self.input(input)?.shape().try_into();
        dims.map_err(|_| Error::invalid(format!("{} must have {RANK} axes", self.describe(input))))
    }

    /// Checks an input's shape against the one that input `source` implies for it.
    pub fn expect_shape(&self, input: usize, expected: &[usize], source: usize) -> Result<()> {
        ensure!(
            self.input(input)?.shape() == expected,
            "{} does not fit {}: expected {expected:?}",
            self.describe(input),
            self.describe(source)
        );
        Ok(())
    }

    /// A copy of one of the declaration's `host_inputs`.
    pub fn host_input(&self, input: usize) -> Result<HostTensor> {
        let tensor = self.input(input)?;
        ensure!(tensor.dtype() != DType::String, "{} must hold numbers", self.name(input));
        let mut copy = HostTensor::try_filled(tensor.dtype(), tensor.shape(), 0)?;
        copy.bytes_mut().copy_from_slice(tensor.host_bytes());
        Ok(copy)
    }

    pub fn wants_output(&self, output: usize) -> bool {
        self.outputs.is_wanted(output)
    }

    pub fn output_dtype(&self, output: usize) -> Result<DType> {
        let main = self.input(self.declaration.main_input().unwrap_or(0))?.dtype;
        Ok(self.declaration.outputs[output].dtype_for(main).unwrap_or(main))
    }

    /// Gives an output the shape that an input's values decide, before it is allocated.
    pub(super) fn settle_shape(&self, output: usize, shape: &[usize]) {
        self.output_shapes.borrow_mut()[output] = Some(shape.iter().copied().map(Dim::Fixed).collect());
    }

    /// Allocates an output, once, and returns its address and element count.
    /// `count` stands in for the size that [`Op::output_shapes`] left unknown.
    pub fn allocate(&self, output: usize, count: Option<usize>) -> Result<(*mut u8, usize)> {
        let name = self.declaration.outputs[output].name;
        let Some(shape) = self.output_shape(output, count) else {
            bail!("the inputs give output {name} no valid shape");
        };
        let len = self.check_output(output, &shape)?;
        let allocated = self.allocated.replace(self.allocated.get() | 1 << output);
        assert!(allocated & 1 << output == 0, "output {name} was allocated twice");
        Ok((self.outputs.allocate(output, self.output_dtype(output)?, &shape)?, len))
    }

    fn output_shape(&self, output: usize, count: Option<usize>) -> Option<Vec<usize>> {
        self.output_shapes.borrow()[output].as_ref()?.iter().map(|dim| dim.size().or(count)).collect()
    }

    fn check_output(&self, output: usize, shape: &[usize]) -> Result<usize> {
        let name = self.declaration.outputs[output].name;
        let len = check_size(name, shape)?;
        self.limit(OUTPUT_VALUES).check(&[len]).map_err(|error| error.within(format!("{name} {shape:?}")))?;
        Ok(len)
    }
}

impl<'a> Call<'a, Cpu<'a>> {
    /// An f32 or f16 input, as f32.
    pub fn floats(&self, input: usize) -> Result<Floats<'a>> {
        self.input(input)?.floats(&self.device).map_err(|error| error.within(self.name(input)))
    }

    /// An i32 or i64 input, as i64.
    pub fn ints(&self, input: usize) -> Result<Values<'a, i64>> {
        self.input(input)?.ints(&self.device).map_err(|error| error.within(self.name(input)))
    }

    /// An output's memory, with arbitrary contents. `count` is as in [`allocate`](Self::allocate).
    pub fn output_bytes(&self, output: usize, count: Option<usize>) -> Result<&'a mut [u8]> {
        let (address, len) = self.allocate(output, count)?;
        if len == 0 {
            return Ok(bytemuck::cast_slice_mut::<u64, u8>(&mut []));
        }
        let bytes = len * self.output_dtype(output)?.size();
        prefer_huge_pages(address, bytes);
        // SAFETY: `Outputs` vouches for the memory, and `allocate` hands it out only once.
        unsafe {
            initialize_arbitrarily(address, bytes);
            Ok(std::slice::from_raw_parts_mut(address, bytes))
        }
    }

    pub fn output<T: Element>(&self, output: usize, count: Option<usize>) -> Result<&'a mut [T]> {
        assert_eq!(self.output_dtype(output)?, T::DTYPE);
        Ok(bytemuck::cast_slice_mut(self.output_bytes(output, count)?))
    }

    /// Lets `fill` write an f32 or f16 output as f32.
    pub fn fill_floats(
        &self,
        output: usize,
        count: Option<usize>,
        fill: impl FnOnce(&mut [f32]) -> Result<()>,
    ) -> Result<()> {
        match self.output_dtype(output)? {
            DType::F16 => fill_halves(&self.device, self.output::<f16>(output, count)?, fill),
            _ => fill(self.output(output, count)?),
        }
    }
}

/// Absent inputs at the end are left out, so that none is taken for one of unknown rank.
fn shapes_of(inputs: &[Option<Tensor>]) -> Shapes {
    let count = inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
    let dims = |input: &Tensor| input.shape.iter().copied().map(Dim::Fixed).collect();
    Shapes(inputs[..count].iter().map(|input| input.as_ref().map(dims)).collect())
}

fn check_size(name: &str, shape: &[usize]) -> Result<usize> {
    // An empty tensor's other sizes are bounded too, because kernels multiply them.
    ensure!(
        bounding_count(shape) <= MAX_ELEMENTS,
        "{name} {shape:?} is over the limit of {MAX_ELEMENTS} elements in a tensor"
    );
    element_count(shape)
}
