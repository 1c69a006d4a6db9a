//! A job's life on two hosts: status 0 is earned, outages are waited out, and no result is lost.

mod checkpoints;
mod faults;
mod keeping;
mod outages;
mod resets;
mod returning;
mod site;
mod success;
mod volumes;
mod watching;
