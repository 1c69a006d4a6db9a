// edk2's validation of SEV-SNP pages, followed by AMD's defence against stale cache lines (CVE-2024-36331), which
// this edk2 predates: the first and the last byte of each page that has become private are read.

#define AmdSvsmSnpPvalidate validate_only
#include <OvmfPkg/Library/AmdSvsmLib/AmdSvsmLib.c>
#undef AmdSvsmSnpPvalidate

// In assembly, since memory begins at address 0.
static void touch(UINT64 address)
{
    __asm__ volatile("movb (%0), %%al" : : "r"(address) : "al", "memory");
}

void EFIAPI AmdSvsmSnpPvalidate(SNP_PAGE_STATE_CHANGE_INFO *info)
{
    validate_only(info);
    for (UINTN i = info->Header.CurrentEntry; i <= info->Header.EndEntry; i++) {
        const SNP_PAGE_STATE_ENTRY *entry = &info->Entry[i];
        if (entry->Operation != SNP_PAGE_STATE_PRIVATE)
            continue;
        UINT64 start = (UINT64)entry->GuestFrameNumber * SIZE_4KB;
        UINT64 end = start + (entry->PageSize == PvalidatePageSize2MB ? SIZE_2MB : SIZE_4KB);
        for (UINT64 page = start; page < end; page += SIZE_4KB) {
            touch(page);
            touch(page + SIZE_4KB - 1);
        }
    }
}
