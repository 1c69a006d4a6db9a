//! What the Arm loader, the packer and the guest agree on: the board, the bundle, the handover and the TPM commands.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

pub mod board;
pub mod bundle;
mod bytes;
pub mod handover;
pub mod tpm;
