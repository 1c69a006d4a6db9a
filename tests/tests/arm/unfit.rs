//! `secmpi vm up` names the rule that a Kitten breaks. Each test makes a copy of the good kernel break one.

use std::fs;

use secmpi_tests::{Outcome, Run};

use crate::cluster::{Cluster, PATIENCE};

/// The header of every arm64 image has six reserved words here.
const SPARE_WORDS: usize = 6;
const BRANCH: u32 = 0x1400_0000;
/// `mrs xN, rndr`, without the five bits of N. Only our entropy driver has it.
const READ_RANDOM: u32 = 0xd53b_2400;

/// `mov x9, #0x9000000` and `strb wzr, [x9]`.
const WRITE_TO_UART: [u32; 2] = [0xd2a1_2009, 0x3900_013f];
/// `msr pmcr_el0, xzr`.
const STOP_PERFORMANCE_MONITORS: u32 = 0xd51b_9c1f;
/// `movi v7.16b, #0`.
const CLEAR_SIMD_REGISTER: u32 = 0x4f00_e407;

/// A kernel's instructions.
struct Kernel(Vec<u32>);

impl Kernel {
    fn good() -> Self {
        let mut bytes = fs::read(std::env::var_os("KITTEN_IMAGE").expect("set KITTEN_IMAGE")).unwrap();
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        Self(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
    }

    /// Has it run `instructions` before anything else. An image begins with a branch past its header.
    fn starting_with(self, instructions: &[u32]) -> Self {
        assert_eq!(self.0[0] >> 26, BRANCH >> 26);
        let start = (self.0[0] - BRANCH) as usize;
        self.with_detour(0, instructions, start)
    }

    /// Has it run `instruction` in every `getrandom`.
    fn with_in_getrandom(self, instruction: u32) -> Self {
        let place = self.0.iter().position(|word| word & !31 == READ_RANDOM).expect("it has our entropy driver");
        let displaced = self.0[place];
        self.with_detour(place, &[displaced, instruction], place + 1)
    }

    /// Replaces the word at `from` with a branch to `instructions`, which then go on at the word `to`.
    fn with_detour(mut self, from: usize, instructions: &[u32], to: usize) -> Self {
        let end = SPARE_WORDS + instructions.len();
        self.0[from] = branch(from, SPARE_WORDS);
        self.0[SPARE_WORDS..end].copy_from_slice(instructions);
        self.0[end] = branch(end, to);
        self
    }

    /// Expects `vm up` to fail before it admits a VM, to keep the console, and to leave nothing running.
    fn is_refused(&self, primary: &str) -> Outcome {
        let cluster = Cluster::described(&format!("primary = '{primary}'"), &["a"]);
        cluster.0.write("unfit.bin", self.0.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
        let mut up =
            cluster.0.secmpi("vm up --platform hafnium --description node.toml --kitten unfit.bin --cluster c");
        for variable in ["PATH", "HAFNIUM_IMAGE"] {
            up.env(variable, std::env::var_os(variable).unwrap());
        }
        let outcome = up.start().finish_within(PATIENCE);
        outcome.fails().says("c/node1-console.log").lacks("admitted");
        assert!(!cluster.0.path("c/arm").exists());
        cluster.0.assert_nothing_left();
        outcome
    }
}

fn branch(from: usize, to: usize) -> u32 {
    let distance = to.wrapping_sub(from) as u32;
    BRANCH | (distance & 0x03ff_ffff)
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn a_kitten_that_writes_to_the_uart_is_named_under_either_primary() {
    let kernel = Kernel::good().starting_with(&WRITE_TO_UART);
    for primary in ["kitten", "linux"] {
        kernel.is_refused(primary).says("node1/a: stopped: Kitten used the UART").says("early_printk");
    }
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn a_kitten_that_uses_the_performance_monitors_is_named() {
    let kernel = Kernel::good().starting_with(&[STOP_PERFORMANCE_MONITORS]);
    kernel.is_refused("kitten").says("node1/a: stopped: Kitten used the performance monitors");
}

#[test]
#[ignore = "needs Hafnium and Kitten: make test-arm"]
fn a_kitten_that_uses_one_simd_register_is_named() {
    let kernel = Kernel::good().with_in_getrandom(CLEAR_SIMD_REGISTER);
    kernel.is_refused("kitten").says("Kitten uses SIMD registers").says("-mgeneral-regs-only");
}
