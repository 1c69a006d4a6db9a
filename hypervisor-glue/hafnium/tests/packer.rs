//! The packer's output, as dtc and cpio read it.

mod common;

use common::{images, node, node_with, program};
use secmpi_boot::bundle::{self, Bundle};
use secmpi_hafnium::{ImageError, Images, NodeLayout, pack};
use secmpi_wire::SigningKey;
use std::io::{Seek, Write};
use std::process::Command;

fn filter(command: &[&str], input: &[u8]) -> Vec<u8> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(input).and_then(|()| file.rewind()).unwrap();
    let output = Command::new(command[0]).args(&command[1..]).stdin(file).output();
    let output = output.expect("install device-tree-compiler and cpio");
    assert!(output.status.success() && output.stderr.is_empty(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// The tree's source on one line. Any warning of dtc fails the test.
fn source(tree: &[u8]) -> String {
    let text = String::from_utf8(filter(&["dtc", "-I", "dtb", "-O", "dts"], tree)).unwrap();
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn segments() -> Vec<(u64, Vec<u8>)> {
    segments_of(&node(), images(&program(4096)))
}

fn segments_of(node: &NodeLayout, images: Images) -> Vec<(u64, Vec<u8>)> {
    let packed = pack(node, images, &SigningKey::generate().unwrap()).unwrap();
    let bundle = Bundle::parse(bundle::split(&packed.bytes).unwrap().0).unwrap();
    bundle.segments().map(|(address, data)| (address, data.to_vec())).collect()
}

#[test]
fn cpio_and_dtc_read_the_initrd_and_its_manifest() {
    let initrd = &segments()[2].1;
    assert_eq!(filter(&["cpio", "--quiet", "-t"], initrd), b"manifest.dtb\nprimary\nrelay\nsecondary\n");
    let file = |name| filter(&["cpio", "--quiet", "-i", "--to-stdout", name], initrd);
    assert_eq!(file("relay"), b"odd");
    assert_eq!(&file("secondary")[0x80000..], b"kitten");
    let manifest = source(&file("manifest.dtb"));
    let vm = r#"vm3 { debug_name = "b"; kernel_filename = "secondary"; vcpu_count = <0x02>; mem_size = <0x00 0x4000000>; };"#;
    assert!(manifest.contains(vm) && manifest.contains(r#"compatible = "hafnium,hafnium""#), "{manifest}");
}

#[test]
fn each_tree_describes_its_own_memory_and_cores() {
    let segments = segments();
    assert!(source(&segments[1].1).contains("reg = <0x00 0x40000000 0x00 0x20000000>"));
    let (a, b) = (source(&segments[3].1), source(&segments[5].1));
    assert!(a.contains("reg = <0x00 0x58000000 0x00 0x8000000>") && !a.contains("cpu@1"), "{a}");
    assert!(b.contains("reg = <0x00 0x54000000 0x00 0x4000000>") && b.contains("cpu@1"), "{b}");
    assert!(b.contains("/memreserve/ 0x0000000054f00000 0x0000000000001000"), "{b}");
    assert_eq!(segments[6], (0x5500_0000, program(4096)));
}

#[test]
fn the_digest_depends_on_the_inputs_alone() {
    let digest = |size| pack(&node(), images(&program(size)), &SigningKey::generate().unwrap()).unwrap().digest;
    assert_eq!(digest(1), digest(1));
    assert_ne!(digest(1), digest(2));
}

#[test]
fn images_that_do_not_fit_are_refused() {
    let owner = SigningKey::generate().unwrap();
    let refusal = |images: Images| pack(&node(), images, &owner).err().unwrap();
    assert_eq!(refusal(images(&program(40 << 20))), ImageError::VmTooSmall("b".into(), 96));
    let large = refusal(Images { secondary_kernel: &vec![0; 9 << 20], ..images(&program(1)) });
    assert_eq!(large.to_string(), "Kitten takes 9 MiB, and a node has room for 8 MiB; give a smaller build");
}

#[test]
fn linux_lies_clear_of_the_tree_and_the_initrd() {
    let (linux, program) = (vec![7; 40 << 20], program(1));
    let segments = segments_of(&node_with("primary = 'linux'"), Images { primary_kernel: &linux, ..images(&program) });
    let [_, (tree_address, tree), (_, initrd), (address, kernel), ..] = &segments[..] else { panic!() };
    assert!(*kernel == linux && address.is_multiple_of(2 << 20) && address + kernel.len() as u64 <= *tree_address);
    assert_eq!(filter(&["cpio", "--quiet", "-t"], initrd), b"manifest.dtb\nrelay\nsecondary\n");
    let board = source(tree);
    assert!(board.contains("arm,sbsa-uart") && board.contains(" -- a:1:0,b:2:0\""), "{board}");
}

#[test]
fn a_vm_that_owns_a_core_has_rings_and_knows_its_like() {
    let vm = |name, owns| format!("[[vm]]\nname = '{name}'\nmemory_mib = 64\nown_core = {owns}\n");
    let text = format!("version = 1\nmemory_mib = 512\n{}{}{}", vm("a", true), vm("b", false), vm("c", true));
    let segments = segments_of(&NodeLayout::parse(&text).unwrap(), images(&program(1)));
    let [board, a, b, c] = [1, 3, 5, 7].map(|index| source(&segments[index].1));
    assert!(board.contains("cpu@2") && board.contains("init_argv=a:1:1,b:1:0,c:1:2"), "{board}");
    assert_eq!([&a, &b, &c].map(|tree| tree.contains("secmpi,rings")), [true, false, true]);
    assert!(a.contains(":2\"") && c.contains(":0\""), "{a} {c}");
    assert!(source(&segments_of(&node_with("channel = 'ring'"), images(&program(1)))[3].1).contains("secmpi,rings"));
}
