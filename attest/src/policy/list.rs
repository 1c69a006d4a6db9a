//! The lists of a policy.

use serde::{Deserialize, Deserializer};

/// An allow-list. An empty one is an error, since a reader could take it for "none" or for "all".
pub(crate) fn listed<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Vec<T>, D::Error> {
    let empty = || serde::de::Error::custom("this list is empty; name what is allowed, or remove the key");
    Some(Vec::deserialize(input)?).filter(|items| !items.is_empty()).ok_or_else(empty)
}
