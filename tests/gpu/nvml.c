/* A stand-in for libnvidia-ml, which UCX asks whether the GPU belongs to an NVLink fabric that spans nodes. */
#include <stdlib.h>
#include <string.h>

#include "driver.h"

enum { SUCCESS = 0, NOT_SUPPORTED = 3 };
enum { FABRIC_IS_READY = 3 };

/* The beginning of NVML's nvmlGpuFabricInfoV_t. */
struct fabric {
    unsigned version;
    unsigned char cluster[16];
    int status;
    unsigned clique;
    unsigned char state;
};

int nvmlDeviceGetGpuFabricInfoV(void *device, struct fabric *fabric)
{
    if (!getenv(NVLINK_VARIABLE))
        return NOT_SUPPORTED;
    memset(fabric->cluster, 1, sizeof fabric->cluster);
    fabric->status = SUCCESS;
    fabric->clique = 1;
    fabric->state = FABRIC_IS_READY;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device)
{
    *device = NULL;
    return SUCCESS;
}

const char *nvmlErrorString(int error)
{
    return "the stand-in GPU does not support this";
}

/* Defines a call that looks at none of its arguments. */
#define ANSWER(name, result) \
    int name(void)           \
    {                        \
        return result;       \
    }

ANSWER(nvmlInit_v2, SUCCESS)
ANSWER(nvmlShutdown, SUCCESS)
ANSWER(nvmlDeviceGetCount_v2, NOT_SUPPORTED)
ANSWER(nvmlDeviceGetFieldValues, NOT_SUPPORTED)
ANSWER(nvmlDeviceGetNvLinkRemotePciInfo_v2, NOT_SUPPORTED)
ANSWER(nvmlDeviceGetPciInfo_v3, NOT_SUPPORTED)
