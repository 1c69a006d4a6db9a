// A harmless UEFI program, which writes the line MARKER to the first serial port and leaves.
#define EFI_ABORTED 0x8000000000000015

__attribute__((ms_abi)) unsigned long start(void)
{
    for (const char *letter = "\n" MARKER "\n"; *letter; letter++)
        __asm__ volatile("outb %0, %1" : : "a"(*letter), "d"((short)0x3f8));
    return EFI_ABORTED;
}
