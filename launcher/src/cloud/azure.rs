//! Azure, through `az`. A cluster is one new resource group.

use anyhow::{Context, Result, ensure};
use secmpi_proto::control::AGENT_PORT;
use serde_json::Value;

use super::guest::padded;
use super::provider::{Cloud, Instance, LaunchOrder, Site};
use super::tool::{Tool, address, items, text};

/// Newer sizes attach their disk by NVMe, and start only an image that declares it. Only the firmware reads our disk.
const FEATURES: &str = "SecurityType=ConfidentialVmSupported DiskControllerTypes=SCSI,NVMe";

pub(super) struct Azure {
    pub az: Tool,
    pub site: Site,
}

impl Azure {
    /// Changes something in the subscription. `ID` in `words` is the cluster's.
    fn change(&self, words: &str, values: &[&str]) -> Result<String> {
        self.az.change(
            &format!("{} --subscription {{}}", words.replace("ID", &self.site.id)),
            &[values, &[&self.site.account]].concat(),
        )
    }

    /// A subscription often has no quota for confidential sizes, which would otherwise show only after the upload.
    fn check_quota(&self, family: &str, wanted_vcpus: u64) -> Result<()> {
        let Site { account, location, .. } = &self.site;
        let quotas = self.az.query("vm list-usage --location {} --subscription {}", &[location, account])?;
        let is_familys =
            |quota: &&Value| quota["name"]["value"].as_str().is_some_and(|it| it.eq_ignore_ascii_case(family));
        let Some(quota) = items(&quotas).iter().find(is_familys) else { return Ok(()) };
        // `az` gives these numbers as text in some versions.
        let number = |field: &str| quota[field].as_u64().or_else(|| quota[field].as_str()?.parse().ok());
        let (Some(limit), Some(used)) = (number("limit"), number("currentValue")) else { return Ok(()) };
        let free = limit.saturating_sub(used);
        ensure!(
            wanted_vcpus <= free,
            "the nodes need {wanted_vcpus} vCPUs, and your quota for {family} in {location} has {free} left: ask Azure \
             for more, or choose another --location"
        );
        Ok(())
    }

    /// Returns the image's resource ID.
    fn upload(&self, order: &LaunchOrder) -> Result<String> {
        let scratch = order.scratch.to_string_lossy();
        if !self.az.dry_run {
            padded(order.disk, &order.scratch.join("disk.raw"), 1 << 20)?;
        }
        let convert = "convert -f raw -O vpc -o subformat=fixed,force_size {}/disk.raw {}/disk.vhd";
        self.az.beside("qemu-img").change(convert, &[&scratch, &scratch])?;
        self.change("group create --name ID --location {}", &[&self.site.location])?;
        self.change("storage account create --resource-group ID --name ID --sku Standard_LRS", &[])?;
        self.change("storage container create --account-name ID --auth-mode key --name images", &[])?;
        self.change(
            "storage blob upload --account-name ID --auth-mode key --container-name images --type page --name disk.vhd
             --file {}/disk.vhd",
            &[&scratch],
        )?;
        self.change("sig create --resource-group ID --gallery-name ID", &[])?;
        // A specialised image is not expected to report to Azure's provisioning service.
        let definition = self.change(
            "sig image-definition create --resource-group ID --gallery-name ID --gallery-image-definition guest
             --publisher secmpi --offer guest --sku guest --os-type Linux --os-state Specialized
             --hyper-v-generation V2 --features {}",
            &[FEATURES],
        )?;
        self.change(
            "sig image-version create --resource-group ID --gallery-name ID --gallery-image-definition guest
             --gallery-image-version 1.0.0 --os-vhd-storage-account ID
             --os-vhd-uri https://ID.blob.core.windows.net/images/disk.vhd",
            &[],
        )?;
        self.az.id(&definition, "id")
    }
}

impl Cloud for Azure {
    fn default_account(&self) -> Result<String> {
        text(&self.az.query("account show", &[])?["id"])
    }

    fn check_login(&self) -> Result<()> {
        self.default_account().map(drop)
    }

    fn check(&self, order: &LaunchOrder) -> Result<u64> {
        let (Site { account, location, .. }, machine) = (&self.site, order.machine);
        self.az.beside("qemu-img").read("--version", &[])?;
        let list = "vm list-skus --location {} --size {} --resource-type virtualMachines --subscription {}";
        let sizes = self.az.query(list, &[location, machine, account])?;
        let size = items(&sizes).iter().find(|size| size["name"] == machine);
        let size = size.with_context(|| format!("this subscription cannot have {machine} in {location}"))?;
        let capability =
            |name: &str| items(&size["capabilities"]).iter().find(|entry| entry["name"] == name)?["value"].as_str();
        ensure!(capability("ConfidentialComputingType") == Some("SNP"), "{machine} is not a size with SEV-SNP");
        let vcpus: u64 = capability("vCPUs").and_then(|count| count.parse().ok()).context("it has no vCPUs")?;
        self.check_quota(&text(&size["family"])?, vcpus * u64::from(order.nodes))?;
        Ok(vcpus)
    }

    fn create(&self, order: &LaunchOrder) -> Result<Vec<Instance>> {
        let image = self.upload(order)?;
        // Azure's default rules already let the nodes reach each other.
        self.change("network nsg create --resource-group ID --name ID", &[])?;
        self.change(
            "network nsg rule create --resource-group ID --nsg-name ID --name owner --priority 100 --protocol Tcp
             --source-address-prefixes {} --destination-port-ranges {}",
            &[order.owner, &AGENT_PORT.to_string()],
        )?;
        let mut nodes = Vec::new();
        for id in (0..order.nodes).map(|index| format!("{}-{index}", self.site.id)) {
            // `az` wants a key or a password even for a specialised image, which gets neither. Ours has no login.
            let made = self.change(
                "vm create --resource-group ID --name {} --image {} --specialized --size {} --nsg ID
                 --public-ip-sku Standard --security-type ConfidentialVM --enable-vtpm true --enable-secure-boot false
                 --os-disk-security-encryption-type VMGuestStateOnly --boot-diagnostics-storage ID
                 --authentication-type password --admin-username secmpi --admin-password Unused-ID",
                &[&id, &image, order.machine],
            )?;
            if !self.az.dry_run {
                let made = self.az.json(&made)?;
                nodes.push(Instance {
                    id,
                    public: address(&made["publicIpAddress"])?,
                    private: address(&made["privateIpAddress"])?,
                });
            }
        }
        Ok(nodes)
    }

    fn console(&self, node: &Instance) -> Result<String> {
        let words = "vm boot-diagnostics get-boot-log --resource-group {} --name {} --subscription {}";
        let log = self.az.read(words, &[&self.site.id, &node.id, &self.site.account])?;
        // Depending on where it is kept, `az` prints the log as it is or as a JSON string.
        Ok(serde_json::from_str(&log).unwrap_or(log))
    }

    fn delete(&self) -> Result<()> {
        if self.az.query("group exists --name {} --subscription {}", &[&self.site.id, &self.site.account])? != false {
            self.change("group delete --yes --name ID", &[])?;
        }
        Ok(())
    }
}
