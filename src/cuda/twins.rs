//! Descriptions of the structs that Rust and the kernels both define. tests/cuda/twins.rs has a C++ compiler hold
//! each to its twin, field by field.

use super::Pointer;

/// A struct as Rust lays it out.
pub struct Twin {
    /// The file in kernels/ that defines or includes the C++ struct.
    pub file: &'static str,
    /// In C++.
    pub name: &'static str,
    pub size: usize,
    pub fields: &'static [Field],
}

pub struct Field {
    pub name: &'static str,
    pub offset: usize,
    pub kind: Kind,
}

/// A type, as C++ must declare it.
pub enum Kind {
    Named(&'static str),
    /// To values of this many bytes.
    Pointer(usize),
    Array(&'static Kind, usize),
}

/// A type that may be a field of a kernel's struct.
pub trait CudaType {
    const KIND: Kind;
}

/// Every struct that [`twin!`] has declared.
#[cfg(feature = "server")]
#[linkme::distributed_slice]
pub static TWINS: [Twin];

macro_rules! scalars {
    ($($rust:ty => $name:literal),*) => {
        $(impl CudaType for $rust {
            const KIND: Kind = Kind::Named($name);
        })*
    };
}

scalars!(
    bool => "bool", i32 => "int", u32 => "unsigned", i64 => "long long", u64 => "unsigned long long",
    f32 => "float", f64 => "double"
);

impl<T> CudaType for Pointer<T> {
    const KIND: Kind = Kind::Pointer(size_of::<T>());
}

impl<T> CudaType for *mut T {
    const KIND: Kind = Kind::Pointer(size_of::<T>());
}

impl<T: CudaType, const LEN: usize> CudaType for [T; LEN] {
    const KIND: Kind = Kind::Array(&T::KIND, LEN);
}

/// Declares a `#[repr(C)]` struct, after the file and the name of its twin in C++.
macro_rules! twin {
    (
        $file:literal: $twin:path;
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident {
            $($(#[$field_attribute:meta])* $field_visibility:vis $field:ident: $kind:ty,)*
        }
    ) => {
        $(#[$attribute])*
        #[repr(C)]
        $visibility struct $name {
            $($(#[$field_attribute])* $field_visibility $field: $kind,)*
        }

        const _: () = {
            use $crate::cuda::twins;

            impl twins::CudaType for $name {
                const KIND: twins::Kind = twins::Kind::Named(stringify!($twin));
            }

            #[cfg(feature = "server")]
            #[linkme::distributed_slice(twins::TWINS)]
            static TWIN: twins::Twin = twins::Twin {
                file: $file,
                name: stringify!($twin),
                size: size_of::<$name>(),
                fields: &[$(twins::Field {
                    name: stringify!($field),
                    offset: std::mem::offset_of!($name, $field),
                    kind: <$kind as twins::CudaType>::KIND,
                }),*],
            };
        };
    };
}

pub(crate) use twin;
