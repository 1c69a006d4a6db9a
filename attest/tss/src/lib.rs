//! libtss2, loaded when a TPM is first used, so that a node without one needs no such library.
//!
//! `.cargo/config.toml` keeps `tss-esapi` from linking it. Each function that we use is defined here instead, as a jump
//! to the real one. The linker names any that is missing from the list.

use std::arch::naked_asm;
use std::ffi::{CStr, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering::Release};

/// Must succeed before any use of `tss-esapi`. An error is the loader's message.
pub fn load() -> Result<(), String> {
    static LOADED: OnceLock<Result<(), String>> = OnceLock::new();
    LOADED.get_or_init(find_all).clone()
}

/// `name` ends in a zero.
fn find(library: &CStr, name: &str) -> Result<*mut c_void, String> {
    // SAFETY: both names are C strings, the library is never closed, and after a failure `dlerror` has a message.
    unsafe {
        let library = libc::dlopen(library.as_ptr(), libc::RTLD_NOW);
        let found = if library.is_null() { library } else { libc::dlsym(library, name.as_ptr().cast()) };
        if found.is_null() { Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into()) } else { Ok(found) }
    }
}

macro_rules! pass_on {
    ($($library:literal: $($name:ident)*;)*) => {
        $($(#[allow(non_snake_case)]
        mod $name {
            use super::*;

            pub static TARGET: AtomicPtr<c_void> = AtomicPtr::new(libc::abort as *mut c_void);

            /// It leaves the caller's arguments and return address as they are, whatever the function's type.
            #[unsafe(naked)]
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name() {
                #[cfg(target_arch = "x86_64")]
                naked_asm!("jmp qword ptr [rip + {0}]", sym TARGET);
                #[cfg(target_arch = "aarch64")]
                naked_asm!("adrp x16, {0}", "ldr x16, [x16, :lo12:{0}]", "br x16", sym TARGET);
            }
        })*)*

        fn find_all() -> Result<(), String> {
            $($($name::TARGET.store(find($library, concat!(stringify!($name), "\0"))?, Release);)*)*
            Ok(())
        }
    };
}

pass_on! {
    c"libtss2-esys.so.0":
        Esys_ActivateCredential Esys_CreatePrimary Esys_EvictControl Esys_Finalize Esys_FlushContext Esys_GetCapability
        Esys_Initialize Esys_NV_DefineSpace Esys_NV_Read Esys_NV_ReadPublic Esys_NV_UndefineSpace Esys_NV_Write
        Esys_PCR_Extend Esys_PCR_Read Esys_PolicySecret Esys_Quote Esys_ReadPublic Esys_StartAuthSession
        Esys_TR_Close Esys_TR_FromTPMPublic Esys_TRSess_SetAttributes;
    c"libtss2-mu.so.0":
        Tss2_MU_TPMS_ATTEST_Marshal Tss2_MU_TPMS_ATTEST_Unmarshal Tss2_MU_TPMT_PUBLIC_Marshal
        Tss2_MU_TPMT_PUBLIC_Unmarshal Tss2_MU_TPMT_SIGNATURE_Marshal;
    c"libtss2-tctildr.so.0": Tss2_TctiLdr_Finalize Tss2_TctiLdr_Initialize;
}
