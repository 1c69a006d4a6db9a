//! The limits that sectcp advertises for single operations, and the refusal of one that exceeds them.

use crate::complain::complain;
use crate::objects::Ep;
use crate::ucx::abi::AM_ID_MAX;
use std::ffi::{CString, c_char, c_int, c_uint};

/// UCP's longest header of an active message fits with room to spare.
pub(crate) const MAX_HEADER: usize = 256;
pub(crate) const MAX_SHORT_PUT: usize = 2048;

#[inline]
pub(crate) fn fits_message(ep: &Ep, id: u8, length: usize) -> bool {
    let last = AM_ID_MAX - 1;
    (usize::from(id) <= last || refuse(ep, "active message id", id.into(), last)) && fits(ep, length, usize::MAX)
}

/// Whether `length` is within both `most` and the segment size.
#[inline]
pub(crate) fn fits(ep: &Ep, length: usize, most: usize) -> bool {
    let most = most.min(ep.iface.config.seg_size);
    length <= most || refuse(ep, "length", length, most)
}

/// `ucs_log_component_config_t`.
#[repr(C)]
struct LogComponent {
    level: c_int,
    name: [u8; 16],
    file_filter: *const c_char,
}

/// A caller's mistake goes to UCX's log, as with UCX's own transports. Returns false.
#[cold]
fn refuse(ep: &Ep, what: &str, found: usize, most: usize) -> bool {
    type Text = *const c_char;
    type Dispatch = unsafe extern "C" fn(Text, c_uint, Text, c_int, *const LogComponent, Text, ...);
    const ERROR: c_int = 1;
    let message = format!("invalid {what} {found}: the limit is {most}");
    // SAFETY: this is the function's type in the known versions, and every string is terminated.
    unsafe {
        match (ep.iface.ucx.library.get::<Dispatch>(c"ucs_log_dispatch"), CString::new(&*message)) {
            (Ok(dispatch), Ok(text)) => {
                let component =
                    LogComponent { level: ERROR, name: *b"sectcp\0\0\0\0\0\0\0\0\0\0", file_filter: c"*".as_ptr() };
                dispatch(c"sectcp".as_ptr(), 0, c"".as_ptr(), ERROR, &component, c"%s".as_ptr(), text.as_ptr());
            }
            _ => complain(message),
        }
    }
    false
}
