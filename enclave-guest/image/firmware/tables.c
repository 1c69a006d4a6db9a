// The ACPI tables (ACPI 6.3, 5.2). The host's are never read: it decides only which processors there are, and whether
// there is a TPM. Every register is an I/O port or lies where machine.c allows no memory.

#include "boot.h"

#include <IndustryStandard/Acpi.h>
#include <IndustryStandard/HighPrecisionEventTimerTable.h>
#include <IndustryStandard/Tpm2Acpi.h>
#include <OvmfPlatforms.h>
#include <Protocol/AcpiTable.h>
#include <Protocol/MpService.h>

#define HEADER(signature, type, revision) {signature, sizeof(type), revision, .OemId = "SECMPI"}
#define ENTRY(kind) EFI_ACPI_6_3_##kind, sizeof(EFI_ACPI_6_3_##kind##_STRUCTURE)
#define SCI 9
#define LEVEL_TRIGGERED_ACTIVE_HIGH 0xd

// What iasl makes of dsdt.asl and ssdt.asl.
extern unsigned char dsdt_aml_code[], ssdt_aml_code[];

static const EFI_ACPI_6_3_FIXED_ACPI_DESCRIPTION_TABLE fadt = {
    HEADER(SIGNATURE_32('F', 'A', 'C', 'P'), fadt, 6),
    .MinorVersion = 3,
    .SciInt = SCI,
    .Pm1aEvtBlk = ICH9_PMBASE_VALUE,
    .Pm1EvtLen = 4,
    .Pm1aCntBlk = ICH9_PMBASE_VALUE + 4,
    .Pm1CntLen = 2,
    .PmTmrBlk = ICH9_PMBASE_VALUE + 8,
    .PmTmrLen = 4,
    // No deeper idle states, no keyboard controller, no VGA, and no buttons for the host to press.
    .PLvl2Lat = MAX_UINT16,
    .PLvl3Lat = MAX_UINT16,
    .IaPcBootArch = EFI_ACPI_6_3_VGA_NOT_PRESENT,
    .Flags = EFI_ACPI_6_3_WBINVD | EFI_ACPI_6_3_PROC_C1 | EFI_ACPI_6_3_PWR_BUTTON | EFI_ACPI_6_3_SLP_BUTTON |
             EFI_ACPI_6_3_RESET_REG_SUP,
    .ResetReg = {EFI_ACPI_6_3_SYSTEM_IO, 8, .Address = 0xcf9},
    .ResetValue = 0xf,
};

// It holds the global lock, which the kernel's driver of fw_cfg takes.
static const EFI_ACPI_6_3_FIRMWARE_ACPI_CONTROL_STRUCTURE facs = {
    SIGNATURE_32('F', 'A', 'C', 'S'), sizeof facs, .Version = 2,
};

static const EFI_ACPI_HIGH_PRECISION_EVENT_TIMER_TABLE_HEADER hpet = {
    HEADER(SIGNATURE_32('H', 'P', 'E', 'T'), hpet, 1),
    .EventTimerBlockId = 0x8086a201,
    .BaseAddressLower32Bit = {EFI_ACPI_6_3_SYSTEM_MEMORY, .Address = 0xfed00000},
};

static const EFI_TPM2_ACPI_TABLE tpm2 = {
    HEADER(SIGNATURE_32('T', 'P', 'M', '2'), tpm2, 3),
    .StartMethod = EFI_TPM2_ACPI_TABLE_START_METHOD_TIS,
};

#pragma pack(1)
static struct {
    EFI_ACPI_6_3_MULTIPLE_APIC_DESCRIPTION_TABLE_HEADER head;
    EFI_ACPI_6_3_IO_APIC_STRUCTURE io_apic;
    EFI_ACPI_6_3_INTERRUPT_SOURCE_OVERRIDE_STRUCTURE timer, sci;
    EFI_ACPI_6_3_PROCESSOR_LOCAL_APIC_STRUCTURE processors[MAX_PROCESSORS];
} madt = {
    {HEADER(SIGNATURE_32('A', 'P', 'I', 'C'), madt, 5), 0xfee00000, EFI_ACPI_6_3_PCAT_COMPAT},
    {ENTRY(IO_APIC), .IoApicAddress = 0xfec00000},
    {ENTRY(INTERRUPT_SOURCE_OVERRIDE), .Source = 0, .GlobalSystemInterrupt = 2},
    {ENTRY(INTERRUPT_SOURCE_OVERRIDE), .Source = SCI, .GlobalSystemInterrupt = SCI, LEVEL_TRIGGERED_ACTIVE_HIGH},
};
#pragma pack()

static void list_processors(void)
{
    EFI_MP_SERVICES_PROTOCOL *mp;
    EFI_PROCESSOR_INFORMATION processor;
    UINTN count = 0;
    require(gBS->LocateProtocol(&gEfiMpServiceProtocolGuid, NULL, (void **)&mp) == EFI_SUCCESS, "no processors");
    for (; mp->GetProcessorInfo(mp, count, &processor) == EFI_SUCCESS; count++) {
        require(count < MAX_PROCESSORS && processor.ProcessorId < MAX_PROCESSORS, "an APIC ID is above 254");
        madt.processors[count] = (EFI_ACPI_6_3_PROCESSOR_LOCAL_APIC_STRUCTURE){
            ENTRY(PROCESSOR_LOCAL_APIC), count, processor.ProcessorId, EFI_ACPI_6_3_LOCAL_APIC_ENABLED};
    }
    madt.head.Header.Length -= (MAX_PROCESSORS - count) * sizeof *madt.processors;
}

static void install(const void *table)
{
    EFI_ACPI_TABLE_PROTOCOL *acpi;
    UINTN size = ((const EFI_ACPI_DESCRIPTION_HEADER *)table)->Length, key;
    require(gBS->LocateProtocol(&gEfiAcpiTableProtocolGuid, NULL, (void **)&acpi) == EFI_SUCCESS &&
                acpi->InstallAcpiTable(acpi, (void *)table, size, &key) == EFI_SUCCESS,
            "cannot install an ACPI table");
}

void install_tables(BOOLEAN with_tpm)
{
    list_processors();
    install(&fadt);
    install(&facs);
    install(dsdt_aml_code);
    install(&madt);
    install(&hpet);
    if (with_tpm) {
        install(&tpm2);
        install(ssdt_aml_code);
    }
}
