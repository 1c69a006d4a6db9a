//! Real guests under software emulation. They take minutes, so they are ignored except by `make test-vm`.

mod advice;
mod firewall;
mod firmware;
mod guests;
mod hosts;
mod image;
mod job;
mod logins;
mod manual;
mod markers;
mod predictions;
mod refusals;
mod released;
mod shared_host;
mod submitted;
