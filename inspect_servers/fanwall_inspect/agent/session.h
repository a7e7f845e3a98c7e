/* What a home keeps of a session. Each enum is one small state machine, with its transitions. */
#ifndef FANWALL_SESSION_H
#define FANWALL_SESSION_H

#include <sys/queue.h>

#include "density.h"
#include "held.h"
#include "retry.h"
#include "session_flags.h"
#include "shedder.h"

/* Whether the session still has its slot. It only moves down this list. */
enum tenure {
    TENURE_CURRENT,
    TENURE_CLOSING, /* another session has the slot, and Suricata's flow is still to be closed */
    TENURE_RETIRED, /* it is freed once it has no packet and no open ticket */
};

/* Whether its packets may leave. It only moves down this list. */
enum fate {
    FATE_OPEN,
    FATE_DROPPED, /* by a rule */
    FATE_RESET,   /* it is refused or cannot be inspected, so each packet is answered with resets */
};

/* What the home Suricata has for the session. */
enum flow_record {
    FLOW_ABSENT,    /* -> OPEN, by a SYN or a made-up handshake */
    FLOW_OUTDATED,  /* one from an earlier stay or session -> OPEN, by a reset and then the same */
    FLOW_OPEN,      /* -> FORGOTTEN, when Suricata times it out or evicts it */
    FLOW_FORGOTTEN, /* -> ABSENT, once the open tickets are answered */
};

/* Whether the rules let the session spread. A reload makes it DUE again. */
enum eligibility {
    ELIGIBILITY_DUE, /* -> either of the others, when the answer is first needed */
    ELIGIBILITY_FREE,
    ELIGIBILITY_STAYS_HOME,
};

/* The search for a side's tail. It returns to IDLE at the last probe's answer. */
enum depth_probe {
    DEPTH_IDLE,
    DEPTH_ASKED, /* if it is still so at the end, that side has reached its tail */
    DEPTH_FAILED,
};

/* Whether Suricata has stopped reading payloads. A reload or a new tail makes it UNKNOWN again. */
enum encryption {
    ENCRYPTION_UNKNOWN, /* -> WATCHED, by a probe that sets a flowbit */
    ENCRYPTION_WATCHED, /* -> ASKED, by a real test packet and then a probe for that bit */
    ENCRYPTION_ASKED,   /* -> FOUND if the bit is still set, or else NONE */
    ENCRYPTION_NONE,
    ENCRYPTION_FOUND,
};

/* Where a side's fragmented UDP datagrams go. It only moves down this list. */
enum fragments {
    FRAGMENTS_PARSED,
    FRAGMENTS_REFUSED,  /* the parser failed on one -> UNPARSED, at the next datagram */
    FRAGMENTS_UNPARSED, /* to a twin of the flow in which no parser runs */
};

/* Why the session must move to a new twin of its flow, once the open tickets are answered. */
enum restart {
    RESTART_NONE,
    RESTART_UNREAD,   /* a `pass` rule may have ended the inspection that its profile needs */
    RESTART_FORGIVEN, /* a signature has dropped the flow, and its profile says otherwise */
    RESTART_OUTDATED, /* Suricata still holds the flow of an earlier stay here, or session */
};

/* The merging of records and packets into tag order. */
enum merge_state {
    MERGE_UNSYNCED, /* the next tag is unknown -> SYNCING, at the first to arrive */
    MERGE_SYNCING,  /* helpers are cancelling an earlier home's runs -> IN_ORDER */
    MERGE_IN_ORDER, /* -> WAITING, when a tag comes early */
    MERGE_WAITING,  /* -> IN_ORDER if the gap fills, or ASKING if it lasts */
    MERGE_ASKING,   /* -> IN_ORDER if the gap fills, or SKIPPING once every helper has answered */
    MERGE_SKIPPING, /* what is still missing of the gap is lost -> IN_ORDER, or ASKING again */
};

/* What sessions take turns at. */
enum resource { RESOURCE_SURICATA, RESOURCE_PREFILTER, RESOURCES };

struct side_state {
    uint32_t inspected;        /* data packets that went to the home Suricata */
    uint32_t next_depth_probe; /* as a value of `inspected` */
    uint32_t fragment_id;      /* the latest */
    uint8_t fragments;
    bool heard;        /* Suricata has lately had a real packet from this side */
    bool rules_passed; /* and has passed one */
    bool tail;
};

/* The home Suricata's flow, and how to keep it in step while packets skip it. */
struct flow_shadow {
    struct tcp_shadow real; /* as if Suricata had seen every packet */
    struct tcp_shadow seen; /* as it is */
    uint64_t contacted;     /* when Suricata last saw the session */
    uint32_t challenge;     /* what the latest challenge ACK acknowledged, or 0 */
    uint16_t twin;          /* the VLAN id that sets it apart from an earlier flow, or 0 */
    uint8_t restart;
    uint8_t record;
    uint8_t tcp_flags;    /* all that its segments have had */
    bool lagging;         /* packets have skipped since `seen` was brought up to `real` */
    bool met_memcap;      /* since a packet last passed */
    bool outlives_parser; /* a parser error does not end it: Suricata missed bytes, or it is SIP */
    bool shuns_pass;      /* its twin starts unseen even by `pass` rules */
    bool forgiven;        /* the profile has let through what a signature dropped */
    bool has_bans;        /* on connections that it tunnels */
};

/* What probes have shown under one rule set; see probing.h. */
struct probing {
    uint32_t generation;
    uint32_t barriers; /* unanswered */
    uint8_t eligibility;
    uint8_t depth;
    uint8_t encryption;
    bool pinnable;          /* a rule with state may yet need all its packets */
    bool unlatched;         /* a reload has erased Suricata's record of the tails */
    bool cleared;           /* a barrier was sent after the last packet that went to Suricata */
    bool block_unconfirmed; /* a drop may have been of the packet alone */
};

/* What Suricata has shown of the session, for its profile to judge; see screening.h. */
struct screening {
    uint32_t generation; /* of the profiles under which it was last judged; 0 if due */
    uint32_t first_seq;  /* of the client. The next three count bytes while nothing is detected */
    uint32_t in_order;
    uint32_t highest;
    uint32_t greeting;
    uint32_t read_until; /* the end of the last segment in which Suricata saw a request */
    int32_t nameless;    /* heads, less names */
    uint8_t profile;
    uint8_t application;
    uint8_t datagrams; /* of a QUIC client, with no name yet */
    uint8_t refusal;   /* the cause for the next packet, if none has borne it yet */
    bool is_adopted;   /* an earlier home judged its start */
    bool is_read;      /* Suricata has set a variable for it */
    bool has_hello;
    bool has_first_seq;
    bool has_read;
    char name[91]; /* the first, or as many of its last labels as fit */
};

/* Packets in tag order, linked by their `next`. */
struct queue {
    struct held *first;
    struct held *last;
};

struct merge {
    uint8_t state;
    uint32_t expected; /* the next tag */
    uint32_t early;    /* packets with later tags, which wait in the home's index */
    uint32_t gap_end;  /* the tag after the gap that was asked about */
    uint32_t unanswered;                /* a server_bit for each helper that must still answer */
    uint16_t answered[MAX_SERVERS + 1]; /* by helper, a bit for each worker that has */
    uint64_t stalled;                   /* since when the expected tag has been missing */
    struct retry retry;
};

/* What a session needs only while helpers may hold some of its packets. */
struct striping {
    LIST_ENTRY(striping) among_busy;
    struct session *session;
    bool is_listed; /* among the busy, whose timers are checked */
    uint8_t term;
    uint64_t spread_at; /* when the switch was last known to spread it */
    struct merge merge;
    struct retry recall;
    struct queue departures; /* judged packets that wait for their turn to leave */
    uint32_t ordered;        /* how many of its runs, from the first, helpers have orders for */
    struct retry order;
};

/* The start of a frame, up to the packet's type, as a model for the frames that answer it. */
struct link_header {
    uint8_t bytes[PACKET_AT + MOST_TAG_BYTES];
    uint8_t tag_bytes;
};

struct session {
    uint32_t slot;
    uint16_t epoch;
    uint8_t tenure;
    uint8_t fate;
    struct tuple tuple; /* its version is 0 until a packet has shown it */
    uint32_t vlan;
    struct link_header link_header; /* of the last packet that went to Suricata */

    struct queue queue;  /* packets that are not judged yet, and those behind them */
    struct held *cursor; /* the first packet that needs a route, or one before it */
    struct session *next_waiting[RESOURCES];
    bool waits[RESOURCES]; /* it is on the home's waiting list for that resource */
    uint32_t held; /* packets, wherever they wait */
    uint32_t buffers;
    uint32_t open_tickets;
    struct shedder shedder;

    uint64_t active;   /* when the last packet came */
    uint32_t last_tag; /* the latest seen */
    uint8_t term;      /* under which the last packet came */
    uint8_t stay;      /* as last reported */
    uint16_t takeovers;    /* the server's count, when it came here */
    uint16_t stored_flags; /* what the switch has, as far as the home knows */
    struct session_flags flags;

    struct side_state sides[2];
    struct flow_shadow flow;
    struct probing probing;
    struct screening screening;
    struct density density;
    struct striping *striping; /* NULL unless helpers may hold some of its packets */
};

static inline bool session_is_tcp(const struct session *session)
{
    return session->tuple.protocol == PROTOCOL_TCP;
}

static inline bool session_has_tail(const struct session *session)
{
    return session->sides[CLIENT].tail || session->sides[SERVER].tail;
}

/* Whether it is the SYN with which a client starts a connection. */
static inline bool held_is_first_syn(const struct held *held)
{
    return held->own && held->from == CLIENT && session_is_tcp(held->session) &&
           (held->segment.flags & (FLAG_SYN | FLAG_ACK | FLAG_RST)) == FLAG_SYN;
}

static inline void queue_push(struct queue *queue, struct held *held)
{
    held->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = held;
    queue->last = held;
}

static inline struct held *queue_pop(struct queue *queue)
{
    struct held *held = queue->first;
    queue->first = held->next;
    return held;
}

#endif
