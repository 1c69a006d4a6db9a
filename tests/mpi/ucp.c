/* Two ranks swap 4 MiB of markers through UCP alone, so that it can be linked statically. They meet through files. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

enum { LENGTH = 4 << 20 };

static char sent[LENGTH], received[LENGTH], theirs[4096];
static ucp_worker_h worker;

/* Leaves `bytes` for the other rank, and waits for what it leaves under the same name. */
static void meet(const char *name, int rank, const void *bytes, size_t length)
{
    char draft[32], own[32], other[32];
    FILE *file;

    sprintf(draft, "draft%d", rank);
    sprintf(own, "%s%d", name, rank);
    sprintf(other, "%s%d", name, !rank);
    assert((file = fopen(draft, "w")) && fwrite(bytes, length, 1, file) == 1 && !fclose(file) && !rename(draft, own));
    while (!(file = fopen(other, "r")))
        if (!ucp_worker_progress(worker))
            usleep(1000);
    assert(fread(theirs, 1, sizeof theirs, file) > 0 && !fclose(file));
}

static void await(ucs_status_ptr_t request)
{
    assert(!UCS_PTR_IS_ERR(request));
    while (request && ucp_request_check_status(request) == UCS_INPROGRESS)
        ucp_worker_progress(worker);
    assert(!request || ucp_request_check_status(request) == UCS_OK);
}

int main(void)
{
    static const char marker[] = "MARKER-ucp.";
    int rank = atoi(getenv("OMPI_COMM_WORLD_RANK"));
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)theirs};
    ucp_request_param_t plain = {0};
    ucp_context_h context;
    ucp_address_t *address;
    size_t length;
    ucp_ep_h endpoint;

    for (int i = 0; i < LENGTH; i++)
        sent[i] = marker[i % strlen(marker)];
    assert(ucp_init(&features, NULL, &context) == UCS_OK);
    assert(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker) == UCS_OK);
    assert(ucp_worker_get_address(worker, &address, &length) == UCS_OK);
    meet("address", rank, address, length);
    assert(ucp_ep_create(worker, &peer, &endpoint) == UCS_OK);
    ucs_status_ptr_t receiving = ucp_tag_recv_nbx(worker, received, LENGTH, 0, 0, &plain);
    await(ucp_tag_send_nbx(endpoint, sent, LENGTH, 0, &plain));
    await(receiving);
    assert(memcmp(sent, received, LENGTH) == 0);
    meet("done", rank, "", 1);
    printf("ucp ok: rank %d\n", rank);
    fflush(stdout);
    _exit(0);
}
