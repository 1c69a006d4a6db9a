//! Asks nodes for their evidence, outside any job.

use anyhow::{Context, Result, ensure};
use secmpi_attest::{Request, Response, Session};
use secmpi_config::owner_key;
use secmpi_wire::JobId;

use crate::nodes::{Links, NodeArgs, Route};

/// Carries a request to one node, and brings its response.
pub(crate) type Ask<'a> = &'a mut dyn FnMut(Request) -> Result<Response>;

/// The options that name a job's nodes, without those that only a job can use.
#[derive(clap::Args)]
#[command(mut_arg("local", |option| option.hide(true)), mut_arg("policy", |option| option.hide(true)))]
pub(crate) struct Visited {
    #[command(flatten)]
    nodes: NodeArgs,
}

impl Visited {
    /// Each node's name, and the way to it.
    pub fn routes(&self) -> Result<Vec<(String, Route)>> {
        ensure!(
            self.nodes.local.is_none() && self.nodes.policy.is_none(),
            "this command runs no job, so it takes neither --local nor --policy"
        );
        Ok(self.nodes.resolve(None)?.targets.into_iter().map(|target| (target.name, target.route)).collect())
    }
}

/// Connects to one node for as long as `work` takes. That may wait for a key service, so it runs outside the runtime.
pub(crate) fn visit<T>(name: &str, route: &Route, work: impl FnOnce(&Session, Ask) -> Result<T>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (links, job) = (Links::new(owner_key()?), JobId::random());
    let link = runtime.block_on(links.open(name, route, None));
    link.map_err(Into::into)
        .and_then(|link| work(&link.session(job), &mut |request| runtime.block_on(link.ask(job, &request))))
        .with_context(|| format!("node {name}"))
}
