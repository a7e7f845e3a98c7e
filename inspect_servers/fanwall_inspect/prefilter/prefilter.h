/* Says that no rule can match a tail packet, or that one might. Only Suricata says that one does.
 * In each tuple here, index 0 is the packet's sender. */
#ifndef FANWALL_PREFILTER_H
#define FANWALL_PREFILTER_H

#include "packet.h"

struct prefilter;

/* Why a packet is not cleared. */
struct suspicion {
    uint32_t rule;  /* its place among the filter rules */
    bool undecided; /* the prefilter ran out of work or memory, and might otherwise have cleared it */
};

/* Maps what compiler.py wrote. Returns NULL unless it is whole and for that digest. */
struct prefilter *prefilter_open(int file, uint64_t digest);
void prefilter_close(struct prefilter *prefilter);

bool prefilter_clears(struct prefilter *prefilter, const struct tuple *tuple,
                      const uint8_t *payload, size_t length);

/* Explains the last packet that was not cleared. */
struct suspicion prefilter_suspicion(const struct prefilter *prefilter);

/* Whether a rule must see every packet of the session, in either direction. */
bool prefilter_keeps_home(const struct prefilter *prefilter, const struct tuple *tuple);

/* Whether a rule might come to, by the session's flowbits or protocol. */
bool prefilter_may_pin(const struct prefilter *prefilter, const struct tuple *tuple);

#endif
