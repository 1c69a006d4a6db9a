// A harmless ACPI table, whose code writes a line to the first serial port.
DefinitionBlock ("", "SSDT", 2, "HOST", "MARKER", 1)
{
    OperationRegion (UART, SystemIO, 0x3F8, 1)
    Field (UART, ByteAcc, NoLock, Preserve) { PORT, 8 }
    Name (LINE, Buffer () { "\nMARKER-table\n" })
    Method (\_SB._INI)
    {
        For (Local0 = 0, Local0 < SizeOf (LINE) - 1, Local0++) { PORT = DerefOf (LINE [Local0]) }
    }
}
