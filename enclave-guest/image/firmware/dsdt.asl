// The devices that the kernel is told of. There are only names here: no method, and no operation region.
DefinitionBlock ("", "DSDT", 2, "SECMPI", "GUEST", 1)
{
    // Power-off is the only sleep state.
    Name (_S5, Package () { 0, 0 })

    // One bus, and one window that holds no memory. The kernel places the devices in it, and moves any that the host
    // has put elsewhere. No interrupt line is routed, so devices need MSI.
    Device (\_SB.PCI0)
    {
        Name (_HID, EisaId ("PNP0A03"))
        Name (_CRS, ResourceTemplate ()
        {
            WordBusNumber (ResourceProducer, MinFixed, MaxFixed, , 0, 0, 0, 0, 1)
            DWordMemory (ResourceProducer, , MinFixed, MaxFixed, NonCacheable, ReadWrite,
                0, 0xC0000000, 0xDFFFFFFF, 0, 0x20000000)
        })
    }

    // fw_cfg, for the guest's name, address and owner.
    Device (\_SB.FWCF)
    {
        Name (_HID, "QEMU0002")
        Name (_CRS, ResourceTemplate () { IO (Decode16, 0x510, 0x510, 1, 12) })
    }

    // pvpanic.
    Device (\_SB.PANC)
    {
        Name (_HID, "QEMU0001")
        Name (_CRS, ResourceTemplate () { IO (Decode16, 0x505, 0x505, 1, 1) })
    }
}
