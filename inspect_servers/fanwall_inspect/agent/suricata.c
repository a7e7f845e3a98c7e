#include "suricata.h"

/* Each MAC address is a marker byte, a zero and the serial number. `reject` may swap the two. */
enum { MAC_BYTES = ETHERNET_BYTES / 2, SERIAL_AT = 2, LETTER_TO = 0x02, LETTER_FROM = 0x06 };

enum { HUNG_TICKS = 2 * SECOND / TICK, MOST_FENCES = 64 };

/* A fence costs Suricata as much I/O as a packet, so send one only after this long a silence. */
#define FENCE_DELAY (500 * MICROSECOND)

struct ticket *suricata_ticket(struct suricata *suricata, uint32_t index)
{
    return &suricata->tickets[(suricata->oldest + index) % TICKETS];
}

void suricata_submit(struct suricata *suricata, struct ticket ticket, const uint8_t *bytes,
                     size_t length)
{
    if (suricata_backlog(suricata) == 0)
        suricata->progressed = suricata->server->now;
    uint32_t serial = suricata->next++;
    suricata->tickets[serial % TICKETS] = ticket;

    uint8_t *frame = ring_reserve(suricata->feed);
    set_ethernet_dst(frame, (uint64_t)LETTER_TO << 40 | serial);
    set_ethernet_src(frame, (uint64_t)LETTER_FROM << 40 | serial);
    size_t at = ETHERNET_BYTES;
    uint16_t twin = ticket.unparsed ? UNPARSED_VLAN : ticket.twin;
    if (twin) {
        store_bytes(frame + at, VLAN_BYTES, (uint32_t)TYPE_VLAN << 16 | twin);
        at += VLAN_BYTES;
        /* Suricata never clears the id of a third tag from its packet buffer, so it would miss
         * the flows of all later packets. Leave out the inner of a packet's two tags. */
        if (is_vlan_tag(bytes) && is_vlan_tag(bytes + VLAN_BYTES)) {
            memcpy(frame + at, bytes, VLAN_BYTES);
            at += VLAN_BYTES;
            bytes += MOST_TAG_BYTES;
            length -= MOST_TAG_BYTES;
        }
    }
    memcpy(frame + at, bytes, length);
    ring_commit(suricata->feed, at + length);
}

/* Finds the open ticket that a frame's MAC addresses name. */
static bool find_serial(const struct suricata *suricata, const uint8_t *frame, size_t length,
                        uint32_t *serial)
{
    if (length < ETHERNET_BYTES + TYPE_BYTES ||
        (frame[0] ^ frame[MAC_BYTES]) != (LETTER_TO ^ LETTER_FROM) ||
        memcmp(frame + 1, frame + MAC_BYTES + 1, MAC_BYTES - 1) != 0)
        return false;
    *serial = (uint32_t)load_bytes(frame + SERIAL_AT, sizeof *serial);
    return *serial - suricata->oldest < suricata_backlog(suricata);
}

bool suricata_take_answer(struct suricata *suricata, const uint8_t *frame, size_t length,
                          struct answer *out)
{
    uint32_t serial = 0;
    if (!find_serial(suricata, frame, length, &serial) || frame[0] != LETTER_TO)
        return false;

    uint64_t now = suricata->server->now;
    if (suricata->up)
        suricata->pause = larger(suricata->pause, now - suricata->progressed);
    suricata->progressed = now;
    suricata->idle_ticks = 0;
    suricata->up = true;

    out->ticket = *suricata_ticket(suricata, 0);
    out->passed = suricata->oldest == serial;
    if (!out->passed)
        out->drop = drop_log_find(suricata->drops, suricata->oldest);
    out->sighting = drop_log_sighting(suricata->drops, suricata->oldest);
    suricata->oldest++;
    if (out->ticket.purpose == FOR_FENCE)
        suricata->fences--;
    return true;
}

const struct ticket *suricata_rejected(const struct suricata *suricata, const uint8_t *frame,
                                       size_t length, bool *to_sender)
{
    uint32_t serial = 0;
    if (!find_serial(suricata, frame, length, &serial))
        return NULL;
    *to_sender = frame[0] == LETTER_FROM;
    return &suricata->tickets[serial % TICKETS];
}

static void send_fence(struct suricata *suricata)
{
    uint8_t fence[SHORTEST_FRAME - ETHERNET_BYTES] = {0};
    set_type_value(fence, TYPE_ARP);
    suricata_submit(suricata, (struct ticket){.purpose = FOR_FENCE}, fence, sizeof fence);
    suricata->fences++;
}

uint64_t suricata_fence(struct suricata *suricata)
{
    uint32_t backlog = suricata_backlog(suricata);
    if (backlog == 0 || suricata->fences > 0)
        return NEVER;
    uint64_t due = suricata->progressed + FENCE_DELAY;
    if (suricata->server->now < due)
        return due;
    send_fence(suricata);
    return NEVER;
}

void suricata_tick(struct suricata *suricata)
{
    suricata->pause = decayed(suricata->pause);

    /* Fences sent before Suricata listens are lost, so discard their tickets and keep trying. */
    if (!suricata->up && suricata->fences >= MOST_FENCES)
        suricata_forget(suricata);
    if (suricata->idle_ticks > 0 && suricata->fences < MOST_FENCES)
        send_fence(suricata);
    if (suricata->idle_ticks < HUNG_TICKS)
        suricata->idle_ticks++;
}

bool suricata_is_hung(const struct suricata *suricata)
{
    return suricata->up && suricata->idle_ticks >= HUNG_TICKS;
}

void suricata_forget(struct suricata *suricata)
{
    suricata->oldest = suricata->next;
    suricata->fences = 0;
    suricata->up = false;
    suricata->pause = 0;
}
