//! The lists of a policy.

use serde::de::value::SeqAccessDeserializer;
use serde::de::{Error, SeqAccess, Unexpected, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// An allow-list. An empty one is an error, since a reader could take it for "none" or for "all".
pub(crate) fn listed<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Vec<T>, D::Error> {
    let empty = || Error::custom("this list is empty; name what is allowed, or remove the key");
    Some(Vec::deserialize(input)?).filter(|items| !items.is_empty()).ok_or_else(empty)
}

/// An allow-list that holds unless the policy says `"any"`. Left out, it allows nothing.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Allowed<T> {
    Only(Vec<T>),
    Any,
}

impl<T> Allowed<T> {
    pub fn items(&self) -> &[T] {
        if let Self::Only(items) = self { items } else { &[] }
    }

    pub fn is_unset(&self) -> bool {
        matches!(self, Self::Only(items) if items.is_empty())
    }
}

impl<T: PartialEq> Allowed<T> {
    pub fn allows(&self, item: &T) -> bool {
        *self == Self::Any || self.items().contains(item)
    }
}

impl<T> Default for Allowed<T> {
    fn default() -> Self {
        Self::Only(Vec::new())
    }
}

impl<T: Serialize> Serialize for Allowed<T> {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        if let Self::Only(items) = self { items.serialize(output) } else { output.serialize_str("any") }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Allowed<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Self::Any)
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for Allowed<T> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a list, or \"any\"")
    }

    fn visit_str<E: Error>(self, word: &str) -> Result<Self, E> {
        if word == "any" { Ok(Self::Any) } else { Err(E::invalid_value(Unexpected::Str(word), &self)) }
    }

    fn visit_seq<S: SeqAccess<'de>>(self, items: S) -> Result<Self, S::Error> {
        listed(SeqAccessDeserializer::new(items)).map(Self::Only)
    }
}
