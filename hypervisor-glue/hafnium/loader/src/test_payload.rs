//! A payload for tests, which runs in Hafnium's place or as its primary VM, at any address.
//!
//! The test writes an address and a length over bytes 8 to 24. The payload prints `read ` and that memory in hex,
//! or `fault` if the read is stopped, and powers off.
#![no_std]
#![no_main]

core::arch::global_asm!(
    ".section .text.start, \"ax\"",
    ".global _start",
    "_start: b 1f",
    ".org 8",
    "2: .quad 0, 0",
    ".macro say text",
    ".irpc letter, \\text",
    "mov w0, #'\\letter'",
    "str w0, [x9]",
    ".endr",
    "mov w0, #32",
    "str w0, [x9]",
    ".endm",
    "1: mov x9, {uart}",
    "adr x0, 6f",
    "msr vbar_el1, x0",
    "isb",
    "adr x0, 2b",
    "ldp x10, x11, [x0]",
    "ldrb w1, [x10]",
    "say read",
    "3: ldrb w1, [x10], #1",
    ".irp shift, 4, 0",
    "ubfx w0, w1, #\\shift, #4",
    "adr x2, 5f",
    "ldrb w0, [x2, x0]",
    "str w0, [x9]",
    ".endr",
    "subs x11, x11, #1",
    "b.ne 3b",
    "4: mov w0, #10",
    "str w0, [x9]",
    "mov w0, #8",
    "movk w0, #0x8400, lsl #16",
    "smc #0",
    "b .",
    "5: .ascii \"0123456789abcdef\"",
    // The vector table; a synchronous exception of this level enters at 0x200.
    ".org 0x800",
    "6: .space 0x200",
    "say fault",
    "b 4b",
    uart = const secmpi_boot::board::UART,
);

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {
        core::hint::spin_loop();
    }
}
