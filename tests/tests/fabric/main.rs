//! Jobs with `--fabric`. All but the last module run over libfabric's `tcp` provider.

mod faults;
mod jobs;
mod soft_roce;
