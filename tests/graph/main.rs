//! Reading, analysing and rewriting graphs.

mod passes;
mod preparation;
mod rows;
mod scale;
