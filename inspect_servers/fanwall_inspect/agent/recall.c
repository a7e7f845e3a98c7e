#include "recall.h"

void recall_send(struct home *home, struct recall *recall)
{
    if (!recall->places)
        return;
    uint8_t *body = home_message(home, recall->session, KIND_RECALL, recall->helper, recall->tag);
    set_recall_places(body, recall->places);
    message_send(home->server, RECALL_BYTES);
    recall->places = 0;
}

void recall_add(struct home *home, struct recall *recall, struct held *held)
{
    if (held->helper != recall->helper || stripe_start(held->tag) != stripe_start(recall->tag))
        recall_send(home, recall);
    *recall = (struct recall){held->session, held->tag, held->helper,
                              recall->places | place_bit(held->tag)};
    if (held->recalled)
        return;
    held->recalled = true;
    held_index(home, held);
    held->session->striping->recall = home_retry(home);
}

void recall_chase(struct home *home, struct session *session)
{
    struct retry *retry = &session->striping->recall;
    struct held *first = session->cursor;
    if (!first || !first->recalled)
        return;
    bool repeats = retry_fires(retry, home->server->now);
    if (retry_is_spent(retry)) {
        home_give_up(home, server_bit(first->helper));
        *retry = home_retry(home);
    }
    if (!repeats && home_helpers(home) & server_bit(first->helper))
        return;
    struct recall recall = {0};
    for (struct held *held = first; held; held = held->next) {
        if (held->recalled && home_helpers(home) & server_bit(held->helper)) {
            recall_add(home, &recall, held);
        } else if (held->recalled) {
            held_detach(home, held);
            held->cause = CAUSE_HELPER_LOST;
        }
    }
    recall_send(home, &recall);
}
