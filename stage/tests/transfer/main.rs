//! Both ends of a transfer, joined in memory.

mod liars;
mod links;
mod names;
mod patterns;
mod programs;
mod replacing;
mod site;
mod trees;
