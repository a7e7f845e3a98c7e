/* P4Runtime's table reads and writes, done in C on the encoded messages because Python is too slow
 * for the session tables. Checks are made in BMv2's order and give BMv2's error codes. */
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

/* An encoded TableEntry, and the struct entry that is being built from it. */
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

/* Called for each update that fails, and with NULL for each non-table update, which Python does. */
typedef void update_listener(size_t position, const struct problem *problem);

/* Applies an encoded WriteRequest, in order. */
void pipeline_write(struct pipeline *pipeline, const u8 *request, size_t length,
                    update_listener *listener);

/* reading.c */

/* Progress through a ReadRequest. Set the request, and zero the rest. */
struct reading {
    const u8 *request;
    size_t request_length;
    size_t offset;     /* of the entity that is being answered, in bytes */
    size_t position;   /* that entity's index in the request */
    size_t next_entry; /* where to resume in that entity's table */
    bool deferred;     /* Python must answer entity `position - 1`: it names no single table */
};

/* Adds entities to a ReadResponse until it is full, or one is deferred to Python. An entry that
 * exists for the whole read is returned exactly once, even if there are writes between calls. */
const struct problem *pipeline_read(struct pipeline *pipeline, struct reading *reading,
                                    struct writer *response);

/* Adds cells [start, end) of an indexed counter, and returns the first that did not fit. */
u32 encode_counters(const struct counter *cells, u32 id, u32 start, u32 end,
                    struct writer *response);

/* Finds the words of the direct counter or meter of an encoded TableEntry. */
const struct problem *pipeline_locate(struct pipeline *pipeline, const u8 *table_entry,
                                      size_t length, bool is_meter, u64 **words);

#endif
