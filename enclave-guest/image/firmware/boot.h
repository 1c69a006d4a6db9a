// What the files of boot.inf offer each other.
#pragma once

#include <PiDxe.h>

#include <Library/BaseMemoryLib.h>
#include <Library/MemoryAllocationLib.h>
#include <Library/PcdLib.h>
#include <Library/UefiBootServicesTableLib.h>

#include "halt.h"

#define HASH_SIZE 32

// In the order of the table of hashes.
enum { CMDLINE, INITRD, KERNEL, PARTS };

struct part {
    UINT8 *data;
    UINTN size;
    UINT8 hash[HASH_SIZE];
};

// Returns only if every part is in the guest's own memory and has the hash that the launch measured.
void fetch_parts(struct part parts[PARTS]);

// Returns whether there is a TPM.
BOOLEAN measure(const struct part parts[PARTS]);

void install_tables(BOOLEAN with_tpm);
void install_services(void);
void sha256(const void *data, UINTN size, UINT8 hash[HASH_SIZE]);
