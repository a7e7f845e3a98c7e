#include "screening.h"

#include <ctype.h>

#include "drop.h"

enum {
    DNS_PORT = 53,
    LENGTH_PREFIX = 2,       /* of DNS over TCP, which some clients send on its own */
    LONGEST_KEYWORD = 9,     /* an HTTP method, which Suricata detects only at the space after it */
    LONGEST_GREETING = 4096, /* by a server whose protocol shows only in the client's answer */
    SHORTEST_QUERY = 17,
    MOST_HELLO_DATAGRAMS = 10,
    RETRANSMITTED_BYTES = 1 << 20, /* how far back a retransmission may start */
};

#define BIT(application) (UINT64_C(1) << APPLICATION_##application)
#define WITH_NAMES (BIT(HTTP) | BIT(TLS) | BIT(QUIC) | BIT(DNS))
#define WITH_GREETINGS (BIT(SMTP) | BIT(FTP) | BIT(IMAP) | BIT(POP3) | BIT(TELNET) | BIT(RFB))

/* One answer of Suricata's, being judged. */
struct scene {
    struct home *home;
    struct session *session;
    struct screening *state;
    const struct profile *profile;
    const struct sighting *sighting;
    struct held *held; /* NULL for a probe */
};

static void report(const struct scene *scene, enum cause refusal, const char *name)
{
    uint8_t header[NAME_BYTES] = {0};
    set_name_slot(header, scene->session->slot);
    set_name_epoch(header, scene->session->epoch);
    set_name_application(header, scene->state->application);
    set_name_refusal(header, refusal);
    set_name_profile(header, scene->state->profile);
    names_add(&scene->home->names, scene->home->server, header, name);
}

/* Garbage in a first datagram must not turn later queries into an unknown protocol. */
static bool is_dns(const struct session *session)
{
    uint8_t application = session->screening.application;
    return application == APPLICATION_DNS ||
           (application <= APPLICATION_UNKNOWN && session->tuple.port[SERVER] == DNS_PORT);
}

/* FTP's and TFTP's data connections carry files, whose contents say nothing of the application. */
static bool is_data_connection(const struct session *session)
{
    return session->epoch & EPOCH_EXPECTED;
}

/* Resolvers ask many questions from one socket, so there a refusal is of one datagram. */
static bool is_by_datagram(const struct scene *scene)
{
    return scene->held && is_dns(scene->session) && !session_is_tcp(scene->session);
}

static void withhold(const struct scene *scene, enum cause cause)
{
    if (scene->held && scene->held->state == STATE_PASSED) {
        scene->held->state = STATE_DROPPED;
        scene->held->cause = cause;
    } else {
        scene->state->refusal = cause;
    }
}

static void refuse(const struct scene *scene, enum cause cause, const char *name)
{
    report(scene, cause, name);
    withhold(scene, cause);
    if (cause == CAUSE_APPLICATION || !is_by_datagram(scene))
        drop_abandon(scene->home, scene->session);
}

static enum cause judge_application(const struct scene *scene)
{
    enum application application = scene->state->application;
    if (application == APPLICATION_NONE)
        return CAUSE_NONE;
    if (!profile_permits(scene->profile, application))
        return CAUSE_APPLICATION;
    bool has_names = WITH_NAMES >> application & 1;
    return scene->profile->has_allow_list && !has_names ? CAUSE_NO_NAME : CAUSE_NONE;
}

/* Whether a whole TLS hello or HTTP header has shown no name, and the profile needs one. */
static bool lacks_name(const struct scene *scene)
{
    return scene->profile->has_allow_list && scene->state->nameless > 0;
}

void screening_refresh(struct home *home, struct session *session)
{
    struct screening *state = &session->screening;
    struct scene scene = {home, session, state, session_profile(home, session), NULL, NULL};
    if (state->generation == home->server->profiles_generation || !scene.profile)
        return;
    state->generation = home->server->profiles_generation;
    if (session->fate != FATE_OPEN)
        return;
    enum cause cause = judge_application(&scene);
    if (!cause && state->application != APPLICATION_DNS) {
        if (state->name[0] && profile_refuses_name(scene.profile, state->name))
            cause = CAUSE_DOMAIN;
        else if (lacks_name(&scene))
            cause = CAUSE_NO_NAME;
    }
    if (cause)
        refuse(&scene, cause, state->name);
}

static bool has_data(const struct scene *scene, enum side from)
{
    const struct held *held = scene->held;
    return held && held->own && held->from == from && held->segment.length > 0;
}

static const uint8_t *payload_of(const struct held *held)
{
    return held->frame + held->payload_at;
}

/* Whether the client's bytes so far are too few to tell. It keeps count of them. */
static bool may_be_prefix(struct screening *state, const struct held *held)
{
    uint32_t start = held->segment.seq + !!(held->segment.flags & FLAG_SYN) - state->first_seq;
    if (start > INT32_MAX)
        return true; /* a keep-alive */
    state->highest = (uint32_t)larger(state->highest, start + held->segment.length);
    if (start > state->in_order)
        return true; /* the server cannot read this until the gap is filled */
    state->in_order = (uint32_t)larger(state->in_order, start + held->segment.length);
    bool is_word = state->highest <= LONGEST_KEYWORD;
    for (size_t i = 0; is_word && i < held->segment.length; i++)
        is_word = isupper(payload_of(held)[i]);
    return is_word || state->highest <= LENGTH_PREFIX;
}

static bool may_be_greeting(const struct scene *scene)
{
    struct screening *state = scene->state;
    state->greeting += scene->held->segment.length;
    return state->in_order == 0 && state->greeting <= LONGEST_GREETING &&
           scene->profile->applications & WITH_GREETINGS && !scene->profile->has_allow_list;
}

/* For a session in which Suricata has detected nothing so far. */
static bool is_unknown(const struct scene *scene)
{
    const struct held *held = scene->held;
    struct screening *state = scene->state;
    if (!held || state->is_adopted)
        return false;
    if (!held->own)
        return held->is_foreign || scene->sighting->has_variables;
    /* Suricata has nothing to say of a UDP flow that it knows from an earlier session. */
    if (scene->session->tuple.protocol == PROTOCOL_UDP)
        return held->segment.length > 0 &&
               (scene->sighting->has_variables || profile_screens(scene->profile));
    if (!session_is_tcp(scene->session))
        return true;
    if (!state->has_first_seq) {
        bool is_syn = held->segment.flags & FLAG_SYN;
        state->first_seq = held->from == CLIENT ? held->segment.seq + is_syn : held->segment.ack;
        state->has_first_seq = true;
    }
    if (held->segment.length == 0)
        return false;
    return held->from == CLIENT ? !may_be_prefix(state, held) : !may_be_greeting(scene);
}

static void learn(const struct scene *scene)
{
    const struct sighting *sighting = scene->sighting;
    struct screening *state = scene->state;
    uint8_t before = state->application;
    if (is_data_connection(scene->session)) {
        state->application = session_is_tcp(scene->session) ? APPLICATION_FTP : APPLICATION_TFTP;
        if (state->application != before)
            report(scene, CAUSE_NONE, "");
        return;
    }
    bool is_first_name = !state->name[0] && sighting->name_bytes > 0 && sighting->names[0];
    if (before <= APPLICATION_UNKNOWN && sighting->application)
        state->application = sighting->application;
    else if (before == APPLICATION_NONE && is_unknown(scene))
        state->application = APPLICATION_UNKNOWN;
    state->is_read |= sighting->has_variables;
    state->has_hello |= sighting->heads > 0 || sighting->named > 0;
    if (state->application != APPLICATION_DNS)
        state->nameless += sighting->heads - sighting->named;
    if ((sighting->requests > 0 || sighting->heads > 0) && has_data(scene, CLIENT)) {
        state->read_until = scene->held->segment.seq + scene->held->segment.length;
        state->has_read = true;
    }
    if (is_first_name) {
        const char *end = sighting->names;
        while (strlen(end) >= sizeof state->name && strchr(end, '.'))
            end = strchr(end, '.') + 1;
        memcpy(state->name, end, smaller(strlen(end), sizeof state->name - 1));
    }
    if (is_first_name || state->application != before)
        report(scene, CAUSE_NONE, is_first_name ? sighting->names : state->name);
}

static bool is_retransmission(const struct scene *scene)
{
    return scene->state->has_read &&
           scene->state->read_until - scene->held->segment.seq - 1 < RETRANSMITTED_BYTES;
}

static bool is_unread_query(const struct scene *scene)
{
    if (!has_data(scene, CLIENT) || !is_dns(scene->session) || scene->sighting->heads > 0 ||
        scene->sighting->named > 0)
        return false;
    return !session_is_tcp(scene->session) ||
           (scene->held->segment.length >= SHORTEST_QUERY && !is_retransmission(scene));
}

static bool is_unread_request(const struct scene *scene)
{
    const struct session *session = scene->session;
    bool may_be_blind = session_has_tail(session) || session->flow.outlives_parser;
    return has_data(scene, CLIENT) && session_is_tcp(session) && scene->sighting->requests == 0 &&
           starts_request(payload_of(scene->held), scene->held->segment.length, may_be_blind) &&
           !is_retransmission(scene);
}

/* Whether the packet should have shown Suricata something. A `pass` rule may be at work. */
static bool deserves_second_look(const struct scene *scene)
{
    if (!has_data(scene, CLIENT) || scene->held->restarts > 0 || scene->held->retried ||
        scene->held->state != STATE_PASSED || is_data_connection(scene->session))
        return false;
    /* A repeated request may lie before the point at which this home took the stream up. */
    if (scene->state->is_adopted && !scene->state->has_read && scene->profile->list_count > 0 &&
        is_unread_request(scene))
        return true;
    if (scene->sighting->has_variables)
        return false;
    if (!scene->state->is_read && !scene->state->is_adopted)
        return profile_screens(scene->profile);
    return scene->profile->list_count > 0 && !session_is_tcp(scene->session) &&
           is_dns(scene->session);
}

/* A server may answer part of a QUIC hello. Without its answers no handshake can end. */
static void await_quic_name(const struct scene *scene)
{
    if (scene->held->from == SERVER)
        withhold(scene, CAUSE_NO_NAME);
    else if (++scene->state->datagrams > MOST_HELLO_DATAGRAMS)
        refuse(scene, CAUSE_NO_NAME, "");
}

static void judge_names(const struct scene *scene)
{
    const struct sighting *sighting = scene->sighting;
    const struct screening *state = scene->state;
    for (const char *name = sighting->names; name < sighting->names + sighting->name_bytes;
         name += strlen(name) + 1) {
        if (profile_refuses_name(scene->profile, name)) {
            refuse(scene, CAUSE_DOMAIN, name);
            return;
        }
    }
    bool awaits_hello = !state->has_hello && !state->is_adopted && scene->held;
    bool asks_for_root = state->application == APPLICATION_DNS && sighting->heads > sighting->named;
    if (sighting->overflowed || lacks_name(scene) || is_unread_query(scene) ||
        is_unread_request(scene) || (asks_for_root && scene->profile->has_allow_list) ||
        (awaits_hello && state->application == APPLICATION_TLS && has_data(scene, SERVER)))
        refuse(scene, CAUSE_NO_NAME, "");
    else if (awaits_hello && state->application == APPLICATION_QUIC)
        await_quic_name(scene);
}

/* The first signature that the profile drops for, among a frame's alerts, or 0. */
static uint32_t dropping_alert(const struct profile *profile, const struct session *session,
                               const struct sighting *sighting)
{
    for (size_t i = 0; i < sighting->alert_count; i++)
        if (profile_drops(profile, &session->tuple, sighting->alerts[i]))
            return sighting->alerts[i].signature;
    return 0;
}

static void judge_severity(const struct scene *scene)
{
    struct session *session = scene->session;
    uint32_t signature = dropping_alert(scene->profile, session, scene->sighting);
    if (!signature || (scene->held && scene->held->state != STATE_PASSED))
        return;
    withhold(scene, CAUSE_SIGNATURE);
    if (!is_by_datagram(scene))
        drop_abandon(scene->home, session);
    set_report_signature(
        reports_open(&scene->home->reports, session->slot, session->epoch, CAUSE_SIGNATURE),
        signature);
}

void screening_take_answer(struct home *home, struct session *session, const struct answer *answer)
{
    struct held *held = answer->ticket.purpose == FOR_PACKET ? answer->ticket.held : NULL;
    struct screening *state = &session->screening;
    struct scene scene = {home, session, state, session_profile(home, session), answer->sighting,
                          held};
    if (session->fate != FATE_OPEN || (held && held->state == STATE_RETRY))
        return;
    if (!scene.profile) {
        /* What Suricata saw cannot be judged, and it would not see a retransmission. */
        if (scene.sighting->has_variables)
            refuse(&scene, CAUSE_NO_PROFILE, "");
        return;
    }
    if (deserves_second_look(&scene)) {
        drop_restart(session, held, RESTART_UNREAD);
        return;
    }
    /* Suricata did not read a packet that it dropped for a cause of its own. */
    if (held && held->state != STATE_PASSED && !scene.sighting->has_variables)
        return;
    learn(&scene);
    enum cause cause = judge_application(&scene);
    if (cause)
        refuse(&scene, cause, state->name);
    else if (scene.profile->list_count > 0 && !is_data_connection(session))
        judge_names(&scene);
    if (scene.profile->drop_severity && session->fate == FATE_OPEN)
        judge_severity(&scene);
}

bool screening_forgives(const struct home *home, const struct session *session,
                        const struct answer *answer)
{
    const struct profile *profile = session_profile(home, session);
    struct alert alert = {.signature = answer->drop.signature, .drops = true};
    return answer->drop.cause == CAUSE_SIGNATURE && alert.signature < FIRST_PROBE_SID &&
           alert.signature && profile && !profile_drops(profile, &session->tuple, alert) &&
           !dropping_alert(profile, session, answer->sighting);
}

bool screening_may_have_forgiven(const struct home *home, const struct session *session)
{
    const struct profile *profile = session_profile(home, session);
    return profile && (profile->alert_only || profile->has_exceptions || session->flow.forgiven);
}

bool screening_allows_skipping(const struct home *home, const struct held *held)
{
    const struct screening *state = &held->session->screening;
    const struct profile *profile = session_profile(home, held->session);
    if (!profile || !profile_screens(profile))
        return profile != NULL;
    if (state->application == APPLICATION_NONE && !state->is_adopted)
        return false;
    return profile->list_count == 0 || held->from == SERVER || held->segment.length == 0 ||
           !is_dns(held->session);
}
