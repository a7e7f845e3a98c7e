local fanwall = Proto("fanwall", "fanwall shim")
local inner_type = ProtoField.uint16("fanwall.type", "type", base.HEX)
local profile = ProtoField.uint8("fanwall.profile", "profile")
local flag_bits = {
    ProtoField.bool("fanwall.session_flags.spread", "spread", 16, nil, SESSION_SPREAD),
    ProtoField.bool("fanwall.session_flags.blocked", "blocked", 16, nil, SESSION_BLOCKED),
    ProtoField.bool("fanwall.session_flags.unfiltered", "unfiltered", 16, nil, SESSION_UNFILTERED),
}
-- RECORDS carries an IPv4 address in the first four bytes of the room for an IPv6 one.
local ipv4_fields = {
    client = ProtoField.ipv4("fanwall.records.client4", "client"),
    server = ProtoField.ipv4("fanwall.records.server4", "server"),
}
local cut_short = ProtoExpert.new(
    "fanwall.cut_short", "Cut short", expert.group.MALFORMED, expert.severity.ERROR)

local fields = {inner_type, profile, ipv4_fields.client, ipv4_fields.server}
for _, bit in ipairs(flag_bits) do
    table.insert(fields, bit)
end
for _, header in pairs(headers) do
    for _, each in ipairs(header) do
        table.insert(fields, each.field)
    end
end
fanwall.fields = fields
fanwall.experts = {cut_short}

local ethertypes = DissectorTable.get("ethertype")
local bodies = {
    HEARTBEAT = "heartbeat", ROSTER = "roster", ALERTS = "alerts", SITE = "alerts",
    RECEIPT = "receipt", RECORDS = "records", FORWARD = "forward", ANSWER = "answer", GO = "go",
    ORDER = "order", RECALL = "recall", ASK = "ask",
}

local function fits(buffer, stop, tree)
    if buffer:len() < stop then
        tree:add_proto_expert_info(cut_short)
    end
    return buffer:len() >= stop
end

-- Returns the bytes of each field, by name.
local function add_fields(header, buffer, start, tree)
    local ranges = {}
    for _, each in ipairs(header) do
        ranges[each.name] = buffer(start + each.at, each.size)
    end
    local is_ipv4 = ranges.version and ranges.version:uint() == 4
    for _, each in ipairs(header) do
        local field, range = each.field, ranges[each.name]
        if is_ipv4 and ipv4_fields[each.name] then
            field, range = ipv4_fields[each.name], range(0, 4)
        elseif each.name == "reason" and names.kind[ranges.kind:uint()] ~= "PUNT" then
            field = profile  -- only a punt has a reason, so other kinds reuse the byte
        end
        local item = tree:add(field, range)
        if each.name == "session_flags" then
            for _, bit in ipairs(flag_bits) do
                item:add(bit, ranges.session_flags)
            end
        end
    end
    return ranges
end

local function add_body(name, buffer, start, tree)
    local header = headers[name]
    if not fits(buffer, start + header.size, tree) then
        return nil
    end
    return add_fields(header, buffer, start, tree:add(buffer(start, header.size), name))
end

local items = {records = "record", reports = "report"}

local function add_message(name, buffer, start, tree)
    if name == "heartbeat" and buffer:len() > start
        and names.topic[buffer(start, 1):uint()] == "SESSIONS" then
        name = "reports"
    end
    local body = add_body(name, buffer, start, tree)
    if body and items[name] then
        for number = 0, body.count:uint() - 1 do
            local at = start + headers[name].size + number * headers[items[name]].size
            if not add_body(items[name], buffer, at, tree) then
                return
            end
        end
    end
end

local function add_packet(summary, buffer, type_at, packet, root)
    if buffer:len() > type_at + 2 and buffer(type_at, 2):uint() ~= 0 then
        packet.cols.info = "[" .. summary .. "] "
        packet.cols.info:fence()
        ethertypes:try(buffer(type_at, 2):uint(), buffer(type_at + 2):tvb(), packet, root)
    end
end

function fanwall.dissector(buffer, packet, root)
    local size = headers.shim.size
    local tree = root:add(fanwall, buffer(0, math.min(size + 2, buffer:len())))
    packet.cols.protocol = "fanwall"
    if not fits(buffer, size + 2, tree) then
        return
    end
    local shim = add_fields(headers.shim, buffer, 0, tree)
    tree:add(inner_type, buffer(size, 2))
    local kind = names.kind[shim.kind:uint()] or "UNKNOWN"
    local summary = kind
    if shim.epoch:uint() ~= 0 then
        summary = string.format("%s slot %d tag %d", kind, shim.slot:uint(), shim.tag:uint())
    end
    if shim.kind:uint() >= KIND_RECORDS and shim.kind:uint() <= KIND_ASK then
        summary = string.format("%s from %d to %d", summary, shim.helper:uint(), shim.home:uint())
    end
    tree:append_text(", " .. summary)
    packet.cols.info = summary

    if buffer(size, 2):uint() ~= TYPE_MESSAGE then
        add_packet(summary, buffer, size, packet, root)
    elseif bodies[kind] then
        add_message(bodies[kind], buffer, size + 2, tree)
        if kind == "FORWARD" then
            add_packet(summary, buffer, size + 2 + headers.forward.size, packet, root)
        end
    end
end

ethertypes:add(TYPE_SHIM, fanwall)
