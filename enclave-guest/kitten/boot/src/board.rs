//! Addresses on the one supported board, QEMU's `virt`.

pub const MIB: u64 = 1 << 20;

pub const UART: u64 = 0x0900_0000;
/// The TPM's TIS registers, at the start of the platform bus.
pub const TPM: u64 = 0x0c00_0000;
pub const RAM: u64 = 0x4000_0000;

/// The loader's code and stack. `loader/image.ld` holds the same address.
pub const LOADER: u64 = RAM + 2 * MIB;
pub const LOADER_SIZE: u64 = 2 * MIB;
/// Where in the loader's image the owner's public key is written. A real board would hold it in fuses.
pub const OWNER_OFFSET: usize = 32;

/// Where the signed bundle waits for the loader.
pub const BUNDLE: u64 = RAM + 64 * MIB;
pub const BUNDLE_LIMIT: u64 = 192 * MIB;
