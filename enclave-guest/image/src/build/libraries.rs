//! Completes a tree with what its links point to and the shared libraries that its programs need.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use elf::endian::LittleEndian;
use elf::{ElfBytes, abi};

use super::tree::{Content, Tree};

/// Where the loader looks without a cache.
pub(super) const DIRECTORY: &str = "/usr/lib/x86_64-linux-gnu";

pub(super) fn complete(root: &mut Tree, pool: &Tree) -> Result<()> {
    let mut by_name: HashMap<&OsStr, &Path> = HashMap::new();
    for path in pool.0.keys().rev().filter(|path| pool.read(path).is_some()) {
        by_name.insert(path.file_name().unwrap_or_default(), path);
    }
    let mut pending: Vec<PathBuf> = root.0.keys().cloned().collect();
    while let Some(path) = pending.pop() {
        let mut wanted: Vec<_> = root.target(&path).into_iter().collect();
        let entry = root.0[&path].clone();
        let Content::File { data, .. } = &entry.content else {
            take(root, pool, wanted, &mut pending);
            continue;
        };
        for name in needed(data) {
            let standard = Path::new(DIRECTORY).join(name);
            let own =
                || root.0.keys().any(|path| path.file_name() == Some(name.as_ref()) && root.0[path].package.is_none());
            if root.0.contains_key(&standard) || pool.0.contains_key(&standard) {
                wanted.push(standard);
            } else if let Some(&elsewhere) = by_name.get(OsStr::new(name)) {
                // What update-alternatives or ldconfig would have done, as for BLAS.
                root.insert(standard, Content::Link(elsewhere.to_owned()));
                wanted.push(elsewhere.to_owned());
            } else if entry.package.is_none() && !own() {
                bail!("{} needs {name}: name the Debian package that has it with --package", path.display());
            }
        }
        take(root, pool, wanted, &mut pending);
    }
    ensure!(root.read(Path::new("/lib64/ld-linux-x86-64.so.2")).is_some(), "the packages include no C library");
    Ok(())
}

fn take(root: &mut Tree, pool: &Tree, paths: Vec<PathBuf>, pending: &mut Vec<PathBuf>) {
    for path in paths {
        if let Some(entry) = pool.0.get(&path).filter(|_| !root.0.contains_key(&path)) {
            root.0.insert(path.clone(), entry.clone());
            pending.push(path);
        }
    }
}

/// The libraries that a file names; none unless it is a dynamically linked ELF file.
fn needed(file: &[u8]) -> Vec<&str> {
    let read = || -> Option<Vec<&str>> {
        let elf = ElfBytes::<LittleEndian>::minimal_parse(file).ok()?;
        let (_, strings) = elf.dynamic_symbol_table().ok()??;
        let entries = elf.dynamic().ok()??.into_iter().filter(|entry| entry.d_tag == abi::DT_NEEDED);
        entries.map(|entry| strings.get(usize::try_from(entry.d_val()).ok()?).ok()).collect()
    };
    read().unwrap_or_default()
}
