// The TPM, where there is one.
DefinitionBlock ("", "SSDT", 2, "SECMPI", "TPM", 1)
{
    Device (\_SB.TPM0)
    {
        Name (_HID, "MSFT0101")
        Name (_CRS, ResourceTemplate () { Memory32Fixed (ReadWrite, 0xFED40000, 0x5000) })
    }
}
