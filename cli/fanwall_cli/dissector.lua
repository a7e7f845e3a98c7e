local fanwall = Proto("fanwall", "fanwall shim")
local inner_type = ProtoField.uint16("fanwall.type", "type", base.HEX)
local flag_bits = {
    ProtoField.bool("fanwall.session_flags.spread", "spread", 16, nil, SESSION_SPREAD),
    ProtoField.bool("fanwall.session_flags.blocked", "blocked", 16, nil, SESSION_BLOCKED),
}
local cut_short = ProtoExpert.new(
    "fanwall.cut_short", "Cut short", expert.group.MALFORMED, expert.severity.ERROR)

local fields = {inner_type, flag_bits[1], flag_bits[2]}
for _, header in pairs(headers) do
    for _, each in ipairs(header) do
        table.insert(fields, each.field)
    end
end
fanwall.fields = fields
fanwall.experts = {cut_short}

local ethertypes = DissectorTable.get("ethertype")
local bodies = {
    HEARTBEAT = "heartbeat", ROSTER = "roster", VERDICT = "verdicts",
    ALERTS = "alerts", RECEIPT = "receipt",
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
        local item = tree:add(each.field, ranges[each.name])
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

local items = {verdicts = "verdict", reports = "report"}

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
    local ethertype = buffer(size, 2):uint()
    local summary = kind
    if shim.epoch:uint() ~= 0 then
        summary = string.format("%s slot %d tag %d", kind, shim.slot:uint(), shim.tag:uint())
    end
    tree:append_text(", " .. summary)

    if ethertype == TYPE_MESSAGE then
        packet.cols.info = summary
        if bodies[kind] then
            add_message(bodies[kind], buffer, size + 2, tree)
        end
    elseif buffer:len() > size + 2 then
        packet.cols.info = "[" .. summary .. "] "
        packet.cols.info:fence()
        ethertypes:try(ethertype, buffer(size + 2):tvb(), packet, root)
    end
end

ethertypes:add(TYPE_SHIM, fanwall)
