//! The kinds of S3 that hold a volume, and the ways to their credentials.

use std::net::{TcpListener, TcpStream};
use std::process::Command;

use secmpi_tests::{Outcome, PATIENCE, Run, S3, Sandbox, eventually, optional, repository, skip, which};

fn sh(mut command: Command, script: &str) -> Outcome {
    command.args(["-ec", script]).run()
}

/// Makes a volume in `$STORE`, fills it, prunes it and reads it back.
const ROUND_TRIP: &str = "
    head -c 3000000 /dev/urandom >data
    secmpi volume create $STORE
    secmpi volume put $STORE data
    secmpi volume put $STORE data again
    secmpi volume prune $STORE --keep 1
    secmpi volume check $STORE
    secmpi volume get $STORE again got
    cmp data got";

#[test]
fn lists_in_other_namespaces_a_tenants_bucket_and_rights_to_a_prefix_alone() {
    for (namespace, bucket) in [(r#" xmlns="http://doc.s3.amazonaws.com/2006-03-01""#, "bucket"), ("", "tenant:bucket")]
    {
        let (sandbox, s3) = (Sandbox::new(), S3::start());
        s3.state().namespace = Some(namespace);
        s3.state().hides_absence = true;
        let mut shell = s3.adopt(sandbox.command("sh"));
        shell.env("STORE", format!("s3://{bucket}/prefix"));
        sh(shell, ROUND_TRIP).succeeds();

        // A key that is there and forbidden is not taken for absent.
        s3.state().forbidden = Some("prefix/config".into());
        let list = s3.adopt(sandbox.secmpi(&format!("volume ls s3://{bucket}/prefix"))).run();
        list.fails().says("403 AccessDenied");
    }
}

#[test]
fn credentials_come_from_a_profile_and_are_renewed_during_a_job() {
    let (sandbox, s3) = (Sandbox::new(), S3::start());
    let issue = |key: &str| {
        let json = format!(
            r#"{{"Version": 1, "AccessKeyId": "{key}", "SecretAccessKey": "s", "SessionToken": "t", "Expiration": "9999-01-01T00:00:00Z"}}"#
        );
        sandbox.write("issued keys", json);
        s3.state().temporary_key = Some(key.into());
    };
    let config = format!(
        "[default]\nendpoint_url = {0}\ns3 =\n  endpoint_url = wrong\n\
         [profile program]\nendpoint_url = {0}\ncredential_process = cat \"{1}\"\n\
         [profile role]\nendpoint_url = {0}\nrole_arn = a\n[profile broken]\nendpoint_url = {0}\ncredential_process = echo SECRET\n\
         [profile empty]\nendpoint_url = {0}\n",
        s3.endpoint(),
        sandbox.path("issued keys").display()
    );
    sandbox.write("../home/.aws/config", config);
    sandbox
        .write("../home/.aws/credentials", "# Mine\n[default]\naws_access_key_id=owner\naws_secret_access_key = s\n");
    sandbox.secmpi("volume create s3://bucket/a").run().succeeds();
    let list_as = |profile| sandbox.secmpi("volume ls s3://bucket/a").env("AWS_PROFILE", profile).run();
    list_as("role").fails().says("export-credentials --profile role");
    list_as("broken").fails().says("did not print credentials").lacks("SECRET");
    list_as("empty").fails().says("set AWS_ACCESS_KEY_ID");

    issue("first");
    let mut shell = sandbox.secmpi("shell --local 1 --volume s3://bucket/a -c");
    let mut job = shell.arg("echo begun; read line; touch late").env("AWS_PROFILE", "program").start();
    job.await_line("begun");
    issue("second");
    job.send("\n").finish().succeeds().says("through this command");
    list_as("program").succeeds().prints("late");
    s3.state().temporary_key = Some("third".into());
    list_as("program").fails().says("ExpiredToken; renew your credentials");
}

#[test]
fn minio_holds_a_volume_that_a_job_writes_and_restic_restores() {
    let Some(bin) = optional("SECMPI_TEST_MINIO", "a MinIO server") else { return };
    if which("restic").is_none() {
        return skip("needs restic");
    }
    let sandbox = Sandbox::new();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    // The server takes each directory for a bucket.
    std::fs::create_dir_all(sandbox.path("minio/bucket")).unwrap();
    let mut server = sandbox.command(bin.join("minio"));
    server.env("MINIO_ROOT_USER", "owner").env("MINIO_ROOT_PASSWORD", "long enough");
    server.env("MINIO_UPDATE", "off").env("MINIO_BROWSER", "off");
    let mut server = server.words(&format!("server --address {address} minio")).start();
    server.await_line("API:");
    assert!(eventually(PATIENCE, || TcpStream::connect(address).is_ok()));

    let mut shell = sandbox.command("sh");
    shell.env("AWS_ACCESS_KEY_ID", "owner").env("AWS_SECRET_ACCESS_KEY", "long enough");
    shell.env("AWS_ENDPOINT_URL", format!("http://{address}")).env("STORE", "s3://bucket/a+b");
    let manual = std::fs::read_to_string(repository("docs/reference/volumes.md")).unwrap();
    let manuals_line = manual.lines().find(|line| line.starts_with("restic -r s3:")).unwrap();
    let manuals_line =
        manuals_line.replace("https://ENDPOINT", &format!("http://{address}")).replace("BUCKET/PREFIX", "bucket/a+b");
    let script = format!(
        "{ROUND_TRIP}
        secmpi shell --local 2 --volume $STORE -c 'dd if=data of=copy conv=fsync'
        {manuals_line}
        cmp data rescued/copy
        rm -r rescued
        restic() {{
            command restic --no-cache -r s3:$AWS_ENDPOINT_URL/bucket/a+b \
                --password-command \"secmpi volume key password $STORE\" \"$@\"
        }}
        restic check --read-data
        restic restore latest --target rescued
        cmp data rescued/copy
        AWS_SECRET_ACCESS_KEY=wrong secmpi volume ls $STORE || echo refused"
    );
    sh(shell, &script).succeeds().prints("refused").says("SignatureDoesNotMatch");
}
