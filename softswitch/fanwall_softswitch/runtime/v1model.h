/* A packet's path through v1model, as in BMv2's simple_switch. The generated code includes this
 * file last, after it has defined struct packet and the stages.
 *
 * With large tables, a packet spends most of its time waiting for memory. So a control can issue a
 * prefetch and pause, while other packets run: each takes its next step LAG turns after its last.
 * Ingress uses all its registers and meters ("cells") in one step, and so does egress, so the cells
 * still see the packets one by one, in order. */
#ifndef SOFTSWITCH_V1MODEL_H
#define SOFTSWITCH_V1MODEL_H

enum { INSTANCE_NORMAL, INSTANCE_INGRESS_CLONE, INSTANCE_EGRESS_CLONE, INSTANCE_REPLICATION = 5 };
enum { LAG = 2, LAST_STEP = 6, IN_FLIGHT = 16 };
_Static_assert(IN_FLIGHT > LAST_STEP * LAG, "a packet's place would be taken before it finished");

static void begin(struct pipeline *pipeline, struct packet *p, u32 port,
                  const struct ring_frame *frame)
{
    clear(p, sizeof *p);
    p->payload = frame->data;
    p->payload_length = p->received_length = p->length = frame->length;
    p->truncated_length = UINT32_MAX;
    p->meta.standard_metadata.ingress_port = port;
    p->meta.standard_metadata.packet_length = frame->length;
    if (READS_TIME)
        p->meta.standard_metadata.ingress_global_timestamp = pipeline_now(pipeline);
    parse(pipeline, p);
    verify_checksums(pipeline, p);
}

INLINE void enter_egress(struct pipeline *pipeline, struct packet *p, u32 port, enum pause pause)
{
    p->port = port;
    p->meta.standard_metadata.egress_port = port;
    p->meta.standard_metadata.egress_spec = 0;
    p->meta.standard_metadata.packet_length = p->length;
    if (READS_TIME)
        p->meta.standard_metadata.egress_global_timestamp = pipeline_now(pipeline);
    egress(pipeline, p, pause);
}

static void deparse_and_send(struct pipeline *pipeline, struct packet *p, struct sink *sink)
{
    if (p->meta.standard_metadata.egress_spec == DROP_PORT)
        return;
    update_checksums(pipeline, p);
    size_t header_length = deparsed_length(p);
    size_t length = header_length + p->payload_length;
    u8 *out = sink->reserve(sink, p->port, length);
    if (!out)
        return;
    deparse(p, out);
    memcpy(out + header_length, p->payload, p->payload_length);
    sink->commit(sink, p->port, length < p->truncated_length ? length : p->truncated_length);
}

/* The clones have the headers as egress left them. They are not cloned in turn, so nothing loops. */
static __attribute__((cold, noinline)) void send_with_clones(struct pipeline *pipeline,
                                                             struct packet *p, struct sink *sink)
{
    struct packet clone = *p;
    memset(&clone.meta, 0, sizeof clone.meta);
    keep_field_list(&clone, p);
    clone.meta.standard_metadata.instance_type = INSTANCE_EGRESS_CLONE;
    const struct replicas *replicas = pipeline->groups[FIRST_CLONE_GROUP + p->clone_session];
    deparse_and_send(pipeline, p, sink);
    for (u32 i = 0; replicas && i < replicas->count; i++) {
        struct packet copy = clone;
        copy.meta.standard_metadata.egress_rid = replicas->each[i].instance;
        enter_egress(pipeline, &copy, replicas->each[i].port, NEVER);
        deparse_and_send(pipeline, &copy, sink);
    }
}

INLINE void transmit(struct pipeline *pipeline, struct packet *p, struct sink *sink)
{
    if (p->cloned_in_egress)
        send_with_clones(pipeline, p, sink);
    else
        deparse_and_send(pipeline, p, sink);
}

static void replicate(struct pipeline *pipeline, struct packet *original,
                      const struct replicas *replicas, struct sink *sink)
{
    for (u32 i = 0; replicas && i < replicas->count; i++) {
        struct packet copy;
        struct packet *p =
            i + 1 == replicas->count ? original : memcpy(&copy, original, sizeof copy);
        p->meta.standard_metadata.egress_rid = replicas->each[i].instance;
        enter_egress(pipeline, p, replicas->each[i].port, NEVER);
        transmit(pipeline, p, sink);
    }
}

static void clone_to_egress(struct pipeline *pipeline, const struct packet *original, u32 port,
                            const struct ring_frame *frame, struct sink *sink)
{
    struct packet copy;
    begin(pipeline, &copy, port, frame);
    memset(&copy.meta, 0, sizeof copy.meta);
    keep_field_list(&copy, original);
    copy.meta.standard_metadata.instance_type = INSTANCE_INGRESS_CLONE;
    replicate(pipeline, &copy, pipeline->groups[FIRST_CLONE_GROUP + original->clone_session], sink);
}

INLINE void enter_egress_if_unicast(struct pipeline *pipeline, struct packet *p, enum pause pause)
{
    p->in_egress = p->meta.standard_metadata.mcast_grp == 0 &&
                   p->meta.standard_metadata.egress_spec != DROP_PORT;
    if (p->in_egress) {
        p->meta.standard_metadata.instance_type = INSTANCE_NORMAL;
        enter_egress(pipeline, p, p->meta.standard_metadata.egress_spec, pause);
    }
}

/* Runs the rest of a packet's path after ingress: cloning, egress, multicast and sending. */
INLINE void finish(struct pipeline *pipeline, struct packet *p, u32 port,
                   const struct ring_frame *frame, struct sink *sink)
{
    if (p->cloned)
        clone_to_egress(pipeline, p, port, frame, sink);
    if (!p->in_egress)
        enter_egress_if_unicast(pipeline, p, NEVER);
    else if (p->paused_at)
        egress(pipeline, p, NEVER);

    if (p->in_egress) {
        transmit(pipeline, p, sink);
    } else if (p->meta.standard_metadata.mcast_grp != 0) {
        p->meta.standard_metadata.instance_type = INSTANCE_REPLICATION;
        replicate(pipeline, p, pipeline->groups[p->meta.standard_metadata.mcast_grp], sink);
    }
}

INLINE void reach_cells(struct pipeline *pipeline, struct packet *p)
{
    if (p->paused_at)
        ingress(pipeline, p, FOR_CELLS);
    if (p->paused_at)
        prefetch_cells(pipeline, p);
}

INLINE void reach_egress(struct pipeline *pipeline, struct packet *p)
{
    if (p->paused_at)
        ingress(pipeline, p, NEVER);
    if (!p->cloned) /* a clone's fields come from the packet as ingress left it */
        enter_egress_if_unicast(pipeline, p, FOR_ANY_TABLE);
}

static void process_staggered(struct pipeline *pipeline, u32 port, const struct ring_frame *frames,
                              size_t count, struct sink *sink)
{
    struct packet packets[IN_FLIGHT];
    for (size_t turn = 0; turn < count + LAST_STEP * LAG; turn++) {
        size_t i = turn; /* underflows, and so fails `i < count`, at steps not yet reached */
        if (i < count) {
            begin(pipeline, &packets[i % IN_FLIGHT], port, &frames[i]);
            ingress(pipeline, &packets[i % IN_FLIGHT], FOR_ANY_TABLE);
        }
        i -= LAG;
        if (i < count)
            prefetch_entry(&packets[i % IN_FLIGHT].awaited);
        i -= LAG;
        if (i < count)
            reach_cells(pipeline, &packets[i % IN_FLIGHT]);
        i -= LAG;
        if (i < count)
            prefetch_entry(&packets[i % IN_FLIGHT].awaited);
        i -= LAG;
        if (i < count)
            reach_egress(pipeline, &packets[i % IN_FLIGHT]);
        i -= LAG;
        if (i < count)
            prefetch_entry(&packets[i % IN_FLIGHT].awaited);
        i -= LAG;
        if (i < count)
            finish(pipeline, &packets[i % IN_FLIGHT], port, &frames[i], sink);
    }
}

void pipeline_process(struct pipeline *pipeline, u32 port, const struct ring_frame *frames,
                      size_t count, struct sink *sink)
{
    pthread_mutex_lock(&pipeline->lock);
    pipeline->now = 0;
    if (MAY_INTERLEAVE && count > 1 && has_large_table(pipeline)) {
        process_staggered(pipeline, port, frames, count, sink);
    } else {
        for (size_t i = 0; i < count; i++) {
            struct packet p;
            begin(pipeline, &p, port, &frames[i]);
            ingress(pipeline, &p, NEVER);
            finish(pipeline, &p, port, &frames[i], sink);
        }
    }
    pthread_mutex_unlock(&pipeline->lock);
}

#endif
