// Measures the boot into a TPM, as src/measure/pcrs.rs predicts it.

#include "boot.h"

#include <Library/MemEncryptSevLib.h>
#include <Library/Tpm2CommandLib.h>
#include <Library/Tpm2DeviceLib.h>

static void extend(UINT32 pcr, const UINT8 hash[HASH_SIZE])
{
    TPML_DIGEST_VALUES values = {.count = 1, .digests = {{.hashAlg = TPM_ALG_SHA256}}};
    CopyMem(values.digests[0].digest.sha256, hash, HASH_SIZE);
    require(Tpm2PcrExtend(pcr, &values) == EFI_SUCCESS, "the TPM refused a measurement");
}

BOOLEAN measure(const struct part parts[PARTS])
{
    // Under SEV a TPM would be the host's: it could prove nothing, and the kernel would parse its answers.
    if (MemEncryptSevIsEnabled() || Tpm2RequestUseTpm() != EFI_SUCCESS)
        return FALSE;
    require(Tpm2Startup(TPM_SU_CLEAR) == EFI_SUCCESS, "the TPM does not start");

    UINT8 rom[HASH_SIZE];
    sha256((const void *)(UINTN)FixedPcdGet32(PcdOvmfFdBaseAddress), FixedPcdGet32(PcdOvmfFirmwareFdSize), rom);
    extend(0, rom);
    extend(4, parts[KERNEL].hash);
    extend(9, parts[CMDLINE].hash);
    extend(9, parts[INITRD].hash);

    // The platform hierarchy has an empty password, and could replace the endorsement key.
    require(Tpm2HierarchyControl(TPM_RH_PLATFORM, NULL, TPM_RH_PLATFORM, NO) == EFI_SUCCESS,
            "the TPM did not close its platform hierarchy");
    return TRUE;
}
