//! What the embedded service and the client of a stand-alone one have in common.

use crate::error::Result;
use crate::evidence::{Request, Response};
use crate::policy::rules::Policy;
use crate::service::admission::Step;
use crate::session::{Session, Start};
use secmpi_wire::{PublicKey, SignedRoster};
use std::time::Duration;

pub(super) trait Backend: Send + Sync {
    fn begin(&self, name: &str, session: &Session, start: Start) -> Result<Request>;
    fn advance(&self, name: &str, response: &Response) -> Result<Step>;
    fn roster(&self, names: &[String]) -> Result<SignedRoster>;
    fn signer(&self) -> PublicKey;
    fn interval(&self) -> Duration;
    fn policy(&self) -> Policy;
}
