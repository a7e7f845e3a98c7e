/* Decodes and validates an encoded TableEntry, into the words of a struct entry. */
#include "p4runtime.h"

enum { MAX_METADATA_BYTES = 1 << 14 };

const struct problem *start_draft(struct pipeline *pipeline, struct bytes message,
                                  struct draft *draft)
{
    draft->message = message;
    index_items(message, draft->items, ENTRY_TAGS);
    u64 id = draft->items[ENTRY_TABLE_ID].number;
    u32 index = 0;
    while (index < program.table_count && program.tables[index]->id != id)
        index++;
    REQUIRE(id != 0 && index < program.table_count, INVALID_ARGUMENT, "no table has this id");
    draft->table = &pipeline->tables[index];
    draft->shape = program.tables[index];
    memset(draft->memory, 0, sizeof(u64) * (1 + draft->shape->entry_words));
    return NULL;
}

static const struct problem *decode_value(struct bytes bytes, const struct field *field,
                                          u128 *value)
{
    bool fits = true;
    *value = 0;
    for (const u8 *byte = bytes.start; byte != bytes.end; byte++) {
        fits &= *value >> 120 == 0;
        *value = *value << 8 | *byte;
    }
    REQUIRE(fits && *value <= low_bits(field->width), INVALID_ARGUMENT,
            "a value does not fit its field");
    return NULL;
}

static const struct field *field_by_id(const struct field *fields, u32 count, u64 id)
{
    if (id - 1 < count && fields[id - 1].id == id)
        return &fields[id - 1];
    for (u32 i = 0; i < count; i++)
        if (fields[i].id == id)
            return &fields[i];
    return NULL;
}

static void put_range(struct draft *draft, const struct field *field, u128 low, u128 high)
{
    u64 *lows = entry_of(draft)->words + priority_at(draft->shape) + 1;
    put_field(lows, field, low);
    put_field(lows + draft->shape->key_words, field, high);
}

static const struct problem *decode_prefix(struct draft *draft, const struct field *field,
                                           u128 value, u64 length, u128 *mask)
{
    REQUIRE(length != 0, INVALID_ARGUMENT,
            "leave a field out, rather than match a prefix of 0 bits");
    REQUIRE(length <= field->width, INVALID_ARGUMENT, "a prefix is longer than its field");
    *mask &= ~low_bits(field->width - (u32)length);
    REQUIRE((value & *mask) == value, INVALID_ARGUMENT, "a value has bits beyond its prefix");
    entry_of(draft)->words[priority_at(draft->shape)] = length;
    return NULL;
}

static const struct problem *decode_range(struct draft *draft, const struct field *field, u128 low,
                                          struct bytes encoded_high, u128 *mask)
{
    u128 high;
    TRY(decode_value(encoded_high, field, &high));
    REQUIRE(!is_wildcard_range(field, low, high), INVALID_ARGUMENT,
            "leave a field out, rather than match its whole range");
    REQUIRE(low <= high, INVALID_ARGUMENT, "a range ends before it starts");
    put_range(draft, field, low, high);
    while ((low ^ high) & *mask) /* hash a range by the prefix that its bounds share */
        *mask &= *mask - 1;
    return NULL;
}

static const struct problem *decode_field(struct draft *draft, const struct field *field,
                                          struct bytes encoded)
{
    struct item match[MATCH_TAGS];
    index_items(encoded, match, MATCH_TAGS);
    u128 value;
    u128 mask = low_bits(field->width);
    TRY(decode_value(match[MATCH_VALUE].bytes, field, &value));
    if (field->match == MATCH_LPM) {
        TRY(decode_prefix(draft, field, value, match[MATCH_EXTENT].number, &mask));
    } else if (field->match == MATCH_RANGE) {
        TRY(decode_range(draft, field, value, match[MATCH_EXTENT].bytes, &mask));
    } else if (field->match == MATCH_TERNARY) {
        TRY(decode_value(match[MATCH_EXTENT].bytes, field, &mask));
        REQUIRE(mask != 0, INVALID_ARGUMENT, "leave a field out, rather than give it a mask of 0");
        REQUIRE((value & mask) == value, INVALID_ARGUMENT, "a value has bits outside its mask");
    }
    mask &= ~field->ignored;
    put_field(entry_of(draft)->words, field, value & mask);
    if (draft->shape->kind == TABLE_PREFIX || draft->shape->kind == TABLE_TERNARY)
        put_field(entry_of(draft)->words + draft->shape->key_words, field, mask);
    return NULL;
}

static const struct problem *decode_fields(struct draft *draft)
{
    const struct table_shape *shape = draft->shape;
    u64 seen = 0;
    struct bytes message = draft->message;
    for (struct item item; take_item(&message, &item);) {
        if (item.tag != ENTRY_MATCH)
            continue;
        struct item items[FIELD_TAGS];
        index_items(item.bytes, items, FIELD_TAGS);
        const struct field *field =
            field_by_id(shape->fields, shape->field_count, items[FIELD_ID].number);
        REQUIRE(field, INVALID_ARGUMENT, "the table has no such match field");
        u64 bit = (u64)1 << (field - shape->fields);
        REQUIRE(!(seen & bit), INVALID_ARGUMENT, "a match field is given twice");
        seen |= bit;
        const struct item *match = &items[TAG_OF_MATCH[field->match]];
        REQUIRE(match->tag, INVALID_ARGUMENT, "a field has the wrong kind of match");
        TRY(decode_field(draft, field, match->bytes));
    }
    for (u32 i = 0; i < shape->field_count; i++) {
        const struct field *field = &shape->fields[i];
        if (seen >> i & 1)
            continue;
        REQUIRE(field->match != MATCH_EXACT, INVALID_ARGUMENT, "an exact match field is missing");
        if (field->match == MATCH_RANGE)
            put_range(draft, field, 0, low_bits(field->width));
    }
    return NULL;
}

const struct problem *decode_match(struct draft *draft)
{
    const struct table_shape *shape = draft->shape;
    int32_t priority = (int32_t)draft->items[ENTRY_PRIORITY].number;
    if (draft->items[ENTRY_IS_DEFAULT].number) {
        REQUIRE(!draft->items[ENTRY_MATCH].tag && priority == 0, INVALID_ARGUMENT,
                "the default entry has no match and no priority");
        return NULL;
    }
    TRY(decode_fields(draft));
    if (shape->kind == TABLE_TERNARY) {
        REQUIRE(priority > 0, INVALID_ARGUMENT, "this table's entries need a priority above 0");
        entry_of(draft)->words[priority_at(shape)] = (u64)priority;
        return NULL;
    }
    REQUIRE(priority <= 0, INVALID_ARGUMENT, "this table's entries have no priority");
    if (shape->kind == TABLE_PREFIX) /* priority is length + 1, as 0 means a miss */
        entry_of(draft)->words[priority_at(shape)]++;
    return NULL;
}

static const struct problem *decode_params(struct bytes message, const struct action_shape *action,
                                           u64 *words)
{
    u64 seen = 0;
    for (struct item item; take_item(&message, &item);) {
        if (item.tag != ACTION_PARAMS)
            continue;
        struct item items[PARAM_TAGS];
        index_items(item.bytes, items, PARAM_TAGS);
        const struct field *param =
            field_by_id(action->params, action->param_count, items[PARAM_ID].number);
        REQUIRE(param, INVALID_ARGUMENT, "the action has no such parameter");
        u64 bit = (u64)1 << (param - action->params);
        REQUIRE(!(seen & bit), INVALID_ARGUMENT, "an action parameter is given twice");
        seen |= bit;
        u128 value;
        TRY(decode_value(items[PARAM_VALUE].bytes, param, &value));
        put_field(words, param, value);
    }
    REQUIRE(seen == low_bits(action->param_count), INVALID_ARGUMENT,
            "an action parameter is missing");
    return NULL;
}

const struct problem *decode_action(struct draft *draft)
{
    const struct table_shape *shape = draft->shape;
    struct item choice[TABLE_ACTION_TAGS];
    index_items(draft->items[ENTRY_ACTION].bytes, choice, TABLE_ACTION_TAGS);
    REQUIRE(choice[TABLE_ACTION_DIRECT].tag, INVALID_ARGUMENT, "the entry needs a direct action");
    struct item items[ACTION_ID_TAGS];
    index_items(choice[TABLE_ACTION_DIRECT].bytes, items, ACTION_ID_TAGS);

    u64 id = items[ACTION_ID].number;
    u32 index = 0;
    while (index < shape->action_count && shape->actions[index].id != id)
        index++;
    REQUIRE(id != 0 && index < shape->action_count, INVALID_ARGUMENT,
            "the table has no such action");
    const struct action_shape *action = &shape->actions[index];
    bool is_default = draft->items[ENTRY_IS_DEFAULT].number;
    REQUIRE(action->scope != (is_default ? SCOPE_TABLE_ONLY : SCOPE_DEFAULT_ONLY),
            PERMISSION_DENIED, "the action's scope does not allow this use");
    entry_of(draft)->action = index + 1;
    return decode_params(choice[TABLE_ACTION_DIRECT].bytes, action,
                         entry_of(draft)->words + shape->params_at);
}

const struct problem *decode_meter(const u8 *config, size_t length, struct meter *meter)
{
    struct item items[METER_TAGS];
    index_items((struct bytes){config, length ? config + length : config}, items, METER_TAGS);
    bool unlimited = true;
    for (int tag = METER_CIR; tag < METER_TAGS; tag++) {
        REQUIRE((i64)items[tag].number >= -1, INVALID_ARGUMENT, "a meter setting is negative");
        unlimited &= (i64)items[tag].number == -1;
    }
    REQUIRE((i64)items[METER_CBURST].number <= UINT32_MAX &&
                (i64)items[METER_PBURST].number <= UINT32_MAX,
            UNIMPLEMENTED, "a meter's burst must fit 32 bits");
    REQUIRE(items[METER_CIR].number <= items[METER_PIR].number, UNKNOWN,
            "a meter's committed rate is above its peak rate");
    *meter = (struct meter){
        .configured = !unlimited,
        .committed = {.rate = items[METER_CIR].number, .burst = (u32)items[METER_CBURST].number},
        .peak = {.rate = items[METER_PIR].number, .burst = (u32)items[METER_PBURST].number},
    };
    return NULL;
}

const struct problem *decode_resources(struct draft *draft)
{
    const struct table_shape *shape = draft->shape;
    u64 *words = entry_of(draft)->words;
    if (draft->items[ENTRY_METER_CONFIG].tag) {
        REQUIRE(has_meter(shape), INVALID_ARGUMENT, "the table has no meter");
        struct bytes config = draft->items[ENTRY_METER_CONFIG].bytes;
        TRY(decode_meter(config.start, length_of(config), (struct meter *)&words[shape->meter_at]));
    }
    if (draft->items[ENTRY_COUNTER_DATA].tag) {
        REQUIRE(has_counter(shape), INVALID_ARGUMENT, "the table has no counter");
        struct item items[COUNTER_TAGS];
        index_items(draft->items[ENTRY_COUNTER_DATA].bytes, items, COUNTER_TAGS);
        struct counter counter = {items[COUNTER_PACKETS].number, items[COUNTER_BYTES].number};
        memcpy(&words[shape->counter_at], &counter, sizeof counter);
    }
    REQUIRE(length_of(draft->items[ENTRY_METADATA].bytes) <= MAX_METADATA_BYTES, INVALID_ARGUMENT,
            "an entry's metadata has at most 16 KiB");
    if (draft->items[ENTRY_IDLE_TIMEOUT].number) {
        REQUIRE(shape->ages, INVALID_ARGUMENT, "the table has no idle timeout");
        REQUIRE(false, UNIMPLEMENTED, "idle timeouts are not implemented; poll a counter");
    }
    return NULL;
}
