//! Advice about S3 and its credentials. Every endpoint here is on loopback.

use std::fs;
use std::net::{TcpListener, TcpStream};

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rustix::process::Signal;
use secmpi_tests::{Lab, PATIENCE, Run, S3, Sandbox, advice, advised_command, eventually, optional};
use serde_json::json;

#[test]
fn the_endpoint_and_the_keys_are_set_as_the_messages_say() {
    let (sandbox, s3) = (Sandbox::new(), S3::start());
    // Amazon has no bucket of this name, so without an endpoint nothing is sent.
    let mut create = sandbox.secmpi("volume create s3://tenant:bucket/a");
    create.run().fails().says("set AWS_ENDPOINT_URL");
    create.env("AWS_ENDPOINT_URL", "nonsense").run().fails().says("set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
    create.env("AWS_ACCESS_KEY_ID", "owner").run().fails().says("set AWS_SECRET_ACCESS_KEY");
    create.env("AWS_SECRET_ACCESS_KEY", "secret").run().fails().says("give one such as https://HOST:PORT");
    create.env("AWS_ENDPOINT_URL", s3.endpoint()).run().succeeds();
}

#[test]
fn a_job_whose_credentials_expire_is_attached_to_with_new_ones() {
    let (lab, s3) = (Lab::new(Sandbox::new(), 1), S3::start());
    let secmpi = |key: &str, words: &str| {
        let mut command = s3.adopt(lab.sandbox.secmpi(words));
        command.env("AWS_ACCESS_KEY_ID", key).env("AWS_SESSION_TOKEN", "token");
        command
    };
    s3.state().temporary_key = Some("first".into());
    secmpi("first", "volume create s3://bucket/a").run().succeeds();
    let shell = "shell --host node0 --rsh ./rsh --policy unattested --volume s3://bucket/a -c";
    let mut job = secmpi("first", shell).arg("echo begun; read line; touch late").start();
    job.await_line("begun");
    s3.state().temporary_key = Some("second".into());
    job.send("\n").await_line("renew your credentials");
    job.signal(Signal::KILL);
    let expired = job.finish();
    secmpi("second", advised_command(expired.says("`kill -KILL`"), "attach")).run().succeeds();
    secmpi("second", "volume ls s3://bucket/a").run().succeeds().prints("late");
}

#[test]
fn minio_is_told_its_region_and_given_the_bucket() {
    let Some(bin) = optional("SECMPI_TEST_MINIO", "a MinIO server") else { return };
    let sandbox = Sandbox::new();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut server = sandbox.command(bin.join("minio"));
    server.env("MINIO_ROOT_USER", "owner").env("MINIO_ROOT_PASSWORD", "long enough");
    server.env("MINIO_UPDATE", "off").env("MINIO_BROWSER", "off").env("MINIO_REGION", "eu-west-1");
    let mut server = server.words(&format!("server --address {address} minio")).start();
    server.await_line("API:");
    assert!(eventually(PATIENCE, || TcpStream::connect(address).is_ok()));

    let mut create = sandbox.secmpi("volume create s3://bucket/a");
    create.env("AWS_ACCESS_KEY_ID", "owner").env("AWS_SECRET_ACCESS_KEY", "long enough");
    create.env("AWS_ENDPOINT_URL", format!("http://{address}"));
    create.run().fails().says("set AWS_REGION");
    create.env("AWS_REGION", "eu-west-1").run().fails().says("make the bucket first");
    // The server takes each directory for a bucket.
    fs::create_dir(sandbox.path("minio/bucket")).unwrap();
    create.run().succeeds();
}

/// The CLI runs without a network, and finds in its cache that it has assumed the role already.
#[test]
#[ignore = "needs version 2 of the AWS CLI: see tests/README.md"]
fn the_aws_cli_exports_the_credentials_of_a_role() {
    const ROLE: &str = "arn:aws:iam::111122223333:role/jobs";
    let Some(bin) = optional("SECMPI_TEST_AWS_CLI", "version 2 of the AWS CLI") else { return };
    let (sandbox, s3) = (Sandbox::new(), S3::start());
    s3.state().temporary_key = Some("assumed".into());
    let aws = bin.join("aws");
    sandbox.script("tools/aws", &format!(r#"exec unshare --map-root-user --net {} "$@""#, aws.display()));
    let assumed = json!({"Credentials": {
        "AccessKeyId": "assumed", "SecretAccessKey": "s", "SessionToken": "t", "Expiration": "2999-01-01T00:00:00Z",
    }});
    let cache_key = hex::encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, format!(r#"{{"RoleArn": "{ROLE}"}}"#).as_bytes()));
    sandbox.write(&format!("../home/.aws/cli/cache/{cache_key}.json"), assumed.to_string());
    sandbox.write("../home/.aws/credentials", "[own]\naws_access_key_id = own\naws_secret_access_key = s\n");

    let place = format!("region = eu-west-1\nendpoint_url = {}", s3.endpoint());
    let config = format!("[profile role]\n{place}\nrole_arn = {ROLE}\nsource_profile = own\n");
    sandbox.write("../home/.aws/config", &config);
    let mut create = sandbox.secmpi("volume create s3://bucket/a");
    create
        .env("PATH", format!("{}:/usr/bin", sandbox.path("tools").display()))
        .env("AWS_EC2_METADATA_DISABLED", "true");
    let refused = create.env("AWS_PROFILE", "role").run();

    let line = advice(refused.fails().says("the same region and endpoint_url"), "credential_process =", &['`']);
    sandbox.write("../home/.aws/config", format!("{config}[profile exported]\n{place}\n{line}\n"));
    create.env("AWS_PROFILE", "exported").run().succeeds();
}
