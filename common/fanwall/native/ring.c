/* Receives through a TPACKET_V2 ring, which delivers each frame at once, whereas V3 waits for a
 * block to fill. Sends with sendmmsg, or through an xdp_sender. */
#include "ring.h"

#include <arpa/inet.h>
#include <errno.h>
#include <linux/ethtool.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "offload.h"
#include "xdp_sender.h"

enum {
    MAC_BYTES = 2 * ETH_ALEN,
    VLAN_BYTES = 4,
    CACHE_LINE = 64,
    SLOT_HEADER_BYTES = 96, /* tpacket2_hdr, sockaddr_ll, virtio_net_hdr and padding */
    BLOCK_BYTES = 1 << 17,
    SEND_BUFFER_BYTES = 1 << 23,
    RECEIVE_BUFFER_BYTES = 1 << 23,       /* for frames that are longer than a slot */
    LONGEST_GSO_BYTES = (1 << 16) + 1024, /* an IP packet, and link headers */
};

_Static_assert((int)RING_BATCH <= XDP_MOST_FRAMES, "a flush is one call of xdp_send");

struct ring {
    int index;
    int receiver;
    int sender; /* a second socket, so that finished sends do not wake the receiver's poll */
    uint32_t capacity;
    struct ring_stats stats;

    uint8_t *map;
    size_t map_bytes;
    struct tpacket2_hdr **slots;
    uint32_t slot_count;
    uint32_t next;     /* the slot to read next */
    uint32_t held;     /* slots before `next` that are not released yet */
    uint64_t released; /* stats.received at the last release */

    struct segmenter segmenter; /* of the frame in slot `next`, which is not held until it is cut */
    uint8_t *long_frame;        /* its bytes, if the slot is too short for them */
    uint8_t *segments;          /* RING_BATCH places */
    uint32_t segments_held;

    struct xdp_sender *xdp; /* or NULL */
    uint8_t *outgoing;
    size_t outgoing_bytes;
    size_t outgoing_used;
    uint32_t queued;
    struct iovec vectors[RING_BATCH];
    struct mmsghdr messages[RING_BATCH];
};

static size_t round_up(size_t bytes, size_t unit)
{
    return (bytes + unit - 1) / unit * unit;
}

static int set_option(int socket_fd, int level, int name, int value)
{
    return setsockopt(socket_fd, level, name, &value, sizeof value);
}

static int bind_to(int socket_fd, int index, uint16_t protocol)
{
    struct sockaddr_ll address = {
        .sll_family = AF_PACKET, .sll_protocol = htons(protocol), .sll_ifindex = index};
    return bind(socket_fd, (struct sockaddr *)&address, sizeof address);
}

static int map_slots(struct ring *ring, uint32_t wanted)
{
    size_t slot_bytes =
        round_up(SLOT_HEADER_BYTES + RING_HEADROOM + VLAN_BYTES + ring->capacity, CACHE_LINE);
    size_t per_block = BLOCK_BYTES / slot_bytes;
    if (per_block == 0 || wanted == 0) {
        errno = EINVAL;
        return -1;
    }
    size_t blocks = (wanted + per_block - 1) / per_block;
    struct tpacket_req request = {
        .tp_block_size = BLOCK_BYTES,
        .tp_block_nr = (unsigned)blocks,
        .tp_frame_size = (unsigned)slot_bytes,
        .tp_frame_nr = (unsigned)(blocks * per_block),
    };
    /* Just before each frame, and in its cache line, the kernel says what is left to an offload. */
    if (set_option(ring->receiver, SOL_PACKET, PACKET_VERSION, TPACKET_V2) ||
        set_option(ring->receiver, SOL_PACKET, PACKET_VNET_HDR, 1) ||
        set_option(ring->receiver, SOL_PACKET, PACKET_RESERVE, RING_HEADROOM + VLAN_BYTES) ||
        setsockopt(ring->receiver, SOL_PACKET, PACKET_RX_RING, &request, sizeof request))
        return -1;

    ring->map_bytes = blocks * BLOCK_BYTES;
    void *map = mmap(NULL, ring->map_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, ring->receiver, 0);
    if (map == MAP_FAILED)
        return -1;
    ring->map = map;
    ring->slot_count = request.tp_frame_nr;
    ring->slots = calloc(ring->slot_count, sizeof(struct tpacket2_hdr *));
    if (!ring->slots)
        return -1;
    for (size_t i = 0; i < ring->slot_count; i++)
        ring->slots[i] =
            (void *)(ring->map + i / per_block * BLOCK_BYTES + i % per_block * slot_bytes);
    return 0;
}

static size_t segment_place_bytes(const struct ring *ring)
{
    return round_up(RING_HEADROOM + VLAN_BYTES + ring->capacity, CACHE_LINE);
}

/* Has the kernel queue a whole copy of each frame that is longer than its slot. */
static int accept_long_frames(struct ring *ring)
{
    ring->long_frame = malloc(sizeof(struct virtio_net_hdr) + LONGEST_GSO_BYTES);
    ring->segments = malloc(RING_BATCH * segment_place_bytes(ring));
    (void)set_option(ring->receiver, SOL_SOCKET, SO_RCVBUFFORCE, RECEIVE_BUFFER_BYTES);
    return !ring->long_frame || !ring->segments ||
           set_option(ring->receiver, SOL_PACKET, PACKET_COPY_THRESH, 1);
}

static int open_receiver(struct ring *ring, int index, uint32_t slots)
{
    struct packet_mreq promiscuous = {.mr_ifindex = index, .mr_type = PACKET_MR_PROMISC};
    return map_slots(ring, slots) || accept_long_frames(ring) ||
           set_option(ring->receiver, SOL_PACKET, PACKET_IGNORE_OUTGOING, 1) ||
           setsockopt(ring->receiver, SOL_PACKET, PACKET_ADD_MEMBERSHIP, &promiscuous,
                      sizeof promiscuous) ||
           bind_to(ring->receiver, index, ETH_P_ALL);
}

static int open_sender(struct ring *ring, int index)
{
    ring->sender = socket(AF_PACKET, SOCK_RAW | SOCK_CLOEXEC, 0);
    if (ring->sender < 0)
        return -1;
    /* Only a privileged caller gets the larger buffer; the default one works too. */
    (void)set_option(ring->sender, SOL_SOCKET, SO_SNDBUFFORCE, SEND_BUFFER_BYTES);
    ring->outgoing_bytes = RING_BATCH * round_up(ring->capacity, XDP_CHUNK_BYTES);
    ring->outgoing = aligned_alloc((size_t)getpagesize(), ring->outgoing_bytes);
    if (!ring->outgoing)
        return -1;
    for (size_t i = 0; i < RING_BATCH; i++)
        ring->messages[i].msg_hdr = (struct msghdr){.msg_iov = &ring->vectors[i], .msg_iovlen = 1};
    return bind_to(ring->sender, index, 0);
}

static int open_sockets(struct ring *ring, const char *interface, uint32_t slots)
{
    struct ifreq request = {0};
    size_t name_length = strlen(interface);
    if (name_length >= sizeof request.ifr_name) {
        errno = ENODEV;
        return -1;
    }
    memcpy(request.ifr_name, interface, name_length);

    /* Protocol 0 receives nothing until it is bound, so no other interface's frame gets in. */
    ring->receiver = socket(AF_PACKET, SOCK_RAW | SOCK_CLOEXEC, 0);
    if (ring->receiver < 0 || ioctl(ring->receiver, SIOCGIFMTU, &request))
        return -1;
    ring->capacity = (uint32_t)request.ifr_mtu + ETH_HLEN + 2 * VLAN_BYTES;
    if (ioctl(ring->receiver, SIOCGIFINDEX, &request))
        return -1;
    ring->index = request.ifr_ifindex;
    return open_receiver(ring, ring->index, slots) || open_sender(ring, ring->index);
}

int ring_open(const char *interface, uint32_t slots, struct ring **out)
{
    struct ring *ring = calloc(1, sizeof *ring);
    if (!ring)
        return ENOMEM;
    ring->receiver = ring->sender = -1;
    if (open_sockets(ring, interface, slots)) {
        int error = errno;
        ring_close(ring);
        return error;
    }
    *out = ring;
    return 0;
}

void ring_close(struct ring *ring)
{
    if (!ring)
        return;
    xdp_sender_close(ring->xdp);
    if (ring->map)
        munmap(ring->map, ring->map_bytes);
    if (ring->receiver >= 0)
        close(ring->receiver);
    if (ring->sender >= 0)
        close(ring->sender);
    free(ring->slots);
    free(ring->long_frame);
    free(ring->segments);
    free(ring->outgoing);
    free(ring);
}

static bool is_veth(const struct ring *ring)
{
    struct ethtool_drvinfo about = {.cmd = ETHTOOL_GDRVINFO};
    struct ifreq request = {.ifr_data = (void *)&about};
    return if_indextoname((unsigned)ring->index, request.ifr_name) &&
           ioctl(ring->sender, SIOCETHTOOL, &request) == 0 && strcmp(about.driver, "veth") == 0;
}

void ring_use_xdp(struct ring *ring)
{
    if (!ring->xdp && ring->capacity <= XDP_CHUNK_BYTES && is_veth(ring))
        ring->xdp = xdp_sender_open(ring->index, ring->outgoing, ring->outgoing_bytes);
}

int ring_mark(struct ring *ring, uint32_t mark)
{
    return set_option(ring->sender, SOL_SOCKET, SO_MARK, (int)mark) ? errno : 0;
}

uint32_t ring_frame_capacity(const struct ring *ring)
{
    return ring->capacity;
}

int ring_fd(const struct ring *ring)
{
    return ring->receiver;
}

int ring_take_error(struct ring *ring)
{
    int error = 0;
    socklen_t size = sizeof error;
    return getsockopt(ring->receiver, SOL_SOCKET, SO_ERROR, &error, &size) ? errno : error;
}

/* The kernel moves a frame's outer tag into the slot's header. */
static void restore_vlan_tag(struct ring_frame *frame, const struct tpacket2_hdr *slot)
{
    uint16_t type = slot->tp_status & TP_STATUS_VLAN_TPID_VALID ? slot->tp_vlan_tpid : ETH_P_8021Q;
    uint16_t tag[] = {htons(type), htons(slot->tp_vlan_tci)};
    memmove(frame->data - VLAN_BYTES, frame->data, MAC_BYTES);
    frame->data -= VLAN_BYTES;
    frame->length += VLAN_BYTES;
    memcpy(frame->data + MAC_BYTES, tag, sizeof tag);
}

static void hold_next_slot(struct ring *ring)
{
    ring->next = ring->next + 1 == ring->slot_count ? 0 : ring->next + 1;
    ring->held++;
    __builtin_prefetch(ring->slots[ring->next]);
}

/* Takes the queued copy of the slot's frame. Returns NULL if that is too long even for GSO. */
static const uint8_t *receive_long_frame(struct ring *ring, const struct tpacket2_hdr *slot)
{
    size_t before = sizeof(struct virtio_net_hdr);
    ssize_t size = 0;
    do /* a socket reports that its link went down before it gives what is queued */
        size = recv(ring->receiver, ring->long_frame, before + LONGEST_GSO_BYTES, MSG_DONTWAIT);
    while (size < 0 && errno == ENETDOWN);
    return size == (ssize_t)(before + slot->tp_len) ? ring->long_frame + before : NULL;
}

enum fate { WHOLE, IN_SEGMENTS, LOST };

/* Deals with a frame that is longer than its slot, or whose sender left work to an offload. */
static enum fate complete(struct ring *ring, struct tpacket2_hdr *slot, uint32_t status)
{
    if (segmenter_has_more(&ring->segmenter))
        return IN_SEGMENTS;
    uint8_t *in_slot = (uint8_t *)slot + slot->tp_mac;
    const uint8_t *whole = slot->tp_snaplen == slot->tp_len ? in_slot : NULL;
    if (status & TP_STATUS_COPY)
        whole = receive_long_frame(ring, slot);
    struct virtio_net_hdr undone;
    memcpy(&undone, in_slot - sizeof undone, sizeof undone);

    if (status & TP_STATUS_CSUMNOTREADY && undone.gso_type != VIRTIO_NET_HDR_GSO_NONE) {
        if (!whole && !(status & TP_STATUS_COPY)) { /* the queue of copies was full */
            ring->stats.overflowed++;
            return LOST;
        }
        if (whole &&
            segmenter_start(&ring->segmenter, whole, slot->tp_len, &undone, ring->capacity))
            return IN_SEGMENTS;
    } else if (whole == in_slot) {
        if (!offload_finish_checksum(in_slot, slot->tp_len, &undone))
            ring->stats.unfinished_checksum++;
        return WHOLE;
    }
    ring->stats.oversized++;
    return LOST;
}

static struct ring_frame next_segment(struct ring *ring)
{
    uint8_t *place = ring->segments + ring->segments_held++ * segment_place_bytes(ring);
    struct ring_frame frame = {.data = place + RING_HEADROOM + VLAN_BYTES};
    frame.length = segmenter_next(&ring->segmenter, frame.data);
    return frame;
}

size_t ring_receive(struct ring *ring, struct ring_frame *frames, size_t limit)
{
    size_t count = 0;
    while (count < limit && ring->held < ring->slot_count) {
        struct tpacket2_hdr *slot = ring->slots[ring->next];
        uint32_t status = __atomic_load_n(&slot->tp_status, __ATOMIC_ACQUIRE);
        if (!(status & TP_STATUS_USER))
            break;
        struct ring_frame frame = {.data = (uint8_t *)slot + slot->tp_mac, .length = slot->tp_len};
        enum fate fate = WHOLE;
        if (__builtin_expect(status & (TP_STATUS_CSUMNOTREADY | TP_STATUS_COPY), 0))
            fate = complete(ring, slot, status);
        if (fate == IN_SEGMENTS) {
            if (ring->segments_held == RING_BATCH)
                break;
            frame = next_segment(ring);
        }
        /* A slot with segments left stays the next one, which keeps the descriptor readable. */
        if (fate != IN_SEGMENTS || !segmenter_has_more(&ring->segmenter))
            hold_next_slot(ring);
        if (fate == LOST)
            continue;

        __builtin_prefetch(frame.data);
        __builtin_prefetch(frame.data + CACHE_LINE);
        if (status & TP_STATUS_VLAN_VALID)
            restore_vlan_tag(&frame, slot);
        if (frame.length > ring->capacity) {
            ring->stats.oversized++;
            continue;
        }
        frames[count++] = frame;
    }
    ring->stats.received += count;
    /* A caller with no frames does not release, so skipped oversized ones would keep waking it. */
    if (count == 0 && ring->stats.received == ring->released)
        ring_release(ring);
    return count;
}

uint64_t ring_next_arrival(const struct ring *ring)
{
    const struct tpacket2_hdr *slot = ring->slots[ring->next];
    if (ring->held == ring->slot_count ||
        !(__atomic_load_n(&slot->tp_status, __ATOMIC_ACQUIRE) & TP_STATUS_USER))
        return 0;
    return slot->tp_sec * UINT64_C(1000000000) + slot->tp_nsec;
}

void ring_release(struct ring *ring)
{
    for (; ring->held > 0; ring->held--) {
        uint32_t index = ring->next >= ring->held ? ring->next - ring->held
                                                  : ring->next + ring->slot_count - ring->held;
        __atomic_store_n(&ring->slots[index]->tp_status, TP_STATUS_KERNEL, __ATOMIC_RELEASE);
    }
    ring->segments_held = 0;
    ring->released = ring->stats.received;
}

uint8_t *ring_reserve(struct ring *ring)
{
    return ring->outgoing + ring->outgoing_used;
}

void ring_commit(struct ring *ring, size_t length)
{
    ring->vectors[ring->queued++] = (struct iovec){ring_reserve(ring), length};
    ring->outgoing_used += round_up(length, CACHE_LINE);
    if (ring->xdp && ring->outgoing_used % XDP_CHUNK_BYTES + ring->capacity > XDP_CHUNK_BYTES)
        ring->outgoing_used = round_up(ring->outgoing_used, XDP_CHUNK_BYTES);
    if (ring->queued == RING_BATCH)
        ring_flush(ring);
}

void ring_send(struct ring *ring, const uint8_t *frame, size_t length)
{
    if (length > ring->capacity) {
        ring->stats.unsent++;
        ring->stats.too_long++;
        return;
    }
    memcpy(ring_reserve(ring), frame, length);
    ring_commit(ring, length);
}

/* Sends up to the first frame whose length needs sendmmsg's check, and returns its index. */
static uint32_t flush_by_xdp(struct ring *ring)
{
    if (!ring->xdp || !xdp_sender_works(ring->xdp))
        return 0;
    uint32_t count = 0;
    while (count < ring->queued && ring->vectors[count].iov_len >= ETH_HLEN &&
           ring->vectors[count].iov_len <= ring->capacity - 2 * VLAN_BYTES)
        count++;
    uint32_t sent = xdp_send(ring->xdp, ring->vectors, count);
    ring->stats.sent += sent;
    ring->stats.unsent += count - sent;
    return count;
}

void ring_flush(struct ring *ring)
{
    if (ring->queued == 0)
        return;
    for (uint32_t done = flush_by_xdp(ring); done < ring->queued;) {
        int sent = sendmmsg(ring->sender, ring->messages + done, ring->queued - done, MSG_DONTWAIT);
        if (sent > 0) {
            done += (uint32_t)sent;
            ring->stats.sent += (uint32_t)sent;
        } else if (errno != EINTR) {
            done++;
            ring->stats.unsent++;
            ring->stats.too_long += errno == EMSGSIZE;
        }
    }
    ring->queued = 0;
    ring->outgoing_used = 0;
}

struct ring_stats ring_stats(struct ring *ring)
{
    struct tpacket_stats since_last_read = {0};
    socklen_t size = sizeof since_last_read;
    if (getsockopt(ring->receiver, SOL_PACKET, PACKET_STATISTICS, &since_last_read, &size) == 0)
        ring->stats.overflowed += since_last_read.tp_drops;
    return ring->stats;
}
