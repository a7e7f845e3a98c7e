/* What a helper does at the word of a home, or of the helper before it. No packet leaves a helper
 * without an order, and no order is carried out before its turn. depart.h has the home's side. */
#ifndef FANWALL_ORDERS_H
#define FANWALL_ORDERS_H

#include "helper.h"

/* Takes an ORDER, GO, RECALL or ASK frame. Each may be repeated without harm. */
void orders_take(struct helper *helper, const uint8_t *frame);

#endif
