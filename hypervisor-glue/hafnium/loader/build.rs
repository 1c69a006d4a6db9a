//! Links the programs as flat images.

fn main() {
    let directory = std::env::var("CARGO_MANIFEST_DIR").expect("cargo sets it");
    println!("cargo::rerun-if-changed=image.ld");
    println!("cargo::rustc-link-arg-bins=-T{directory}/image.ld");
    println!("cargo::rustc-link-arg-bins=--oformat=binary");
}
