//! From 1.29 on, ORT reports to Microsoft as it starts, before its API can turn that off. Only a variable
//! can.

const SWITCH: &str = "ORT_DISABLE_TELEMETRY";

/// Sets the variable, unless the user has.
///
/// The `rustops` command does so before it starts a thread or a Triton, and our images set it too. In a
/// Triton that was started by hand, the backend is the last to get the chance. There, glibc before 2.41 could
/// free the list of variables under another thread's `getenv`, if the process has added a variable before.
///
/// # Safety
/// As for [`std::env::set_var`], if the variable is not set yet.
pub unsafe fn disable_telemetry() {
    if std::env::var_os(SWITCH).is_none() {
        // SAFETY: as the caller promises.
        unsafe { std::env::set_var(SWITCH, "1") };
    }
}
