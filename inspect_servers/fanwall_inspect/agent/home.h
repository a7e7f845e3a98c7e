/* The home's role: holds each session's packets, has them judged, and releases them in order.
 *
 * intake.c   finds a packet's session and queues it, or sheds it
 * route.c    sends each queued packet to the home Suricata, or lets it skip
 * probing.c  the probes that show when a packet may skip, and the ACKs that catch Suricata up
 * adopt.c    the handshake for a session that another home had
 * drop.c     what follows from each kind of drop
 * tunnels.c  blocks single connections inside a tunnel
 * stay.c     reports why a session is not spread
 * home.c     takes answers, shares Suricata between sessions, and releases */
#ifndef FANWALL_HOME_H
#define FANWALL_HOME_H

#include "pool.h"
#include "reports.h"
#include "suricata.h"
#include "waits.h"

enum { SLOTS = 1 << 22, BAN_BITS = 16 };

/* A ban on a tunnelled connection (see tunnels.c) lasts this long after its last packet. */
#define BAN_TIME (3600 * SECOND)

struct ban {
    uint64_t key;
    uint64_t until;
};

/* Whether the home has lately had more than its Suricata could do alone. */
struct overload {
    unsigned ticks_left;
    uint32_t peak;     /* the most that Suricata answered in an overloaded tick */
    uint64_t received; /* counters.received at the last tick */
};

struct home {
    struct server *server;
    struct suricata *suricata;
    struct suricata *filter;

    struct pool buffers;
    struct pool sessions;
    struct session **slots;
    uint32_t *by_tuple; /* the slot of the latest TCP session with each hash of a tuple */
    struct waits *waits; /* one list for each worker of each helper */
    uint8_t other_workers[MAX_SERVERS + 1]; /* each helper's workers, less one */
    uint8_t most_other_workers;
    uint32_t held;    /* packets from the switch that are now queued */
    uint32_t holding; /* sessions that have a packet queued */
    uint64_t pause;   /* the longest recent stall of the home Suricata or of a helper */
    struct overload overload;

    struct session *first_runnable;
    struct session *last_runnable;

    struct reports reports;
    struct ban bans[1 << BAN_BITS];
};

bool home_open(struct home *home, uint32_t buffers);
void home_close(struct home *home);

/* Takes an INSPECT frame. `packet` is NULL if it could not be parsed. */
void home_receive(struct home *home, const uint8_t *frame, size_t length,
                  const struct packet *packet);

/* Takes the body of a VERDICT. */
void home_take_verdicts(struct home *home, uint8_t helper, const uint8_t *body, size_t length);

/* Takes an answer from either Suricata. `frame` is what came back, if it passed. */
void home_take_answer(struct home *home, const struct answer *answer, const uint8_t *frame,
                      size_t length);

/* Takes a packet that the home Suricata made for a `reject` rule. */
void home_take_reject(struct home *home, const uint8_t *frame, size_t length);

/* Serves the sessions that wait for room at the home Suricata, round robin. */
void home_serve(struct home *home);

void home_tick(struct home *home, struct workload work, uint64_t elapsed);

/* The home Suricata has exited. Its sessions are adopted again as their packets come. */
void home_forget(struct home *home);

/* The rest is internal to the files that are listed at the top. */

/* Routes and releases what it can of a session. It may free a session that is retired. */
void home_advance(struct home *home, struct session *session);

bool home_has_help(const struct home *home);
bool home_wants_spreading(const struct home *home);

/* Routes queued packets, sending at most `quantum` of them to the home Suricata. Returns whether
 * the session stopped because its quantum ran out. */
bool route_packets(struct home *home, struct session *session, unsigned quantum);

void route_recall(struct session *session, struct held *from);

void adopt_session(struct home *home, struct session *session, const struct held *next);

/* Sends Suricata an RST for the session's flow, with the sequence numbers in `seen`. */
void adopt_close_flow(struct home *home, struct session *session);

/* Adopts a session again after Suricata has lost its flow. It must have no open ticket. */
void adopt_again(struct session *session);

/* Opens the twin of a UDP flow: the same tuple on a VLAN of its own, where no parser runs. */
void adopt_unparsed(struct home *home, struct session *session, enum side from);

/* Counts and reports a packet from the switch that will not be released. */
void drop_count(struct home *home, const uint8_t *shim, enum cause cause);

/* Updates the session after the home Suricata has dropped one of its packets or probes. */
void drop_take_record(struct home *home, struct session *session, const struct answer *answer);

/* Marks a packet that Suricata did not pass as dropped, or queues it for a second try. */
void drop_take_packet(struct session *session, struct held *held, struct drop_record record);

/* Writes a frame with the shim and tags of `cause`, then `packet`. Returns its length. */
size_t drop_make_answer(uint8_t *frame, const struct held *cause, enum side from,
                        const uint8_t *packet, size_t length);

/* Resets both ends, in answer to a dropped packet. */
void drop_reset(struct home *home, const struct held *held, uint16_t flags);

void tunnels_ban(struct home *home, struct session *session, const uint16_t ports[2]);
bool tunnels_is_banned(struct home *home, const struct held *held);

void stay_report(struct home *home, struct session *session);

void probing_send(struct home *home, struct session *session, struct ticket ticket,
                  enum probe question, const struct segment *segment);
void probing_forget(struct session *session);
void probing_refresh(struct home *home, struct session *session);
void probing_notice_idleness(struct session *session, uint64_t idle);
void probing_catch_up(struct home *home, struct session *session);
void probing_send_barrier(struct home *home, struct session *session, struct held *held);
void probing_follow(struct home *home, struct session *session, const struct held *held);
void probing_confirm_block(struct home *home, struct session *session);
void probing_take_answer(struct session *session, const struct answer *answer);
bool probing_allows_skipping(const struct home *home, const struct session *session);

/* Whether the session's data must go home for now, to show whether Suricata reads it. */
bool probing_needs_test_packet(const struct home *home, const struct session *session);

/* Whether no rule that a helper runs could match at home, so that data needs no verdict. */
bool probing_spares_helpers(const struct home *home, const struct session *session);

#endif
