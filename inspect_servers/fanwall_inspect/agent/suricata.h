/* Verdicts from a stock Suricata that copies what it passes from one interface to another.
 *
 * Each frame carries a serial number in its MAC addresses and has a ticket that says what it is
 * for. One thread keeps frames in order, so a frame that comes back has passed, and every
 * unanswered frame before it was dropped. A fence, an ARP frame that no rule can match, reveals a
 * drop that no other frame follows. */
#ifndef FANWALL_SURICATA_H
#define FANWALL_SURICATA_H

#include "drop_log.h"
#include "server.h"

enum purpose {
    FOR_FENCE,
    FOR_NOTHING,    /* the answer does not matter, or no longer does */
    FOR_CLOSING,    /* closes an outdated flow; a drop says nothing of the session */
    FOR_PACKET,     /* the home Suricata's verdict on the packet `held` */
    FOR_BARRIER,    /* whether `held` and those behind it may skip */
    FOR_DEPTH,      /* whether side `from` has reached its tail */
    FOR_CONTROL,    /* whether a `pass` rule makes the depth probe's answers meaningless */
    FOR_ENCRYPTION, /* whether Suricata left the test packet's payload unread */
    FOR_ALIVE,      /* whether a drop took the whole session with it */
    FOR_SIP,        /* whether the SIP parser has the session */
    FOR_HANDSHAKE,  /* whether Suricata took up an adopted session */
    FOR_FREE,       /* the filter: whether the session may spread */
    FOR_UNPINNED,   /* the filter: whether no pin can ever hold it */
    FOR_VERDICT,    /* the filter: a verdict for the server `home` */
};

struct ticket {
    uint8_t purpose;
    uint8_t from;
    bool last;     /* this is the last of the probes that make up one question */
    bool unparsed; /* the frame goes to a twin of its flow, in which no parser runs */
    uint8_t home;
    uint16_t epoch;
    uint32_t slot;
    uint32_t tag;
    uint32_t generation;
    struct session *session;
    struct held *held;
    uint64_t submitted;
};

struct answer {
    struct ticket ticket;
    uint32_t serial;
    bool passed;
    struct drop_record drop; /* if the home Suricata did not pass it */
};

/* A Suricata's work in one interval. */
struct workload {
    uint64_t busy; /* time with something unanswered */
    uint32_t answered;
};

struct suricata {
    const struct server *server;
    struct ring *feed;
    const struct drop_reader *drops; /* NULL for the filter */
    struct ticket tickets[TICKETS];
    uint32_t oldest; /* the serial number of the oldest open ticket */
    uint32_t next;
    uint32_t fences;

    bool up;             /* Suricata has answered since it started */
    unsigned idle_ticks; /* ticks since Suricata's last answer */
    uint64_t progressed; /* when it last answered, or got work while it had none */
    uint64_t pause;      /* the longest that it has lately kept an answer waiting */
    uint64_t counted;    /* `work.busy` is complete up to this time */
    struct workload work;
};

static inline uint32_t suricata_backlog(const struct suricata *suricata)
{
    return suricata->next - suricata->oldest;
}

/* `bytes` starts at the VLAN tag or type. The caller keeps the backlog within Suricata's ring. */
void suricata_submit(struct suricata *suricata, struct ticket ticket, const uint8_t *bytes,
                     size_t length);

/* Takes the next answer that a returned frame implies. Call it until it returns false. */
bool suricata_take_answer(struct suricata *suricata, const uint8_t *frame, size_t length,
                          struct answer *out);

/* The open ticket of the frame that a `reject` packet answers, or NULL. */
const struct ticket *suricata_rejected(const struct suricata *suricata, const uint8_t *frame,
                                       size_t length, bool *to_sender);

/* The unanswered tickets, from 0 for the oldest. */
struct ticket *suricata_ticket(struct suricata *suricata, uint32_t index);

/* Sends a fence if one is due, and returns when to call again. */
uint64_t suricata_fence(struct suricata *suricata);

/* Sends an idle Suricata a fence as a health check, and returns its work since the last tick. */
struct workload suricata_tick(struct suricata *suricata);

/* Whether it has kept an answer waiting for much longer than it usually does. */
bool suricata_is_stalled(const struct suricata *suricata);

/* Whether the filter can take more work without overflowing its ring or answering too late. */
bool suricata_has_room(struct suricata *filter);

bool suricata_is_hung(const struct suricata *suricata);

/* Discards the open tickets of a Suricata that has exited. */
void suricata_forget(struct suricata *suricata);

#endif
