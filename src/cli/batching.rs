//! How the backend serves a model whose config is one line.

use rustops::Result;
use rustops::graph::{OnnxFile, Rows, Signature};
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Batching {
    Stacked,
    Singly,
    Unbatched,
}

impl Batching {
    /// Also says why requests are not stacked.
    pub fn of(file: &OnnxFile, signature: &Signature) -> Result<(Self, Option<String>)> {
        let rows = Rows::of(file)?;
        let unbatched =
            signature.batching_obstacle().or_else(|| rows.stride_obstacle().or(rows.batching_obstacle()));
        Ok(match (unbatched, rows.stacking_obstacle(|_| true)) {
            (reason @ Some(_), _) => (Self::Unbatched, reason),
            (None, reason @ Some(_)) => (Self::Singly, reason),
            (None, None) => (Self::Stacked, None),
        })
    }
}
