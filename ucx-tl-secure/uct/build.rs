//! UCX keeps pointers into the plug-in until the process ends, so it must never be unloaded.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
