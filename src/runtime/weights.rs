//! Weights that ORT reads where we put them. That saves its copy of them, and lets them lie on huge pages.

use std::collections::HashMap;

use bytes::Bytes;
use memmap2::MmapMut;

use super::Budget;
use super::budget::Charge;
use crate::cpu::prefer_huge_pages;
use crate::graph::{DOMAIN, ExternalFile, Graph};
use crate::memory::host;
use crate::{Error, Result};

/// The session option, and the first release that is known to have it.
pub const READ_IN_PLACE: &str = "session.use_external_initializer_file_buffers_directly";
const FIRST_RELEASE: u32 = 32;

/// What our kernels and ORT's expect.
const ALIGNMENT: usize = 64;
/// ORT's layers keep a form of their own, beside which ours would be waste. It may be one part in this many.
const MOST_WASTE: usize = 8;
/// How often the C heap gives freed memory back while the weights move.
const RELEASES: usize = 8;

pub fn is_worth_lending(graph: &Graph, release: u32) -> bool {
    if release < FIRST_RELEASE {
        return false;
    }
    let mut constants = HashMap::new();
    for node in graph.all_nodes() {
        for input in (0..node.inputs.len()).filter_map(|at| node.input(at)) {
            if let Some(constant) = graph.constant(input) {
                constants.entry(input).or_insert((constant.len(), false)).1 |=
                    node.domain != DOMAIN && !node.is("Gather");
            }
        }
    }
    let total: usize = constants.values().map(|(len, _)| len).sum();
    let waste: usize = constants.values().filter(|(_, is_copied)| *is_copied).map(|(len, _)| len).sum();
    waste < total / MOST_WASTE
}

struct Block {
    memory: MmapMut,
    _charge: Option<Charge>,
}

impl AsRef<[u8]> for Block {
    fn as_ref(&self) -> &[u8] {
        &self.memory
    }
}

/// Moves the files' contents into one block, one at a time, so that they are never all there twice.
pub fn gather(files: &mut [ExternalFile], budget: Option<&'static Budget>) -> Result<()> {
    let total = files.iter().map(|file| file.contents.len().next_multiple_of(ALIGNMENT)).sum();
    let _charge = budget.map(|budget| budget.charge(total)).transpose()?;
    let mut memory = MmapMut::map_anon(total)
        .map_err(|error| Error::unavailable(format!("out of memory for the weights: {error}")))?;
    prefer_huge_pages(memory.as_mut_ptr(), total);
    let (mut places, mut start, mut unreleased) = (Vec::new(), 0, 0);
    for file in files.iter_mut() {
        let contents = std::mem::take(&mut file.contents);
        host::ensure_free(contents.len())?;
        memory[start..][..contents.len()].copy_from_slice(&contents);
        places.push(start..start + contents.len());
        start += contents.len().next_multiple_of(ALIGNMENT);
        unreleased += contents.len();
        drop(contents);
        if unreleased > total / RELEASES {
            host::release_freed_memory();
            unreleased = 0;
        }
    }
    let block = Bytes::from_owner(Block { memory, _charge });
    files.iter_mut().zip(places).for_each(|(file, place)| file.contents = block.slice(place));
    Ok(())
}
