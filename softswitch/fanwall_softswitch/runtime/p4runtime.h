/* P4Runtime for tables, straight from and to its encoding: sessions are too many for Python to
 * visit each field. Checks come in BMv2's order and give its codes. */
#ifndef SOFTSWITCH_P4RUNTIME_H
#define SOFTSWITCH_P4RUNTIME_H

#include "pipeline.h"
#include "protobuf.h"

enum code {
    UNKNOWN = 2,
    INVALID_ARGUMENT = 3,
    NOT_FOUND = 5,
    ALREADY_EXISTS = 6,
    PERMISSION_DENIED = 7,
    UNIMPLEMENTED = 12,
};

/* Field numbers and values from p4runtime.proto. */
enum { WRITE_UPDATES = 4, READ_ENTITIES = 2, RESPONSE_ENTITIES = 1 };
enum { UPDATE_TYPE = 1, UPDATE_ENTITY, UPDATE_TAGS };
enum { INSERT = 1, MODIFY, DELETE };
enum {
    ENTITY_TABLE_ENTRY = 2,
    ENTITY_DIRECT_METER = 6,
    ENTITY_COUNTER,
    ENTITY_DIRECT_COUNTER,
    ENTITY_TAGS,
};
enum { DIRECT_TABLE_ENTRY = 1, DIRECT_DATA, DIRECT_TAGS };
enum { CELL_ID = 1, CELL_INDEX, CELL_DATA };
enum { INDEX_VALUE = 1 };
enum {
    ENTRY_TABLE_ID = 1,
    ENTRY_MATCH,
    ENTRY_ACTION,
    ENTRY_PRIORITY,
    ENTRY_CONTROLLER_METADATA,
    ENTRY_METER_CONFIG,
    ENTRY_COUNTER_DATA,
    ENTRY_IS_DEFAULT,
    ENTRY_IDLE_TIMEOUT,
    ENTRY_TIME_SINCE_LAST_HIT,
    ENTRY_METADATA,
    ENTRY_TAGS,
};
enum {
    FIELD_ID = 1,
    FIELD_EXACT,
    FIELD_TERNARY,
    FIELD_LPM,
    FIELD_RANGE = 6,
    FIELD_OPTIONAL,
    FIELD_TAGS
};
enum { MATCH_VALUE = 1, MATCH_EXTENT, MATCH_TAGS }; /* extent: mask, prefix length or high bound */
enum { TABLE_ACTION_DIRECT = 1, TABLE_ACTION_TAGS };
enum { ACTION_ID = 1, ACTION_ID_TAGS, ACTION_PARAMS = 4 };
enum { PARAM_ID = 2, PARAM_VALUE, PARAM_TAGS };
enum { COUNTER_BYTES = 1, COUNTER_PACKETS, COUNTER_TAGS };
enum { METER_CIR = 1, METER_CBURST, METER_PIR, METER_PBURST, METER_TAGS };

static const u8 TAG_OF_MATCH[] __attribute__((unused)) = {
    [MATCH_EXACT] = FIELD_EXACT, [MATCH_LPM] = FIELD_LPM,           [MATCH_TERNARY] = FIELD_TERNARY,
    [MATCH_RANGE] = FIELD_RANGE, [MATCH_OPTIONAL] = FIELD_OPTIONAL,
};

#define REQUIRE(condition, code, message)                                                          \
    do {                                                                                           \
        static const struct problem unmet = {code, message};                                       \
        if (!(condition))                                                                          \
            return &unmet;                                                                         \
    } while (0)

#define TRY(call)                                                                                  \
    do {                                                                                           \
        const struct problem *failure = (call);                                                    \
        if (failure)                                                                               \
            return failure;                                                                        \
    } while (0)

/* Functions that can fail return one of these, or NULL. */
struct problem {
    enum code code;
    const char *message;
};

/* A TableEntry, and the entry that is being made of it. */
struct draft {
    struct table *table;
    const struct table_shape *shape;
    struct bytes message;
    struct item items[ENTRY_TAGS];
    u64 memory[1 + MAX_ENTRY_WORDS];
};

INLINE struct entry *entry_of(struct draft *draft)
{
    return (struct entry *)draft->memory;
}

/* BMv2 takes a range for a wildcard only if it covers whole bytes. */
INLINE bool is_wildcard_range(const struct field *field, u128 low, u128 high)
{
    return low == 0 && high == low_bits((field->width + 7) / 8 * 8);
}

/* decoding.c */
const struct problem *start_draft(struct pipeline *pipeline, struct bytes message,
                                  struct draft *draft);
const struct problem *decode_match(struct draft *draft);
const struct problem *decode_action(struct draft *draft);
const struct problem *decode_resources(struct draft *draft);
const struct problem *decode_meter(const u8 *config, size_t length, struct meter *meter);

/* writing.c */

/* Told of each update that fails, and of each that is not for a table entry, with NULL. */
typedef void update_listener(size_t position, const struct problem *problem);

/* Applies an encoded WriteRequest, in order. */
void pipeline_write(struct pipeline *pipeline, const u8 *request, size_t length,
                    update_listener *listener);

/* reading.c */

/* How far a ReadRequest has been answered. It starts as zeros, but for the request. */
struct reading {
    const u8 *request;
    size_t request_length;
    size_t offset;     /* of the entity that is being answered */
    size_t position;   /* and its place in the request */
    size_t next_entry; /* of its table */
    bool deferred;     /* the entity before `position` is not of one table, so Python answers it */
};

/* Adds entities to a ReadResponse until it is full, or one is passed over. An entry that is in its
 * table throughout is given once, whatever is written between calls. */
const struct problem *pipeline_read(struct pipeline *pipeline, struct reading *reading,
                                    struct writer *response);

/* Adds cells [start, end) of an indexed counter, and returns the first that did not fit. */
u32 encode_counters(const struct counter *cells, u32 id, u32 start, u32 end,
                    struct writer *response);

/* Where the direct counter or meter of the entry that an encoded TableEntry names is kept. */
const struct problem *pipeline_locate(struct pipeline *pipeline, const u8 *table_entry,
                                      size_t length, bool is_meter, u64 **words);

#endif
