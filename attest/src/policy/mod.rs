//! The policy: which nodes a job accepts. `docs/reference/policies.md` describes its keys.

mod advice;
pub(crate) mod bulletins;
mod cloud_drafts;
pub(crate) mod clouds;
pub(crate) mod draft;
mod first_release;
mod host_firmware;
pub(crate) mod image;
pub(crate) mod list;
pub(crate) mod product;
pub(crate) mod roots;
pub(crate) mod rules;
pub(crate) mod sections;
pub(crate) mod tdx;
