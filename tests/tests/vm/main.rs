//! Real guests under software emulation. They take minutes, so they are ignored except by `make test-vm`.

mod firewall;
mod firmware;
mod guests;
mod image;
mod job;
mod markers;
mod refusals;
mod shared_host;
