/* Each rank sends markers to the next over sockets of its own: TCP, UDP and ICMP, by its name and then its address. */
#include "common.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/ip_icmp.h>
#include <pthread.h>

enum { STREAM = 1 << 20, DATAGRAM = 9000, ECHO = 500, PATIENCE = 100 };

struct endpoint {
    char host[sizeof host];
    in_port_t tcp, udp;
};

static char sent[STREAM], received[STREAM];

static void plant(const char *protocol, const char *by)
{
    char marker[32];
    int length = snprintf(marker, sizeof marker, "MARKER-%s-%s.", protocol, by);

    for (int i = 0; i < STREAM; i++)
        sent[i] = marker[i % length];
}

static void give_up(void)
{
    perror("no socket");
    MPI_Abort(WORLD, 98);
}

static int open_socket(int type, int protocol)
{
    struct timeval patience = {.tv_sec = PATIENCE};
    int made = socket(AF_INET, type, protocol);

    if (made < 0)
        give_up();
    CHECK(setsockopt(made, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) == 0);
    return made;
}

static struct sockaddr_in address_of(int socket)
{
    struct sockaddr_in address;
    socklen_t length = sizeof address;

    CHECK(getsockname(socket, (struct sockaddr *)&address, &length) == 0);
    return address;
}

static int serve(int type)
{
    struct sockaddr_in any = {.sin_family = AF_INET};
    int server = open_socket(type, 0);

    if (bind(server, (struct sockaddr *)&any, sizeof any) != 0)
        give_up();
    CHECK(type != SOCK_STREAM || listen(server, 1) == 0);
    return server;
}

static int reach(const char *name, in_port_t port, int type, int protocol)
{
    struct addrinfo hints = {.ai_family = AF_INET}, *found;
    int client = open_socket(type, protocol);

    CHECK(getaddrinfo(name, NULL, &hints, &found) == 0);
    ((struct sockaddr_in *)found->ai_addr)->sin_port = port;
    CHECK(connect(client, found->ai_addr, found->ai_addrlen) == 0);
    freeaddrinfo(found);
    return client;
}

static void *send_stream(void *client)
{
    CHECK(send(*(int *)client, sent, STREAM, 0) == STREAM);
    return NULL;
}

/* Returns the address at which this rank was reached. */
static struct in_addr over_tcp(int server, const struct endpoint *next)
{
    int client = reach(next->host, next->tcp, SOCK_STREAM, 0), accepted = accept(server, NULL, NULL);
    struct in_addr own = address_of(accepted).sin_addr;
    pthread_t sender;

    CHECK(pthread_create(&sender, NULL, send_stream, &client) == 0);
    CHECK(recv(accepted, received, STREAM, MSG_WAITALL) == STREAM && memcmp(sent, received, STREAM) == 0);
    pthread_join(sender, NULL);
    close(client);
    CHECK(recv(accepted, received, 1, 0) == 0);
    close(accepted);
    return own;
}

static void over_udp(int server, const struct endpoint *next)
{
    int client = reach(next->host, next->udp, SOCK_DGRAM, 0);

    CHECK(send(client, sent, DATAGRAM, 0) == DATAGRAM);
    CHECK(recv(server, received, STREAM, 0) == DATAGRAM && memcmp(sent, received, DATAGRAM) == 0);
    close(client);
}

static void over_icmp(const struct endpoint *next)
{
    struct icmphdr request = {.type = ICMP_ECHO};
    int client = reach(next->host, 0, SOCK_DGRAM, IPPROTO_ICMP);
    size_t header = sizeof request;

    memcpy(sent, &request, header);
    CHECK(send(client, sent, ECHO, 0) == ECHO);
    CHECK(recv(client, received, STREAM, 0) == ECHO && memcmp(sent + header, received + header, ECHO - header) == 0);
    close(client);
}

int main(int argc, char **argv)
{
    const char *ways[] = {"name", "address"};
    struct endpoint own, next;

    MPI_Init(&argc, &argv);
    begin();
    int tcp = serve(SOCK_STREAM), udp = serve(SOCK_DGRAM);
    own = (struct endpoint){.tcp = address_of(tcp).sin_port, .udp = address_of(udp).sin_port};
    strcpy(own.host, host);
    for (int way = 0; way < 2; way++) {
        MPI_Sendrecv(&own, sizeof own, MPI_BYTE, (rank + size - 1) % size, 0, &next, sizeof next, MPI_BYTE,
                     (rank + 1) % size, 0, WORLD, MPI_STATUS_IGNORE);
        plant("tcp", ways[way]);
        strcpy(own.host, inet_ntoa(over_tcp(tcp, &next)));
        plant("udp", ways[way]);
        over_udp(udp, &next);
        plant("icmp", ways[way]);
        over_icmp(&next);
    }
    return end("sockets");
}
