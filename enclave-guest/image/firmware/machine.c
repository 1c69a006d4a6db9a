// fw_cfg as edk2's start-up code sees it: the number of processors and a checked map of memory, and no other file.
// That code would otherwise take a dozen settings from the host, and read the map anew for each use.

#include <Uefi.h>

#include <IndustryStandard/E820.h>
#include <Library/BaseMemoryLib.h>
#include <Library/IoLib.h>
#include <Library/QemuFwCfgLib.h>

#include "halt.h"

// Every address that the ACPI tables name lies between this and 4 GiB.
#define DEVICES_START 0xC0000000
#define ADDRESS_LIMIT (1ULL << 52)
#define MAP_NAME "etc/e820"
#define MAP_ITEM 0x20

// QEMU's docs/specs/fw_cfg.rst. The numbers are big-endian.
struct file {
    UINT32 size;
    UINT16 item, reserved;
    CHAR8 name[QEMU_FW_CFG_FNAME_SIZE];
};

static EFI_E820_ENTRY64 map[2];
static UINTN ranges;
static UINT16 processors;
static const UINT8 *unread;
static UINTN unread_size;

static void host_select(UINT16 item)
{
    IoWrite16(FW_CFG_IO_SELECTOR, item);
}

static void host_read(void *buffer, UINTN size)
{
    IoReadFifo8(FW_CFG_IO_DATA, size, buffer);
}

// Returns its size.
static UINT32 host_select_map(void)
{
    UINT32 count;
    struct file file;
    host_select(QemuFwCfgItemFileDir);
    host_read(&count, sizeof count);
    for (count = SwapBytes32(count); count > 0; count--) {
        host_read(&file, sizeof file);
        if (CompareMem(file.name, MAP_NAME, sizeof MAP_NAME) == 0) {
            host_select(SwapBytes16(file.item));
            return SwapBytes32(file.size);
        }
    }
    return 0;
}

// One range from 0 and at most one above 4 GiB: so no page is validated twice, and no device lies over private memory.
static void read_map(void)
{
    for (UINTN left = host_select_map() / sizeof *map; left > 0; left--) {
        EFI_E820_ENTRY64 range;
        host_read(&range, sizeof range);
        if (range.Type != EfiAcpiAddressRangeMemory)
            continue;
        UINT64 start = range.BaseAddr, size = range.Length;
        BOOLEAN low = start == 0 && size >= SIZE_128MB && size <= DEVICES_START;
        BOOLEAN high = start >= SIZE_4GB && start < ADDRESS_LIMIT && size > 0 && size <= ADDRESS_LIMIT - start;
        BOOLEAN in_turn = (ranges == 0 && low) || (ranges == 1 && high);
        require(in_turn && (start | size) % EFI_PAGE_SIZE == 0, "the map of memory is not that of a q35 machine");
        map[ranges++] = range;
    }
    require(ranges > 0, "the host gave no map of memory");
}

BOOLEAN EFIAPI QemuFwCfgIsAvailable(void)
{
    return TRUE;
}

RETURN_STATUS EFIAPI QemuFwCfgFindFile(const CHAR8 *name, FIRMWARE_CONFIG_ITEM *item, UINTN *size)
{
    if (AsciiStrCmp(name, MAP_NAME) != 0)
        return RETURN_NOT_FOUND;
    if (ranges == 0)
        read_map();
    *item = MAP_ITEM;
    *size = ranges * sizeof *map;
    return RETURN_SUCCESS;
}

void EFIAPI QemuFwCfgSelectItem(FIRMWARE_CONFIG_ITEM item)
{
    if (item == QemuFwCfgItemSmpCpuCount) {
        host_select(item);
        host_read(&processors, sizeof processors);
        require(processors >= 1 && processors <= MAX_PROCESSORS, "a guest has 1 to 255 processors");
        unread = (const UINT8 *)&processors;
        unread_size = sizeof processors;
    } else {
        unread = (const UINT8 *)map;
        unread_size = item == MAP_ITEM ? ranges * sizeof *map : 0;
    }
}

void EFIAPI QemuFwCfgSkipBytes(UINTN size)
{
    require(size <= unread_size, "start-up asked fw_cfg for more than it may have");
    unread += size;
    unread_size -= size;
}

void EFIAPI QemuFwCfgReadBytes(UINTN size, void *buffer)
{
    QemuFwCfgSkipBytes(size);
    CopyMem(buffer, unread - size, size);
}

UINT16 EFIAPI QemuFwCfgRead16(void)
{
    UINT16 value;
    QemuFwCfgReadBytes(sizeof value, &value);
    return value;
}
