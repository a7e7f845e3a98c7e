/* Where Suricata's behaviour depends on SACK or on the host's OS policy, the shadow state takes the
 * stricter course. That is safe: a shadow state that lags only keeps packets at home. */
#include "tcp_shadow.h"

enum { WINDOWS_PER_CATCH_UP = 8, LONGEST_CATCH_UP = 1 << 28 };

static bool follows_rfc_7323;

void shadow_follow_series(unsigned series)
{
    follows_rfc_7323 = series >= 8;
}

static void track_syn(struct tcp_shadow *shadow, const struct segment *syn)
{
    shadow->streams[CLIENT] = (struct stream){
        .next_seq = syn->seq + 1 + syn->length,
        .last_ack = syn->seq + 1,
        .last_ts = syn->timestamp,
        .scale = syn->has_scale, /* until the SYN-ACK, only whether scaling was offered */
    };
    shadow->streams[SERVER] = (struct stream){.window = syn->window, .scale = syn->scale};
    shadow->isn = syn->seq;
    shadow->timestamps = syn->has_timestamp;
    shadow->phase = PHASE_SYN_SENT;
}

static void track_syn_ack(struct tcp_shadow *shadow, const struct segment *answer)
{
    struct stream *client = &shadow->streams[CLIENT];
    struct stream *server = &shadow->streams[SERVER];
    client->last_ack = answer->ack;
    client->window = answer->window;
    client->next_win = answer->ack + answer->window;
    client->scale = client->scale ? answer->scale : 0;
    server->next_seq = server->last_ack = answer->seq + 1;
    server->next_win = server->last_ack + server->window;
    server->last_ts = answer->timestamp;
    shadow->timestamps &= answer->has_timestamp;
    shadow->phase = PHASE_SYN_RECEIVED;
}

static bool timestamp_holds(const struct tcp_shadow *shadow, enum side from,
                            const struct segment *segment)
{
    uint32_t last = shadow->streams[from].last_ts;
    return !shadow->timestamps || !segment->has_timestamp ||
           (segment->timestamp != 0 && (last == 0 || !before(segment->timestamp, last)));
}

static bool ack_holds(const struct stream *acked, uint32_t ack)
{
    if (before(ack, acked->last_ack))
        return acked->window == 0 || !before(ack, acked->last_ack - acked->window);
    return !after(ack, acked->next_win);
}

static bool is_keep_alive(const struct stream *sent, const struct segment *segment)
{
    return segment->length <= 1 && segment->seq == sent->next_seq - 1;
}

static bool is_window_probe(const struct stream *sent, const struct segment *segment)
{
    return segment->length == 1 && segment->seq == sent->next_seq && sent->window == 0;
}

static bool is_bad_window_update(const struct stream *sent, const struct stream *acked,
                                 const struct segment *segment)
{
    uint32_t window = (uint32_t)segment->window << acked->scale;
    if (window >= acked->window || !after(segment->ack, acked->next_seq) ||
        !after(segment->seq, sent->next_seq))
        return false;
    uint32_t shrink = acked->window - window;
    uint32_t slack = window > 1024 ? 32 : 0;
    return shrink > segment->length && shrink > segment->ack - acked->last_ack + slack;
}

static bool is_ignored(const struct stream *sent, const struct stream *acked,
                       const struct segment *segment)
{
    uint32_t end = segment->seq + segment->length;
    if (is_keep_alive(sent, segment))
        return segment->ack == acked->last_ack;
    bool outdated = segment->length == 0 && segment->seq == sent->next_seq &&
                    before(segment->ack, acked->last_ack);
    bool fills_acked_gap = after(sent->last_ack, sent->next_seq) && after(end, sent->next_seq);
    return outdated || (before(end, sent->last_ack) && !fills_acked_gap) ||
           is_window_probe(sent, segment) || is_bad_window_update(sent, acked, segment);
}

/* Whether Suricata keeps the timestamp of a segment that it accepts. Suricata 7 keeps those of
 * empty segments at the head of the stream, and 8 those that RFC 7323 calls TS.Recent. */
static bool keeps_timestamp(const struct tcp_shadow *shadow, enum side from,
                            const struct segment *segment)
{
    const struct stream *sent = &shadow->streams[from];
    if (!shadow->timestamps || !segment->has_timestamp)
        return false;
    if (!follows_rfc_7323)
        return segment->length == 0 && !before(segment->seq, sent->next_seq);
    return sent->last_ack - segment->seq <= segment->length &&
           !before(segment->ack, shadow->streams[!from].last_ack);
}

static void track_ack(struct tcp_shadow *shadow, enum side from, const struct segment *segment)
{
    struct stream *sent = &shadow->streams[from];
    struct stream *acked = &shadow->streams[!from];
    if (is_ignored(sent, acked, segment) || !timestamp_holds(shadow, from, segment) ||
        !ack_holds(acked, segment->ack))
        return;

    uint32_t end = segment->seq + segment->length;
    sent->next_seq = later(sent->next_seq, end);
    if (after(end, sent->next_win))
        return;
    acked->window = (uint32_t)segment->window << acked->scale;
    acked->last_ack = later(acked->last_ack, segment->ack);
    acked->next_win = later(acked->next_win, acked->last_ack + acked->window);
    if (keeps_timestamp(shadow, from, segment))
        sent->last_ts = segment->timestamp;
}

/* Whether a FIN or RST is so far outside the window that Suricata drops it under any OS policy. */
static bool is_stray(const struct stream *sent, const struct segment *segment)
{
    return after(segment->seq, sent->next_win + sent->window) ||
           before(segment->seq + segment->length, sent->last_ack - sent->window);
}

static void track_established(struct tcp_shadow *shadow, enum side from,
                              const struct segment *segment)
{
    if (segment->flags & (FLAG_FIN | FLAG_RST)) {
        if (!shadow_is_steady(shadow) || !is_stray(&shadow->streams[from], segment))
            shadow->phase = PHASE_UNTRACKED;
    } else if (segment->flags & FLAG_URG) {
        shadow->phase = PHASE_UNTRACKED;
    } else if ((segment->flags & (FLAG_SYN | FLAG_ACK)) == FLAG_ACK) {
        track_ack(shadow, from, segment);
    }
}

/* Suricata accepts a SYN-ACK that echoes any of the SYNs; the shadow state keeps the first's
 * time. */
static bool echo_holds(const struct tcp_shadow *shadow, const struct segment *answer)
{
    return !shadow->timestamps || !answer->has_timestamp || answer->echo == 0 ||
           !before(answer->echo, shadow->streams[CLIENT].last_ts);
}

bool shadow_is_wrong_answer(const struct tcp_shadow *shadow, enum side from,
                            const struct segment *segment)
{
    const struct stream *client = &shadow->streams[CLIENT];
    return shadow->phase == PHASE_SYN_SENT && from == SERVER && segment->length == 0 &&
           (segment->flags & ~(FLAG_ECE | FLAG_SYN)) == FLAG_ACK &&
           segment->ack - client->last_ack > client->next_seq - client->last_ack;
}

static void track_handshake(struct tcp_shadow *shadow, enum side from,
                            const struct segment *segment)
{
    const struct stream *client = &shadow->streams[CLIENT];
    const struct stream *server = &shadow->streams[SERVER];
    unsigned flags = segment->flags & ~(FLAG_PSH | FLAG_ECE | FLAG_CWR);
    bool is_syn = from == CLIENT && flags == FLAG_SYN;
    bool is_answer = from == SERVER && flags == (FLAG_SYN | FLAG_ACK) && segment->length == 0 &&
                     segment->ack == client->next_seq && echo_holds(shadow, segment);
    bool answered = shadow->phase == PHASE_SYN_RECEIVED;

    if (segment->scale_too_large) {
        shadow->phase = PHASE_UNTRACKED; /* Suricata 7 reads it as 0, and 8 as the largest */
        return;
    }
    if (shadow->phase == PHASE_NEW && is_syn) {
        track_syn(shadow, segment);
    } else if (shadow->phase == PHASE_SYN_SENT && is_answer) {
        track_syn_ack(shadow, segment);
    } else if (answered && from == CLIENT && flags == FLAG_ACK &&
               segment->ack == server->next_seq && !before(segment->seq, client->next_seq) &&
               !after(segment->seq, client->next_win)) {
        shadow->phase = PHASE_ESTABLISHED;
        track_ack(shadow, from, segment);
    } else if (!(is_syn && segment->seq + 1 == client->last_ack) &&
               !(is_answer && answered && segment->seq + 1 == server->next_seq)) {
        shadow->phase = PHASE_UNTRACKED; /* anything but a repeated SYN */
    }
}

void shadow_track(struct tcp_shadow *shadow, enum side from, const struct segment *segment)
{
    if (shadow->phase == PHASE_ESTABLISHED)
        track_established(shadow, from, segment);
    else if (shadow->phase != PHASE_UNTRACKED && !shadow_is_wrong_answer(shadow, from, segment))
        track_handshake(shadow, from, segment);
}

static bool stream_is_steady(const struct stream *stream)
{
    return stream->next_seq - stream->last_ack <= stream->next_win - stream->last_ack;
}

bool shadow_is_steady(const struct tcp_shadow *shadow)
{
    return shadow->phase == PHASE_ESTABLISHED && stream_is_steady(&shadow->streams[CLIENT]) &&
           stream_is_steady(&shadow->streams[SERVER]);
}

bool shadow_accepts(const struct tcp_shadow *shadow, enum side from, const struct segment *segment)
{
    const struct stream *sent = &shadow->streams[from];
    const struct stream *acked = &shadow->streams[!from];
    uint32_t room = sent->next_win - sent->last_ack;
    uint32_t offset = segment->seq - sent->last_ack;
    return shadow_is_steady(shadow) && timestamp_holds(shadow, from, segment) &&
           offset <= room && segment->length <= room - offset &&
           segment->ack - acked->last_ack <= acked->next_seq - acked->last_ack &&
           !is_keep_alive(sent, segment) && !is_window_probe(sent, segment);
}

struct segment shadow_idle_ack(const struct tcp_shadow *shadow, enum side from)
{
    const struct stream *sent = &shadow->streams[from];
    const struct stream *acked = &shadow->streams[!from];
    return (struct segment){
        .seq = sent->next_seq,
        .ack = acked->last_ack,
        .window = (uint16_t)(acked->window >> acked->scale),
        .flags = FLAG_ACK,
        .has_timestamp = shadow->timestamps && sent->last_ts != 0,
        .timestamp = sent->last_ts,
        .echo = acked->last_ts,
    };
}

/* Moves the window's edge as far as one ACK can: onto the real edge if it can, never past it. */
static void open_window(const struct stream *seen, const struct stream *real,
                        struct segment *update)
{
    uint32_t room = real->next_win - update->ack;
    uint32_t units = (room + (1U << real->scale) - 1) >> real->scale;
    uint32_t aligned = real->next_win - (units << real->scale);
    if (units <= UINT16_MAX && !before(aligned, seen->last_ack)) {
        update->ack = aligned;
        update->window = (uint16_t)units;
    } else {
        update->window = (uint16_t)smaller(room >> real->scale, UINT16_MAX);
    }
}

/* Builds the ACK from `from` that moves `seen` furthest. Returns whether it changes anything. */
static bool update_from(const struct tcp_shadow *seen, const struct tcp_shadow *real,
                        enum side from, struct segment *update)
{
    const struct stream *sent = &seen->streams[from];
    const struct stream *acked = &seen->streams[!from];
    const struct stream *really_acked = &real->streams[!from];
    *update = shadow_idle_ack(real, from);
    update->seq = earlier(update->seq, sent->next_win);
    update->ack = earlier(update->ack, acked->next_seq);
    uint32_t edge = update->ack + ((uint32_t)update->window << acked->scale);
    if (later(edge, acked->next_win) != really_acked->next_win)
        open_window(acked, really_acked, update);

    edge = update->ack + ((uint32_t)update->window << acked->scale);
    return update->seq != sent->next_seq || update->ack != acked->last_ack ||
           after(edge, acked->next_win) || update->window != acked->window >> acked->scale ||
           (update->timestamp != sent->last_ts && keeps_timestamp(seen, from, update));
}

/* Suricata 8 ignores the timestamp of an ACK that jumps ahead, so send the timestamp separately. */
static bool update_timestamp(const struct tcp_shadow *seen, const struct tcp_shadow *real,
                             enum side from, struct segment *update)
{
    const struct stream *sent = &seen->streams[from];
    const struct stream *really_sent = &real->streams[from];
    if (!follows_rfc_7323 || sent->last_ts == really_sent->last_ts ||
        sent->last_ack == really_sent->next_seq)
        return false;
    *update = shadow_idle_ack(seen, from);
    update->seq = sent->last_ack;
    update->has_timestamp = true;
    update->timestamp = really_sent->last_ts;
    return !is_keep_alive(sent, update);
}

bool shadow_next_update(const struct tcp_shadow *seen, const struct tcp_shadow *real,
                        enum side *from, struct segment *update)
{
    for (*from = CLIENT; *from <= SERVER; ++*from)
        if (update_timestamp(seen, real, *from, update))
            return true;

    /* A side with data to announce goes first, so that one ACK can then cover it. */
    const struct stream *server = &seen->streams[SERVER];
    bool server_first =
        server->next_seq != earlier(real->streams[SERVER].next_seq, server->next_win);
    *from = server_first ? SERVER : CLIENT;
    if (update_from(seen, real, *from, update))
        return true;
    *from = server_first ? CLIENT : SERVER;
    return update_from(seen, real, *from, update);
}

bool shadow_is_far_ahead(const struct tcp_shadow *seen, const struct tcp_shadow *real)
{
    for (unsigned side = CLIENT; side <= SERVER; side++) {
        const struct stream *stream = &real->streams[side];
        uint64_t reach = (uint64_t)WINDOWS_PER_CATCH_UP * UINT16_MAX << stream->scale;
        if (stream->next_seq - seen->streams[side].next_seq > smaller(reach, LONGEST_CATCH_UP) ||
            stream->last_ts - seen->streams[side].last_ts > LONGEST_CATCH_UP)
            return true;
    }
    return false;
}
