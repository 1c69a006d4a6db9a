//! Says whether ring is used. With the `wolfssl` feature, checks that the installed wolfCrypt's key schedule fits
//! the room that we give it.

fn main() {
    println!("cargo::rerun-if-changed=src/crypto/wolfcrypt.c");
    println!("cargo::rustc-check-cfg=cfg(has_ring)");
    if std::env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|arch| arch == "x86_64") && !cfg!(feature = "wolfssl") {
        println!("cargo::rustc-cfg=has_ring");
    }
    #[cfg(feature = "wolfssl")]
    cc::Build::new().file("src/crypto/wolfcrypt.c").warnings_into_errors(true).compile("wolfcrypt_layout");
}
