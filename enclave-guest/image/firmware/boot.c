// In place of a boot manager: starts the hashed kernel, or halts.

#include "boot.h"

#include <Guid/EventGroup.h>
#include <Guid/LinuxEfiInitrdMedia.h>
#include <Library/UefiLib.h>
#include <Protocol/Bds.h>
#include <Protocol/LoadFile2.h>
#include <Protocol/LoadedImage.h>

static struct part parts[PARTS];

#pragma pack(1)
struct path {
    VENDOR_DEVICE_PATH vendor;
    EFI_DEVICE_PATH_PROTOCOL end;
};
#pragma pack()

#define PATH(guid)                                                                  \
    {                                                                               \
        {{MEDIA_DEVICE_PATH, MEDIA_VENDOR_DP, {sizeof(VENDOR_DEVICE_PATH)}}, guid}, \
        {END_DEVICE_PATH_TYPE, END_ENTIRE_DEVICE_PATH_SUBTYPE, {sizeof(EFI_DEVICE_PATH_PROTOCOL)}}, \
    }

static EFI_STATUS EFIAPI load_initrd(EFI_LOAD_FILE2_PROTOCOL *self, EFI_DEVICE_PATH_PROTOCOL *path, BOOLEAN boot,
                                     UINTN *size, void *buffer)
{
    BOOLEAN fits = buffer && *size >= parts[INITRD].size;
    *size = parts[INITRD].size;
    if (!fits)
        return EFI_BUFFER_TOO_SMALL;
    CopyMem(buffer, parts[INITRD].data, *size);
    return EFI_SUCCESS;
}

// The kernel's EFI stub asks for its initrd at this path.
static void offer_initrd(void)
{
    static struct path path = PATH(LINUX_EFI_INITRD_MEDIA_GUID);
    static EFI_LOAD_FILE2_PROTOCOL loader = {load_initrd};
    EFI_HANDLE handle = NULL;
    EFI_STATUS status = gBS->InstallMultipleProtocolInterfaces(&handle, &gEfiDevicePathProtocolGuid, &path,
                                                               &gEfiLoadFile2ProtocolGuid, &loader, NULL);
    require(status == EFI_SUCCESS, "cannot offer the initrd");
}

static EFI_HANDLE load_kernel(void)
{
    static struct path path = PATH(EFI_CALLER_ID_GUID);
    EFI_HANDLE kernel = NULL;
    EFI_LOADED_IMAGE_PROTOCOL *image;
    EFI_STATUS status =
        gBS->LoadImage(FALSE, gImageHandle, &path.vendor.Header, parts[KERNEL].data, parts[KERNEL].size, &kernel);
    require(status == EFI_SUCCESS, "cannot load the kernel");
    FreePool(parts[KERNEL].data);

    CHAR16 *options = AllocatePool(parts[CMDLINE].size * sizeof *options);
    status = gBS->HandleProtocol(kernel, &gEfiLoadedImageProtocolGuid, (void **)&image);
    require(options && status == EFI_SUCCESS, "cannot pass the command line");
    for (UINTN i = 0; i < parts[CMDLINE].size; i++)
        options[i] = parts[CMDLINE].data[i];
    image->LoadOptions = options;
    image->LoadOptionsSize = parts[CMDLINE].size * sizeof *options;
    return kernel;
}

static void EFIAPI boot(EFI_BDS_ARCH_PROTOCOL *self)
{
    fetch_parts(parts);
    install_tables(measure(parts));
    offer_initrd();
    // Until this event, edk2 loads nothing from outside the ROM.
    EfiEventGroupSignal(&gEfiEndOfDxeEventGroupGuid);
    EFI_HANDLE kernel = load_kernel();
    EfiSignalEventReadyToBoot();
    gBS->StartImage(kernel, NULL, NULL);
    require(FALSE, "the kernel gave up; it may need more memory");
}

EFI_STATUS EFIAPI install_boot(EFI_HANDLE image, EFI_SYSTEM_TABLE *system)
{
    static EFI_BDS_ARCH_PROTOCOL protocol = {boot};
    install_services();
    return gBS->InstallProtocolInterface(&image, &gEfiBdsArchProtocolGuid, EFI_NATIVE_INTERFACE, &protocol);
}
