// Runs a model on shared memory with libc alone, as docs/protocols.md describes.
//
//     burst SOCKET MODEL EXTENT...
//
// MODEL is a name from --models or a prepared model's id, with one float32 input and one float32 output. Each time
// that standard input has given enough numbers for an input of these extents, it is run and the output printed.
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { MAX_PACKET = 120000, OUTPUT_ROOM = 16 << 20, ATTEMPTS = 20, FLOAT32 = 1 };

// Protobuf, as far as it is needed: varints, and fields that hold bytes.

typedef struct { uint8_t bytes[512]; size_t size; } Message;
typedef struct { const uint8_t *bytes; uint64_t value; } Field;  // the value of a field of bytes is their count

static void put_varint(Message *to, uint64_t value) {
    do {
        if (to->size == sizeof to->bytes) errx(1, "the request is too long");
        to->bytes[to->size++] = (value & 127) | (value > 127 ? 128 : 0);
    } while (value >>= 7);
}

static void put_number(Message *to, int field, uint64_t value) {
    if (!value) return;
    put_varint(to, field << 3);
    put_varint(to, value);
}

static void put_bytes(Message *to, int field, const void *bytes, size_t size) {
    put_varint(to, field << 3 | 2);
    put_varint(to, size);
    if (size > sizeof to->bytes - to->size) errx(1, "the request is too long");
    memcpy(to->bytes + to->size, bytes, size);
    to->size += size;
}

static void put_message(Message *to, int field, Message inner) { put_bytes(to, field, inner.bytes, inner.size); }

static uint64_t take_varint(const uint8_t **at) {
    uint64_t value = 0;
    for (int shift = 0;; shift += 7) {
        value |= (uint64_t)(**at & 127) << shift;
        if (*(*at)++ < 128) return value;
    }
}

// The first field with this number in a message, or zeros.
static Field get(Field message, uint64_t number) {
    for (const uint8_t *at = message.bytes; at && at < message.bytes + message.value;) {
        uint64_t key = take_varint(&at), value = take_varint(&at);
        if (key >> 3 == number) return (Field){at, value};
        if ((key & 7) == 2) at += value;
    }
    return (Field){0};
}

// Packets, each with a descriptor or none.

typedef union { struct cmsghdr header; char space[CMSG_SPACE(sizeof(int))]; } Rights;

static bool send_packet(int to, Message message, int fd) {
    Rights rights = {.header = {.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&rights.header), &fd, sizeof fd);
    struct msghdr packet = {.msg_iov = &(struct iovec){message.bytes, message.size}, .msg_iovlen = 1};
    if (fd >= 0) packet.msg_control = &rights, packet.msg_controllen = sizeof rights;
    return sendmsg(to, &packet, MSG_NOSIGNAL) > 0;
}

// A SideReply or a Result, valid until the next; empty if the peer has closed. An error in it ends the program.
static Field receive_packet(int from, int *fd) {
    static uint8_t bytes[MAX_PACKET];
    Rights rights;
    struct msghdr packet = {.msg_iov = &(struct iovec){bytes, sizeof bytes}, .msg_iovlen = 1,
                            .msg_control = &rights, .msg_controllen = sizeof rights};
    ssize_t size = recvmsg(from, &packet, MSG_CMSG_CLOEXEC);
    if (size <= 0) return (Field){0};
    if (fd && packet.msg_controllen) memcpy(fd, CMSG_DATA(&rights.header), sizeof *fd);
    Field reply = {bytes, size}, error = get(reply, 1), text = get(error, 2);
    if (error.bytes) errx(1, "%.*s", (int)text.value, (const char *)text.bytes);
    return reply;
}

// The side socket.

static int open_lease(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s.fd", path);
    int side = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (connect(side, (struct sockaddr *)&address, sizeof address)) err(1, "%s", address.sun_path);
    receive_packet(side, NULL);  // the lease, whose token only gRPC calls need
    return side;
}

static uint64_t call(int side, int field, Message body, int fd, int *returned_fd) {
    Message request = {0};
    put_message(&request, field, body);
    send_packet(side, request, fd);
    Field reply = receive_packet(side, returned_fd);
    if (!reply.bytes) errx(1, "the daemon has gone");
    return get(reply, 3).value;
}

static float *create_pool(int side, size_t size, uint64_t *id) {
    int fd = memfd_create("tensors", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0 || fallocate(fd, 0, 0, size) || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK)) err(1, "memfd");
    float *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED) err(1, "mmap");
    Message pool = {0};
    put_bytes(&pool, 2, "ashmem", 6);
    put_number(&pool, 3, size);
    *id = call(side, 1, pool, fd, NULL);
    close(fd);
    return memory;
}

// The burst channel.

typedef struct { int side; const char *model; int channel; uint64_t id; } Burst;

static void open_burst(Burst *burst) {
    Message open = {0};
    put_bytes(&open, 1, burst->model, strlen(burst->model));
    put_number(&open, 3, burst->id);  // previous
    if (burst->id) close(burst->channel);
    burst->id = call(burst->side, 3, open, -1, &burst->channel);
    receive_packet(burst->channel, NULL);  // the greeting
}

static Message argument(uint64_t pool, size_t offset, size_t length) {
    Message location = {0}, whole = {0};
    put_number(&location, 1, pool);
    put_number(&location, 2, offset);
    put_number(&location, 3, length);
    put_message(&whole, 1, location);
    put_number(&whole, 4, FLOAT32);
    return whole;
}

// Returns the Result. A worker that ends is replaced, and a request that it left unanswered is repeated alone.
static Field execute(Burst *burst, Message execution) {
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        if (send_packet(burst->channel, execution, -1)) {
            Field result = receive_packet(burst->channel, NULL);
            if (result.bytes) return result;
            Message control = {0};
            put_number(&control, 5, true);  // alone
            put_message(&execution, 3, control);
        }
        open_burst(burst);
    }
    errx(1, "the channel closed %d times", ATTEMPTS);
}

int main(int argc, char **argv) {
    if (argc < 4) errx(2, "usage: burst SOCKET MODEL EXTENT...");
    Message shape = {0}, execution = {0};
    size_t count = 1;
    for (int i = 3; i < argc; i++) {
        size_t extent = strtoul(argv[i], NULL, 10);
        if (!extent || extent > UINT32_MAX / count) errx(2, "%s is not a usable extent", argv[i]);
        put_varint(&shape, extent);
        count *= extent;
    }

    Burst burst = {.side = open_lease(argv[1]), .model = argv[2]};
    uint64_t pool;
    size_t size = count * sizeof(float);
    float *x = create_pool(burst.side, size + OUTPUT_ROOM, &pool), *y = x + count;
    Message input = argument(pool, 0, size);
    put_message(&input, 5, shape);
    put_message(&execution, 1, input);
    put_message(&execution, 2, argument(pool, size, OUTPUT_ROOM));
    open_burst(&burst);

    for (size_t filled = 0; scanf("%f", &x[filled]) == 1;) {
        if (++filled < count) continue;
        filled = 0;
        size_t results = get(get(execute(&burst, execution), 2), 3).value / sizeof(float);
        for (size_t i = 0; i < results; i++) printf(i ? " %.9g" : "%.9g", y[i]);
        puts("");
        fflush(stdout);
    }
    return 0;  // closing the side socket releases everything
}
