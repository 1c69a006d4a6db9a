// The UEFI services that edk2's core and the kernel's EFI stub expect, with nothing behind them.
// The command line has efi=noruntime, so the kernel calls none of them once it runs.

#include "boot.h"

#include <Library/UefiRuntimeServicesTableLib.h>

static EFI_STATUS EFIAPI get_variable(CHAR16 *name, EFI_GUID *vendor, UINT32 *attributes, UINTN *size, void *data)
{
    return EFI_NOT_FOUND;
}

static EFI_STATUS EFIAPI set_variable(CHAR16 *name, EFI_GUID *vendor, UINT32 attributes, UINTN size, void *data)
{
    return EFI_WRITE_PROTECTED;
}

static EFI_STATUS EFIAPI print(EFI_SIMPLE_TEXT_OUTPUT_PROTOCOL *self, CHAR16 *text)
{
    for (; *text; text++)
        say((char[]){*text, 0});
    return EFI_SUCCESS;
}

void install_services(void)
{
    static EFI_SIMPLE_TEXT_OUTPUT_PROTOCOL console = {.OutputString = print};
    gST->ConOut = &console;
    gRT->GetVariable = get_variable;
    gRT->SetVariable = set_variable;

    EFI_GUID *expected[] = {
        &gEfiCapsuleArchProtocolGuid, &gEfiMonotonicCounterArchProtocolGuid, &gEfiRealTimeClockArchProtocolGuid,
        &gEfiResetArchProtocolGuid,   &gEfiVariableArchProtocolGuid,         &gEfiVariableWriteArchProtocolGuid,
    };
    for (UINTN i = 0; i < ARRAY_SIZE(expected); i++) {
        EFI_STATUS status = gBS->InstallProtocolInterface(&gImageHandle, expected[i], EFI_NATIVE_INTERFACE, NULL);
        require(status == EFI_SUCCESS, "cannot install a service");
    }
}
