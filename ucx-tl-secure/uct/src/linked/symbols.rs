//! The symbols of a statically linked UCX 1.13, by the names under which `dlsym` would find them.

use crate::ucx::abi::Handle;
use std::ffi::{CStr, c_uint};

macro_rules! symbols {
    ($($name:ident)*) => {
        unsafe extern "C" {
            // Mutable, since UCX and sectcp both write to some of them.
            $(static mut $name: u8;)*
        }

        pub(crate) fn find(name: &CStr) -> Option<Handle> {
            match name.to_str().ok()? {
                $(stringify!($name) => Some((&raw mut $name).cast()),)*
                _ => None,
            }
        }
    };
}

symbols! {
    uct_tcp_component uct_tcp_tl uct_tl_register uct_base_iface_t_class uct_base_iface_t_init
    ucs_class_call_cleanup_chain uct_base_iface_query uct_base_iface_progress_enable uct_base_iface_progress_disable
    uct_iface_set_am_handler uct_iface_handle_ep_err uct_iface_estimate_perf uct_base_iface_estimate_perf
    uct_iface_config_table
    ucs_config_sscanf_table ucs_config_clone_table ucs_config_release_table ucs_config_help_table
    ucs_config_sscanf_memunits ucs_config_sprintf_memunits ucs_config_sscanf_ulunits ucs_config_sprintf_ulunits
    ucs_config_sscanf_uint ucs_config_sprintf_uint ucs_config_sscanf_time ucs_config_sprintf_time
    ucs_config_sscanf_range_spec ucs_config_sprintf_range_spec ucs_config_sscanf_bool ucs_config_sprintf_bool
    ucs_config_clone_ulong ucs_config_clone_uint ucs_config_clone_double ucs_config_clone_range_spec
    ucs_config_clone_int ucs_config_release_nop ucs_config_help_generic
}

unsafe extern "C" {
    safe fn ucp_get_version(major: &mut c_uint, minor: &mut c_uint, release: &mut c_uint);
}

/// The minor version. A later UCX has symbols that the list above lacks.
pub(crate) fn version() -> Result<u32, String> {
    let [mut major, mut minor, mut release] = [0; 3];
    ucp_get_version(&mut major, &mut minor, &mut release);
    ((major, minor) == (1, 13))
        .then_some(minor)
        .ok_or(format!("linked statically, sectcp needs UCX 1.13, not {major}.{minor}"))
}
