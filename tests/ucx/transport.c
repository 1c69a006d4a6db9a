/* Drives sectcp through UCT's own interface, for what MPI does not reach. Usage: transport DEVICE CASE */
#define _GNU_SOURCE
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <uct/api/uct.h>
#include <unistd.h>

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #holds), exit(1)))
#define OK(call) CHECK((call) == UCS_OK)
#define UNTIL(holds) while (!(holds)) uct_worker_progress(worker)
/* Repeats an operation while the transport has no room for it. */
#define RETRY(result, call) UNTIL(((result) = (call)) != UCS_ERR_NO_RESOURCE)

enum { ID = 3, LONG = 3 << 20 };

struct address {
    char device[64], iface[64];
};

static const char *device;
static uct_component_h tcp;
static uct_md_h md;
static uct_worker_h worker;
static char heard[1 << 18];
static size_t heard_length, messages, failures;

static ucs_status_t on_message(void *arg, void *data, size_t length, unsigned flags) {
    (void)arg, (void)flags;
    memcpy(heard, data, heard_length = length);
    messages++;
    return UCS_OK;
}

static ucs_status_t on_failure(void *arg, uct_ep_h ep, ucs_status_t status) {
    (void)arg, (void)ep;
    CHECK(status == UCS_ERR_CONNECTION_RESET);
    failures++;
    return UCS_OK;
}

static void on_completion(uct_completion_t *completion) { (void)completion; }

static uct_completion_t completion(void) { return (uct_completion_t){.func = on_completion, .count = 1}; }

static size_t pack(void *out, void *text) { return strlen(strcpy(out, text)); }

static void unpack(void *out, const void *data, size_t length) { memcpy(out, data, length); }

static void start(void) {
    uct_component_h *components;
    uct_md_config_t *config;
    ucs_async_context_t *async;
    unsigned count;
    OK(uct_query_components(&components, &count));
    for (unsigned i = 0; i < count; i++) {
        uct_component_attr_t attr = {.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME | UCT_COMPONENT_ATTR_FIELD_FLAGS};
        OK(uct_component_query(components[i], &attr));
        CHECK(strcmp(attr.name, "ib") && strcmp(attr.name, "rdmacm"));
        CHECK(!(attr.flags & UCT_COMPONENT_FLAG_CM));
        tcp = strcmp(attr.name, "tcp") ? tcp : components[i];
    }
    uct_release_component_list(components);
    OK(uct_md_config_read(tcp, NULL, NULL, &config));
    OK(uct_md_open(tcp, "tcp", config, &md));
    uct_config_release(config);
    OK(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &async));
    OK(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &worker));
}

static ucs_status_t try_open(const char *transport, uct_iface_h *iface) {
    uct_iface_config_t *config;
    uct_iface_params_t params = {
        .field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE | UCT_IFACE_PARAM_FIELD_ERR_HANDLER,
        .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
        .mode.device = {transport, device},
        .err_handler = on_failure,
    };
    OK(uct_md_iface_config_read(md, transport, NULL, NULL, &config));
    ucs_status_t status = uct_iface_open(md, worker, &params, config, iface);
    uct_config_release(config);
    return status;
}

static uct_iface_h open_iface(struct address *address) {
    uct_iface_h iface;
    OK(try_open("sectcp", &iface));
    OK(uct_iface_set_am_handler(iface, ID, on_message, NULL, 0));
    uct_iface_progress_enable(iface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
    OK(uct_iface_get_device_address(iface, (void *)address->device));
    OK(uct_iface_get_address(iface, (void *)address->iface));
    return iface;
}

static ucs_status_t try_connect(uct_iface_h iface, struct address *to, uct_ep_h *ep) {
    uct_ep_params_t params = {
        .field_mask = UCT_EP_PARAM_FIELD_IFACE | UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR,
        .iface = iface,
        .dev_addr = (void *)to->device,
        .iface_addr = (void *)to->iface,
    };
    return uct_ep_create(&params, ep);
}

static void expect(const void *message, size_t length) {
    static size_t expected;
    expected++;
    UNTIL(messages == expected);
    CHECK(heard_length == length && !memcmp(heard, message, length));
}

static void flush(uct_ep_h ep) {
    uct_completion_t done = completion();
    ucs_status_t status;
    RETRY(status, uct_ep_flush(ep, 0, &done));
    UNTIL(status == UCS_OK || done.count == 0);
    OK(done.status);
}

static struct {
    uct_pending_req_t request;
    uct_ep_h ep;
} first;

static ucs_status_t send_first(uct_pending_req_t *request) {
    (void)request;
    return uct_ep_am_short(first.ep, ID, 0x2121212121212121, "pending", 7);
}

static void messages_of_each_kind(uct_ep_h ep, char *data) {
    ssize_t status;
    first.ep = ep;
    first.request.func = send_first;
    CHECK(send_first(NULL) == UCS_ERR_NO_RESOURCE);
    OK(uct_ep_pending_add(ep, &first.request, 0));
    CHECK(uct_iface_flush(ep->iface, 0, NULL) == UCS_INPROGRESS && uct_ep_flush(ep, 0, NULL) == UCS_ERR_NO_RESOURCE);
    expect("!!!!!!!!pending", 15);

    RETRY(status, uct_ep_am_bcopy(ep, ID, pack, "packed", 0));
    expect("packed", status);
    uct_iov_t parts[] = {{.buffer = data, .length = 5, .count = 1}, {.buffer = data + 5, .length = 900, .count = 1}};
    OK(uct_ep_am_short_iov(ep, ID, parts, 2));
    expect(data, 905);
    for (unsigned header = 0; header <= 100; header += 4) {
        uct_iov_t rest = {.buffer = data + header, .length = header * 500, .count = 1};
        OK(uct_ep_am_zcopy(ep, ID, data, header, &rest, 1, 0, NULL));
        expect(data, header * 501);
    }
    CHECK(uct_ep_am_short(ep, ID, 0, data, LONG) == UCS_ERR_INVALID_PARAM);
    CHECK(uct_ep_am_short(ep, 200, 0, data, 1) == UCS_ERR_INVALID_PARAM);
    CHECK(uct_ep_am_zcopy(ep, ID, data, 257, parts, 1, 0, NULL) == UCS_ERR_INVALID_PARAM);
    CHECK(uct_ep_put_short(ep, data, 2049, 0, 0) == UCS_ERR_INVALID_PARAM);
}

static void puts_and_gets(uct_ep_h ep, char *data) {
    static char window[LONG], copy[LONG];
    ssize_t status;
    OK(uct_ep_put_short(ep, "short", 5, (uintptr_t)window, 0));
    CHECK(uct_ep_put_bcopy(ep, pack, "packed", (uintptr_t)window + 5, 0) == 6);
    flush(ep);
    CHECK(!strcmp(window, "shortpacked"));
    CHECK(uct_ep_get_bcopy(ep, unpack, copy, 11, (uintptr_t)window, 0, NULL) == UCS_INPROGRESS);
    flush(ep);
    CHECK(!strcmp(copy, "shortpacked"));

    /* What Open MPI 4.1 does to swap a value. */
    CHECK(uct_ep_get_bcopy(ep, unpack, copy, 5, (uintptr_t)window, 0, NULL) == UCS_INPROGRESS);
    RETRY(status, uct_ep_put_short(ep, "newer", 5, (uintptr_t)window, 0));
    flush(ep);
    CHECK(!strcmp(copy, "shortpacked") && !strcmp(window, "newerpacked"));

    uct_iov_t from = {.buffer = data, .length = LONG, .count = 1}, into = {.buffer = copy, .length = LONG, .count = 1};
    CHECK(uct_ep_put_zcopy(ep, &from, 1, (uintptr_t)window, 0, NULL) >= 0);
    RETRY(status, uct_ep_get_zcopy(ep, &into, 1, (uintptr_t)window, 0, NULL));
    OK(uct_ep_fence(ep, 0));
    RETRY(status, uct_ep_put_short(ep, "later", 5, (uintptr_t)window + LONG - 5, 0));
    UNTIL(uct_iface_flush(ep->iface, 0, NULL) == UCS_OK);
    CHECK(!memcmp(copy, data, LONG) && !memcmp(window + LONG - 5, "later", 5));

    uct_completion_t done = completion();
    CHECK(uct_ep_get_zcopy(ep, &into, 1, (uintptr_t)window, 0, &done) == UCS_INPROGRESS);
    OK(uct_ep_flush(ep, UCT_FLUSH_FLAG_CANCEL, NULL));
    CHECK(done.count == 0 && done.status == UCS_ERR_CANCELED);
    flush(ep);
    CHECK(!memcmp(copy, data, LONG));
}

static void wake_up(uct_ep_h ep, uct_iface_h receiver) {
    struct pollfd event = {.events = POLLIN};
    OK(uct_iface_event_fd_get(receiver, &event.fd));
    UNTIL(uct_iface_event_arm(receiver, UCT_EVENT_RECV) == UCS_OK && poll(&event, 1, 0) == 0);
    OK(uct_ep_am_short(ep, ID, 0x2121212121212121, NULL, 0));
    CHECK(poll(&event, 1, 2000) == 1);
    expect("!!!!!!!!", 8);
}

static void operations(void) {
    static char data[LONG];
    struct address a, b;
    uct_ep_h ep;
    for (size_t i = 0; i < LONG; i++)
        data[i] = (char)rand();
    start();
    uct_iface_h sender = open_iface(&a), receiver = open_iface(&b);
    OK(try_connect(sender, &b, &ep));
    messages_of_each_kind(ep, data);
    puts_and_gets(ep, data);
    wake_up(ep, receiver);
    uct_iface_close(receiver);
    UNTIL(uct_ep_check(ep, 0, NULL) != UCS_OK || failures == 1);
    uct_ep_destroy(ep);
    uct_iface_close(sender);
}

static void refusals(void) {
    struct address a, other;
    uct_iface_h iface;
    uct_ep_h ep;
    uct_cm_h cm;
    start();
    CHECK(try_open("tcp", &iface) != UCS_OK);
    CHECK(uct_cm_open(tcp, worker, NULL, &cm) != UCS_OK);
    iface = open_iface(&a);
    other = a, other.device[0] ^= 1;
    CHECK(try_connect(iface, &other, &ep) == UCS_ERR_UNREACHABLE);
    other = a, other.iface[0] ^= 1;
    CHECK(try_connect(iface, &other, &ep) == UCS_ERR_UNREACHABLE);
}

static void killed_peer(void) {
    struct address own, theirs;
    ucs_status_t status;
    uct_ep_h ep;
    int line[2];
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, line));
    pid_t child = fork();
    start();
    uct_iface_h iface = open_iface(&own);
    if (!child) {
        CHECK(write(line[1], &own, sizeof own) == sizeof own);
        UNTIL(messages == 1);
        raise(SIGKILL);
    }
    CHECK(read(line[0], &theirs, sizeof theirs) == sizeof theirs);
    OK(try_connect(iface, &theirs, &ep));
    RETRY(status, uct_ep_am_short(ep, ID, 0, NULL, 0));
    CHECK(waitpid(child, NULL, 0) == child);
    uct_completion_t done = completion();
    CHECK(uct_ep_get_bcopy(ep, unpack, heard, 8, (uintptr_t)heard, 0, &done) == UCS_INPROGRESS);
    UNTIL(done.count == 0);
    CHECK(failures == 1 && done.status == UCS_ERR_CONNECTION_RESET);
    CHECK(uct_ep_am_short(ep, ID, 0, NULL, 0) == UCS_ERR_CONNECTION_RESET);
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    device = argv[1];
    (!strcmp(argv[2], "operations") ? operations : !strcmp(argv[2], "refusals") ? refusals : killed_peer)();
    printf("%s ok\n", argv[2]);
    return 0;
}
