//! Jobs on GPUs. There is no GPU here, so these tests use stand-ins for NVIDIA's driver and its helper.

mod buffers;
mod devices;
mod stand_in;
