/* What a home keeps of a session: its packets in tag order, and what it has learnt from probes. */
#ifndef FANWALL_SESSION_H
#define FANWALL_SESSION_H

#include "tcp_shadow.h"
#include "shedder.h"

enum state {
    STATE_QUEUED,   /* its route is not chosen yet */
    STATE_RECALLED, /* it goes home after all, since a gate failed, or for a second time */
    STATE_AT_HOME,
    STATE_GATED,    /* skips, as do those behind it, if the probes sent for it pass */
    STATE_SKIPPED,
    STATE_PASSED,
    STATE_DROPPED,
    STATE_MADE,     /* by Suricata, for a `reject` rule */
};

enum opinion { OPINION_NONE, OPINION_AWAITED, OPINION_CLEAN, OPINION_SUSPECT, OPINION_LATE };

struct held {
    struct held *next;
    struct session *session;
    struct wait *wait; /* while its opinion is awaited */
    uint64_t arrived;
    struct segment segment;
    uint32_t era; /* of the rules under which it came */
    uint32_t fragment_id;
    uint16_t length;
    uint8_t state;
    uint8_t opinion;
    uint8_t from;
    uint8_t cause;     /* once it is dropped */
    uint8_t term;      /* under which it came */
    uint8_t tag_bytes; /* of its VLAN tags */
    bool retried;      /* Suricata has dropped it once, without running the rules */
    bool own;      /* a whole packet of the session itself, not a fragment or an ICMP error */
    bool ordinary;
    bool confuses; /* Suricata may learn from it what the TCP shadow state cannot */
    uint8_t frame[];
};

/* What the switch remembers for the next home. */
struct session_flags {
    bool spread;
    bool blocked;
    bool known;        /* some home has had the session */
    bool syn_seen[2];
    uint8_t scale[2];  /* as each side's SYN gave it */
    uint8_t adoptions; /* modulo 8 */
};

enum vetting { VETTING_DUE, VETTING_ASKED, VETTING_FREE, VETTING_STAYS_HOME };

/* Whether Suricata still reads the session's payloads. It never resumes once it has stopped. */
enum sight { SIGHT_UNKNOWN, SIGHT_WATCHED, SIGHT_ASKED, SIGHT_READ, SIGHT_ENCRYPTED };

struct session {
    struct held *first;
    struct held *last;
    struct held *cursor; /* the first packet that is queued or recalled, or one before it */
    struct session *next_in_line;
    uint32_t held;
    uint32_t questions; /* open tickets that name it */
    bool in_line;       /* waits for room at the home Suricata */
    bool retired;       /* its slot has a new session */

    uint32_t slot;
    uint16_t epoch;
    uint32_t vlan;
    bool has_tuple;
    struct tuple tuple;
    struct session_flags flags;
    uint16_t stored_flags; /* what the switch has, as far as the home knows */

    uint8_t term;   /* under which its last packet came */
    uint8_t stay;   /* as last reported */
    uint8_t flags_seen; /* in its TCP segments */

    bool condemned; /* no packet of it may ever leave */
    bool resets;    /* and no rule asked for that, so its ends are told */
    bool met_memcap;
    bool has_bans;  /* on connections that it tunnels */
    bool forgotten; /* by Suricata. It is adopted again once its tickets are answered */
    bool outlives_parser; /* Suricata has missed some of its bytes, or it is SIP */
    bool judged[2];     /* the rules have passed a packet from this side */
    bool unparsable[2]; /* Suricata's parser has refused a fragmented datagram from this side */
    bool diverted[2];   /* so that side's fragments go to the flow's unparsed twin */
    uint32_t fragment_id[2]; /* the latest */
    bool adopting;  /* Suricata needs a handshake, unless the next packet starts one */
    bool returned;  /* and holds an outdated flow from an earlier stay or session */
    bool closing;   /* it is retired, and Suricata's flow is still open */
    bool doubted;   /* a drop may have been of the packet alone */

    struct tcp_shadow real; /* as if Suricata had seen every packet */
    struct tcp_shadow seen; /* as it is */
    bool lagging;
    uint64_t active;    /* when the last packet came */
    uint64_t contacted; /* when Suricata last saw the session */

    uint32_t era; /* of the rules that the following were learnt under */
    uint8_t vetting;
    uint8_t sight;
    bool refused;   /* by the filter, in the vetting under way */
    bool pinnable;
    bool heard[2];  /* Suricata has lately had a real packet from this side */
    bool tail[2];
    bool unlatched; /* a reload has erased Suricata's record of the tails */
    bool cleared;   /* a gate was sent after the last packet that went home */
    bool surveying;
    bool survey_failed;
    uint32_t gates; /* unanswered */
    uint32_t head_packets[2];
    uint32_t next_survey[2];

    struct shedder shedder;
};

uint16_t flags_pack(const struct session_flags *flags);
struct session_flags flags_unpack(uint16_t packed);

/* Whether the switch's session flags shows that another home has adopted the session since. */
bool flags_is_overtaken(const struct session_flags *own, uint16_t stamped);

void flags_count_adoption(struct session_flags *flags);

static inline bool session_is_tcp(const struct session *session)
{
    return session->tuple.protocol == PROTOCOL_TCP;
}

#endif
