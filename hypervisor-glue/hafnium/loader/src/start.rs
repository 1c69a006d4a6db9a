//! The first and the last instructions of the loader: they call `main`, and then jump to what it has loaded.

use core::arch::global_asm;
use secmpi_boot::board::OWNER_OFFSET;

// The primary VM will be able to read the loader's memory, so the stack and the registers, which have held the
// secondaries' keys, are wiped before the jump. The target has no floating-point registers to wipe.
global_asm!(
    ".section .text.start, \"ax\"",
    ".global _start",
    "_start: b 1f",
    ".org {owner}",
    ".space 32",
    "1: ldr x0, =stack_top",
    "mov sp, x0",
    "bl {main}",
    "mov x30, x1",
    "ldr x1, =stack_bottom",
    "ldr x2, =stack_top",
    "2: stp xzr, xzr, [x1], #16",
    "cmp x1, x2",
    "b.lo 2b",
    ".irp n, 1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29",
    "mov x\\n, xzr",
    ".endr",
    "dsb sy",
    "ic iallu",
    "dsb sy",
    "isb",
    "br x30",
    owner = const OWNER_OFFSET,
    main = sym crate::main,
);
