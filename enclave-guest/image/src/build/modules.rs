//! The kernel modules of the guest, each after those that it depends on.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use elf::ElfBytes;
use elf::endian::LittleEndian;

use super::tool;
use super::tree::Tree;
use crate::layout;

const ALWAYS: &[&str] = &["qemu_fw_cfg", "pvpanic_mmio", "virtio_net", "tun", "nf_tables"];
/// The driver encrypts its requests with the kernel's gcm(aes), but does not declare that.
const SNP: &[&str] = &["ghash_generic", "gcm", "sev_guest"];
/// The network devices of GCP, AWS and Azure, and the source of TDX's quotes.
const CLOUD: &[&str] = &["gve", "ena", "hv_netvsc", "tdx_guest"];

/// Copies the guest's own modules and `extra` from `pool`, and writes the lists that init loads.
pub(super) fn install(pool: &Tree, root: &mut Tree, extra: &[String]) -> Result<()> {
    let always: Vec<_> = ALWAYS.iter().copied().chain(extra.iter().map(String::as_str)).collect();
    for (list, names) in
        [(layout::MODULES_ALWAYS, &always[..]), (layout::MODULES_SNP, SNP), (layout::MODULES_CLOUD, CLOUD)]
    {
        let mut order = Vec::new();
        for name in names {
            add(pool, root, name, &mut order)?;
        }
        root.file(list, order.join("\n"), false);
    }
    Ok(())
}

fn add(pool: &Tree, root: &mut Tree, name: &str, order: &mut Vec<String>) -> Result<()> {
    let name = name.replace('-', "_");
    let path = format!("/usr/lib/modules/{name}.ko");
    if order.contains(&path) {
        return Ok(());
    }
    let packed = find(pool, &name).and_then(|source| pool.read(source));
    let packed = packed.with_context(|| format!("Debian's cloud kernel has no module {name:?}"))?;
    let module = tool::filter(Command::new("xz").arg("-dc"), packed)?;
    for dependency in dependencies(&module).with_context(|| format!("cannot read the module {name}"))? {
        add(pool, root, dependency, order)?;
    }
    root.file(&path, module, false);
    order.push(path);
    Ok(())
}

fn find<'a>(pool: &'a Tree, name: &str) -> Option<&'a PathBuf> {
    let file = format!("{name}.ko.xz");
    let matches = |path: &Path| path.file_name().is_some_and(|found| found.to_string_lossy().replace('-', "_") == file);
    pool.0.keys().find(|path| matches(path))
}

fn dependencies(module: &[u8]) -> Result<impl Iterator<Item = &str>> {
    let elf = ElfBytes::<LittleEndian>::minimal_parse(module)?;
    let (info, _) = elf.section_data(&elf.section_header_by_name(".modinfo")?.context("it has no .modinfo")?)?;
    let list = info.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(b"depends=")).unwrap_or_default();
    Ok(str::from_utf8(list)?.split(',').filter(|name| !name.is_empty()))
}
