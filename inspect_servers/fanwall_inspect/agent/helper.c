#include "helper.h"

#include "home.h"

enum { FILTER_BACKLOG = 3 * TICKETS / 4 };
#define FILTER_DELAY SECOND

bool filter_has_room(struct suricata *filter)
{
    uint32_t backlog = suricata_backlog(filter);
    return filter->up && backlog < FILTER_BACKLOG &&
           (backlog == 0 ||
            filter->server->now - suricata_ticket(filter, 0)->submitted < FILTER_DELAY);
}

static void send_batch(struct helper *helper, uint8_t home)
{
    struct server *server = helper->server;
    struct verdict_batch *batch = &helper->batches[home];
    uint8_t body[VERDICTS_BYTES + sizeof batch->verdicts];
    size_t verdict_bytes = (size_t)batch->count * VERDICT_BYTES;
    size_t bytes = VERDICTS_BYTES + verdict_bytes;
    set_verdicts_digest(body, server->digest);
    set_verdicts_count(body, batch->count);
    memcpy(body + VERDICTS_BYTES, batch->verdicts, verdict_bytes);
    batch->count = 0;
    helper->pending &= ~(UINT64_C(1) << home);

    if (home == server->id && server->workers.others == 0) {
        home_take_verdicts(helper->home, home, body, bytes);
        return;
    }
    uint8_t *shim = message_begin(server, KIND_VERDICT, 0);
    set_shim_home(shim, home);
    set_shim_helper(shim, server->id);
    memcpy(message_body(shim), body, bytes);
    message_send(server, bytes);
}

static void report(struct helper *helper, const struct ticket *ticket, enum verdict result)
{
    struct verdict_batch *batch = &helper->batches[ticket->home];
    uint8_t *verdict = batch->verdicts[batch->count++];
    set_verdict_slot(verdict, ticket->slot);
    set_verdict_tag(verdict, ticket->tag);
    set_verdict_epoch(verdict, ticket->epoch);
    set_verdict_result(verdict, result);
    set_verdict_other_workers(verdict, (uint8_t)helper->server->workers.others);
    helper->pending |= UINT64_C(1) << ticket->home;
    if (batch->count == VERDICTS_PER_FRAME)
        send_batch(helper, ticket->home);
}

void helper_receive(struct helper *helper, const uint8_t *frame, size_t length)
{
    const uint8_t *shim = frame + SHIM_AT;
    struct ticket ticket = {
        .purpose = FOR_VERDICT,
        .home = shim_home(shim),
        .slot = shim_slot(shim),
        .epoch = shim_epoch(shim),
        .tag = shim_tag(shim),
        .generation = helper->server->generation,
    };
    if (ticket.home > MAX_SERVERS)
        return;
    if (helper->server->digest && filter_has_room(helper->filter))
        suricata_submit(helper->filter, ticket, frame + PACKET_AT, length - PACKET_AT);
    else
        report(helper, &ticket, VERDICT_UNJUDGED);
}

void helper_take_answer(struct helper *helper, const struct answer *answer)
{
    if (answer->ticket.generation != helper->server->generation) {
        report(helper, &answer->ticket, VERDICT_UNJUDGED);
        return;
    }
    helper->server->counters.helped++;
    report(helper, &answer->ticket, answer->passed ? VERDICT_CLEAN : VERDICT_SUSPECT);
}

void helper_abandon(struct helper *helper)
{
    for (uint32_t i = 0; i < suricata_backlog(helper->filter); i++) {
        struct ticket *ticket = suricata_ticket(helper->filter, i);
        if (ticket->purpose == FOR_VERDICT) {
            ticket->purpose = FOR_NOTHING;
            report(helper, ticket, VERDICT_UNJUDGED);
        }
    }
}

void helper_flush(struct helper *helper)
{
    while (helper->pending)
        send_batch(helper, (uint8_t)__builtin_ctzll(helper->pending));
}
