//! Runs a case with memory whose earlier contents and whose failures are chosen.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::RefCell;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fearless_simd::Level;
use rustops::cpu::{Cpu, Host};
use rustops::ops::standalone::Case;
use rustops::ops::{Call, Declaration, Outputs};
use rustops::tensor::{DType, HostTensor};
use rustops::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub level: Level,
    pub threads: usize,
    /// What every byte of scratch memory and of the outputs holds at first.
    pub stale: u8,
    /// Whether the inputs count as constants, and the tasks run from last to first.
    pub is_contrary: bool,
    pub wants_optional_outputs: bool,
    /// The number of an allocation that fails.
    pub failing: Option<usize>,
    /// A larger output fails, and so does scratch space of many times that.
    pub most_output_bytes: usize,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            level: Level::new(),
            threads: 1,
            stale: 0xff,
            is_contrary: false,
            wants_optional_outputs: true,
            failing: None,
            most_output_bytes: 1 << 24,
        }
    }
}

impl Setup {
    /// # Panics
    /// If the op leaks scratch memory, or succeeds without one of its outputs.
    pub fn run(self, declaration: &Declaration, case: &Case) -> Result<Vec<HostTensor>> {
        let rig = Rig { setup: self, allocations: AtomicUsize::new(0), lent: Mutex::default() };
        let tensors = RefCell::new(vec![None; declaration.outputs.len()]);
        let outputs = RigOutputs { rig: &rig, declaration, tensors };
        let cpu = Cpu { host: &rig, level: self.level, threads: self.threads };
        let result = case.build(declaration).and_then(|mut op| {
            if self.is_contrary {
                case.prepare_cpu(&mut *op, cpu)?;
            }
            op.run_cpu(&Call::new(cpu, declaration, &*op, case.tensors(), &outputs)?)
        });
        assert!(rig.lent.lock().unwrap().is_empty(), "scratch memory was not given back");
        result?;
        let wanted =
            outputs.tensors.take().into_iter().enumerate().filter(|(index, _)| outputs.is_wanted(*index));
        Ok(wanted.map(|(_, tensor)| tensor.expect("an output is missing")).collect())
    }
}

struct Rig {
    setup: Setup,
    allocations: AtomicUsize,
    lent: Mutex<Vec<(usize, Layout)>>,
}

impl Rig {
    fn grants(&self, bytes: usize, most: usize) -> bool {
        self.setup.failing != Some(self.allocations.fetch_add(1, Relaxed)) && bytes <= most
    }
}

// SAFETY: each index is visited once, and each allocation is new.
unsafe impl Host for Rig {
    fn parallel_for(&self, count: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
        (0..count).for_each(|index| task(if self.setup.is_contrary { count - 1 - index } else { index }));
        Ok(())
    }

    /// The memory starts just past a cache line, so once aligned it has no slack to hide an overrun in.
    fn allocate(&self, bytes: usize) -> Option<NonNull<u8>> {
        self.grants(bytes, 16 * self.setup.most_output_bytes).then_some(())?;
        let layout = Layout::from_size_align(bytes + 1, 64).ok()?;
        // SAFETY: the layout is not empty, and only its bytes are written.
        unsafe {
            let start = NonNull::new(System.alloc(layout))?;
            start.write_bytes(self.setup.stale, layout.size());
            self.lent.lock().unwrap().push((start.addr().get(), layout));
            Some(start.add(1))
        }
    }

    unsafe fn free(&self, memory: NonNull<u8>) {
        let (start, mut lent) = (memory.as_ptr().wrapping_sub(1), self.lent.lock().unwrap());
        let index =
            lent.iter().position(|&(address, _)| address == start.addr()).expect("memory that was lent");
        // SAFETY: it was allocated with this layout.
        unsafe { System.dealloc(start, lent.swap_remove(index).1) }
    }
}

struct RigOutputs<'a> {
    rig: &'a Rig,
    declaration: &'a Declaration,
    tensors: RefCell<Vec<Option<HostTensor>>>,
}

// SAFETY: each tensor's heap memory stays where it is until the outputs are taken.
unsafe impl Outputs for RigOutputs<'_> {
    fn is_wanted(&self, index: usize) -> bool {
        self.rig.setup.wants_optional_outputs || !self.declaration.outputs[index].optional
    }

    fn allocate(&self, index: usize, dtype: DType, shape: &[usize]) -> Result<*mut u8> {
        assert!(self.is_wanted(index));
        if !self.rig.grants(shape.iter().product::<usize>() * dtype.size(), self.rig.setup.most_output_bytes)
        {
            return Err(Error::unavailable("out of memory for an output"));
        }
        let tensor = HostTensor::try_filled(dtype, shape, self.rig.setup.stale)?;
        Ok(self.tensors.borrow_mut()[index].insert(tensor).bytes_mut().as_mut_ptr())
    }
}
