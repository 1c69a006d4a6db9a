/* The loader's place in memory: LOADER and LOADER_SIZE of secmpi_boot::board. */
ENTRY(_start)
SECTIONS {
    . = 0x40200000;
    .text : { KEEP(*(.text.start)) *(.text .text.*) }
    .rodata : { *(.rodata .rodata.*) }
    .data : { *(.data .data.* .bss .bss.*) }
    /DISCARD/ : { *(.eh_frame*) }
}
stack_bottom = 0x40300000;
stack_top = 0x40400000;
ASSERT(ADDR(.rodata) + SIZEOF(.rodata) <= stack_bottom, "the loader runs into its stack")
ASSERT(SIZEOF(.data) == 0, "only the stack is wiped, so the loader may write nowhere else")
