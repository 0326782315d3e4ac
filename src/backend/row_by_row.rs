//! One request's rows, run one at a time and joined again.

use std::ops::Range;

use super::contract::Contract;
use super::job::Job;
use super::scatter::Scatter;
use super::strings;
use crate::memory::{Region, host};
use crate::runtime::{Copier, Staging, Value};
use crate::tensor::{DType, element_count};
use crate::triton::Input;
use crate::{Result, ensure};

/// A job for each row. Those of strings point into `texts`, which gains one buffer for each such input.
///
/// # Safety
/// The rows are gone before the job, and before `texts`.
pub unsafe fn split(
    contract: &Contract,
    job: &Job,
    copier: &mut Copier,
    texts: &mut Vec<Staging>,
) -> Result<Vec<Job<()>>> {
    let mut rows: Vec<Vec<_>> = host::with_capacity(job.rows)?;
    rows.resize_with(job.rows, Vec::new);
    for (index, feed) in contract.feeds.iter().enumerate() {
        let shape = [&[1], &job.shape(index)[1..]].concat();
        let (count, mut pieces) = (element_count(&shape)?, job.pieces(index).collect::<Vec<_>>());
        let mut lens = vec![count * feed.dtype.size(); job.rows];
        if feed.dtype == DType::String {
            let mut staging = Staging::default();
            // SAFETY: as the caller promises.
            let bytes = unsafe { copier.read(job.pieces(index), &mut staging) }?;
            pieces = vec![Region::of(bytes)];
            let elements = strings::decode(bytes, count * job.rows, false);
            let elements = elements.map_err(|error| error.within(format!("input {:?}", feed.name)))?;
            let len = |row: usize| elements[row * count..][..count].iter().map(|text| 4 + text.len()).sum();
            lens = (0..job.rows).map(len).collect();
            texts.push(staging);
        }
        pieces.reverse();
        for (inputs, len) in rows.iter_mut().zip(lens) {
            inputs.push(Some(Input { shape: shape.clone(), pieces: take(&mut pieces, len) }));
        }
    }
    // SAFETY: as the caller promises.
    Ok(rows.into_iter().map(|inputs| unsafe { Job::of_row(inputs) }).collect())
}

/// The next `len` bytes of `pieces`, which are in reverse order.
fn take(pieces: &mut Vec<Region>, mut len: usize) -> Vec<Region> {
    let mut taken = Vec::new();
    while let Some(piece) = pieces.pop_if(|_| len > 0) {
        let used = piece.len.min(len);
        taken.push(piece.part(0, used));
        pieces.extend((used < piece.len).then(|| piece.part(used, piece.len - used)));
        len -= used;
    }
    taken
}

/// One output of every row.
pub struct Joined<'a> {
    rows: Vec<(&'a Value, Vec<usize>)>,
    /// Along each axis after the first, the largest of the rows' sizes.
    shape: Vec<usize>,
}

/// A segment of a joined output.
enum Segment {
    Elements { row: usize, range: Range<usize> },
    Padding(usize),
}

impl<'a> Joined<'a> {
    /// `shapes` are those that the values would have as responses.
    pub fn new(values: impl Iterator<Item = &'a Value>, shapes: Vec<Vec<usize>>) -> Result<Self> {
        let mut shape = shapes[0].clone();
        for own in &shapes {
            ensure!(own.len() == shape.len() && own.first() == Some(&1), "its rows do not form a batch");
            shape.iter_mut().zip(own).for_each(|(size, own)| *size = (*size).max(*own));
        }
        shape[0] = shapes.len();
        element_count(&shape)?;
        Ok(Self { rows: values.zip(shapes).collect(), shape })
    }

    fn for_each_segment(&self, visit: &mut dyn FnMut(Segment) -> Result<()>) -> Result<()> {
        fn descend(
            row: usize,
            start: usize,
            own: &[usize],
            full: &[usize],
            visit: &mut dyn FnMut(Segment) -> Result<()>,
        ) -> Result<()> {
            let [own_step, full_step] = [own, full].map(|shape| shape[1..].iter().product::<usize>());
            if own[1..] == full[1..] {
                visit(Segment::Elements { row, range: start..start + own[0] * own_step })?;
            } else if full_step > 0 {
                (0..own[0])
                    .try_for_each(|at| descend(row, start + at * own_step, &own[1..], &full[1..], visit))?;
            }
            visit(Segment::Padding((full[0] - own[0]) * full_step))
        }
        let full = [&[1], &self.shape[1..]].concat();
        self.rows.iter().enumerate().try_for_each(|(row, (_, own))| descend(row, 0, own, &full, visit))
    }

    /// Queues the copies into the response.
    ///
    /// # Safety
    /// The values and the job live until the copier's next wait.
    pub unsafe fn deliver(&self, scatter: &Scatter, job: &mut Job, copier: &mut Copier) -> Result<()> {
        let dtype = scatter.fetch.dtype;
        if dtype == DType::String {
            let encoded = self.encode()?;
            let target = scatter.response_memory(job, &self.shape, encoded.len())?;
            // SAFETY: as the caller promises, and `encoded` is pageable.
            return unsafe { copier.copy(target, Region::of(&encoded)) };
        }
        // mmdeploy's detectors pad with a score of 0 and a label of -1.
        let is_signed = matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
        let (size, mut padding, mut written) = (dtype.size(), Vec::new(), 0);
        let target = scatter.response_memory(job, &self.shape, element_count(&self.shape)? * size)?;
        self.for_each_segment(&mut |segment| {
            let source = match segment {
                Segment::Elements { row, range } => {
                    self.rows[row].0.region().part(range.start * size, range.len() * size)
                }
                Segment::Padding(count) => {
                    if padding.len() < count * size {
                        padding = host::with_capacity(count * size)?;
                        padding.resize(count * size, if is_signed { u8::MAX } else { 0 });
                    }
                    Region::of(&padding[..count * size])
                }
            };
            written += source.len;
            // SAFETY: as the caller promises, and `padding` is pageable.
            unsafe { copier.copy(target.part(written - source.len, source.len), source) }
        })
    }

    fn encode(&self) -> Result<Vec<u8>> {
        let texts: Vec<_> = self.rows.iter().map(|(value, _)| value.strings()).collect::<Result<_>>()?;
        let len = texts.iter().map(|(bytes, _)| bytes.len()).sum::<usize>() + 4 * element_count(&self.shape)?;
        let mut encoded = host::with_capacity(len)?;
        self.for_each_segment(&mut |segment| {
            match segment {
                Segment::Elements { row, range } => {
                    encoded.extend(strings::encode(&texts[row].0, &texts[row].1[range.start..=range.end])?)
                }
                Segment::Padding(count) => encoded.resize(encoded.len() + 4 * count, 0),
            }
            Ok(())
        })?;
        Ok(encoded)
    }
}
