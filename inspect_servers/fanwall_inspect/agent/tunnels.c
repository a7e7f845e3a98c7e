#include "tunnels.h"

enum { SEARCHED_BYTES = 512 };
#define BAN_TIME (3600 * SECOND) /* after the last packet that a ban stopped */

static struct ban *ban_for(struct home *home, const struct session *session, uint16_t one,
                           uint16_t other, uint64_t *key)
{
    *key = (uint64_t)(session->slot << 10 ^ session->epoch) << 32 | larger(one, other) << 16 |
           smaller(one, other);
    /* A keyed hash keeps a sender from evicting a chosen ban with a colliding one. */
    uint64_t multiplier = load_bytes(home->server->secret, sizeof multiplier) | 1;
    return &home->bans[*key * multiplier >> (64 - BAN_BITS)];
}

void tunnels_ban(struct home *home, struct session *session, const uint16_t ports[2])
{
    uint64_t key = 0;
    struct ban *ban = ban_for(home, session, ports[0], ports[1], &key);
    *ban = (struct ban){.key = key, .until = home->server->now + BAN_TIME};
    session->flow.has_bans = true;
}

bool tunnels_is_banned(struct home *home, const struct held *held)
{
    if (!held->session->flow.has_bans || !held->frame)
        return false;
    size_t first = (size_t)PACKET_AT + held->tag_bytes + TYPE_BYTES + IPV4_BYTES;
    size_t end = smaller(held->length, first + SEARCHED_BYTES);
    for (size_t at = first; at + PORTS_BYTES <= end; at += 2) {
        const uint8_t *ports = held->frame + at;
        uint64_t key = 0;
        struct ban *ban = ban_for(home, held->session, ports_src(ports), ports_dst(ports), &key);
        if (ban->key == key && home->server->now < ban->until) {
            ban->until = home->server->now + BAN_TIME;
            return true;
        }
    }
    return false;
}
