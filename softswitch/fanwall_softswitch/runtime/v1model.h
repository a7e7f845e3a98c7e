/* A packet's way through v1model, as BMv2's simple_switch has it. Generated code includes this
 * last, having defined struct packet and the stages. */
#ifndef SOFTSWITCH_V1MODEL_H
#define SOFTSWITCH_V1MODEL_H

enum { INSTANCE_NORMAL = 0, INSTANCE_INGRESS_CLONE = 1, INSTANCE_REPLICATION = 5 };

INLINE void begin(struct pipeline *pipeline, struct packet *p, u32 port,
                  const struct ring_frame *frame)
{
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

INLINE void finish(struct pipeline *pipeline, struct packet *p, u32 port, struct sink *sink)
{
    p->meta.standard_metadata.egress_port = port;
    p->meta.standard_metadata.egress_spec = 0;
    p->meta.standard_metadata.packet_length = p->length;
    if (READS_TIME)
        p->meta.standard_metadata.egress_global_timestamp = pipeline_now(pipeline);
    egress(pipeline, p);
    if (p->meta.standard_metadata.egress_spec == DROP_PORT)
        return;
    update_checksums(pipeline, p);

    size_t header_length = deparsed_length(p);
    size_t length = header_length + p->payload_length;
    u8 *out = sink->reserve(sink, port, length);
    if (!out)
        return;
    deparse(p, out);
    memcpy(out + header_length, p->payload, p->payload_length);
    sink->commit(sink, port, length < p->truncated_length ? length : p->truncated_length);
}

/* Packets go by value to what is not inlined, so that a unicast packet can live in registers. */
static __attribute__((noinline)) void replicate(struct pipeline *pipeline, struct packet original,
                                                const struct replicas *replicas, struct sink *sink)
{
    for (u32 i = 0; replicas && i < replicas->count; i++) {
        struct packet copy = original;
        copy.meta.standard_metadata.egress_rid = replicas->each[i].instance;
        finish(pipeline, &copy, replicas->each[i].port, sink);
    }
}

static __attribute__((noinline, cold)) void clone_to_egress(struct pipeline *pipeline,
                                                            struct packet original, u32 port,
                                                            const struct ring_frame *frame,
                                                            struct sink *sink)
{
    struct packet copy = {0};
    begin(pipeline, &copy, port, frame);
    memset(&copy.meta, 0, sizeof copy.meta);
    keep_field_list(&copy, &original);
    copy.meta.standard_metadata.instance_type = INSTANCE_INGRESS_CLONE;
    replicate(pipeline, copy, pipeline->clone_sessions[original.clone_session], sink);
}

INLINE void process_frame(struct pipeline *pipeline, u32 port, const struct ring_frame *frame,
                          struct sink *sink)
{
    struct packet p = {0};
    begin(pipeline, &p, port, frame);
    ingress(pipeline, &p);
    if (p.cloned)
        clone_to_egress(pipeline, p, port, frame, sink);
    if (p.meta.standard_metadata.mcast_grp != 0) {
        p.meta.standard_metadata.instance_type = INSTANCE_REPLICATION;
        replicate(pipeline, p, pipeline->groups[p.meta.standard_metadata.mcast_grp], sink);
    } else if (p.meta.standard_metadata.egress_spec != DROP_PORT) {
        p.meta.standard_metadata.instance_type = INSTANCE_NORMAL;
        finish(pipeline, &p, p.meta.standard_metadata.egress_spec, sink);
    }
}

void pipeline_process(struct pipeline *pipeline, u32 port, const struct ring_frame *frames,
                      size_t count, struct sink *sink)
{
    pthread_mutex_lock(&pipeline->lock);
    pipeline->now = 0;
    for (size_t i = 0; i < count; i++)
        if (frames[i].length <= MAX_FRAME_BYTES)
            process_frame(pipeline, port, &frames[i], sink);
    pthread_mutex_unlock(&pipeline->lock);
}

#endif
