//! Op libraries: ops registered under their exporters' domains, in whatever ORT loads them.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::OnceLock;

pub use ort::sys::{OrtApiBase, OrtSessionOptions, OrtStatusPtr};

use super::adapter::{Domain, Entry};
use super::api::status_of;
use crate::ops::Declaration;
use crate::workarounds::ort::shape_hook_is_safe;
use crate::{Error, Result};

/// Defines `RegisterCustomOps` for the given declarations, which makes a `cdylib` an op library.
#[macro_export]
macro_rules! export_ops {
    ($declarations:expr) => {
        /// # Safety
        /// ONNX Runtime calls this, with live session options and its own entry table.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn RegisterCustomOps(
            options: *mut $crate::runtime::export::OrtSessionOptions,
            base: *const $crate::runtime::export::OrtApiBase,
        ) -> $crate::runtime::export::OrtStatusPtr {
            // SAFETY: as the caller promises.
            unsafe {
                $crate::runtime::export::register(options, &*base, || $declarations.into_iter().collect())
            }
        }
    };
}

/// # Safety
/// As for `RegisterCustomOps`.
pub unsafe fn register(
    options: *mut OrtSessionOptions,
    base: &OrtApiBase,
    declarations: fn() -> Vec<&'static Declaration>,
) -> OrtStatusPtr {
    static DOMAINS: OnceLock<Result<Vec<Domain>>> = OnceLock::new();
    // SAFETY: every release has the first version of the table, and `CreateStatus` at its start.
    let minor = unsafe {
        match adopt(base) {
            Ok(minor) => minor,
            Err(error) => {
                let message = crate::error::c_text(&error.message);
                return ((*(base.GetApi)(1)).CreateStatus)(
                    ort::sys::OrtErrorCode::ORT_FAIL,
                    message.as_ptr(),
                );
            }
        }
    };
    status_of(|| {
        let domains = DOMAINS.get_or_init(|| exporters_domains(&declarations(), minor));
        // SAFETY: ORT lends us the options for this call.
        domains
            .as_ref()
            .map_err(Error::clone)?
            .iter()
            .try_for_each(|domain| unsafe { domain.add_to(options) })
    })
}

/// Makes this the ORT that every later call goes to, and returns its minor version.
///
/// # Safety
/// `base` comes from an ORT library that stays loaded.
pub(super) unsafe fn adopt(base: &OrtApiBase) -> Result<u32> {
    let needed = ort::MINOR_VERSION;
    // SAFETY: ORT returns a static string, and a static table or null.
    unsafe {
        let version = CStr::from_ptr((base.GetVersionString)()).to_string_lossy();
        let minor = version.split('.').nth(1).and_then(|minor| minor.parse().ok()).unwrap_or(0);
        let table = (minor >= needed).then(|| (base.GetApi)(needed).as_ref()).flatten();
        let too_old = || {
            Error::unavailable(format!(
                "ONNX Runtime {version} is too old: rustops needs 1.{needed} or later"
            ))
        };
        ort::set_api(table.ok_or_else(too_old)?.clone());
        Ok(minor)
    }
}

fn exporters_domains(declarations: &[&'static Declaration], minor: u32) -> Result<Vec<Domain>> {
    let mut domains = BTreeMap::<_, Vec<_>>::new();
    for &declaration in declarations {
        let infers_shapes = shape_hook_is_safe(declaration, minor);
        for (domain, name) in declaration.qualified_names() {
            domains.entry(domain).or_default().push(Entry { name, declaration, infers_shapes });
        }
    }
    // Two libraries cannot register one domain on a session, so a user may leave some to another.
    let omitted = std::env::var("RUSTOPS_OMIT_DOMAINS").unwrap_or_default();
    domains.retain(|name, _| !omitted.split(',').any(|own| !own.is_empty() && own == *name));
    domains.into_iter().map(|(name, entries)| Domain::new(name, entries)).collect()
}
