//! What a C program and MPICH need of an operating system, and Kitten lacks: a start with arguments, output, an
//! exit, and PMI. `secmpi cc` has the linker send each function `f` here, to `__wrap_f`.

mod calls;
mod pmi;
mod start;

pub use start::agent;
