// Runs once edk2 has looked at the machine, and halts unless that is the one machine which this firmware describes.

#include <PiPei.h>

#include <IndustryStandard/Q35MchIch9.h>
#include <Library/BaseMemoryLib.h>
#include <Library/HobLib.h>
#include <Library/PcdLib.h>

#include "halt.h"

#define HYPERVISOR_LEAVES 0x40000000
#define LEAVES_EACH 0x100

static BOOLEAN signed_by(UINT32 leaf, const char name[12])
{
    UINT32 signature[3];
    AsmCpuid(leaf, NULL, &signature[0], &signature[1], &signature[2]);
    return CompareMem(signature, name, sizeof signature) == 0;
}

// The kernel has drivers for Xen, Hyper-V and VMware that trust their host, and it starts them by these signatures.
// It looks for Xen's in every block of leaves. Under SEV-SNP the answers are fixed at launch.
static void check_hypervisor(void)
{
    BOOLEAN known = signed_by(HYPERVISOR_LEAVES, "KVMKVMKVM\0\0") || signed_by(HYPERVISOR_LEAVES, "TCGTCGTCGTCG");
    for (UINT32 block = 1; block < 0x100; block++)
        known = known && !signed_by(HYPERVISOR_LEAVES + block * LEAVES_EACH, "XenVMMXenVMM");
    require(known, "the hypervisor is neither KVM nor QEMU's emulator");
}

// Under SEV-SNP each further processor is launched with its first instruction in the work area, and the host chooses
// when it runs. So the kernel must never reuse that page, perhaps for a packet of the host's.
static void reserve_work_area(void)
{
    EFI_PEI_HOB_POINTERS hob = {.Raw = GetHobList()};
    for (; (hob.Raw = GetNextHob(EFI_HOB_TYPE_MEMORY_ALLOCATION, hob.Raw)); hob.Raw = GET_NEXT_HOB(hob)) {
        EFI_HOB_MEMORY_ALLOCATION_HEADER *allocation = &hob.MemoryAllocation->AllocDescriptor;
        if (allocation->MemoryBaseAddress == FixedPcdGet32(PcdOvmfWorkAreaBase))
            allocation->MemoryType = EfiReservedMemoryType;
    }
}

EFI_STATUS EFIAPI check_machine(EFI_PEI_FILE_HANDLE file, const EFI_PEI_SERVICES **services)
{
    require(GetBootModeHob() == BOOT_WITH_FULL_CONFIGURATION, "the host reports a wake from sleep");
    require(PcdGet16(PcdOvmfHostBridgePciDevId) == INTEL_Q35_MCH_DEVICE_ID, "the machine is not a q35");
    require(PcdGet32(PcdCpuMaxLogicalProcessorNumber) <= MAX_PROCESSORS, "a guest has 1 to 255 processors");
    check_hypervisor();
    reserve_work_area();
    UINT32 page_of_hashes = FixedPcdGet32(PcdQemuHashTableBase) & ~EFI_PAGE_MASK;
    BuildMemoryAllocationHob(page_of_hashes, EFI_PAGE_SIZE, EfiBootServicesData);
    return EFI_SUCCESS;
}
