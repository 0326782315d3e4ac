//! `libtriton_rustops.so`: the entry points that Triton looks up.
