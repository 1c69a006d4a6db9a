//! What a workload yields.

use std::error::Error;

pub(crate) type Outcome<T> = Result<T, Box<dyn Error>>;

pub(crate) struct Figure {
    pub group: &'static str,
    pub measure: String,
    pub unit: &'static str,
    pub value: f64,
}
