//! Compiles `src/library.rs` for each preload. Cargo cannot: a library without `std` needs a profile of its own.

use std::env::{var, var_os};
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=src/library.rs");
    println!("cargo::rustc-check-cfg=cfg(guard)");
    for name in ["guard", "sectcp"] {
        let mut rustc = Command::new(var_os("RUSTC").unwrap());
        rustc.args(["src/library.rs", "--edition=2024", "--crate-type=cdylib", "--cfg", name]);
        rustc.args(["-Copt-level=2", "-Clto", "-Cpanic=abort", "-Cstrip=symbols", "--target", &var("TARGET").unwrap()]);
        rustc.args(var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
        // It must ask nothing of the loader that could be missing: no library, and no version of a symbol. Before
        // glibc 2.34 `dlopen` is in libdl, which as an auxiliary library is loaded only if it is there.
        rustc.args(["-Clink-arg=-nostdlib", "-Clink-arg=-Wl,--auxiliary=libdl.so.2"]);
        let status = rustc.arg("-o").arg(format!("{}/{name}.so", var("OUT_DIR").unwrap())).status().unwrap();
        assert!(status.success(), "cannot compile the shim for {name}");
    }
}
