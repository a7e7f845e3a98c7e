/* The home's role: it has each session's packets judged, and has them leave in order. This file
 * holds what the steps below share. Each step calls only those that are listed after it.
 *
 * intake    takes packets, and the records of those that helpers hold
 * slots     finds or opens their session
 * advance   takes a session as far as it can go after each event, and lets sessions take turns
 * route     sends each packet to the home Suricata, or prefilters it and lets it skip
 * release   settles the fate of judged packets, and keeps the session's flags in the switch
 * stay      reports why a session is not spread
 * striping  starts and ends the time in which helpers hold a session's packets
 * merge     restores the tags' order, and asks the helpers about gaps
 * recall    fetches packets from their helpers, for the home Suricata
 * depart    sends judged packets out, or orders their helpers to, in turn
 * screening holds a session to its profile
 * drop      decides what follows from each kind of drop
 * tunnels   blocks single connections inside a tunnel
 * adopt     makes up the handshake of a session that began elsewhere
 * probing   finds out when packets may skip
 * held      keeps single packets */
#ifndef FANWALL_HOME_H
#define FANWALL_HOME_H

#include "names.h"
#include "pool.h"
#include "reports.h"
#include "session.h"
#include "suricata.h"

enum { SLOTS = 1 << 22, TUPLE_CELLS = 1 << 20, BAN_BITS = 16, INDEX_CELLS = 1 << 16 };

struct ban {
    uint64_t key;
    uint64_t until;
};

/* Whether the agent has lately had more to do than it could do alone. */
struct overload {
    unsigned ticks_left;
    uint32_t limit; /* packets a tick, when it fell behind */
};

struct waiting_list {
    struct session *first;
    struct session *last;
};

struct home {
    struct server *server;
    struct suricata *suricata;

    struct pool packets; /* of struct held */
    struct pool buffers; /* for their bytes */
    struct pool sessions;
    struct pool stripings;
    struct session **slots;
    uint32_t *by_tuple; /* the slot of the latest TCP session with each hash of a tuple */
    struct held *index[INDEX_CELLS];
    uint32_t held;    /* packets from the switch that are neither released nor dropped */
    uint32_t holding; /* sessions with any */

    struct waiting_list waiting[RESOURCES];
    LIST_HEAD(, striping) busy; /* those with packets, which may be waiting for a helper */

    uint64_t received; /* the counter, at the last tick */
    struct overload overload;
    uint64_t agent_pause;  /* the longest that the agent has lately left packets waiting */
    uint64_t helper_pause; /* the longest that a session has lately waited for records */
    uint32_t given_up;     /* a server_bit for each helper that stopped answering unfenced */
    uint64_t given_up_at;
    unsigned wary_ticks; /* for which helpers may still send packets of sessions that moved away */
    uint32_t twins;      /* counts the flows that sessions have moved to */

    struct reports reports;
    bool has_new_block; /* among the reports that are still to be sent */
    struct names names;
    struct ban bans[1 << BAN_BITS];
};

bool home_open(struct home *home, uint32_t buffers);
void home_close(struct home *home);

/* `busy` is for how much of `elapsed` packets waited for the agent. */
void home_tick(struct home *home, uint64_t busy, uint64_t elapsed);

/* The home Suricata has exited. Its sessions are adopted again as their packets come. */
void home_forget(struct home *home);

/* The controller has moved this server's sessions to other homes. */
void home_notice_new_term(struct home *home);

bool home_has_help(const struct home *home);

/* Spreading relieves only the agent: what Suricata must see of a tail, it must see either way. */
bool home_wants_spreading(const struct home *home, const struct session *session);

/* Whether the session has too many suspects to gain by skipping Suricata. */
static inline bool home_finds_dense(const struct home *home, const struct session *session)
{
    return home->server->spread == SPREAD_AUTO && session->density.is_dense;
}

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
