/* Applies table updates. */
#include <stdlib.h>

#include "p4runtime.h"

/* Writes only on a change, so that a table with no metadata never touches those pages. */
static void set_metadata(struct table *table, u32 index, struct metadata *kept)
{
    if (table->metadata[index] != kept) {
        free(table->metadata[index]);
        table->metadata[index] = kept;
    }
}

static const struct problem *put_metadata(struct table *table, u32 index, const struct draft *draft)
{
    const struct bytes parts[] = {draft->items[ENTRY_CONTROLLER_METADATA].encoded,
                                  draft->items[ENTRY_METADATA].encoded};
    size_t length = length_of(parts[0]) + length_of(parts[1]);
    struct metadata *kept = length ? calloc(1, sizeof *kept + length) : NULL;
    REQUIRE(kept || !length, UNKNOWN, "no memory for the entry's metadata");
    for (size_t i = 0; kept && i < 2; i++) {
        if (parts[i].start)
            memcpy(kept->bytes + kept->length, parts[i].start, length_of(parts[i]));
        kept->length += length_of(parts[i]);
    }
    set_metadata(table, index, kept);
    return NULL;
}

static const struct problem *insert_entry(struct table *table, struct draft *draft)
{
    REQUIRE(!draft->items[ENTRY_IS_DEFAULT].number, INVALID_ARGUMENT,
            "the default entry can only be modified");
    TRY(decode_match(draft));
    TRY(decode_action(draft));
    TRY(decode_resources(draft));
    REQUIRE(!table->shape->fixed_entries, UNKNOWN, "the table's entries are constant");
    REQUIRE(table_find(table, entry_of(draft)) == DEFAULT_ENTRY, ALREADY_EXISTS,
            "the entry exists already");
    u32 index = table_insert(table, entry_of(draft));
    REQUIRE(index != DEFAULT_ENTRY, UNKNOWN, "the table is full");
    return put_metadata(table, index, draft);
}

static const struct problem *find_changeable(const struct table *table, struct draft *draft,
                                             u32 *index)
{
    *index = table_find(table, entry_of(draft));
    REQUIRE(*index != DEFAULT_ENTRY, NOT_FOUND, "the entry does not exist");
    REQUIRE(!table->shape->fixed_entries, UNKNOWN, "the table's entries are constant");
    return NULL;
}

static void copy_words(struct entry *to, const struct entry *from, u32 start, u32 end)
{
    memcpy(to->words + start, from->words + start, sizeof(u64) * (end - start));
}

static const struct problem *modify_entry(struct table *table, struct draft *draft)
{
    const struct table_shape *shape = table->shape;
    const struct entry *wanted = entry_of(draft);
    bool is_default = draft->items[ENTRY_IS_DEFAULT].number;
    TRY(decode_match(draft));
    REQUIRE(!is_default || !shape->fixed_default, PERMISSION_DENIED,
            "the table's default action is constant");
    if (is_default && !draft->items[ENTRY_ACTION].tag)
        wanted = (const struct entry *)shape->initial;
    else
        TRY(decode_action(draft));
    TRY(decode_resources(draft));
    u32 index = DEFAULT_ENTRY;
    if (!is_default)
        TRY(find_changeable(table, draft, &index));

    struct entry *entry = entry_at(table, shape, index);
    pthread_mutex_lock(table->lock);
    entry->action = wanted->action;
    copy_words(entry, wanted, shape->params_at, shape->counter_at);
    if (draft->items[ENTRY_COUNTER_DATA].tag)
        copy_words(entry, wanted, shape->counter_at, shape->meter_at);
    if (draft->items[ENTRY_METER_CONFIG].tag)
        copy_words(entry, wanted, shape->meter_at, shape->entry_words);
    pthread_mutex_unlock(table->lock);
    return put_metadata(table, index, draft);
}

static const struct problem *delete_entry(struct table *table, struct draft *draft)
{
    REQUIRE(!draft->items[ENTRY_IS_DEFAULT].number, INVALID_ARGUMENT,
            "the default entry can only be modified");
    TRY(decode_match(draft));
    u32 index;
    TRY(find_changeable(table, draft, &index));
    table_delete(table, index);
    set_metadata(table, index, NULL);
    return NULL;
}

static const struct problem *write_entry(struct pipeline *pipeline, u64 type, struct bytes message)
{
    struct draft draft;
    TRY(start_draft(pipeline, message, &draft));
    REQUIRE(!draft.items[ENTRY_TIME_SINCE_LAST_HIT].tag, INVALID_ARGUMENT,
            "time_since_last_hit cannot be written");
    REQUIRE(type >= INSERT && type <= DELETE, INVALID_ARGUMENT, "the update has no valid type");

    struct table *table = draft.table;
    if (type == INSERT)
        return insert_entry(table, &draft);
    return type == MODIFY ? modify_entry(table, &draft) : delete_entry(table, &draft);
}

void pipeline_write(struct pipeline *pipeline, const u8 *request, size_t length,
                    update_listener *listener)
{
    struct bytes message = {request, request + length};
    size_t position = 0;
    for (struct item item; take_item(&message, &item);) {
        if (item.tag != WRITE_UPDATES || !item.bytes.start)
            continue;
        struct item update[UPDATE_TAGS];
        struct item entity[ENTITY_TABLE_ENTRY + 1];
        index_items(item.bytes, update, UPDATE_TAGS);
        index_items(update[UPDATE_ENTITY].bytes, entity, ENTITY_TABLE_ENTRY + 1);
        const struct item *entry = &entity[ENTITY_TABLE_ENTRY];
        const struct problem *problem = NULL;
        if (entry->tag)
            problem = write_entry(pipeline, update[UPDATE_TYPE].number, entry->bytes);
        if (problem || !entry->tag)
            listener(position, problem);
        position++;
    }
}
