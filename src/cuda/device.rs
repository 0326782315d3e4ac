//! What is kept for each GPU, from its first use until the process ends.

use std::collections::BTreeMap;
use std::ffi::CStr;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use parking_lot::Mutex;

use super::blas::Blas;
use super::driver::{Handle, call, device_count, get};
use super::modules::Modules;
use super::workspace::KEPT_WORKSPACE;
use crate::{Error, Result};

pub(super) struct Device {
    pub ordinal: usize,
    /// The primary context, which ONNX Runtime and Triton use too.
    context: Handle<sys::CUctx_st>,
    /// A sliced GPU has none.
    pub pool: Option<Handle<sys::CUmemPoolHandle_st>>,
    pub cache_bytes: usize,
    pub modules: Modules,
    /// For streams that are not ours.
    pub blas: Blas,
}

impl Device {
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static DEVICES: Mutex<BTreeMap<usize, &Device>> = Mutex::new(BTreeMap::new());
        let mut devices = DEVICES.lock();
        if let Some(device) = devices.get(&ordinal) {
            return Ok(device);
        }
        let device = Self::open(ordinal)?;
        Ok(devices.entry(ordinal).or_insert(Box::leak(Box::new(device))))
    }

    /// Also makes it current.
    ///
    /// # Safety
    /// `stream` is live.
    pub unsafe fn of_stream(stream: sys::CUstream) -> Result<&'static Self> {
        device_count()?;
        let mut context = std::ptr::null_mut();
        // SAFETY: as the caller promises.
        unsafe {
            call!(cuStreamGetCtx(stream, &mut context))?;
            call!(cuCtxSetCurrent(context))?;
            let device = Self::get(get!(cuCtxGetDevice())? as usize)?;
            if context != device.context.0 {
                device.make_current()?;
            }
            Ok(device)
        }
    }

    fn open(ordinal: usize) -> Result<Self> {
        let device = handle(ordinal)?;
        // SAFETY: the driver has started.
        unsafe {
            let context = get!(cuDevicePrimaryCtxRetain(device))?;
            call!(cuCtxSetCurrent(context))?;
            Ok(Self {
                ordinal,
                context: Handle(context),
                pool: create_pool(device).ok(),
                cache_bytes: attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize,
                modules: Modules::default(),
                blas: Blas::default(),
            })
        }
    }

    pub fn make_current(&self) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { call!(cuCtxSetCurrent(self.context.0)) }
    }
}

fn create_pool(device: sys::CUdevice) -> Result<Handle<sys::CUmemPoolHandle_st>> {
    let (threshold, mut kept) =
        (sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, KEPT_WORKSPACE as u64);
    // SAFETY: a device handle shows that the driver has started, and zero is the default of each property.
    unsafe {
        let mut properties: sys::CUmemPoolProps = std::mem::zeroed();
        properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        properties.location.id = device;
        let pool = get!(cuMemPoolCreate(&properties))?;
        call!(cuMemPoolSetAttribute(pool, threshold, (&raw mut kept).cast()))?;
        Ok(Handle(pool))
    }
}

fn handle(ordinal: usize) -> Result<sys::CUdevice> {
    let count = device_count()?;
    if ordinal >= count {
        return Err(Error::unavailable(format!("there is no GPU {ordinal}: the CUDA driver sees {count}")));
    }
    // SAFETY: the driver has started.
    unsafe { get!(cuDeviceGet(ordinal as i32)) }
}

fn attribute(device: sys::CUdevice, attribute: Attribute) -> Result<u32> {
    // SAFETY: a device handle shows that the driver has started.
    Ok(unsafe { get!(cuDeviceGetAttribute(attribute, device)) }? as u32)
}

#[derive(Clone, Debug)]
pub struct DeviceInfo {
    pub name: String,
    pub capability: (u32, u32),
    pub free_memory: usize,
}

pub fn device_info(device: usize) -> Result<DeviceInfo> {
    Device::get(device)?.make_current()?;
    let device = handle(device)?;
    let (mut name, mut total) = ([0u8; 256], 0);
    // SAFETY: the context is current, and the buffer is as long as stated.
    let free_memory = unsafe {
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
        get!(cuMemGetInfo_v2(&mut total))?
    };
    Ok(DeviceInfo {
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        capability: (
            attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ),
        free_memory,
    })
}
