//! What `LD_PRELOAD` names in a job.
//!
//! A loader ends a program whose preload needs a newer C library, or a library that is missing, as in many containers.
//! So each preload is a shim that needs nothing. It opens the real library, which lies beside it, and passes every call
//! on to that; where the real one cannot be loaded, calls go where they would have gone without it.

// Only for the linter and the formatter: the build script compiles it.
#[cfg(clippy)]
mod library;

/// Added to a shim's path, this gives the real library's.
pub const REAL_SUFFIX: &str = ".real";

pub const GUARD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guard.so"));
pub const SECTCP: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/sectcp.so"));
