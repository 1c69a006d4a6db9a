//! Arm clusters. The tests that boot one need Hafnium and Kitten, so only `make test-arm` runs them.

mod advice;
mod booted;
mod cluster;
mod unfit;

use secmpi_tests::{Run, Sandbox, repository};

#[test]
fn the_ring_keeps_order_and_a_lying_primary_moves_no_copy_out_of_bounds() {
    let sandbox = Sandbox::new();
    let mut compiler = sandbox.command("cc");
    compiler.words("-std=c11 -O2 -Wall -Wextra -Werror -o ring").arg(repository("tests/arm/ring.c")).run().succeeds();
    sandbox.command(sandbox.path("ring")).run().succeeds().prints("the ring holds");
}

#[test]
fn the_benchmark_asks_for_both_binaries_and_takes_no_links() {
    let sandbox = Sandbox::new();
    sandbox.secmpi("bench --arm").run().fails().says("--hafnium or HAFNIUM_IMAGE");
    sandbox.secmpi("bench --arm --hafnium /bin/sh --kitten absent").run().fails().says("absent is not a file");
    sandbox.secmpi("bench --isolation-only").run().fails().says("--arm");
    sandbox.secmpi("bench --arm --links tcp").run().fails().says("cannot be used with");
}

#[test]
fn bad_descriptions_and_binaries_are_refused_before_anything_is_made() {
    let sandbox = Sandbox::new();
    let up = |words| sandbox.secmpi(&format!("vm up --platform hafnium --nodes 2 --cluster c {words}")).run();
    up("").fails().says("--hafnium or HAFNIUM_IMAGE");
    sandbox.write("flat.bin", [&[0; 56][..], b"ARM\x64"].concat());
    up("--hafnium /bin/sh --kitten flat.bin").fails().says("/bin/sh: this is not a flat arm64 image");
    up("--hafnium flat.bin --kitten flat.bin").fails().says("lacks secmpi's drivers");
    let vms = "vm = [{ name = 'a', memory_mib = 200 }, { name = 'b', memory_mib = 200 }]";
    sandbox.write("node.toml", format!("version = 1\nmemory_mib = 512\n{vms}"));
    up("--hafnium flat.bin --kitten flat.bin --description node.toml").fails().says("VM b would overlap the primary");
    let eight: String = ('a'..='h').map(|name| format!("[[vm]]\nname = '{name}'\nmemory_mib = 64\n")).collect();
    sandbox.write("node.toml", format!("version = 1\nmemory_mib = 1024\n{eight}"));
    up("--hafnium flat.bin --kitten flat.bin --description node.toml").fails().says("1 to 7 [[vm]] tables, not 8");
    sandbox.write("node.toml", "version = 1\nmemory_mib = 512\nprimary = 'plan9'");
    up("--hafnium flat.bin --kitten flat.bin --description node.toml").fails().says("expected `kitten` or `linux`");
    sandbox.secmpi("vm up --cluster c --cpu max").run().fails().says("need --platform hafnium");
    assert!(!sandbox.path("c").exists());
}
