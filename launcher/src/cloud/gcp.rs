//! Google Cloud, through `gcloud`.

use anyhow::{Context, Result, ensure};
use secmpi_proto::control::AGENT_PORT;

use super::guest::padded;
use super::provider::{Cloud, Instance, LaunchOrder, PEER_PORTS, Site, try_all};
use super::tool::{Tool, address, items, text};

pub(super) struct Gcp {
    pub gcloud: Tool,
    pub site: Site,
}

impl Gcp {
    /// Google takes a file named `disk.raw`, of whole GiB, from a bucket.
    fn upload(&self, order: &LaunchOrder) -> Result<()> {
        let (id, project) = (&*self.site.id, &*self.site.account);
        let (scratch, region) =
            (order.scratch.to_string_lossy(), self.site.location.rsplit_once('-').unwrap_or_default().0);
        if !self.gcloud.dry_run {
            padded(order.disk, &order.scratch.join("disk.raw"), 1 << 30)?;
        }
        self.gcloud
            .beside("tar")
            .change("--format=oldgnu -C {} -Sczf {}/disk.tar.gz disk.raw", &[&scratch, &scratch])?;
        let bucket = "storage buckets create gs://{} --location {} --uniform-bucket-level-access --project {}";
        self.gcloud.change(bucket, &[id, region, project])?;
        self.gcloud.change("storage cp {}/disk.tar.gz gs://{}/ --project {}", &[&scratch, id, project])?;
        self.gcloud.change(
            "compute images create {} --source-uri gs://{}/disk.tar.gz
             --guest-os-features UEFI_COMPATIBLE,SEV_SNP_CAPABLE,GVNIC --project {}",
            &[id, id, project],
        )?;
        self.remove_bucket()
    }

    fn remove_bucket(&self) -> Result<()> {
        self.gcloud
            .change("storage rm --recursive gs://{} --project {}", &[&self.site.id, &self.site.account])
            .map(drop)
    }

    /// The names of this cluster's things of one kind.
    fn find(&self, kind: &str) -> Result<Vec<String>> {
        let Site { id, account, .. } = &self.site;
        let found = self
            .gcloud
            .query(&format!("{kind} list --filter name~^{{}} --format json --project {{}}"), &[id, account])?;
        let names = items(&found).iter().map(|item| text(&item["name"])).collect::<Result<Vec<_>>>()?;
        Ok(names.into_iter().filter(|name| name.starts_with(id)).collect())
    }

    fn remove(&self, kind: &str, more: &str, values: &[&str]) -> Result<()> {
        let names = self.find(kind)?;
        if !names.is_empty() {
            let words = format!("{kind} delete {} {more} --project {{}}", "{} ".repeat(names.len()));
            let names = names.iter().map(String::as_str);
            self.gcloud
                .change(&words, &Vec::from_iter(names.chain(values.iter().copied()).chain([&*self.site.account])))?;
        }
        Ok(())
    }
}

impl Cloud for Gcp {
    fn default_account(&self) -> Result<String> {
        let project = self.gcloud.read("config get project", &[])?;
        ensure!(!project.is_empty(), "gcloud has no current project: name one with --account");
        Ok(project)
    }

    fn check_login(&self) -> Result<()> {
        let active = self.gcloud.read("auth list --filter status:ACTIVE --format value(account)", &[])?;
        ensure!(!active.is_empty(), "gcloud has no login: run `gcloud auth login`");
        Ok(())
    }

    fn check(&self, order: &LaunchOrder) -> Result<u64> {
        let Site { account, location, .. } = &self.site;
        ensure!(
            order.machine.starts_with("n2d-"),
            "only Google's N2D machines have SEV-SNP: name one of them with --machine"
        );
        // Certificates name a project by its ID.
        ensure!(!account.bytes().all(|byte| byte.is_ascii_digit()), "name the project by its ID, not by its number");
        self.gcloud.beside("tar").read("--version", &[])?;
        self.gcloud.read("compute networks describe default --format json --project {}", &[account])?;
        let describe = "compute machine-types describe {} --zone {} --format json --project {}";
        self.gcloud.query(describe, &[order.machine, location, account])?["guestCpus"]
            .as_u64()
            .context("it has no vCPUs")
    }

    fn create(&self, order: &LaunchOrder) -> Result<Vec<Instance>> {
        let Site { id, account, location, .. } = &self.site;
        self.upload(order)?;
        let owner =
            "compute firewall-rules create {}-owner --target-tags {} --source-ranges {} --allow tcp:{} --project {}";
        self.gcloud.change(owner, &[id, id, order.owner, &AGENT_PORT.to_string(), account])?;
        let peers =
            "compute firewall-rules create {}-peers --target-tags {} --source-tags {} --allow tcp:{} --project {}";
        self.gcloud.change(peers, &[id, id, id, &format!("{}-{}", PEER_PORTS.0, PEER_PORTS.1), account])?;

        // A guest that fails powers off, and only Cloud Logging then has its console.
        let names: String = (0..order.nodes).map(|index| format!("{id}-{index} ")).collect();
        let words = format!(
            "compute instances create {names} --zone {{}} --image {id} --tags {id} --machine-type {{}}
             --confidential-compute-type SEV_SNP --min-cpu-platform {{}} --maintenance-policy TERMINATE
             --shielded-vtpm --no-shielded-secure-boot --no-service-account --no-scopes
             --metadata serial-port-logging-enable=true --format json --project {{}}"
        );
        let made = self.gcloud.json(&self.gcloud.change(&words, &[location, order.machine, "AMD Milan", account])?)?;
        let node = |instance: &serde_json::Value| {
            let interface = &instance["networkInterfaces"][0];
            let (public, private) =
                (address(&interface["accessConfigs"][0]["natIP"])?, address(&interface["networkIP"])?);
            Ok(Instance { id: text(&instance["name"])?, public, private })
        };
        items(&made).iter().map(node).collect()
    }

    fn console(&self, node: &Instance) -> Result<String> {
        let Site { account, location, .. } = &self.site;
        let live = "compute instances get-serial-port-output {} --zone {} --project {}";
        self.gcloud.read(live, &[&node.id, location, account]).or_else(|_| {
            let filter =
                format!("logName:serialconsole AND labels.\"compute.googleapis.com/resource_name\"=\"{}\"", node.id);
            self.gcloud
                .read("logging read {} --order asc --format value(textPayload) --project {}", &[&filter, account])
        })
    }

    fn delete(&self) -> Result<()> {
        try_all(&[
            &|| self.remove("compute instances", "--zone {}", &[&self.site.location]),
            &|| self.remove("compute firewall-rules", "", &[]),
            &|| self.remove("compute images", "", &[]),
            &|| self.find("storage buckets")?.first().map_or(Ok(()), |_| self.remove_bucket()),
        ])
    }
}
