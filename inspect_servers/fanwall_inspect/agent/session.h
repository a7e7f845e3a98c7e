/* What a home keeps of a session: its packets in tag order, and what it has learnt from probes. */
#ifndef FANWALL_SESSION_H
#define FANWALL_SESSION_H

#include "tcp_shadow.h"
#include "shedder.h"

enum state {
    STATE_QUEUED,   /* the packet's route is not chosen yet */
    STATE_RECALLED, /* must go to Suricata after all: its barrier failed, or it is retried */
    STATE_AT_HOME,
    STATE_BARRIER, /* skips Suricata, with those behind it, once its barrier's probes pass */
    STATE_SKIPPED,
    STATE_PASSED,
    STATE_DROPPED,
    STATE_REJECT, /* not from the switch: Suricata made it for a `reject` rule */
};

enum helper_verdict { HELPER_UNASKED, HELPER_AWAITED, HELPER_CLEAN, HELPER_SUSPECT, HELPER_LATE };

struct held {
    struct held *next;
    struct session *session;
    struct wait *wait; /* set while a helper's verdict is awaited */
    uint64_t arrived;
    struct segment segment;
    uint32_t generation; /* of the rule set when it arrived */
    uint32_t fragment_id;
    uint16_t length;
    uint8_t state;
    uint8_t verdict;
    uint8_t from;
    uint8_t cause;     /* why it was dropped */
    uint8_t term;      /* the server's term when it arrived */
    uint8_t tag_bytes; /* the length of its VLAN tags */
    bool retried;      /* Suricata has dropped it once, without running the rules */
    bool own;          /* a whole packet of the session itself, not a fragment or an ICMP error */
    bool ordinary;
    bool untrackable; /* it may change Suricata's TCP state in ways the shadow cannot follow */
    uint8_t frame[];
};

/* The switch stores these for each session, so that they survive a change of home. */
struct session_flags {
    bool spread;
    bool blocked;
    bool known; /* some home has had the session */
    bool syn_seen[2];
    uint8_t scale[2];  /* the window scale from each side's SYN */
    uint8_t adoptions; /* changes of home, modulo 8 */
};

enum eligibility { ELIGIBILITY_DUE, ELIGIBILITY_ASKED, ELIGIBILITY_FREE, ELIGIBILITY_STAYS_HOME };

/* Whether Suricata has stopped reading the session's payloads. Once stopped, it never resumes. */
enum encryption {
    ENCRYPTION_UNKNOWN, ENCRYPTION_WATCHED, ENCRYPTION_ASKED, ENCRYPTION_NONE, ENCRYPTION_FOUND
};

struct session {
    struct held *first;
    struct held *last;
    struct held *cursor;  /* the first packet that is queued or recalled, or one before it */
    struct session *next; /* in the home's queue of runnable sessions */
    uint32_t held;
    uint32_t open_tickets; /* packets and probes that a Suricata has yet to answer */
    bool runnable;         /* the session is queued for room at the home Suricata */
    bool retired;          /* the session's slot now has a newer session */

    uint32_t slot;
    uint16_t epoch;
    uint32_t vlan;
    bool has_tuple;
    struct tuple tuple;
    struct session_flags flags;
    uint16_t stored_flags; /* the flags in the switch, as far as the home knows */

    uint8_t term;       /* the server's term when its last packet arrived */
    uint8_t stay;       /* why it is not spread, as last reported to the controller */
    uint8_t flags_seen; /* the union of its TCP flags so far */

    bool terminated; /* no packet of the session may ever leave */
    bool resets;     /* the agent terminated it, not a rule, so both ends get a reset */
    bool met_memcap;
    bool has_bans; /* it is a tunnel, and a connection inside it is banned */
    bool forgotten; /* Suricata lost the flow; adopt it again once no ticket is open */
    bool outlives_parser; /* a parser error does not end it: it is SIP, or was adopted */
    bool rules_passed[2]; /* the rules have passed a packet from this side */
    bool unparsable[2]; /* Suricata's parser has refused a fragmented datagram from this side */
    bool diverted[2]; /* this side's current fragments go to the flow's unparsed twin */
    uint32_t fragment_id[2]; /* of each side's latest fragment */
    bool adopting; /* Suricata needs a handshake, unless the next packet starts one */
    bool returned; /* Suricata still holds an outdated flow with this tuple */
    bool closing; /* the session is retired, but Suricata's flow is still open */
    bool block_unconfirmed; /* a probe must show if a drop took the flow or one packet */

    struct tcp_shadow real; /* Suricata's TCP state if it had seen every packet */
    struct tcp_shadow seen; /* Suricata's actual TCP state, which lags while packets skip */
    bool lagging;
    uint64_t active;    /* when the last packet came */
    uint64_t contacted; /* when Suricata last saw the session */

    uint32_t generation; /* of the rule set that the fields below were learnt under */
    uint8_t eligibility;
    uint8_t encryption;
    bool refused;  /* the filter dropped a probe of the current eligibility check */
    bool pinnable; /* a pin (see probes.py) could come to keep the session at home */
    bool heard[2]; /* Suricata has lately had a real packet from this side */
    bool tail[2];
    bool unlatched; /* a reload has erased Suricata's record of the tails */
    bool cleared;   /* a barrier was sent after the last packet that went home */
    bool probing_depth;
    bool depth_probe_failed;
    uint32_t barriers; /* barriers that Suricata has yet to answer */
    uint32_t head_packets[2];
    uint32_t next_depth_probe[2];

    struct shedder shedder;
};

uint16_t flags_pack(const struct session_flags *flags);
struct session_flags flags_unpack(uint16_t packed);

/* Whether the flags that the switch stamped show that another home has adopted the session. */
bool flags_is_overtaken(const struct session_flags *own, uint16_t stamped);

void flags_count_adoption(struct session_flags *flags);

static inline bool session_is_tcp(const struct session *session)
{
    return session->tuple.protocol == PROTOCOL_TCP;
}

#endif
