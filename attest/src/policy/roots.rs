//! A policy's list of trusted certificates, written as paths or as PEM.

use crate::policy::list::listed;
use crate::x509;
use crate::x509::Certificate;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::path::Path;

#[derive(Clone, Debug, Default)]
pub(crate) struct Roots {
    /// The entries as written, until `resolve` has read them.
    written: Vec<String>,
    pub certificates: Vec<Certificate>,
}

impl Roots {
    pub fn is_empty(&self) -> bool {
        self.certificates.is_empty()
    }

    pub fn add(&mut self, file: &[u8]) -> Result<(), String> {
        self.certificates.extend(x509::certificates(file)?);
        Ok(())
    }

    pub(super) fn resolve(&mut self, key: &str, directory: Option<&Path>) -> Result<(), String> {
        for entry in std::mem::take(&mut self.written) {
            if entry.contains("-----BEGIN ") {
                self.add(entry.as_bytes()).map_err(|cause| format!("an entry of {key}: {cause}"))?;
                continue;
            }
            let path =
                directory.ok_or_else(|| format!("{key} must hold PEM here, not the path {entry:?}"))?.join(entry);
            let file = secmpi_config::files::read(&path).map_err(|error| format!("{key}: {error}"))?;
            self.add(&file).map_err(|cause| format!("{key}: {}: {cause}", path.display()))?;
        }
        Ok(())
    }
}

impl Serialize for Roots {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_seq(self.certificates.iter().map(|certificate| x509::pem("CERTIFICATE", &certificate.der)))
    }
}

impl<'de> Deserialize<'de> for Roots {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Ok(Self { written: listed(input)?, certificates: Vec::new() })
    }
}
