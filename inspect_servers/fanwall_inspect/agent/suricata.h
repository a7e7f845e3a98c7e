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

/* This reserved VLAN id gives a datagram a twin flow, since Suricata keeps flows apart by VLAN. */
enum { UNPARSED_VLAN = 4095 };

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
};

struct ticket {
    uint8_t purpose;
    uint8_t from;
    bool last;     /* this is the last of the probes that make up one question */
    bool unparsed; /* the frame goes to a twin of its flow, in which no parser runs */
    uint16_t twin; /* or else to the twin with this VLAN id, unless that is 0 */
    uint32_t generation;
    struct session *session;
    struct held *held;
};

struct answer {
    struct ticket ticket;
    bool passed;
    const struct sighting *sighting;
    struct drop_record drop; /* if it did not pass */
};

struct suricata {
    const struct server *server;
    struct ring *feed;
    const struct drop_reader *drops;
    struct ticket tickets[TICKETS];
    uint32_t oldest; /* the serial number of the oldest open ticket */
    uint32_t next;
    uint32_t fences;

    bool up;             /* Suricata has answered since it started */
    unsigned idle_ticks; /* ticks since Suricata's last answer */
    uint64_t progressed; /* when it last answered, or got work while it had none */
    uint64_t pause;      /* the longest that it has lately kept an answer waiting */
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

/* Sends an idle Suricata a fence, as a health check. */
void suricata_tick(struct suricata *suricata);

bool suricata_is_hung(const struct suricata *suricata);

/* Discards the open tickets of a Suricata that has exited. */
void suricata_forget(struct suricata *suricata);

#endif
