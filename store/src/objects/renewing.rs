//! A node's way to S3 with temporary credentials, which only the owner can renew.

use std::ops::Range;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
use secmpi_proto::frame;

use super::access::Objects;
use super::backend::{Backend, Class, Name};
use super::credentials;
use super::location::{Address, Location};
use super::relay::Relay;
use super::s3_reply::is_refusal;
use crate::id::Id;

/// After the store has refused renewed credentials, the node asks for none for this long.
const PAUSE: Duration = Duration::from_secs(60);

#[derive(Clone)]
struct Direct {
    objects: Objects,
    /// How often the credentials have been renewed.
    renewals: u64,
    /// When renewing them last did not help.
    given_up: Option<Instant>,
}

struct Renewing {
    direct: Mutex<Direct>,
    relay: Relay,
}

/// The owner's reply to a node whose credentials were refused.
pub(crate) fn renewed_address(location: &Location) -> Result<Vec<u8>> {
    credentials::forget();
    Ok(frame::encode(&location.address()?))
}

impl Objects {
    /// When the store refuses these, the result gets new credentials from the owner. If those do not help, its requests
    /// go through the owner.
    pub fn renewed_through(self, relay: Relay) -> Self {
        let direct = Direct { objects: self, renewals: 0, given_up: None };
        Self::new(Renewing { direct: Mutex::new(direct), relay })
    }
}

impl Renewing {
    fn call<T>(&self, request: impl Fn(&dyn Backend) -> Result<T>) -> Result<T> {
        let direct = self.direct.lock().expect("renewing does not panic").clone();
        let is_paused = direct.given_up.is_some_and(|when| when.elapsed() < PAUSE);
        if !is_paused {
            match request(&*direct.objects.backend) {
                Err(error) if is_refusal(&error) => {}
                outcome => return outcome,
            }
            match self.renew(direct.renewals).map(|renewed| request(&*renewed.backend)) {
                Ok(Err(error)) if is_refusal(&error) => {}
                Ok(outcome) => return outcome,
                Err(error) => tracing::warn!("cannot renew the store's credentials: {error:#}"),
            }
            self.direct.lock().expect("renewing does not panic").given_up = Some(Instant::now());
        }
        let _needed = self.relay.need_owner();
        request(&self.relay)
    }

    /// Of all threads that were refused the same credentials, only the first asks the owner.
    fn renew(&self, renewals_so_far: u64) -> Result<Objects> {
        let mut direct = self.direct.lock().expect("renewing does not panic");
        if direct.renewals == renewals_so_far {
            let _needed = self.relay.need_owner();
            let reply = self.relay.renew()?;
            let address: Address = frame::read(&mut &reply[..], reply.len())?;
            direct.objects = address.objects()?;
            direct.renewals += 1;
        }
        Ok(direct.objects.clone())
    }
}

impl Backend for Renewing {
    fn list(&self, class: Class) -> Result<Vec<(Id, u64)>> {
        self.call(|backend| backend.list(class))
    }

    fn read(&self, name: Name, range: Option<Range<u64>>) -> Result<Option<Vec<u8>>> {
        self.call(|backend| backend.read(name, range.clone()))
    }

    fn write(&self, name: Name, bytes: Bytes) -> Result<()> {
        self.call(|backend| backend.write(name, bytes.clone()))
    }

    fn remove(&self, name: Name) -> Result<()> {
        self.call(|backend| backend.remove(name))
    }
}
