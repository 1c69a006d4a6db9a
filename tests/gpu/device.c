/* The calls of the stand-in for libcuda that move no data: its one device, the context, streams and events.
 *
 * It has the calls that UCX and Open MPI are linked against, and runs no kernels.
 */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "internal.h"

#define MAX_CONTEXT_DEPTH 16
#define UUID_LENGTH 16

enum { DEVICE_PCI_BUS_ID = 33, DEVICE_COMPUTE_CAPABILITY_MAJOR = 75 };

static _Atomic int context_references;
/* A thread's stack of contexts. The current one is at `depth`. */
static _Thread_local CUcontext contexts[MAX_CONTEXT_DEPTH];
static _Thread_local int depth;

CUresult cuInit(unsigned flags)
{
    return SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text)
{
    *text = error == NOT_SUPPORTED ? "the stand-in GPU does not support this" : "the stand-in GPU refused this";
    return SUCCESS;
}

CUresult cuDeviceGetCount(int *count)
{
    *count = 1;
    return SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    *device = 0;
    return ordinal == 0 ? SUCCESS : INVALID_DEVICE;
}

/* Every optional feature is absent. */
CUresult cuDeviceGetAttribute(int *value, int attribute, CUdevice device)
{
    switch (attribute) {
    case DEVICE_PCI_BUS_ID:
        *value = 0xfe;
        break;
    case DEVICE_COMPUTE_CAPABILITY_MAJOR:
        *value = 9;
        break;
    default:
        *value = 0;
    }
    return SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int room, CUdevice device)
{
    snprintf(id, room, "0000:fe:00.0");
    return SUCCESS;
}

CUresult cuDeviceGetName(char *name, int room, CUdevice device)
{
    snprintf(name, room, "stand-in GPU");
    return SUCCESS;
}

/* Each node has a GPU of its own. */
CUresult cuDeviceGetUuid_v2(char *uuid, CUdevice device)
{
    memset(uuid, 0, UUID_LENGTH);
    gethostname(uuid, UUID_LENGTH);
    return SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device)
{
    *bytes = (size_t)16 << 30;
    return SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    context_references++;
    *context = THE_CONTEXT;
    return SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device)
{
    context_references--;
    return SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active)
{
    *flags = 0;
    *is_active = context_references > 0;
    return SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    *context = contexts[depth];
    return SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context)
{
    contexts[depth] = context;
    return SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context)
{
    if (depth + 1 == MAX_CONTEXT_DEPTH)
        return OUT_OF_MEMORY;
    contexts[++depth] = context;
    return SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context)
{
    if (depth == 0)
        return INVALID_CONTEXT;
    if (context)
        *context = contexts[depth];
    depth--;
    return SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device)
{
    *device = 0;
    return contexts[depth] ? SUCCESS : INVALID_CONTEXT;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id)
{
    *id = 1;
    return context || contexts[depth] ? SUCCESS : INVALID_CONTEXT;
}

/* Streams and events hold nothing, since no copy is ever pending. */
CUresult cuStreamCreate(void **stream, unsigned flags)
{
    *stream = THE_CONTEXT;
    return SUCCESS;
}

CUresult cuEventCreate(void **event, unsigned flags)
{
    *event = THE_CONTEXT;
    return SUCCESS;
}

CUresult cuStreamAddCallback(void *stream, void (*callback)(void *, CUresult, void *), void *argument, unsigned flags)
{
    callback(stream, SUCCESS, argument);
    return SUCCESS;
}

/* Defines a call that looks at none of its arguments. */
#define ANSWER(name, result) \
    CUresult name(void)      \
    {                        \
        return result;       \
    }

ANSWER(cuEventDestroy_v2, SUCCESS)
ANSWER(cuEventQuery, SUCCESS)
ANSWER(cuEventRecord, SUCCESS)
ANSWER(cuMemHostRegister_v2, SUCCESS)
ANSWER(cuMemHostUnregister, SUCCESS)
ANSWER(cuPointerSetAttribute, SUCCESS)
ANSWER(cuStreamDestroy_v2, SUCCESS)
ANSWER(cuStreamSynchronize, SUCCESS)

/* There is no managed memory, no pool and no mapping of virtual memory. These exist so that the modules load. */
ANSWER(cuDeviceCanAccessPeer, NOT_SUPPORTED)
ANSWER(cuGetProcAddress_v2, NOT_SUPPORTED)
ANSWER(cuIpcGetEventHandle, NOT_SUPPORTED)
ANSWER(cuMemAddressFree, NOT_SUPPORTED)
ANSWER(cuMemAddressReserve, NOT_SUPPORTED)
ANSWER(cuMemAllocManaged, NOT_SUPPORTED)
ANSWER(cuMemCreate, NOT_SUPPORTED)
ANSWER(cuMemExportToShareableHandle, NOT_SUPPORTED)
ANSWER(cuMemGetAccess, NOT_SUPPORTED)
ANSWER(cuMemGetAllocationGranularity, NOT_SUPPORTED)
ANSWER(cuMemGetAllocationPropertiesFromHandle, NOT_SUPPORTED)
ANSWER(cuMemImportFromShareableHandle, NOT_SUPPORTED)
ANSWER(cuMemMap, NOT_SUPPORTED)
ANSWER(cuMemPoolDestroy, NOT_SUPPORTED)
ANSWER(cuMemPoolExportPointer, NOT_SUPPORTED)
ANSWER(cuMemPoolExportToShareableHandle, NOT_SUPPORTED)
ANSWER(cuMemPoolGetAccess, NOT_SUPPORTED)
ANSWER(cuMemPoolImportFromShareableHandle, NOT_SUPPORTED)
ANSWER(cuMemPoolImportPointer, NOT_SUPPORTED)
ANSWER(cuMemPoolSetAccess, NOT_SUPPORTED)
ANSWER(cuMemRangeGetAttribute, NOT_SUPPORTED)
ANSWER(cuMemRelease, NOT_SUPPORTED)
ANSWER(cuMemRetainAllocationHandle, NOT_SUPPORTED)
ANSWER(cuMemSetAccess, NOT_SUPPORTED)
ANSWER(cuMemUnmap, NOT_SUPPORTED)
