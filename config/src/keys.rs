//! The two keys that are kept on disk: the owner's and the service's.

use crate::error::{Error, Result};
use crate::files;
use secmpi_wire::SigningKey;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use zeroize::Zeroizing;

const MAGIC: &str = "secmpi-secret-key";
const VERSION: &str = "1";
const MAX_KEY_FILE: u64 = 4 << 10;

/// The key that owns this user's jobs and nodes, made on first use.
pub fn owner_key() -> Result<SigningKey> {
    load_or_create_key(&files::home()?.join("owner.key"))
}

/// Reads a secret key, and makes one first if there is none at `path`.
pub fn load_or_create_key(path: &Path) -> Result<SigningKey> {
    if !path.exists() {
        create(path)?;
    }
    let mode = path.metadata().map_err(|cause| Error::file(path, cause))?.permissions().mode();
    if mode & 0o077 != 0 {
        return Err(Error::file(path, "other users have access to this secret key; run `chmod 600` on it"));
    }
    let bytes = Zeroizing::new(files::read_at_most(path, MAX_KEY_FILE)?);
    let words: Vec<&str> = str::from_utf8(&bytes).unwrap_or_default().split_whitespace().collect();
    let mut seed = Zeroizing::new([0; 32]);
    match words[..] {
        [MAGIC, VERSION, digits] if hex::decode_to_slice(digits, &mut *seed).is_ok() => {
            Ok(SigningKey::from_seed(&seed)?)
        }
        [MAGIC, version, ..] if version != VERSION && version.parse::<u16>().is_ok() => {
            Err(Error::file(path, format_args!("the key has format version {version}, not {VERSION}; upgrade secmpi")))
        }
        _ => Err(Error::file(path, "this is not a secmpi key; restore it, or move it away to get a new one")),
    }
}

fn create(path: &Path) -> Result<()> {
    let mut digits = Zeroizing::new([0; 64]);
    hex::encode_to_slice(SigningKey::generate()?.seed(), &mut *digits).expect("two digits for each byte");
    let line = Zeroizing::new([MAGIC.as_bytes(), b" ", VERSION.as_bytes(), b" ", &*digits, b"\n"].concat());
    let cannot = |cause| Error::file(path, format_args!("cannot create the key: {cause}"));
    match files::stage(path, &line).map_err(cannot)?.persist_noclobber(path) {
        // Of two first runs, both use the key that was written first.
        Err(failed) if failed.error.kind() != ErrorKind::AlreadyExists => Err(cannot(failed.error)),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    #[test]
    fn racing_first_uses_make_one_private_key() {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join("new/owner.key");
        let load = || load_or_create_key(&path).unwrap().public();
        let keys = std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(load)).map(|thread| thread.join().unwrap()));
        assert_eq!(keys, [load(); 4]);
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }

    #[test]
    fn a_newer_damaged_or_readable_key_is_refused_and_kept() {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join("owner.key");
        load_or_create_key(&path).unwrap();
        for (text, mode, cause) in [
            ("secmpi-secret-key 2 00", 0o600, "format version 2"),
            ("secmpi-secret-key 1 00", 0o600, "not a secmpi key"),
            ("", 0o640, "chmod 600"),
        ] {
            fs::write(&path, text).unwrap();
            fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
            assert!(load_or_create_key(&path).unwrap_err().to_string().contains(cause));
            assert_eq!(fs::read_to_string(&path).unwrap(), text);
        }
    }
}
