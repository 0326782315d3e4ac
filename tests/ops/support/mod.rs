//! What the tests of several ops share.

pub mod batches;
pub mod boxes;
pub mod cases;
pub mod layers;
pub mod recorded;
pub mod sampling;
