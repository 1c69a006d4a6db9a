//! Both ends of a transfer, joined in memory.

mod liars;
mod links;
mod names;
mod passing_on;
mod patterns;
mod programs;
mod replacing;
mod site;
mod trees;
