/* The home's role: it has each session's packets judged, and has them leave in order. This file
 * holds what the steps below share. Each step calls only those that are listed after it.
 *
 * intake    takes packets, and the records of those that helpers hold
 * slots     finds or opens their session
 * advance   takes a session as far as it can go after each event, and shares out Suricata's time
 * route     sends each packet to the home Suricata, or lets it skip
 * release   settles the fate of judged packets, and keeps the session's flags in the switch
 * stay      reports why a session is not spread
 * striping  starts and ends the time in which helpers hold a session's packets
 * merge     restores the tags' order, and asks the helpers about gaps
 * recall    fetches packets from their helpers, for the home Suricata
 * depart    sends judged packets out, or orders their helpers to, in turn
 * drop      decides what follows from each kind of drop
 * tunnels   blocks single connections inside a tunnel
 * adopt     makes up the handshake of a session that began elsewhere
 * probing   finds out when packets may skip
 * held      keeps single packets */
#ifndef FANWALL_HOME_H
#define FANWALL_HOME_H

#include "pool.h"
#include "reports.h"
#include "session.h"
#include "suricata.h"

enum { SLOTS = 1 << 22, BAN_BITS = 16, INDEX_CELLS = 1 << 16 };

struct ban {
    uint64_t key;
    uint64_t until;
};

/* Whether a part of the server has lately had more to do than it could do alone. */
struct overload {
    unsigned ticks_left;
    uint32_t limit; /* packets a tick, when it fell behind */
};

struct home {
    struct server *server;
    struct suricata *suricata;
    struct suricata *filter;

    struct pool packets; /* of struct held */
    struct pool buffers; /* for their bytes */
    struct pool sessions;
    struct pool stripings;
    struct session **slots;
    uint32_t *by_tuple; /* the slot of the latest TCP session with each hash of a tuple */
    struct held *index[INDEX_CELLS];
    uint32_t held;    /* packets from the switch that are neither released nor dropped */
    uint32_t holding; /* sessions with any */

    struct session *first_runnable; /* of those that wait for room at the home Suricata */
    struct session *last_runnable;
    LIST_HEAD(, striping) busy; /* those with packets, which may be waiting for a helper */

    uint64_t received; /* the counter, at the last tick */
    struct overload suricata_overload;
    struct overload agent_overload;
    uint64_t helper_pause; /* the longest that a session has lately waited for records */
    uint32_t given_up;     /* a server_bit for each helper that stopped answering unfenced */
    uint64_t given_up_at;
    unsigned wary_ticks; /* for which helpers may still send packets of sessions that moved away */

    struct reports reports;
    struct ban bans[1 << BAN_BITS];
};

bool home_open(struct home *home, uint32_t buffers);
void home_close(struct home *home);

/* `link_wait` is for how much of `elapsed` frames from the switch waited to be read. */
void home_tick(struct home *home, struct workload work, uint64_t link_wait, uint64_t elapsed);

/* The home Suricata has exited. Its sessions are adopted again as their packets come. */
void home_forget(struct home *home);

/* The controller has moved this server's sessions to other homes. */
void home_notice_new_term(struct home *home);

bool home_has_help(const struct home *home);

/* An encrypted session costs Suricata nothing, so it spreads only to relieve the agent. */
bool home_wants_spreading(const struct home *home, bool encrypted);

/* The helpers that may still hold and release packets, by server_bit. */
static inline uint32_t home_helpers(const struct home *home)
{
    return home->server->trusted & ~home->given_up;
}

/* Whether every session that uses helpers is waiting for them to carry out its orders. */
bool home_awaits_done(const struct home *home);

void home_give_up(struct home *home, uint32_t helpers);

/* When to repeat a message to a helper for the first time. */
static inline struct retry home_retry(const struct home *home)
{
    return retry_at(home->server->now + FIRST_RETRY + 2 * home->helper_pause);
}

/* Starts a message about the session, and returns its body. message_send completes it. */
uint8_t *home_message(struct home *home, const struct session *session, enum kind kind,
                      uint8_t helper, uint32_t tag);

/* Counts and reports packets that will not be released. `copy`: they were only monitored. */
void home_count_drops(struct home *home, uint32_t slot, uint16_t epoch, enum cause cause, bool copy,
                      uint32_t packets);

#endif
