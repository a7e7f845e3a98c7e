#include "stripes.h"

bool stripes_open(struct stripes *stripes, uint32_t packets)
{
    TAILQ_INIT(&stripes->all);
    TAILQ_INIT(&stripes->waiting);
    size_t packet_bytes = sizeof(struct kept) + stripes->server->longest_frame;
    return pool_open(&stripes->stripes, packets, sizeof(struct stripe), false) &&
           pool_open(&stripes->packets, packets, packet_bytes, false);
}

void stripes_close(struct stripes *stripes)
{
    pool_close(&stripes->stripes);
    pool_close(&stripes->packets);
}

struct stripe_name stripe_named(const uint8_t *shim, uint8_t home)
{
    return (struct stripe_name){shim_slot(shim), stripe_start(shim_tag(shim)), shim_epoch(shim),
                                home};
}

static bool is_named(const struct stripe *stripe, struct stripe_name name)
{
    return stripe->name.start == name.start && stripe->name.slot == name.slot &&
           stripe->name.epoch == name.epoch && stripe->name.home == name.home;
}

static struct stripe **link_to(struct stripes *stripes, struct stripe_name name)
{
    uint32_t hash = name.slot * GOLDEN_RATIO + (name.start >> STRIPE_BITS);
    struct stripe **link = &stripes->cells[hash % STRIPE_CELLS];
    while (*link && !is_named(*link, name))
        link = &(*link)->next_alike;
    return link;
}

struct stripe *stripes_find(struct stripes *stripes, struct stripe_name name)
{
    return *link_to(stripes, name);
}

struct stripe *stripes_keep(struct stripes *stripes, const uint8_t *frame, size_t length,
                            const struct packet *packet)
{
    const uint8_t *shim = frame + SHIM_AT;
    uint32_t tag = shim_tag(shim);
    struct tuple tuple = shim_reply(shim) ? tuple_reversed(&packet->tuple) : packet->tuple;
    struct stripe_name name = stripe_named(shim, shim_home(shim));
    struct stripe **link = link_to(stripes, name);
    if (pool_spare(&stripes->packets) == 0)
        return NULL;
    if (!*link) {
        *link = pool_take(&stripes->stripes); /* there are as many as packets */
        **link = (struct stripe){
            .name = name, .tuple = tuple, .vlan = packet->vlan, .turn = name.start - 1};
        TAILQ_INSERT_TAIL(&stripes->all, *link, among_all);
    }
    struct stripe *stripe = *link;
    if (stripe->held >> tag % STRIPE_PACKETS || stripe->vlan != packet->vlan ||
        memcmp(&stripe->tuple, &tuple, sizeof tuple) != 0)
        return NULL;

    struct kept *kept = stripe->packets[tag % STRIPE_PACKETS] = pool_take(&stripes->packets);
    if (stripes->packets.spare)
        memory_prefetch(stripes->packets.spare, sizeof *kept + length);
    *kept = (struct kept){stripes->server->now, packet->segment, (uint16_t)length,
                          PACKET_AT + packet_payload_at(packet)};
    memcpy(kept->frame, frame, length);
    stripe->held |= place_bit(tag);
    stripe->unrecorded |= place_bit(tag);
    stripe->session_flags = shim_session_flags(shim);
    stripe->is_complete = tag % STRIPE_PACKETS == STRIPE_PACKETS - 1;
    return stripe;
}

uint64_t stripe_places_before(const struct stripe *stripe, uint32_t tag)
{
    if (before(tag, stripe->name.start))
        return 0;
    return tag - stripe->name.start < STRIPE_PACKETS ? place_bit(tag) - 1 : UINT64_MAX;
}

void stripe_set_waiting(struct stripes *stripes, struct stripe *stripe, uint64_t places)
{
    if (places && !stripe->waiting)
        TAILQ_INSERT_TAIL(&stripes->waiting, stripe, among_waiting);
    else if (!places && stripe->waiting)
        TAILQ_REMOVE(&stripes->waiting, stripe, among_waiting);
    stripe->waiting = places;
}

void stripe_free_packets(struct stripes *stripes, struct stripe *stripe, uint64_t places)
{
    EACH_PLACE(place, places & stripe->held)
        pool_give(&stripes->packets, stripe->packets[place]);
    stripe->held &= ~places;
    stripe_set_waiting(stripes, stripe, stripe->waiting & ~places);
    stripe->clean &= ~places;
    stripe->unrecorded &= ~places;
}

void stripe_abandon(struct stripes *stripes, struct stripe *stripe, uint64_t places)
{
    stripes->server->counters.abandoned += (uint64_t)__builtin_popcountll(places & stripe->held);
    stripe_free_packets(stripes, stripe, places);
}

void stripe_tidy(struct stripes *stripes, struct stripe *stripe)
{
    if (stripe->held)
        return;
    *link_to(stripes, stripe->name) = stripe->next_alike;
    TAILQ_REMOVE(&stripes->all, stripe, among_all);
    pool_give(&stripes->stripes, stripe);
}

void stripes_expire(struct stripes *stripes, uint64_t time)
{
    EACH_STRIPE(stripe, stripes) {
        EACH_PLACE(place, stripe->held) {
            if (stripe->packets[place]->arrived >= time)
                break;
            stripe_abandon(stripes, stripe, place_bit((uint32_t)place));
        }
        stripe_tidy(stripes, stripe);
    }
}
