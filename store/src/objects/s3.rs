//! A store in a bucket of S3, or of a service that speaks its protocol.

use std::io::ErrorKind;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use rusty_s3::{Bucket, S3Action, UrlStyle};
use serde::{Deserialize, Serialize};
use ureq::http::{Method, Request, Response};
use ureq::tls::{Certificate, TlsConfig};

use super::backend::{Backend, Class, MAX_OBJECT, Name};
use super::credentials::{self, Credentials};
use super::s3_reply::{body, code, may_pass, parse_page};
use crate::id::Id;

/// Covers every attempt at a request.
const SIGNED_FOR: Duration = Duration::from_secs(6 * 3600);
const FIRST_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub(super) struct Patience {
    attempts: u32,
    /// For a connection, and then for the head of the reply.
    reply: Duration,
    body: Duration,
}

impl Patience {
    /// The pauses add up to 51 seconds.
    pub const WORK: Self = Self { attempts: 10, reply: Duration::from_secs(60), body: Duration::from_secs(900) };
    pub const PROBE: Self = Self { attempts: 2, reply: Duration::from_secs(3), body: Duration::from_secs(3) };
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub bucket: String,
    /// Empty, or it ends in a slash.
    pub prefix: String,
    /// Amazon's, if there is none.
    pub endpoint: Option<String>,
}

/// Whose credentials sign the requests.
pub(super) enum Signer {
    /// They are looked up on this machine, and again when they expire.
    Owner,
    Node(Credentials),
}

impl Signer {
    fn credentials(&self, refused: Option<&Credentials>) -> Result<Credentials> {
        match self {
            Self::Owner => credentials::current(refused),
            Self::Node(credentials) => Ok(credentials.clone()),
        }
    }
}

fn for_signing(credentials: &Credentials) -> rusty_s3::Credentials {
    let (key, secret) = (&credentials.access_key_id, &credentials.secret_access_key);
    match &credentials.session_token {
        Some(token) => rusty_s3::Credentials::new_with_token(key, secret, token),
        None => rusty_s3::Credentials::new(key, secret),
    }
}

pub(super) struct S3 {
    agent: ureq::Agent,
    bucket: Bucket,
    prefix: String,
    signer: Signer,
    attempts: u32,
}

impl S3 {
    pub fn new(place: &Place, region: &str, signer: Signer, patience: Patience) -> Result<Self> {
        let endpoint = place.endpoint.clone().unwrap_or_else(|| format!("https://s3.{region}.amazonaws.com"));
        // Amazon's certificates cover no bucket with a dot in its name.
        let is_host = place.endpoint.is_none() && !place.bucket.contains('.');
        let style = if is_host { UrlStyle::VirtualHost } else { UrlStyle::Path };
        let name = place.bucket.clone();
        let bucket = endpoint.parse().ok().and_then(|url| Bucket::new(url, style, name, region.to_owned()).ok());
        let bucket =
            bucket.with_context(|| format!("{endpoint} is not an endpoint: give one such as https://HOST:PORT"))?;

        let roots = rustls_native_certs::load_native_certs().certs;
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
            .root_certs(roots.iter().map(|der| Certificate::from_der(der).to_owned()).into());
        let config = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_connections_per_host(8)
            .timeout_resolve(Some(patience.reply))
            .timeout_connect(Some(patience.reply))
            .timeout_send_body(Some(patience.body))
            .timeout_recv_response(Some(patience.reply))
            .timeout_recv_body(Some(patience.body))
            .tls_config(tls.build());
        let prefix = place.prefix.clone();
        Ok(Self { agent: config.build().into(), bucket, prefix, signer, attempts: patience.attempts })
    }

    fn key(&self, name: Name) -> String {
        format!("{}{name}", self.prefix)
    }

    /// Sends the request that `sign` makes. If its credentials are refused and there are newer ones, it is sent again.
    fn call(
        &self,
        method: Method,
        sign: impl Fn(&rusty_s3::Credentials) -> String,
        range: Option<&Range<u64>>,
        body: &[u8],
    ) -> Result<Response<Vec<u8>>> {
        let credentials = self.signer.credentials(None)?;
        let reply = self.send(method.clone(), &sign(&for_signing(&credentials)), range, body)?;
        let may_have_expired = matches!(reply.status().as_u16(), 400..=403) && code(&reply) != "AccessDenied";
        if !may_have_expired {
            return Ok(reply);
        }
        match self.signer.credentials(Some(&credentials))? {
            renewed if renewed != credentials => self.send(method, &sign(&for_signing(&renewed)), range, body),
            _ => Ok(reply),
        }
    }

    /// Every key that begins with `prefix`, with its object's size.
    fn list_keys(&self, prefix: &str) -> Result<Vec<(String, u64)>> {
        let mut keys = Vec::new();
        let mut tokens: Vec<String> = Vec::new();
        loop {
            let sign = |credentials: &rusty_s3::Credentials| {
                let mut action = self.bucket.list_objects_v2(Some(credentials));
                action.with_prefix(prefix);
                if let Some(token) = tokens.last() {
                    action.with_continuation_token(token.as_str());
                }
                action.sign(SIGNED_FOR).into()
            };
            let page = parse_page(&body(self.call(Method::GET, sign, None, &[])?)?)?;
            keys.extend(page.keys);
            let Some(token) = page.next_token else { return Ok(keys) };
            ensure!(!tokens.contains(&token), "S3's listing keeps repeating itself");
            tokens.push(token);
        }
    }

    /// Without the right to list the whole bucket, a request for an absent key is refused like a forbidden one.
    fn is_absent(&self, key: &str) -> bool {
        self.list_keys(key).is_ok_and(|keys| keys.iter().all(|(listed, _)| listed != key))
    }

    /// A signed URL grants access, so no error shows one.
    fn send(&self, method: Method, url: &str, range: Option<&Range<u64>>, body: &[u8]) -> Result<Response<Vec<u8>>> {
        let once = || {
            let mut request = Request::builder().method(&method).uri(url);
            if let Some(range) = range {
                request = request.header("range", format!("bytes={}-{}", range.start, range.end.saturating_sub(1)));
            }
            let mut reply = match method {
                Method::PUT => self.agent.run(request.body(body)?),
                _ => self.agent.run(request.body(())?),
            }?;
            let bytes = reply.body_mut().with_config().limit(MAX_OBJECT + 1).read_to_vec()?;
            Ok(reply.map(|_| bytes))
        };
        for attempt in 1.. {
            let is_last = attempt == self.attempts;
            match once() {
                Ok(reply) if is_last || !may_pass(&reply) => return Ok(reply),
                Err(error) if is_last || is_lasting(&error) => {
                    bail!("cannot reach {}: {error}", self.bucket.base_url())
                }
                _ => std::thread::sleep(FIRST_PAUSE * (1 << (attempt - 1))),
            }
        }
        unreachable!("the last attempt returns")
    }
}

/// Such as a certificate that nobody vouches for.
fn is_lasting(error: &ureq::Error) -> bool {
    match error {
        ureq::Error::Io(error) => error.kind() == ErrorKind::InvalidData,
        error => matches!(error, ureq::Error::Rustls(_) | ureq::Error::Tls(_) | ureq::Error::BodyExceedsLimit(_)),
    }
}

impl Backend for S3 {
    fn list(&self, class: Class) -> Result<Vec<(Id, u64)>> {
        let file = |(key, size): (String, u64)| {
            let id = key.rsplit('/').next()?.parse().ok()?;
            // Another store may lie below this one's prefix.
            (key == self.key(class.name(id))).then_some((id, size))
        };
        Ok(self.list_keys(&format!("{}{}/", self.prefix, class.path()))?.into_iter().filter_map(file).collect())
    }

    fn read(&self, name: Name, range: Option<Range<u64>>) -> Result<Option<Vec<u8>>> {
        let key = self.key(name);
        let sign = |credentials: &_| self.bucket.get_object(Some(credentials), &key).sign(SIGNED_FOR).into();
        let reply = self.call(Method::GET, sign, range.as_ref(), &[])?;
        match reply.status().as_u16() {
            404 if code(&reply) != "NoSuchBucket" => Ok(None),
            403 if code(&reply) == "AccessDenied" && self.is_absent(&key) => Ok(None),
            416 => Ok(Some(Vec::new())),
            _ => body(reply).map(Some),
        }
    }

    fn write(&self, name: Name, bytes: Bytes) -> Result<()> {
        let key = self.key(name);
        let sign = |credentials: &_| self.bucket.put_object(Some(credentials), &key).sign(SIGNED_FOR).into();
        body(self.call(Method::PUT, sign, None, &bytes)?).map(drop)
    }

    fn remove(&self, name: Name) -> Result<()> {
        let key = self.key(name);
        let sign = |credentials: &_| self.bucket.delete_object(Some(credentials), &key).sign(SIGNED_FOR).into();
        let reply = self.call(Method::DELETE, sign, None, &[])?;
        if code(&reply) == "NoSuchKey" { Ok(()) } else { body(reply).map(drop) }
    }
}
