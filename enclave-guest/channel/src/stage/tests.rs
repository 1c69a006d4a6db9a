//! Trees arrive whole, and a sender cannot write anywhere else.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use secmpi_proto::frame::encode;

use super::*;

async fn unpack_into(base: &Path, mut bytes: &[u8]) -> Result<Manifest, Error> {
    unpack(&mut bytes, base, &["out".into()], |_| {}, |_, path| Some(path)).await
}

#[tokio::test]
async fn a_tree_keeps_its_bytes_modes_and_inner_links() {
    let (from, to) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    fs::create_dir(from.path().join("sub")).unwrap();
    fs::write(from.path().join("sub/app"), "abc").unwrap();
    fs::set_permissions(from.path().join("sub/app"), fs::Permissions::from_mode(0o4751)).unwrap();
    symlink("../sub/app", from.path().join("sub/inner")).unwrap();
    symlink("../../elsewhere", from.path().join("sub/outer")).unwrap();

    let mut bytes = Vec::new();
    let sent = pack(&[(from.path().into(), "out".into())], &mut bytes, |_| {}).await.unwrap();
    assert_eq!(unpack_into(to.path(), &bytes).await.unwrap(), sent);
    assert_eq!(sent.files[0].sha256, hex::encode(secmpi_wire::sha256(b"abc")));
    assert_eq!(sent.skipped.len(), 1);
    assert_eq!(fs::read(to.path().join("out/sub/inner")).unwrap(), b"abc");
    assert_eq!(fs::metadata(to.path().join("out/sub/app")).unwrap().permissions().mode() & 0o7777, 0o751);
    assert!(!to.path().join("out/sub/outer").is_symlink());
}

#[tokio::test]
async fn paths_and_links_that_lead_outside_are_refused() {
    let file = |path: &str| Entry::File { path: path.into(), mode: 0o644, size: 0 };
    let link = |path: &str, target: &str| Entry::Link { path: path.into(), target: target.into() };
    let top = tempfile::tempdir().unwrap();
    let absolute = top.path().join("x");
    let attempts = [
        vec![file("../x")],
        vec![file("out/../../x")],
        vec![file(absolute.to_str().unwrap())],
        vec![file(".profile")],
        vec![link("out", ".")],
        vec![link("out/l", "..")],
        vec![link("out/l", "/")],
        vec![link("out/a", "."), link("out/b", "a/..")],
        vec![link("out/a", "."), file("out/a/x")],
        vec![link("out/a", "."), Entry::Directory { path: "out/a".into(), mode: 0o777 }],
    ];
    for (number, attempt) in attempts.iter().enumerate() {
        let bytes: Vec<u8> = attempt.iter().chain([&Entry::End]).flat_map(encode).collect();
        let result = unpack_into(&top.path().join(number.to_string()), &bytes).await;
        assert!(matches!(result, Err(Error::Outside(_))), "{attempt:?}: {result:?}");
    }
    assert!(!absolute.exists());
}

#[tokio::test]
async fn a_cut_transfer_leaves_the_old_file_and_nothing_else() {
    let to = tempfile::tempdir().unwrap();
    fs::write(to.path().join("out"), "old").unwrap();
    let bytes = [encode(&Entry::File { path: "out".into(), mode: 0o644, size: 9 }), b"new".to_vec()].concat();
    assert!(matches!(unpack_into(to.path(), &bytes).await, Err(Error::Stream(_))));
    assert_eq!(fs::read(to.path().join("out")).unwrap(), b"old");
    assert_eq!(fs::read_dir(to.path()).unwrap().count(), 1);
}

#[tokio::test]
async fn a_private_directory_stays_private_and_an_unreadable_source_does_not_hold_up_the_rest() {
    let (from, to) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let out = to.path().join("out");
    fs::create_dir(&out).unwrap();
    fs::set_permissions(&out, fs::Permissions::from_mode(0o700)).unwrap();
    fs::set_permissions(from.path(), fs::Permissions::from_mode(0o755)).unwrap();
    fs::write(from.path().join("result"), "1").unwrap();

    let (trees, mut bytes) =
        ([(from.path().join("absent"), "out/a".into()), (from.path().into(), "out".into())], Vec::new());
    assert!(matches!(pack(&trees, &mut bytes, |_| {}).await, Err(Error::Read(..))));
    assert!(matches!(unpack_into(to.path(), &bytes).await, Err(Error::Sender(_))));
    assert!(out.join("result").exists());
    assert_eq!(fs::metadata(out).unwrap().permissions().mode() & 0o777, 0o700);
}
