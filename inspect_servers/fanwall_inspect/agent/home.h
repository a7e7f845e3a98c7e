/* The home's role: holds each session's packets, has them judged, and releases them in order.
 *
 * intake.c   finds a packet's session and queues it, or sheds it
 * route.c    sends each queued packet to the home Suricata, or lets it skip
 * inquiry.c  the probes that show when it may, and the ACKs that cover what has skipped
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

/* A ban lasts this long after the last packet that it stopped. */
#define BAN_TIME (3600 * SECOND)

struct ban {
    uint64_t key;
    uint64_t until;
};

/* Whether the home has lately had more than its Suricata could do alone. */
struct strain {
    unsigned ticks_left;
    uint32_t limit;    /* packets a tick, when it fell behind */
    uint64_t received; /* the counter, at the last tick */
};

struct home {
    struct server *server;
    struct suricata *suricata;
    struct suricata *filter;

    struct pool buffers;
    struct pool sessions;
    struct session **slots;
    uint32_t *by_tuple;  /* the slot of the latest TCP session with each hash of a tuple */
    struct waits *waits; /* by a helper's worker, then by helper */
    uint8_t other_workers[MAX_SERVERS + 1]; /* of each helper, by its latest verdict */
    uint8_t most_other_workers;
    uint32_t held;       /* packets from the switch */
    uint32_t holding;    /* sessions with any */
    uint64_t pause;      /* the longest of its Suricata's and its helpers' */
    struct strain strain;

    struct session *first_in_line;
    struct session *last_in_line;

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

/* Gives the room at the home Suricata to the sessions that wait for it, in turn. */
void home_serve(struct home *home);

void home_tick(struct home *home, struct workload work, uint64_t elapsed);

/* The home Suricata has exited. Its sessions are adopted again as their packets come. */
void home_forget(struct home *home);

/* The rest is for the files named above. */

/* Routes and releases what it can. A retired session may be gone afterwards. */
void home_advance(struct home *home, struct session *session);

bool home_has_help(const struct home *home);
bool home_wants_spreading(const struct home *home);

/* Routes queued packets, using the home Suricata for at most `turns` of them. Returns whether
 * the session stopped for want of another turn. */
bool route_packets(struct home *home, struct session *session, unsigned turns);

void route_recall(struct session *session, struct held *from);

void adopt_session(struct home *home, struct session *session, const struct held *next);

/* Has Suricata close the session's flow, as far as `seen` still describes it. */
void adopt_close_flow(struct home *home, struct session *session);

/* Starts a session afresh that Suricata has forgotten. None of its tickets may be open. */
void adopt_again(struct session *session);

/* Opens the twin of a UDP flow in which no parser runs, for a datagram from `from`. */
void adopt_unparsed(struct home *home, struct session *session, enum side from);

/* Counts and reports a packet from the switch that will not be released. */
void drop_count(struct home *home, const uint8_t *shim, enum cause cause);

/* Takes what any drop by the home Suricata, of a packet or of a probe, shows of the session. */
void drop_take_record(struct home *home, struct session *session, const struct answer *answer);

/* Then, for a packet: drops it, or recalls it for a second try. */
void drop_take_packet(struct session *session, struct held *held, struct drop_record record);

/* Writes the frame that answers `cause`, and returns its length. `packet` starts at its type. */
size_t drop_make_answer(uint8_t *frame, const struct held *cause, enum side from,
                        const uint8_t *packet, size_t length);

/* Resets both ends, in answer to a dropped packet. */
void drop_reset(struct home *home, const struct held *held, uint16_t flags);

void tunnels_ban(struct home *home, struct session *session, const uint16_t ports[2]);
bool tunnels_is_banned(struct home *home, const struct held *held);

void stay_report(struct home *home, struct session *session);

void inquiry_send(struct home *home, struct session *session, struct ticket ticket,
                  enum probe question, const struct segment *segment);
void inquiry_forget(struct session *session);
void inquiry_refresh(struct home *home, struct session *session);
void inquiry_notice_idleness(struct session *session, uint64_t idle);
void inquiry_catch_up(struct home *home, struct session *session);
void inquiry_gate(struct home *home, struct session *session, struct held *held);
void inquiry_follow(struct home *home, struct session *session, const struct held *held);
void inquiry_settle_doubt(struct home *home, struct session *session);
void inquiry_take_answer(struct session *session, const struct answer *answer);
bool inquiry_allows_skipping(const struct home *home, const struct session *session);

/* Whether the session's data must go home for now, to show whether Suricata reads it. */
bool inquiry_needs_witness(const struct home *home, const struct session *session);

/* Whether no rule that a helper runs could match at home, so that data needs no verdict. */
bool inquiry_spares_helpers(const struct home *home, const struct session *session);

#endif
