/* Answers reads of table entries and of counters. */
#include "p4runtime.h"

/* One entity of a ReadRequest: an entry, or its direct counter or meter. */
struct query {
    u32 kind;
    struct draft draft;
};

static void put_value(struct writer *out, u32 tag, u128 value)
{
    u8 bytes[sizeof value];
    size_t first = sizeof bytes;
    do {
        bytes[--first] = (u8)value;
        value >>= 8;
    } while (value != 0);
    size_t start = open_message(out, tag);
    put_raw(out, bytes + first, sizeof bytes - first);
    close_message(out, start);
}

static void put_match_field(struct writer *out, const struct table_shape *shape,
                            const struct field *field, const struct entry *entry)
{
    u128 value = get_field(entry->words, field->offset, field->width);
    u128 extent = 0;
    if (field->match == MATCH_RANGE) {
        const u64 *lows = entry->words + priority_at(shape) + 1;
        value = get_field(lows, field->offset, field->width);
        extent = get_field(lows + shape->key_words, field->offset, field->width);
        if (is_wildcard_range(field, value, extent))
            return;
    } else if (field->match != MATCH_EXACT) {
        extent = get_field(entry_mask(shape, entry), field->offset, field->width);
        if (extent == 0)
            return;
    }
    size_t outer = open_message(out, ENTRY_MATCH);
    put_number(out, FIELD_ID, field->id);
    size_t inner = open_message(out, TAG_OF_MATCH[field->match]);
    put_value(out, MATCH_VALUE, value);
    if (field->match == MATCH_LPM)
        put_number(out, MATCH_EXTENT, entry->words[priority_at(shape)] - 1);
    else if (field->match == MATCH_TERNARY || field->match == MATCH_RANGE)
        put_value(out, MATCH_EXTENT, extent);
    close_message(out, inner);
    close_message(out, outer);
}

static void put_match(struct writer *out, const struct table *table, u32 index)
{
    const struct table_shape *shape = table->shape;
    const struct entry *entry = entry_at(table, shape, index);
    put_number(out, ENTRY_TABLE_ID, shape->id);
    if (index == DEFAULT_ENTRY) {
        put_number(out, ENTRY_IS_DEFAULT, true);
        return;
    }
    for (u32 i = 0; i < shape->field_count; i++)
        put_match_field(out, shape, &shape->fields[i], entry);
    if (shape->kind == TABLE_TERNARY)
        put_number(out, ENTRY_PRIORITY, entry->words[priority_at(shape)]);
}

static void put_action(struct writer *out, const struct table_shape *shape,
                       const struct entry *entry)
{
    const struct action_shape *action = &shape->actions[entry->action - 1];
    size_t outer = open_message(out, ENTRY_ACTION);
    size_t inner = open_message(out, TABLE_ACTION_DIRECT);
    put_number(out, ACTION_ID, action->id);
    for (u32 i = 0; i < action->param_count; i++) {
        const struct field *param = &action->params[i];
        size_t start = open_message(out, ACTION_PARAMS);
        put_number(out, PARAM_ID, param->id);
        put_value(out, PARAM_VALUE,
                  get_field(entry->words + shape->params_at, param->offset, param->width));
        close_message(out, start);
    }
    close_message(out, inner);
    close_message(out, outer);
}

static void put_counter(struct writer *out, u32 tag, const struct counter *counter)
{
    size_t start = open_message(out, tag);
    put_number(out, COUNTER_BYTES, counter->bytes);
    put_number(out, COUNTER_PACKETS, counter->packets);
    close_message(out, start);
}

static void put_meter(struct writer *out, u32 tag, const struct meter *meter)
{
    if (!meter->configured)
        return;
    size_t start = open_message(out, tag);
    put_number(out, METER_CIR, meter->committed.rate);
    put_number(out, METER_CBURST, meter->committed.burst);
    put_number(out, METER_PIR, meter->peak.rate);
    put_number(out, METER_PBURST, meter->peak.burst);
    close_message(out, start);
}

static void put_entity(struct writer *out, const struct query *query, u32 index)
{
    const struct table *table = query->draft.table;
    const struct table_shape *shape = table->shape;
    const struct entry *entry = entry_at(table, shape, index);
    const struct counter *counter = (const void *)&entry->words[shape->counter_at];
    const struct meter *meter = (const void *)&entry->words[shape->meter_at];
    size_t outer = open_message(out, RESPONSE_ENTITIES);
    size_t inner = open_message(out, query->kind);
    if (query->kind == ENTITY_TABLE_ENTRY) {
        put_match(out, table, index);
        put_action(out, shape, entry);
        if (query->draft.items[ENTRY_COUNTER_DATA].tag && has_counter(shape))
            put_counter(out, ENTRY_COUNTER_DATA, counter);
        if (query->draft.items[ENTRY_METER_CONFIG].tag && has_meter(shape))
            put_meter(out, ENTRY_METER_CONFIG, meter);
        if (table->metadata[index])
            put_raw(out, table->metadata[index]->bytes, table->metadata[index]->length);
    } else {
        size_t start = open_message(out, DIRECT_TABLE_ENTRY);
        if (query->draft.items[ENTRY_MATCH].tag) /* BMv2 repeats the request's own bytes */
            put_raw(out, query->draft.message.start, length_of(query->draft.message));
        else
            put_match(out, table, index);
        close_message(out, start);
        if (query->kind == ENTITY_DIRECT_COUNTER)
            put_counter(out, DIRECT_DATA, counter);
        else
            put_meter(out, DIRECT_DATA, meter);
    }
    close_message(out, inner);
    close_message(out, outer);
}

static bool names_one_entry(const struct draft *draft)
{
    return draft->items[ENTRY_MATCH].tag || draft->items[ENTRY_IS_DEFAULT].number;
}

static const struct problem *require_resource(const struct table_shape *shape, bool is_meter)
{
    REQUIRE(is_meter ? has_meter(shape) : has_counter(shape), INVALID_ARGUMENT,
            "the table has no direct counter or meter of that kind");
    return NULL;
}

static const struct problem *find_owner(struct draft *draft, u32 *index)
{
    TRY(decode_match(draft));
    REQUIRE(!draft->items[ENTRY_IS_DEFAULT].number, UNKNOWN,
            "a default entry has no counter or meter");
    *index = table_find(draft->table, entry_of(draft));
    REQUIRE(*index != DEFAULT_ENTRY, INVALID_ARGUMENT, "the entry does not exist");
    return NULL;
}

const struct problem *pipeline_locate(struct pipeline *pipeline, const u8 *table_entry,
                                      size_t length, bool is_meter, u64 **words)
{
    struct draft draft;
    u32 index;
    TRY(start_draft(pipeline, (struct bytes){table_entry, table_entry + length}, &draft));
    TRY(require_resource(draft.shape, is_meter));
    TRY(find_owner(&draft, &index));
    *words = entry_at(draft.table, draft.shape, index)->words +
             (is_meter ? draft.shape->meter_at : draft.shape->counter_at);
    return NULL;
}

/* Finds the range of pool indexes [*first, *end) that a query asks for. */
static const struct problem *select_entries(struct query *query, u32 *first, u32 *end)
{
    struct draft *draft = &query->draft;
    REQUIRE(!draft->items[ENTRY_TIME_SINCE_LAST_HIT].tag, INVALID_ARGUMENT,
            "entries do not age here");
    if (query->kind != ENTITY_TABLE_ENTRY)
        TRY(require_resource(draft->shape, query->kind == ENTITY_DIRECT_METER));
    if (!names_one_entry(draft)) {
        *first = DEFAULT_ENTRY + 1;
        *end = draft->table->used;
    } else if (query->kind != ENTITY_TABLE_ENTRY) {
        TRY(find_owner(draft, first));
        *end = *first + 1;
    } else {
        TRY(decode_match(draft));
        bool is_default = draft->items[ENTRY_IS_DEFAULT].number;
        *first = is_default ? DEFAULT_ENTRY : table_find(draft->table, entry_of(draft));
        *end = *first + (is_default || *first != DEFAULT_ENTRY);
    }
    return NULL;
}

static const struct problem *answer(struct query *query, struct reading *reading,
                                    struct writer *out)
{
    const struct table *table = query->draft.table;
    u32 first;
    u32 end;
    TRY(select_entries(query, &first, &end));
    for (u32 index = reading->next_entry ? (u32)reading->next_entry : first; index < end; index++) {
        size_t before = out->length;
        if (entry_at(table, table->shape, index)->action)
            put_entity(out, query, index);
        if (out->full) {
            REQUIRE(before > 0, INVALID_ARGUMENT, "the entity is too long");
            out->length = before;
            reading->next_entry = names_one_entry(&query->draft) ? 0 : index;
            return NULL;
        }
    }
    reading->next_entry = 0;
    return NULL;
}

/* Extracts the TableEntry from an entity. Returns false unless it names a single table. */
static bool find_table_entry(struct bytes entity, u32 *kind, struct bytes *table_entry)
{
    struct item item;
    if (!take_item(&entity, &item))
        return false;
    *kind = (u32)item.tag;
    *table_entry = item.bytes;
    if (item.tag == ENTITY_DIRECT_COUNTER || item.tag == ENTITY_DIRECT_METER) {
        struct item direct[DIRECT_TAGS];
        index_items(item.bytes, direct, DIRECT_TAGS);
        *table_entry = direct[DIRECT_TABLE_ENTRY].bytes;
    } else if (item.tag != ENTITY_TABLE_ENTRY) {
        return false;
    }
    struct item items[ENTRY_TABLE_ID + 1];
    index_items(*table_entry, items, ENTRY_TABLE_ID + 1);
    return items[ENTRY_TABLE_ID].number != 0;
}

const struct problem *pipeline_read(struct pipeline *pipeline, struct reading *reading,
                                    struct writer *response)
{
    struct bytes rest = {reading->request + reading->offset,
                         reading->request + reading->request_length};
    reading->deferred = false;
    for (struct item item; !reading->deferred && take_item(&rest, &item);) {
        if (item.tag != READ_ENTITIES || !item.bytes.start)
            continue;
        struct query query;
        struct bytes table_entry;
        reading->deferred = !find_table_entry(item.bytes, &query.kind, &table_entry);
        if (!reading->deferred) {
            TRY(start_draft(pipeline, table_entry, &query.draft));
            TRY(answer(&query, reading, response));
            if (response->full)
                break;
        }
        reading->offset = (size_t)(rest.start - reading->request);
        reading->position++;
    }
    return NULL;
}

u32 encode_counters(const struct counter *cells, u32 id, u32 start, u32 end,
                    struct writer *response)
{
    for (u32 index = start; index < end; index++) {
        size_t before = response->length;
        size_t outer = open_message(response, RESPONSE_ENTITIES);
        size_t inner = open_message(response, ENTITY_COUNTER);
        put_number(response, CELL_ID, id);
        size_t position = open_message(response, CELL_INDEX);
        put_number(response, INDEX_VALUE, index);
        close_message(response, position);
        put_counter(response, CELL_DATA, &cells[index]);
        close_message(response, inner);
        close_message(response, outer);
        if (response->full) {
            response->length = before;
            return index;
        }
    }
    return end;
}
