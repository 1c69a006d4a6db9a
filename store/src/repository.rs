//! A store together with its key, and the sealed JSON files in it: "Unpacked Data Format" in restic's design document.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use rustic_core::{ConfigOptions, Credentials, KeyOptions};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::id::Id;
use crate::key::Key;
use crate::objects::rustic::{self, explain};
use crate::objects::{Class, Name, Objects};

/// The first byte of a compressed file.
const COMPRESSED: u8 = 2;

/// Enough for locks and snapshots; unlike a `Store`, it has not read the index.
#[derive(Clone)]
pub struct Repository {
    pub(crate) objects: Objects,
    pub(crate) key: Key,
}

impl Repository {
    /// Makes a repository without snapshots, whose new key stock restic gets with `password`.
    pub fn create(objects: Objects, password: &str) -> Result<Self> {
        let is_empty = objects.find(Name::CONFIG)?.is_none() && objects.list(Class::Snapshot)?.is_empty();
        ensure!(is_empty, "it already holds a volume");
        let (credentials, key, config) =
            (Credentials::password(password), KeyOptions::default(), ConfigOptions::default());
        let made = rustic::repository(&objects)?.init(&credentials, &key, &config).map_err(explain)?;
        Ok(Self { objects, key: Key::from_rustic(&made.key()) })
    }

    pub fn open(objects: Objects, key: &Key) -> Result<Self> {
        let config = objects.find(Name::CONFIG)?.context("it holds no volume: the store's file config is missing")?;
        ensure!(
            key.unseal(config).is_some(),
            "the key does not fit: the store has been swapped for another, or its file config has been altered"
        );
        Ok(Self { objects, key: key.clone() })
    }

    pub fn key(&self) -> &Key {
        &self.key
    }

    pub(crate) fn find<T: DeserializeOwned>(&self, name: Name) -> Result<Option<T>> {
        let parse = |sealed| {
            let clear =
                self.key.unseal(sealed).with_context(|| format!("the store's file {name} is not this volume's"))?;
            let json = match clear.split_first() {
                Some((&COMPRESSED, rest)) => zstd::decode_all(rest)?,
                _ => clear,
            };
            serde_json::from_slice(&json).with_context(|| format!("the store's file {name} is not in its place"))
        };
        self.objects.find(name)?.map(parse).transpose()
    }

    pub(crate) fn seal(&self, value: &impl Serialize) -> Result<Bytes> {
        let compressed = zstd::bulk::compress(&serde_json::to_vec(value)?, 1)?;
        Ok(self.key.seal(&[&[COMPRESSED], &compressed[..]].concat()).into())
    }

    pub(crate) fn add(&self, class: Class, value: &impl Serialize) -> Result<Id> {
        self.objects.add(class, self.seal(value)?)
    }
}
