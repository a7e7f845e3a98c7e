/* P4Runtime table updates, straight from their encoding: sessions open too fast for Python to
 * visit each field. Checks come in BMv2's order and give its codes. */
#ifndef SOFTSWITCH_UPDATES_H
#define SOFTSWITCH_UPDATES_H

#include "pipeline.h"

struct problem {
    int code; /* a gRPC status code */
    const char *message;
};

/* Told of each update that fails, and of each that is not for a table entry, with NULL. */
typedef void update_listener(size_t position, const struct problem *problem);

/* Applies an encoded WriteRequest, in order. */
void pipeline_write(struct pipeline *pipeline, const u8 *request, size_t length,
                    update_listener *listener);

/* Finds the entry that an encoded TableEntry names, or gives DEFAULT_ENTRY. NULL on success. */
const struct problem *pipeline_find(const struct table *table, const u8 *table_entry, size_t length,
                                    u32 *index);

/* Reads an encoded MeterConfig. NULL on success. */
const struct problem *decode_meter(const u8 *config, size_t length, struct meter *meter);

#endif
