//! What one request asks of a pipeline.

use std::ffi::CStr;

use crate::backend::job::check_bytes;
use crate::backend::strings;
use crate::error::c_text;
use crate::memory::Region;
use crate::pipeline::{Argument, Query};
use crate::runtime::{Copier, Staging};
use crate::triton::Input;
use crate::{Result, bail, ensure};

/// Each input's bytes, in host memory that lives as long as this does.
pub struct Order {
    rows: usize,
    inputs: Vec<(Argument, Region)>,
    _staging: Vec<Staging>,
}

impl Order {
    /// # Safety
    /// The inputs' memory outlives the order.
    pub unsafe fn read(
        arguments: &[Argument],
        is_batched: bool,
        copier: &mut Copier,
        find: impl Fn(&CStr) -> Result<Option<Input>>,
    ) -> Result<Self> {
        let (mut rows, mut inputs, mut staging) = (None, Vec::new(), Vec::new());
        for &argument in arguments {
            let port = argument.port();
            let Some(input) = find(&c_text(port.name))? else { continue };
            let mut read = || {
                let (batch, shape) = input.shape.split_at(input.shape.len().min(is_batched.into()));
                let fits = |(&size, &wanted): (&usize, &i64)| wanted == -1 || wanted == size as i64;
                let own_rows = batch.first().copied().unwrap_or(1);
                ensure!(
                    shape.len() == port.dims.len() && shape.iter().zip(port.dims).all(fits) && own_rows > 0,
                    "its shape is {:?}, but each picture's part must be {:?}",
                    input.shape,
                    port.dims
                );
                ensure!(
                    *rows.get_or_insert(own_rows) == own_rows,
                    "it has {own_rows} rows, unlike the other inputs"
                );
                check_bytes(&input, port.dtype)?;
                // SAFETY: as the caller promises, and the staging is kept.
                unsafe { copier.read(input.pieces.iter().copied(), staging.push_mut(Staging::default())) }
            };
            inputs.push((
                argument,
                Region::of(read().map_err(|error| error.within(format!("input {:?}", port.name)))?),
            ));
        }
        let Some(rows) = rows.filter(|_| inputs.iter().any(|(own, _)| *own == Argument::Image)) else {
            bail!("input \"image\" is missing");
        };
        Ok(Self { rows, inputs, _staging: staging })
    }

    /// One for each row.
    pub fn queries(&self) -> Result<Vec<Query<'_>>> {
        let mut queries = vec![Query::default(); self.rows];
        for &(argument, Region { address, len, .. }) in &self.inputs {
            // SAFETY: the region was a slice, whose memory lives as long as the order.
            let bytes = unsafe { std::slice::from_raw_parts(address, len) };
            if argument == Argument::Image {
                let files = strings::decode(bytes, self.rows, false)
                    .map_err(|error| error.within("input \"image\""))?;
                queries.iter_mut().zip(files).for_each(|(query, file)| query.file = file);
                continue;
            }
            let values: Vec<f32> = bytemuck::pod_collect_to_vec(bytes);
            for (row, query) in queries.iter_mut().enumerate() {
                let own = &values[row * values.len() / self.rows..][..values.len() / self.rows];
                if argument == Argument::ScoreThreshold {
                    ensure!(!own[0].is_nan(), "score_threshold is not a number");
                    query.score_threshold = Some(own[0]);
                } else {
                    query.crops = Some(argument.crops(own)?);
                }
            }
        }
        Ok(queries)
    }
}
