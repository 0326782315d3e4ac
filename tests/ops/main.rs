//! Each op against a naive reference, on every instruction set and on the simulator or a GPU.

#[path = "../common/mod.rs"]
mod common;

mod attention;
mod batched_nms;
mod bev_pool;
mod channels_last;
mod convolution;
mod deform_attention;
mod deform_conv;
mod every_op;
mod grid_sample;
mod indexing;
mod limits;
mod maps;
mod nms;
mod normalize;
mod own_op;
mod plugins;
mod reference_pages;
mod resample;
mod roi_align;
mod scan;
mod self_check;
mod support;
mod tails;
mod transformer;
mod wide_maps;
