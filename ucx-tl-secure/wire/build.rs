//! With the `wolfssl` feature, checks that the installed wolfCrypt's key schedule fits the room that we give it.

fn main() {
    println!("cargo::rerun-if-changed=src/crypto/wolfcrypt.c");
    #[cfg(feature = "wolfssl")]
    cc::Build::new().file("src/crypto/wolfcrypt.c").warnings_into_errors(true).compile("wolfcrypt_layout");
}
