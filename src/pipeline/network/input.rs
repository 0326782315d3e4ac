//! A network's input tensor. A GPU is sent 8-bit pixels, and makes the floats itself.

use std::ffi::{CStr, CString};

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::Item;
use crate::cuda::{Floats, Gpu, NormalizePicture, Pointer, has_kernels};
use crate::memory::{Place, Region, host};
use crate::pipeline::preprocess::Normalization;
use crate::runtime::{Runner, Value, parallel};
use crate::tensor::DType;
use crate::{Result, ensure};

/// The runner's slots.
const TENSOR: usize = 0;
const PIXELS: usize = 1;

pub struct Input {
    name: CString,
    dtype: DType,
    /// Kept from run to run, since new pages cost more than filling them.
    floats: Vec<f32>,
    halves: Vec<f16>,
}

impl Input {
    pub fn new(name: CString, dtype: DType) -> Result<Self> {
        ensure!(matches!(dtype, DType::F32 | DType::F16), "the network's input is {dtype}, not f32 or f16");
        Ok(Self { name, dtype, floats: Vec::new(), halves: Vec::new() })
    }

    pub fn trim(&mut self) {
        if !host::may_keep(size_of_val(&self.floats[..])) {
            (self.floats, self.halves) = Default::default();
        }
    }

    /// The items' plans have one size.
    ///
    /// # Safety
    /// The runner is waited for, and the value and its run's outputs are gone, before either is used again.
    pub unsafe fn fill(
        &mut self,
        runner: &mut Runner,
        normalization: &Normalization,
        items: &[Item],
    ) -> Result<(&CStr, Value)> {
        let [width, height] = items[0].view.plan.size();
        let shape = vec![items.len(), normalization.channels, height, width];
        let len = shape.iter().product();
        if runner.place() != Place::Host && has_kernels() {
            // SAFETY: as the caller promises.
            return Ok((&self.name, unsafe {
                fill_on_gpu(runner, normalization, items, self.dtype, shape)
            }?));
        }
        let floats = first(&mut self.floats, len)?;
        let write = |(Item { picture, view }, planes): (&Item, &mut [f32])| {
            normalization.write(&*view.plan.pixels(picture)?, view.plan, planes);
            Ok(())
        };
        parallel::map(items.iter().zip(floats.chunks_exact_mut(len / items.len())), write)
            .into_iter()
            .collect::<Result<()>>()?;
        let mut bytes = bytemuck::cast_slice(floats);
        if self.dtype == DType::F16 {
            let halves = first(&mut self.halves, len)?;
            halves.convert_from_f32_slice(floats);
            bytes = bytemuck::cast_slice(halves);
        }
        // SAFETY: as the caller promises.
        Ok((&self.name, unsafe { runner.input(TENSOR, self.dtype, shape, [Region::of(bytes)].into_iter()) }?))
    }
}

fn first<T: Clone + Default>(buffer: &mut Vec<T>, len: usize) -> Result<&mut [T]> {
    if buffer.len() < len {
        *buffer = Vec::new();
        *buffer = host::zeros(len)?;
    }
    Ok(&mut buffer[..len])
}

/// # Safety
/// As for [`Input::fill`].
unsafe fn fill_on_gpu(
    runner: &mut Runner,
    normalization: &Normalization,
    items: &[Item],
    dtype: DType,
    shape: Vec<usize>,
) -> Result<Value> {
    let pictures = parallel::map(items, |item| item.view.plan.pixels(item.picture));
    let pictures: Vec<_> = pictures.into_iter().collect::<Result<_>>()?;
    let pieces = pictures.iter().map(|picture| Region::of(picture.pixels()));
    let (Normalization { channels, is_bgr, mean, std }, len) = (*normalization, shape[1..].iter().product());
    // SAFETY: as the caller promises. The pixels are pageable, so they are done with once they are queued.
    // Each launch reads its own picture, and fills its own part of the tensor.
    unsafe {
        let uploaded =
            runner.input(PIXELS, DType::U8, vec![pieces.clone().map(|piece| piece.len).sum()], pieces)?;
        let tensor = runner.blank_input(TENSOR, dtype, shape)?;
        let stream =
            runner.session().options().gpu.as_ref().map_or(std::ptr::null_mut(), |gpu| gpu.stream.raw());
        let gpu = Gpu::new(stream, "pre-processing")?;
        let (mut pixels, mut planes) =
            (Pointer::new(uploaded.region().address), Floats::new(dtype, tensor.region().address)?);
        for (picture, Item { view, .. }) in pictures.iter().zip(items) {
            let margin = view.plan.margin();
            let [size, corner, canvas] =
                [picture.size(), margin.corner, view.plan.size()].map(|own| own.map(|side| side as i32));
            let (channels, is_bgr, fill) = (channels as i32, is_bgr.into(), margin.fill);
            gpu.normalize_picture(&NormalizePicture {
                pixels,
                planes,
                size,
                corner,
                canvas,
                channels,
                is_bgr,
                mean,
                deviation: std,
                fill,
            })?;
            (pixels, planes) = (pixels.skip(picture.pixels().len()), planes.skip(len));
        }
        gpu.finish().map(|()| tensor)
    }
}
