//! The guard's constructor calls the guard's own functions before its shim knows where they are.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic-functions");
}
