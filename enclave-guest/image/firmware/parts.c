// The kernel, the initrd and the command line: fetched from the host, and compared with the table of hashes.
// Under SEV-SNP that table is part of the launch digest.

#include "boot.h"

#include <Library/QemuFwCfgLib.h>

// Under SEV each read passes through shared memory of its size.
#define CHUNK SIZE_1MB

// The table as QEMU writes it (target/i386/sev.c). Any other layout has another launch digest.
#pragma pack(1)
struct table {
    GUID guid;
    UINT16 size;
    struct entry {
        GUID guid;
        UINT16 size;
        UINT8 hash[HASH_SIZE];
    } entries[PARTS];
};
#pragma pack()

static const GUID TABLE_GUID = {0x9438d606, 0x4f22, 0x4cc9, {0xb4, 0x79, 0xa7, 0x93, 0xd4, 0x11, 0xfd, 0x21}};

// These are not the items of QEMU's -kernel, which it edits unless SEV is on.
static const struct {
    const char *file, *changed;
    GUID guid;
} KINDS[PARTS] = {
    [CMDLINE] = {"opt/secmpi/boot/cmdline", "the command line does not have the measured hash",
                 {0x97d02dd8, 0xbd20, 0x4c94, {0xaa, 0x78, 0xe7, 0x71, 0x4d, 0x36, 0xab, 0x2a}}},
    [INITRD] = {"opt/secmpi/boot/initrd", "the initrd does not have the measured hash",
                {0x44baf731, 0x3a2f, 0x4bd7, {0x9a, 0xf1, 0x41, 0xe2, 0x91, 0x69, 0x78, 0x1d}}},
    [KERNEL] = {"opt/secmpi/boot/vmlinuz", "the kernel does not have the measured hash",
                {0x4de79437, 0xabd2, 0x427f, {0xb8, 0x35, 0xd5, 0xb1, 0x72, 0xd2, 0x04, 0x5b}}},
};

// A zero follows the data.
static void fetch(const char *file, struct part *part)
{
    FIRMWARE_CONFIG_ITEM item;
    require(QemuFwCfgFindFile(file, &item, &part->size) == RETURN_SUCCESS,
            "the host must give vmlinuz, initrd and cmdline in fw_cfg, under opt/secmpi/boot");
    part->data = AllocatePool(part->size + 1);
    require(part->data != NULL, "the image does not fit in memory");
    QemuFwCfgSelectItem(item);
    for (UINTN done = 0; done < part->size; done += CHUNK)
        QemuFwCfgReadBytes(MIN(CHUNK, part->size - done), part->data + done);
    part->data[part->size] = 0;
}

void fetch_parts(struct part parts[PARTS])
{
    const struct table *table = (const void *)(UINTN)FixedPcdGet32(PcdQemuHashTableBase);
    BOOLEAN whole = CompareGuid(&table->guid, &TABLE_GUID) && table->size == sizeof *table;
    for (int i = 0; i < PARTS; i++) {
        const struct entry *entry = &table->entries[i];
        whole = whole && CompareGuid(&entry->guid, &KINDS[i].guid) && entry->size == sizeof *entry;
    }
    require(whole, "the launch has no table of hashes");

    for (int i = 0; i < PARTS; i++) {
        fetch(KINDS[i].file, &parts[i]);
        // QEMU hashes the command line with its terminator.
        parts[i].size += i == CMDLINE;
        sha256(parts[i].data, parts[i].size, parts[i].hash);
        require(CompareMem(parts[i].hash, table->entries[i].hash, HASH_SIZE) == 0, KINDS[i].changed);
    }
}
