//! AWS, through `aws`, in the region's default VPC.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use secmpi_proto::control::AGENT_PORT;
use serde_json::Value;

use super::provider::{Cloud, Instance, LaunchOrder, PEER_PORTS, Site, try_all};
use super::tool::{Tool, address, items, text};

/// The waiter of `aws` gives up after ten minutes, which an import often exceeds.
const IMPORT_LIMIT: Duration = Duration::from_secs(4 * 3600);
const LONGEST_PAUSE: Duration = Duration::from_secs(20);
const TAG: &str = "secmpi-cluster";

pub(super) struct Aws {
    pub aws: Tool,
    pub site: Site,
}

impl Aws {
    fn bucket(&self) -> Result<&str> {
        self.site.bucket.as_deref().context("AWS needs --bucket, one that the role `vmimport` can read")
    }

    /// With other credentials, deleting would find nothing and call that success.
    fn check_account(&self) -> Result<()> {
        let (found, wanted) = (self.default_account()?, &self.site.account);
        ensure!(found == *wanted, "`aws` is logged in to account {found}, not {wanted}; set AWS_PROFILE");
        Ok(())
    }

    fn imports(&self) -> Result<Vec<Value>> {
        let tasks = self.aws.query("ec2 describe-import-snapshot-tasks", &[])?;
        Ok(items(&tasks["ImportSnapshotTasks"])
            .iter()
            .filter(|task| task["Description"] == self.site.id)
            .cloned()
            .collect())
    }

    /// This cluster's imports, once none is at work.
    fn await_imports(&self) -> Result<Vec<Value>> {
        let (began, mut pause) = (Instant::now(), Duration::from_millis(50));
        loop {
            let tasks = self.imports()?;
            if self.aws.dry_run || !tasks.iter().any(|task| ["active", "deleting"].contains(&status(task))) {
                return Ok(tasks);
            }
            ensure!(
                began.elapsed() < IMPORT_LIMIT,
                "the import is not done after {} hours",
                IMPORT_LIMIT.as_secs() / 3600
            );
            std::thread::sleep(pause);
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Waits for this cluster's import, and returns the ID of its snapshot.
    fn imported_snapshot(&self) -> Result<String> {
        if self.aws.dry_run {
            return Ok("SNAPSHOTID".into());
        }
        match &self.await_imports()?[..] {
            [task] if status(task) == "completed" => text(&task["SnapshotTaskDetail"]["SnapshotId"]),
            [task] => bail!("the import failed: {}", task["SnapshotTaskDetail"]["StatusMessage"]),
            _ => bail!("AWS does not list the import"),
        }
    }

    /// Returns the AMI's ID.
    fn upload(&self, order: &LaunchOrder) -> Result<String> {
        let (id, bucket) = (&*self.site.id, self.bucket()?);
        self.aws.change("s3 cp {} s3://{}/{}.raw --only-show-errors", &[&order.disk.to_string_lossy(), bucket, id])?;
        let import = "ec2 import-snapshot --description {} --client-token {} --disk-container {}";
        self.aws.change(import, &[id, id, &format!("Format=RAW,UserBucket={{S3Bucket={bucket},S3Key={id}.raw}}")])?;
        let snapshot = self.imported_snapshot()?;
        self.aws.change("ec2 create-tags --resources {} --tags Key={},Value={}", &[&snapshot, TAG, id])?;
        self.remove_object()?;
        let image = self.aws.change(
            "ec2 register-image --name {} --architecture x86_64 --virtualization-type hvm --boot-mode uefi
             --tpm-support v2.0 --ena-support --root-device-name /dev/xvda --block-device-mappings {}",
            &[id, &format!("DeviceName=/dev/xvda,Ebs={{SnapshotId={snapshot},DeleteOnTermination=true}}")],
        )?;
        let image = self.aws.id(&image, "ImageId")?;
        self.aws.change("ec2 wait image-available --image-ids {}", &[&image]).map(|_| image)
    }

    /// This succeeds also where there is no such object.
    fn remove_object(&self) -> Result<()> {
        self.aws.change("s3api delete-object --bucket {} --key {}.raw", &[self.bucket()?, &self.site.id]).map(drop)
    }

    fn instances(&self) -> Result<Vec<Value>> {
        let found = self.aws.query("ec2 describe-instances --filters Name=tag:{},Values={}", &[TAG, &self.site.id])?;
        let all = items(&found["Reservations"]).iter().flat_map(|reservation| items(&reservation["Instances"]));
        Ok(all.filter(|instance| instance["State"]["Name"] != "terminated").cloned().collect())
    }

    /// Runs a command that ends in a list of these instances.
    fn with_instances(&self, words: &str, instances: &[Value]) -> Result<()> {
        let ids = instances.iter().map(|instance| text(&instance["InstanceId"])).collect::<Result<Vec<_>>>()?;
        if !ids.is_empty() {
            self.aws.change(
                &format!("{words}{}", " {}".repeat(ids.len())),
                &Vec::from_iter(ids.iter().map(String::as_str)),
            )?;
        }
        Ok(())
    }

    /// Lists things by one value, and deletes each by the field that is its ID.
    fn remove(&self, (list, value): (&str, &str), (kind, field): (&str, &str), delete: &str) -> Result<()> {
        let found = self.aws.query(list, &[value])?;
        items(&found[kind]).iter().try_for_each(|item| self.aws.change(delete, &[&text(&item[field])?]).map(drop))
    }

    fn remove_snapshots(&self) -> Result<()> {
        for task in self.imports()?.iter().filter(|task| status(task) == "active") {
            self.aws.change("ec2 cancel-import-task --import-task-id {}", &[&text(&task["ImportTaskId"])?])?;
        }
        for task in self.await_imports()? {
            if let Some(id) = task["SnapshotTaskDetail"]["SnapshotId"].as_str().filter(|id| !id.is_empty()) {
                let list = "ec2 describe-snapshots --owner-ids self --filters Name=snapshot-id,Values={}";
                self.remove((list, id), ("Snapshots", "SnapshotId"), "ec2 delete-snapshot --snapshot-id {}")?;
            }
        }
        // AWS forgets an import after some days.
        let list = "ec2 describe-snapshots --owner-ids self --filters Name=tag:secmpi-cluster,Values={}";
        self.remove((list, &self.site.id), ("Snapshots", "SnapshotId"), "ec2 delete-snapshot --snapshot-id {}")
    }
}

fn status(task: &Value) -> &str {
    task["SnapshotTaskDetail"]["Status"].as_str().unwrap_or_default()
}

impl Cloud for Aws {
    fn default_account(&self) -> Result<String> {
        text(&self.aws.query("sts get-caller-identity", &[])?["Account"])
    }

    fn check_login(&self) -> Result<()> {
        self.default_account().map(drop)
    }

    fn check(&self, order: &LaunchOrder) -> Result<u64> {
        self.aws.read("s3api head-bucket --bucket {}", &[self.bucket()?])?;
        self.check_account()?;
        self.aws.read("iam get-role --role-name vmimport", &[]).context("VM Import needs its role")?;
        let networks = self.aws.query("ec2 describe-vpcs --filters Name=is-default,Values=true", &[])?;
        ensure!(!items(&networks["Vpcs"]).is_empty(), "{} has no default VPC", self.site.location);
        let types = self.aws.query("ec2 describe-instance-types --instance-types {}", &[order.machine])?;
        let machine = &types["InstanceTypes"][0];
        let has_snp = items(&machine["ProcessorInfo"]["SupportedFeatures"]).contains(&"amd-sev-snp".into());
        ensure!(
            has_snp && machine["NitroTpmSupport"] == "supported",
            "{} lacks SEV-SNP or NitroTPM here",
            order.machine
        );
        machine["VCpuInfo"]["DefaultVCpus"].as_u64().context("it has no vCPUs")
    }

    fn create(&self, order: &LaunchOrder) -> Result<Vec<Instance>> {
        let (id, image) = (&*self.site.id, self.upload(order)?);
        let group =
            self.aws.change("ec2 create-security-group --group-name {} --description {}", &[id, "secmpi nodes"])?;
        let (group, allow) = (self.aws.id(&group, "GroupId")?, "ec2 authorize-security-group-ingress --protocol tcp");
        self.aws.change(&format!("{allow} --group-id {{}} --port {AGENT_PORT} --cidr {{}}"), &[&group, order.owner])?;
        let (first, last) = PEER_PORTS;
        self.aws
            .change(&format!("{allow} --group-id {{}} --port {first}-{last} --source-group {{}}"), &[&group, &group])?;
        let made = self.aws.change(
            "ec2 run-instances --image-id {} --count {} --instance-type {} --security-group-ids {} --client-token {}
             --cpu-options AmdSevSnp=enabled --metadata-options HttpEndpoint=disabled --tag-specifications {}",
            &[
                &image,
                &order.nodes.to_string(),
                order.machine,
                &group,
                id,
                &format!("ResourceType=instance,Tags=[{{Key={TAG},Value={id}}}]"),
            ],
        )?;
        if self.aws.dry_run {
            return Ok(Vec::new());
        }
        self.with_instances("ec2 wait instance-running --instance-ids", items(&self.aws.json(&made)?["Instances"]))?;
        let node = |instance: &Value| {
            let (public, private) = (address(&instance["PublicIpAddress"])?, address(&instance["PrivateIpAddress"])?);
            Ok(Instance { id: text(&instance["InstanceId"])?, public, private })
        };
        self.instances()?.iter().map(node).collect()
    }

    fn console(&self, node: &Instance) -> Result<String> {
        // Only a running instance has a latest output.
        let ask = |words| text(&self.aws.query(words, &[&node.id])?["Output"]);
        ask("ec2 get-console-output --latest --instance-id {}")
            .or_else(|_| ask("ec2 get-console-output --instance-id {}"))
    }

    fn delete(&self) -> Result<()> {
        self.check_account()?;
        let id = &*self.site.id;
        try_all(&[
            &|| {
                let instances = self.instances()?;
                self.with_instances("ec2 terminate-instances --instance-ids", &instances)?;
                self.with_instances("ec2 wait instance-terminated --instance-ids", &instances)
            },
            &|| {
                let list = "ec2 describe-security-groups --filters Name=group-name,Values={}";
                self.remove((list, id), ("SecurityGroups", "GroupId"), "ec2 delete-security-group --group-id {}")
            },
            &|| {
                let list = "ec2 describe-images --owners self --filters Name=name,Values={}";
                self.remove((list, id), ("Images", "ImageId"), "ec2 deregister-image --image-id {}")
            },
            &|| self.remove_snapshots(),
            &|| self.remove_object(),
        ])
    }
}
